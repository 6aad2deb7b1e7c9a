"""Follows a plan's route through one step's recorded calls."""

from dataclasses import dataclass, field
from typing import Literal

from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import Call, PastStep, Spent, agree
from tierline_policies.replay.plans import Plan
from tierline_policies.routing.actions import Ask, Miss, Route, next_action
from tierline_policies.routing.reasons import Reason

Lack = Literal["call", "score", "judge", "gate", "repair", "erased", "outcome", "failure", "later"]
UNSEEN = Call("", "accepted", 0, 0)
"""Stands for an answer that history does not have."""


@dataclass(slots=True)
class Walk:
    low_usd: float = 0
    high_usd: float = 0
    low_ms: float = 0
    high_ms: float = 0
    endings: list[Call | None] = field(default_factory=list)
    """Each answer that the step may end on; None is its failure."""
    last_tiers: set[str] = field(default_factory=set)
    lack: tuple[Lack, str] | None = None
    """The first evidence that was missing, and of which tier."""
    audited_tier: str | None = None
    """A tier on the way whose answer only a random audit gives."""
    audit_chance: float = 0
    likely_usd: float = 0
    """Up to and with that tier, as it can be guessed without the audit."""

    @property
    def missed_its_audit(self) -> bool:
        return self.lack == ("call", self.audited_tier)

    def ends_on(self, other: Call | None, compare: str | None) -> bool | None:
        """Whether the step's answer is the same as `other`; None if history cannot tell."""
        if self.endings == [other]:
            return True
        verdicts = {
            ending is other
            if ending is other or ending is None or other is None
            else agree(ending.answer, other.answer, compare)
            for ending in self.endings
        }
        return verdicts.pop() if len(verdicts) == 1 else None

    def is_right(self, label: str | None, compare: str | None) -> bool | None:
        verdicts = {
            ending is not None and agree(ending.answer, label, compare) for ending in self.endings
        }
        return verdicts.pop() if len(verdicts) == 1 and label is not None else None


def follow(step: PastStep, plan: Plan, guesses: Guesses) -> Walk:
    if _is_as_it_was(step, plan):
        return as_it_was(step, with_audits=False)
    return _Walker(step, plan, guesses).follow()


def as_it_was(step: PastStep, *, with_audits: bool) -> Walk:
    usd, ms = step.spent(with_audits=with_audits)
    return Walk(usd, usd, ms, ms, [step.served], {step.last_tier} if step.last_tier else set())


def score_of(step: PastStep, call: Call, plan: Plan) -> float | None:
    """None if it was not measured. A gate's score and a model's own are not the same thing."""
    then, now = step.rule and step.rule.gate, plan.rule and plan.rule.gate
    if (then and then.tier) != (now and now.tier):
        return None
    if then and call.score is None and call.tier not in step.decision.min_confidence:
        # The gate had not yet learned. It then leaves an answer to its check or judge, if any.
        is_guarded = step.facts.checked or plan.decision.is_judged(call.tier)
        return float(is_guarded and not (plan.rule and plan.rule.floor))
    was_asked = call.tier in step.decision.min_confidence or (step.rule and step.rule.floor)
    return 0.0 if call.score is None and was_asked else call.score


def _is_as_it_was(step: PastStep, plan: Plan) -> bool:
    """Then so were the things that leave no call behind, such as an empty budget."""
    then, now = step.decision, plan.decision
    return (
        plan.goes_the_way_of(step)
        and plan.threshold is None
        and then.min_confidence.keys() & then.route == now.min_confidence.keys() & now.route
        and all(then.min_confidence.get(t) == now.min_confidence.get(t) for t in now.route)
        and not any(rule and rule.floor for rule in (step.rule, plan.rule))
        and (step.rule and step.rule.gate) == (plan.rule and plan.rule.gate)
    )


