from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.cluster import drop_databases, throwaway_servers  # noqa: E402
from tierline.local import postgres  # noqa: E402

pytest_plugins = ["tests.support.fixtures"]

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
SLOW_FOLDERS = ("demo", "faults", "hosts", "upgrade", "templates", "compose", "limits", "dashboard")


# Besides the tests that use Postgres, these start processes, load models or search at length.
NOT_QUICK = (
    *("compose/", "demo/test_installed", "engines/test_real", "faults/", "llama/", "local/"),
    *("model_worker/", "templates/", "config/test_mistakes", "steps/test_residency_property"),
    *("lint/", "workflows/test_agents_sdk", "limits/", "manual/test_tutorial"),
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests that need no service")


def _is_quick(item):
    is_listed = item.nodeid.removeprefix("tests/").startswith(NOT_QUICK)
    return not is_listed and "shared_servers" not in item.fixturenames


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = filter(_is_quick, items)
    # Parallel workers take the slow files first, so that none is left with one at the end.
    if hasattr(config, "workerinput"):
        slow = {item.path for item in items if "start_cluster" in item.fixturenames}
        items.sort(
            key=lambda item: item.path not in slow and item.path.parent.name not in SLOW_FOLDERS
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A parallel worker dies if it must send captured output that has half of a surrogate pair."""
    report = yield
    report.sections = [
        (name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections
    ]
    return report


@pytest.fixture(scope="session")
def shared_servers(tmp_path_factory):
    """One real Postgres and Redis; each Cluster gets its own database in both."""
    with ExitStack() as running:
        # Only a crash of the machine could tell, and syncing a hundred databases takes a minute.
        with patch.dict(postgres._SETTINGS, fsync="off"):
            folder = tmp_path_factory.mktemp("servers") / ".tierline"
            servers = running.enter_context(throwaway_servers(folder))
        yield servers


@pytest.fixture(scope="module", autouse=True)
def _databases_end_with_their_module():
    """Hundreds would otherwise reach the disk, and take half a minute to delete."""
    yield
    drop_databases()


@pytest.fixture(scope="session")
def public_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return SHARED_DATA
