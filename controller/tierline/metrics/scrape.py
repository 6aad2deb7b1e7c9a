"""One answer to `GET /metrics`."""

from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tierline.base.errors import Unavailable
from tierline.db.broker import BROKER_ERRORS, Broker
from tierline.db.database import Database
from tierline.metrics.counting import Labels, count_observations, keep_starts
from tierline.metrics.families import gauge, read_counters, read_gauges
from tierline.project.project import Project

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Runners do the bulk of the folding. This much keeps the figures moving while none is alive.
_CHANGES_PER_SCRAPE = 200


@dataclass
class Scraper(Collector):
    project: Project
    database: Database
    broker: Broker

    def scrape(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        """What cannot be read is left out, since a zero would look like a counter's reset."""
        labels = Labels(self.project)
        from_redis: list[Metric] = []
        from_postgres: list[Metric] = []
        with suppress(Unavailable, *BROKER_ERRORS):
            self.broker.ping()
            pools = [{"tier": tier, "count": len(self.broker.pool(tier))} for tier in labels.pools]
            from_redis = [gauge("model_workers", "Live model workers.", pools, tier=labels.pools)]
        with suppress(Unavailable):
            if from_redis:
                with suppress(*BROKER_ERRORS):
                    keep_starts(self.database, self.broker)
            self.database.call("fold", most=_CHANGES_PER_SCRAPE)
            count_observations(self.database, labels)
            from_postgres = [
                *read_gauges(self.database, self.project.config, labels),
                *read_counters(self.database, labels),
            ]
        readable = GaugeMetricFamily(
            "tierline_source_up", "1 if this scrape could read it.", labels=["source"]
        )
        readable.add_metric(["postgres"], bool(from_postgres))
        readable.add_metric(["redis"], bool(from_redis))
        return [readable, *from_redis, *from_postgres]
