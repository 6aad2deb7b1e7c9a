"""Sends the text of a call in flight to Redis, while a reader of its task's feed asks for it."""

import logging
import threading
import time
from collections import deque

from redis import Redis

from tierline.config.model import Config
from tierline.db.broker import BROKER_ERRORS
from tierline.tasks.drafts import MOST_BYTES, measure_wanted_drafts, update_drafts

log = logging.getLogger(__name__)

_FLUSH_S = 0.05


class DraftWriter:
    """One for a process. Callers only add to a queue, so Redis cannot slow or fail them."""

    def __init__(self, redis: Redis, config: Config) -> None:
        self._redis = redis
        self._is_on = config.retention.drafts is not False
        # None ends a draft.
        self._news: deque[tuple[str, str | None]] = deque()
        self._has_news = threading.Event()
        # All of it, since a reader may come at any time.
        self._texts: dict[str, bytearray] = {}
        self._sent_ids: set[str] = set()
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
        while self._texts or self._has_news.wait():
            time.sleep(_FLUSH_S)
            self._has_news.clear()
            try:
                self._flush()
                self._is_failing = False
            except BROKER_ERRORS as error:
                if not self._is_failing:
                    log.warning(
                        "cannot write drafts to Redis, so feeds get whole answers: %s", error
                    )
                self._is_failing = True

    def _flush(self) -> None:
        for _ in range(len(self._news)):
            attempt_id, text = self._news.popleft()
            if text is None:
                # A feed takes the rest from the stored answer, so a quick call never reaches Redis.
                self._texts.pop(attempt_id, None)
            elif len(whole := self._texts.setdefault(attempt_id, bytearray())) < MOST_BYTES:
                whole += text.encode(errors="replace")
        ended_ids = list(self._sent_ids - self._texts.keys())
        self._sent_ids.difference_update(ended_ids)
        wanted = measure_wanted_drafts(self._redis, list(self._texts)) if self._texts else {}
        pieces = {
            attempt_id: (sent_bytes, bytes(self._texts[attempt_id][sent_bytes:]))
            for attempt_id, sent_bytes in wanted.items()
            if sent_bytes < len(self._texts[attempt_id]) <= MOST_BYTES
        }
        self._sent_ids.update(pieces)
        if pieces or ended_ids:
            update_drafts(self._redis, pieces, ended_ids)
