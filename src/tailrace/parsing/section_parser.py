"""The parser for a section: consecutive calls with their wrappers, brackets and separators. Text ends a section.

A call's outer tag, such as `<tool_call>`, is the section's wrapper and not part of the call header. So a missing outer
tag, a related model family's body and two calls in one wrapper need no special cases.

    <tool_calls>  [  {"name": "a"}  ,  {"name": "b"}  ]  </tool_calls>
    PREFIX ........  BETWEEN_CALLS ..................  CLOSED .........

`SectionParser` only reports what it parses to its `CallDispatcher`, which applies the call policy.
"""

from enum import Enum, auto
from typing import Final

from tailrace.parsing.body_parser import BodyParser
from tailrace.parsing.call_builder import CallBuilder
from tailrace.parsing.call_end_validator import CallEndValidator
from tailrace.parsing.call_policy import (
    CallContext,
    CallDispatcher,
    CallDisposition,
    CallMarking,
    CallPolicy,
    get_call_status,
)
from tailrace.parsing.compiled_dialect import CallStartMarker, CompiledDialect
from tailrace.parsing.compiled_frames import (
    ANY_END_TAG,
    CompiledEnvelopeFrame,
    CompiledFrame,
    CompiledGemmaFrame,
    CompiledNestedFrame,
    CompiledTagFrame,
)
from tailrace.parsing.envelope_parser import EnvelopeParser
from tailrace.parsing.event_emitter import EventEmitter
from tailrace.parsing.gemma_parser import GemmaParser
from tailrace.parsing.nested_tag_parser import NestedTagParser
from tailrace.parsing.patterns import Match, StreamingPattern, build_exact_atoms
from tailrace.parsing.scanner import ParseCoroutine, Scanner
from tailrace.parsing.tag_parser import TagParser

_FENCE: Final = StreamingPattern([(None, build_exact_atoms("```"))])
_JSON_FENCE: Final = StreamingPattern([(None, build_exact_atoms("```json")), (None, build_exact_atoms("```"))])
_UNKNOWN_END_TAG: Final = StreamingPattern([(None, ANY_END_TAG)])
_BODY_PARSERS: Final[dict[type, type[BodyParser]]] = {
    CompiledEnvelopeFrame: EnvelopeParser,
    CompiledGemmaFrame: GemmaParser,
    CompiledTagFrame: TagParser,
    CompiledNestedFrame: NestedTagParser,
}


class _SectionState(Enum):
    PREFIX = auto()  # before the first call
    EXPECT_END_TAG = auto()  # after a body whose frame has an end tag
    BETWEEN_CALLS = auto()
    CLOSED = auto()  # only end tags may follow


class _Enclosure(Enum):
    """A construct that a section has opened around its calls."""

    MARKER = auto()
    LIST = auto()
    INNER_FENCE = auto()  # after a marker, where it is only drift
    OUTER_FENCE = auto()  # before any marker, where it may contain an example


