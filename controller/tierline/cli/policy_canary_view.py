"""How a canary looks in a terminal."""

import click

from tierline.cli.display import harmless, percent, print_table
from tierline.reports.figures import duration, usd
from tierline.store.canary import Canary
from tierline_policies.canary import RISK, Measure

_VERDICTS = {
    "worse": "Worse: a measure is beyond its tolerance.",
    "no_worse": "No worse: every measure is within its tolerance.",
    "too_early": "Too early to say.",
}


def print_heading(canary: Canary) -> None:
    lines = [
        f"Canary {canary.id}: {canary.version} on {canary.share * 100:g}% of tasks, beside "
        f"{canary.baseline_version}, from {canary.started_at.astimezone():%Y-%m-%d %H:%M:%S}."
    ]
    if canary.note:
        lines.append(f"Note: {canary.note}")
    if canary.ended_at:
        lines.append(
            f"{canary.state.replace('_', ' ').capitalize()} at "
            f"{canary.ended_at.astimezone():%Y-%m-%d %H:%M:%S}: {canary.ended_because}"
        )
    else:
        lines.append(
            f"A task is read {duration(canary.deadline_s * 1000)} after it first runs, "
            f"and again after {duration(canary.wait_s * 1000)}."
        )
    click.echo(harmless("\n".join(lines)))


def print_comparison(canary: Canary) -> None:
    comparison = canary.comparison
    ages = {"deadline": duration(canary.deadline_s * 1000), "wait": duration(canary.wait_s * 1000)}
    rows: list[list[str]] = [["tasks", "", *_counts(canary.tasks)]]
    for age, read in comparison.tasks_read.items():
        rows.append(["tasks read", ages[age], *_counts(read)])
        rows += [_row(m, ages[age]) for m in comparison.measures if m.age == age]
    click.echo()
    print_table(["", "at", ">baseline", ">canary", ">change", ">tolerance", "verdict"], rows)
    click.echo()
    for measure in comparison.measures:
        if measure.note:
            click.echo(f"{measure.name.capitalize()} at {ages[measure.age]}: {measure.note}")
    click.echo(f"{_VERDICTS[comparison.verdict]} Verdicts hold at {1 - RISK:.0%} over all looks.")
    if comparison.verdict == "no_worse" and not canary.ended_at:
        click.echo("To put it into force, run `tierline policy canary promote`.")


def _counts(arms: dict[str, int]) -> list[str]:
    return [f"{arms['baseline']:,}", f"{arms['canary']:,}"]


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
    return percent(value) if unit == "rate" else duration(value)
