"""`@as_step`: journals a function that another framework calls."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, ParamSpec, TypeVar, cast

from tierline.base.payloads import fingerprint, refuse_iterators, to_json_value
from tierline.base.stray_calls import has_live_context, refuse_if_any_tasks
from tierline.steps.tool import as_tool
from tierline.steps.tool_call import is_inside_tool
from tierline.steps.tool_step import ToolStep
from tierline.workflows.scope import Scope, current_scope

P = ParamSpec("P")
R = TypeVar("R")

# An event loop's own pool has too few threads for steps, which mostly wait.
_threads = ThreadPoolExecutor(max_workers=2000, thread_name_prefix="tierline-async-step")


async def off_the_loop(step: Callable[[], R]) -> R:
    return await asyncio.get_running_loop().run_in_executor(_threads, copy_context().run, step)


def as_step(function: Callable[P, R]) -> Callable[P, R]:
    """In a task, each call is a tool step. Inside a tool, or where no task runs, it is plain.

    A call that may be a task's, but has lost its context, raises ToolError.
    """
    tool = as_tool(function)

    def scope_of_call() -> Scope | None:
        if has_live_context():
            return None if is_inside_tool() else current_scope.get()
        tool.refuse_in_eval()
        refuse_if_any_tasks(
            f"tool '{tool.name}' was called without its task, so it cannot be journalled and was "
            "not run. On a thread, call it by `asyncio.to_thread` or `contextvars.copy_context()"
            ".run`; for another process, put `@as_step` on the function that starts the work"
        )
        return None

    def step(scope: Scope, loop: asyncio.AbstractEventLoop | None, args: Any, kwargs: Any) -> Any:
        arguments = tool.signature.bind(*args, **kwargs)
        try:
            refuse_iterators(arguments.arguments)
            to_json_value(arguments.arguments)
        except ValueError as error:
            scope.fault(
                f"an argument of tool '{tool.name}' is not something that JSON can hold ({error}); "
                "if it is the framework's context, put `@as_step` on an inner function that takes "
                "plain data"
            )
        with scope.unordered_place(tool.name, fingerprint(arguments.arguments)) as place:
            return tool.load_result(ToolStep(scope.execution, place, tool, arguments, loop).run())

    def call(*args: Any, **kwargs: Any) -> Any:
        if (scope := scope_of_call()) is None:
            return tool(*args, **kwargs)
        return step(scope, None, args, kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if (scope := scope_of_call()) is None:
            return await tool(*args, **kwargs)
        # On the caller's loop, which any client that the tool uses may be bound to.
        loop = asyncio.get_running_loop()
        return await off_the_loop(lambda: step(scope, loop, args, kwargs))

    # A real function of the same kind, since frameworks inspect what they are given.
    wrapper = call_async if inspect.iscoroutinefunction(tool.function) else call
    wrapper.__dict__["tierline_tool"] = tool
    return cast(Callable[P, R], functools.wraps(tool.function)(wrapper))
