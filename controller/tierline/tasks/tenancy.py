"""What a key may do to one task. Another tenant's ids look like ids that do not exist."""

from decimal import Decimal
from uuid import UUID

from tierline.auth.rights import Caller, Right
from tierline.db.database import Database
from tierline.tasks.reading import no_such_task, parse_task_id
from tierline.tasks.signals import no_such_question
from tierline.workflows.catalog import Catalog


def require_own_task(database: Database, caller: Caller, task_id: UUID | str) -> UUID:
    """The id, parsed. For a key with no tenant it does not check that the task exists."""
    parsed = parse_task_id(str(task_id))
    query = "SELECT tenant FROM tierline.tasks WHERE id = :id"
    if caller.tenant and database.value(query, id=parsed) != caller.tenant:
        raise no_such_task(parsed)
    return parsed


def require_own_question(database: Database, caller: Caller, question_id: UUID | str) -> None:
    missing = no_such_question(question_id)
    try:
        parsed = UUID(str(question_id))
    except ValueError:
        raise missing from None
    query = """
        SELECT t.tenant FROM tierline.steps s JOIN tierline.tasks t ON t.id = s.task_id
        WHERE s.id = :id AND s.kind = 'human'
    """
    if caller.tenant and database.value(query, id=parsed) != caller.tenant:
        raise missing


def require_allowed_budget(
    database: Database, catalog: Catalog, caller: Caller, task_id: UUID, budget_usd: Decimal | None
) -> None:
    """Or a retry would get round the workflow's budget, which a submission cannot raise."""
    if budget_usd is None or caller.may(Right.RAISE_BUDGETS):
        return
    name = database.value("SELECT workflow FROM tierline.tasks WHERE id = :id", id=task_id)
    most_usd = name and catalog.newest(name).budget_usd
    if most_usd is not None and budget_usd > most_usd:
        caller.require(Right.RAISE_BUDGETS)
