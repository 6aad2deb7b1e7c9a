"""The reports. Each sums the lines under a finance relation, so it cannot differ from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tierline.base.json_output import LATENCY_PARTS
from tierline.reports.selection import GROUP, PERIODS


@dataclass(frozen=True)
class Kind:
    """Once in KINDS, it is a choice of `report --of` and `export --of`, and a workbook's sheet."""

    name: str
    title: str
    about: str
    source: str
    """A relation or a subquery, with `day`, `lines`, the dimensions and what is summed."""
    dimensions: tuple[str, ...]
    usual_by: tuple[str, ...]
    counts: tuple[str, ...]
    amounts: tuple[str, ...]
    """Summed like counts, but not whole numbers."""
    derived: Mapping[str, str] = field(default_factory=dict)
    """SQL over the sums. A ratio is never averaged."""
    shown: tuple[str, ...] = ()
    """The columns that fit in a terminal."""
    hidden: tuple[str, ...] = ()
    intervals: tuple[str, ...] = ()
    """Columns that the whole report adds to the sums."""
    is_monthly: bool = False
    has_total: bool = True
    when_empty: str = ""
    """What to say if the cause is not that no task matches."""

    @property
    def periods(self) -> tuple[str, ...]:
        return ("month", "quarter") if self.is_monthly else tuple(PERIODS)

    def can_go_by(self, names: Iterable[str]) -> bool:
        return {*names} <= {*self.periods, *self.dimensions}


def _rate(part: str, whole: str) -> str:
    return f"tierline.ratio({part}, {whole})::float"


FOR_INTERVALS = ("resolved_cost", "squared_cost")
_VALUE = "CASE WHEN valued > 0 THEN value_usd END"
_PRICED = "CASE WHEN lines = 0 OR lines > unpriced_charges THEN cost_usd END"
_UNIT_COSTS = {
    "cost_per_resolved_usd": "tierline.ratio(cost_usd, resolved)",
    "loaded_cost_per_resolved_usd": "tierline.ratio(cost_usd + idle_cost_usd, resolved)",
    "rework_rate": _rate("reworked", "finished"),
}

