"""How long each task would take under a candidate."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tierline_policies.replay.consequences import mean_of_the_top
from tierline_policies.replay.curve import Floats
from tierline_policies.replay.effects import Effects, Replayed
from tierline_policies.replay.history import History, StepKey


def latencies_ms(
    history: History,
    tasks: Sequence[Sequence[Replayed]],
    effects: Effects,
    random: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Lower and upper bounds; NaN for a task that has not finished."""
    rows = []
    later: dict[StepKey, list[float]] = defaultdict(list)
    for task, steps in zip(history.tasks, tasks, strict=True):
        low_ms = high_ms = task.latency_ms if task.latency_ms is not None else np.nan
        after_low_ms = after_high_ms = 0.0
        slower_ms: dict[str, float] = defaultdict(float)
        change = None
        for each in reversed(steps):
            step = each.step
            is_audited = each.audit_share and random.random() < each.audit_share
            audit_ms = each.audit.ms if is_audited else 0
            if effects.takes_audits(each):
                audits = effects.audits[each.kind]
                each = audits[random.integers(len(audits))]
            later[step.key].append(after_high_ms)
            if not each.is_same:
                change = step.key, after_low_ms, after_high_ms
            walk, was_ms = each.walk, step.spent(with_audits=True).ms
            # The task waits for an audit.
            was_ms -= audit_ms
            if step.branch:
                # Another branch may hide a gain or a loss, or become the slowest.
                low_ms += min(walk.low_ms - was_ms, 0) * step.is_critical
                slower_ms[step.branch] += walk.high_ms - was_ms
            else:
                low_ms += walk.low_ms - was_ms
                high_ms += walk.high_ms - was_ms
            after_low_ms += walk.low_ms * step.is_critical
            after_high_ms += walk.high_ms * step.is_critical
        rows.append((low_ms, high_ms + max([0, *slower_ms.values()]), change))

    slowest_ms = {key: mean_of_the_top(ms) for key, ms in later.items()}
    low = [ms - (change[1] if change else 0) for ms, _, change in rows]
    high = [ms + (max(slowest_ms[c[0]] - c[2], 0) if c else 0) for _, ms, c in rows]
    return np.maximum(low, 0), np.maximum(high, 0)
