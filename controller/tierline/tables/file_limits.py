"""Refuses a table file that is too large to read whole, before any of it is parsed."""

import io
import zipfile
from contextlib import suppress
from pathlib import Path

from tierline.base.errors import InvalidRequest

MAX_FILE_BYTES = 256 * 2**20
MAX_LINES = 2_000_000
MAX_BATCH_ROWS = 1_000_000
ZIP_START = b"PK\x03\x04"


def require_small_enough(path: Path, content: bytes) -> None:
    """`content` need not go further than one byte past the limit."""
    if problem := _problem(content):
        raise InvalidRequest(f"{path} {problem}; split it")


def _problem(content: bytes) -> str | None:
    too_large = f"over {MAX_FILE_BYTES >> 20} MiB"
    if len(content) > MAX_FILE_BYTES:
        return f"is {too_large}"
    if content.startswith(ZIP_START):
        return f"unpacks to {too_large}" if _unpacked_bytes(content) > MAX_FILE_BYTES else None
    lines = max(content.count(b"\n"), content.count(b"\r"))
    return f"has over {MAX_LINES:,} lines" if lines > MAX_LINES else None


def _unpacked_bytes(content: bytes) -> int:
    """A damaged workbook counts as empty, and is left for its reader to name."""
    with (
        suppress(OSError, zipfile.BadZipFile, ValueError, NotImplementedError),
        zipfile.ZipFile(io.BytesIO(content)) as workbook,
    ):
        # zipfile gives no more of a part than its declared size.
        return sum(part.file_size for part in workbook.infolist())
    return 0
