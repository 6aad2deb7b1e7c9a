"""Which workers of a pool have their model in memory, agreed through Redis."""

import logging
import threading
import time
from typing import Any

from redis import Redis

from tierline.db.broker import tier_queue
from tierline_workers.model_worker.cores import CoreClaim
from tierline_workers.model_worker.served_model import ServedModel

log = logging.getLogger(__name__)

_CLAIM_EVERY_S = 2
# As in the pool itself, scores are expiry times on Redis's clock.
_COUNT = """
local now = redis.call('TIME')[1]
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', '(' .. now)
local worker, for_s, keep_warm = ARGV[1], ARGV[2], tonumber(ARGV[3])
local others = redis.call('ZCARD', KEYS[1]) - (redis.call('ZSCORE', KEYS[1], worker) and 1 or 0)
"""
_RENEW = """
redis.call('ZADD', KEYS[1], now + for_s, worker)
"""
_LEAVE_IF_SPARE = """
if others < keep_warm or redis.call('LLEN', KEYS[2]) > 0 then return 0 end
redis.call('ZREM', KEYS[1], worker)
return 1
"""
# Waiting as long as a load takes, and then loading, is never twice as slow as the best choice.
# The pause lets that worker start on the queue before the next decides.
_JOIN_IF_NEEDED = """
local waiting = redis.call('LLEN', KEYS[2])
local is_needed = others < keep_warm or (waiting > 0 and others == 0)
local is_overdue = waiting > 0 and ARGV[4] == '1' and redis.call('EXISTS', KEYS[3]) == 0
if not (is_needed or is_overdue) then return {0, waiting} end
redis.call('ZADD', KEYS[1], now + for_s, worker)
redis.call('SET', KEYS[3], worker, 'PX', ARGV[5])
return {1, waiting}
"""


class Reserve:
    """One worker's place among the loaded. It starts with one, which lapses unless renewed."""

    def __init__(
        self, redis: Redis, tier: str, worker_id: str, *, keep_warm: int, lapses_after_s: int
    ) -> None:
        self._redis = redis
        self._keys = (loaded_key(tier), tier_queue(tier), f"tierline:loading:{tier}")
        self._worker_id = worker_id
        self._settings = (str(lapses_after_s), str(keep_warm))
        self._is_member = True
        # Else a renewal under way could undo a leave.
        self._lock = threading.Lock()

    def renew(self) -> None:
        with self._lock:
            if self._is_member:
                self._run(_RENEW)

    def leave(self) -> None:
        with self._lock:
            self._is_member = False
            self._redis.zrem(self._keys[0], self._worker_id)

    def leave_if_spare(self) -> bool:
        with self._lock:
            self._is_member = not self._run(_LEAVE_IF_SPARE)
            return not self._is_member

    def join_if_needed(self, *, load_s: float, backlog_s: float) -> tuple[bool, int]:
        """Whether this worker is to load, and how many requests wait.

        `backlog_s` is how long requests have been waiting without a break.
        """
        is_overdue, pause_ms = int(backlog_s >= load_s), int(load_s * 2000) + 1
        with self._lock:
            joined, waiting = self._run(_JOIN_IF_NEEDED, str(is_overdue), str(pause_ms))
            self._is_member = bool(joined)
            return self._is_member, waiting

    def _run(self, script: str, *more: str) -> Any:
        arguments = (*self._keys, self._worker_id, *self._settings, *more)
        return self._redis.eval(_COUNT + script, len(self._keys), *arguments)


def loaded_key(tier: str) -> str:
    return f"tierline:loaded:{tier}"


class Loader:
    """Frees and takes back the model and its cores. For the thread that asks the model."""

    def __init__(
        self, model: ServedModel, cores: CoreClaim, reserve: Reserve, unload_after_s: float | None
    ) -> None:
        """The model is loaded already."""
        self._model, self._cores, self._reserve = model, cores, reserve
        self._unload_after_s = unload_after_s
        self._used_s = self._claimed_s = time.monotonic()
        self._backlog_since_s: float | None = None

    def note_use(self) -> None:
        self._used_s = time.monotonic()

    def tend(self) -> None:
        """Call it often, between requests. Raises ConfigError, and Redis's errors."""
        now_s = time.monotonic()
        if not self._model.is_loaded:
            self._load_if_needed(now_s)
        elif (
            self._unload_after_s is not None
            and now_s - self._used_s >= self._unload_after_s
            and self._reserve.leave_if_spare()
        ):
            self._model.unload()
            self._cores.release()
            log.info("unloaded the model after %g s without a request", self._unload_after_s)
        elif not self._cores.cpus and now_s - self._claimed_s >= _CLAIM_EVERY_S:
            # The worker that this one replaces may have gone by now.
            self._claimed_s = now_s
            if self._cores.take(self._model.threads):
                self._cores.report(self._model.threads)

    def _load_if_needed(self, now_s: float) -> None:
        since_s = self._backlog_since_s or now_s
        is_needed, waiting = self._reserve.join_if_needed(
            load_s=self._model.load_s, backlog_s=now_s - since_s
        )
        self._backlog_since_s = since_s if waiting and not is_needed else None
        if is_needed:
            self._cores.take(self._model.threads)
            self._model.load()
            self.note_use()
            log.info("loaded the model again in %.2f s", self._model.load_s)
            self._cores.report(self._model.threads)
