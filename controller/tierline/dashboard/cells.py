"""How a table's values are written."""

import json
import re
from dataclasses import replace
from datetime import datetime, tzinfo
from decimal import Decimal
from typing import Any

from markupsafe import Markup, escape

from tierline.dashboard.blocks import Column, Form, Table
from tierline.reports.figures import duration, usd

NO_NAME = "(none)"
NUMERIC: tuple[Form, ...] = ("count", "number", "usd", "percent", "ms")
_FORM_BY_ENDING: dict[str, Form] = {
    "_usd": "usd",
    "_rate": "percent",
    "_share": "percent",
    "_ms": "ms",
    "_at": "time",
}


def columns_of(table: Table) -> list[Column]:
    given = (Column(column) if isinstance(column, str) else column for column in table.columns)
    return [
        filled(column, next((r[column.key] for r in table.rows if r[column.key] is not None), None))
        for column in given
    ]


def filled(column: Column, sample: Any) -> Column:
    """With a header and a form, where it had none."""
    header = re.sub("_(usd|ms|at)$", "", column.key).replace("_", " ").capitalize()
    forms = [form for ending, form in _FORM_BY_ENDING.items() if column.key.endswith(ending)]
    if isinstance(sample, int | float | Decimal) and not isinstance(sample, bool):
        forms.append("count" if isinstance(sample, int) else "number")
    form = column.form or next(iter(forms), "text")
    return replace(column, header=column.header or header, form=form)


def shown(value: Any, column: Column, zone: tzinfo) -> str:
    if value is None or value == "":
        return column.blank
    if isinstance(value, bool):
        return "Yes" if value else "No"
    match column.form:
        case "usd":
            return usd(Decimal(str(value)))
        case "percent":
            return f"{value:.1%}"
        case "ms":
            return duration(float(value))
        case "count":
            return f"{value:,.0f}"
        case "number":
            return f"{value:,.1f}" if abs(value) >= 10 else f"{float(value):.3g}"
        case "time":
            moment = datetime.fromisoformat(value) if isinstance(value, str) else value
            return f"{moment.astimezone(zone):%Y-%m-%d %H:%M:%S}"
    return str(value)


def bar_share(value: Any, column: Column, table: Table) -> float:
    largest = 1 if column.form == "percent" else max(row[column.key] or 0 for row in table.rows)
    return min(max(float(value or 0) / float(largest), 0), 1) if largest > 0 else 0


def as_text(value: Any) -> str:
    """A user's or a model's data: a string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, indent=2, ensure_ascii=False, default=str)


def prose(text: str) -> Markup:
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def sentence(message: str) -> str:
    """An error's message, which is written to follow 'Error: '."""
    return message[:1].upper() + message[1:] + ("" if message.endswith((".", "?")) else ".")
