"""JSON as the API and the command line write it: money as decimal strings, times in ISO 8601."""

import json
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

FINAL_STATES = ("completed", "failed", "cancelled")
LATENCY_PARTS = ("queue", "network", "inference", "tool", "waiting", "controller")


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, default=_plain, indent=indent)


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")
