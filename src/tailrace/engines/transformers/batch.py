"""Implements the `Batch` protocol as a left-padded batch, the layout that transformers' own `generate` uses.

Each layer of the batch's KV cache has the shape (rows, heads, tokens, head size). Rows are aligned at their last token,
so one `update` appends to all of them, and a sliding window covers the same columns in each. The attention mask hides
the padding, and `position_ids` gives each row its own position:

    row 0    a b c d e    position 5
    row 1    0 0 0 x y    position 2

transformers' own layers copy all their tensors to append a token. On a CPU, that makes a batch of long rows slower than
running them one at a time. So full-attention layers have spare capacity here, and append in place.

The cache is rebuilt, padded to the longest current row, when a row is added or removed or that capacity is used up.
It is copied layer by layer, so only one layer is in memory twice.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tailrace.engines.batch_scheduler import TokenSelector
from tailrace.engines.transformers.vision import get_position_shift

_SPARE_TOKENS = 128  # the capacity for appending, and so the number of steps between rebuilds
# Memory limit: padding may be as large as the rows' caches, or this many bytes if that is more.
_MIN_PADDING_LIMIT = 2**30
# Time limit: each additional row saves one pass over the weights, but attention passes over the padding, more slowly.
_PADDING_COST_FACTOR = 4
_MIN_FORWARD_PASS_BYTES = 2**26  # the fixed overhead of a forward pass, as an equivalent weight size


@dataclass(slots=True)
class _Row:
    cache: Any  # its layers have no tensors while the row is in the padded cache
    next_token: int
    length: int  # cached tokens, excluding padding
    position_shift: int  # position offset caused by images


class _PreallocatedLayer(DynamicLayer):
    """A full-attention layer whose `keys` and `values` are views of buffers with `_SPARE_TOKENS` more tokens."""

    def __init__(self, layers: Sequence[Any]) -> None:
        """Copy single-row `layers` into the buffers."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._key_buffer = _stack_left_padded([layer.keys for layer in layers], _SPARE_TOKENS)
        self._value_buffer = _stack_left_padded([layer.values for layer in layers], _SPARE_TOKENS)
        self.lazy_initialization(self._key_buffer, self._value_buffer)
        self.keys, self.values = self._key_buffer[:, :, :-_SPARE_TOKENS], self._value_buffer[:, :, :-_SPARE_TOKENS]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        self._key_buffer[:, :, start:end], self._value_buffer[:, :, start:end] = key_states, value_states
        self.keys, self.values = self._key_buffer[:, :, :end], self._value_buffer[:, :, :end]
        return self.keys, self.values


