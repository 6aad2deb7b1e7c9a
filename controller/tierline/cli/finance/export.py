"""`tierline export`."""

import sys
from pathlib import Path
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import say
from tierline.cli.reading import read_selection, selection_options
from tierline.db.migrate import open_database
from tierline.files.exports.formats import export_books
from tierline.reports.kinds import KINDS

_SUFFIXES = {".focus.csv": "focus", ".csv": "csv", ".xlsx": "xlsx"}


@click.command()
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "xlsx", "focus"]),
    help="[default: by the file's ending: .csv, .xlsx or .focus.csv]",
)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="The file to write, or - for standard output.",
)
@click.option(
    "--of",
    "names",
    multiple=True,
    type=click.Choice([*KINDS, "charges"]),
    help="A report, or the ledger; a workbook takes several.  [default: cost; all reports in xlsx]",
)
@selection_options
def export(form: str | None, output: Path, names: tuple[str, ...], **flags: Any) -> None:
    """Write reports or the ledger as CSV, an Excel workbook or FinOps FOCUS."""
    selection, form = read_selection(flags), _format(form, output)
    for note in export_books(open_database(), form, output, list(dict.fromkeys(names)), selection):
        say(note, err=True)


def _format(given: str | None, output: Path) -> str:
    is_stdout = str(output) == "-"
    endings = (form for ending, form in _SUFFIXES.items() if output.name.lower().endswith(ending))
    implied = next(endings, None)
    if not (form := given or implied or ("csv" if is_stdout else None)):
        raise InvalidRequest(f"{output} does not say its format; give --format csv, xlsx or focus")
    if implied and (form == "xlsx") != (implied == "xlsx"):
        ending = ".xlsx" if form == "xlsx" else ".csv"
        raise InvalidRequest(f"{output} would not open as {form}; end its name with {ending}")
    if form == "xlsx" and is_stdout and sys.stdout.isatty():
        raise InvalidRequest("a terminal cannot show a workbook; give -o FILE.xlsx")
    return form
