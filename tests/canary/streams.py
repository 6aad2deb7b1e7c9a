"""Seeded traffic for the canary's statistics, with no database."""

from dataclasses import dataclass

import numpy as np

from tierline_policies.canary.evidence import Evidence
from tierline_policies.canary.verdict import Tolerances, compare

DEADLINE_MS = 300_000


@dataclass(frozen=True)
class Arm:
    failed: float = 0.02
    stuck: float = 0
    unresolved: float = 0.13
    """Of the tasks that complete."""
    pending: float = 0.2
    """Of those too: their outcome never comes."""
    reworked: float = 0.05
    cost: float = 1
    time: float = 1


def readings(random, tasks, share, canary, baseline=Arm(), hardness=1):
    """Costs and times are log-normal. `hardness` multiplies them, and bad outcomes."""
    is_canary = random.random(tasks) < share

    def of_arm(name):
        return np.where(is_canary, getattr(canary, name), getattr(baseline, name))

    def happens(name, factor=1):
        return random.random(tasks) < of_arm(name) * factor

    stuck = happens("stuck")
    failed = happens("failed", hardness) & ~stuck
    known = ~(failed | stuck | happens("pending"))
    helped = ~happens("unresolved", hardness)
    working_ms = 2000 * hardness * of_arm("time") * random.lognormal(0, 0.7, tasks)
    columns = {
        "is_canary": is_canary,
        "share": np.full(tasks, share),
        "failed": failed,
        "stuck": stuck,
        "resolved": known & helped,
        "unresolved": failed | known & ~helped,
        "reworked": happens("reworked", hardness),
        "working_ms": np.where(stuck, DEADLINE_MS, working_ms),
        "cost_usd": 0.01 * hardness * of_arm("cost") * random.lognormal(0, 1, tasks),
        "unpriced": np.zeros(tasks),
    }
    return {name: column.astype(float) for name, column in columns.items()}


def add(evidence, late):
    """At the deadline, no outcome has come but a failure's."""
    evidence.add("deadline", late | {"unresolved": late["failed"]}, DEADLINE_MS)
    evidence.add("wait", late, DEADLINE_MS)


def compared(*batches, **tolerances):
    evidence = Evidence()
    for batch in batches:
        add(evidence, batch)
    return compare(evidence, Tolerances(**tolerances))
