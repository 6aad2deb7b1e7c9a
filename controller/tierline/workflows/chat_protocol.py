"""Checks an answer against the tools and the schema of an agent's own chat request."""

import json
import re
from typing import Any

from tierline.base.limits import load_json
from tierline.base.validation import schema_problem
from tierline.steps.model_call import Verdict
from tierline.wire.model import ModelAnswer, ModelRequest

# pydantic-ai takes a typed answer as a call of such a tool, and validates it before any use.
_ANSWER_TOOL = re.compile(r"final_result(_.+)?")


def judge(request: ModelRequest, answer: ModelAnswer) -> Verdict:
    schemas = {tool.name: tool.parameters for tool in request.tools}
    for call in answer.tool_calls:
        if call.name not in schemas:
            return Verdict(f"it called {call.name!r:.80}, which is not one of its tools")
        if problem := _misfit(call.arguments or "{}", schemas[call.name]):
            return Verdict(f"it gave {call.name} wrong arguments ({problem})")
    if answer.tool_calls:
        return Verdict()
    if request.must_call_tool:
        return Verdict("it called no tool, and one was required")
    if not answer.text.strip():
        return Verdict("it was empty")
    if request.output_schema and (problem := _misfit(answer.text, request.output_schema)):
        return Verdict(f"it does not fit the schema ({problem})")
    return Verdict()


def can_mend(request: ModelRequest, answer: ModelAnswer) -> bool:
    """An agent may be handed a bad answer, but never a wrong call that it might make."""
    answer_tools = {tool.name for tool in request.tools if _ANSWER_TOOL.fullmatch(tool.name)}
    return all(call.name in answer_tools for call in answer.tool_calls)


def _misfit(text: str, schema: dict[str, Any]) -> str | None:
    try:
        return schema_problem(load_json(text), schema)
    except json.JSONDecodeError:
        return "not JSON"
    except ValueError as error:
        return str(error)
