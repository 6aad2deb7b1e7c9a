"""A plan's tables, as the terminal and the page both lay them out."""

from dataclasses import dataclass
from typing import Any, Literal

Row = dict[str, Any]
Form = Literal["text", "code", "count", "usd", "percent", "ms"]


@dataclass(frozen=True)
class Field:
    key: str
    header: str
    form: Form = "text"
    blank: str = "\u2013"


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    about: str
    rows: list[Row]
    fields: list[Field]


_STEP, _OPTION = Field("step", "Step"), Field("option", "Option")
_STATUS = Field("status", "Status")
_MONTHLY = Field("monthly_usd", "A month", "usd")
_WITH_PREFILL = Field("instances_with_prefill", "With prefill", "count")
_INSTANCES = Field("instances", "Instances", "count")
_UTILISATION = Field("utilisation", "Utilisation", "percent")
_RULED_OUT = Field("ruled_out", "Ruled out because", blank="")
_BREAK_EVEN = Field("break_even", "Break-even, a month")


def sections(plan: Row) -> list[Section]:
    """Those that have rows."""
    grown = plan["fivefold"]
    assumptions = [row | {"value": value_text(row["value"])} for row in plan["assumptions"]]
    machines = plan["traffic"]["machines"] if plan["traffic"] else []
    every = [
        Section(
            "steps",
            "Each step, and the five numbers that decide",
            "Hardware and people that steps share are counted once, and split by work.",
            plan["steps"],
            [
                *(_STEP, Field("answer", "Answer"), _MONTHLY),
                Field("calls_per_month", "Calls a month", "count"),
                Field("p95_context_tokens", "p95 context", "count"),
                Field("p95_output_tokens", "p95 output", "count"),
                Field("peak_concurrency", "Peak concurrency", "count"),
                Field("latency_target_ms", "Latency target", "ms"),
                Field("quality_bar", "Quality bar", "percent", "none set"),
            ],
        ),
        Section(
            "hardware",
            "Hardware for this plan",
            f"Payback: {plan['total']['payback']}.",
            plan["hardware"],
            [
                *(Field("hardware", "Hardware"), Field("steps", "Steps"), _INSTANCES),
                *(_UTILISATION, Field("hardware_usd", "A month", "usd"), _BREAK_EVEN),
            ],
        ),
        Section(
            "sizes",
            "Can each option serve it?",
            "Instances = ceil(peak concurrency x mean output tokens / tokens a second / latency "
            "target), where tokens a second are of all the requests that an instance serves at "
            "once. Costs use the figure with prefill, which also keeps up with the mean load.",
            plan["options"],
            [
                *(_STEP, _OPTION, Field("quality", "Quality", "percent", "unknown")),
                Field("one_request_ms", "One p95 request", "ms", "unknown"),
                *(_INSTANCES, _WITH_PREFILL, _UTILISATION, _RULED_OUT),
            ],
        ),
        Section(
            "costs",
            "What each option costs in a month",
            "For the step alone, bearing all of the hardware and people, so rows do not add up. "
            "Tokens include rejected answers, paid for again on the API.",
            plan["options"],
            [
                *(_STEP, _OPTION, _STATUS, Field("hardware_usd", "Hardware", "usd")),
                *(Field("people_usd", "People", "usd"), Field("token_usd", "Tokens", "usd")),
                *(Field("monthly_usd", "Total", "usd"), _BREAK_EVEN, Field("payback", "Payback")),
            ],
        ),
        Section(
            "fivefold",
            "If tokens per task grow fivefold",
            grown["verdict"],
            grown["options"],
            [_STEP, _OPTION, _STATUS, _INSTANCES, _WITH_PREFILL, _MONTHLY, _RULED_OUT],
        ),
        Section(
            "machines",
            "Hardware as it has run",
            "Over the same days, and not scaled to a month.",
            [row | {"instance_hours": value_text(row["instance_hours"])} for row in machines],
            [
                *(Field("machine", "Machine"), Field("instance_hours", "Instance hours")),
                *(_UTILISATION, Field("bill_usd", "Bill", "usd"), Field("idle_usd", "Idle", "usd")),
            ],
        ),
        Section(
            "assumptions",
            "Inputs, and where each came from",
            plan["traffic"]["sample"] if plan["traffic"] else "No stored traffic was read.",
            assumptions,
            [
                *(Field("about", "Of"), Field("input", "Input", "code"), Field("value", "Value")),
                *(Field("source", "Source"), Field("how", "How", blank="")),
            ],
        ),
    ]
    return [section for section in every if section.rows]


def value_text(number: float | None) -> str | None:
    if number is None:
        return None
    return f"{number:,.0f}" if number >= 1000 else f"{number:.4g}"