class SectionParser:
    def __init__(
        self, scanner: Scanner, emitter: EventEmitter, compiled_dialect: CompiledDialect, policy: CallPolicy
    ) -> None:
        self._scanner = scanner
        self._emitter = emitter
        self._compiled_dialect = compiled_dialect
        self._tool_set = policy.tool_set
        self._dispatcher = CallDispatcher(emitter, policy)
        self._state = _SectionState.PREFIX
        self._enclosures: list[_Enclosure] = []
        self._latest_frame: CompiledFrame | None = None

    def parse_section(self, *, message_start: str = "", fence: str = "") -> ParseCoroutine[bool]:
        """Parse a section after any consumed `message_start` or `fence`. Return True if it had any call."""
        self._enclosures += [_Enclosure.MARKER] * bool(message_start) + [_Enclosure.OUTER_FENCE] * bool(fence)
        self._dispatcher.add_marker(message_start + fence)
        while True:
            whitespace, char = yield from self._scanner.consume_whitespace()
            self._dispatcher.add_text(whitespace)
            if not char or not (yield from self._parse_next(char, whitespace)):
                break
        self._dispatcher.flush_pending()
        return self._latest_frame is not None

    @property
    def _is_marked(self) -> bool:
        return _Enclosure.MARKER in self._enclosures

    @property
    def _open_fence(self) -> _Enclosure | None:
        for enclosure in self._enclosures:
            if enclosure is _Enclosure.INNER_FENCE or enclosure is _Enclosure.OUTER_FENCE:
                return enclosure
        return None

    # Between calls

    def _parse_next(self, char: str, whitespace: str) -> ParseCoroutine[bool]:
        """Parse one markup token or one call. Return False if the section ends here."""
        latest_frame, starts = self._latest_frame, self._compiled_dialect.call_start_markers
        if latest_frame is None and self._dispatcher.is_prefix_too_long:
            return False
        if latest_frame and (yield from self._parse_end_tag(latest_frame, char)):
            return True
        is_in_example = _Enclosure.OUTER_FENCE in self._enclosures  # its entire content is one section
        if self._state is _SectionState.CLOSED and not is_in_example:
            return False
        match = yield from self._scanner.peek_match(starts)
        if not match:
            return (yield from self._parse_punctuation(char, whitespace))
        start = starts.get_label(match)
        if start.header_frame:
            self._emitter.is_in_call = True
            is_call = yield from self._parse_call(start, start.header_frame, match)
            self._emitter.is_in_call = False
            return is_call
        if latest_frame and not is_in_example:  # it opens the next section
            return False
        is_repeated = self._is_marked and latest_frame is None and not self._compiled_dialect.is_message_based
        self._dispatcher.add_marker(self._scanner.consume_chars(len(match[0])), is_drift=start.is_drift or is_repeated)
        self._add_enclosure(_Enclosure.MARKER)
        return True

    def _parse_end_tag(self, frame: CompiledFrame, char: str) -> ParseCoroutine[bool]:
        scanner, dispatcher, fence = self._scanner, self._dispatcher, self._open_fence
        allows_end_tag = (
            self._state is not _SectionState.CLOSED or _Enclosure.LIST in self._enclosures or fence is not None
        )
        if char == "`" and not allows_end_tag:  # some end tags are fences, but this one opens code
            return False
        end_tag = yield from scanner.peek_match(frame.end_tags)
        is_expected = end_tag is not None and self._state is _SectionState.EXPECT_END_TAG
        if fence and not is_expected and (match := (yield from scanner.consume_match(_FENCE))):
            self._enclosures.remove(fence)
            if fence is _Enclosure.OUTER_FENCE:
                self._state = _SectionState.CLOSED
            dispatcher.add_marker(match[0])
        elif end_tag and (match := (yield from scanner.consume_match(frame.end_tags))):
            if frame.end_tags.get_label(match):
                dispatcher.add_marker(match[0], is_drift=self._state is _SectionState.EXPECT_END_TAG)
                self._state, self._enclosures = (
                    _SectionState.CLOSED,
                    [enclosure for enclosure in self._enclosures if enclosure is not _Enclosure.LIST],
                )
            else:
                dispatcher.add_call_end_marker(match[0])
                self._state = (
                    _SectionState.BETWEEN_CALLS if self._state is _SectionState.EXPECT_END_TAG else self._state
                )
        elif (fence and scanner.ends_inside(_FENCE)) or (allows_end_tag and scanner.ends_inside(frame.end_tags)):
            dispatcher.add_call_end_marker(scanner.consume_remaining())
        else:
            return False
        return True

    def _parse_punctuation(self, char: str, whitespace: str) -> ParseCoroutine[bool]:
        """Parse input that is neither an end tag nor the start of a call. Return False if the section ends here."""
        scanner, latest_frame = self._scanner, self._latest_frame
        if latest_frame is None:
            return (yield from self._parse_prefix(char, whitespace))
        is_enclosed = self._is_marked and latest_frame.is_enclosed
        if char == "]" and _Enclosure.LIST in self._enclosures:
            self._state = _SectionState.CLOSED
            self._dispatcher.add_marker(scanner.consume_chars())
        elif char in ",;":
            self._dispatcher.add_marker(scanner.consume_chars())
        elif char in "]}" and (not whitespace or is_enclosed):
            self._dispatcher.add_marker(scanner.consume_chars(), is_drift=True)
        elif is_enclosed and latest_frame.has_keys and (match := (yield from scanner.consume_match(_UNKNOWN_END_TAG))):
            self._dispatcher.add_call_end_marker(match[0], is_drift=True)
        else:
            return False
        return True

    def _parse_prefix(self, char: str, whitespace: str) -> ParseCoroutine[bool]:
        scanner, dispatcher = self._scanner, self._dispatcher
        if char == "[" and _Enclosure.LIST not in self._enclosures:
            self._add_enclosure(_Enclosure.LIST)
            dispatcher.add_marker(scanner.consume_chars())
        elif char == "`" and not self._open_fence and (match := (yield from scanner.consume_match(_JSON_FENCE))):
            self._add_enclosure(_Enclosure.INNER_FENCE if self._is_marked else _Enclosure.OUTER_FENCE)
            dispatcher.add_marker(match[0], is_drift=True)
        else:
            header = yield from scanner.peek_match(self._compiled_dialect.malformed_call_header)
            is_announced = (
                self._is_marked
                and not self._compiled_dialect.is_message_based
                and ("\n" in whitespace or (not whitespace and char == "<"))
            )
            if header or is_announced:
                dispatcher.reject_call_prefix(header[0] if header else "")
            return False
        return True

    def _add_enclosure(self, enclosure: _Enclosure) -> None:
        if enclosure not in self._enclosures:
            self._enclosures.append(enclosure)

    # One call

    def _parse_call(self, start: CallStartMarker, frame: CompiledFrame, header: Match) -> ParseCoroutine[bool]:
        """Parse one call. Return False if no name was parsed, in which case it is text."""
        scanner, dispatcher = self._scanner, self._dispatcher
        is_marked = (
            self._is_marked or start.starts_with_markup or (self._compiled_dialect.is_message_based and bool(header[0]))
        )
        call = CallBuilder(scanner, self._emitter.offset_map)
        validator = CallEndValidator(scanner, call, frame, self._compiled_dialect, self._tool_set)
        body_parser = _BODY_PARSERS.get(type(frame), BodyParser)(scanner, call, frame, validator)
        scanner.start_recording()
        written_name = self._consume_header(call, start, frame, header)
        is_offered = bool(written_name) and self._tool_set.resolve_name(written_name, exact=False) is not None
        name: str | None = written_name
        if not (start.is_terminated and is_marked and written_name):
            is_header = start.starts_with_markup or self._compiled_dialect.is_message_based
            name = yield from body_parser.parse_name(
                written_name, is_marked=is_marked, is_offered=is_offered, is_header=is_header
            )
        if name is None:
            call.end_text()
            resembles_call = is_marked and (
                start.starts_with_markup or is_offered or isinstance(frame, CompiledEnvelopeFrame)
            )
            dispatcher.reject_unnamed_call(
                call, scanner.stop_recording(), is_marked=is_marked, resembles_call=resembles_call
            )
            return False
        call.end_header(name)
        dispatcher.decide_disposition(call, self._build_call_context(start, frame, is_marked))
        if dispatcher.disposition is CallDisposition.STREAMED:
            scanner.stop_recording()
        if start.is_terminated and (duplicate := (yield from scanner.consume_match(frame.header_end))):
            call.report_drift(duplicate[0])
        if is_marked:
            self._add_enclosure(_Enclosure.MARKER)
        yield from self._finish_call(body_parser)
        return True

    def _consume_header(self, call: CallBuilder, start: CallStartMarker, frame: CompiledFrame, header: Match) -> str:
        """Consume `header` and return the tool name in it, which is empty for an envelope."""
        scanner, starts = self._scanner, self._compiled_dialect.call_start_markers
        name, (name_start, name_stop) = starts.get_slot(header, "name"), starts.get_slot_range(header, "name")
        call.label_range(scanner.position + name_start, scanner.position + name_stop)
        scanner.consume_chars(len(header[0]))
        if start.is_drift or self._is_wrapper_missing(frame):
            call.add_notice("drift", header[0] or "{", length=len(header[0]))
        call_id, number = self._compiled_dialect.dialect.call_id, starts.get_slot(header, "n")
        if number and "{n}" in call_id:
            call.id = call_id.replace("{name}", name).replace("{n}", number)
        elif not self._compiled_dialect.is_message_based:  # in a message header, {id} is the channel
            call.id = starts.get_slot(header, "id") or None
        return name

    def _is_wrapper_missing(self, frame: CompiledFrame) -> bool:
        return frame.frame.wrapper is not None and not (self._is_marked or self._latest_frame)

    def _build_call_context(self, start: CallStartMarker, frame: CompiledFrame, is_marked: bool) -> CallContext:
        layout, is_message_based = frame.unmarked_layout, self._compiled_dialect.is_message_based
        is_unmarked_by_design = layout is not None and (layout != "list" or _Enclosure.LIST in self._enclosures)
        return CallContext(
            marking=CallMarking.MARKED
            if is_marked
            else CallMarking.UNMARKED_BY_DESIGN
            if is_unmarked_by_design
            else CallMarking.MARKER_MISSING,
            is_wrapper_missing=self._is_wrapper_missing(frame),
            is_in_code=_Enclosure.OUTER_FENCE in self._enclosures or self._emitter.is_in_code(),
            is_external_namespace=is_message_based and start.is_drift,
            has_own_message=is_message_based and frame.final_end_tags is not None,
        )

    def _finish_call(self, body_parser: BodyParser) -> ParseCoroutine[None]:
        scanner, dispatcher, call, frame, validator = (
            self._scanner,
            self._dispatcher,
            body_parser.call,
            body_parser.frame,
            body_parser.validator,
        )
        # A call quoted in a call to an unknown tool must not be emitted, so that call's raw values are validated too.
        validator.is_enabled = dispatcher.disposition is not CallDisposition.TENTATIVE and (
            dispatcher.disposition is not CallDisposition.TEXT or frame.has_raw_values
        )
        is_closed = (yield from body_parser.parse_arguments()) and (yield from validator.validate_call_end())
        call.end_field()
        call.check_key_syntax()
        status = get_call_status(call, is_closed, scanner.end)
        if status == "cut":
            call.report_dropped(scanner.consume_remaining())
        elif not is_closed and (self._is_marked or dispatcher.disposition is not CallDisposition.TEXT):
            yield from self._skip_invalid_call(call, frame, validator)
        call.end_text()
        dispatcher.finish_call(call, status, scanner.stop_recording())
        self._latest_frame = frame
        self._state = (
            _SectionState.EXPECT_END_TAG if is_closed and frame.call_end_tag_count else _SectionState.BETWEEN_CALLS
        )

    def _skip_invalid_call(
        self, call: CallBuilder, frame: CompiledFrame, validator: CallEndValidator
    ) -> ParseCoroutine[None]:
        """Skip the rest of an invalid call, so that no call quoted in it is emitted."""
        if validator.ending is not None:
            yield from validator.discard_remaining_input("")
            return
        scanner, end_pattern, skipped_parts = (
            self._scanner,
            self._compiled_dialect.get_recovery_pattern(frame),
            list[str](),
        )
        while (match := (yield from scanner.scan_until(end_pattern, skipped_parts.append))) and end_pattern.get_label(
            match
        ):
            skipped_parts.append(scanner.consume_chars())
            if self._tool_set.resolve_name(end_pattern.get_slot(match, "name"), exact=False):
                break
        call.report_dropped("".join(skipped_parts))
