"""One run of one task: matches its steps against the journal."""

import threading
from collections import Counter, defaultdict
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from uuid import uuid4, uuid5

from tierline.steps.acceptance import AcceptanceHook
from tierline.steps.context import StepContext
from tierline.steps.effects import Effects
from tierline.steps.journal import Journal, Recorded
from tierline.steps.sources import Sources
from tierline.steps.step import Interrupt, Parked, Place, Step, StepKind, WorkflowFault
from tierline_policies.routing.reasons import Reason

# The queue that sent a step into overflow will soon have moved. A task's own budget never does.
_RECHECK_S = {Reason.OVERFLOW_CAP: 5, Reason.CAP: 3600}
_CHANGED_FIX = (
    "Either the code changed under a running task (restore it and run `tierline retry`, "
    "and give the new code a new `version`), or it reads a clock, a random number or outside "
    "state outside a step (use `run.now`, `run.uuid` or a tool)."
    " `tierline retry --fresh` starts the task again"
)


@dataclass
class Execution(StepContext):
    attempts: Journal
    _: KW_ONLY
    acceptance: AcceptanceHook
    effects: Effects
    replay_patience_s: float = 10
    """How long a new step with no fixed order waits for the journalled ones to be asked for."""

    def __post_init__(self) -> None:
        self.journal = self.attempts
        self._unvisited: defaultdict[str, dict[int, Recorded]] = defaultdict(dict)
        for (scope, position), recorded in self.journal.recorded().items():
            self._unvisited[scope][position] = recorded
        self._visiting = threading.Condition()
        self._calls_seen: Counter[tuple[str, str]] = Counter()
        self._steps_seen = 0
        self.sources = Sources()
        # What the workflow says of its own outcome. It counts only if the task completes.
        self.resolved: bool | None = None
        self.value_usd: Decimal | None = None
        # Kept so that a workflow which swallows an Interrupt still cannot go on.
        self.interrupt: Interrupt | None = None

    def recall(self, place: Place, kind: StepKind, fingerprint: str, branches: int = 0) -> Recorded:
        """What the journal has for this place; a blank entry if the step is new."""
        with self._visiting:
            recorded = self._unvisited[place.scope].pop(place.position, None)
            self._visiting.notify_all()
            if recorded is None:
                # A map that cannot fit is stopped before any of its items has cost money.
                self._require_room_for(1 + branches, place)
            self._steps_seen += 1
            if recorded is None and place.position < 0:
                self._let_replay_catch_up(place)
        if recorded is None:
            return Recorded(uuid4(), place.path, kind, fingerprint, end=None)
        if (recorded.path, recorded.kind) != (place.path, kind):
            raise WorkflowFault(
                f"on replay the workflow ran '{place.path}' where it first ran "
                f"'{recorded.path}'. {_CHANGED_FIX}"
            )
        if recorded.fingerprint != fingerprint:
            raise WorkflowFault(
                f"on replay step '{place.path}' has other input than at first. {_CHANGED_FIX}"
            )
        return recorded

    def _require_room_for(self, steps: int, place: Place) -> None:
        most = self.config.limits.steps_per_task
        if self._steps_seen + steps > most:
            raise WorkflowFault(
                f"'{place.path}' would take the task past {most:,} steps; end the loop sooner, "
                "split the work into tasks, or raise `limits.steps_per_task` and run "
                "`tierline retry`"
            )

    def _let_replay_catch_up(self, place: Place) -> None:
        """Finished steps that nobody asks for again mean that this one is their changed copy."""
        unvisited = self._unvisited[place.scope]
        while skipped := [step for at, step in unvisited.items() if at < 0 and step.end]:
            count = len(unvisited)
            if not self._visiting.wait_for(
                lambda count=count: len(unvisited) < count,  # type: ignore[misc]
                self.replay_patience_s,
            ):
                raise WorkflowFault(
                    f"on replay '{place.path}' was called with new input before "
                    f"'{skipped[0].path}' was called with its old. A tool or a prompt of the agent "
                    "gave something else this time: put `@as_step` on its tools, and take the time "
                    "from `run.now`. `tierline retry --fresh` starts the task again"
                )

    def require_used_up(self, scope: str = "", *, within: bool = True, raised: str = "") -> None:
        """Every step of the scope, and of those `within` it, has been replayed."""
        with self._visiting:
            scopes = [s for s in self._unvisited if s.startswith(scope)] if within else [scope]
            # Another framework may drop a request that never finished; nothing depends on it.
            skipped = [
                step
                for name in scopes
                for position, step in self._unvisited[name].items()
                if position > 0 or step.end
            ]
        if skipped:
            raise WorkflowFault(
                f"on replay the workflow ended{raised and f' with {raised},'} without step "
                f"'{skipped[0].path}', which it first ran. {_CHANGED_FIX}"
            )

    def idempotency_key(self, step: Step) -> str:
        """Not made from the step's position, so that it survives a fresh start on changed code."""
        call = (step.place.path, step.fingerprint)
        with self._visiting:
            self._calls_seen[call] += 1
            return str(uuid5(self.task.id, f"{call[0]} {call[1]} {self._calls_seen[call]}"))

    def wait_for_money(self, reason: Reason, choice: str) -> None:
        if choice == "wait" and reason in _RECHECK_S:
            self.journal.await_money(_RECHECK_S[reason])
            raise Parked
