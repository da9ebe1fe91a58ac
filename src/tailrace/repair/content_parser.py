"""Extracts the tool calls and reasoning that an upstream left unparsed in one text segment.

With a known dialect, this is the standard parser. Otherwise a detector runs first. It uses the same `Scanner` and
`EventEmitter`, and forwards text until it finds a marker whose call prefix identifies a dialect. That dialect's parser
then continues from the same offset to the end of the text:

    <think>Look it up.</think>One moment.<tool_call>{"name": "tide"}</tool_call>
    detector ............................  hermes ..............................

So only the scanner handles chunk boundaries, no text is scanned twice, and all parser invariants hold. The detector is
more conservative than a dialect's parser, since the intended format is unknown. It extracts no call from Markdown code,
or from content that starts like JSON.
"""

from enum import Enum, auto
from functools import cache

from tailrace.parsing.call_policy import CallPolicy
from tailrace.parsing.compiled_dialect import CompiledDialect, compile_dialect
from tailrace.parsing.dialect import Dialect, Span
from tailrace.parsing.event_emitter import EventEmitter
from tailrace.parsing.events import EndReason, Event, Notice, Text
from tailrace.parsing.markers import compile_markers, get_marker_variants
from tailrace.parsing.reasoning import scan_past_literal_tags
from tailrace.parsing.scanner import ParseCoroutine, Scanner
from tailrace.parsing.section_parser import SectionParser
from tailrace.parsing.turn_parser import TurnParser
from tailrace.repair.dialect_markers import CallMarker, get_marker_index

UNKNOWN_DIALECT_NAME = "any with a marker"  # records store it, for a dialect that is detected in each reply

_DATA_PREFIX = compile_markers((None, ('{ "', '[ "', "[ {", "[ [", "[{name}(")))
_EMPTY_PATTERN = compile_markers((None, ()))
_UNMATCHED_END_TAG_MESSAGE = (
    "The content has a reasoning end tag but no start tag, so the text before it was sent as content. "
    "If this model's replies start inside reasoning, pass --in-reasoning or in_reasoning=True."
)


class SegmentStart(Enum):
    """The context in which a text segment starts."""

    CONTENT = auto()
    AFTER_CALL = auto()  # after an upstream-parsed call
    OPEN_REASONING = auto()  # in the content, inside reasoning that the prompt opened
    REASONING_FIELD = auto()


