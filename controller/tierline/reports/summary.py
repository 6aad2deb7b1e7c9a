"""Sums one kind of report over a selection."""

from collections.abc import Sequence
from typing import Any

from tierline.base.errors import InvalidRequest, suggest
from tierline.db.queries import Queries
from tierline.reports.kinds import KINDS, SAVINGS, Kind
from tierline.reports.selection import PERIODS, Selection

Summary = dict[str, Any]
"""`total`, and `rows` with their dimensions first."""

_RATES = """
    LEFT JOIN (SELECT month, per_usd FROM tierline.exchange_rates WHERE currency = :currency) rate
    ON month = date_trunc('month', day::timestamp)
"""


def kind_for(selection: Selection) -> Kind:
    """The first report that has every dimension named."""
    named = {*selection.by, *selection.only} - set(PERIODS)
    if named == {"machine"}:
        return KINDS["utilisation"]
    fitting = (kind for kind in KINDS.values() if named <= set(kind.dimensions))
    return SAVINGS if selection.baseline else next(fitting, KINDS["spend"])


def summarise(database: Queries, kind: Kind, selection: Selection) -> Summary:
    """Raises InvalidRequest."""
    if kind.is_monthly:
        selection = selection.in_whole_months()
    by, suffix = dimensions_of(kind, selection), selection.local_suffix
    sums = {name: f"coalesce(sum({name}), 0)::bigint" for name in ("lines", *kind.counts)}
    sums |= {name: f"trim_scale(coalesce(sum({name}), 0))" for name in kind.amounts}
    columns = _columns(kind, selection)
    rates = ""
    if suffix:
        rates = _RATES
        for name in filter(_is_money, kind.amounts):
            local = f"trim_scale(round(coalesce(sum({name} * per_usd), 0), 12))"
            sums[name.replace("_usd", suffix)] = local
        sums["no_rate"] = (
            "array_agg(DISTINCT to_char(day, 'YYYY-MM')) FILTER (WHERE per_usd IS NULL)"
        )
        columns["no_rate"] = "no_rate"

    groups = [PERIODS.get(name, name).format("day") for name in by]
    listed = ", ".join(groups)
    grouped = dict(zip(by, groups, strict=True)) | sums
    *rows, total = database.rows(
        f"""
        SELECT {_select(columns)} FROM (
            SELECT grouping({listed}) AS is_total, {_select(grouped)}
            FROM {kind.source} source {rates} WHERE {selection.condition()}
            GROUP BY GROUPING SETS (({listed}), ())) sums
        WHERE lines > 0 OR is_total > 0 ORDER BY is_total, {", ".join(by)}
        """,
        baseline=baseline_of(database, selection) if kind is SAVINGS else None,
        **selection.parameters,
    )
    if months := total.get("no_rate"):
        raise no_rate(selection, months)
    hidden = {*kind.hidden, "no_rate"}
    return {
        "total": {k: v for k, v in total.items() if k not in {*by, *hidden} and kind.has_total},
        "rows": [{k: v for k, v in row.items() if k not in hidden} for row in rows],
    }


def no_rate(selection: Selection, months: Sequence[str]) -> InvalidRequest:
    return InvalidRequest(
        f"there is no {selection.currency} rate for {', '.join(months)}; "
        "add it with `tierline rates import`"
    )


def columns_of(kind: Kind, selection: Selection) -> list[str]:
    """Those of the whole report's rows, also when it has none."""
    names = (*_columns(kind, selection), *kind.intervals)
    return [name for name in names if name not in kind.hidden]


def baseline_of(database: Queries, selection: Selection) -> str:
    baseline: str | None = selection.baseline or configured_baseline(database)
    if baseline is None:
        fix = "set `baseline_tier` in the config, or give --baseline"
        raise InvalidRequest(f"savings need a tier priced by the token to compare with; {fix}")
    priced = database.rows("SELECT DISTINCT tier FROM tierline.token_prices")
    if baseline not in (tiers := [row["tier"] for row in priced]):
        raise InvalidRequest(
            f"'{baseline}' is no tier priced by the token; {suggest(baseline, tiers)}"
        )
    return baseline


def configured_baseline(database: Queries) -> str | None:
    baseline: str | None = database.value("SELECT baseline_tier FROM tierline.settings")
    return baseline


def dimensions_of(kind: Kind, selection: Selection) -> tuple[str, ...]:
    known = (*kind.periods, *kind.dimensions)
    for name in selection.by:
        if name not in known:
            is_anothers = any(other.can_go_by([name]) for other in KINDS.values())
            report = f"the {kind.name} report" if is_anothers else "a report"
            raise InvalidRequest(f"{report} cannot go by '{name}'; {suggest(name, known)}")
    for name in selection.only:
        if name not in kind.dimensions:
            raise InvalidRequest(f"the {kind.name} report has no {name}; leave out that filter")
    by = tuple(selection.by) or kind.periods[:1]
    if not selection.by or (not kind.has_total and {*by} <= {*kind.periods}):
        return (*by, *kind.dimensions)
    if not kind.has_total and not {*by} >= {*kind.dimensions}:
        raise InvalidRequest("caps overlap, so they cannot be added up; leave out --by")
    return by


def _columns(kind: Kind, selection: Selection) -> dict[str, str]:
    """Each one's SQL over the sums."""
    summed = (*dimensions_of(kind, selection), *kind.counts, *kind.amounts)
    columns = {name: name for name in summed} | dict(kind.derived)
    if suffix := selection.local_suffix:
        for name in list(filter(_is_money, columns)):
            columns[name.replace("_usd", suffix)] = columns[name].replace("_usd", suffix)
    return columns


def _is_money(column: str) -> bool:
    return column.endswith("_usd")


def _select(columns: dict[str, str]) -> str:
    return ", ".join(f"{expression} AS {name}" for name, expression in columns.items())
