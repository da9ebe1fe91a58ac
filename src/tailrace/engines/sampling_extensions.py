"""The sampling fields that only some engines have, and their translation for each engine.

They travel in `Sampling.extensions` under the names that clients send. `apis/request_fields` declares their bounds.
"""

from collections.abc import Iterable
from typing import Any

from tailrace.engines.protocol import Job

LLAMACPP_EXTENSIONS = frozenset(
    {
        *("ignore_eos", "samplers", "min_keep", "repeat_last_n", "typical_p", "top_n_sigma"),
        *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("xtc_probability", "xtc_threshold", "dynatemp_range", "dynatemp_exponent"),
        *("mirostat", "mirostat_tau", "mirostat_eta", "adaptive_target", "adaptive_decay"),
    }
)
SGLANG_EXTENSIONS = frozenset({"ignore_eos", "min_tokens", "stop_token_ids"})
VLLM_EXTENSIONS = SGLANG_EXTENSIONS | {"bad_words", "allowed_token_ids"}
OLLAMA_EXTENSIONS = frozenset({"repeat_last_n"})

# These mask the end tokens, which are the only tokens that a completed grammar allows.
END_MASKING_EXTENSIONS = ("ignore_eos", "min_tokens")


def get_extension_fields(job: Job) -> dict[str, Any]:
    """Return the extensions of `job`, without those that conflict with a grammar that a retry has added."""
    excluded_names = END_MASKING_EXTENSIONS if job.grammar else ()
    return {name: value for name, value in job.sampling.extensions.items() if name not in excluded_names}


def build_vllm_extension_fields(job: Job, end_ids: Iterable[int]) -> dict[str, Any]:
    """Return the extensions and `stop_token_ids` for vLLM or SGLang.

    Their `ignore_eos` samples an end token and continues, but that token ends the turn for the parser. So it is sent as
    `min_tokens`, which masks the end tokens as llama.cpp's `ignore_eos` does.
    """
    fields = get_extension_fields(job)
    if fields.pop("ignore_eos", False):
        fields["min_tokens"] = job.max_tokens
    if "min_tokens" in fields:  # they reject a value above `max_tokens`
        fields["min_tokens"] = min(fields["min_tokens"], job.max_tokens)
    return fields | {"stop_token_ids": [*end_ids, *fields.get("stop_token_ids", ())]}
