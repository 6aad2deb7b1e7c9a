"""Runs a task's work side by side: the branches of `run.map`, and an agent's parallel calls."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from tierline.base.errors import BranchesFailed, one_line
from tierline.steps.step import Interrupt, Parked, Step, StepEnd
from tierline.workflows.scope import Scope


@dataclass
class Job:
    work: Callable[[list[UUID]], Any]
    trail: list[UUID] = field(default_factory=list)
    """The attempts that the work opened."""
    result: Any = None
    error: BaseException | None = None


def run_side_by_side(scope: Scope, jobs: Sequence[Job], concurrency: int) -> None:
    """Returns when every job has ended, so that none still spends once the task moves on."""
    execution = scope.execution
    waiting = deque(jobs)
    # In the order in which they end. The last one's attempts are what the task waited for.
    lanes: list[list[UUID]] = []

    def lane() -> None:
        trail: list[UUID] = []
        while not execution.interrupt:
            try:
                job = waiting.popleft()
            except IndexError:
                break
            try:
                job.result = job.work(job.trail)
            except BaseException as error:
                job.error = error
                if isinstance(error, Interrupt) and not isinstance(error, Parked):
                    execution.interrupt = execution.interrupt or error
            trail += job.trail
        if trail:
            lanes.append(trail)

    started: list[threading.Thread] = []
    for _ in range(min(concurrency, len(jobs))):
        thread = threading.Thread(target=copy_context().run, args=(lane,), daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # The process is out of threads; those that did start take the rest.
            if not started:
                raise
            break
        started.append(thread)
    for thread in started:
        thread.join()
    if execution.interrupt:
        raise execution.interrupt
    if lanes and scope.trail is None:
        execution.journal.mark_critical(lanes[-1])
    elif lanes and scope.trail is not None:
        scope.trail += lanes[-1]
    for job in jobs:
        if job.error is not None and not isinstance(job.error, Exception):
            raise job.error


def run_map(
    scope: Scope,
    name: str,
    branch: Callable[[Scope, Any], Any],
    items: Sequence[Any],
    concurrency: int,
    return_exceptions: bool,
) -> list[Any]:
    execution = scope.execution
    place = scope.next_place(name)
    # Items need not be JSON: each branch's own steps notice if its item has changed.
    recorded = execution.recall(place, "map", str(len(items)), branches=len(items))
    step = Step(recorded.id, place, "map", recorded.fingerprint, {"items": len(items)})
    if recorded.end is None:
        execution.journal.begin_step(step)

    def job(index: int) -> Job:
        def work(trail: list[UUID]) -> Any:
            own_id = f"{scope.id}{place.position}[{index}]/"
            own = Scope(execution, own_id, f"{place.path}[{index}]", trail)
            try:
                result = own.run_body(lambda: branch(own, items[index]))
            except Exception as error:
                # Else a wait that it no longer reaches would wake the task again and again.
                execution.require_used_up(own_id, raised=one_line(error))
                raise
            execution.require_used_up(own_id, within=False)
            return result

        return Job(work)

    jobs = [job(index) for index in range(len(items))]
    run_side_by_side(scope, jobs, concurrency)
    if recorded.end is None:
        execution.journal.end_step(step, StepEnd())
    errors = {
        index: job.error for index, job in enumerate(jobs) if isinstance(job.error, Exception)
    }
    if return_exceptions or not errors:
        return [errors.get(index, job.result) for index, job in enumerate(jobs)]
    index, first = next(iter(errors.items()))
    raise BranchesFailed(
        f"{len(errors)} of {len(jobs)} items of '{place.path}' failed; "
        f"the first, {place.path}[{index}], with {one_line(first)}",
        [job.result for job in jobs],
        errors,
    ) from first
