"""Detects reasoning that must be closed: it repeats one passage, or it would leave no tokens for an answer."""

import sys

from tailrace.backends.recovery.policy import Failure

_CHECK_INTERVAL = 512  # characters between two searches for a loop
_WINDOW_LENGTH = 2**14  # characters; with `_MIN_REPEATS`, it limits a passage to 2,048
_SUFFIX_LENGTH = 128  # characters whose previous occurrence gives the passage's length
_MIN_REPEATS = 8
_MIN_LOOP_LENGTH = 2048  # characters, so that a row of zeros or a ruled line is not a loop
_MIN_TOKEN_LIMIT = 64  # a quarter of a lower limit holds no answer
_MAX_RESERVED_TOKENS = 4096


class ReasoningMonitor:
    """Reads one attempt's reasoning. The last quarter of `max_tokens` is reserved for the answer."""

    __slots__ = ("_token_limit", "_unchecked_text", "_window")

    def __init__(self, max_tokens: int | None) -> None:
        self._token_limit = sys.maxsize
        if max_tokens is not None and max_tokens >= _MIN_TOKEN_LIMIT:
            self._token_limit = max_tokens - min(max_tokens // 4, _MAX_RESERVED_TOKENS)
        self._unchecked_text = self._window = ""

    def find_failure(self, text: str, token_count: int) -> Failure | None:
        """Append the delta `text`, after which the attempt has `token_count` tokens."""
        if token_count >= self._token_limit:
            return Failure("reasoning_limit")
        self._unchecked_text = unchecked_text = self._unchecked_text + text
        if len(unchecked_text) < _CHECK_INTERVAL:
            return None
        self._window, self._unchecked_text = (self._window + unchecked_text)[-_WINDOW_LENGTH:], ""
        return Failure("reasoning_loop") if _ends_in_loop(self._window) else None


def _ends_in_loop(text: str) -> bool:
    period = len(text) - _SUFFIX_LENGTH - text.rfind(text[-_SUFFIX_LENGTH:], 0, -1)
    loop_length = max(period * _MIN_REPEATS, _MIN_LOOP_LENGTH)
    return loop_length <= len(text) and text.endswith(text[-loop_length:-period])
