"""Runs a task's work side by side: the branches of `run.map`, and an agent's parallel calls."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any
from uuid import UUID

from tierline.base.errors import BranchesFailed, one_line
from tierline.steps.step import Interrupt, Parked, Step, StepEnd
from tierline.workflows.scope import Scope


def run_side_by_side(
    scope: Scope, work: Callable[[int], Any], trails: Sequence[list[UUID]], concurrency: int
) -> tuple[list[Any], dict[int, Exception]]:
    """The results and errors of `work` for each index of `trails`, which gather its attempts.

    Returns when all of it has ended, so that none still spends once the task moves on.
    """
    execution = scope.execution
    waiting = deque(range(len(trails)))
    results: list[Any] = [None] * len(trails)
    raised: dict[int, BaseException] = {}
    # In the order in which they end. The last one's attempts are what the task waited for.
    lanes: list[list[UUID]] = []

    def lane() -> None:
        trail: list[UUID] = []
        while not execution.interrupt:
            try:
                index = waiting.popleft()
            except IndexError:
                break
            try:
                results[index] = work(index)
            except BaseException as error:
                raised[index] = error
                if isinstance(error, Interrupt) and not isinstance(error, Parked):
                    execution.interrupt = execution.interrupt or error
            trail += trails[index]
        if trail:
            lanes.append(trail)

    started: list[threading.Thread] = []
    for _ in range(min(concurrency, len(trails))):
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
    errors = {}
    for index, failure in sorted(raised.items()):
        if not isinstance(failure, Exception):
            raise failure
        errors[index] = failure
    return results, errors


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
        execution.journal.write_step(step, None)
    trails: list[list[UUID]] = [[] for _ in items]

    def run_branch(index: int) -> Any:
        own_id = f"{scope.id}{place.position}[{index}]/"
        own = Scope(execution, own_id, f"{place.path}[{index}]", trails[index])
        try:
            result = own.run_body(lambda: branch(own, items[index]))
        except Exception as error:
            # Else a wait that it no longer reaches would wake the task again and again.
            execution.require_used_up(own_id, raised=one_line(error))
            raise
        execution.require_used_up(own_id, within=False)
        return result

    results, errors = run_side_by_side(scope, run_branch, trails, concurrency)
    if recorded.end is None:
        execution.journal.write_step(step, StepEnd())
    if return_exceptions or not errors:
        return [errors.get(index, result) for index, result in enumerate(results)]
    index, first = next(iter(errors.items()))
    raise BranchesFailed(
        f"{len(errors)} of {len(items)} items of '{place.path}' failed; "
        f"the first, {place.path}[{index}], with {one_line(first)}",
        results,
        errors,
    ) from first
