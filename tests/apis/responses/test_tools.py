"""Tests namespaced, custom, additional and built-in tools, in the prompt and in the response."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace.parsing.tools import CUSTOM_TOOL_SCHEMA
from tailrace.testing import Script
from tests.http_client import parametrize_stream
from tests.responses_client import (
    HARBOUR_NAMESPACE_TOOL,
    PATCH_CUSTOM_TOOL,
    TIDE_FUNCTION_TOOL,
    create_response,
    get_notices,
    stream_events,
    summarize_items,
    validate_event_stream,
)

HELLO = {"role": "user", "content": "Hello"}
TEXT = '  say("\N{FLAMINGO} é\\n")\n\tend\n'


def format_call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def get_rendered_tools(client):
    lines = client.engine.prompts[-1].splitlines()
    return [json.loads(line.removeprefix("tool ")) for line in lines if line.startswith("tool {")]


def write_events(chunks, dialect="hermes", end="stop"):
    """Return the stream events for model output that may call the custom tool."""
    parser = tailrace.Parser(dialect, [{"name": "patch", "parameters": CUSTOM_TOOL_SCHEMA}])
    writer = tailrace.ResponsesWriter(dialect, model="any", echo={"tools": [PATCH_CUSTOM_TOOL]})
    steps = [*map(parser.feed, chunks), parser.finish(end)]
    return [event for step in steps for event in writer.events(step)]


@parametrize_stream
@pytest.mark.parametrize(
    "request_fields",
    [
        {"tools": [TIDE_FUNCTION_TOOL, HARBOUR_NAMESPACE_TOOL], "input": [HELLO]},
        {
            "tools": [TIDE_FUNCTION_TOOL],
            "input": [{"type": "additional_tools", "role": "developer", "tools": [HARBOUR_NAMESPACE_TOOL]}, HELLO],
        },
    ],
    ids=["tools", "additional_tools"],
)
def test_namespaced_and_custom_calls_round_trip(client, stream, request_fields):
    calls = [
        ("tide_table", '{"port": "Oban"}'),
        ("harbour__tide_table", '{"port": "Wick"}'),
        ("harbour__patch", json.dumps({"input": TEXT}, ensure_ascii=False)),
    ]
    response = create_response(
        client, Script(list("".join(format_call(*pair) for pair in calls))), stream=stream, **request_fields
    )
    assert [(tool["name"], tool["description"]) for tool in get_rendered_tools(client)] == [
        ("tide_table", TIDE_FUNCTION_TOOL["description"]),
        ("harbour__tide_table", f"All harbour__* tools: Port matters.\n\n{TIDE_FUNCTION_TOOL['description']}"),
        ("harbour__patch", PATCH_CUSTOM_TOOL["description"]),
    ]
    assert [(item.type, item.namespace, item.name) for item in response.output] == [
        ("function_call", None, "tide_table"),
        ("function_call", "harbour", "tide_table"),
        ("custom_tool_call", "harbour", "patch"),
    ]
    assert response.output[2].input == TEXT

    results = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": f"result {index}"}
        for index, item in enumerate(response.output)
    ]
    history = [*request_fields["input"], *response.to_dict()["output"], *reversed(results)]
    create_response(client, "Done", stream=stream, tools=request_fields["tools"], input=history)
    turn = " ".join(name + arguments for name, arguments in calls)
    assert f"assistant: {turn};\ntool: result 0;\ntool: result 1;\ntool: result 2;\n" in client.engine.prompts[-1]


def test_custom_tool_grammar_is_rendered_and_reported(client):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
    response = create_response(
        client,
        "Ebb",
        stream=False,
        tools=[PATCH_CUSTOM_TOOL | {"format": grammar}, TIDE_FUNCTION_TOOL | {"strict": True}],
    )
    description = "Change a file\n\nThe input must match this regex grammar:\n[a-z]+"
    assert get_rendered_tools(client)[0] == {
        "name": "patch",
        "description": description,
        "parameters": CUSTOM_TOOL_SCHEMA,
    }
    assert get_notices(response) == [("not_applied", "tools[0].format")]


def test_built_in_tools_are_skipped_with_a_notice(client):
    response = create_response(
        client, "Ebb", stream=True, tools=[{"type": "web_search"}, TIDE_FUNCTION_TOOL, {"type": "new", "name": 1}]
    )
    assert (
        [tool["name"] for tool in get_rendered_tools(client)]
        == [tool.name for tool in response.tools]
        == ["tide_table"]
    )
    assert get_notices(response) == [("tool_skipped", "tools[0]: web_search"), ("tool_skipped", "tools[2]: new")]


def test_tool_choice_none_omits_tools(client):
    output = format_call("tide_table", "{}")
    response = create_response(client, output, stream=False, tools=[TIDE_FUNCTION_TOOL], tool_choice="none")
    assert (get_rendered_tools(client), response.output_text, response.tool_choice) == ([], output, "none")


def test_parallel_calls_can_be_disabled(client):
    output = format_call("patch", '{"input": "a"}') + format_call("patch", '{"input": "b"}')
    response = create_response(client, output, stream=False, tools=[PATCH_CUSTOM_TOOL], parallel_tool_calls=False)
    assert (summarize_items(response), response.parallel_tool_calls) == (
        [("custom_tool_call", "a", "completed")],
        False,
    )


def test_custom_input_streams_incrementally(client):
    client.engine.add(Script(['<tool_call>{"name": "patch", "arguments": {"input": "one\\', "n", 'two"}}</tool_call>']))
    assert [event["delta"] for event in stream_events(client, tools=[PATCH_CUSTOM_TOOL]) if "delta" in event] == [
        "one",
        "\n",
        "two",
    ]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"input": ""}', ""),
        ('{"diff": "a"}', "a"),
        ('{"why": 1, "input": "a"}', "a"),
        ('{"input": "a", "size": 1}', "a"),
        ("{'input': 'it\\'s'}", "it's"),
        ('{"input": "C:\\users\\d\n"}', "C:\\users\\d\n"),
        ('{"input": "\\ud83e\\ud83e\\udda9\\ud83e\\n\\udda9\\ud83e"}', "\ufffd\N{FLAMINGO}\ufffd\n\ufffd\ufffd"),
    ],
    ids=range(7),
)
def test_custom_input_is_extracted_when_unambiguous(arguments, text):
    for chunks in (format_call("patch", arguments), [format_call("patch", arguments)]):
        (item,) = validate_event_stream(write_events(chunks))["output"]
        assert (item["input"], item["status"]) == (text, "completed")


@pytest.mark.parametrize(
    ("output", "end", "reason"),
    [
        ('<tool_call>{"name": "patch", "arguments": {"input": "rm -r /tmp', "length", "max_output_tokens"),
        ('<tool_call>{"name": "patch", "arguments": {"input": "rm -r /tmp', "stop", None),
        (format_call("patch", "{}"), "stop", None),
        (format_call("patch", '{"input": 7}'), "stop", None),
        (format_call("patch", '{"input": "a", "input": "b"}'), "stop", None),
    ],
)
def test_incomplete_custom_call_has_no_done_event(output, end, reason):
    events = write_events(output, end=end)
    response = validate_event_stream(events)
    assert not [event for event in events if event["type"].endswith(".done")]
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": reason})
    assert response["output"][0]["status"] == "incomplete"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text('a"\\u/\n é\x00\N{FLAMINGO}', max_size=12), st.booleans(), st.integers(1, 9))
def test_custom_input_is_exact_for_any_chunking(text, escaped, size):
    outputs = {
        "hermes": format_call("patch", json.dumps({"input": text}, ensure_ascii=escaped)),
        "qwen3-coder": f"<tool_call>\n<function=patch>\n<parameter=input>\n{text}\n</parameter>\n</function>",
    }
    for dialect, output in outputs.items():
        chunks = [output[index : index + size] for index in range(0, len(output), size)]
        (item,) = validate_event_stream(write_events(chunks, dialect))["output"]
        assert (item["input"], item["status"]) == (text, "completed")
