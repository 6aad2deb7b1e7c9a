"""Tasks' events as server-sent event streams."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Generic, TypeVar
from uuid import UUID

from redis import Redis

from tierline.api.feed import Event, Feed
from tierline.auth.keys import Keyring
from tierline.auth.rights import Caller
from tierline.base.errors import Overloaded, Unavailable
from tierline.base.json_output import to_json
from tierline.config.model import Config
from tierline.db.broker import BROKER_ERRORS
from tierline.db.database import Database
from tierline.tasks.drafts import read_drafts
from tierline.tasks.events import EventPage, read_events

Question = TypeVar("Question")
Answer = TypeVar("Answer")

MAX_STREAMS_PER_KEY = 2000
_GATHER_S = 0.01
# Polled, because NOTIFY would make every step's commit queue on one lock in Postgres.
_FASTEST_POLL_S = 0.05
_SLOWEST_POLL_IN_A_CALL_S = 0.1
_SLOWEST_POLL_S = 0.5
_REDIS_PATIENCE_S = 0.5
_KEEP_ALIVE_S = 10
_KEY_CHECK_S = 1
# Or the end of the stream would look like the end of the task.
_REFUSED = {"type": "refused", "error": "the key was revoked; go on with another"}


class Batcher(Generic[Question, Answer]):
    """Turns many coroutines' blocking reads into one, on a thread that serves no request."""

    def __init__(self, read: Callable[[Sequence[Question]], Sequence[Answer]]) -> None:
        self._read = read
        self._waiting: dict[asyncio.Future[Answer], Question] = {}
        self._reading: asyncio.Task[None] | None = None

    async def ask(self, question: Question) -> Answer:
        """Raises what the read does."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting[answer] = question
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_while_asked())
        try:
            return await answer
        finally:
            self._waiting.pop(answer, None)

    async def _read_while_asked(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, {}
            try:
                answers = await asyncio.to_thread(self._read, list(batch.values()))
            except Exception as error:
                for waiter in batch:
                    if not waiter.done():
                        waiter.set_exception(error)
            else:
                for waiter, answer in zip(batch, answers, strict=True):
                    if not waiter.done():
                        waiter.set_result(answer)
            await asyncio.sleep(_GATHER_S)


class EventStreams:
    """All open streams share one query at a time to Postgres, and one to Redis."""

    def __init__(self, config: Config, database: Database, redis: Redis, keyring: Keyring) -> None:
        self._retention = config.retention
        self._events = Batcher(partial(read_events, database))
        self._drafts = Batcher(partial(read_drafts, redis))
        self._keys = Batcher(keyring.are_in_use)
        self._open_by_key: Counter[bytes] = Counter()

    def follow(
        self, task_id: UUID, after_id: int, caller: Caller, key_digest: bytes, drafts: bool | None
    ) -> AsyncIterator[str]:
        """From `after_id`, until the task has ended or the key is revoked. Raises Overloaded."""
        if self._open_by_key[key_digest] >= MAX_STREAMS_PER_KEY:
            raise Overloaded(
                f"this key has {MAX_STREAMS_PER_KEY:,} event streams open; "
                "close some, or poll the tasks instead"
            )
        shows_drafts = self._retention.shows_drafts(drafts)
        feed = Feed(after_id, shows_drafts=shows_drafts, is_confined=caller.tenant is not None)
        return self._counted(self._frames(task_id, feed, key_digest), key_digest)

    async def _counted(self, frames: AsyncIterator[str], key_digest: bytes) -> AsyncIterator[str]:
        # From its first read, since a stream that is never begun is never closed either.
        self._open_by_key[key_digest] += 1
        try:
            async for frame in frames:
                yield frame
        finally:
            self._open_by_key[key_digest] -= 1

    async def _frames(self, task_id: UUID, feed: Feed, key_digest: bytes) -> AsyncIterator[str]:
        poll_s = _FASTEST_POLL_S
        spoke_at_s = key_checked_at_s = time.monotonic()
        while True:
            # Redis first, so that Postgres has the last word on what was withdrawn or erased.
            pieces = await self._read_pieces(feed)
            try:
                if time.monotonic() - key_checked_at_s > _KEY_CHECK_S:
                    if not await self._keys.ask(key_digest):
                        yield f"event: refused\ndata: {to_json(_REFUSED)}\n\n"
                        return
                    key_checked_at_s = time.monotonic()
                page = await self._events.ask((task_id, feed.last_id))
            except Unavailable:
                page, pieces = EventPage(), {}
            events = [event for stored in page.events for event in feed.take_event(stored)]
            events += [] if page.has_more else feed.take_pieces(pieces)
            if events or time.monotonic() - spoke_at_s > _KEEP_ALIVE_S:
                spoke_at_s = time.monotonic()
                yield "".join(map(_framed, events)) or ": still here\n\n"
            if page.has_more:
                continue
            if page.has_task_ended:
                return
            slowest_s = _SLOWEST_POLL_IN_A_CALL_S if feed.drafts_in_flight() else _SLOWEST_POLL_S
            poll_s = _FASTEST_POLL_S if events else min(poll_s * 1.2, slowest_s)
            await asyncio.sleep(poll_s)

    async def _read_pieces(self, feed: Feed) -> dict[str, str]:
        if not (wanted := feed.drafts_in_flight()):
            return {}
        try:
            return await asyncio.wait_for(self._drafts.ask(wanted), _REDIS_PATIENCE_S)
        except (*BROKER_ERRORS, TimeoutError):
            return {}


def _framed(event: Event) -> str:
    return f"id: {event['id']}\nevent: {event['type']}\ndata: {to_json(event)}\n\n"
