"""`tierline reconcile`."""

from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import click

from tierline.base.errors import InvalidRequest
from tierline.base.json_output import to_json
from tierline.base.terminal import harmless, print_table
from tierline.cli.options import config_option, json_option
from tierline.cli.table_options import pairs, table_options
from tierline.db.migrate import open_database
from tierline.files import reconciliation
from tierline.files.bills import ModelNames, read_bill
from tierline.files.reconciliation import Line
from tierline.reports.figures import usd
from tierline.tables.table import TableOptions

_HELD = {
    "open-day": ("day not over", "on a day that has not ended"),
    "unused": ("model never used", "for models that the ledger had never used"),
    "missing": ("not in the file", "for charges that the file does not have"),
    "partial": ("bill too low", "where the file seems to cover only some of the calls"),
    "shared": ("other tiers too", "where other tiers called the model that day"),
}
_SUMMED = ("bill_usd", "ledger_usd", "difference_usd", "posted_before_usd", "estimated_usd")


@click.command()
@config_option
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
    type=click.Choice(list(_HELD)),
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
    zone = _zone(timezone)
    given = pairs(models, "--model", "THEIRS=OURS")
    bill = read_bill(file, table, zone)
    database = open_database()
    side = reconciliation.pick_side(database, provider, tier)
    names = ModelNames(side.tiers_by_model, given, ignore)
    lines = reconciliation.reconcile(
        database, bill, side, names, zone, post=post and not bill.problems, include=include
    )
    total = _total(lines)
    warnings = _warnings(lines, total)
    if unexplained := reconciliation.unexplained(lines, names):
        warnings.insert(0, _unexplained(unexplained))
    if side.other_tiers:
        warnings.append(
            f"Left out tiers that call the same models there: {', '.join(side.other_tiers)}. "
            "If the bill covers them, give --provider in place of --tier."
        )
    if bill.problems:
        warnings.append(f"Bad rows: {len(bill.problems)}. Nothing is posted until they are mended.")
    for note in [*bill.notes, *(f"{file}:{p.line}: {p.message}" for p in bill.problems)]:
        click.echo(harmless(" ".join(note.splitlines())), err=True)
    if as_json:
        result = {
            "provider": side.provider,
            "tier": side.tier,
            "timezone": zone.key,
            "total": total,
            "rows": list(map(asdict, lines)),
            "warnings": warnings,
            "problems": list(map(asdict, bill.problems)),
        }
        click.echo(to_json(result, indent=2))
    else:
        click.echo(harmless(f"{side.provider}, {bill.first_day} to {bill.last_day} in {zone}\n"))
        _print_lines(lines, total)
        verdict = [] if bill.problems else [_verdict(lines, total)]
        click.echo("\n" + harmless("\n".join([*warnings, *verdict])))
    if bill.problems:
        raise SystemExit(1)


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InvalidRequest(
            f"'{name}' is not a time zone; write one such as UTC or America/Los_Angeles"
        ) from None


def _difference_usd(lines: list[Line], status: str) -> Decimal:
    return sum((line.difference_usd for line in lines if line.status == status), Decimal(0))


def _total(lines: list[Line]) -> dict[str, Any]:
    total: dict[str, Any] = {
        n: sum((getattr(line, n) or 0 for line in lines), Decimal(0)) for n in _SUMMED
    }
    total["posted_usd"] = _difference_usd(lines, "posted")
    unpriced = {"unpriced_charges": sum(line.unpriced_charges for line in lines)}
    return {name: amount.normalize() for name, amount in total.items()} | unpriced


def _warnings(lines: list[Line], total: dict[str, Any]) -> list[str]:
    warnings = [
        f"Held back: {usd(_difference_usd(lines, status))} {why}. --include {status} posts it."
        for status, (_, why) in _HELD.items()
        if any(line.status == status for line in lines)
    ]
    if amount := total["posted_before_usd"]:
        warnings.append(f"The ledger includes {usd(amount)} of differences posted before.")
    if count := total["unpriced_charges"]:
        warnings.append(f"Unpriced charges: {count}. Their cost is part of the difference.")
    return warnings


def _unexplained(lines: list[Line]) -> str:
    months = ", ".join(sorted({f"{line.day:%Y-%m}" for line in lines}))
    names = ", ".join(sorted({f"'{line.model}'" for line in lines}))
    return (
        f"Nothing is posted for {months} while these match no model in the ledger: {names:.500}.\n"
        "Give --model THEIRS=OURS if one is part of a model's cost, "
        "or --ignore THEIRS if it is not Tierline's."
    )


def _verdict(lines: list[Line], total: dict[str, Any]) -> str:
    statuses = {line.status for line in lines}
    if "posted" in statuses:
        return f"The table shows the ledger as it was. Posted {usd(total['posted_usd'])}."
    if "differs" in statuses:
        return f"--post would post {usd(_difference_usd(lines, 'differs'))}."
    return "There is nothing to post."


def _print_lines(lines: list[Line], total: dict[str, Any]) -> None:
    def figures(row: dict[str, Any]) -> list[str]:
        return [usd(row[f"{name}_usd"]) for name in ("bill", "ledger", "difference", "estimated")]

    def status(line: Line) -> str:
        return _HELD[line.status][0] if line.status in _HELD else line.status

    print_table(
        ["day", "model", ">bill", ">ledger", ">difference", ">estimated", "status"],
        [
            *((line.day, line.model, *figures(asdict(line)), status(line)) for line in lines),
            ("total", "", *figures(total), ""),
        ],
    )
