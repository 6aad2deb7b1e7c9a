"""Sends the calls that threads make at the same moment as one statement, and so one commit.

Much of a short transaction's cost to Postgres is in starting and ending it. No call waits for
company: a group is whoever came while the last one was away. A caller returns after the commit.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Call = TypeVar("Call")

_MOST_IN_A_GROUP = 16
# Past this, a call stops waiting for the group before it.
_PATIENCE_S = 0.25


class _Member(Generic[Call]):
    def __init__(self, call: Call) -> None:
        self.call = call
        self.answers: Sequence[Any] = ()
        self.done = threading.Lock()
        self.done.acquire()


class GroupCommit(Generic[Call]):
    def __init__(self, send: Callable[[Sequence[Call]], Sequence[Any]]) -> None:
        """`send` gives an answer for each call, or none at all if the group failed."""
        self._send = send
        self._lock = threading.Lock()
        self._waiting: list[_Member[Call]] = []
        self._is_sending = False
        # A thread of its own sends each group before those who have their answers take the GIL.
        self._sender = ThreadPoolExecutor(1, "group-commit")

    def call(self, call: Call) -> Sequence[Any]:
        """The call's one answer, or none if the caller must make it alone."""
        member = _Member(call)
        with self._lock:
            must_wait, self._is_sending = self._is_sending, True
            if must_wait:
                self._waiting.append(member)
        if must_wait:
            return self._await_answer(member)
        try:
            return self._send([call])
        finally:
            self._hand_over()

    def _hand_over(self) -> None:
        with self._lock:
            self._is_sending = bool(self._waiting)
            if not self._is_sending:
                return
        try:
            # It is given no group, since a job that was refused may yet run later.
            self._sender.submit(self._send_until_none_wait)
        except RuntimeError:
            # Python is exiting, or can start no thread.
            while group := self._next_group():
                for member in group:
                    member.done.release()

    def _await_answer(self, member: _Member[Call]) -> Sequence[Any]:
        if not member.done.acquire(timeout=_PATIENCE_S):
            with self._lock:
                if member in self._waiting:
                    self._waiting.remove(member)
                    return ()
            member.done.acquire()
        return member.answers

    def _next_group(self) -> list[_Member[Call]]:
        with self._lock:
            group = self._waiting[:_MOST_IN_A_GROUP]
            del self._waiting[:_MOST_IN_A_GROUP]
            self._is_sending = bool(group)
            return group

    def _send_until_none_wait(self) -> None:
        while group := self._next_group():
            try:
                answers = self._send([member.call for member in group])
            except Exception:
                # Each member meets the failure again, on its own thread.
                answers = ()
            for place, member in enumerate(group):
                member.answers = answers[place : place + 1]
                member.done.release()
