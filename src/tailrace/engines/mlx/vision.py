"""Image input for mlx-vlm models, one image at a time, appended to an existing KV cache.

mlx-vlm expects an image to arrive with its entire prompt, so two corrections are needed after a cached prefix:

- Gemma 4's larger models use bidirectional attention within an image, which mlx-vlm omits if the cache is not empty.
- Qwen-VL positions image tokens by row and column (M-RoPE), so an image takes fewer positions than tokens. The model
  stores that offset globally, for one conversation. We append a layer to each cache that stores each token's position
  delta. The sum of the deltas is the next position, however the cache was copied, trimmed or batched:

      token       A  B  <start>  2 x 2 of an image  <end>
      position    0  1  2        3  4  4  4         5        (the maximum of its three)
      delta       1  1  1        1  1  0  0         1

Other families may need corrections too, and would silently give wrong output, so vision is limited to `FAMILIES`.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_vlm.models.cache import KVCache, make_prompt_cache
from mlx_vlm.utils import get_model_and_args, load_config, load_model, load_processor

from tailrace.engines.mlx.batch import Cache
from tailrace.engines.mlx.model_runner import MlxModelRunner, materialize_weights
from tailrace.engines.multimodal import TOKEN_TYPE_INPUTS, ImageInputProcessor, ImageToken
from tailrace.errors import SetupError

FAMILIES = ("gemma3", "gemma4", "idefics3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")


class VisionModelRunner(MlxModelRunner):
    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(_MlxLmAdapter(model))
        self._image_processor = ImageInputProcessor(partial(_run_processor, processor), str(processor.image_token))
        self.capabilities = replace(self.capabilities, vision=self._image_processor)

    def _run_forward(self, cache: Cache | None, tokens: list[int]) -> tuple[Cache, mx.array]:
        if not isinstance(first := tokens[0], ImageToken):
            return super()._run_forward(cache, tokens)
        cache, inputs = cache or self._model.make_cache(), self._image_processor.get_model_inputs(first, len(tokens))
        return cache, self._model(inputs.pop("input_ids"), cache, **inputs)


class _MlxLmAdapter:
    """Gives an mlx-vlm model the mlx-lm call signature, so that `MlxModelRunner` and `MlxBatch` can run it."""

    def __init__(self, model: Any) -> None:
        self._embed = model.get_input_embeddings
        self._language_model = model.language_model
        self._has_mrope = hasattr(self._language_model, "get_rope_index")
        if model.config.model_type == "gemma4":
            _patch_bidirectional_mask(self._language_model.model)

    def make_cache(self) -> Cache:
        return [*make_prompt_cache(self._language_model), *([KVCache()] if self._has_mrope else [])]

    def __call__(self, ids: mx.array, cache: Cache, pixel_values: Any = None, **inputs: Any) -> mx.array:
        """Return the logits at each position, for one image or for any number of rows of text."""
        options = {name: inputs[name] for name in inputs.keys() & TOKEN_TYPE_INPUTS}
        if pixel_values is not None:
            features = self._embed(ids, pixel_values, **inputs).to_dict()
            options |= {name: value for name, value in features.items() if value is not None}
        if self._has_mrope:
            *cache, delta_cache = cache
            positions = options.get("position_ids", mx.arange(ids.shape[1]))
            options["position_ids"] = _offset_positions(delta_cache, mx.broadcast_to(positions, (3, *ids.shape)))
        logits: mx.array = self._language_model(ids, cache=cache, **options).logits
        return logits


def _offset_positions(delta_cache: Any, positions: mx.array) -> mx.array:
    """Return zero-based `positions` offset to follow those in the cache, and append their deltas to it."""
    ends = mx.cummax(positions.max(axis=0), axis=1) + 1
    deltas = (ends - mx.pad(ends[:, :-1], [(0, 0), (1, 0)]))[:, None, :, None].astype(mx.int32)
    all_deltas, _ = delta_cache.update_and_fetch(deltas, deltas)
    start: mx.array = all_deltas.sum(axis=(1, 2)) - ends[:, -1:]
    return positions + start


def _patch_bidirectional_mask(text_model: Any) -> None:
    """Patch the bidirectional mask overlay, which handles only square masks, to apply to the new tokens' block."""
    overlay = text_model._apply_blockwise_bidirectional_overlay

    def overlay_after_cache(mask: mx.array, types: mx.array) -> mx.array:
        cached_length = mask.shape[-1] - types.shape[1]
        return mx.concatenate([mask[None, None, :, :cached_length], overlay(mask[:, cached_length:], types)], axis=-1)

    text_model._apply_blockwise_bidirectional_overlay = overlay_after_cache


def _run_processor(processor: Any, **arguments: Any) -> Any:
    inputs = processor(**arguments)
    mx.eval(list(inputs.values()))  # on this thread, since the model's thread cannot
    return inputs


def load_vision_runner(model_directory: Path, device: str, dtype: str) -> VisionModelRunner:
    """Load a model with mlx-vlm, disabling the remote processor code that it runs by default. May raise any error."""
    config = load_config(model_directory)
    if (family := config.get("model_type")) not in FAMILIES:
        raise SetupError(f"its family, {family}, is not one of {', '.join(FAMILIES)}")
    get_model_and_args(config)  # registers the family's processor
    processor = load_processor(model_directory, add_detokenizer=False, trust_remote_code=False)
    load = partial(load_model, model_directory, lazy=True, trust_remote_code=False)
    return VisionModelRunner(materialize_weights(load, device, dtype), processor)
