"""Reads requests' bodies within limits on size, time, and the memory that all take together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope

from tierline.base.errors import Overloaded

_PATIENCE_S = 120
# Let through whatever else is held, so that large bodies cannot keep ordinary ones out.
_SMALL_BYTES = 64 * 2**10


class Bodies:
    def __init__(self, most_held_bytes: int) -> None:
        self._room_bytes = most_held_bytes

    @asynccontextmanager
    async def reading(
        self, scope: Scope, receive: Receive, most_bytes: int, fix: str
    ) -> AsyncIterator[bytes]:
        """Entering raises HTTPException or Overloaded. The body counts as held until the exit."""
        too_large = HTTPException(413, f"the body is over {most_bytes >> 20} MiB; {fix}")
        declared = Headers(scope=scope).get("content-length", "")
        if declared.isdecimal() and float(declared) > most_bytes:
            raise too_large
        pieces: list[bytes] = []
        held_bytes = 0
        try:
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    has_more = True
                    while has_more:
                        message = await receive()
                        if message["type"] != "http.request":
                            raise HTTPException(400, "the body was cut short; send it again")
                        pieces.append(message.get("body", b""))
                        held_bytes += len(pieces[-1])
                        self._room_bytes -= len(pieces[-1])
                        if held_bytes > most_bytes:
                            raise too_large
                        if self._room_bytes < 0 and held_bytes > _SMALL_BYTES:
                            raise Overloaded("too many large bodies are being read; try again")
                        has_more = message.get("more_body", False)
            except TimeoutError:
                why = f"the body took over {_PATIENCE_S} s to arrive; send it again"
                raise HTTPException(408, why) from None
            pieces = [b"".join(pieces)]
            yield pieces[0]
        finally:
            self._room_bytes += held_bytes


def replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
