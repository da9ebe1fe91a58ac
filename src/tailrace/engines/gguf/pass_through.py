"""The non-chat routes of the in-process llama.cpp server.

llama.cpp shares our memory, has no input limits, and answers most invalid input with status 500. So a request is
validated first, and only its known fields are forwarded.
"""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tailrace.engines.gguf.infill import InfillRoute
from tailrace.engines.gguf.server import LlamaServer
from tailrace.engines.pass_through import PassThroughResponse, RawFields, decode_fields
from tailrace.engines.upstream.pass_through import UpstreamPassThrough
from tailrace.engines.upstream.sync_client import UpstreamAddress
from tailrace.errors import RequestError

_MAX_INPUTS = 2048  # OpenAI's limit for embeddings
_MAX_TOTAL_LENGTH = 2**23  # of all inputs, in characters or token ids
_MIN_INPUT_LENGTH_LIMIT = 2**19  # of one input, whose tokenization takes far more memory than its text
_CHARACTERS_PER_TOKEN = 4

type _Input = str | list[str | int]
type _Documents = Annotated[list[str], Meta(max_length=_MAX_INPUTS)]


class _TokenizeRequest(Struct):
    content: _Input = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _DetokenizeRequest(Struct):
    tokens: list[int] = []


class _EmbeddingRequest(Struct, omit_defaults=True):
    input: str | list[str | int | list[str | int]] | None = None
    content: str | list[str | int | list[str | int]] | None = None  # selects llama.cpp's own response format
    encoding_format: Literal["float", "base64"] | None = None
    embd_normalize: Annotated[int, Meta(ge=-1, le=1024)] | None = None
    dimensions: int | None = None


class _RerankRequest(Struct, omit_defaults=True):
    query: str
    documents: _Documents | None = None
    texts: _Documents | None = None  # selects the format of Text Embeddings Inference
    top_n: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    return_text: bool | None = None
    return_documents: bool | None = None


class GgufPassThrough(UpstreamPassThrough):
    """Serves the tokenizer routes and `route`."""

    def __init__(self, server: LlamaServer, route: str) -> None:
        address = UpstreamAddress(f"http://{server.address}", server.key)
        super().__init__(address, {}, routes=(route, "/tokenize", "/detokenize"))
        self._server = server
        self._max_input_length = max(_MIN_INPUT_LENGTH_LIMIT, _CHARACTERS_PER_TOKEN * server.context_length)

    @asynccontextmanager
    async def proxy_request(self, route: str, name: str, fields: RawFields) -> AsyncIterator[PassThroughResponse]:
        validated_fields = msgspec.to_builtins(self._read_request(route, fields))
        async with super().proxy_request(route, name, validated_fields) as response:
            yield response

    def build_body(self, name: str, fields: RawFields) -> dict[str, Any]:
        return {**fields, "model": name}  # otherwise the response has the file's path

    def _read_request(self, route: str, fields: RawFields) -> Struct:
        if route == "/tokenize":
            tokenize_request = decode_fields(fields, _TokenizeRequest)
            self._validate_inputs([tokenize_request.content], "content")
            return tokenize_request
        if route == "/detokenize":
            detokenize_request = decode_fields(fields, _DetokenizeRequest)
            self._validate_inputs([detokenize_request.tokens], "tokens")
            return detokenize_request
        if route == "/v1/rerank":
            rerank_request = decode_fields(fields, _RerankRequest)
            documents = rerank_request.documents or rerank_request.texts or []
            self._validate_inputs(([rerank_request.query, document] for document in documents), "documents")
            return rerank_request
        return self._read_embedding_request(fields)

    def _read_embedding_request(self, fields: RawFields) -> _EmbeddingRequest:
        request = decode_fields(fields, _EmbeddingRequest)
        if request.dimensions not in (None, size := self._server.embedding_size):
            raise RequestError(f"dimensions: this model's embeddings have {size} dimensions", param="dimensions")
        value: Any = request.content if request.input is None else request.input
        is_batch = isinstance(value, list) and not any(isinstance(item, int) for item in value)
        if is_batch and len(value) > _MAX_INPUTS:
            raise RequestError(f"input: a request may have at most {_MAX_INPUTS:,} inputs", param="input")
        self._validate_inputs(value if is_batch else [value or ""], "input")
        return request

    def _validate_inputs(self, inputs: Iterable[str | Sequence[object]], param: str) -> None:
        """Check the length of each input and of their total, and the range of each token id."""
        total_length, size = 0, self._server.vocabulary_size
        for value in inputs:
            length = 0
            for item in [value] if isinstance(value, str) else value:
                if not isinstance(item, str) and not (isinstance(item, int) and 0 <= item < size):
                    raise RequestError(
                        f"{param}: token id {item!s:.20} is not in the range 0 to {size - 1}", param=param
                    )
                length += len(item) if isinstance(item, str) else 1
            total_length += length
            if length > self._max_input_length or total_length > _MAX_TOTAL_LENGTH:
                limits = f"{self._max_input_length:,} characters in one input, and {_MAX_TOTAL_LENGTH:,} in a request"
                raise RequestError(f"{param}: the limits are {limits}", param=param)


class InfillPassThrough(GgufPassThrough):
    """The routes of a text generation model."""

    def __init__(self, server: LlamaServer, infill: InfillRoute) -> None:
        super().__init__(server, "/infill")
        self._infill = infill

    @asynccontextmanager
    async def proxy_request(self, route: str, name: str, fields: RawFields) -> AsyncIterator[PassThroughResponse]:
        async with (
            self._infill.handle_request(name, fields)
            if route == "/infill"
            else super().proxy_request(route, name, fields)
        ) as response:
            yield response


class EmbeddingPassThrough(GgufPassThrough):
    """The routes of an embedding or reranking model. It is the only user of that model's server, so it closes it."""

    def __init__(self, server: LlamaServer, *, is_reranker: bool) -> None:
        super().__init__(server, "/v1/rerank" if is_reranker else "/v1/embeddings")

    async def aclose(self) -> None:
        await super().aclose()
        self._server.close()
