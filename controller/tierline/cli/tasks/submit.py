"""`tierline submit`."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.progress import Progress

from tierline.base.errors import Conflict, Forbidden, InvalidRequest, Unavailable
from tierline.base.json_output import FINAL_STATES
from tierline.base.terminal import harmless, progress_bars
from tierline.cli.display import print_json, say
from tierline.cli.options import json_option
from tierline.cli.table_files import reading_options
from tierline.client import Client, TaskHandle
from tierline.reports.step_lines import cost_of
from tierline.tables.batch import BatchFile, Entry, with_content_keys
from tierline.tables.json_rows import parse_json
from tierline.tables.source import JSON_SUFFIXES, MAX_BATCH_ROWS, TABLE_SUFFIXES
from tierline.tables.table import TableOptions

_TASK_OPTIONS = ("tenant", "feature", "data_class", "budget_usd", "priority")
_SINGLE_ONLY = ("key", "redo_of")
_MOST_NAMED_WAITS = 5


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
    options = {name: flags.pop(name) for name in _TASK_OPTIONS}
    file_only = [name for name in flags if name not in (*_SINGLE_ONLY, "wait", "as_json")]
    for name in _SINGLE_ONLY if file else file_only:
        if flags[name]:
            fix = "use --key-column" if name == "key" else "leave it out"
            fix += "" if file else ", or give --file"
            raise InvalidRequest(f"--{name.replace('_', '-')} does not apply here; {fix}")
    with Client(patience=math.inf) as client:
        if file:
            return _submit_file(client, workflow, file, options, flags)
        options |= {name: flags[name] for name in _SINGLE_ONLY}
        handle = client.submit(workflow, _parse(task_input or ""), **options)
        if not flags["wait"]:
            task = handle.get(steps=False) if flags["as_json"] else None
            return click.echo(json.dumps(task) if task else handle.id)
        click.echo(f"Task {handle.id}", err=True)
        with _noting_ctrl_c():
            [_] = _as_they_end([handle], lambda _, why: say(f"It {why}", err=True))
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


def _submit_file(
    client: Client, workflow: str, path: Path, options: dict[str, Any], flags: dict[str, Any]
) -> None:
    """Exits with 1 if a row was refused or, with --wait, a task did not complete."""
    columns = {name: flags[f"{name}_column"] for name in ("key", "tenant", "feature")}
    if flags["again"] and columns["key"]:
        raise InvalidRequest("--again cannot reuse the keys in --key-column; leave one out")
    reading = TableOptions(flags["encoding"], flags["decimal"], flags["dates"], flags["sheet"])
    given = {name: column for name, column in columns.items() if column}
    batch = BatchFile(path, client.input_schema(workflow), reading, given)
    entries = batch.read()
    if len(entries) > MAX_BATCH_ROWS:
        raise InvalidRequest(f"{path} has over {MAX_BATCH_ROWS:,} rows; split it")
    for note in batch.notes:
        say(note, err=True)
    if flags["dry_run"]:
        return _print_inputs(path, entries)

    if not (flags["again"] or columns["key"]):
        entries = with_content_keys(entries, workflow, options)
    handles = _submit_all(client, workflow, path, entries, options)
    refused = len(entries) - len(handles)
    click.echo(_describe_submission(handles, refused, flags), err=flags["as_json"])
    tasks = _wait_for_all(path, handles) if flags["wait"] and handles else {}
    if flags["as_json"]:
        for line, handle in handles:
            click.echo(json.dumps({"line": line, "id": handle.id} | tasks.get(handle.id, {})))
    if tasks:
        click.echo(_describe_ends(list(tasks.values())), err=flags["as_json"])
        if not flags["as_json"]:
            click.echo("For each task's result, see `tierline list` and `tierline show ID`.")
    if refused or any(task["state"] != "completed" for task in tasks.values()):
        raise SystemExit(1)


def _describe_submission(
    handles: list[tuple[int, TaskHandle]], refused: int, flags: dict[str, Any]
) -> str:
    new = sum(handle.is_new for _, handle in handles)
    summary = f"{new} submitted, {len(handles) - new} already there, {refused} refused."
    if refused and flags["again"]:
        summary += " Mend those rows and submit them alone: --again would repeat the others."
    elif refused:
        summary += " Mend those rows and submit the file again: the others are not repeated."
    elif new < len(handles) and not flags["key_column"]:
        summary += " To run those as new tasks, give --again."
    return summary


def _describe_ends(tasks: list[dict[str, Any]]) -> str:
    states = Counter(task["state"] for task in tasks)
    ended = ", ".join(f"{count} {state}" for state, count in states.most_common())
    resolved = sum(task["outcome"] == "resolved" for task in tasks)
    return f"{ended}; {resolved} resolved, for {cost_of(*tasks)}. See `tierline report`."


def _submit_all(
    client: Client, workflow: str, path: Path, entries: list[Entry], options: dict[str, Any]
) -> list[tuple[int, TaskHandle]]:
    handles = []
    with progress_bars() as progress:
        bar = progress.add_task("Submitting", total=len(entries))
        for entry in entries:
            try:
                if entry.problem:
                    raise InvalidRequest(entry.problem)
                handle = client.submit(workflow, entry.input, **{**options, **entry.options})
                handles.append((entry.line, handle))
            except (InvalidRequest, Conflict, Forbidden) as error:
                if _is_about_a_flag(error, entry, options):
                    progress.remove_task(bar)
                    raise
                _complain(progress, f"{path}:{entry.line}: {error}")
            except Unavailable as error:
                raise Unavailable(f"stopped at {path}:{entry.line}: {error}") from None
            progress.advance(bar)
    return handles


def _is_about_a_flag(error: Exception, entry: Entry, options: dict[str, Any]) -> bool:
    """Such a refusal would be repeated for every row. The API's starts with the option."""
    if isinstance(error, Forbidden):
        return "tenant" not in entry.options
    flags = [name for name, value in options.items() if value is not None]
    starts = [f"{name}: " for name in flags if name not in entry.options]
    return not entry.problem and str(error).startswith((*starts, "data class "))


