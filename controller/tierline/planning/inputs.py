"""A plan's inputs. Each is a flag of the command, and a field of the page under the same name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tierline.base.durations import to_seconds
from tierline.base.errors import InvalidRequest
from tierline.reports.figures import read_share

SOURCES = ("stored", "flags")
DEFAULT_DAYS = 30
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


@dataclass(frozen=True)
class Input:
    name: str
    label: str
    form: Literal["number", "whole", "usd", "share", "duration", "text"] = "number"
    least: float = 0
    most: float = 1e12


def _of_every_kind(kind: str) -> list[Input]:
    return [
        Input(f"{kind}-tokens-per-s", "Output tokens a second", least=0.001),
        Input(f"{kind}-context-tokens", "Context limit, tokens", "whole", least=1),
        Input(f"{kind}-quality", "Quality", "share", most=1),
        Input(f"{kind}-ops-hours", "People's hours a month", most=1e6),
    ]


def _of_hardware(kind: str) -> list[Input]:
    return [
        Input(f"{kind}-usd-per-hour", "Rent or running, $ an hour", "usd"),
        Input(f"{kind}-purchase-usd", "Purchase, $ an instance", "usd"),
        Input(f"{kind}-lifetime-years", "Lifetime, years", least=0.01, most=100),
        Input(f"{kind}-slots", "Requests at once", "whole", least=1, most=1e6),
        Input(f"{kind}-prefill-tokens-per-s", "Prefill tokens a second", least=0.001),
        *_of_every_kind(kind),
    ]


_TRAFFIC = [
    Input("calls-per-month", "Calls a month"),
    Input("api-usd-per-month", "API bill, $ a month", "usd"),
    Input("input-tokens", "Mean input tokens", most=1e8),
    Input("output-tokens", "Mean output tokens", most=1e8),
    Input("p95-context-tokens", "p95 context, tokens", most=1e9),
    Input("p95-output-tokens", "p95 output, tokens", most=1e9),
    Input("peak-concurrency", "Peak concurrency", "whole", most=1e7),
]
GROUPS = {
    "Targets": [
        Input("latency-target", "Latency target, seconds", "duration", least=0.001),
        Input("quality-bar", "Quality bar", "share", most=1),
        Input("human-usd-per-hour", "People, $ an hour", "usd"),
        Input("days", "Days of stored traffic", "whole", least=1, most=366),
        Input("step", "Only this stored step", "text"),
    ],
    "Traffic": _TRAFFIC,
    "CPU": _of_hardware("cpu"),
    "GPU": _of_hardware("gpu"),
    "API": [
        Input("api-input-usd-per-mtok", "Input, $ a million tokens", "usd"),
        Input("api-output-usd-per-mtok", "Output, $ a million tokens", "usd"),
        *_of_every_kind("api"),
    ],
}


@dataclass(frozen=True)
class Given:
    numbers: Mapping[str, float]
    step: str | None
    is_stored: bool


def read_inputs(texts: Mapping[str, str]) -> Given:
    """Raises InvalidRequest."""
    numbers = {
        each.name: _number(each, texts[each.name].strip())
        for group in GROUPS.values()
        for each in group
        if each.name in texts and each.form != "text"
    }
    for name in ("p95-output-tokens", "output-tokens"):
        if numbers.get(name, 0) > numbers.get("p95-context-tokens", math.inf):
            raise InvalidRequest(
                f"`p95-context-tokens` is less than `{name}`; give it as prompt and output together"
            )
    describes_traffic = any(each.name in numbers for each in _TRAFFIC)
    is_about_stored = "step" in texts or "days" in texts
    source = texts.get("from", "flags" if describes_traffic and not is_about_stored else "stored")
    if source not in SOURCES:
        raise InvalidRequest(f"`from` cannot be {source!r:.40}; use one of: {', '.join(SOURCES)}")
    if source == "flags" and is_about_stored:
        raise InvalidRequest("`step` and `days` are for stored traffic; leave them out")
    return Given(numbers, texts.get("step"), source == "stored")


def _number(wanted: Input, text: str) -> float:
    plain = text.removeprefix("$") if wanted.form == "usd" else text
    plain = plain.replace(",", "") if _GROUPED.fullmatch(plain) else plain
    try:
        if wanted.form == "duration":
            number = to_seconds(plain)
        else:
            number = read_share(plain) if wanted.form == "share" else float(plain)
    except ValueError:
        number = math.nan
    is_too_fine = 0 < number < 1e-9 or (wanted.form == "whole" and not number.is_integer())
    if wanted.least <= number <= wanted.most and not is_too_fine:
        return int(number) if wanted.form == "whole" else abs(number)
    span = f"from {wanted.least:g} to {wanted.most:,.0f}"
    fix = {
        "duration": "a time above zero, such as 800ms or 5s",
        "share": "a share, such as 0.9 or 90%",
        "whole": f"a whole number {span}",
    }.get(wanted.form, f"a number {span}, with a point for decimals")
    raise InvalidRequest(f"`{wanted.name}` cannot be {text!r:.40}; give {fix}")
