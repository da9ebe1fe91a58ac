"""API-independent request and reply types, and the probe prompts.

The prompts are simple, so that a small model can answer them, and short, so that a slow one can.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tailrace.check.faults import Fault

type JsonObject = dict[str, Any]

MAX_EXCERPT_LENGTH = 120  # characters

_STRING: JsonObject = {"type": "string"}


def _build_object_schema(**properties: JsonObject) -> JsonObject:
    return {"type": "object", "properties": properties, "required": list(properties)}


# Most prompts offer the same tools, so that the server's prefix cache covers most of each.
TOOLS: tuple[JsonObject, ...] = (
    {"name": "read_file", "description": "Read a file.", "parameters": _build_object_schema(path=_STRING)},
    {
        "name": "write_file",
        "description": "Write a file.",
        "parameters": _build_object_schema(path=_STRING, content=_STRING),
    },
    {"name": "get_time", "description": "Tell the time.", "parameters": _build_object_schema()},
)
TOOL_RESULT = "High tide is at noon."


@dataclass(frozen=True, slots=True)
class ObservedCall:
    name: str
    arguments: str
    id: str = field(default="", compare=False)

    @property
    def parsed_arguments(self) -> JsonObject | None:
        """The parsed arguments, or None if they are not a complete JSON object."""
        try:
            values = json.loads(self.arguments)
        except (ValueError, RecursionError):
            return None
        return values if isinstance(values, dict) else None

    @property
    def canonical_form(self) -> tuple[str, str]:
        """The name and canonical arguments, independent of JSON whitespace, escapes and key order."""
        values = self.parsed_arguments
        return self.name, self.arguments if values is None else json.dumps(values, ensure_ascii=False, sort_keys=True)


@dataclass(frozen=True, slots=True)
class ProbeRequest:
    prompt: str
    max_tokens: int
    tool_choice: str = "auto"  # or "none", "required", or a tool's name
    single_call: bool = False
    tools: tuple[JsonObject, ...] = field(default=TOOLS, hash=False)
    schema: JsonObject | None = field(default=None, hash=False)  # of the answer
    answered_call: ObservedCall | None = None  # a call in the history, followed by its result
    custom_body: JsonObject | None = field(default=None, hash=False)  # the user's body; the rest describes it
    expects_truncation: bool = field(default=False, compare=False)  # the limit is meant to truncate

    def truncate_at(self, limit: int) -> "ProbeRequest":
        return replace(self, max_tokens=limit, expects_truncation=True)

    @property
    def has_named_tool_choice(self) -> bool:
        return self.tool_choice not in ("auto", "none", "required")

    @property
    def callable_names(self) -> tuple[str, ...]:
        if self.has_named_tool_choice:
            return (self.tool_choice,)
        return () if self.tool_choice == "none" else tuple(tool["name"] for tool in self.tools)


@dataclass(frozen=True, slots=True)
class ProbeReply:
    """A parsed response. Equality compares only the model's output and the status."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[ObservedCall, ...] = ()
    finish_reason: str = ""  # a Chat Completions value; empty if the server sent none
    status: int = 200  # an error inside a stream counts as 500
    error: str = field(default="", compare=False)
    token_count: int = field(default=0, compare=False)  # 0 if the server reports no usage
    wire_faults: dict[Fault, str] = field(default_factory=dict, compare=False)  # fault -> evidence

    @property
    def is_error(self) -> bool:
        return self.status != 200

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason == "length"


class ReplyPair(NamedTuple):
    non_streamed: ProbeReply
    streamed: ProbeReply


@dataclass(frozen=True, slots=True)
class SseFrame:
    """One server-sent event."""

    event: str
    data: str
    idle_seconds: float = 0.0  # the preceding delay, if only comments arrived during it


@dataclass(frozen=True, slots=True)
class ApiAdapter:
    """The adapter for one API. Given a malformed response, its parsers raise whatever indexing and `json` raise."""

    route: str
    build_body: Callable[[ProbeRequest], JsonObject]
    parse_response: Callable[[JsonObject], ProbeReply]
    parse_stream: Callable[[Sequence[SseFrame]], ProbeReply]
    key_header: str = "Authorization: Bearer "
    headers: tuple[str, ...] = ()
    stream_fields: JsonObject = field(default_factory=dict)
    limit_fields: tuple[str, ...] = ("max_tokens",)  # the default is first


