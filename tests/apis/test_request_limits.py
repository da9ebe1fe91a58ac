"""Tests the limits on a request's value counts, and its encoding."""

import json
import tracemalloc

import pytest

from tailrace.apis.protocol import HandlerContext
from tailrace.apis.request_limits import MAX_ENTRIES, MAX_VALUES, has_too_many_values
from tailrace.errors import RequestError
from tests.apis.test_vendor_requests import (
    HANDLERS,
    HELLO,
    build_text_part,
    build_user_message,
    every_api,
    get_request_error,
    read_api_request,
)
from tests.http_client import serve_scripted

TOO_MANY = MAX_ENTRIES + 1
CALL = {"function": {"name": "f"}}
OVERSIZED_TOOL_CHOICE = {"type": "allowed_tools", "tools": [{"name": "f"}] * 1025}
REPEATED_NAMESPACE_CHOICE = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "a"}] * 201}


def build_namespace(name, size):
    return {"type": "namespace", "name": name, "tools": [{"name": f"f{n}"} for n in range(size)]}


@pytest.mark.parametrize(
    ("api", "fields", "param"),
    [
        ("chat", {"history": [HELLO] * TOO_MANY}, "messages"),
        ("responses", {"history": [HELLO] * TOO_MANY}, "input"),
        ("messages", {"history": [HELLO] * TOO_MANY}, "messages"),
        ("chat", {"history": [build_user_message(*[build_text_part("")] * TOO_MANY)]}, "messages[0].content"),
        ("responses", {"history": [build_user_message(*[build_text_part("")] * TOO_MANY)]}, "input[0].content"),
        ("messages", {"history": [build_user_message(*[build_text_part("")] * TOO_MANY)]}, "messages[0].content"),
        ("messages", {"system": [build_text_part("")] * TOO_MANY}, "system"),
        ("chat", {"history": [{"role": "assistant", "tool_calls": [CALL] * TOO_MANY}]}, "messages[0].tool_calls"),
        ("chat", {"tools": [CALL] * TOO_MANY}, "tools"),
        ("responses", {"tools": [build_namespace("a", MAX_ENTRIES), build_namespace("b", 1)]}, "tools"),
        ("responses", {"tools": [build_namespace("a" * 1025, 1)]}, "tools[0].name"),
        ("responses", {"tool_choice": OVERSIZED_TOOL_CHOICE}, "tool_choice.tools"),
        (
            "responses",
            {"tools": [build_namespace("a", 100)], "tool_choice": REPEATED_NAMESPACE_CHOICE},
            "tool_choice.tools",
        ),
        ("chat", {"stop": ["a"] * 257}, "stop"),
        ("chat", {"stop": "a" * 8193}, "stop"),
        ("messages", {"stop_sequences": ["a" * 4097] * 2}, "stop_sequences"),
        ("chat", {"logit_bias": dict.fromkeys(range(4097), 1)}, "logit_bias"),
        ("responses", {"metadata": {"a": [0] * (MAX_VALUES + 1)}}, "metadata"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limit_error_names_field(api, fields, param):
    error = get_request_error(api, **fields)
    assert (error.param, "limit of" in str(error)) == (param, True)


def test_maximum_length_tool_loop_is_within_value_limit():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": [1, 2]}'}}
    step = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a"}]
    assert len(read_api_request("chat", step * (MAX_ENTRIES // 2)).conversation.messages) == MAX_ENTRIES


@every_api
def test_million_messages_are_rejected_before_decoding(api):
    field = "input" if api == "responses" else "messages"
    body = b'{"%b":[%b{}]}' % (field.encode(), b"{}," * 1_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=f"{field}: .* 500,000 JSON values"):
            HANDLERS[api](body, HandlerContext())
        assert tracemalloc.get_traced_memory()[1] < 5 * len(body)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("fragment", [",", '",[{', '\\",', "\\"])
def test_string_contents_are_not_counted(fragment):
    assert not has_too_many_values(json.dumps([fragment * (MAX_VALUES + 1), fragment]).encode())
    assert has_too_many_values(json.dumps([fragment] * (MAX_VALUES + 1)).encode())


def test_only_utf_8_json_is_accepted():
    body = json.dumps({"messages": [HELLO]})
    with serve_scripted() as client:
        for encoding in "utf-16", "utf-16-le", "utf-16-be", "utf-32":
            status, reply = client.send_request(body.encode(encoding))
            assert (status, b"must be in UTF-8" in reply) == (400, True)
        client.engine.add("Ebb")
        assert client.send_request(body.encode("utf-8-sig"))[0] == 200
