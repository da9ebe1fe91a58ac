import json
from contextlib import contextmanager

import anthropic
import openai
import pytest

from tailrace.backends.raw.backend import RawBackend
from tailrace.engines.protocol import Step
from tailrace.server import stream_batcher
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.server.limits import ServerLimits
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, Client, make_model, summarize_completion
from tests.responses_client import open_websocket, run_websocket_turn, validate_event_stream
from tests.server.harness import EndlessEngine, get_written_deltas, record_bodies, wait_until

OUTPUT = f"<think>Look it up.</think>Asking now.\n{TIDE_CALL}"
DIGITS = list("0123456789")
BODIES_BY_PATH = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Count", "max_tokens": 99},
    "/v1/responses": {"input": "Count"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 99},
    "/api/chat": {"model": "any", "messages": HELLO},
    "/api/generate": {"model": "any", "prompt": "Count"},
}


@pytest.fixture(autouse=True)
def disable_periodic_flush(monkeypatch):
    monkeypatch.setattr(stream_batcher, "MAX_DELAY_SECONDS", 600)


@contextmanager
def record_writes(interval, engine=None):
    """Yield a client, the list of body chunks that the server has written, and the server's URL."""
    engine, writes = engine or ScriptedEngine(), []
    app = create_app(RawBackend(make_model(engine)), limits=ServerLimits(stream_interval=interval))
    with serve_in_background(record_bodies(app, writes)) as url:
        yield Client(f"{url}/v1", engine), writes, url


def stream_request(client, path, **fields):
    with client.open_connection({**BODIES_BY_PATH[path], "stream": True, **fields}, path=path) as connection:
        return connection.getresponse().read()


@pytest.mark.parametrize("path", BODIES_BY_PATH)
@pytest.mark.parametrize(("interval", "expected"), [(1, DIGITS), (4, ["0", "1234", "5678", "9"])])
def test_first_token_is_written_alone_and_the_rest_by_interval(path, interval, expected):
    with record_writes(interval, ScriptedEngine(Script(DIGITS))) as (client, writes, _):
        stream_request(client, path)
    assert get_written_deltas(writes) == expected


def test_first_token_after_reasoning_is_not_delayed():
    with record_writes(100, ScriptedEngine(Script(["<think>", *"abc", "</think>", *"012"]))) as (client, writes, _):
        stream_request(client, "/v1/chat/completions")
    assert get_written_deltas(writes) == ["a", "bc0", "12"]


def test_each_choice_is_batched_and_complete():
    with record_writes(8, ScriptedEngine(Script(DIGITS), Script(DIGITS))) as (client, writes, _):
        stream_request(client, "/v1/chat/completions", n=2)
    deltas = get_written_deltas(writes)
    assert deltas[0] == "0"
    assert len(deltas) < 8
    assert sorted("".join(deltas)) == sorted(DIGITS * 2)


@pytest.mark.parametrize("path", BODIES_BY_PATH)
def test_pending_tokens_precede_an_error(path):
    with record_writes(100, ScriptedEngine(Script(DIGITS, end="error"))) as (client, writes, _):
        body = stream_request(client, path)
    assert get_written_deltas(writes) == ["0", "123456789"]
    assert body.index(b'"9"') < body.index(b"the scripted engine failed")


def test_pending_tokens_are_flushed_while_the_engine_is_idle(monkeypatch):
    monkeypatch.setattr(stream_batcher, "MAX_DELAY_SECONDS", 0.01)
    with (
        record_writes(100, EndlessEngine(*(Step(digit, 1) for digit in DIGITS))) as (client, writes, _),
        client.open_connection({"messages": HELLO, "stream": True}),
    ):
        assert wait_until(lambda: "".join(get_written_deltas(writes)) == "0123456789")


def test_ollama_stream_has_one_json_object_per_line():
    with record_writes(4, ScriptedEngine(Script(DIGITS))) as (client, _, _):
        chunks = [json.loads(line) for line in stream_request(client, "/api/chat").splitlines()]
    assert [chunk["message"]["content"] for chunk in chunks] == [*DIGITS, ""]
    assert (chunks[-1]["done"], chunks[-1]["eval_count"]) == (True, len(DIGITS))


@pytest.mark.parametrize(("end", "status"), [("stop", "completed"), ("error", "failed")])
def test_websocket_gets_one_message_per_event(end, status):
    with (
        record_writes(4, ScriptedEngine(Script(DIGITS, end=end), Script(DIGITS))) as (client, _, _),
        open_websocket(client) as connection,
    ):
        turns = [run_websocket_turn(connection, input="Count") for _ in range(2)]
    for events, expected_status in zip(turns, (status, "completed"), strict=True):
        assert [event["delta"] for event in events if event["type"] == "response.output_text.delta"] == DIGITS
        assert validate_event_stream(events)["status"] == expected_status


@pytest.mark.parametrize("max_tokens", [1, 12, 30, 70, 999])
def test_streamed_reply_equals_non_streamed_reply(max_tokens):
    function = TIDE_TOOL["function"]
    schema = function.get("parameters", {"type": "object"})
    with (
        record_writes(5, ScriptedEngine(*[Script(list(OUTPUT))] * 6)) as (client, _, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as openai_client,
        anthropic.Anthropic(base_url=url, api_key="none") as anthropic_client,
    ):
        options = {"model": "any", "input": "Hi", "max_output_tokens": max(max_tokens, 16)}
        options["tools"] = [{"type": "function", **function}]
        *_, last_event = events = list(openai_client.responses.create(**options, stream=True))
        response = openai_client.responses.create(**options)
        exclude = {"id", "call_id", "encrypted_content"}
        assert [item.model_dump(exclude=exclude) for item in last_event.response.output] == [
            item.model_dump(exclude=exclude) for item in response.output
        ]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        text_deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(text_deltas) == response.output_text

        options = {"model": "any", "messages": HELLO, "max_tokens": max_tokens}
        options["tools"] = [{"name": function["name"], "input_schema": schema}]
        with anthropic_client.messages.stream(**options) as stream:
            messages = stream.get_final_message(), anthropic_client.messages.create(**options)
        streamed, non_streamed = (
            [block.model_dump(include={"type", "text", "thinking", "name", "input"}) for block in message.content]
            for message in messages
        )
        assert streamed == non_streamed

        streamed, non_streamed = (
            summarize_completion(
                client.run_script(Script(list(OUTPUT)), stream=stream, tools=[TIDE_TOOL], max_tokens=max_tokens)
            )
            for stream in (True, False)
        )
        assert streamed == non_streamed
