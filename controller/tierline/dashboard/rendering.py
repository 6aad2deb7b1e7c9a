"""Turns a page's blocks into HTML, and a table into CSV."""

import io
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.responses import Response

from tierline.base.text import storable
from tierline.dashboard import words
from tierline.dashboard.assets import asset_url
from tierline.dashboard.blocks import TONES
from tierline.dashboard.charts import chart_spec, in_json
from tierline.dashboard.page import Page
from tierline.reports.columns import Table
from tierline.reports.csv_text import write_csv
from tierline.reports.figures import duration, moment, usd

_HEADERS = {
    # Plotly and the bars set styles inline. No script is ever inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Renderer:
    def __init__(self, timezone: str, sections: Mapping[str, Sequence[Page]]) -> None:
        self._templates = Environment(
            loader=FileSystemLoader(Path(__file__).with_name("templates")),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.policies["json.dumps_kwargs"] = {"default": in_json}
        zone = ZoneInfo(timezone)
        self._templates.filters |= {
            "prose": words.prose,
            "sentence": words.sentence,
            "as_text": words.as_text,
            "clipped": words.clipped,
            "tone": TONES.get,
            "usd": usd,
            "duration": duration,
            "time": partial(moment, zone=zone),
            "kind": lambda block: type(block).__name__,
        }
        self._templates.globals |= {
            "asset_url": asset_url,
            "zone": zone,
            "chart_spec": chart_spec,
            "sections": sections,
        }

    def html(self, template: str, status: int = 200, **context: Any) -> Response:
        text = storable(self._templates.get_template(template).render(context))
        return Response(text, status, _HEADERS, "text/html")


def csv_download(table: Table) -> Response:
    names = list(table.rows[0]) if table.rows else [c.key for c in table.filled_columns]
    write_csv(text := io.StringIO(), names, table.rows)
    headers = _HEADERS | {"Content-Disposition": f'attachment; filename="tierline-{table.id}.csv"'}
    # Without the mark, Excel takes the file for the system's old code page.
    return Response(storable(text.getvalue()).encode("utf-8-sig"), 200, headers, "text/csv")
