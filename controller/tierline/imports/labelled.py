"""Imports labelled history for a step, from a file or from the tasks that are stored."""

import json
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

from tierline.batches.sheet import Column, Sheet
from tierline.config.model import Config
from tierline.config.project import Project
from tierline.errors import InvalidRequest, suggest
from tierline.imports.results import RowResult
from tierline.steps.engine import ModelAnswer
from tierline.steps.payloads import fingerprint
from tierline.steps.tutor import Learner, conditions_of, input_text, shortened, written
from tierline.store.database import Database, record
from tierline.store.tutor import learner_record
from tierline_policies.answers import comparable
from tierline_policies.decision import decide
from tierline_policies.facts import Facts, TierFacts
from tierline_policies.policy import Policy, Rule

COLUMNS = (
    Column("text", "text", ["input", "prompt", "message"], required=True),
    Column("label", "json", ["gold", "right_answer", "expected"]),
    Column("strong_answer", "text", ["frontier_answer", "answer"]),
    Column("cheap_answer", "text", ["local_answer"]),
    Column("cheap_confidence", "number", ["confidence"]),
)
_ROWS_AT_ONCE = 500
_ADD_ROWS = """
    INSERT INTO tierline.examples (learner_id, source_id, tenant, data_classes, for_rule, text,
        label, label_source, is_sampled, strong_answer, cheap_answer, cheap_confidence)
    SELECT :learner, source_id, :tenant, CAST(:classes AS text[]), :rule, text, label,
           CASE WHEN label IS NOT NULL THEN :source END, :is_sampled, strong_answer, cheap_answer,
           cheap_confidence
    FROM jsonb_populate_recordset(NULL::tierline.examples, :rows) ORDER BY source_id
    ON CONFLICT (source_id, learner_id) DO UPDATE SET label = excluded.label,
        label_source = coalesce(examples.label_source, 'complaint'),
        change = nextval('tierline.example_changes')
    WHERE excluded.label IS NOT NULL AND examples.label::text IS DISTINCT FROM excluded.label::text
    RETURNING source_id, xmax = 0 AS is_new
"""
_FILES_TEXTS = "SELECT text FROM tierline.examples WHERE learner_id = :learner AND task_id IS NULL"
_STORED_STEPS = """
    SELECT s.id, s.task_id, s.prompt_fingerprint, s.facts, s.decision, s.request,
           (SELECT json_agg(a ORDER BY started_at) FROM (
                SELECT tier, state, answer, tier_fingerprint, score, check_passed, is_schema_error,
                       purpose, started_at
                FROM tierline.attempts WHERE task_id = s.task_id AND step_id = s.id
                  AND role = 'answer' AND state IN ('accepted', 'rejected')) a) AS attempts
    FROM tierline.steps s
    WHERE task_id = ANY (:task_ids) AND name = :step AND kind = 'model' AND NOT superseded
      AND request IS NOT NULL AND facts IS NOT NULL
    ORDER BY started_at
"""


@dataclass(frozen=True)
class Target:
    workflow: str
    step: str
    rules: dict[int, Rule]
    """By number, those that learn and that can match the step."""


def find_target(project: Project, policy: Policy, name: str, number: int | None) -> Target:
    """`name` is WORKFLOW/STEP or, in a project with one workflow, STEP."""
    workflow, _, step = name.rpartition("/")
    known = list(project.catalog.versions())
    if not workflow and len(known) != 1:
        raise InvalidRequest(f"name the workflow too, as WORKFLOW/{step}")
    if (workflow := workflow or known[0]) not in known:
        raise InvalidRequest(f"unknown workflow '{workflow}'; {suggest(workflow, known)}")
    rules = {
        index: rule
        for index, rule in enumerate(policy.rules, start=1)
        if number in (None, index)
        and step in (rule.when.step or [step])
        and workflow in (rule.when.workflow or [workflow])
        and Learner.under(rule, project.config, workflow, step, "")
    }
    if not rules:
        raise InvalidRequest(
            f"no rule {f'{number} ' if number else ''}of {policy.version} gives {workflow}/{step} "
            "a learned tier, a gate or a floor; check the name, or apply such a policy first"
        )
    return Target(workflow, step, rules)


