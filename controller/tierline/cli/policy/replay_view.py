"""A replay and a tuning, as a terminal shows them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

from tierline.base.terminal import print_diff, print_table
from tierline.cli.display import print_paragraph, print_section, say
from tierline.reports.figures import at_most, counted, duration, percent, usd
from tierline.tuning.curves import curve_table, describe_choice

Format = Callable[[Any], str]

_MOST_LINES = 12
_POINTS_SHOWN = 10


_ROWS: dict[str, tuple[str, Format]] = {
    "cost_per_resolved_usd": ("cost per resolved task", usd),
    "cost_per_task_usd": ("cost per task", usd),
    "rework_rate": ("rework rate", percent),
    "latency_p50_ms": ("latency p50", duration),
    "latency_p95_ms": ("latency p95", duration),
}


def print_replay(result: dict[str, Any], tasks_are: str = "tasks") -> None:
    click.echo(
        f"{result['version']} on {result['tasks']:,} {tasks_are} with {result['steps']:,} model "
        "steps. 95% intervals are in brackets.\n"
    )
    rows = [(*_ROWS[name], sides) for name, sides in result["figures"].items()]
    rows += [(f"steps ending on {t}", percent, sides) for t, sides in result["tier_mix"].items()]
    print_table(
        ["", "today", "candidate", "difference"],
        [
            (
                label,
                _cell(sides["today"], show),
                _cell(sides["candidate"], show),
                _cell(sides["difference"], _signed(show)),
            )
            for label, show, sides in rows
        ],
    )
    _print_list("Floors", [f"{_step(row)}: {row['message']}." for row in result["floors"]])
    _print_list("Estimated", [f"{_steps(row)}: {row['message']}." for row in result["estimates"]])
    _print_list(
        'No evidence, so "A to B" is a pair of bounds',
        [f"{_steps(row)}: {row['message']}. To know, {row['remedy']}." for row in result["gaps"]],
    )
    print_paragraph(result["notes"])


def print_tuning(result: dict[str, Any]) -> None:
    for step in result["steps"]:
        _print_curve(step)
    if result["held_out"]:
        print_replay(result["held_out"], tasks_are="held-out tasks")
    print_paragraph(result["notes"])
    if result["diff"]:
        print_diff(["", *result["diff"]])
    say("\n" * bool(result["steps"] or result["notes"]) + result["message"])
    if written := result["written"]:
        click.echo(f"Wrote {written}. Nothing is applied until `tierline policy apply {written}`.")
    else:
        click.echo("Add -o FILE to write it." if result["policy"] else "Nothing was written.")


def _print_curve(step: dict[str, Any]) -> None:
    table = curve_table("curve", step)
    every = -(-len(table.rows) // _POINTS_SHOWN)
    shown = [
        point
        for index, point in enumerate(table.rows)
        if index % every == 0 or point["remark"] or not point["threshold"]
    ]
    print_section(replace(table, rows=shown))
    say(f"{describe_choice(step)}\n".lstrip())


def _print_list(title: str, lines: list[str]) -> None:
    if lines:
        shown = at_most(_MOST_LINES, lines, "and {:,} more in --json")
        say("\n  ".join([f"\n{title}:", *shown]))


def _step(row: dict[str, Any]) -> str:
    return f"'{row['step']}' of {row['workflow']}"


def _steps(row: dict[str, Any]) -> str:
    return f"{_step(row)}, {counted(row['steps'], 'step')}"


def _cell(figure: dict[str, Any], show: Format) -> str:
    def span(ends: list[float | None]) -> str:
        return " to ".join("no limit" if end is None else show(end) for end in ends)

    if figure["bounds"] == [None, None]:
        return "-"
    middle = span(figure["bounds"]) if figure["value"] is None else show(figure["value"])
    return f"{middle} ({span(figure['interval'])})"


def _signed(show: Format) -> Format:
    return lambda number: ("+" if number > 0 else "-" if number < 0 else "") + show(abs(number))
