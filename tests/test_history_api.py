"""`convert_reply`, whose result each API must accept as history."""

import json

import pytest

import tailrace
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, serve_scripted

TRUNCATED_CALL = '<tool_call>{"name": "tide_table", "arguments": {"port": "Wi'


@pytest.mark.parametrize(
    ("api", "route", "field"),
    [
        ("chat", "chat/completions", "messages"),
        ("responses", "responses", "input"),
        ("messages", "messages", "messages"),
    ],
)
def test_server_accepts_converted_reply(api, route, field):
    output = f"<think>Check the table.</think>One moment.{TIDE_CALL}{TRUNCATED_CALL}"
    entries = tailrace.convert_reply(tailrace.parse(output, "hermes", [TIDE_TOOL], end="length"), "hermes", api)
    if api == "chat":
        result = {"role": "tool", "tool_call_id": entries[0]["tool_calls"][0]["id"], "content": "06:10"}
    elif api == "responses":
        result = {"type": "function_call_output", "call_id": entries[-1]["call_id"], "output": "06:10"}
    else:
        block = {"type": "tool_result", "tool_use_id": entries[0]["content"][-1]["id"], "content": "06:10"}
        result = {"role": "user", "content": [block]}
    with serve_scripted() as client:
        client.engine.add("At 06:10.")
        status, _ = client.send_request({field: [*HELLO, *entries, result]}, path=f"/v1/{route}")
    (prompt,) = client.engine.prompts
    assert (status, prompt.count('"port"'), "One moment." in prompt, "06:10" in prompt) == (200, 1, True, True)
    assert "Check the table." in json.dumps(entries)


def test_reply_with_only_a_truncated_call_has_no_entry():
    assert tailrace.convert_reply(tailrace.parse(TRUNCATED_CALL, "hermes", [TIDE_TOOL], end="length"), "hermes") == []


def test_unknown_api_is_rejected():
    with pytest.raises(ValueError, match="api must be"):
        tailrace.convert_reply(tailrace.parse("Hi.", "hermes"), "hermes", "anthropic")
