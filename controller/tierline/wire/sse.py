"""Server-sent events whose data is one line of JSON.

httpx2's reader is not used. It hides keep-alive comments, by which the client knows that the API
is there, and it drops what model servers send with a wrong content type or no last blank line.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from tierline.base.limits import MAX_BODY_BYTES


class ReplyTooLarge(Exception):
    """Reading stops, since the server may never."""


def sse_data(pieces: Iterable[bytes], most_line_bytes: float = MAX_BODY_BYTES) -> Iterator[bytes]:
    """Each `data:` line. Split as bytes: a text splitter would also break at U+2028 in JSON."""
    pending = bytearray()
    for piece in pieces:
        first, *lines = piece.split(b"\n")
        pending += first
        if len(pending) > most_line_bytes:
            raise ReplyTooLarge(f"it sent a line of over {most_line_bytes / 2**20:g} MiB")
        if lines:
            lines, pending = [bytes(pending), *lines[:-1]], bytearray(lines[-1])
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].strip()
    if pending.startswith(b"data:"):
        yield bytes(pending[5:]).strip()


def sse_event(data: Any) -> str:
    return f"data: {json.dumps(data)}\n\n"
