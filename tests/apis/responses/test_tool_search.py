"""Tests client-executed tool search, and the tools that it loads."""

import pytest

from tailrace.parsing.tools import ToolChoice
from tailrace.testing import Script
from tests.apis.test_vendor_requests import read_api_request
from tests.http_client import HELLO, TIDE_CALL, parametrize_stream
from tests.responses_client import HARBOUR_NAMESPACE_TOOL, create_response, get_notices

QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": QUERY}
SEARCH_CALL = '<tool_call>{"name": "tool_search", "arguments": {"query": "tide"}}</tool_call>'


def stream_events(client, script):
    client.engine.add(script)
    return list(client.sdk.responses.create(model="any", input=HELLO, tools=[SEARCH], stream=True))


@parametrize_stream
def test_a_search_loads_a_tool_that_the_model_then_calls(client, stream):
    (search,) = create_response(client, SEARCH_CALL, stream=False, tools=[SEARCH]).output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "tide"})
    assert "Finds tools." in client.engine.prompts[-1]

    search_output = {
        "type": "tool_search_output",
        "execution": "client",
        "call_id": search.call_id,
        "tools": [HARBOUR_NAMESPACE_TOOL],
    }
    script = TIDE_CALL.replace("tide_table", "harbour__tide_table")
    response = create_response(client, script, stream=stream, tools=[SEARCH], input=[*HELLO, search, search_output])
    assert [(call.namespace, call.name) for call in response.output] == [("harbour", "tide_table")]
    assert client.engine.prompts[-1].splitlines()[-3:-1] == [
        'assistant: tool_search{"query": "tide"};',
        "tool: You can now call these tools: harbour__tide_table, harbour__patch;",
    ]
    assert get_notices(response) == []


def test_streamed_search_has_arguments_in_done_event(client):
    _, _, added, done, completed = stream_events(client, Script(list(SEARCH_CALL)))
    assert (added.item.status, done.item.arguments) == ("in_progress", {"query": "tide"})
    assert completed.response.output == [done.item]


@pytest.mark.parametrize("script", [Script(SEARCH_CALL[:-17], end="length"), SEARCH_CALL.replace('"tide"', "1e999")])
def test_incomplete_search_has_no_done_event(client, script):
    types = [event.type for event in stream_events(client, script)]
    assert types[2:] == ["response.output_item.added", "response.incomplete"]


def test_tool_choice_selects_tool_search():
    request = read_api_request("responses", tools=[SEARCH, HARBOUR_NAMESPACE_TOOL], tool_choice={"type": "tool_search"})
    assert request.tool_choice == ToolChoice.from_names("tool_search")


def test_server_executed_search_is_skipped(client):
    response = create_response(client, "Ebb", stream=False, tools=[{"type": "tool_search"}])
    assert get_notices(response) == [("tool_skipped", "tools[0]: tool_search")]
