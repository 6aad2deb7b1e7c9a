"""Checks an answer against the tools and the schema of an agent's own chat request."""

import json
import re
from typing import Any

from tierline.base.limits import load_json
from tierline.base.validation import schema_problem
from tierline.steps.model_call import EMPTY, Verdict, off_schema, unknown_tool, wrong_arguments
from tierline.wire.model import ModelAnswer, ModelRequest
from tierline_policies.routing.reasons import Reason

# pydantic-ai takes a typed answer as a call of such a tool, and validates it before any use.
_ANSWER_TOOL = re.compile(r"final_result(_.+)?")


def verdict_on(request: ModelRequest, answer: ModelAnswer) -> Verdict:
    schemas = {tool.name: tool.parameters for tool in request.tools}
    for call in answer.tool_calls:
        if call.name not in schemas:
            return unknown_tool(call)
        if problem := _misfit(call.arguments or "{}", schemas[call.name]):
            return wrong_arguments(call, problem)
    if answer.tool_calls:
        return Verdict()
    if request.must_call_tool:
        return Verdict(Reason.NO_TOOL_CALL, "it called no tool, and one was required")
    if not answer.text.strip():
        return EMPTY
    if request.output_schema and (problem := _misfit(answer.text, request.output_schema)):
        return off_schema(problem)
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
