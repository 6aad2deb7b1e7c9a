"""Clients of the openai SDK whose requests never touch a socket: each one is a step."""

import json
from functools import partial
from typing import Any

import httpx2
import openai

from tierline.base.errors import BudgetExceeded, StepError, one_line
from tierline.base.payloads import fingerprint
from tierline.steps.model_call import ModelCall
from tierline.steps.model_step import run_model_step
from tierline.steps.step import FAILED_STEP_HEADER
from tierline.wire import chat_serving
from tierline.workflows import chat_protocol
from tierline.workflows.as_step import off_the_loop
from tierline.workflows.prompt import to_messages
from tierline.workflows.scope import Scope, current_scope

# Retries are Tierline's, and the reserved name can never resolve.
_CLIENT: dict[str, Any] = {
    "base_url": "http://tierline.invalid/v1",
    "api_key": "none",
    "max_retries": 0,
}


class StepTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, scope: Scope, step: str, max_output_tokens: int) -> None:
        self._scope = scope
        self._step = step
        self._max_output_tokens = max_output_tokens

    def client(self) -> openai.OpenAI:
        return openai.OpenAI(http_client=httpx2.Client(transport=self, trust_env=False), **_CLIENT)

    def async_client(self) -> openai.AsyncOpenAI:
        http_client = httpx2.AsyncClient(transport=self, trust_env=False)
        return openai.AsyncOpenAI(http_client=http_client, **_CLIENT)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        return await off_the_loop(partial(self.handle_request, request))

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if (request.method, request.url.path) != ("POST", "/v1/chat/completions"):
            return _error(
                404,
                f"Tierline serves chat completions only, not {request.url.path}; "
                "use the framework's chat model (OpenAIChatModel, OpenAIChatCompletionsModel)",
            )
        body = json.loads(request.read())
        try:
            wanted = chat_serving.read_request(
                body | {"messages": to_messages(body["messages"], None)}, self._max_output_tokens
            )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            return _error(400, str(error) if type(error) is ValueError else one_line(error))
        call = ModelCall(
            wanted,
            partial(chat_protocol.verdict_on, wanted),
            turn=1 + sum(message["role"] == "assistant" for message in wanted.messages),
            can_mend=partial(chat_protocol.can_mend, wanted),
        )
        # A client made before a map and used in it makes steps of the branch that calls.
        scope = current_scope.get()
        if scope is None or scope.execution is not self._scope.execution:
            scope = self._scope
        try:
            with scope.unordered_place(self._step, call.fingerprint) as place:
                answer = run_model_step(self._scope.execution, place, call)
        except StepError as error:
            reply = _error(402 if isinstance(error, BudgetExceeded) else 503, one_line(error))
            # So that a retry knows which step the task ended on.
            reply.headers[FAILED_STEP_HEADER] = str(error._step_id)
            return reply
        except RuntimeError as error:
            return _error(400, str(error))
        # Nothing here may differ on a replay, since an agent may put it in its next prompt.
        identity = fingerprint([self._scope.execution.task.id, place.scope, place.position])
        header = {"id": f"chatcmpl-{identity}", "created": 1, "model": body.get("model", "")}
        if not body.get("stream"):
            return httpx2.Response(200, json=chat_serving.write_completion(answer, header))
        # In one chunk: none of an answer may be seen before it is accepted.
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        return httpx2.Response(
            200,
            content=chat_serving.write_stream(answer, header, with_usage=with_usage),
            headers={"content-type": "text/event-stream"},
        )


def _error(status: int, message: str) -> httpx2.Response:
    """As a reply, since the SDK would report an exception as "Connection error"."""
    body = {"error": {"message": message, "type": "tierline_error"}}
    return httpx2.Response(status, json=body, headers={"x-should-retry": "false"})
