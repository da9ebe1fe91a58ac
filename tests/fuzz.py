"""Coverage-guided fuzzing of every dialect, outside CI: `make fuzz`."""

import sys

import atheris

with atheris.instrument_imports(include=["tailrace"]):
    import tailrace

from tests.parser_helpers import TOOLS, decode_arguments, make_tool, parse_chunks
from tests.strategies import get_marker_fragments

DIALECTS = [(dialect, get_marker_fragments(dialect)) for dialect in tailrace.all_dialects()]
LOOSE_TOOLS = [make_tool("tide", port=["string", "null", "array"], days={}), *TOOLS[1:]]


def fuzz_one_input(data):
    """Test one input. Three bytes select the dialect, options and chunking; each other is a character or fragment."""
    if len(data) < 3:
        return
    (dialect, fragments), flags, chunk_size = DIALECTS[data[0] % len(DIALECTS)], data[1], data[2] % 9 + 1
    text = "".join(chr(byte) if byte < 96 else fragments[(byte - 96) % len(fragments)] for byte in data[3:])
    tools = LOOSE_TOOLS if flags & 64 else TOOLS
    options = {
        "end": ("stop", "length", "stop_sequence", "abort")[flags & 3],
        "in_reasoning": bool(flags & 4),
        "parallel_tool_calls": bool(flags & 8),
        "unknown_tools": "call" if flags & 16 else "content",
        "calls": "whole" if flags & 32 else "live",
    }
    full_reply = tailrace.parse(text, dialect, tools, **options)
    chunks = [text[offset : offset + chunk_size] for offset in range(0, len(text), chunk_size)]
    assert parse_chunks(chunks, dialect, tools, **options) == full_reply, (dialect.name, text, options, chunk_size)
    for call in full_reply.calls:
        assert (decode_arguments(call.arguments) is not None) == (call.status == "complete"), (
            dialect.name,
            text,
            options,
        )


if __name__ == "__main__":
    atheris.Setup(sys.argv, fuzz_one_input)
    atheris.Fuzz()
