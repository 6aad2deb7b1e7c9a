import numpy as np
import pytest

from tests.canary.streams import DEADLINE_MS, Arm, add, compared, readings
from tierline_policies.canary.bets import Bounds, Series
from tierline_policies.canary.evidence import Evidence
from tierline_policies.canary.verdict import Tolerances, compare

NONE = dict.fromkeys(Tolerances.model_fields, 0)
COST = "cost per resolved task"


@pytest.fixture
def random():
    return np.random.default_rng(0)


def measure(comparison, name):
    return [found for found in comparison.measures if found.name == name][-1]


def worse(comparison):
    return {found.name for found in comparison.measures if found.verdict == "worse"}


def test_bounds_hold_over_all_looks_and_are_not_idle(random):
    missed = np.zeros(4)
    for _ in range(100):
        series, wrong = Series(baseline=Bounds()), np.zeros(4, bool)
        for look in range(12):
            share = np.full(40, 0.1 if look < 6 else 0.6)
            is_canary = 1.0 * (random.random(40) < share)
            value = 1.0 * (random.random(40) < 0.2 + 0.1 * is_canary)
            series.add(is_canary, share, value, np.ones(40))
            change, own = series.difference, series.baseline
            wrong |= [
                *(change.low(0.3) > 0.1, change.high(0.3) < 0.1),
                *(own.low(0.3) > 0.2, own.high(0.3) < 0.2),
            ]
        missed += wrong
    assert 0 < missed.min() <= missed.max() <= 30


@pytest.mark.parametrize(
    ("arm", "named"),
    [
        (Arm(failed=0.1), "failed or stuck"),
        (Arm(stuck=0.1), "failed or stuck"),
        (Arm(unresolved=0.3), "unresolved"),
        (Arm(reworked=0.15), "reworked"),
        (Arm(cost=2), COST),
        (Arm(time=2), "latency"),
    ],
)
def test_each_harm_is_found(random, arm, named):
    comparison = compared(readings(random, 4000, 0.3, arm))
    assert comparison.verdict == "worse"
    assert named in worse(comparison)


def test_intervals_cover_the_truth(random):
    comparison = compared(readings(random, 20_000, 0.3, Arm(cost=0.6, time=1.2, reworked=0.06)))
    for name, truth, width in [(COST, -0.4, 0.2), ("latency", 0.2, 0.12), ("reworked", 0.01, 0.03)]:
        found = measure(comparison, name)
        assert found.low < truth < found.high < found.low + width


def test_tolerances_decide_between_the_three_verdicts(random):
    tasks = readings(random, 20_000, 0.5, Arm(cost=0.6, time=2))
    wide = {"resolution": 0.05, "failure": 0.05, "rework": 0.05}
    verdicts = [compared(tasks, latency=part, **wide).verdict for part in (0.5, 1, 1.5, None)]
    assert verdicts == ["worse", "too_early", "no_worse", "no_worse"]


@pytest.mark.parametrize("tasks", [0, 1, 2, 10, 30])
def test_tiny_samples_say_nothing(random, tasks):
    assert compared(readings(random, tasks, 0.5, Arm()), **NONE).verdict == "too_early"
    assert compared(readings(random, tasks, 0.5, Arm())).verdict == "too_early"


def test_a_share_that_rises_as_traffic_gets_harder_misleads_only_the_totals(random):
    easy = readings(random, 5000, 0.05, Arm())
    comparison = compared(easy, readings(random, 5000, 0.8, Arm(), hardness=3), **NONE)
    unresolved = measure(comparison, "unresolved")
    assert unresolved.canary > unresolved.baseline + 0.1
    assert worse(comparison) == set()


def test_pending_is_not_unresolved(random):
    comparison = compared(readings(random, 20_000, 0.5, Arm(pending=0.3)))
    assert comparison.verdict == "too_early"
    assert "pending" in measure(comparison, "resolved").note


def test_a_desk_that_reports_only_successes_still_rolls_a_bad_canary_back(random):
    tasks = readings(random, 1000, 0.3, Arm(unresolved=0, pending=0.8), Arm(unresolved=0))
    assert worse(compared(tasks)) == {"resolved"}


def test_a_far_dearer_canary_need_not_wait_for_outcomes(random):
    evidence = Evidence()
    evidence.add("deadline", readings(random, 1000, 0.1, Arm(cost=20)), DEADLINE_MS)
    assert worse(compare(evidence, Tolerances())) == {"cost per task"}
    assert worse(compare(evidence, Tolerances(cost=None))) == set()


def test_with_no_outcomes_cost_still_counts_but_nothing_is_vouched_for(random):
    silent = Arm(pending=1)
    assert compared(readings(random, 20_000, 0.5, silent, silent)).verdict == "too_early"
    dear = compared(readings(random, 2000, 0.5, Arm(pending=1, cost=2), silent))
    assert worse(dear) == {"cost per task"}


def test_dearer_tasks_that_resolve_more_are_not_worse(random):
    tasks = readings(random, 20_000, 0.5, Arm(cost=1.5), Arm(unresolved=0.6))
    assert measure(compared(tasks), COST).verdict == "no_worse"


def test_one_runaway_task_is_shown_but_decides_nothing(random):
    tasks = readings(random, 2000, 0.5, Arm())
    tasks["cost_usd"][np.flatnonzero(tasks["is_canary"])[500]] = 1000
    cost = measure(compared(tasks), COST)
    assert cost.canary > 20 * cost.baseline
    assert cost.verdict == "too_early"
    assert "caps the cost" in cost.note


def test_free_and_unpriced_baselines(random):
    tasks = readings(random, 2000, 0.5, Arm(), Arm(cost=0))
    assert worse(compared(tasks)) == {COST, "cost per task"}
    assert worse(compared(tasks | {"unpriced": 1 - tasks["is_canary"]})) == set()
    free = tasks | {"cost_usd": np.zeros(2000)}
    assert worse(compared(free)) == set()
    assert measure(compared(free, cost=0.3), COST).verdict == "no_worse"


def test_neither_batching_nor_storing_changes_the_result(random):
    tasks, evidence = readings(random, 300, 0.3, Arm(cost=2)), Evidence()
    for start in range(0, 300, 7):
        add(evidence, {name: column[start : start + 7] for name, column in tasks.items()})
        evidence = Evidence.model_validate_json(evidence.model_dump_json())
    pairs = zip(compare(evidence, Tolerances()).measures, compared(tasks).measures, strict=True)
    for one, other in pairs:
        assert (one.low, one.high) == pytest.approx((other.low, other.high))
