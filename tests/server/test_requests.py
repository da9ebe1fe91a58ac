import json
import re

import openai
import pytest

from tests.corpus import parametrize_corpus_files
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, parametrize_stream, serve_scripted, summarize_completion

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


def get_request_error(client, body, status=400, **options):
    prompt_count = len(client.engine.prompts)
    actual_status, content = client.send_request(body, **options)
    error = json.loads(content)["error"]
    assert (actual_status, error["type"], len(client.engine.prompts)) == (status, "invalid_request_error", prompt_count)
    return error


def get_completion(client, **fields):
    client.engine.add("Ebb.")
    status, content = client.send_request({"messages": HELLO, **fields})
    assert status == 200, content
    return json.loads(content)


def build_call_message(name, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "miller"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [AUDIO]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        ({"messages": [{"role": "assistant", "function_call": {}}]}, "messages[0].function_call.name"),
        ({"tools": "tide_table"}, "tools"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"weir": 1}}, "logit_bias"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [1]}, "stop[0]"),
        ({"n": 129}, "n"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "tide_table"}}}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"structured_outputs": {"regex": "a("}}, "structured_outputs.regex"),
        ({"functions": [TIDE_TOOL["function"]], "tools": [TIDE_TOOL]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tools": [{"type": "namespace", "name": "sea", "tools": [TIDE_TOOL]}]}, "tools[0]"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_field_is_reported_before_stream_starts(client, fields, param):
    error = get_request_error(client, {"messages": HELLO, "stream": True, **fields})
    assert error["param"] == param
    assert param.rstrip("s") in error["message"]


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b"{}", "messages: this field is required"),
        pytest.param(b'{"tools": [{"a": %b}]}' % (b"[" * 100_000), "nested too deeply", id="deep"),
    ],
)
def test_malformed_body_is_rejected(client, body, expected_message):
    assert expected_message in get_request_error(client, body)["message"]


def test_invalid_header_path_or_method_is_rejected(client):
    assert (
        get_request_error(client, {"messages": HELLO}, headers={"Tailrace-Calls": "half"})["param"] == "Tailrace-Calls"
    )
    assert "POST /v1/chat/completions" in get_request_error(client, {}, 404, path="/chat/completions")["message"]
    assert "no GET" in get_request_error(client, None, 405, method="GET")["message"]


def test_template_exception_returns_400_with_its_message():
    template = (
        "{% for m in messages %}{{ raise_exception('No tides') if 'tide' in m.content else m.content }}{% endfor %}"
    )
    with serve_scripted(chat_template=template) as client:
        assert "No tides" in get_request_error(client, {"messages": [{"role": "user", "content": "tide?"}]})["message"]


@parametrize_stream
def test_max_tokens_is_clamped_to_context_and_long_prompt_is_rejected(stream):
    with serve_scripted(context_length=50) as client:
        reply = client.run_script("x" * 100, stream=stream, max_tokens=64_000)
        with pytest.raises(openai.BadRequestError) as exc_info:
            client.create_completion([{"role": "user", "content": "x" * 100}], stream=stream)
    assert (reply.usage.total_tokens, summarize_completion(reply).finish_reason) == (50, "length")
    assert exc_info.value.code == "context_length_exceeded"
    assert re.fullmatch(r"prompt is too long: \d+ tokens > 49 maximum", exc_info.value.body["message"])


def test_unknown_null_and_no_op_fields_are_ignored(client):
    nulls = dict.fromkeys(["model", "tools", "tool_choice", "stop", "stream", "temperature", "n", "response_format"])
    neutral = {"n": 1, "logprobs": False, "top_logprobs": 0, "response_format": {"type": "text"}, "tools": []}
    for fields in (nulls, neutral, {"model": "../elsewhere", "chat_template": "{{ 1 }}", "weir": [1]}):
        body = get_completion(client, **fields)
        assert (body["model"], body.get("tailrace")) == ("scripted", None)
    assert len(set(client.engine.prompts[-3:])) == 1


def test_unsupported_default_fields_produce_notices_not_errors(client):
    strict = {"type": "function", "function": {**TIDE_TOOL["function"], "strict": True}}
    custom = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": {}}}}
    body = get_completion(
        client, tools=[strict, custom], verbosity="low", thinking={"type": "enabled", "budget_tokens": -1}
    )
    assert [notice["raw"] for notice in body["tailrace"]["notices"] if notice["kind"] == "not_applied"] == [
        "verbosity",
        "thinking.budget_tokens",
        "tools[1].custom",
    ]
    assert "patch" in client.engine.prompts[-1]


def test_earlier_or_tool_result_image_becomes_placeholder(client):
    result = {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Taken."}, IMAGE]}
    body = get_completion(
        client, messages=[{"role": "user", "content": [IMAGE]}, *HELLO, build_call_message("snap", "{}"), result]
    )
    assert client.engine.prompts[-1].count("[image omitted]") == 2
    assert [notice["raw"] for notice in body["tailrace"]["notices"] if notice["kind"] == "media_omitted"] == [
        "messages[0].content[0]",
        "messages[3].content[1]",
    ]


@pytest.mark.parametrize("arguments", ['{"port": "Ob', "", None, {"port": "Oban"}], ids=repr)
def test_history_with_invalid_call_to_unoffered_tool_is_accepted(client, arguments):
    result = {"role": "tool", "tool_call_id": "call_1", "content": "no such tool"}
    get_completion(client, messages=[*HELLO, build_call_message("almanac", arguments), result], tools=[TIDE_TOOL])
    assert "almanac" in client.engine.prompts[-1]


def test_lone_surrogate_in_message_is_replaced(client):
    get_completion(client, messages=[{"role": "user", "content": "cut \ud83c, whole 🌊"}])
    assert "cut \ufffd, whole 🌊" in client.engine.prompts[-1]


def test_tool_choice_none_omits_tools_and_parses_no_call(client):
    reply = client.run_script(TIDE_CALL, stream=False, tools=[TIDE_TOOL], tool_choice="none")
    assert summarize_completion(reply) == (TIDE_CALL, None, [], "stop")
    assert "tide_table" not in client.engine.prompts[-1]


def test_final_message_can_be_continued(client):
    get_completion(
        client, messages=[*HELLO, {"role": "assistant", "content": "The tide is"}], continue_final_message=True
    )
    assert client.engine.prompts[-1].endswith("The tide is")


@pytest.mark.parametrize("path", parametrize_corpus_files("requests/*-chat*.json"))
def test_captured_client_requests_succeed(client, path):
    request = json.loads(path.read_bytes())
    client.engine.add("Ebb.")
    status, content = client.send_request(request["body"], path=request["path"])
    assert status == 200, content
    assert b'"content":"Ebb."' in content
    assert content.endswith(b"data: [DONE]\n\n") == bool(request["body"].get("stream"))
