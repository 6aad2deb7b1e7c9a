"""What `policy explain` explains: facts that are given, or those of a past step."""

from collections.abc import Sequence
from functools import cache
from typing import Any
from uuid import UUID

from tierline.base.errors import InvalidRequest, NotFound, Unavailable, suggest
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.project.policy_sources import Found, PolicySources
from tierline.project.project import Project
from tierline.steps.model_facts import config_facts
from tierline_policies.lint.given_facts import fact_names, facts_from, read_value
from tierline_policies.lint.space import Value
from tierline_policies.routing.decision import Decision, decide
from tierline_policies.routing.explanation import explain
from tierline_policies.routing.facts import Facts, TierFacts

Case = dict[str, Any]


def given_case(sources: PolicySources, pairs: Sequence[str], name: str | None) -> Case:
    facts = _given_facts(sources.project, pairs)
    notes = []
    try:
        found = sources.any(name)
    except (Unavailable, NotFound):
        if name:
            raise
        found = sources.configured()
        notes.append("no version in force could be read, so this is the config's policy.")
    given = {pair.partition("=")[0] for pair in pairs}
    for size in ("input_tokens", "max_output_tokens"):
        if size in found.policy.facts_tested - given:
            notes.append(f"{size} was not given, so it is taken as {getattr(facts, size)}.")
    return _case(found, facts, decide(found.policy, facts), notes)


def past_cases(sources: PolicySources, task: str, path: str | None, name: str | None) -> list[Case]:
    version, steps = _decided_steps(sources.database, task)
    if not steps:
        raise NotFound(f"task {task} has no model step so far; see `tierline show {task}`")
    paths = {step["path"] for step in steps}
    if path and path not in paths:
        raise NotFound(f"the task has no model step '{path}'; {suggest(path, paths)}")
    other, load = sources.any(name) if name else None, cache(sources.stored)
    cases = []
    for step in steps:
        if path in (None, step["path"]):
            facts = Facts.model_validate(step["facts"])
            stored = Decision.model_validate({"rule": None} | step["decision"])
            own = load(stored.version or version)
            found, notes = other or own, []
            if "budget_left_usd" in found.policy.facts_tested - own.policy.facts_tested:
                notes.append(
                    f"{own.version} does not test budget_left_usd, "
                    "so it may not have been measured."
                )
            decision = decide(found.policy, facts) if other else stored
            past = {"step": step["path"], "ran_under": own.version, "attempts": step["attempts"]}
            cases.append(past | _case(found, facts, decision, notes))
    return cases


def _case(found: Found, facts: Facts, decision: Decision, notes: list[str]) -> Case:
    return {
        "version": found.version,
        **explain(found.policy, facts, decision),
        "facts": facts.model_dump(mode="json"),
        "notes": notes,
    }


def _given_facts(project: Project, pairs: Sequence[str]) -> Facts:
    config = project.config
    given = dict(_read_pair(pair, fact_names(list(config.tiers))) for pair in pairs)
    facts = facts_from(given, dict.fromkeys(config.tiers, TierFacts()))
    if facts.data_class and facts.data_class not in config.residency:
        raise InvalidRequest(project.unknown_data_class(facts.data_class))
    declared = project.catalog.newest(facts.workflow).data_class if "workflow" in given else None
    classes = config.data_classes(facts.data_class, declared)
    configured = config_facts(config, facts.tenant, classes, facts.input_tokens, facts.images)
    tiers = {name: TierFacts(**fields) for name, fields in configured.items()}
    as_submitted: dict[str, Value] = {
        "feature": facts.workflow,
        "has_choices": given.get("kind", "classify") == "classify",
    }
    return facts_from(as_submitted | given | {"data_class": next(iter(classes), None)}, tiers)


def _read_pair(pair: str, known: list[str]) -> tuple[str, Value]:
    name, _, text = pair.partition("=")
    if not text:
        raise InvalidRequest(f"'{pair}' is not a fact; write KEY=VALUE, as in step=classify")
    if name not in known:
        raise InvalidRequest(f"'{name}' is not a fact; {suggest(name, known)}")
    try:
        return name, read_value(name, text)
    except ValueError as error:
        raise InvalidRequest(f"{name} cannot be '{text}'; give {error}") from None


def _decided_steps(database: Database, task: str) -> tuple[str, list[Row]]:
    """The task's policy version, and its steps in order."""
    missing = NotFound(f"no task has the id '{task}'; `tierline list` gives them")
    try:
        task_id = UUID(task)
    except ValueError:
        raise missing from None
    version = database.value("SELECT policy_version FROM tierline.tasks WHERE id = :id", id=task_id)
    if version is None:
        raise missing
    return version, database.rows(
        """
        SELECT path, facts, decision, (
            SELECT coalesce(json_agg(json_build_object(
                'tier', tier, 'reason', reason, 'state', state, 'problem', problem)
                ORDER BY started_at), '[]')
            FROM tierline.attempts WHERE task_id = s.task_id AND step_id = s.id) AS attempts
        FROM tierline.steps s
        WHERE task_id = :id AND decision IS NOT NULL AND NOT superseded ORDER BY started_at
        """,
        id=task_id,
    )
