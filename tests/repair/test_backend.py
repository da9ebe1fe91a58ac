"""All three APIs, proxying a chat upstream."""

import json

import pytest

from tailrace.backends.recovery.placeholder import TRUNCATION_ERROR
from tailrace.repair.aggregation import aggregate_chunks
from tests.parser_helpers import TOOLS
from tests.repair.proxy import API_ERRORS, HELLO, KEY, run_tailrace_proxy
from tests.repair.streams import (
    HERMES_CALL,
    TIDE_CALL,
    WICK_ARGUMENTS,
    make_call_chunk,
    make_chunk,
    make_text_chunks,
    summarize_response,
)
from tests.repair.upstream import DONE, RawResponse, encode_sse, make_error_response
from tests.repair.valid_reply import CALL, DETAILS, VALID_BODY, VALID_STREAM

UNPARSED_STREAM = [*make_text_chunks(f"<think>Hm.</think>One moment.{HERMES_CALL}"), make_chunk("stop")]
TRUNCATED_CALL = [make_call_chunk('{"path": "a", "body": "eb', "save", id="a")]
IMAGE_URL = "data:image/png;base64,AAAA"
parametrize_stream = pytest.mark.parametrize("stream", [False, True])
parametrize_apis = pytest.mark.parametrize("api", ["chat", "message", "response"])


def request_chat_body(proxy_client, *, stream, **fields):
    reply = proxy_client.chat(stream=stream, **fields)
    return aggregate_chunks(item.to_dict() for item in reply) if stream else reply.to_dict()


def get_notice_kinds(reply):
    return [notice["kind"] for notice in reply.to_dict().get("tailrace", {}).get("notices", ())]


@parametrize_stream
def test_unparsed_output_is_repaired_on_every_api(proxy_client, upstream, stream):
    upstream.reply = UNPARSED_STREAM
    assert summarize_response(request_chat_body(proxy_client, stream=stream)) == (
        "One moment.",
        "Hm.",
        [TIDE_CALL],
        "tool_calls",
    )
    message = proxy_client.message(stream=stream)
    reasoning_block, text, call = message.content
    assert (reasoning_block.thinking, text.text, (call.name, call.input)) == ("Hm.", "One moment.", TIDE_CALL)
    assert (message.stop_reason, message.model) == ("tool_use", "m")
    assert message.usage.input_tokens > 0 < message.usage.output_tokens
    response = proxy_client.response(stream=stream)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert "estimated" in get_notice_kinds(response)
    assert all(
        recorded_request.body["stream"] and recorded_request.body["model"] == "m"
        for recorded_request in upstream.requests
    )


@parametrize_stream
@pytest.mark.parametrize(
    "reply", [VALID_STREAM, RawResponse(json.dumps(VALID_BODY, indent=1).encode())], ids=["stream", "json"]
)
def test_valid_chat_response_is_unchanged(proxy_client, upstream, reply, stream):
    upstream.reply = reply
    assert request_chat_body(proxy_client, stream=stream) == VALID_BODY


def test_chat_request_is_forwarded_unchanged(proxy_client, upstream):
    upstream.reply = [make_chunk("stop", index, content="Hi") for index in range(3)]
    parts = [{"type": "input_audio", "input_audio": {"data": "AAAA"}, "cache_control": {"type": "ephemeral"}}]
    body = {
        "model": "second",
        "messages": [{"role": "user", "name": "ann", "content": parts}, {"role": "function", "content": "x"}],
        "tools": [{"type": "web_search"}, {"type": "function"}],
        "n": 3,
        "temperature": 7,
        "guided_regex": "a+",
        "provider": {"order": ["acme"]},
        "stream": True,
    }
    assert proxy_client.send_request(body, headers={"Authorization": "Bearer clients-own", "Cookie": "a=b"})[0] == 200
    (recorded_request,) = upstream.requests
    assert recorded_request.body == body
    assert (recorded_request.headers["Authorization"], recorded_request.headers.get("Cookie")) == (
        f"Bearer {KEY}",
        None,
    )


