import re
from dataclasses import replace

import pytest

from tailrace import ChatWriter
from tailrace.dialects.registry import get_dialect
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Finish, Notice, Reasoning, Text

SEQUENTIAL_ID_DIALECT = replace(get_dialect("hermes"), call_id="functions.{name}:{n}")
EVENTS = [
    Reasoning("Hm."),
    Text("Asking"),
    CallStart(0, "ebb"),
    CallArguments(0, "{"),
    Notice("repair", "'", "A quote was mended."),
    CallArguments(0, "}"),
    CallEnd(0, "complete"),
    Text(" twice."),
    CallStart(1, "flow"),
    CallArguments(1, '{"a'),
    CallEnd(1, "cut"),
    Finish("length"),
]
NOTICES = {"notices": [{"kind": "repair", "raw": "'", "message": "A quote was mended."}]}


def build_call(name, number, arguments):
    return {"id": f"functions.{name}:{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def test_role_id_type_and_name_are_sent_once_and_every_call_delta_has_its_index():
    writer = ChatWriter(SEQUENTIAL_ID_DIALECT, model="m", earlier_calls=3)
    chunks = [chunk for event in EVENTS for chunk in writer.chunks([event])]
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == [
        {"role": "assistant"},
        {"reasoning_content": "Hm."},
        {"content": "Asking"},
        {"tool_calls": [{"index": 0, **build_call("ebb", 3, "")}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]},
        {"content": " twice."},
        {"tool_calls": [{"index": 1, **build_call("flow", 4, "")}]},
        {"tool_calls": [{"index": 1, "function": {"arguments": '{"a'}}]},
        {},
    ]
    assert [chunk.get("tailrace") for chunk in chunks] == [None] * 9 + [NOTICES]
    assert len({(chunk["id"], chunk["created"]) for chunk in [*chunks, writer.usage_chunk({})]}) == 1


def test_body_equals_aggregated_chunks():
    body = ChatWriter(SEQUENTIAL_ID_DIALECT, model="m").body(EVENTS, usage={"total_tokens": 9})
    message = {
        "role": "assistant",
        "content": "Asking twice.",
        "reasoning_content": "Hm.",
        "tool_calls": [build_call("ebb", 0, "{}"), build_call("flow", 1, '{"a')],
    }
    assert body["choices"] == [{"index": 0, "message": message, "finish_reason": "length"}]
    assert (body["object"], body["usage"], body["tailrace"]) == ("chat.completion", {"total_tokens": 9}, NOTICES)


@pytest.mark.parametrize(("dialect", "pattern"), [("hermes", "call_[A-Za-z0-9]{9}"), ("mistral", "[A-Za-z0-9]{9}")])
def test_call_ids_match_dialect_format(dialect, pattern):
    first, second = ChatWriter(dialect, model="m").body(EVENTS)["choices"][0]["message"]["tool_calls"]
    assert re.fullmatch(pattern, first["id"])
    assert first["id"] != second["id"]


def test_misuse_raises_value_error():
    writer = ChatWriter("hermes", model="m")
    with pytest.raises(ValueError, match="do not end with Finish"):
        writer.body(EVENTS[:-1])
    with pytest.raises(ValueError, match="writes one reply"):
        writer.body(EVENTS)
