"""Imports monthly exchange rates."""

import re
from collections import defaultdict
from datetime import date

from tierline.db.database import Database
from tierline.ledger.exchange_rates import Rate, put_rate
from tierline.tables.rows import RowResult, by_line, lines_named
from tierline.tables.sheet import Column, Sheet

COLUMNS = (
    Column("month", "month", ["period", "date"], required=True),
    Column("currency", "text", ["currency_code", "iso_code", "code", "ccy"], required=True),
    Column(
        "per_usd",
        "number",
        ["units_per_usd", "rate_per_usd", "rate", "exchange_rate", "fx_rate"],
        required=True,
    ),
)


def import_rates(database: Database, sheet: Sheet, *, dry_run: bool) -> list[RowResult]:
    """A status is added, replaced, unchanged or refused."""
    results = list(sheet.problems)
    rates: dict[tuple[date, str], list[tuple[int, Rate]]] = defaultdict(list)
    for row in sheet.rows:
        try:
            rate = _rate(row)
        except ValueError as error:
            results.append(RowResult(row.line, "refused", str(error)))
        else:
            rates[rate.month, rate.currency].append((row.line, rate))
    for rows in rates.values():
        (line, rate), *others = rows
        if any(other != rate for _, other in others):
            problem = (
                f"{lines_named([n for n, _ in rows])} give different rates for {rate.currency} "
                f"in {rate.month:%Y-%m}; keep one"
            )
            result = RowResult(line, "refused", problem, rate.shown())
        else:
            result = _put(database, line, rate, dry_run)
        status = "refused" if result.problem else "unchanged"
        results += [result, *(RowResult(n, status, result.problem, r.shown()) for n, r in others)]
    return by_line(results)


def _rate(row: RowResult) -> Rate:
    month, currency, per_usd = (row.values[column.name] for column in COLUMNS)
    if not re.fullmatch("[A-Za-z]{3}", currency):
        raise ValueError(f"'{currency:.60}' is not a currency's ISO code; write it as EUR")
    if not 1970 < month.year < 2200:
        raise ValueError(f"the month reads as the year {month.year}; write it as 2026-03")
    if per_usd <= 0:
        raise ValueError(f"{per_usd} is not above zero; write how much one US dollar buys")
    if currency.upper() == "USD" and per_usd != 1:
        raise ValueError("one US dollar is 1 USD; name the other currency, with its units for $1")
    return Rate(month, currency.upper(), per_usd)


def _put(database: Database, line: int, rate: Rate, dry_run: bool) -> RowResult:
    previous, is_closed = put_rate(database, rate, dry_run=dry_run)
    if previous is None:
        return RowResult(line, "added", None, rate.shown())
    if previous == rate.per_usd:
        return RowResult(line, "unchanged", None, rate.shown())
    if is_closed:
        problem = (
            f"{rate.month:%Y-%m} is closed, with {rate.currency} at {previous:f}; "
            "restore that rate, or delete the row"
        )
        return RowResult(line, "refused", problem, rate.shown())
    return RowResult(line, "replaced", None, rate.shown() | {"previous": f"{previous:f}"})
