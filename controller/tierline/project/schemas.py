"""JSON Schemas of the two YAML files, for editors and CI."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from tierline.base.durations import to_seconds
from tierline.engines.registry import ConfigFile
from tierline_policies.routing.policy import Policy

_FILES: dict[str, tuple[type[BaseModel], str]] = {
    "config": (ConfigFile, "Tierline config"),
    "policy": (Policy, "Tierline policy"),
}
# Pydantic leaves its own words for a limit that is set on top of a validator.
_NOT_JSON_SCHEMA = ("gt", "ge", "lt", "le")


class _AsWritten(GenerateJsonSchema):
    """Describes what people write, which is more than the types that it is read into."""

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        if schema["function"]["function"] is not to_seconds:
            return super().function_before_schema(schema)
        with_unit = {"type": "string", "pattern": r"^\s*\d+(\.\d+)?\s*(ms|s|m|h|d)?\s*$"}
        return {"anyOf": [{"type": "number", "minimum": 0}, with_unit]}

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        described = super().generate_inner(schema)
        for word in _NOT_JSON_SCHEMA:
            described.pop(word, None)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(file: str) -> dict[str, Any]:
    model, title = _FILES[file]
    schema = model.model_json_schema(schema_generator=_AsWritten)
    return {"$schema": _AsWritten.schema_dialect} | schema | {"title": title}
