"""Commands on tasks that were submitted."""

from collections.abc import Callable
from typing import Any

import click

from tierline.base.errors import Conflict, InvalidRequest, NotFound
from tierline.cli.display import print_json, print_listing
from tierline.cli.options import json_option
from tierline.cli.tasks.feed_view import print_feed
from tierline.cli.tasks.names import task_named
from tierline.cli.tasks.view import print_task
from tierline.client import Client
from tierline.reports.columns import Column, Columns
from tierline.reports.step_lines import cost_of

_STATES = ["queued", "running", "waiting", "completed", "failed", "cancelled"]
_PAGE = 1000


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
    shown: Columns = [
        Column("id", form="code"),
        *names,
        Column("cost_usd", text=cost_of),
        "submitted_at",
    ]
    return print_listing(rows, shown, "No task matches.", as_json)


@click.command()
@click.argument("task_id")
@click.option("--follow", "-f", is_flag=True, help="Print its events and text until it ends.")
@click.option("--drafts", is_flag=True, help="Follow it, with text as it is written, unchecked.")
@json_option
def show(task_id: str, follow: bool, drafts: bool, as_json: bool) -> None:
    """Show each step's tier, reason, tokens, time and cost. TASK_ID may be a key."""
    with Client() as client:
        handle = task_named(client, task_id)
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
        _for_each(task_ids, lambda task_id: task_named(client, task_id).cancel(), "Cancelled")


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
        if all_failed:
            task_ids = tuple(
                task["id"] for task in _newest(client, 2**62, {"state": "failed"} | only)
            )
        _for_each(
            task_ids,
            lambda task_id: task_named(client, task_id).retry(fresh=fresh, budget_usd=budget_usd),
            "Queued",
        )


def _for_each(task_ids: tuple[str, ...], action: Callable[[str], None], done: str) -> None:
    """One task's refusal does not stop the others."""
    refused = 0
    for task_id in task_ids:
        try:
            action(task_id)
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
