"""Loads a conversation's images for a vision model: fetches them, decodes them and counts their tokens.

An agent resends all its screenshots on each turn. So decoded images are cached, as is the token count for each image
size, which needs a request to an upstream. When the image count exceeds the limit, the oldest are dropped. They are
dropped half the limit at a time, since each such change invalidates the prefix cache. The same applies to the total
number of pixels: an engine decodes all of a request's images at once, and a small file can have millions of pixels.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256
from math import ceil
from threading import Lock

from cachetools import LRUCache

from tailrace.engines.protocol import Vision
from tailrace.errors import RequestError
from tailrace.models.images.fetch import fetch_image, is_data_url, read_data_url, validate_host, validate_image_url
from tailrace.parsing.events import Notice
from tailrace.prompts.conversation import Conversation, Image
from tailrace.prompts.prompt import Media
from tailrace.templates.executor import limit_native_concurrency, run_cancellable_work

_IMAGE_CACHE_BYTES = 2**27
_MIN_ENTRY_BYTES = 2**14  # the minimum accounted size of a cache entry
_TOKEN_COUNT_CACHE_SIZE = 1024
_TOTAL_PIXELS_FACTOR = 3  # a request may have this many times `max_pixels`


@dataclass(frozen=True, slots=True)
class ImageLimits:
    """The operator's limits on the images of one request."""

    max_count: int = 64  # 0 disables vision
    max_total_bytes: int = 32 * 2**20
    max_pixels: int = 40_000_000  # per image
    allowed_hosts: tuple[str, ...] = ()  # the allowlist for image URLs
    fetch_timeout_seconds: float = 30

    def __post_init__(self) -> None:
        for host in self.allowed_hosts:
            validate_host(host)

    def validate_urls(self, urls: Sequence[tuple[str, str]]) -> None:
        """Validate the `(field path, URL)` pairs of a pass-through request. Raises `RequestError`."""
        for index, (path, url) in enumerate(urls):
            try:
                validate_image_url(url, self.allowed_hosts)
                if index >= self.max_count:
                    raise RequestError(f"this server takes at most {self.max_count} URLs in a request (--max-images)")
            except RequestError as error:
                raise RequestError(f"{path}: {error}", param=path, code="invalid_image") from None


@contextmanager
def _attribute_errors(image: Image) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{image.path}: {error}", param=image.path, code="invalid_image") from None


class ImageLoader:
    def __init__(self, vision: Vision, placeholder: str, limits: ImageLimits) -> None:
        self._vision = vision
        self._placeholder = placeholder
        self._limits = limits
        self._lock = Lock()
        self._token_count_cache: LRUCache[tuple[int, int], int] = LRUCache(_TOKEN_COUNT_CACHE_SIZE)
        self._image_cache: LRUCache[object, Media] = LRUCache(
            _IMAGE_CACHE_BYTES, lambda media: min(max(len(media.data), _MIN_ENTRY_BYTES), _IMAGE_CACHE_BYTES)
        )

    async def load_images(self, conversation: Conversation, cache_salt: str = "") -> tuple[Conversation, list[Notice]]:
        """Return the conversation with `Image.media` set, and notices. `RequestError` names an invalid image."""
        images = [image for message in conversation.messages for image in message.images]
        if not images:
            return conversation, []
        files: list[tuple[Image, bytes]] = []
        remaining_bytes, deadline = (
            self._limits.max_total_bytes,
            asyncio.get_running_loop().time() + self._limits.fetch_timeout_seconds,
        )
        for image in self._select_recent_images(images):
            with _attribute_errors(image):
                if is_data_url(image.url):
                    data = await run_cancellable_work(read_data_url, image.url, remaining_bytes)
                else:
                    data = await fetch_image(image.url, self._limits.allowed_hosts, remaining_bytes, deadline)
            remaining_bytes -= len(data)
            files.append((image, data))
        loaded: dict[str, Media] = {}
        for image, data in await run_cancellable_work(self._limit_total_pixels, files):
            with _attribute_errors(image):
                loaded[image.path] = await run_cancellable_work(
                    self._prepare_image, data, image.detail == "low", cache_salt
                )
        messages = tuple(
            replace(message, images=tuple(replace(image, media=loaded.get(image.path)) for image in message.images))
            for message in conversation.messages
        )
        notices = [
            Notice("not_applied", path, f"The model was shown only the first frame of the animation at {path}.")
            for path, media in loaded.items()
            if media.is_first_frame
        ]
        return replace(conversation, messages=messages), notices

    def _select_recent_images(self, images: list[Image]) -> list[Image]:
        """Return the images to keep. Those in the last user message are always kept, as the task may need them."""
        max_count = self._limits.max_count
        new_images, old_images = (
            [image for image in images if image.is_new],
            [image for image in images if not image.is_new],
        )
        if len(new_images) > max_count:
            path = new_images[max_count].path
            raise RequestError(f"{path}: this server takes at most {max_count} images in a request", param=path)
        remaining_count = max_count - len(new_images)
        eviction_step = max(remaining_count // 2, 1)
        return [
            *old_images[eviction_step * ceil(max(len(old_images) - remaining_count, 0) / eviction_step) :],
            *new_images,
        ]

    def _limit_total_pixels(self, files: list[tuple[Image, bytes]]) -> list[tuple[Image, bytes]]:
        """Return `files`, which are oldest first, without those that exceed the total. A new image is never dropped."""
        from tailrace.models.images.decoder import count_output_pixels  # imports Pillow lazily

        max_pixels, max_total = self._limits.max_pixels, _TOTAL_PIXELS_FACTOR * self._limits.max_pixels
        counts = [min(count_output_pixels(data, low_detail=image.detail == "low"), max_pixels) for image, data in files]
        new_total = 0
        for (image, _), count in zip(files, counts, strict=True):
            if image.is_new and (new_total := new_total + count) > max_total:
                message = f"the request's images have more than {max_total:,} pixels in total (--max-image-megapixels)"
                raise RequestError(f"{image.path}: {message}", param=image.path, code="invalid_image")
        eviction_step = max((max_total - new_total) // 2, 1)
        excess_pixels = eviction_step * ceil((sum(counts) - max_total) / eviction_step)
        old_count, start = sum(not image.is_new for image, _ in files), 0
        while excess_pixels > 0 and start < old_count:
            excess_pixels, start = excess_pixels - counts[start], start + 1
        return files[start:]

    def _prepare_image(self, data: bytes, low_detail: bool, cache_salt: str) -> Media:
        from tailrace.models.images.decoder import decode_image  # imports Pillow lazily

        key = (sha256(data).digest(), low_detail, cache_salt)
        with self._lock:
            if cached := self._image_cache.get(key):
                return cached
        with limit_native_concurrency():
            media = replace(
                decode_image(data, self._limits.max_pixels, low_detail=low_detail), placeholder=self._placeholder
            )
        with self._lock:
            token_count = self._token_count_cache.get(media.size)
        media = replace(media, tokens=token_count or self._vision.count_tokens(media))
        with self._lock:
            self._image_cache[key], self._token_count_cache[media.size] = media, media.tokens
        return media
