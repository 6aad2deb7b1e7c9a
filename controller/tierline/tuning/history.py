"""Loads stored tasks for a replay, priced and barred by today's config."""

import json
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from tierline.base.errors import NotFound
from tierline.config.model import Config
from tierline.config.tier import Tier
from tierline.db.queries import Queries, Row
from tierline.project.policies import load_policy
from tierline.reports.selection import GROUP, Selection
from tierline.steps.model_facts import config_facts
from tierline_policies.replay.history import (
    Call,
    History,
    PastStep,
    PastTask,
    Spent,
    StepKey,
    TierCard,
    Tokens,
    Totals,
)
from tierline_policies.routing.decision import Decision
from tierline_policies.routing.facts import Facts, TierFacts
from tierline_policies.routing.reasons import Reason

MOST_TASKS = 10_000
# Long tasks and long answers end the sample sooner. Any start of it is as random as the whole.
_STEPS_FOR_EACH_TASK = 5
_MOST_ANSWER_CHARACTERS = 200_000_000
_BATCH = 250
# These find no fault in the answer itself.
_DOUBTS = (Reason.UNSURE, Reason.UNPROVEN, Reason.JUDGE, Reason.UNJUDGED)

_TASKS = """
    SELECT t.policy_version, t.outcome, l.reworked, coalesce(l.cost_usd, 0)::float AS cost_usd,
           coalesce(l.rework_cost_usd, 0)::float AS rework_usd, l.unpriced_charges,
           CASE WHEN t.finished_at IS NOT NULL THEN greatest(
               tierline.elapsed_ms(t.submitted_at, t.finished_at) - t.waited_ms, 0)
           END AS latency_ms,
           (SELECT json_agg(json_build_object('step', step, 'label', label) ORDER BY at)
            FROM tierline.outcome_records
            WHERE task_id = t.id AND label IS NOT NULL AND source <> 'complaint') AS labels,
           (SELECT json_agg(s ORDER BY s.started_at) FROM (
                SELECT name, path, scope, kind, started_at, error IS NOT NULL AS has_failed,
                       facts::text, decision::text, (
                    SELECT json_agg(a ORDER BY a.started_at) FROM (
                        SELECT tier, model, role, purpose, state, score, check_passed,
                               rejection, answer, on_critical_path, started_at, c.*,
                               a.input_tokens, a.cached_input_tokens, a.output_tokens, inference_ms,
                               coalesce(queue_ms + network_ms + inference_ms, 0) AS ms
                        FROM tierline.attempts a, LATERAL (
                            SELECT coalesce(sum(cost_usd), 0) AS usd,
                                   max(cache_write_tokens) AS cache_write_tokens,
                                   max(price ->> 'service_tier') AS service_tier,
                                   bool_and(basis = 'computed' AND price -> 'extras' IS NULL
                                            OR kind = 'hardware') AS is_by_list
                            FROM tierline.charges WHERE task_id = t.id AND attempt_id = a.id) c
                        WHERE a.task_id = t.id AND a.step_id = s.id) a) AS attempts
                FROM tierline.steps s
                WHERE task_id = t.id AND finished_at IS NOT NULL AND NOT superseded) s) AS steps
    FROM unnest(CAST(:ids AS uuid[])) WITH ORDINALITY chosen (id, place),
         LATERAL (SELECT t AS task, t.* FROM tierline.tasks t WHERE id = chosen.id OFFSET 0) t,
         LATERAL tierline.task_lines(t.task, 'UTC') l
    ORDER BY place
"""
_TOTALS = """
    coalesce(sum(lines), 0) AS tasks, coalesce(sum(cost_usd), 0) AS cost_usd,
    coalesce(sum(resolved), 0) AS resolved, coalesce(sum(finished), 0) AS finished,
    coalesce(sum(reworked), 0) AS reworked
"""


