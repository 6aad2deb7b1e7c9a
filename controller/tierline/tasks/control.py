"""What a key may do to one task. Another tenant's ids look like ids that do not exist."""

from contextlib import nullcontext
from decimal import Decimal
from uuid import UUID

from tierline.auth.change_log import acting_as
from tierline.auth.rights import Caller, Right
from tierline.base.errors import Conflict
from tierline.base.validation import Strict, Usd
from tierline.db.database import Database
from tierline.tasks.reading import no_such_task, parse_task_id, read_task
from tierline.workflows.catalog import Catalog


def _refuse_if_ingested(database: Database, task_id: UUID, verb: str) -> None:
    version = database.value("SELECT policy_version FROM tierline.tasks WHERE id = :id", id=task_id)
    if version == "outside":
        raise Conflict(
            f"task {task_id} ran outside Tierline, which has only its trace; {verb} it where it ran"
        )


def cancel_task(database: Database, task_id: UUID) -> None:
    _refuse_if_ingested(database, task_id, "cancel")
    was = database.call("cancel_task", task_id=task_id)
    if was is None:
        raise no_such_task(task_id)
    if was in ("completed", "failed"):
        raise Conflict(f"task {task_id} has already {was}, so there is nothing to cancel")


class RetryOptions(Strict):
    fresh: bool = False
    budget_usd: Usd | None = None


def retry_task(
    database: Database,
    catalog: Catalog,
    task_id: UUID,
    options: RetryOptions,
    by: Caller | None = None,
) -> None:
    """`by` must be allowed a new budget, and is whom the log of changes names for it."""
    budget_usd, fresh_version = options.budget_usd, None
    if by:
        _require_allowed_budget(database, catalog, by, task_id, budget_usd)
    _refuse_if_ingested(database, task_id, "retry")
    if options.fresh:
        task = read_task(database, task_id, with_steps=False)
        workflow = catalog.newest(task["workflow"])
        if not task["content_gone"]:
            workflow.parse_input(task["input"])
        fresh_version = workflow.version
    with (
        acting_as(database, by) if by and budget_usd is not None else nullcontext(database) as named
    ):
        was = named.call(
            "retry_task", task_id=task_id, fresh_version=fresh_version, budget_usd=budget_usd
        )
    if was is None:
        raise no_such_task(task_id)
    if was == "gone":
        raise Conflict(
            f"the content of task {task_id} has expired or was erased, so it cannot run again; "
            "submit a new task, with a new key"
        )
    if was not in ("failed", "cancelled"):
        fix = "submit a new task" if was == "completed" else "cancel it first"
        raise Conflict(
            f"task {task_id} is {was}, and only a failed or cancelled one retries; {fix}"
        )


def require_own_task(database: Database, caller: Caller, task_id: UUID | str) -> UUID:
    """The id, parsed. For a key with no tenant it does not check that the task exists."""
    parsed = parse_task_id(str(task_id))
    query = "SELECT tenant FROM tierline.tasks WHERE id = :id"
    if caller.tenant and database.value(query, id=parsed) != caller.tenant:
        raise no_such_task(parsed)
    return parsed


def _require_allowed_budget(
    database: Database, catalog: Catalog, caller: Caller, task_id: UUID, budget_usd: Decimal | None
) -> None:
    """Or a retry would get round the workflow's budget, which a submission cannot raise."""
    if budget_usd is None or caller.may(Right.RAISE_BUDGETS):
        return
    name = database.value("SELECT workflow FROM tierline.tasks WHERE id = :id", id=task_id)
    most_usd = name and catalog.newest(name).budget_usd
    if most_usd is not None and budget_usd > most_usd:
        caller.require(Right.RAISE_BUDGETS)
