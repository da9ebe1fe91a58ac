"""Converts parser events to Responses stream events. The non-streaming body is the last event's `response`."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tailrace.apis.responses.output_items import (
    CompleteItem,
    CustomCallItem,
    FinalItemStatus,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    SearchCallItem,
    SignedFieldsItem,
)
from tailrace.apis.responses.tool_mapping import ClientTool, index_tools_by_flat_name
from tailrace.apis.writer_utils import JsonObject, build_notices_field, generate_call_id, generate_random_id
from tailrace.backends.metadata import ResponseMetadata
from tailrace.dialects.registry import coerce_dialect
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Finish, Notice, Reasoning, Text


class ResponsesWriter:
    """Writes one response of the Responses API, as dicts ready for `json.dumps`.

    To stream, call `events` with each list of parser events. For a non-streaming response, call `body` once.

    Args:
        dialect: The model's dialect, or its name. It determines the format of tool call ids.
        model: The value of the response's `model` field.
        echo: The request fields that the response echoes. Its `tools` determine which calls are namespaced,
            custom or tool searches.
        earlier_calls: The number of tool calls already in the conversation, for dialects with sequential ids.
        logprobs: A callback that receives each content delta in order, and returns its tokens' `logprobs` entries.

    Raises:
        ValueError: The dialect is unknown.

    >>> response = ResponsesWriter("hermes", model="demo").body([Text("At noon."), Finish("stop")])
    >>> response["output"][0]["content"][0]["text"]
    'At noon.'
    """

    def __init__(
        self,
        dialect: Dialect | str,
        *,
        model: str,
        echo: Mapping[str, Any] | None = None,
        earlier_calls: int = 0,
        logprobs: Callable[[str], list[JsonObject]] | None = None,
    ) -> None:
        self.metadata = ResponseMetadata()  # the server replaces it with the generation's
        self._dialect = coerce_dialect(dialect)
        self._earlier_calls = earlier_calls
        self._logprobs = logprobs
        self._common_fields: JsonObject = {
            **_build_default_fields(),
            **(echo or {}),
            "id": f"resp_{generate_random_id(24)}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._common_fields["tools"] = [_add_required_fields(tool) for tool in self._common_fields["tools"]]
        self._tools = index_tools_by_flat_name(self._common_fields["tools"])
        self._items: list[OutputItem] = []
        self._open_item: OutputItem | None = None
        self._notices: list[Notice] = []
        self._sequence_number = 0

    def events(self, events: Iterable[Event], usage: Mapping[str, Any] | None = None) -> list[JsonObject]:
        """Return the stream events for the next parser events. Send each with an `event:` line equal to its `type`.

        Args:
            events: The result of `Parser.feed` or `Parser.finish`.
            usage: The token counts, with this API's field names. Read only at `Finish`.

        >>> ResponsesWriter("hermes", model="demo").events([Text("At")])[-1]["type"]
        'response.output_text.delta'
        """
        stream_events = self._build_initial_events()
        for event in events:
            if isinstance(event, Text):
                stream_events += self._append_text(MessageItem, event.text)
                if self._logprobs and isinstance(self._open_item, MessageItem):
                    stream_events[-1]["logprobs"] = self._logprobs(event.text)
                    self._open_item.logprobs += stream_events[-1]["logprobs"]
            elif isinstance(event, Reasoning):
                stream_events += self._append_text(ReasoningItem, event.text)
            elif isinstance(event, CallArguments):
                stream_events += self._items[-1].append_text(event.text)
            elif isinstance(event, CallStart):
                stream_events += self._start_item(self._create_call_item(event))
            elif isinstance(event, CallEnd):
                stream_events += self._close_item("completed" if event.status == "complete" else "incomplete")
            elif isinstance(event, Notice):
                self._notices.append(event)
            else:
                stream_events += self._finish_response(event, usage)
        return self._assign_sequence_numbers(stream_events)

    def heartbeat(self) -> list[JsonObject]:
        """Return keep-alive events. They include all output so far, since some clients replace their state with it.

        >>> [event["type"] for event in ResponsesWriter("hermes", model="demo").heartbeat()]
        ['response.created', 'response.in_progress']
        """
        return self._assign_sequence_numbers(
            self._build_initial_events() or [self._build_response_event("in_progress")]
        )

    def failure(self, message: str, code: str = "server_error") -> list[JsonObject]:
        """Return the events that end a failed stream. The open item gets no done event, so a retry discards it.

        Args:
            message: The error message for the client.
            code: One of this API's error codes.

        >>> ResponsesWriter("hermes", model="demo").failure("The engine stopped.")[-1]["response"]["error"]
        {'code': 'server_error', 'message': 'The engine stopped.'}
        """
        if self._open_item:
            self._open_item.status = "incomplete"
        return self._assign_sequence_numbers(
            [*self._build_initial_events(), self._build_final_event("failed", error={"code": code, "message": message})]
        )

    def body(self, events: Iterable[Event], usage: Mapping[str, Any] | None = None) -> JsonObject:
        """Return the non-streaming response, which equals the `response` of the stream's last event.

        Args:
            events: All events of the response.
            usage: The token counts, with this API's field names. If None, `usage` is null.

        Raises:
            ValueError: `events` does not end with `Finish`, or this writer has already produced output.

        >>> ResponsesWriter("hermes", model="demo").body([Text("At"), Finish("length")])["status"]
        'incomplete'
        """
        if self._sequence_number:
            raise ValueError("a ResponsesWriter writes one reply, as events or as a body: create a new writer")
        events = list(events)
        if not events or not isinstance(events[-1], Finish):
            raise ValueError("the events do not end with Finish: append the result of Parser.finish")
        response: JsonObject = self.events(events, usage)[-1]["response"]
        return response

    def _build_initial_events(self) -> list[JsonObject]:
        if self._sequence_number:
            return []
        return [
            self._build_response_event("in_progress") | {"type": "response.created"},
            self._build_response_event("in_progress"),
        ]

    def _append_text(self, item_class: type[MessageItem | ReasoningItem], text: str) -> list[JsonObject]:
        open_events = [] if type(self._open_item) is item_class else self._start_item(item_class(len(self._items)))
        return open_events + self._items[-1].append_text(text)

    def _create_call_item(self, call: CallStart) -> OutputItem:
        tool = self._tools.get(call.name) or ClientTool(call.name)
        call_id = generate_call_id(self._dialect, call.name, self._earlier_calls + call.index, call.id)
        if tool.kind == "search":
            return SearchCallItem(len(self._items), call_id, self._notices)
        if tool.kind == "custom":
            return CustomCallItem(len(self._items), tool, call_id, self._notices)
        return FunctionCallItem(len(self._items), tool, call_id)

    def _start_item(self, item: OutputItem) -> list[JsonObject]:
        close_events = self._close_item("completed")
        self._items.append(item)
        self._open_item = item
        return close_events + item.open()

    def _close_item(self, status: FinalItemStatus) -> list[JsonObject]:
        item, self._open_item = self._open_item, None
        if isinstance(item, ReasoningItem):
            item.signed_fields = self.metadata.drain_signature()
        return item.close(status) if item else []

    def _finish_response(self, finish: Finish, usage: Mapping[str, Any] | None) -> list[JsonObject]:
        """Return the final events. After an invalid call or a placeholder they are `completed`, so agents continue."""
        is_truncated = finish.reason == "length" and self.metadata.placeholder_index is None
        close_events = self._close_item("incomplete" if is_truncated else "completed")
        if signed_fields := self.metadata.drain_signature():
            close_events += [
                *self._start_item(SignedFieldsItem(len(self._items), signed_fields)),
                *self._close_item("completed"),
            ]
        usage_fields = None if usage is None else dict(usage)
        atomic_calls = [item for item in self._items if isinstance(item, CustomCallItem | SearchCallItem)]
        if is_truncated or any(call.status == "incomplete" for call in atomic_calls):
            truncation_reason = "content_filter" if self.metadata.is_filtered else "max_output_tokens"
            details = {"reason": truncation_reason if is_truncated else None}
            return [
                *close_events,
                self._build_final_event("incomplete", usage=usage_fields, incomplete_details=details),
            ]
        return [*close_events, self._build_final_event("completed", usage=usage_fields, completed_at=int(time.time()))]

    def _build_final_event(self, status: str, **fields: Any) -> JsonObject:
        notices = build_notices_field(self._notices)
        return self._build_response_event(status, **fields, **notices) | notices

    def _build_response_event(self, status: str, **fields: Any) -> JsonObject:
        output = [item.build_snapshot() for item in self._items]
        return {
            "type": f"response.{status}",
            "response": {**self._common_fields, **self.metadata.sampling, "status": status, "output": output, **fields},
        }

    def _assign_sequence_numbers(self, events: list[JsonObject]) -> list[JsonObject]:
        for event in events:
            event["sequence_number"] = self._sequence_number
            self._sequence_number += 1
        return events


def append_complete_item(writer: ResponsesWriter, item: JsonObject) -> list[JsonObject]:
    """Append `item`, which the model did not stream, to the output, and return its events."""
    events = [*writer._build_initial_events(), *writer._start_item(CompleteItem(len(writer._items), item))]
    return writer._assign_sequence_numbers([*events, *writer._close_item("completed")])


def create_delta_event_template(
    writer: ResponsesWriter, placeholder: str
) -> tuple[JsonObject, Callable[[str], int]] | None:
    """Return a delta event template and a callback, or None unless more text for the open item yields one delta.

    The template has the placeholder as its text and its sequence number. The callback appends text to the open item,
    and returns the next sequence number.
    """
    item = writer._open_item
    if writer._logprobs or not isinstance(item, MessageItem | ReasoningItem | FunctionCallItem):
        return None

    def append_delta(text: str) -> int:
        item.deltas.append(text)
        writer._sequence_number += 1
        return writer._sequence_number - 1

    return item.build_delta_event(placeholder) | {"sequence_number": placeholder}, append_delta


def _build_default_fields() -> JsonObject:
    """Return the response fields that Open Responses requires, with the API's default values."""
    return {
        "instructions": None,
        "previous_response_id": None,
        "reasoning": None,
        "max_output_tokens": None,
        "max_tool_calls": None,
        "safety_identifier": None,
        "prompt_cache_key": None,
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "text": {"format": {"type": "text"}},
        "temperature": 1.0,
        "top_p": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "top_logprobs": 0,
        "truncation": "disabled",
        "store": False,
        "background": False,
        "service_tier": "default",
        "metadata": {},
    }


def _add_required_fields(tool: Mapping[str, Any]) -> JsonObject:
    if (tool.get("type") or "function") != "function":
        return dict(tool)
    return {"description": None, "parameters": None, "strict": None, **tool, "type": "function"}
