"""Encodes responses that have a `choices` list: Chat Completions and Completions.

Each choice is a separate backend request with its own writer. This module merges the writers' output
under one response id, with the total usage.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from tailrace.apis.delta_encoder import build_delta_template
from tailrace.apis.logprobs import TokenWriter
from tailrace.apis.protocol import DeltaEncoder, DeltaEvent, ResponseEncoder
from tailrace.apis.serialization import KEEP_ALIVE, encode_data_event, encode_json, encode_openai_error_event
from tailrace.apis.writer_utils import JsonObject
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.parallel_sampling import sum_usage
from tailrace.backends.request import Request
from tailrace.errors import ReplyError
from tailrace.parsing.events import Event, Finish


class ChoiceWriter(Protocol):
    """Writes one choice as if it were the only one in the response."""

    def chunks(self, events: Iterable[Event]) -> list[JsonObject]: ...

    def usage_chunk(self, usage: Mapping[str, Any]) -> JsonObject: ...

    def body(self, events: Iterable[Event]) -> JsonObject: ...


class ChoicesEncoder(ResponseEncoder):
    """Merges the choices. Token data goes in the last chunk of its step, or in the next chunk if the step has none."""

    def __init__(
        self,
        requests: Sequence[Request],
        writers: Sequence[ChoiceWriter],
        tokens: Sequence[TokenWriter],
        *,
        include_usage: bool,
        ids_in_choice: bool = False,
    ) -> None:
        """`tokens` is empty if no token data was requested. `ids_in_choice` nests prompt ids, as vLLM's completions."""
        self._requests = requests
        self._writers = writers
        self._token_writers = tokens
        self._include_usage = include_usage
        self._ids_in_choice = ids_in_choice
        self._can_use_fast_path = len(writers) == 1 and not tokens
        self._common_fields: JsonObject = {}  # the first writer's `id` and `created`, shared by all choices
        self._choices_with_prompt_ids: set[int] = set()
        self._states: dict[int, GenerationState] = {}

    def encode_events(self, events: list[Event], state: GenerationState) -> bytes:
        if events and isinstance(events[-1], Finish):
            return self.encode_choice_events(0, events, state) + self.encode_stream_end()
        if self._can_use_fast_path:
            return b"".join(map(encode_data_event, self._writers[0].chunks(events)))
        return self.encode_choice_events(0, events, state)

    def create_delta_encoder(self, sample_delta: DeltaEvent, state: GenerationState) -> DeltaEncoder | None:
        return build_delta_template(self, sample_delta, state) if self._can_use_fast_path else None

    def encode_choice_events(self, choice: int, events: list[Event], state: GenerationState) -> bytes:
        has_started, self._states[choice] = choice in self._states, state
        chunks = self._writers[choice].chunks(events)
        if chunks:
            # SDKs count the logprobs of the first chunk twice.
            self._add_choice_fields(chunks, state, choice, include_output_tokens=has_started)
        return b"".join(map(encode_data_event, chunks))

    def encode_stream_end(self) -> bytes:
        """Return the end of the stream, after the last choice finishes: the optional usage chunk and `[DONE]`."""
        if not self._include_usage:
            return b"data: [DONE]\n\n"
        chunk = self._writers[0].usage_chunk(self._build_total_usage()) | self._common_fields
        return encode_data_event(chunk | _build_timings_field(self._states[0])) + b"data: [DONE]\n\n"

    def encode_keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def encode_stream_error(self, error: ReplyError) -> bytes:
        return encode_openai_error_event(error)

    def encode_response(self, events: list[Event], state: GenerationState) -> bytes:
        return self.encode_choices([events], [state])

    def encode_choices(self, events: Sequence[list[Event]], states: Sequence[GenerationState]) -> bytes:
        self._states = dict(enumerate(states))
        bodies = [writer.body(choice_events) for writer, choice_events in zip(self._writers, events, strict=True)]
        for choice, body in enumerate(bodies):
            self._add_choice_fields([body], states[choice], choice)
        merged_body = bodies[0] | {
            "choices": [body["choices"][0] for body in bodies],
            "usage": self._build_total_usage(),
        }
        if notices := [notice for body in bodies for notice in _get_notices(body)]:
            merged_body["tailrace"] = {"notices": notices}
        return encode_json(merged_body)

    def _add_choice_fields(
        self, chunks: list[JsonObject], state: GenerationState, choice: int, *, include_output_tokens: bool = True
    ) -> None:
        """Add the fields that a writer does not have: the shared id, the choice index and the token data."""
        self._common_fields = self._common_fields or {name: chunks[0][name] for name in ("id", "created")}
        for chunk in chunks:
            chunk.update(self._common_fields)
            chunk["choices"][0]["index"] = choice
        if chunks[-1]["choices"][0]["finish_reason"]:
            chunks[-1].update(_build_timings_field(state))
        if len(self._writers) > 1:
            for notice in _get_notices(chunks[-1]):
                notice["choice"] = choice
        if self._token_writers and (log := state.token_log) is not None:
            if choice not in self._choices_with_prompt_ids:
                self._choices_with_prompt_ids.add(choice)
                target = chunks[0]["choices"][0] if self._ids_in_choice else chunks[0]
                target.update(self._token_writers[choice].build_prompt_fields(log))
            if include_output_tokens:
                chunks[-1]["choices"][0].update(self._token_writers[choice].build_output_fields(log))

    def _build_total_usage(self) -> JsonObject:
        usage = sum_usage((self._requests[choice], state.usage) for choice, state in self._states.items())
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def _build_timings_field(state: GenerationState) -> JsonObject:
    return {"timings": state.metadata.timings} if state.metadata.timings else {}


def _get_notices(body: JsonObject) -> list[JsonObject]:
    notices: list[JsonObject] = body["tailrace"]["notices"] if "tailrace" in body else []
    return notices
