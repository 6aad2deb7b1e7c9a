"""The dashboard's own files, and Plotly's script as its Python package ships it."""

import gzip
import hashlib
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@dataclass(frozen=True)
class _Asset:
    gzipped: bytes
    version: str


@cache
def _paths() -> dict[str, Path]:
    plotly = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    own = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
    return own | {"plotly.min.js": Path(str(plotly))}


@cache
def _asset(name: str) -> _Asset:
    content = _paths()[name].read_bytes()
    return _Asset(gzip.compress(content, 3), hashlib.sha256(content).hexdigest()[:12])


def asset_url(name: str) -> str:
    return f"/static/{name}?v={_asset(name).version}"


def serve_asset(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _paths():
        return PlainTextResponse("No such file.", 404)
    content = _asset(name).gzipped
    headers = {"Cache-Control": "max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("accept-encoding", ""):
        headers["Content-Encoding"] = "gzip"
    else:
        content = gzip.decompress(content)
    return Response(content, headers=headers, media_type=_TYPES[Path(name).suffix])
