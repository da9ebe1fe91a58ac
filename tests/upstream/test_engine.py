"""Behaviour common to every type of upstream: errors, timeouts, headers and backpressure."""

import asyncio
import logging
import threading
from functools import partial

import openai
import pytest
from aiohttp import web

from tailrace.engines.protocol import Job
from tailrace.engines.upstream.engine import Timeouts, UpstreamEngine
from tailrace.engines.upstream.errors import UpstreamTimeoutError
from tailrace.prompts.prompt import Prompt
from tests.http_client import HELLO, parametrize_stream, summarize_completion
from tests.upstream import mocks
from tests.upstream.mock import MockOutput, encode_sse, make_chunk, open_stream

KEY = "upstream-secret"
JOB = Job(Prompt("Hi", [1, 2]), max_tokens=100)


@pytest.fixture
def set_timeouts(monkeypatch):
    def apply_timeouts(**seconds):
        monkeypatch.setattr(
            "tailrace.models.upstream.UpstreamEngine", partial(UpstreamEngine, timeouts=Timeouts(**seconds))
        )

    return apply_timeouts


def make_response_script(status, body="", **headers):
    async def handle_request(_):
        return web.Response(status=status, text=body, headers=headers)

    return handle_request


def get_failure(client, script, messages=HELLO, *, stream=True):
    with pytest.raises(openai.APIStatusError) as failure:
        client.run_script(script, messages, stream=stream)
    return failure.value.status_code, failure.value.body["message"]


@pytest.mark.parametrize(
    ("script", "status", "expected_message"),
    [
        (MockOutput("", "error"), 502, "the worker died"),
        (MockOutput("", "close"), 502, "ended before"),
        (make_response_script(200, '{"error": {"message": "no such token", "code": 400}}'), 400, "no such token"),
        (make_response_script(200, encode_sse(make_chunk("", "abort")).decode()), 502, "abort"),
        (make_response_script(200, "<html>Welcome</html>"), 502, "ended before"),
        (make_response_script(200, "data: {oops\n\n"), 502, "cannot be read"),
        (make_response_script(404, '{"error": "no such model"}'), 502, "no such model"),
        (make_response_script(429, "queue full"), 429, "queue full"),
        (make_response_script(500, "x" * 10**6), 502, "xxx ..."),
        (make_response_script(503), 502, "no reason given"),
        (make_response_script(504, "<html>Gateway Timeout</html>"), 504, "Gateway Timeout"),
        (make_response_script(307, Location="/v1/completions"), 502, "307"),
    ],
)
def test_failure_before_output_sets_http_status(serve_mock, script, status, expected_message):
    client = serve_mock(mocks.Vllm())
    actual_status, message = get_failure(client, script)
    assert (actual_status, len(client.engine.received)) == (status, 1)
    assert expected_message in message


@pytest.mark.parametrize("tokenizes_upstream", [False, True])
def test_refused_connection_returns_502_until_upstream_restarts(serve_mock, tokenizes_upstream):
    client = serve_mock(mocks.LlamaCpp(), **({"name": None} if tokenizes_upstream else {}))
    client.engine.stop()
    assert get_failure(client, "Back.") == (502, "the upstream cannot be reached (Connection refused)")
    client.engine.start()
    assert summarize_completion(client.create_completion(stream=True)).content == "Back."


def test_connection_dropped_before_response_is_retried_up_to_limit(serve_mock):
    async def close_connection(request):
        request.transport.close()
        return web.Response()

    client = serve_mock(mocks.Vllm())
    for _ in range(3):
        client.engine.add(close_connection)
    assert summarize_completion(client.run_script("Hi.", stream=False)).content == "Hi."
    for _ in range(3):
        client.engine.add(close_connection)
    assert get_failure(client, close_connection)[0] == 502
    assert len(client.engine.received) == 8


@parametrize_stream
def test_stall_raises_error_and_cancels_upstream(serve_mock, stream):
    client = serve_mock(mocks.Vllm(), stall_seconds=0.05)
    with pytest.raises(openai.APIError, match="sent nothing") as failure:
        client.run_script(MockOutput("Half a rep", "silence"), stream=stream)
    assert stream or failure.value.status_code == 504
    assert client.engine.disconnected.wait(30)


@pytest.mark.parametrize("headers_first", [False, True])
def test_long_prefill_opens_client_stream_without_stall_error(serve_mock, set_timeouts, headers_first):
    prefilled = threading.Event()

    async def respond_slowly(request):
        response = await open_stream(request) if headers_first else None
        await asyncio.to_thread(prefilled.wait, 30)
        response = response or await open_stream(request)
        await response.write(b": keep-alive\n\n" + encode_sse(make_chunk("Hi.", "stop")))
        return response

    set_timeouts(first_step=0.05)
    client = serve_mock(mocks.SGLang())
    client.engine.add(respond_slowly)
    with client.sdk.chat.completions.create(model="any", messages=HELLO, stream=True, timeout=20) as chunks:
        prefilled.set()
        assert "".join(item.choices[0].delta.content or "" for item in chunks) == "Hi."


