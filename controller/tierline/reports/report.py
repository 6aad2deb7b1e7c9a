"""A whole report: its sums, their intervals, and what there is to say about them."""

from dataclasses import replace
from decimal import Decimal

from tierline.db.queries import Queries, Row
from tierline.reports.intervals import share_interval, unit_cost_factors
from tierline.reports.kinds import (
    BUDGETS,
    CHARGEBACK,
    CLOSED,
    COST,
    FOR_INTERVALS,
    MEAN_TIMES,
    REWORK,
    SAVINGS,
    SPEND,
    UTILISATION,
    Kind,
)
from tierline.reports.notes import (
    losing_steps,
    on_whole_months,
    reached_caps,
    savings_caveat,
    warnings_on,
)
from tierline.reports.selection import GROUP, Selection
from tierline.reports.summary import Summary, baseline_of, configured_baseline, summarise

_COST_WITH_SPREAD = replace(COST, hidden=tuple({*COST.hidden} - {*FOR_INTERVALS}))
# Evals, and differences from bills, which have no step, are no part of the cost report.
_CALLS = replace(
    SPEND,
    source=f"(SELECT * FROM {SPEND.source} WHERE purpose <> 'eval' AND step IS NOT NULL)",
    counts=("calls", "unpriced_charges"),
    amounts=("cost_usd",),
)


def build_report(database: Queries, kind: Kind, selection: Selection) -> Row:
    """`total`, `rows`, `warnings` and `findings`; for cost, also `latency` and `tiers`."""
    if kind is COST:
        report = unit_costs(database, selection)
        report["latency"] = summarise(database, MEAN_TIMES, replace(selection, currency=None))
        report["tiers"] = _by_fingerprint(database, selection)
    else:
        report = summarise(database, kind, selection)
    if kind is CHARGEBACK and _is_closed(database, selection):
        closed = "These months are closed: what comes late for them is posted in an open one."
        report["warnings"] = [*warnings_on(database, selection, report["total"]), closed]
    else:
        total = _completeness(database, kind, selection, report["total"])
        report["warnings"] = warnings_on(database, selection, total)
    if kind is CHARGEBACK:
        report["warnings"] += on_whole_months(selection)
    has_baseline = selection.baseline or configured_baseline(database)
    is_about_steps = has_baseline and kind in (COST, REWORK, SAVINGS)
    report["findings"] = losing_steps(database, selection) if is_about_steps else []
    if kind is BUDGETS:
        report["findings"] = reached_caps(report["rows"])
    if kind is SAVINGS:
        report["baseline_tier"] = baseline = baseline_of(database, selection)
        report["warnings"].append(savings_caveat(baseline))
    return report | ({"currency": selection.currency} if selection.currency else {})


def unit_costs(database: Queries, selection: Selection) -> Summary:
    report = summarise(database, _COST_WITH_SPREAD, selection)
    for row in (report["total"], *report["rows"]):
        factors = unit_cost_factors(row) or (None, None)
        for end, factor in zip(("low", "high"), factors, strict=True):
            cost_usd = factor and Decimal(f"{float(row['cost_per_resolved_usd']) * factor:.4g}")
            row[f"cost_per_resolved_{end}_usd"] = cost_usd
        rates = share_interval(row["reworked"], row["finished"]) if row["finished"] else None
        row["rework_rate_low"], row["rework_rate_high"] = (
            [round(rate, 4) for rate in rates] if rates else (None, None)
        )
        for name in FOR_INTERVALS:
            del row[name]
    return report


def _is_closed(database: Queries, selection: Selection) -> bool:
    last_month = database.value("SELECT closed_through FROM tierline.settings")
    return bool(last_month and selection.until and selection.until.replace(day=1) <= last_month)


def _completeness(database: Queries, kind: Kind, selection: Selection, total: Row) -> Row:
    """A report that cannot tell what is pending, estimated or unpriced takes it from the tasks."""
    if kind in (COST, UTILISATION, CLOSED):
        return total
    if kind.is_monthly:
        selection = selection.in_whole_months()
    by_workflow = replace(selection.within(GROUP), by=["workflow"], currency=None)
    of_tasks = summarise(database, COST, by_workflow)
    borrowed = ["unpriced_charges", "estimated_charges", "estimated_cost_usd", "idle_pending"]
    borrowed += [] if kind is SPEND or kind.is_monthly else ["pending", "pending_cost_usd"]
    if "estimated_charges" in total:
        borrowed.remove("estimated_cost_usd")
    return {name: of_tasks["total"][name] for name in borrowed} | total


def _by_fingerprint(database: Queries, selection: Selection) -> list[Row]:
    by = ("tier", "tier_fingerprint", "model")
    rows = summarise(database, _CALLS, replace(selection, by=by, currency=None))["rows"]
    query = "SELECT tier_fingerprint, first_seen_at FROM finance.tier_fingerprints"
    first_seen = {row["tier_fingerprint"]: row["first_seen_at"] for row in database.rows(query)}
    called = [
        {name: row[name] for name in (*by, "calls", "cost_usd")}
        | {"first_seen_at": first_seen.get(row["tier_fingerprint"])}
        for row in rows
        if row["tier"] and row["calls"]
    ]
    return sorted(called, key=lambda row: (row["tier"], str(row["first_seen_at"])))
