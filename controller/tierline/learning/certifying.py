"""Runs one floor: opens and weighs trials, serves the cheapest certificate, and looks for drift."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tierline.db.database import record
from tierline.db.queries import Row
from tierline.learning.examples import (
    IS_LABELLED,
    Scored,
    StoredSetup,
    evidence_from,
    examples_of,
    said,
)
from tierline.learning.learners import Version
from tierline.learning.scoring import UNKNOWN, score
from tierline.learning.stored import load_version
from tierline.learning.training import Trained
from tierline_policies.floors import drift, trials
from tierline_policies.floors.evidence import Evidence
from tierline_policies.routing.quality import Floor

# So many results that the floor has not read are split, to train on some and test on the rest.
_FEWEST_TO_SPLIT = 300
_MOST_HELD_BACK = 3000


@dataclass
class Remembered:
    """For a running trial. A frozen version's word on an example never changes."""

    version: Version | None = None
    scored: dict[int, Scored] = field(default_factory=dict)


TrialCache = dict[int, Remembered]


class Certifying:
    def __init__(self, stored: StoredSetup, floor: Floor, cheap_fingerprint: str) -> None:
        self._stored, self._floor, self._cheap_fingerprint = stored, floor, cheap_fingerprint

    def note_any_drift(self) -> bool:
        """True if it found some in what the certificates have served."""
        stored, floor, known = self._stored, self._floor, self._stored.trials()
        trial = next((t for t in known if t["id"] == stored.state["certificate_id"]), None)
        if trial is None:
            return False
        first = min((t["starts_after"] for t in known if t["state"] == "certified"), default=0)
        served: dict[int, Row] = {}
        for condition in ("is_sampled", IS_LABELLED):
            rows = stored.examples(
                f"{condition} AND id > :after AND setup_id = :setup AND certificate_id IS NOT NULL",
                most=drift.WINDOW,
                after=max(stored.state["drifted_after"], first),
            )
            served |= {row["id"]: row for row in rows}
        rows = [served[key] for key in sorted(served)]
        given = {r["id"]: (said(stored.setup, r["cheap_answer"]), r["is_served"]) for r in rows}
        evidence = self._evidence(rows, given)
        # A certificate's baselines say nothing of what an earlier one served.
        own = evidence[np.array([row["certificate_id"] == trial["id"] for row in rows], dtype=bool)]
        levels = drift.baselines(floor, own, 1) | trial["baselines"]
        if levels != trial["baselines"]:
            self._update(trial, baselines=record(levels))
        what = drift.find_drift(floor, evidence, 1, {}) or drift.find_drift(floor, own, 1, levels)
        if what:
            until = f"{stored.setup.strong_tier} answers until the floor is certified again"
            stored.database.call(
                "note_drift",
                setup_id=stored.setup.id,
                why=what,
                message=f"{stored.learner}: {what}; {until}",
                details=record(stored.learner.model_dump(include={"workflow", "step", "tenants"})),
            )
        return bool(what)

    def split_unread(self) -> int | None:
        """The id to train up to, if there are enough unread results to test on the later half."""
        read = self._stored.state["read_through"]
        unread = self._results("id > :read", most=2 * _MOST_HELD_BACK, read=read)
        return unread[len(unread) // 2]["id"] if len(unread) >= _FEWEST_TO_SPLIT else None

    def try_to_open(self, trained: Trained | None, version_id: int | None, through: int) -> None:
        """Nothing after the example `through` may have a part in this."""
        stored, floor, known = self._stored, self._floor, self._stored.trials()
        if stored.setup.strong_tier and self._strong_fingerprint is None:
            return
        results = self._count_results(through)
        running = [trial for trial in known if trial["state"] == "testing"]
        before_last = known[-1]["results_before"] if known else 0
        since_last = self._count_results(through, after=known[-1]["starts_after"] if known else 0)
        if not trials.is_time_for_another(before_last, since_last, len(running)):
            return
        stake = trials.next_stake(t["stake"] for t in known if t["certified_at"] is None)
        plans = trials.survey(floor, self._past(trained, through), stake)
        serving = self._cheapest(known)
        rate_now = serving["progress"]["escalation_rate"] if serving else 1
        plan = trials.choose(plans, rate_now, results)
        useful = [p for p in plans if p.escalation_rate < 0.95]
        best = plan or max(useful, key=lambda p: p.expected_result, default=None)
        outlook = None
        if best:
            outlook = {"result": best.expected_result, "escalation_rate": best.escalation_rate}
        query = "UPDATE tierline.setups SET outlook = :outlook WHERE id = :setup"
        stored.rows(query, outlook=record(outlook))
        if plan is None:
            return
        progress = trials.Progress(
            "testing", 0, None, 0, plan.escalation_rate, 0, round(plan.results_needed)
        )
        stored.rows(
            """
            INSERT INTO tierline.trials (setup_id, version_id, threshold, bet, stake, progress,
                cheap_fingerprint, strong_fingerprint, starts_after, results_before, number)
            VALUES (:setup, :version_id, :threshold, :bet, :stake, :progress, :cheap, :strong,
                    :through, :results, :known + 1)
            ON CONFLICT DO NOTHING
            """,
            version_id=version_id,
            threshold=plan.threshold,
            bet=plan.bet,
            stake=stake,
            progress=record(asdict(progress)),
            cheap=self._cheap_fingerprint,
            strong=self._strong_fingerprint,
            through=through,
            results=results,
            known=len(known),
        )

    def weigh_and_serve(self, cache: TrialCache) -> None:
        stored = self._stored
        for trial in self._stored.trials():
            if trial["state"] in ("testing", "certified") and (why := self._why_lapsed(trial)):
                # A certificate holds again if its version or its tiers come back.
                if trial["state"] == "testing" or trial["version_state"] == "withdrawn":
                    self._update(trial, state="lapsed", why=why)
            elif trial["state"] == "testing":
                self._weigh(trial, cache.setdefault(trial["id"], Remembered()))
        known = self._stored.trials()
        for trial in known:
            if trial["state"] != "testing":
                cache.pop(trial["id"], None)
        serving = self._cheapest(known)
        stored.rows(
            f"""
            UPDATE tierline.setups SET certificate_id = :certificate_id, read_through = greatest(
                read_through, (SELECT id FROM {examples_of(":learner", stored.speaks_to_floor)} e))
            WHERE id = :setup
            """,
            certificate_id=serving and serving["id"],
            most=1,
        )

    def _weigh(self, trial: Row, known: Remembered) -> None:
        stored, floor, scored = self._stored, self._floor, known.scored
        rows = self._later_examples(trial["starts_after"])
        if unscored := [row for row in rows if row["id"] not in scored]:
            if trial["version_id"] and known.version is None:
                known.version = load_version(stored.database, trial["version_id"])
                if known.version is None:
                    return
            scored |= score(stored, known.version, unscored)
        later = self._evidence(rows, scored)
        progress = trials.weigh(floor, later, trial["threshold"], trial["bet"], trial["stake"])
        if progress.results < trials.FEWEST_TO_PLAN and progress.state == "testing":
            # The plan's estimates are still the better ones.
            kept = {key: trial["progress"][key] for key in ("escalation_rate", "results_needed")}
            self._update(trial, progress=record(asdict(progress) | kept))
            return
        self._update(
            trial,
            state=progress.state,
            progress=record(asdict(progress)),
            baselines=record(drift.baselines(floor, later, trial["threshold"])),
        )

    def _later_examples(self, after: int) -> list[Row]:
        """Those that speak to the floor and, for a census, those that it has passed over."""
        mine = "id > :after AND coalesce(cheap_fingerprint, :cheap) = :cheap"
        values: dict[str, Any] = {"after": after, "cheap": self._cheap_fingerprint, "oldest": True}
        rows = self._results(mine, most=trials.MOST_STEPS, **values)
        census = [row["id"] for row in rows if row["label_source"] == "census"]
        if not census or self._floor.min_agreement:
            return rows
        before = self._results("id <= :after AND setup_id IS NOT NULL", most=1, after=after)
        was_census = before and before[0]["label_source"] == "census"
        passed_over = self._stored.examples(
            f"population = :population AND {mine} AND id BETWEEN :first AND :last "
            "AND coalesce(label_source, 'complaint') = 'complaint'"
            + (" AND is_sampled" if self._floor.max_loss else ""),
            most=trials.MOST_STEPS,
            first=after if was_census else census[0],
            last=census[-1],
            **values,
        )
        by_id = {row["id"]: row for row in passed_over + rows}
        return [by_id[key] for key in sorted(by_id)[: trials.MOST_STEPS]]

    def _past(self, trained: Trained | None, through: int) -> Evidence:
        where = "id <= :through AND id > :drifted_after"
        rows = self._results(where, most=trials.MOST_TO_PLAN, through=through)
        current = (None, self._cheap_fingerprint, self._strong_fingerprint)
        changes = [
            index
            for index, row in enumerate(rows, start=1)
            if row["cheap_fingerprint"] not in current or row["strong_fingerprint"] not in current
        ]
        rows = rows[max(changes, default=0) :]
        held_out = trained.held_out if trained else {}
        others = [row for row in rows if row["id"] not in held_out]
        scored = score(self._stored, trained.version if trained else None, others)
        return self._evidence(rows, held_out | scored)

    def _cheapest(self, known: Sequence[Row]) -> Row | None:
        usable = [t for t in known if t["state"] == "certified" and not self._why_lapsed(t)]
        rates = [trial["progress"]["escalation_rate"] for trial in usable]
        return usable[trials.cheapest(rates)] if usable else None

    def _why_lapsed(self, trial: Row) -> str | None:
        if trial["version_state"] not in (None, "ready"):
            return f"its version was {trial['version_state']}"
        if trial["state"] == "testing" and trial["is_expiring"]:
            # Or else it would be rid of its early losses.
            return "its first steps expired"
        if trial["cheap_fingerprint"] != self._cheap_fingerprint:
            return f"{self._stored.learner.cheap_tier} changed its model"
        if trial["strong_fingerprint"] != self._strong_fingerprint:
            return f"{self._stored.setup.strong_tier} changed its model"
        return None

    def _count_results(self, through: int, after: int = 0) -> int:
        stored = self._stored
        where = f"{stored.speaks_to_floor} AND id <= :through AND id > :after"
        query = f"SELECT count(*) FROM {examples_of(':learner', where)} results"
        after = max(after, stored.state["drifted_after"])
        return int(stored.value(query, through=through, after=after, most=trials.MOST_STEPS))

    def _results(self, where: str, **values: Any) -> list[Row]:
        return self._stored.examples(f"{self._stored.speaks_to_floor} AND {where}", **values)

    def _evidence(self, rows: Sequence[Row], scored: Mapping[int, Scored]) -> Evidence:
        results = (scored.get(row["id"], UNKNOWN) for row in rows)
        return evidence_from(self._stored.setup, rows, results, self._strong_fingerprint)

    @cached_property
    def _strong_fingerprint(self) -> str | None:
        """A hosted model can change under its name, and only its answers tell."""
        answered = "strong_answer IS NOT NULL AND strong_fingerprint IS NOT NULL"
        newest = self._stored.examples(f"population = :population AND {answered}", most=1)
        return newest[0]["strong_fingerprint"] if newest else None

    def _update(self, trial: Row, **columns: Any) -> None:
        changes = [f"{name} = :{name}" for name in columns]
        if columns.get("state") == "certified":
            changes.append("certified_at = now()")
        query = f"UPDATE tierline.trials SET {', '.join(changes)} WHERE id = :id AND state = :was"
        self._stored.rows(query, id=trial["id"], was=trial["state"], **columns)