@pytest.mark.anyio
async def test_first_token_timeout_raises_error(load_model, set_timeouts):
    set_timeouts(first_token=0.05)
    mock = mocks.Vllm()
    engine = load_model(mock).engine
    mock.add(MockOutput("", "silence"))
    with pytest.raises(UpstreamTimeoutError, match="no token"):
        async with engine.generate(JOB):
            pass
    await engine.aclose()


@pytest.mark.parametrize("written", ["", "Some text"], ids=["in prefill", "decoding"])
def test_client_disconnect_cancels_upstream(serve_mock, written):
    started = threading.Event()

    async def stream_forever(request):
        await (await open_stream(request)).write(encode_sse(make_chunk(written)))
        started.set()
        await asyncio.Event().wait()

    client = serve_mock(mocks.Vllm())
    client.engine.add(stream_forever)
    with client.open_connection({"messages": HELLO, "stream": True}):
        assert started.wait(30)
    assert client.engine.disconnected.wait(30)


def test_error_event_after_finish_reason_fails_but_timeout_does_not(serve_mock, set_timeouts):
    def create_script(late_event):
        async def finish_without_closing(request):
            response = await open_stream(request)
            await response.write(encode_sse(make_chunk("Hi.", "stop")) + encode_sse(late_event))
            await asyncio.Event().wait()

        return finish_without_closing

    set_timeouts(usage=0.05)
    client = serve_mock(mocks.Vllm())
    reply = client.run_script(create_script({"choices": []}), stream=False)
    assert summarize_completion(reply) == ("Hi.", None, [], "stop")
    with pytest.raises(openai.APIError, match="late"):
        client.run_script(create_script({"error": "late"}), stream=False)


@pytest.mark.anyio
async def test_slow_reader_applies_backpressure(load_model):
    piece, pieces = "x" * 2**14, 2**14  # 256 MiB, far more than the socket buffers
    written = 0
    blocked = threading.Event()

    async def stream_until_blocked(request):
        nonlocal written
        response = await open_stream(request)
        for written in range(pieces):  # noqa: B007
            write_task = asyncio.ensure_future(response.write(encode_sse(make_chunk(piece))))
            if not (await asyncio.wait([write_task], timeout=0.3))[0]:
                write_task.cancel()
                break
        blocked.set()
        return response

    mock = mocks.Vllm()
    engine = load_model(mock).engine
    mock.add(stream_until_blocked)
    async with engine.generate(JOB) as steps:
        await anext(steps)
        await asyncio.to_thread(blocked.wait, 60)
        assert written < pieces / 4
        assert len((await anext(steps)).text) < 2**20
    await engine.aclose()


def test_upstream_receives_only_its_key_and_affinity_headers(serve_mock):
    client = serve_mock(mocks.Vllm(KEY), key=KEY)
    private_headers = {"Authorization": "Bearer mine", "X-Api-Key": "mine", "Cookie": "a=mine", "X-Other": "mine"}
    client.run_script(
        "Hi.", stream=False, extra_headers={**private_headers, "X-Session-Affinity": "s1", "X-Request-Id": "r1"}
    )
    headers = client.engine.received[0].headers
    assert "mine" not in str(headers)
    assert headers["authorization"] == f"Bearer {KEY}"
    names = ("x-session-affinity", "x-session-id", "x-smg-routing-key", "x-request-id")
    assert [headers[name] for name in names] == ["s1", "s1", "s1", "r1"]


def test_no_authorization_header_without_upstream_key(serve_mock):
    client = serve_mock(mocks.Vllm())
    client.run_script("Hi.", stream=False)
    assert "authorization" not in client.engine.received[0].headers


def test_derived_session_id_is_stable_within_conversation(serve_mock):
    client = serve_mock(mocks.Vllm())
    later = [*HELLO, {"role": "assistant", "content": "Hi."}, {"role": "user", "content": "More"}]
    for messages in (HELLO, later, later[2:]):
        client.run_script("Hi.", messages, stream=False)
    first, second, other = (request.headers["x-session-id"] for request in client.engine.received)
    assert first == second != other


def test_upstream_error_leaks_no_key_to_client_or_prompt_to_log(serve_mock, caplog):
    caplog.set_level(logging.DEBUG, "tailrace")
    secret = "The combination of my safe is 31, 41, 59 and then 26."
    client = serve_mock(mocks.Vllm(KEY), key=KEY)
    echo = make_response_script(500, f"with {KEY} or up***et and cannot handle: {secret}")
    failures = [get_failure(client, echo, [{"role": "user", "content": secret}])]
    client.engine.key = "rotated"
    failures.append(get_failure(client, "unused"))
    assert [status for status, _ in failures] == [502, 502]
    assert "with [key] or [key] and cannot" in failures[0][1]
    assert "--upstream-key" in caplog.text
    assert KEY not in f"{failures} {caplog.text}"
    assert "combination" not in caplog.text


@pytest.mark.parametrize(("upstream_value", "expected"), [("30", "30"), ("soon", "1")])
def test_upstream_retry_after_is_forwarded(serve_mock, upstream_value, expected):
    with pytest.raises(openai.RateLimitError) as error_info:
        serve_mock(mocks.Vllm()).run_script(
            make_response_script(429, "queue full", **{"Retry-After": upstream_value}), stream=False
        )
    assert (error_info.value.code, error_info.value.response.headers["retry-after"]) == (
        "rate_limit_exceeded",
        expected,
    )
