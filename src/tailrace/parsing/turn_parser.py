"""The top-level parser for a model's turn: reasoning, content and the tool call sections among them."""

from typing import Final

from tailrace.parsing.call_policy import CallPolicy
from tailrace.parsing.compiled_dialect import CompiledDialect, MarkerRole, ReasoningEndPatterns
from tailrace.parsing.dialect import Span
from tailrace.parsing.event_emitter import EventEmitter
from tailrace.parsing.events import Notice
from tailrace.parsing.markers import get_marker_variants, has_control_token
from tailrace.parsing.patterns import Match, PatternAtom, StreamingPattern, build_exact_atoms
from tailrace.parsing.reasoning import is_literal_tag, scan_past_literal_tags
from tailrace.parsing.scanner import ParseCoroutine, Scanner, combine_sinks
from tailrace.parsing.section_parser import SectionParser

_FENCE_END: Final = StreamingPattern(
    (None, [*build_exact_atoms(mark * 3), PatternAtom(mark + "{0,61}+", 61, is_extensible=True)]) for mark in "`~"
)


class TurnParser:
    def __init__(
        self, compiled_dialect: CompiledDialect, policy: CallPolicy, emitter: EventEmitter, *, in_reasoning: bool
    ) -> None:
        self._compiled_dialect = compiled_dialect
        self._policy = policy
        self._emitter = emitter
        self._in_answer = False
        self._has_reported_no_tools = False
        if in_reasoning and compiled_dialect.dialect.reasoning:
            emitter.write_markup()
            emitter.channel = emitter.reasoning

    def parse_turn(self, scanner: Scanner) -> ParseCoroutine[None]:
        return self._parse_messages(scanner) if self._compiled_dialect.is_message_based else self._parse_reply(scanner)

    # Dialects without message headers

    def _parse_reply(self, scanner: Scanner) -> ParseCoroutine[None]:
        emitter, stop_pattern = self._emitter, self._compiled_dialect.content_markers
        if emitter.channel is emitter.reasoning:
            yield from self._parse_reasoning(scanner, None)
        while not scanner.is_exhausted:
            if not emitter.content.has_started and (yield from self._parse_leading_marker(scanner)):
                continue
            match = yield from scanner.scan_until(stop_pattern, emitter.sink)
            if not match:
                return
            role = stop_pattern.get_label(match)
            if role is MarkerRole.CALL:
                yield from self._parse_section(scanner)
            elif role is MarkerRole.MARKUP:
                emitter.write_markup(scanner.consume_chars(len(match[0])))
            elif role is MarkerRole.CALL_WITHOUT_TOOLS:
                self._emit_call_without_tools(scanner.consume_chars(len(match[0])))
            else:
                yield from self._parse_end_tag(scanner, match, is_stray=role is MarkerRole.REASONING_END)

    def _parse_leading_marker(self, scanner: Scanner) -> ParseCoroutine[bool]:
        """Parse one marker that is recognized only before any content. Return False if there is none."""
        emitter, leading_markers = self._emitter, self._compiled_dialect.leading_markers
        emitter.write_text((yield from scanner.consume_whitespace())[0])
        match = yield from scanner.peek_match(leading_markers)
        if not match:
            return False
        role, length = leading_markers.get_label(match), len(match[0])
        if isinstance(role, Span):
            emitter.reject_tentative_calls()
            if emitter.content.has_started:
                return False
            emitter.write_markup(scanner.consume_chars(length))
            emitter.channel = emitter.reasoning
            yield from self._parse_reasoning(scanner, role)
        elif role in (MarkerRole.REASONING_END, MarkerRole.ANSWER_START):
            self._in_answer |= role is MarkerRole.ANSWER_START
            emitter.write_markup(scanner.consume_chars(length))
        elif role in (MarkerRole.UNMARKED_CALL, MarkerRole.FENCE):
            yield from self._parse_section(
                scanner, fence=scanner.consume_chars(length) if role is MarkerRole.FENCE else ""
            )
        else:
            return False
        return True

    def _parse_end_tag(self, scanner: Scanner, match: Match, *, is_stray: bool) -> ParseCoroutine[None]:
        """Parse an answer's end tag, or a stray one of reasoning. If text follows, the content only quotes it."""
        emitter, stop_pattern = self._emitter, self._compiled_dialect.content_markers
        end_tag = scanner.consume_chars(len(match[0]))
        whitespace, char = yield from scanner.consume_whitespace()
        following = yield from scanner.peek_match(stop_pattern)
        is_before_markup = following is not None and (
            is_stray or stop_pattern.get_label(following) in (MarkerRole.CALL, MarkerRole.CALL_WITHOUT_TOOLS)
        )
        if (is_stray or self._in_answer) and (not char or is_before_markup or scanner.ends_inside(stop_pattern)):
            self._in_answer &= is_stray
            emitter.write_markup(end_tag)
        else:
            emitter.write_text(end_tag)
        emitter.write_text(whitespace)

    def _emit_call_without_tools(self, marker: str) -> None:
        if not self._has_reported_no_tools:
            message = "The model began a call, but no tools were offered, so it was left as text."
            self._emitter.emit_notice(Notice("not_a_call", marker, message), len(marker))
        self._has_reported_no_tools = True
        self._emitter.write_text(marker)

    def _parse_section(self, scanner: Scanner, *, message_start: str = "", fence: str = "") -> ParseCoroutine[bool]:
        """Parse a section, and the closing fence around it. Return True if it had a call, accepted or not."""
        emitter = self._emitter
        section = SectionParser(scanner, emitter, self._compiled_dialect, self._policy)
        has_call = yield from section.parse_section(message_start=message_start, fence=fence)
        if emitter.has_tentative_calls and emitter.is_in_code() and emitter.content.code_tracker.is_in_fence():
            emitter.write_text((yield from scanner.consume_whitespace())[0])
            if match := (yield from scanner.consume_match(_FENCE_END)):
                emitter.defer_fence_end(match[0])
        return has_call

    # Reasoning

    def _parse_reasoning(self, scanner: Scanner, span: Span | None) -> ParseCoroutine[None]:
        """Parse from after the start tag of `span`, or of the prompt if None. Unclosed reasoning stays open."""
        emitter, end_patterns = self._emitter, self._compiled_dialect.get_reasoning_end_patterns(span)
        if span is None:
            emitter.write_text((yield from scanner.consume_whitespace())[0])
            if repeated := (yield from scanner.consume_match(self._compiled_dialect.reasoning_start)):
                emitter.write_markup(repeated[0])
        match = yield from scan_past_literal_tags(
            scanner,
            end_patterns.end_tag_or_call,
            MarkerRole.REASONING_END,
            emitter.sink,
            emitter.reasoning.code_tracker,
        )
        if match and end_patterns.end_tag_or_call.get_label(match) is MarkerRole.CALL:
            match = yield from self._parse_reasoning_with_calls(scanner, end_patterns)
        if match:
            self._in_answer |= match[0] in get_marker_variants(
                (self._compiled_dialect.dialect.answer or Span("")).opener
            )
            emitter.write_markup(scanner.consume_chars(len(match[0])))
            emitter.channel = emitter.content

    def _parse_reasoning_with_calls(
        self, scanner: Scanner, end_patterns: ReasoningEndPatterns
    ) -> ParseCoroutine[Match | None]:
        """Parse tentative calls with a nested scanner, so that the end tag ends reasoning even inside their strings."""
        emitter = self._emitter
        call_scanner, had_invalid_call = (
            Scanner(self._parse_tentative_calls, scanner.position if emitter.offset_map else None),
            emitter.has_invalid_call,
        )
        code_tracker = emitter.reasoning.code_tracker.copy()  # the original lags while a call is deferred
        match = yield from scan_past_literal_tags(
            scanner,
            end_patterns.end_tag,
            MarkerRole.REASONING_END,
            combine_sinks(call_scanner.feed_chunk, code_tracker.add_text),
            code_tracker,
        )
        call_scanner.finish_input("abort" if match else scanner.end or "abort")
        emitter.has_invalid_call = had_invalid_call
        return match

    def _parse_tentative_calls(self, scanner: Scanner) -> ParseCoroutine[None]:
        while (yield from scanner.scan_until(self._compiled_dialect.call_start, self._emitter.sink)):
            yield from self._parse_section(scanner)

    # Message-based dialects

    def _parse_messages(self, scanner: Scanner) -> ParseCoroutine[None]:
        """Parse messages whose headers give their channel. The prompt has already started the first message."""
        emitter, stop_pattern = self._emitter, self._compiled_dialect.message_markers
        if emitter.channel is emitter.content:
            yield from self._parse_message_headers(scanner)
        while True:
            is_reasoning = emitter.channel is emitter.reasoning
            match = yield from scanner.scan_until(stop_pattern, emitter.sink)
            if not match:
                return
            role = stop_pattern.get_label(match)
            if role is MarkerRole.CALL_IN_MESSAGE:
                emitter.write_text(scanner.consume_chars())
                yield from self._parse_section(scanner)
            elif (
                role is MarkerRole.MARKUP
                and is_reasoning
                and (yield from is_literal_tag(scanner, match, emitter.reasoning.code_tracker))
            ):
                emitter.write_text(scanner.consume_chars(len(match[0])))
            else:
                if role is MarkerRole.MARKUP:
                    emitter.write_markup(scanner.consume_chars(len(match[0])))
                yield from self._parse_message_headers(scanner)

    def _parse_message_headers(self, scanner: Scanner) -> ParseCoroutine[None]:
        """Parse headers and call messages, up to the body of a message that is not a call."""
        emitter, compiled_dialect = self._emitter, self._compiled_dialect
        emitter.channel = emitter.content
        while True:
            emitter.write_text((yield from scanner.consume_whitespace())[0])
            scanner.start_recording()
            while (yield from scanner.consume_match(compiled_dialect.message_start)):
                yield from scanner.consume_whitespace()
            start = scanner.stop_recording()
            role = yield from self._parse_message_header(scanner, start)
            if role is MarkerRole.MARKUP:
                continue
            if role is not None:
                emitter.channel = emitter.reasoning if role is MarkerRole.REASONING_START else emitter.content
                emitter.content.code_tracker.reset_state()
                return
            is_truncated = scanner.end not in (None, "stop") or (scanner.is_exhausted and has_control_token(start))
            if start and is_truncated:  # only the rest of the header is a partial marker
                emitter.write_markup(start)
                start = ""
            if not (yield from self._parse_section(scanner, message_start=start)):
                return

    def _parse_message_header(self, scanner: Scanner, start: str) -> ParseCoroutine[MarkerRole | None]:
        """Parse a header that is not a call's, and return its role. One with no message after it is `MARKUP`."""
        for pattern in (self._compiled_dialect.message_header, self._compiled_dialect.malformed_message_header):
            if match := (yield from scanner.peek_match(pattern)):
                role = pattern.get_label(match)
                if role is MarkerRole.CALL:
                    return None
                self._emitter.write_markup(start)
                notice = (
                    Notice("drift", match[0]) if pattern is self._compiled_dialect.malformed_message_header else None
                )
                self._emitter.write_markup(scanner.consume_chars(len(match[0])), notice)
                return role
        return None
