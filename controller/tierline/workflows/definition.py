"""`@workflow`: a function, with the version, caps and input type that its tasks get."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Annotated, Any, get_type_hints, overload

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)

from tierline.base.durations import Duration, Seconds
from tierline.base.errors import ConfigError, InvalidRequest, one_line
from tierline.base.payloads import with_defaults_fixed
from tierline.base.validation import Name, Strict, Usd, describe
from tierline.workflows.scope import current_scope
from tierline_policies.routing.quality import from_percent

Function = Callable[[Any, Any], Any]


class LatencyBudget(Strict):
    total: Seconds | None = None
    network: Seconds | None = None
    hops: NonNegativeInt | None = None
    first_token: Seconds | None = None
    hop: Seconds | None = None
    target: Annotated[float, BeforeValidator(from_percent), Field(gt=0, le=1)] = 0.95

    def columns(self) -> dict[str, float | None]:
        """As a task stores it."""
        if self == LatencyBudget(target=self.target):
            return {}
        return {
            "total_budget_ms": self.total and self.total * 1000,
            "network_budget_ms": self.network and self.network * 1000,
            "first_token_budget_ms": self.first_token and self.first_token * 1000,
            "single_hop_budget_ms": self.hop and self.hop * 1000,
            "hop_budget": self.hops,
            "latency_target": self.target,
        }


class _Options(Strict):
    name: Name
    version: int = Field(default=1, ge=0, lt=2**31)
    budget_usd: Usd | None = None
    latency_budget: LatencyBudget = LatencyBudget()
    data_class: Name | None = None
    resolved_after: Seconds | None = None


class Workflow:
    def __init__(self, function: Function, **options: Any) -> None:
        if not callable(function):
            raise ConfigError(f"@workflow takes its options by name; write name={function!r:.60}")
        functools.update_wrapper(self, function)
        self.function = function
        code = inspect.unwrap(function).__code__
        self.where = f"{code.co_filename}:{code.co_firstlineno}"
        given = {key: value for key, value in options.items() if value is not None}
        try:
            checked = _Options.model_validate({"name": function.__name__} | given)
        except ValidationError as error:
            raise ConfigError(f"@workflow: {describe(error, _Options)}") from None
        self.name = checked.name
        self.version = checked.version
        self.budget_usd = checked.budget_usd
        self.latency_budget = checked.latency_budget
        self.data_class = checked.data_class
        self.resolved_after_s = checked.resolved_after

        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise ConfigError(f"workflow '{self.name}' must be a plain `def` that returns")
        signature = inspect.signature(function)
        try:
            self._input_name = list(signature.bind(None, None).arguments)[-1]
        except TypeError:
            raise ConfigError(
                f"workflow '{self.name}' must take two arguments; write `(run: Run, input: Type)`"
            ) from None

    def __call__(self, run: Any, task_input: Any) -> Any:
        """Called from another workflow, its steps join the caller's task, budget and data class."""
        scope = current_scope.get()
        if scope and self.data_class and self.data_class not in scope.execution.data_classes:
            scope.fault(
                f"workflow '{self.name}' is for {self.data_class} data, and its caller is not; "
                f'add data_class="{self.data_class}" to the calling workflow'
            )
        return self.function(run, task_input)

    def accept_input(self, task_input: Any) -> Any:
        """The input as it is stored, once validated. Raises InvalidRequest."""
        return with_defaults_fixed(task_input, self.parse_input(task_input))

    def parse_input(self, task_input: Any) -> Any:
        try:
            return self.input_adapter.validate_json(json.dumps(task_input))
        except ValidationError as error:
            problem = describe(error, self._input_type)
        except Exception as error:
            problem = f"a validator raised {one_line(error)}"
        raise InvalidRequest(f"the input does not fit workflow '{self.name}': {problem}")

    # Resolved after the module has loaded, so that a workflow may name a class defined below it.
    @functools.cached_property
    def _input_type(self) -> Any:
        return get_type_hints(self.function, include_extras=True).get(self._input_name, Any)

    @functools.cached_property
    def input_adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._input_type)

    @functools.cached_property
    def input_schema(self) -> dict[str, Any]:
        try:
            return self.input_adapter.json_schema()
        except (NameError, PydanticUserError) as error:
            raise ConfigError(
                f"{self.where}: the input type of workflow '{self.name}' cannot be validated "
                f"({one_line(error):.100}); use a pydantic model, defined at the top level, or dict"
            ) from None


@overload
def workflow(function: Function, /) -> Workflow: ...
@overload
def workflow(
    *,
    name: str | None = None,
    version: int = 1,
    budget_usd: str | Decimal | float | None = None,
    latency_budget: Mapping[str, Duration] | None = None,
    data_class: str | None = None,
    resolved_after: Duration | None = None,
) -> Callable[[Function], Workflow]: ...
def workflow(function: Function | None = None, /, **options: Any) -> Any:
    """Declare a workflow: `def name(run: Run, input: Type) -> anything that JSON can hold`."""
    if function is None:
        return functools.partial(Workflow, **options)
    return Workflow(function, **options)
