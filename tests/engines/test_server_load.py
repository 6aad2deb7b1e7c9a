"""Queue depth and KV-cache use from a server's metrics."""

import threading

import pytest

from tests.engines.calls import engine_for
from tests.support.cluster import eventually, free_port
from tests.support.model_server import Raw
from tierline.config.tier import Credentials
from tierline.engines.openai.server_load import LoadWatch
from tierline.engines.openai.tier import OpenAITier
from tierline.wire.model import Load

PAGE = b"""# HELP vllm:num_requests_waiting Number of requests waiting.
vllm:num_requests_waiting{engine="0",model_name="a} 9 \\" b"} 3.0
vllm:num_requests_waiting{engine="1",model_name="m"} 4.0 1700000000000
vllm:num_requests_waiting_by_reason{reason="capacity"} 7.0
vllm:kv_cache_usage_perc{engine="0"} 2.5e-01
vllm:kv_cache_usage_perc{engine="1"} NaN
vllm:kv_cache_usage_perc{engine="2"} 0.125
sglang:num_queue_reqs{model_name="m"} 12.0
sglang:token_usage{model_name="m"} 0.9
tgi_queue_size 5
llamacpp:requests_deferred 0
"""


class Pages(dict):
    """Counts the fetches, and holds them back while `is_open` is clear."""

    def __init__(self, page):
        super().__init__({"/metrics": Raw(200, page)})
        self.fetches = 0
        self.is_open = threading.Event()
        self.is_open.set()

    def get(self, path, default):
        self.fetches += 1
        self.is_open.wait(30)
        return super().get(path, default)


def watch_for(server, clock=lambda: 0, **keys):
    tier = OpenAITier(**server.tier(**keys))
    return LoadWatch(tier, Credentials("sk-key"), clock)


@pytest.mark.parametrize(
    ("dialect", "queue_depth", "kv_cache_use"),
    [("vllm", 7, 0.25), ("sglang", 12, 0.9), ("tgi", 5, None), ("llama.cpp", 0, None)],
)
def test_each_servers_metrics_are_read(server, dialect, queue_depth, kv_cache_use):
    server.pages = Pages(PAGE)
    engine = engine_for(server, dialect=dialect)
    eventually(lambda: engine.load() != Load())
    assert engine.load() == Load(server_queue_depth=queue_depth, kv_cache_use=kv_cache_use)


def test_other_dialects_are_never_asked(server):
    server.pages = Pages(PAGE)
    engine = engine_for(server, price={"usd_per_hour": 2}, instances=3)
    assert (engine.load(), server.pages.fetches) == (Load(instances=3), 0)


def test_metrics_may_be_at_another_address(server):
    server.pages = {"/stats": Raw(200, PAGE)}
    watch = watch_for(server, dialect="tgi", metrics_url=f"http://127.0.0.1:{server.port}/stats")
    eventually(lambda: watch.read().server_queue_depth == 5)


def test_a_reading_is_kept_then_refreshed_in_the_background_or_forgotten(server):
    pages = server.pages = Pages(b"tgi_queue_size 5")
    now_s = 0
    watch = watch_for(server, lambda: now_s, dialect="tgi")
    eventually(lambda: watch.read().server_queue_depth == 5)
    assert ([watch.read().server_queue_depth for _ in range(9)], pages.fetches) == ([5] * 9, 1)

    pages.is_open.clear()
    pages["/metrics"] = Raw(200, b"tgi_queue_size 6")
    now_s = 2
    eventually(lambda: watch.read() and pages.fetches == 2)
    assert watch.read().server_queue_depth == 5
    now_s = 60
    assert watch.read() == Load()
    pages.is_open.set()
    eventually(lambda: watch.read().server_queue_depth == 6)


@pytest.mark.parametrize("page", [Raw(500, PAGE), Raw(200, b"\xff<html>"), None])
def test_missing_metrics_are_unknown_and_raise_nothing(server, page):
    server.pages = {"/metrics": page}
    port = server.port if page else free_port()
    watch = watch_for(server, dialect="vllm", metrics_url=f"http://127.0.0.1:{port}/metrics")
    assert watch.read() == Load()
