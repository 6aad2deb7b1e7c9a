"""A rule's `floor` and `gate`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tierline_policies.routing.conditions import Strict

Measure = Literal["min_accuracy", "max_loss", "min_agreement"]
MEASURES: tuple[Measure, ...] = ("min_accuracy", "max_loss", "min_agreement")
NEVER = 2.0
"""A threshold that no answer reaches."""


def from_percent(share: Any) -> Any:
    if isinstance(share, str) and share.endswith("%"):
        try:
            return round(float(share[:-1]) / 100, 9)
        except ValueError:
            raise ValueError(f"{share!r:.40} is not a share; write it as 0.05 or 5%") from None
    return share


def _is_fraction(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"{value:g} is not between 0 and 1; write 90% as 0.9")
    return value


def _is_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"this is no regular expression ({error}); mend it") from None
    if groups > 1:
        raise ValueError("it has several groups; keep one, and write the others as (?:...)")
    return pattern


Fraction = Annotated[
    float,
    BeforeValidator(from_percent, json_schema_input_type=float | str),
    AfterValidator(_is_fraction),
]
Pattern = Annotated[str, AfterValidator(_is_pattern)]


class Audit(Strict):
    """Steps that the cheap tier served, and that the strong one answers too."""

    share: float = Field(default=0.01, ge=0, le=0.5)
    max_per_day: int = Field(default=200, ge=0, le=10**9)


class Floor(Strict):
    """The least quality of a step's final answers. Give one of the first three keys."""

    min_accuracy: Fraction | None = None
    max_loss: Fraction | None = None
    min_agreement: Fraction | None = None
    confidence_level: float = Field(default=0.95, ge=0.5, lt=1)
    """The chance of ever giving a false certificate is at most 1 less this."""
    audit: Audit = Audit()

    @model_validator(mode="after")
    def _has_one_measure(self) -> Self:
        if sum(getattr(self, name) is not None for name in MEASURES) != 1:
            raise ValueError("give exactly one of `min_accuracy`, `max_loss` and `min_agreement`")
        if self.min_agreement and not (self.audit.share and self.audit.max_per_day):
            raise ValueError(
                "only audits can watch `min_agreement`; give `audit` a share and a cap"
            )
        return self

    @property
    def measure(self) -> Measure:
        return next(name for name in MEASURES if getattr(self, name) is not None)

    @property
    def level(self) -> float:
        """What the mean result must exceed. For `max_loss`, a result is a difference."""
        return -self.max_loss if self.max_loss else float(getattr(self, self.measure))

    @property
    def worst_result(self) -> float:
        return -1 if self.max_loss else 0

    def __str__(self) -> str:
        return f"{self.measure} {abs(self.level):g} at {self.confidence_level:.4g} confidence"


class Gate(Strict):
    """Predicts whether the answer of the route's first tier will do."""

    tier: str
    """A learned tier, which embeds the prompt."""
    skip_below: float = Field(default=0.3, ge=0, lt=1)
    """With a lower chance than this from the prompt alone, the first tier is not asked."""
