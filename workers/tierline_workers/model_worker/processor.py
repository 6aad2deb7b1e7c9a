"""What this process may use of the machine's processor: its physical cores, and its quota."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# Linux gives the machine's own IPC namespace this number. Containers have others.
_HOSTS_IPC_NAMESPACE = "ipc:[4026531839]"


@dataclass(frozen=True, order=True)
class Core:
    package: int
    number: int
    """Its lowest logical CPU, allowed or not, so that every process calls it the same."""
    cpus: frozenset[int]
    """Its hyperthreads that this process may run on."""


@dataclass(frozen=True)
class Processor:
    cores: tuple[Core, ...]
    quota_cores: float = math.inf
    is_pinnable: bool = True
    is_in_container: bool = False

    @property
    def usable_cores(self) -> int:
        """Past its quota a process is stopped outright, so part of a core does not count."""
        return max(int(min(len(self.cores), self.quota_cores)), 1)


def this_processor() -> Processor:
    if sys.platform == "linux":
        return read_processor(Path("/"), os.sched_getaffinity(0))
    numbers = range(psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    return Processor(tuple(Core(0, n, frozenset({n})) for n in numbers), is_pinnable=False)


def read_processor(root: Path, allowed_cpus: Iterable[int]) -> Processor:
    """From Linux's /sys and /proc under `root`."""
    cpus_by_core: dict[tuple[int, int], set[int]] = defaultdict(set)
    for cpu in allowed_cpus:
        cpus_by_core[_place_of(root, cpu)].add(cpu)
    cores = sorted(Core(*place, frozenset(cpus)) for place, cpus in cpus_by_core.items())
    try:
        is_in_container = str((root / "proc/self/ns/ipc").readlink()) != _HOSTS_IPC_NAMESPACE
    except OSError:
        is_in_container = True
    quota_cores = min(_quotas(root), default=math.inf)
    return Processor(tuple(cores), quota_cores, is_in_container=is_in_container)


def _place_of(root: Path, cpu: int) -> tuple[int, int]:
    topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
    try:
        siblings = (topology / "thread_siblings_list").read_text()
        package = (topology / "physical_package_id").read_text()
        return int(package), int(siblings.replace("-", ",").partition(",")[0])
    except (OSError, ValueError):
        return 0, cpu


def _quotas(root: Path) -> Iterator[float]:
    """Of this process's control group and of those above it, in version 1 or 2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            # No limit is `max` or -1, and a container sees only the top level.
            with suppress(OSError, ValueError):
                words = " ".join((folder / name).read_text() for name in names).split()
                quota_us, period_us = map(int, words)
                if quota_us > 0:
                    yield quota_us / period_us
