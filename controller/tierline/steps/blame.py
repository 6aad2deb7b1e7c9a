"""Which failed steps a task ended on, so that a retry runs those again and no others."""

from collections.abc import Mapping
from uuid import UUID

from tierline.base import errors

FAILED_STEP_HEADER = "x-tierline-failed-step"


def steps_at_fault(error: BaseException) -> list[UUID]:
    """The failed steps that caused this exception; not those that it was merely raised after."""
    waiting: list[BaseException | None] = [error]
    seen, ids = set(), []
    while waiting:
        if (link := waiting.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        headers = getattr(getattr(link, "response", None), "headers", None)
        if isinstance(link, errors.StepError) and link._step_id:
            ids.append(link._step_id)
        elif isinstance(headers, Mapping) and FAILED_STEP_HEADER in headers:
            ids.append(UUID(headers[FAILED_STEP_HEADER]))
        elif isinstance(link, errors.BranchesFailed):
            waiting += link.errors.values()
        else:
            waiting += link.exceptions if isinstance(link, BaseExceptionGroup) else [link.__cause__]
    return ids
