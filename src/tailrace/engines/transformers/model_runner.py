"""Loads a transformers model onto a device, and wraps it as a `ModelRunner` for the decode loop."""

from copy import deepcopy
from dataclasses import replace
from os.path import expanduser

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Cache,
    DynamicLayer,
    PreTrainedModel,
)

from tailrace.engines.batch_scheduler import Batch
from tailrace.engines.decode_loop import ACCELERATOR_PREFILL_CHUNK, CPU_PREFILL_CHUNK
from tailrace.engines.sampler import Logits
from tailrace.engines.transformers import CAPABILITIES
from tailrace.engines.transformers.batch import TransformersBatch
from tailrace.engines.transformers.vision import TransformersVision
from tailrace.errors import SetupError, get_first_line


class TransformersModelRunner:
    def __init__(self, model: PreTrainedModel, processor: object = None) -> None:
        """Wrap `model`. Image input is enabled only if `processor` is given."""
        self._model = model
        self._vision = TransformersVision(model, processor) if processor else None
        cache, logits = self._run_forward(None, [0, 1])
        self.vocabulary_size = len(logits)
        chunk = CPU_PREFILL_CHUNK if model.device.type == "cpu" else ACCELERATOR_PREFILL_CHUNK
        self.prefill_chunk = chunk if self._supports_chunked_prefill(cache) else None
        vision = self._vision.image_processor if self._vision and self.prefill_chunk else None  # each image is a chunk
        self.capabilities = replace(CAPABILITIES, device=_describe_devices(model), vision=vision)
        # Only full attention stores every token. Its subclasses slide, compress or add recurrent state.
        layers = getattr(cache, "layers", None)
        self.is_trimmable = layers is not None and all(type(layer) is DynamicLayer for layer in layers)

    def prefill_tokens(self, cache: Cache | None, tokens: list[int]) -> Cache:
        return self._run_forward(cache, tokens)[0]

    def compute_logits(self, cache: Cache | None, token: int) -> tuple[Cache, Logits]:
        cache, logits = self._run_forward(cache, [token])
        return cache, logits.to("cpu", torch.float32).numpy()

    @torch.inference_mode()
    def compute_all_logits(self, cache: Cache | None, tokens: list[int]) -> tuple[Cache, Logits]:
        output = self._model(input_ids=torch.tensor([tokens], device=self._model.device), cache=cache, use_cache=True)
        return output.cache, output.logits[0].to("cpu", torch.float32).numpy()

    @torch.inference_mode()
    def copy_cache(self, cache: Cache, *, trim_count: int = 0) -> Cache:
        cache = deepcopy(cache)
        if trim_count:
            cache.crop(-trim_count)
        return cache

    def create_batch(self) -> Batch[Cache]:
        return TransformersBatch(self._model, self.prefill_tokens(None, [0]))

    def get_cache_bytes(self, cache: Cache) -> int:
        return _count_tensor_bytes(cache)

    @torch.inference_mode()
    def _run_forward(self, cache: Cache | None, tokens: list[int]) -> tuple[Cache, torch.Tensor]:
        if self._vision:
            output = self._vision.run_forward(cache, tokens, use_cache=True, logits_to_keep=1)
        else:
            ids = torch.tensor([tokens], device=self._model.device)
            output = self._model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
        return output.cache, output.logits[0, -1]

    @torch.inference_mode()
    def _supports_chunked_prefill(self, cache: Cache) -> bool:
        """Probe for recurrent layers (Mamba 1, Jamba) that silently reset their state on multi-token input."""
        intact, altered = self.copy_cache(cache), self.copy_cache(cache)
        layers = getattr(altered, "layers", ())
        states = [state for layer in layers for state in getattr(layer, "recurrent_states", {}).values()]
        states = [state.add_(1) for state in states if state is not None]
        return not states or not torch.equal(
            self._run_forward(intact, [2, 3])[1], self._run_forward(altered, [2, 3])[1]
        )


def _describe_devices(model: PreTrainedModel) -> str:
    devices = getattr(model, "hf_device_map", {"": model.device}).values()
    return ", ".join(
        dict.fromkeys(str(torch.device(device) if isinstance(device, int) else device) for device in devices)
    )


def _count_tensor_bytes(value: object) -> int:
    """Return the size of all tensors reachable from `value`. Attribute names vary by layer type."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    if isinstance(value, list | tuple):
        return sum(map(_count_tensor_bytes, value))
    if isinstance(value, dict):
        return sum(map(_count_tensor_bytes, value.values()))
    if hasattr(value, "__dict__") and not isinstance(value, type):
        return _count_tensor_bytes(vars(value))
    return 0


def load_weights(model: str, device: str, dtype: str, *, with_vision: bool = False) -> PreTrainedModel:
    """Load a model from a Hub name or a directory, without running remote code."""
    model = expanduser(model)
    target = _find_device(device)
    if dtype == "auto" and target.type == "cpu":
        dtype = "float32"  # most CPUs emulate bfloat16, several times slower
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        # Some chat models are published only with their vision tower.
        text_only = not with_vision and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        loader = AutoModelForCausalLM if text_only else AutoModelForImageTextToText
        loaded_model: PreTrainedModel = loader.from_pretrained(
            model, dtype=dtype, device_map=_build_device_map(device, target), trust_remote_code=False
        )
    except Exception as error:  # the Hub, safetensors, torch and transformers share no base class
        raise SetupError(f"cannot load the weights of {model}: {get_first_line(error)}") from error
    return loaded_model


def _build_device_map(requested_device: str, target: torch.device) -> str | dict[str, torch.device]:
    """Return the `device_map` that loads weights directly. With `auto`, they span all GPUs and then main memory."""
    has_own_memory = target.type not in ("cpu", "mps")
    return "auto" if requested_device == "auto" and has_own_memory else {"": target}


def _find_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except Exception as error:  # the exception type varies by backend
        raise SetupError(f"--device {name} cannot be used: {get_first_line(error)}") from error
    return torch.device(name)
