"""Tools: functions whose calls are journalled steps."""

import functools
import inspect
import types
from collections.abc import Callable, Coroutine
from decimal import Decimal
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, get_type_hints, overload

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic_core import to_json

from tierline.base.durations import Duration, Seconds
from tierline.base.errors import ConfigError, one_line
from tierline.base.payloads import refuse_hidden_fields, to_json_value
from tierline.base.stray_calls import refuse_in_eval
from tierline.base.validation import Name, Strict, Usd, describe
from tierline.wire.model import ToolSpec

P = ParamSpec("P")
R = TypeVar("R")
Arguments = inspect.BoundArguments


class _Options(Strict):
    cost_usd: Usd | None = None
    max_cost_usd: Usd | None = None
    timeout: Seconds | None = None
    retries: int = Field(default=0, ge=0, le=20)
    retry_delay: Seconds = 0.5
    remote: bool = False
    region: Name | None = None
    safe_in_evals: bool = False


class Tool(Generic[P, R]):
    def __init__(self, function: Callable[P, Any], **options: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._declared: Any = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(self._declared, "__name__", type(function).__name__)
        try:
            self.signature = inspect.signature(function)
        except ValueError:
            # Some builtins, such as time.time, have none.
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        try:
            self.options = _Options.model_validate(options)
        except ValidationError as error:
            raise ConfigError(f"tool '{self.name}': {describe(error, _Options)}") from None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        self.refuse_in_eval()
        return self.function(*args, **kwargs)

    def refuse_in_eval(self) -> None:
        """For a call that is no step. Raises ToolError."""
        if not self.options.safe_in_evals:
            refuse_in_eval(
                f"an eval does not run tool '{self.name}', which a case called as a plain "
                "function, or on another thread or process; use `run.call`, or declare it with "
                "`@tool(safe_in_evals=True)`"
            )

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[Any, R]":
        """On a method, binds it."""
        if instance is None:
            return self
        return Tool(types.MethodType(self.function, instance), **dict(self.options))

    def check_types(self) -> None:
        """Before the call, since afterwards it has acted. Raises ConfigError."""
        try:
            _ = self._result_type
        except PydanticUserError:
            raise ConfigError(
                f"JSON cannot hold what tool '{self.name}' is declared to return; "
                "return plain data or a pydantic model"
            ) from None

    @property
    def is_remote(self) -> bool:
        return self.options.remote or self.options.region is not None

    def dump_result(self, result: Any) -> Any:
        """The result as JSON, once it is sure that a replay can read it back."""
        try:
            refuse_hidden_fields(result)
            dumped = to_json_value(result)
            self.load_result(dumped)
        except ValidationError as error:
            raise TypeError(f"its result does not fit its return type: {describe(error)}") from None
        except ValueError as error:
            raise TypeError(
                f"JSON cannot hold its result ({error}); return plain data or a pydantic model"
            ) from None
        return dumped

    def load_result(self, dumped: Any) -> R:
        return cast(R, self._result_type.validate_json(to_json(dumped), by_name=True))

    def parse_arguments(self, written: str) -> dict[str, Any]:
        """Validate a model's arguments. Raises ValidationError."""
        parsed = self._arguments_model.model_validate_json(written.strip() or "{}")
        return {
            field.alias: getattr(parsed, name)
            for name, field in self._arguments_model.model_fields.items()
            if name in parsed.model_fields_set and field.alias
        }

    @functools.cached_property
    def spec(self) -> ToolSpec:
        parameters = self._arguments_model.model_json_schema()
        parameters.pop("title", None)
        return ToolSpec(
            name=self.name, description=inspect.getdoc(self._declared) or "", parameters=parameters
        )

    # Types resolve on first use, so that a tool may name a class that is defined below it.
    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        try:
            is_object = not hasattr(self._declared, "__name__")
            return get_type_hints(
                type(self._declared).__call__ if is_object else self._declared, include_extras=True
            )
        except (NameError, TypeError) as error:
            raise ConfigError(
                f"tool '{self.name}': its annotations cannot be read ({one_line(error)}); "
                "define their types at the top level of the module"
            ) from None

    @functools.cached_property
    def _result_type(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._hints.get("return", Any))

    @functools.cached_property
    def _arguments_model(self) -> type[BaseModel]:
        fields: dict[str, Any] = {}
        # What a partial has fixed, such as a tenant, is not the model's to see or to change.
        fixed = self.function.keywords if isinstance(self.function, functools.partial) else {}
        for index, (name, parameter) in enumerate(self.signature.parameters.items()):
            if name in fixed:
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ConfigError(
                    f"tool '{self.name}': a model cannot fill `{parameter}`; use named parameters"
                )
            default = ... if parameter.default is parameter.empty else parameter.default
            # By alias, so that a parameter may be called `json` or `schema`.
            fields[f"field_{index}"] = (self._hints.get(name, Any), Field(default, alias=name))
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Tool[P, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(function: Callable[P, Coroutine[Any, Any, R]], /) -> Tool[P, R]: ...
@overload
def tool(function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *,
    cost_usd: str | Decimal | float | None = None,
    max_cost_usd: str | Decimal | float | None = None,
    timeout: Duration | None = None,
    retries: int = 0,
    retry_delay: Duration = 0.5,
    remote: bool = False,
    region: str | None = None,
    safe_in_evals: bool = False,
) -> _Decorator: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Give a function, plain or async, a fee, a timeout, retries or a region."""
    if function is None:
        return functools.partial(Tool, **options)
    if not callable(function):
        raise ConfigError("@tool takes its options by name, as in @tool(cost_usd=0.01)")
    return Tool(function, **options)


def as_tool(function: Callable[P, Any]) -> Tool[P, Any]:
    if isinstance(function, Tool):
        return function
    # `as_step` keeps the tool that it wraps, with its options.
    wrapped = getattr(function, "tierline_tool", None)
    if not isinstance(wrapped, Tool):
        return Tool(function)
    return wrapped.__get__(getattr(function, "__self__", None))
