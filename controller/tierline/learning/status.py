"""Where each floor stands: its certificate, its trials, its evidence, and what it still needs."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.learning.examples import (
    LONGEST_TO_COMPARE,
    StoredSetup,
    examples_of,
    right_answer,
    said,
)
from tierline.learning.learners import Learner, conditions_of
from tierline.learning.trainer import FEWEST_STEPS, STEPS_LOOKED_AT
from tierline_policies.floors import trials
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.quality import Floor

# Counts go this far back, so that a status is quick however long the history.
RECENT_STEPS = 20_000
_MOST_SETUPS = 4
_MOST_TRIALS_SHOWN = 8
EXAMPLE_MARGIN = 0.05
_LEARNERS = """
    SELECT * FROM tierline.learners
    WHERE (CAST(:tenant AS text) IS NULL OR tenants = '{}' OR :tenant = ANY (tenants))
      AND coalesce(id = ANY (CAST(:ids AS text[])), true)
      AND id IN (SELECT learner_id FROM tierline.setups WHERE definition -> 'floor' <> 'null')
    ORDER BY workflow, step, tenants, id
"""
_UNMATCHED_LABELS = """
    SELECT step, max(steps) AS steps, count(*) AS labels FROM (
        SELECT r.step, (SELECT count(*) FROM tierline.steps s WHERE s.task_id = r.task_id
                        AND r.step IN (path, name) AND kind = 'model' AND NOT superseded) AS steps
        FROM tierline.outcome_records r WHERE label IS NOT NULL AND task_id IN (
            SELECT task_id FROM tierline.examples WHERE setup_id = :setup AND id <= :newest
            ORDER BY id DESC LIMIT 500)
    ) named WHERE steps <> 1 GROUP BY step ORDER BY labels DESC LIMIT 2
"""


@dataclass(frozen=True)
class Trial(trials.Progress):
    id: int
    why: str | None
    version: int | None
    threshold: float
    opened_at: datetime
    certified_at: datetime | None


@dataclass(frozen=True)
class FloorStatus:
    workflow: str
    step: str
    tenants: tuple[str, ...]
    when: str
    cheap_tier: str
    strong_tier: str | None
    floor: Floor
    state: Literal["certified", "testing", "waiting"]
    certificate: Trial | None
    trials: list[Trial]
    """The newest few others, oldest first."""
    labels_needed: int | None
    """For `min_agreement`, answers of the strong tier. None if no version is on course."""
    outlook: dict[str, float] | None
    counts: dict[str, int]
    audits_today: int
    notes: list[str]


def learners_with_floors(database: Database, tenant: str | None) -> list[str]:
    return [row["id"] for row in database.rows(_LEARNERS, tenant=tenant or None, ids=None)]


def floor_statuses(
    database: Database, tenant: str | None = None, learner_ids: list[str] | None = None
) -> list[FloorStatus]:
    """A tenant's include those that it shares. The rest are not read, since each takes time."""
    statuses = []
    for row in database.rows(_LEARNERS, tenant=tenant or None, ids=learner_ids):
        learner = Learner.model_validate(row)
        setups = database.rows(
            f"""
            SELECT s.*, steps, newest,
                   s.audits * (audit_day = tierline.today())::integer AS audits_today
            FROM (SELECT setup_id, count(*) AS steps, max(id) AS newest
                  FROM {examples_of(":id", "setup_id IS NOT NULL")} recent GROUP BY 1) live
            JOIN tierline.setups s ON s.id = setup_id WHERE definition -> 'floor' <> 'null'
            ORDER BY newest DESC
            """,
            id=learner.id,
            most=STEPS_LOOKED_AT,
        )
        steady = [state for state in setups if state["steps"] >= FEWEST_STEPS]
        notes = [f"Training is held up: {row['problem']}."] if row["problem"] else []
        if row["is_paused"]:
            notes.append("Training is paused by a rollback; `tierline learned resume` ends that.")
        if len(setups) > FEWEST_STEPS and all(s not in steady for s in setups[: FEWEST_STEPS + 1]):
            notes.append(
                "Its system prompt or its choices differ from task to task, and a certificate "
                "covers one prompt. Move what varies into the user's message."
            )
        for state in (steady or setups[:1])[:_MOST_SETUPS]:
            stored = StoredSetup(database, learner, state)
            if floor := stored.setup.floor:
                statuses.append(_status(stored, floor, notes))
    return statuses


def rule_numbers(policy: Policy, floors: list[FloorStatus]) -> tuple[list[int | None], list[int]]:
    """Each floor's rule in this policy, and the rules whose floor has had no step."""
    numbers = {
        (conditions_of(rule), rule.route[0], str(rule.floor)): number
        for number, rule in enumerate(policy.rules, start=1)
        if rule.floor
    }
    rules = [numbers.get((entry.when, entry.cheap_tier, str(entry.floor))) for entry in floors]
    return rules, [number for number in numbers.values() if number not in rules]


def quality_alerts(database: Database, most: int) -> list[Row]:
    """Newest first."""
    return database.rows(
        "SELECT at AS raised_at, cause, message FROM tierline.quality_alerts "
        "ORDER BY id DESC LIMIT :most",
        most=most,
    )


