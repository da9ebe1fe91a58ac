"""Finds the end of reasoning, for `TurnParser` and for the dialect detector in `repair`.

An end tag closes reasoning, unless it is the entire content of a Markdown code span: then the model is quoting it.
"""

from typing import Final

from tailrace.parsing.markdown import MarkdownCodeTracker
from tailrace.parsing.patterns import Match, StreamingPattern, build_exact_atoms
from tailrace.parsing.scanner import ParseCoroutine, Scanner, Sink

_BACKTICK: Final = StreamingPattern([(None, build_exact_atoms("`"))])


def scan_past_literal_tags[Label](
    scanner: Scanner,
    stop_pattern: StreamingPattern[Label],
    end_tag_label: Label,
    sink: Sink,
    code_tracker: MarkdownCodeTracker,
) -> ParseCoroutine[Match | None]:
    """Write text to `sink` up to the next match of `stop_pattern`, and return that match without consuming it.

    A match labelled `end_tag_label` is written as text if it is literal. Returns None at the end of the input.
    """
    while match := (yield from scanner.scan_until(stop_pattern, sink)):
        if stop_pattern.get_label(match) is not end_tag_label or not (
            yield from is_literal_tag(scanner, match, code_tracker)
        ):
            return match
        sink(scanner.consume_chars(len(match[0])))
    return None


def is_literal_tag(scanner: Scanner, end_tag: Match, code_tracker: MarkdownCodeTracker) -> ParseCoroutine[bool]:
    """Return whether `end_tag` is the entire content of a Markdown code span."""
    return code_tracker.is_at_span_start() and bool((yield from scanner.peek_match(_BACKTICK, len(end_tag[0]))))
