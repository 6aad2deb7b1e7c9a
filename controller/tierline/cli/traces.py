"""`tierline traces`."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.base.text import storable
from tierline.cli.display import print_fields, print_json
from tierline.cli.options import json_option
from tierline.db.migrate import open_database
from tierline.ingest.conventions import as_name
from tierline.ingest.importing import import_traces
from tierline.project.project import Project
from tierline.reports.figures import usd
from tierline.server.startup import publish_if_first

_COUNTS = {
    "spans": "{spans:,} ({new_spans:,} new)",
    "tasks": "{tasks:,}",
    "calls": "{calls:,}",
    "tokens": "{input_tokens:,} in ({cached_input_tokens:,} cached), {output_tokens:,} out",
}
_FIXES = {
    "no price": "add a tier with that model and a price, and import again",
    "no usage": "have the agent record token counts",
}


@click.group()
def traces() -> None:
    """OpenTelemetry traces of agents that run elsewhere."""


@traces.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--tenant", metavar="NAME", help="For traces with no tierline.tenant.")
@click.option("--feature", metavar="NAME", help="For traces with no tierline.feature.")
@click.option("--workflow", metavar="NAME", help="For traces with no tierline.workflow.")
@json_option
def import_files(files: tuple[Path, ...], as_json: bool, **given: str | None) -> None:
    """Book the traces in OTLP files as tasks.

    A file is JSON, JSON Lines, a Tempo export or protobuf, with or without gzip. Importing it
    again charges nothing twice.
    """
    defaults = {name: value for name, value in given.items() if value is not None}
    for name, value in defaults.items():
        if as_name(storable(value)) != value:
            raise InvalidRequest(f"--{name} is not a name; give 1 to 256 printable characters")
    project = Project()
    with closing(open_database()) as database:
        publish_if_first(database, project)
        totals = import_traces(database, project.config, files, defaults)
    if as_json:
        print_json(totals)
    elif totals["spans"]:
        print_fields(_fields(totals))
    if totals["problems"]:
        raise InvalidRequest("\n".join(totals["problems"]))


def _fields(totals: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from ((label, line.format(**totals)) for label, line in _COUNTS.items())
    yield "cost", usd(totals["cost_usd"]) + ", without the unpriced" * bool(totals["unpriced"])
    for line in totals["unpriced"]:
        why = line["why"]
        reason = f", with {why}; {_FIXES[why]}" if why in _FIXES else f": {why}"
        yield "unpriced", _some(line) + reason
    for line in totals["estimated"]:
        why = f": {line['why']}" if line["why"] else ""
        yield "estimated", f"{_some(line)}, at {usd(line['cost_usd'])}{why}"


def _some(line: dict[str, Any]) -> str:
    return f"{line['calls']:,} of {line['model'] or 'an unnamed model'}"
