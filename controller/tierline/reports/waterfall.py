"""A task's time as bars. Starts are on the database's clock, and lengths are each call's own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from tierline.reports.figures import duration

PARTS = ("queue", "network", "inference", "tool")
_WAITS = ("wait", "human", "sleep")


@dataclass(frozen=True)
class Bar:
    label: str
    source: Mapping[str, Any]
    """The attempt, the wait or the time in the queue that it draws."""
    start_ms: float
    parts: dict[str, float]
    """Empty for a wait, which is not drawn to scale."""
    length_ms: float
    note: str = ""


@dataclass(frozen=True)
class Waterfall:
    bars: list[Bar]
    """Earliest first, on a clock that stops while the task only waits."""
    width_ms: float
    has_cuts: bool


def waterfall_of(task: Mapping[str, Any]) -> Waterfall:
    """`task` is as `read_task` gives it, or as the API sends it."""
    bars = sorted(_bars(task), key=lambda bar: bar.start_ms)
    cuts = _stretches_of_waiting(bars)

    def place_ms(at_ms: float) -> float:
        return at_ms - sum(min(at_ms, end) - start for start, end in cuts if start < at_ms)

    ends_ms = [place_ms(bar.start_ms + bar.length_ms) for bar in bars if bar.parts]
    placed = [replace(bar, start_ms=place_ms(bar.start_ms)) for bar in bars]
    return Waterfall(placed, max([*ends_ms, 1e-3]), bool(cuts))


def _moment(at: datetime | str) -> datetime:
    return datetime.fromisoformat(at) if isinstance(at, str) else at


def _bars(task: Mapping[str, Any]) -> Iterator[Bar]:
    submitted_at = _moment(task["submitted_at"])

    def start_ms(source: Mapping[str, Any]) -> float:
        return max((_moment(source["started_at"]) - submitted_at).total_seconds() * 1000, 0)

    for queued in task["queued"]:
        length_ms = queued["duration_ms"]
        yield Bar("(for a runner)", queued, start_ms(queued), {"queue": length_ms}, length_ms)
    for step in task["steps"]:
        if step["kind"] in _WAITS:
            yield Bar(step["path"], step, start_ms(step), {}, step["duration_ms"])
        for attempt in step["attempts"]:
            parts = {part: attempt[f"{part}_ms"] for part in PARTS if attempt[f"{part}_ms"]}
            # One that is running, or was lost, has told nothing of its parts.
            parts = parts or {"inference" if attempt["tier"] else "tool": attempt["duration_ms"]}
            label = step["path"] + (f" ({attempt['tier']})" if attempt["tier"] else "")
            yield Bar(label, attempt, start_ms(attempt), parts, sum(parts.values()), _note(attempt))


def describe_hop(attempt: Mapping[str, Any]) -> str | None:
    if not attempt["hop_number"]:
        return None
    origin, region = attempt["from_region"], attempt["region"]
    route = f" {origin} > {region or '?'}" if origin else f" to {region}" if region else ""
    about = "~" if attempt["network_estimated"] else ""
    return f"hop {attempt['hop_number']}{route}: {about}{duration(attempt['network_ms'])}"


def _note(attempt: Mapping[str, Any]) -> str:
    notes = [hop] if (hop := describe_hop(attempt)) else []
    if attempt["state"] != "accepted":
        notes.append("running" if attempt["state"] == "open" else attempt["state"])
    return ", ".join([*notes, *([] if attempt["on_critical_path"] else ["in parallel"])])


def _stretches_of_waiting(bars: list[Bar]) -> list[tuple[float, float]]:
    """Gaps between calls in which a wait was open. Two days of one would flatten all the rest."""
    waits = [(bar.start_ms, bar.start_ms + bar.length_ms) for bar in bars if not bar.parts]
    gaps, busy_until_ms = [], 0.0
    for bar in (bar for bar in bars if bar.parts):
        is_gap = bar.start_ms > busy_until_ms
        if is_gap and any(start < bar.start_ms and end > busy_until_ms for start, end in waits):
            gaps.append((busy_until_ms, bar.start_ms))
        busy_until_ms = max(busy_until_ms, bar.start_ms + bar.length_ms)
    return gaps


def describe_breach(breach: dict[str, Any]) -> str:
    budget = breach["budget"]
    if budget == "hops":
        over = f"{breach['actual']:g} hops, over the budget of {breach['allowed']:g}"
    else:
        what = {"hop": "one hop", "first_token": "the first token"}.get(budget, f"{budget} time")
        over = f"{what} took {duration(breach['actual'])}, over {duration(breach['allowed'])}"
    if not breach["path"]:
        where = "waiting for a runner" if breach["part"] == "queue" else "the controller"
        return f"{over}; at fault: {where}, {duration(breach['part_ms'])}"
    call = ", ".join(filter(None, (breach["path"], breach["tier"])))
    call = f"hop {breach['hop_number']} ({call})" if breach["hop_number"] else call
    return f"{over}; at fault: {call}, with {duration(breach['part_ms'])} of {breach['part']}"
