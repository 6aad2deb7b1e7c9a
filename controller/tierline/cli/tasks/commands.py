"""Commands on tasks that were submitted."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

import click

from tierline.base.errors import Conflict, InvalidRequest, NotFound
from tierline.cli.display import print_fields, print_json, print_listing, say
from tierline.cli.options import json_option
from tierline.cli.tasks.view import print_feed, print_task
from tierline.client import Client, TaskHandle
from tierline.reports.columns import Column, Columns
from tierline.reports.step_lines import cost_of

_STATES = ["queued", "running", "waiting", "completed", "failed", "cancelled"]
_PAGE = 1000
_text_option = click.option("--text", help="The value as plain text, in place of JSON.")
_minutes_option = click.option(
    "--minutes", type=click.FloatRange(min=0), metavar="N", help="How long the person worked."
)


@click.command("list")
@click.option("--state", type=click.Choice(_STATES))
@click.option("--outcome", type=click.Choice(["pending", "resolved", "unresolved"]))
@click.option("--workflow")
@click.option("--tenant")
@click.option("--feature")
@click.option("--key")
@click.option("--purpose", type=click.Choice(["serve", "eval"]), help="[default: serve]")
@click.option("--limit", type=click.IntRange(min=1), default=20, show_default=True, metavar="N")
@click.option("--refused", is_flag=True, help="List broker messages that did not become tasks.")
@json_option
def list_tasks(limit: int, refused: bool, as_json: bool, **filters: str | None) -> None:
    """List tasks, newest first."""
    with Client() as client:
        if refused:
            rows = client.refused_messages(min(limit, _PAGE))
            columns = ("refused_at", "key", "reason")
            return print_listing(rows, columns, "No message was refused.", as_json)
        rows = _newest(client, limit, filters)
    # The keys that `submit --file` makes up are long, and say nothing.
    has_keys = any(row["key"] and not row["key"].startswith("row-") for row in rows)
    names = [*["key"] * has_keys, "workflow", "tenant", "state", "outcome"]
    cost = Column("cost_usd", text=cost_of)
    shown: Columns = [Column("id", form="code"), *names, cost, "submitted_at"]
    return print_listing(rows, shown, "No task matches.", as_json)


@click.command()
@click.argument("task_id")
@click.option("--follow", "-f", is_flag=True, help="Print its events and text until it ends.")
@click.option("--drafts", is_flag=True, help="Follow it, with text as it is written, unchecked.")
@json_option
def show(task_id: str, follow: bool, drafts: bool, as_json: bool) -> None:
    """Show each step's tier, reason, tokens, time and cost. TASK_ID may be a key."""
    with Client() as client:
        handle = _task_named(client, task_id)
        if follow or drafts:
            print_feed(handle.events(drafts=drafts or None), to_stderr=as_json)
        task = handle.get()
        has_questions = task["state"] == "waiting" and not as_json
        questions = client.questions(task_id=task["id"]) if has_questions else []
    if as_json:
        print_json(task)
    else:
        print_task(task, questions)


@click.command()
@click.argument("task_ids", metavar="TASK_ID...", nargs=-1, required=True)
def cancel(task_ids: tuple[str, ...]) -> None:
    """Cancel tasks. A call in flight finishes, and is charged."""
    with Client() as client:
        _for_each(client, task_ids, TaskHandle.cancel, "Cancelled")


@click.command()
@click.argument("task_ids", metavar="[TASK_ID]...", nargs=-1)
@click.option("--all-failed", is_flag=True, help="Retry every failed task.")
@click.option("--workflow", help="With --all-failed, only this workflow's.")
@click.option("--tenant", help="With --all-failed, only this tenant's.")
@click.option("--fresh", is_flag=True, help="Start again on the newest code, paying for each step.")
@click.option("--budget-usd", metavar="USD", help="A new cap on the task's whole spend.")
def retry(
    task_ids: tuple[str, ...],
    all_failed: bool,
    fresh: bool,
    budget_usd: str | None,
    **only: str | None,
) -> None:
    """Run failed or cancelled tasks on from where they stopped."""
    if bool(task_ids) == all_failed:
        raise InvalidRequest("give either the ids of tasks, or --all-failed")
    if task_ids and any(only.values()):
        raise InvalidRequest("--workflow and --tenant narrow --all-failed; leave them out")
    with Client() as client:
        failed = _newest(client, 2**62, {"state": "failed"} | only) if all_failed else []
        action = partial(TaskHandle.retry, fresh=fresh, budget_usd=budget_usd)
        _for_each(client, task_ids or [task["id"] for task in failed], action, "Queued")


