"""Converts parser events to Chat Completions chunks, and aggregates those chunks into a non-streaming response."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, get_args

from tailrace.apis.writer_utils import JsonObject, build_notices_field, generate_call_id, generate_random_id
from tailrace.dialects.registry import coerce_dialect
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, CallStart, Event, Finish, Notice, Reasoning, Text
from tailrace.repair.aggregation import aggregate_chunks

ReasoningField = Literal["reasoning_content", "reasoning", "both"]
REASONING_FIELDS = get_args(ReasoningField)
_REASONING_KEYS = ("reasoning_content", "reasoning")


class ChatWriter:
    """Writes one Chat Completions response, as dicts ready for `json.dumps`.

    To stream, call `chunks` with each list of parser events. For a non-streaming response, call `body` once.

    Args:
        dialect: The model's dialect, or its name. It determines the format of tool call ids.
        model: The value of the response's `model` field.
        earlier_calls: The number of tool calls already in the conversation, for dialects with sequential ids.
        reasoning_field: The field that contains reasoning: `reasoning_content`, `reasoning`, or `both`.

    Raises:
        ValueError: The dialect or the reasoning field is unknown.

    >>> ChatWriter("hermes", model="demo").body([Text("At noon."), Finish("stop")])["choices"][0]["message"]
    {'role': 'assistant', 'content': 'At noon.'}
    """

    def __init__(
        self,
        dialect: Dialect | str,
        *,
        model: str,
        earlier_calls: int = 0,
        reasoning_field: ReasoningField = "reasoning_content",
    ) -> None:
        if reasoning_field not in REASONING_FIELDS:
            raise ValueError(f"reasoning_field must be one of {', '.join(REASONING_FIELDS)}, not {reasoning_field!r}")
        self._reasoning_keys = _REASONING_KEYS if reasoning_field == "both" else (reasoning_field,)
        self._dialect = coerce_dialect(dialect)
        self._earlier_calls = earlier_calls
        self._common_fields = {
            "id": f"chatcmpl-{generate_random_id(24)}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        self._started = False
        self._notices: list[Notice] = []

    def chunks(self, events: Iterable[Event]) -> list[JsonObject]:
        """Return the chunks for the next events. The first call also returns the initial chunk with the role.

        Args:
            events: The result of `Parser.feed` or `Parser.finish`. Notices are buffered until the final chunk.

        >>> [chunk["choices"][0]["delta"] for chunk in ChatWriter("hermes", model="demo").chunks([Text("At")])]
        [{'role': 'assistant'}, {'content': 'At'}]
        """
        chunks = [] if self._started else [self._build_chunk({"role": "assistant"})]
        self._started = True
        for event in events:
            if isinstance(event, Text):
                chunks.append(self._build_chunk({"content": event.text}))
            elif isinstance(event, Reasoning):
                chunks.append(self._build_chunk(dict.fromkeys(self._reasoning_keys, event.text)))
            elif isinstance(event, CallArguments):
                call_delta = {"index": event.index, "function": {"arguments": event.text}}
                chunks.append(self._build_chunk({"tool_calls": [call_delta]}))
            elif isinstance(event, CallStart):
                chunks.append(self._build_chunk({"tool_calls": [self._build_call_start_delta(event)]}))
            elif isinstance(event, Notice):
                self._notices.append(event)
            elif isinstance(event, Finish):
                chunks.append(self._build_chunk({}, event.reason) | build_notices_field(self._notices))
        return chunks

    def usage_chunk(self, usage: Mapping[str, Any]) -> JsonObject:
        """Return the usage chunk that follows the final chunk if the client set `stream_options.include_usage`.

        Args:
            usage: The token counts, with this API's field names. They are sent unchanged.

        >>> ChatWriter("hermes", model="demo").usage_chunk({"total_tokens": 9})["usage"]
        {'total_tokens': 9}
        """
        return {**self._common_fields, "choices": [], "usage": dict(usage)}

    def body(self, events: Iterable[Event], usage: Mapping[str, Any] | None = None) -> JsonObject:
        """Return the non-streaming response, which equals the aggregated chunks.

        Args:
            events: All events of the response.
            usage: The token counts, with this API's field names. If None, the body has no `usage`.

        Raises:
            ValueError: `events` does not end with `Finish`, or this writer has already produced output.

        >>> ChatWriter("hermes", model="demo").body([Text("At"), Finish("length")])["choices"][0]["finish_reason"]
        'length'
        """
        if self._started:
            raise ValueError("a ChatWriter writes one reply, as chunks or as a body: create a new writer")
        chunks = self.chunks(_coalesce_deltas(events))
        reason = chunks[-1]["choices"][0]["finish_reason"]
        if reason is None:
            raise ValueError("the events do not end with Finish: append the result of Parser.finish")
        message = {"role": "assistant"} | aggregate_chunks(chunks)["choices"][0]["message"]
        choice = {"index": 0, "message": message, "finish_reason": reason}
        body = chunks[-1] | {"object": "chat.completion", "choices": [choice]}
        return body if usage is None else body | {"usage": dict(usage)}

    def _build_chunk(self, delta: JsonObject, finish_reason: str | None = None) -> JsonObject:
        return {**self._common_fields, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    def _build_call_start_delta(self, call: CallStart) -> JsonObject:
        return {
            "index": call.index,
            "id": generate_call_id(self._dialect, call.name, self._earlier_calls + call.index, call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": ""},
        }


def _coalesce_deltas(events: Iterable[Event]) -> Iterator[Event]:
    """Join consecutive deltas of one field and drop empty ones, so that aggregation costs no chunk per token."""
    for _, group in groupby(events, lambda event: (type(event), isinstance(event, CallArguments) and event.index)):
        run = list(group)
        if not isinstance(first := run[0], Text | Reasoning | CallArguments):
            yield from run
        elif text := "".join(map(attrgetter("text"), run)):
            yield replace(first, text=text)
