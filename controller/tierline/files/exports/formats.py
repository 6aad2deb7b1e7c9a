"""Picks the tables that an export holds, and writes them in its format."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from tierline.base.errors import InvalidRequest
from tierline.db.database import Database
from tierline.db.queries import Queries, Session
from tierline.files.exports import focus
from tierline.files.exports.ledger import Ledger
from tierline.files.exports.output import opened, save_csv
from tierline.files.exports.workbook import ExportTable, write_workbook
from tierline.reports.figures import usd
from tierline.reports.kinds import BUDGETS, KINDS, SAVINGS, Kind
from tierline.reports.report import build_report
from tierline.reports.selection import Selection
from tierline.reports.summary import columns_of, configured_baseline, dimensions_of, kind_for

CHARGES = "charges"


def export_books(
    database: Database, form: str, path: Path, names: Sequence[str], selection: Selection
) -> list[str]:
    """Returns what the user should be told."""
    write = {"csv": _csv, "xlsx": _xlsx, "focus": _focus}[form]
    # As of one moment, so that all sheets agree, and with times in the books' zone.
    with database.snapshot() as books:
        books.rows("SELECT set_config('timezone', tierline.timezone(), true)")
        return write(books, path, names, selection)


def _csv(books: Session, path: Path, names: Sequence[str], selection: Selection) -> list[str]:
    if len(names) > 1:
        raise InvalidRequest("a CSV file holds one table; give one --of, or --format xlsx")
    if CHARGES in names:
        _refuse_grouping(selection)
        table = _charges_table(Ledger(books, selection))
    else:
        table = _report_table(books, KINDS[names[0]] if names else kind_for(selection), selection)
    save_csv(path, table.columns, table.rows, for_excel=True)
    return [*table.warnings, f"Exported rows of {table.name}: {table.row_count:,}."]


def _xlsx(books: Session, path: Path, names: Sequence[str], selection: Selection) -> list[str]:
    tables, notes = _workbook_reports(books, [n for n in names if n != CHARGES], selection)
    now = datetime.now(ZoneInfo(books.value("SELECT tierline.timezone()")))
    if CHARGES in names:
        tables.append(_charges_table(Ledger(books, selection)))
    with opened(path) as file:
        write_workbook(file, tables, selection, notes, now)
    written = ", ".join(["summary", *(table.name for table in tables if table.row_count)])
    return [*notes, f"Exported sheets: {written}."]


def _focus(books: Session, path: Path, names: Sequence[str], selection: Selection) -> list[str]:
    if set(names) - {CHARGES}:
        raise InvalidRequest("FOCUS holds charges, not a report; leave out --of")
    if selection.local_suffix:
        raise InvalidRequest("FOCUS is in the ledger's US dollars; leave out --currency")
    _refuse_grouping(selection)
    ledger = Ledger(books, selection)
    save_csv(path, focus.COLUMNS, focus.focus_rows(ledger), for_excel=False)
    totals, notes = ledger.totals, list(ledger.notes)
    if unpriced := totals["unpriced"]:
        notes.append(
            f"Unpriced charges left out: {unpriced:,}. The true cost is higher; "
            "`--format csv --of charges` lists them."
        )
    return [*notes, f"Exported charges: {totals['billed']:,}, for {usd(totals['cost_usd'])}."]


def _refuse_grouping(selection: Selection) -> None:
    if selection.by or selection.baseline:
        flag = "--by" if selection.by else "--baseline"
        raise InvalidRequest(f"charges are exported one by one; leave out {flag}")


def _charges_table(ledger: Ledger) -> ExportTable:
    rows, totals, warnings = ledger.charges(), ledger.totals, list(ledger.notes)
    if unpriced := totals["unpriced"]:
        warnings.append(f"Unpriced charges: {unpriced:,}. Their cost is left empty.")
    columns = [column.name for column in rows.description or ()]
    return ExportTable(
        name=CHARGES,
        title="Charges",
        about="The ledger, one row a charge. An empty cost is unpriced, not free.",
        columns=columns,
        dimensions=columns[:1],
        shown=("period", "incurred_at", "tenant", "feature", "kind", "basis", "cost_usd"),
        rows=rows,
        row_count=totals["charges"],
        total=ledger.amounts,
        warnings=warnings,
    )


def _report_table(database: Queries, kind: Kind, selection: Selection) -> ExportTable:
    report = build_report(database, kind, selection)
    return ExportTable(
        name=kind.name,
        title=kind.title,
        about=kind.about,
        columns=columns_of(kind, selection),
        dimensions=dimensions_of(kind, selection),
        shown=kind.shown,
        row_count=len(report["rows"]),
        **{part: report[part] for part in ("rows", "total", "warnings", "findings")},
    )


def _workbook_reports(
    database: Queries, names: Sequence[str], selection: Selection
) -> tuple[list[ExportTable], list[str]]:
    """Those named, else each that the selection can be put to; and notes on those left out."""
    if not (names or any(kind.can_go_by(selection.by) for kind in KINDS.values())):
        # For its error, which names the dimension.
        dimensions_of(kind_for(selection), selection)
    tables, notes = [], []
    for kind in map(KINDS.__getitem__, names or KINDS):
        by = (names and selection.by) or _by(kind, selection.by)
        if not names and (lacking := [n for n in selection.only if n not in kind.dimensions]):
            notes.append(f"The {kind.name} report is left out: it has no {lacking[0]}.")
        elif names or kind is not SAVINGS or selection.baseline or configured_baseline(database):
            tables.append(_report_table(database, kind, replace(selection, by=by)))
    return tables, notes


def _by(kind: Kind, wanted: Sequence[str]) -> Sequence[str]:
    if wanted and kind.can_go_by(wanted) and kind is not BUDGETS:
        return wanted
    periods = [name for name in wanted if name in kind.periods and not kind.is_monthly]
    return tuple(dict.fromkeys([*(periods or ["month"]), *kind.usual_by]))
