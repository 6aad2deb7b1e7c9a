"""Shorthand for one call to a remote engine."""

import json

from tests.support.model_server import Raw
from tierline.config.tier import Credentials
from tierline.engines.registry import read_tier
from tierline.wire.model import ModelRequest, ToolSpec

CITY = {
    "type": "object",
    "properties": {"value": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["value"],
    "additionalProperties": False,
}
TOOLS = [ToolSpec(name=name, description="Looks up.", parameters=CITY) for name in ("map", "sky")]


def engine_for(server, key=None, **tier):
    return read_tier(server.tier(**tier)).connect(Credentials(key))


def ask(engine, text="Hi", **request):
    defaults = {"messages": [{"role": "user", "content": text}], "max_output_tokens": 30}
    return engine.call(ModelRequest(**defaults | request), attempt_id="a", timeout_s=120)


def stream(*chunks):
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    return Raw(200, events.encode(), content_type="text/event-stream")


def delta(finish_reason=None, logprobs=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason, "logprobs": logprobs}]}
