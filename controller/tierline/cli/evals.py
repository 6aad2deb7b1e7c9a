"""`tierline eval`. Targets run one after another, so that none slows the next."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from tierline.base.errors import TierlineError, Unavailable
from tierline.base.terminal import print_table, progress_bars
from tierline.cli.display import print_json, print_listing, say
from tierline.cli.options import json_option
from tierline.cli.table_files import reading_options
from tierline.config import environment
from tierline.db.broker import Broker
from tierline.db.database import Database, outlast_outage
from tierline.db.migrate import open_database
from tierline.evals import baselines
from tierline.evals.choosing import chosen_sets, chosen_targets
from tierline.evals.report import Report, history, report_of
from tierline.evals.runs import abort_run, start_run, tend_run
from tierline.evals.sets import FrozenSet
from tierline.evals.targets import Target
from tierline.local.signals import stop_on_signals, uninterrupted
from tierline.local.stack import running_stack
from tierline.project.project import Project
from tierline.reports.columns import Column, Row
from tierline.reports.figures import at_most, duration, moment, percent, usd

GATE_FAILED = 1
COULD_NOT_RUN = 2
_FILE = click.Path(dir_okay=False, path_type=Path)
_LOOK_EVERY_S = 0.2
_OUTAGE_PATIENCE_S = 30
_say = partial(say, err=True)
_MOST_NAMED = 10
_MOST_RUNS = 50


@click.command("eval")
@click.argument("names", metavar="[SET]...", nargs=-1)
@click.option("--tier", "tiers", multiple=True, metavar="NAME", help="Run on this tier alone.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="FILE|VERSION",
    help="Run on this policy, or on `in-force`. Both can be repeated.",
)
@click.option("--min-accuracy", metavar="SHARE", help="Fail below this, such as 90%.")
@click.option("--max-drop", metavar="SHARE", help="Fail if accuracy fell by more, such as 2%.")
@click.option("--max-cost-rise", metavar="SHARE", help="Fail if cost rose by more.")
@click.option("--max-latency-rise", metavar="SHARE", help="Fail if mean latency rose by more.")
@click.option("--budget-usd", metavar="USD", help="A cap on each run.")
@click.option("--timeout", metavar="TIME", help="For each run.  [default: 1h]")
@click.option("--concurrency", type=int, metavar="N", help="Cases at once.  [default: 4]")
@click.option("--accept", is_flag=True, help="Make this the baseline even if the gate fails.")
@click.option("--baseline", type=_FILE, help="Compare with this file, not with the last run.")
@click.option("--save", type=_FILE, help="Write a file for --baseline, if the gate passes.")
@click.option("--up", is_flag=True, help="Start the services for this run, as for CI.")
@click.option("--dry-run", is_flag=True, help="Print the cases as they are read, and run nothing.")
@click.option("--history", is_flag=True, help="List past runs.")
@click.option("--show", type=click.IntRange(1, 2**31 - 1), metavar="RUN", help="Print a past run.")
@reading_options
@json_option
def evaluate(names: tuple[str, ...], **flags: Any) -> None:
    """Run labelled sets through tiers or policies, and compare with the last run.

    Sets are under `evals` in the config; with no name, all are run. The exit status is 1 if a gate
    failed, and 2 if the eval could not run.
    """
    try:
        if flags["history"] or flags["show"]:
            _print_past(list(names), flags["show"], flags["as_json"])
            return
        reports = _run_sets(names, flags)
    except TierlineError as error:
        failure = click.ClickException(str(error))
        failure.exit_code = COULD_NOT_RUN  # type: ignore[misc]
        raise failure from None
    if any(report["state"] == "aborted" for report in reports):
        raise SystemExit(COULD_NOT_RUN)
    if any(report["state"] == "failed" and not report["accepted"] for report in reports):
        raise SystemExit(GATE_FAILED)


class _Services(NamedTuple):
    database: Database
    broker: Broker
    tend: Callable[[], None]


def _run_sets(names: Sequence[str], flags: dict[str, Any]) -> list[Report]:
    project = Project()
    sets = chosen_sets(project, names, flags)
    for frozen in sets:
        for note in frozen.notes:
            _say(note)
    if flags["dry_run"]:
        for frozen in sets:
            for case in frozen.cases:
                click.echo(json.dumps({"name": case.name, "input": case.input} | case.case))
            _say(f"{frozen.name}: {len(frozen.cases):,} cases, digest {frozen.digest}.")
        return []
    saved = baselines.read_saved(flags["baseline"]) if flags["baseline"] else None
    reports = []
    with stop_on_signals() as received, _services(project, flags["up"]) as services:
        # Every mistake comes out before anything is spent.
        plan = [
            (frozen, target, saved is not None and baselines.saved_baseline(saved, frozen, target))
            for frozen in sets
            for target in chosen_targets(services.database, project, frozen, flags)
        ]
        for frozen, target, given in plan:
            baseline = given or baselines.stored_baseline(services.database, frozen, target)
            reports.append(_run_one(services, project, frozen, target, baseline, flags["accept"]))
    if reports:
        _print_reports(reports, flags["as_json"])
    if received:
        _say("Stopped. The cases that were left are cancelled.")
        raise SystemExit(128 + received[0])
    if flags["save"] and all(r["state"] == "passed" or r["baseline"] for r in reports):
        baselines.save(flags["save"], reports)
    elif flags["save"]:
        _say(f"{flags['save']} is not written, since not every run passed.")
    return reports


@contextmanager
def _services(project: Project, should_start: bool) -> Iterator[_Services]:
    if should_start:
        with running_stack(project, 0, _say) as stack:
            broker = Broker(stack.settings[environment.BROKER_URL])
            yield _Services(stack.database, broker, stack.tend)
        return
    try:
        database = open_database(project.path)
    except Unavailable as error:
        raise Unavailable(f"{error}, or add --up") from None
    with closing(database):
        broker = Broker(environment.setting(environment.BROKER_URL, project.path))
        yield _Services(database, broker, lambda: None)


def _run_one(
    services: _Services,
    project: Project,
    frozen: FrozenSet,
    target: Target,
    baseline: baselines.Baseline,
    is_accepted: bool,
) -> Report:
    database, broker, tend = services
    count, run_id = len(frozen.cases), None
    try:
        # Or else a Ctrl-C could leave a run whose id is not known here.
        with uninterrupted():
            run_id = start_run(
                database, broker, project, frozen, target, baseline, is_accepted=is_accepted
            )
        with progress_bars() as progress:
            bar = progress.add_task(f"{frozen.name} on {target.name}", total=count)
            while left := outlast_outage(partial(tend_run, database, run_id), _OUTAGE_PATIENCE_S):
                progress.update(bar, completed=count - left)
                tend()
                time.sleep(_LOOK_EVERY_S)
            report = report_of(database, run_id)
            if report["figures"]:
                progress.update(bar, completed=count)
    except KeyboardInterrupt:
        if run_id is not None:
            abort_run(database, run_id, "it was interrupted")
        raise
    return report


def _print_past(set_names: list[str], run_id: int | None, as_json: bool) -> None:
    with closing(open_database()) as database:
        if run_id:
            return _print_reports([report_of(database, run_id)], as_json)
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


def _print_reports(reports: Sequence[Report], as_json: bool) -> None:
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
