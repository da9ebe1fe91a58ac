"""SGLang, and routers in front of it."""

from dataclasses import replace

from msgspec import Struct

from tailrace.engines.protocol import Job
from tailrace.engines.sampling_extensions import SGLANG_EXTENSIONS, build_vllm_extension_fields
from tailrace.engines.upstream.adapters.base import COMPLETIONS_CAPABILITIES, JsonBody, UpstreamAdapter, UpstreamConfig
from tailrace.engines.upstream.model_list import ModelListEntry, ModelListResponse
from tailrace.engines.upstream.sync_client import SyncClient

# With speculative decoding, it adds an unreported number of draft tokens to the length of every prompt.
_DRAFT_TOKEN_RESERVE = 128
# Its completions route fills these in when a request omits them, which overrides --preferred-sampling-params.
_DEFAULTED_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "sampling_seed",
)


class _SGLangModelInfo(Struct):
    tokenizer_path: str


class _SamplingInfo(Struct):
    preferred_sampling_params: JsonBody | None = None


class _SGLangServerInfo(Struct):
    max_req_input_len: int  # slightly under the smaller of the context length and the KV pool


class SGLangAdapter(UpstreamAdapter):
    kind = "sglang"
    emitted_end_tokens = ("<|call|>",)  # for its own Harmony parser
    base_capabilities = replace(
        COMPLETIONS_CAPABILITIES,
        notation="gbnf",
        sampling_extensions=SGLANG_EXTENSIONS,
        takes_end_ids=True,
        gives_token_ids=True,
        gives_logprobs=True,
    )

    def __init__(self, lookup: SyncClient, listing: ModelListResponse, model: ModelListEntry) -> None:
        super().__init__(lookup, listing, model)
        preferred = (
            lookup.fetch_optional("/model_info", _SamplingInfo) or _SamplingInfo()
        ).preferred_sampling_params or {}
        self._sampling_defaults = {
            name.removeprefix("sampling_"): preferred[name]
            for name in _DEFAULTED_FIELDS
            if preferred.get(name) is not None
        }

    def find_loras(self, model_list: ModelListResponse) -> dict[str, JsonBody]:
        return {name: {"lora_path": name} for name in model_list.get_lora_names(self.model)}

    def get_context_length(self, requested_length: int | None) -> int | None:
        info = self.client.fetch_optional("/server_info", _SGLangServerInfo) or self.client.fetch_optional(
            "/get_server_info", _SGLangServerInfo
        )
        reported_length = min(
            filter(None, (super().get_context_length(requested_length), info.max_req_input_len if info else None)),
            default=None,
        )
        return reported_length and max(reported_length - _DRAFT_TOKEN_RESERVE, reported_length // 2)

    def get_tokenizer_source(self) -> str | None:
        info = self.client.fetch_optional("/model_info", _SGLangModelInfo)
        return info.tokenizer_path if info else self.model.root

    def build_body(self, job: Job, config: UpstreamConfig) -> JsonBody:
        body = self._sampling_defaults | super().build_body(job, config)
        if body.get("top_k") == 0:
            body["top_k"] = -1  # it rejects 0
        return body | {
            "skip_special_tokens": False,
            **build_vllm_extension_fields(job, config.end_tokens.values()),
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }

    def build_constraint_fields(self, job: Job) -> JsonBody:
        return {"ebnf": job.grammar} if job.grammar else {}
