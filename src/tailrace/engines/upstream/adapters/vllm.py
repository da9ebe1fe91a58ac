"""vLLM, and routers in front of it."""

import json
from dataclasses import replace
from functools import cached_property

from msgspec import Struct

from tailrace.engines.protocol import Job
from tailrace.engines.sampling_extensions import VLLM_EXTENSIONS, build_vllm_extension_fields
from tailrace.engines.upstream.adapters.base import (
    ADDED_TOKEN_PATTERN,
    COMPLETIONS_CAPABILITIES,
    JsonBody,
    UpstreamAdapter,
    UpstreamConfig,
    UpstreamTemplate,
)
from tailrace.engines.upstream.model_list import ModelListResponse
from tailrace.engines.upstream.sync_client import HttpResponse


class _AddedTokens(Struct):
    added_tokens_decoder: dict[int, str]


def build_structured_outputs(grammar: str) -> JsonBody:
    """Wrap `grammar` in a structural tag, since some versions let no special token match a plain grammar."""
    tag = {"type": "structural_tag", "format": {"type": "grammar", "grammar": grammar}}
    return {"structural_tag": json.dumps(tag)}


class VllmAdapter(UpstreamAdapter):
    kind = "vllm"
    # It is sent GBNF because its default backend, xgrammar, supports too little of Lark.
    # With --reasoning-parser, which it does not report, it defers the grammar until the reasoning ends.
    base_capabilities = replace(
        COMPLETIONS_CAPABILITIES,
        notation="gbnf",
        sampling_extensions=VLLM_EXTENSIONS,
        grammar_waits_for_reasoning=True,
        takes_end_ids=True,
        gives_token_ids=True,
        gives_logprobs=True,
    )

    def find_loras(self, model_list: ModelListResponse) -> dict[str, JsonBody]:
        return {name: {"model": name} for name in model_list.get_lora_names(self.model)}

    def get_chat_template(self) -> UpstreamTemplate | None:
        return self._tokenizer_info.decode_json(UpstreamTemplate)

    def get_added_tokens(self) -> dict[str, bool]:
        """Return the added tokens. vLLM does not mark control tokens, so `ADDED_TOKEN_PATTERN` identifies them."""
        added = self._tokenizer_info.decode_json(_AddedTokens) or _AddedTokens({})
        return {token: bool(ADDED_TOKEN_PATTERN.fullmatch(token)) for token in added.added_tokens_decoder.values()}

    def build_body(self, job: Job, config: UpstreamConfig) -> JsonBody:
        return super().build_body(job, config) | {
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            **build_vllm_extension_fields(job, config.end_tokens.values()),
            # An event may have several tokens, and a reply that ends on a stop string never gets the final count.
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }

    def build_token_fields(self, job: Job, config: UpstreamConfig) -> JsonBody:
        """Also request logprob tokens as ids, so that the exact bytes of the alternatives can be looked up."""
        fields = super().build_token_fields(job, config)
        return fields and fields | {"return_tokens_as_token_ids": config.tokenizer is not None}

    def build_constraint_fields(self, job: Job) -> JsonBody:
        return {"structured_outputs": build_structured_outputs(job.grammar)} if job.grammar else {}

    @cached_property
    def _tokenizer_info(self) -> HttpResponse:
        return self.client.send_request("/tokenizer_info")  # requires --enable-tokenizer-info-endpoint
