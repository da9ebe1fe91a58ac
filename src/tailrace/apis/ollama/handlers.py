"""The request handlers of Ollama's POST routes."""

import math
import time
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Raw, Struct

from tailrace.apis.handlers import count_earlier_calls, get_response_model_name
from tailrace.apis.ollama import reader
from tailrace.apis.ollama.encoder import OllamaEncoder, convert_to_nanoseconds, encode_ollama_error
from tailrace.apis.ollama.models import DEFAULT_TAG, build_model_description, resolve_default_tag
from tailrace.apis.protocol import HandlerContext, RequestHandler
from tailrace.apis.request_fields import report_not_applied
from tailrace.apis.request_limits import BoundedList
from tailrace.apis.serialization import decode_json, encode_json
from tailrace.apis.writer_utils import JsonObject, build_notices_field
from tailrace.backends.model_registry import ModelRegistry
from tailrace.backends.protocol import Backend
from tailrace.backends.request import Request
from tailrace.backends.served_model import ServedModel
from tailrace.backends.usage import Usage
from tailrace.errors import EngineError, ReplyError
from tailrace.prompts.conversation import Conversation

_EMBEDDINGS_ROUTE = "/v1/embeddings"


class OllamaHandler(RequestHandler):
    """The behavior that all routes share: `:latest` names, the error format, and requests that only load a model."""

    is_chat: ClassVar[bool] = True
    is_streaming = False
    has_input = True

    def resolve_model_name(self, registry: ModelRegistry) -> None:
        self._requested_name = self.request.model
        self.request = replace(self.request, model=resolve_default_tag(self.request.model, registry))

    async def respond_without_generation(self, served_model: ServedModel, usage: Usage) -> bytes | None:
        if self.has_input:
            return None
        return self.create_encoder(await served_model.get_backend()).encode_load_response(list(self.request.notices))

    def create_encoder(self, backend: Backend) -> OllamaEncoder:
        return OllamaEncoder(
            backend.dialect,
            model=self._restore_tag(get_response_model_name(backend, self.request)),
            earlier_calls=count_earlier_calls(self.request),
            is_chat=self.is_chat,
            has_logprobs=self.request.needs_token_log,
        )

    @staticmethod
    def encode_error(error: ReplyError) -> bytes:
        return encode_ollama_error(error)

    def _get_model_name(self, served_model: ServedModel) -> str:
        return self.request.model if served_model.accepts_model_name(self.request.model) else served_model.name

    def _restore_tag(self, name: str) -> str:
        """Return the client's spelling of `name`, if it differs only by `:latest`."""
        is_same_name = self._requested_name.removesuffix(DEFAULT_TAG) == name.removesuffix(DEFAULT_TAG)
        return self._requested_name if is_same_name else name


class OllamaChatHandler(OllamaHandler):
    def __init__(self, body: bytes, context: HandlerContext) -> None:
        api_request = decode_json(body, reader.OllamaChatRequest)
        self.request = reader.read_chat_request(api_request)
        self.is_streaming = api_request.stream is not False
        self.has_input = bool(api_request.messages)


class OllamaGenerateHandler(OllamaHandler):
    is_chat = False

    def __init__(self, body: bytes, context: HandlerContext) -> None:
        api_request = decode_json(body, reader.OllamaGenerateRequest)
        self.request = reader.read_generate_request(api_request)
        self.is_streaming = api_request.stream is not False
        self.has_input = bool(api_request.prompt or api_request.images)


class _ShowRequest(Struct):
    model: str | None = None
    name: str | None = None  # the earlier name of `model`


class OllamaShowHandler(OllamaHandler):
    def __init__(self, body: bytes, context: HandlerContext) -> None:
        api_request = decode_json(body, _ShowRequest)
        self.request = Request(Conversation(()), model=api_request.model or api_request.name or "")

    async def respond_without_generation(self, served_model: ServedModel, usage: Usage) -> bytes:
        if served_model.supports_chat:
            await served_model.get_backend()
        return encode_json(build_model_description(self._get_model_name(served_model), served_model))


