"""Tests which request fields /v1/responses applies, reports and rejects."""

import json

import openai
import pytest

from tailrace.testing import Script
from tests.http_client import TIDE_CALL, parametrize_stream
from tests.responses_client import HARBOUR_NAMESPACE_TOOL, TIDE_FUNCTION_TOOL, create_response, get_notices

HELLO = {"role": "user", "content": "Hello"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


def render_prompt(client, **fields):
    """Return the prompt's lines and the response's notices."""
    response = create_response(client, "Ebb", stream=False, **fields)
    return client.engine.prompts[-1].splitlines(), get_notices(response)


def build_parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def test_instructions_come_first_and_developer_item_keeps_position(client):
    late = {"type": "message", "role": "developer", "content": build_parts("input_text", "Be", "brief")}
    lines, _ = render_prompt(client, instructions="Obey", input=[HELLO, late, HELLO])
    assert lines[:-1] == ["system: Obey;", "user: Hello;", "system: Be", "brief;", "user: Hello;"]


@parametrize_stream
def test_output_items_merge_into_one_assistant_turn(client, stream):
    first = create_response(
        client, f"<think>Moon</think>Looking.{TIDE_CALL}", stream=stream, tools=[TIDE_FUNCTION_TOOL]
    )
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "06:10"}
    lines, notices = render_prompt(client, input=[HELLO, *first.output, result])
    assert lines[1:-1] == ['assistant: (Moon) Looking. tide_table{"port": "Oban"};', "tool: 06:10;"]
    assert notices == []


def test_truncated_call_is_accepted_in_history(client):
    first = create_response(client, Script(TIDE_CALL[:-20], end="length"), stream=False, tools=[TIDE_FUNCTION_TOOL])
    lines, notices = render_prompt(client, input=[HELLO, *first.output, HELLO])
    assert lines[1] == "assistant: tide_table{};"
    assert notices == [("history_arguments_dropped", first.output[0].arguments), ("history_repaired", "missing_result")]


@pytest.mark.parametrize(
    ("item_fields", "expected_text"),
    [
        (
            {"summary": build_parts("summary_text", "Short"), "content": build_parts("reasoning_text", "Long")},
            " (Long)",
        ),
        ({"summary": build_parts("summary_text", "Short"), "content": None}, " (Short)"),
        ({"summary": [], "encrypted_content": "opaque"}, ""),
    ],
)
def test_reasoning_uses_content_before_summary(client, item_fields, expected_text):
    turn = [{"type": "reasoning", **item_fields}, {"role": "assistant", "content": "Hi"}]
    assert render_prompt(client, input=[HELLO, *turn, HELLO])[0][1] == f"assistant:{expected_text} Hi;"


def test_earlier_images_and_unsupported_items_are_reported(client):
    lines, notices = render_prompt(
        client,
        input=[
            {"role": "user", "content": [IMAGE]},
            {"type": "tool_search_call", "arguments": {}, "output": 7},
            HELLO,
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [*build_parts("input_text", "See"), IMAGE]},
        ],
    )
    assert (lines[0], lines[-3:-1]) == ("user: [image omitted];", ["tool: See", "[image omitted];"])
    assert notices == [
        ("item_skipped", "input[1]: tool_search_call"),
        ("media_omitted", "input[0].content[0]"),
        ("media_omitted", "input[4].output[1]"),
    ]


@pytest.mark.parametrize(
    ("fields", "expected_line"),
    [
        ({}, "thinking= effort="),
        ({"reasoning": {"effort": "high"}}, "thinking=True effort=high"),
        ({"reasoning": {"effort": "none"}}, "thinking=False effort="),
        ({"reasoning": {"effort": "high"}, "chat_template_kwargs": {"enable_thinking": False}}, "thinking=False"),
        ({"input": [HELLO, {"role": "assistant", "content": "It"}], "continue_final_message": True}, "assistant: It"),
    ],
)
def test_controls_set_template_kwargs(client, fields, expected_line):
    assert render_prompt(client, extra_body=fields)[0][-1].startswith(expected_line)


