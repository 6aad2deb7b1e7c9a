"""An OpenAI-compatible server over one local model, on loopback only.

It plays the frontier tier in the demo: `python -m tierline_workers.standin --help`.
"""

import asyncio
import os
import secrets
import signal
import threading
import time
import uuid
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import click
import uvicorn
from fastapi import Depends, FastAPI, Header, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from tierline.base.errors import ConfigError, one_line
from tierline.server.serving import listen
from tierline.wire.chat_serving import (
    END_OF_STREAM,
    read_request,
    write_chunk,
    write_completion,
    write_stream,
)
from tierline.wire.model import EngineError, Message, ModelAnswer
from tierline.wire.sse import sse_event
from tierline_workers.convert.files import resolve_model
from tierline_workers.llama.chat import LlamaModel
from tierline_workers.llama.question import Question

MAX_WAITING = 32
_DEFAULT_OUTPUT_TOKENS = 512
_GENERATION_TIMEOUT_S = 600
# Longer than clients keep an idle connection, so that it is never closed under a request.
_KEEP_ALIVE_S = 300
_STATUSES = {
    "bad_request": 400,
    "context_length_exceeded": 400,
    "unsupported": 400,
    "invalid_api_key": 401,
    "rate_limit_exceeded": 429,
    "timeout": 504,
}

_Event = str | ModelAnswer
"""A piece of the answer's text, or at last the answer."""


class _Chat(BaseModel, extra="allow"):
    """A setting that would change the answer, but is not served, takes only its neutral value."""

    messages: list[Message]
    tool_choice: Literal["auto", "none", "required"] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    seed: int | None = None
    n: Literal[1] | None = None
    stop: None = None


class _Line:
    """Serves requests one at a time, in the order they came."""

    def __init__(self, model: LlamaModel) -> None:
        self._model = model
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._places = threading.Semaphore(MAX_WAITING + 1)

    async def serve(self, chat: _Chat, http: Request) -> AsyncIterator[_Event]:
        """Raises EngineError."""
        try:
            request = read_request(chat.model_dump(), _DEFAULT_OUTPUT_TOKENS)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise EngineError("bad_request", one_line(error)) from None
        if not self._places.acquire(blocking=False):
            raise EngineError("rate_limit_exceeded", f"{MAX_WAITING} requests are already waiting")
        loop, arrived_s = asyncio.get_running_loop(), time.monotonic()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        # With the body read, the only message left to receive is the disconnection.
        departure = asyncio.ensure_future(http.receive())

        def emit(text: str) -> None:
            if departure.done():
                raise EngineError("abandoned", "the client has gone")
            if text:
                loop.call_soon_threadsafe(pieces.put_nowait, text)

        def work() -> ModelAnswer:
            queue_ms = (time.monotonic() - arrived_s) * 1000
            try:
                emit("")  # The client may have left while it waited.
                answer = self._model.generate(Question(request, _GENERATION_TIMEOUT_S, emit))
            finally:
                self._places.release()
                loop.call_soon_threadsafe(pieces.put_nowait, None)
            timing = answer.timing.model_copy(update={"queue_ms": queue_ms})
            return answer.model_copy(update={"timing": timing})

        outcome = self._thread.submit(work)
        try:
            while piece := await pieces.get():
                yield piece
        finally:
            departure.cancel()
        yield await asyncio.wrap_future(outcome)


def create_app(model: LlamaModel, name: str, *, key: str | None) -> FastAPI:
    async def authorise(authorization: str = Header(default="")) -> None:
        if key and not secrets.compare_digest(authorization.encode(), f"Bearer {key}".encode()):
            raise EngineError("invalid_api_key", "wrong API key; send TIERLINE_STANDIN_KEY's value")

    app = FastAPI(dependencies=[Depends(authorise)], openapi_url=None)
    for kind in (EngineError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    line = _Line(model)
    listed = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tierline"}

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [listed]})

    @app.post("/v1/chat/completions")
    async def complete(chat: _Chat, http: Request) -> Response:
        header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        events = line.serve(chat, http)
        # Awaited before any header goes out, so that a refused request gets its own status.
        event = await anext(events)
        if chat.stream:
            with_usage = (chat.stream_options or {}).get("include_usage", False)
            chunks = _stream(header, event, events, with_usage=with_usage)
            return StreamingResponse(chunks, media_type="text/event-stream")
        while isinstance(event, str):
            event = await anext(events)
        return JSONResponse(write_completion(event, header | _metrics(event)))

    return app


async def _stream(
    header: dict[str, Any], event: _Event, events: AsyncIterator[_Event], *, with_usage: bool
) -> AsyncIterator[str]:
    yield write_chunk(header, {"role": "assistant"})
    try:
        while isinstance(event, str):
            yield write_chunk(header, {"content": event})
            event = await anext(events)
    except Exception as error:
        yield sse_event(_describe(error)[1]) + END_OF_STREAM
    else:
        yield write_stream(
            event, header | _metrics(event), with_usage=with_usage, is_text_sent=True
        )


def _metrics(answer: ModelAnswer) -> dict[str, Any]:
    """As vLLM names them. The three do not overlap, and add up to the server's time."""
    first_token_ms = answer.timing.first_token_ms or 0
    metrics = {
        "queue_time_ms": answer.timing.queue_ms,
        "time_to_first_token_ms": first_token_ms,
        "generation_time_ms": answer.timing.inference_ms - first_token_ms,
    }
    return {"metrics": metrics}


def _describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message, code = 500, one_line(error), None
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        status, message = 400, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, EngineError):
        code = "context_length_exceeded" if error.code == "context_overflow" else error.code
        status, message = _STATUSES.get(code, 500), str(error)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


async def _error_response(_: Request, error: Exception) -> Response:
    status, body = _describe(error)
    return JSONResponse(body, status, headers={"retry-after": "1"} if status == 429 else None)


def _exit_now(_signal: int, _frame: FrameType | None) -> None:
    # There is nothing to save, and an orderly exit would wait for every queued answer.
    os._exit(0)


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        _exit_now(sig, frame)


@click.command()
@click.option("--model", required=True, help="A .gguf path, a hub GGUF file or a hub name.")
@click.option("--port", required=True, type=click.IntRange(1, 65535))
@click.option("--threads", default=1, show_default=True, type=click.IntRange(min=1))
def main(model: str, port: int, threads: int) -> None:
    """Serve MODEL on 127.0.0.1. If TIERLINE_STANDIN_KEY is set, it is the API key."""
    signal.signal(signal.SIGTERM, _exit_now)
    try:
        # The port is taken first, to fail before a download. Early callers wait for the model.
        listener = listen("127.0.0.1", port)
        path = resolve_model(model, base_dir=Path.cwd(), progress=click.echo)
        loaded = LlamaModel(path, context_tokens=None, threads=threads, params={})
    except ConfigError as error:
        raise click.ClickException(str(error)) from error
    app = create_app(loaded, model, key=os.environ.get("TIERLINE_STANDIN_KEY"))
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=_KEEP_ALIVE_S)
    _Server(config).run(sockets=[listener])


if __name__ == "__main__":
    main()