def _for_each(
    client: Client, task_ids: Sequence[str], action: Callable[[TaskHandle], None], done: str
) -> None:
    """One task's refusal does not stop the others."""
    refused = 0
    for task_id in task_ids:
        try:
            action(_task_named(client, task_id))
            click.echo(f"{done} {task_id}")
        except (Conflict, InvalidRequest, NotFound) as error:
            click.echo(f"Error: {error}", err=True)
            refused += 1
    if not task_ids:
        click.echo("No task matches.")
    if refused:
        raise SystemExit(1)


def _newest(client: Client, limit: int, filters: dict[str, Any]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    while len(rows) < limit:
        before = rows[-1]["id"] if rows else None
        page = client.tasks(limit=min(limit - len(rows), _PAGE), before=before, **filters)
        rows += page
        if len(page) < _PAGE:
            break
    return rows


@click.command()
@click.argument("task_id")
@click.argument("name")
@click.argument("value", required=False)
@_text_option
@_minutes_option
@click.option("--id", "signal_id", help="Counts the signal once, however often it is sent.")
def signal(
    task_id: str,
    name: str,
    value: str | None,
    text: str | None,
    minutes: float | None,
    signal_id: str | None,
) -> None:
    """Send a JSON VALUE to a task's `run.wait`."""
    with Client() as client:
        handle = _task_named(client, task_id)
        is_new = handle.signal(name, _read(value, text), id=signal_id, human_minutes=minutes)
        task = handle.get(steps=False)
    state = f"waiting for {task['waiting_for']}" if task["state"] == "waiting" else task["state"]
    say(f"Sent. The task is {state}." if is_new else "Already sent under that --id.")


@click.command()
@click.option("--workflow")
@click.option("--tenant")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True, metavar="N")
@json_option
def questions(as_json: bool, **filters: Any) -> None:
    """List what `run.human` is waiting to be told, oldest first."""
    with Client() as client:
        rows = client.questions(**filters)
    if as_json:
        return print_json(rows)
    for row in rows:
        draft = row["draft"]
        lines = {
            "id": row["id"],
            "step": f"{row['step']} of {row['workflow']} task {row['task_id']} ({row['tenant']})",
            "question": row["question"],
            "draft": None if draft is None else json.dumps(draft, ensure_ascii=False),
            "answer": json.dumps(row["schema"]) if draft is None and row["schema"] else None,
            "expires": row["expires_at"],
        }
        print_fields(lines.items())
        click.echo()
    advice = "Answer with `tierline answer QUESTION_ID --approve`, or with --text or a JSON value."
    return click.echo(advice if rows else "No question is waiting.")


@click.command()
@click.argument("question_id")
@click.argument("value", required=False)
@_text_option
@click.option("--approve", is_flag=True, help="Accept the draft as it is.")
@_minutes_option
def answer(
    question_id: str, value: str | None, text: str | None, approve: bool, minutes: float | None
) -> None:
    """Answer a question with a JSON VALUE, or approve its draft.

    `tierline questions` and `tierline show` give the QUESTION_ID, which is not the task's.
    """
    if approve and (value, text) != (None, None):
        raise InvalidRequest("--approve accepts the draft unchanged; leave it or the value out")
    with Client() as client:
        if approve:
            is_new = client.approve(question_id, human_minutes=minutes)
        else:
            is_new = client.answer(question_id, _read(value, text), human_minutes=minutes)
    click.echo("Answered." if is_new else "Already answered so.")


def _read(value: str | None, text: str | None) -> Any:
    if (value is None) == (text is None):
        raise InvalidRequest("give either a JSON VALUE, or --text")
    try:
        return text if value is None else json.loads(value)
    except ValueError as error:
        raise InvalidRequest(f"VALUE is not JSON ({error}); give plain text with --text") from None


def _task_named(client: Client, id_or_key: str) -> TaskHandle:
    """What has the form of an id is one. Raises Conflict for a key that several tenants use."""
    with suppress(ValueError):
        return client.task(str(UUID(id_or_key)))
    found = []
    with suppress(InvalidRequest):
        found = client.tasks(key=id_or_key, limit=2)
    if len(found) > 1:
        raise Conflict(
            f"several tenants have a task with key '{id_or_key}'; "
            "give its id, from `tierline list --key`"
        )
    return client.task(found[0]["id"] if found else id_or_key)
