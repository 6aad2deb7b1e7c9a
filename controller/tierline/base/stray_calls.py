"""Refuses the calls that have left their task behind, on another thread or in another process.

Nothing can say whose call came out of a queue. So a process is marked with the purpose of its
tasks, all that it starts inherits the mark, and evals have a process to themselves.
"""

import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NoReturn

import psutil

from tierline.base.errors import ToolError
from tierline.base.worker_commands import PURPOSE

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Caller:
    purpose: str | None
    fail: Callable[[str], object]


_caller: ContextVar[_Caller | None] = ContextVar("tierline_caller", default=None)
# A context alone proves nothing: it outlives its task, and a fork copies it.
_live: set[_Caller] = set()
_marking = threading.Lock()


@contextmanager
def calling_as(
    purpose: str | None, fail: Callable[[str], object] = lambda message: None
) -> Iterator[None]:
    """Wraps a task or, with no purpose, code that is known to be no task's."""
    token = _caller.set(caller := _Caller(purpose, fail))
    _live.add(caller)
    _mark_process()
    try:
        yield
    finally:
        _caller.reset(token)
        _live.discard(caller)
        _mark_process()


def has_live_context() -> bool:
    return _caller.get() in _live


def refuse_in_eval(message: str) -> None:
    """Raises ToolError if the call may be an eval's."""
    caller = _caller.get()
    if caller and caller in _live:
        if caller.purpose == "eval":
            _refuse(message, [caller])
    elif _process_purpose() == "eval":
        # Any of them may have been scored without the call that it made.
        _refuse(message, [case for case in list(_live) if case.purpose == "eval"])


def refuse_if_any_tasks(message: str) -> None:
    """For a call with no live context. Raises ToolError if it may be a task's."""
    if _process_purpose():
        # Among several, a task that did nothing wrong would be failed.
        _refuse(message, tasks if len(tasks := list(_live)) == 1 else [])


def _refuse(message: str, at_fault: list[_Caller]) -> NoReturn:
    # Both, since a thread's exception may reach nobody.
    log.error("%s", message)
    for caller in at_fault:
        caller.fail(message)
    # An Exception, so that an enclosing tool is still settled and a pool hands it back.
    raise ToolError(message)


def _process_purpose() -> str | None:
    purposes = {_inherited_purpose(), *(caller.purpose for caller in list(_live))}
    return next((purpose for purpose in ("eval", "serve") if purpose in purposes), None)


def _mark_process() -> None:
    """A runner has its mark from the start. A unit test has one while it runs a task."""
    with _marking:
        if (purpose := _process_purpose()) is None:
            os.environ.pop(PURPOSE, None)
        elif purpose != os.environ.get(PURPOSE):
            os.environ[PURPOSE] = purpose


@functools.cache
def _inherited_purpose() -> str | None:
    if purpose := os.environ.get(PURPOSE):
        return purpose
    # A child may have been started with an environment of its own, as MCP's servers are.
    with suppress(psutil.Error, OSError):
        for parent in psutil.Process().parents():
            if purpose := parent.environ().get(PURPOSE):
                return purpose
    return None


def _forget_parents_tasks() -> None:
    global _marking
    _marking = threading.Lock()
    _live.clear()
    _inherited_purpose.cache_clear()


os.register_at_fork(after_in_child=_forget_parents_tasks)
