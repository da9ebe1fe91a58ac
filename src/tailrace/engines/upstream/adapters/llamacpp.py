"""llama.cpp's `llama-server`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any
from urllib.parse import urlencode

from msgspec import Struct
from msgspec.json import Decoder

from tailrace.engines.llamacpp_tokens import LlamaChunk, LlamaTokenizerClient, build_llama_token_fields
from tailrace.engines.protocol import Job, Logprob
from tailrace.engines.sampling_extensions import LLAMACPP_EXTENSIONS, get_extension_fields
from tailrace.engines.upstream.adapters.base import (
    ADDED_TOKEN_PATTERN,
    COMPLETIONS_CAPABILITIES,
    BytesLookup,
    JsonBody,
    TokenUpdate,
    UpstreamAdapter,
    UpstreamConfig,
    UpstreamTemplate,
)
from tailrace.engines.upstream.errors import UpstreamError
from tailrace.engines.upstream.model_list import ModelListEntry, ModelListResponse
from tailrace.engines.upstream.sync_client import HttpResponse, SyncClient

_RANDOM_SEED = 2**32 - 1  # seeds are 32 bits, and the maximum means "random"
_CONTROL_TOKEN_CANDIDATE = re.compile(r"(?=.*[<\[\]｜])(?=.*[\w|])\S{3,}")
_decode_tokens = Decoder(LlamaChunk).decode


class _SlotSettings(Struct):
    n_ctx: int


class _ServerProperties(Struct):
    default_generation_settings: _SlotSettings


class _FinalChunk(Struct):
    timings: Any = None


_decode_timings = Decoder(_FinalChunk).decode


class _Lora(Struct):
    id: int
    path: str


class _DetokenizeResponse(Struct):
    content: str


class _TokenPiece(Struct):
    piece: str | list[int]  # byte values, if they are not valid UTF-8


class _PiecesResponse(Struct):
    tokens: list[_TokenPiece]


class LlamaCppAdapter(UpstreamAdapter):
    kind = "llamacpp"
    supports_keep_alive = False  # a connection reused right after a stream often fails
    has_configurable_limit = True  # `--n-predict`
    needs_prefix_warmup = True
    supports_echo = False
    has_properties = True
    base_capabilities = replace(
        COMPLETIONS_CAPABILITIES,
        notation="gbnf",
        sampling_extensions=LLAMACPP_EXTENSIONS,
        unsupported=frozenset({"priority", "cache_salt"}),
        gives_token_ids=True,
        gives_logprobs=True,
    )

    @classmethod
    def ensure_loaded(cls, client: SyncClient, model: ModelListEntry) -> ModelListEntry:
        """Load the model. In router mode, the first query loads it, and only then is its vocabulary size listed."""
        if model.status is None or model.meta:
            return model
        response = client.raise_if_starting(client.send_request(add_model_query(model, "/props")))
        if response.status != 200:
            raise UpstreamError(f"the router did not load {model.id}: {client.describe_error(response)}")
        return client.fetch_required("/v1/models", ModelListResponse).select_model(model.id, None)

    def find_loras(self, model_list: ModelListResponse) -> dict[str, JsonBody]:
        loras = self.client.fetch_optional(add_model_query(self.model, "/lora-adapters"), list[_Lora]) or []
        # A Windows path takes either separator.
        return {PureWindowsPath(lora.path).stem: {"lora": [{"id": lora.id, "scale": 1.0}]} for lora in loras}

    def get_context_length(self, requested_length: int | None) -> int | None:
        properties = self._properties.decode_json(_ServerProperties)
        return properties.default_generation_settings.n_ctx if properties else None

    def get_chat_template(self) -> UpstreamTemplate | None:
        return self._properties.decode_json(UpstreamTemplate)

    def get_added_tokens(self) -> dict[str, bool]:
        """Infer the added tokens, which no route lists. A control token is one piece only with `parse_special`."""
        newline = self.tokenize("\n")
        if not (newline and self.model.meta):
            return {}
        ids = [token_id for id in range(self.model.meta.n_vocab) for token_id in (id, newline[-1])]
        vocabulary = self.client.fetch_required(
            "/detokenize", _DetokenizeResponse, {"model": self.model.id, "tokens": ids}
        ).content
        candidates = [token for token in vocabulary.split("\n") if _CONTROL_TOKEN_CANDIDATE.fullmatch(token)]
        text = "\n".join(candidates)
        control_tokens = self._tokenize_to_pieces(text, parse_special=True) - self._tokenize_to_pieces(
            text, parse_special=False
        )
        return {
            token: token in control_tokens
            for token in candidates
            if token in control_tokens or ADDED_TOKEN_PATTERN.fullmatch(token)
        }

    def build_tokenize_body(self, text: str) -> JsonBody:
        return {"model": self.model.id, "content": text, "add_special": False, "parse_special": True}

    def build_body(self, job: Job, config: UpstreamConfig) -> JsonBody:
        body = super().build_body(job, config) | get_extension_fields(job)
        del body["return_token_ids"]  # it has no such field
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
        body["preserved_tokens"] = [*config.markers, *config.end_tokens]
        if "seed" in body:
            body["seed"] %= _RANDOM_SEED
        return body

    def build_constraint_fields(self, job: Job) -> JsonBody:
        """Return the `grammar` field. `json_schema` is not used, because it silently ignores unsupported keywords."""
        return {"grammar": job.grammar} if job.grammar else {}

    def build_token_fields(self, job: Job, config: UpstreamConfig) -> JsonBody:
        return build_llama_token_fields(job)

    def parse_timings(self, payload: bytes) -> JsonBody | None:
        timings = _decode_timings(payload).timings
        return timings if isinstance(timings, dict) else None

    def parse_token_update(self, payload: bytes, top_count: int, lookup_bytes: BytesLookup) -> TokenUpdate:
        chunk = _decode_tokens(payload)
        return TokenUpdate(chunk.get_logprobs(top_count), chunk.timings and chunk.timings.predicted_n)

    @property
    def vocabulary(self) -> LlamaTokenizerClient:
        return LlamaTokenizerClient(self._post_json)

    def get_token_bytes(self, token_ids: Sequence[int]) -> Sequence[bytes]:
        return self.vocabulary.get_token_bytes(token_ids)

    def recover_omitted_tokens(self, reported: Sequence[Logprob], count: int) -> Sequence[Logprob]:
        return self.vocabulary.recover_omitted_tokens(reported, count)

    def _post_json(self, path: str, body: JsonBody) -> JsonBody:
        return self.client.fetch_required(path, dict[str, Any], {"model": self.model.id, **body})

    def _tokenize_to_pieces(self, text: str, *, parse_special: bool) -> set[str]:
        body = {"model": self.model.id, "content": text, "parse_special": parse_special, "with_pieces": True}
        tokens = self.client.fetch_required("/tokenize", _PiecesResponse, body).tokens
        return {token.piece for token in tokens if isinstance(token.piece, str)}

    @cached_property
    def _properties(self) -> HttpResponse:
        return self.client.send_request(add_model_query(self.model, "/props"))


def add_model_query(model: ModelListEntry, path: str) -> str:
    """Return `path` with the `model` query parameter, which router mode requires."""
    return f"{path}?{urlencode({'model': model.id})}"
