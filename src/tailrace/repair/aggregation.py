"""Converts a non-streaming response to one chunk, and aggregates chunks into a response as a client would.

Unknown fields are merged by type. In a delta, strings and lists are concatenated. Elsewhere the last value wins, except
for a choice's lists, such as its logprobs.
"""

from collections.abc import Iterable, Mapping
from typing import Any

type Json = dict[str, Any]

_IDENTIFIER_FIELDS = frozenset({"role", "id", "type", "format", "name", "channel"})  # repeated, not concatenated
_CHUNK_ONLY_FIELDS = frozenset({"choices", "obfuscation"})


def filter_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def get_choice_index(choice: Mapping[str, Any]) -> int:
    index = choice.get("index")
    return index if isinstance(index, int) else 0


def is_error_chunk(value: object) -> bool:
    """Return whether the decoded JSON `value` is an error, in the format of any known server."""
    if not isinstance(value, dict):
        return any(map(is_error_chunk, filter_objects(value)))  # Gemini wraps its error in a list
    if value.get("error") or value.get("object") == "error" or value.get("type") == "error":
        return True
    return bool(value.get("detail")) and not value.get("choices")  # FastAPI


def convert_to_chunk(body: Mapping[str, Any]) -> Json:
    choices = []
    for choice_index, choice in enumerate(filter_objects(body.get("choices"))):
        delta = dict(choice["message"]) if isinstance(choice.get("message"), dict) else {}
        if calls := filter_objects(delta.get("tool_calls")):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        other_fields = {name: value for name, value in choice.items() if name != "message"}
        choices.append({"index": choice_index, **other_fields, "delta": delta})
    return {**body, "object": "chat.completion.chunk", "choices": choices}


def aggregate_chunks(chunks: Iterable[Json]) -> Json:
    """Aggregate `chunks` into a response. Each choice and call must have an index, as in repaired chunks."""
    body: Json = {}
    choices: dict[int, list[Json]] = {}
    for chunk in chunks:
        body |= {name: value for name, value in chunk.items() if value or not body.get(name)}
        for choice in chunk["choices"]:
            choices.setdefault(choice["index"], []).append(choice)
    body = {name: value for name, value in body.items() if name not in _CHUNK_ONLY_FIELDS}
    return body | {
        "object": "chat.completion",
        "choices": [_aggregate_choice(choices[index]) for index in sorted(choices)],
    }


def _aggregate_choice(fragments: list[Json]) -> Json:
    choice = {
        name: _merge_values(values, concatenate_text=False)
        for name, values in _group_by_key(fragments).items()
        if name != "delta"
    }
    deltas = [fragment["delta"] for fragment in fragments]
    if any(isinstance(delta.get("content"), list) for delta in deltas):
        deltas = [delta | {"content": _convert_to_parts(delta.get("content"))} for delta in deltas]
    message = {"content": None} | _merge_values(deltas, concatenate_text=True)
    for call in filter_objects(message.get("tool_calls")):
        del call["index"]
    if len(fragments) > 1 and message.get("tool_calls"):  # a stream always starts with empty content
        message["content"] = message["content"] or None
    return choice | {"message": message}


def _convert_to_parts(content: object) -> object:
    """Convert string `content` to a list of parts. Mistral streams reasoning as parts, then content as strings."""
    return [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else content


def _group_by_key(objects: list[Json]) -> dict[str, list[Any]]:
    values_by_key: dict[str, list[Any]] = {}
    for json_object in objects:
        for name, value in json_object.items():
            values_by_key.setdefault(name, []).append(value)
    return values_by_key


def _merge_values(candidates: list[Any], *, concatenate_text: bool) -> Any:
    values = [value for value in candidates if value is not None]
    if not values or any(type(value) is not type(values[0]) for value in values):
        return values[-1] if values else None
    if isinstance(values[0], dict):
        fields = _group_by_key(values).items()
        return {
            name: _merge_values(field_values, concatenate_text=concatenate_text and name not in _IDENTIFIER_FIELDS)
            for name, field_values in fields
        }
    if isinstance(values[0], list):
        return _merge_lists(values) if concatenate_text else [item for items in values for item in items]
    if isinstance(values[0], str):
        return "".join(values) if concatenate_text else next(filter(None, reversed(values)), "")
    return values[-1]


def _merge_lists(lists: list[list[Any]]) -> list[Any]:
    """Concatenate `lists`, merging an item into an earlier one with the same index unless `type` or `id` differs."""
    groups: list[list[Any]] = []
    groups_by_index: dict[int, list[Any]] = {}
    for items in lists:
        new_groups: dict[int, list[Any]] = {}
        for item in items:
            index = item.get("index") if isinstance(item, dict) else None
            group = groups_by_index.get(index) if isinstance(index, int) else None
            if group and all(
                item[name] == group[0][name] for name in ("type", "id") if item.get(name) and group[0].get(name)
            ):
                group.append(item)
            else:
                groups.append([item])
                new_groups |= {index: groups[-1]} if isinstance(index, int) else {}
        groups_by_index |= new_groups
    return [_merge_values(group, concatenate_text=True) for group in groups]
