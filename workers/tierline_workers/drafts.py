"""Sends the text of calls in flight to Redis, where tasks' event feeds read it."""

import logging
import threading
import time
from collections import defaultdict, deque

from redis import Redis

from tierline.broker import BROKER_ERRORS
from tierline.config.model import Config
from tierline.drafts import MOST_BYTES, update_drafts

log = logging.getLogger(__name__)

_FLUSH_S = 0.05


class DraftWriter:
    """One for a process. Callers only add to a queue, so Redis cannot slow or fail them."""

    def __init__(self, redis: Redis, config: Config) -> None:
        self._redis = redis
        self._is_on = config.retention.drafts
        # None ends a draft.
        self._news: deque[tuple[str, str | None]] = deque()
        self._has_news = threading.Event()
        self._written_bytes: dict[str, int] = {}
        self._is_failing = False
        if self._is_on:
            threading.Thread(target=self._flush_for_ever, name="drafts", daemon=True).start()

    def write(self, attempt_id: str, text: str) -> None:
        if text:
            self._note(attempt_id, text)

    def finish(self, attempt_id: str) -> None:
        """Deletes the draft. Due once the call has ended, however it did."""
        self._note(attempt_id, None)

    def _note(self, attempt_id: str, text: str | None) -> None:
        if self._is_on:
            self._news.append((attempt_id, text))
            # Looking takes no lock, and setting does.
            if not self._has_news.is_set():
                self._has_news.set()

    def _flush_for_ever(self) -> None:
        while self._has_news.wait():
            time.sleep(_FLUSH_S)
            self._has_news.clear()
            self._flush()

    def _flush(self) -> None:
        texts_of: defaultdict[str, list[str]] = defaultdict(list)
        ended_ids = []
        for _ in range(len(self._news)):
            attempt_id, text = self._news.popleft()
            if text is not None:
                texts_of[attempt_id].append(text)
                continue
            # A feed takes the rest from the stored answer, so a quick call never reaches Redis.
            texts_of.pop(attempt_id, None)
            if self._written_bytes.pop(attempt_id, None):
                ended_ids.append(attempt_id)
        pieces = {}
        for attempt_id, texts in texts_of.items():
            piece = "".join(texts).encode(errors="replace")
            offset_bytes = self._written_bytes.get(attempt_id, 0)
            self._written_bytes[attempt_id] = offset_bytes + len(piece)
            if offset_bytes + len(piece) <= MOST_BYTES:
                pieces[attempt_id] = (offset_bytes, piece)
        if pieces or ended_ids:
            self._send(pieces, ended_ids)

    def _send(self, pieces: dict[str, tuple[int, bytes]], ended_ids: list[str]) -> None:
        try:
            update_drafts(self._redis, pieces, ended_ids)
            self._is_failing = False
        except BROKER_ERRORS as error:
            if not self._is_failing:
                log.warning("cannot write drafts to Redis, so feeds get whole answers: %s", error)
            self._is_failing = True
