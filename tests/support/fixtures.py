"""Fixtures for any folder: books with no worker, and a cluster on a scripted model server."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.books import Books
from tests.support.cluster import Cluster
from tests.support.model_server import ModelServer

SUPPORT = Path(__file__).parent
CHEAP_THEN_STRONG = [
    {"when": {"step": "assist", "turn": {"min": 2}}, "route": ["strong"]},
    {"when": {"step": ["reply", "assist"]}, "route": ["cheap", "strong"], "repairs": 0},
    {"route": ["strong"]},
]


@pytest.fixture(scope="module")
def module_model_server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def server(module_model_server):
    module_model_server.reset()
    return module_model_server


@pytest.fixture(scope="module")
def start_cluster(shared_servers, module_model_server, tmp_path_factory):
    """Starts a cluster, with two tiers on the scripted server, that lasts as long as the module."""
    with ExitStack() as running:

        def start(rules=CHEAP_THEN_STRONG, files=None, servers=shared_servers, **config):
            defaults = {
                "workflows": ["flows", "long_flows"],
                "tiers": {
                    "cheap": module_model_server.tier(model="cheap", region="eu", retries=1),
                    "strong": module_model_server.tier(model="strong", retries=1),
                },
                "residency": {"pii": ["eu"], "export": ["us"], "public": ["eu", "us"]},
                "human_usd_per_hour": 30,
            }
            folder = tmp_path_factory.mktemp("project")
            files = {name: SUPPORT / name for name in ("flows.py", "long_flows.py")} | (files or {})
            return running.enter_context(Cluster(servers, folder, defaults | config, rules, files))

        yield start


@pytest.fixture(scope="module")
def cluster(start_cluster):
    return start_cluster()


@pytest.fixture
def open_books(shared_servers, tmp_path_factory):
    with ExitStack() as opened:
        yield lambda **config: opened.enter_context(
            Books(shared_servers, tmp_path_factory.mktemp("books"), **config)
        )


@pytest.fixture
def books(open_books):
    return open_books()
