import pytest

from tests.support.browser import Tab, chromium, new_key, new_link


@pytest.fixture(scope="module")
def browser():
    """For a module only: Playwright's event loop would get in the way of other tests' own."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_tab(browser, cluster):
    """On the module's `cluster`, signed in with a new key of that role, if one is given."""
    tabs = []

    def open_tab(role=None, tenant=None, **options):
        tabs.append(tab := Tab(browser, cluster.url, **options))
        if role:
            # The page that the link leads on to is left for the test to ask for.
            link = new_link(cluster, new_key(cluster, role, tenant))
            assert tab.context.request.get(link, max_redirects=0).status == 303
        return tab

    yield open_tab
    for tab in tabs:
        tab.context.close()
        assert tab.problems == []
