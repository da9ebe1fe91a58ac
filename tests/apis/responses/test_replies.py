"""Tests the output of /v1/responses with the openai SDK over a socket."""

import json
from contextlib import asynccontextmanager

import openai
import pytest

import tailrace
from tailrace.errors import RequestError
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import TIDE_CALL, parametrize_stream, serve_scripted
from tests.responses_client import (
    TIDE_FUNCTION_TOOL,
    create_response,
    get_notices,
    stream_events,
    summarize_items,
    validate_event_stream,
)
from tests.server.harness import run_test_server

REASONING_OUTPUT = "<think>Moon first.</think>"
PARTIAL_CALL = TIDE_CALL.partition("an")[0]
OBAN_ARGUMENTS = '{"port": "Oban"}'


def fetch_raw_events(client, **fields):
    status, content = client.send_request({"input": "Hello", "stream": True, **fields}, path="/v1/responses")
    frames = [frame.split("\n") for frame in content.decode("ascii").removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert (status, [name for name, _ in frames]) == (200, [f"event: {event['type']}" for event in events])
    return events


@parametrize_stream
def test_items_preserve_output_order(client, stream):
    output = f"{REASONING_OUTPUT}Looking.{TIDE_CALL}Once more.{TIDE_CALL}"
    response = create_response(client, Script(list(output)), stream=stream, tools=[TIDE_FUNCTION_TOOL])
    assert summarize_items(response) == [
        ("reasoning", "Moon first.", "completed"),
        ("message", "Looking.", "completed"),
        ("function_call", OBAN_ARGUMENTS, "completed"),
        ("message", "Once more.", "completed"),
        ("function_call", OBAN_ARGUMENTS, "completed"),
    ]
    assert (response.status, response.error, response.incomplete_details) == ("completed", None, None)
    assert response.output[2].call_id != response.output[4].call_id
    assert "tailrace" not in response.to_dict()


def test_sdk_stream_helper_aggregates_response(client):
    client.engine.add(Script(list(f"{REASONING_OUTPUT}Sea\u2028side{TIDE_CALL}")))
    with client.sdk.responses.stream(
        model="any", input="Hello", tools=[TIDE_FUNCTION_TOOL | {"strict": True}]
    ) as stream:
        snapshots = {event.type: event.snapshot for event in stream if hasattr(event, "snapshot")}
        response = stream.get_final_response()
    assert list(snapshots.values()) == ["Sea\u2028side", OBAN_ARGUMENTS]
    assert (response.output_text, response.output[-1].parsed_arguments) == ("Sea\u2028side", {"port": "Oban"})


def test_text_and_arguments_stream_incrementally(client):
    client.engine.add(Script(["E", "bb", PARTIAL_CALL, "an", '"}}\n</tool_call>']))
    deltas = [event["delta"] for event in fetch_raw_events(client, tools=[TIDE_FUNCTION_TOOL]) if "delta" in event]
    assert (deltas[:2], deltas.count("an")) == (["E", "bb"], 1)


@parametrize_stream
@pytest.mark.parametrize(
    ("output", "items"),
    [
        ("", []),
        ("<think>Moon", [("reasoning", "Moon", "incomplete")]),
        (f"{REASONING_OUTPUT}Eb", [("reasoning", "Moon first.", "completed"), ("message", "Eb", "incomplete")]),
        (PARTIAL_CALL, [("function_call", '{"port": "Ob', "incomplete")]),
        (TIDE_CALL, [("function_call", OBAN_ARGUMENTS, "completed")]),
    ],
)
def test_truncated_response_is_incomplete(client, stream, output, items):
    response = create_response(client, Script(output, end="length"), stream=stream, tools=[TIDE_FUNCTION_TOOL])
    assert summarize_items(response) == items
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@parametrize_stream
def test_an_invalid_call_is_incomplete_in_a_completed_response(client, stream):
    response = create_response(client, PARTIAL_CALL, stream=stream, tools=[TIDE_FUNCTION_TOOL])
    assert (response.status, summarize_items(response)) == (
        "completed",
        [("function_call", '{"port": "Ob', "incomplete")],
    )


@parametrize_stream
def test_truncated_buffered_call_is_reported_in_notice(client, stream):
    headers = {"Tailrace-Calls": "whole"}
    response = create_response(
        client, Script(PARTIAL_CALL, end="length"), stream=stream, tools=[TIDE_FUNCTION_TOOL], extra_headers=headers
    )
    assert (response.status, response.output, get_notices(response)) == ("incomplete", [], [("cut_call", PARTIAL_CALL)])


def test_notices_appear_only_on_last_event(client):
    client.engine.add("Ebb")
    *earlier, last = stream_events(client, truncation="auto")
    notice = {
        "kind": "not_applied",
        "raw": "truncation",
        "message": "The request asked for truncation, which had no effect.",
    }
    assert last["tailrace"] == last["response"]["tailrace"] == {"notices": [notice]}
    assert "tailrace" not in json.dumps(earlier)


@parametrize_stream
def test_usage_counts_reasoning_tokens_on_responses_and_chat(client, stream):
    script = Script(["<think>", "Moon", "</think>", "Ebb"])
    usage = create_response(client, script, stream=stream).usage
    prompt = len(client.engine.prompts[-1])
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 22, prompt + 22)
    assert usage.output_tokens_details.reasoning_tokens == len("<think>Moon")
    assert client.run_script(script, stream=stream).usage.completion_tokens_details.reasoning_tokens == len(
        "<think>Moon"
    )


