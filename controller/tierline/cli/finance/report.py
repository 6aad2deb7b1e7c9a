"""`tierline report`."""

import sys
from dataclasses import replace
from typing import Any

import click

from tierline.base.errors import InvalidRequest
from tierline.base.json_output import to_json
from tierline.cli.finance.report_view import print_latency, print_report, print_review
from tierline.cli.options import json_option
from tierline.cli.reading import read_only_database
from tierline.cli.selection_options import read_selection, selection_options
from tierline.reports import review as reviews
from tierline.reports.csv_text import write_csv
from tierline.reports.distributions import CALL_DIMENSIONS
from tierline.reports.kinds import KINDS
from tierline.reports.latency import latency_report
from tierline.reports.report import build_report
from tierline.reports.summary import columns_of, dimensions_of, kind_for


@click.command()
@click.option(
    "--of",
    "kind_name",
    type=click.Choice(list(KINDS)),
    help="Which report.  [default: cost, or the first that has the names in --by]",
)
@selection_options
@click.option("--review", is_flag=True, help="Cost, quality and utilisation over time.")
@click.option("--latency", is_flag=True, help="Percentiles, budgets, and what dominates.")
@click.option("--format", "form", type=click.Choice(["table", "json", "csv"]), default="table")
@json_option
def report(
    kind_name: str | None, review: bool, latency: bool, form: str, as_json: bool, **flags: Any
) -> None:
    """Cost per resolved task, and where the money and the time went."""
    form = "json" if as_json else form
    selection = read_selection(flags)
    if sum(map(bool, (kind_name, review, latency))) > 1:
        raise InvalidRequest("--of, --review and --latency each pick a report; give one")
    kind = KINDS[kind_name] if kind_name else kind_for(selection)
    if selection.by and not (review or latency):
        selection = replace(selection, by=dimensions_of(kind, selection))
    if form == "table" and not (selection.by or latency):
        selection = replace(selection, by=("month",) if review else kind.usual_by)
    with read_only_database() as database:
        if review:
            figures = reviews.review(database, selection)
        elif latency:
            figures = latency_report(database, selection)
        else:
            figures = build_report(database, kind, selection)

    if form == "json":
        # Indenting takes Python's slow encoder, and only a person needs it.
        click.echo(to_json(figures, indent=2 if sys.stdout.isatty() else None))
    elif form == "csv":
        is_of_calls = latency and {*selection.by} & {*CALL_DIMENSIONS}
        rows = figures["calls" if is_of_calls else "rows"]
        by = selection.by or (["month"] if review else [])
        blank = [*by, *figures["total"]] if latency or review else columns_of(kind, selection)
        write_csv(sys.stdout, list(rows[0] if rows else blank), rows)
        for warning in figures["warnings"]:
            click.echo(warning, err=True)
    elif latency:
        print_latency(figures)
    elif review:
        print_review(figures, selection)
    else:
        print_report(figures, kind, selection)
