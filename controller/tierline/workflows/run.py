"""`Run`: what a workflow is handed, and makes every step through."""

import inspect
from collections.abc import Callable, Coroutine, Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload
from uuid import UUID, uuid4

from pydantic import TypeAdapter, ValidationError

from tierline.base.durations import Duration, to_seconds
from tierline.base.validation import Minutes, Usd
from tierline.steps.model_call import ModelCall
from tierline.steps.model_step import run_model_step
from tierline.steps.tool import Tool, as_tool
from tierline.steps.tool_step import ToolStep
from tierline.steps.wait_step import Question, run_sleep_step, run_value_step, run_wait_step
from tierline.wire.model import ModelRequest
from tierline.workflows.agent import run_agent
from tierline.workflows.fan_out import run_map
from tierline.workflows.output import adapter_for_draft, output_type
from tierline.workflows.prompt import Prompt, to_messages
from tierline.workflows.scope import Scope, check_step_name

if TYPE_CHECKING:
    import openai

    from tierline.workflows.openai_client import StepTransport

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

DEFAULT_MAX_OUTPUT_TOKENS = 1024
_OUTCOMES = {"resolved": True, "unresolved": False}
_BOOL = TypeAdapter(bool)
_USD: TypeAdapter[Decimal | None] = TypeAdapter(Usd | None)
_MINUTES: TypeAdapter[Decimal | None] = TypeAdapter(Minutes | None)


