"""Turns a JSON Schema into a grammar, and into a short sketch for the prompt.

llama-cpp-python's converter is not used: it drops numeric bounds, and falls back to any JSON.
"""

import json
from contextlib import suppress
from typing import Any

from tierline.wire.model import EngineError
from tierline_workers.llama import gbnf

Schema = dict[str, Any]

# Ignoring one of these could change the answer's whole shape, so the schema is refused instead.
_UNSUPPORTED = ("not", "if", "dependentSchemas", "$dynamicRef")
_TYPES = ["string", "number", "boolean", "null", "object", "array"]

_DATE = (
    r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|[1-9]\d(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)?"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-f]"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P(\d+[YMWD])+|P(\d+D)?T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)",
    "email": r"[\w+-]+(\.[\w+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": r"[a-z][a-z0-9+.-]*://[!#-;=?-~]+",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uuid4": f"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}",
}
# Half a surrogate pair is not text, so \uD800 to \uDFFF are left out.
_CHARACTER = r'[^"\\\x00-\x1F] | "\\" ["\\/bfnrt] | "\\u" [0-9a-ce-fA-CE-F] [0-9a-fA-F]{3}'
_QUOTE = gbnf.literal('"')


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _follow(root: Schema, reference: str) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        raise EngineError("unsupported", f"the schema refers to {reference}; put it under $defs")
    target: Any = root
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target


def _simplify(schema: Schema | bool) -> Schema:
    """The same schema, with fewer ways of saying one thing."""
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    rest = dict(schema)
    if len(rest.get("allOf", ())) == 1:
        return _simplify(rest.pop("allOf")[0] | rest)
    for keyword in ("allOf", *_UNSUPPORTED):
        if keyword in rest:
            raise EngineError(
                "unsupported",
                f"a local model cannot be held to `{keyword}` in a schema; "
                "simplify the type, or route the step to a remote tier",
            )
    if "const" in rest:
        return {"enum": [rest["const"]]}
    if "enum" in rest:
        return {"enum": rest["enum"]}
    for keyword in ("anyOf", "oneOf"):
        if keyword in rest:
            options = rest.pop(keyword)
            return {"anyOf": [rest | _simplify(option) for option in options]}
    if isinstance(rest.get("type"), list):
        return {"anyOf": [rest | {"type": name} for name in rest["type"]]}
    if "properties" in rest:
        rest.setdefault("type", "object")
    return rest


