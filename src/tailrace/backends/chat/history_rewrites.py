"""Rewrites the messages of a Chat Completions request for upstreams that accept only some forms.

A function returns new messages and does not mutate its input. A client's messages are unvalidated, so fields may be
missing or of any type.
"""

import re
from collections.abc import Iterator
from hashlib import blake2b
from itertools import pairwise, takewhile
from typing import Any

from tailrace.repair.aggregation import Json, filter_objects
from tailrace.repair.choices import REASONING_FIELDS

# The forms of reasoning other than a field in `REASONING_FIELDS`.
THINKING_PARTS = "thinking parts"  # Mistral's content parts
THINK_TAGS = "think tags"  # `<think>` in the content

_SHORT_ID_PATTERN = re.compile("[a-zA-Z0-9]{9}")


def omit_fields(json_object: Json, *names: str) -> Json:
    return {name: value for name, value in json_object.items() if name not in names}


def move_reasoning(messages: list[Json], field_name: str, reasoning_form: str | None) -> list[Json]:
    """Move the reasoning in `field_name` to `reasoning_form`, or remove it if that is None."""
    return [
        _add_reasoning(omit_fields(message, field_name), message[field_name], reasoning_form)
        if field_name in message
        else message
        for message in messages
    ]


def _add_reasoning(message: Json, reasoning: Any, reasoning_form: str | None) -> Json:
    if not (reasoning_form and reasoning and isinstance(reasoning, str)):
        return message
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else filter_objects(content)
    if reasoning_form == THINKING_PARTS:
        return message | {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}, *parts]}
    if reasoning_form == THINK_TAGS:
        text = f"<think>{reasoning}</think>"
        return message | {
            "content": text + content if isinstance(content, str) else [{"type": "text", "text": text}, *parts]
        }
    return message | {reasoning_form: reasoning}


def fill_reasoning(messages: list[Json]) -> list[Json]:
    """Give every assistant message a `reasoning_content`. The placeholder is a space, since `""` counts as missing."""
    return [
        message | {"reasoning_content": next(filter(None, map(message.get, REASONING_FIELDS)), " ")}
        if message.get("role") == "assistant"
        else message
        for message in messages
    ]


def convert_late_system_messages(messages: list[Json]) -> list[Json]:
    """Convert each system message that follows another role to a user message."""
    leading = list(takewhile(lambda message: message.get("role") == "system", messages))
    rest = messages[len(leading) :]
    return [*leading, *(message | {"role": "user"} if message.get("role") == "system" else message for message in rest)]


def separate_results_from_user(messages: list[Json]) -> list[Json]:
    """Insert an assistant message between a tool result and a user message."""

    def iter_messages() -> Iterator[Json]:
        for previous, message in pairwise([{}, *messages]):
            if (previous.get("role"), message.get("role")) == ("tool", "user"):
                yield {"role": "assistant", "content": "OK."}
            yield message

    return list(iter_messages())


def mark_prefix(messages: list[Json]) -> list[Json]:
    """Mark a final assistant message as the prefix of the reply."""
    if not messages or messages[-1].get("role") != "assistant" or messages[-1].get("tool_calls"):
        return messages
    return [*messages[:-1], messages[-1] | {"prefix": True}]


def shorten_call_ids(messages: list[Json]) -> list[Json]:
    """Replace each call id that is not nine alphanumeric characters with a hash, which is the same in every turn."""

    def shorten_id(json_object: Json, field_name: str) -> Json:
        call_id = json_object.get(field_name)
        if not isinstance(call_id, str) or _SHORT_ID_PATTERN.fullmatch(call_id):
            return json_object
        return json_object | {field_name: blake2b(call_id.encode(errors="replace")).hexdigest()[:9]}

    return [
        message | {"tool_calls": [shorten_id(call, "id") for call in calls]}
        if (calls := filter_objects(message.get("tool_calls")))
        else shorten_id(message, "tool_call_id")
        for message in messages
    ]


def add_cache_control(message: Json, cache_control: Json | None) -> Json:
    """Put a cache breakpoint on the last content part of `message`, or on the message if it has no content."""
    if not cache_control:
        return message
    content, marker = message["content"], {"cache_control": cache_control}
    if not content:
        return message | marker
    *parts, last_part = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [*parts, last_part | marker]}


def remove_cache_control(message: Json) -> Json:
    """Reverse `add_cache_control`."""
    parts = filter_objects(message.get("content"))
    if not (parts and "cache_control" in parts[-1]):
        return omit_fields(message, "cache_control")
    if len(parts) == 1 and parts[0]["type"] == "text":
        return message | {"content": parts[0]["text"]}
    return message | {"content": [*parts[:-1], omit_fields(parts[-1], "cache_control")]}
