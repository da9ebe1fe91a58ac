"""Tokenizes prompts, with time and memory bounded by the context length and a cache for earlier prefixes.

A tokenizer can use 350 bytes of memory per byte of text, and cannot be interrupted. Text length is a poor predictor,
since one token can be over a hundred characters. So `encode_with_limit` first tokenizes a large text in chunks:

1. Once the count is certain to exceed the limit, allowing for tokens added by each split, the rest is only estimated.
2. If the text may fit, it is tokenized again unsplit, so that it gets its canonical ids.
3. Megabytes that produce very few tokens, such as a run of spaces, are not natural text and keep the chunks' ids.

`TokenCache` stores the ids of earlier prompts, so that the next turn tokenizes only the new text. A tokenizer splits
its input at control tokens first, so a prompt can be split just before a control token, and its blocks tokenized
separately, with the same ids. A block ends at the first such token after `_BLOCK_CHARS` characters, which does not
depend on later text, so a longer prompt starts with the same blocks:

    turn 1    <|im_start|>system ... | <|im_end|> ... tool result ... | <|im_end|> <|im_start|>assistant
    turn 2    <|im_start|>system ... | <|im_end|> ... tool result ... | <|im_end|> <|im_start|>assistant ... | ...
              cached                   cached                           tokenized

Some tokens strip the preceding whitespace, or match only after normalization, so each token is tested before it is used
as a split point. Requests share blocks only if they share a `cache_salt`, because a cache hit is a timing side channel.

`fast_tokenizer.py` tokenizes as fast as a cache hit, but takes a second to load. So it is loaded in the background
after the first few long prompts, which keeps it out of start-up and of short scripts. The cache is then shrunk, and
serves the prompts that `fastokens` does not, such as those with an escaped control token.
"""

import hashlib
import threading
from array import array
from collections.abc import Iterator

from tailrace.errors import PromptTooLongError
from tailrace.lru_cache import ThreadSafeLruCache
from tailrace.prompts.fast_tokenizer import FastTokenizer, load_fast_tokenizer, release_free_heap
from tailrace.prompts.token_escape import ControlTokenEscaper, has_escaped_tokens
from tailrace.templates.executor import limit_native_concurrency, yield_to_scheduler

_CHUNK_CHARS = 32_768
_MAX_TOKENS_PER_SPLIT = 128  # worst case: a split turns one long token into one token per character
_BYTES_PER_TOKEN = 4  # of typical text, which should not be tokenized twice
_MAX_CHARS_PER_TOKEN = 16  # average, for any natural text
_MIN_UNSPLIT_BYTES, _MAX_UNSPLIT_BYTES = 2**16, 2**20
_SAMPLE_COUNT = 64


def encode_with_limit(escaper: ControlTokenEscaper, text: str, limit: int | None) -> list[int]:
    """Return the ids of `text`, which may exceed `limit`. Raises `PromptTooLongError` if they must."""
    if len(text) < _CHUNK_CHARS:
        return escaper.encode(text)
    if limit is not None and escaper.has_tokenizer and not _is_cheap_to_encode(text, limit):
        ids = _encode_chunks(escaper, text, limit)
        if len(text) > max(_MAX_UNSPLIT_BYTES, _MAX_CHARS_PER_TOKEN * len(ids)):
            return ids
    return _encode_long_text(escaper, text)


def _is_cheap_to_encode(text: str, limit: int) -> bool:
    max_bytes = min(max(_BYTES_PER_TOKEN * limit, _MIN_UNSPLIT_BYTES), _MAX_UNSPLIT_BYTES)
    return len(text) <= max_bytes and len(text.encode(errors="replace")) <= max_bytes


def _encode_chunks(escaper: ControlTokenEscaper, text: str, limit: int) -> list[int]:
    ids: list[int] = []
    start = split_count = 0
    while start < len(text):
        end = escaper.find_split_offset(text, start + _CHUNK_CHARS)
        ids += _encode_long_text(escaper, text[start:end])
        start, split_count = end, split_count + 1
        if len(ids) - split_count * _MAX_TOKENS_PER_SPLIT > limit:
            raise PromptTooLongError(len(ids) + estimate_tokens(escaper, text, start))
    return ids