class Run:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._execution = scope.execution

    @property
    def task_id(self) -> str:
        return str(self._execution.task.id)

    @property
    def tenant(self) -> str:
        return self._execution.task.tenant

    @overload
    def ask(
        self,
        step: str,
        prompt: Prompt,
        *,
        system: str | None = ...,
        check: Callable[[str], object] | None = ...,
        max_output_tokens: int = ...,
        kind: str | None = ...,
        redacted_as: str | None = ...,
    ) -> str: ...
    @overload
    def ask(
        self,
        step: str,
        prompt: Prompt,
        *,
        system: str | None = ...,
        output: type[T],
        check: Callable[[T], object] | None = ...,
        max_output_tokens: int = ...,
        kind: str | None = ...,
        redacted_as: str | None = ...,
    ) -> T: ...
    @overload
    def ask(
        self,
        step: str,
        prompt: Prompt,
        *,
        system: str | None = ...,
        output: Any,
        check: Callable[[Any], object] | None = ...,
        max_output_tokens: int = ...,
        kind: str | None = ...,
        redacted_as: str | None = ...,
    ) -> Any: ...
    def ask(
        self,
        step: str,
        prompt: Prompt,
        *,
        system: str | None = None,
        output: Any = str,
        check: Callable[[Any], object] | None = None,
        max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS,
        kind: str | None = None,
        redacted_as: str | None = None,
    ) -> Any:
        """Ask a model, on the tiers that the policy picks, for an answer of type `output`.

        An answer that does not fit `output`, or for which `check` is false, goes to the route's
        next tier. `kind` is for policies to match on, and `redacted_as` is the lower data class of
        a prompt that the workflow has redacted.
        Raises AnswerRejected, TierUnavailable or BudgetExceeded.
        """
        with self._scope.stepping():
            _require_plain_function(check)
            wanted = output_type(output)
            request = ModelRequest(
                messages=to_messages(prompt, system),
                max_output_tokens=_at_least_one("max_output_tokens", max_output_tokens),
                output_schema=wanted.schema,
            )
            place = self._scope.next_place(step)
            call = ModelCall(
                request,
                lambda answer: wanted.verdict_on(answer.text, check),
                kind=kind,
                is_checked=check is not None,
                redacted_as=redacted_as,
            )
            return wanted.parse(run_model_step(self._execution, place, call).text)

    @overload
    def call(self, tool: Tool[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def call(
        self, tool: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def call(self, tool: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def call(self, tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a tool as a step. It runs at least once. Raises ToolError or BudgetExceeded."""
        with self._scope.stepping():
            called = as_tool(tool)
            try:
                arguments = called.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"tool '{called.name}': {error}") from None
            place = self._scope.next_place(called.name)
            result = ToolStep(self._execution, place, called, arguments).run()
            return called.load_result(result)

    def agent(
        self,
        step: str,
        prompt: Prompt,
        *,
        tools: Sequence[Callable[..., Any]],
        system: str | None = None,
        output: Any = str,
        check: Callable[[Any], object] | None = None,
        max_turns: int = 8,
        max_repeats: int = 1,
        max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS,
    ) -> Any:
        """Let a model call `tools` until it gives a final answer, which `check` then sees.

        The policy tiers each turn by itself. Raises AgentStopped, and whatever `ask` does.
        """
        with self._scope.stepping():
            if callable(tools):
                raise TypeError(f"`tools` is a list; write tools=[{as_tool(tools).name}]")
            _require_plain_function(check)
            usable = [as_tool(tool) for tool in tools]
            named = {tool.name: tool for tool in usable}
            if len(named) < len(usable):
                raise ValueError(f"agent '{step}' has two tools with one name; rename one")
            wanted = output_type(output)
            request = ModelRequest(
                messages=to_messages(prompt, system),
                max_output_tokens=_at_least_one("max_output_tokens", max_output_tokens),
                output_schema=wanted.schema,
                tools=[tool.spec for tool in usable],
            )
            turns, repeats = _at_least_one("max_turns", max_turns), max(max_repeats, 0)
            return run_agent(self._scope, step, request, named, wanted, check, turns, repeats)

    def map(
        self,
        name: str,
        fn: Callable[["Run", Item], T],
        items: Iterable[Item],
        *,
        concurrency: int = 8,
        return_exceptions: bool = False,
    ) -> list[T]:
        """Call `fn(run, item)` for each item, side by side, and return the results in order.

        Every item runs, whatever the others do. Then BranchesFailed is raised if any raised,
        unless `return_exceptions` puts each exception in its item's place.
        """
        if isinstance(items, set | frozenset):
            raise TypeError("a set has no fixed order to replay; pass sorted(items)")
        keeps_errors = _yes_or_no("return_exceptions", return_exceptions)
        listed = list(items)

        def branch(scope: Scope, item: Item) -> T:
            return fn(Run(scope), item)

        with self._scope.stepping():
            at_once = _at_least_one("concurrency", concurrency)
            return run_map(self._scope, name, branch, listed, at_once, keeps_errors)

    def wait(self, name: str, *, output: Any = Any, timeout: Duration | None = None) -> Any:
        """Park the task until it gets the signal `name`. Returns its value, or None on timeout."""
        with self._scope.stepping():
            place = self._scope.next_place(name)
            return run_wait_step(self._execution, place, TypeAdapter(output), _limit(timeout))

    def human(
        self,
        step: str,
        draft: Any = None,
        *,
        question: str | None = None,
        output: Any = None,
        timeout: Duration | None = None,
        minutes: float | None = None,
    ) -> Any:
        """Park the task until a person approves or edits `draft`, or answers `question`.

        Returns their answer, of the draft's type unless `output` says otherwise, or None on
        timeout. An edit is rework. `minutes` is charged when the answer does not give its own.
        """
        with self._scope.stepping():
            asked = Question(
                question,
                draft,
                _MINUTES.validate_python(minutes),
                output is None and draft is not None,
            )
            wanted = adapter_for_draft(draft) if output is None else TypeAdapter(output)
            place = self._scope.next_place(step)
            return run_wait_step(self._execution, place, wanted, _limit(timeout), asked)

    def sleep(self, duration: Duration) -> None:
        """Park the task, holding no thread. It wakes up to about a second late."""
        with self._scope.stepping():
            seconds = to_seconds(duration)
            run_sleep_step(self._execution, self._scope.next_place("sleep"), seconds)

    def now(self) -> datetime:
        """The time in UTC, and the same again on every replay."""
        return datetime.fromisoformat(self._fixed("now", datetime.now(UTC).isoformat()))

    def uuid(self) -> UUID:
        """A random id, and the same again on every replay."""
        return UUID(self._fixed("uuid", str(uuid4())))

    def openai_client(
        self, step: str, *, max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS
    ) -> "openai.OpenAI":
        """A client whose every chat request is a step. The cap is for requests that set none."""
        return self._transport(step, max_output_tokens).client()

    def async_openai_client(
        self, step: str, *, max_output_tokens: int = DEFAULT_MAX_OUTPUT_TOKENS
    ) -> "openai.AsyncOpenAI":
        """As `openai_client`, for pydantic-ai, the OpenAI Agents SDK and other async code."""
        return self._transport(step, max_output_tokens).async_client()

    def resolve(
        self, resolved: bool | str | None = True, *, value_usd: str | Decimal | float | None = None
    ) -> None:
        """Say whether the task helped. Without this its outcome stays pending."""
        with self._scope.stepping():
            if self._scope.id:
                self._scope.fault(
                    "a branch of `run.map` called `run.resolve`, but a task has one outcome; "
                    "return what the branch found, and resolve after the map"
                )
            if isinstance(resolved, str):
                word = resolved.strip().lower()
                resolved = _OUTCOMES.get(word, word)
            said = _yes_or_no("resolved", resolved), _USD.validate_python(value_usd)
            self._execution.resolved, self._execution.value_usd = said

    def _fixed(self, name: str, value: str) -> str:
        with self._scope.stepping():
            return run_value_step(self._execution, self._scope.next_place(name), value)

    def _transport(self, step: str, max_output_tokens: int) -> "StepTransport":
        # Imported here, since the SDK takes a second to load and most workflows never ask.
        from tierline.workflows.openai_client import StepTransport

        cap = _at_least_one("max_output_tokens", max_output_tokens)
        return StepTransport(self._scope, check_step_name(step), cap)


def _limit(timeout: Duration | None) -> float | None:
    return None if timeout is None else to_seconds(timeout)


def _yes_or_no(name: str, said: object) -> bool:
    """Not by truthiness, to which "no" is a yes. None, as from a wait that timed out, is a no."""
    try:
        return said is not None and _BOOL.validate_python(said)
    except ValidationError:
        raise TypeError(
            f"{name}={said!r:.60} is no yes or no; pass True or False, and other options by name"
        ) from None


def _require_plain_function(check: object) -> None:
    """Before any answer is paid for."""
    if check is not None and (not callable(check) or inspect.iscoroutinefunction(check)):
        raise TypeError(
            f"check={check!r:.60} cannot check an answer; pass a plain `def` or a lambda"
        )


def _at_least_one(name: str, count: int) -> int:
    if not isinstance(count, int) or not 1 <= count <= 10_000_000:
        raise ValueError(f"{name}={count!r} is out of range; give a whole number, 1 or more")
    return count
