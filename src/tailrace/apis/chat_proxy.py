"""Proxies Chat Completions to a chat upstream, which validates the request and generates the response."""

from typing import Any

from msgspec import Struct

from tailrace.apis.protocol import HandlerContext, RequestHandler, ResponseEncoder
from tailrace.apis.serialization import (
    KEEP_ALIVE,
    convert_value,
    decode_json,
    encode_data_event,
    encode_json,
    encode_openai_error,
    encode_openai_error_event,
)
from tailrace.backends.generation_state import GenerationState
from tailrace.backends.protocol import Backend
from tailrace.backends.request import Request
from tailrace.errors import ReplyError
from tailrace.parsing.events import Event, Finish
from tailrace.prompts.conversation import Conversation
from tailrace.repair.aggregation import aggregate_chunks

# By default the upstream's reasoning field is unchanged. A field that `--reasoning-field` selects is added to it.
_REASONING_KEYS = {"reasoning": ("reasoning",), "both": ("reasoning_content", "reasoning")}


class _ModelField(Struct):
    model: str | None = None


class _ProxiedChatFields(_ModelField, kw_only=True):
    messages: list[Any]
    tools: list[Any] | None = None
    stream: bool | None = None


def read_model_name(body: bytes) -> str:
    return decode_json(body, _ModelField).model or ""


class ChatProxyHandler(RequestHandler):
    def __init__(self, body: bytes, context: HandlerContext) -> None:
        decoded_body = decode_json(body, dict[str, Any])
        fields = convert_value(decoded_body, _ProxiedChatFields, "")
        self.is_streaming = bool(fields.stream)
        self.request = Request(
            Conversation((), tuple(fields.tools or ())),
            model=fields.model or "",
            chat_body=decoded_body,
            reasoning_fields=_REASONING_KEYS.get(context.reasoning_field, ()),
        )

    def create_encoder(self, backend: Backend) -> ResponseEncoder:
        return _ChatProxyEncoder()

    @staticmethod
    def encode_error(error: ReplyError) -> bytes:
        return encode_openai_error(error)


class _ChatProxyEncoder(ResponseEncoder):
    def encode_events(self, events: list[Event], state: GenerationState) -> bytes:
        data = b"".join(map(encode_data_event, state.chat_chunks))
        state.chat_chunks.clear()
        return data + b"data: [DONE]\n\n" if events and isinstance(events[-1], Finish) else data

    def encode_keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def encode_stream_error(self, error: ReplyError) -> bytes:
        return encode_openai_error_event(error)

    def encode_response(self, events: list[Event], state: GenerationState) -> bytes:
        return encode_json(aggregate_chunks(state.chat_chunks))
