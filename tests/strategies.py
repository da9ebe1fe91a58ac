"""Hypothesis strategies for replies, chunkings and parser options."""

import json
import re

from hypothesis import strategies as st

from tailrace import Call
from tailrace.dialects.writer import write_reply
from tailrace.parsing.schema import get_json_type

SAMPLE_CALLS = [Call("tide", '{"port": "Wick", "days": 3}'), Call("jobs", "{}")]
PUNCTUATION = [*"{}[]()<>\"'\\,;:=` \n\té🌊", "```json", "```", "true", "None", "1.5", "\\u00", "arguments", "other"]

_words = st.text("abcXYZ019 é水🌊.,!?", min_size=1, max_size=12).map(lambda text: f"W{text}w")
_strings = st.text("ab01 \n\t\"'\\{}[]()<>,:=&é🌊\u2028", max_size=12)
_keys = st.sampled_from(["path", "max-count", "a_b", "name", "größe"])
_scalars = st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.sampled_from([0.5, -2.25, 1e-07]) | _strings
_values = st.recursive(
    _scalars,
    lambda inner: inner.map(lambda item: [item, item]) | st.dictionaries(_keys, inner, max_size=2) | st.just([]),
    max_leaves=4,
)


def get_marker_fragments(dialect):
    """Return the markers of `dialect`, complete and in fragments."""
    text = write_reply(dialect, reasoning="Why" * bool(dialect.reasoning), content="So", calls=SAMPLE_CALLS)
    tokens = re.findall(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|.", text, re.DOTALL)
    runs = ["".join(tokens[index : index + size]) for size in (1, 3, 8) for index in range(len(tokens))]
    return list(dict.fromkeys([text, *runs, *dialect.special_tokens, *PUNCTUATION]))


def generate_marker_noise(dialect):
    fragment = st.sampled_from(get_marker_fragments(dialect))
    return st.lists(fragment | fragment.map(lambda text: text[:-2]) | st.text(max_size=3), max_size=14).map("".join)


@st.composite
def generate_replies(draw, dialect):
    """Draw a reply's text and tools, with the reasoning, content and calls that it was serialized from."""
    reasoning = draw(st.just("") | _words) if dialect.reasoning else ""
    content = draw(st.just("") | _words)
    arguments = draw(st.lists(st.dictionaries(_keys, _values, max_size=3), max_size=2))
    calls = [Call(f"tool_{index}", json.dumps(call_arguments)) for index, call_arguments in enumerate(arguments)]
    tools = [
        {"name": call.name, "parameters": _infer_schema(call_arguments)}
        for call, call_arguments in zip(calls, arguments, strict=True)
    ]
    text = write_reply(dialect, reasoning=reasoning, content=content, calls=calls)
    return text, tools, (reasoning, content, [(call.name, json.loads(call.arguments)) for call in calls])


@st.composite
def generate_chunkings(draw, text):
    split_offsets = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:stop] for start, stop in zip([0, *split_offsets], [*split_offsets, len(text)], strict=True)]


parser_options = st.fixed_dictionaries(
    {
        "end": st.sampled_from(["stop", "length", "stop_sequence", "abort"]),
        "in_reasoning": st.booleans(),
        "parallel_tool_calls": st.booleans(),
        "unknown_tools": st.sampled_from(["content", "call"]),
        "calls": st.sampled_from(["live", "whole"]),
    }
)


def _infer_schema(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _infer_schema(item) for key, item in value.items()}}
    if isinstance(value, list) and value:
        return {"type": "array", "items": _infer_schema(value[0])}
    return {"type": get_json_type(value)}
