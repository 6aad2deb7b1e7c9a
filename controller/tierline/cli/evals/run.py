"""Runs sets from the command line: one target after another, so that none slows the next."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import click

from tierline.base.errors import Unavailable
from tierline.base.terminal import progress_bars
from tierline.cli.display import say
from tierline.cli.evals.view import print_reports
from tierline.config import environment
from tierline.db.broker import Broker
from tierline.db.database import Database, outlast_outage
from tierline.db.migrate import open_database
from tierline.evals import baselines
from tierline.evals.choosing import chosen_sets, chosen_targets
from tierline.evals.report import Report, report_of
from tierline.evals.runs import abort_run, start_run, tend_run
from tierline.evals.sets import FrozenSet
from tierline.evals.targets import Target
from tierline.local.signals import stop_on_signals, uninterrupted
from tierline.local.stack import running_stack
from tierline.project.project import Project

_LOOK_EVERY_S = 0.2
_OUTAGE_PATIENCE_S = 30
_say = partial(say, err=True)


@dataclass(frozen=True)
class _Services:
    database: Database
    broker: Broker
    tend: Callable[[], None]


def run(names: Sequence[str], flags: dict[str, Any]) -> list[Report]:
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
        print_reports(reports, flags["as_json"])
    if received:
        _say("Stopped. The cases that were left are cancelled.")
        raise SystemExit(128 + received[0])
    if flags["save"] and all(_may_be_saved(report) for report in reports):
        baselines.save(flags["save"], reports)
    elif flags["save"]:
        _say(f"{flags['save']} is not written, since not every run passed.")
    return reports


def _may_be_saved(report: Report) -> bool:
    return bool(report["state"] == "passed" or report["baseline"])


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
    database, count, run_id = services.database, len(frozen.cases), None
    try:
        # Or else a Ctrl-C could leave a run whose id is not known here.
        with uninterrupted():
            run_id = start_run(
                database,
                services.broker,
                project,
                frozen,
                target,
                baseline,
                is_accepted=is_accepted,
            )
        with progress_bars() as progress:
            bar = progress.add_task(f"{frozen.name} on {target.name}", total=count)
            while left := outlast_outage(partial(tend_run, database, run_id), _OUTAGE_PATIENCE_S):
                progress.update(bar, completed=count - left)
                services.tend()
                time.sleep(_LOOK_EVERY_S)
            report = report_of(database, run_id)
            if report["figures"]:
                progress.update(bar, completed=count)
    except KeyboardInterrupt:
        if run_id is not None:
            abort_run(database, run_id, "it was interrupted")
        raise
    return report
