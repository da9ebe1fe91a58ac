"""Adapts mlx-lm's `BatchGenerator` to the `Batch` protocol.

Each row is inserted with a filled cache and one input token, so the generator never prefills. Our sampler runs in the
row's logits processor, and the row's mlx-lm sampler only returns the token that it selected.
"""

import sys
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import BatchGenerator

from tailrace.engines.batch_scheduler import TokenSelector

type Cache = list[Any]  # one for each layer

_MAX_PADDING_BYTES = 2**30  # bytes


class MlxBatch:
    def __init__(self, model: Any, sample_cache: Cache) -> None:
        """`sample_cache` is any cache that the model has filled. It gives the cache size per token."""
        self._model = model
        self._bytes_per_token = sum(map(_get_bytes_per_token, sample_cache))
        self.clear()

    def should_batch(self, lengths: Sequence[int]) -> bool:
        """Return whether padding every row to the longest takes at most `_MAX_PADDING_BYTES`."""
        return (lengths[-1] * len(lengths) - sum(lengths)) * self._bytes_per_token <= _MAX_PADDING_BYTES

    def add_row(self, select_token: TokenSelector, cache: Cache, token: int) -> None:
        def process_logits(_tokens: mx.array, logits: mx.array) -> mx.array:
            nonlocal token
            token = select_token(np.array(logits[0].astype(mx.float32)))
            return logits[:, :1]  # avoids the library's unused softmax over the vocabulary

        (self._uids[select_token],) = self._generator.insert(
            [[token]],
            caches=[cache],
            logits_processors=[[process_logits]],
            samplers=[lambda _: mx.array([token], mx.uint32)],
        )

    def run_step(self) -> None:
        self._generator.next()

    def remove_row(self, select_token: TokenSelector) -> Cache:
        uid = self._uids.pop(select_token)
        cache: Cache = self._generator.remove([uid], return_prompt_caches=True)[uid][0]
        mx.eval([layer.state for layer in cache])  # until evaluated, it references the whole batch
        mx.clear_cache()
        return cache

    def clear(self) -> None:
        self._uids: dict[TokenSelector, int] = {}
        self._generator = BatchGenerator(
            self._model,
            max_tokens=sys.maxsize,  # the decode loop ends each reply and limits the row count
            prefill_batch_size=sys.maxsize,
            stream=mx.default_stream(mx.default_device()),
        )


def _get_bytes_per_token(layer: Any) -> int:
    """Return the layer's cache size per token. A recurrent layer has no keys and does not grow, so it gives 0."""
    if hasattr(layer, "caches"):
        return sum(map(_get_bytes_per_token, layer.caches))
    return int(layer.nbytes // layer.keys.shape[2]) if getattr(layer, "keys", None) is not None else 0
