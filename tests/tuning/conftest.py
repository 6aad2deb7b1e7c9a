import pytest

from tests.tuning.desk import ESCALATING, Desk


@pytest.fixture
def desk(shared_servers, tmp_path):
    with Desk(shared_servers, tmp_path, ESCALATING) as made:
        yield made
