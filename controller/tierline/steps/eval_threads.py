"""Tells which eval's case a call belongs to, even on a thread that has no task's context.

Only the case is handed on. The whole context would turn plain calls into steps, and an eval
would then not run the code that production runs.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from tierline.steps.eval_case import Case

# None in a task that is no eval's; unset outside any task.
_case: ContextVar[Case | None] = ContextVar("tierline_case")
_started_by: WeakKeyDictionary[threading.Thread, Case] = WeakKeyDictionary()
_patching = threading.Lock()


def current_case() -> Case | None:
    try:
        return _case.get()
    except LookupError:
        case = _started_by.get(threading.current_thread())
        # A thread that outlives its case may be a library's worker, which production now uses.
        return case if case and case.is_running else None


@contextmanager
def running_case(case: Case | None) -> Iterator[None]:
    if case:
        with _patching:
            _follow_threads()
        case.is_running = True
    token = _case.set(case)
    try:
        yield
    finally:
        _case.reset(token)
        if case:
            case.is_running = False


def _within(case: Case | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _case.set(case)
    try:
        return function(*args, **kwargs)
    finally:
        _case.reset(token)


@functools.cache
def _follow_threads() -> None:
    """Python has no hook for this. A process that runs no eval is left as it is."""
    plain_start, plain_submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        if case := current_case():
            _started_by[thread] = case
        plain_start(thread)

    def submit(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (case := current_case()) is None:
            return plain_submit(pool, function, *args, **kwargs)
        # The job is the case's. A worker that starts for it is not, since tasks may share the pool.
        job = functools.partial(_within, case, function, *args, **kwargs)
        return _within(None, plain_submit, pool, job)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]