COST = Kind(
    "cost",
    "Unit costs",
    "Cost per resolved task, by the day on which each task was submitted.",
    "tierline.cost_lines",
    GROUP,
    ("workflow", "policy_version"),
    counts=(
        *("tasks", "finished", "resolved", "pending", "reworked", "model_steps", "escalated_steps"),
        *("unpriced_charges", "estimated_charges", "resolved_by_silence", "resolved_first_time"),
        *("failed", "redos", "over_hold_charges", "valued", "charges_awaiting_idle"),
    ),
    amounts=(
        *("cost_usd", "idle_cost_usd", "value_usd", "pending_cost_usd", "estimated_cost_usd"),
        *("rejected_cost_usd", "failed_cost_usd", "rework_cost_usd", "adjustment_usd"),
        *("eval_cost_usd", *FOR_INTERVALS),
    ),
    derived={
        "value_usd": _VALUE,
        **_UNIT_COSTS,
        "escalation_rate": _rate("escalated_steps", "model_steps"),
        "idle_pending": "charges_awaiting_idle > 0",
    },
    shown=(
        *("tasks", "resolved", "cost_usd", "cost_per_resolved_usd", "idle_cost_usd"),
        *("loaded_cost_per_resolved_usd", "rework_rate", "escalation_rate"),
    ),
    hidden=("valued", "charges_awaiting_idle", *FOR_INTERVALS),
    intervals=(
        *("cost_per_resolved_low_usd", "cost_per_resolved_high_usd"),
        *("rework_rate_low", "rework_rate_high"),
    ),
)
SPEND = Kind(
    "spend",
    "Spend",
    "Where the money went, and how much of it bought nothing.",
    "tierline.all_spend_lines",
    (*GROUP, "step", "tier", "tier_fingerprint", "provider", "model", "machine", "kind", "purpose"),
    ("tier", "model", "kind"),
    counts=(
        *("calls", "input_tokens", "cached_input_tokens", "output_tokens"),
        *("unpriced_charges", "estimated_charges"),
    ),
    amounts=("cost_usd", "rejected_cost_usd", "failed_cost_usd", "wasted_cost_usd"),
    derived={"cost_usd": _PRICED},
    shown=(
        *("calls", "input_tokens", "output_tokens"),
        *("cost_usd", "rejected_cost_usd", "failed_cost_usd"),
    ),
)
REWORK = Kind(
    "rework",
    "Rework",
    "Rework, charged to the step and tier that caused it.",
    "tierline.cause_lines",
    (*GROUP, "step", "tier"),
    ("workflow", "step", "tier"),
    counts=("accepted", "rejected", "reworked", "unpriced_charges"),
    amounts=("cost_usd", "rework_cost_usd"),
    derived={
        "reworked_share": _rate("reworked", "accepted"),
        "cost_per_accepted_usd": "tierline.ratio(cost_usd + rework_cost_usd, accepted)",
    },
    shown=(
        *("accepted", "rejected", "reworked", "reworked_share"),
        *("cost_usd", "rework_cost_usd", "cost_per_accepted_usd"),
    ),
)
SAVINGS = Kind(
    "savings",
    "Savings (estimate)",
    "Cost against what the baseline tier would have cost.",
    "(SELECT * FROM tierline.savings_lines WHERE baseline_tier = :baseline)",
    (*GROUP, "step", "tier"),
    ("workflow", "step", "tier"),
    counts=("accepted", "rejected", "unpriced_charges"),
    amounts=("cost_usd", "rework_cost_usd", "estimated_baseline_usd"),
    derived={
        "estimated_savings_usd": "trim_scale(estimated_baseline_usd - cost_usd - rework_cost_usd)"
    },
    shown=(
        *("accepted", "cost_usd", "rework_cost_usd"),
        *("estimated_baseline_usd", "estimated_savings_usd"),
    ),
)
MARGIN = Kind(
    "margin",
    "Margin",
    "What tasks earned, less their whole cost.",
    "tierline.margin_lines",
    GROUP,
    ("feature",),
    counts=("tasks", "valued_tasks", "unpriced_charges"),
    amounts=("value_usd", "unearned_value_usd", "cost_usd"),
    derived={
        "value_usd": "CASE WHEN valued_tasks > 0 THEN value_usd END",
        "margin_usd": "CASE WHEN valued_tasks > 0 THEN trim_scale(value_usd - cost_usd) END",
        "margin_rate": _rate("value_usd - cost_usd", "value_usd"),
    },
    shown=("tasks", "valued_tasks", "value_usd", "cost_usd", "margin_usd", "margin_rate"),
)
CHARGEBACK = Kind(
    "chargeback",
    "Chargeback",
    "Every charge, by the month in which it was posted.",
    "(SELECT period AS day, * FROM tierline.chargeback_lines)",
    ("tenant", "feature", "workflow", "kind", "purpose"),
    ("month", "tenant", "feature"),
    counts=("unpriced_charges",),
    amounts=("cost_usd", "late_cost_usd"),
    derived={"cost_usd": _PRICED},
    shown=("cost_usd", "late_cost_usd"),
    is_monthly=True,
)
UTILISATION = Kind(
    "utilisation",
    "Utilisation",
    "Own hardware's hours and bill, busy and idle.",
    "(SELECT 1 AS lines, * FROM finance.utilisation)",
    ("machine",),
    ("machine",),
    counts=(),
    amounts=("instance_hours", "busy_hours", "bill_usd", "busy_cost_usd", "idle_cost_usd"),
    derived={"utilisation": _rate("busy_hours", "instance_hours")},
    shown=(
        *("instance_hours", "busy_hours", "utilisation"),
        *("bill_usd", "busy_cost_usd", "idle_cost_usd"),
    ),
    when_empty="No hardware is posted yet. `tierline hardware post` posts it up to now.",
)
# Spending stops short of a cap, so only its last alert tells. For a daily cap, today's.
_CAP_IS_REACHED = """EXISTS (
    SELECT FROM tierline.accounts a
    WHERE (a.tenant, a.feature, a.workflow, a.is_overflow) = (
              coalesce(b.tenant, ''), coalesce(b.feature, ''), coalesce(b.workflow, ''), b.overflow)
      AND date_trunc('month', starts_at AT TIME ZONE tierline.timezone()) = period
      AND CASE WHEN ends_at - starts_at < interval '2 days' THEN per = 'day' AND ends_at > now()
               ELSE per = 'month' END
      AND cap_usd = ANY (alerted_usd))"""
