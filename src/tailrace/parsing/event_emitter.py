"""Emits the reply's events, deferring tentative calls until it ends. It receives all input once, in order."""

from enum import Enum, auto
from typing import NamedTuple

from tailrace.parsing.call_builder import CallBuilder
from tailrace.parsing.events import CallStatus, EndReason, Event, Finish, Notice, Reasoning, Text
from tailrace.parsing.offsets import OffsetMap, StretchKind
from tailrace.parsing.patterns import WHITESPACE
from tailrace.parsing.scanner import Sink
from tailrace.parsing.text_emitter import OffsetTrackingTextEmitter, TextEmitter


class _DeferredKind(Enum):
    TEXT = auto()  # whether or not the tentative calls are accepted
    MARKUP = auto()  # likewise
    TENTATIVE = auto()  # a call or its markup if accepted, and otherwise text


class _DeferredSegment(NamedTuple):
    kind: _DeferredKind
    channel: TextEmitter
    raw: str
    call: CallBuilder | None = None
    rejection_notice: Notice | None = None


class EventEmitter:
    def __init__(self, *, single_call: bool, offset_map: OffsetMap | None) -> None:
        self.events: list[Event] = []
        self.offset_map = offset_map
        self.content = (
            OffsetTrackingTextEmitter(Text, self.events, offset_map) if offset_map else TextEmitter(Text, self.events)
        )
        self.reasoning = (
            OffsetTrackingTextEmitter(Reasoning, self.events, offset_map)
            if offset_map
            else TextEmitter(Reasoning, self.events)
        )
        self.channel = self.content
        self.is_in_call = self.has_truncated_call = False
        self.has_invalid_call = False  # later calls may be quoted inside the invalid call's string
        self._single_call = single_call
        self._call_count = 0
        self._fingerprints: set[int] = set()
        self._deferred: list[_DeferredSegment] = []
        self._has_fence_ended = False  # the closing fence is among the deferred segments

    # Text and markup

    @property
    def sink(self) -> Sink:
        """The fastest function that writes to the current channel."""
        return self.write_text if self._deferred else self.channel.write_text

    def write_text(self, text: str) -> None:
        if not text:
            return
        if self._deferred and not text.strip(WHITESPACE):
            self._deferred.append(_DeferredSegment(_DeferredKind.TEXT, self.channel, text))
            return
        self.reject_tentative_calls()
        self.channel.write_text(text)

    def write_markup(self, raw: str = "", notice: Notice | None = None, kind: StretchKind = "markup") -> None:
        if self._deferred and kind == "markup":
            self._deferred.append(_DeferredSegment(_DeferredKind.MARKUP, self.channel, raw))
        else:
            self.reject_tentative_calls()
            self.content.handle_markup()
            self.reasoning.handle_markup()
            if self.offset_map is not None:
                start, stop = self.offset_map.advance_cursor(len(raw))
                self.offset_map.add_range(kind, start, stop)
        if notice:
            self.emit_notice(notice, -len(raw))

    def drop_text(self, notice: Notice) -> None:
        """Omit `notice.raw` from the reply, and emit `notice`."""
        self.write_markup(notice.raw, notice, "dropped")

    def emit_notice(self, notice: Notice, length: int = 0, start: int | None = None) -> None:
        """Emit `notice` for `length` characters from `start` (default: the cursor), backwards if `length` < 0."""
        self.events.append(notice)
        if self.offset_map is not None:
            anchor = self.offset_map.cursor if start is None else start
            self.offset_map.link_event(notice, "notice", min(anchor, anchor + length), max(anchor, anchor + length))

    def is_in_code(self) -> bool:
        return (
            self.channel is self.content
            and not self._has_fence_ended
            and self.content.has_started
            and self.content.code_tracker.is_open()
        )

    # Calls

    @property
    def can_accept_call(self) -> bool:
        return not (self._single_call and self._call_count)

    @property
    def has_calls(self) -> bool:
        return self._call_count > 0

    def is_duplicate_call(self, call: CallBuilder) -> bool:
        return call.fingerprint in self._fingerprints

    def start_call(self, call: CallBuilder) -> None:
        call.start_streaming(self._call_count, self.events)
        self._call_count += 1

    def end_call(self, call: CallBuilder, status: CallStatus, reason: Notice | None = None) -> None:
        call.finish_streaming(status, reason)
        self._fingerprints.add(call.fingerprint)

    # Tentative calls

    @property
    def has_tentative_calls(self) -> bool:
        return bool(self._deferred)

    def defer_tentative_call(
        self, raw: str, call: CallBuilder | None = None, rejection_notice: Notice | None = None
    ) -> None:
        """Defer a complete call, or markup around one, until it is accepted or rejected."""
        self._deferred.append(_DeferredSegment(_DeferredKind.TENTATIVE, self.channel, raw, call, rejection_notice))

    def defer_fence_end(self, raw: str) -> None:
        self._deferred.append(_DeferredSegment(_DeferredKind.TEXT, self.channel, raw))
        self._has_fence_ended = True

    def reject_tentative_calls(self) -> None:
        if self._deferred:
            self._resolve_tentative_calls(is_accepted=False)

    def finish_reply(self, end: EndReason) -> None:
        self._resolve_tentative_calls(is_accepted=end == "stop")
        self.reasoning.flush_whitespace()
        self.content.flush_whitespace()
        if self.channel is self.reasoning and self.reasoning.has_started:
            self.emit_notice(Notice("unclosed_reasoning", ""))
        is_truncated = end == "length" or self.has_truncated_call
        self.events.append(Finish("length" if is_truncated else "tool_calls" if self._call_count else "stop"))
        if self.offset_map is not None:
            self.offset_map.link_event(self.events[-1], "markup", self.offset_map.cursor, self.offset_map.cursor)

    def _resolve_tentative_calls(self, *, is_accepted: bool) -> None:
        deferred, self._deferred, self._has_fence_ended = self._deferred, [], False
        for kind, channel, raw, call, rejection_notice in deferred:
            if kind is _DeferredKind.TEXT or (kind is _DeferredKind.TENTATIVE and not is_accepted):
                if rejection_notice:
                    self.emit_notice(rejection_notice, len(raw))
                channel.write_text(raw)
            elif call is None:
                self.write_markup(raw)
            elif self.can_accept_call:
                self.write_markup()
                self.start_call(call)
                self.end_call(call, "complete")
            else:
                self.drop_text(Notice("extra_call", raw))
