"""A trial tests one frozen version and threshold against a floor, by betting on later steps.

A floor has a bank of 1. Each trial takes a stake from it, and wins a certificate if its bets
multiply the stake to 1 / (1 - confidence_level). At or below the floor no way of betting grows in
the mean, so by Ville's inequality a false certificate has at most the chance stake x (1 -
confidence_level), however often the trial is looked at. Only a certificate returns its stake, so
until the first false one the stakes of all false trials add up to 1 at most.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tierline_policies.floors.evidence import (
    Evidence,
    Floats,
    is_awaited,
    known_results,
    sound_results,
)
from tierline_policies.routing.quality import Floor

State = Literal["testing", "certified", "failed", "lapsed", "drifted"]

MOST_AT_ONCE = 4
MOST_STEPS = 20_000
"""Read by one trial."""
FEWEST_TO_PLAN = 30
MOST_TO_PLAN = 600
"""Results, of which a plan takes the newest."""
_LARGEST_STAKE = 0.3
# The estimate behind a bet is rough, so a trial spreads its stake over a smaller and a larger one.
_BET_SCALES = np.array([0.5, 1, 1.6])
_BET_WEIGHTS = np.array([0.3, 0.45, 0.25])
_MOST_AT_RISK = 0.9
_DOUBT_RESULTS = 15
_HOPELESS_LOG_WEALTH = -3
_PATIENCE_RESULTS = 2000
_ESCALATION_RATES = np.array([0.5, 1, 2, 3, 5, 7.5, 10, 15, 20, 25, 30, *range(40, 100, 10)]) / 100
_ANY_ANSWER = 1e-6
# Rates this close are equally cheap, and then the newer version is preferred.
_SAME_RATE = 0.01


@dataclass(frozen=True)
class Plan:
    threshold: float
    bet: float
    expected_result: float
    escalation_rate: float
    results_needed: float
    """Infinite if it is not expected to pass."""


@dataclass(frozen=True)
class Progress:
    state: State
    results: int
    mean_result: float | None
    awaited: int
    """Census labels, or strong answers, that have not come."""
    escalation_rate: float
    share_of_proof: float
    results_needed: int | None
    """About how many more; None if it is not on course."""


def next_stake(unreturned_stakes: Iterable[float]) -> float:
    """It shrinks about as the square of the count of failures, so the bank never runs out."""
    bank = 1 - math.fsum(unreturned_stakes)
    return bank * min(_LARGEST_STAKE, bank)


def is_time_for_another(results_before_last: int, results_since_last: int, running: int) -> bool:
    """Each trial costs stake, so the next waits until there is clearly more to learn from."""
    wanted = min(max(results_before_last // 4, 2 * FEWEST_TO_PLAN), 1000)
    return not running or (running < MOST_AT_ONCE and results_since_last >= wanted)


def survey(floor: Floor, past: Evidence, stake: float) -> list[Plan]:
    """What each threshold promises. No score in `past` may have been trained on its own step."""
    if len(known_results(floor, past, _ANY_ANSWER)) < FEWEST_TO_PLAN:
        return []
    quantiles = np.quantile(past.score, _ESCALATION_RATES, method="higher")
    thresholds = sorted({_ANY_ANSWER, *(float(q) for q in quantiles if q > 0)})
    return [_plan(floor, past, threshold, stake) for threshold in thresholds]


def choose(plans: Iterable[Plan], escalation_now: float, results_seen: int) -> Plan | None:
    """The one that saves the most strong calls: a safer threshold passes sooner, and saves less."""
    horizon = min(max(2000, 2 * results_seen), MOST_STEPS)

    def saving(plan: Plan) -> float:
        saved_rate = max(escalation_now + _SAME_RATE - plan.escalation_rate, 0)
        return saved_rate * max(horizon - plan.results_needed, 0)

    useful = [plan for plan in plans if saving(plan) > 0 and plan.escalation_rate < 0.95]
    return max(useful, key=saving, default=None)


def weigh(floor: Floor, later: Evidence, threshold: float, bet: float, stake: float) -> Progress:
    """`later` holds only steps that came after all that the version and the plan were made from."""
    goal = _log_goal(floor, stake)
    known = known_results(floor, later, threshold)
    proved = _log_wealth(floor, sound_results(floor, later, threshold), bet)
    reached = _log_wealth(floor, known, bet)[-1]
    # By gaps that will not be filled, as after an outage. A later trial may have none.
    is_held_back = reached >= 2 * goal and len(known) >= _PATIENCE_RESULTS
    state: State = "testing"
    if proved.max() >= goal:
        state = "certified"
    elif reached < _HOPELESS_LOG_WEALTH or is_held_back or len(later) >= MOST_STEPS:
        state = "failed"
    growth = _growths(floor, _chances(known, caution=0), _bets(floor, bet)).max()
    needed = max(math.ceil((goal - reached) / growth), 1) if growth > 0 else None
    return Progress(
        state,
        len(known),
        float(known.mean()) if len(known) else None,
        int(is_awaited(floor, later).sum()),
        later.escalation_rate(threshold),
        float(np.clip(proved.max() / goal if state == "certified" else reached / goal, 0, 1)),
        0 if state == "certified" else needed,
    )


def results_to_certify(floor: Floor, margin: float, stake: float) -> int:
    """About how many a choice needs whose mean result is this far above the floor."""
    mean = min(floor.level + margin, 1)
    # For a loss, as many answers as the floor allows are taken to be worse, and some better.
    chances = (
        [-floor.level, 1 - margin + floor.level, margin] if floor.max_loss else [0, 1 - mean, mean]
    )
    bets = np.linspace(0.01, 1, 100) * _largest_bet(floor)
    growth = float(_growths(floor, np.array(chances), bets).max())
    return math.ceil(_log_goal(floor, stake) / growth)


def cheapest(escalation_rates: list[float]) -> int:
    """Its index, among certificates listed oldest first."""
    lowest = min(escalation_rates)
    return max(i for i, rate in enumerate(escalation_rates) if rate <= lowest + _SAME_RATE)


def _plan(floor: Floor, past: Evidence, threshold: float, stake: float) -> Plan:
    results = known_results(floor, past, threshold)
    bets = np.linspace(0.01, 1, 100) * _largest_bet(floor)
    # The best of many thresholds looks better than it is, so the estimate is shaded down.
    growths = _growths(floor, _chances(results, caution=0.5), bets)
    bet = float(bets[_growths(floor, _chances(results, caution=0), bets).argmax()])
    # A short run with no error would else stake nearly all on each result.
    bet *= len(results) / (len(results) + _DOUBT_RESULTS)
    needed = _log_goal(floor, stake) / growths.max() if growths.max() > 0 else math.inf
    return Plan(threshold, bet, float(results.mean()), past.escalation_rate(threshold), needed)


def _chances(results: Floats, caution: float) -> Floats:
    """Of the results -1, 0 and 1, with the mean lowered by `caution` standard errors."""
    counts = np.array([np.sum(results == value) for value in (-1, 0, 1)], dtype=float)
    if not len(results):
        return counts
    chances: Floats = counts / len(results)
    shift = caution * max(float(results.std()), len(results) ** -0.5) / math.sqrt(len(results))
    source = 2 if chances[2] >= chances[1] else 1
    moved = min(shift, chances[source])
    chances[source] -= moved
    chances[source - 1] += moved
    return chances


def _growths(floor: Floor, chances: Floats, bets: Floats) -> Floats:
    values = np.maximum([-1, 0, 1], floor.worst_result)
    growths: Floats = np.log1p(np.outer(bets, values - floor.level)) @ chances
    return growths


def _log_wealth(floor: Floor, results: Floats, bet: float) -> Floats:
    """Before the first result and after each."""
    steps = np.log1p(np.outer(np.append(floor.level, results) - floor.level, _bets(floor, bet)))
    wealth: Floats = np.logaddexp.reduce(steps.cumsum(axis=0) + np.log(_BET_WEIGHTS), axis=1)
    return wealth


def _bets(floor: Floor, bet: float) -> Floats:
    bets: Floats = np.minimum(bet * _BET_SCALES, _largest_bet(floor))
    return bets


def _largest_bet(floor: Floor) -> float:
    return _MOST_AT_RISK / (floor.level - floor.worst_result)


def _log_goal(floor: Floor, stake: float) -> float:
    return -math.log(stake * (1 - floor.confidence_level))
