"""Builders for upstream Chat Completions chunks, and helpers that validate and aggregate repaired streams."""

import json

import tailrace
from tailrace.check.chat import CHAT
from tailrace.check.probe_types import SseFrame
from tailrace.repair.aggregation import aggregate_chunks
from tests.parser_helpers import TOOLS, decode_arguments

CHUNK_METADATA = {"id": "gen-1", "object": "chat.completion.chunk", "created": 7, "model": "their-model"}
HERMES_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Wick"}}\n</tool_call>'
WICK_ARGUMENTS = '{"port": "Wick"}'
TIDE_CALL = ("tide", {"port": "Wick"})


def make_chunk(finish=None, index=0, **delta):
    return CHUNK_METADATA | {"choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def make_text_chunks(text, field_name="content", chunk_size=3):
    return [
        make_chunk(**{field_name: text[offset : offset + chunk_size]}) for offset in range(0, len(text), chunk_size)
    ]


def make_call_chunk(arguments, name=None, *, index=0, id=None, **extras):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    call_delta = {"index": index, "id": id, "type": "function" if name else None, "function": function}
    return make_chunk(tool_calls=[{key: value for key, value in call_delta.items() if value is not None} | extras])


def repair_and_aggregate(chunks, tools=TOOLS, **options):
    """Repair `chunks`, assert that `tailrace check` finds no wire error, and return the aggregated response."""
    stream = list(tailrace.mend(chunks, tools, **options))
    assert not CHAT.parse_stream([SseFrame("", json.dumps(repaired_chunk)) for repaired_chunk in stream]).wire_faults
    return aggregate_chunks(stream)


def get_message(body):
    return body["choices"][0]["message"]


def get_calls(body):
    """Return each call's name and arguments. The arguments are None if they are not valid JSON."""
    functions = [call["function"] for call in get_message(body).get("tool_calls") or ()]
    return [(function["name"], decode_arguments(function["arguments"])) for function in functions]


def summarize_response(body):
    message = get_message(body)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    return message["content"] or "", reasoning, get_calls(body), body["choices"][0]["finish_reason"]


def get_notice_kinds(body):
    return [notice["kind"] for notice in body.get("tailrace", {}).get("notices", ())]


def make_unparsed_stream(case, chunk_size):
    """Return the stream of an upstream that does not parse the output of `case`."""
    return [
        *make_text_chunks(case["output"], chunk_size=chunk_size),
        make_chunk("stop" if case["end"] == "stop" else "length"),
    ]


def get_expected_calls(case):
    return [(call["name"], call.get("arguments")) for call in case["expect"]["calls"]]
