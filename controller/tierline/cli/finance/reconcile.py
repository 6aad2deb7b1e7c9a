"""`tierline reconcile`."""

from pathlib import Path
from zoneinfo import ZoneInfo

import click

from tierline.base.errors import InvalidRequest
from tierline.cli.display import print_json, print_paragraph, print_rows, say
from tierline.cli.options import json_option
from tierline.cli.table_files import pairs, table_options
from tierline.db.migrate import open_database
from tierline.files import reconciliation
from tierline.files.bill_report import HELD_BACK, bill_report, verdict_on
from tierline.files.bills import ModelNames, read_bill
from tierline.reports.columns import Column
from tierline.tables.table import TableOptions

_COLUMNS = (
    *("day", "model", "bill_usd", "ledger_usd", "difference_usd", "estimated_usd"),
    Column("status", text=lambda row: HELD_BACK.get(row["status"], [row["status"]])[0]),
)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--provider", metavar="HOST", help="Whose bill it is.  [default: the only one]")
@click.option("--tier", metavar="NAME", help="Compare with this tier's charges only.")
@click.option("--timezone", default="UTC", show_default=True, help="Of the provider's days.")
@click.option(
    "--model",
    "models",
    multiple=True,
    metavar="THEIRS=OURS",
    help="The ledger's name for a model in the file. Can be repeated.",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="THEIRS",
    help="A line in the file that is not Tierline's; * stands for any text. Can be repeated.",
)
@click.option("--post", is_flag=True, help="Post the differences to the ledger.")
@click.option(
    "--include",
    multiple=True,
    type=click.Choice(list(HELD_BACK)),
    help="Post the differences that are held back for this reason. Can be repeated.",
)
@table_options
@json_option
def reconcile(
    file: Path,
    provider: str | None,
    tier: str | None,
    timezone: str,
    models: tuple[str, ...],
    ignore: tuple[str, ...],
    post: bool,
    include: tuple[str, ...],
    table: TableOptions,
    as_json: bool,
) -> None:
    """Compare the ledger with a provider's cost export, by day and model.

    The file is CSV, xlsx or JSON Lines, with columns for day, model and cost.
    """
    try:
        zone = ZoneInfo(timezone)
    except (KeyError, ValueError, OSError):
        raise InvalidRequest(
            f"'{timezone}' is not a time zone; write one such as UTC or America/Los_Angeles"
        ) from None
    given = pairs(models, "--model", "THEIRS=OURS")
    bill = read_bill(file, table, zone)
    database = open_database()
    side = reconciliation.pick_side(database, provider, tier)
    names = ModelNames(side.tiers_by_model, given, ignore)
    lines = reconciliation.reconcile(
        database, bill, side, names, zone, post=post and not bill.problems, include=include
    )
    report = bill_report(lines, bill, side, names, zone)
    for note in [*bill.notes, *(f"{file}:{p.line}: {p.problem}" for p in bill.problems)]:
        say(" ".join(note.splitlines()), err=True)
    if as_json:
        print_json(report)
    else:
        say(f"{side.provider}, {bill.first_day} to {bill.last_day} in {zone}\n")
        print_rows(report["rows"], _COLUMNS, report["total"])
        print_paragraph(report["warnings"] + ([] if bill.problems else [verdict_on(lines)]))
    if bill.problems:
        raise SystemExit(1)
