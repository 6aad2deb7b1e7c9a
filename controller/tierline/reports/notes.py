"""What a report says in words: how complete its figures are, and where a tier loses money."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal

from tierline.db.queries import Queries
from tierline.ledger.doubts import commonest_doubts
from tierline.reports.columns import Row
from tierline.reports.figures import usd
from tierline.reports.kinds import SAVINGS
from tierline.reports.selection import GROUP, Selection
from tierline.reports.summary import baseline_of, summarise

_MOST_REASONS = 4
_NOT_OF_TASKS = {"adjustment_usd": "Differences from providers' bills", "eval_cost_usd": "Evals"}


def warnings_on(database: Queries, selection: Selection, total: Row) -> list[str]:
    def why(basis: str) -> str:
        only = selection.within(("tenant", "feature", "workflow")).only
        days = {"since": selection.since, "until": selection.until}
        reasons = commonest_doubts(database, basis=basis, **days, **only)
        named = f"Why: {'; '.join(reasons[:_MOST_REASONS])}. " if reasons else ""
        return f"{named}`doubt` in finance.charges gives each one's reason."

    def worth(name: str) -> str:
        return f", for {usd(total[name])}" if name in total else ""

    warnings = []
    if count := total.get("unpriced_charges"):
        warnings.append(
            f"Unpriced charges: {count:,}. The true cost is higher than shown; "
            "people's time needs `human_usd_per_hour` and its minutes, another agent's model "
            "a tier with its price, and a tool that calls a model a fee. " + why("unpriced")
        )
    if count := total.get("estimated_charges"):
        warnings.append(
            f"Estimated charges: {count:,}{worth('estimated_cost_usd')}. {why('estimated')}"
        )
    if count := total.get("over_hold_charges"):
        warnings.append(
            f"Charges above their hold: {count:,}. They count in full, so a cap may have been "
            "passed; `over_hold` in finance.charges marks them."
        )
    if count := total.get("pending"):
        warnings.append(
            f"Tasks with no outcome yet: {count:,}{worth('pending_cost_usd')}. "
            "Their cost counts, but they do not count as resolved."
        )
    if count := total.get("resolved_by_silence"):
        warnings.append(f"Resolved only because nothing was heard in time: {count:,}.")
    if total.get("idle_pending"):
        warnings.append(
            "Idle hardware is not yet counted in full: a day's is posted after it ends, "
            "or in part by `tierline hardware post`."
        )
    for name, what in _NOT_OF_TASKS.items():
        if amount := total.get(name):
            warnings.append(
                f"{what}: {usd(amount)}. "
                "They are in chargeback and margin, and not in cost per resolved task."
            )
    if count := total.get("tasks", 0) - total.get("valued_tasks", total.get("tasks", 0)):
        warnings.append(
            f"Tasks with no `value_usd`: {count:,}. Their cost counts, and no value. "
            "A row with no value shows no margin, but its cost is taken off the total."
        )
    if amount := total.get("unearned_value_usd"):
        warnings.append(f"Left out, since its tasks are not resolved: {usd(amount)} of value.")
    return warnings


def on_whole_months(selection: Selection) -> list[str]:
    if selection == selection.in_whole_months():
        return []
    return ["Charges go by the month of posting, so these dates take in their whole months."]


def scope_of(cap: Row) -> str:
    names = (f"{name} {cap[name]}" for name in ("tenant", "feature", "workflow") if cap[name])
    limits = ["overflow only"] * cap["overflow"] + ["a daily cap"] * (cap["per"] == "day")
    return (", ".join(names) or "everything") + (f" ({', '.join(limits)})" if limits else "")


def reached_caps(caps: Sequence[Row]) -> list[str]:
    def when(cap: Row) -> str:
        period = cap.get("month") or cap.get("quarter") or "some month"
        return "today" if cap["per"] == "day" else f"in {period}"

    return [
        f"The cap on {scope_of(cap)} was reached {when(cap)}: it is spent, or refused a call."
        for cap in caps
        if cap["reached"]
    ]


def savings_caveat(baseline: str) -> str:
    return (
        f"Savings are an estimate: each step's last answer, token for token, at {baseline}'s "
        "prices, as if right the first time and with no rework. "
        "A learned tier's takes the mean tokens of the step's other answers. "
        f"What {baseline} did itself stands at its real cost, with its rework."
    )


def losing_steps(database: Queries, selection: Selection) -> list[str]:
    """Steps on which a tier, with its rework, cost more than the baseline would have."""
    baseline = baseline_of(database, selection)
    # The baseline's own rows are needed, whichever tier was asked for.
    by_step = replace(selection.within((*GROUP, "step")), by=SAVINGS.usual_by, currency=None)
    rows = summarise(database, SAVINGS, by_step)["rows"]
    return losses_in(rows, baseline, selection.only.get("tier"))


def losses_in(rows: Sequence[Row], baseline: str, only_tier: str | None = None) -> list[str]:
    """From the savings by workflow, step and tier."""
    # The baseline causes rework too. Where it has served the step, that is allowed for.
    usual_rework_usd = {
        (row["workflow"], row["step"]): row["rework_cost_usd"] / row["accepted"]
        for row in rows
        if row["tier"] == baseline and row["accepted"]
    }
    losses = []
    for row in rows:
        allowed_usd = row["accepted"] * usual_rework_usd.get((row["workflow"], row["step"]), 0)
        loss_usd: Decimal = -row["estimated_savings_usd"] - allowed_usd
        # Calls that only failed say nothing of a tier's answers.
        has_answered = row["accepted"] or row["rejected"]
        if loss_usd > 0 and has_answered and only_tier in (None, row["tier"]):
            text = (
                f"The {row['tier']} tier loses money on step '{row['step']}' of {row['workflow']}: "
                f"{usd(row['cost_usd'])} in calls and {usd(row['rework_cost_usd'])} in rework, "
                f"against an estimated {usd(row['estimated_baseline_usd'] + allowed_usd)} "
                f"on {baseline}."
            )
            losses.append((loss_usd, text))
    losses += _idle_losses(rows, only_tier)
    return [text for _, text in sorted(losses, reverse=True)]


def _idle_losses(rows: Sequence[Row], only_tier: str | None) -> Iterator[tuple[Decimal, str]]:
    saved_usd: defaultdict[str, Decimal] = defaultdict(Decimal)
    idle_usd: defaultdict[str, Decimal] = defaultdict(Decimal)
    for row in rows:
        if row["step"]:
            saved_usd[row["tier"]] += row["estimated_savings_usd"]
        elif row["tier"] and only_tier in (None, row["tier"]):
            idle_usd[row["tier"]] += row["cost_usd"]
    for tier, idle in idle_usd.items():
        if idle > max(saved := saved_usd[tier], Decimal(0)):
            work = f"saved an estimated {usd(saved)}"
            if saved < 0:
                work = f"lost an estimated {usd(-saved)} more"
            text = f"The {tier} tier loses money by standing idle: that cost {usd(idle)}"
            yield idle - saved, f"{text}, and its work {work}."
