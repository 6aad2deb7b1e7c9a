"""The forms of a task's page."""

from typing import Any
from uuid import UUID

from tierline.auth.rights import Right
from tierline.base.errors import InvalidRequest
from tierline.base.payloads import fingerprint
from tierline.dashboard.page import Action, Visit
from tierline.dashboard.pages.product.typed_form import checked, read_label
from tierline.ledger.outcomes import OutcomeRecord, record_outcome
from tierline.retention import erasure
from tierline.retention.redis_erasure import erase_copies
from tierline.tasks import control as task_control
from tierline.tasks.records import find_step_to_label
from tierline.tasks.tenancy import require_allowed_budget, require_own_task


def own_task_id(visit: Visit) -> UUID:
    return require_own_task(visit.database, visit.caller, visit.path_params["task_id"])


def _cancel(visit: Visit) -> str:
    scope = erasure.task_scope(visit.database, task_id := own_task_id(visit))
    task_control.cancel_task(visit.database, task_id)
    erase_copies(visit.database, scope, lambda: visit.broker)
    return "Cancelled. A call in flight finishes, and is charged."


def _retry(visit: Visit) -> str:
    posted = {name: visit.form.get(name) for name in task_control.RetryOptions.model_fields}
    options = checked(task_control.RetryOptions, **posted)
    catalog, task_id = visit.project.catalog, own_task_id(visit)
    require_allowed_budget(visit.database, catalog, visit.caller, task_id, options.budget_usd)
    task_control.retry_task(visit.database, catalog, task_id, by=visit.caller, **dict(options))
    visit.broker.wake_runners()
    return "Queued to run again."


def _record_outcome(visit: Visit) -> str:
    news = {name: visit.form.get(name, "") for name in ("event", "human_minutes", "value_usd")}
    if not any(news.values()):
        raise InvalidRequest("that says nothing; choose what happened, or give minutes or a value")
    return _record(visit, "The outcome", news)


def _record_label(visit: Visit) -> str:
    path = visit.form.get("step", "")
    step = find_step_to_label(visit.database, own_task_id(visit), path)
    if step is None:
        raise InvalidRequest(f"'{path:.80}' takes no label; use the Label link of a model step")
    # Whoever opens a task has chosen it, so this is never a sample.
    news = {"step": path, "label": read_label(step["request"], visit.form), "source": "complaint"}
    return _record(visit, "The label", news)


def _record(visit: Visit, what: str, news: dict[str, Any]) -> str:
    # A form carries the number of records that its page showed. So the same form twice is one
    # record, and the same news from a later page is another.
    once = fingerprint([visit.form.get("records"), visit.caller.name, news])
    outcome = checked(OutcomeRecord, task_id=own_task_id(visit), id=f"dashboard:{once}", **news)
    receipt = record_outcome(visit.database, visit.project.config, outcome)
    return f"{what} is recorded{'' if receipt.status == 'recorded' else ', and counts once'}."


ACTIONS = {
    "cancel": Action(Right.RUN_TASKS, _cancel),
    "retry": Action(Right.RUN_TASKS, _retry),
    "outcome": Action(Right.RECORD_OUTCOMES, _record_outcome),
    "label": Action(Right.RECORD_OUTCOMES, _record_label),
}
