"""The Chat and Messages request handlers: they connect a reader and writer, and serialize output, usage and errors.

They are separate from the writers, which are public and must work without the server's dependencies.
"""

from dataclasses import replace
from typing import Any, ClassVar

from tailrace.apis.chat import reader as chat_reader
from tailrace.apis.chat.legacy_functions import LegacyFunctionWriter
from tailrace.apis.chat.writer import ChatWriter
from tailrace.apis.chat_proxy import ChatProxyHandler
from tailrace.apis.choices import ChoicesEncoder
from tailrace.apis.delta_encoder import build_delta_template
from tailrace.apis.logprobs import TokenWriter
from tailrace.apis.messages import reader as messages_reader
from tailrace.apis.messages.writer import MessagesWriter
from tailrace.apis.protocol import (
    DeltaEncoder,
    DeltaEvent,
    HandlerContext,
    RequestHandler,
    ResponseEncoder,
    TokenCountHandler,
)
from tailrace.apis.request_fields import drop_nulls
from tailrace.apis.serialization import (
    decode_json,
    decode_unknown_fields,
    encode_json,
    encode_named_events,
    encode_openai_error,
)
from tailrace.apis.writer_utils import JsonObject, build_notices_field
from tailrace.backends.generation_state import GenerationState, PromptMeasurement
from tailrace.backends.parallel_sampling import expand_choices
from tailrace.backends.protocol import Backend
from tailrace.backends.request import Request
from tailrace.backends.usage import Usage
from tailrace.errors import ReplyError, RequestError
from tailrace.parsing.events import Event, Finish, Notice, Reasoning, Text

_FIRST_TOKEN_NOTICE_KINDS = ("unclosed_reasoning", "cut_call", "invalid_call", "not_a_call", "drift")
_MAX_UNCOUNTED_TOKENS = 32  # the prefill of a forced call uses context, but is not in the usage
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def get_response_model_name(backend: Backend, request: Request) -> str:
    """Return the response's `model`: the requested adapter or upstream model, or else the served model."""
    return request.model if backend.accepts_model_name(request.model) else backend.name


def attach_unknown_fields(request: Request, unknown_fields: JsonObject) -> Request:
    return (
        replace(request, conversation=replace(request.conversation, extra_fields=unknown_fields))
        if unknown_fields
        else request
    )


def build_estimate_notice(measurement: PromptMeasurement) -> JsonObject:
    return build_notices_field([Notice("estimated", "input_tokens")] if measurement.is_estimate else [])


def drop_output(events: list[Event], finish: Finish) -> list[Event]:
    """Drop the token that the engine had to generate to cache a prompt, and its notices. `finish` ends the response."""
    notices = [event for event in events if isinstance(event, Notice) and event.kind not in _FIRST_TOKEN_NOTICE_KINDS]
    return [*notices, *(finish for event in events if isinstance(event, Finish))]


def count_earlier_calls(request: Request) -> int:
    return sum(len(message.calls) for message in request.conversation.messages)


class ChatHandler(RequestHandler):
    proxy_class: ClassVar[type[RequestHandler] | None] = ChatProxyHandler
    needs_ids: ClassVar[bool] = False  # even if the request does not ask for token ids

    def __init__(self, body: bytes, context: HandlerContext) -> None:
        api_request = decode_json(body, chat_reader.ChatRequest)
        self.request = chat_reader.read_request(api_request, needs_ids=self.needs_ids)
        self.choices = expand_choices(self.request, api_request.n or 1)
        self._reasoning_field = context.reasoning_field
        self.is_streaming = bool(api_request.stream)
        self._include_usage = bool(api_request.stream_options and api_request.stream_options.include_usage)
        self._has_legacy_functions = bool(api_request.functions)
        self._token_options = api_request.get_token_options()

    def create_encoder(self, backend: Backend) -> ResponseEncoder:
        name, earlier_calls = get_response_model_name(backend, self.request), count_earlier_calls(self.request)
        writers = [
            ChatWriter(backend.dialect, model=name, earlier_calls=earlier_calls, reasoning_field=self._reasoning_field)
            for _ in self.choices
        ]
        token_writers = [TokenWriter(self._token_options) for request in self.choices if request.needs_token_log]
        choice_writers = [LegacyFunctionWriter(writer) for writer in writers] if self._has_legacy_functions else writers
        return ChoicesEncoder(self.choices, choice_writers, token_writers, include_usage=self._include_usage)

    @staticmethod
    def encode_error(error: ReplyError) -> bytes:
        return encode_openai_error(error)