def import_file(
    database: Database, project: Project, target: Target, sheet: Sheet, tenant: str, source: str
) -> list[RowResult]:
    """A status is added, relabelled, unchanged or refused."""
    rules = {n: r for n, r in target.rules.items() if tenant in (r.when.tenant or [tenant])}
    if len(rules) != 1:
        numbers = " and ".join(map(str, rules or target.rules))
        fix = "choose with --rule" if rules else "name one of their tenants with --tenant"
        raise InvalidRequest(f"the step learns under rule {numbers}; {fix}")
    [rule] = rules.values()
    learner = Learner.under(rule, project.config, target.workflow, target.step, tenant)
    assert learner is not None
    declared = project.catalog.newest(target.workflow).data_class
    classes = project.config.data_classes(None, declared)
    _require_fit(project.config, learner, sheet, tenant, classes)
    results = [RowResult(p.line, "refused", p.message) for p in sheet.problems]
    rows: dict[UUID, dict[str, Any]] = {}
    for row in sheet.rows:
        values = {k: shortened(v) if isinstance(v, str) else v for k, v in row.values.items()}
        # In the order of these digests a file is shuffled, as a sorted one must be for a trial.
        source_id = UUID(fingerprint([tenant, values["text"]]))
        if problem := _problem(learner, values, rows.get(source_id)):
            results.append(RowResult(row.line, "refused", problem))
        elif source_id in rows:
            results.append(RowResult(row.line, "unchanged"))
        else:
            rows[source_id] = values | {"source_id": source_id, "line": row.line}
    database.call("add_learner", learner=learner_record(learner))
    # One statement, so that no trial begins on a part of the file.
    changed = database.rows(
        _ADD_ROWS,
        learner=learner.id,
        tenant=tenant,
        classes=classes,
        rule=conditions_of(rule),
        source=source,
        is_sampled=source != "complaint" and "strong_answer" in sheet.headers,
        rows=record(list(rows.values())),
    )
    fates = {row["source_id"]: "added" if row["is_new"] else "relabelled" for row in changed}
    results += [RowResult(row["line"], fates.get(key, "unchanged")) for key, row in rows.items()]
    return sorted(results, key=lambda result: result.line)


def import_stored(
    database: Database,
    project: Project,
    policy: Policy,
    target: Target,
    most: int,
    tenant: str | None,
) -> Counter[str]:
    """The step as the workflow's newest tasks ran it. Counts added, known and left out."""
    tasks = database.rows(
        "SELECT id FROM tierline.tasks WHERE workflow = :workflow AND purpose = 'serve' "
        "AND finished_at IS NOT NULL AND content_gone_at IS NULL "
        "AND tenant = coalesce(:tenant, tenant) ORDER BY submitted_at DESC LIMIT :most",
        workflow=target.workflow,
        tenant=tenant,
        most=most,
    )[::-1]
    counts: Counter[str] = Counter(added=0, known=0, left_out=0)
    from_files: dict[str, set[str]] = {}
    for start in range(0, len(tasks), _ROWS_AT_ONCE):
        task_ids = [task["id"] for task in tasks[start : start + _ROWS_AT_ONCE]]
        for step in database.rows(_STORED_STEPS, task_ids=task_ids, step=target.step):
            found = _stored_example(project, policy, target, dict(step))
            if found and found[0].id not in from_files:
                rows = database.rows(_FILES_TEXTS, learner=found[0].id)
                from_files[found[0].id] = {row["text"] for row in rows}
            # A task that a file has already told of would be tested on itself.
            is_told = found and found[1]["text"] in from_files[found[0].id]
            is_new = (
                found
                and not is_told
                and database.call(
                    "add_example",
                    learner=learner_record(found[0]),
                    setup=None,
                    example=record(found[1]),
                    embedding=None,
                )
            )
            counts["added" if is_new else "known" if found else "left_out"] += 1
    return counts


