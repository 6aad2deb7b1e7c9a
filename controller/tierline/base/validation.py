"""Turns pydantic's errors into one line that a person can act on."""

from collections import ChainMap
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from tierline.base.errors import suggest
from tierline.base.secrets import hide

Location = Sequence[str | int]


def rounded(amount: Decimal) -> Decimal:
    """A computed float has noise in its last places, and Postgres refuses an extreme exponent."""
    return amount if -12 <= int(amount.as_tuple().exponent) <= 0 else round(amount, 12)


Minutes = Annotated[Decimal, Field(ge=0, le=10**6, allow_inf_nan=False), AfterValidator(rounded)]
Usd = Annotated[Decimal, Field(ge=0, lt=10**12, allow_inf_nan=False), AfterValidator(rounded)]
# Postgres text holds no NUL, and an index entry is at most about 2,700 bytes.
Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")]

_UNKNOWN_KEY = ("extra_forbidden", "invalid_key")


class Strict(BaseModel):
    """Refuses unknown keys, so that a typo is never silently ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


def dotted(location: Location) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part:.100}" for part in location)
    return "".join(parts).removeprefix(".")


def first_problem(error: ValidationError, root: object) -> tuple[Location, str]:
    """Its place and text. `root`, the type validated, lets a typo get a suggestion."""
    detail = _causes_first(error.errors())[0]
    # YAML reads `no`, `4711` and `2027-01-01` as other things than text.
    is_unquoted = detail["type"] == "string_type" and isinstance(
        detail["input"], int | float | date
    )
    return detail["loc"], _explain(detail, root) + ("; put it in quotes" if is_unquoted else "")


def describe(error: ValidationError, root: object = None) -> str:
    return describe_details(error.errors(), root)


def describe_details(details: Sequence[ErrorDetails], root: object) -> str:
    texts = [_explain(detail, root) for detail in _causes_first(details)[:3]]
    return "; ".join(texts) + (f" (and {len(details) - 3} more)" if len(details) > 3 else "")


def _causes_first(details: Sequence[ErrorDetails]) -> list[ErrorDetails]:
    """A misspelt key also leaves the right one missing."""
    return sorted(details, key=lambda detail: detail["type"] not in _UNKNOWN_KEY)


def _explain(detail: ErrorDetails, root: object) -> str:
    location: Location = detail["loc"]
    inside = f" in {dotted(location[:-1])}" if len(location) > 1 else ""
    if detail["type"] in _UNKNOWN_KEY:
        location = [*location[:-1], _shorten(str(location[-1]), 100)]
        return f"unknown key '{location[-1]}'{inside}; {_fix_for_key(location, root)}"
    if detail["type"] == "missing" and location:
        return f"'{location[-1]}' is missing{inside}; add it"
    if detail["type"] == "value_error":
        message = detail["msg"].removeprefix("Value error, ")
    else:
        expected = detail["msg"].replace("Input should", "should", 1)
        if detail["type"] in ("model_type", "model_attributes_type"):
            expected = "should be an object with named keys"
        message = _shorten(expected, 160)
        # What stands in place of a variable's name may be its secret.
        if not (location and str(location[-1]).endswith("_env")):
            written = str if isinstance(detail["input"], Decimal | date) else repr
            message += f", not {_shorten(written(detail['input']), 60)}"
    return f"{dotted(location)}: {message}" if location else message


def _fix_for_key(location: Location, root: object) -> str:
    # In YAML, `{usd: 1,500}` is `usd: 1` and a key 500.
    if str(location[-1]).replace(".", "", 1).isdigit():
        return "write numbers with no comma, as in 1500.25"
    known = _keys_at(root, location[:-1])
    return suggest(str(location[-1]), known) if known else "remove it"


def _shorten(text: str, limit: int) -> str:
    # First, since half a secret would no longer be recognised.
    text = hide(text[: limit + 1000])
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _keys_at(annotation: Any, location: Location) -> set[str]:
    fields = _fields_in(annotation)
    for part in location:
        # Parts that are not fields are list positions and mapping keys.
        if part in fields:
            fields = _fields_in(fields[str(part)].annotation)
    return {field.alias or name for name, field in fields.items()}


def _fields_in(annotation: Any) -> dict[str, FieldInfo]:
    """Of a model, or of every model in a container or a union."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation.model_fields
    return dict(ChainMap(*map(_fields_in, get_args(annotation))))


def schema_problem(value: Any, schema: dict[str, Any]) -> str | None:
    """For where only a type's JSON Schema is at hand. A schema that cannot be used passes all."""
    from jsonschema import Draft202012Validator
    from jsonschema.exceptions import best_match
    from referencing import Registry

    try:
        # An empty registry, so that a `$ref` to a URL is never fetched.
        error = best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(value))
    except Exception:
        return None
    if error is None:
        return None
    place = dotted(list(error.absolute_path))
    return _shorten(f"{place}: {error.message}" if place else error.message, 200)
