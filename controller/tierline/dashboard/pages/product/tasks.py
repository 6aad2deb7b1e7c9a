"""The newest tasks, and a search of the rest."""

from typing import get_args
from zoneinfo import ZoneInfo

from tierline.auth.rights import Right
from tierline.dashboard.blocks import Block, Empty, badge, paged
from tierline.dashboard.page import DAYS, GROUPS, Filter, Visit, page
from tierline.dashboard.words import gist
from tierline.reports.columns import Column, Row, Table
from tierline.reports.figures import moment
from tierline.tasks.control import require_own_task
from tierline.tasks.reading import State
from tierline.tasks.search import Search, search_tasks

STATE = Filter("state", "State", ("", *get_args(State)))
OUTCOME = Filter("outcome", "Outcome", ("", "pending", "resolved", "unresolved"))
_COLUMNS = (
    Column("task", "Key or id", "code", link=lambda row: f"/tasks/{row['id']}"),
    badge("state"),
    badge("outcome"),
    Column("cost_usd"),
    Column("doubt", "Cost is partly", blank=""),
    *map(Column, ("workflow", "tenant", "feature", "submitted_at")),
    Column("error", blank=""),
)
_FILTERS = (
    Filter("key", "Id, key or start of a key", kind="search"),
    Filter("text", "Text in the input or error", kind="search"),
    STATE,
    OUTCOME,
    *GROUPS,
    *DAYS,
)


@page("/tasks", "Tasks", Right.READ_TASKS, _FILTERS, is_live=True)
def show(visit: Visit) -> list[Block]:
    """State says whether the code ran. Outcome says whether it helped."""
    selection = visit.selection()
    chosen = {own.name: visit.chosen(own) for own in (STATE, OUTCOME) if visit.chosen(own)}
    before = visit.query.get("before")
    search = Search(
        {**selection.only, **chosen},
        selection.since,
        selection.until,
        visit.query.get("key"),
        visit.query.get("text"),
        require_own_task(visit.database, visit.caller, before) if before else None,
    )
    with visit.database.snapshot() as database:
        found = search_tasks(database, search)
    if not (found.tasks or found.go_on_before or before):
        title = "No task matches" if visit.is_filtered else "No task yet"
        return [Empty(title, "Submit one with `tierline submit`, or `POST /v1/tasks`.")]
    rows = [_row(task) for task in found.tasks]
    hidden = {name for name in ("error", "doubt") if not any(row[name] for row in rows)}
    hidden |= {"tenant"} if visit.caller.tenant else set()
    about = ""
    if found.stopped_at:
        stopped_at = moment(found.stopped_at, ZoneInfo(visit.project.config.timezone))
        about = f"Looked back as far as {stopped_at}. Go on from there, or give dates."
    table = Table(
        "tasks",
        "Older tasks" if before else "Newest first",
        rows,
        [column for column in _COLUMNS if column.key not in hidden],
        about=about,
        when_empty="No match so far." if found.go_on_before else "No older task matches.",
        most_rows=len(rows),
    )
    links = {
        "Newest": before and visit.url(before=None),
        "Look further back" if found.stopped_at else "Older": found.go_on_before
        and visit.url(before=found.go_on_before),
    }
    return [paged(table, links)]


def _row(task: Row) -> Row:
    doubts = [basis for basis in ("estimated", "unpriced") if task[f"{basis}_charges"]]
    said = {"error": gist(task["error"]), "doubt": " and ".join(doubts) or None}
    return {"task": task["key"] or str(task["id"]), **task, **said}
