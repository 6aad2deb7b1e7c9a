"""How a canary looks in a terminal."""

import click

from tierline.base.terminal import harmless, print_table
from tierline.canary.canaries import Canary
from tierline.canary.text import comparison_rows, conclusions
from tierline.reports.figures import duration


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
        if canary.state == "rolled_back":
            lines.append("`tierline retry` takes the tasks that it failed to the policy in force.")
    else:
        lines.append(
            f"A task is read {duration(canary.deadline_s * 1000)} after it first runs, "
            f"and again after {duration(canary.wait_s * 1000)}."
        )
    click.echo(harmless("\n".join(lines)))


def print_comparison(canary: Canary) -> None:
    click.echo()
    print_table(
        ["", "at", ">baseline", ">canary", ">change", ">tolerance", "verdict"],
        comparison_rows(canary),
    )
    click.echo("\n" + "\n".join(conclusions(canary)))
