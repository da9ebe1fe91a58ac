"""Matches the client's stop strings against the response content."""

import re
from collections.abc import Callable, Sequence

from tailrace.parsing.events import CallEnd, Event, Finish, FinishReason, Notice, Text
from tailrace.parsing.parser import DialectParser, is_in_content
from tailrace.parsing.patterns import WHITESPACE

_NOTICES_PRECEDING_TEXT = ("unknown_tool", "not_a_call", "quoted_call", "invalid_call")  # notice kinds
_MAX_PADDING = 16  # characters of whitespace
_SPACE_OR_WORD = re.compile(f"[{WHITESPACE}]|[^{WHITESPACE}]+")


class StopChecker:
    """Ends a response at the first complete stop string in its content.

    It filters parser events, not raw text, so reasoning and tool arguments never match, and the result depends only on
    the order of the events, not on how the engine split them into steps.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched_stop: str | None = None
        self.stops = stops
        self._buffer = ""  # the content suffix that may be a prefix of a stop string
        self._pending_notices: list[tuple[int, Notice]] = []  # with each text's offset in `_buffer`
        self._finish_reason: FinishReason = "stop"

    def wrap_parser_feed(self, parser: DialectParser) -> Callable[[str], list[Event]]:
        """Return a wrapper of `parser.feed` that also matches stop strings in long runs of whitespace.

        The parser buffers trailing whitespace, which may be padding before a call, so a model that outputs only
        whitespace would never stop. No dialect has `_MAX_PADDING` characters of padding, so a longer run is content.
        """
        if not any(stop[-1] in WHITESPACE for stop in self.stops):
            return parser.feed
        whitespace = ""

        def feed(text: str) -> list[Event]:
            nonlocal whitespace
            events, fed_length = list[Event](), 0
            for segment in _SPACE_OR_WORD.finditer(text):
                whitespace = whitespace + segment[0] if segment[0] in WHITESPACE else ""
                if whitespace and len(whitespace) % _MAX_PADDING == 0:
                    events += parser.feed(text[fed_length : segment.end()])
                    fed_length = segment.end()
                    unfiltered = "".join(event.text for event in events if isinstance(event, Text))
                    if is_in_content(parser) and self._find_first_match(self._buffer + unfiltered + whitespace):
                        return [*events, Text(whitespace)]
                    whitespace = whitespace[-_MAX_PADDING * _MAX_PADDING :]
            return events + parser.feed(text[fed_length:])

        return feed

    def filter_events(self, events: list[Event]) -> list[Event]:
        """Return the events that can be sent now. After a match, the last is a `Finish` that ends the response."""
        if not self.stops:
            return events
        output: list[Event] = []
        for event in events:
            if isinstance(event, Text):
                text = self._buffer + event.text
                if match := self._find_first_match(text):
                    self.matched_stop = text[match]
                    return [*output, *self._emit_text(text[: match.start]), Finish(self._finish_reason)]
                safe_length = self._find_partial_match(text)
                output += self._emit_text(text[:safe_length])
                self._buffer = text[safe_length:]
            elif isinstance(event, Notice):
                if event.kind in _NOTICES_PRECEDING_TEXT:
                    self._pending_notices.append((len(self._buffer), event))
                else:
                    output.append(event)
            else:  # a match cannot span a call, reasoning or the end
                output += [*_build_text_events(self._buffer), *(notice for _, notice in self._pending_notices), event]
                self._buffer, self._pending_notices = "", []
                if isinstance(event, CallEnd):
                    self._finish_reason = "length" if event.status == "cut" else "tool_calls"
        return output

    def _emit_text(self, text: str) -> list[Event]:
        """Return the events for `text`. A notice is sent with the start of its text, or never if that is truncated."""
        if not self._pending_notices:
            return _build_text_events(text)
        emitted_length = len(text.rstrip())
        ready_notices = [notice for start, notice in self._pending_notices if start < emitted_length]
        self._pending_notices = [
            (max(0, start - len(text)), notice) for start, notice in self._pending_notices if start >= emitted_length
        ]
        return [*ready_notices, *_build_text_events(text)]

    def _find_first_match(self, text: str) -> slice | None:
        """Return the match that ends first, which is the one that character-by-character input would find."""
        spans = [slice(start, start + len(stop)) for stop in self.stops if (start := text.find(stop)) >= 0]
        return min(spans, key=lambda span: (span.stop, span.start), default=None)

    def _find_partial_match(self, text: str) -> int:
        earliest = len(text)
        for stop in self.stops:
            start = text.find(stop[0], max(0, len(text) - len(stop) + 1), earliest)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, earliest)
            if start >= 0:
                earliest = start
        return earliest


def _build_text_events(text: str) -> list[Event]:
    return [Text(text)] if text else []
