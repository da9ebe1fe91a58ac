"""Tokenizes long prompts with `fastokens`, for a tokenizer on which it gives the same ids as `tokenizers`.

`fastokens` is about 30 times faster, but implements only some tokenizers, so it is compared with `tokenizers` on sample
texts when it is loaded. It takes a second and 450 to 950 bytes per vocabulary entry: `TokenCache` decides when.

It also keeps a word cache for each thread that runs it, which can grow to 96 MiB. So all calls run on one thread, which
is replaced periodically, and its thread pool is disabled unless `FASTOKENS_BPE_THREADS` is set.

By default it prefills that cache with the whole vocabulary and keeps a second copy, 32 MiB for 100,000 entries. That is
40% of its memory and saves under a millisecond on a long prompt, but no option disables it. It skips the prefill if a
vocabulary entry cannot be encoded, so `_disable_cache_prefill` removes the token of one control character from its copy
of the vocabulary. Text with that character goes to `tokenizers`, so the ids do not depend on this behavior.
"""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_CHARS_PER_THREAD = 2**24
_EXCLUDED_CHARACTER, _EXCLUDED_TOKEN = "\x16", "\u0116"  # SYN, and its token in a byte-level vocabulary
_SAMPLE_TOKEN_COUNT = 10_000
_SAMPLE_TEXTS = (
    "Hello, world! I'm sure they'LL see 1234567.89 camelCaseHTTP_ids, \u017f's and x²+½.",
    "  leading\tand trailing  \r\n\r\n \n\n\tdef f(x):\n        return {'a': [x]}  # //\n/",
    "a\x00\x1f \x85\xa0b\u2028\u3000 ",
    "Grüße, e\u0301a\u0315\u0300 \u212b ǅ ﬁ İ ΟΔΟΣ Привет مرحبا ١٢٣ שלום नमस्ते ภาษาไทย",
    "日本語のカナ 한글 \u1112\u1161\u11ab \uff21\uff11",
    "👩\u200d👩\u200d👧 🇳🇴 ❤\ufe0f ▁▁a \u200b\ufeff\ufffd\ue000\U0010ffff <0x41> <unk>",
    "".join(chr(code) for code in range(0, 0x20000, 61) if not 0xD800 <= code < 0xE000),
    " " * 300 + "=" * 300 + "a" * 300 + "\n" * 300,
)
_ADDED_TOKEN_CONTEXTS = ("{0}", "a{0}b", "a \n {0} \n b", "{0}{0}", "é{0}_{1}", "{2}")  # token, truncated, uppercase


class FastTokenizer:
    """The `fastokens` equivalent of a tokenizer. Thread-safe."""

    _total_chars = 0  # tokenized by all instances; a lost update is harmless

    def __init__(self, reference: "Tokenizer") -> None:
        """Raises `ValueError` if `fastokens` does not implement `reference`, or gives different ids."""
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
        import fastokens

        self._tokenizer = fastokens.Tokenizer.from_json_str(_disable_cache_prefill(reference))
        for sample in _iter_sample_texts(reference):
            text = sample.replace(_EXCLUDED_CHARACTER, "")
            if self.encode_text(text) != reference.encode_batch_fast([text], add_special_tokens=False)[0].ids:
                raise ValueError(f"its ids differ from those of tokenizers for {text[:80]!r}")

    def encode_text(self, text: str) -> list[int] | None:
        """Return the ids of `text`, or None if the caller must use `tokenizers`."""
        if _EXCLUDED_CHARACTER in text:
            return None
        FastTokenizer._total_chars += len(text)
        executor = _get_executor(os.getpid(), FastTokenizer._total_chars // _CHARS_PER_THREAD)
        try:
            ids: list[int] = executor.submit(self._tokenizer.encode, text).result().ids
        except (ValueError, RuntimeError):  # its regex backtracking limit, or `submit` during interpreter shutdown
            return None
        return ids


def load_fast_tokenizer(reference: "Tokenizer") -> FastTokenizer | None:
    """Return the `fastokens` equivalent of `reference`, or None if it has none."""
    try:
        return FastTokenizer(reference)
    except (ImportError, ValueError) as error:  # the vLLM plugin runs without the `server` extra
        logger.debug("fastokens is not used for this tokenizer: %s", error)
        return None


def release_free_heap() -> None:
    """Return free heap memory to the OS. Parsing a vocabulary leaves more of it than the result uses."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _disable_cache_prefill(tokenizer: "Tokenizer") -> str:
    """Return the JSON of `tokenizer`, edited so that encoding `_EXCLUDED_CHARACTER` fails, if nothing else changes."""
    from tokenizers.pre_tokenizers import ByteLevel

    serialized: str = tokenizer.to_str()
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str(_EXCLUDED_CHARACTER) if tokenizer.pre_tokenizer else ()
    is_byte_level = any(_EXCLUDED_TOKEN in piece for piece, _ in pieces)
    has_all_bytes = None not in map(tokenizer.token_to_id, ByteLevel.alphabet())  # so `unk_token` is never used
    if not (is_byte_level and has_all_bytes and serialized.count(_EXCLUDED_TOKEN) == 1):  # else a merge uses it
        return serialized
    renamed = serialized.replace(f'"{_EXCLUDED_TOKEN}":', f'"{_EXCLUDED_TOKEN * 2}":')
    return renamed.replace('"unk_token":null', '"unk_token":"not in the vocabulary"')


def _iter_sample_texts(tokenizer: "Tokenizer") -> Iterator[str]:
    """Yield text from the whole vocabulary, then Unicode edge cases, then each added token in several contexts."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    yield tokenizer.decode(list(range(0, size, size // _SAMPLE_TOKEN_COUNT + 1)))
    yield from _SAMPLE_TEXTS
    added_tokens = tokenizer.get_added_tokens_decoder().values()
    tokens = [token.content for token in added_tokens]
    for context in _ADDED_TOKEN_CONTEXTS:
        yield "".join(context.format(token, token[:-1], token.upper()) for token in tokens)
    # The libraries disagree when one token strips whitespace that belongs to another.
    stripping_tokens = [token.content for token in added_tokens if token.lstrip or token.rstrip]
    for neighbor in (token for token in tokens if token != token.strip()):
        yield "".join(f"a{neighbor}{token}{neighbor}" for token in stripping_tokens)


@lru_cache(maxsize=1)
def _get_executor(process_id: int, generation: int) -> ThreadPoolExecutor:
    """Return the current executor. An evicted one ends its thread, and a forked process does not inherit the thread."""
    return ThreadPoolExecutor(1, thread_name_prefix="tailrace-tokenizer")
