"""A canary's comparison in words, for a terminal or a page."""

from tierline.canary.canaries import Canary
from tierline.db.database import Database
from tierline.project.policies import current_version, load_policy
from tierline.reports.columns import Column, Table
from tierline.reports.figures import duration, moment, usd
from tierline_policies.canary.verdict import RISK, Measure
from tierline_policies.routing.policy import Policy

_KEYS = ("measure", "at", "baseline", "canary", "change", "tolerance", "verdict")
_VERDICTS = {
    "worse": "Worse: a measure is beyond its tolerance.",
    "no_worse": "No worse: every measure is within its tolerance.",
    "too_early": "Too early to say.",
}


def heading(canary: Canary) -> list[str]:
    lines = [
        f"Canary {canary.id}: {canary.version} on {canary.share * 100:g}% of tasks, beside "
        f"{canary.baseline_version}, from {moment(canary.started_at)}."
    ]
    if canary.note:
        lines.append(f"Note: {canary.note}")
    if canary.ended_at:
        state = canary.state.replace("_", " ").capitalize()
        lines.append(f"{state} at {moment(canary.ended_at)}: {canary.ended_because}")
        if canary.state == "rolled_back":
            lines.append("`tierline retry` takes the tasks that it failed to the policy in force.")
    else:
        first, again = _ages(canary).values()
        lines.append(f"A task is read {first} after it first runs, and again after {again}.")
    return lines


def new_floor_warnings(database: Database, policy: Policy) -> list[str]:
    if not (baseline := current_version(database)):
        return []
    known = [(rule.when, rule.route, rule.floor) for rule in load_policy(database, baseline).rules]
    return [
        f"Rule {number} has a new floor. Until it is certified, its steps pay for both tiers and "
        f"{rule.route[-1]} answers them, and that is what the canary measures; "
        "see `tierline policy status`."
        for number, rule in enumerate(policy.rules, 1)
        if rule.floor and (rule.when, rule.route, rule.floor) not in known
    ]


def comparison_table(canary: Canary) -> Table:
    comparison, ages = canary.comparison, _ages(canary)
    lines = [["tasks", "", *_counts(canary.tasks)]]
    for age, read in comparison.tasks_read.items():
        lines.append(["tasks read", ages[age], *_counts(read)])
        lines += [_row(m, ages[age]) for m in comparison.measures if m.age == age]
    rows = [{key: cell or None for key, cell in zip(_KEYS, line, strict=True)} for line in lines]
    columns = [Column(key, "Read after" * (key == "at"), blank="") for key in _KEYS]
    return Table("canary", f"Canary {canary.id}", rows, columns)


def conclusions(canary: Canary) -> list[str]:
    comparison, ages = canary.comparison, _ages(canary)
    lines = [
        f"{measure.name.capitalize()} at {ages[measure.age]}: {measure.note}"
        for measure in comparison.measures
        if measure.note
    ]
    lines.append(f"{_VERDICTS[comparison.verdict]} Verdicts hold at {1 - RISK:.0%} over all looks.")
    if comparison.verdict == "no_worse" and not canary.ended_at:
        lines.append("To put it into force, run `tierline policy canary promote`.")
    return lines


def _ages(canary: Canary) -> dict[str, str]:
    return {"deadline": duration(canary.deadline_s * 1000), "wait": duration(canary.wait_s * 1000)}


def _counts(arms: dict[str, int]) -> list[str]:
    return [f"{arms['baseline']:,}", f"{arms['canary']:,}", "", "", ""]


def _row(measure: Measure, age: str) -> list[str]:
    suffix = " points" if measure.unit == "rate" else "%"
    return [
        measure.name,
        age,
        _amount(measure.baseline, measure.unit),
        _amount(measure.canary, measure.unit),
        _change(measure, suffix),
        "off" if measure.tolerance is None else f"{measure.tolerance * 100:g}{suffix}",
        (measure.verdict or "").replace("_", " "),
    ]


def _change(measure: Measure, suffix: str) -> str:
    low = -1 if measure.low is None else measure.low
    if measure.baseline is None or measure.canary is None or (low, measure.high) == (-1, None):
        return "-"
    if measure.high is None:
        return f"{low * 100:+,.1f}{suffix} or more"
    return f"{low * 100:+,.1f} to {measure.high * 100:+,.1f}{suffix}"


def _amount(value: float | None, unit: str) -> str:
    if unit == "usd":
        return usd(None if value is None else f"{value:.9f}")
    return f"{value:.1%}" if unit == "rate" and value is not None else duration(value)