class SchemaGrammar:
    """Spells a schema's values as JSON on one line, with keys in the schema's order."""

    def __init__(self, rules: gbnf.Rules, root: Schema) -> None:
        self._rules = rules
        self._root = root
        self._recursive: dict[str, str] = {}

    def rule(self, schema: Schema | bool) -> str:
        schema = _simplify(schema)
        if "$ref" in schema:
            return self._named(schema["$ref"], _follow(self._root, schema["$ref"]))
        if "enum" in schema:
            return self._rules.either(gbnf.literal(to_json(value)) for value in schema["enum"])
        if "anyOf" in schema:
            return self._rules.either([self.rule(option) for option in schema["anyOf"]])
        match schema.get("type"):
            case None:
                return self._named("any", {"type": _TYPES})
            case "object":
                return self._rules.add(f'"{{" {self._members(schema)} "}}"')
            case "array":
                return self._rules.add(f'"[" {self._items(schema)} "]"')
            case "string":
                return self._rules.add(f"{_QUOTE} {self._characters(schema)} {_QUOTE}")
            case "integer" | "number" as name:
                return self._rules.either(gbnf.numbers(schema, whole=name == "integer"))
            case "boolean":
                return self._rules.either(['"true"', '"false"'])
            case "null":
                return self._rules.add('"null"')
            case name:
                raise EngineError("bad_request", f"the schema has an unknown type, {name!r}")

    def _named(self, key: str, schema: Schema | bool) -> str:
        if key not in self._recursive:
            self._recursive[key] = self._rules.reserve()
            self._rules.define(self._recursive[key], self.rule(schema))
        return self._recursive[key]

    def _members(self, schema: Schema) -> str:
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {name: others for name in required if name not in properties}
        if not properties and "properties" not in schema and others is not False:
            return self._mapping(schema, others)
        pairs = [
            (f"{gbnf.literal(to_json(name) + ': ')} {self.rule(value)}", name in required)
            for name, value in properties.items()
        ]
        later = [f'", " {pair}' if needed else f'(", " {pair})?' for pair, needed in pairs]
        # Only the first member has no comma, and any up to the first required one may be it.
        starts = []
        for index, (pair, needed) in enumerate(pairs):
            starts.append(" ".join([pair, *later[index + 1 :]]))
            if needed:
                return self._rules.either(starts)
        return self._rules.either([*starts, '""'])

    def _mapping(self, schema: Schema, values: Schema | bool) -> str:
        keys = {"type": "string"} | schema.get("propertyNames", {})
        for regex, matching in schema.get("patternProperties", {}).items():
            keys, values = keys | {"pattern": regex}, matching
        pair = f'{self.rule(keys)} ": " {self.rule(values)}'
        return self._list(pair, schema.get("minProperties", 0), schema.get("maxProperties"))

    def _items(self, schema: Schema) -> str:
        if "prefixItems" in schema:
            return ' ", " '.join(self.rule(item) for item in schema["prefixItems"])
        item = self.rule(schema.get("items", True))
        return self._list(item, schema.get("minItems", 0), schema.get("maxItems"))

    def _list(self, item: str, least: int, most: int | None) -> str:
        if most == 0:
            return ""
        more = self._rules.repeat(f'", " {item}', max(least - 1, 0), most and most - 1)
        return f"{item} {more}" if least else f"({item} {more})?"

    def _characters(self, schema: Schema) -> str:
        character = self._rules.add(_CHARACTER)
        regex = schema.get("pattern")
        if regex is None and schema.get("format") in _FORMATS:
            regex = f"^({_FORMATS[schema['format']]})$"
        if regex is not None:
            # It is still a string, and the caller's validation checks the rest.
            with suppress(gbnf.Inexpressible):
                return gbnf.pattern(self._rules, regex, any_character=character)
        return self._rules.repeat(character, schema.get("minLength", 0), schema.get("maxLength"))


def sketch(root: Schema, *, already_said: str = "") -> str:
    """The shape in few tokens: `{"id": string, "size": "S" | "L" | null}`.

    A list of labels is left out when `already_said` has them all.
    """

    def describe(schema: Schema | bool, inside: tuple[str, ...]) -> str:
        schema = _simplify(schema)
        if reference := schema.get("$ref"):
            if reference in inside:
                return "{...}"
            return describe(_follow(root, reference), (*inside, reference))
        if "enum" in schema:
            labels = schema["enum"]
            if len(labels) > 1 and all(isinstance(x, str) and x in already_said for x in labels):
                return "label"
            return " | ".join(map(to_json, labels))
        if "anyOf" in schema:
            return " | ".join(describe(option, inside) for option in schema["anyOf"])
        if "properties" in schema:
            members = [
                f"{to_json(name)}: {describe(value, inside)}{_note(value)}"
                for name, value in schema["properties"].items()
            ]
            return "{" + ", ".join(members) + "}"
        if "prefixItems" in schema:
            return "[" + ", ".join(describe(item, inside) for item in schema["prefixItems"]) + "]"
        if "items" in schema:
            return f"[{describe(schema['items'], inside)}, ...]"
        return str(schema.get("format") or schema.get("type", "any"))

    return describe(root, ("#",))


def _note(schema: Schema | bool) -> str:
    description = isinstance(schema, dict) and schema.get("description")
    return f" ({description})" if description else ""
