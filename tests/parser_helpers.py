"""Helpers that run the parser and load its test cases. The cases' expected values are model-labeled."""

import json
from pathlib import Path

import tailrace

CASE_FILES = sorted((Path(__file__).parent / "cases").glob("*.jsonl"))

# Every other case is compared exactly.
LOOSE_WHITESPACE = {
    "gemma4/thought-between-calls",  # the rules do not say whether the newline after `thought` is part of the marker
    "jamba/1.6-prose-call",  # the template writes a space before the text, and the parser cannot know that
}


def load_cases(path):
    with path.open(encoding="utf-8", newline="\n") as lines:
        return [json.loads(line) for line in lines]


def make_tool(name, required=(), **properties):
    property_schemas = {
        key: {"type": schema} if isinstance(schema, str | list) else schema for key, schema in properties.items()
    }
    parameters = {"type": "object", "properties": property_schemas, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    make_tool("tide", ["port"], port="string", days="integer"),
    make_tool("save", ["path", "body"], path="string", body="string"),
    make_tool("jobs"),
]


def parse_chunks(chunks, dialect, tools=TOOLS, *, end="stop", **options):
    parser = tailrace.Parser(dialect, tools, **options)
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish(end)
    assert all(getattr(event, "text", True) for event in events), "an event is empty"
    return tailrace.Reply.from_events(events)


def parse_and_verify(text, dialect, tools=TOOLS, **options):
    """Parse `text`, asserting that streaming it one character at a time gives the same reply."""
    reply = tailrace.parse(text, dialect, tools, **options)
    assert parse_chunks(text, dialect, tools, **options) == reply
    for call in reply.calls:
        assert (decode_arguments(call.arguments) is not None) == (call.status == "complete"), call
    return reply


def parse_prefix(text, dialect, tools=TOOLS, **options):
    """Return the reply aggregated from the events that are emitted before `finish`."""
    parser = tailrace.Parser(dialect, tools, **options)
    return tailrace.Reply.from_events(event for char in text for event in parser.feed(char))


def decode_arguments(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def get_calls(reply):
    """Return each call's name, with its arguments if it is complete and its status if not."""
    return [
        (call.name, json.loads(call.arguments) if call.status == "complete" else call.status) for call in reply.calls
    ]


def get_notice_kinds(reply):
    return [notice.kind for notice in reply.notices]


def assert_expected(case, reply):
    expected = case["expect"]
    normalize_text = (lambda text: " ".join(text.split())) if case["id"] in LOOSE_WHITESPACE else str
    assert (normalize_text(reply.content), normalize_text(reply.reasoning)) == (
        normalize_text(expected["content"]),
        normalize_text(expected["reasoning"]),
    )
    expected_calls = [(call["name"], call.get("arguments", call.get("status"))) for call in expected["calls"]]
    assert json.dumps(get_calls(reply), sort_keys=True) == json.dumps(expected_calls, sort_keys=True)  # True is not 1
    assert reply.finish_reason == expected["finish_reason"]
