"""A rule's `when`."""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tierline_policies.routing.facts import Facts

Names = Annotated[
    list[str],
    BeforeValidator(
        lambda value: [value] if isinstance(value, str | int | float) else value,
        json_schema_input_type=str | list[str],
    ),
    Field(min_length=1),
]
Number = int | Annotated[float, Field(allow_inf_nan=False)]

# With no cap or no deadline, what is left is endless. Any other unknown fact matches no range.
ENDLESS_WHEN_UNKNOWN = ("budget_left_usd", "time_left_ms")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Range(Strict):
    """Both ends are included."""

    min: Number | None = None
    max: Number | None = None

    @model_validator(mode="after")
    def _is_not_empty(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")
        return self

    def holds(self, value: float | None) -> bool:
        if value is None:
            return False
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)

    def __str__(self) -> str:
        if self.max is None:
            return f"at least {self.min}"
        return f"at most {self.max}" if self.min is None else f"{self.min} to {self.max}"


Condition = list[str] | Range | bool


class When(Strict):
    """Conditions, each named after the fact that it tests. All that are given must hold."""

    workflow: Names | None = None
    step: Names | None = None
    kind: Names | None = None
    """As given to `run.ask`. Else `plan` for a step with tools, `classify` for one value of a
    fixed set, `extract` for any other schema, and `generate` for text."""
    tenant: Names | None = None
    feature: Names | None = None
    data_class: Names | None = None
    """The submission's class or the workflow's. Either matches."""
    priority: Range | None = None
    input_tokens: Range | None = None
    """An estimate: a quarter of the request's bytes, and 1,000 for each image."""
    max_output_tokens: Range | None = None
    turn: Range | None = None
    """An agent's turn, from 1. Other steps match no range."""
    budget_left_usd: Range | None = None
    """Under the tightest cap. With no cap, it is endless."""
    time_left_ms: Range | None = None
    """Of the task's latency budget. With none, it is endless."""
    tools: bool | None = None
    images: bool | None = None
    checked: bool | None = None
    """Whether the step has a `check`."""
    queue_depth: dict[str, Range] | None = None
    """By tier, Tierline's calls in flight for each instance."""
    server_queue_depth: dict[str, Range] | None = None
    """By tier, the server's own queue. A server that does not say matches no range."""
    kv_cache_use: dict[str, Range] | None = None
    """By tier, the share of the server's KV cache that is in use, from 0 to 1."""

    @field_validator("*", mode="before")
    @classmethod
    def _is_not_blank(cls, condition: Any) -> Any:
        if condition is None or condition == {}:
            raise ValueError("it is empty, so it would always hold; fill it in or remove it")
        return condition

    def conditions(self) -> Iterator[tuple[str, str | None, Condition]]:
        """Each one's fact, the tier that it is about (if any), and its test."""
        for fact, condition in self:
            if isinstance(condition, dict):
                for tier, limits in condition.items():
                    yield fact, tier, limits
            elif condition is not None:
                yield fact, None, condition

    def check(self, facts: Facts) -> Iterator[tuple[bool, str]]:
        """For each condition, whether it holds, and the words for that."""
        for fact, tier, condition in self.conditions():
            value = getattr(facts.tiers.get(tier) if tier else facts, fact, None)
            name = f"{tier}'s {fact}" if tier else fact
            if isinstance(condition, Range):
                if value is None and fact in ENDLESS_WHEN_UNKNOWN:
                    value = math.inf
                value = float(value) if isinstance(value, Decimal) else value
                holds = condition.holds(value)
                shown = "(none)" if value is None else f"{value:.10g}"
                yield holds, f"{name} {shown} is {'' if holds else 'not '}{condition}"
            else:
                wanted = condition if isinstance(condition, list) else [condition]
                if fact == "data_class" and facts.other_data_class in wanted:
                    value = facts.other_data_class
                instead = "" if value in wanted else f", not {' or '.join(map(str, wanted))}"
                yield value in wanted, f"{name} is {value}{instead}"
