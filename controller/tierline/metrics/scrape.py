"""One answer to `GET /metrics`."""

from contextlib import suppress

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tierline.base.errors import Unavailable
from tierline.db.broker import BROKER_ERRORS, Broker
from tierline.db.database import Database
from tierline.metrics.counters import read_counters
from tierline.metrics.counting import count_observations, keep_starts
from tierline.metrics.gauges import read_gauges, read_pools, read_quality_alerts
from tierline.metrics.labels import Labels
from tierline.project.project import Project

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Runners do the bulk of the folding. This much keeps the figures moving while none is alive.
_CHANGES_PER_SCRAPE = 200


class Scraper(Collector):
    def __init__(self, project: Project, database: Database, broker: Broker) -> None:
        self._project = project
        self._database = database
        self._broker = broker

    def scrape(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        """What cannot be read is left out, since a zero would look like a counter's reset."""
        labels = Labels(self._project)
        from_redis: list[Metric] = []
        from_postgres: list[Metric] = []
        with suppress(Unavailable, *BROKER_ERRORS):
            self._broker.ping()
            from_redis = [read_pools(self._broker, labels)]
        with suppress(Unavailable):
            if from_redis:
                with suppress(*BROKER_ERRORS):
                    keep_starts(self._database, self._broker)
            self._database.call("fold", most=_CHANGES_PER_SCRAPE)
            count_observations(self._database, labels)
            from_postgres = [
                *read_gauges(self._database, self._project.config, labels),
                *read_counters(self._database, labels),
                read_quality_alerts(self._database),
            ]
        readable = GaugeMetricFamily(
            "tierline_source_up", "1 if this scrape could read it.", labels=["source"]
        )
        readable.add_metric(["postgres"], bool(from_postgres))
        readable.add_metric(["redis"], bool(from_redis))
        return [readable, *from_redis, *from_postgres]
