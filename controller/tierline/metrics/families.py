"""Each metric, as read from Postgres. A gauge's query reads only work that is in progress."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, product
from math import inf

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from tierline.config.model import Config
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.ledger.budgets import list_caps
from tierline.metrics.counting import FIRST_TOKEN_BOUNDS_S, OTHER, Labels
from tierline.reports.queues import FAILING, IN_FLIGHT
from tierline.tasks.leases import count_live_runners

_QUEUED = "SELECT workflow, count(*) FROM tierline.tasks WHERE state = 'queued' GROUP BY 1"
_RUNNING = "SELECT workflow, count(*) FROM tierline.tasks WHERE state = 'running' GROUP BY 1"
_UNSENT_SPANS = "SELECT exporter, count(*) FROM tierline.span_outbox GROUP BY 1"
_UNDELIVERED = "SELECT webhook, count(*) FROM tierline.deliveries GROUP BY 1"
_COUNTED = """
    SELECT workflow, tier, split_part(measure, ':', 1) AS name,
           split_part(measure, ':', 2) AS kind, amount
    FROM tierline.counters
    UNION ALL
    SELECT '', tier, CASE tier WHEN '' THEN 'runner_starts' ELSE 'model_worker_starts' END,
           '', starts
    FROM tierline.worker_starts
    UNION ALL
    SELECT '', '', 'quality_alerts', cause, count(*) FROM tierline.quality_alerts GROUP BY cause
"""
_KINDS = ["model", "hardware", "tool", "human", "idle", "correction"]
_BUDGETS = ["total", "first_token", "network", "hops", "hop"]
_CAP_SCOPE = ["tenant", "feature", "workflow", "per", "overflow"]


def gauge(
    name: str, meaning: str, rows: Sequence[Row], column: str = "count", **one_label: list[str]
) -> Metric:
    ((label, known),) = one_label.items()
    rows = [row if row[label] in known else row | {label: OTHER} for row in rows]
    return _summed(GaugeMetricFamily, name, meaning, rows, column, one_label)


def _summed(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    rows: Iterable[Row],
    column: str,
    labels: dict[str, list[str]],
) -> Metric:
    """Each series is there from zero, so that its first rise is seen."""
    sums: Counter[tuple[str, ...]] = Counter()
    for row in rows:
        sums[tuple(row[label] for label in labels)] += row[column]
    family = kind(f"tierline_{name}", meaning, labels=list(labels))
    for values in product(*labels.values()):
        family.add_metric(values, float(sums[values]))
    return family


def read_gauges(database: Database, config: Config, labels: Labels) -> Iterator[Metric]:
    queued, in_flight = database.rows(_QUEUED), database.rows(IN_FLIGHT)
    yield gauge("queued_tasks", "Tasks that wait for a runner.", queued, workflow=labels.workflows)
    running = database.rows(_RUNNING)
    yield gauge("running_tasks", "Tasks that runners hold.", running, workflow=labels.workflows)
    yield gauge("queue_depth", "Calls that wait or run on a tier.", in_flight, tier=labels.tiers)
    yield gauge(
        "tokens_in_flight",
        "Their estimated prompt tokens, plus their caps on output.",
        in_flight,
        "tokens",
        tier=labels.tiers,
    )
    yield gauge(
        "tier_failing",
        "1 from a tier's fifth failure in a row until its next success.",
        database.rows(FAILING),
        tier=list(config.tiers),
    )
    yield gauge(
        "export_backlog",
        "Spans that an OTLP endpoint has not taken yet.",
        database.rows(_UNSENT_SPANS),
        exporter=list(config.traces.export),
    )
    yield gauge(
        "webhook_backlog",
        "Events that a webhook has not taken yet.",
        database.rows(_UNDELIVERED),
        webhook=list(config.webhooks),
    )
    yield GaugeMetricFamily("tierline_runners", "Live runners.", count_live_runners(database))
    yield from _caps(database)


def _caps(database: Database) -> Iterator[Metric]:
    # Of two caps on one scope, the lower binds.
    caps = {
        (*(cap[name] or "" for name in _CAP_SCOPE[:-1]), str(cap["overflow"]).lower()): cap
        for cap in sorted(list_caps(database), key=lambda cap: -cap["usd"])
    }
    for name, column, meaning in [
        ("limit", "usd", "A cap in force."),
        ("spent", "spent_usd", "What the ledger has against it in this period."),
        ("doubtful", "doubtful_usd", "What it also counts, for calls of unknown cost."),
        ("remaining", "remaining_usd", "What is left of it."),
        ("held", "held_usd", "What calls in flight hold of it."),
    ]:
        family = GaugeMetricFamily(f"tierline_budget_{name}_usd", meaning, labels=_CAP_SCOPE)
        for scope, cap in caps.items():
            family.add_metric(scope, float(cap[column]))
        yield family


def read_counters(database: Database, labels: Labels) -> Iterator[Metric]:
    counted, tiers, workflows = database.rows(_COUNTED), labels.tiers, labels.workflows

    def counter(name: str, meaning: str, **by: list[str]) -> Metric:
        """A label other than `workflow` and `tier` takes the measure's kind."""
        rows = (dict.fromkeys(by, row["kind"]) | row for row in counted if row["name"] == name)
        return _summed(CounterMetricFamily, name, meaning, rows, "amount", by)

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
    causes = ["drift", "canary", "eval"]
    yield counter("quality_alerts", "Drift, canaries rolled back and failed evals.", cause=causes)


def _first_token(counted: Sequence[Row], tiers: Sequence[str]) -> Metric:
    family = HistogramMetricFamily(
        "tierline_first_token_seconds",
        "From a call's start to its first token, queue and network included.",
        labels=["tier"],
    )
    seconds: Counter[str] = Counter()
    calls: Counter[tuple[str, float]] = Counter()
    for row in counted:
        if row["name"] == "first_token_seconds":
            seconds[row["tier"]] += row["amount"]
        elif row["name"] == "first_token_bucket":
            calls[row["tier"], float(row["kind"])] += row["amount"]
    bounds = [*FIRST_TOKEN_BOUNDS_S, inf]
    names = [floatToGoString(bound) for bound in bounds]  # type: ignore[no-untyped-call]
    for tier in tiers:
        counts = accumulate(float(calls[tier, bound]) for bound in bounds)
        family.add_metric([tier], list(zip(names, counts, strict=True)), float(seconds[tier]))
    return family
