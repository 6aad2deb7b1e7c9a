"""Keeps this process's keys and passwords out of the text that it logs, stores and shows."""

import json
import re
import threading
from typing import Any
from urllib.parse import quote, unquote

HIDDEN = "[secret]"
# A shorter secret may be part of an ordinary word, so it counts only where it stands alone.
_LONG = 12
# Ordinary text is full of these. Hiding them all would spoil messages, and give the secret away.
_COMMON = re.compile(
    r".{,5}|\d{6}|tierline|postgres(ql)?|password|secret|default|ollama"
    "|client|server|internal|producer|consumer",
    re.IGNORECASE,
)
_LABEL = r"""(?i:(?:pass(?:word|wd)?|pwd|key|token|secret)["']? ?[:=] ?["']?|bearer )"""
_PASSWORD_IN_URL = re.compile(r"(://[^\s/:@]*:)([^\s/]{1,300})(?=@)")
_PASSWORD_IN_QUERY = re.compile(r"[?&]password=([^&]+)")
# For a key that was pasted where no key belongs, and so was never read as one.
_SHAPED_AS_A_KEY = re.compile(
    r"\b(?:sk-|whsec_|gsk_|hf_|xai-|AIza)(?=[\w+/=-]{0,40}\d)[\w+/=-]{20,}"
)

_lock = threading.Lock()
_spellings: tuple[str, ...] = ()


def note_secret(secret: str | None) -> None:
    global _spellings
    if not (secret := (secret or "").strip()) or secret in _spellings:
        return
    escaped = (repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, "", errors="replace"))
    with _lock:
        # Longest first, in case one holds another.
        _spellings = tuple(sorted({*_spellings, secret, *escaped}, key=len, reverse=True))


def note_password_in(url: str) -> None:
    in_place = url.partition("://")[2].rpartition("@")[0].partition(":")[2]
    for password in (in_place, *_PASSWORD_IN_QUERY.findall(url)):
        note_secret(password)
        note_secret(unquote(password))


def hide(text: str) -> str:
    """For messages. It also hides what only looks like a secret."""
    text = _PASSWORD_IN_URL.sub(rf"\1{HIDDEN}", hide_known(text))
    return _SHAPED_AS_A_KEY.sub(HIDDEN, text)


def hide_known(text: str) -> str:
    """For data, which must otherwise stay as it is."""
    for spelling in _spellings:
        if spelling in text:
            text = hide_one(text, spelling)
    return text


def hide_one(text: str, secret: str, *, however_common: bool = False) -> str:
    if len(secret) >= _LONG:
        return text.replace(secret, HIDDEN)
    written = re.escape(secret)
    if _COMMON.fullmatch(secret) and not however_common:
        return re.sub(rf"({_LABEL}|:(?={written}@)){written}(?![^\W_])", rf"\1{HIDDEN}", text)
    return re.sub(rf"(?<![^\W_]){written}(?![^\W_])", HIDDEN, text)


def is_unmistakable(secret: str) -> bool:
    """Whether no text would hold it by chance, so that even a model's answer may lose it."""
    return len(secret) >= _LONG


def hide_within(value: Any) -> Any:
    """`hide_known`, on each string of a span's attributes or the like."""
    if isinstance(value, str):
        return hide_known(value)
    if isinstance(value, dict):
        return {name: hide_within(part) for name, part in value.items()}
    return [hide_within(part) for part in value] if isinstance(value, list | tuple) else value


def could_be_misread(url: str, delimiters: str) -> bool:
    """Whether part of a password may be taken for the host, the port or the path, and shown."""
    rest = url.partition("://")[2]
    authority = re.split(f"[{delimiters}]", rest)[0]
    # Past the host, an `@` belongs only in the value of an option.
    if authority and "@" in re.sub(r"\?\w+=.*", "", rest[len(authority) :]):
        return True
    hosts = authority.rpartition("@")[2].partition("?")[0].split(",")
    return not all(re.fullmatch(r"(\[.*\]|[^:]*)(:\d*)?", host) for host in hosts)
