"""Chat's legacy `functions`, and file parts that hold text."""

import json
from base64 import b64encode

import pytest

from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, parametrize_stream, serve_scripted

NOTES = "Marée haute: 06:10\n"


@pytest.fixture(scope="module")
def client():
    with serve_scripted() as client:
        yield client


def build_file_messages(data, prefix="data:text/plain;base64,"):
    file = {"filename": "notes.txt", "file_data": prefix + b64encode(data).decode()}
    return [{"role": "user", "content": [{"type": "file", "file": file}]}]


@parametrize_stream
def test_functions_get_one_function_call(client, stream):
    output = TIDE_CALL + TIDE_CALL.replace("Oban", "Wick")
    (choice,) = client.run_script(output, stream=stream, functions=[TIDE_TOOL["function"]]).choices
    call = choice.message.function_call
    assert (call.name, call.arguments, choice.finish_reason) == ("tide_table", '{"port": "Oban"}', "function_call")
    assert not choice.message.tool_calls


def test_legacy_history_renders_as_tool_history(client):
    function = {"name": "tide_table", "arguments": '{"port": "Oban"}'}
    legacy_history = [
        {"role": "assistant", "content": None, "function_call": function},
        {"role": "function", "name": "tide_table", "content": "06:10"},
    ]
    history = [
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "06:10"},
    ]
    reply = client.run_script("Hi.", HELLO + legacy_history * 2, stream=False, functions=[TIDE_TOOL["function"]])
    client.run_script("Hi.", HELLO + history * 2, stream=False, tools=[TIDE_TOOL])
    assert client.engine.prompts[-2] == client.engine.prompts[-1]
    assert "tailrace" not in reply.to_dict()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("prefix", ["", "data:application/octet-stream;base64,"])
def test_text_file_is_rendered(client, encoding, prefix):
    client.run_script("Hi.", build_file_messages(NOTES.encode(encoding), prefix), stream=False)
    assert f"notes.txt\n{NOTES}" in client.engine.prompts[-1]


def test_responses_text_file_is_rendered(client):
    client.engine.add("Hi.")
    part = {"type": "input_file", "file_data": "data:text/csv,port%2Ctime"}
    client.sdk.responses.create(model="any", input=[{"role": "user", "content": [part]}])
    assert "port,time" in client.engine.prompts[-1]


@pytest.mark.parametrize("data", [b"%PDF-1.4\n", b"\x89PNG\r\n", b"PK\x03\x04\x14\x00\x00\x00"])
def test_binary_file_is_rejected(client, data):
    status, body = client.send_request({"messages": build_file_messages(data)})
    assert (status, json.loads(body)["error"]["param"]) == (400, "messages[0].content[0]")