class TransformersBatch:
    def __init__(self, model: PreTrainedModel, sample_cache: Any) -> None:
        """`sample_cache` is any cache that the model has filled. It gives the layer types and the size per token."""
        if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in sample_cache.layers):
            raise ValueError("only full and sliding-window attention layers are batched")
        if any(getattr(module, "rope_type", None) in ("dynamic", "longrope") for module in model.modules()):
            raise ValueError("its RoPE scaling depends on the longest request in the batch")
        if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
            raise ValueError("its attention temperature (attn_temperature_tuning) depends on the padded length")
        self._model = model
        self._bytes_per_token: int = sum(
            layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes for layer in sample_cache.layers
        )
        self._forward_pass_bytes = max(sum(weight.nbytes for weight in model.parameters()), _MIN_FORWARD_PASS_BYTES)
        self._rows: dict[TokenSelector, _Row] = {}
        self._padded_cache: Any = None
        self._spare_token_count = 0

    def should_batch(self, lengths: Sequence[int]) -> bool:
        """Return whether padding every row to the longest is within the memory limit and the time limit."""
        cache_bytes = sum(lengths) * self._bytes_per_token
        padding_bytes = lengths[-1] * len(lengths) * self._bytes_per_token - cache_bytes
        saved_bytes = (len(lengths) - 1) * self._forward_pass_bytes
        return padding_bytes <= min(max(cache_bytes, _MIN_PADDING_LIMIT), saved_bytes / _PADDING_COST_FACTOR)

    def add_row(self, select_token: TokenSelector, cache: Cache, token: int) -> None:
        self._split_cache()
        self._rows[select_token] = _Row(cache, token, cache.get_seq_length(), get_position_shift(cache))

    @torch.inference_mode()
    def run_step(self) -> None:
        rows, device = list(self._rows.values()), self._model.device
        if not self._spare_token_count:
            self._split_cache()
        if self._padded_cache is None:
            self._padded_cache, self._spare_token_count = _merge_caches([row.cache for row in rows]), _SPARE_TOKENS
        self._spare_token_count -= 1
        lengths = [row.length for row in rows]
        attention_mask = None  # without padding, the model can use its fastest attention kernel
        if min(lengths) < (max_length := max(lengths)):
            padding_lengths = torch.tensor([[max_length - length] for length in lengths], device=device)
            attention_mask = torch.arange(max_length + 1, device=device) >= padding_lengths
        output = self._model(
            input_ids=torch.tensor([[row.next_token] for row in rows], device=device),
            position_ids=torch.tensor([[row.length + row.position_shift] for row in rows], device=device),
            attention_mask=attention_mask,
            cache=self._padded_cache,
            use_cache=True,
        )
        logits = output.logits[:, -1].float().cpu().numpy()
        for (select_token, row), row_logits in zip(self._rows.items(), logits, strict=True):
            row.length += 1
            row.next_token = select_token(row_logits)

    @torch.inference_mode()
    def remove_row(self, select_token: TokenSelector) -> Cache:
        self._split_cache()
        row = self._rows.pop(select_token)
        for layer in row.cache.layers:  # a view would keep the whole padded tensor allocated
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        cache: Cache = row.cache
        return cache

    def clear(self) -> None:
        self._rows, self._padded_cache = {}, None

    def _split_cache(self) -> None:
        """Replace the padded cache, if there is one, with a view of it in each row's cache."""
        if self._padded_cache is None:
            return
        for row_index, row in enumerate(self._rows.values()):
            region = (slice(row_index, row_index + 1), slice(None), slice(-row.length, None))
            for layer, padded_layer in zip(row.cache.layers, self._padded_cache.layers, strict=True):
                layer.keys, layer.values = padded_layer.keys[region], padded_layer.values[region]
                if layer.is_sliding:
                    layer.cumulative_length = row.length
        self._padded_cache = None


def _merge_caches(caches: Sequence[Any]) -> Any:
    """Move the tensors of single-row `caches` into one left-padded cache, and return it."""
    padded_cache = copy(caches[0])
    padded_cache.layers = []
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        padded_cache.layers.append(
            _merge_sliding_layers(layers) if layers[0].is_sliding else _PreallocatedLayer(layers)
        )
        for layer in layers:
            layer.keys = layer.values = None
    return padded_cache


def _merge_sliding_layers(layers: Sequence[Any]) -> Any:
    padded_layer = copy(max(layers, key=lambda layer: layer.cumulative_length))
    padded_layer.keys = _stack_left_padded([layer.keys for layer in layers])
    padded_layer.values = _stack_left_padded([layer.values for layer in layers])
    return padded_layer


def _stack_left_padded(states: Sequence[torch.Tensor], spare_tokens: int = 0) -> torch.Tensor:
    """Stack tensors of shape (1, heads, tokens, head size), left-padded with zeros and followed by `spare_tokens`."""
    _, head_count, length, head_size = max(state.shape for state in states)
    stacked = states[0].new_zeros(len(states), head_count, length + spare_tokens, head_size)
    for row, state in zip(stacked, states, strict=True):
        row[:, length - state.shape[2] : length] = state[0]
    return stacked