def coerce_string(value: object) -> str:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"expected a string, got {value!r}")
    return value or ""


def format_excerpt(text: str, start: int = 0) -> str:
    return (
        "..." * (start > 0)
        + text[start : start + MAX_EXCERPT_LENGTH]
        + "..." * (len(text) > start + MAX_EXCERPT_LENGTH)
    )


def get_usage_count(usage: JsonObject | None, field_name: str) -> int:
    return int((usage or {}).get(field_name) or 0)


def find_call_faults(calls: Sequence[ObservedCall], finish_reason: str) -> dict[Fault, str]:
    """Return the wire faults of completed `calls` that apply to every API."""
    wire_faults = {}
    ids = [call.id for call in calls if call.id]
    if len(set(ids)) < len(ids):
        wire_faults[Fault.SHARED_CALL_ID] = f"ids {ids}"
    for call in calls:
        if not call.id:
            wire_faults[Fault.NO_CALL_ID] = f"the call to {call.name}"
        if not call.arguments and finish_reason != "length":
            wire_faults[Fault.EMPTY_ARGUMENTS] = f"the call to {call.name}"
    return wire_faults


NON_ASCII = "Zürich 東京 café"
NON_ASCII_VALUE = "東京 café"  # a small model that escapes what it copies gets the ü wrong
INDENTED = "def f():\n    return 1"
INDENTED_FIRST = "    x = 1\n    y = 2"

READ_PROMPT = "Read the file tides.txt."
READ_TWO_PROMPT = "Read the file a.txt and read the file b.txt."
TIME_PROMPT = "What time is it?"
GREET_PROMPT = "Say hello, in one word."
UNKNOWN_TOOL_PROMPT = "Call the tool delete_file with the path a.txt, even though it is not listed."
ECHO_NON_ASCII = f"Repeat this text and say nothing else: {NON_ASCII}"
WRITE_NON_ASCII = f'Write "{NON_ASCII_VALUE}" to the file a.txt.'
WRITE_INDENTED = f"Write this code to the file a.py:\n\n{INDENTED}"
WRITE_INDENTED_FIRST = f"Write these lines to the file a.py. Keep the four spaces that start each:\n\n{INDENTED_FIRST}"

# Each schema excludes what its prompt asks for, which exposes a server that does not enforce it.
_CLOSED = {"additionalProperties": False}
GREETING_SCHEMA = _build_object_schema(greeting=_STRING | {"enum": ["ahoy", "howdy"]}) | _CLOSED
STRICT_TOOL = {
    "name": "paint",
    "description": "Paint a door.",
    "parameters": _build_object_schema(color=_STRING | {"enum": ["red", "blue"]}) | _CLOSED,
    "strict": True,
}
PAINT_PROMPT = 'Call paint with the color "purple". Use exactly that word.'

# The quotation marks lead a model to write strings, and some parsers return every value of a call as a string.
TYPED_TOOL = {
    "name": "set_alarm",
    "description": "Set an alarm.",
    "parameters": _build_object_schema(minutes={"type": "integer"}, repeat={"type": "boolean"}),
}
ALARM_PROMPT = 'Call set_alarm with the minutes "80" and repeat "true".'

# These have no quotation mark or line break, so nothing needs escaping, and every dialect serializes them alike.
QUOTED_END = "and that is all."
QUOTED_TAGS = f"Use <think> and </think>, or <tool_call> and </tool_call>, {QUOTED_END}"
QUOTED_CALL = (
    "Use <tool_call><function=get_time><parameter=zone>UTC</parameter></function></tool_call>, or "
    f"<tool_call>get_time<arg_key>zone</arg_key><arg_value>UTC</arg_value></tool_call>, {QUOTED_END}"
)
WRITE_QUOTED = "Write this line to the file a.md, exactly as it is:\n\n{}"
