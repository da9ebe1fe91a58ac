"""Token sampling and logprob computation."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tailrace.engines.protocol import Logprob, Sampling

type Logits = NDArray[np.float32]

_MIN_TEMPERATURE = 1e-5  # dividing by a smaller temperature overflows
_BUCKET_SHIFT = 19  # weights in one bucket share the exponent and the top four mantissa bits


def compute_logprob(token: int, logits: Logits, top_count: int, lookup_bytes: Callable[[int], bytes]) -> Logprob:
    """Return the logprob of `token` and its top alternatives, before any penalty, temperature or grammar mask."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum(dtype=np.float64))
    count = min(top_count, len(logprobs))
    top_ids = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top_ids.sort(key=lambda id: (-logprobs[id], id))
    top_logprobs = [Logprob(id, lookup_bytes(id), float(logprobs[id])) for id in top_ids]
    return Logprob(token, lookup_bytes(token), float(logprobs[token]), top_logprobs)


class TokenSampler:
    """Samples one job's tokens on the CPU, so that a seed is reproducible across devices and tensor libraries.

    As in transformers and mlx-lm, decoding is greedy unless a temperature is set.
    """

    def __init__(self, sampling: Sampling, prompt_ids: list[int], vocabulary_size: int) -> None:
        self._sampling = sampling
        self._seen = np.zeros(vocabulary_size, dtype=bool)  # in the prompt or the reply
        self._seen[[id for id in prompt_ids if id >= 0]] = True  # negative ids are image tokens
        self._generated: set[int] = set()  # in the reply
        self._bias = np.zeros(vocabulary_size, np.float32)  # `logit_bias` minus presence and frequency penalties
        for token, bias in sampling.logit_bias.items():
            self._bias[token] = bias
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)

    def sample_token(self, logits: Logits) -> int:
        scores = self._apply_penalties(logits)
        temperature = self._sampling.temperature or 0
        token = int(scores.argmax()) if temperature < _MIN_TEMPERATURE else self._draw_token(scores, temperature)
        self._record_token(token)
        return token

    def _apply_penalties(self, scores: Logits) -> Logits:
        if (penalty := self._sampling.repetition_penalty or 1) != 1:
            penalized = np.where(scores > 0, scores / penalty, scores * penalty)
            scores = np.where(self._seen, penalized, scores)
        return scores + self._bias

    def _draw_token(self, scores: Logits, temperature: float) -> int:
        weights = np.exp((scores - scores.max()) / temperature)  # the maximum weight is 1
        tokens = np.flatnonzero(weights >= self._find_min_weight(weights))
        totals = weights[tokens].cumsum(dtype=np.float64)
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")])

    def _find_min_weight(self, weights: Logits) -> float:
        """Return the minimum weight to keep. Top-k, top-p and min-p are each a threshold, so they combine into one."""
        top_k, top_p, min_p = self._sampling.top_k or 0, self._sampling.top_p, self._sampling.min_p or 0
        if 0 < top_k < len(weights):
            weights = np.partition(weights, -top_k)[-top_k:]
        if top_p is not None and top_p < 1:
            return max(_find_top_p_threshold(weights, top_p), min_p)
        return max(float(weights.min()), min_p)

    def _record_token(self, token: int) -> None:
        self._seen[token] = True
        self._bias[token] -= self._sampling.frequency_penalty or 0
        if token not in self._generated:
            self._generated.add(token)
            self._bias[token] -= self._sampling.presence_penalty or 0


def _find_top_p_threshold(weights: Logits, top_p: float) -> float:
    """Return the weight at which the descending cumulative sum reaches `top_p` of the total, without a full sort.

    Positive floats sort in the same order as their bit patterns. So the leading bits assign the weights to buckets, the
    bucket sums identify the bucket with the threshold, and only that bucket is sorted.
    """
    total = weights.sum(dtype=np.float64)
    target_mass = top_p * total
    weights = weights[weights >= np.float32((total - target_mass) / len(weights) / 2)]  # the rest sum to too little
    buckets = (weights.max().view(np.int32) >> _BUCKET_SHIFT) - (
        weights.view(np.int32) >> _BUCKET_SHIFT
    )  # 0 is the largest
    cumulative_mass = np.bincount(buckets, weights).cumsum()
    bucket = int(cumulative_mass[:-1].searchsorted(target_mass))
    bucket_weights = np.sort(weights[buckets == bucket])[::-1]
    totals = bucket_weights.cumsum(dtype=np.float64) + (cumulative_mass[bucket - 1] if bucket else 0)
    return float(bucket_weights[totals[:-1].searchsorted(target_mass)])
