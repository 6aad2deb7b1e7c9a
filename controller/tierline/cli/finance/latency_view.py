"""The latency report, as a terminal shows it."""

from collections.abc import Callable
from typing import Any

import click

from tierline.base.json_output import LATENCY_PARTS
from tierline.base.terminal import percent, print_table
from tierline.cli.finance.report_view import NO_TASK, labelled, print_notes
from tierline.reports.distributions import PERCENTILES
from tierline.reports.figures import duration

Row = dict[str, Any]

_BREACHES_SHOWN = 10


def print_latency(figures: Row) -> None:
    if not figures["rows"]:
        return click.echo(NO_TASK.replace("No task", "No finished task"))
    by, total = _dimensions(figures["rows"], "finished"), figures["total"]
    rows = labelled(figures, by)
    click.echo("How long a task took, without its waits:")
    print_table(
        [*by, ">tasks", *(f">p{n}" for n in PERCENTILES), ">within budget", "target"],
        [
            (
                *label,
                row["finished"],
                *(duration(row.get(f"p{n}_ms")) for n in PERCENTILES),
                percent(row["attainment"]),
                row["target"]
                and f"{row['target'] * 100:g}%, {'met' if row['target_met'] else 'MISSED'}",
            )
            for label, row in rows
        ],
    )
    parts = ["total", *(part for part in LATENCY_PARTS if total[f"{part}_ms"])]
    click.echo("\nThe mean task:")
    print_table(
        [*by, *(f">{part}" for part in parts), ">hops"],
        [
            (*label, *(duration(row[f"{part}_ms"]) for part in parts), f"{row['hops']:.1f}")
            for label, row in rows
        ],
    )
    _print_calls(figures["calls"])
    if any(str(call.get("hop")).startswith("? ") for call in figures["calls"]):
        click.echo("? stands for the runners' region; set `runner.region` in the config.")
    if breaches := figures["breaches"][:_BREACHES_SHOWN]:
        click.echo("\nBreaches, by what was at fault:")
        columns = _dimensions(breaches, "tasks")
        print_table(
            [*columns, ">tasks"],
            [(*(row[name] or "-" for name in columns), row["tasks"]) for row in breaches],
        )
    return print_notes(figures)


def _print_calls(calls: list[Row]) -> None:
    if not calls:
        return
    by = _dimensions(calls, "calls")

    # A dimension with one value says nothing, and room is short.
    by = [name for name in by if name == "step" or len({row[name] for row in calls}) > 1] or by[-1:]

    def rate(tokens_per_s: float | None) -> str:
        return "-" if tokens_per_s is None else f"{tokens_per_s:,.0f}"

    def print_rows(title: str, rows: list[Row], columns: dict[str, Callable[[Row], str]]) -> None:
        if rows:
            click.echo(f"\n{title}:")
            print_table(
                [*by, *(f">{header}" for header in columns)],
                [
                    (*(row[name] or "-" for name in by), *(cell(row) for cell in columns.values()))
                    for row in rows
                ],
            )

    print_rows(
        "Calls",
        calls,
        {
            "calls": lambda row: f"{row['calls']:,}",
            "p50": lambda row: duration(row["p50_ms"]),
            "p95": lambda row: duration(row["p95_ms"]),
            "network\np95": lambda row: duration(row["hop_p95_ms"]),
        },
    )
    print_rows(
        "Models",
        [row for row in calls if row["cache_hit_rate"] is not None or row["first_token_p95_ms"]],
        {
            "1st token\np95": lambda row: duration(row["first_token_p95_ms"]),
            "prefill\ntok/s": lambda row: rate(row["prefill_tokens_per_s"]),
            "decode\ntok/s": lambda row: rate(row["decode_tokens_per_s"]),
            "cached": lambda row: percent(row["cache_hit_rate"]),
        },
    )


def _dimensions(rows: list[Row], first_figure: str) -> list[str]:
    names = list(rows[0])
    return names[: names.index(first_figure)]
