"""The incremental scanner, which is the only code that sees chunk boundaries.

A parser is a coroutine (a generator) that queries the scanner. The scanner suspends it until no further text could
change the result, so it takes the same steps under every chunking. Meanwhile the scanner re-evaluates the query on each
chunk. If the query is a search for a marker, text that cannot start one goes directly to its sink.

Most queries have bounded lookahead. If only the end of the turn can decide, a parser calls `wait_for_tail`: the scanner
buffers the remaining input, and the parser continues as if it were one chunk. That happens at most once per reply.
"""

import re
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from tailrace.parsing.events import EndReason
from tailrace.parsing.patterns import MAX_HEADER_LENGTH, WHITESPACE, Match, StreamingPattern

type Sink = Callable[[str], None]
type ParseCoroutine[Result] = Generator[Callable[[], bool], None, Result]  # yields its resume condition

_WHITESPACE = re.compile(f"[{WHITESPACE}]+")
_OPTIONAL_WHITESPACE = re.compile(f"[{WHITESPACE}]*")


def discard_text(text: str) -> None:
    """Ignore `text`. This is the sink for skipped input."""


class BufferedTail:
    """The output from some offset to its end, with cached analyses of it."""

    def __init__(self, text: str, end: EndReason) -> None:
        self.text = text
        self.end = end
        self.analysis_cache: dict[object, Any] = {}
        self._search_cache: dict[re.Pattern[str], Match | None] = {}

    def find_match(self, regex: re.Pattern[str], start: int) -> Match | None:
        """Return the first match at or after `start`, which must never decrease. Caching avoids rescanning text."""
        match = self._search_cache.get(regex)
        if regex not in self._search_cache or (match is not None and match.start() < start):
            match = self._search_cache[regex] = regex.search(self.text, start)
        return match


