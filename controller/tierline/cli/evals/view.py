"""How evals' runs look in a terminal."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import click

from tierline.base.terminal import print_table
from tierline.cli.display import print_json, print_listing, say
from tierline.db.migrate import open_database
from tierline.evals.report import Report, history, report_of
from tierline.reports.columns import Column, Row
from tierline.reports.figures import at_most, duration, moment, percent, usd

_MOST_NAMED = 10
_MOST_RUNS = 50


def print_past(set_names: list[str], run_id: int | None, as_json: bool) -> None:
    with closing(open_database()) as database:
        if run_id:
            return print_reports([report_of(database, run_id)], as_json)
        runs = history(database, set_names, _MOST_RUNS)
    if as_json:
        return print_json({"runs": runs})
    columns = (
        *(Column("run", form="text"), "started_at", "set", "digest", "target", "policy_version"),
        Column("right", text=lambda run: f"{run['right']}/{run['cases']}"),
        Column("cost_usd", text=lambda run: _doubt_mark(run) + usd(run["cost_usd"])),
        Column("state", text=lambda run: run["state"] + ", baseline" * bool(run["baseline"])),
    )
    return print_listing(runs, columns, "No eval has run yet.", as_json=False)


def print_reports(reports: Sequence[Report], as_json: bool) -> None:
    if as_json:
        print_json({"runs": reports})
        return
    if scored := [report for report in reports if report["figures"]]:
        print_table(
            ["set", "target", ">right", ">accuracy", ">cost a case", ">mean latency", ">p95"],
            map(_row, scored),
        )
        click.echo("In brackets are 95% intervals.")
    for report in reports:
        say("\n" + "\n  ".join(_account(report)))


def _row(report: Report) -> list[str]:
    figures = report["figures"]
    return [
        report["set"],
        report["target"],
        f"{figures['right']}/{report['cases']}",
        _with_interval(figures["accuracy"], percent),
        _doubt_mark(report) + _with_interval(figures["cost_per_case_usd"], usd),
        _with_interval(figures["latency_ms"], duration),
        duration(figures["latency_p95_ms"]),
    ]


def _doubt_mark(report: Row) -> str:
    return "~" if report["inexact_charges"] else ""


def _account(report: Report) -> list[str]:
    lines = [
        f"Run {report['run']}: {report['set']} ({report['digest']}) on {report['target']} "
        f"({report['policy_version']})"
    ]
    wrong = [result for result in report["results"] if not result["right"]]
    if not report["figures"]:
        problem = report["problem"]
        lines.append(f"Could not run: {problem}." if problem else "It is still running.")
        faults = [f"{r['name']}: {r['why']}" for r in wrong if r["why"] != "cancelled"]
        return lines + faults[:1]
    if change := report["change"]:
        lines += _changes(change, report["policy_version"])
        broke = set(change["broke"])
        wrong.sort(key=lambda result: result["name"] not in broke)
    lines += report["notes"]
    named = [f"Wrong: {result['name']}: {result['why']}" for result in wrong]
    lines += at_most(_MOST_NAMED, named, "And {:,} more; --json lists all, with their tasks.")
    if report["failures"]:
        accepted = " Accepted as the baseline." if report["accepted"] else ""
        lines.append(f"The gate failed: {'; '.join(report['failures'])}.{accepted}")
    elif report["gate"]:
        lines.append("The gate passed.")
    return lines


def _changes(change: Report, version: str) -> list[str]:
    since = change["since"]
    under = "" if since["policy_version"] == version else f", under {since['policy_version']}"
    lines = [
        f"Since run {since['run']} of {moment(since['started_at'])}{under}:",
        "  accuracy "
        + _with_interval(change["accuracy"], lambda share: f"{share * 100:+.1f}", " points"),
    ]
    for what, key, show in (
        ("cost", "cost_per_case_usd", _more_usd),
        ("latency", "latency_ms", _more_ms),
    ):
        rise = change[f"{what}_rise"]
        relative = "" if rise is None else f", {rise:+.1%}"
        lines.append(f"  {what} {_with_interval(change[key], show, ' a case')}{relative}")
    for what in ("broke", "mended"):
        if names := change[what]:
            lines.append(f"  {what}: {', '.join(at_most(_MOST_NAMED, names, 'and {:,} more'))}")
    return lines


def _with_interval(estimate: Report, show: Callable[[Any], str], unit: str = "") -> str:
    if estimate["low"] is None:
        return show(estimate["value"]) + unit
    return f"{show(estimate['value'])}{unit} [{show(estimate['low'])}, {show(estimate['high'])}]"


def _more_usd(amount: str) -> str:
    return usd(amount) if amount.startswith("-") else f"+{usd(amount)}"


def _more_ms(milliseconds: float) -> str:
    return f"{'-' if milliseconds < 0 else '+'}{duration(abs(milliseconds))}"
