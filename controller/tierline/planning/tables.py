"""A plan's tables, as the terminal and the page both lay them out."""

from tierline.reports.columns import Column, Row, Table

_MONTHLY = Column("monthly_usd", "A month")
_INSTANCES = Column("instances", form="count")
_WITH_PREFILL = Column("instances_with_prefill", "With prefill", "count")
_RULED_OUT = Column("ruled_out", "Ruled out because", blank="")
_BREAK_EVEN = Column("break_even", "Break-even, a month")


def plan_tables(plan: Row) -> list[Table]:
    """Those that have rows."""
    grown, traffic = plan["fivefold"], plan["traffic"] or {}
    machines = traffic.get("machines", [])
    every = [
        Table(
            "steps",
            "Each step, and the five numbers that decide",
            plan["steps"],
            [
                *("step", "answer", _MONTHLY, Column("calls_per_month", "Calls a month")),
                Column("p95_context_tokens", "p95 context"),
                Column("p95_output_tokens", "p95 output"),
                *(Column("peak_concurrency", form="count"), "latency_target_ms"),
                Column("quality_bar", form="percent", blank="none set"),
            ],
            about="Hardware and people that steps share are counted once, and split by work.",
        ),
        Table(
            "hardware",
            "Hardware for this plan",
            plan["hardware"],
            [
                *("hardware", "steps", _INSTANCES, "utilisation"),
                *(Column("hardware_usd", "A month"), _BREAK_EVEN),
            ],
            about=f"Payback: {plan['total']['payback']}.",
        ),
        Table(
            "sizes",
            "Can each option serve it?",
            plan["options"],
            [
                *("step", "option", Column("quality", blank="unknown")),
                Column("one_request_ms", "One p95 request", blank="unknown"),
                *(_INSTANCES, _WITH_PREFILL, "utilisation", _RULED_OUT),
            ],
            about="Instances = ceil(peak concurrency x mean output tokens / tokens a second / "
            "latency target), where tokens a second are of all the requests that an instance "
            "serves at once. Costs use the figure with prefill, which also keeps up with the mean "
            "load.",
        ),
        Table(
            "costs",
            "What each option costs in a month",
            plan["options"],
            [
                *("step", "option", "status", "hardware_usd", "people_usd"),
                *(Column("token_usd", "Tokens"), Column("monthly_usd", "Total")),
                *(_BREAK_EVEN, "payback"),
            ],
            about="For the step alone, bearing all of the hardware and people, so rows do not add "
            "up. Tokens include rejected answers, paid for again on the API.",
        ),
        Table(
            "fivefold",
            "If tokens per task grow fivefold",
            grown["options"],
            ["step", "option", "status", _INSTANCES, _WITH_PREFILL, _MONTHLY, _RULED_OUT],
            about=grown["verdict"],
        ),
        Table(
            "machines",
            "Hardware as it has run",
            [row | {"instance_hours": value_text(row["instance_hours"])} for row in machines],
            ["machine", "instance_hours", "utilisation", "bill_usd", "idle_usd"],
            about="Over the same days, and not scaled to a month.",
        ),
        Table(
            "assumptions",
            "Inputs, and where each came from",
            [row | {"value": value_text(row["value"])} for row in plan["assumptions"]],
            [Column("about", "Of"), Column("input", form="code"), "value", "source", "how"],
            about=traffic.get("sample", "No stored traffic was read."),
        ),
    ]
    return [table for table in every if table.rows]


def value_text(number: float | None) -> str | None:
    if number is None:
        return None
    return f"{number:,.0f}" if number >= 1000 else f"{number:.4g}"
