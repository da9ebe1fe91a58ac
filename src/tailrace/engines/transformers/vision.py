"""Image input for transformers models, one image at a time, appended to an existing KV cache.

The model's processor converts a placeholder and an image to token ids and tensors. Models expect those for an entire
prompt, so two corrections are needed after a cached prefix:

- Gemma uses bidirectional attention within an image, located by token type ids indexed from the start of the prompt.
- Qwen-VL and GLM-V position image tokens by row and column (M-RoPE), so an image takes fewer positions than tokens, and
  all later positions are shifted. The model stores that shift globally, for one conversation. We store it in each
  cache, as `image_shifts`: the cache length after each image, and the shift from that point on.
"""

import logging
from functools import partial
from os.path import expanduser
from typing import Any

import torch
import transformers
from transformers import AutoConfig, Cache, PreTrainedModel

from tailrace.engines.multimodal import TOKEN_TYPE_INPUTS, ImageInputProcessor, ImageToken
from tailrace.errors import get_first_line

logger = logging.getLogger(__name__)


class TransformersVision:
    def __init__(self, model: PreTrainedModel, processor: Any) -> None:
        self._model = model
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        self.image_processor = ImageInputProcessor(
            partial(processor, return_tensors="pt"), str(getattr(processor, "image_token", ""))
        )

    def run_forward(self, cache: Cache | None, tokens: list[int], **options: Any) -> Any:
        """Run a forward pass over text tokens or the tokens of one image, and return the model's output."""
        cached_length = cache.get_seq_length() if cache is not None else 0
        first_position = cached_length + get_position_shift(cache)
        shifts = getattr(cache, "image_shifts", [])
        inputs = self._build_inputs(tokens)
        if self._rope_index and "image_grid_thw" in inputs:
            rope_inputs = {name: inputs[name] for name in ("input_ids", "mm_token_type_ids", "image_grid_thw")}
            positions, shift = self._rope_index(**rope_inputs)
            inputs["position_ids"] = positions + first_position
            shifts.append((cached_length + len(tokens), first_position - cached_length + int(shift)))
        elif self._rope_index:
            positions = torch.arange(len(tokens), device=self._model.device) + first_position
            inputs["position_ids"] = positions.expand(3, 1, -1)
        for name in inputs.keys() & TOKEN_TYPE_INPUTS:
            inputs[name] = torch.nn.functional.pad(inputs[name], (cached_length, 0))
        output = self._model(**inputs, cache=cache, **options)
        output.cache.image_shifts = shifts
        return output

    def _build_inputs(self, tokens: list[int]) -> dict[str, Any]:
        if not isinstance(first := tokens[0], ImageToken):
            return {"input_ids": torch.tensor([tokens], device=self._model.device)}
        return {
            name: _move_to_device(self._model, value)
            for name, value in self.image_processor.get_model_inputs(first, len(tokens)).items()
        }


def get_position_shift(cache: Any) -> int:
    """Return the next token's position offset due to images. Also drops the entries of images that were trimmed."""
    if not hasattr(cache, "image_shifts"):
        return 0
    cache.image_shifts = [(length, shift) for length, shift in cache.image_shifts if length <= cache.get_seq_length()]
    return int(cache.image_shifts[-1][1]) if cache.image_shifts else 0


def _move_to_device(model: PreTrainedModel, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(model.device, model.dtype if value.is_floating_point() else None)


def load_processor(model: str) -> Any | None:
    """Return the model's processor, or None if the model has no usable image support."""
    try:
        config = AutoConfig.from_pretrained(expanduser(model), trust_remote_code=False)
    except Exception:  # `load_weights` reports the error
        return None
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    try:
        processor_class = disable_video_processor(transformers.PROCESSOR_MAPPING[type(config)])
        unused = dict.fromkeys({"video_processor"}.intersection(processor_class.get_attributes()), False)
        processor = processor_class.from_pretrained(expanduser(model), trust_remote_code=False, **unused)
    except Exception as error:  # the exception type varies by processor
        logger.warning("Image input is disabled for %s: its processor did not load: %s", model, get_first_line(error))
        return None
    return processor if hasattr(processor, "image_processor") else None


def disable_video_processor(processor_class: Any) -> Any:
    """Return a subclass that accepts `video_processor=False`. A video processor would require torchvision."""
    return type(processor_class.__name__, (processor_class,), {"check_argument_for_proper_class": lambda *_: None})
