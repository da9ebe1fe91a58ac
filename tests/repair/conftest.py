import pytest

from tests.repair.proxy import KEY, run_tailrace_proxy
from tests.repair.upstream import ChatUpstream


@pytest.fixture(scope="package")
def _servers():
    with ChatUpstream() as upstream, run_tailrace_proxy(upstream.url, upstream_key=KEY) as proxy_client:
        yield upstream, proxy_client


@pytest.fixture
def upstream(_servers):
    _servers[0].requests.clear()
    return _servers[0]


@pytest.fixture
def proxy_client(_servers):
    """A client of tailrace, which proxies `upstream`."""
    return _servers[1]
