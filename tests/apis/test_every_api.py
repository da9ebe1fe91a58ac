"""Runs the parser test cases through the scripted engine and the official SDKs, on each API, streaming or not."""

import json
from contextlib import ExitStack
from functools import cache

import pytest

import tailrace
from tailrace import testing
from tests.apis.messages.client import MessagesClient, get_blocks, read_events
from tests.apis.ollama.client import get_calls, send_request
from tests.http_client import HELLO, summarize_completion
from tests.parser_helpers import CASE_FILES, assert_expected, load_cases
from tests.responses_client import (
    create_response,
    get_notices,
    open_websocket,
    run_websocket_turn,
    summarize_items,
    validate_event_stream,
)

CASES = [
    pytest.param(case, id=case["id"])
    for path in CASE_FILES
    for case in load_cases(path)
    # An engine never ends with a stop sequence, and a named `tool_choice` changes the engine's input.
    if case["end"] != "stop_sequence" and not isinstance(case["options"].get("tool_choice"), dict)
]
TEMPLATE = "{{ tools }}{% for m in messages %}{{ m.content }}\n{% endfor %}{% if opened %}OPENER{% endif %}"


@pytest.fixture(scope="module")
def get_server():
    with ExitStack() as servers:

        @cache
        def start_server(dialect, unknown_tools):
            engine = testing.ScriptedEngine()
            opener = next((span.opener for span in tailrace.get_dialect(dialect).reasoning), "")
            template = TEMPLATE.replace("OPENER", "".join(opener))
            server = testing.serve(engine, dialect, chat_template=template, unknown_tools=unknown_tools)
            return MessagesClient(servers.enter_context(server), engine)

        yield start_server


class CaseRunner:
    """Runs one case on one server. Each API method returns the client's result, normalized across both modes."""

    def __init__(self, case, get_server):
        self._case = case
        self._options = {"tool_choice": "auto", "parallel_tool_calls": True, "calls": "live"} | case["options"]
        self._messages = get_server(case["dialect"], self._options.get("unknown_tools", "content"))
        self._openai = self._messages.raw
        self._functions = [tool["function"] for tool in case["tools"] or ()]
        self._extensions = {"chat_template_kwargs": {"opened": self._options.get("in_reasoning")}}

    def parse_output(self, **overrides):
        case = self._case
        options = {"tools": case["tools"], "end": case["end"]} | self._options | overrides
        return tailrace.parse(case["output"], case["dialect"], **options)

    def run_chat(self, stream):
        self._queue_output(stream)
        return summarize_completion(
            self._openai.create_completion(stream=stream, tools=self._case["tools"], **self._build_openai_fields())
        )

    def run_responses(self, stream):
        self._queue_output(stream)
        fields = {
            "tools": [{"type": "function", **function} for function in self._functions],
            **self._build_openai_fields(),
        }
        if stream:
            with self._openai.sdk.responses.stream(model="any", input=HELLO, **fields) as helper:
                response = list(helper)[-1].response
            self._queue_output(stream)
            assert summarize_items(create_response(self._openai, stream=True, **fields)) == summarize_items(response)
        else:
            response = create_response(self._openai, stream=False, **fields)
        names = [item.name for item in response.output if item.type == "function_call"]
        return summarize_items(response), names, response.status, get_notices(response)

    def run_websocket(self):
        """Return the result of a WebSocket turn, asserting that the stored response equals the streamed one."""
        self._queue_output(stream=True)
        fields = self._build_openai_fields()
        tools = [{"type": "function", **function} for function in self._functions]
        with open_websocket(self._openai, fields.pop("extra_headers")) as connection:
            events = run_websocket_turn(connection, tools=tools, **fields.pop("extra_body"), **fields)
        streamed = validate_event_stream(events)
        response = self._openai.sdk.responses.retrieve(streamed["id"])
        assert response.to_dict() == streamed
        names = [item.name for item in response.output if item.type == "function_call"]
        return summarize_items(response), names, response.status, get_notices(response)

    def run_messages(self, stream):
        self._queue_output(stream)
        choice = {
            "type": self._options["tool_choice"],
            "disable_parallel_tool_use": not self._options["parallel_tool_calls"],
        }
        tools = [{"name": tool["name"], "input_schema": tool.get("parameters", {})} for tool in self._functions]
        fields = {"tools": tools, "tool_choice": choice, **self._extensions}
        message = self._messages.create_message(stream=stream, **fields)
        if stream:
            self._queue_output(stream)
            assert read_events(self._messages.post(stream=True, **fields)[1])[-1] == {"type": "message_stop"}
        names = [block.name for block in message.content if block.type == "tool_use"]
        return get_blocks(message), names, message.stop_reason

    def run_ollama(self, route, stream):
        """`/api/generate` has no tools."""
        self._queue_output(stream)
        fields = {"messages": HELLO, "tools": self._case["tools"]} if route == "chat" else {"prompt": "Hello"}
        response = send_request(self._openai, f"/api/{route}", fields | self._extensions, stream=stream)
        message = response.get("message") or response | {"content": response["response"]}
        calls = get_calls({"message": message})
        return message["content"], message.get("thinking", ""), calls, response["done_reason"]

    def _queue_output(self, stream):
        """Queue the output. A stream gets about twelve steps, so that the two modes also differ in chunking."""
        output = self._case["output"]
        size = len(output) // 12 + 1
        steps = [output[index : index + size] for index in range(0, len(output), size)] if stream else output
        self._messages.engine.add(testing.Script(steps, end=self._case["end"]))

    def _build_openai_fields(self):
        return {
            "tool_choice": self._options["tool_choice"],
            "parallel_tool_calls": self._options["parallel_tool_calls"],
            "extra_headers": {"Tailrace-Calls": self._options["calls"]},
            "extra_body": self._extensions,
        }


