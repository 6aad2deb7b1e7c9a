"""Reports as tables for a file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tierline.db.queries import Queries
from tierline.reports.columns import Row
from tierline.reports.kinds import BUDGETS, KINDS, SAVINGS, Kind
from tierline.reports.report import build_report
from tierline.reports.selection import Selection
from tierline.reports.summary import columns_of, configured_baseline, dimensions_of, kind_for


@dataclass(frozen=True, kw_only=True)
class ExportTable:
    """Its rows may be a stream."""

    name: str
    title: str
    about: str
    columns: Sequence[str]
    dimensions: Sequence[str]
    shown: Sequence[str]
    """These come first in a workbook, after the dimensions."""
    rows: Iterable[Row]
    row_count: int
    total: Row
    warnings: Sequence[str]
    findings: Sequence[str] = ()


def report_table(database: Queries, kind: Kind, selection: Selection) -> ExportTable:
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


def workbook_reports(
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
            tables.append(report_table(database, kind, replace(selection, by=by)))
    return tables, notes


def _by(kind: Kind, wanted: Sequence[str]) -> Sequence[str]:
    if wanted and kind.can_go_by(wanted) and kind is not BUDGETS:
        return wanted
    periods = [name for name in wanted if name in kind.periods and not kind.is_monthly]
    return tuple(dict.fromkeys([*(periods or ["month"]), *kind.usual_by]))