def test_heartbeat_contains_partial_response():
    script = Script(["Eb", "b"], delay=0.2)
    with run_test_server(ScriptedEngine(script, script)) as client:
        events = fetch_raw_events(client)
        with client.sdk.responses.stream(model="any", input="Hello") as stream:
            assert stream.get_final_response().output_text == "Ebb"
    assert validate_event_stream(events)["status"] == "completed"
    heartbeats = [event["response"]["output"] for event in events[2:] if event["type"] == "response.in_progress"]
    assert heartbeats[0] == []
    assert any(output and output[0]["content"][0]["text"] == "Eb" for output in heartbeats)


def test_engine_failure_leaves_open_call_incomplete(client):
    script = Script(["Looking.", PARTIAL_CALL], end="error")
    client.engine.add(script, script, script)
    events = fetch_raw_events(client, tools=[TIDE_FUNCTION_TOOL])
    response = validate_event_stream(events)
    assert (response["status"], response["error"]["code"]) == ("failed", "server_error")
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert [event["item"]["type"] for event in events if event["type"] == "response.output_item.done"] == ["message"]
    with pytest.raises(openai.InternalServerError, match="as its script asked"):
        create_response(client, stream=False, tools=[TIDE_FUNCTION_TOOL])
    with (
        pytest.raises((openai.APIError, RuntimeError)),
        client.sdk.responses.stream(model="any", input="Hello", tools=[TIDE_FUNCTION_TOOL]) as stream,
    ):
        stream.get_final_response()


def test_mid_stream_context_overflow_keeps_error_code():
    class OverflowEngine:
        @asynccontextmanager
        async def generate(self, job):
            yield self

        def __aiter__(self):
            return self

        async def __anext__(self):
            raise RequestError("prompt is too long: 9 tokens > 8 maximum", code="context_length_exceeded")

        async def aclose(self):
            pass

    with run_test_server(OverflowEngine()) as client:
        last = fetch_raw_events(client)[-1]
    error = {"code": "context_length_exceeded", "message": "prompt is too long: 9 tokens > 8 maximum"}
    assert (last["type"], last["response"]["error"]) == ("response.failed", error)


def test_call_ids_match_dialect_format():
    with serve_scripted("mistral") as client:
        (call,) = create_response(
            client, f"[TOOL_CALLS]tide_table[ARGS]{OBAN_ARGUMENTS}", stream=True, tools=[TIDE_FUNCTION_TOOL]
        ).output
    assert (len(call.call_id), call.call_id.isalnum()) == (9, True)


def test_writer_misuse_raises_value_error():
    writer = tailrace.ResponsesWriter("hermes", model="any")
    with pytest.raises(ValueError, match="do not end with Finish"):
        writer.body([tailrace.Text("Ebb")])
    assert [event["type"] for event in writer.heartbeat()] == ["response.created", "response.in_progress"]
    with pytest.raises(ValueError, match="one reply"):
        writer.body([tailrace.Finish("stop")])
