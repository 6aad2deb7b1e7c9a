"""Numbers the steps of a workflow or of one branch, and guards what replay depends on."""

import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn, TypeVar
from uuid import UUID

from tierline.base.payloads import fingerprint
from tierline.steps.execution import Execution
from tierline.steps.step import Interrupt, Parked, Place, WorkflowFault
from tierline.steps.tool_call import is_inside_tool

T = TypeVar("T")

_STEP_NAME = re.compile(r"[^/\[\]\x00-\x1f]{1,100}")
_SWALLOWS_BEFORE_GIVING_UP = 1000
_SWALLOWED = (
    "the workflow caught the BaseException that Tierline stops or parks it with, and went on; "
    "write `except Exception` in place of a bare `except` or `except BaseException`, "
    "and do not `return` from a `finally`"
)
_NESTED = (
    "`run` was used inside a tool or a check, which a replay skips; "
    "move that call into the workflow"
)

current_scope: ContextVar["Scope | None"] = ContextVar("tierline_scope", default=None)


class Scope:
    def __init__(
        self, execution: Execution, id: str = "", path: str = "", trail: list[UUID] | None = None
    ) -> None:
        self.execution = execution
        self.id = id
        """Such as `3[17]/`: item 17 of the third step. Unlike a path, it is never repeated."""
        self.path = path
        self.trail = trail
        self._positions_used = 0
        self._thread = threading.current_thread()
        self._pid = os.getpid()
        self._is_in_step = False
        self._parked: Parked | None = None
        self._swallows = 0
        self._unordered_lock = threading.Lock()
        self._unordered_seen: Counter[tuple[str, str]] = Counter()
        self._unordered_in_flight = 0

    def run_body(self, body: Callable[[], T]) -> T:
        """Run the user's function. Nothing that it returns or raises outranks an Interrupt."""
        token = current_scope.set(self)
        try:
            result = body()
        except BaseException:
            if interrupt := self._interrupt:
                raise interrupt from None
            raise
        finally:
            current_scope.reset(token)
        if self._parked:
            self.fault(_SWALLOWED)
        if self.execution.interrupt:
            raise self.execution.interrupt
        return result

    def next_place(self, name: str, under: str | None = None) -> Place:
        self._positions_used += 1
        return Place(self.id, self._positions_used, name, self._path_of(name, under), self.trail)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Wraps every use of `run` that takes the next position."""
        self._require_running(may_be_unwinding=sys.exception() is not None)
        if threading.current_thread() is not self._thread and not is_inside_tool():
            self.fault(
                "`run` was used from another thread, so its steps have no fixed order to replay; "
                "use `run.map`, and in its function use the `run` that it is given. "
                "A framework's tool that uses `run` must be `async def`"
            )
        if self._is_in_step or is_inside_tool():
            self._refuse_nesting()
        self._is_in_step = True
        try:
            with self._noting_interrupts():
                yield
        finally:
            self._is_in_step = False

    @contextmanager
    def unordered_place(self, name: str, input_fingerprint: str) -> Iterator[Place]:
        """For another framework's calls, which come from any thread and in any order."""
        self._require_running(may_be_unwinding=True)
        if is_inside_tool() or (self._is_in_step and threading.current_thread() is self._thread):
            self._refuse_nesting()
        path = self._path_of(name)
        with self._unordered_lock:
            call = (name, input_fingerprint)
            self._unordered_seen[call] += 1
            position = -1 - int(fingerprint([call, self._unordered_seen[call]])[:15], 16)
            # Of calls that overlap, only the first counts towards the task's time.
            trail = [] if self._unordered_in_flight else self.trail
            self._unordered_in_flight += 1
        try:
            with self._noting_interrupts():
                yield Place(self.id, position, name, path, trail)
        finally:
            with self._unordered_lock:
                self._unordered_in_flight -= 1

    def fault(self, message: str) -> NoReturn:
        raise self.note_fault(message)

    def note_fault(self, message: str) -> Interrupt:
        """The task fails at its next step, or its end."""
        self.execution.interrupt = self.execution.interrupt or WorkflowFault(message)
        return self.execution.interrupt

    @property
    def _interrupt(self) -> Interrupt | None:
        # Parking stops this scope alone; its sibling branches go on.
        return self.execution.interrupt or self._parked

    def _require_running(self, *, may_be_unwinding: bool) -> None:
        # A fork shares the runner's connections, and its steps would take the task's places.
        if os.getpid() != self._pid:
            raise RuntimeError(
                "`run` was used in another process; make its steps in the workflow, or `run.map`"
            )
        if not (interrupt := self._interrupt):
            return
        self._swallows += 1
        if self._swallows == _SWALLOWS_BEFORE_GIVING_UP:
            # A loop around a bare `except` would spin for ever.
            self.execution.journal.give_up(WorkflowFault(_SWALLOWED))
        # A step in a `finally` meets the Interrupt on its way out, and runs when the task resumes.
        if interrupt is self._parked and not may_be_unwinding:
            self.fault(_SWALLOWED)
        raise interrupt.with_traceback(None)

    def _refuse_nesting(self) -> NoReturn:
        self.note_fault(_NESTED)
        # An Exception, so that the enclosing tool or check is still settled.
        raise RuntimeError(_NESTED)

    @contextmanager
    def _noting_interrupts(self) -> Iterator[None]:
        try:
            yield
        except Parked as parked:
            self._parked = parked
            raise
        except Interrupt as interrupt:
            self.execution.interrupt = self.execution.interrupt or interrupt
            raise

    def _path_of(self, name: str, under: str | None = None) -> str:
        return "/".join(part for part in (self.path, under, check_step_name(name)) if part)


def check_step_name(name: str) -> str:
    if not isinstance(name, str) or not _STEP_NAME.fullmatch(name):
        raise ValueError(
            f"{name!r:.60} is not a step name; pass a short name without / or [ ] first, "
            'as in run.ask("classify", prompt)'
        )
    return name