@parametrize_stream
def test_signed_reasoning_and_ids_round_trip_through_messages(proxy_client, upstream, stream):
    upstream.reply = VALID_STREAM
    message = proxy_client.message(stream=stream)
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens, message.usage.output_tokens) == (
        22,
        8,
        12,
    )
    result = {"type": "tool_result", "tool_use_id": CALL["id"], "content": "Noon."}
    proxy_client.message(
        messages=[*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    )
    assert_turn_round_trips(upstream.last_request_body)


@parametrize_stream
def test_signed_reasoning_and_ids_round_trip_through_responses(proxy_client, upstream, stream):
    upstream.reply = VALID_STREAM
    output = [item.to_dict() for item in proxy_client.response(stream=stream).output]
    proxy_client.response(
        input=[*HELLO, *output, {"type": "function_call_output", "call_id": CALL["id"], "output": "Noon."}]
    )
    assert_turn_round_trips(upstream.last_request_body)


def assert_turn_round_trips(body):
    _, assistant_message, result = body["messages"]
    assert (
        assistant_message["reasoning"].strip(),
        assistant_message["reasoning_details"],
        assistant_message["tool_calls"],
    ) == (
        "Look it up.",
        DETAILS,
        [CALL],
    )
    assert result == {"role": "tool", "tool_call_id": CALL["id"], "content": "Noon."}


def test_messages_request_is_translated(proxy_client, upstream):
    upstream.reply = [make_chunk("stop", content="Hi")]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    image_part = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "See."}, image]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "jobs", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": [image]}]},
    ]
    reply = proxy_client.message(
        messages=turns,
        system="Be brief.",
        stop_sequences=["END"],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 50},
        extra_body={"temperature": 0},
    )
    call = {"id": "t", "type": "function", "function": {"name": "jobs", "arguments": "{}"}}
    assert upstream.last_request_body == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "See."}, image_part]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "t", "content": "[image]"},
            {"role": "user", "content": [image_part]},
        ],
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 99,
        "temperature": 0,
        "stop": ["END"],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert get_notice_kinds(reply).count("not_applied") == 2


def test_responses_request_is_translated(proxy_client, upstream):
    upstream.reply = [make_chunk("stop", content="{}")]
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    proxy_client.response(
        text={"format": {"type": "json_schema", "name": "a", "schema": schema}},
        reasoning={"effort": "high"},
        tool_choice={"type": "function", "name": "jobs"},
    )
    assert upstream.last_request_body["response_format"]["json_schema"]["schema"] == schema
    assert upstream.last_request_body["reasoning_effort"] == "high"
    assert upstream.last_request_body["tool_choice"] == {"type": "function", "function": {"name": "jobs"}}


@parametrize_stream
@pytest.mark.parametrize(
    "reply",
    [
        [*TRUNCATED_CALL, make_chunk("length")],
        [*TRUNCATED_CALL, make_chunk("tool_calls")],
        TRUNCATED_CALL,
        RawResponse(encode_sse(TRUNCATED_CALL)),
    ],
    ids=["length", "wrong reason", "no reason", "no done event"],
)
def test_truncated_call_is_never_reported_complete(proxy_client, upstream, reply, stream):
    upstream.reply = reply
    live = {"extra_headers": {"Tailrace-Calls": "live"}}
    assert summarize_response(request_chat_body(proxy_client, stream=stream, **live))[2:] == (
        [("save", None)],
        "length",
    )
    placeholder = {"tailrace_error": TRUNCATION_ERROR}
    assert summarize_response(request_chat_body(proxy_client, stream=stream))[2:] == ([("save", placeholder)], "length")
    message = proxy_client.message(stream=stream)
    assert ([block.input for block in message.content], message.stop_reason) == ([placeholder], "tool_use")
    response = proxy_client.response(stream=stream, **live)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")


