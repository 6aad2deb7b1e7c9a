"""Turns a table's cell, which is always text, into what a field's JSON Schema asks for."""

import json
import math
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from tierline.tables.json_rows import parse_json
from tierline.tables.numbers import without_dollars
from tierline.tables.rows import check_cell
from tierline.tables.spelling import Spelling

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?")


def resolve(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    while "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    return schema


@dataclass(frozen=True)
class FieldType:
    kinds: frozenset[str]
    """JSON Schema's types, with `date` and `choice` for the strings that are not free text."""
    choices: tuple[str, ...]

    @classmethod
    def of(cls, schema: dict[str, Any], root: dict[str, Any]) -> "FieldType":
        schema = resolve(schema, root)
        parts = [resolve(part, root) for part in schema.get("anyOf", schema.get("oneOf", [schema]))]
        choices = tuple(choice for part in parts for choice in _choices_of(part))
        return cls(frozenset(map(_kind_of, parts)), choices)

    def read(self, cell: str, spelling: Spelling) -> Any:
        """Raises ValueError where a value could be misread; the rest is for validation."""
        check_cell(cell)
        trimmed = cell.strip()
        kinds = self.kinds - {"null"}
        if choice := self._choice_for(trimmed):
            return choice
        if kinds & {"array", "object"} and (
            trimmed.startswith(("[", "{")) or kinds <= {"array", "object"}
        ):
            return _read_json(trimmed, '["a", "b"]' if "array" in kinds else '{"a": 1}')
        if kinds == {"date"}:
            return spelling.moment(cell).isoformat()
        if "boolean" in kinds and "string" not in kinds and trimmed.casefold() in _BOOLEANS:
            return _BOOLEANS[trimmed.casefold()]
        if kinds & {"integer", "number"}:
            number = spelling.number(without_dollars(cell))
            if _NUMBER.fullmatch(number):
                return self._typed_number(number)
            if kinds <= {"integer", "number"}:
                raise ValueError(f"'{trimmed:.60}' is not a number; write it as 1234.5")
            return trimmed
        return cell if "string" in kinds else trimmed

    def _choice_for(self, written: str) -> str | None:
        if written in self.choices:
            return written
        alike = [choice for choice in self.choices if _loosely(choice) == _loosely(written)]
        return alike[0] if len(alike) == 1 else None

    def _typed_number(self, number: str) -> int | float | str:
        if "integer" in self.kinds and re.fullmatch(r"-?[1-9][0-9]{0,99}|0", number):
            return int(number)
        # A Decimal also takes a string, which keeps every digit.
        if "number" in self.kinds and "string" not in self.kinds:
            if not math.isfinite(float(number)):
                raise ValueError(f"'{number:.60}' is too large; write a smaller number")
            return float(number)
        return number


def _choices_of(schema: dict[str, Any]) -> list[str]:
    return [c for c in schema.get("enum", [schema.get("const")]) if isinstance(c, str)]


def _kind_of(schema: dict[str, Any]) -> str:
    if schema.get("format") in ("date", "date-time"):
        return "date"
    return "choice" if _choices_of(schema) else str(schema.get("type", "string"))


def _loosely(choice: str) -> str:
    """`In progress` is `in_progress`, but `A-` is not `A`, nor `-1` `1`."""
    folded = unicodedata.normalize("NFKC", choice).casefold().removesuffix(".")
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])", "", folded)


def _read_json(written: str, example: str) -> Any:
    try:
        return parse_json(written)
    except json.JSONDecodeError:
        raise ValueError(f"'{written:.60}' is not JSON; write it as {example}") from None
