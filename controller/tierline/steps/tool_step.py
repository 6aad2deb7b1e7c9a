"""A tool step: one journalled call of a user's function, with its retries."""

import asyncio
import logging
import time
from dataclasses import dataclass
from decimal import Decimal
from traceback import format_tb
from typing import Any
from uuid import uuid4

from tierline.base.errors import BudgetExceeded, StepError, ToolError, one_line
from tierline.base.payloads import fingerprint, refuse_iterators, to_json_value
from tierline.steps.eval_case import Case, case_of
from tierline.steps.execution import Execution
from tierline.steps.journal import (
    Attempt,
    Charge,
    Interrupt,
    OutOfMoney,
    Place,
    Settlement,
    Step,
    StepEnd,
    WorkflowFault,
)
from tierline.steps.tool import Arguments, Tool
from tierline.steps.tool_call import ToolContext, ToolTimedOut, invoke
from tierline.wire.model import Timing

log = logging.getLogger(__name__)

_LONGEST_BACKOFF_S = 60


@dataclass
class ToolStep:
    """Made in the caller's order, which fixes its idempotency key; then run on any thread."""

    execution: Execution
    place: Place
    tool: Tool[..., Any]
    arguments: Arguments
    loop: asyncio.AbstractEventLoop | None = None

    def __post_init__(self) -> None:
        self.tool.check_types()
        try:
            refuse_iterators(self.arguments.arguments)
            request = to_json_value(self.arguments.arguments)
        except ValueError as error:
            raise WorkflowFault(
                f"an argument of tool '{self.tool.name}' is not something that JSON can hold "
                f"({error}); pass plain data or pydantic models, and connect inside the tool"
            ) from None
        recorded = self.execution.recall(self.place, "tool", fingerprint(self.arguments.arguments))
        self._end = recorded.end
        self._step = Step(recorded.id, self.place, "tool", recorded.fingerprint, request)
        self._idempotency_key = self.execution.idempotency_key(self._step)

    def run(self) -> Any:
        """The result as JSON, from the journal if the step has finished. Raises StepError."""
        return (self._end or self._call()).unwrap(self._step.id)

    def _call(self) -> StepEnd:
        execution, options = self.execution, self.tool.options
        bar = execution.config.region_bar(execution.data_classes, options.region)
        if self.tool.is_remote and bar:
            return self._refuse(ToolError(f"{self.tool.name} was not called: {bar}"))
        if case := case_of(execution.task):
            end = self._from_case(case)
            if end:
                # With no attempt, so that nothing is held or charged.
                execution.journal.end_step(self._step, end)
                return end
        retry, reason = 0, "tool call"
        try:
            while not (end := self._attempt(reason, is_last=retry == options.retries)):
                execution.journal.pause(min(options.retry_delay * 2**retry, _LONGEST_BACKOFF_S))
                retry += 1
                reason = f"retry {retry} of {options.retries}"
        except OutOfMoney as error:
            execution.wait_for_money(error, execution.policy.out_of_money)
            return self._refuse(BudgetExceeded(f"step '{self.place.path}': {error}"))
        return end

    def _from_case(self, case: Case) -> StepEnd | None:
        """None if the tool itself may run."""
        name = self.tool.name
        with_defaults = self.tool.signature.bind(*self.arguments.args, **self.arguments.kwargs)
        with_defaults.apply_defaults()
        given = case.result_of(name, with_defaults.arguments)
        if given is None and self.tool.options.safe_in_evals:
            return None
        if given is None:
            raise WorkflowFault(
                f"an eval does not run tool '{name}', and the case has no result for "
                f"{self._step.request!s:.100}; add one under `tools`, or declare the tool "
                "with `@tool(safe_in_evals=True)`"
            )
        if given.get("raises"):
            return StepEnd.failure(ToolError(f"{name} raised {given['raises']}"))
        try:
            return StepEnd(result=self.tool.dump_result(given["returns"]))
        except TypeError as error:
            raise WorkflowFault(f"tool '{name}', as the case gives it: {error}") from None

    def _refuse(self, error: StepError) -> StepEnd:
        end = StepEnd.failure(error)
        self.execution.journal.end_step(self._step, end)
        return end

    def _attempt(self, reason: str, *, is_last: bool) -> StepEnd | None:
        execution, tool, options = self.execution, self.tool, self.tool.options
        most_usd = max(options.max_cost_usd or Decimal(0), options.cost_usd or Decimal(0))
        attempt = Attempt(
            id=uuid4(),
            reason=reason,
            timeout_s=options.timeout or execution.config.runner.step_timeout,
            hold_usd=most_usd,
            if_lost=Charge("tool", "estimated", most_usd),
            tool=f"{tool.__module__}.{tool.name}",
            region=options.region,
            is_remote=tool.is_remote,
        )
        execution.open(self._step, attempt)
        context = ToolContext(self._idempotency_key)
        function = execution.stand_ins.get(tool.name, tool.function)
        charge = Charge("tool", "computed", options.cost_usd) if options.cost_usd else None
        problem = error_code = fatal = None
        started_s = time.perf_counter()
        try:
            with execution.journal.tracing(attempt):
                result = invoke(function, self.arguments, context, options.timeout, self.loop)
            # Another try would repeat the tool's work only to fail to store it again.
            is_last = True
            end = StepEnd(result=tool.dump_result(result))
        except ToolTimedOut:
            problem, error_code = f"timed out after {options.timeout:g} s", "timeout"
            charge = attempt.if_lost
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # Without its message, which may be users' text, and no erasure reaches a log.
            frames = "".join(format_tb(error.__traceback__)).rstrip()
            names = (execution.task.id, tool.name, type(error).__name__)
            log.warning("task %s: tool '%s' raised %s at\n%s", *names, frames)
            problem, error_code = f"raised {one_line(error)}", type(error).__name__
        except Interrupt:
            raise
        except BaseException as error:
            # Such as KeyboardInterrupt. It ends the task, once the call is settled.
            problem, error_code = f"raised {one_line(error)}", type(error).__name__
            fatal, is_last = error, False
        if problem:
            end = StepEnd.failure(ToolError(f"{tool.name} {problem}"))
        if context._fee_usd is not None:
            # One that timed out may go on, and spend more.
            is_unfinished = error_code == "timeout"
            charge = Charge("tool", "estimated" if is_unfinished else "reported", context._fee_usd)
        settlement = Settlement(
            "failed" if problem else "accepted",
            self._timing((time.perf_counter() - started_s) * 1000, context._server_ms),
            charge=charge,
            problem=problem,
            error_code=error_code,
        )
        execution.journal.settle(self._step, attempt, settlement, end if is_last else None)
        if fatal:
            raise fatal
        return end if is_last else None

    def _timing(self, waited_ms: float, server_ms: float | None) -> Timing:
        if not self.tool.is_remote:
            return Timing(tool_ms=waited_ms)
        tool_ms = waited_ms if server_ms is None else min(server_ms, waited_ms)
        return Timing(
            tool_ms=tool_ms,
            network_ms=waited_ms - tool_ms,
            network_estimated=server_ms is None,
            hops=1,
        )