@pytest.mark.parametrize(("ending", "reason"), [(DONE, "stop"), (b"", "length")])
def test_text_without_finish_reason_is_complete_only_with_done(proxy_client, upstream, ending, reason):
    upstream.reply = RawResponse(encode_sse(make_text_chunks("At noon")) + ending)
    assert summarize_response(proxy_client.chat().to_dict()) == ("At noon", "", [], reason)


def test_content_filter_is_reported_on_every_api(proxy_client, upstream):
    upstream.reply = [make_chunk(refusal="No."), make_chunk("content_filter")]
    assert proxy_client.chat().choices[0].finish_reason == "content_filter"
    assert (proxy_client.message().stop_reason, proxy_client.message().content[0].text) == ("refusal", "No.")
    assert proxy_client.response().incomplete_details.reason == "content_filter"


@parametrize_apis
@pytest.mark.parametrize(
    "reply",
    [
        RawResponse(encode_sse([*TRUNCATED_CALL, {"error": {"message": f"overloaded for {KEY}"}}])),
        RawResponse(encode_sse(TRUNCATED_CALL) + b"event: error\ndata: overloaded\n\n"),
        RawResponse(encode_sse([make_call_chunk(WICK_ARGUMENTS, "tide"), make_chunk("error")])),
        RawResponse(encode_sse(TRUNCATED_CALL), is_truncated=True),
    ],
    ids=["error", "named error", "error as a reason", "truncated body"],
)
def test_mid_stream_failure_is_an_error(proxy_client, upstream, api, reply):
    upstream.reply = reply
    with pytest.raises(API_ERRORS) as failure:
        getattr(proxy_client, api)()
    assert failure.value.status_code >= 500
    path = {"chat": "/v1/chat/completions", "message": "/v1/messages", "response": "/v1/responses"}[api]
    _, stream = proxy_client.send_request({"messages": HELLO, "input": "Hi", "stream": True}, path=path)
    assert b'"error":{' in stream.rstrip().rpartition(b"\n")[2]
    assert KEY.encode() not in stream


def test_disconnect_after_finish_reason_is_ignored(proxy_client, upstream):
    upstream.reply = RawResponse(encode_sse([make_chunk("stop", content="Hi")]), is_truncated=True)
    assert summarize_response(proxy_client.chat().to_dict()) == ("Hi", "", [], "stop")


@parametrize_apis
@pytest.mark.parametrize("status", [400, 401, 402, 404, 429, 503])
def test_upstream_error_is_forwarded_with_key_redacted(proxy_client, upstream, api, status, caplog):
    upstream.reply = make_error_response(status, f"no luck for {KEY} or sk-up***89", {"Retry-After": "7"}, code=KEY)
    with pytest.raises(API_ERRORS) as failure:
        getattr(proxy_client, api)(stream=True)
    response = failure.value.response
    assert (response.status_code, response.headers["retry-after"]) == (status, "7")
    assert response.json()["error"]["message"].endswith(": no luck for [key] or [key]")
    assert (response.json().get("type") == "error") == (api == "message")
    assert KEY not in response.text + caplog.text


def test_model_output_that_contains_key_is_not_redacted(proxy_client, upstream):
    arguments = f'{{"port": "{KEY}"}}'
    upstream.reply = [make_chunk(content=KEY), make_call_chunk(arguments, "tide"), make_chunk("tool_calls")]
    message = proxy_client.chat().choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == (KEY, arguments)


def test_context_overflow_uses_wording_that_agents_match(proxy_client, upstream):
    upstream.reply = make_error_response(400, "This model's maximum context length is 8000 tokens")
    with pytest.raises(API_ERRORS, match="prompt is too long"):
        proxy_client.message()


@pytest.mark.parametrize(
    "reply",
    [RawResponse(b"<html>Welcome</html>"), RawResponse(b"", 302, {"Location": "/elsewhere"}), RawResponse(b"{}")],
)
def test_non_chat_response_is_bad_gateway(proxy_client, upstream, reply):
    upstream.reply = reply
    assert proxy_client.send_request({"messages": HELLO})[0] == 502
    assert len(upstream.requests) == 1


