"""What one reader is told: a task's stored events, with `text` and `withdrawn` among them.

Those two come just before the stored event that settles them, and bear the id of the one before.
So a reader that resumes from any id misses neither.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from tierline.base.json_output import FINAL_STATES
from tierline.tasks.events import StoredEvent

Event = dict[str, Any]

# What follows these words may quote a rejected answer, or is a judge's own text.
_QUOTATION = re.compile(
    r"(it does not fit the schema|it gave \S+ wrong arguments|it called(?= ['\"])"
    r"|(?:its check|a validator(?: of \S+)?) raised \w+|its judge, .+?, said).+",
    re.DOTALL,
)
_MAY_QUOTE = ("problem", "reason", "error")


@dataclass
class _Draft:
    names: dict[str, str]
    began_before_resuming: bool
    shown: str | None = None
    """On this connection."""
    is_shown_whole: bool = False
    read_bytes: int = 0
    is_in_flight: bool = True
    is_withdrawn: bool = False
    is_orphan: bool = False
    """Another run has claimed the task, so the step will not take this call's answer."""


class Feed:
    def __init__(
        self, resume_after_id: int, *, shows_drafts: bool, is_confined: bool = False
    ) -> None:
        """A reader that `is_confined` to a tenant is told nothing of what tenants share."""
        self._is_confined = is_confined
        self._resume_after_id = resume_after_id
        self._shows_drafts = shows_drafts
        self._drafts: dict[str, _Draft] = {}
        # Events are read from the first all the same, to learn which drafts are open.
        self.last_id = 0

    def drafts_in_flight(self) -> dict[str, int]:
        """The bytes read of each."""
        return {
            attempt_id: draft.read_bytes
            for attempt_id, draft in self._drafts.items()
            if self._shows_drafts and draft.is_in_flight and not draft.is_withdrawn
        }

    def take_event(self, stored: StoredEvent) -> list[Event]:
        told = [self._event(kind, stored.at, details) for kind, details in self._follow(stored)]
        self.last_id = stored.id
        if self._is_confined and stored.details.get("shared"):
            return []
        if stored.id > self._resume_after_id:
            return [*told, self._event(stored.type, stored.at, stored.details)]
        for draft in self._drafts.values():
            draft.shown, draft.is_shown_whole = None, False
        return []

    def take_pieces(self, pieces: Mapping[str, str]) -> list[Event]:
        told = []
        for attempt_id in self.drafts_in_flight():
            if piece := pieces.get(attempt_id):
                draft = self._drafts[attempt_id]
                draft.read_bytes += len(piece.encode())
                for kind, details in _show(draft, (draft.shown or "") + piece):
                    told.append(self._event(kind, datetime.now(UTC), details))
        return told

    def _event(self, kind: str, at: datetime, details: Mapping[str, Any]) -> Event:
        event = {"id": self.last_id, "type": kind, "at": at, **details}
        for name in _MAY_QUOTE:
            if isinstance(event.get(name), str):
                event[name] = _QUOTATION.sub(r"\1 ...", event[name])
        return event

    def _follow(self, stored: StoredEvent) -> Iterator[tuple[str, Event]]:
        details = stored.details
        if stored.type == "attempt_started":
            is_hidden = details.get("role") == "judge" or details.get("purpose") == "audit"
            if "tier" in details and not is_hidden:
                names = {name: details[name] for name in ("attempt_id", "step", "tier")}
                self._drafts[names["attempt_id"]] = _Draft(
                    names, began_before_resuming=stored.id <= self._resume_after_id
                )
        elif stored.type in ("attempt_finished", "attempt_judged"):
            if draft := self._drafts.get(details["attempt_id"]):
                yield from self._settle(draft, stored)
        elif stored.type == "started":
            for draft in self._drafts.values():
                if draft.is_in_flight:
                    draft.is_orphan = True
                    yield from _withdraw(draft, "lost")
        elif stored.type in FINAL_STATES:
            for draft in self._drafts.values():
                yield from _withdraw(draft, "cancelled" if stored.type == "cancelled" else "lost")

    def _settle(self, draft: _Draft, stored: StoredEvent) -> Iterator[tuple[str, Event]]:
        state, text = stored.details["state"], stored.answer_text
        # The runner of a lost call may only be frozen, and settle it later.
        draft.is_in_flight = state == "lost"
        if state not in ("lost", "judging"):
            del self._drafts[draft.names["attempt_id"]]
        if state == "judging":
            if text is not None and self._shows_drafts and not draft.is_withdrawn:
                draft.is_shown_whole = True
                yield from _show(draft, text)
        elif state != "accepted":
            yield from _withdraw(draft, state, stored.details.get("problem"))
        elif draft.is_orphan and stored.type == "attempt_finished":
            return
        elif text is not None:
            yield from _show(draft, text)
        elif not draft.is_shown_whole and (draft.shown or draft.began_before_resuming):
            # The reader may hold a part, and must not take it for the whole.
            yield from _withdraw(draft, "gone")


def _show(draft: _Draft, whole: str) -> Iterator[tuple[str, Event]]:
    shown, draft.shown = draft.shown, whole
    if shown is not None and whole.startswith(shown):
        if whole != shown:
            yield "text", draft.names | {"text": whole[len(shown) :], "replace": False}
    elif whole or shown or draft.began_before_resuming:
        yield "text", draft.names | {"text": whole, "replace": True}


def _withdraw(draft: _Draft, why: str, problem: str | None = None) -> Iterator[tuple[str, Event]]:
    if not draft.is_withdrawn:
        draft.is_withdrawn, draft.shown = True, None
        yield "withdrawn", draft.names | {"why": why} | ({"problem": problem} if problem else {})