class RenderHandler(ChatHandler, TokenCountHandler):
    """Returns the rendered prompt of a Chat Completions request."""

    proxy_class = None
    needs_ids = True

    def encode_token_count(self, measurement: PromptMeasurement) -> bytes:
        if (prompt := measurement.prompt) is None:
            raise RequestError("model: its upstream renders the prompt, and does not return it", param="model")
        notices = build_notices_field([*self.request.notices, *prompt.notices])
        return encode_json(
            {"prompt": prompt.text, "token_ids": prompt.ids_or_characters, **notices}, ensure_ascii=False
        )


class MessagesHandler(RequestHandler):
    def __init__(self, body: bytes, context: HandlerContext) -> None:
        api_request = decode_json(body, messages_reader.MessagesRequest)
        self.request = attach_unknown_fields(
            messages_reader.read_request(api_request), decode_unknown_fields(body, type(api_request))
        )
        self.is_streaming = bool(api_request.stream)
        self._only_warms_cache = api_request.max_tokens == 0
        self._omit_thinking = bool(api_request.thinking and api_request.thinking.display == "omitted")

    def create_encoder(self, backend: Backend) -> ResponseEncoder:
        writer = MessagesWriter(
            backend.dialect,
            model=get_response_model_name(backend, self.request),
            earlier_calls=count_earlier_calls(self.request),
            omit_thinking=self._omit_thinking,
        )
        return _MessagesEncoder(
            writer,
            backend.context_length,
            self.request.max_tokens,
            only_warms_cache=self._only_warms_cache,
            omit_thinking=self._omit_thinking,
        )

    @staticmethod
    def encode_error(error: ReplyError) -> bytes:
        return encode_json(_build_anthropic_error(error))


class CountTokensHandler(MessagesHandler, TokenCountHandler):
    def encode_token_count(self, measurement: PromptMeasurement) -> bytes:
        return encode_json({"input_tokens": measurement.token_count, **build_estimate_notice(measurement)})


class _MessagesEncoder(ResponseEncoder):
    def __init__(
        self,
        writer: MessagesWriter,
        context_length: int,
        max_tokens: int | None,
        *,
        only_warms_cache: bool,
        omit_thinking: bool,
    ) -> None:
        self._writer = writer
        self._context_length = context_length
        self._max_tokens = max_tokens
        self._streamed_types = (Text,) if omit_thinking else (Text, Reasoning)  # the writer buffers the other deltas
        self._only_warms_cache = only_warms_cache
        self._started = False

    def encode_events(self, events: list[Event], state: GenerationState) -> bytes:
        self._update_metadata(state)
        is_first, self._started = not self._started, True
        is_last = events and isinstance(events[-1], Finish)
        counts = _build_messages_usage(state.usage) if is_first or is_last else None
        return encode_named_events(self._writer.events(self._filter_events(events), counts, state.metadata.stop_string))

    def create_delta_encoder(self, sample_delta: DeltaEvent, state: GenerationState) -> DeltaEncoder | None:
        return (
            build_delta_template(self, sample_delta, state) if isinstance(sample_delta, self._streamed_types) else None
        )

    def encode_keep_alive(self) -> bytes:
        return encode_named_events([{"type": "ping"}])

    def encode_stream_error(self, error: ReplyError) -> bytes:
        return encode_named_events([_build_anthropic_error(error)])

    def encode_response(self, events: list[Event], state: GenerationState) -> bytes:
        self._update_metadata(state)
        return encode_json(
            self._writer.body(
                self._filter_events(events), _build_messages_usage(state.usage), state.metadata.stop_string
            )
        )

    def _filter_events(self, events: list[Event]) -> list[Event]:
        return drop_output(events, Finish("length")) if self._only_warms_cache else events

    def _update_metadata(self, state: GenerationState) -> None:
        self._writer.metadata = state.metadata
        token_count = state.usage.completion_tokens
        state.metadata.is_context_full = (
            0 < self._context_length <= state.usage.prompt_tokens + token_count + _MAX_UNCOUNTED_TOKENS
            and (self._max_tokens is None or token_count < self._max_tokens)
            and not self._only_warms_cache
        )


def _build_messages_usage(usage: Usage) -> dict[str, Any]:
    """Convert the usage. The three input counts must sum to the prompt length: clients use that as context usage."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _build_anthropic_error(error: ReplyError) -> dict[str, Any]:
    error_type = _ANTHROPIC_ERROR_TYPES.get(
        error.status, "invalid_request_error" if error.status < 500 else "api_error"
    )
    details = {"error_code": error.code} if isinstance(error, messages_reader.ThreadError) else None
    fields = {"type": error_type, "message": str(error), "param": error.param, "code": error.code, "details": details}
    return {"type": "error", "error": drop_nulls(fields)}
