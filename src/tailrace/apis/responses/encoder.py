"""Serializes a response of the Responses API, and saves it before its last bytes are sent."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from tailrace.apis.delta_encoder import PLACEHOLDER, split_at_placeholders
from tailrace.apis.handlers import drop_output
from tailrace.apis.logprobs import ResponsesTokenWriter
from tailrace.apis.protocol import DeltaEncoder, DeltaEvent, ResponseEncoder
from tailrace.apis.responses.compaction import build_compaction_item, select_retained_items
from tailrace.apis.responses.state import TurnState
from tailrace.apis.responses.stored_items import complete_item
from tailrace.apis.responses.writer import ResponsesWriter, append_complete_item, create_delta_event_template
from tailrace.apis.serialization import encode_json, encode_named_events
from tailrace.apis.writer_utils import JsonObject
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.usage import Usage
from tailrace.errors import ReplyError
from tailrace.parsing.events import Event, Finish, Notice


class OutputMode(Enum):
    """What becomes of the model's output."""

    REPLY = auto()
    SUMMARY = auto()  # it is buffered, and sent as one compaction item
    NONE = auto()  # it is dropped


class ResponsesEncoder(ResponseEncoder):
    def __init__(
        self,
        writer: ResponsesWriter,
        token_writer: ResponsesTokenWriter | None,
        turn_state: TurnState,
        mode: OutputMode,
        leading_items: Sequence[JsonObject],
    ) -> None:
        self._writer = writer
        self._token_writer = token_writer
        self._turn_state = turn_state
        self._mode = mode
        self._unsent_items = list(leading_items)
        self._summary_events: list[Event] = []
        self._final_events: list[JsonObject] = []  # the last one has the response
        self._is_save_attempted = False

    def encode_events(self, events: list[Event], state: GenerationState) -> bytes:
        return encode_named_events(self._write_events(events, state))

    def create_delta_encoder(self, sample_delta: DeltaEvent, state: GenerationState) -> DeltaEncoder | None:
        if (template := create_delta_event_template(self._writer, PLACEHOLDER)) is None:
            return None
        event, append_delta = template
        prefix, infix, suffix = split_at_placeholders(encode_named_events([event]))
        return lambda text: b"%b%b%b%d%b" % (prefix, encode_json(text), infix, append_delta(text), suffix)

    def encode_keep_alive(self) -> bytes:
        return encode_named_events(self._writer.heartbeat())  # an SSE comment would not reset codex's idle timeout

    def encode_stream_error(self, error: ReplyError) -> bytes:
        failure_events = self._writer.failure(str(error), _get_failure_code(error))
        if self._final_events:  # they were not sent, and the failure replaces the last one
            failure_events[-1]["sequence_number"] = self._final_events.pop()["sequence_number"]
        if self._is_save_attempted:
            failure_events[-1]["response"]["store"] = False
        self._final_events += failure_events
        return encode_named_events(self._final_events)

    def encode_response(self, events: list[Event], state: GenerationState) -> bytes:
        return encode_json(self._write_events(events, state)[-1]["response"])

    async def save_response(self) -> None:
        if self._final_events and not self._is_save_attempted:
            self._is_save_attempted = True
            await self._turn_state.save_response(self._final_events[-1]["response"])

    def _write_events(self, events: list[Event], state: GenerationState) -> list[JsonObject]:
        is_finished = events and isinstance(events[-1], Finish)
        self._writer.metadata = state.metadata
        if self._token_writer:
            self._token_writer.update_token_log(state)
        if self._mode is OutputMode.NONE:
            events = drop_output(events, Finish("stop"))
        elif self._mode is OutputMode.SUMMARY:
            self._summary_events += events
            if is_finished:
                self._unsent_items.append(build_compaction_item(self._summary_events))
            events = [event for event in events if isinstance(event, Notice | Finish)]
        stream_events = []
        while self._unsent_items:
            stream_events += append_complete_item(self._writer, self._unsent_items.pop(0))
        stream_events += self._writer.events(events, _build_usage(state.usage) if is_finished else None)
        if is_finished:
            self._final_events = stream_events
            if self._token_writer:
                stream_events[-1]["response"] |= self._token_writer.build_response_fields()
        return stream_events


class CompactEncoder(ResponsesEncoder):
    """The body of `POST /v1/responses/compact`. It is self-contained, so it is not stored."""

    def encode_response(self, events: list[Event], state: GenerationState) -> bytes:
        response = self._write_events(events, state)[-1]["response"]
        items = [*self._turn_state.history.items, *self._turn_state.input_items]
        output = [*map(complete_item, select_retained_items(items, keeps_user_messages=True)), response["output"][0]]
        names = ("id", "created_at", "usage", "safety_identifier", "tailrace")
        fields = {name: response[name] for name in names if name in response}
        return encode_json({**fields, "object": "response.compaction", "output": output})

    async def save_response(self) -> None:
        return


def _build_usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _get_failure_code(error: ReplyError) -> str:
    """Map the error to a Responses error code. `context_length_exceeded` is kept: it makes agents compact."""
    if error.code == "context_length_exceeded":
        return error.code
    if error.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status == 400 else "server_error"
