"""One running call of a tool: its context, and its time limit."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
from decimal import Decimal
from typing import Any
from uuid import uuid4

from pydantic import TypeAdapter

from tierline.base.validation import Usd
from tierline.steps.tool import Arguments

_USD: TypeAdapter[Decimal] = TypeAdapter(Usd)
_starting_loop = threading.Lock()
_ABANDONED = "tierline-abandoned-tool"


class ToolTimedOut(TimeoutError):
    pass


class ToolContext:
    def __init__(self, idempotency_key: str) -> None:
        self.idempotency_key = idempotency_key
        """The same each time that this call of this task is run; give it to what you call."""
        self._fee_usd: Decimal | None = None
        self._server_ms: float | None = None

    def report_cost(self, usd: str | Decimal | float) -> None:
        """Charge this in place of the tool's `cost_usd`. Several reports add up."""
        self._fee_usd = (self._fee_usd or 0) + _USD.validate_python(usd)

    def report_server_time(self, milliseconds: float) -> None:
        """How long a remote tool's server says it worked. The rest is then network time."""
        if not 0 <= milliseconds < 1e12:
            raise ValueError(f"{milliseconds!r} is not a number of milliseconds")
        self._server_ms = (self._server_ms or 0) + milliseconds


_context: ContextVar[ToolContext | None] = ContextVar("tierline_tool_context", default=None)


def tool_context() -> ToolContext:
    """The tool call in progress. Outside a task, each call gets a new key."""
    return _context.get() or ToolContext(str(uuid4()))


def is_inside_tool() -> bool:
    return _context.get() is not None


def count_abandoned_calls() -> int:
    """Plain functions that are still running after their timeout."""
    return sum(thread.name == _ABANDONED for thread in threading.enumerate())


def invoke(
    function: Callable[..., Any],
    arguments: Arguments,
    context: ToolContext,
    timeout_s: float | None,
    loop: asyncio.AbstractEventLoop | None = None,
) -> Any:
    """An async function runs on `loop`, or on the one that tools share. Raises ToolTimedOut."""

    async def finish(awaitable: Any) -> Any:
        _context.set(context)
        try:
            async with asyncio.timeout(timeout_s) as limit:
                return await awaitable
        except TimeoutError:
            if limit.expired():
                raise ToolTimedOut from None
            raise

    def call() -> Any:
        _context.set(context)
        result = function(*arguments.args, **arguments.kwargs)
        if not inspect.isawaitable(result):
            return result
        return asyncio.run_coroutine_threadsafe(finish(result), loop or _tools_loop()).result()

    variables = copy_context()
    if timeout_s is None:
        return variables.run(call)
    return _on_own_thread(lambda: variables.run(call), timeout_s)


def _tools_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a client that async tools share is bound to its loop."""
    with _starting_loop:
        return _start_loop()


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            # A tool's sys.exit() stops the loop; it is reported as that tool's error.
            with suppress(SystemExit):
                loop.run_forever()

    threading.Thread(target=run, name="tierline-async-tools", daemon=True).start()
    return loop


def _on_own_thread(call: Callable[[], Any], timeout_s: float | None) -> Any:
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    if not wait([outcome], timeout_s).done:
        # A thread cannot be killed. The runner restarts if too many pile up.
        thread.name = _ABANDONED
        raise ToolTimedOut
    return outcome.result()
