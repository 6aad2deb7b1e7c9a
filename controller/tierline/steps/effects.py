"""The effects hook: how a task's tools and waits meet the world."""

from collections.abc import Callable, Mapping
from typing import Any

from tierline.steps.step import Place, Step, StepEnd
from tierline.steps.tool import Arguments, Tool


class Effects:
    """One run's. As it is, every tool acts and every wait waits. A feature extends it."""

    def tool_end(self, step: Step, tool: Tool[..., Any], arguments: Arguments) -> StepEnd | None:
        """An end in place of the call, for which nothing is held or charged."""
        return None

    def function_of(self, tool: Tool[..., Any]) -> Callable[..., Any]:
        return tool.function

    def wait_end(
        self, step: Step, read: Callable[[Any], Any], timeout_s: float | None
    ) -> StepEnd | None:
        """An end in place of a wait or a sleep. `read` validates a value for it."""
        return None

    def note_answer(self, place: Place, text: str) -> None:
        """Of each model step, on a replay too."""

    def closing_values(self, output: Any, resolved: bool | None) -> Mapping[str, str]:
        """Journalled by name as the task's last steps."""
        return {}
