"""The figures of this moment. Each query reads only work that is in progress."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tierline.config.model import Config
from tierline.db.broker import Broker
from tierline.db.database import Database
from tierline.db.queries import Row
from tierline.ledger.budgets import list_caps
from tierline.metrics.labels import OTHER, Labels
from tierline.reports.queues import FAILING, IN_FLIGHT
from tierline.tasks.leases import count_live_runners

_QUEUED = "SELECT workflow, count(*) FROM tierline.tasks WHERE state = 'queued' GROUP BY 1"
_RUNNING = "SELECT workflow, count(*) FROM tierline.tasks WHERE state = 'running' GROUP BY 1"
_UNSENT_SPANS = "SELECT exporter, count(*) FROM tierline.span_outbox GROUP BY 1"
_UNDELIVERED = "SELECT webhook, count(*) FROM tierline.deliveries GROUP BY 1"
_QUALITY_ALERTS = "SELECT cause, count(*) FROM tierline.quality_alerts GROUP BY 1"
_ALERT_CAUSES = ("drift", "canary", "eval")
_CAP_SCOPE = ["tenant", "feature", "workflow", "per", "overflow"]


def read_gauges(database: Database, config: Config, labels: Labels) -> Iterator[Metric]:
    queued, in_flight = database.rows(_QUEUED), database.rows(IN_FLIGHT)
    yield _gauge("queued_tasks", "Tasks that wait for a runner.", queued, workflow=labels.workflows)
    running = database.rows(_RUNNING)
    yield _gauge("running_tasks", "Tasks that runners hold.", running, workflow=labels.workflows)
    yield _gauge("queue_depth", "Calls that wait or run on a tier.", in_flight, tier=labels.tiers)
    yield _gauge(
        "tokens_in_flight",
        "Their estimated prompt tokens, plus their caps on output.",
        in_flight,
        "tokens",
        tier=labels.tiers,
    )
    yield _gauge(
        "tier_failing",
        "1 from a tier's fifth failure in a row until its next success.",
        database.rows(FAILING),
        tier=list(config.tiers),
    )
    yield _gauge(
        "export_backlog",
        "Spans that an OTLP endpoint has not taken yet.",
        database.rows(_UNSENT_SPANS),
        exporter=list(config.traces.export),
    )
    yield _gauge(
        "webhook_backlog",
        "Events that a webhook has not taken yet.",
        database.rows(_UNDELIVERED),
        webhook=list(config.webhooks),
    )
    yield GaugeMetricFamily("tierline_runners", "Live runners.", count_live_runners(database))
    yield from _caps(database)


def read_pools(broker: Broker, labels: Labels) -> Metric:
    family = GaugeMetricFamily("tierline_model_workers", "Live model workers.", labels=["tier"])
    for tier in labels.pools:
        family.add_metric([tier], len(broker.pool(tier)))
    return family


def read_quality_alerts(database: Database) -> Metric:
    """Every cause starts at 0, or Prometheus would see no rise in its first alert."""
    counts = {row["cause"]: row["count"] for row in database.rows(_QUALITY_ALERTS)}
    family = CounterMetricFamily(
        "tierline_quality_alerts", "Drift, canaries rolled back and failed evals.", labels=["cause"]
    )
    for cause in _ALERT_CAUSES:
        family.add_metric([cause], counts.get(cause, 0))
    return family


def _gauge(
    name: str,
    meaning: str,
    rows: Sequence[Row],
    column: str = "count",
    **one_label: list[str],
) -> Metric:
    ((label, known),) = one_label.items()
    sums = dict.fromkeys(known, 0.0)
    for row in rows:
        if (value := row[label] if row[label] in sums else OTHER) in sums:
            sums[value] += float(row[column])
    family = GaugeMetricFamily(f"tierline_{name}", meaning, labels=[label])
    for value, total in sums.items():
        family.add_metric([value], total)
    return family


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
