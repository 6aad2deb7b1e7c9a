"""The figures that only rise. Each series is there from zero, so that its first rise is seen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import accumulate, product
from math import inf

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.metrics.counting import FIRST_TOKEN_BOUNDS_S
from tierline.metrics.labels import Labels

_KINDS = ["model", "hardware", "tool", "human", "idle", "correction"]
_BUDGETS = ["total", "first_token", "network", "hops", "hop"]


class _Counted:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows: dict[str, list[Row]] = defaultdict(list)
        for row in rows:
            self._rows[row["name"]].append(row)

    def sums(self, name: str, labels: Sequence[str]) -> dict[tuple[str, ...], Decimal]:
        """A label other than `workflow` and `tier` takes the measure's kind."""
        sums: dict[tuple[str, ...], Decimal] = defaultdict(Decimal)
        for row in self._rows[name]:
            sums[tuple(row[label if label in row else "kind"] for label in labels)] += row["amount"]
        return sums

    def counter(self, name: str, meaning: str, **labels: Sequence[str]) -> Metric:
        family = CounterMetricFamily(f"tierline_{name}", meaning, labels=list(labels))
        sums = self.sums(name, list(labels))
        for values in product(*labels.values()):
            family.add_metric(values, float(sums[values]))
        return family


def read_counters(database: Database, labels: Labels) -> Iterator[Metric]:
    query = """
        SELECT workflow, tier, split_part(measure, ':', 1) AS name,
               split_part(measure, ':', 2) AS kind, amount
        FROM tierline.counters
        UNION ALL
        SELECT '', tier, CASE tier WHEN '' THEN 'runner_starts' ELSE 'model_worker_starts' END,
               '', starts
        FROM tierline.worker_starts
    """
    counted = _Counted(database.rows(query))
    counter, tiers, workflows = counted.counter, labels.tiers, labels.workflows
    yield _first_token(counted, tiers)
    states = ["accepted", "rejected", "failed", "lost"]
    yield counter("calls", "Model calls, by how they ended.", tier=tiers, state=states)
    for name, meaning in {
        "input_tokens": "Prompt tokens, cached ones included.",
        "output_tokens": "Output tokens.",
        "decode_tokens": "Output tokens after the first, of calls whose decoding was timed.",
        "decode_seconds": "The time that those tokens took.",
        "schema_errors": "Answers and tool calls that were rejected for not fitting their schema.",
    }.items():
        yield counter(name, meaning, tier=tiers)
    for name, meaning in {
        "first_answers": "Model steps, by the tier that answered first.",
        "escalations": "Model steps whose first answer was rejected.",
    }.items():
        yield counter(name, meaning, workflow=workflows, tier=tiers)

    yield counter("spend_usd", "Charges above zero.", tier=labels.payees, kind=_KINDS)
    yield counter("credits_usd", "Charges below zero, negated.", tier=labels.payees, kind=_KINDS)
    yield counter("unpriced_charges", "Charges that were posted with no price.", tier=labels.payees)

    ends, outcomes = ["completed", "failed", "cancelled"], ["resolved", "unresolved"]
    yield counter("tasks_ended", "Ends of tasks.", workflow=workflows, state=ends)
    yield counter("outcomes", "Changes of a task's outcome.", workflow=workflows, outcome=outcomes)
    yield counter("latency_breaches", "Budgets broken.", workflow=workflows, budget=_BUDGETS)
    for name, meaning in {
        "reworked_tasks": "Tasks that were corrected, reopened or redone.",
        "latency_budgeted_tasks": "Ended tasks that had a latency budget.",
        "latency_breached_tasks": "Those that broke any part of it.",
        "latency_allowed_breaches": "How many of them the target allows to break it.",
    }.items():
        yield counter(name, meaning, workflow=workflows)

    yield counter("runner_starts", "Starts of runners.")
    yield counter("model_worker_starts", "Starts of model workers.", tier=labels.pools)


def _first_token(counted: _Counted, tiers: Sequence[str]) -> Metric:
    family = HistogramMetricFamily(
        "tierline_first_token_seconds",
        "From a call's start to its first token, queue and network included.",
        labels=["tier"],
    )
    seconds = counted.sums("first_token_seconds", ["tier"])
    calls = {
        (tier, float(bound)): float(count)
        for (tier, bound), count in counted.sums("first_token_bucket", ["tier", "le"]).items()
    }
    bounds = [*FIRST_TOKEN_BOUNDS_S, inf]
    names = [floatToGoString(bound) for bound in bounds]  # type: ignore[no-untyped-call]
    for tier in tiers:
        counts = accumulate(calls.get((tier, bound), 0) for bound in bounds)
        family.add_metric([tier], list(zip(names, counts, strict=True)), float(seconds[tier,]))
    return family
