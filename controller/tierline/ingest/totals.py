"""What some traces stand at in the books."""

from collections.abc import Collection
from decimal import Decimal
from typing import Any

from tierline.db.database import Database
from tierline.ingest.prices import NO_PRICE, NO_USAGE

_SHORT = {NO_PRICE: "no price", NO_USAGE: "no usage"}
_TASKS = """
    SELECT DISTINCT task_id FROM tierline.outside_traces
    WHERE trace_id = ANY (:ids) AND task_id IS NOT NULL
"""
_CALLS = f"""
    SELECT model, basis, doubt, input_tokens IS NOT NULL AS has_usage,
           count(*) FILTER (WHERE kind <> 'tool') AS calls, count(*) AS charges,
           coalesce(sum(input_tokens), 0) AS input_tokens,
           coalesce(sum(cached_input_tokens), 0) AS cached_input_tokens,
           coalesce(sum(output_tokens), 0) AS output_tokens, coalesce(sum(cost_usd), 0) AS cost_usd
    FROM tierline.standing_charges((SELECT jsonb_agg(task_id) FROM ({_TASKS}) tasks))
    WHERE trace_id = ANY (:ids) GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4
"""


def totals_of(database: Database, trace_ids: Collection[str]) -> dict[str, Any]:
    ids = list(trace_ids)
    lines = database.rows(_CALLS, ids=ids)
    counts = ("calls", "input_tokens", "cached_input_tokens", "output_tokens")
    usd = sum((line["cost_usd"] for line in lines), Decimal(0))
    return {
        "tasks": database.value(f"SELECT count(*) FROM ({_TASKS}) tasks", ids=ids),
        **{name: int(sum(line[name] for line in lines)) for name in counts},
        "cost_usd": Decimal(f"{usd.normalize():f}"),
        "unpriced": [
            {
                "model": line["model"],
                "calls": line["charges"],
                "why": _SHORT.get(line["doubt"], line["doubt"])
                or ("no price" if line["has_usage"] else "no usage"),
            }
            for line in lines
            if line["basis"] == "unpriced"
        ],
        "estimated": [
            {
                "model": line["model"],
                "calls": line["charges"],
                "cost_usd": Decimal(f"{line['cost_usd'].normalize():f}"),
                "why": line["doubt"],
            }
            for line in lines
            if line["basis"] == "estimated"
        ],
    }
