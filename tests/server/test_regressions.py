"""Regression tests for the four bugs in other servers that motivated this project, over HTTP with the openai SDK."""

import json
import re
from pathlib import Path

import pytest

from tailrace.testing import Script
from tests.http_client import HELLO, TIDE_TOOL, parametrize_stream, summarize_completion

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "cases/founding.jsonl").read_bytes().splitlines()]
MISSING_END_TAG_KINDS = {"no-closer"}
BUFFERED_TEXT_KINDS = {"held-text-lost", "reasoning-split", "call-in-reasoning"}
CORRUPTION_KINDS = {"unicode", "last-delta", "short-first-argument"}
ENVELOPE_KINDS = {case.get("kind") for case in CASES} - MISSING_END_TAG_KINDS - BUFFERED_TEXT_KINDS - CORRUPTION_KINDS

CHUNKING_STRATEGIES = {
    "a character a step": list,
    "a few tokens a step": lambda text: [text[at : at + 11] for at in range(0, len(text), 11)],
    "the tail in one step": lambda text: [*text[: len(text) // 2], text[len(text) // 2 :]],
    "all in one step": lambda text: [text],
}


def parametrize_cases(kinds):
    cases = [pytest.param(case, id=case["id"]) for case in CASES if case.get("kind") in kinds]
    assert cases
    return pytest.mark.parametrize("case", cases)


def assert_correct_in_every_mode(client_for, case):
    client, replies = client_for(case["dialect"]), {}
    for name, split_text in CHUNKING_STRATEGIES.items():
        script = Script(split_text(case["output"]), end=case["end"])
        for stream in (False, True):
            replies[name, stream] = summarize_completion(
                client.run_script(script, stream=stream, tools=case["tools"], **case["options"])
            )
    reply, expected = replies["all in one step", False], case["expect"]
    assert replies == dict.fromkeys(replies, reply)
    assert (reply.content or "", reply.reasoning or "") == (expected["content"], expected["reasoning"])
    assert [(name, parse_arguments(arguments)) for name, arguments in reply.calls] == [
        (call["name"], call.get("arguments")) for call in expected["calls"]
    ]
    assert reply.finish_reason == expected["finish_reason"]


def parse_arguments(arguments):
    """Return the decoded JSON, or None for the arguments of an incomplete call, which must not parse."""
    try:
        return json.loads(arguments)
    except ValueError:
        return None


@parametrize_cases(MISSING_END_TAG_KINDS)
def test_call_is_sent_once_with_or_without_end_tag(get_client, case):
    assert_correct_in_every_mode(get_client, case)


@parametrize_cases(BUFFERED_TEXT_KINDS)
def test_buffered_text_is_flushed_at_end(get_client, case):
    assert_correct_in_every_mode(get_client, case)


@parametrize_cases(CORRUPTION_KINDS)
def test_arguments_are_never_corrupted(get_client, case):
    assert_correct_in_every_mode(get_client, case)


@parametrize_cases(ENVELOPE_KINDS)
def test_streaming_matches_non_streaming_in_single_and_parallel_call_modes(get_client, case):
    assert_correct_in_every_mode(get_client, case)


def test_buffered_text_is_sent_before_finish_chunk(get_client):
    client = get_client("gemma4")
    client.engine.add(Script(["Twice a day.", "<|chan"], end="length"))
    *_, flushed, finish = (chunk.choices[0] for chunk in client.stream_chunks(tools=[TIDE_TOOL]))
    assert (flushed.delta.content, flushed.finish_reason) == ("<|chan", None)
    assert (finish.delta.content, finish.finish_reason) == (None, "length")


@parametrize_stream
def test_mistral_ids_are_nine_alphanumerics_and_round_trip(get_client, stream):
    client, call = get_client("mistral"), '[TOOL_CALLS]tide_table[ARGS]{"port": "Oban"}'
    message = client.run_script(Script(list(call * 2)), stream=stream, tools=[TIDE_TOOL]).choices[0].message
    ids = [call.id for call in message.tool_calls]
    assert len(set(ids)) == 2
    assert all(re.fullmatch("[A-Za-z0-9]{9}", call_id) for call_id in ids)

    results = [{"role": "tool", "tool_call_id": call_id, "content": "06:10"} for call_id in ids]
    response = client.run_script("At 06:10.", [*HELLO, message.to_dict(), *results], stream=stream, tools=[TIDE_TOOL])
    assert summarize_completion(response).content == "At 06:10."


@pytest.mark.parametrize("parallel", [True, False], ids=["default", "one-call"])
@pytest.mark.parametrize(
    ("steps", "expected_deltas"), [(list("abc\n"), ["a", "b", "c", "\n"]), (["abc\n"], ["abc", "\n"])]
)
def test_chunks_of_plain_reply_with_tools_offered(client, steps, expected_deltas, parallel):
    client.engine.add(Script(steps))
    choices = [chunk.choices[0] for chunk in client.stream_chunks(tools=[TIDE_TOOL], parallel_tool_calls=parallel)]
    assert [(choice.delta.to_dict(), choice.finish_reason) for choice in choices] == [
        ({"role": "assistant"}, None),
        *(({"content": text}, None) for text in expected_deltas),
        ({}, "stop"),
    ]