class _EmbedRequest(Struct):
    model: str | None = None
    input: str | BoundedList[str] | None = None
    prompt: str | None = None  # the input of `/api/embeddings`
    dimensions: Annotated[int, Meta(ge=0)] | None = None
    options: dict[str, Any] | None = None
    keep_alive: Any = None
    truncate: bool | None = None


class _Embedding(Struct):
    embedding: list[float]
    index: int = 0


class _EmbeddingUsage(Struct):
    prompt_tokens: int = 0


class _EmbeddingList(Struct):
    data: list[_Embedding]
    usage: _EmbeddingUsage | None = None


class OllamaEmbedHandler(OllamaHandler):
    """Translates `/api/embed` to the engine's `/v1/embeddings`."""

    def __init__(self, body: bytes, context: HandlerContext) -> None:
        api_request = decode_json(body, _EmbedRequest)
        texts = self._get_input(api_request) or []
        self._texts = [texts] if isinstance(texts, str) else texts
        self._dimensions = api_request.dimensions or None
        ignored_fields = {"keep_alive": api_request.keep_alive, "truncate": api_request.truncate or None}
        notices = (*report_not_applied(ignored_fields), *reader.report_options(api_request.options))
        self.request = Request(Conversation(()), model=api_request.model or "", notices=notices)

    async def respond_without_generation(self, served_model: ServedModel, usage: Usage) -> bytes:
        started_at, name = time.monotonic(), self._get_model_name(served_model)
        response = await self._fetch_embeddings(served_model, name) if self._texts else _EmbeddingList([])
        usage.prompt_tokens = response.usage.prompt_tokens if response.usage else 0
        vectors = [entry.embedding for entry in sorted(response.data, key=lambda entry: entry.index)]
        fields = {
            "model": self._restore_tag(name),
            "total_duration": convert_to_nanoseconds(time.monotonic() - started_at),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
        }
        return encode_json(fields | self._build_vectors_field(vectors) | build_notices_field(self.request.notices))

    def _get_input(self, api_request: _EmbedRequest) -> str | list[str] | None:
        return api_request.input

    def _build_vectors_field(self, vectors: list[list[float]]) -> JsonObject:
        return {"embeddings": vectors}

    async def _fetch_embeddings(self, served_model: ServedModel, name: str) -> _EmbeddingList:
        values = {"model": name, "input": self._texts}
        fields = {field_name: Raw(encode_json(value)) for field_name, value in values.items()}
        pass_through = served_model.pass_through
        if not (pass_through and pass_through.should_proxy(_EMBEDDINGS_ROUTE, fields)):
            raise served_model.build_unsupported_route_error(_EMBEDDINGS_ROUTE)
        async with pass_through.proxy_request(_EMBEDDINGS_ROUTE, name, fields) as engine_response:
            body = b"".join([chunk async for chunk in engine_response.chunks])
        try:
            response = msgspec.json.decode(body, type=_EmbeddingList)
        except msgspec.DecodeError as error:
            raise EngineError(f"the engine's embeddings response is invalid: {error}") from error
        if len(response.data) != len(self._texts):
            raise EngineError(f"the engine returned {len(response.data)} embeddings for {len(self._texts)} inputs")
        if self._dimensions:
            for entry in response.data:
                entry.embedding = _truncate_vector(entry.embedding, self._dimensions)
        return response


class OllamaLegacyEmbedHandler(OllamaEmbedHandler):
    """`/api/embeddings`, which embeds one `prompt`."""

    def _get_input(self, api_request: _EmbedRequest) -> str | None:
        return api_request.prompt

    def _build_vectors_field(self, vectors: list[list[float]]) -> JsonObject:
        return {"embedding": vectors[0] if vectors else []}


def _truncate_vector(vector: list[float], dimensions: int) -> list[float]:
    """Truncate and normalize, as Ollama does. Some engines ignore or reject `dimensions`, so it is not forwarded."""
    norm = math.hypot(*vector[:dimensions]) or 1.0
    return [value / norm for value in vector[:dimensions]]
