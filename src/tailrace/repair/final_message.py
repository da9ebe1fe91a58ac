"""Converts a streamed choice that has a `message` instead of a `delta`, without repeating earlier deltas.

Some upstreams end a stream with the entire message. Only the part that was not streamed is kept:

    {"delta": {"content": "At"}}
    {"message": {"content": "At noon."}}      becomes {"delta": {"content": " noon."}}
"""

from collections import defaultdict
from typing import Any

from tailrace.repair.aggregation import Json, convert_to_chunk, filter_objects, get_choice_index


class FinalMessageFilter:
    """Call `convert_chunk` with each chunk of one stream. Input chunks are not mutated."""

    def __init__(self) -> None:
        self._deltas: defaultdict[int, defaultdict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))

    def convert_chunk(self, chunk: Json) -> Json:
        choices = filter_objects(chunk.get("choices"))
        if (
            choices
            and "message" in choices[0]
            and all("message" in choice and "delta" not in choice for choice in choices)
        ):
            chunk = convert_to_chunk(chunk)
            for choice in chunk["choices"]:
                choice["delta"] = _subtract_deltas(choice["delta"], self._deltas[get_choice_index(choice)])
            return chunk
        for choice in choices:
            if isinstance(delta := choice.get("delta"), dict):
                values_by_field = self._deltas[get_choice_index(choice)]
                for name, value in delta.items():
                    if value:
                        values_by_field[name].append(value)
        return chunk


def _subtract_deltas(message: Json, values_by_field: dict[str, list[Any]]) -> Json:
    """Return the fields of `message` without the streamed values. If they conflict, the streamed value stands."""
    texts = {
        name: "".join(value for value in values if isinstance(value, str)) for name, values in values_by_field.items()
    }
    remainder: Json = {}
    for name, value in message.items():
        if name not in values_by_field:
            is_streamed_as_content = name.startswith("reasoning") and str(value) in texts.get("content", "")
            remainder |= {} if is_streamed_as_content else {name: value}
        elif name == "tool_calls":
            ids = {
                str(call["id"]) for calls in values_by_field[name] for call in filter_objects(calls) if call.get("id")
            }
            calls = filter_objects(value)
            if ids and ids <= {str(call.get("id")) for call in calls}:
                remainder[name] = [call for call in calls if str(call.get("id")) not in ids] or None
        elif isinstance(value, str) and texts[name] and value.startswith(texts[name]):
            remainder[name] = value[len(texts[name]) :]
    return remainder
