"""The API of a `Books`, and its metrics as Prometheus reads them."""

from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from tierline.db.broker import Broker
from tierline.server.app import create_app

# Clusters take the others.
REDIS_DATABASE = 0


def open_broker(servers):
    broker = Broker(f"{servers.broker_url.rpartition('/')[0]}/{REDIS_DATABASE}")
    for key in broker.redis.keys("tierline:*"):
        broker.redis.delete(key)
    return broker


def api(books, broker, database=None):
    app = create_app(books.project, database or books.database, broker, "key")
    return TestClient(app, headers={"Authorization": "Bearer key"})


class Scrape:
    def __init__(self, http):
        response = http.get("/metrics")
        assert response.status_code == 200
        self.text = response.text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]
        self.series = {(s.name, *sorted(s.labels.items())): s.value for s in self.samples}
        assert len(self.series) == len(self.samples)

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"tierline_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, (name, labels)
        return round(sum(values), 9)

    def counters(self):
        rising = ("_total", "_bucket", "_count", "_sum")
        return {key: value for key, value in self.series.items() if key[0].endswith(rising)}
