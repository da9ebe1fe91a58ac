"""Keep-alives, disconnects and stall timeouts while the engine produces no output."""

import http.client
import json
from contextlib import ExitStack

import openai
import pytest

from tailrace.backends.raw.backend import RawBackend
from tailrace.engines.protocol import Step
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import HELLO, TIDE_TOOL, Client, make_model, parametrize_stream
from tests.server.harness import EndlessEngine, run_test_server


@parametrize_stream
@pytest.mark.parametrize("steps", [[], [Step("Ebb", 1)]], ids=["in prefill", "decoding"])
def test_disconnect_cancels_generation(stream, steps, caplog):
    engine = EndlessEngine(*steps)
    with run_test_server(engine) as client:
        with client.open_connection({"messages": HELLO, "stream": stream}):
            assert engine.wait_for_events(2) == {"queued", "started"}
        assert engine.wait_for_events(2) == {"cancelled", "stopped"}
    assert not caplog.records


@parametrize_stream
def test_request_cancelled_in_queue_never_starts(stream):
    engine = EndlessEngine()
    with run_test_server(engine) as client:
        with client.open_connection({"messages": HELLO}):
            assert engine.wait_for_events(2) == {"queued", "started"}
            with client.open_connection({"messages": HELLO, "stream": stream}):
                assert engine.wait_for_events(1) == {"queued"}
            assert engine.wait_for_events(1) == {"cancelled"}
            assert client.send_request(None, method="GET", path="/health")[0] == 200
        assert engine.wait_for_events(2) == {"cancelled", "stopped"}
    assert engine.lifecycle_events.empty()


def test_shutdown_aborts_stream_and_cancels_generation(caplog):
    engine = EndlessEngine()
    with ExitStack() as exit_stack:
        with run_test_server(engine) as client:
            response = exit_stack.enter_context(
                client.open_connection({"messages": HELLO, "stream": True})
            ).getresponse()
            assert engine.wait_for_events(2) == {"queued", "started"}
        assert engine.wait_for_events(2) == {"cancelled", "stopped"}
        assert engine.is_closed
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            response.read()
    assert not caplog.records


@parametrize_stream
def test_stop_string_cancels_generation(stream):
    engine = EndlessEngine(Step("Ebb END", 2))
    with run_test_server(engine) as client:
        assert client.create_completion(stream=stream, stop="END").choices[0].message.content == "Ebb "
        assert engine.wait_for_events(4) == {"queued", "started", "cancelled", "stopped"}


@pytest.mark.parametrize("steps", [[], [Step("<tool_call>", 1)]], ids=["in prefill", "while text is buffered"])
def test_keep_alives_are_sent_periodically(steps):
    request = {"messages": HELLO, "tools": [TIDE_TOOL], "stream": True}
    with run_test_server(EndlessEngine(*steps)) as client, client.open_connection(request) as connection:
        response = connection.getresponse()
        role, *rest = [response.readline() for _ in range(8)][::2]
    assert json.loads(role.removeprefix(b"data: "))["choices"][0]["delta"] == {"role": "assistant"}
    assert rest == [b": keep-alive\n"] * 3


@parametrize_stream
def test_engine_stall_during_decoding_is_error(stream):
    engine = EndlessEngine(Step("Ebb", 1))
    with run_test_server(engine, stall_seconds=0.02) as client:
        with pytest.raises(openai.APIError, match="the engine sent nothing"):
            client.create_completion(stream=stream)
        assert "stopped" in engine.wait_for_events(4)


@parametrize_stream
def test_slow_prefill_is_not_stall_and_sdk_ignores_keep_alives(stream):
    with run_test_server(ScriptedEngine(), stall_seconds=0.02) as client:
        assert client.run_script(Script("Ebb", delay=0.1), stream=stream).choices[0].message.content == "Ebb"


def test_one_engine_step_produces_one_write():
    engine, writes = ScriptedEngine(Script(["<think>Hm.</think>Ebb", " and flow"])), []
    app = create_app(RawBackend(make_model(engine)))

    async def recording_app(scope, receive, send):
        async def record_write(message):
            writes.append(message.get("body"))
            await send(message)

        await app(scope, receive, record_write)

    with serve_in_background(recording_app) as url:
        Client(f"{url}/v1").stream_chunks()
    assert [write.count(b"data: ") for write in writes if write] == [1, 2, 1, 2]
