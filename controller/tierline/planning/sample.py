"""Calls for p95s, quality and peaks, read from a bounded number of index ranges."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate, pairwise
from typing import Any

from tierline.db.queries import Queries

Call = dict[str, Any]
Range = tuple[datetime, datetime]

MOST_SPREAD_CALLS = 4000
MOST_BUSY_CALLS = 4000
MOST_COUNTED_CALLS = 250_000
_SLICES = 96
_MOST_STRETCHES = 24
_MOST_OWN_DAYS = 6
_BIN = timedelta(seconds=10)
_PARTS_OF_A_DAY = 288

_RANGES = """
    unnest(CAST(:tiers AS text[]), CAST(:limits AS integer[])) wanted (name, most),
    unnest(CAST(:starts AS timestamptz[]), CAST(:ends AS timestamptz[])) ranges (since, until)
"""
_IN_RANGE = "tier = wanted.name AND started_at >= since AND started_at < until"
# OFFSET 0 keeps each join an index lookup. Postgres cannot look into a request that has a NUL.
_CALLS = f"""
    SELECT a.id::text, t.workflow, s.name AS step, a.tier, a.state,
           a.role <> 'judge' AND a.purpose = 'serve' AS is_served,
           date_part('epoch', a.started_at) AS started_s,
           date_part('epoch', a.finished_at) AS finished_s,
           a.input_tokens, a.output_tokens, a.network_ms, a.inference_ms, t.total_budget_ms,
           coalesce(s.decision ->> 'version', t.policy_version) AS policy_version,
           (s.decision ->> 'rule')::integer AS rule,
           s.facts ->> 'data_class' AS data_class, s.facts ->> 'other_data_class' AS other_class,
           a.check_passed IS NOT NULL OR s.decision ->> 'judge' IS NOT NULL AS was_checked,
           CASE WHEN s.escalated THEN NOT EXISTS (
               SELECT FROM tierline.attempts WHERE task_id = a.task_id AND step_id = a.step_id
                 AND state = 'rejected' AND started_at < a.started_at) ELSE true END AS is_first,
           CASE WHEN known.label IN ('true', 'false') THEN (
               SELECT request FROM tierline.steps WHERE id = a.step_id) END AS verdict_request,
           known.label, CASE WHEN known.label IS NOT NULL THEN a.answer END AS answer
    FROM {_RANGES},
         LATERAL (SELECT * FROM tierline.attempts WHERE {_IN_RANGE}
                  ORDER BY started_at DESC LIMIT most) a,
         LATERAL (SELECT name, path, decision, facts, escalated FROM tierline.steps
                  WHERE id = a.step_id OFFSET 0) s,
         LATERAL (SELECT workflow, total_budget_ms, policy_version FROM tierline.tasks
                  WHERE id = a.task_id OFFSET 0) t
         LEFT JOIN LATERAL (
             SELECT label::text FROM tierline.outcome_records
             WHERE task_id = a.task_id AND step IN (s.path, s.name) AND label IS NOT NULL
               AND source <> 'complaint' ORDER BY at DESC LIMIT 1) known ON true
"""
_ARRIVALS = f"""
    SELECT date_bin(:bin, started_at, 'epoch') AS at, count(*) AS calls
    FROM {_RANGES}, LATERAL (
        SELECT started_at FROM tierline.attempts WHERE {_IN_RANGE}
        ORDER BY started_at LIMIT most) a
    GROUP BY 1 ORDER BY 2 DESC, 1 DESC LIMIT {_MOST_STRETCHES}
"""


@dataclass(frozen=True)
class Day:
    span: Range
    calls: int
    busy_ms_by_step: Mapping[str, float]


@dataclass(frozen=True)
class Sample:
    calls: list[Call]
    is_whole: bool
    days_searched: int = 0
    """For their busiest stretches."""


def read_sample(
    database: Queries,
    window: Range,
    calls_by_tier: Mapping[str, int],
    days: Sequence[Day],
    longest_call: timedelta,
) -> Sample:
    total = sum(calls_by_tier.values())
    if total <= MOST_SPREAD_CALLS:
        limits = dict.fromkeys(calls_by_tier, MOST_SPREAD_CALLS + 1)
        calls = _read(database, _CALLS, limits, [window])
        # The sums leave out evals, and calls that were not charged.
        if max(Counter(call["tier"] for call in calls).values(), default=0) <= MOST_SPREAD_CALLS:
            return Sample([call for call in calls if call["is_served"]], is_whole=True)

    def limits_for(most: float, least: int) -> dict[str, int]:
        return {tier: max(int(most * n / total), least) for tier, n in calls_by_tier.items()}

    active = (max(window[0], days[0].span[0]), min(window[1], days[-1].span[1]))
    calls = _read(
        database, _CALLS, limits_for(MOST_SPREAD_CALLS / _SLICES, 3), _cut(active, _SLICES)
    )
    searched = _days_to_search(days)
    ranges = [day.span for day in searched]
    if sum(day.calls for day in searched) > MOST_COUNTED_CALLS:
        ranges = [part for span in ranges for part in _cut(span, _PARTS_OF_A_DAY)]
        limits = limits_for(MOST_COUNTED_CALLS / len(ranges), 10)
    else:
        limits = dict.fromkeys(calls_by_tier, MOST_COUNTED_CALLS)
    room = MOST_BUSY_CALLS
    for busy in _read(database, _ARRIVALS, limits, ranges, bin=_BIN):
        # Calls that began earlier are still in flight, and a burst may straddle two bins.
        stretch = (busy["at"] - min(longest_call, 30 * _BIN), busy["at"] + 1.2 * _BIN)
        found = _read(database, _CALLS, limits_for(room, 200), [stretch])
        calls += found
        if (room := room - len(found)) <= 0:
            break
    distinct = {call["id"]: call for call in calls if call["is_served"]}
    return Sample(list(distinct.values()), False, len(searched))


def peak_concurrency(calls: Iterable[Call]) -> int:
    """A lost call's end is only when it was noticed, so it is left out."""
    changes = []
    for call in calls:
        if call["finished_s"] is not None and call["state"] not in ("lost", "withdrawn"):
            changes += [(call["started_s"], 1), (call["finished_s"], -1)]
    in_flight = accumulate(change for _, change in sorted(changes))
    return max(*in_flight, 1) if changes else 0


def _days_to_search(days: Sequence[Day]) -> list[Day]:
    """Each step's busiest by the time that its calls took, then the next busiest that fit."""
    steps = dict.fromkeys(step for day in days for step in day.busy_ms_by_step)
    own = [max(days, key=lambda day: day.busy_ms_by_step.get(step, 0)) for step in steps]
    ranked = sorted(days, key=lambda day: -sum(day.busy_ms_by_step.values()))
    chosen = [day for day in ranked if day in own][:_MOST_OWN_DAYS]
    for day in ranked:
        if day not in chosen and sum(d.calls for d in (*chosen, day)) <= MOST_COUNTED_CALLS:
            chosen.append(day)
    return chosen


def _cut(span: Range, parts: int) -> list[Range]:
    start, end = span
    edges = [start + (end - start) * number / parts for number in range(parts + 1)]
    return list(pairwise(edges))


def _read(
    database: Queries, query: str, limits: Mapping[str, int], ranges: Sequence[Range], **more: Any
) -> list[Call]:
    starts, ends = [start for start, _ in ranges], [end for _, end in ranges]
    tiers = {"tiers": list(limits), "limits": list(limits.values())}
    return database.rows(query, starts=starts, ends=ends, **tiers, **more)
