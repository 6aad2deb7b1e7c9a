"""A step's output type: the schema that a tier is given, and how its answer is read."""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError, create_model

from tierline.base.errors import ConfigError, one_line
from tierline.base.limits import load_json
from tierline.base.payloads import has_non_finite, with_defaults_fixed
from tierline.base.validation import describe
from tierline.steps.model_call import EMPTY, Verdict, off_schema
from tierline_policies.routing.reasons import Reason

_FENCE = "```"


class OutputType:
    def __init__(self, annotation: Any) -> None:
        self.schema: dict[str, Any] | None = None
        self._is_wrapped = False
        if annotation is str:
            return
        if isinstance(annotation, dict | list | set):
            raise ConfigError(
                f"output={annotation!r:.60} is not a type; use a Literal or a pydantic model"
            )
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.schema = self._adapter.json_schema()
        except PydanticUserError:
            raise ConfigError(
                f"output={annotation!r} has no JSON Schema; "
                "use str, a Literal, an enum or a pydantic model"
            ) from None
        # Providers take only an object with named properties at a schema's root.
        if "properties" not in self.schema:
            self._is_wrapped = True
            self.schema = create_model("Answer", value=(annotation, ...)).model_json_schema()
            self.schema["additionalProperties"] = False

    def parse(self, text: str) -> Any:
        """Raises ValidationError."""
        if self.schema is None:
            return text
        return self._adapter.validate_json(self._json_in(text))

    def verdict_on(self, text: str, check: Callable[[Any], object] | None) -> Verdict:
        if not text.strip():
            return EMPTY
        value, kept = text, None
        if self.schema:
            try:
                value, kept = read_json(self._json_in(text), self._adapter.validate_json)
            except ValueError as error:
                return off_schema(str(error))
            if kept and self._is_wrapped:
                kept = f'{{"value": {kept}}}'
        if check is None:
            return Verdict(text=kept)
        try:
            passed = _is_a_pass(check(value))
        except Exception as error:
            # An odd answer often breaks a check; the call is paid for either way.
            return Verdict(Reason.CHECK, f"its check raised {one_line(error)}", check_passed=False)
        if passed:
            return Verdict(check_passed=True, text=kept)
        return Verdict(Reason.CHECK, "it failed its check", check_passed=False, text=kept)

    def _json_in(self, text: str) -> str:
        text = text.strip()
        # Not by a pattern, which takes hours over a fence followed by thousands of blanks.
        if text.startswith(_FENCE) and text[len(_FENCE) :].endswith(_FENCE):
            text = text[len(_FENCE) : -len(_FENCE)].removeprefix("json").strip()
        return self._unwrap(text) if self._is_wrapped else text

    @staticmethod
    def _unwrap(text: str) -> str:
        """Servers that ignore schemas answer with the bare value, often without quotes."""
        try:
            written = json.loads(text, parse_float=str)
        except (ValueError, RecursionError):
            return json.dumps(text)
        if isinstance(written, dict) and list(written) == ["value"]:
            # Cut from the text, not written again, so that a number keeps every digit.
            return text[text.index(":") + 1 : text.rindex("}")]
        return text


def _is_a_pass(found: object) -> bool:
    """Truthiness, but for what is true whatever it holds. Raises TypeError."""
    if isinstance(found, Awaitable | Iterator | BaseException) or inspect.isroutine(found):
        raise TypeError(f"it gave a {type(found).__name__}, which is always true; return a bool")
    # As in `(False, "too short")` and `[is_kind, is_short]`.
    if isinstance(found, tuple | list) and any(item is False for item in found):
        return False
    return bool(found)


def read_json(text: str, parse: Callable[[str], Any]) -> tuple[Any, str | None]:
    """A model's JSON as parsed, and rewritten if it had defaults to fix. Raises ValueError."""
    written = None
    # pydantic words bad syntax itself, but would let such as NaN through.
    with suppress(json.JSONDecodeError):
        written = load_json(text)
    try:
        value = parse(text)
        fixed = with_defaults_fixed(written, value)
    except ValidationError as error:
        raise ValueError(describe(error)) from None
    except Exception as error:
        raise ValueError(f"a validator raised {one_line(error)}") from None
    if has_non_finite(value):
        raise ValueError("a number is not finite")
    return value, None if fixed == written else json.dumps(fixed)


def output_type(annotation: Any) -> OutputType:
    """Making a schema costs far more than a step's other work."""
    try:
        return _by_spelling(annotation, repr(annotation))
    except TypeError:
        return OutputType(annotation)


# Literals that differ only in order are equal, but their schemas and fingerprints are not.
@lru_cache(maxsize=512)
def _by_spelling(annotation: Any, spelling: str) -> OutputType:
    return OutputType(annotation)


def adapter_for_draft(draft: Any) -> TypeAdapter[Any]:
    """What a person's edit of `draft` must be."""
    try:
        return TypeAdapter(_type_of(draft))
    except PydanticUserError:
        return TypeAdapter(Any)


def _type_of(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(kinds := set(map(_type_of, value))) == 1:
        kind = kinds.pop()
        return list[kind] if isinstance(value, list) else tuple[kind, ...]  # type: ignore[valid-type]
    # A dict of plain values is a record, whose fields an edit may change in type.
    if isinstance(value, dict) and len(kinds := set(map(type, value.values()))) == 1:
        kind, key = kinds.pop(), type(next(iter(value)))
        return dict[key, kind if issubclass(kind, BaseModel) else Any]  # type: ignore[valid-type,misc]
    return Any if value is None else type(value)
