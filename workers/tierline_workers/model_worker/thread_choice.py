"""Chooses thread counts from timings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

_NEAR_THE_BEST = 1.1


@dataclass(frozen=True)
class Choice:
    threads: int
    instances: int

    @property
    def cores(self) -> int:
        return self.threads * self.instances


def thread_counts(cores: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16 and so on, and all the cores."""
    steps = {base << shift for base in (1, 3) for shift in range(cores.bit_length())}
    return sorted({step for step in steps if step < cores} | {cores})


def enough_threads(step_ms_by_threads: Mapping[int, float]) -> int:
    """The fewest threads that come within 10% of the best time."""
    limit_ms = min(step_ms_by_threads.values()) * _NEAR_THE_BEST
    return min(threads for threads, ms in step_ms_by_threads.items() if ms <= limit_ms)


def fit_together(wanted: Sequence[Choice], cores: int) -> list[Choice]:
    """Takes threads from whoever has most, where the last adds least, until all fit or have one."""
    chosen = list(wanted)
    while sum(choice.cores for choice in chosen) > cores:
        widest = max(chosen, key=lambda choice: choice.threads)
        if widest.threads == 1:
            break
        chosen[chosen.index(widest)] = replace(widest, threads=widest.threads - 1)
    return chosen
