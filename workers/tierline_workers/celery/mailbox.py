"""How a runner and a model worker keep track of one attempt in Redis.

A ticket says `queued`, or the id of the worker that took the attempt, and expires at the
attempt's deadline. A message without a queued ticket is dropped, so one that comes twice, late or
after its runner gave up costs nothing.

The prompt lies beside the ticket and not in the message, which may stay queued for ever. REPL_NONE
keeps prompts and answers out of Redis's append-only file and replicas, which erasure cannot reach.
"""

import logging
import time
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel
from redis import Redis, RedisError

from tierline.wire.model import EngineError, ModelAnswer

log = logging.getLogger(__name__)

QUEUED = "queued"
_REPLY_LIFETIME_S = 120
# After a longer outage the worker has left its pool, and the runner has stopped waiting.
_REPLY_PATIENCE_S = 6

_ISSUE = """
redis.set_repl(redis.REPL_NONE)
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[3])
redis.call('SET', KEYS[2], ARGV[2], 'PX', ARGV[3])
"""
_TAKE = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return false end
local request = redis.call('GETDEL', KEYS[2])
redis.set_repl(redis.REPL_NONE)
redis.call('SET', KEYS[1], ARGV[2], 'KEEPTTL')
return {redis.call('PTTL', KEYS[1]), request or ''}
"""
_PUSH = """
redis.set_repl(redis.REPL_NONE)
redis.call('RPUSH', KEYS[1], ARGV[1])
redis.call('EXPIRE', KEYS[1], ARGV[2])
"""


class Ticket(NamedTuple):
    left_s: float
    """Until the deadline."""
    request: str


class Reply(BaseModel):
    answer: ModelAnswer | None = None
    """With an error, what had been done by then."""
    error_code: str | None = None
    error_message: str = ""

    @classmethod
    def failure(cls, error: EngineError) -> "Reply":
        return cls(answer=error.partial, error_code=error.code, error_message=str(error))


class Mailbox:
    def __init__(self, redis: Redis, attempt_id: str) -> None:
        self._redis = redis
        self._ticket_key = f"tierline:ticket:{attempt_id}"
        self._request_key = f"tierline:request:{attempt_id}"
        self._reply_key = f"tierline:reply:{attempt_id}"

    def issue_ticket(self, request: str, timeout_s: float) -> None:
        lifetime_ms = max(int(timeout_s * 1000), 1)
        self._redis.eval(
            _ISSUE, 2, self._ticket_key, self._request_key, QUEUED, request, lifetime_ms
        )

    def take_ticket(self, taker: str) -> Ticket | None:
        """None if the attempt is no longer queued."""
        taken = self._redis.eval(_TAKE, 2, self._ticket_key, self._request_key, QUEUED, taker)
        return None if taken is None else Ticket(int(taken[0]) / 1000, taken[1])

    def holder(self) -> str | None:
        holder = self._redis.get(self._ticket_key)
        return None if holder is None else str(holder)

    def send_reply(self, reply: Reply) -> None:
        give_up_s = time.monotonic() + _REPLY_PATIENCE_S
        while time.monotonic() < give_up_s:
            with suppress(RedisError), self._redis.pipeline() as pipeline:
                pipeline.eval(_PUSH, 1, self._reply_key, reply.model_dump_json(), _REPLY_LIFETIME_S)
                pipeline.delete(self._ticket_key)
                pipeline.execute()
                return
            time.sleep(0.2)
        log.warning("a reply was lost, since Redis is away")

    def wait_for_reply(self, seconds: float) -> Reply | None:
        popped = self._redis.blpop([self._reply_key], timeout=seconds)
        return Reply.model_validate_json(popped[1]) if popped else None