def _stored_example(
    project: Project, policy: Policy, target: Target, step: dict[str, Any]
) -> tuple[Learner, dict[str, Any]] | None:
    """None for a step that today's policy and config would not give to the learner."""
    config, facts = project.config, Facts.model_validate(step["facts"])
    classes = facts.data_classes
    tiers = {
        name: facts.tiers.get(name, TierFacts()).model_copy(
            update={"bar": config.tier_bar(name, facts.tenant, classes)}
        )
        for name in config.tiers
    }
    decision = decide(policy, facts.model_copy(update={"tiers": tiers}))
    rule = target.rules.get(decision.rule or 0)
    learner = rule and Learner.under(rule, config, target.workflow, target.step, facts.tenant)
    if not (rule and learner and learner.cheap_tier in decision.route) or facts.images:
        return None
    attempts = {attempt["tier"]: attempt for attempt in step["attempts"] or []}
    strong = attempts.get(rule.route[-1]) if rule.route[-1] != learner.cheap_tier else None
    prompt = step["prompt_fingerprint"]
    example = {
        "source_id": step["id"],
        "task_id": step["task_id"],
        "data_classes": classes,
        "text": input_text(step["request"]["messages"]),
        "prompt_fingerprint": prompt,
        "population": learner.population(rule, config, decision.route, prompt),
        "is_sampled": step["decision"].get("call_probability", {}).get(rule.route[-1]) == 1,
    }
    if strong and strong["state"] == "accepted":
        example["strong_answer"] = written(ModelAnswer.model_validate(strong["answer"]))
        example["strong_fingerprint"] = strong["tier_fingerprint"]
    if learner.kind == "head":
        return learner, example
    if (cheap := attempts.get(learner.cheap_tier)) is None:
        return None
    answer = ModelAnswer.model_validate(cheap["answer"])
    is_unfit = cheap["is_schema_error"] or answer.finish_reason not in ("stop", "tool_calls")
    return learner, example | {
        "cheap_answer": written(answer),
        "cheap_confidence": cheap["score"] if learner.kind == "confidence" else None,
        "cheap_fingerprint": cheap["tier_fingerprint"],
        "is_cut_off": answer.finish_reason == "length",
        "cheap_passed": False if is_unfit else cheap["check_passed"],
        "is_served": cheap["state"] == "accepted",
    }


def _require_fit(
    config: Config, learner: Learner, sheet: Sheet, tenant: str, classes: list[str]
) -> None:
    if (tier := learner.embedding_tier) and (bar := config.tier_bar(tier, tenant, classes)):
        raise InvalidRequest(f"the rows would go to tier {tier}, and {bar}; mend the config")
    if config.retention.lengths()["content"] == timedelta(0):
        raise InvalidRequest("`retention` keeps no content; use `learning.examples`, or keep some")
    needed = {
        "head": [],
        "gate": ["cheap_answer"],
        "confidence": ["cheap_answer", "cheap_confidence"],
    }
    if missing := [name for name in needed[learner.kind] if name not in sheet.headers]:
        raise InvalidRequest(
            f"this rule needs to know what {learner.cheap_tier} said; add the column "
            f"{missing[0]}, or name its header with --column {missing[0]}=HEADER"
        )


def _problem(learner: Learner, values: dict[str, Any], twin: dict[str, Any] | None) -> str | None:
    if values["label"] is None and values["strong_answer"] is None:
        return "it has neither a label nor a strong answer; fill one in"
    if learner.kind != "head" and values["cheap_answer"] is None:
        return "'cheap_answer' is empty; fill it in"
    if not 0 <= (values["cheap_confidence"] or 0) <= 1:
        return "its confidence is not between 0 and 1; write 90% as 0.9"
    try:
        json.dumps(values["label"], allow_nan=False)
    except ValueError:
        return "its label is a number that JSON cannot hold; write it as text"
    if twin and comparable(twin["label"]) != comparable(values["label"]):
        return f"line {twin['line']} has the same text with another label; keep one"
    return None
