"""Reports as tables for a file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tierline.db.queries import Queries
from tierline.reports.kinds import BUDGETS, KINDS, SAVINGS, Kind
from tierline.reports.report import build_report
from tierline.reports.selection import Selection
from tierline.reports.summary import columns_of, configured_baseline, dimensions_of, kind_for


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Iterable[Mapping[Any, Any]]
    row_count: int
    total: Mapping[str, Any]
    warnings: Sequence[str] = ()
    findings: Sequence[str] = ()
    dimensions: Sequence[str] = ()


@dataclass(frozen=True)
class Reports:
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def report_table(database: Queries, kind: Kind, selection: Selection) -> Table:
    report = build_report(database, kind, selection)
    rows, by, columns = report["rows"], dimensions_of(kind, selection), columns_of(kind, selection)
    notes = report["warnings"], report["findings"]
    return Table(kind.name, columns, rows, len(rows), report["total"], *notes, by)


def workbook_reports(database: Queries, names: Sequence[str], selection: Selection) -> Reports:
    """Those named, else each that the selection can be put to."""
    if names:
        kinds = [KINDS[name] for name in names]
        return Reports(
            [
                report_table(database, k, replace(selection, by=selection.by or _by(k, ())))
                for k in kinds
            ]
        )
    if not any(set(selection.by) <= {*k.periods, *k.dimensions} for k in KINDS.values()):
        # For its error, which names the dimension.
        dimensions_of(kind_for(selection), selection)
    reports = Reports()
    for kind in KINDS.values():
        if lacking := [name for name in selection.only if name not in kind.dimensions]:
            reports.notes.append(f"The {kind.name} report is left out: it has no {lacking[0]}.")
        elif kind is not SAVINGS or selection.baseline or configured_baseline(database):
            grouped = replace(selection, by=_by(kind, selection.by))
            reports.tables.append(report_table(database, kind, grouped))
    return reports


def _by(kind: Kind, wanted: Sequence[str]) -> Sequence[str]:
    if wanted and set(wanted) <= {*kind.periods, *kind.dimensions} and kind is not BUDGETS:
        return wanted
    periods = [name for name in wanted if name in kind.periods and not kind.is_monthly]
    return tuple(dict.fromkeys([*(periods or ["month"]), *kind.usual_by]))
