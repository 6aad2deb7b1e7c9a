"""The config's `evals`: labelled sets, with their targets, gates and schedules."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, WithJsonSchema, model_validator

from tierline.base.durations import Seconds, to_seconds
from tierline.base.validation import Name, Strict, Usd
from tierline_policies.routing.quality import Pattern, from_percent


def _at_least_a_minute(written: Any) -> float:
    # `every: 1` would otherwise pay for the whole set every second.
    if not isinstance(written, str) or (seconds := to_seconds(written)) < 60:
        raise ValueError(f"{written!r} is not a time of a minute or more; write it as 6h or 1d")
    return seconds


_WRITTEN_SHARE = WithJsonSchema({"type": ["number", "string"]})
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(from_percent), _WRITTEN_SHARE]
Rise = Annotated[
    float, Field(ge=0, allow_inf_nan=False), BeforeValidator(from_percent), _WRITTEN_SHARE
]
Period = Annotated[float, BeforeValidator(_at_least_a_minute), WithJsonSchema({"type": "string"})]


class EvalGate(Strict):
    min_accuracy: Share | None = None
    max_drop: Share | None = None
    """Of accuracy since the baseline: 0.02 is two points."""
    max_cost_rise: Rise | None = None
    max_latency_rise: Rise | None = None
    """Fails a run only if the rise is also beyond chance."""


class ToolResult(Strict):
    tool: Name
    arguments: dict[str, JsonValue] = Field(default={}, alias="with")
    """Only for calls that have these arguments."""
    returns: JsonValue = None
    raises: str | None = None


def _as_entries(written: Any) -> Any:
    if isinstance(written, dict):
        return [{"tool": tool, "returns": result} for tool, result in written.items()]
    return written


ToolResults = Annotated[
    list[ToolResult],
    BeforeValidator(_as_entries, json_schema_input_type=list[ToolResult] | dict[str, JsonValue]),
]


class EvalSet(Strict):
    workflow: Name
    file: str
    """From the config's folder."""
    output: Name | None = None
    """The column of expected outputs; by default `expected`."""
    steps: dict[Name, Name] = {}
    """For a step's name or path, the column of its expected answers."""
    must_resolve: bool = False
    """A case is right only if its workflow calls `run.resolve()`."""
    compare: Pattern | None = None
    """A regular expression. Only its last match in an answer is compared."""
    tools: ToolResults = []
    """For the cases that give no result of their own."""
    signals: dict[str, JsonValue] = {}
    """By a wait's or a question's name or path, its answer. `null` is a timeout."""

    tiers: list[str] = []
    policies: list[str] = []
    """With `tiers`, the targets, unless flags name others. By default, the policy in force."""
    gate: EvalGate = EvalGate()
    every: Period | None = None
    """How often runners start it, a minute or more. It needs `budget_usd`."""
    budget_usd: Usd | None = None
    """A cap on one run's model and tool charges."""
    timeout: Seconds = 3600
    concurrency: int = Field(default=4, ge=1, le=256)
    tenant: Name | None = None
    feature: Name | None = None
    data_class: Name | None = None

    sheet: str | None = None
    encoding: str | None = None
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["dmy", "mdy"] | None = None

    @model_validator(mode="after")
    def _caps_what_nobody_watches(self) -> Self:
        if self.every and self.budget_usd is None:
            raise ValueError("a scheduled eval spends unwatched; give it a `budget_usd`")
        return self
