"""A chat upstream's failure reaches the client as an error, with its cause, on every API."""

import json

import pytest

import tailrace
from tailrace.engines.upstream.errors import UpstreamResponseError
from tailrace.repair.aggregation import aggregate_chunks
from tests.repair.proxy import API_ERRORS, HELLO, KEY
from tests.repair.streams import make_call_chunk, make_chunk, summarize_response
from tests.repair.upstream import DONE, RawResponse, encode_sse, make_error_response

ERRORS = [
    {"error": {"message": "no memory"}},
    [{"error": {"message": "no memory"}}],
    {"detail": "no memory"},
    {"type": "error", "message": "no memory"},
]


@pytest.mark.parametrize("api", ["chat", "message", "response"])
@pytest.mark.parametrize("error", ERRORS)
def test_error_followed_by_done_is_an_error(proxy_client, upstream, api, error):
    for chunks in ([], [make_chunk(content="At")], [make_call_chunk("", "jobs")], [make_chunk("stop", content="At")]):
        upstream.reply = RawResponse(encode_sse([*chunks, error]) + DONE)
        with pytest.raises(API_ERRORS, match="no memory"):
            getattr(proxy_client, api)()


@pytest.mark.parametrize(
    ("reply", "expected_message"),
    [
        (RawResponse(encode_sse([make_chunk("stop", content="Hi"), ERRORS[0]])), "no memory"),
        (RawResponse(encode_sse([make_chunk("stop", content="Hi")]), is_truncated=True), "connection"),
        ([make_chunk("stop", content="Hi")], "lacks 1 of the requested choices"),
        ([make_chunk("stop", 1, content="Hi")], "lacks 1 of the requested choices"),
    ],
)
def test_missing_choice_is_an_error(proxy_client, upstream, reply, expected_message):
    upstream.reply = reply
    with pytest.raises(API_ERRORS, match=expected_message):
        proxy_client.chat(n=2)


def test_choices_start_in_index_order(proxy_client, upstream):
    upstream.reply = [make_chunk("stop", index, content=f"Hi {index}") for index in (2, 0, 1)]
    with proxy_client.sdk.chat.completions.stream(model="m", messages=HELLO, n=3) as stream:
        choices = stream.get_final_completion().choices
    assert [(choice.message.content, choice.finish_reason) for choice in choices] == [
        (f"Hi {index}", "stop") for index in range(3)
    ]


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize(
    "body",
    [
        [{"error": {"code": 400, "message": "bad field", "status": "INVALID_ARGUMENT"}}],
        {"object": "error", "message": {"detail": [{"loc": ["body", "x"], "msg": "bad field", "input": KEY}]}},
        {"error": {"message": "Provider returned error", "metadata": {"raw": '{"error": {"message": "bad field"}}'}}},
        {"error": {"message": "Provider returned error", "metadata": {"raw": "bad field"}}},
        {"error": "Bad Request", "message": "bad field"},
    ],
    ids=["gemini", "mistral", "openrouter", "openrouter text", "label"],
)
def test_error_message_is_extracted(proxy_client, upstream, body, status):
    upstream.reply = RawResponse(json.dumps(body, indent=1).encode(), status)
    with pytest.raises(API_ERRORS, match="bad field"):
        proxy_client.chat()


@pytest.mark.parametrize(
    "message",
    [
        "prompt is too long: 210000 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 198000 + 8192 > 200000",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
        "Current length is 9000 while limit is 8192",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "`inputs` tokens + `max_new_tokens` must be <= 4096",
        "Input is too long for requested model.",
        "Input too long: 9000 input tokens, limit is 8192",
        "The maximum input length is 8192 tokens",
        "too many tokens: the total is 9000",
    ],
)
def test_context_overflow_is_recognized(proxy_client, upstream, message):
    for upstream.reply in (make_error_response(400, message), [{"error": {"message": message}}]):
        with pytest.raises(API_ERRORS) as failure:
            proxy_client.chat()
        assert failure.value.code == "context_length_exceeded"
    assert not UpstreamResponseError(message.encode(), 429).is_context_overflow


def test_retry_headers_are_forwarded(proxy_client, upstream):
    headers = {"retry-after-ms": "1500", "x-should-retry": "false", "retry-after": "Fri, 08 Jan 2027 14:00:00 GMT"}
    upstream.reply = make_error_response(503, "busy", headers)
    with pytest.raises(API_ERRORS) as failure:
        proxy_client.message()
    assert {name: failure.value.response.headers[name] for name in headers} == headers


def test_key_is_redacted_from_error_event_of_pass_through_route(proxy_client, upstream):
    upstream.reply = RawResponse(encode_sse([{"choices": [{"text": KEY}]}, {"error": f"bad {KEY}"}]))
    status, body = proxy_client.send_request({"prompt": "At", "stream": True}, path="/v1/completions")
    assert (status, body) == (200, encode_sse([{"choices": [{"text": KEY}]}, {"error": "bad [key]"}]))


@pytest.mark.parametrize("error", [error for error in ERRORS if isinstance(error, dict)])
def test_mend_sends_no_finish_reason_after_error(error):
    assert list(tailrace.mend([make_chunk("stop", content="At"), error])) == [error]


def test_mend_marks_text_without_finish_reason_as_truncated():
    body = aggregate_chunks(tailrace.mend([make_chunk(content="At")]))
    assert summarize_response(body) == ("At", "", [], "length")
