"""Loads an mlx-lm model, and wraps it as a `ModelRunner` for the decode loop.

MLX streams are thread-local, so the model must be loaded and run on the same thread.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map_with_path
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from tailrace.engines.decode_loop import ACCELERATOR_PREFILL_CHUNK
from tailrace.engines.mlx import CAPABILITIES
from tailrace.engines.mlx.batch import Cache, MlxBatch
from tailrace.engines.sampler import Logits
from tailrace.errors import SetupError, get_first_line

WEIGHT_FILES = ("model*.safetensors", "*.json")

_CPU_PREFILL_CHUNK = 32  # MLX prefills only a few tokens per second on a CPU
_CLEAR_CACHE_INTERVAL = 256  # tokens; MLX retains the buffers that a growing cache has outgrown


class MlxModelRunner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._decode_step_count = 0
        cache, logits = self.compute_logits(None, 0)
        self.vocabulary_size = len(logits)
        on_cpu = mx.default_device() == mx.Device(mx.cpu)
        self.capabilities = replace(CAPABILITIES, device="cpu" if on_cpu else "gpu")
        self.prefill_chunk: int | None = _CPU_PREFILL_CHUNK if on_cpu else ACCELERATOR_PREFILL_CHUNK
        # Not `is_trimmable`, which is also true of a sliding-window cache until it is full.
        self.is_trimmable = all(type(layer).__name__ == "KVCache" for layer in cache)  # mlx-vlm has its own class

    def prefill_tokens(self, cache: Cache | None, tokens: list[int]) -> Cache:
        cache, _logits = self._run_forward(cache, tokens)  # lazy and never evaluated
        mx.eval([layer.state for layer in cache])
        mx.clear_cache()
        return cache

    def compute_logits(self, cache: Cache | None, token: int) -> tuple[Cache, Logits]:
        cache, logits = self._run_forward(cache, [token])
        logits = logits[0, -1].astype(mx.float32)
        mx.eval(logits, [layer.state for layer in cache])
        self._decode_step_count += 1
        if not self._decode_step_count % _CLEAR_CACHE_INTERVAL:
            mx.clear_cache()
        return cache, np.array(logits)

    def compute_all_logits(self, cache: Cache | None, tokens: list[int]) -> tuple[Cache, Logits]:
        cache, logits = self._run_forward(cache, tokens)
        logits = logits[0].astype(mx.float32)
        mx.eval(logits, [layer.state for layer in cache])
        return cache, np.array(logits)

    def copy_cache(self, cache: Cache, *, trim_count: int = 0) -> Cache:
        cache = deepcopy(cache)
        if trim_count:
            for layer in cache:
                layer.trim(trim_count)
        return cache

    def create_batch(self) -> MlxBatch:
        return MlxBatch(self._model, self.prefill_tokens(None, [0]))

    def get_cache_bytes(self, cache: Cache) -> int:
        return sum(layer.nbytes for layer in cache)

    def _run_forward(self, cache: Cache | None, tokens: list[int]) -> tuple[Cache, mx.array]:
        cache = cache or make_prompt_cache(self._model)
        return cache, self._model(mx.array([tokens]), cache=cache)


def load_weights(model_directory: Path, device: str, dtype: str) -> Any:
    """Load a model with mlx-lm, without running remote code. Raises `SetupError` on failure."""
    try:
        return materialize_weights(
            lambda: load_model(model_directory, lazy=True, trust_remote_code=False)[0], device, dtype
        )
    except Exception as error:  # the exception type varies by architecture
        raise SetupError(
            f"MLX cannot load {model_directory}: {get_first_line(error)}. Try --engine transformers"
        ) from error


def materialize_weights(load_lazily: Callable[[], Any], device: str, dtype: str) -> Any:
    _select_device(device)
    if dtype == "auto" and mx.default_device() == mx.Device(mx.cpu):
        dtype = "float32"  # most CPUs emulate bfloat16
    model = load_lazily()
    if dtype != "auto":
        _cast_weights(model, getattr(mx, dtype))
    mx.eval(model.parameters())
    return model


def _select_device(name: str) -> None:
    if name == "cpu":
        mx.set_default_device(mx.Device(mx.cpu))
    elif mx.metal.is_available():
        # Otherwise macOS pages out a large model's weights between tokens.
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))


def _cast_weights(model: Any, dtype: mx.Dtype) -> None:
    can_cast = getattr(model, "cast_predicate", lambda _: True)  # some recurrent weights must keep their precision

    def cast_weight(path: str, weight: mx.array) -> mx.array:
        return weight.astype(dtype) if can_cast(path) and mx.issubdtype(weight.dtype, mx.floating) else weight

    model.update(tree_map_with_path(cast_weight, model.parameters()))
