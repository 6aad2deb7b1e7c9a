"""Reads a file's text, whatever encoding it was saved in."""

import codecs
import io
import re
from itertools import islice

from tierline.base.errors import InvalidRequest

# Stands for bytes that are not text. No sound text decodes to a lone surrogate.
DAMAGED = "\udcff"
DAMAGED_PROBLEM = "it has bytes that are not text; save the file as UTF-8, or give --encoding"

_MARK_DAMAGE = "tierline.mark-damage"
codecs.register_error(_MARK_DAMAGE, lambda error: (DAMAGED, error.end))

_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_SAMPLE_CHARACTERS = 60
_LINES_PER_CHANCE_UTF8 = 10


def decode(content: bytes, encoding: str | None = None) -> tuple[list[str], list[str]]:
    """The lines with their endings, and a note by which to check any encoding but UTF-8.

    Only CR and LF end a line. Damaged bytes stay marked, so that only their rows are refused.
    """
    encoding = encoding or _guess_encoding(content)
    try:
        text = content.decode(encoding, _MARK_DAMAGE)
    except (LookupError, UnicodeError):
        raise InvalidRequest(f"'{encoding}' is not an encoding; try utf-8 or cp1252") from None
    # Files that were joined end to end have a byte-order mark at each joint.
    lines = [line.lstrip("\ufeff") for line in io.StringIO(text.removesuffix("\x1a"), newline="")]
    if codecs.lookup(encoding).name in ("ascii", "utf-8", "utf-8-sig"):
        return lines, []
    note = f"The file was read as {encoding}, and {_sample(lines)}. If that is wrong, "
    return lines, [note + "give --encoding."]


def _guess_encoding(content: bytes) -> str:
    # Slow to import.
    from chardet import EncodingEra, detect

    found = detect(
        _telling_lines(content),
        max_bytes=len(content) + 1,
        # The Mac's and ISO's would be chosen for many a short cp1252 file.
        encoding_era=EncodingEra.MODERN_WEB,
        compat_names=False,
    )
    return found["encoding"] or "utf-8"


def _telling_lines(content: bytes) -> bytes:
    """chardet weighs only the first 16 KiB, where plain ASCII lines would drown those that tell."""
    header, *rest = io.BytesIO(content).readlines() or [b""]
    lines = [header, *(line for line in rest if not line.isascii() or 0 in line)]
    # It also rules UTF-8 out for one damaged byte. That row is refused, and must not garble others.
    sound = [line for line in lines if DAMAGED not in line.decode("utf-8", _MARK_DAMAGE)]
    evidence = sum(not line.isascii() and 0 not in line for line in sound)
    return b"".join(sound if evidence * _LINES_PER_CHANCE_UTF8 >= len(lines) else lines)


def _sample(lines: list[str]) -> str:
    """Where the text is least plain, among the first lines that are not ASCII."""
    telling = islice((each for each in enumerate(lines, 1) if not each[1].isascii()), 20)
    number, line = max(
        telling,
        key=lambda each: len(set(_NOT_ASCII.findall(each[1]))),
        default=(1, "".join(lines[:1])),
    )
    first = _NOT_ASCII.search(line)
    start = max(first.start() - _SAMPLE_CHARACTERS // 2, 0) if first else 0
    return f"line {number} reads {line[start : start + _SAMPLE_CHARACTERS].strip()!r}"
