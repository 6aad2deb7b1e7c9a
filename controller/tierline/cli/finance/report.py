"""`tierline report`, and how a terminal shows reports."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.base.json_output import LATENCY_PARTS, to_json
from tierline.cli.display import print_paragraph, print_rows, say
from tierline.cli.options import json_option
from tierline.cli.reading import read_only_database, read_selection, selection_options
from tierline.reports import review as reviews
from tierline.reports.columns import Column, Row
from tierline.reports.csv_text import write_csv
from tierline.reports.distributions import CALL_DIMENSIONS
from tierline.reports.figures import at_most, money, usd
from tierline.reports.kinds import BUDGETS, COST, KINDS, Kind
from tierline.reports.latency import FINISHED, PERCENTILE_KEYS, WITHIN_BUDGET, latency_report
from tierline.reports.report import build_report
from tierline.reports.selection import Selection
from tierline.reports.summary import columns_of, dimensions_of, kind_for

_SMALL_SAMPLE = 100
_FINDINGS_SHOWN = 5
_BREACHES_SHOWN = 10
_LOADED = ("idle_cost_usd", "loaded_cost_per_resolved_usd")
_LOSSES = {"rework": "rework", "rejected": "rejected answers", "failed": "failed tasks"}
_NO_TASK = "No task matches. Submit one with `tierline submit`."
_NO_MATCH = "No task matches. Check the dates, and the names' spelling and case."
_TIER_COLUMNS = (
    "tier",
    Column("fingerprint", text=lambda row: (row["tier_fingerprint"] or "-")[:12]),
    *("model", Column("first_seen_at", "Since"), "calls", "cost_usd"),
)
_MODEL_COLUMNS = (
    "first_token_p95_ms",
    "prefill_tokens_per_s",
    "decode_tokens_per_s",
    "cache_hit_rate",
)


@click.command()
@click.option(
    "--of",
    "kind_name",
    type=click.Choice(list(KINDS)),
    help="Which report.  [default: cost, or the first that has the names in --by]",
)
@selection_options
@click.option("--review", is_flag=True, help="Cost, quality and utilisation over time.")
@click.option("--latency", is_flag=True, help="Percentiles, budgets, and what dominates.")
@click.option("--format", "form", type=click.Choice(["table", "json", "csv"]), default="table")
@json_option
def report(
    kind_name: str | None, review: bool, latency: bool, form: str, as_json: bool, **flags: Any
) -> None:
    """Cost per resolved task, and where the money and the time went."""
    form = "json" if as_json else form
    selection = read_selection(flags)
    if sum(map(bool, (kind_name, review, latency))) > 1:
        raise InvalidRequest("--of, --review and --latency each pick a report; give one")
    kind = KINDS[kind_name] if kind_name else kind_for(selection)
    if selection.by and not (review or latency):
        selection = replace(selection, by=dimensions_of(kind, selection))
    if form == "table" and not (selection.by or latency):
        selection = replace(selection, by=("month",) if review else kind.usual_by)
    with read_only_database() as database:
        if review:
            figures = reviews.review(database, selection)
        elif latency:
            figures = latency_report(database, selection)
        else:
            figures = build_report(database, kind, selection)

    if form == "json":
        # Indenting takes Python's slow encoder, and only a person needs it.
        click.echo(to_json(figures, indent=2 if sys.stdout.isatty() else None))
    elif form == "csv":
        is_of_calls = latency and {*selection.by} & {*CALL_DIMENSIONS}
        rows = figures["calls" if is_of_calls else "rows"]
        by = selection.by or (["month"] if review else [])
        blank = [*by, *figures["total"]] if latency or review else columns_of(kind, selection)
        write_csv(sys.stdout, list(rows[0] if rows else blank), rows)
        for warning in figures["warnings"]:
            click.echo(warning, err=True)
    elif latency:
        print_latency(figures)
    elif review:
        print_review(figures, selection)
    else:
        print_report(figures, kind, selection)


def print_report(figures: Row, kind: Kind, selection: Selection) -> None:
    rows, total = figures["rows"], figures["total"]
    if not rows:
        return say(kind.when_empty or _no_task(selection))
    by = [Column(name, blank="all" if kind is BUDGETS else "-") for name in selection.by]
    has_loaded = _LOADED[1] not in kind.shown or total["idle_cost_usd"]
    names = [name for name in kind.shown if has_loaded or name not in _LOADED]
    interval = []
    if kind is COST:
        # A group that has only evals or a provider's differences would be a row of zeros.
        rows = [r for r in rows if r["tasks"] or r["cost_usd"] or r["idle_cost_usd"]] or rows
        if any(0 < row["resolved"] < _SMALL_SAMPLE and row["cost_usd"] for row in rows):
            interval = [Column("resolved", "Per resolved, 95% interval", "text", text=_interval)]
    print_rows(rows, [*by, *names, *interval], total)
    if suffix := selection.local_suffix:
        local = [_in_currency(Column(name), suffix) for name in names if name.endswith("_usd")]
        print_rows(rows, [*by, *local], total, f"In {selection.currency}, at each month's rate")
    if kind is COST:
        losses = {words: total[f"{name}_cost_usd"] for name, words in _LOSSES.items()}
        if spent := [f"{usd(amount)} on {words}" for words, amount in losses.items() if amount]:
            say(f"\nOf that cost: {', '.join(spent)}.")
        times = figures["latency"]
        estimated = " (network time is partly estimated)" * times["total"]["network_estimated"]
        _print_times(times, selection.by, f"Mean time of a finished task{estimated}")
        title = "Tiers (a change of model or parameters is a new fingerprint)"
        print_rows(figures["tiers"], _TIER_COLUMNS, title=title)
    return _print_notes(figures)


def print_review(figures: Row, selection: Selection) -> None:
    if not figures["rows"]:
        return say(_no_task(selection))
    cost = Column(_LOADED[1], "Per resolved, loaded", bar=True)
    if suffix := selection.local_suffix:
        cost = _in_currency(cost, suffix, f"{selection.currency} ")
    curves = (cost, Column("quality", bar=True), Column("utilisation", bar=True))
    print_rows(figures["rows"], [*selection.by, "tasks", *curves, Column("verdict", blank="")])
    say("\nQuality is the share of tasks with an outcome that were resolved with no rework.")
    return _print_notes(figures)


def print_latency(figures: Row) -> None:
    if not (rows := figures["rows"]):
        return say(_NO_TASK.replace("No task", "No finished task"))
    by = _dimensions(rows, "finished")
    say("How long a task took, without its waits:")
    target = Column("target", form="text", text=_target)
    print_rows(rows, [*by, FINISHED, *PERCENTILE_KEYS, WITHIN_BUDGET, target], figures["total"])
    _print_times(figures, by, "The mean task")
    if calls := figures["calls"]:
        by = _dimensions(calls, "calls")
        # A dimension with one value says nothing, and room is short.
        by = [n for n in by if n == "step" or len({row[n] for row in calls}) > 1] or by[-1:]
        print_rows(calls, [*by, "calls", "p50_ms", "p95_ms", "hop_p95_ms"], title="Calls")
        models = [c for c in calls if c["cache_hit_rate"] is not None or c["first_token_p95_ms"]]
        print_rows(models, [*by, *_MODEL_COLUMNS], title="Models")
    if any(str(call.get("hop")).startswith("? ") for call in calls):
        say("? stands for the runners' region; set `runner.region` in the config.")
    if breaches := figures["breaches"][:_BREACHES_SHOWN]:
        print_rows(breaches, list(breaches[0]), title="Breaches, by what was at fault")
    return _print_notes(figures)


def _no_task(selection: Selection) -> str:
    return _NO_MATCH if selection.only or selection.since or selection.until else _NO_TASK


def _in_currency(column: Column, suffix: str, symbol: str = "") -> Column:
    key = column.key.replace("_usd", suffix)
    return replace(column.filled(None), key=key, text=lambda row: money(row[key], symbol))


def _interval(row: Row) -> str:
    low, high = (row[f"cost_per_resolved_{end}_usd"] for end in ("low", "high"))
    if not 0 < row["resolved"] < _SMALL_SAMPLE:
        return ""
    return f"{usd(low)} to {usd(high)}" if low else "too few tasks"


def _target(row: Row) -> str:
    verdict = "met" if row["target_met"] else "MISSED"
    return f"{row['target'] * 100:g}%, {verdict}" if row["target"] else ""


def _dimensions(rows: list[Row], first_figure: str) -> list[str]:
    names = list(rows[0])
    return names[: names.index(first_figure)]


def _print_times(times: Row, by: Sequence[str], title: str) -> None:
    parts = [f"{part}_ms" for part in LATENCY_PARTS if times["total"][f"{part}_ms"]]
    print_rows(times["rows"], [*by, "total_ms", *parts, "hops", "breached"], times["total"], title)


def _print_notes(figures: Row) -> None:
    print_paragraph(at_most(_FINDINGS_SHOWN, figures["findings"], "And {} more; see --json."))
    print_paragraph(figures["warnings"])
