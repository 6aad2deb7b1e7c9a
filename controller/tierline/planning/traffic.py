"""Stored traffic by step: volumes and speeds from the running sums, the rest from a sample."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from tierline.base.errors import InvalidRequest, suggest
from tierline.db.queries import Queries
from tierline.planning.sample import Call, Day, Sample, read_sample

MOST_STEPS = 25
_DAY = timedelta(days=1)

# Tokens are averaged over the lines in which no call lacks a price, and so perhaps its usage.
_SPEND = """
    SELECT workflow, step, tier, day, sum(calls)::float AS calls,
           sum(calls) FILTER (WHERE answer IS NOT NULL)::float AS answers,
           sum(calls) FILTER (WHERE answer = 'rejected')::float AS rejected,
           sum(calls) FILTER (WHERE is_final)::float AS served,
           sum(calls) FILTER (WHERE is_counted)::float AS counted,
           sum(input_tokens) FILTER (WHERE is_counted)::float AS input_tokens,
           sum(cached_input_tokens) FILTER (WHERE is_counted)::float AS cached_tokens,
           sum(output_tokens) FILTER (WHERE is_counted)::float AS output_tokens,
           sum(unpriced_charges)::float AS unpriced, sum(cost_usd)::float AS usd
    FROM tierline.spend_sums_now,
         LATERAL (SELECT is_final AND unpriced_charges = 0 AS is_counted) counted
    WHERE day >= :since AND step IS NOT NULL AND purpose = 'serve'
      AND (tier IS NOT NULL OR model IS NOT NULL)
    GROUP BY 1, 2, 3, 4
"""
_TIMES = """
    SELECT workflow, step, tier, day, sum(ms)::float AS busy_ms,
           max(bucket) AS slowest_bucket,
           sum(input_tokens)::float AS timed_input_tokens,
           sum(cached_input_tokens)::float AS timed_cached_tokens,
           sum(prefill_tokens)::float AS prefill_tokens, sum(prefill_ms)::float AS prefill_ms,
           sum(decode_tokens)::float AS decode_tokens, sum(decode_ms)::float AS decode_ms
    FROM tierline.distribution_sums_now WHERE day >= :since AND measure = 'call'
    GROUP BY 1, 2, 3, 4
"""
_MACHINES = """
    SELECT machine, sum(instance_hours)::float AS instance_hours,
           (sum(busy_hours) / sum(instance_hours))::float AS utilisation,
           round(sum(bill_usd), 6) AS bill_usd, round(sum(idle_cost_usd), 6) AS idle_usd
    FROM finance.utilisation WHERE day >= :since GROUP BY 1 ORDER BY 1
"""
_NOT_SUMS = ("workflow", "step", "tier", "day", "slowest_bucket")

Sums = defaultdict[str, float]
_no_sums = partial(Sums, float)


@dataclass
class StoredStep:
    name: str
    days: float
    """How long its workflow has had traffic, within the window; at least 1."""
    by_tier: dict[str | None, Sums] = field(default_factory=lambda: defaultdict(_no_sums))
    calls: list[Call] = field(default_factory=list)
    rule: dict[str, Any] = field(default_factory=dict)
    """The policy's rule that its newest sampled call went by."""

    def of(self, tier: str, name: str) -> float:
        return self.by_tier[tier][name] if tier in self.by_tier else 0

    def total(self, name: str) -> float:
        return sum(sums[name] for sums in self.by_tier.values())


@dataclass(frozen=True)
class Traffic:
    since: date
    steps: list[StoredStep]
    left_out: int
    sample: Sample
    days_with_calls: int
    machines: list[dict[str, Any]]


def read_traffic(database: Queries, days: int, only: str | None) -> Traffic:
    """`only` is a step's name, with or without `workflow/`. Raises InvalidRequest."""
    [clock] = database.rows(
        "SELECT now(), tierline.timezone() AS zone, "
        "(SELECT min(submitted_at) FROM tierline.tasks) AS first_at"
    )
    zone, now = ZoneInfo(clock["zone"]), clock["now"].astimezone(UTC)
    since = now.astimezone(zone).date() - (days - 1) * _DAY

    def start_of(day: date) -> datetime:
        return datetime.combine(day, time(), zone).astimezone(UTC)

    first_days = database.rows("SELECT workflow, min(day) FROM tierline.task_sums_now GROUP BY 1")
    days_by_workflow = {
        row["workflow"]: (now - max(start_of(max(row["min"], since)), clock["first_at"])) / _DAY
        for row in first_days
    }
    steps: dict[str, StoredStep] = {}
    calls_by_tier, calls_by_day = Counter[str](), Counter[date]()
    busy_ms: dict[date, Sums] = defaultdict(_no_sums)
    slowest_bucket = 0
    for row in (*database.rows(_SPEND, since=since), *database.rows(_TIMES, since=since)):
        name = f"{row['workflow']}/{row['step']}"
        history_days = max(days_by_workflow.get(row["workflow"], days), 1)
        sums = steps.setdefault(name, StoredStep(name, history_days)).by_tier[row["tier"]]
        for key, value in row.items():
            if key not in _NOT_SUMS:
                sums[key] += value or 0
        if row["tier"] and row.get("calls"):
            calls_by_tier[row["tier"]] += int(row["calls"])
            calls_by_day[row["day"]] += int(row["calls"])
        busy_ms[row["day"]][name] += row.get("busy_ms") or 0
        slowest_bucket = max(slowest_bucket, row.get("slowest_bucket", 0))

    wanted = _wanted([step for step in steps.values() if step.total("served") > 0], only)
    kept = {step.name: step for step in wanted[:MOST_STEPS]}
    active = [
        Day((start_of(day), start_of(day + _DAY)), calls, {n: busy_ms[day][n] for n in kept})
        for day, calls in sorted(calls_by_day.items())
    ]
    sample = Sample([], is_whole=True)
    if kept and active:
        longest_call = timedelta(milliseconds=1.04**slowest_bucket, seconds=1)
        window = (max(start_of(since), clock["first_at"] - _DAY / 1440), now)
        sample = read_sample(database, window, calls_by_tier, active, longest_call)
    for call in sample.calls:
        if step := kept.get(f"{call['workflow']}/{call['step']}"):
            step.calls.append(call)
    for step in kept.values():
        step.rule = _newest_rule(database, step.calls)
    return Traffic(
        since,
        list(kept.values()),
        len(wanted) - len(kept),
        sample,
        len(active),
        database.rows(_MACHINES, since=since),
    )


def _wanted(steps: list[StoredStep], only: str | None) -> list[StoredStep]:
    found = [step for step in steps if only in (None, step.name, step.name.partition("/")[2])]
    if only and steps and not found:
        names = [step.name for step in steps]
        raise InvalidRequest(f"no step {only!r:.80} has traffic; {suggest(only, names)}")
    return sorted(found, key=lambda step: (-step.total("served"), step.name))


def _newest_rule(database: Queries, calls: list[Call]) -> dict[str, Any]:
    if not (routed := [call for call in calls if call["rule"]]):
        return {}
    newest = max(routed, key=lambda call: call["started_s"])
    query = "SELECT body -> 'rules' -> :index FROM tierline.policies WHERE version = :version"
    return database.value(query, index=newest["rule"] - 1, version=newest["policy_version"]) or {}