class _Walker:
    def __init__(self, step: PastStep, plan: Plan, guesses: Guesses) -> None:
        self._step, self._plan, self._guesses = step, plan, guesses
        self._walk = Walk()
        self._may_skip = False
        self._last_tier: str | None = None
        self._rounds: list[list[Call]] = []
        """The recorded calls of the tier in hand: for its first answer, and for each repair."""

    def follow(self) -> Walk:
        step, walk, plan = self._step, self._walk, self._plan
        route = Route(plan.rule, step.facts, plan.decision)
        misses = [Miss(plan.decision.route[0], Reason.SKIPPED)] if self._is_skipped() else []
        while isinstance(ask := next_action(route, misses), Ask):
            if (reason := self._repair(ask) if ask.repair else self._answer(ask)) is None:
                return walk
            misses.append(Miss(ask.tier, reason))
        served, last = step.served, self._last_tier
        # A caller that mends answers itself gets the last tier's, though it was rejected.
        is_kept = served is not None and served.state == "rejected" and served.tier == last
        walk.endings.append(served if is_kept else None)
        walk.last_tiers.update([last] if last else [])
        return walk

    def _is_skipped(self) -> bool:
        step, rule, route = self._step, self._plan.rule, self._plan.decision.route
        # A gate never skips a cheap tier that has been moved back as a last resort.
        if rule is None or rule.gate is None or route[:1] != rule.route[:1]:
            return False
        then = step.rule
        if not (step.gating and then and then.gate and then.gate.tier == rule.gate.tier):
            self._lack("gate", rule.gate.tier)
            self._pay_unknown(rule.gate.tier, most_output_tokens=1)
            self._may_skip = True
            return False
        self._pay(step.gating)
        is_skipped = step.gate_score is not None and step.gate_score < rule.gate.skip_below
        if then.gate == rule.gate and not (rule.floor or then.floor):
            # A gate tries a few steps that it would skip, and would try the same ones.
            is_skipped &= all(call.tier != route[0] for call in step.calls)
        return is_skipped and len(route) > 1

    def _answer(self, ask: Ask) -> Reason | None:
        """Why the step may go on; None if it has surely ended."""
        tier = ask.tier
        self._may_skip &= ask.after is None
        calls = [c for c in self._step.calls if c.tier == tier]
        calls = [c for c in calls if not (c.is_audit and c.state == "failed")]
        self._note_audit(tier, calls)
        if not calls and self._was_turned_away(tier):
            return Reason.DOWN
        self._last_tier = tier
        self._rounds = [[]]
        for call in calls:
            if call.is_repair:
                self._rounds.append([])
            self._rounds[-1].append(call)
        return self._recall(self._rounds[0]) if calls else self._guess(ask, "call")

    def _repair(self, ask: Ask) -> Reason | None:
        if ask.repair < len(self._rounds):
            return self._recall(self._rounds[ask.repair])
        step = self._step
        # If history had repairs left too, it must have had a reason not to use them.
        was_last = step.last_tier == ask.tier and step.served is None
        had_enough = was_last and step.decision.repairs >= self._plan.decision.repairs
        has_failed = self._rounds[-1][-1].state == "failed"
        return Reason.DOWN if had_enough or has_failed else self._guess(ask, "repair")

    def _note_audit(self, tier: str, calls: list[Call]) -> None:
        walk, chance = self._walk, self._step.decision.call_probability.get(tier, 0)
        if 0 < chance < 1 and not walk.lack and all(call.is_audit for call in calls):
            walk.audited_tier, walk.audit_chance = tier, chance
            walk.likely_usd = walk.low_usd + self._guesses.call(self._step, tier).likely.usd

    def _was_turned_away(self, tier: str) -> bool:
        """It was on the way to the tier that answered, so it was down, full or out of money."""
        step = self._step
        route, last = step.decision.route, step.last_tier
        if tier not in route or step.gating or last is None:
            return False
        if last in route:
            return route.index(tier) < route.index(last)
        return last in step.decision.fallback.get(tier, [])

    def _recall(self, calls: list[Call]) -> Reason | None:
        reason = Reason.DOWN
        for call in calls:
            self._pay(Spent(call.usd, call.ms))
            if call.state == "failed":
                continue
            is_sure_enough = call.is_valid and self._is_sure_enough(call)
            is_accepted = is_sure_enough is not False and self._passes_the_judge(call)
            if is_accepted is not False:
                self._walk.endings.append(call)
                self._walk.last_tiers.add(call.tier)
                if is_accepted and is_sure_enough and not self._may_skip:
                    return None
            if not call.is_valid:
                reason = Reason.CHECK
            else:
                reason = Reason.UNSURE if is_sure_enough is False or is_accepted else Reason.JUDGE
        return reason

    def _is_sure_enough(self, call: Call) -> bool | None:
        if (threshold := self._threshold(call.tier)) is None:
            return True
        if not 0 < threshold <= 1:
            return threshold <= 0
        if (score := score_of(self._step, call, self._plan)) is None:
            self._lack("score", call.tier)
            return None
        return score >= threshold

    def _threshold(self, tier: str) -> float | None:
        own, given = self._plan.decision.min_confidence.get(tier), self._plan.threshold
        return own if own is None or given is None else given

    def _passes_the_judge(self, call: Call) -> bool | None:
        judge = self._plan.decision.judge
        if judge is None or judge.tier == call.tier:
            return True
        if call.judging and judge == self._step.decision.judge:
            self._pay(call.judging)
            return call.state == "accepted"
        self._lack("judge", judge.tier)
        self._pay_unknown(judge.tier, most_output_tokens=judge.max_output_tokens)
        return None

    def _guess(self, ask: Ask, lack: Lack) -> Reason:
        """Stands for the call and all its repairs, any of which may have been accepted."""
        tier, judge = ask.tier, self._plan.decision.judge
        self._lack(lack, tier)
        if (self._threshold(tier) or 0) > 1:
            # Whatever it answers is rejected.
            self._pay_unknown(tier)
            return Reason.UNSURE
        for _ in range(1 + ask.repairs_left):
            self._pay_unknown(tier)
            self._walk.endings.append(UNSEEN)
            if judge and judge.tier != tier:
                self._pay_unknown(judge.tier, most_output_tokens=judge.max_output_tokens)
        self._walk.last_tiers.add(tier)
        return Reason.UNSURE

    def _lack(self, lack: Lack, tier: str) -> None:
        self._walk.lack = self._walk.lack or (lack, tier)

    def _pay(self, low: Spent, high: Spent | None = None) -> None:
        walk = self._walk
        walk.high_usd += (high or low).usd
        walk.high_ms += (high or low).ms
        # Once the step may have ended, what follows may not happen.
        if not (walk.endings or self._may_skip):
            walk.low_usd += low.usd
            walk.low_ms += low.ms

    def _pay_unknown(self, tier: str, most_output_tokens: int | None = None) -> None:
        guess = self._guesses.call(self._step, tier, most_output_tokens)
        self._pay(guess.low, guess.high)
