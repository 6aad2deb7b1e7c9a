"""Makes answers and labels comparable, and finds a step's fixed set of choices."""

import itertools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

MOST_CHOICES = 1000
_FENCED = re.compile(r"```(?:json)?+(.*)```", re.DOTALL)


def comparable(answer: Any, compare: str | None = None) -> str:
    """Equal for a model's text and a label that say the same, whatever their case or wrapping.

    With `compare`, only its last match counts. A text without a match counts whole, so that a
    label may be the bare value.
    """
    return unwrapped(answer, compare).casefold()


def unwrapped(answer: Any, compare: str | None = None) -> str:
    """The part that is compared, in its own case."""
    value = _parsed(answer) if isinstance(answer, str) else answer
    if isinstance(value, dict) and len(value) == 1:
        [value] = value.values()
        value = _parsed(value) if isinstance(value, str) else value
    text = (
        value if isinstance(value, str) else json.dumps(_with_whole_numbers(value), sort_keys=True)
    )
    if compare and (found := re.findall(compare, text)):
        return unwrapped(found[-1])
    return " ".join(text.split())


def _parsed(text: str) -> Any:
    fenced = _FENCED.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1].strip() if fenced else text)
    except (ValueError, RecursionError):
        return text
    # As text, 3.1 and 3.10 are two versions.
    return text if isinstance(value, float) and not value.is_integer() else value


def _with_whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_whole_numbers(part) for key, part in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class Choice:
    text: str
    """The answer, as a model would write it."""
    words: str
    """Its name, as an example of itself."""


def choices_in(schema: dict[str, Any] | None) -> dict[str, Choice]:
    """Every answer that an output schema allows, by its comparable form; none if it is open."""
    fields = (schema or {}).get("properties", {})
    options = [_options(field, (schema or {}).get("$defs", {})) for field in fields.values()]
    if not fields or not 0 < (count := math.prod(map(len, options))) <= MOST_CHOICES:
        return {}
    choices = {}
    for values in itertools.product(*options):
        answer = dict(zip(fields, values, strict=True))
        words = " ".join(_words(value) for value in values if isinstance(value, str))
        choices[comparable(answer)] = Choice(json.dumps(answer), words)
    # Choices that differ only in case could not be told apart in a label.
    return choices if len(choices) == count else {}


def with_defaults(text: str, schema: dict[str, Any]) -> str:
    """A model's answer, with the fields that it was free to leave out."""
    fields = schema.get("properties", {}).items()
    defaults = {name: field["default"] for name, field in fields if "default" in field}
    answer = _parsed(text)
    return json.dumps(defaults | answer) if defaults and isinstance(answer, dict) else text


def _options(field: Any, definitions: dict[str, Any]) -> list[Any]:
    if isinstance(field, dict) and "$ref" in field:
        field = definitions.get(field["$ref"].rpartition("/")[2])
        # A type that refers to itself has no end.
        definitions = {}
    if not isinstance(field, dict):
        return []
    if "anyOf" in field:
        parts = [_options(part, definitions) for part in field["anyOf"]]
        return [value for part in parts for value in part] if all(parts) else []
    if "const" in field:
        return [field["const"]]
    by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return list(field.get("enum") or by_type.get(str(field.get("type")), []))


def _words(name: str) -> str:
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_./-]", " ", name).split()).lower()
