from contextlib import ExitStack
from functools import cache

import pytest

from tests.recovery.harness import serve_chat_upstream, serve_raw


@pytest.fixture(scope="package")
def get_client():
    """Return a function that starts one server for each backend and dialect."""
    with ExitStack() as stack:

        @cache
        def start_server(backend="raw", dialect="hermes"):
            return stack.enter_context((serve_raw if backend == "raw" else serve_chat_upstream)(dialect))

        yield start_server


@pytest.fixture
def client(get_client):
    return get_client("raw", "hermes")


@pytest.fixture(params=["raw", "chat"])
def any_client(get_client, request):
    return get_client(request.param, "hermes")


@pytest.fixture
def proxy_client(get_client):
    return get_client("chat", "hermes")
