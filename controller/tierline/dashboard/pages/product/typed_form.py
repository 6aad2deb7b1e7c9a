"""A form for a value of some JSON Schema, and the value back from what was posted."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from tierline.base.errors import InvalidRequest
from tierline.base.text import storable
from tierline.base.validation import describe, schema_problem
from tierline.dashboard.words import as_text

Model = TypeVar("Model", bound=BaseModel)
Schema = Mapping[str, Any]
Kind = Literal["choice", "text", "number", "json"]

_MOST_FIELDS = 40
_WHOLE = "value"
_NOTHING: Any = object()


@dataclass(frozen=True)
class Field:
    name: str
    title: str
    kind: Kind
    start: Any
    choices: dict[str, str] = field(default_factory=dict)
    """What each posts, and what it is called."""
    may_be_null: bool = False
    is_required: bool = True
    hint: str = ""

    @property
    def text(self) -> str:
        """As a browser would post it back untouched."""
        if self.start is _NOTHING or (self.start is None and self.kind in ("text", "number")):
            return ""
        if self.kind == "choice":
            return json.dumps(self.start)
        as_json = json.dumps(self.start, indent=2, ensure_ascii=False)
        text = self.start if self.kind == "text" else as_json
        return storable(text).replace("\r\n", "\n").replace("\r", "\n")

    def read(self, posted: str) -> Any:
        if posted == self.text and self.start is not _NOTHING:
            return self.start
        if not posted.strip():
            if not self.is_required:
                return _NOTHING
            if self.may_be_null and self.kind != "choice":
                return None
            if self.kind == "text" and isinstance(self.start, str) and self.name != _WHOLE:
                return ""
            verb = "choose one" if self.kind == "choice" else "fill it in"
            raise InvalidRequest(f"'{self.title}' is blank; {verb}")
        if self.kind == "text":
            return posted
        try:
            return json.loads(posted)
        except (ValueError, RecursionError) as error:
            problem = f"is not JSON ({error}); mend it"
            if self.kind == "number":
                problem = "is not a number; write it as 1500.25"
            raise InvalidRequest(f"'{self.title}' {problem}") from None


@dataclass(frozen=True)
class TypedForm:
    fields: list[Field]
    keys: list[str] | None
    """Of an object that has a field for each. None if one field holds the whole value."""
    start: Any

    def read(self, posted: Mapping[str, str]) -> Any:
        values = [own.read(posted.get(own.name, "")) for own in self.fields]
        if self.keys is None:
            return values[0]
        start = self.start if isinstance(self.start, dict) else {}
        merged = start | dict(zip(self.keys, values, strict=True))
        return {key: value for key, value in merged.items() if value is not _NOTHING}


def typed_form(schema: Schema, title: str, start: Any = _NOTHING) -> TypedForm:
    definitions = schema.get("$defs", {})
    [root, *others] = _alternatives(schema, definitions)
    properties = root.get("properties")
    if not properties and isinstance(start, dict):
        properties = dict.fromkeys(start, root.get("additionalProperties"))
    if others or not properties or len(properties) > _MOST_FIELDS:
        return TypedForm([_field(_WHOLE, title, schema, definitions, start, True)], None, start)
    known = start if isinstance(start, dict) else {}
    fields = [
        _field(
            f"value-{number}",
            title if [*properties] == ["value"] else key.replace("_", " ").capitalize(),
            part,
            definitions,
            known.get(key, _NOTHING),
            key in known or key in root.get("required", ()),
        )
        for number, (key, part) in enumerate(properties.items())
    ]
    return TypedForm(fields, list(properties), start)


def label_form(request: Mapping[str, Any] | None) -> TypedForm:
    """Always blank, so that it suggests no answer."""
    return typed_form((request or {}).get("output_schema") or {}, "The right answer")


def read_label(request: Mapping[str, Any] | None, posted: Mapping[str, str]) -> Any:
    label = label_form(request).read(posted)
    if not (schema := (request or {}).get("output_schema")):
        return label
    if problem := schema_problem(label, schema):
        raise InvalidRequest(f"the step could not give that answer ({problem}); mend it")
    if not isinstance(label, dict):
        return label
    # Answers are compared with their defaults filled in.
    parts = schema.get("properties", {}).items()
    label = {name: part["default"] for name, part in parts if "default" in part} | label
    # A bare null would be no label at all.
    return label["value"] if [*label] == ["value"] and label["value"] is not None else label


def checked(model: type[Model], **fields: Any) -> Model:
    """From a form's or a query's fields. A blank one is left out."""
    try:
        return model(**{name: value for name, value in fields.items() if value not in ("", None)})
    except ValidationError as error:
        raise InvalidRequest(describe(error, model)) from None


def _field(
    name: str, title: str, schema: Any, definitions: Schema, start: Any, is_required: bool
) -> Field:
    parts = _alternatives(schema, definitions)
    types = {str(part.get("type")) for part in parts if "type" in part}
    options = [_options(part) for part in parts]
    kind: Kind = "json"
    choices = {}
    if all(options) or (not types and isinstance(start, bool)):
        kind = "choice"
        values = [value for part in options for value in part] or [True, False]
        choices = {json.dumps(value): _called(value) for value in values}
    elif types <= {"integer", "number", "null"} and (types or isinstance(start, int | float)):
        kind = "number"
    elif (not types or "string" in types) and (start in (_NOTHING, None) or isinstance(start, str)):
        kind = "text"
    hint = schema.get("description", "") if isinstance(schema, dict) else ""
    if kind == "json":
        hint = f"{hint} As JSON{': ' if types else ''}{' or '.join(sorted(types))}.".strip()
    elif written_as := parts[0].get("format"):
        hint = f"{hint} Format: {written_as}.".strip()
    return Field(name, title, kind, start, choices, "null" in types, is_required, hint)


def _alternatives(schema: Any, definitions: Schema) -> list[Schema]:
    if isinstance(schema, dict) and "$ref" in schema:
        schema = definitions.get(schema["$ref"].rpartition("/")[2])
        # A type that refers to itself has no end.
        definitions = {}
    if not isinstance(schema, dict):
        return [{}]
    parts = schema.get("anyOf") or schema.get("oneOf") or []
    return [leaf for part in parts for leaf in _alternatives(part, definitions)] or [schema]


def _options(schema: Schema) -> list[Any]:
    by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    if "const" in schema:
        return [schema["const"]]
    return list(schema.get("enum") or by_type.get(str(schema.get("type")), []))


def _called(value: Any) -> str:
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return "Nothing" if value is None else as_text(value)
