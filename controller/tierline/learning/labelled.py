"""Imports labelled history for a step from a file."""

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

from tierline.base.errors import InvalidRequest, suggest
from tierline.base.payloads import fingerprint
from tierline.config.model import Config
from tierline.db.database import Database, record
from tierline.learning.learners import Learner, conditions_of, shortened
from tierline.learning.stored import learner_record
from tierline.project.project import Project
from tierline.tables.rows import RowResult, by_line
from tierline.tables.sheet import Column, Sheet
from tierline_policies.routing.answers import comparable
from tierline_policies.routing.policy import Policy, Rule

COLUMNS = (
    Column("text", "text", ["input", "prompt", "message"], required=True),
    Column("label", "json", ["gold", "right_answer", "expected"]),
    Column("strong_answer", "text", ["frontier_answer", "answer"]),
    Column("cheap_answer", "text", ["local_answer"]),
    Column("cheap_confidence", "number", ["confidence"]),
)
# The order of `source_id`, a hash, shuffles a sorted file before its rows are split for a trial.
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
      -- A complaint is no evidence, so it must not replace a label that is.
      AND (excluded.label_source <> 'complaint'
           OR coalesce(examples.label_source, 'complaint') = 'complaint')
    RETURNING source_id, xmax = 0 AS is_new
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
        raise InvalidRequest(f"name the workflow too, as WORKFLOW/{step}; {suggest('', known)}")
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
    results = list(sheet.problems)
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
    return by_line(results)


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
