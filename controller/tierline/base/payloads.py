"""JSON payloads and their fingerprints."""

import hashlib
import json
import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

MAX_PAYLOAD_BYTES = 128 * 2**20


def to_json_value(value: Any) -> Any:
    """Raises ValueError for what JSON cannot hold."""
    plain = to_jsonable_python(value, by_alias=True)
    if len(json.dumps(plain, allow_nan=False)) > MAX_PAYLOAD_BYTES:
        raise ValueError(f"it is over {MAX_PAYLOAD_BYTES >> 20} MiB as JSON")
    return plain


def fingerprint(value: Any) -> str:
    """The same in every process, for any value that `to_json_value` takes."""
    return hashlib.sha256(_canonical(value).encode()).hexdigest()[:32]


def _canonical(value: Any) -> str:
    return json.dumps(to_jsonable_python(_with_sets_sorted(value), fallback=str), sort_keys=True)


def _with_sets_sorted(value: Any) -> Any:
    """A set's order changes from process to process."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, BaseModel):
        value = value.model_dump()
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, value))
    if isinstance(value, dict):
        return {key: _with_sets_sorted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_sets_sorted(item) for item in value]
    return value


def refuse_iterators(value: Any) -> None:
    """Writing one down would use it up. Raises ValueError."""
    if any(isinstance(part, Iterator) for part in _parts(value)):
        raise ValueError("an iterator can be read only once; make it a list")


def refuse_hidden_fields(value: Any) -> None:
    """What pydantic leaves out of JSON would silently be missing afterwards. Raises ValueError."""
    for part in _parts(value):
        if isinstance(part, SecretStr | SecretBytes | Secret):
            raise ValueError("a secret would be stored as asterisks")
        if isinstance(part, BaseModel):
            for name, field in type(part).model_fields.items():
                if field.exclude and name in part.model_fields_set:
                    raise ValueError(f"the excluded field '{name}' would be lost")


def has_non_finite(value: Any) -> bool:
    """pydantic reads the string "NaN" as a float, which JSON then cannot hold."""
    return any(isinstance(part, float) and not math.isfinite(part) for part in _parts(value))


def _parts(value: Any) -> Iterator[Any]:
    waiting, seen = [value], set()
    while waiting:
        part = waiting.pop()
        yield part
        fields = vars(part) if isinstance(part, BaseModel) else part
        if isinstance(fields, dict | list | tuple) and id(fields) not in seen:
            seen.add(id(fields))
            waiting += fields.values() if isinstance(fields, dict) else fields


def with_defaults_fixed(written: Any, parsed: Any) -> Any:
    """`written` plus what default factories gave `parsed`: a new time or id would break replay."""
    if (
        isinstance(written, list)
        and isinstance(parsed, list | tuple)
        and len(written) == len(parsed)
    ):
        return list(map(with_defaults_fixed, written, parsed))
    if not isinstance(written, dict):
        return written
    if isinstance(parsed, dict):
        return {key: with_defaults_fixed(item, parsed.get(key)) for key, item in written.items()}
    fixed = dict(written)
    if isinstance(parsed, BaseModel):
        for name, field in type(parsed).model_fields.items():
            key = field.validation_alias if isinstance(field.validation_alias, str) else name
            if key in written:
                fixed[key] = with_defaults_fixed(written[key], getattr(parsed, name))
            elif (
                field.default_factory not in (None, list, dict, set)
                and name not in parsed.model_fields_set
            ):
                fixed[key] = to_json_value(getattr(parsed, name))
    return fixed
