"""Which workers of a pool have their model in memory, agreed through Redis."""

import threading
from typing import Any

from redis import Redis

from tierline.db.broker import tier_queue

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
