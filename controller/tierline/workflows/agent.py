"""The tool-calling loop behind `run.agent`. Each turn, and each tool call, is a step."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from uuid import UUID

from tierline.base.errors import AgentStopped, ToolError
from tierline.base.payloads import fingerprint
from tierline.steps.model_call import ModelCall, Verdict, unknown_tool, wrong_arguments
from tierline.steps.model_step import run_model_step
from tierline.steps.tool import Tool
from tierline.steps.tool_step import ToolStep
from tierline.wire.model import ModelAnswer, ModelRequest, ToolCall
from tierline.workflows.fan_out import run_side_by_side
from tierline.workflows.output import OutputType, read_json
from tierline.workflows.scope import Scope

Tools = Mapping[str, Tool[..., Any]]

_MOST_TOOLS_AT_ONCE = 16


def run_agent(
    scope: Scope,
    name: str,
    request: ModelRequest,
    tools: Tools,
    output: OutputType,
    check: Callable[[Any], object] | None,
    max_turns: int,
    max_repeats: int,
) -> Any:
    def verdict_on(answer: ModelAnswer) -> Verdict:
        if answer.tool_calls:
            return _verdict_on_calls(answer.tool_calls, tools)
        return output.verdict_on(answer.text, check)

    times_seen: Counter[str] = Counter()
    for turn in range(1, max_turns + 1):
        call = ModelCall(request, verdict_on, turn, is_checked=check is not None)
        answer = run_model_step(scope.execution, scope.next_place(name), call)
        if not (calls := answer.tool_calls):
            return output.parse(answer.text)
        if turn == max_turns:
            # No model would read the results, so these calls are not made.
            break
        steps, results = _run_calls(scope, name, calls, tools)
        exchanges = {
            fingerprint([step.tool.name, step.arguments.arguments, result])
            for step, result in zip(steps, results, strict=True)
        }
        times_seen.update(exchanges)
        # One new call or result in the turn is progress.
        if (times := min(times_seen[exchange] for exchange in exchanges)) > 1 + max_repeats:
            raise AgentStopped(
                f"agent '{name}' is in a loop: it repeated the same call of "
                f"{calls[0].name} {times} times and got the same result; "
                "mend its prompt or the tool, or raise max_repeats if it should poll"
            )
        replies = [
            {"role": "tool", "tool_call_id": call.id, "content": result}
            for call, result in zip(calls, results, strict=True)
        ]
        messages = [*request.messages, answer.as_message(), *replies]
        request = request.model_copy(update={"messages": messages})
    raise AgentStopped(
        f"agent '{name}' gave no final answer in {max_turns} turns; "
        "raise max_turns, or narrow its task"
    )


def _verdict_on_calls(calls: Sequence[ToolCall], tools: Tools) -> Verdict:
    kept = []
    for call in calls:
        if call.name not in tools:
            return unknown_tool(call)
        try:
            _, fixed = read_json(call.arguments, tools[call.name].parse_arguments)
        except ValueError as error:
            return wrong_arguments(call, str(error))
        kept.append(call.model_copy(update={"arguments": fixed}) if fixed else call)
    return Verdict(tool_calls=kept)


def _run_calls(
    scope: Scope, name: str, calls: Sequence[ToolCall], tools: Tools
) -> tuple[list[ToolStep], list[str]]:
    steps = []
    trails: list[list[UUID]] = [[] for _ in calls]
    for call, trail in zip(calls, trails, strict=True):
        tool = tools[call.name]
        place = scope.next_place(tool.name, under=name)
        if len(calls) > 1:
            place = replace(place, trail=trail)
        arguments = tool.signature.bind(**tool.parse_arguments(call.arguments))
        steps.append(ToolStep(scope.execution, place, tool, arguments))

    def result_for_model(index: int) -> str:
        try:
            result = steps[index].run()
        except ToolError as error:
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    if len(calls) == 1:
        return steps, [result_for_model(0)]
    results, errors = run_side_by_side(scope, result_for_model, trails, _MOST_TOOLS_AT_ONCE)
    if errors:
        raise errors[min(errors)]
    return steps, results
