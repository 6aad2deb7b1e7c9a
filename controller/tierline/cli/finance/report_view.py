"""A report, as a terminal shows it."""

from collections.abc import Sequence
from typing import Any

import click

from tierline.base.json_output import LATENCY_PARTS
from tierline.base.terminal import harmless, percent, print_table
from tierline.reports.figures import duration, money, usd
from tierline.reports.kinds import BUDGETS, COST, UTILISATION, Kind
from tierline.reports.selection import Selection

Row = dict[str, Any]

_SMALL_SAMPLE = 100
_FINDINGS_SHOWN = 5
_BAR_CELLS = 10
_LOADED = ("idle_cost_usd", "loaded_cost_per_resolved_usd")
_HEADERS = {
    "cost_per_resolved_usd": "per resolved",
    "loaded_cost_per_resolved_usd": "loaded",
    "rework_rate": "rework",
    "escalation_rate": "escalated",
    "rejected_cost_usd": "on rejected",
    "failed_cost_usd": "on failed tasks",
    "late_cost_usd": "from earlier months",
    "cost_per_accepted_usd": "per accepted",
}
_WHEN_EMPTY = {
    "budgets": "No cap was in force. Add `budgets` to the config.",
    "utilisation": "No hardware is posted yet. `tierline hardware post` posts it up to now.",
    "closed": "No closed month matches. `tierline close MONTH` closes one.",
}
NO_TASK = "No task matches. Submit one with `tierline submit`."
_NO_MATCH = "No task matches. Check the dates, and the names' spelling and case."


def print_report(figures: Row, kind: Kind, selection: Selection) -> None:
    if not figures["rows"]:
        return click.echo(_WHEN_EMPTY.get(kind.name, _no_task(selection)))
    by, total = list(selection.by), figures["total"]
    if kind is COST:
        # A group that has only evals or a provider's differences would be a row of zeros.
        shown = [r for r in figures["rows"] if r["tasks"] or r["cost_usd"] or r["idle_cost_usd"]]
        figures = figures | {"rows": shown or figures["rows"]}
    columns = [
        name
        for name in kind.shown
        if name not in _LOADED or total["idle_cost_usd"] or kind is UTILISATION
    ]
    has_interval = kind is COST and any(
        0 < row["resolved"] < _SMALL_SAMPLE and row["cost_usd"] for row in figures["rows"]
    )
    _print_figures(figures, by, columns, "all" if kind is BUDGETS else "-", has_interval)
    if suffix := selection.local_suffix:
        click.echo(f"\nIn {selection.currency}, at each month's rate:")
        local = [name.replace("_usd", suffix) for name in columns if name.endswith("_usd")]
        _print_figures(figures, by, local, "all" if kind is BUDGETS else "-", suffix=suffix)
    if kind is COST:
        _print_losses(total)
        _print_times(figures["latency"], by)
        _print_tiers(figures["tiers"])
    return print_notes(figures)


def print_review(figures: Row, selection: Selection) -> None:
    rows, [period] = figures["rows"], selection.by
    if not rows:
        return click.echo(_no_task(selection))
    currency = (selection.currency or "USD").lower()
    cost = f"loaded_cost_per_resolved_{currency}"
    dearest = max(row[cost] or 0 for row in rows) or 1
    print_table(
        [period, ">tasks", ">per resolved, loaded", "", ">quality", "", ">utilisation", "", ""],
        [
            (
                row[period],
                row["tasks"],
                money(row[cost], "$" if currency == "usd" else f"{currency.upper()} "),
                _bar((row[cost] or 0) / dearest),
                percent(row["quality"]),
                _bar(row["quality"]),
                percent(row["utilisation"]),
                _bar(row["utilisation"]),
                row["verdict"],
            )
            for row in rows
        ],
    )
    click.echo("\nQuality is the share of tasks with an outcome that were resolved with no rework.")
    return print_notes(figures)