def convert_to_chat(reply):
    calls = [(call.name, call.arguments) for call in reply.calls]
    return reply.content or None, reply.reasoning or None, calls, reply.finish_reason


def convert_to_responses(reply):
    is_truncated, items = reply.finish_reason == "length", []
    for index, part in enumerate(reply.parts, 1):
        if isinstance(part, tailrace.Call):
            items.append(("function_call", part.arguments, "completed" if part.status == "complete" else "incomplete"))
        else:
            kind = "message" if isinstance(part, tailrace.Text) else "reasoning"
            items.append((kind, part.text, "incomplete" if is_truncated and index == len(reply.parts) else "completed"))
    notices = [(notice.kind, notice.raw) for notice in reply.notices]
    return items, [call.name for call in reply.calls], "incomplete" if is_truncated else "completed", notices


def convert_to_messages(reply):
    kinds = {tailrace.Text: "text", tailrace.Reasoning: "thinking"}
    content = [
        ("tool_use", json.loads(part.arguments)) if isinstance(part, tailrace.Call) else (kinds[type(part)], part.text)
        for part in reply.parts
    ]
    reason = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}[reply.finish_reason]
    return content, [call.name for call in reply.calls], reason


def convert_to_ollama(reply):
    calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
    return reply.content, reply.reasoning, calls, "length" if reply.finish_reason == "length" else "stop"


@pytest.mark.parametrize("case", CASES)
def test_streaming_and_non_streaming_match_on_every_api(get_server, case):
    runner = CaseRunner(case, get_server)
    reply = runner.parse_output()
    assert_expected(case, reply)
    assert runner.run_chat(stream=True) == runner.run_chat(stream=False) == convert_to_chat(reply)
    assert runner.run_responses(stream=True) == runner.run_responses(stream=False) == convert_to_responses(reply)
    assert runner.run_websocket() == convert_to_responses(reply)
    assert (
        runner.run_messages(stream=True)
        == runner.run_messages(stream=False)
        == convert_to_messages(runner.parse_output(calls="whole"))
    )
    ollama_options = {"calls": "whole", "tool_choice": "auto", "parallel_tool_calls": True}  # it has no field for these
    for route, overrides in (("chat", {}), ("generate", {"tools": [], "unknown_tools": "content"})):
        expected = convert_to_ollama(runner.parse_output(**ollama_options, **overrides))
        assert runner.run_ollama(route, stream=True) == runner.run_ollama(route, stream=False) == expected


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": HELLO}),
        ("responses", {"input": HELLO}),
        ("messages", {"messages": HELLO, "max_tokens": 9}),
        ("completions", {"prompt": "Hello"}),
    ],
)
def test_effective_engine_extension_field_is_reported(get_server, route, body):
    client = get_server("hermes", "content").raw
    client.engine.add("Ebb")
    _, reply = client.send_request(body | {"min_tokens": 9, "ignore_eos": False, "mirostat": 0}, path=f"/v1/{route}")
    notices = json.loads(reply)["tailrace"]["notices"]
    assert [(notice["kind"], notice["raw"]) for notice in notices] == [("not_applied", "min_tokens")]


@pytest.mark.parametrize("route", ["responses", "messages"])
@pytest.mark.parametrize(
    ("fields", "reported"),
    [
        ({"stop": ["b"], "n": 2}, ["stop", "n"]),
        ({"response_format": {"type": "json_object"}, "n": 1}, ["response_format"]),
    ],
)
def test_chat_field_is_reported_on_other_apis(get_server, route, fields, reported):
    client = get_server("hermes", "content").raw
    client.engine.add("Ebb")
    _, reply = client.send_request(
        {"input" if route == "responses" else "messages": HELLO} | fields, path=f"/v1/{route}"
    )
    assert [notice["raw"] for notice in json.loads(reply)["tailrace"]["notices"]] == reported