BUDGETS = Kind(
    "budgets",
    "Budgets",
    "Each cap against actual spend. An empty scope means all.",
    f"""(SELECT DISTINCT ON (period, tenant, feature, workflow, per, overflow)
               1 AS lines, period AS day, {_CAP_IS_REACHED}::integer AS reached_caps, *
        FROM finance.budgets b
        ORDER BY period, tenant, feature, workflow, per, overflow, cap_usd)""",
    ("tenant", "feature", "workflow", "per", "overflow"),
    ("month", "tenant", "feature", "workflow", "per", "overflow"),
    counts=("reached_caps",),
    amounts=(
        *("budget_usd", "actual_usd", "remaining_usd", "forecast_usd", "whole_cost_usd"),
        *("estimated_usd", "doubtful_usd"),
    ),
    derived={
        "used_share": _rate("actual_usd + doubtful_usd", "budget_usd"),
        "reached": "reached_caps > 0",
    },
    hidden=("reached_caps",),
    shown=(
        *("budget_usd", "actual_usd", "doubtful_usd", "remaining_usd", "used_share"),
        *("forecast_usd", "whole_cost_usd"),
    ),
    is_monthly=True,
    # Caps overlap, so their sum means nothing.
    has_total=False,
    when_empty="No cap was in force. Add `budgets` to the config.",
)
CLOSED = Kind(
    "closed",
    "Closed months",
    "Unit costs as they stood when each month was closed.",
    "(SELECT 1 AS lines, period AS day, (value_usd IS NOT NULL)::integer AS valued, * "
    "FROM finance.closed_unit_costs)",
    GROUP,
    ("month", "feature"),
    counts=(
        *("tasks", "finished", "resolved", "pending", "reworked"),
        *("unpriced_charges", "estimated_charges", "valued"),
    ),
    amounts=("cost_usd", "idle_cost_usd", "rework_cost_usd", "value_usd"),
    derived={"value_usd": _VALUE, **_UNIT_COSTS},
    shown=COST.shown[:-1],
    hidden=("valued",),
    is_monthly=True,
    when_empty="No closed month matches. `tierline close MONTH` closes one.",
)
MEAN_TIMES = Kind(
    "times",
    "Mean times",
    "Where a finished task's time went.",
    "(SELECT lines AS finished, * FROM tierline.time_sums_now)",
    GROUP,
    COST.usual_by,
    counts=("finished", "budgeted", "breached", "network_estimated"),
    amounts=(*(f"{part}_ms" for part in ("total", *LATENCY_PARTS)), "hops"),
    derived={
        name: f"round({name} / nullif(finished, 0), 3)::float"
        for name in (*(f"{part}_ms" for part in ("total", *LATENCY_PARTS)), "hops")
    }
    | {"network_estimated": "network_estimated > 0"},
)

KINDS = {
    kind.name: kind
    for kind in (COST, SPEND, REWORK, SAVINGS, MARGIN, CHARGEBACK, BUDGETS, UTILISATION, CLOSED)
}
