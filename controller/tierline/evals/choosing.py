"""Which sets `tierline eval` runs, and on what: the config's keys, with its flags over them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tierline.base.errors import InvalidRequest, Unavailable, suggest
from tierline.base.validation import describe
from tierline.config.evals import EvalGate, EvalSet
from tierline.db.database import Database, record
from tierline.evals.sets import FrozenSet, read_set
from tierline.evals.targets import Target, find_targets
from tierline.project.project import Project

_KEYS_WITH_FLAGS = ("budget_usd", "timeout", "concurrency", "sheet", "encoding", "decimal", "dates")
_RUNNERS = """
    SELECT count(*) FROM tierline.runners WHERE expires_at > now() AND workflow_versions @> :has
"""


def chosen_sets(project: Project, names: Sequence[str], flags: dict[str, Any]) -> list[FrozenSet]:
    """With no name, all."""
    known = project.config.evals
    if not known:
        raise InvalidRequest(
            f"{project.path.name} has no `evals`; add one, as in "
            "`evals: {tickets: {workflow: triage, file: labelled.csv}}`"
        )
    for name in names:
        if name not in known:
            raise InvalidRequest(f"there is no set '{name}' under `evals`; {suggest(name, known)}")
    chosen = dict.fromkeys(names or known)
    return [read_set(project, name, _settings(known[name], flags)) for name in chosen]


def chosen_targets(
    database: Database, project: Project, frozen: FrozenSet, flags: dict[str, Any]
) -> list[Target]:
    settings = frozen.settings
    version = project.catalog.newest(settings.workflow).version
    # This very version, since another would not be the code that is meant.
    if not database.value(_RUNNERS, has=record({settings.workflow: [version]})):
        raise Unavailable(
            f"no runner has version {version} of {settings.workflow}; "
            "start `tierline up`, or add --up"
        )
    if flags["tiers"] or flags["policies"]:
        return find_targets(database, project, flags["tiers"], flags["policies"], Path())
    return find_targets(database, project, settings.tiers, settings.policies, project.folder)


def _settings(settings: EvalSet, flags: dict[str, Any]) -> EvalSet:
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