class ContentParser:
    def __init__(self, dialect: Dialect | None, policy: CallPolicy, start: SegmentStart) -> None:
        self.dialect = dialect  # set by detection if None
        self._policy = policy
        self._start = start
        self._parses_calls = bool(policy.tool_set) or policy.allows_unknown_tools
        self._marker_index = get_marker_index()
        self._emitter = EventEmitter(single_call=False, offset_map=None)
        self._scanner = Scanner(self._parse_segment)
        if start is SegmentStart.OPEN_REASONING:
            self._emitter.write_markup()
        if start in (SegmentStart.OPEN_REASONING, SegmentStart.REASONING_FIELD):
            self._emitter.channel = self._emitter.reasoning

    @property
    def is_in_call(self) -> bool:
        return self._emitter.is_in_call

    def feed(self, text: str) -> list[Event]:
        self._scanner.feed_chunk(text)
        return self._drain_events()

    def finish(self, end: EndReason) -> list[Event]:
        """Flush all buffered events. The last event is a `Finish`."""
        self._scanner.finish_input(end)
        self._emitter.finish_reply(end)
        if self._start is SegmentStart.REASONING_FIELD:  # this field needs no end tag
            return [event for event in self._drain_events() if event != Notice("unclosed_reasoning", "")]
        return self._drain_events()

    def finish_before_call(self) -> list[Event]:
        """Flush before an upstream-parsed call. A leftover start tag of that call is treated as markup."""
        events = self.finish("abort")[:-1]
        buffered = "".join(event.text for event in events if isinstance(event, Text)).strip()
        if buffered and self._marker_index.call_delimiters.full_regex.fullmatch(buffered):
            return [*(event for event in events if not isinstance(event, Text | Notice)), Notice("drift", buffered)]
        return events

    def _drain_events(self) -> list[Event]:
        events = self._emitter.events[:]
        self._emitter.events.clear()
        return events

    def _parse_segment(self, scanner: Scanner) -> ParseCoroutine[None]:
        if self._start is SegmentStart.AFTER_CALL:
            yield from self._skip_leftover_end_tags(scanner)
        self.dialect = self.dialect or (yield from self._detect_dialect(scanner))
        if self.dialect:
            yield from TurnParser(
                self._compile_dialect(self.dialect), self._policy, self._emitter, in_reasoning=False
            ).parse_turn(scanner)

    def _compile_dialect(self, dialect: Dialect) -> CompiledDialect:
        return compile_dialect(dialect, self._parses_calls)

    def _skip_leftover_end_tags(self, scanner: Scanner) -> ParseCoroutine[None]:
        while True:
            self._emitter.write_text((yield from scanner.consume_whitespace())[0])
            match = yield from scanner.peek_match(self._marker_index.call_delimiters)
            if not match or (
                yield from scanner.peek_match(self._marker_index.get_stop_pattern((), True))
            ):  # starts another call
                return
            end_tag = scanner.consume_chars(len(match[0]))
            self._emitter.write_markup(end_tag, Notice("drift", end_tag))

    # Dialect detection. Each coroutine returns the detected dialect, or None.

    def _detect_dialect(self, scanner: Scanner) -> ParseCoroutine[Dialect | None]:
        emitter, initial_pattern = self._emitter, self._marker_index.initial_pattern
        end_tags = self._marker_index.reasoning_end_tags
        while True:
            emitter.write_text((yield from scanner.consume_whitespace())[0])
            match = yield from scanner.peek_match(initial_pattern)
            label = initial_pattern.get_label(match) if match else None
            if isinstance(label, Dialect):
                return label
            if match and label:
                emitter.write_markup(scanner.consume_chars(len(match[0])))
                emitter.channel, end_tags = emitter.reasoning, get_marker_variants(label.closer)
            if emitter.channel is emitter.reasoning:
                if dialect := (yield from self._scan_reasoning(scanner, end_tags)):
                    return dialect
                if scanner.is_exhausted:
                    return None
            elif match:
                emitter.write_markup(scanner.consume_chars(len(match[0])))
            else:
                return (yield from self._scan_content(scanner))

    def _scan_reasoning(self, scanner: Scanner, end_tags: tuple[str, ...]) -> ParseCoroutine[Dialect | None]:
        emitter, stop_pattern = self._emitter, self._marker_index.get_stop_pattern(end_tags, self._parses_calls)
        code_tracker = emitter.reasoning.code_tracker
        while match := (yield from scan_past_literal_tags(scanner, stop_pattern, None, emitter.sink, code_tracker)):
            call_marker = stop_pattern.get_label(match)
            if call_marker is None:  # an end tag
                emitter.write_markup(scanner.consume_chars(len(match[0])))
                emitter.channel = emitter.content
                return None
            if dialect := (yield from _match_dialect(scanner, call_marker)):
                return _override_reasoning_end_tags(dialect, end_tags)
            emitter.write_text(scanner.consume_chars(len(match[0])))
        return None

    def _scan_content(self, scanner: Scanner) -> ParseCoroutine[Dialect | None]:
        emitter, has_reported = self._emitter, self._emitter.reasoning.has_started
        is_data = yield from scanner.peek_match(_DATA_PREFIX)
        stop_pattern = (
            _EMPTY_PATTERN
            if is_data
            else self._marker_index.get_stop_pattern(self._marker_index.reasoning_end_tags, self._parses_calls)
        )
        while match := (yield from scanner.scan_until(stop_pattern, emitter.sink)):
            marker, call_marker = match[0], stop_pattern.get_label(match)
            if emitter.is_in_code():
                pass
            elif call_marker is None:
                if not has_reported:
                    emitter.emit_notice(Notice("upstream_fault", marker, _UNMATCHED_END_TAG_MESSAGE))
                has_reported = True
            elif dialect := (yield from _match_dialect(scanner, call_marker)):
                return dialect
            elif call_marker.wrapper_dialect:
                if (
                    yield from SectionParser(
                        scanner, emitter, self._compile_dialect(call_marker.wrapper_dialect), self._policy
                    ).parse_section()
                ):
                    return call_marker.wrapper_dialect
                continue
            emitter.write_text(scanner.consume_chars(len(marker)))
        return None


def _match_dialect(scanner: Scanner, call_marker: CallMarker) -> ParseCoroutine[Dialect | None]:
    match = yield from scanner.peek_match(call_marker.prefix_pattern)
    return call_marker.prefix_pattern.get_label(match) if match else None


@cache
def _override_reasoning_end_tags(dialect: Dialect, end_tags: tuple[str, ...]) -> Dialect:
    """Return `dialect` with `end_tags` as its reasoning end tags, since the open reasoning may use other tags."""
    start_tags = dialect.reasoning[0].opener if dialect.reasoning else "<think>"
    return dialect if dialect.message_start else dialect.with_reasoning(Span(start_tags, end_tags))
