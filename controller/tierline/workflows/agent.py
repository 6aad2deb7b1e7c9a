"""The tool-calling loop behind `run.agent`. Each turn, and each tool call, is a step."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from tierline.base.errors import AgentStopped, ToolError, one_line
from tierline.base.payloads import fingerprint, has_non_finite, with_defaults_fixed
from tierline.base.validation import describe
from tierline.steps.model_call import ModelCall, Verdict, unknown_tool, wrong_arguments
from tierline.steps.model_step import run_model_step
from tierline.steps.tool import Tool
from tierline.steps.tool_step import ToolStep
from tierline.wire.model import Message, ModelAnswer, ModelRequest, ToolCall
from tierline.workflows.fan_out import Job, run_side_by_side
from tierline.workflows.output import OutputType, unusable_json
from tierline.workflows.scope import Scope
from tierline_policies.routing.reasons import Reason

_MOST_TOOLS_AT_ONCE = 16


class Agent:
    def __init__(
        self,
        scope: Scope,
        name: str,
        tools: Sequence[Tool[..., Any]],
        output: OutputType,
        check: Callable[[Any], object] | None,
    ) -> None:
        self._scope = scope
        self._name = name
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise ValueError(f"agent '{name}' has two tools with one name; rename one")
        self._output = output
        self._check = check

    def run(
        self, messages: list[Message], *, max_turns: int, max_repeats: int, max_output_tokens: int
    ) -> Any:
        times_seen: Counter[str] = Counter()
        for turn in range(1, max_turns + 1):
            request = ModelRequest(
                messages=messages,
                max_output_tokens=max_output_tokens,
                output_schema=self._output.schema,
                tools=[tool.spec for tool in self._tools.values()],
            )
            place = self._scope.next_place(self._name)
            call = ModelCall(request, self._verdict_on, turn, is_checked=self._check is not None)
            answer = run_model_step(self._scope.execution, place, call)
            if not answer.tool_calls:
                return self._output.parse(answer.text)
            if turn == max_turns:
                # No model would read the results, so these calls are not made.
                break
            steps = self._tool_steps(answer.tool_calls)
            results = self._run_tools(steps)
            exchanges = {
                fingerprint([step.tool.name, step.arguments.arguments, result])
                for step, result in zip(steps, results, strict=True)
            }
            times_seen.update(exchanges)
            # One new call or result in the turn is progress.
            if (times := min(times_seen[exchange] for exchange in exchanges)) > 1 + max_repeats:
                raise AgentStopped(
                    f"agent '{self._name}' is in a loop: it repeated the same call of "
                    f"{steps[0].tool.name} {times} times and got the same result; "
                    "mend its prompt or the tool, or raise max_repeats if it should poll"
                )
            replies = [
                {"role": "tool", "tool_call_id": call.id, "content": result}
                for call, result in zip(answer.tool_calls, results, strict=True)
            ]
            messages = [*messages, answer.as_message(), *replies]
        raise AgentStopped(
            f"agent '{self._name}' gave no final answer in {max_turns} turns; "
            "raise max_turns, or narrow its task"
        )

    def _verdict_on(self, answer: ModelAnswer) -> Verdict:
        if not answer.tool_calls:
            return self._output.verdict_on(answer.text, self._check)
        kept = []
        for call in answer.tool_calls:
            if call.name not in self._tools:
                return unknown_tool(call)
            if problem := unusable_json(call.arguments):
                return wrong_arguments(call, problem)
            try:
                arguments = self._tools[call.name].parse_arguments(call.arguments).arguments
            except ValidationError as error:
                return wrong_arguments(call, describe(error))
            except Exception as error:
                return Verdict(
                    Reason.SCHEMA, f"a validator of {call.name} raised {one_line(error)}"
                )
            if has_non_finite(dict(arguments)):
                return wrong_arguments(call, "a number is not finite")
            written = json.loads(call.arguments.strip() or "{}")
            fixed = with_defaults_fixed(written, dict(arguments))
            kept.append(
                call
                if fixed == written
                else call.model_copy(update={"arguments": json.dumps(fixed)})
            )
        return Verdict(tool_calls=kept)

    def _tool_steps(self, calls: Sequence[ToolCall]) -> list[ToolStep]:
        steps = []
        for call in calls:
            tool = self._tools[call.name]
            place = self._scope.next_place(tool.name, under=self._name)
            if len(calls) > 1:
                place = replace(place, trail=[])
            arguments = tool.parse_arguments(call.arguments)
            steps.append(ToolStep(self._scope.execution, place, tool, arguments))
        return steps

    def _run_tools(self, steps: Sequence[ToolStep]) -> list[str]:
        if len(steps) == 1:
            return [_result_for_model(steps[0])]

        def job(step: ToolStep) -> Job:
            assert step.place.trail is not None
            return Job(lambda trail: _result_for_model(step), step.place.trail)

        jobs = [job(step) for step in steps]
        run_side_by_side(self._scope, jobs, _MOST_TOOLS_AT_ONCE)
        for finished in jobs:
            if finished.error:
                raise finished.error
        return [finished.result for finished in jobs]


def _result_for_model(step: ToolStep) -> str:
    try:
        result = step.run()
    except ToolError as error:
        return f"Error: {error}"
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
