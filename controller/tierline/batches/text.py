"""Reads a file's text, whatever encoding it was saved in."""

import codecs
import io
import re
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from tierline.batches.file_limits import MAX_FILE_BYTES, require_small_enough
from tierline.errors import InvalidRequest

# Stands for bytes that are not text. No sound text decodes to a lone surrogate.
DAMAGED = "\udcff"
DAMAGED_PROBLEM = "it has bytes that are not text; save the file as UTF-8, or give --encoding"

_MARK_DAMAGE = "tierline.mark-damage"
codecs.register_error(_MARK_DAMAGE, lambda error: (DAMAGED, error.end))

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old Excel workbook (.xls), or one with a password",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
    b"PAR1": "a Parquet file",
}
# Bytes that Western text lacks, or a whole word in another alphabet.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d\xff]|[\x80-\xff]{4}")
_CP1252_LINES_PER_CHANCE_UTF8 = 10


@dataclass(frozen=True)
class Text:
    lines: list[str]
    """With their endings. Only CR and LF end a line, unlike in `str.splitlines`."""
    encoding: str


def read_content(path: Path) -> bytes:
    """`-` is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}; check the path") from None
    for start, what in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise InvalidRequest(f"{path} is {what}; save it as CSV, JSON Lines or plain xlsx")
    require_small_enough(path, content)
    return content


def decode(content: bytes, encoding: str | None = None) -> Text:
    """Damaged bytes stay marked, so that only their rows are refused."""
    encoding = encoding or _guess_encoding(content)
    try:
        text = content.decode(encoding, _MARK_DAMAGE)
    except (LookupError, UnicodeError):
        raise InvalidRequest(f"'{encoding}' is not an encoding; try utf-8 or cp1252") from None
    lines = io.StringIO(text.removesuffix("\x1a"), newline="")
    # Files that were joined end to end have a byte-order mark at each joint.
    return Text([line.lstrip("\ufeff") for line in lines], encoding)


def _guess_encoding(content: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return encoding
    start = content[:400]
    if start.count(0) * 4 > len(start):
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return "cp1252" if _looks_like_cp1252(content) else "utf-8"


def _looks_like_cp1252(content: bytes) -> bool:
    """In doubt it does not: a wrong UTF-8 refuses rows, where a wrong cp1252 garbles them."""
    telling = [line for line in content.splitlines() if not line.isascii()]
    not_utf8 = [line for line in telling if DAMAGED in line.decode("utf-8", _MARK_DAMAGE)]
    if len(not_utf8) <= (len(telling) - len(not_utf8)) * _CP1252_LINES_PER_CHANCE_UTF8:
        return False
    return not any(map(_NOT_WESTERN.search, not_utf8))
