import json
import re
from contextlib import asynccontextmanager

import pytest
from anthropic import beta_tool

from tailrace.engines.protocol import Step
from tailrace.testing import Script, ScriptedEngine
from tests.apis.messages.client import (
    TIDE,
    MessagesClient,
    get_blocks,
    get_notices,
    read_events,
    serve_scripted_messages,
)
from tests.http_client import HELLO, TIDE_CALL, parametrize_stream
from tests.server.harness import run_test_server

OBAN_BLOCK = ("tool_use", {"port": "Oban"})
PARTIAL_CALL = '<tool_call>{"name": "tide_table", "arguments": {"port": "Ob'


@parametrize_stream
@pytest.mark.parametrize("steps", [str, list], ids=["one step", "by character"])
@pytest.mark.parametrize(
    ("output", "end", "expected", "reason"),
    [
        ("", "stop", [], "end_turn"),
        ("Flod \u2028 潮 🌊\n", "stop", [("text", "Flod \u2028 潮 🌊\n")], "end_turn"),
        ("<think>\n\n</think>\n\nEbb", "stop", [("text", "Ebb")], "end_turn"),
        ("<think>Hm", "length", [("thinking", "Hm")], "max_tokens"),
        (f"\n{TIDE_CALL}\n{TIDE_CALL}\n", "stop", [OBAN_BLOCK, OBAN_BLOCK], "tool_use"),
        (
            f"<think>Hm</think>First{TIDE_CALL}then",
            "stop",
            [("thinking", "Hm"), ("text", "First"), OBAN_BLOCK, ("text", "then")],
            "tool_use",
        ),
        (f"Wait{PARTIAL_CALL}", "length", [("text", "Wait")], "max_tokens"),
        (TIDE_CALL + PARTIAL_CALL, "length", [OBAN_BLOCK], "max_tokens"),
        (PARTIAL_CALL, "stop", [("text", PARTIAL_CALL)], "end_turn"),
    ],
)
def test_blocks_preserve_output_order(client, stream, steps, output, end, expected, reason):
    script = Script(steps(output), end=end)
    reply = client.run_script(script, stream=stream, tools=[TIDE])
    assert (get_blocks(reply), reply.stop_reason, reply.stop_sequence) == (expected, reason, None)
    assert all(block.signature for block in reply.content if block.type == "thinking")
    assert client.stream_events(script, tools=[TIDE])[-2]["delta"]["stop_reason"] == reason


