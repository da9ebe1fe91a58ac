"""Tracks whether text has an open Markdown code span or fence, in which a call is only an example.

Few replies need the result, so chunks are buffered and processed in batches.
"""

import re
from typing import Final

from tailrace.parsing.patterns import WHITESPACE

BATCH_SIZE: Final = 256  # chunks

_DELIMITER_RUN: Final = re.compile("``*|~~*")  # a literal first character lets `re` skip ahead
_SHORT_SPANS: Final = re.compile(r"(?:[^`~]++|`[^`~\n]++`(?!`))*+")
_BLANK_LINE: Final = re.compile(r"\n[ \t\r]*\n")
_FENCE_LENGTH: Final = 3
_MAX_RUN_LENGTH: Final = 64  # longer runs are clamped to this length


class MarkdownCodeTracker:
    """Tracks open code. An equal backtick run or a blank line closes a span; a line starting with its run, a fence."""

    __slots__ = ("_fence", "_may_be_fence", "_span", "_starts_line", "pending_chunks")

    def __init__(self) -> None:
        self.pending_chunks = ["\n"]  # callers that append must call `process_pending` past `BATCH_SIZE`
        self._fence = ""  # the run that opened it
        self._span = ""
        self._may_be_fence = False  # the span is a fence if its line ends first
        self._starts_line = False  # if False, only a language name may follow on the line

    def add_text(self, text: str) -> None:
        self.pending_chunks.append(text)
        if len(self.pending_chunks) > BATCH_SIZE:
            self.process_pending()

    def reset_state(self) -> None:
        self.pending_chunks[:], self._fence, self._span = ["\n"], "", ""

    def copy(self) -> "MarkdownCodeTracker":
        tracker = MarkdownCodeTracker()
        tracker.pending_chunks, tracker._fence, tracker._span = [*self.pending_chunks], self._fence, self._span
        tracker._may_be_fence, tracker._starts_line = self._may_be_fence, self._starts_line
        return tracker

    def is_open(self) -> bool:
        """Return whether code is open. Call it only before markup: the last backtick run is treated as complete."""
        self.process_pending(run_has_ended=True)
        return bool(self._span or self._fence)

    def is_in_fence(self) -> bool:
        return self.is_open() and bool(self._fence)

    def is_at_span_start(self) -> bool:
        self.process_pending()
        run = self.pending_chunks[0].lstrip(WHITESPACE)
        return run.startswith("`") and len(run) < _FENCE_LENGTH and not (self._span or self._fence)

    def process_pending(self, *, run_has_ended: bool = False) -> None:
        """Process all but the last run, which may still grow. It stays pending, with its whitespace abbreviated."""
        text = "".join(self.pending_chunks)
        stable_text = text.rstrip(text[-1]) if text.endswith(("`", "~")) and not run_has_ended else text
        offset = 0
        run = self._find_next_run(stable_text, 0) if "`" in stable_text or "~" in stable_text else None
        while run is not None:
            between = stable_text[offset : run.start()]
            self._process_text(between)
            self._process_run(run[0][:_MAX_RUN_LENGTH], starts_line=between.rstrip(" \t\r").endswith("\n"))
            offset = run.end()
            run = self._find_next_run(stable_text, offset)
        self._process_text(stable_text[offset:])
        whitespace = stable_text[len(stable_text.rstrip(WHITESPACE)) :]
        self.pending_chunks[:] = [
            ("\n" if "\n" in whitespace else whitespace[:1]) + text[len(stable_text) :][:_MAX_RUN_LENGTH]
        ]

    def _find_next_run(self, text: str, offset: int) -> re.Match[str] | None:
        """Find the next delimiter run. Outside code, single-line spans change no state, and are skipped in one step."""
        short_spans = None if self._span or self._fence else _SHORT_SPANS.match(text, offset)
        return _DELIMITER_RUN.search(text, short_spans.end() if short_spans else offset)

    def _process_text(self, text: str) -> None:
        if not self._span:
            return
        if not self._starts_line and " " in text.partition("\n")[0]:
            self._may_be_fence = False
        if "\n" in text:
            if self._may_be_fence:
                self._fence, self._span = self._span, ""
            elif _BLANK_LINE.search(text):
                self._span = ""

    def _process_run(self, run: str, *, starts_line: bool) -> None:
        is_fence = starts_line and len(run) >= _FENCE_LENGTH
        if self._fence:
            self._fence = "" if is_fence and run.startswith(self._fence) else self._fence
        elif run == self._span:
            self._span = ""
        elif run.startswith("~"):
            self._fence, self._span = (run, "") if is_fence else ("", self._span)
        elif is_fence or not self._span:
            self._span, self._may_be_fence, self._starts_line = run, len(run) >= _FENCE_LENGTH, starts_line
