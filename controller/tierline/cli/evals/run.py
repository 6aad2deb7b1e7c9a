"""Runs sets from the command line: one target after another, so that none slows the next."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from tierline.base.errors import InvalidRequest, Unavailable, suggest
from tierline.base.terminal import harmless, progress_bars
from tierline.base.validation import describe
from tierline.cli.evals.view import print_reports
from tierline.config import environment
from tierline.config.evals import EvalGate, EvalSet
from tierline.db.broker import Broker
from tierline.db.database import Database, outlast_outage
from tierline.db.migrate import open_database
from tierline.evals import baselines
from tierline.evals.report import Report, report_of
from tierline.evals.runs import abort_run, has_runner, start_run, tend_run
from tierline.evals.sets import FrozenSet, read_set
from tierline.evals.targets import Target, find_targets
from tierline.local.signals import stop_on_signals, uninterrupted
from tierline.local.stack import running_stack
from tierline.project.project import Project

_LOOK_EVERY_S = 0.2
_OUTAGE_PATIENCE_S = 30
_KEYS_WITH_FLAGS = ("budget_usd", "timeout", "concurrency", "sheet", "encoding", "decimal", "dates")
_say = partial(click.echo, err=True)


@dataclass(frozen=True)
class _Services:
    database: Database
    broker: Broker
    tend: Callable[[], None]


def run(names: Sequence[str], flags: dict[str, Any]) -> list[Report]:
    project = Project()
    sets = [
        read_set(project, name, _settings(project, name, flags)) for name in _names(project, names)
    ]
    for frozen in sets:
        for note in frozen.notes:
            _say(harmless(note))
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
            for target in _targets(services.database, project, frozen, flags)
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


def _names(project: Project, names: Sequence[str]) -> list[str]:
    known = project.config.evals
    if not known:
        raise InvalidRequest(
            f"{project.path.name} has no `evals`; add one, as in "
            "`evals: {tickets: {workflow: triage, file: labelled.csv}}`"
        )
    for name in names:
        if name not in known:
            raise InvalidRequest(f"there is no set '{name}' under `evals`; {suggest(name, known)}")
    return list(dict.fromkeys(names or known))


def _settings(project: Project, name: str, flags: dict[str, Any]) -> EvalSet:
    """Flags go over the config's keys of the same name."""
    settings = project.config.evals[name]
    given = {key: value for key, value in flags.items() if value is not None}
    limits = {key: given[key] for key in _KEYS_WITH_FLAGS if key in given}
    gate = {key: given.get(key, value) for key, value in settings.gate}
    try:
        checked = EvalSet(workflow=settings.workflow, file=settings.file, **limits)
        changes = {key: getattr(checked, key) for key in limits} | {"gate": EvalGate(**gate)}
    except ValidationError as error:
        flag, _, problem = describe(error).partition(":")
        raise InvalidRequest(f"--{flag.replace('_', '-')}:{problem}") from None
    return settings.model_copy(update=changes)


def _targets(
    database: Database, project: Project, frozen: FrozenSet, flags: dict[str, Any]
) -> list[Target]:
    settings = frozen.settings
    if not has_runner(database, project, settings.workflow):
        version = project.catalog.newest(settings.workflow).version
        raise Unavailable(
            f"no runner has version {version} of {settings.workflow}; "
            "start `tierline up`, or add --up"
        )
    if flags["tiers"] or flags["policies"]:
        return find_targets(database, project, flags["tiers"], flags["policies"], Path())
    return find_targets(database, project, settings.tiers, settings.policies, project.folder)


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