def _no_task(selection: Selection) -> str:
    return _NO_MATCH if selection.only or selection.since or selection.until else NO_TASK


def _bar(fraction: float | None) -> str:
    return "\u2588" * round((fraction or 0) * _BAR_CELLS)


def labelled(section: Row, by: Sequence[str], blank: str = "-") -> list[tuple[list[Any], Row]]:
    def shown(value: Any) -> Any:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return blank if value is None else value

    rows = [([shown(row[name]) for name in by], row) for row in section["rows"]]
    total = (["total", *[""] * (len(by) - 1)], section["total"])
    return [*rows, total] if len(rows) > 1 and section["total"] else rows


def _print_figures(
    figures: Row,
    by: list[str],
    columns: list[str],
    blank: str,
    has_interval: bool = False,
    suffix: str = "_usd",
) -> None:
    def header(name: str) -> str:
        plain = name.removesuffix(suffix).replace("_", " ")
        return ">" + _HEADERS.get(name.replace(suffix, "_usd"), plain)

    def cell(name: str, value: Any) -> str:
        if name.endswith(suffix):
            return money(value, "$" if suffix == "_usd" else "")
        if name.endswith("_hours"):
            return money(value)
        return f"{value:,}" if isinstance(value, int) else percent(value)

    def interval(row: Row) -> list[str]:
        low, high = (row[f"cost_per_resolved_{end}_usd"] for end in ("low", "high"))
        if not 0 < row["resolved"] < _SMALL_SAMPLE:
            return [""]
        return [f"{usd(low)} to {usd(high)}" if low else "too few tasks"]

    print_table(
        [*by, *map(header, columns), *(["per resolved, 95% interval"] if has_interval else [])],
        [
            (*label, *(cell(n, row[n]) for n in columns), *(interval(row) if has_interval else []))
            for label, row in labelled(figures, by, blank)
        ],
    )


def _print_losses(total: Row) -> None:
    parts = {"rework": "rework", "rejected": "rejected answers", "failed": "failed tasks"}
    spent = [
        f"{usd(amount)} on {words}"
        for name, words in parts.items()
        if (amount := total[f"{name}_cost_usd"])
    ]
    if spent:
        click.echo(f"\nOf that cost: {', '.join(spent)}.")


def _print_times(times: Row, by: list[str]) -> None:
    if not times["rows"]:
        return
    total = times["total"]
    parts = ["total", *(part for part in LATENCY_PARTS if total[f"{part}_ms"])]
    estimated = " (network time is partly estimated)" if total["network_estimated"] else ""
    click.echo(f"\nMean time of a finished task{estimated}:")
    print_table(
        [*by, *(f">{part}" for part in parts), ">hops", ">breached"],
        [
            (
                *label,
                *(duration(row[f"{part}_ms"]) for part in parts),
                f"{row['hops']:.1f}",
                row["breached"],
            )
            for label, row in labelled(times, by)
        ],
    )


def _print_tiers(rows: list[Row]) -> None:
    if not rows:
        return
    click.echo("\nTiers (a change of model or parameters is a new fingerprint):")
    print_table(
        ["tier", "fingerprint", "model", "since", ">calls", ">cost"],
        [
            (
                row["tier"],
                (row["tier_fingerprint"] or "-")[:12],
                row["model"],
                row["first_seen_at"] and f"{row['first_seen_at'].astimezone():%Y-%m-%d %H:%M %Z}",
                row["calls"],
                usd(row["cost_usd"]),
            )
            for row in rows
        ],
    )


def print_notes(figures: Row) -> None:
    findings = figures["findings"]
    more = len(findings) - _FINDINGS_SHOWN
    shown = [*findings[:_FINDINGS_SHOWN], *([f"And {more} more; see --json."] if more > 0 else [])]
    for lines in filter(None, (shown, figures["warnings"])):
        click.echo("\n" + harmless("\n".join(lines)))
