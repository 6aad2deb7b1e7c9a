"""Submits a task for each row of a file, and waits for them."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import click
from rich.progress import Progress

from tierline.base.errors import Conflict, Forbidden, InvalidRequest, Unavailable
from tierline.base.terminal import harmless, progress_bars
from tierline.cli.display import say
from tierline.cli.tasks.submit_wait import as_they_end, noting_ctrl_c
from tierline.client import Client, TaskHandle
from tierline.reports.step_lines import cost_of
from tierline.tables.batch import BatchFile, Entry, with_content_keys
from tierline.tables.file_limits import MAX_BATCH_ROWS
from tierline.tables.table import TableOptions


def submit_file(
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
    with noting_ctrl_c(), progress_bars() as progress:

        def tell(task_id: str, news: str) -> None:
            _complain(progress, f"{path}:{line_of[task_id]}: task {task_id} {news}")

        ends = as_they_end([handle for _, handle in handles], tell)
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
