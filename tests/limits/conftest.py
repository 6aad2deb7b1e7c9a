import os
import resource
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.internal.conjecture import providers

from tests.support.cluster import Cluster
from tests.support.model_server import ModelServer

# What a process may take beyond what it has once it is ready, threads' stacks included.
SPARE_BYTES = 768 * 2**20

# Or it would leave a folder in the checkout.
_home = tempfile.TemporaryDirectory(prefix="hypothesis-")
set_hypothesis_home_dir(_home.name)
# It would parse every loaded module for constants: slow, and other examples in every selection.
providers._get_local_constants = lambda: providers._local_constants
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _cap_memory(pid):
    most_bytes = psutil.Process(pid).memory_info().data + SPARE_BYTES
    resource.prlimit(pid, resource.RLIMIT_DATA, (most_bytes, most_bytes))


@pytest.fixture(scope="module")
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(shared_servers, tmp_path_factory, model):
    """Its API and runner fail if they need much more memory than they start with."""
    config = {
        "workflows": ["flows"],
        "tiers": {"frontier": model.tier(retries=0, timeout="30s")},
        "runner": {"threads": 2},
        "limits": {"steps_per_task": 40},
    }
    files = {"flows.py": Path(__file__).with_name("flows.py")}
    folder = tmp_path_factory.mktemp("limits")
    with Cluster(shared_servers, folder, config, [{"route": ["frontier"]}], files) as cluster:
        for process in cluster.processes.values():
            _cap_memory(process.pid)
        yield cluster
