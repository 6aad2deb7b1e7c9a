"""Commands that wake a waiting task."""

import json
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_fields, print_json, say
from tierline.cli.options import json_option
from tierline.cli.tasks.names import task_named
from tierline.client import Client

_text_option = click.option("--text", help="The value as plain text, in place of JSON.")
_minutes_option = click.option(
    "--minutes", type=click.FloatRange(min=0), metavar="N", help="How long the person worked."
)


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
        handle = task_named(client, task_id)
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
