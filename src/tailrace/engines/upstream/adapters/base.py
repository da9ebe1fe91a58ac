"""The base adapter, for the OpenAI completions route. Each type of upstream overrides its differences."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta, Struct
from msgspec.json import Decoder
from tokenizers import Tokenizer

from tailrace.engines.protocol import Capabilities, Job, Logprob, Sampling
from tailrace.engines.upstream.errors import UpstreamResponseError
from tailrace.engines.upstream.model_list import ModelListEntry, ModelListResponse
from tailrace.engines.upstream.sync_client import SyncClient

_TOKEN_ID_PATTERN = re.compile(r"token_id:(\d{1,9})")


class UpstreamLogprobs(Struct):
    tokens: list[str | None] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float | None] | None] = []

    def convert_to_logprobs(
        self, ids: Sequence[int], top_count: int, lookup_bytes: Callable[[int], bytes] | None
    ) -> Iterator[Logprob]:
        """Yield a `Logprob` per token. A string cannot hold a partial character, so bytes come from ids if possible."""

        def build_logprob(
            name: str, id: int | None, value: float | None, top_logprobs: Sequence[Logprob] = ()
        ) -> Logprob:
            if id is None and (match := _TOKEN_ID_PATTERN.fullmatch(name)):
                id = int(match[1])
            return Logprob(
                id, lookup_bytes(id) if lookup_bytes and id is not None else name.encode(), value, top_logprobs
            )

        for index, (name, value) in enumerate(zip(self.tokens, self.token_logprobs, strict=False)):
            top = (self.top_logprobs[index] if index < len(self.top_logprobs) else None) or {}
            ranked = [(other_name, logprob) for other_name, logprob in top.items() if logprob is not None]
            ranked.sort(key=lambda pair: -pair[1])  # vLLM lists the sampled token first, regardless of rank
            top_logprobs = [build_logprob(other_name, None, logprob) for other_name, logprob in ranked[:top_count]]
            yield build_logprob(name or "", ids[index] if index < len(ids) else None, value, top_logprobs)


JsonBody = dict[str, Any]
# One decoded stream event: new text, finish reason, tokens generated so far, cached prompt tokens, and new token ids.
# The two counts are not validated. It is a plain tuple because one is created per token.
type StreamUpdate = tuple[str, str | None, Any, Any, Sequence[int] | None]

PROBE_TEXT = "High tide at Oban"  # its token ids fingerprint a tokenizer

COMPLETIONS_CAPABILITIES = Capabilities(notation=None, limits_context=True)  # of the standard route
ADDED_TOKEN_PATTERN = re.compile(r"<\S+>|\[\S+\]")  # the typical form of an added token
_MIN_TOP_P = 1e-6  # keeps only the top token, like 0, which some servers reject


@dataclass(frozen=True, slots=True)
class UpstreamConfig:
    """Upstream settings that are resolved at startup and apply to every job."""

    context_length: int
    end_tokens: Mapping[str, int]  # the dialect's and the model's single-token ones, with their ids
    markers: Sequence[str] = ()  # the tokens that must survive decoding
    added_bos: str = ""  # what the upstream prepends to a string prompt
    tokenizer: Tokenizer | None = None  # if we have the model's files
    probe_ids: list[int] | None = None  # the upstream's token ids for `PROBE_TEXT`
    is_single_job: bool = False  # it rejects concurrent jobs


class TokenUpdate(NamedTuple):
    """The token data of one stream event."""

    tokens: Sequence[Logprob]
    total_count: Any = None  # tokens generated so far; not validated


type BytesLookup = Callable[[int], bytes] | None  # None if we have no tokenizer


class UpstreamTemplate(Struct):
    chat_template: str
    bos_token: str | None = None
    eos_token: str | None = None


class UpstreamAdapter:
    kind: ClassVar[str]
    route: ClassVar[str] = "/v1/completions"
    supports_keep_alive: ClassVar[bool] = True
    emitted_end_tokens: ClassVar[tuple[str, ...]] = ()  # end tokens that it may emit as text despite stopping on them
    has_configurable_limit: ClassVar[bool] = False  # it applies only if a request has no limit, and is off by default
    needs_prefix_warmup: ClassVar[bool] = False  # to get a system prompt cached
    supports_echo: ClassVar[bool] = True  # if not, its completions route ignores `echo`
    has_properties: ClassVar[bool] = False  # llama-server's `/props`
    base_capabilities: ClassVar[Capabilities] = COMPLETIONS_CAPABILITIES  # common to all servers of this type

    def __init__(self, client: SyncClient, model_list: ModelListResponse, model: ModelListEntry) -> None:
        self.client = client
        self.model = model
        self.loras = self.find_loras(model_list)

    @property
    def public_name(self) -> str:
        """The model's name for clients. Behind llama-swap, it may differ from the name that its server uses."""
        address = self.client.address
        return address.model if address.swap_root else self.model.id

    # Called at startup.

    @classmethod
    def ensure_loaded(cls, client: SyncClient, model: ModelListEntry) -> ModelListEntry:
        """Return the model's entry once it is loaded. Raises `NotReadyError` until then."""
        return model

    def is_single_job(self) -> bool:
        """Return whether the server fails a concurrent job instead of queueing it."""
        return False

    def get_capabilities(self) -> Capabilities:
        """Return the capabilities of this server instance."""
        return replace(self.base_capabilities, name=self.kind, loras=tuple(self.loras))

    def find_loras(self, model_list: ModelListResponse) -> dict[str, JsonBody]:
        """Return the request fields that select each LoRA adapter, by name."""
        return {}

    def get_context_length(self, requested_length: int | None) -> int | None:
        """Return the maximum context length that the server can provide, or None if unknown."""
        return self.model.max_model_len or self.model.context_length

    def get_tokenizer_source(self) -> str | None:
        """Return the directory or Hub name that the server's tokenizer was loaded from."""
        return self.model.root

    def get_chat_template(self) -> UpstreamTemplate | None:
        return None

    def get_added_tokens(self) -> dict[str, bool]:
        """Return the added tokens, each mapped to whether it is a control token. Empty if they are not reported."""
        return {}

    def adds_bos(self) -> bool | None:
        """Return whether the server adds BOS to a string prompt. None means that it follows the tokenizer."""
        return None

    def find_stripped_markers(self, markers: Sequence[str]) -> list[str] | None:
        """Return the `markers` that the server strips from its output, or None if that is unknown."""
        return []

    def tokenize(self, text: str) -> list[int] | None:
        """Return the token ids of `text`, parsing control tokens and adding no special tokens."""
        response = self.client.fetch_optional("/tokenize", TokenizeResponse, self.build_tokenize_body(text))
        return response.tokens if response else None

    def build_tokenize_body(self, text: str) -> JsonBody:
        return {"model": self.model.id, "prompt": text, "add_special_tokens": False}

    # Called for each job.

    def get_token_bytes(self, token_ids: Sequence[int]) -> Sequence[bytes] | None:
        """Return the bytes of each token, or None if the server has no route for that. May block."""
        return None

    def recover_omitted_tokens(self, reported: Sequence[Logprob], count: int) -> Sequence[Logprob]:
        """Return all `count` tokens of an event that listed fewer, if they can be recovered. May block."""
        return reported

    def should_omit_limit(self, job: Job, config: UpstreamConfig) -> bool:
        """Return whether to send no token limit, so that the limit in the server's own configuration applies."""
        is_unlimited = not job.has_requested_limit and job.input.length + job.max_tokens >= config.context_length
        return self.has_configurable_limit and is_unlimited

    def build_body(self, job: Job, config: UpstreamConfig) -> JsonBody:
        """Return the request body for `job`. Stop strings are never sent."""
        body: JsonBody = {
            "model": self.model.id,
            "prompt": job.input.token_ids
            if self.base_capabilities.takes_ids
            else job.input.text.removeprefix(config.added_bos),
            "max_tokens": None if self.should_omit_limit(job, config) else job.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **build_sampling_fields(job.sampling),
            "priority": job.priority or None,
            "cache_salt": job.cache_salt or None,
            "return_token_ids": self.base_capabilities.gives_token_ids or None,
        }
        body = {
            name: value
            for name, value in body.items()
            if value is not None and name not in self.base_capabilities.unsupported
        }
        return (
            body
            | self.build_constraint_fields(job)
            | self.build_token_fields(job, config)
            | self.loras.get(job.lora, {})
        )

    def build_token_fields(self, job: Job, config: UpstreamConfig) -> JsonBody:
        """Return the request fields for token ids and logprobs. Some servers treat `logprobs=0` as disabled."""
        return {} if job.logprobs is None else {"logprobs": job.logprobs or 1}

    def build_constraint_fields(self, job: Job) -> JsonBody:
        """Return the request fields that constrain the output to the job's grammar or schema."""
        return {}

    def parse_event(self, payload: bytes) -> StreamUpdate:
        chunk = _decode_chunk(payload)
        if chunk.error or chunk.choices is None:
            raise UpstreamResponseError(payload)
        choice = chunk.choices[0] if chunk.choices else _EMPTY_CHOICE
        if (usage := chunk.usage) is None:
            return choice.text or "", choice.finish_reason, None, None, choice.token_ids
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
        return choice.text or "", choice.finish_reason, usage.completion_tokens, cached, choice.token_ids

    def parse_timings(self, payload: bytes) -> JsonBody | None:
        """Return llama-server's `timings` from the last event, which `parse_event` has accepted."""
        return None

    def parse_token_update(self, payload: bytes, top_count: int, lookup_bytes: BytesLookup) -> TokenUpdate:
        for choice in _decode_logprobs(payload).choices or ():
            if choice.logprobs:
                return TokenUpdate(
                    list(choice.logprobs.convert_to_logprobs(choice.token_ids or (), top_count, lookup_bytes))
                )
        return TokenUpdate([])