def _status(stored: StoredSetup, floor: Floor, notes: list[str]) -> FloorStatus:
    rows = stored.trials()
    usable = (row for row in rows if row["version_state"] in (None, "ready"))
    serving = next((_trial(r) for r in usable if r["id"] == stored.state["certificate_id"]), None)
    others = [_trial(row) for row in rows if not serving or row["id"] != serving.id]
    running = [trial for trial in others if trial.state == "testing"]
    counts = _counts(stored)
    needed = min((t.results_needed for t in running if t.results_needed), default=None)
    if not (running or stored.state["outlook"]):
        stake = trials.next_stake(row["stake"] for row in rows if row["certified_at"] is None)
        needed = max(trials.FEWEST_TO_PLAN - counts["results"], 0)
        needed += trials.results_to_certify(floor, EXAMPLE_MARGIN, stake)
    return FloorStatus(
        workflow=stored.learner.workflow,
        step=stored.learner.step,
        tenants=stored.learner.tenants,
        when=stored.setup.when,
        cheap_tier=stored.learner.cheap_tier,
        strong_tier=stored.setup.strong_tier,
        floor=floor,
        state="certified" if serving else "testing" if running else "waiting",
        certificate=serving,
        trials=others[-_MOST_TRIALS_SHOWN:],
        labels_needed=0 if serving else needed,
        outlook=stored.state["outlook"],
        counts=counts,
        audits_today=stored.state["audits_today"] or 0,
        notes=notes + _obstacles(stored, floor, counts, running),
    )


def _trial(row: Row) -> Trial:
    own = {name: row[name] for name in Trial.__dataclass_fields__ if name in row}
    return Trial(**(row["progress"] | own))


def _counts(stored: StoredSetup) -> dict[str, int]:
    return stored.rows(
        f"""
        SELECT count(*) AS steps, count(*) FILTER (WHERE is_served) AS served,
               count(*) FILTER (WHERE is_served AND strong_answer IS NOT NULL) AS audited,
               count(*) FILTER (WHERE label_source = 'census') AS census_labels,
               count(*) FILTER (WHERE label_source = 'sample') AS sample_labels,
               count(*) FILTER (WHERE label_source = 'complaint') AS complaints,
               count(*) FILTER (WHERE {stored.speaks_to_floor} AND id > :drifted_after) AS results
        FROM {examples_of(":learner")} recent
        WHERE population = :population OR population IS NULL
        """,
        most=RECENT_STEPS,
    )[0]


def _obstacles(
    stored: StoredSetup, floor: Floor, counts: dict[str, Any], running: list[Trial]
) -> list[str]:
    setup, notes, newest = stored.setup, [], stored.state["newest"]

    def latest(where: str, most: int) -> list[Row]:
        # The bound spares a quiet floor the examples that its learner's others have had since.
        return stored.examples(f"{where} AND id <= :newest", most=most, newest=newest)

    if counts["complaints"] and not counts["results"] and not floor.min_agreement:
        notes.append(
            "Complaints teach, but prove nothing: they come only when an answer is wrong. Send "
            "labels for every task with `source: census`, or for a random few with `sample`."
        )
    awaited = max((trial.awaited for trial in running), default=0)
    if awaited and floor.min_agreement:
        notes.append(f"{awaited} steps lack the strong tier's answer, and count as differing.")
    elif awaited:
        notes.append(
            f"{awaited} steps lack their census label, and count as wrong until it comes. "
            "If only some tasks get labels, send them with `source: sample`."
        )
    for stray in stored.rows(_UNMATCHED_LABELS, newest=newest):
        fix = "Check the name, or give a branch's whole path."
        if stray["steps"]:
            fix = "Give a branch's whole path. An agent's turns take no label: use min_agreement."
        notes.append(
            f"{stray['labels']} recent labels for {stray['step']!r:.60} are not used, since "
            f"{'several steps have' if stray['steps'] else 'no step has'} that name. {fix}"
        )
    recent = latest("population = :population AND label IS NOT NULL", 500)
    strays = Counter(a for row in recent if (a := right_answer(setup, row)) not in setup.choices)
    if setup.choices and strays:
        notes.append(
            f"{strays.total()} recent labels, such as {strays.most_common(1)[0][0]!r:.60}, "
            f"are none of the step's choices, such as {next(iter(setup.choices))!r:.60}, "
            "so every answer to them counts as wrong."
        )
    answered = latest("population = :population AND strong_answer IS NOT NULL", 50)
    lengths = [len(said(setup, row["strong_answer"]) or "") for row in answered]
    if setup.is_free_text and sum(n > LONGEST_TO_COMPARE for n in lengths) > len(lengths) / 2:
        notes.append(
            "Its answers are long texts, which hardly ever equal a label or each other. Give the "
            "rule a `compare` pattern that finds what matters, or the step an `output` type."
        )
    if stored.learner.kind == "confidence":
        scored = latest("setup_id = :setup", 20)
        if scored and all(row["cheap_confidence"] is None for row in scored):
            notes.append(f"{stored.learner.cheap_tier} gives no token probabilities; add a `gate`.")
    return notes
