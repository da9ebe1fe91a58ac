"""Tests logprobs and token ids in responses. Each scripted character is a token, and its code point is its id."""

import json

import openai
import pytest
from openai.types.responses import Response

from tailrace.apis.logprobs import clamp_logprob
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, parametrize_stream, serve_scripted

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK deprecates completions

REPLY = f"<think>Ebb</think>\n\nAt noon.\n{TIDE_CALL}"
IDS = {"extra_body": {"return_token_ids": True}}


@pytest.fixture(scope="module")
def client():
    with serve_scripted() as client:
        yield client


def decode_entries(entries):
    return b"".join(bytes(entry.bytes) for entry in entries).decode()


def decode_ids(ids):
    return "".join(map(chr, ids))


@parametrize_stream
def test_chat_returns_logprob_for_every_token(client, stream):
    reply = client.run_script(REPLY, stream=stream, tools=[TIDE_TOOL], logprobs=True, top_logprobs=1)
    entries = reply.choices[0].logprobs.content
    assert (decode_entries(entries), len(entries)) == (REPLY, reply.usage.completion_tokens)
    assert entries[0].to_dict() == {
        "token": "<",
        "logprob": 0,
        "bytes": [60],
        "top_logprobs": [{"token": "<", "logprob": 0, "bytes": [60]}],
    }


@parametrize_stream
def test_logprobs_include_stop_string_tokens(client, stream):
    reply = client.run_script("One, two, three", stream=stream, logprobs=True, stop=[", th"])
    assert (reply.choices[0].message.content, decode_entries(reply.choices[0].logprobs.content)) == (
        "One, two",
        "One, two, th",
    )


def test_token_id_fields_match_vllm(client):
    non_streaming = client.run_script(REPLY, stream=False, tools=[TIDE_TOOL], **IDS)
    assert (decode_ids(non_streaming.prompt_token_ids), decode_ids(non_streaming.choices[0].token_ids)) == (
        client.engine.prompts[-1],
        REPLY,
    )
    assert non_streaming.choices[0].logprobs is None

    client.engine.add(REPLY)
    first, *rest = client.stream_chunks(tools=[TIDE_TOOL], **IDS)
    assert first.prompt_token_ids == non_streaming.prompt_token_ids
    assert not any(hasattr(chunk, "prompt_token_ids") for chunk in rest)
    assert [id for chunk in rest for id in getattr(chunk.choices[0], "token_ids", ())] == non_streaming.choices[
        0
    ].token_ids


@parametrize_stream
def test_return_tokens_as_token_ids(client, stream):
    reply = client.run_script("Hi", stream=stream, logprobs=True, extra_body={"return_tokens_as_token_ids": True})
    assert [entry.token for entry in reply.choices[0].logprobs.content] == ["token_id:72", "token_id:105"]


def test_reasoning_budget_tokens_are_marked_forced(client):
    client.engine.add("<think>Ebb or flow")
    request_fields = {"thinking_budget": 10, "return_token_ids": True}
    reply = client.run_script("Flow.", stream=False, logprobs=True, extra_body=request_fields)
    (choice,) = reply.choices
    assert decode_ids(reply.prompt_token_ids + choice.token_ids) == client.engine.prompts[-1] + "Flow."
    assert decode_ids(choice.token_ids[index] for index in choice.forced_positions).strip() == "</think>"
    assert decode_entries(choice.logprobs.content) == decode_ids(choice.token_ids)


@parametrize_stream
def test_message_has_content_logprobs_and_response_has_all(client, stream):
    client.engine.add(REPLY)
    tool = {"type": "function", **TIDE_TOOL["function"]}
    request_fields = {"model": "any", "input": "Hi", "tools": [tool], "include": ["message.output_text.logprobs"]}
    if stream:
        events = list(client.sdk.responses.create(**request_fields, stream=True))
        deltas = [event for event in events if event.type == "response.output_text.delta"]
        assert all("".join(entry.token for entry in delta.logprobs) == delta.delta for delta in deltas)
        response = events[-1].response
    else:
        response = client.sdk.responses.create(**request_fields)
    _, message, _ = Response.model_validate(response.to_dict()).output
    assert decode_entries(message.content[0].logprobs) == "At noon."
    assert "".join(entry["token"] for entry in response.logprobs) == REPLY


def test_render_returns_prompt_without_generation(client):
    request_fields = {"messages": HELLO, "tools": [TIDE_TOOL], "verbosity": "low"}
    status, body = client.send_request(request_fields, path="/v1/chat/completions/render")
    client.run_script("Hi", stream=False, tools=[TIDE_TOOL])
    rendered = json.loads(body)
    assert (status, rendered["prompt"], decode_ids(rendered["token_ids"])) == (200, *[client.engine.prompts[-1]] * 2)
    assert "verbosity" in [notice["raw"] for notice in rendered["tailrace"]["notices"]]


def test_render_returns_non_ascii_prompt_unchanged(client):
    messages = [{"role": "user", "content": "Grüße\u2028潮 \ud800"}]
    status, body = client.send_request({"messages": messages}, path="/v1/chat/completions/render")
    assert status == 200
    assert "Grüße\u2028潮 \ufffd" in json.loads(body)["prompt"]


def test_logprobs_are_clamped_to_finite_values():
    assert [clamp_logprob(value) for value in (-1.5, float("-inf"), float("nan"), float("inf"))] == [
        -1.5,
        -9999,
        -9999,
        0,
    ]


@parametrize_stream
def test_completions_continue_raw_prompts(client, stream):
    client.engine.add("<think>b, c", "<think>b, c")
    request_fields = {"model": "any", "prompt": ["a", "x"], "echo": True, "stop": ",", "stream": stream}
    reply = client.sdk.completions.create(**request_fields)
    texts = ["", ""]
    for choice in [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]:
        texts[choice.index] += choice.text
    assert (texts, sorted(client.engine.prompts[-2:])) == (["a<think>b", "x<think>b"], ["a", "x"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt.[1]"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
        ({"echo": True, "logprobs": 1}, "echo"),
        ({"extra_body": {"response_format": {"type": "json_object"}}}, "response_format"),
    ],
)
def test_completions_reject_unsupported_fields(client, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        client.sdk.completions.create(**{"model": "any", "prompt": "a", **fields})
    assert raised.value.param == param
