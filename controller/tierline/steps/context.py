"""What every step of one task has to hand."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tierline.config.model import Config
from tierline.steps.attempts import Attempts
from tierline.steps.monitor import Monitor
from tierline.steps.step import Task
from tierline.wire.model import Engine
from tierline_policies.routing.policy import Policy
from tierline_policies.routing.reasons import Reason


@dataclass
class StepContext:
    """Enough to decide, hold, call and settle. Replays and waits need an `Execution`."""

    task: Task
    config: Config
    policy: Policy
    engines: Mapping[str, Engine]
    attempts: Attempts
    declared_data_class: str | None = None
    monitor: Monitor = field(default_factory=Monitor)

    @property
    def data_classes(self) -> list[str]:
        return self.config.data_classes(self.task.data_class, self.declared_data_class)

    def wait_for_money(self, reason: Reason, choice: str) -> None:
        """Returns if the step is not to wait, as it cannot without a journal to park it in."""
