"""The space of all facts, in which a rule is a box, and the search for what boxes leave open.

A policy's conditions cut each fact's values into a few stretches that no rule tells apart. One
value stands for each stretch, so a set of values is a bit mask and the search is exact.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

from tierline_policies.routing.conditions import ENDLESS_WHEN_UNKNOWN, Condition, Range, When

Value = str | float | bool | None
Box = dict[str, int]
"""A mask for each fact that is narrowed. A tier's fact is named as in `queue_depth.local`."""

# Covering by boxes is NP-hard. A search that has made this many comparisons claims nothing.
_MOST_COMPARISONS = 50_000


@dataclass(frozen=True)
class Scale:
    low: float = -math.inf
    high: float = math.inf
    steps_per_unit: int | None = None
    """None for a fact that takes any real value."""
    may_be_unknown: bool = False

    def __str__(self) -> str:
        words = "a whole number" if self.steps_per_unit == 1 else "a number"
        words += f" from {self.low}" if math.isfinite(self.low) else ""
        return words + (f" to {self.high}" if math.isfinite(self.high) else "")


SCALES = {
    "priority": Scale(-100, 100, 1),
    "input_tokens": Scale(0, steps_per_unit=1),
    "max_output_tokens": Scale(1, steps_per_unit=1),
    "turn": Scale(1, steps_per_unit=1, may_be_unknown=True),
    "budget_left_usd": Scale(may_be_unknown=True),
    "time_left_ms": Scale(may_be_unknown=True),
    "queue_depth": Scale(0),
    "server_queue_depth": Scale(0, may_be_unknown=True),
    "kv_cache_use": Scale(0, 1, may_be_unknown=True),
}


@dataclass(frozen=True)
class Search:
    """With neither field set, the search gave up."""

    gap: Box | None = None
    covered_by: frozenset[int] | None = None
    """Positions of the boxes that leave no gap."""


def named_conditions(when: When) -> dict[str, Condition]:
    return {f"{fact}.{tier}" if tier else fact: test for fact, tier, test in when.conditions()}


class Space:
    def __init__(
        self,
        whens: Iterable[When],
        choices: Mapping[str, Sequence[Value]] = {},
        scales: Mapping[str, Scale] = {},
    ) -> None:
        """`choices` lists all the values of some facts; `scales` narrows some numeric ones."""
        tests: dict[str, list[Condition]] = {}
        for when in whens:
            for name, test in named_conditions(when).items():
                tests.setdefault(name, []).append(test)
        self.values = {name: _representatives(name, tests[name], scales) for name in tests}
        self.values |= {name: list(values) for name, values in choices.items()}
        self._everything = {name: (1 << len(values)) - 1 for name, values in self.values.items()}

    def box(self, when: When) -> Box:
        return {
            name: self.mask(name, [v for v in self.values[name] if _holds(name, test, v)])
            for name, test in named_conditions(when).items()
        }

    def mask(self, name: str, values: Collection[Value]) -> int:
        wanted = set(values)
        return sum(1 << bit for bit, value in enumerate(self.values[name]) if value in wanted)

    def example(self, box: Box) -> dict[str, Value]:
        """A point in the box. Facts that it leaves out may have any value."""
        return {
            name: self.values[name][(mask & -mask).bit_length() - 1]
            for name, mask in box.items()
            if mask != self._everything[name]
        }

    def search(self, inside: Sequence[Box], excluded: Sequence[Box]) -> Search:
        """Look for facts that lie in every box of `inside` and in none of `excluded`."""
        start = dict(self._everything)
        for box in inside:
            start |= {name: start[name] & mask for name, mask in box.items()}
        if not all(start.values()):
            return Search(covered_by=frozenset())
        pending = [(start, list(range(len(excluded))))]
        used: set[int] = set()
        comparisons = 0
        while pending:
            region, candidates = pending.pop()
            comparisons += len(candidates)
            if comparisons > _MOST_COMPARISONS:
                return Search()
            overlaps = {
                index: [name for name, mask in excluded[index].items() if region[name] & ~mask]
                for index in candidates
                if all(region[name] & mask for name, mask in excluded[index].items())
            }
            if not overlaps:
                return Search(gap=region)
            # The box that the region sticks out of in the fewest ways leaves the fewest pieces.
            chosen = min(overlaps, key=lambda index: len(overlaps[index]))
            used.add(chosen)
            sticking_out = overlaps.pop(chosen)
            pieces = []
            for name in sticking_out:
                mask = excluded[chosen][name]
                pieces.append((region | {name: region[name] & ~mask}, list(overlaps)))
                region = region | {name: region[name] & mask}
            pending += reversed(pieces)
        return Search(covered_by=frozenset(used))


def unused_name(taken: Collection[Value]) -> str:
    names = (f"other{number or ''}" for number in count())
    return next(name for name in names if name not in taken)


def _holds(name: str, test: Condition, value: Value) -> bool:
    if isinstance(test, Range):
        assert not isinstance(value, str)
        return test.holds(math.inf if value is None and name in ENDLESS_WHEN_UNKNOWN else value)
    return value in test if isinstance(test, list) else value == test


def _representatives(name: str, tests: list[Condition], scales: Mapping[str, Scale]) -> list[Value]:
    if isinstance(tests[0], bool):
        return [False, True]
    if isinstance(tests[0], list):
        names = dict.fromkeys(n for test in tests if isinstance(test, list) for n in test)
        return [*names, unused_name(names)]
    scale = scales.get(name) or SCALES[name.partition(".")[0]]
    ends = [end for t in tests if isinstance(t, Range) for end in (t.min, t.max) if end is not None]
    unknown = [None] if scale.may_be_unknown else []
    return [*unknown, *_numbers(scale, ends)]


def _numbers(scale: Scale, ends: list[float]) -> list[float]:
    """A value at, between and beyond the ends; those nearest to zero come first."""
    ends = sorted({0, *ends, *filter(math.isfinite, (scale.low, scale.high))})
    numbers: set[float]
    if steps := scale.steps_per_unit:
        offsets = range(-1, steps + 1)
        ticks = {math.floor(end) * steps + offset for end in ends for offset in offsets}
        numbers = {tick / steps if tick % steps else tick // steps for tick in ticks}
    else:
        between = ((a + b) / 2 for a, b in pairwise(ends))
        numbers = {*ends, *between, ends[0] * 2 - 1, ends[-1] * 2 + 1}
    possible = (number for number in numbers if scale.low <= number <= scale.high)
    return sorted(possible, key=lambda number: (abs(number), number < 0))
