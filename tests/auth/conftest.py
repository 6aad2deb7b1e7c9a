import pytest

from tests.auth.site import serving


@pytest.fixture(scope="module")
def site(shared_servers, tmp_path_factory):
    with serving(shared_servers, tmp_path_factory.mktemp("access")) as site:
        yield site
