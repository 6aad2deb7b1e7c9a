"""Lengths of time as people write them: `250ms`, `1.5s`, `2m`, `3h`, `2d`."""

import math
import re
from calendar import monthrange
from datetime import date, timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

Duration = str | float | timedelta

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_S = 100 * 365 * 86400


def to_seconds(duration: object) -> float:
    """A bare number is seconds. Raises ValueError."""
    seconds = math.nan
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        seconds = duration
    elif isinstance(duration, str) and (
        match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)?", duration.strip())
    ):
        seconds = float(match[1]) * _SECONDS_IN[match[2] or "s"]
    if not 0 <= seconds <= _LONGEST_S:
        raise ValueError(f"{duration!r} is not a length of time; write it as 250ms, 6s, 2m or 3d")
    return seconds


Seconds = Annotated[float, BeforeValidator(to_seconds), Field(gt=0)]


def last_day_of(month: date) -> date:
    return month.replace(day=monthrange(month.year, month.month)[1])