def estimate_tokens(escaper: ControlTokenEscaper, text: str, start: int) -> int:
    """Estimate the token count of `text[start:]` from evenly spaced samples that total two chunks."""
    size, remaining_chars = 2 * _CHUNK_CHARS // _SAMPLE_COUNT, len(text) - start
    if remaining_chars <= 0:
        return 0
    sample = "".join(
        text[offset : offset + size] for offset in range(start, len(text), max(remaining_chars // _SAMPLE_COUNT, size))
    )
    return len(_encode_long_text(escaper, sample)) * remaining_chars // len(sample)


def _encode_long_text(escaper: ControlTokenEscaper, text: str) -> list[int]:
    with limit_native_concurrency():
        return escaper.encode(text)


_BLOCK_CHARS = 4096
_REMOTE_BLOCK_CHARS = 32_768  # each block costs one request to the engine's tokenizer
_CACHE_BYTES = 64 * 2**20  # about 15 million tokens
_SHRUNK_CACHE_BYTES = 8 * 2**20
_TOKENS_BEFORE_FAST_LOAD = 2**17  # of cache misses
_SPLIT_TEST_CONTEXTS = (("a", "b"), ("a. \n ", " \nb"))  # text put before and after a token to test it


class TokenCache:
    """Caches token ids by block of prompt text. Thread-safe."""

    def __init__(self, escaper: ControlTokenEscaper) -> None:
        self._escaper = escaper
        self._block_chars = _BLOCK_CHARS if escaper.is_local else _REMOTE_BLOCK_CHARS
        self._blocks: ThreadSafeLruCache[bytes, array[int]] = ThreadSafeLruCache(_CACHE_BYTES)
        self._split_token_cache: dict[str, bool] = {}  # for each control token tested so far
        self._fast_tokenizer: FastTokenizer | None = None
        self._load_lock = threading.Lock()  # acquired by the first load, and never released
        self._tokens_until_load = _TOKENS_BEFORE_FAST_LOAD

    def load_fast_tokenizer(self) -> bool:
        """Load `fastokens` unless that has been attempted, and return whether it is in use."""
        if self._load_lock.acquire(blocking=False) and (tokenizer := self._escaper.unaliased_tokenizer):
            self._fast_tokenizer = load_fast_tokenizer(tokenizer)
            if self._fast_tokenizer:
                self._blocks = ThreadSafeLruCache(_SHRUNK_CACHE_BYTES)
            release_free_heap()
        return self._fast_tokenizer is not None

    def encode(self, text: str, limit: int | None, salt: str) -> list[int]:
        """Return the ids of escaped `text`, which may exceed `limit`. Raises `PromptTooLongError` if they must."""
        if len(text) <= self._block_chars or not self._escaper.has_tokenizer:
            return encode_with_limit(self._escaper, text, limit)
        if (fast_ids := self._encode_with_fastokens(text, limit)) is not None:
            return fast_ids
        salted = hashlib.sha256(hashlib.sha256(salt.encode(errors="surrogatepass")).digest())
        ids: list[int] = []
        for start, end in self._iter_block_spans(text):
            yield_to_scheduler()
            block, digest = text[start:end], salted.copy()
            digest.update(block.encode(errors="surrogatepass"))
            if (cached_ids := self._blocks.get(key := digest.digest())) is not None:
                ids += cached_ids
                continue
            try:
                block_ids = self._encode_uncached(block, None if limit is None else limit - len(ids))
            except PromptTooLongError as error:
                raise PromptTooLongError(len(ids) + error.tokens + estimate_tokens(self._escaper, text, end)) from None
            self._blocks.put(key, packed := array("I", block_ids), packed.itemsize * len(packed))
            ids += block_ids
            self._tokens_until_load -= len(block_ids)
        if self._tokens_until_load < 0 and not self._load_lock.locked():
            threading.Thread(target=self.load_fast_tokenizer, name="tailrace-tokenizer-loader").start()
        return ids

    def _encode_with_fastokens(self, text: str, limit: int | None) -> list[int] | None:
        """Return the ids of `text`, or None if it needs `tokenizers` or may be far over `limit` tokens."""
        max_chars = _MAX_UNSPLIT_BYTES if limit is None else min(_MAX_CHARS_PER_TOKEN * limit, _MAX_UNSPLIT_BYTES)
        if self._fast_tokenizer is None or len(text) > max_chars or has_escaped_tokens(text):
            return None
        with limit_native_concurrency():
            return self._fast_tokenizer.encode_text(text)

    def _encode_uncached(self, block: str, remaining_tokens: int | None) -> list[int]:
        if (
            remaining_tokens is not None and remaining_tokens < -self._block_chars
        ):  # a prompt slightly over the limit is counted exactly
            raise PromptTooLongError(estimate_tokens(self._escaper, block, 0))
        return encode_with_limit(self._escaper, block, remaining_tokens)

    def _iter_block_spans(self, text: str) -> Iterator[tuple[int, int]]:
        start, offset = 0, self._block_chars
        while token := self._escaper.control_pattern.search(text, offset):
            offset = token.end()
            if (
                self._can_split_before(token[0])
                and self._escaper.find_split_offset(text, token.start()) == token.start()
            ):
                yield start, token.start()
                start, offset = token.start(), token.start() + self._block_chars
        yield start, len(text)

    def _can_split_before(self, token: str) -> bool:
        if token not in self._split_token_cache:
            encode = self._escaper.encode
            pairs = ((before, token + after) for before, after in _SPLIT_TEST_CONTEXTS)
            is_single_token = len(encode(token)) == 1
            self._split_token_cache[token] = is_single_token and all(
                encode(a + b) == encode(a) + encode(b) for a, b in pairs
            )
        return self._split_token_cache[token]
