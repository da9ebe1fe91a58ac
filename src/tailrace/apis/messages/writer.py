"""Converts parser events to Messages stream events, and aggregates those into a non-streaming message.

A message is a list of blocks, of which at most one is open. Text or reasoning extends the open block if the types
match, and otherwise closes it and opens a new one. A tool call is buffered until it ends, and sent only if complete.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tailrace.apis.call_buffer import CallBuffer
from tailrace.apis.writer_utils import JsonObject, build_notices_field, encode_reasoning, generate_random_id
from tailrace.backends.metadata import ResponseMetadata
from tailrace.dialects.registry import coerce_dialect
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Finish, Notice, Reasoning, Text


class MessagesWriter:
    """Writes one response of Anthropic's Messages API, as dicts ready for `json.dumps`.

    To stream, call `events` with each list of parser events. For a non-streaming response, call `body` once.
    A truncated or invalid tool call is not sent, and is reported in a notice.

    Args:
        dialect: The model's dialect, or its name. It determines the format of tool call ids.
        model: The value of the response's `model` field.
        earlier_calls: The number of tool calls already in the conversation, for dialects with sequential ids.
        omit_thinking: Whether to encode reasoning in its block's signature, for `thinking.display: omitted`.

    Raises:
        ValueError: The dialect is unknown.

    >>> MessagesWriter("hermes", model="demo").body([Text("At noon."), Finish("stop")])["content"]
    [{'type': 'text', 'text': 'At noon.'}]
    """

    def __init__(
        self, dialect: Dialect | str, *, model: str, earlier_calls: int = 0, omit_thinking: bool = False
    ) -> None:
        self.metadata = ResponseMetadata()  # the server replaces it with the generation's
        self._model = model
        self._omit_thinking = omit_thinking
        self._started = False
        self._block_index = -1  # index of the latest block
        self._open_block_type = ""  # type of the open block, or ""
        self._omitted_reasoning: list[str] = []
        self._notices: list[Notice] = []
        self._call_buffer = CallBuffer(coerce_dialect(dialect), earlier_calls, self._notices)

    def events(
        self, events: Iterable[Event], usage: Mapping[str, Any] | None = None, stop_sequence: str | None = None
    ) -> list[JsonObject]:
        """Return the stream events for the next parser events. Send each with an `event:` line equal to its `type`.

        Args:
            events: The result of `Parser.feed` or `Parser.finish`.
            usage: The token counts so far, with this API's field names. Read on the first call and at `Finish`.
            stop_sequence: The client's stop sequence that ended generation, if any.

        >>> [event["type"] for event in MessagesWriter("hermes", model="demo").events([Text("At")])]
        ['message_start', 'content_block_start', 'content_block_delta']
        """
        stream_events = [] if self._started else [self._start_message(usage)]
        for event in events:
            if isinstance(event, Text):
                stream_events += self._open_block("text", text="")
                stream_events.append(self._build_delta("text_delta", text=event.text))
            elif isinstance(event, Reasoning):
                stream_events += self._open_block("thinking", thinking="", signature="")
                if self._omit_thinking:
                    self._omitted_reasoning.append(event.text)
                else:
                    stream_events.append(self._build_delta("thinking_delta", thinking=event.text))
            elif isinstance(event, CallStart | CallArguments):
                self._call_buffer.add_event(event)
            elif isinstance(event, CallEnd):
                stream_events += self._flush_call(event)
            elif isinstance(event, Notice):
                self._notices.append(event)
            else:
                stream_events += self._close_block()
                if signature := self.metadata.drain_signature():
                    stream_events += [*self._open_block("redacted_thinking", data=signature), *self._close_block()]
                stream_events += [self._build_message_delta(event, usage, stop_sequence), {"type": "message_stop"}]
        return stream_events

    def body(
        self, events: Iterable[Event], usage: Mapping[str, Any] | None = None, stop_sequence: str | None = None
    ) -> JsonObject:
        """Return the non-streaming response, which equals the aggregated stream.

        Args:
            events: All events of the response.
            usage: The token counts, with this API's field names. If None, they are zero.
            stop_sequence: The client's stop sequence that ended generation, if any.

        Raises:
            ValueError: `events` does not end with `Finish`, or this writer has already produced output.

        >>> MessagesWriter("hermes", model="demo").body([Text("At"), Finish("length")])["stop_reason"]
        'max_tokens'
        """
        if self._started:
            raise ValueError("a MessagesWriter writes one reply, as events or as a body: create a new writer")
        stream = self.events(events, usage, stop_sequence)
        if stream[-1]["type"] != "message_stop":
            raise ValueError("the events do not end with Finish: append the result of Parser.finish")
        return _aggregate_events(stream)

    def _start_message(self, usage: Mapping[str, Any] | None) -> JsonObject:
        self._started = True
        message: JsonObject = {
            "id": f"msg_{generate_random_id(24)}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0, **(usage or {})},
        }
        return {"type": "message_start", "message": message}

    def _open_block(self, block_type: str, **fields: Any) -> list[JsonObject]:
        """Open a block of this type unless one is open. Called only when there is content, so no block is empty."""
        if self._open_block_type == block_type:
            return []
        close_events = self._close_block()
        self._block_index, self._open_block_type = self._block_index + 1, block_type
        block = {"type": block_type, **fields}
        return [*close_events, {"type": "content_block_start", "index": self._block_index, "content_block": block}]

    def _build_delta(self, delta_type: str, **fields: str) -> JsonObject:
        return {"type": "content_block_delta", "index": self._block_index, "delta": {"type": delta_type, **fields}}

    def _close_block(self) -> list[JsonObject]:
        close_events = []
        if self._open_block_type == "thinking":
            # The signature is not cryptographic, but if it is empty pi resends the reasoning as plain text.
            signature = encode_reasoning("".join(self._omitted_reasoning)) + self.metadata.drain_signature()
            close_events.append(self._build_delta("signature_delta", signature=signature))
            self._omitted_reasoning.clear()
        if self._open_block_type:
            close_events.append({"type": "content_block_stop", "index": self._block_index})
        self._open_block_type = ""
        return close_events

    def _flush_call(self, end: CallEnd) -> list[JsonObject]:
        """Emit a buffered tool call if it is complete. `input` is an object, so it cannot represent a partial call."""
        if not (call := self._call_buffer.end_call(end, self.metadata.placeholder_index)):
            return []
        open_events = self._open_block("tool_use", id=call.id, name=call.name, input={})
        return [*open_events, self._build_delta("input_json_delta", partial_json=call.arguments), *self._close_block()]

    def _build_message_delta(
        self, finish: Finish, usage: Mapping[str, Any] | None, stop_sequence: str | None
    ) -> JsonObject:
        if self.metadata.is_filtered:
            reason = "refusal"
        elif self.metadata.placeholder_index is not None:  # Anthropic's tool runner would stop on `max_tokens`
            reason = "tool_use"
        elif finish.reason == "length":
            reason = "model_context_window_exceeded" if self.metadata.is_context_full else "max_tokens"
        elif self._call_buffer.sent_call_count:  # even after a stop sequence: clients run calls only on `tool_use`
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop_sequence else "end_turn"
        delta = {"stop_reason": reason, "stop_sequence": stop_sequence if reason == "stop_sequence" else None}
        message_delta = {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 0, **(usage or {})}}
        return message_delta | build_notices_field(self._notices)


def _aggregate_events(stream: list[JsonObject]) -> JsonObject:
    start, *middle, message_delta, _stop = stream
    blocks: list[tuple[JsonObject, list[JsonObject]]] = []
    for event in middle:
        if event["type"] == "content_block_start":
            blocks.append((event["content_block"], []))
        elif event["type"] == "content_block_delta":
            blocks[event["index"]][1].append(event["delta"])
    message: JsonObject = start["message"] | message_delta["delta"]
    message["content"] = [_aggregate_block(block, deltas) for block, deltas in blocks]
    message["usage"] |= message_delta["usage"]
    return message | {"tailrace": message_delta["tailrace"]} if "tailrace" in message_delta else message


def _aggregate_block(block: JsonObject, deltas: list[JsonObject]) -> JsonObject:
    def join_deltas(key: str) -> str:
        return "".join(delta.get(key, "") for delta in deltas)

    if block["type"] == "tool_use":
        return block | {"input": json.loads(join_deltas("partial_json"))}
    if block["type"] == "redacted_thinking":
        return block
    return block | {key: join_deltas(key) for key in block if key != "type"}
