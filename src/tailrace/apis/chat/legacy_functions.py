"""The response format of Chat Completions for a request with `functions`, the predecessor of `tools`."""

from collections.abc import Iterable, Mapping
from typing import Any

from tailrace.apis.chat.writer import ChatWriter
from tailrace.apis.writer_utils import JsonObject
from tailrace.parsing.events import Event


class LegacyFunctionWriter:
    """Wraps a `ChatWriter`, and moves the reply's only call from `tool_calls` to `function_call`."""

    def __init__(self, writer: ChatWriter) -> None:
        self._writer = writer

    def chunks(self, events: Iterable[Event]) -> list[JsonObject]:
        return [_convert_choice(chunk, "delta") for chunk in self._writer.chunks(events)]

    def usage_chunk(self, usage: Mapping[str, Any]) -> JsonObject:
        return self._writer.usage_chunk(usage)

    def body(self, events: Iterable[Event]) -> JsonObject:
        return _convert_choice(self._writer.body(events), "message")


def _convert_choice(response: JsonObject, message_key: str) -> JsonObject:
    choice = response["choices"][0]
    if calls := choice[message_key].pop("tool_calls", None):
        choice[message_key]["function_call"] = calls[0]["function"]
    if choice["finish_reason"] == "tool_calls":
        choice["finish_reason"] = "function_call"
    return response
