"""The page's initial data: a sample tool, a sample prompt, and one reply serialized in each dialect."""

import json
from functools import cache
from typing import Any

from tailrace.backends.protocol import Backend
from tailrace.dialects.registry import all_dialects
from tailrace.dialects.serialization import serialize_dialect
from tailrace.dialects.writer import write_reply
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.reply import Call
from tailrace.records.capture_hints import get_dialect_label

_PROMPT = "When is high tide at Oban over the next two days?"
_REASONING = "They want two days of tides at Oban. The tide table has that."
_CONTENT = "I'll look it up."
_CALL = Call("tide_table", json.dumps({"port": "Oban", "days": 2}))
_TOOL = {
    "name": _CALL.name,
    "description": "Get the times of high tide at a port",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["port"],
    },
}


@cache
def get_setup_data() -> dict[str, Any]:
    dialects = [
        {"name": dialect.name, "label": get_dialect_label(dialect.name), "sample": _render_sample(dialect)}
        for dialect in all_dialects()
    ]
    return {"dialects": dialects, "tools": [_TOOL], "prompt": _PROMPT}


def describe_backend(backend: Backend) -> dict[str, Any]:
    """Return the backend's parser settings. The dialect is serialized, because it may not be registered."""
    return {
        "name": backend.dialect.name,
        "dialect": serialize_dialect(backend.dialect),
        "sample": _render_sample(backend.dialect),
        "calls": backend.calls,
        "unknown_tools": backend.unknown_tools,
    }


def _render_sample(dialect: Dialect) -> str:
    reasoning, calls = _REASONING if dialect.reasoning else "", [_CALL] if dialect.calls else []
    return write_reply(dialect, reasoning=reasoning, content=_CONTENT, calls=calls)
