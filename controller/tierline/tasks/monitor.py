"""The Monitor that runners use: recent attempts of every runner, read now and then."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar
from uuid import UUID

from tierline.base.errors import Unavailable
from tierline.config.model import Config
from tierline.db.database import Database
from tierline.steps.monitor import Monitor
from tierline_policies.routing.prediction import Leg, Speed

T = TypeVar("T")

_OTHERS_CALLS = """
    SELECT tier, count(*) FROM tierline.attempts
    WHERE state = 'open' AND tier IS NOT NULL AND runner_id <> :runner_id GROUP BY tier
"""
# Old measurements are forgotten, so that a tier which was passed over as slow is tried again.
# Prefill is per estimated token, since estimates are what predictions start from.
_SPEEDS = """
    SELECT tiers.name, avg(queue_ms) AS queue_ms, avg(network_ms) AS round_trip_ms,
           avg(inference_ms) AS work_ms,
           sum(prefill_ms) / greatest(sum(estimated_tokens), 1) AS prefill_ms_per_token,
           sum(inference_ms - prefill_ms) / greatest(sum(output_tokens), 1) AS decode_ms_per_token
    FROM unnest(CAST(:tiers AS text[])) tiers (name) CROSS JOIN LATERAL (
        SELECT queue_ms, network_ms, inference_ms, output_tokens, estimated_tokens,
               least(greatest(first_token_ms - queue_ms - network_ms, 0), inference_ms)
                   AS prefill_ms
        FROM tierline.attempts
        WHERE tier = tiers.name AND started_at > now() - interval '10 minutes'
          AND state IN ('accepted', 'rejected') AND output_tokens > 0 AND NOT is_outside
        ORDER BY started_at DESC LIMIT 30) recent
    GROUP BY tiers.name
"""
# Of the last few completed tasks, the one with the median number of steps. A map is one step.
_USUAL_STEPS = """
    WITH recent AS (
        SELECT id, (SELECT count(*) FROM tierline.steps
                    WHERE task_id = t.id AND scope = '' AND NOT superseded) AS steps
        FROM tierline.tasks t WHERE workflow = :workflow AND state = 'completed'
          AND policy_version <> 'outside' AND purpose = 'serve'
        ORDER BY finished_at DESC LIMIT 9),
    typical AS (
        SELECT id FROM recent ORDER BY steps OFFSET (SELECT count(*) / 2 FROM recent) LIMIT 1)
    SELECT s.position, s.name, coalesce(s.decision -> 'route', '[]') AS route,
           coalesce((s.facts ->> 'input_tokens')::integer, 0) AS input_tokens,
           coalesce(max(a.output_tokens) FILTER (WHERE role <> 'judge'), 0) AS output_tokens,
           coalesce(sum(queue_ms + network_ms + inference_ms + tool_ms), 0) AS total_ms,
           coalesce(sum(network_ms), 0) AS network_ms, coalesce(sum(hops), 0)::integer AS hops
    FROM typical
    JOIN tierline.steps s ON s.task_id = typical.id AND s.scope = '' AND NOT s.superseded
    JOIN tierline.steps part ON part.task_id = s.task_id AND NOT part.superseded
        AND (part.id = s.id OR s.kind = 'map' AND starts_with(part.scope, s.position || '['))
    LEFT JOIN tierline.attempts a
        ON a.task_id = s.task_id AND a.step_id = part.id AND on_critical_path
    GROUP BY s.id ORDER BY s.started_at
"""


class _Cached(Generic[T]):
    """One thread reads again; the others, and all of them in an outage, get the last value."""

    def __init__(self, read: Callable[[], T], blank: T, lifetime_s: float) -> None:
        self._read = read
        self._value = blank
        self._lifetime_s = lifetime_s
        self._stale_at_s = 0.0
        self._reading = threading.Lock()

    def get(self) -> T:
        is_first = not self._stale_at_s
        if time.monotonic() >= self._stale_at_s and self._reading.acquire(blocking=is_first):
            try:
                if time.monotonic() >= self._stale_at_s:
                    with suppress(Unavailable):
                        self._value = self._read()
                    self._stale_at_s = time.monotonic() + self._lifetime_s
            finally:
                self._reading.release()
        return self._value


class PostgresMonitor(Monitor):
    def __init__(self, database: Database, config: Config, runner_id: UUID) -> None:
        super().__init__()
        self._database = database
        self._config = config
        self._runner_id = runner_id
        self._others_calls = _Cached[Mapping[str, int]](self._count_others_calls, {}, 0.2)
        self._measurements = _Cached[Mapping[str, Speed]](self._measure, {}, 0.5)
        self._usual_steps: dict[str, _Cached[Sequence[Leg]]] = {}

    def calls_in_flight(self, tier: str) -> int:
        return self._others_calls.get().get(tier, 0) + super().calls_in_flight(tier)

    def measurements(self) -> Mapping[str, Speed]:
        return self._measurements.get()

    def usual_steps(self, workflow: str) -> Sequence[Leg]:
        fresh = _Cached[Sequence[Leg]](partial(self._read_usual_steps, workflow), [], 1)
        return self._usual_steps.setdefault(workflow, fresh).get()

    def _count_others_calls(self) -> Mapping[str, int]:
        rows = self._database.rows(_OTHERS_CALLS, runner_id=self._runner_id)
        return {row["tier"]: row["count"] for row in rows}

    def _measure(self) -> Mapping[str, Speed]:
        rows = self._database.rows(_SPEEDS, tiers=list(self._config.tiers))
        return {row.pop("name"): Speed(**row) for row in rows}

    def _read_usual_steps(self, workflow: str) -> Sequence[Leg]:
        return [Leg(**row) for row in self._database.rows(_USUAL_STEPS, workflow=workflow)]
