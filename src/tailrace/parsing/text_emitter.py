"""Emits content and reasoning deltas, removing the whitespace that only pads markup."""

from tailrace.parsing.events import Event, Reasoning, Text
from tailrace.parsing.markdown import BATCH_SIZE, MarkdownCodeTracker
from tailrace.parsing.offsets import OffsetMap, StretchKind
from tailrace.parsing.patterns import WHITESPACE


class TextEmitter:
    """Emits text, buffering trailing whitespace until it is known not to be padding."""

    __slots__ = (
        "_event_type",
        "_events",
        "_is_after_markup",
        "_is_passthrough",
        "_pending_whitespace",
        "_whitespace_before_markup",
        "code_tracker",
        "has_started",
    )

    def __init__(self, event_type: type[Text | Reasoning], events: list[Event]) -> None:
        self.has_started = False
        self.code_tracker = MarkdownCodeTracker()
        self._event_type = event_type
        self._events = events
        self._pending_whitespace: list[str] = []
        self._whitespace_before_markup = ""  # emitted only if text also follows the markup
        self._is_after_markup = False
        self._is_passthrough = False  # nothing is buffered

    def write_text(self, text: str) -> None:
        pending_chunks = self.code_tracker.pending_chunks  # `add_text`, inlined for speed
        pending_chunks.append(text)
        if len(pending_chunks) > BATCH_SIZE:
            self.code_tracker.process_pending()
        if self._is_passthrough and text[-1] not in WHITESPACE:
            self._events.append(self._event_type(text))
            return
        body = text.rstrip(WHITESPACE)
        if body:
            output = self._whitespace_before_markup + "".join(self._pending_whitespace) + body
            self._events.append(
                self._event_type(
                    _strip_leading_padding(output) if self._is_after_markup and not self.has_started else output
                )
            )
            self._pending_whitespace.clear()
            self._whitespace_before_markup, self._is_after_markup, self.has_started = "", False, True
        self._is_passthrough = len(body) == len(text)
        if not self._is_passthrough:
            self._pending_whitespace.append(text[len(body) :])

    def handle_markup(self) -> None:
        if self.has_started and not self._is_after_markup:
            self._whitespace_before_markup = "".join(self._pending_whitespace)
        self._pending_whitespace.clear()
        self._is_after_markup, self._is_passthrough = True, False

    def flush_whitespace(self) -> None:
        if self._pending_whitespace and not self._is_after_markup:
            self._events.append(self._event_type("".join(self._pending_whitespace)))


class OffsetTrackingTextEmitter(TextEmitter):
    """Also records offsets. Emitted text is always a suffix of the buffered text, and the remainder is padding."""

    __slots__ = ("_offset_map", "_pending_ranges", "_range_count_before_markup", "_stretch_kind")

    def __init__(self, event_type: type[Text | Reasoning], events: list[Event], offset_map: OffsetMap) -> None:
        super().__init__(event_type, events)
        self._offset_map = offset_map
        self._stretch_kind: StretchKind = "content" if event_type is Text else "reasoning"
        self._pending_ranges: list[tuple[int, int]] = []  # input ranges of the buffered whitespace
        self._range_count_before_markup = 0

    def write_text(self, text: str) -> None:
        start, stop = self._offset_map.advance_cursor(len(text))
        body_stop = start + len(text.rstrip(WHITESPACE))
        super().write_text(text)
        if body_stop > start:
            self._pending_ranges.append((start, body_stop))
            self._record_latest_event()
        if body_stop < stop:
            self._pending_ranges.append((body_stop, stop))

    def handle_markup(self) -> None:
        if self.has_started and not self._is_after_markup:
            self._range_count_before_markup = len(self._pending_ranges)
        self._record_padding(self._range_count_before_markup)
        super().handle_markup()

    def flush_whitespace(self) -> None:
        super().flush_whitespace()
        if self._pending_whitespace and not self._is_after_markup:
            self._record_latest_event()
        self._record_padding(0)

    def _record_latest_event(self) -> None:
        event = self._events[-1]
        assert isinstance(event, Text | Reasoning)
        remaining_length, end, first = len(event.text), self._pending_ranges[-1][1], 0
        while remaining_length:
            start, stop = self._pending_ranges.pop()
            first = max(start, stop - remaining_length)
            self._offset_map.add_range("markup", start, first)
            self._offset_map.add_range(self._stretch_kind, first, stop)
            remaining_length -= stop - first
        self._offset_map.link_event(event, self._stretch_kind, first, end)
        self._range_count_before_markup = 0
        self._record_padding(0)

    def _record_padding(self, kept_count: int) -> None:
        while len(self._pending_ranges) > kept_count:
            start, stop = self._pending_ranges.pop()
            self._offset_map.add_range("markup", start, stop)


def _strip_leading_padding(text: str) -> str:
    """Strip leading whitespace, but only through its last newline if it has one, to preserve indentation."""
    padding = len(text) - len(text.lstrip(WHITESPACE))
    return text[text.rfind("\n", 0, padding) + 1 or padding :]
