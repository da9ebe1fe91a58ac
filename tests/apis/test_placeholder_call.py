"""A buffered call that cannot be sent becomes a placeholder, unless a client could run that or would loop on it."""

import json

import pytest

from tailrace.backends.recovery.placeholder import SYNTAX_ERROR, TRUNCATION_ERROR
from tailrace.testing import Script
from tests.apis.messages.client import TIDE, get_blocks, get_notices, serve_scripted_messages
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, parametrize_stream, summarize_completion
from tests.responses_client import PATCH_CUSTOM_TOOL, TIDE_FUNCTION_TOOL, create_response, summarize_items

PARTIAL_CALL = '<tool_call>\n{"name": "tide_table", "arguments": {"port": "Aber'
TRUNCATED_CALL = Script(PARTIAL_CALL, end="length")
PLACEHOLDER = json.dumps({"tailrace_error": TRUNCATION_ERROR})
STRING, ARRAY = {"type": "string"}, {"type": "array"}


@pytest.fixture(scope="module")
def client():
    with serve_scripted_messages(calls="whole", max_retries=2) as client:
        yield client


def get_chat_ending(client, script=TRUNCATED_CALL, messages=HELLO, *, stream=False, tools=(TIDE_TOOL,), **fields):
    return summarize_completion(client.raw.run_script(script, messages, stream=stream, tools=tools, **fields))[2:]


def build_tool(port_schema, *, required=("port",), strict=False):
    parameters = {"type": "object", "properties": {"port": port_schema}, "required": list(required)}
    return {"type": "function", "function": {"name": "tide_table", "parameters": parameters, "strict": strict}}


def build_exchange(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "tide_table", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1", "content": "Error"}]


@parametrize_stream
def test_chat_ends_with_length(client, stream):
    assert get_chat_ending(client, stream=stream) == ([("tide_table", PLACEHOLDER)], "length")


@parametrize_stream
def test_responses_marks_only_the_item_incomplete(client, stream):
    client.engine.add(TRUNCATED_CALL)
    response = create_response(client.raw, stream=stream, tools=[TIDE_FUNCTION_TOOL])
    assert (summarize_items(response), response.status) == ([("function_call", PLACEHOLDER, "incomplete")], "completed")


@parametrize_stream
def test_messages_ends_with_tool_use(client, stream):
    message = client.run_script(TRUNCATED_CALL, stream=stream, tools=[TIDE])
    assert (get_blocks(message), message.stop_reason) == ([("tool_use", json.loads(PLACEHOLDER))], "tool_use")


def test_notice_has_the_partial_call(client):
    notices = get_notices(client.run_script(TRUNCATED_CALL, tools=[TIDE]).to_dict())
    assert notices == [("cut_call", PARTIAL_CALL), ("placeholder", "truncated_call")]


@parametrize_stream
def test_placeholder_follows_complete_calls(client, stream):
    calls, _ = get_chat_ending(client, Script(f"{TIDE_CALL}\n{PARTIAL_CALL}", end="length"), stream=stream)
    assert calls == [("tide_table", '{"port": "Oban"}'), ("tide_table", PLACEHOLDER)]


@pytest.mark.parametrize("tool", [build_tool(ARRAY), build_tool(STRING, strict=True)], ids=["array", "strict string"])
def test_required_parameter_allows_placeholder(client, tool):
    assert get_chat_ending(client, tools=[tool]) == ([("tide_table", PLACEHOLDER)], "length")


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({"tools": [build_tool(STRING, required=())]}, id="no required parameter"),
        pytest.param({"tools": [build_tool(STRING | {"default": "*"})]}, id="default value"),
        pytest.param({"tools": [build_tool({"anyOf": [STRING, {"type": "null"}]})]}, id="nullable"),
        pytest.param({"tools": [build_tool(ARRAY, strict=True)]}, id="possible default factory"),
        pytest.param({"extra_headers": {"Tailrace-Max-Retries": "0"}}, id="recovery disabled"),
        pytest.param({"logprobs": True}, id="logprobs"),
    ],
)
def test_call_is_dropped_without_placeholder(client, fields):
    assert get_chat_ending(client, **fields) == ([], "length")


def test_named_tool_choice_gets_no_placeholder(client):
    choice = {"type": "function", "function": {"name": "tide_table"}}
    assert get_chat_ending(client, tool_choice=choice) == ([], "length")


def test_custom_tool_gets_no_placeholder(client):
    client.engine.add(Script('<tool_call>\n{"name": "patch", "arguments": {"input": "+Aber', end="length"))
    response = create_response(client.raw, stream=False, tools=[PATCH_CUSTOM_TOOL])
    assert (response.output, response.status) == ([], "incomplete")


@pytest.mark.parametrize(
    ("earlier_arguments", "call_count"),
    [([PLACEHOLDER], 1), ([PLACEHOLDER] * 2, 0), ([PLACEHOLDER, PLACEHOLDER, '{"port": "Oban"}'], 1)],
)
def test_third_consecutive_placeholder_is_not_sent(client, earlier_arguments, call_count):
    history = [message for arguments in earlier_arguments for message in build_exchange(arguments)]
    calls, finish_reason = get_chat_ending(client, messages=[*HELLO, *history])
    assert (len(calls), finish_reason) == (call_count, "length")


def test_call_that_no_retry_repairs_becomes_placeholder(client):
    client.engine.add(PARTIAL_CALL, PARTIAL_CALL)
    expected_call = "tide_table", json.dumps({"tailrace_error": SYNTAX_ERROR})
    assert get_chat_ending(client, PARTIAL_CALL) == ([expected_call], "tool_calls")
