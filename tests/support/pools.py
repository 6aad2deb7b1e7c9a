"""Real model workers, asked the way a runner asks them, with no runner or API."""

import threading
from pathlib import Path
from uuid import uuid4

import psutil

from tests.support.cluster import Cluster, eventually, local_tier
from tierline.db.broker import Broker
from tierline.wire.model import ModelRequest
from tierline_workers.model_worker.loading import loaded_key
from tierline_workers.runner.local_engine import LocalEngine

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def learned_tier(**overrides):
    return local_tier(engine="learned", model=EMBEDDING_MODEL) | overrides


def question(text, max_output_tokens=4, **more):
    messages = [{"role": "user", "content": text}]
    return ModelRequest(messages=messages, max_output_tokens=max_output_tokens, **more)


class Pools(Cluster):
    """Entering starts nothing; `add` starts workers."""

    def __init__(self, servers, folder, **tiers):
        super().__init__(servers, folder, {"tiers": tiers})
        self.broker = Broker(self.broker_url)

    def __enter__(self):
        self._redis_databases_in_use.add(self._redis_database)
        self.redis.flushdb()
        return self

    def add(self, **tiers_by_name):
        """Returns once each is in its pool."""
        for name, tier in tiers_by_name.items():
            self.start(name, "worker", "--tier", tier)

        def is_serving(name):
            assert self.processes[name].poll() is None, self.log(name)
            return "is served by" in self.log(name)

        eventually(lambda: all(map(is_serving, tiers_by_name)), timeout_s=240)

    def ask(self, tier, request, attempt_id=None):
        engine = LocalEngine(tier, self.broker, threading.Event())
        return engine.call(request, attempt_id=attempt_id or uuid4().hex, timeout_s=90)

    def loaded(self, tier):
        return self.redis.zcard(loaded_key(tier))

    def process(self, name):
        return psutil.Process(self.processes[name].pid)

    def weights(self, name):
        """The worker's mappings of model files. Linux only."""
        return [m for m in self.process(name).memory_maps() if Path(m.path).suffix == ".gguf"]
