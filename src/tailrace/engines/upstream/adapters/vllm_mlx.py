"""vllm-mlx."""

from dataclasses import replace

from msgspec import Struct

from tailrace.engines.protocol import Job
from tailrace.engines.upstream.adapters.base import COMPLETIONS_CAPABILITIES, JsonBody, UpstreamAdapter, UpstreamConfig

_MAX_TOKENS = 32768  # its default --max-request-tokens; it does not report the actual limit
_PREFILL_TIMEOUT = 1800  # by default it aborts a prefill after 300 seconds


class _HealthResponse(Struct):
    engine_type: str


class VllmMlxAdapter(UpstreamAdapter):
    kind = "vllm-mlx"
    base_capabilities = replace(
        COMPLETIONS_CAPABILITIES,
        takes_ids=False,
        limits_context=False,
        unsupported=frozenset({"frequency_penalty", "logit_bias", "seed", "priority", "cache_salt"}),
    )

    def is_single_job(self) -> bool:
        """Return True for its default engine, and False for the `--continuous-batching` engine."""
        health = self.client.fetch_optional("/health", _HealthResponse)
        return health is None or health.engine_type != "batched"

    def get_tokenizer_source(self) -> str | None:
        return self.model.id  # the name that it was started with, unless overridden

    def tokenize(self, text: str) -> None:
        return None

    def build_body(self, job: Job, config: UpstreamConfig) -> JsonBody:
        return super().build_body(job, config) | {
            "max_tokens": min(job.max_tokens, _MAX_TOKENS),
            "timeout": _PREFILL_TIMEOUT,
        }
