"""A tool step: one journalled call of a user's function, with its retries."""

import asyncio
import logging
import time
from dataclasses import dataclass
from decimal import Decimal
from traceback import format_tb
from typing import Any
from uuid import uuid4

from tierline.base.backoff import backoff_s
from tierline.base.errors import BudgetExceeded, ToolError, one_line
from tierline.base.payloads import fingerprint, refuse_iterators, to_json_value
from tierline.steps.attempts import Attempt, Charge, OpenAttempt, Refused, Settlement, attempting
from tierline.steps.execution import Execution
from tierline.steps.step import Place, Step, StepEnd, WorkflowFault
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
        execution, tool, options = self.execution, self.tool, self.tool.options
        bar = execution.config.region_bar(execution.data_classes, options.region)
        if tool.is_remote and bar:
            return self._end_with(StepEnd.failure(ToolError(f"{tool.name} was not called: {bar}")))
        if end := execution.effects.tool_end(self._step, tool, self.arguments):
            return self._end_with(end)
        retry, reason = 0, "tool call"
        try:
            while not (end := self._attempt(reason, is_last=retry == options.retries)):
                execution.journal.pause(backoff_s(retry, options.retry_delay, _LONGEST_BACKOFF_S))
                retry += 1
                reason = f"retry {retry} of {options.retries}"
        except Refused as refusal:
            execution.wait_for_money(refusal.reason, execution.policy.out_of_money)
            error = BudgetExceeded(f"step '{self.place.path}': {refusal}")
            return self._end_with(StepEnd.failure(error))
        return end

    def _end_with(self, end: StepEnd) -> StepEnd:
        self.execution.journal.write_step(self._step, end)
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
        with attempting(execution.attempts, self._step, attempt) as held:
            self._invoke(held, is_last=is_last)
        return held.end

    def _invoke(self, held: OpenAttempt, *, is_last: bool) -> None:
        execution, tool, options = self.execution, self.tool, self.tool.options
        context, function = ToolContext(self._idempotency_key), execution.effects.function_of(tool)
        charge = Charge("tool", "computed", options.cost_usd) if options.cost_usd else None
        problem = error_code = None
        started_s = time.perf_counter()
        try:
            with execution.attempts.tracing(held.attempt):
                result = invoke(function, self.arguments, context, options.timeout, self.loop)
            # Another try would repeat the tool's work only to fail to store it again.
            is_last = True
            held.end = StepEnd(result=tool.dump_result(result))
        except ToolTimedOut:
            problem, error_code = f"timed out after {options.timeout:g} s", "timeout"
            charge = held.attempt.if_lost
        except BaseException as error:
            problem, error_code = f"raised {one_line(error)}", type(error).__name__
            if not isinstance(error, Exception | SystemExit | asyncio.CancelledError):
                # Such as KeyboardInterrupt. It ends the task, and not the step.
                is_last = False
                raise
            # Without its message, which may be users' text, and no erasure reaches a log.
            frames = "".join(format_tb(error.__traceback__)).rstrip()
            names = (execution.task.id, tool.name, error_code)
            log.warning("task %s: tool '%s' raised %s at\n%s", *names, frames)
        finally:
            if problem and is_last:
                held.end = StepEnd.failure(ToolError(f"{tool.name} {problem}"))
            if context._fee_usd is not None:
                # One that timed out may go on, and spend more.
                is_final = error_code != "timeout"
                charge = Charge("tool", "reported" if is_final else "estimated", context._fee_usd)
            held.settlement = Settlement(
                "failed" if problem else "accepted",
                self._timing((time.perf_counter() - started_s) * 1000, context._server_ms),
                charge=charge,
                problem=problem,
                error_code=error_code,
            )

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
