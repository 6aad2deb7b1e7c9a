"""The `llama.cpp` engine: sends a request to the tier's model workers, and waits for the reply."""

import threading
import time
from contextlib import suppress

from tierline.db.broker import BROKER_ERRORS, GENERATE, Broker, tier_queue
from tierline.traces.context import current_headers
from tierline.wire.model import EngineError, Load, ModelAnswer, ModelRequest, Timing
from tierline_workers.celery.mailbox import QUEUED, Mailbox, Reply

_POLL_S = 0.5
# Long enough for a supervisor to restart a model worker.
_EMPTY_POOL_GRACE_S = 10
# A worker stops itself at the deadline, and its reply says how long it worked.
_REPLY_GRACE_S = 3
_WITHDRAWN = "withdrawn"


class LocalEngine:
    def __init__(self, tier_name: str, broker: Broker, stopping: threading.Event) -> None:
        self._tier_name = tier_name
        self._broker = broker
        self._stopping = stopping
        self._empty_since_s: float | None = None
        self._load = Load()
        self._counted_at_s = 0.0

    def load(self) -> Load:
        if time.monotonic() - self._counted_at_s > _POLL_S:
            self._counted_at_s = time.monotonic()
            with suppress(*BROKER_ERRORS):
                self._load = Load(instances=len(self._pool()) or None)
        return self._load

    def call(self, request: ModelRequest, *, attempt_id: str, timeout_s: float) -> ModelAnswer:
        wait, written = _Wait(), request.model_dump_json()
        try:
            reply = self._exchange(written, attempt_id, timeout_s, wait)
        except BROKER_ERRORS as error:
            wait.presume_taken()
            raise wait.failure("broker_lost", f"Redis was lost ({error})") from None
        answer = reply.answer
        if answer is not None:
            queue_ms = max(wait.elapsed_s * 1000 - answer.timing.inference_ms, 0)
            first_token_ms = answer.timing.first_token_ms
            timing = Timing(
                queue_ms=queue_ms,
                inference_ms=answer.timing.inference_ms,
                first_token_ms=first_token_ms and queue_ms + first_token_ms,
                bytes_sent=len(written.encode()),
            )
            answer = answer.model_copy(update={"timing": timing})
        if reply.error_code or answer is None:
            timing = answer.timing if answer else Timing(queue_ms=wait.elapsed_s * 1000)
            raise EngineError(
                reply.error_code or "no_answer", reply.error_message, partial=answer, timing=timing
            )
        return answer

    def _exchange(self, request: str, attempt_id: str, timeout_s: float, wait: "_Wait") -> Reply:
        pool = self._live_pool(wait)
        mailbox = Mailbox(self._broker.redis, attempt_id)
        mailbox.issue_ticket(request, timeout_s)
        sent_to: frozenset[str] | None = None
        try:
            while True:
                # A worker that died may have taken the message with it.
                if wait.taken_at_s is None and (sent_to is None or not sent_to <= pool):
                    self._broker.send(
                        GENERATE,
                        tier_queue(self._tier_name),
                        attempt_id=attempt_id,
                        **current_headers(),
                    )
                    wait.note_queued()
                sent_to = pool
                if reply := mailbox.wait_for_reply(_POLL_S):
                    return reply
                holder = mailbox.holder()
                pool = self._live_pool(wait)
                if holder == QUEUED:
                    wait.note_queued()
                    # If a worker has just taken it, its answer is paid for and worth the wait.
                    if self._stopping.is_set() and mailbox.take_ticket(_WITHDRAWN) is not None:
                        raise wait.failure("stopping", "the runner is stopping")
                elif holder in pool:
                    wait.taken_at_s = wait.taken_at_s or wait.elapsed_s
                else:
                    is_late = wait.elapsed_s >= timeout_s
                    if reply := mailbox.wait_for_reply(_REPLY_GRACE_S if is_late else 0.01):
                        return reply
                    if is_late:
                        message = (
                            f"no answer in {timeout_s:g} s; add `instances` or raise `timeout`"
                        )
                        raise wait.failure("timeout", message, retryable=False)
                    wait.presume_taken()
                    raise wait.failure("worker_lost", "its model worker, or its message, was lost")
        except EngineError:
            mailbox.take_ticket(_WITHDRAWN)
            raise

    def _pool(self) -> frozenset[str]:
        if pool := self._broker.pool(self._tier_name):
            self._empty_since_s = None
        return pool

    def _live_pool(self, wait: "_Wait") -> frozenset[str]:
        if pool := self._pool():
            return pool
        since_s = self._empty_since_s = self._empty_since_s or time.monotonic()
        if time.monotonic() - since_s > _EMPTY_POOL_GRACE_S:
            fix = f"tierline worker --tier {self._tier_name}"
            raise wait.failure("down", f"no model worker is alive; start one with `{fix}`")
        return pool


class _Wait:
    def __init__(self) -> None:
        self._started_s = time.perf_counter()
        self._last_queued_at_s: float | None = None
        self.taken_at_s: float | None = None

    def note_queued(self) -> None:
        self._last_queued_at_s = self.elapsed_s

    def presume_taken(self) -> None:
        """For a request that was lost sight of: a worker may have had it since it was last seen."""
        self.taken_at_s = self.taken_at_s or self._last_queued_at_s

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._started_s

    def failure(self, code: str, message: str, *, retryable: bool = True) -> EngineError:
        """Time since a worker took the request is charged, as an estimate."""
        elapsed_s = self.elapsed_s
        if self.taken_at_s is None:
            timing = Timing(queue_ms=elapsed_s * 1000)
            return EngineError(code, message, retryable=retryable, timing=timing)
        timing = Timing(
            queue_ms=self.taken_at_s * 1000, inference_ms=(elapsed_s - self.taken_at_s) * 1000
        )
        return EngineError(code, message, retryable=retryable, partial=ModelAnswer(timing=timing))
