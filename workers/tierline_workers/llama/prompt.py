"""Turns a request into plain chat turns and a grammar, and reads the model's reply back.

Tools are offered, called and answered in ordinary text, so any chat template will do.
"""

import uuid
from dataclasses import dataclass
from typing import Any

from tierline.base.errors import one_line
from tierline.wire.model import EngineError, Message, ModelRequest, ToolCall
from tierline_workers.llama import gbnf
from tierline_workers.llama.schema import Schema, SchemaGrammar, sketch, to_json

_CALL = "Call: "
_ANSWER = "Answer: "
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Turn:
    role: str
    content: str


@dataclass(frozen=True)
class Prompt:
    turns: list[Turn]
    """At most one system turn, first; then user and assistant turns alternate."""
    grammar: str | None
    offers_tools: bool
    has_schema: bool

    def expects_json(self, reply: str) -> bool:
        """Whether a reply that begins so must end with a JSON object."""
        return self.has_schema or (self.offers_tools and reply.startswith(_CALL))

    def text(self, reply: str) -> str:
        """The part of a reply, whole or begun, that is meant for the caller."""
        if not self.offers_tools:
            return reply
        return reply.removeprefix(_ANSWER) if reply.startswith(_ANSWER) else ""

    def tool_calls(self, reply: str) -> list[ToolCall]:
        """The call in a finished reply, if it is one."""
        if not (self.offers_tools and reply.startswith(_CALL)):
            return []
        name, _, arguments = reply.removeprefix(_CALL).partition(" {")
        return [ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", name=name, arguments="{" + arguments)]


def build_prompt(request: ModelRequest) -> Prompt:
    """Raises EngineError."""
    try:
        turns = _turns(request.messages, answer_prefix=_ANSWER if request.tools else "")
    except _MALFORMED as error:
        raise EngineError(
            "bad_request", f"a message is not in the OpenAI chat format ({one_line(error)})"
        ) from error
    try:
        grammar = _grammar(request)
        guidance = _guidance(request, already_said="\n".join(turn.content for turn in turns))
    except _MALFORMED as error:
        raise EngineError("bad_request", f"a schema is malformed ({one_line(error)})") from error
    # In the system turn, it stays part of the prefix that the step's requests share.
    if guidance:
        turns.insert(1 if turns[0].role == "system" else 0, Turn("system", guidance))
    return Prompt(
        turns=merge_neighbours(turns),
        grammar=grammar,
        offers_tools=bool(request.tools),
        has_schema=request.output_schema is not None,
    )


def merge_neighbours(turns: list[Turn]) -> list[Turn]:
    """Many chat templates refuse two turns in a row from one role."""
    merged: list[Turn] = []
    for turn in turns:
        if merged and merged[-1].role == turn.role:
            turn = Turn(turn.role, f"{merged.pop().content}\n\n{turn.content}")
        merged.append(turn)
    return merged


def _turns(messages: list[Message], *, answer_prefix: str) -> list[Turn]:
    if not messages:
        raise EngineError("bad_request", "the request has no messages; send at least one")
    turns: list[Turn] = []
    tool_names: dict[str | None, str] = {}
    for message in messages:
        role, text = message["role"], _text(message.get("content"))
        if role in ("system", "developer"):
            leading = all(turn.role == "system" for turn in turns)
            turns.append(Turn("system" if leading else "user", text))
        elif role == "user":
            turns.append(Turn("user", text))
        elif role == "assistant" and (calls := message.get("tool_calls")):
            lines = [text] if text else []
            for call in calls:
                name, arguments = call["function"]["name"], call["function"].get("arguments")
                tool_names[call.get("id")] = name
                written = arguments if isinstance(arguments, str) else to_json(arguments or {})
                lines.append(f"{_CALL}{name} {written}")
            turns.append(Turn("assistant", "\n".join(lines)))
        elif role == "assistant":
            turns.append(Turn("assistant", answer_prefix + text))
        elif role == "tool":
            name = tool_names.get(message.get("tool_call_id"), "the tool")
            turns.append(Turn("user", f"Result of {name}: {text}"))
        else:
            raise EngineError(
                "bad_request",
                f"unknown message role {role!r}; use system, developer, user, assistant or tool",
            )
    return merge_neighbours(turns)


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part["type"] not in ("text", "refusal"):
            raise EngineError(
                "unsupported",
                f"a local model reads only text, not {part['type']}; "
                "route the step to a remote tier",
            )
    return "\n".join(part[part["type"]] for part in content)


def _arguments(parameters: Schema) -> Schema:
    """A tool that declares no parameters takes an empty object."""
    return (parameters or {"properties": {}}) | {"type": "object"}


def _grammar(request: ModelRequest) -> str | None:
    rules = gbnf.Rules()
    schema = request.output_schema
    answer = None if schema is None else SchemaGrammar(rules, schema).rule(schema)
    if not request.tools:
        return answer and rules.text(answer)
    options = [] if request.must_call_tool else [f"{gbnf.literal(_ANSWER)} {answer or '.+'}"]
    for tool in request.tools:
        parameters = _arguments(tool.parameters)
        arguments = SchemaGrammar(rules, parameters).rule(parameters)
        options.append(f"{gbnf.literal(f'{_CALL}{tool.name} ')} {arguments}")
    return rules.text(rules.either(options))


def _guidance(request: ModelRequest, *, already_said: str) -> str:
    schema = request.output_schema
    shape = None if schema is None else sketch(schema, already_said=already_said)
    if not request.tools:
        return f"Reply in JSON: {shape}" if shape else ""
    finishing = f"When you have what you need, reply `{_ANSWER}{shape or '<text>'}`."
    return "\n".join(
        [
            "Tools:",
            *(
                f"{tool.name} {sketch(_arguments(tool.parameters))} - {tool.description}"
                for tool in request.tools
            ),
            f"To use a tool, reply `{_CALL}<tool> <JSON arguments>`. "
            + ("" if request.must_call_tool else finishing),
        ]
    )
