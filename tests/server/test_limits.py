"""Each limit rejects requests above it and accepts requests at it."""

import json
import resource
import socket
from contextlib import asynccontextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.apis.handlers import ChatHandler
from tailrace.engines.protocol import Step
from tailrace.server.app import API_HANDLERS
from tailrace.server.auth import AccessPolicy
from tailrace.server.http_server import raise_open_file_limit
from tailrace.server.limits import ServerLimits
from tailrace.server.request_body import MAX_NESTING_DEPTH, exceeds_nesting_depth
from tailrace.testing import ScriptedEngine
from tests.http_client import HELLO, parametrize_stream
from tests.server.harness import EndlessEngine, fetch_metrics, run_test_server, send_request, wait_until

MIB = 2**20
CHAT_PATH = "/v1/chat/completions"


def build_body(size):
    return json.dumps({"messages": HELLO}).encode().ljust(size)


def test_body_size_limit_is_inclusive():
    with run_test_server(limits=ServerLimits(max_body_mib=1)) as client:
        assert send_request(client, build_body(MIB))[0] == 200
        status, _, body = send_request(client, build_body(MIB + 1))
        assert (status, body["error"]["code"]) == (413, "request_too_large")
        with pytest.raises(openai.APIStatusError, match="--max-body-mib"):  # and not a broken pipe
            client.create_completion([{"role": "user", "content": "a" * 20 * MIB}], stream=True)


def test_oversized_content_length_is_rejected_before_body():
    with run_test_server() as client:
        assert send_request(client, b"", headers={"Content-Length": str(2**40)})[0] == 413


def test_oversized_chunked_body_is_rejected_before_end():
    partial_body = b"%x\r\n%b\r\n" % (2 * MIB, build_body(2 * MIB))
    with run_test_server(limits=ServerLimits(max_body_mib=1)) as client:
        assert send_request(client, partial_body, headers={"Transfer-Encoding": "chunked"})[0] == 413


def test_oversized_headers_are_rejected():
    with (
        run_test_server() as client,
        socket.create_connection(("127.0.0.1", urlsplit(client.base_url).port), 60) as client_socket,
    ):
        client_socket.sendall(b"GET /health HTTP/1.1\r\nEndless: ".ljust(MIB + 1, b"a"))
        assert client_socket.recv(1024).startswith(b"HTTP/1.1 400")


def test_body_timeout_releases_slot():
    with run_test_server(limits=ServerLimits(max_requests=1, client_timeout_seconds=0.5)) as client:
        assert send_request(client, b"{", headers={"Content-Length": "2"})[0] == 408
        assert send_request(client, {"messages": HELLO})[0] == 200


@pytest.mark.parametrize(("levels", "status"), [(MAX_NESTING_DEPTH, 200), (MAX_NESTING_DEPTH + 1, 400)])
def test_nesting_depth_limit_is_inclusive(levels, status):
    schema = {}
    for _ in range(levels - 5):  # the body, its tools, the tool, its function and the innermost object
        schema = {"items": schema}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with run_test_server(context_length=MIB) as client:
        assert send_request(client, {"messages": HELLO, "tools": tools})[0] == status


def get_nesting_depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(get_nesting_depth, value), default=0) if isinstance(value, list) else 0


json_syntax_text = st.text('[]{}"\\aé', max_size=6)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.recursive(
        json_syntax_text, lambda inner: st.lists(inner) | st.dictionaries(json_syntax_text, inner), max_leaves=12
    ),
    st.sampled_from([1, 2, 3, 7, MIB]),
)
def test_nesting_depth_is_exact_for_any_strings_and_chunk_size(value, chunk_bytes):
    text = json.dumps([value], ensure_ascii=False).encode()
    with patch("tailrace.server.request_body._SCAN_CHUNK_BYTES", chunk_bytes):
        assert exceeds_nesting_depth(get_nesting_depth(value), text)
        assert not exceeds_nesting_depth(get_nesting_depth(value) + 1, text)


def test_tool_count_limit_is_inclusive():
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]
    with run_test_server(limits=ServerLimits(max_tools=2)) as client:
        assert client.create_completion(stream=False, tools=tools[:2]).choices[0].message.content == "Ebb"
        with pytest.raises(openai.BadRequestError, match="--max-tools") as exc_info:
            client.create_completion(stream=True, tools=tools)
    assert exc_info.value.param == "tools"


@parametrize_stream
def test_full_queue_returns_429_and_disconnect_releases_slot(stream):
    engine, request = EndlessEngine(), {"messages": HELLO}
    with run_test_server(engine, limits=ServerLimits(max_requests=2)) as client, client.open_connection(request):
        assert engine.wait_for_events(2) == {"queued", "started"}
        with client.open_connection(request):
            assert engine.wait_for_events(1) == {"queued"}
            with pytest.raises(openai.RateLimitError, match="--max-requests") as exc_info:
                client.create_completion(stream=stream)
            assert exc_info.value.response.headers["retry-after"] == "1"
            assert fetch_metrics(client)["requests_in_flight",] == 2
        assert engine.wait_for_events(1) == {"cancelled"}
        with client.open_connection(request):
            assert engine.wait_for_events(1) == {"queued"}


def test_open_file_limit_is_raised_to_fit_full_queue():
    original_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, original_limits[1]))
        raise_open_file_limit()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 2 * ServerLimits().max_requests
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)


class UnthrottledEngine(ScriptedEngine):
    """Generates output as fast as it is consumed, up to 256 MiB."""

    generated_bytes = 0

    @asynccontextmanager
    async def generate(self, job):
        yield self._generate_steps()

    async def _generate_steps(self):
        while self.generated_bytes < 256 * MIB:
            self.generated_bytes += 2**16
            yield Step("a" * 2**16, 1)


def test_stalled_client_applies_backpressure_then_times_out():
    engine = UnthrottledEngine()
    with (
        run_test_server(engine, limits=ServerLimits(client_timeout_seconds=0.2)) as client,
        client.open_connection({"messages": HELLO, "stream": True}),
    ):
        wait_until(lambda: fetch_metrics(client).get(("requests_total", CHAT_PATH, "408")))
        assert fetch_metrics(client)["requests_in_flight",] == 0
    assert engine.generated_bytes < 64 * MIB  # the kernel's socket buffers, plus a margin


def test_reading_client_does_not_time_out():
    with (
        run_test_server(EndlessEngine(), limits=ServerLimits(client_timeout_seconds=0.5)) as client,
        client.open_connection({"messages": HELLO, "stream": True}) as connection,
    ):
        response = connection.getresponse()
        assert [response.readline() for _ in range(160)][-2] == b": keep-alive\n"


def test_rejections_use_error_format_of_route(monkeypatch):
    class OtherHandler(ChatHandler):
        @staticmethod
        def encode_error(error):
            return b'{"other": %d}' % error.status

    monkeypatch.setitem(API_HANDLERS, "/v1/other", OtherHandler)
    key = {"x-api-key": "k"}
    rejected_requests = {
        400: {"body": b"[" * 200, "headers": key},
        401: {},
        403: {"headers": {"Origin": "https://page.example"}},
        404: {"path": "/v1/other/below", "headers": key},
        405: {"method": "GET", "headers": key},
        413: {"headers": {"Content-Length": str(2**40), **key}},
    }
    with run_test_server(access=AccessPolicy("k")) as client:
        for status, request in rejected_requests.items():
            assert send_request(client, **{"path": "/v1/other", **request})[::2] == (status, {"other": status})
            assert fetch_metrics(client, headers=key)["requests_total", "/v1/other", str(status)] == 1
