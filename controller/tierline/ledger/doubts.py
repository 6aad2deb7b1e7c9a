"""Why charges are estimated or unpriced."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tierline.db.queries import Queries

_NEWEST_DOUBTS = 2000
_DAY_STARTS = "CAST({} AS timestamp) AT TIME ZONE tierline.timezone()"
_CONDITIONS = {
    "since": "incurred_at >= " + _DAY_STARTS.format("CAST(:since AS date)"),
    "until": "incurred_at < " + _DAY_STARTS.format("CAST(:until AS date) + 1"),
}


def charges_in(scope: Mapping[str, Any]) -> str:
    """A condition on columns, and on the days `since` and `until`. None leaves one open."""
    given = (name for name, value in scope.items() if value is not None)
    return " AND ".join(_CONDITIONS.get(name, f"{name} = :{name}") for name in given) or "true"


def commonest_doubts(database: Queries, **scope: Any) -> list[str]:
    """The reasons among the newest charges in doubt."""
    query = f"""
        SELECT doubt FROM tierline.doubts WHERE row_id IN (
            SELECT id FROM tierline.charges
            WHERE basis IN ('estimated', 'unpriced') AND {charges_in(scope)}
            ORDER BY incurred_at DESC LIMIT {_NEWEST_DOUBTS}) ORDER BY doubt
    """
    counts = Counter(row["doubt"] for row in database.rows(query, **scope))
    return [doubt for doubt, _ in counts.most_common()]
