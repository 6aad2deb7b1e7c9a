"""A chart's series, as `static/charts.js` takes them."""

from collections import defaultdict
from datetime import date
from decimal import Decimal
from typing import Any

from tierline.dashboard.blocks import Chart
from tierline.dashboard.words import NO_NAME
from tierline.reports.columns import Row

# As many as the style sheet has colours.
_MOST_SERIES = 8
_MOST_RANKED = 10


def chart_spec(chart: Chart) -> dict[str, Any]:
    columns = {column.key: column for column in chart.filled_columns}
    rows = list(chart.rows)
    x = columns[chart.x or next(iter(columns))]
    if chart.style == "ranked":
        rows = sorted(rows, key=lambda row: -sum(row[key] or 0 for key in chart.y))[:_MOST_RANKED]
    if chart.split:
        series = _split(rows, x.key, chart.split, chart)
    else:
        series = {columns[y].header: [(row[x.key], row[y]) for row in rows] for y in chart.y}
    is_dated = bool(rows) and isinstance(rows[0][x.key], date)
    return {
        "style": chart.style,
        "x": {
            "form": "date" if is_dated else x.form if x.is_numeric else "text",
            "title": x.header,
        },
        "y": {"form": columns[chart.y[0]].form, "title": columns[chart.y[0]].header},
        "series": [{"name": name, "points": points} for name, points in series.items()],
        "marks": chart.marks,
        "interval": chart.interval and [[row[key] for key in chart.interval] for row in rows],
    }


def _split(rows: list[Row], x_key: str, split: str, chart: Chart) -> dict[str, list[Any]]:
    """In a stack, the smallest series are added up as one. Otherwise they are left to the table."""
    [key] = chart.y
    by_name: dict[str, dict[Any, Any]] = defaultdict(dict)
    for row in rows:
        by_name[str(row[split] or NO_NAME)][row[x_key]] = row[key]
    names = sorted(by_name, key=lambda name: -sum(y or 0 for y in by_name[name].values()))
    if len(names) > _MOST_SERIES and chart.style != "line":
        others: dict[Any, Any] = defaultdict(int)
        for name in names[_MOST_SERIES - 1 :]:
            for x, y in by_name[name].items():
                others[x] += y or 0
        kept = {name: by_name[name] for name in sorted(names[: _MOST_SERIES - 1])}
        return {name: [*points.items()] for name, points in (kept | {"All others": others}).items()}
    return {name: list(by_name[name].items()) for name in sorted(names[:_MOST_SERIES])}


def in_json(value: Decimal | date) -> float | str:
    return float(value) if isinstance(value, Decimal) else value.isoformat()
