"""The dashboard's own files, and Plotly's script as its Python package ships it."""

import gzip
import hashlib
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@cache
def _paths() -> dict[str, Path]:
    plotly = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    own = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
    return own | {"plotly.min.js": Path(str(plotly))}


@cache
def _gzipped(name: str) -> bytes:
    return gzip.compress(_paths()[name].read_bytes(), 3)


@cache
def asset_url(name: str) -> str:
    return f"/static/{name}?v={hashlib.sha256(_paths()[name].read_bytes()).hexdigest()[:12]}"


def serve_asset(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _paths():
        return PlainTextResponse("No such file.", 404)
    content = _gzipped(name)
    headers = {"Cache-Control": "max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("accept-encoding", ""):
        headers["Content-Encoding"] = "gzip"
    else:
        content = gzip.decompress(content)
    return Response(content, headers=headers, media_type=_TYPES[Path(name).suffix])
