"""Incremental detokenization, for engines that sample token ids."""

import re
from codecs import utf_8_decode
from collections.abc import Callable, Iterable
from functools import lru_cache

from tokenizers import Tokenizer

from tailrace.engines.protocol import Step

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_MAX_CACHED_TOKENS = 2**14  # about 3 MiB
_BYTE_FALLBACK_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's byte-fallback token

# A byte-level BPE vocabulary writes a printable byte as itself, and the other bytes as characters from U+0100 on.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE_BYTES = [byte for byte in range(0x100) if byte not in _PRINTABLE_BYTES]
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + at): byte for at, byte in enumerate(_UNPRINTABLE_BYTES)
}


def get_end_token_ids(tokenizer: Tokenizer, end_tokens: Iterable[str]) -> frozenset[int]:
    """Return the ids of those `end_tokens` that are added tokens.

    Other tokens are excluded: `</s>` ends a turn in one model family, and is ordinary HTML in another's vocabulary.
    """
    expected = set(end_tokens)
    return frozenset(
        token_id for token_id, token in tokenizer.get_added_tokens_decoder().items() if token.content in expected
    )


class Detokenizer:
    """Converts tokens to steps. Preserves special tokens, joins split UTF-8 characters, and detects the end."""

    def __init__(self, lookup_bytes: Callable[[int], bytes], end_ids: frozenset[int], max_tokens: int) -> None:
        self._lookup_bytes = lookup_bytes
        self._end_ids = end_ids
        self._remaining_tokens = max_tokens
        self._partial_character = b""

    def decode_token(self, token: int) -> Step:
        """Return the step for `token`. A character that `max_tokens` truncates is dropped."""
        if token in self._end_ids:
            text, self._partial_character = self._partial_character.decode(errors="replace"), b""
            return Step(text, 1, "stop", token_ids=(token,))
        self._remaining_tokens -= 1
        return Step(self.decode_text(token), 1, None if self._remaining_tokens else "length", token_ids=(token,))

    def decode_text(self, token: int) -> str:
        """Return the characters that `token` completes, without checking for the end."""
        data = self._partial_character + self._lookup_bytes(token)
        text, byte_count = utf_8_decode(data, "replace", False)
        self._partial_character = data[byte_count:]
        return text


def create_bytes_lookup(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    """Return a cached `TokenBytesTable.lookup_bytes`, for an engine to share between its jobs."""
    return lru_cache(_MAX_CACHED_TOKENS)(TokenBytesTable(tokenizer).lookup_bytes)


class TokenBytesTable:
    """Maps token ids to their bytes.

    The `tokenizers` library decodes a partial character as U+FFFD, which a model may also generate literally. Only the
    bytes distinguish the two, so a token whose decoded text contains U+FFFD is looked up in the vocabulary.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Some decoders strip a leading space, so each token is decoded after a fixed prefix.
        self._prefix_ids: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._prefix_length = len(self._decode_ids(self._prefix_ids))

    def lookup_bytes(self, token: int) -> bytes:
        text = self._decode_ids([*self._prefix_ids, token])[self._prefix_length :]
        if _REPLACEMENT not in text:
            return text.encode()
        piece = self._tokenizer.id_to_token(token) or ""
        if byte_match := _BYTE_FALLBACK_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte_match[1])
        if _BYTE_BY_CHARACTER.keys() >= set(piece):
            return bytes(_BYTE_BY_CHARACTER[character] for character in piece)
        return text.encode()

    def _decode_ids(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text
