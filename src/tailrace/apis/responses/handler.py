"""The request handlers of the Responses API: create a response, count its input tokens, and compact a history."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from msgspec import structs

from tailrace.apis.handlers import (
    attach_unknown_fields,
    build_estimate_notice,
    count_earlier_calls,
    get_response_model_name,
)
from tailrace.apis.logprobs import ResponsesTokenWriter
from tailrace.apis.protocol import HandlerContext, RequestHandler, ResponseEncoder, TokenCountHandler
from tailrace.apis.request_fields import reject_fields
from tailrace.apis.responses import reader
from tailrace.apis.responses.compaction import build_summary_request, generate_compaction_item
from tailrace.apis.responses.encoder import CompactEncoder, OutputMode, ResponsesEncoder
from tailrace.apis.responses.state import TurnState
from tailrace.apis.responses.writer import ResponsesWriter
from tailrace.apis.serialization import decode_json, decode_unknown_fields, encode_json, encode_openai_error
from tailrace.apis.writer_utils import JsonObject
from tailrace.backends.generation_state import GenerationState, PromptMeasurement
from tailrace.backends.protocol import Backend, Generation, Observer, SupportsGenerate
from tailrace.backends.request import Request
from tailrace.backends.usage import Usage
from tailrace.errors import ReplyError
from tailrace.parsing.events import Event, Finish

_MAX_INLINE_ITEMS = 100  # a longer history is converted on a thread


class ResponsesHandler(RequestHandler):
    def __init__(self, body: bytes, context: HandlerContext) -> None:
        self._api_request = api_request = decode_json(body, reader.ResponsesRequest)
        self._unknown_fields = decode_unknown_fields(body, type(api_request))
        self._state = TurnState(api_request, context)
        self._leading_items: list[JsonObject] = []  # the output items that precede the model's
        self.is_streaming = bool(api_request.stream or context.connection)
        if not self._state.refers_to_stored_items:
            self._read_request()

    async def load_history(self) -> None:
        if self._state.refers_to_stored_items:
            await self._state.load_items()
            if len(self._state.history.items) + len(self._state.input_items) > _MAX_INLINE_ITEMS:
                await asyncio.to_thread(self._read_request)
            else:
                self._read_request()

    async def prepare_generation(self, backend: Backend, generator: SupportsGenerate) -> SupportsGenerate:
        if self._api_request.generate is False:
            return _EmptyGeneration(self.request)
        if self._api_request.context_management and self._mode is OutputMode.REPLY:
            threshold = self._api_request.get_compact_threshold(backend.context_length)
            if (await backend.count_tokens(self.request)).token_count > threshold:
                self._leading_items = [await generate_compaction_item(backend, self.request)]
                notices = self.request.notices
                await asyncio.to_thread(self._read_request)
                self.request = replace(self.request, notices=notices)
        return generator

    def create_encoder(self, backend: Backend) -> ResponseEncoder:
        options = self._api_request.get_token_options()
        token_writer = ResponsesTokenWriter(options) if self.request.needs_token_log else None
        writer = ResponsesWriter(
            backend.dialect,
            model=get_response_model_name(backend, self.request),
            echo=self._echo,
            earlier_calls=count_earlier_calls(self.request),
            logprobs=token_writer.build_text_logprobs if token_writer else None,
        )
        return ResponsesEncoder(writer, token_writer, self._state, self._mode, self._leading_items)

    @staticmethod
    def encode_error(error: ReplyError) -> bytes:
        if error.param == "messages":  # the lower layers' name for the history
            error.param = "input"
        return encode_openai_error(error)

    def _read_request(self) -> None:
        """Convert the history and the input to `request`."""
        history_items, input_items = self._state.history.items, self._state.input_items
        api_request = structs.replace(self._api_request, input=[*history_items, *input_items, *self._leading_items])
        first_index = -len(history_items)  # errors name the client's items by their own indexes
        tool_registry = reader.build_tool_registry(api_request, first_index)
        request = attach_unknown_fields(
            reader.read_request(api_request, tool_registry, first_index), self._unknown_fields
        )
        self._echo = reader.build_echo_fields(api_request, tool_registry, request)
        if api_request.generate is False:
            self._mode, self.request = OutputMode.NONE, replace(request, wants_ids=False, logprobs=None)
        elif self._is_compaction_request():
            self._mode, self.request = OutputMode.SUMMARY, build_summary_request(request)
        elif reader.is_prewarm_request(request):  # an engine must generate to cache a prompt
            self._mode, self.request = OutputMode.NONE, replace(request, max_tokens=1)
        else:
            self._mode, self.request = OutputMode.REPLY, request

    def _is_compaction_request(self) -> bool:
        return any(item.get("type") == "compaction_trigger" for item in self._state.input_items[-1:])


class InputTokensHandler(ResponsesHandler, TokenCountHandler):
    def encode_token_count(self, measurement: PromptMeasurement) -> bytes:
        fields = {"object": "response.input_tokens", "input_tokens": measurement.token_count}
        return encode_json(fields | build_estimate_notice(measurement))


class CompactHandler(ResponsesHandler):
    def __init__(self, body: bytes, context: HandlerContext) -> None:
        super().__init__(body, context)
        reject_fields(
            ("model", not self._api_request.model, "this field is required"),
            ("stream", self.is_streaming, "to stream, end the input of /v1/responses with a compaction_trigger item"),
            ("generate", self._api_request.generate is False, "a summary must be generated"),
        )

    def create_encoder(self, backend: Backend) -> ResponseEncoder:
        writer = ResponsesWriter(backend.dialect, model=backend.name, echo=self._echo)
        return CompactEncoder(writer, None, self._state, OutputMode.SUMMARY, ())

    def _is_compaction_request(self) -> bool:
        return True


class _EmptyGeneration:
    """Finishes without running the model. With `generate: false`, codex sends the input of its next turn early."""

    def __init__(self, request: Request) -> None:
        self.state = GenerationState(Usage(0))
        self.first_token_at: float | None = None
        self._events: list[Event] = [*request.notices, Finish("stop")]

    @asynccontextmanager
    async def generate(self, request: Request, observer: Observer | None = None) -> AsyncIterator[Generation]:
        yield self

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        yield self._events
