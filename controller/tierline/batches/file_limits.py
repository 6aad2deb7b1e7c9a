"""Refuses a table file that is too large to read whole, before any of it is parsed."""

import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from tierline.errors import InvalidRequest

MAX_FILE_BYTES = 256 * 2**20
MAX_LINES = 2_000_000
MAX_BATCH_ROWS = 1_000_000
_PIECE_BYTES = 2**20


def require_small_enough(path: Path) -> None:
    """A pipe can be read only once, so it passes. So does what the reader will name as wrong."""
    with suppress(OSError, zipfile.BadZipFile, ValueError, NotImplementedError):
        if str(path) != "-" and path.is_file() and (problem := _problem(path)):
            raise InvalidRequest(f"{path} {problem}; split it")


def _problem(path: Path) -> str | None:
    too_large = f"over {MAX_FILE_BYTES >> 20} MiB"
    if path.stat().st_size > MAX_FILE_BYTES:
        return f"is {too_large}"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as workbook:
            # zipfile gives no more of a part than its declared size.
            unpacked_bytes = sum(part.file_size for part in workbook.infolist())
        return f"unpacks to {too_large}" if unpacked_bytes > MAX_FILE_BYTES else None
    feeds = returns = 0
    with path.open("rb") as file:
        for piece in iter(partial(file.read, _PIECE_BYTES), b""):
            feeds += piece.count(b"\n")
            returns += piece.count(b"\r")
    return f"has over {MAX_LINES:,} lines" if max(feeds, returns) > MAX_LINES else None
