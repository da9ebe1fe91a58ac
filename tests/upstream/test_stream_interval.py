"""`--stream-interval` in front of raw and chat upstreams, whose tokens the test releases one at a time."""

import asyncio
import json
import queue
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from tailrace import asgi
from tailrace.backends.raw.backend import RawBackend
from tailrace.engines.upstream import batching_reader
from tailrace.server import stream_batcher
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.server.limits import ServerLimits
from tests.http_client import HELLO
from tests.server.harness import get_written_deltas, record_bodies
from tests.upstream.mock import MockUpstream, encode_sse, make_chunk
from tests.upstream.mocks import LlamaCpp, Vllm

pytestmark = pytest.mark.skipif(not batching_reader.IS_SUPPORTED, reason="needs Linux's SO_RCVLOWAT")


class MockChatUpstream(MockUpstream):
    async def _handle_request(self, request):
        if request.path == "/v1/chat/completions":
            return await self._scripts.popleft()(request)
        return web.json_response({"data": [{"id": "chat"}]})


def make_chat_chunk(text, reason=None):
    return {"id": "1", "choices": [{"index": 0, "delta": {"content": text}, "finish_reason": reason}]}


class ControlledStream:
    """Connects the mock upstream's writes to the deltas that a Chat client receives."""

    def __init__(self, url, mock, fields, *, is_kept_alive=False, make_event=make_chunk):
        self._make_event = make_event
        self._events = queue.SimpleQueue()
        self._is_kept_alive = is_kept_alive
        mock.add(self._handle_request)
        self.send_tokens("0")
        self.connection = HTTPConnection(urlsplit(url).netloc, timeout=10)
        body = {"messages": HELLO, "stream": True, "max_tokens": 200, **fields}
        self.connection.request("POST", "/v1/chat/completions", json.dumps(body))
        self._response = self.connection.getresponse()

    def send_tokens(self, tokens):
        for token in tokens:
            self._events.put(encode_sse(self._make_event(token)))
            time.sleep(0.02)  # so that each is a separate packet

    def close_upstream(self, final_event):
        self._events.put(encode_sse(final_event))
        self._events.put(None)

    def read_event(self):
        """Return the next content, finish reason or error message."""
        for line in self._response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    return chunk["error"]["message"]
                if value := chunk["choices"][0]["delta"].get("content") or chunk["choices"][0]["finish_reason"]:
                    return value
        raise AssertionError("the stream ended")

    def read_text(self, length):
        deltas = []
        while len("".join(deltas)) < length:
            deltas.append(self.read_event())
        return deltas

    async def _handle_request(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if self._is_kept_alive:  # as a proxy that ignores `Connection: close`
            response.headers["Connection"] = "keep-alive"
        await response.prepare(request)
        while event := await asyncio.to_thread(self._events.get):
            await response.write(event)
        return response

    def close(self):
        self._events.put(None)
        self.connection.close()


@pytest.fixture
def start_stream(exit_stack, load_model, monkeypatch):
    def start_controlled_stream(mock, *, max_delay_seconds=600, is_kept_alive=False, **fields):
        monkeypatch.setattr(stream_batcher, "MAX_DELAY_SECONDS", max_delay_seconds)
        app = create_app(RawBackend(load_model(mock)), limits=ServerLimits(stream_interval=4))
        url = exit_stack.enter_context(serve_in_background(app))
        stream = ControlledStream(url, mock, fields, is_kept_alive=is_kept_alive)
        exit_stack.callback(stream.close)
        assert stream.read_event() == "0"
        return stream

    return start_controlled_stream


def start_batching(stream):
    """Send the token from which the reader estimates the size of a batch, and then one batch."""
    stream.send_tokens("1")
    time.sleep(0.1)
    stream.send_tokens("2345")
    assert "".join(stream.read_text(5)) == "12345"


def test_tokens_are_read_in_batches_and_the_last_is_not_delayed(start_stream):
    stream = start_stream(Vllm())
    start_batching(stream)
    stream.send_tokens("6789")
    assert stream.read_event() == "6789"
    stream.close_upstream(make_chunk("x", "length"))
    assert [stream.read_event(), stream.read_event()] == ["x", "length"]


def test_partial_batch_is_read_after_the_maximum_delay(start_stream):
    stream = start_stream(Vllm(), max_delay_seconds=0.05)
    start_batching(stream)
    for token in "67":
        stream.send_tokens(token)
        assert stream.read_event() == token


def test_partial_batch_precedes_an_error(start_stream):
    stream = start_stream(Vllm())
    start_batching(stream)
    stream.send_tokens("6")
    stream.close_upstream({"error": {"message": "no memory", "code": 500}})
    assert stream.read_event() == "6"
    assert "no memory" in stream.read_event()


def test_client_disconnect_cancels_a_batched_job(start_stream):
    stream = start_stream(mock := Vllm())
    start_batching(stream)
    stream.connection.close()
    assert mock.disconnected.wait(10)


@pytest.mark.parametrize(
    ("mock_class", "options", "last_token"),
    [(Vllm, {"stop": ["!"]}, "!"), (LlamaCpp, {}, None), (Vllm, {"is_kept_alive": True}, None)],
    ids=["stop string", "no end token ids", "connection stays open"],
)
def test_each_token_is_read_if_the_end_may_not_close_the_connection(start_stream, mock_class, options, last_token):
    stream = start_stream(mock_class(), **options)
    stream.send_tokens("12345678")
    assert len(stream.read_text(8)) > 4
    if last_token:
        stream.send_tokens([last_token])
    else:
        stream.close_upstream(make_chunk("", "stop"))
    assert stream.read_event() == "stop"


def test_chat_upstream_is_written_by_interval(exit_stack, monkeypatch):
    monkeypatch.setattr(stream_batcher, "MAX_DELAY_SECONDS", 600)
    mock, writes = exit_stack.enter_context(MockChatUpstream()), []
    app = asgi.create_app(upstream=f"{mock.url}/v1", upstream_kind="chat", stream_interval=4)
    url = exit_stack.enter_context(serve_in_background(record_bodies(app, writes)))
    stream = ControlledStream(url, mock, {"model": "chat"}, make_event=make_chat_chunk)
    exit_stack.callback(stream.close)
    assert stream.read_event() == "0"
    stream.send_tokens("12345")
    stream.close_upstream(make_chat_chunk("", "stop"))
    assert [stream.read_event() for _ in range(6)] == [*"12345", "stop"]
    assert get_written_deltas(writes)[0] == "0"
    assert get_written_deltas(writes)[1].startswith("1234")
