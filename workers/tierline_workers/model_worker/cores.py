"""Gives each model worker of a machine its own cores, and pins it to them.

A claim is a lock on one file for each core, so every project and user sees it, and it ends with
its process however that dies.
"""

import fcntl
import logging
import math
import os
import platform
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tierline.base.errors import ConfigError
from tierline.config.model import Config
from tierline.reports.figures import counted
from tierline_workers.model_worker.processor import Core, Processor

log = logging.getLogger(__name__)

PIN_CORES = "TIERLINE_PIN_CORES"
# Unlike /tmp, it is the same for every service and user of a machine.
_CLAIMS_FOLDER = Path("/dev/shm" if sys.platform == "linux" else tempfile.gettempdir())
_TURN_PATIENCE_S = 2
# On two x86 cores, 300 turns were as quick as OpenMP's own 300,000, and lost only their share to a
# neighbour. With none, as in its passive mode, a lone model wrote at under half the speed.
_BRIEF_SPIN = 300


def default_threads(config: Config, tier_name: str, usable_cores: int) -> int:
    """An even share of what the tiers with a set number leave. Embedding needs only one."""
    workers = config.worker_tiers
    fixed = {n: t.threads or 1 for n, t in workers.items() if t.threads or t.is_learned}
    if tier_name in fixed:
        return fixed[tier_name]
    left = usable_cores - sum(threads * workers[n].instances for n, threads in fixed.items())
    return max(left // sum(t.instances for n, t in workers.items() if n not in fixed), 1)


def claim_for_tier(cores: "CoreClaim", config: Config, tier_name: str) -> int:
    """The threads that a new worker is to run. Call it before llama.cpp is imported."""
    threads = default_threads(config, tier_name, cores.usable_cores)
    # A few cores of its own are better than many shared ones, unless the number was asked for.
    least = config.worker_tiers[tier_name].threads or math.ceil(threads / 2)
    claimed = cores.take(threads, least)
    choose_waiting(own_cores=claimed)
    return claimed or threads


def choose_waiting(*, own_cores: int) -> None:
    """llama.cpp's threads spin while they wait for each other; have them sleep soon instead."""
    # Other processors spin far faster, and a long spin harms nobody on cores of its own.
    if "OMP_WAIT_POLICY" in os.environ or (own_cores and platform.machine() != "x86_64"):
        return
    # The last of many threads comes later than the last of two.
    os.environ.setdefault("GOMP_SPINCOUNT", str(_BRIEF_SPIN * max(own_cores // 2, 1)))


class CoreClaim:
    """Not thread-safe."""

    def __init__(self, processor: Processor, folder: Path = _CLAIMS_FOLDER) -> None:
        """Raises ConfigError."""
        self._processor = processor
        self.usable_cores = processor.usable_cores
        self._folder = folder
        self._why_unpinned = _why_unpinned(processor)
        self._locks: dict[Core, int] = {}

    @property
    def cpus(self) -> list[int]:
        return sorted(cpu for core in self._locks for cpu in core.cpus)

    def take(self, most: int, least: int | None = None) -> int:
        """Claims `most` free cores, or as few as `least`, or none. Returns how many it holds."""
        least = least or most
        if self._locks or least > self.usable_cores:
            return len(self._locks)
        cores = self._processor.cores
        if self._processor.is_in_container:
            # Those who see these claims share one quota.
            cores = cores[: self.usable_cores]
        turn = self._await_turn()
        free = {core: lock for core in cores if (lock := self._lock(core.number)) is not None}
        if len(free) >= least:
            for core in _closest(list(free), min(most, self.usable_cores)):
                self._locks[core] = free.pop(core)
        for lock in (*free.values(), turn):
            if lock is not None:
                os.close(lock)
        if self._locks:
            self._confine(self.cpus)
        return len(self._locks)

    def release(self) -> None:
        if self._locks:
            self._confine([cpu for core in self._processor.cores for cpu in core.cpus])
        while self._locks:
            os.close(self._locks.popitem()[1])

    def report(self, threads: int) -> None:
        running, usable = counted(threads, "thread"), counted(self.usable_cores, "core")
        if threads > self.usable_cores:
            log.warning("%s must share %s, which is slower; lower `threads`", running, usable)
        elif not self._locks:
            log.warning(
                "%s must share cores with other model workers, which slows them all; keep "
                "`threads` x `instances`, summed over the tiers of every project that runs on "
                "this machine, within its %s",
                running,
                usable,
            )
        elif self._why_unpinned:
            log.info("%s, not pinned (%s)", running, self._why_unpinned)
        else:
            log.info("%s, pinned to CPU %s", running, ",".join(map(str, self.cpus)))

    def _confine(self, cpus: list[int]) -> None:
        if sys.platform == "linux" and not self._why_unpinned:
            # Each thread has its own mask, and passes it on to those that it starts.
            for thread in Path("/proc/self/task").iterdir():
                try:
                    os.sched_setaffinity(int(thread.name), cpus)
                except ProcessLookupError:
                    continue
                except OSError as error:
                    self._why_unpinned = f"the system refuses: {error.strerror}"

    def _await_turn(self) -> int | None:
        """Else two workers that start together would each see the other's trial locks."""
        give_up_s = time.monotonic() + _TURN_PATIENCE_S
        while (lock := self._lock("turn")) is None and time.monotonic() < give_up_s:
            time.sleep(0.002)
        return lock

    def _lock(self, name: int | str) -> int | None:
        """A descriptor that holds the lock, or None if another has it."""
        try:
            descriptor = _open_for_all(self._folder / f"tierline-core-{name}")
        except OSError as error:
            # With no way to agree, every worker would pin itself to the same cores.
            self._why_unpinned = f"cannot open {error.filename}: {error.strerror}"
            return os.open(os.devnull, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            return None
        return descriptor


def _open_for_all(path: Path) -> int:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    # Linux refuses a plain O_CREAT on another user's file in a folder like this one.
    with suppress(FileExistsError):
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o444)
        return descriptor
    return os.open(path, flags)


def _why_unpinned(processor: Processor) -> str:
    setting = os.environ.get(PIN_CORES, "")
    if setting not in ("", "on", "off"):
        raise ConfigError(f"{PIN_CORES} is {setting!r}; set it to on or off, or unset it")
    if setting == "off":
        return f"{PIN_CORES} is off"
    if not processor.is_pinnable:
        return "this system has no pinning"
    if processor.is_in_container and setting != "on":
        return "a container cannot see which cores others have"
    return ""


def _closest(free: list[Core], count: int) -> list[Core]:
    """From the fullest package that has room, else from the emptiest ones."""
    room = Counter(core.package for core in free)

    def rank(core: Core) -> tuple[bool, int, Core]:
        fits = room[core.package] >= count
        return not fits, room[core.package] * (1 if fits else -1), core

    return sorted(free, key=rank)[:count]