def load_history(
    database: Queries,
    config: Config,
    selection: Selection,
    *,
    most_tasks: int = MOST_TASKS,
    seed: int = 0,
) -> History:
    """Raises NotFound if no task is selected."""
    only = {name: value for name, value in selection.only.items() if name in GROUP}
    given = {"since": selection.since, "until": selection.until, **only}
    chosen = " AND ".join(["true", *(f"{name} = :{name}" for name in only)])
    selected = f"""
        {chosen} AND original_id IS NULL AND NOT is_void
        AND submitted_at >= coalesce(CAST(CAST(:since AS date) AS timestamp)
                                     AT TIME ZONE (SELECT tierline.timezone()), '-infinity')
        AND submitted_at < coalesce(CAST(CAST(:until AS date) + 1 AS timestamp)
                                    AT TIME ZONE (SELECT tierline.timezone()), 'infinity')"""
    own = "purpose = 'serve' AND policy_version <> 'outside'"
    [counts] = database.rows(
        f"""
        SELECT count(*) FILTER (WHERE {own}) AS own,
               count(*) FILTER (WHERE purpose = 'eval') AS eval,
               count(*) FILTER (WHERE policy_version = 'outside') AS outside,
               extract(epoch FROM max(submitted_at) FILTER (WHERE {own})
                                - min(submitted_at) FILTER (WHERE {own})) / 86400 AS days
        FROM tierline.tasks WHERE {selected}""",
        **given,
    )
    if not counts["own"]:
        others = ", only outside or eval tasks" if counts["eval"] or counts["outside"] else ""
        fix = "widen the selection" if any(given.values()) else "run some tasks first"
        raise NotFound(f"there is no task to replay{others}; {fix}")
    ids = database.rows(
        f"""SELECT id FROM tierline.tasks WHERE {selected} AND {own}
            ORDER BY uuid_hash_extended(id, :seed), id LIMIT :most""",
        **given,
        seed=seed,
        most=most_tasks,
    )
    reader = _TaskReader(database, config)
    tasks = reader.read([row["id"] for row in ids], most_tasks * _STEPS_FOR_EACH_TASK)

    notes, whole = [], None
    if len(tasks) < counts["own"]:
        whole = _totals(database, chosen, selected, given)
        notes.append(
            f"This is a random sample of {len(tasks):,} of {counts['own']:,} tasks (seed {seed}). "
            "Today's cost and rework are those of them all."
        )
    if left_out := [f"{counts[kind]:,} {kind}" for kind in ("outside", "eval") if counts[kind]]:
        notes.append(f"Tasks left out: {' and '.join(left_out)}.")
    tasks_per_day = counts["own"] / max(float(counts["days"]), 1)
    return History(tasks, reader.cards, tasks_per_day, whole, notes + reader.notes())


def _totals(database: Queries, chosen: str, selected: str, given: Row) -> Totals:
    """From the running sums, as a report has them, less any eval tasks there."""
    [summed, evals] = database.rows(
        f"""
        SELECT {_TOTALS} FROM tierline.task_sums_now
        WHERE {chosen} AND policy_version <> 'outside'
          AND day BETWEEN coalesce(CAST(:since AS date), '-infinity')
                      AND coalesce(CAST(:until AS date), 'infinity')
        UNION ALL
        SELECT {_TOTALS}
        FROM (SELECT t AS task FROM tierline.tasks t WHERE {selected} AND purpose = 'eval') t,
             LATERAL tierline.task_lines(t.task, 'UTC') l
        ORDER BY tasks DESC""",
        **given,
    )
    net = {name: summed[name] - evals[name] for name in Totals._fields}
    counts = {name: int(value) for name, value in net.items() if name != "cost_usd"}
    return Totals(cost_usd=float(net["cost_usd"]), **counts)