def test_stream_event_order(client):
    events = client.stream_events(Script(["<think>H", "m</think>", "Wait", *TIDE_CALL]), tools=[TIDE])
    assert [(event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events] == [
        ("message_start", None),
        *[(kind, 0) for kind in ("content_block_start", "thinking_delta", "thinking_delta", "signature_delta")],
        ("content_block_stop", 0),
        *[(kind, 1) for kind in ("content_block_start", "text_delta", "content_block_stop")],
        *[(kind, 2) for kind in ("content_block_start", "input_json_delta", "content_block_stop")],
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert not any("tailrace" in event for event in events)


@pytest.mark.parametrize("headers", [{}, {"Tailrace-Calls": "live"}])
def test_truncated_call_appears_only_in_notice(client, headers):
    _start, message_delta, _stop = client.stream_events(
        Script(list(PARTIAL_CALL), end="length"), tools=[TIDE], headers=headers
    )
    assert get_notices(message_delta) == [("cut_call", PARTIAL_CALL)]


@parametrize_stream
def test_large_integer_is_preserved(client, stream):
    reply = client.run_script(TIDE_CALL.replace('"Oban"', str(10**30)), stream=stream, tools=[TIDE])
    assert get_blocks(reply) == [("tool_use", {"port": 10**30})]


@parametrize_stream
@pytest.mark.parametrize("value", ["1e999", r'"\ud83c"'])
def test_non_strict_json_arguments_drop_call_without_error(client, stream, value):
    reply = client.run_script(TIDE_CALL.replace('"Oban"', value), stream=stream, tools=[TIDE])
    assert (get_blocks(reply), reply.stop_reason) == ([], "end_turn")


@parametrize_stream
@pytest.mark.parametrize(
    ("output", "expected", "reason", "sequence"),
    [
        (f"High water. Low{TIDE_CALL}", [("text", "High water")], "stop_sequence", ". "),
        ("END", [], "stop_sequence", "END"),
        ("<think>END</think>EN", [("thinking", "END"), ("text", "EN")], "end_turn", None),
        (f"{TIDE_CALL}SoEND", [OBAN_BLOCK, ("text", "So")], "tool_use", None),
    ],
)
def test_stop_sequences(client, stream, output, expected, reason, sequence):
    reply = client.run_script(Script(list(output)), stream=stream, tools=[TIDE], stop_sequences=["END", "", ". "])
    assert (get_blocks(reply), reply.stop_reason, reply.stop_sequence) == (expected, reason, sequence)


def test_parallel_calls_can_be_disabled(client):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    reply = client.run_script(TIDE_CALL * 2, tools=[TIDE], tool_choice=choice)
    assert get_blocks(reply) == [OBAN_BLOCK]
    assert [kind for kind, _ in get_notices(reply.to_dict())] == ["extra_call"]


@parametrize_stream
@pytest.mark.parametrize(("limit", "expected"), [(0, []), (3, [("text", "Spr")])])
def test_max_tokens_truncates_output(client, stream, limit, expected):
    reply = client.run_script("Spring tide", stream=stream, max_tokens=limit)
    assert (get_blocks(reply), reply.stop_reason) == (expected, "max_tokens")


@parametrize_stream
def test_omitted_thinking_round_trips_in_signature(client, stream):
    thinking = {"type": "adaptive", "display": "omitted"}
    reply = client.run_script(Script(list("Måne</think>Ebb")), stream=stream, thinking=thinking)
    assert get_blocks(reply) == [("thinking", ""), ("text", "Ebb")]
    prompt, _ = client.get_prompt([*HELLO, reply.to_param(), *HELLO])
    assert "<assistant><think>Måne</think>Ebb</assistant>" in prompt


class CachingEngine(ScriptedEngine):
    @asynccontextmanager
    async def generate(self, job):
        async def generate_steps():
            yield Step("<think>Hm", 3, cached_tokens=4)
            yield Step("</think>Ebb", 2, end="stop")

        yield generate_steps()


@parametrize_stream
def test_input_tokens_exclude_cached_tokens(stream):
    with run_test_server(CachingEngine()) as server:
        client = MessagesClient(server.base_url)
        usage = client.create_message(stream=stream).usage
        assert client.sdk.messages.count_tokens(model="any", messages=HELLO).input_tokens == len("Hello\n")
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (2, 4, 0)
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (5, 3)


def test_idle_stream_sends_pings_that_sdk_ignores():
    slow_script = Script(["Eb", "b"], delay=0.1)
    with run_test_server(ScriptedEngine(slow_script, slow_script)) as server:
        client = MessagesClient(server.base_url)
        kinds = [event["type"] for event in read_events(client.post(stream=True)[1])]
        assert get_blocks(client.create_message(stream=True)) == [("text", "Ebb")]
    assert (kinds[:2], kinds[-1]) == (["message_start", "ping"], "message_stop")


@parametrize_stream
def test_tool_runner_falls_back_from_thread_and_finishes(client, stream):
    requested_ports = []

    @beta_tool
    def tide_table(port: str) -> str:
        """Get the time of high tide at a port"""
        requested_ports.append(port)
        return "06:12"

    client.engine.add(f"<think>Look it up.</think>{TIDE_CALL}", "At 06:12.")
    runner = client.sdk.beta.messages.tool_runner(
        model="any", max_tokens=500, messages=HELLO, tools=[tide_table], stream=stream
    )
    assert (get_blocks(runner.until_done()), requested_ports) == ([("text", "At 06:12.")], ["Oban"])
    assert re.search("<tool>.*Hello.*Look it up.*Oban.*<tool>06:12", client.engine.prompts[-1], re.DOTALL)


def test_call_ids_match_dialect_format():
    with serve_scripted_messages("mistral") as client:
        reply = client.run_script(f"[TOOL_CALLS]tide_table[ARGS]{json.dumps(OBAN_BLOCK[1])}" * 2, tools=[TIDE])
    first, second = (block.id for block in reply.content)
    assert first != second
    assert re.fullmatch("[a-zA-Z0-9]{9}", first)
