"""`tierline submit`."""

import json
import math
import os
from pathlib import Path
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_json, say
from tierline.cli.options import json_option
from tierline.cli.table_options import reading_options
from tierline.cli.tasks.submit_file import submit_file
from tierline.cli.tasks.submit_wait import as_they_end, noting_ctrl_c
from tierline.client import Client
from tierline.tables.json_rows import parse_json
from tierline.tables.source import JSON_SUFFIXES, TABLE_SUFFIXES

_FILE_ONLY = (
    "key_column",
    "tenant_column",
    "feature_column",
    "again",
    "dry_run",
    "decimal",
    "encoding",
    "dates",
    "sheet",
)


@click.command()
@click.argument("workflow")
@click.argument("task_input", metavar="[INPUT]", required=False)
@click.option(
    "--file", "-f", type=click.Path(path_type=Path), help="CSV, xlsx or JSON Lines; - for stdin."
)
@click.option("--wait", is_flag=True, help="Wait for the end, and print the result.")
@click.option("--key", help="Makes submitting again safe: the same key gives the same task.")
@click.option("--tenant", help="Whom the cost is charged to.")
@click.option("--feature", help="What the cost is charged to.  [default: the workflow's name]")
@click.option("--data-class", help="Narrows the regions that the task's data may go to.")
@click.option("--budget-usd", metavar="USD", help="Lowers the cap on each task's spend.")
@click.option("--priority", type=click.IntRange(-100, 100), help="Higher goes first in its tenant.")
@click.option("--redo-of", metavar="TASK", help="The id or key of the task that this one redoes.")
@click.option("--key-column", metavar="NAME", help="Take each row's key from this column.")
@click.option("--tenant-column", metavar="NAME", help="Take each row's tenant from this column.")
@click.option("--feature-column", metavar="NAME", help="Take each row's feature from this column.")
@click.option("--again", is_flag=True, help="Run rows that were submitted before as new tasks.")
@click.option("--dry-run", is_flag=True, help="Print how a file's rows are read; submit nothing.")
@reading_options
@json_option
def submit(workflow: str, task_input: str | None, file: Path | None, **flags: Any) -> None:
    """Submit one task, or one for each row of a file.

    INPUT is JSON. Submitting a file again adds only the rows that are new or mended.
    """
    if (task_input is None) == (file is None):
        raise InvalidRequest("""give either an INPUT, such as '{"text": "Hi"}', or --file FILE""")
    if task_input is not None and _names_a_file(task_input):
        file = Path(task_input)
    misplaced = ("key", "redo_of") if file else _FILE_ONLY
    for name in misplaced:
        if flags[name]:
            fix = "use --key-column" if name == "key" else "leave it out"
            fix += "" if file else ", or give --file"
            raise InvalidRequest(f"--{name.replace('_', '-')} does not apply here; {fix}")
    options = {
        name: flags.pop(name)
        for name in ("tenant", "feature", "data_class", "budget_usd", "priority")
    }
    with Client(patience=math.inf) as client:
        if file:
            return submit_file(client, workflow, file, options, flags)
        options |= {name: flags[name] for name in ("key", "redo_of")}
        handle = client.submit(workflow, _parse(task_input or ""), **options)
        if not flags["wait"]:
            task = handle.get(steps=False) if flags["as_json"] else None
            return click.echo(json.dumps(task) if task else handle.id)
        click.echo(f"Task {handle.id}", err=True)
        with noting_ctrl_c():
            [_] = as_they_end([handle], lambda _, why: say(f"It {why}", err=True))
        if flags["as_json"]:
            click.echo(json.dumps(handle.wait()))
            handle.result()
        else:
            print_json(handle.result())


def _names_a_file(argument: str) -> bool:
    has_suffix = argument.lower().endswith(JSON_SUFFIXES + TABLE_SUFFIXES)
    # Unlike Path.is_file, this does not raise for an input that is too long to be a name.
    return has_suffix or argument == "-" or os.path.isfile(argument)  # noqa: PTH113


def _parse(written: str) -> Any:
    try:
        return parse_json(written)
    except json.JSONDecodeError as error:
        raise InvalidRequest(
            f"""INPUT is not JSON ({error}); write an object as '{{"text": "Hi"}}' """
            """and a string as '"Hi"', or give --file"""
        ) from None
    except ValueError as error:
        raise InvalidRequest(f"INPUT: {error}") from None