class _TaskReader:
    def __init__(self, database: Queries, config: Config) -> None:
        self._database, self._config = database, config
        self._now = datetime.now(UTC)
        self.cards = {name: _card(tier, self._now) for name, tier in config.tiers.items()}
        self._policy = cache(partial(load_policy, database))
        self._facts = cache(self._todays_facts)
        self._decision = cache(Decision.model_validate_json)
        self._card_at = cache(self._card_for_call)
        self._characters = self._unpriced = 0
        self._other_models: Counter[str] = Counter()

    def read(self, ids: Sequence[Any], most_steps: int) -> list[PastTask]:
        tasks: list[PastTask] = []
        steps = start = 0
        while (
            start < len(ids) and steps < most_steps and self._characters < _MOST_ANSWER_CHARACTERS
        ):
            # A small first batch, in case each task is huge.
            batch = ids[start : start + (_BATCH if steps < start * 20 else 25)]
            start += len(batch)
            read = [self._task(row) for row in self._database.rows(_TASKS, ids=list(batch))]
            steps += sum(len(task.steps) for task in read)
            tasks += read
        return tasks

    def notes(self) -> list[str]:
        notes = [
            f"{count:,} of {tier}'s calls were to another model than today's, and are replayed as "
            "if they were not; leave them out with --since."
            for tier, count in self._other_models.items()
        ]
        if self._unpriced:
            notes.append(f"Unpriced charges, which no figure includes: {self._unpriced:,}.")
        return notes

    def _task(self, row: Row) -> PastTask:
        self._unpriced += row["unpriced_charges"]
        labels = {label["step"]: json.dumps(label["label"]) for label in row["labels"] or []}
        rows = row["steps"] or []
        names = Counter(step["name"] for step in rows)
        steps, tools_usd = [], 0.0
        for step in reversed(rows):
            if step["kind"] == "model" and step["facts"] and step["decision"]:
                # A bare name cannot tell steps of one name apart.
                name = step["name"] if names[step["name"]] == 1 else None
                label = labels.pop(step["path"], None) or labels.get(name)
                steps.append(self._step(step, row["policy_version"], label, tools_usd))
            else:
                tools_usd += sum(attempt["usd"] for attempt in step["attempts"] or [])
        rework = bool(row["reworked"]), row["rework_usd"]
        return PastTask(steps[::-1], row["cost_usd"], row["outcome"], row["latency_ms"], *rework)

    def _step(self, row: Row, version: str, label: str | None, tools_usd: float) -> PastStep:
        facts, decision = self._facts(row["facts"]), self._decision(row["decision"])
        rules = self._policy(decision.version or version).rules
        rule = rules[decision.rule - 1] if decision.rule and decision.rule <= len(rules) else None
        attempts = row["attempts"] or []
        step = PastStep(
            StepKey(facts.workflow, facts.step),
            facts,
            rule,
            decision,
            calls=[],
            served=None,
            tokens=Tokens(facts.input_tokens, facts.max_output_tokens),
            charged_usd=sum(attempt["usd"] for attempt in attempts),
            label=label,
            later_tools_usd=tools_usd,
            branch=row["scope"],
            is_critical=any(attempt["on_critical_path"] for attempt in attempts),
        )
        for attempt in attempts:
            spent = Spent(self._usd(attempt), attempt["ms"])
            if attempt["role"] != "judge":
                step.calls.append(self._call(attempt, spent, step))
            elif rule and rule.gate and attempt["tier"] == rule.gate.tier:
                step.gating, step.gate_score = _added(step.gating, spent), attempt["score"]
            elif step.calls:
                judged = step.calls[-1]
                judged.judging, judged.is_valid = _added(judged.judging, spent), True
        answers = [call for call in step.calls if call.state != "failed" and not call.is_audit]
        step.served = answers[-1] if answers and not row["has_failed"] else None
        return step

    def _call(self, row: Row, spent: Spent, step: PastStep) -> Call:
        tier = self._config.tiers.get(row["tier"])
        if tier and row["model"] != tier.model:
            self._other_models[row["tier"]] += 1
        if row["state"] not in ("accepted", "rejected"):
            return Call(row["tier"], "failed", *spent, is_audit=row["purpose"] == "audit")
        is_learned = tier is not None and tier.is_learned
        # A learned tier reads only part of the prompt, and writes nothing.
        if row["role"] == "answer" and row["input_tokens"] is not None and not is_learned:
            step.tokens = _tokens(row)
        answer = _text(row["answer"])
        self._characters += len(answer or "")
        has_abstained = is_learned and not row["score"]
        return Call(
            row["tier"],
            row["state"],
            *spent,
            answer=answer,
            score=row["score"],
            is_valid=row["state"] == "accepted" or (not has_abstained and _was_doubted(row, step)),
            is_repair=row["role"] == "repair",
            is_audit=row["purpose"] == "audit",
        )

    def _usd(self, row: Row) -> float:
        """An amount that the provider named, or that was estimated, stays as it was charged."""
        if row["tier"] not in self.cards or not row["is_by_list"] or row["input_tokens"] is None:
            return float(row["usd"])
        card = self.cards[row["tier"]]
        if self._config.tiers[row["tier"]].price_at(self._now) is None:
            at = datetime.fromisoformat(row["started_at"]).astimezone(UTC)
            card = self._card_at(row["tier"], at.hour, at.minute // 30 * 30, row["service_tier"])
        return card.price_usd(_tokens(row), row["inference_ms"] or 0)

    def _card_for_call(self, tier: str, hour: int, minute: int, service: str | None) -> TierCard:
        """A provider's list may go by the time of day and the class of service."""
        at = self._now.replace(hour=hour, minute=minute)
        return _card(self._config.tiers[tier], at, service)

    def _todays_facts(self, stored: str) -> Facts:
        facts, config = Facts.model_validate_json(stored), self._config
        classes = facts.data_classes or config.data_classes(None, None)
        configured = config_facts(config, facts.tenant, classes, facts.input_tokens, facts.images)
        tiers = {
            name: facts.tiers.get(name, TierFacts()).model_copy(update=fields)
            for name, fields in configured.items()
        }
        return facts.model_copy(update={"tiers": tiers, "data_class": next(iter(classes), None)})


def _card(tier: Tier, at: datetime, service_tier: str | None = None) -> TierCard:
    written = tier.price_at(at)

    @cache
    def rates(input_tokens: int) -> list[float]:
        price = written or tier.listing().price(at, input_tokens, service_tier)
        plain = price.input_usd_per_mtok or 0
        cached, stored = price.cached_input_usd_per_mtok, price.cache_write_usd_per_mtok
        by_token = [plain, price.output_usd_per_mtok or 0]
        by_token += [0 if rate is None else rate - plain for rate in (cached, stored)]
        return [*(float(r) / 1e6 for r in by_token), float(price.usd_per_hour or 0) / 3.6e6]

    def price_usd(tokens: Tokens, ms: float) -> float:
        plain, output, cached, stored, by_ms = rates(0 if written else int(tokens.input))
        cache_usd = cached * min(tokens.cached, tokens.input) + stored * tokens.cache_write
        return plain * tokens.input + output * tokens.output + cache_usd + by_ms * ms

    return TierCard(price_usd, tier.timeout * 1000)


def _was_doubted(row: Row, step: PastStep) -> bool:
    """Whether a rejected answer had no fault but its score, or a floor not yet certified."""
    if row["rejection"]:
        return row["rejection"] in _DOUBTS
    # The rest is for attempts from before reasons were stored.
    if row["check_passed"] is False:
        return False
    if (answer := row["answer"]) is not None:
        is_whole = answer.get("finish_reason", "stop") in ("stop", "tool_calls")
        return is_whole and bool(_text(answer))
    threshold = step.decision.min_confidence.get(row["tier"])
    if threshold is None:
        return bool(row["check_passed"] or (step.rule and step.rule.floor))
    return bool((row["score"] or 0) < threshold)


def _text(answer: Row | None) -> str | None:
    if answer is None:
        return None
    # A call's id differs every time.
    calls = [f"{call['name']} {call['arguments']}" for call in answer.get("tool_calls", [])]
    return "\n".join(calls) or answer.get("text", "")


def _tokens(row: Row) -> Tokens:
    names = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens")
    return Tokens(*(row[name] or 0 for name in names))


def _added(one: Spent | None, other: Spent) -> Spent:
    return Spent(one.usd + other.usd, one.ms + other.ms) if one else other
