"""`tierline traces`."""

from pathlib import Path
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.base.json_output import to_json
from tierline.base.terminal import harmless
from tierline.base.text import storable
from tierline.cli.options import config_option, json_option
from tierline.db.migrate import open_database
from tierline.ingest.booking import Bookings
from tierline.ingest.conventions import as_name
from tierline.ingest.files import read_file
from tierline.ingest.totals import totals_of
from tierline.ledger.bookkeeping import fold_changes
from tierline.project.project import Project
from tierline.reports.figures import usd
from tierline.server.startup import publish_if_first

_FIXES = {
    "no price": "add a tier with that model and a price, and import again",
    "no usage": "have the agent record token counts",
}


@click.group()
def traces() -> None:
    """OpenTelemetry traces of agents that run elsewhere."""


@traces.command("import")
@config_option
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
    database = open_database()
    publish_if_first(database, project)
    bookings = Bookings(database, project.config)
    counts = {"spans": 0, "new_spans": 0, "rejected_spans": 0}
    trace_ids: set[str] = set()
    problems = []
    for path in files:
        try:
            delivery = read_file(path)
        except InvalidRequest as error:
            problems.append(str(error))
            continue
        counts["spans"] += len(delivery.spans)
        counts["new_spans"] += bookings.book(delivery.spans, defaults, reject=delivery.reject)
        counts["rejected_spans"] += delivery.rejected
        trace_ids.update(span.trace_id for span in delivery.spans)
        if delivery.rejected:
            problems.append(f"{path}: {delivery.problem} ({delivery.rejected:,} rejected in all)")
    fold_changes(database)
    totals = counts | totals_of(database, trace_ids)
    database.close()
    if as_json:
        click.echo(to_json(totals | {"problems": problems}, indent=2))
    elif trace_ids:
        _print(totals)
    if problems:
        raise InvalidRequest("\n".join(problems))


def _print(totals: dict[str, Any]) -> None:
    lines = [
        ("spans", "{spans:,} ({new_spans:,} new)".format(**totals)),
        ("tasks", f"{totals['tasks']:,}"),
        ("calls", f"{totals['calls']:,}"),
        (
            "tokens",
            "{input_tokens:,} in ({cached_input_tokens:,} cached), {output_tokens:,} out".format(
                **totals
            ),
        ),
        (
            "cost",
            usd(totals["cost_usd"]) + (", without the unpriced" if totals["unpriced"] else ""),
        ),
    ]
    for line in totals["unpriced"]:
        why = line["why"]
        reason = f", with {why}; {_FIXES[why]}" if why in _FIXES else f": {why}"
        lines.append(("unpriced", _some(line) + reason))
    for line in totals["estimated"]:
        why = f": {line['why']}" if line["why"] else ""
        lines.append(("estimated", f"{_some(line)}, at {usd(line['cost_usd'])}{why}"))
    for label, text in lines:
        click.echo(f"{label:<10}{harmless(text)}")


def _some(line: dict[str, Any]) -> str:
    return f"{line['calls']:,} of {line['model'] or 'an unnamed model'}"
