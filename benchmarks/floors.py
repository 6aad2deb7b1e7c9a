"""Floors on simulated streams: false certificates, labels needed, drift delay and false alarms.

    python -m benchmarks.floors

It calls the functions that the trainer calls, in the trainer's order. A simulated version has a
known accuracy at every threshold, and each retraining gives a version with fresh luck.
"""

import argparse
from bisect import bisect_left
from statistics import median

import numpy as np

from tierline_policies.floors import drift, trials
from tierline_policies.floors.evidence import Evidence
from tierline_policies.routing.quality import Floor


def steps(chance, count, accuracy, agreement=1.0):
    """Labelled steps on which both tiers have this accuracy, whatever the score."""
    cheap, strong = chance.random((2, count)) < accuracy
    agree, every = chance.random(count) < agreement, np.ones(count, dtype=bool)
    return Evidence(
        chance.random(count), cheap, strong, strong, agree, *[every] * 4, np.arange(count)
    )


def labels_to_certify(floor, accuracy, labels, seed, flattery=0.0, turn=100):
    """None if it never does. `flattery` is how much better each version looks before its trial."""
    chance = np.random.default_rng(seed)
    running, stakes, last_opened = [], [], 0
    for now in range(turn, labels + 1, turn):
        for trial in list(running):
            plan, stake, opened, later = trial
            progress = trials.weigh(floor, later[: now - opened], plan.threshold, plan.bet, stake)
            if progress.state == "certified":
                return now
            if progress.state == "failed":
                running = [other for other in running if other is not trial]
        if trials.is_time_for_another(last_opened, now - last_opened, len(running)):
            past = steps(chance, min(now, trials.MOST_TO_PLAN), accuracy + flattery)
            stake = trials.next_stake(stakes)
            if plan := trials.choose(trials.survey(floor, past, stake), 1, now):
                running.append((plan, stake, now, steps(chance, labels - now, accuracy)))
                stakes.append(stake)
                last_opened = now
    return None


def labels_to_alarm(floor, before, after, labels, seed, turn=10):
    """Counted from the change, which comes after 200 labels. None if there is no alarm."""
    chance = np.random.default_rng(seed)
    served = steps(chance, 200 + labels, np.append(np.full(200, before), np.full(labels, after)))

    def has_alarm(count):
        return drift.find_drift(floor, served[: 200 + count], 0, {}) is not None

    if not has_alarm(labels):
        return None
    counts = range(0, labels + turn, turn)
    return counts[bisect_left(counts, True, key=has_alarm)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--streams", type=int, default=1000)
    streams = range(parser.parse_args().streams)

    def report(name, found):
        reached = [count for count in found if count is not None]
        typical = f", median {median(reached):.0f} labels" if reached else ""
        print(f"{name}: {len(reached)} of {len(found)}{typical}", flush=True)

    floor = Floor(min_accuracy=0.83)
    for flattery in (0, 0.05):
        found = [labels_to_certify(floor, 0.829, 5000, s, flattery, turn=250) for s in streams]
        report(f"82.9%, estimates {flattery:.0%} high, ever certified in 5,000 labels", found)
    for level in (0.7, 0.83, 0.9):
        found = [
            labels_to_certify(Floor(min_accuracy=level), level + 0.07, 1000, s, turn=50)
            for s in streams
        ]
        report(f"seven points above {level:.0%}, certified in 1,000 labels", found)
    for after in (0.6, 0.73, 0.78):
        found = [labels_to_alarm(floor, 0.88, after, 1800, seed) for seed in streams]
        report(f"a fall from 88% to {after:.0%}, found in 1,800 labels", found)
    for steady in (0.88, 0.85, 0.83):
        found = [labels_to_alarm(floor, steady, steady, 10_000, seed) for seed in streams]
        report(f"a steady {steady:.0%}, false alarms in 10,000 labels", found)


if __name__ == "__main__":
    main()
