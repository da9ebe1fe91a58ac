"""Supplies the ids and logprobs of a reply's last tokens if the token limit falls inside a UTF-8 character.

llama.cpp streams a token only when it completes a character, so it counts those tokens but never reports them. No text
of theirs was sent either, so they are sampled again without streaming, which does report ids. A sample is accepted
only if it is also an incomplete character, which gives the same distribution as the original sample had.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import convert

from tailrace.engines.gguf.server import FORCING_BIAS, SEED_MODULUS, LlamaServer
from tailrace.engines.llamacpp_tokens import LlamaLogprobEntry
from tailrace.engines.protocol import Logprob

_MAX_ATTEMPTS = 16
_LIKELY_RANK = 64  # a sampled token is nearly always among this many


def resample_partial_character(
    server: LlamaServer, body: Mapping[str, Any], context_ids: Sequence[int], token_count: int, top_count: int | None
) -> list[Logprob]:
    """Return `token_count` tokens that follow `context_ids` and complete no character, or [] if none were sampled.

    `body` has the request's sampling fields. `top_count` is the number of alternatives, or None for no logprobs.
    """
    fields = {"prompt": context_ids, "n_predict": token_count, "grammar": "", "n_probs": 1, "return_tokens": True}
    for attempt in range(_MAX_ATTEMPTS):
        seed = -1 if body["seed"] == -1 else (body["seed"] + attempt) % SEED_MODULUS
        result = server.complete({**body, **fields, "seed": seed, "return_progress": False})
        if len(ids := result["tokens"]) == token_count and not result.get("completion_probabilities"):
            return [
                Logprob(id, b"", None)
                if top_count is None
                else _score_token(server, [*context_ids, *ids[:index]], id, top_count)
                for index, id in enumerate(ids)
            ]
    return []


def _score_token(server: LlamaServer, context_ids: Sequence[int], token_id: int, top_count: int) -> Logprob:
    """Find `token_id` among the alternatives of a forced token that is a complete character, and so is reported."""
    body = {"prompt": context_ids, "n_predict": 1, "logit_bias": [[server.encode_plain("a")[-1], FORCING_BIAS]]}
    for count in (_LIKELY_RANK, server.vocabulary_size):
        (entry,) = server.complete({**body, "n_probs": count})["completion_probabilities"]
        ranked = convert(entry, LlamaLogprobEntry).convert_to_logprob(count).alternatives
        if token := next((token for token in ranked if token.token_id == token_id), None):
            return replace(token, alternatives=ranked[:top_count])
    return Logprob(token_id, b"", None)
