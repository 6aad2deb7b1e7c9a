"""Adds up what a candidate's steps would change in their tasks: known, estimated or bounded.

Steps whose effect is unknown take that of a random sample of their kind where there is one:
audited steps stand for unaudited ones, and labelled steps for unlabelled ones.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tierline_policies.replay.consequences import (
    harm_of_wrong_answers,
    mean_of_the_top,
    rework_usd_by_workflow,
)
from tierline_policies.replay.curve import FEWEST_AUDITS, Floats
from tierline_policies.replay.history import History, PastStep, PastTask, Spent, StepKey, agree
from tierline_policies.replay.resampling import DRAWS, Resampling
from tierline_policies.replay.walk import Lack, Walk

_FEWEST_LABELLED_CHANGES = 5
_NOTHING = Spent(0, 0)

# The columns of a step's effect. A pair is a lower and an upper bound.
_STEPS, _LIKELY_USD, _CALLS_USD, _OTHER_USD = 0, 1, slice(2, 4), slice(4, 6)
_RESOLVED, _REWORKED = slice(6, 8), slice(8, 10)
_MORE_WRONG, _LABELLED, _UNLABELLED = 10, 11, 12
_COLUMNS = 13


class Kind(NamedTuple):
    """Steps that may stand for one another."""

    key: StepKey
    from_tier: str | None
    to_tier: str | None
    is_by_audit: bool


@dataclass(slots=True)
class Replayed:
    step: PastStep
    walk: Walk
    compare: str | None
    audit_share: float = 0
    """The chance that the candidate audits it."""
    audit: Spent = _NOTHING
    is_same: bool | None = None
    more_wrong: int | None = None
    """One if a right answer became wrong, and minus one for the reverse; None with no label."""
    later_usd: tuple[float, float] = (0, 0)
    kind: Kind = field(init=False)

    def __post_init__(self) -> None:
        step, walk = self.step, self.walk
        served, label = step.served, step.label
        to_tier = walk.audited_tier or min(walk.last_tiers, default=None)
        self.kind = Kind(step.key, step.last_tier, to_tier, walk.audited_tier is not None)
        self.is_same = self.walk.ends_on(served, self.compare)
        if not self.is_same and served and self.has_answer:
            was_right = agree(served.answer, label, self.compare)
            is_right = self.walk.is_right(label, self.compare)
            if was_right is not None and is_right is not None:
                self.more_wrong = was_right - is_right

    @property
    def has_answer(self) -> bool:
        return None not in self.walk.endings


Tasks = Sequence[Sequence[Replayed]]


class Effects:
    """`usd`, `resolved` and `reworked` are lower and upper bounds on what the totals gain."""

    def __init__(
        self, history: History, tasks: Tasks, resampling: Resampling, rework_usd: float | None
    ) -> None:
        self.usd, self.resolved, self.reworked = np.zeros((3, 2, 1 + DRAWS))
        self.lacks: Counter[tuple[StepKey, Lack, str | None]] = Counter()
        self.estimates: Counter[tuple[StepKey, str, str | None]] = Counter()
        self._resampling, self._given_rework_usd = resampling, rework_usd
        steps = [replayed for task in tasks for replayed in task]
        compares = {each.step.key: each.compare for each in steps if each.compare}
        self._harms = harm_of_wrong_answers(history, compares, resampling)
        self._rework_usd = rework_usd_by_workflow(history)
        self._dearest_later_usd = _note_later_costs(tasks)
        self.audits: dict[Kind, list[Replayed]] = defaultdict(list)
        for each in steps:
            if each.walk.audited_tier and not each.walk.missed_its_audit:
                self.audits[each.kind].append(each)
        self._labelled = Counter(each.kind for each in steps if each.more_wrong is not None)
        self._rows: dict[tuple[Kind, str], list[list[float]]] = defaultdict(list)
        for number, (task, replayed) in enumerate(zip(history.tasks, tasks, strict=True)):
            self._add_task(number, task, replayed)
        for kind in dict.fromkeys(kind for kind, _ in self._rows):
            self._add_kind(kind)

    def takes_audits(self, each: Replayed) -> bool:
        return each.walk.missed_its_audit and len(self.audits[each.kind]) >= FEWEST_AUDITS

    def _is_told_by_labels(self, each: Replayed) -> bool:
        if each.step.key not in self._harms:
            return False
        if each.more_wrong is not None:
            return True
        is_a_known_change = each.is_same is False and each.has_answer and each.step.served
        return bool(is_a_known_change) and self._labelled[each.kind] >= _FEWEST_LABELLED_CHANGES

    def _add_task(self, number: int, task: PastTask, steps: Sequence[Replayed]) -> None:
        # A task's outcome and its later steps are bounded once, however many answers change.
        changed = [
            e for e in steps if not (e.is_same or (e.walk.audited_tier and self._is_sampled(e)))
        ]
        open_step = next((each for each in changed if not self._is_told_by_labels(each)), None)
        has_left_history = False
        for each in steps:
            step, walk, kind = each.step, each.walk, each.kind
            row = [0.0] * _COLUMNS
            row[_STEPS], row[_LIKELY_USD] = 1, walk.likely_usd
            row[_CALLS_USD] = walk.low_usd, walk.high_usd
            is_missed = self.takes_audits(each)
            if is_missed:
                self.estimates[step.key, "audits", walk.audited_tier] += 1
            elif walk.lack:
                self.lacks[step.key, *walk.lack] += 1
            if not each.is_same:
                if open_step is None or each is open_step:
                    self._add_outcome(row, task, each)
                if not has_left_history:
                    self._add_later_steps(row, each, is_missed)
                has_left_history |= any(each is other for other in changed)
            self._rows[kind, "missed" if is_missed else "own"].append([number, *row])
            if walk.audited_tier and not walk.missed_its_audit:
                weight = 1 / walk.audit_chance - 1
                self._rows[kind, "audited"].append([number, *(weight * value for value in row)])

    def _is_sampled(self, each: Replayed) -> bool:
        return len(self.audits[each.kind]) >= FEWEST_AUDITS

    def _add_outcome(self, row: list[float], task: PastTask, each: Replayed) -> None:
        step = each.step
        if self._is_told_by_labels(each):
            self.estimates[step.key, "labels", None] += 1
            row[_MORE_WRONG] = each.more_wrong or 0
            row[_UNLABELLED if each.more_wrong is None else _LABELLED] = 1
            return
        if not each.walk.lack:
            has_failed = not (each.has_answer and step.served)
            lack: Lack = "failure" if has_failed else "erased" if step.is_erased else "outcome"
            self.lacks[step.key, lack, None] += 1
        if task.outcome != "pending":
            row[_RESOLVED] = (-1, 0) if task.outcome == "resolved" else (0, 1)
        if task.latency_ms is not None:
            row[_REWORKED] = (-1, 0) if task.is_reworked else (0, 1)
        rework_usd = self._given_rework_usd
        if rework_usd is None:
            rework_usd = self._rework_usd.get(step.key.workflow, 0)
        row[_OTHER_USD] = -task.rework_usd, 0 if task.is_reworked else rework_usd

    def _add_later_steps(self, row: list[float], each: Replayed, is_missed: bool) -> None:
        """The task may end there, or go on as the dearest tasks did."""
        low_usd, high_usd = each.later_usd
        if dearest_usd := self._dearest_later_usd[each.step.key]:
            self.lacks[each.step.key, "later", None] += not is_missed
            low, high = row[_OTHER_USD]
            row[_OTHER_USD] = low - low_usd, high + max(dearest_usd - high_usd, 0)

    def _add_kind(self, kind: Kind) -> None:
        own = self._total(kind, "own")
        total = own + self._from_audits(kind) if (kind, "missed") in self._rows else own
        self.usd += total[_CALLS_USD] + total[_OTHER_USD]
        self.resolved += total[_RESOLVED]
        self.reworked += total[_REWORKED]
        if (harm := self._harms.get(kind.key)) is None or not own[_LABELLED, 0]:
            return
        unseen = self._resampling.unseen()
        rates = (own[_MORE_WRONG] + np.array([-unseen, unseen])) / (own[_LABELLED] + unseen)
        more_wrong = total[_MORE_WRONG] + total[_UNLABELLED] * rates
        given_usd = self._given_rework_usd
        rework_usd = harm.rework_usd if given_usd is None else np.full_like(more_wrong, given_usd)
        self.usd += _product(more_wrong, rework_usd)
        self.resolved += _product(more_wrong, harm.resolved)
        self.reworked += _product(more_wrong, harm.reworked)

    def _from_audits(self, kind: Kind) -> Floats:
        missed, audited = self._total(kind, "missed"), self._total(kind, "audited")
        # The unseen audit weighs as much as any other, and has the bounds of a missed one.
        weight = audited[_STEPS, 0] / len(self.audits[kind])
        audited += missed[:, :1] / missed[_STEPS, 0] * weight * self._resampling.unseen()
        total: Floats = audited * missed[_STEPS] / audited[_STEPS]
        if audited[_LIKELY_USD, 0]:
            # A call's cost goes with the size of its prompt, which is known for every step.
            total[_CALLS_USD] = audited[_CALLS_USD] * missed[_LIKELY_USD] / audited[_LIKELY_USD]
        return total

    def _total(self, kind: Kind, part: str) -> Floats:
        rows = self._rows.get((kind, part))
        return self._resampling.total_of(rows) if rows else np.zeros((_COLUMNS, 1 + DRAWS))


def _product(one: Floats, other: Floats) -> Floats:
    """Of two pairs of bounds."""
    corners = one[:, None] * other[None]
    return np.array([corners.min(axis=(0, 1)), corners.max(axis=(0, 1))])


def _note_later_costs(tasks: Tasks) -> dict[StepKey, float]:
    """Returns, for each step, what the dearest tasks spent after it."""
    amounts = defaultdict(list)
    for steps in tasks:
        low_usd = high_usd = 0.0
        for each in reversed(steps):
            tools_usd, walk = each.step.later_tools_usd, each.walk
            each.later_usd = low_usd + tools_usd, high_usd + tools_usd
            amounts[each.step.key].append(high_usd + tools_usd)
            low_usd += walk.low_usd
            high_usd += walk.likely_usd if walk.missed_its_audit else walk.high_usd
    return {key: mean_of_the_top(usd) for key, usd in amounts.items()}
