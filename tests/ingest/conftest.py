import pytest

from tests.support.books import CHEAP_PRICE, Books, api_tier
from tests.support.model_server import PRICE

TIERS = {
    "cheap": api_tier("small", CHEAP_PRICE),
    "frontier": api_tier("big", PRICE),
    "gpu": api_tier("llama-3.3-70b-versatile", {"usd_per_hour": "3.6"}),
}


@pytest.fixture(scope="module")
def books(shared_servers, tmp_path_factory):
    """Shared, so each test looks only at its own traces."""
    with Books(shared_servers, tmp_path_factory.mktemp("outside"), tiers=TIERS) as books:
        yield books


@pytest.fixture
def new_books(shared_servers, tmp_path):
    with Books(shared_servers, tmp_path, tiers=TIERS) as books:
        yield books
