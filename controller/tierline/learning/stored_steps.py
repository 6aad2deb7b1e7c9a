"""Makes examples of a step from the tasks that are stored."""

from collections import Counter
from functools import cache
from typing import Any

from tierline.db.database import Database, record
from tierline.learning.labelled import Target
from tierline.learning.learners import Learner, input_text, written
from tierline.learning.stored import learner_record
from tierline.project.project import Project
from tierline.wire.model import ModelAnswer
from tierline_policies.routing.decision import decide
from tierline_policies.routing.facts import Facts, TierFacts
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.reasons import Reason

_ROWS_AT_ONCE = 500
_FILES_TEXTS = "SELECT text FROM tierline.examples WHERE learner_id = :learner AND task_id IS NULL"
_STORED_STEPS = """
    SELECT s.id, s.task_id, s.prompt_fingerprint, s.facts, s.decision, s.request,
           (SELECT json_agg(a ORDER BY started_at) FROM (
                SELECT tier, state, answer, tier_fingerprint, score, check_passed, rejection,
                       purpose, started_at
                FROM tierline.attempts WHERE task_id = s.task_id AND step_id = s.id
                  AND role = 'answer' AND state IN ('accepted', 'rejected')) a) AS attempts
    FROM tierline.steps s
    WHERE task_id = ANY (:task_ids) AND name = :step AND kind = 'model' AND NOT superseded
      AND request IS NOT NULL AND facts IS NOT NULL
    ORDER BY started_at
"""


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

    @cache
    def texts_in_files(learner_id: str) -> set[str]:
        return {row["text"] for row in database.rows(_FILES_TEXTS, learner=learner_id)}

    counts: Counter[str] = Counter(added=0, known=0, left_out=0)
    for start in range(0, len(tasks), _ROWS_AT_ONCE):
        task_ids = [task["id"] for task in tasks[start : start + _ROWS_AT_ONCE]]
        for step in database.rows(_STORED_STEPS, task_ids=task_ids, step=target.step):
            if not (found := _stored_example(project, policy, target, step)):
                counts["left_out"] += 1
                continue
            learner, example = found
            # A task that a file has already told of would be tested on itself.
            is_new = example["text"] not in texts_in_files(learner.id) and database.call(
                "add_example",
                learner=learner_record(learner),
                setup=None,
                example=record(example),
                embedding=None,
            )
            counts["added" if is_new else "known"] += 1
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
    is_off_schema = cheap["rejection"] == Reason.SCHEMA
    is_unfit = is_off_schema or answer.finish_reason not in ("stop", "tool_calls")
    return learner, example | {
        "cheap_answer": written(answer),
        "cheap_confidence": cheap["score"] if learner.kind == "confidence" else None,
        "cheap_fingerprint": cheap["tier_fingerprint"],
        "is_cut_off": answer.finish_reason == "length",
        "cheap_passed": False if is_unfit else cheap["check_passed"],
        "is_served": cheap["state"] == "accepted",
    }
