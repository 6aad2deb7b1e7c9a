"""A canary's comparison in words, for a terminal or a page."""

from tierline.canary.canaries import Canary
from tierline.reports.figures import duration, usd
from tierline_policies.canary.verdict import RISK, Measure

COLUMNS = ("measure", "at", "baseline", "canary", "change", "tolerance", "verdict")
_VERDICTS = {
    "worse": "Worse: a measure is beyond its tolerance.",
    "no_worse": "No worse: every measure is within its tolerance.",
    "too_early": "Too early to say.",
}


def comparison_rows(canary: Canary) -> list[list[str]]:
    """With a cell for each of COLUMNS."""
    comparison, ages = canary.comparison, _ages(canary)
    rows = [["tasks", "", *_counts(canary.tasks)]]
    for age, read in comparison.tasks_read.items():
        rows.append(["tasks read", ages[age], *_counts(read)])
        rows += [_row(m, ages[age]) for m in comparison.measures if m.age == age]
    return rows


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
