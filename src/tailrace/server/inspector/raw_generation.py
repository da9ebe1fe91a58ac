"""`/inspector/ask`: streams the model's raw output. It is a regular API handler, with the same auth and limits."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, Struct

from tailrace.apis.protocol import HandlerContext, RequestHandler, ResponseEncoder
from tailrace.apis.serialization import (
    KEEP_ALIVE,
    decode_json,
    encode_data_event,
    encode_json,
    encode_openai_error,
    encode_openai_error_event,
)
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.protocol import AttemptResult, Backend
from tailrace.backends.request import Request
from tailrace.errors import ReplyError
from tailrace.parsing.events import EndReason, Event
from tailrace.prompts.conversation import Conversation, Message
from tailrace.server.inspector.report import parse_tools

MAX_TOKENS = 8192


class _RawGenerationRequest(Struct, forbid_unknown_fields=True):
    prompt: Annotated[str, Meta(min_length=1)]
    tools: Any = []  # in any format that `parse_tools` accepts
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = 512
    model: str = ""


@dataclass(slots=True)
class _RawOutputBuffer:
    """An observer that buffers the model's raw output until it is drained."""

    in_reasoning: bool = False  # whether the prompt ends inside reasoning
    end: EndReason | None = None
    _chunks: list[str] = field(default_factory=list)

    def drain_text(self) -> str:
        """Return and clear the buffered text."""
        chunks, self._chunks = self._chunks, []
        return "".join(chunks)

    def on_prompt(self, text: str, *, in_reasoning: bool) -> None:
        self.in_reasoning = in_reasoning

    def on_output(self, text: str, end: EndReason | None) -> None:
        self._chunks.append(text)
        self.end = end

    def on_parsed_calls(self, text: str) -> None:
        self._chunks.append(text)

    def on_attempt(self, result: AttemptResult) -> None:
        """Do nothing: the request allows no retries."""


class RawGenerationHandler(RequestHandler):
    def __init__(self, body: bytes, context: HandlerContext) -> None:
        fields = decode_json(body, _RawGenerationRequest)
        conversation = Conversation((Message("user", fields.prompt),), tuple(parse_tools(fields.tools)))
        self.request = Request(
            conversation, max_tokens=fields.max_tokens, model=fields.model, yields_every_step=True, max_retries=0
        )
        self.is_streaming = True

    def create_encoder(self, backend: Backend) -> ResponseEncoder:
        return _RawEncoder()

    @staticmethod
    def encode_error(error: ReplyError) -> bytes:
        return encode_openai_error(error)


class _RawEncoder(ResponseEncoder):
    """Sends raw text instead of events, because the page reparses it with different settings."""

    def __init__(self) -> None:
        self._buffer = _RawOutputBuffer()
        self.observer = self._buffer

    def encode_events(self, events: list[Event], state: GenerationState) -> bytes:
        return encode_data_event(self._build_delta())

    def encode_keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def encode_stream_error(self, error: ReplyError) -> bytes:
        return encode_data_event(self._build_delta()) + encode_openai_error_event(error)

    def encode_response(self, events: list[Event], state: GenerationState) -> bytes:
        return encode_json(self._build_delta())

    def _build_delta(self) -> dict[str, Any]:
        return {"text": self._buffer.drain_text(), "in_reasoning": self._buffer.in_reasoning, "end": self._buffer.end}
