"""A replay, in a terminal and in JSON."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import click

from tierline.base.json_output import to_json
from tierline.base.terminal import harmless, percent, print_table
from tierline.reports.figures import duration, usd

Format = Callable[[float], str]

_MOST_LINES = 12


def dollars(amount: float | None) -> str:
    return usd(None if amount is None else f"{amount:.12f}")


_ROWS: dict[str, tuple[str, Format]] = {
    "cost_per_resolved_usd": ("cost per resolved task", dollars),
    "cost_per_task_usd": ("cost per task", dollars),
    "rework_rate": ("rework rate", percent),
    "latency_p50_ms": ("latency p50", duration),
    "latency_p95_ms": ("latency p95", duration),
}


def print_json(result: dict[str, Any]) -> None:
    click.echo(to_json(_with_money(result, is_money=False), indent=2))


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
    print_notes(result["notes"])


def print_notes(notes: list[str]) -> None:
    if notes:
        click.echo("\n" + harmless("\n".join(notes)))


def _print_list(title: str, lines: list[str]) -> None:
    if lines:
        more = [f"and {len(lines) - _MOST_LINES:,} more in --json"] * (len(lines) > _MOST_LINES)
        click.echo(harmless("\n  ".join([f"\n{title}:", *lines[:_MOST_LINES], *more])))


def _step(row: dict[str, Any]) -> str:
    return f"'{row['step']}' of {row['workflow']}"


def _steps(row: dict[str, Any]) -> str:
    return f"{_step(row)}, {row['steps']:,} step{'s' * (row['steps'] != 1)}"


def _cell(figure: dict[str, Any], show: Format) -> str:
    def span(ends: list[float | None]) -> str:
        return " to ".join("no limit" if end is None else show(end) for end in ends)

    if figure["bounds"] == [None, None]:
        return "-"
    middle = span(figure["bounds"]) if figure["value"] is None else show(figure["value"])
    return f"{middle} ({span(figure['interval'])})"


def _signed(show: Format) -> Format:
    return lambda number: ("+" if number > 0 else "-" if number < 0 else "") + show(abs(number))


def _with_money(value: Any, *, is_money: bool) -> Any:
    """As decimal strings, like every amount in Tierline's JSON."""
    if isinstance(value, dict):
        return {
            key: _with_money(part, is_money=key != "tier_mix" and (is_money or "_usd" in key))
            for key, part in value.items()
        }
    if isinstance(value, list):
        return [_with_money(part, is_money=is_money) for part in value]
    if is_money and isinstance(value, int | float):
        return Decimal(f"{value:.12f}").normalize()
    return value