@pytest.mark.parametrize(
    ("rejected_field", "error_message"),
    [
        ("stream_options", "Unknown parameter: 'stream_options'"),
        ("stream", "Streaming is not supported with tools"),
        ("max_tokens", "'max_tokens' is not supported: use 'max_completion_tokens'"),
    ],
)
def test_request_is_retried_without_rejected_field(upstream, rejected_field, error_message):
    upstream.reply = lambda body: make_error_response(400, error_message) if rejected_field in body else UNPARSED_STREAM
    with run_tailrace_proxy(upstream.url) as proxy_client:  # a new proxy, since it may cache the rejection
        assert proxy_client.message(stream=True).stop_reason == "tool_use"
    assert [
        rejected_field in recorded_request.body for recorded_request in upstream.requests if recorded_request.body
    ] == [True, False]


@pytest.mark.parametrize("api", ["message", "response"])
def test_vendor_field_is_forwarded_or_reported(proxy_client, upstream, api):
    upstream.reply = lambda body: (
        make_error_response(400, "Unknown field `novelty`") if "novelty" in body else UNPARSED_STREAM
    )
    reply = getattr(proxy_client, api)(
        extra_body={"provider": {"order": ["acme"]}, "novelty": 1, "client_metadata": {}}
    )
    assert (upstream.last_request_body["provider"], "client_metadata" in upstream.last_request_body) == (
        {"order": ["acme"]},
        False,
    )
    assert "novelty" in [notice["raw"] for notice in reply.tailrace["notices"]]


def test_content_parts_are_preserved(proxy_client, upstream):
    reasoning_block = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    upstream.reply = [make_chunk(content=""), make_chunk(content=[reasoning_block]), make_chunk("stop", content="Hi")]
    assert json.loads(proxy_client.send_request({"messages": HELLO})[1])["choices"][0]["message"]["content"] == [
        reasoning_block,
        {"type": "text", "text": "Hi"},
    ]
    thinking, text = proxy_client.message().content
    assert (thinking.thinking, text.text) == ("Hm.", "Hi")


def test_token_count_is_estimated_with_notice(proxy_client, upstream):
    count = proxy_client.anthropic.messages.count_tokens(
        model="m", messages=[{"role": "user", "content": "word " * 400}]
    )
    assert (400 < count.input_tokens < 600, get_notice_kinds(count), upstream.requests) == (True, ["estimated"], [])


def test_upstream_models_are_listed(proxy_client):
    first, second = proxy_client.sdk.models.list()
    assert (first.id, first.max_model_len, second.id, second.max_model_len) == ("first", 8000, "second", None)
    assert proxy_client.send_request(None, path="/ready", method="GET")[0] == 200


def test_inspector_receives_text_and_upstream_calls(proxy_client, upstream):
    upstream.reply = [
        *make_text_chunks("<think>Hm.</think>"),
        make_call_chunk(WICK_ARGUMENTS, "tide"),
        make_chunk("tool_calls"),
    ]
    _, stream = proxy_client.send_request({"prompt": "Tides?", "tools": TOOLS}, path="/inspector/ask")
    text = "".join(json.loads(line[6:])["text"] for line in stream.splitlines() if line)
    assert text == f"<think>Hm.</think>{HERMES_CALL}"
    assert proxy_client.send_request(None, path="/inspector/setup", method="GET")[0] == 200


def test_operator_settings_are_applied(upstream):
    upstream.reply = [*make_text_chunks('Hm.</think>[{"name": "jobs", "arguments": {}}]'), make_chunk("stop")]
    options = {"dialect": "xlam", "in_reasoning": True, "reasoning_field": "reasoning", "served_model_name": "ours"}
    with run_tailrace_proxy(f"{upstream.url}#second", **options) as proxy_client:
        message = proxy_client.chat(model="claude-sonnet").choices[0].message
        assert [model.id for model in proxy_client.sdk.models.list()] == ["ours"]
    assert (message.reasoning, message.tool_calls[0].function.name) == ("Hm.", "jobs")
    assert upstream.last_request_body["model"] == "second"
