"""The ledger's charges by the month that they were posted in."""

from psycopg import ServerCursor

from tierline.db.queries import Row, Session
from tierline.reports.notes import on_whole_months
from tierline.reports.selection import Selection
from tierline.reports.summary import no_rate

_SOURCE = """
    finance.charges f JOIN tierline.charges c ON c.id = f.charge_id
    LEFT JOIN tierline.tasks t ON t.id = f.task_id
    LEFT JOIN tierline.exchange_rates rate ON rate.month = f.period AND rate.currency = :currency
"""
POLICY_VERSION = "coalesce(t.policy_version, c.policy_version)"
_FILTERED = {"policy_version": POLICY_VERSION}
# The withdrawal of an unpriced charge would take away tokens that were never listed.
_IS_BILLED = "f.cost_usd IS NOT NULL AND NOT (c.is_withdrawal AND f.kind <> 'correction')"
# As in finance.chargeback: a charge that got its price in its own month is unpriced no more.
_IS_UNPRICED = """
    CASE WHEN f.cost_usd IS NULL THEN NOT EXISTS (
        SELECT FROM tierline.charges later
        WHERE later.task_id = c.task_id AND later.corrects_id = c.id
          AND later.kind <> 'correction' AND later.period = c.period) END
"""


class Ledger:
    def __init__(self, books: Session, selection: Selection) -> None:
        """Raises InvalidRequest."""
        self.notes = on_whole_months(selection)
        self._books = books
        self._selection = selection = selection.in_whole_months()
        conditions = [f"{_FILTERED.get(name, f'f.{name}')} = :{name}" for name in selection.only]
        conditions += ["f.period >= :since"] if selection.since else []
        conditions += ["f.period <= :until"] if selection.until else []
        self._from = f"FROM {_SOURCE} WHERE {' AND '.join(conditions) or 'true'}"
        self._local = {}
        if suffix := selection.local_suffix:
            self._local[f"cost{suffix}"] = "trim_scale(round(f.cost_usd * rate.per_usd, 12))"
        self.totals = self._add_up()
        self.amounts = {name: self.totals[name] for name in ("cost_usd", *self._local)}

    def charges(self) -> ServerCursor[Row]:
        """The columns of finance.charges, the policy's version, and any local cost."""
        added = {"policy_version": POLICY_VERSION} | self._local
        return self.stream(", ".join(["f.*", *(f"{sql} AS {name}" for name, sql in added.items())]))

    def stream(self, columns: str, *, billed_only: bool = False) -> ServerCursor[Row]:
        """`columns` may use f (finance.charges), c (the same row's table) and t (its task)."""
        billed = f"AND {_IS_BILLED}" if billed_only else ""
        query = f"SELECT {columns} {self._from} {billed} ORDER BY f.charge_id"
        return self._books.stream(query, **self._selection.parameters)

    def _add_up(self) -> Row:
        amounts = {"cost_usd": "f.cost_usd"} | self._local
        sums = (f"trim_scale(coalesce(sum({sql}), 0)) AS {name}" for name, sql in amounts.items())
        query = f"""
            SELECT count(*) AS charges, count(*) FILTER (WHERE {_IS_BILLED}) AS billed,
                   count(*) FILTER (WHERE {_IS_UNPRICED}) AS unpriced,
                   min(f.period) FILTER (WHERE rate.per_usd IS NULL) AS month_without_rate,
                   {", ".join(sums)} {self._from}
        """
        [row] = self._books.rows(query, **self._selection.parameters)
        if self._local and row["month_without_rate"]:
            raise no_rate(self._selection, [f"{row['month_without_rate']:%Y-%m}"])
        return row
