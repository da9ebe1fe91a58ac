"""Multimodal input for the decode loop: image tokens in a prompt, and the processor outputs that go with them.

All images of one size have the same token ids, so a prefix cache keyed on those would confuse different images. Each
placeholder is therefore expanded to a run of `ImageToken`s, whose values are negative hashes of the image's bytes:

    the prompt's ids    7  <image>  9
    expanded            7  -5021 -5021 -5021  9

The prefix cache needs no other support. A model runner receives each image as a separate chunk, and only then computes
the real ids and pixel values, so an image in a cached prefix costs nothing.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from io import BytesIO
from threading import Lock
from typing import Any, Self

from PIL import Image

from tailrace.engines.protocol import Job
from tailrace.errors import EngineError, RequestError, get_first_line
from tailrace.prompts.prompt import Media, Prompt


class ImageToken(int):
    image: Media
    index: int  # index among the image's tokens

    @classmethod
    def expand_image(cls, image: Media) -> Iterator[Self]:
        value = -1 - int.from_bytes(sha256(image.data).digest())
        for index in range(image.tokens):
            token = cls(value)
            token.image, token.index = image, index
            yield token


def expand_images(job: Job) -> Job:
    """Return a copy of `job` in which each image placeholder is replaced by that image's `ImageToken`s."""
    prompt = job.input
    if not prompt.media:
        return job
    placeholder_length, starts = len(prompt.placeholder_ids), _find_placeholder_offsets(prompt)
    ids = list(prompt.token_ids)
    for start, image in reversed(starts):
        ids[start : start + placeholder_length] = ImageToken.expand_image(image)

    def shift_boundary(boundary: int) -> int:
        boundary = next((start for start, _ in starts if start < boundary < start + placeholder_length), boundary)
        return boundary + sum(image.tokens - placeholder_length for start, image in starts if start < boundary)

    expanded = replace(prompt, token_ids=ids, media=())
    return replace(job, input=expanded, find_boundaries=lambda: map(shift_boundary, job.find_boundaries()))


def split_prefill_chunks(tokens: list[int], size: int | None) -> Iterator[list[int]]:
    """Yield prefill chunks: each image as one chunk, and text in chunks of at most `size` tokens."""
    start = 0
    while start < len(tokens):
        if isinstance(first := tokens[start], ImageToken):
            end = start + first.image.tokens - first.index
        else:
            end = start + (size or len(tokens))
            end = next((index for index, token in enumerate(tokens[start:end], start) if token < 0), end)
        yield tokens[start:end]
        start = end


def _find_placeholder_offsets(prompt: Prompt) -> list[tuple[int, Media]]:
    ids, placeholder = prompt.token_ids, prompt.placeholder_ids
    starts, index = [], 0
    for image in prompt.media:
        while ids[index : index + len(placeholder)] != placeholder:
            if (index := index + 1) > len(ids):
                raise EngineError("the tokenizer merges the template's image placeholder with adjacent text")
        starts.append((index, image))
        index += len(placeholder)
    return starts


TOKEN_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")


class ImageInputProcessor:
    """The `Vision` implementation for the decode loop. `process` has a processor's signature."""

    def __init__(self, process: Callable[..., Mapping[str, Any]], placeholder: str) -> None:
        self.placeholder = placeholder
        self._process = process
        self._lock = Lock()  # the processor's tokenizer is not thread-safe
        self._process_cached = lru_cache(maxsize=1)(self._process_image)  # an image may span two passes

    def count_tokens(self, image: Media) -> int:
        return len(self._process_cached(image)["input_ids"][0])

    def get_model_inputs(self, first: ImageToken, length: int) -> dict[str, Any]:
        """Return the model inputs for `length` image tokens, starting at `first`.

        A prompt's last token is processed separately. If it ends an image, it is an end marker, which needs no pixels.
        """
        inputs = {}
        for name, value in self._process_cached(first.image).items():
            if name in ("input_ids", *TOKEN_TYPE_INPUTS):
                inputs[name] = value[:, first.index : first.index + length]
            elif name != "attention_mask" and not first.index:
                inputs[name] = value
        return inputs

    def _process_image(self, image: Media) -> Mapping[str, Any]:
        with self._lock, Image.open(BytesIO(image.data)) as pixels:
            try:
                return self._process(text=[image.placeholder], images=[pixels], add_special_tokens=False)
            except ValueError as error:  # such as Qwen's, for an extreme aspect ratio
                raise RequestError(f"the model cannot take this image: {get_first_line(error)}") from None
