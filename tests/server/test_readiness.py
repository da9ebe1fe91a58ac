"""`/ready` and its metric track the upstream's state, and `/health` does not."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.responses import Response

from tailrace.asgi import create_app
from tailrace.server.auth import AccessPolicy
from tailrace.server.http_server import serve_in_background
from tests.http_client import HELLO, Client
from tests.server.harness import fetch_metrics, run_test_server, send_request


class FlakyUpstream:
    def __init__(self, app):
        self.state = "up"
        self.request_count = 0
        self._app = app

    async def __call__(self, scope, receive, send):
        self.request_count += 1
        if self.state == "slow":
            await asyncio.sleep(0.3)
        await (Response(status_code=503) if self.state == "loading" else self._app)(scope, receive, send)


@pytest.fixture
def client_and_upstream(model_directory, upstream):
    flaky_upstream = FlakyUpstream(upstream.app)
    with serve_in_background(flaky_upstream) as url:
        app = create_app(str(model_directory), upstream=url, dialect="hermes", served_model_name="ours")
        with serve_in_background(app) as server_url:
            yield Client(f"{server_url}/v1"), flaky_upstream


def get_status(client, path):
    return send_request(client, method="GET", path=path)[0]


def test_readiness_tracks_upstream_state(client_and_upstream, monkeypatch):
    monkeypatch.setattr("tailrace.server.readiness.CACHE_TTL_SECONDS", -1)
    client, flaky_upstream = client_and_upstream
    for flaky_upstream.state, status, gauge in (("up", 200, 1), ("loading", 503, 0), ("up", 200, 1)):
        assert (get_status(client, "/ready"), fetch_metrics(client)["upstream_up",]) == (status, gauge)
        assert get_status(client, "/health") == 200


def test_upstream_probe_timeout_reports_not_ready(client_and_upstream, monkeypatch):
    monkeypatch.setattr("tailrace.server.readiness.PROBE_TIMEOUT_SECONDS", 0.05)
    client, flaky_upstream = client_and_upstream
    flaky_upstream.state = "slow"
    assert get_status(client, "/ready") == 503


def test_concurrent_probes_share_one_upstream_request(client_and_upstream, monkeypatch):
    monkeypatch.setattr("tailrace.server.readiness.CACHE_TTL_SECONDS", 600)
    client, flaky_upstream = client_and_upstream
    flaky_upstream.state, flaky_upstream.request_count = "slow", 0
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda path: get_status(client, path), ["/ready", "/metrics"] * 20)) == {200}
    assert flaky_upstream.request_count == 1


def test_in_process_model_is_ready_and_probe_needs_no_key():
    with run_test_server(access=AccessPolicy("k")) as client:
        assert get_status(client, "/ready") == 200


def test_clients_see_served_model_name(client_and_upstream):
    client, _ = client_and_upstream
    assert [model.id for model in client.sdk.models.list()] == ["ours"]
    assert send_request(client, {"messages": HELLO, "max_tokens": 1})[2]["model"] == "ours"
