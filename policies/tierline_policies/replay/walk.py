"""Follows a plan's route through one step's recorded calls, as the step loop would."""

from dataclasses import dataclass, field
from typing import Literal

from tierline_policies.replay.guesses import Guesses
from tierline_policies.replay.history import Call, PastStep, Spent, agree
from tierline_policies.replay.plans import Plan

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

    def follow(self) -> Walk:
        walk, decision = self._walk, self._plan.decision
        remaining, tried = self._past_the_gate(list(decision.route)), set()
        last = None
        while remaining:
            tier = remaining.pop(0)
            if tier in tried:
                continue
            tried.add(tier)
            calls = [c for c in self._step.calls if c.tier == tier]
            calls = [c for c in calls if not (c.is_audit and c.state == "failed")]
            self._note_audit(tier, calls)
            last = tier if calls else last
            repairs = decision.repairs if tried.issuperset(remaining) else 0
            if self._plan.rule and self._plan.rule.floor and tier == self._plan.rule.route[0]:
                repairs = 0
            if not calls and not self._was_turned_away(tier):
                last = tier
                self._guess(tier, "call", 1 + repairs)
            elif self._recall(tier, calls, repairs):
                return walk
            elif all(call.state == "failed" for call in calls):
                remaining[:0] = decision.fallback.get(tier, [])
            self._may_skip = False
        served = self._step.served
        # A caller that mends answers itself gets the last tier's, though it was rejected.
        is_kept = served is not None and served.state == "rejected" and served.tier == last
        walk.endings.append(served if is_kept else None)
        walk.last_tiers.update([last] if last else [])
        return walk

    def _past_the_gate(self, route: list[str]) -> list[str]:
        step, rule = self._step, self._plan.rule
        if rule is None or rule.gate is None or rule.route[0] not in route:
            return route
        if route[0] != rule.route[0]:
            # The cheap tier is a last resort here, which a gate never skips.
            return route
        if step.gating and step.rule and step.rule.gate and step.rule.gate.tier == rule.gate.tier:
            self._pay(step.gating)
            is_skipped = step.gate_score is not None and step.gate_score < rule.gate.skip_below
            if step.rule.gate == rule.gate and not (rule.floor or step.rule.floor):
                # A gate tries a few steps that it would skip, and would try the same ones.
                is_skipped &= all(call.tier != rule.route[0] for call in step.calls)
            if is_skipped and len(route) > 1:
                route.remove(rule.route[0])
        else:
            self._lack("gate", rule.gate.tier)
            self._pay_unknown(rule.gate.tier, most_output_tokens=1)
            self._may_skip = True
        return route

    def _note_audit(self, tier: str, calls: list[Call]) -> None:
        walk, chance = self._walk, self._step.decision.call_probability.get(tier, 0)
        if 0 < chance < 1 and not walk.lack and all(call.is_audit for call in calls):
            walk.audited_tier, walk.audit_chance = tier, chance
            walk.likely_usd = walk.low_usd + self._guesses.call(self._step, tier).likely_usd

    def _was_turned_away(self, tier: str) -> bool:
        """It was on the way to the tier that answered, so it was down, full or out of money."""
        step = self._step
        route, last = step.decision.route, step.last_tier
        if tier not in route or step.gating or last is None:
            return False
        if last in route:
            return route.index(tier) < route.index(last)
        return last in step.decision.fallback.get(tier, [])

    def _recall(self, tier: str, calls: list[Call], repairs: int) -> bool:
        """Returns whether the step has surely ended."""
        may_repair = False
        for call in calls:
            if call.is_repair and not (may_repair and repairs):
                return False
            self._pay(Spent(call.usd, call.ms))
            if call.state == "failed":
                continue
            repairs -= call.is_repair
            is_sure_enough = call.is_valid and self._is_sure_enough(call)
            is_accepted = is_sure_enough is not False and self._passes_the_judge(call)
            if is_accepted is not False:
                self._walk.endings.append(call)
                self._walk.last_tiers.add(tier)
                if is_accepted and is_sure_enough and not self._may_skip:
                    return True
            may_repair = not call.is_valid or (is_sure_enough is not False and not is_accepted)
        # If history had repairs left too, it must have had a reason not to use them.
        was_last = self._step.last_tier == tier and self._step.served is None
        had_enough = was_last and self._step.decision.repairs >= self._plan.decision.repairs
        if may_repair and repairs and not had_enough and calls[-1].state != "failed":
            self._guess(tier, "repair", repairs)
        return False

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

    def _guess(self, tier: str, lack: Lack, most_calls: int) -> None:
        self._lack(lack, tier)
        judge = self._plan.decision.judge
        if (self._threshold(tier) or 0) > 1:
            # Whatever it answers is rejected.
            self._pay_unknown(tier)
            return
        for _ in range(most_calls):
            self._pay_unknown(tier)
            self._walk.endings.append(UNSEEN)
            if judge and judge.tier != tier:
                self._pay_unknown(judge.tier, most_output_tokens=judge.max_output_tokens)
        self._walk.last_tiers.add(tier)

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
        self._pay(Spent(guess.low_usd, guess.low_ms), Spent(guess.high_usd, guess.high_ms))