def build_sampling_fields(sampling: Sampling) -> JsonBody:
    """Return the sampling fields under vLLM's names. Unset ones are omitted, so the upstream's defaults apply."""
    fields = {
        "temperature": sampling.temperature,
        "top_p": None if sampling.top_p is None else max(sampling.top_p, _MIN_TOP_P),
        "top_k": sampling.top_k and max(sampling.top_k, 0),
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "seed": sampling.seed,
        "logit_bias": dict(sampling.logit_bias) or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


class TokenizeResponse(Struct):
    tokens: list[int]


class _CompletionChoice(Struct, gc=False):
    text: str | None = None
    finish_reason: str | None = None
    token_ids: list[Annotated[int, Meta(ge=0, lt=2**31)]] | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: Any = None


class _CompletionUsage(Struct, gc=False):
    completion_tokens: Any = None
    prompt_tokens_details: _PromptDetails | None = None


class _CompletionChunk(Struct, gc=False):
    choices: list[_CompletionChoice] | None = None
    usage: _CompletionUsage | None = None
    error: Any = None


class _ChoiceWithLogprobs(_CompletionChoice):
    logprobs: UpstreamLogprobs | None = None


class _ChunkWithLogprobs(Struct):
    choices: list[_ChoiceWithLogprobs] | None = None


_EMPTY_CHOICE = _CompletionChoice()
_decode_logprobs = Decoder(_ChunkWithLogprobs).decode
_decode_chunk = Decoder(_CompletionChunk).decode
