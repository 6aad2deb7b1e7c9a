"""`tierline outcomes`."""

from pathlib import Path
from typing import Any

import click

from tierline.base.errors import Conflict, InvalidRequest
from tierline.base.json_output import to_json
from tierline.cli.options import json_option
from tierline.cli.table_files import pairs, print_results, table_options
from tierline.db.migrate import open_database
from tierline.files.outcomes import OutcomeFile, outcome_from
from tierline.ledger.outcomes import record_outcome
from tierline.project.project import Project
from tierline.tables.dates import read_moment
from tierline.tables.json_rows import json_or_text
from tierline.tables.table import TableOptions

_NOT_RECORDED = {
    "differs": "at odds with an earlier record",
    "unknown": "for unknown tasks",
    "refused": "refused",
    "skipped": "with no event",
}


_replace_option = click.option(
    "--replace", is_flag=True, help="Withdraw the record with the same id, or else the same time."
)


@click.group()
def outcomes() -> None:
    """Say whether tasks helped, from a help desk's export or one at a time."""


@outcomes.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--tenant", help="The tenant of the rows that name none.")
@click.option(
    "--event",
    "events",
    multiple=True,
    metavar="WORD=EVENT",
    help="What a help desk's word means, as in Solved=resolved; WORD= for none. Can be repeated.",
)
@_replace_option
@click.option("--dry-run", is_flag=True, help="Print how the rows are read; record nothing.")
@table_options
@json_option
def import_file(
    file: Path,
    table: TableOptions,
    tenant: str | None,
    events: tuple[str, ...],
    replace: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Record an outcome for each row of a CSV, xlsx or JSON Lines file.

    A row has task_id or key, and any of tenant, id, event, at, human_minutes, value_usd, step,
    label, source and redo_of. Importing a file again changes nothing.
    """
    export = OutcomeFile(file, table, tenant, pairs(events, "--event", "Solved=resolved"), replace)
    config = Project().config
    results = export.record(open_database(), config, dry_run=dry_run)
    for row in results:
        if row.status == "sound" and not as_json:
            click.echo(to_json(row.values))
    words = {"sound": "sound"} if dry_run else {"recorded": "recorded", "repeat": "already there"}
    words |= _NOT_RECORDED
    print_results(file, results, export.notes, words, dry_run=dry_run, as_json=as_json)


@outcomes.command()
@click.argument("task_id", metavar="[TASK]", required=False)
@click.option("--key", help="Name the task by its key, in place of its id.")
@click.option("--tenant", help="The key's tenant.")
@click.option(
    "--event",
    type=click.Choice(["resolved", "unresolved", "corrected", "reopened"], case_sensitive=False),
)
@click.option("--at", metavar="WHEN", help="A time, or a date for its end.  [default: now]")
@click.option("--human-minutes", metavar="N", help="People's time on the task; adds up.")
@click.option("--value-usd", metavar="USD", help="What the task earned; replaces.")
@click.option("--step", help="The step that the label or the minutes are for.")
@click.option("--label", help="The step's right answer: JSON, or else text.")
@click.option(
    "--source",
    type=click.Choice(["census", "sample", "complaint"], case_sensitive=False),
    help="How the label came about.  [default: complaint]",
)
@click.option("--redo-of", metavar="TASK", help="The id or key of the task that this one redid.")
@click.option("--id", help="The event's own id, by which it counts once.")
@_replace_option
@json_option
def add(at: str | None, label: str | None, as_json: bool, **fields: Any) -> None:
    """Record one outcome of the task with id TASK, or with --key."""
    if fields["task_id"] is None and fields["key"] is None:
        raise InvalidRequest("no task is named; give its id, or --key")
    try:
        fields["at"] = None if at is None else read_moment(at, None)
        fields["label"] = None if label is None else json_or_text(label)
    except ValueError as error:
        message = str(error).replace("give --dates dmy or --dates mdy", "write the one you mean")
        raise InvalidRequest(message) from None
    config = Project().config
    outcome = outcome_from(fields, config)
    receipt = record_outcome(open_database(), config, outcome)
    if receipt.status == "differs":
        raise Conflict(
            f"id '{outcome.id}' was recorded with other content; give another, or --replace"
        )
    if as_json:
        click.echo(to_json({"task_id": receipt.task_id, "status": receipt.status}))
    elif receipt.status == "repeat":
        click.echo(f"Task {receipt.task_id} has this already. If it happened again, give --at.")
    else:
        click.echo(f"Recorded for task {receipt.task_id}.")
