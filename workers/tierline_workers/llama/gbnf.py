"""Pieces of GBNF, llama.cpp's grammar notation: literals, counts, number ranges and patterns."""

import importlib
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from tierline.wire.model import EngineError

# llama.cpp unrolls a counted repeat, and refuses one that unrolls too far.
_MAX_REPEAT = 1000
# An open range must end somewhere; this holds every 64-bit integer.
_LARGEST = 10**20 - 1
_MIN_DECIMAL_PLACES = 6

# The standard library's own parser, so that a pattern means here what it means to `re`.
_regex_parser: Any = importlib.import_module("re._parser")

_Ranges = list[tuple[int, int]]
_CATEGORIES: dict[str, _Ranges] = {
    "DIGIT": [(0x30, 0x39)],
    "SPACE": [(0x09, 0x0D), (0x20, 0x20)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
}
_NOT_RAW_IN_JSON: _Ranges = [(0x00, 0x1F), (0x22, 0x22), (0x5C, 0x5C), (0xD800, 0xDFFF)]
_JSON_ESCAPES = {0x09: r"\t", 0x0A: r"\n", 0x0D: r"\r", 0x22: r"\"", 0x5C: "\\\\"}


class Inexpressible(Exception):
    """A pattern needs more than a grammar can say, such as a look-ahead."""


class Rules:
    """A grammar in the making. Equal expressions share one rule."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def reserve(self) -> str:
        """A name to `define` later, for a rule that refers to itself."""
        name = f"r{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def add(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.reserve()
            self.define(self._names[body], body)
        return self._names[body]

    def either(self, options: Iterable[str]) -> str:
        if not (unique := list(dict.fromkeys(options))):
            raise EngineError("bad_request", "part of the schema allows no value; loosen it")
        return self.add(" | ".join(unique))

    def repeat(self, body: str, least: int, most: int | None) -> str:
        # llama.cpp prints a grammar that it cannot parse, whatever its log settings.
        if any(type(count) is not int or count < 0 for count in (least, most or 0)):
            raise ValueError("a length must be a whole number, 0 or more")
        if most is not None and most < least:
            raise EngineError("bad_request", "the schema has a minimum above its maximum; fix it")
        if least > _MAX_REPEAT:
            raise EngineError(
                "unsupported", f"the schema asks for over {_MAX_REPEAT} items or characters"
            )
        if most is not None and not most:
            return '""'
        limit = "" if most is None or most > _MAX_REPEAT else most
        return f"{self.add(body)}{{{least},{limit}}}"

    def text(self, root: str) -> str:
        return "".join(
            f"{name} ::= {body}\n" for name, body in {"root": root, **self._bodies}.items()
        )


def literal(text: str) -> str:
    return '"' + re.sub(r"[^ !#-\[\]-~]", lambda match: _escape(ord(match[0])), text) + '"'


def _escape(code_point: int) -> str:
    return f"\\U{code_point:08X}"


def numbers(schema: dict[str, Any], *, whole: bool) -> Iterator[str]:
    """Alternatives that together spell the numbers within the schema's bounds."""
    bounds = {
        key: Decimal(str(schema[key]))
        for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
        if key in schema
    }
    if not bounds:
        yield '"-"? ("0" | [1-9] [0-9]{0,19})' + ("" if whole else ' ("." [0-9]{1,15})?')
        return
    # One place more than any bound has, so that even a narrow open range holds a number.
    finest = max(1 - int(bound.as_tuple().exponent) for bound in bounds.values())
    for places in range(1 if whole else min(max(finest, _MIN_DECIMAL_PLACES), 20) + 1):
        low, high = -_LARGEST * 10**places, _LARGEST * 10**places
        for key, bound in bounds.items():
            scaled = Fraction(bound) * 10**places
            if key.endswith("inimum"):
                low = max(low, math.ceil(scaled) if key == "minimum" else math.floor(scaled) + 1)
            else:
                high = min(high, math.floor(scaled) if key == "maximum" else math.ceil(scaled) - 1)
        yield from _unsigned(max(low, 0), high, places)
        yield from (f'"-" {digits}' for digits in _unsigned(max(-high, 1), -low, places))


def _unsigned(low: int, high: int, places: int) -> Iterator[str]:
    """Covers low..high with aligned blocks such as 3[0-6][0-9], a point before `places` digits."""
    while low <= high:
        free = 0
        while low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            if low == 0 and free == places:
                break  # a wider block would have leading zeros
            free += 1
        *fixed, first = list(str(low // 10**free).zfill(places + 1 - free))
        last = min(9, int(first) + (high - low + 1) // 10**free - 1)
        digits = [f'"{digit}"' for digit in fixed] + [f"[{first}-{last}]"] + ["[0-9]"] * free
        if places:
            digits.insert(-places, '"."')
        yield " ".join(digits)
        low += (last - int(first) + 1) * 10**free


def pattern(rules: Rules, regex: str, *, any_character: str) -> str:
    """The inside of a JSON string in which `regex` finds a match. Raises Inexpressible."""
    try:
        parsed = _regex_parser.parse(regex)
    except re.error as error:
        raise Inexpressible(regex) from error
    if parsed.state.flags & re.IGNORECASE:
        raise Inexpressible(regex)
    starts, ends = (re.search(anchor, regex) for anchor in (r"^\(?(\^|\\A)", r"(\$|\\Z)\)?$"))
    anything = f"{any_character}*"
    return " ".join(
        ["" if starts else anything, _sequence(rules, parsed), "" if ends else anything]
    )


def _sequence(rules: Rules, nodes: Any) -> str:
    return " ".join(_node(rules, str(kind), value) for kind, value in nodes) or '""'


def _node(rules: Rules, kind: str, value: Any) -> str:
    match kind:
        case "AT" if "BOUNDARY" not in str(value):
            return '""'
        case "LITERAL":
            return _characters(rules, [(value, value)])
        case "NOT_LITERAL":
            return _characters(rules, _complement([(value, value)]))
        case "ANY":
            return _characters(rules, _complement([(0x0A, 0x0A)]))
        case "IN":
            return _characters(rules, _class_ranges(value))
        case "BRANCH":
            return rules.either([_sequence(rules, branch) for branch in value[1]])
        case "SUBPATTERN":
            return _sequence(rules, value[3])
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, body = value
            # Repeating what may be empty is left recursion, which llama.cpp cannot run.
            if most <= 1 or body.getwidth()[0] > 0:
                return rules.repeat(_sequence(rules, body), int(least), int(most))
    raise Inexpressible(kind)


def _class_ranges(members: list[tuple[Any, Any]]) -> _Ranges:
    ranges: _Ranges = []
    for kind, value in members:
        if str(kind) == "LITERAL":
            ranges.append((value, value))
        elif str(kind) == "RANGE":
            ranges.append(value)
        elif str(kind) == "CATEGORY":
            category = _CATEGORIES[str(value).rpartition("_")[2]]
            ranges += _complement(category) if "_NOT_" in str(value) else category
    return _complement(ranges) if str(members[0][0]) == "NEGATE" else ranges


def _complement(ranges: _Ranges) -> _Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (0x110000, 0x110000)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def _characters(rules: Rules, ranges: _Ranges) -> str:
    options = [
        literal(escape)
        for code_point, escape in _JSON_ESCAPES.items()
        if any(low <= code_point <= high for low, high in ranges)
    ]
    if raw := _complement(_complement(ranges) + _NOT_RAW_IN_JSON):
        options.append("[" + "".join(f"{_escape(low)}-{_escape(high)}" for low, high in raw) + "]")
    if not options:
        raise Inexpressible("an empty character class")
    return rules.either(options)