def test_ignored_fields_are_reported_and_unknown_fields_are_not(client):
    _, notices = render_prompt(
        client,
        input=[HELLO | {"type": None, "id": None, "private": 1}],
        tools=[TIDE_FUNCTION_TOOL | {"description": None, "strict": None}],
        text={"verbosity": "low", "format": {"type": "text"}},
        reasoning={"summary": "auto", "effort": None},
        include=["reasoning.encrypted_content"],
        truncation="auto",
        store=False,
        previous_response_id=None,
        extra_body={"client_metadata": {"turn": 1}},
    )
    assert notices == [("not_applied", name) for name in ("truncation", "text.verbosity", "reasoning.summary")]


def test_output_limit_is_applied_and_clamped(client):
    assert create_response(client, "Ebb tide", stream=False, max_output_tokens=3).output_text == "Ebb"
    usage = create_response(client, "x" * 20_000, stream=False, max_output_tokens=10**9).usage
    assert usage.total_tokens == 10_000


@pytest.mark.parametrize(
    ("fields", "param", "expected_message"),
    [
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id", "not found"),
        ({"conversation": {"id": "conv_1"}, "previous_response_id": "resp_1"}, "conversation", "combined"),
        ({"context_management": [{"type": "other"}]}, "context_management[0].type", "other"),
        ({"input": [HELLO, {"type": "item_reference"}]}, "input[1].id", "required"),
        (
            {"input": [{"type": "compaction", "encrypted_content": "opaque"}]},
            "input[0].encrypted_content",
            "cannot read",
        ),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores no prompts"),
        ({"background": True}, "background", "not supported"),
        ({"top_logprobs": 21}, "top_logprobs", "<= 20"),
        ({"input": []}, "input", "no messages"),
        ({"input": 7}, "input", "Expected"),
        ({"input": [{"content": "Hello"}]}, "input[0].role", "required"),
        ({"input": [{"type": [], "role": "user"}]}, "input[0].type", "Expected"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]", "only text"),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input[0].content[0]", "no text"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": 7}]}, "input[0].arguments", "Expected"),
        ({"input": [{"type": "additional_tools", "tools": [{}]}]}, "input[0].tools[0].name", "required"),
        (
            {"tools": [HARBOUR_NAMESPACE_TOOL | {"tools": [TIDE_FUNCTION_TOOL | {"parameters": []}]}]},
            "tools[0].tools[0].parameters",
            "Expected",
        ),
        (
            {"tools": [HARBOUR_NAMESPACE_TOOL, TIDE_FUNCTION_TOOL | {"name": "harbour__patch"}]},
            "tools[1].name",
            "two tools",
        ),
        ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
        ({"temperature": 3}, "temperature", "<= 2"),
    ],
)
def test_invalid_request_names_field_before_streaming(client, fields, param, expected_message):
    status, content = client.send_request({"input": "Hello", "stream": True, **fields}, path="/v1/responses")
    error = json.loads(content)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert expected_message in error["message"]


@parametrize_stream
def test_context_overflow_uses_standard_error_message(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"prompt is too long: \d+ tokens > 9999 maximum") as caught:
        create_response(client, stream=stream, input="x" * 10_000)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


def test_input_tokens_match_usage_without_generation(client):
    fields = {"input": "Hello", "instructions": "Obey", "tools": [HARBOUR_NAMESPACE_TOOL]}
    used = create_response(client, "Ebb", stream=False, **fields).usage.input_tokens
    prompt_count = len(client.engine.prompts)
    counted = client.sdk.responses.input_tokens.count(**fields)
    assert counted.to_dict() == {"object": "response.input_tokens", "input_tokens": used}
    assert client.sdk.responses.input_tokens.count(input="x" * 20_000).input_tokens > 20_000
    assert len(client.engine.prompts) == prompt_count
