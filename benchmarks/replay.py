"""Checks that replay's 95% interval covers the true cost per resolved task.

    python -m benchmarks.replay [--histories 1000] [--tasks 400] [--case WORD]
    python -m benchmarks.replay --real [--tasks 1000]

A simulated task has three steps, heavy-tailed prompts, and rework whose cost is heavy-tailed too.
The truth is the candidate's own run on two million fresh tasks. `--real` records tasks through the
step loop and Postgres, replays a candidate, and then runs it on fresh tasks.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tierline_policies.replay.candidate import replay
from tierline_policies.replay.history import (
    Call,
    History,
    PastStep,
    PastTask,
    StepKey,
    TierCard,
    Tokens,
)
from tierline_policies.routing.decision import decide
from tierline_policies.routing.facts import Facts, TierFacts
from tierline_policies.routing.policy import Policy

LEAST_COVERED = 0.93
STEPS = ("classify", "extract", "answer")
USD_PER_TOKEN = {"cheap": (1e-7, 4e-7), "strong": (2e-6, 8e-6)}
TIERS = {
    name: TierCard(lambda tokens, _, r=rates: tokens.input * r[0] + tokens.output * r[1], 60_000)
    for name, rates in USD_PER_TOKEN.items()
}


@dataclass(frozen=True)
class Case:
    step: int
    """The one that tries the cheap tier first."""
    recorded_at: float
    candidate_at: float
    audit_share: float
    label_share: float


CASES = {
    "lower threshold, every label": Case(2, 0.95, 0.7, audit_share=0, label_share=1),
    "higher threshold, 15% audited, half labelled": Case(2, 0.5, 0.8, 0.15, label_share=0.5),
    "lower threshold on the first step, no label": Case(0, 0.95, 0.8, 0, label_share=0),
}


class World:
    """What either tier would do with each of some tasks."""

    def __init__(self, count, case, random):
        self.case = case
        size = random.lognormal(6.5, 0.9, count)
        self.inputs = size * random.lognormal(0, 0.3, (3, count))
        self.outputs = {t: random.lognormal(4, 0.6, (3, count)).clip(1, 300) for t in TIERS}
        self.score = random.beta(4, 1, count)
        self.is_right = {
            "cheap": random.random(count) < self.score,
            # What is hard for one tier is harder for the other too.
            "strong": random.random(count) < 0.8 + 0.18 * self.score,
        }
        self.is_audited = random.random(count) < case.audit_share
        self.is_labelled = random.random(count) < case.label_share
        self._luck = random.random((2, count))
        self._rework_usd = random.lognormal(-4.5, 1, count)

    def run(self, threshold, with_audits):
        is_cheap = self.score >= threshold
        is_right = np.where(is_cheap, self.is_right["cheap"], self.is_right["strong"])
        inputs = self.inputs.copy()
        # A wrong answer makes the later prompts longer.
        inputs[self.case.step + 1 :] *= np.where(is_right, 1, 1.5)
        usd = {t: inputs * i + self.outputs[t] * o for t, (i, o) in USD_PER_TOKEN.items()}
        is_audited = is_cheap & self.is_audited & with_audits
        unasked_usd = usd["strong"][self.case.step] * (is_cheap & ~is_audited)
        is_reworked = self._luck[0] < np.where(is_right, 0.02, 0.6)
        rework_usd = self._rework_usd * is_reworked
        calls_usd = usd["strong"].sum(axis=0) + usd["cheap"][self.case.step] - unasked_usd
        return {
            "inputs": inputs,
            "usd": usd,
            "is_cheap": is_cheap,
            "is_audited": is_audited,
            "is_reworked": is_reworked,
            "rework_usd": rework_usd,
            "cost_usd": calls_usd + rework_usd,
            "is_resolved": self._luck[1] < np.where(is_right, 0.97, 0.45),
        }

    def history(self):
        case, policy = self.case, policy_at(self.case, self.case.recorded_at)
        ran = self.run(case.recorded_at, with_audits=True)
        places = [_place(policy, name, case) for name in STEPS]
        tasks = []
        for n in range(len(self.score)):
            steps = [self._step(n, index, ran, *place) for index, place in enumerate(places)]
            outcome = "resolved" if ran["is_resolved"][n] else "unresolved"
            ms = sum(step.spent(with_audits=True).ms for step in steps)
            rework = bool(ran["is_reworked"][n]), ran["rework_usd"].item(n)
            tasks.append(PastTask(steps, ran["cost_usd"].item(n), outcome, ms, *rework))
        return History(tasks, TIERS)

    def _step(self, n, index, ran, key, facts, rule, decision, audited_decision):
        def call(tier, state, **more):
            is_right = index != self.case.step or self.is_right[tier][n]
            answer = "right" if is_right else f"wrong by {tier}"
            ms = self.outputs[tier].item(index, n) * (2 if tier == "cheap" else 10)
            return Call(tier, state, ran["usd"][tier].item(index, n), ms, answer, **more)

        label = None
        if index != self.case.step:
            calls = [served := call("strong", "accepted")]
        else:
            label, score = "right" if self.is_labelled[n] else None, self.score.item(n)
            decision = audited_decision
            if ran["is_cheap"][n]:
                calls = [served := call("cheap", "accepted", score=score)]
                calls += [call("strong", "accepted", is_audit=True)] if ran["is_audited"][n] else []
            else:
                calls = [
                    call("cheap", "rejected", score=score),
                    served := call("strong", "accepted"),
                ]
        tokens = Tokens(ran["inputs"].item(index, n), self.outputs[served.tier].item(index, n))
        usd = sum(each.usd for each in calls)
        return PastStep(key, facts, rule, decision, calls, served, tokens, usd, label)


def _place(policy, name, case):
    facts = Facts(
        **{"workflow": "desk", "step": name, "tenant": "default", "feature": "desk"},
        input_tokens=1000,
        max_output_tokens=300,
        tiers=dict.fromkeys(TIERS, TierFacts()),
    )
    decision = decide(policy, facts)
    chances = {"call_probability": {"cheap": 1, "strong": case.audit_share}}
    rule = policy.rules[decision.rule - 1]
    return StepKey("desk", name), facts, rule, decision, decision.model_copy(update=chances)


def policy_at(case, threshold):
    first = {"when": {"step": STEPS[case.step]}, "route": ["cheap", "strong"]}
    rules = [first | {"min_confidence": threshold}, {"route": ["strong"]}]
    return Policy.model_validate({"name": "desk", "repairs": 0, "rules": rules})


def true_costs_usd(case, tasks=2_000_000):
    """Per resolved task: the candidate's, and that of the policy that was recorded."""
    random, totals = np.random.default_rng(2**32), np.zeros((2, 2))
    for _ in range(10):
        world = World(tasks // 10, case, random)
        runs = world.run(case.candidate_at, False), world.run(case.recorded_at, True)
        totals += [(ran["cost_usd"].sum(), ran["is_resolved"].sum()) for ran in runs]
    return totals[:, 0] / totals[:, 1]


def coverage(case, histories, tasks):
    """Widths and errors are shares of the truth."""
    truth_usd, todays_usd = true_costs_usd(case)
    candidate, rows = policy_at(case, case.candidate_at), []
    for seed in range(1000, 1000 + histories):
        history = World(tasks, case, np.random.default_rng(seed)).history()
        cost = replay(history, candidate, seed=seed)["figures"]["cost_per_resolved_usd"]
        ends = [end for side in cost.values() for end in side["interval"]]
        ends += cost["candidate"]["bounds"]
        today_width = np.ptp(cost["today"]["interval"]) / cost["today"]["value"] * truth_usd
        rows.append([*(np.inf if end is None else end for end in ends), today_width])
    table = np.array(rows).T / truth_usd
    today, interval, difference, bounds = table[:8].reshape(4, 2, -1)
    true_difference = 1 - todays_usd / truth_usd

    def covered(ends, truth):
        return float(((ends[0] <= truth) & (ends[1] >= truth)).mean())

    def median_width(ends):
        return round(float(np.median(ends[1] - ends[0])), 3)

    return {
        "covered": covered(interval, 1),
        # A control: what a replay would score that ignored the candidate.
        "covered_by_todays": covered(today, 1),
        "too_low": float((interval[1] < 1).mean()),
        "median_width": median_width(interval),
        "median_width_of_todays": round(float(np.median(table[8])), 3),
        "median_bounds": np.median(bounds, axis=1).round(3).tolist(),
        # The sharper test, since the noise that both sides share cancels.
        "true_difference": round(float(true_difference), 3),
        "difference_covered": covered(difference, true_difference),
        "median_width_of_difference": median_width(difference),
    }


def against_a_real_run(tasks):
    from tests.support.cluster import throwaway_servers
    from tests.tuning.desk import ESCALATING, Desk, routed, tickets

    rules = routed("cheap", "frontier", min_confidence=0.7)
    with (
        tempfile.TemporaryDirectory() as folder,
        throwaway_servers(Path(folder) / ".tierline") as servers,
        Desk(servers, Path(folder), ESCALATING) as desk,
    ):
        desk.serve(tickets(tasks, seed=1))
        replayed = desk.replay(rules)
        recorded = desk.report()["total"]
        desk.switch(rules)
        desk.serve(tickets(tasks, seed=2))
        ran = desk.report("--policy-version", replayed["version"])["total"]
    names = ("tasks", "cost_per_resolved_usd", "cost_per_resolved_low_usd")
    names += ("cost_per_resolved_high_usd", "rework_rate", "escalation_rate")
    return {
        "recorded": {name: recorded[name] for name in names},
        "replayed": {name: sides["candidate"] for name, sides in replayed["figures"].items()}
        | {"on_frontier": replayed["tier_mix"]["frontier"]["candidate"]},
        "really_run": {name: ran[name] for name in names},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--histories", type=int, default=1000)
    parser.add_argument("--tasks", type=int, help="in each history: 400, or 1000 with --real")
    parser.add_argument("--case", default="", help="only cases with this word in their name")
    parser.add_argument("--real", action="store_true")
    given = parser.parse_args()
    if given.real:
        print(json.dumps(against_a_real_run(given.tasks or 1000), indent=2))
        return
    missed = []
    for name, case in CASES.items():
        if given.case not in name:
            continue
        found = coverage(case, given.histories, given.tasks or 400)
        print(name, json.dumps(found), flush=True)
        missed += [name] * (min(found["covered"], found["difference_covered"]) < LEAST_COVERED)
    if missed:
        raise SystemExit(f"under {LEAST_COVERED:.0%} covered: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
