"""The fixed limits on JSON from users and models."""

import json
import math
import re
from itertools import accumulate
from typing import Any

MAX_BODY_BYTES = 16 * 2**20
# pydantic stops at 200, and Python's own recursion not far beyond.
MAX_DEPTH = 100
# Parsed, a value of two bytes can take a hundred.
MAX_VALUES = 1_000_000
# More than any float has, and few enough for an id to fit in an index.
MAX_DIGITS = 400

_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_BRACKET = re.compile(r"[][{}]")
_LONG_NUMBER = re.compile(rf"(?<![0-9])[0-9]{{{MAX_DIGITS + 1}}}")


def count_values(text: str) -> int:
    """At least as many as the JSON has inside it, without parsing it."""
    return sum(map(text.count, "[{,"))


def shape_problem(text: str) -> str | None:
    """Which limit this JSON is past, as `cause; fix`, found without building its values."""
    if count_values(text) <= MAX_DEPTH and not _LONG_NUMBER.search(text):
        return None
    # A sound text within the limit has two strings a value at most.
    bare = _STRING.sub("", text, count=2 * MAX_VALUES + 2)
    if count_values(bare) > MAX_VALUES or '"' in bare:
        return f"has over {MAX_VALUES:,} values; split it, or send a reference to it"
    steps = (1 if bracket[0] in "[{" else -1 for bracket in _BRACKET.finditer(bare))
    if any(depth > MAX_DEPTH for depth in accumulate(steps)):
        return f"is nested over {MAX_DEPTH} levels deep; flatten it"
    if _LONG_NUMBER.search(bare):
        return f"has a number of over {MAX_DIGITS} digits; write it as a string"
    return None


def load_json(text: str) -> Any:
    """Raises ValueError, also past a limit and for a number that is not finite."""
    if problem := shape_problem(text):
        raise ValueError(f"it {problem.partition(';')[0]}")
    return _decode(text)


def _finite(written: str) -> float:
    if not math.isfinite(number := float(written)):
        raise ValueError(f"{written:.40} is not a finite number")
    return number


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode
