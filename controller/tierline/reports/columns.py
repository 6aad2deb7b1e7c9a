"""How tables are laid out: what each column is called, and how its values are written.

The terminal, the dashboard and the workbook all go by this. A column's name usually says enough:
`rework_cost_usd` is headed "Rework cost", and written in dollars.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from datetime import tzinfo
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from tierline.reports.figures import duration, moment, percent, usd

Row = Mapping[str, Any]
Form = Literal["text", "code", "count", "number", "usd", "percent", "ms", "time"]
Tone = Literal["info", "good", "warning", "bad"]

DASH = "\u2013"
_FORM_BY_ENDING: dict[tuple[str, ...], Form] = {
    ("_usd",): "usd",
    ("_rate", "_rate_low", "_rate_high", "_share", "quality", "utilisation"): "percent",
    ("_per_s",): "number",
    ("_ms",): "ms",
    ("_at",): "time",
}
# Where the name's own words will not do. Headers are short; labels are for where there is room.
_HEADERS = {
    "cost_per_resolved_usd": "Per resolved",
    "loaded_cost_per_resolved_usd": "Loaded",
    "cost_per_resolved_low_usd": "95% from",
    "cost_per_resolved_high_usd": "95% to",
    "rework_rate": "Rework",
    "rework_rate_low": "95% from",
    "rework_rate_high": "95% to",
    "escalation_rate": "Escalated",
    "cost_per_accepted_usd": "Per accepted",
    "rejected_cost_usd": "On rejected",
    "failed_cost_usd": "On failed tasks",
    "wasted_cost_usd": "Wasted",
    "late_cost_usd": "From earlier months",
    "valued_tasks": "With a value",
    "used_share": "Used",
    "prefill_tokens_per_s": "Prefill tokens/s",
    "decode_tokens_per_s": "Decode tokens/s",
    "hop_p95_ms": "Network p95",
    "cache_hit_rate": "Cached",
    "activated_at": "Since",
}
_LABELS = {
    "cost_per_resolved": "Cost per resolved task",
    "loaded_cost_per_resolved": "Loaded cost per resolved task",
    "cost_per_resolved_low": "Cost per resolved, 95% low",
    "cost_per_resolved_high": "Cost per resolved, 95% high",
    "rework_rate_low": "Rework rate, 95% low",
    "rework_rate_high": "Rework rate, 95% high",
    "cost_per_accepted": "Cost per accepted answer",
    "rejected_cost": "Spent on rejected answers",
    "failed_cost": "Spent on failed tasks",
    "late_cost": "From earlier months",
    "posted_cost": "Chargeback: all that was posted",
    "reached": "Cap reached",
    "adjustment": "Differences from bills",
    "eval_cost": "Evals",
    "over_hold_charges": "Charges above their hold",
    "idle_pending": "Idle time still to post",
    "used_share": "Budget used",
    "forecast": "Month-end forecast",
    "week": "Week from",
}


@dataclass(frozen=True)
class Column:
    key: str
    header: str = ""
    """Made from the key if it is left out, as is `form`."""
    form: Form | None = None
    _: KW_ONLY
    blank: str = DASH
    text: Callable[[Row], str] | None = None
    """Writes the cell, where its form is not enough."""
    bar: bool = False
    """Draws a bar beside it: out of 100% for a percentage, else out of the column's largest."""
    link: Callable[[Row], str | None] | None = None
    tone: Callable[[Row], Tone | None] | None = None
    """On a page, shows the cell as a badge."""

    @property
    def is_numeric(self) -> bool:
        return self.form not in ("text", "code", "time")

    def filled(self, sample: Any) -> "Column":
        """With a header and a form, where it had none."""
        forms = [form for endings, form in _FORM_BY_ENDING.items() if self.key.endswith(endings)]
        if isinstance(sample, int | float | Decimal) and not isinstance(sample, bool):
            forms.append("count" if isinstance(sample, int) else "number")
        form = self.form or next(iter(forms), "text")
        return replace(self, header=self.header or header_of(self.key), form=form)

    def shown(self, row: Row, zone: tzinfo | None = None) -> str:
        if self.text:
            return self.text(row)
        if (value := row.get(self.key)) is None or value == "":
            return self.blank
        if isinstance(value, bool):
            return "Yes" if value else "No"
        match self.form:
            case "usd":
                return usd(str(value))
            case "percent":
                return percent(value)
            case "ms":
                return duration(float(value))
            case "count":
                return f"{value:,.0f}"
            case "number":
                return f"{value:,.1f}" if abs(value) >= 10 else f"{float(value):.3g}"
            case "time":
                return moment(value, zone)
        return str(value)

    def bar_share(self, row: Row, rows: Sequence[Row]) -> float:
        largest = 1 if self.form == "percent" else max(each[self.key] or 0 for each in rows)
        return min(max(float(row[self.key] or 0) / float(largest), 0), 1) if largest > 0 else 0


Columns = Sequence[Column | str]


@dataclass(frozen=True)
class Table:
    """On a page, `?download=ID` gives it as CSV, with every row and every field of them."""

    id: str
    title: str
    rows: Sequence[Row]
    columns: Columns
    _: KW_ONLY
    total: Row | None = None
    about: str = ""
    when_empty: str = "Nothing matches."
    most_rows: int = 50
    """That a page shows."""
    half: bool = False
    """Half as wide as a page, where there is room."""

    @cached_property
    def filled_columns(self) -> list[Column]:
        return filled(self.columns, self.rows)


def filled(columns: Columns, rows: Sequence[Row]) -> list[Column]:
    given = (Column(column) if isinstance(column, str) else column for column in columns)
    return [
        column.filled(next((r[column.key] for r in rows if r.get(column.key) is not None), None))
        for column in given
    ]


def header_of(key: str) -> str:
    words = re.sub("_(usd|ms|at)$", "", key).replace("_", " ")
    return _HEADERS.get(key) or (words if re.match(r"p\d", key) else words.capitalize())


def label_of(key: str) -> str:
    stem = key.removesuffix("_usd")
    return _LABELS.get(stem) or stem.replace("_", " ").capitalize()