def _wait_for_all(path: Path, handles: list[tuple[int, TaskHandle]]) -> dict[str, dict[str, Any]]:
    line_of = {handle.id: line for line, handle in handles}
    tasks = {}
    with _noting_ctrl_c(), progress_bars() as progress:

        def tell(task_id: str, news: str) -> None:
            _complain(progress, f"{path}:{line_of[task_id]}: task {task_id} {news}")

        ends = _as_they_end([handle for _, handle in handles], tell)
        for task in progress.track(ends, total=len(handles), description="Running"):
            tasks[task["id"]] = task
            if task["state"] == "failed":
                tell(task["id"], f"failed: {task['error']}")
    return tasks


def _print_inputs(path: Path, entries: list[Entry]) -> None:
    for entry in entries:
        if entry.problem:
            say(f"{path}:{entry.line}: {entry.problem}", err=True)
        else:
            click.echo(json.dumps({"input": entry.input, **entry.options}, sort_keys=True))
    if any(entry.problem for entry in entries):
        raise SystemExit(1)


def _complain(progress: Progress, line: str) -> None:
    progress.console.print(harmless(line), markup=False, highlight=False, emoji=False)


def _as_they_end(
    handles: Sequence[TaskHandle], tell: Callable[[str, str], None]
) -> Iterator[dict[str, Any]]:
    """In order, but those that wait come last, so that they hide no other's end.

    A task that waits for a person may take days, so `tell` gets its id and what it waits for.
    """
    waiting = []
    for handle in handles:
        task = handle.wait_for_state((*FINAL_STATES, "waiting"))
        if task["state"] != "waiting":
            yield task
            continue
        waiting.append(handle)
        if len(waiting) <= _MOST_NAMED_WAITS:
            tell(handle.id, f"waits for {task['waiting_for']}; see `tierline show {handle.id}`")
    for handle in waiting:
        yield handle.wait(steps=False)


@contextmanager
def _noting_ctrl_c() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        click.echo("\nStopped waiting. What was submitted goes on; see `tierline list`.", err=True)
        raise
