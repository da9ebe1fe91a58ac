"""Ollama. Only its native route accepts a raw prompt; its OpenAI route applies a template."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from msgspec import Struct, field
from msgspec.json import Decoder

from tailrace.engines.llamacpp_tokens import LlamaLogprobEntry
from tailrace.engines.protocol import Job
from tailrace.engines.sampling_extensions import OLLAMA_EXTENSIONS, get_extension_fields
from tailrace.engines.upstream.adapters.base import (
    COMPLETIONS_CAPABILITIES,
    BytesLookup,
    JsonBody,
    StreamUpdate,
    TokenUpdate,
    UpstreamAdapter,
    UpstreamConfig,
)
from tailrace.engines.upstream.errors import UpstreamResponseError
from tailrace.engines.upstream.sync_client import MODEL_LOAD_TIMEOUT

_CONTROL_TOKEN_TYPE = 3  # GGUF's type for a token that decodes to nothing
# llama.cpp, on which Ollama runs, emits Harmony's markers as text regardless of their token type.
_HARMONY_MARKERS = frozenset({"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"})
NO_TRUNCATION_FIELDS = {"truncate": False, "shift": False}  # otherwise it silently truncates a long prompt
_UNRENAMED_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "seed")
_OPTION_NAMES = {name: name for name in _UNRENAMED_OPTIONS} | {"repetition_penalty": "repeat_penalty"}


class _OllamaVocabulary(Struct):
    tokens: list[str] = field(name="tokenizer.ggml.tokens")
    types: list[int] = field(name="tokenizer.ggml.token_type")
    adds_bos: bool | None = field(name="tokenizer.ggml.add_bos_token", default=None)


class _ShowVocabularyResponse(Struct):
    model_info: _OllamaVocabulary


class _LoadedModel(Struct):
    name: str
    context_length: int | None = None


class _RunningModels(Struct):
    models: list[_LoadedModel]


class _GenerateEvent(Struct, gc=False):
    response: str = ""
    done: bool = False
    done_reason: str = ""
    eval_count: Any = None
    prompt_eval_cached_count: Any = None
    logprobs: list[LlamaLogprobEntry] | None = None
    error: Any = None


_decode_event = Decoder(_GenerateEvent).decode


class OllamaAdapter(UpstreamAdapter):
    kind = "ollama"
    has_configurable_limit = True  # the Modelfile's `num_predict`
    route = "/api/generate"
    supports_echo = False
    base_capabilities = replace(
        COMPLETIONS_CAPABILITIES,
        takes_ids=False,
        sampling_extensions=OLLAMA_EXTENSIONS,
        takes_schema=True,
        gives_logprobs=True,
        unsupported=frozenset({"logit_bias", "priority", "cache_salt"}),
    )

    def get_context_length(self, requested_length: int | None) -> int | None:
        """Return `requested_length` if set, since Ollama accepts any. Otherwise load the model and read its default."""
        if requested_length:
            return requested_length
        if self._get_loaded_context_length() is None:
            body = {"model": self.model.id, "stream": False, **NO_TRUNCATION_FIELDS}  # other settings cause a reload
            self.client.fetch_required(self.route, _GenerateEvent, body, timeout=MODEL_LOAD_TIMEOUT)
        return self._get_loaded_context_length()

    def adds_bos(self) -> bool | None:
        return self._vocabulary.adds_bos if self._vocabulary else None

    def find_stripped_markers(self, markers: Sequence[str]) -> list[str] | None:
        if (vocabulary := self._vocabulary) is None:
            return None
        types = dict(zip(vocabulary.tokens, vocabulary.types, strict=False))
        emitted_markers = (
            _HARMONY_MARKERS if "<|call|>" in types else _HARMONY_MARKERS - {"<|end|>"}
        )  # it ends turns in other families
        return [
            marker for marker in markers if types.get(marker) == _CONTROL_TOKEN_TYPE and marker not in emitted_markers
        ]

    def tokenize(self, text: str) -> None:
        return None

    def build_body(self, job: Job, config: UpstreamConfig) -> JsonBody:
        common = super().build_body(job, config)
        return {
            "model": self.model.id,
            "prompt": common["prompt"],
            "stream": True,
            "raw": True,
            "think": False,  # otherwise it removes reasoning from the text
            **NO_TRUNCATION_FIELDS,
            "options": {
                **{
                    ollama_name: common[standard_name]
                    for standard_name, ollama_name in _OPTION_NAMES.items()
                    if standard_name in common
                },
                **({"num_predict": common["max_tokens"]} if "max_tokens" in common else {}),
                **get_extension_fields(job),
                "num_ctx": config.context_length,
                "stop": [],  # overrides the Modelfile's
            },
            **self.build_constraint_fields(job),
            **self.build_token_fields(job, config),
        }

    def build_token_fields(self, job: Job, config: UpstreamConfig) -> JsonBody:
        return {} if job.logprobs is None else {"logprobs": True, "top_logprobs": job.logprobs}

    def build_constraint_fields(self, job: Job) -> JsonBody:
        return {} if job.json_schema is None else {"format": job.json_schema}

    def parse_event(self, payload: bytes) -> StreamUpdate:
        event = _decode_event(payload)
        if event.error:
            raise UpstreamResponseError(payload)
        finish_reason = event.done_reason if event.done else None
        return event.response, finish_reason, event.eval_count, event.prompt_eval_cached_count, None

    def parse_token_update(self, payload: bytes, top_count: int, lookup_bytes: BytesLookup) -> TokenUpdate:
        event = _decode_event(payload)
        return TokenUpdate(
            [entry.convert_to_logprob(top_count) for entry in event.logprobs or ()],
            None if event.logprobs else event.eval_count,
        )

    def _get_loaded_context_length(self) -> int | None:
        running = self.client.fetch_optional("/api/ps", _RunningModels) or _RunningModels([])
        return next((model.context_length for model in running.models if model.name == self.model.id), None)

    @cached_property
    def _vocabulary(self) -> _OllamaVocabulary | None:
        response = self.client.fetch_optional(
            "/api/show", _ShowVocabularyResponse, {"model": self.model.id, "verbose": True}
        )
        return response.model_info if response else None