class Scanner:
    """The unconsumed input. `end` is set only once the coroutine has waited for more input and there is none.

    Counting every chunk would slow the fast path, so `position` is an offset in the output only if `start` is given.
    """

    __slots__ = (
        "_buffer",
        "_consumed_length",
        "_coroutine",
        "_is_ready",
        "_match",
        "_offset",
        "_recording",
        "_recording_start",
        "_tail",
        "_tail_chunks",
        "_tracks_position",
        "end",
        "is_plain_text",
        "sentinel",
        "sink",
    )

    def __init__(self, parse_function: Callable[["Scanner"], ParseCoroutine[object]], start: int | None = None) -> None:
        self.end: EndReason | None = None
        # Fast path while suspended: a chunk goes to `sink` if it lacks `sentinel` or `is_plain_text(chunk)` is true.
        self.sink: Sink = discard_text
        self.sentinel = ""
        self.is_plain_text: Callable[[str], object] = discard_text
        self._buffer = ""
        self._offset = self._recording_start = 0
        self._tracks_position, self._consumed_length = start is not None, start or 0
        self._recording: list[str] | None = None
        self._tail_chunks: list[str] | None = None
        self._tail: BufferedTail | None = None
        self._match: Match | None = None
        self._is_ready: Callable[[], bool] | None = None
        self._coroutine = parse_function(self)

    def feed_chunk(self, text: str) -> None:
        if text and (self.sentinel not in text or self.is_plain_text(text)):
            self.sink(text)
        elif text:
            self.resume_coroutine(text)

    def finish_input(self, end: EndReason) -> None:
        if self._tail_chunks is not None:
            text, self._tail_chunks = "".join(self._tail_chunks), None
            self._tail = BufferedTail(self._buffer + text, end)
            self.resume_coroutine(text)
        self.end = end
        self.resume_coroutine("")

    def resume_coroutine(self, text: str) -> None:
        self._buffer += text
        self.sentinel, self.is_plain_text = "", discard_text
        if self._is_ready is None or self._is_ready():
            self._is_ready = next(self._coroutine, None)
        if self._offset:
            if self._recording is not None:
                self._recording.append(self._buffer[self._recording_start : self._offset])
            self._buffer = self._buffer[self._offset :]
            self._consumed_length += self._offset
            self._offset = self._recording_start = 0

    # Queries for parsers. A returned match is valid only until the coroutine is next suspended.

    def peek_match(self, pattern: StreamingPattern[Any], lookahead: int = 0) -> ParseCoroutine[Match | None]:
        """Match `pattern` at `lookahead` characters from the current position, without consuming input."""
        if not self._is_match_decidable(pattern, lookahead):
            yield partial(self._is_match_decidable, pattern, lookahead)
        return pattern.full_regex.match(self._buffer, self._offset + lookahead)

    def peek_after_whitespace(self, lookahead: int) -> ParseCoroutine[tuple[int, str]]:
        """Return the distance to the first non-whitespace character from `lookahead`, and it ("" at end of input)."""
        char = self._buffer[self._offset + lookahead : self._offset + lookahead + 1]
        if char not in WHITESPACE:
            return lookahead, char
        if not self._is_whitespace_resolved(lookahead):
            yield partial(self._is_whitespace_resolved, lookahead)
        offset = self._find_whitespace_end(lookahead)
        if offset - self._offset - lookahead > MAX_HEADER_LENGTH:  # rescanning per chunk would be quadratic
            yield from self.wait_for_tail()
            offset = self._find_whitespace_end(lookahead)
        return offset - self._offset, self._buffer[offset : offset + 1]

    def wait_for_tail(self) -> ParseCoroutine[tuple[BufferedTail, int]]:
        """Wait for the end of generation. Return the buffered tail and the scanner's offset in its text."""
        if self._tail is None and self.end is not None:
            self._tail = BufferedTail(self._buffer, self.end)
        if self._tail is None:
            self._tail_chunks = tail_chunks = list[str]()
            self.sink, self.sentinel, self.is_plain_text = tail_chunks.append, "", bool
            yield lambda: True  # only `finish_input` resumes the coroutine
        assert self._tail is not None
        return self._tail, len(self._tail.text) - len(self._buffer) + self._offset

    def consume_match(self, pattern: StreamingPattern[Any]) -> ParseCoroutine[Match | None]:
        """Match `pattern` at the current position, and consume the match."""
        if not self._is_match_decidable(pattern):
            yield partial(self._is_match_decidable, pattern)
        match = pattern.full_regex.match(self._buffer, self._offset)
        if match:
            self._offset = match.end()
        return match

    def scan_until(self, pattern: StreamingPattern[Any], sink: Sink) -> ParseCoroutine[Match | None]:
        """Pass text to `sink` up to the next match of `pattern`, which is returned unconsumed, or to end of input."""
        if not self._advance_until(pattern, sink):
            yield partial(self._advance_until, pattern, sink)
        return self._match

    def scan_while(
        self, run_regex: re.Pattern[str], sink: Sink, terminator: StreamingPattern[Any] | None = None
    ) -> ParseCoroutine[str]:
        """Pass text to `sink` while it matches `run_regex`. Return the next character, or "" at end of input.

        A partial match of `terminator` keeps the coroutine suspended, since more text may complete it.
        """
        if not self._advance_while(run_regex, sink, terminator):
            yield partial(self._advance_while, run_regex, sink, terminator)
        return self._buffer[self._offset : self._offset + 1]

    def consume_whitespace(self) -> ParseCoroutine[tuple[str, str]]:
        """Consume whitespace. Return it and the next character, which is "" at end of input."""
        char = self._buffer[self._offset : self._offset + 1]
        if char not in WHITESPACE:
            return "", char
        parts: list[str] = []
        if not self._advance_while(_WHITESPACE, parts.append, None):
            yield partial(self._advance_while, _WHITESPACE, parts.append, None)
        return "".join(parts), self._buffer[self._offset : self._offset + 1]

    def consume_chars(self, count: int = 1) -> str:
        start = self._offset
        self._offset += count
        return self._buffer[start : self._offset]

    def consume_remaining(self) -> str:
        return self.consume_chars(len(self._buffer) - self._offset)

    @property
    def position(self) -> int:
        return self._consumed_length + self._offset

    @property
    def is_exhausted(self) -> bool:
        return self.end is not None and self._offset == len(self._buffer)

    def ends_inside(self, pattern: StreamingPattern[Any], lookahead: int = 0) -> bool:
        """Return whether the input ended in a partial match of `pattern`."""
        return self.end is not None and pattern.partial_regex.match(self._buffer, self._offset + lookahead) is not None

    def start_recording(self) -> None:
        """Record all input consumed from here on, for text that may have to be emitted verbatim."""
        self._recording, self._recording_start = [], self._offset

    def stop_recording(self) -> str:
        recording, self._recording = self._recording, None
        return "" if recording is None else "".join(recording) + self._buffer[self._recording_start : self._offset]

    # Resume conditions. Each advances as far as the buffer allows, and returns whether the result is final.

    def _is_match_decidable(self, pattern: StreamingPattern[Any], lookahead: int = 0) -> bool:
        remaining_length = len(self._buffer) - self._offset - lookahead
        if self.end is not None or remaining_length > pattern.max_length:
            return True
        return remaining_length > 0 and pattern.partial_regex.match(self._buffer, self._offset + lookahead) is None

    def _is_whitespace_resolved(self, lookahead: int) -> bool:
        offset = self._find_whitespace_end(lookahead)
        return (
            offset < len(self._buffer) or self.end is not None or offset - self._offset - lookahead > MAX_HEADER_LENGTH
        )

    def _advance_until(self, pattern: StreamingPattern[Any], sink: Sink) -> bool:
        text, start = self._buffer, self._offset
        match = pattern.full_regex.search(text, start)
        stop = match.start() if match else len(text)
        undecided_start = len(text) - pattern.max_length
        if self.end is None and stop >= undecided_start:
            partial_match = pattern.partial_regex.search(text, start if start > undecided_start else undecided_start)
            if partial_match and partial_match.start() <= stop:
                match, stop = None, partial_match.start()
        if stop > start:
            self._offset = stop
            sink(text[start:stop])
        self._match = match
        if match or self.end is not None:
            return True
        if stop == len(text):
            self._enable_fast_path(sink, pattern.sentinel, pattern.is_absent_from)
        return False

    def _advance_while(self, run_regex: re.Pattern[str], sink: Sink, terminator: StreamingPattern[Any] | None) -> bool:
        match = run_regex.match(self._buffer, self._offset)
        if match and match.end() > self._offset:
            self._offset = match.end()
            sink(match.group())
        if self.end is None and self._offset == len(self._buffer):
            self._enable_fast_path(sink, "", run_regex.fullmatch)
            return False
        return terminator is None or self._is_match_decidable(terminator)

    def _enable_fast_path(self, sink: Sink, sentinel: str, is_plain_text: Callable[[str], object]) -> None:
        self.sentinel, self.is_plain_text = sentinel, is_plain_text
        self.sink = sink if self._recording is None else combine_sinks(self._recording.append, sink)
        if self._tracks_position:
            self.sink = combine_sinks(self._count_consumed, self.sink)

    def _count_consumed(self, text: str) -> None:
        self._consumed_length += len(text)

    def _find_whitespace_end(self, lookahead: int) -> int:
        match = _OPTIONAL_WHITESPACE.match(self._buffer, self._offset + lookahead)
        assert match
        return match.end()


def parse_complete_text[Result](
    text: str, parse_function: Callable[[Scanner], ParseCoroutine[Result]], end: EndReason = "stop"
) -> Result:
    """Run `parse_function` over all of `text`, and return its result."""
    results: list[Result] = []
    scanner = Scanner(partial(_store_result, parse_function, results))
    scanner.feed_chunk(text)
    scanner.finish_input(end)
    return results[0]


def _store_result[Result](
    parse_function: Callable[[Scanner], ParseCoroutine[Result]], results: list[Result], scanner: Scanner
) -> ParseCoroutine[None]:
    results.append((yield from parse_function(scanner)))


def combine_sinks(first: Sink, second: Sink) -> Sink:
    def write_to_both(text: str) -> None:
        first(text)
        second(text)

    return write_to_both
