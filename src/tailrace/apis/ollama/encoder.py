"""Converts parser events to Ollama's newline-delimited JSON chunks, and aggregates those into a non-streaming body.

A chunk has a delta of `content` or `thinking`, or one complete call. `/api/chat` nests those in `message`, and
`/api/generate` has them at the top level, with `response` for `content`. The last chunk has `done` and the counts.
"""

import json
import time
from datetime import UTC, datetime

from tailrace.apis.call_buffer import BufferedCall, CallBuffer
from tailrace.apis.delta_encoder import build_delta_template
from tailrace.apis.logprobs import TokenOptions, TokenWriter
from tailrace.apis.protocol import DeltaEncoder, DeltaEvent, ResponseEncoder
from tailrace.apis.serialization import encode_json
from tailrace.apis.writer_utils import JsonObject, build_notices_field
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.protocol import Generation
from tailrace.errors import ReplyError
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Finish, Notice, Reasoning, Text


def encode_ollama_error(error: ReplyError) -> bytes:
    return encode_json({"error": str(error)})


def convert_to_nanoseconds(seconds: float) -> int:
    """Return a duration in Ollama's unit. It is at least 1, because clients divide token counts by it."""
    return max(round(seconds * 1e9), 1)


class OllamaEncoder(ResponseEncoder):
    stream_content_type = "application/x-ndjson"

    def __init__(self, dialect: Dialect, *, model: str, earlier_calls: int, is_chat: bool, has_logprobs: bool) -> None:
        self._common_fields = {"model": model, "created_at": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}
        self._is_chat = is_chat
        self._notices: list[Notice] = []
        self._call_buffer = CallBuffer(dialect, earlier_calls, self._notices)
        self._token_writer = TokenWriter(TokenOptions(logprobs=0)) if has_logprobs else None
        self._started_at = time.monotonic()
        self._generation: Generation | None = None

    def attach_generation(self, generation: Generation) -> None:
        self._generation = generation

    def encode_events(self, events: list[Event], state: GenerationState) -> bytes:
        chunks = [self._build_chunk(delta) for delta in self._convert_events(events, state)]
        if events and isinstance(finish := events[-1], Finish):
            chunks.append(self._build_chunk({}) | self._build_final_fields(finish, state))
        if chunks:
            chunks[-1] |= self._build_logprobs_field(state)
        return b"".join([encode_json(chunk) + b"\n" for chunk in chunks])

    def create_delta_encoder(self, sample_delta: DeltaEvent, state: GenerationState) -> DeltaEncoder | None:
        if self._token_writer or isinstance(sample_delta, CallArguments):
            return None
        return build_delta_template(self, sample_delta, state)

    def encode_keep_alive(self) -> bytes:
        """Return a chunk with no content. The official clients fail on a blank line, or log it."""
        return encode_json(self._build_chunk({})) + b"\n"

    def encode_stream_error(self, error: ReplyError) -> bytes:
        return encode_ollama_error(error) + b"\n"

    def encode_response(self, events: list[Event], state: GenerationState) -> bytes:
        deltas, finish = self._convert_events(events, state), events[-1]
        assert isinstance(finish, Finish)
        message = {
            "content": "".join([delta.get("content", "") for delta in deltas]),
            "thinking": "".join([delta.get("thinking", "") for delta in deltas]),
            "tool_calls": [call for delta in deltas for call in delta.get("tool_calls", ())],
        }
        body = self._build_chunk({name: value for name, value in message.items() if value})
        return encode_json(body | self._build_final_fields(finish, state) | self._build_logprobs_field(state))

    def encode_load_response(self, notices: list[Notice]) -> bytes:
        """Return the response to a request with no input. It is one line, so it is also a valid stream."""
        final_fields = {"done": True, "done_reason": "load", **build_notices_field(notices)}
        return encode_json(self._build_chunk({}) | final_fields) + b"\n"

    def _convert_events(self, events: list[Event], state: GenerationState) -> list[JsonObject]:
        deltas: list[JsonObject] = []
        for event in events:
            if isinstance(event, Text):
                deltas.append({"content": event.text})
            elif isinstance(event, Reasoning):
                deltas.append({"thinking": event.text})
            elif isinstance(event, CallStart | CallArguments):
                self._call_buffer.add_event(event)
            elif isinstance(event, CallEnd):
                if call := self._call_buffer.end_call(event, state.metadata.placeholder_index):
                    deltas.append({"tool_calls": [_build_tool_call(call)]})
            elif isinstance(event, Notice):
                self._notices.append(event)
        return deltas

    def _build_chunk(self, delta: JsonObject) -> JsonObject:
        if self._is_chat:
            return {**self._common_fields, "message": {"role": "assistant", "content": "", **delta}, "done": False}
        fields = {"content": "", **delta}
        return {**self._common_fields, "response": fields.pop("content"), **fields, "done": False}

    def _build_final_fields(self, finish: Finish, state: GenerationState) -> JsonObject:
        finished_at, usage = time.monotonic(), state.usage
        first_token_at = (self._generation.first_token_at if self._generation else None) or finished_at
        return {
            "done": True,
            "done_reason": "length" if finish.reason == "length" else "stop",  # Ollama has no reason for calls
            "total_duration": convert_to_nanoseconds(finished_at - self._started_at),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": convert_to_nanoseconds(first_token_at - self._started_at),
            "eval_count": usage.completion_tokens,
            "eval_duration": convert_to_nanoseconds(finished_at - first_token_at),
            **build_notices_field(self._notices),
        }

    def _build_logprobs_field(self, state: GenerationState) -> JsonObject:
        """Return the logprobs of the tokens generated since the last call."""
        if self._token_writer is None or state.token_log is None:
            return {}
        entries = self._token_writer.build_output_fields(state.token_log)["logprobs"]["content"]
        return {"logprobs": entries} if entries else {}


def _build_tool_call(call: BufferedCall) -> JsonObject:
    return {
        "id": call.id,
        "function": {"index": call.number, "name": call.name, "arguments": json.loads(call.arguments)},
    }
