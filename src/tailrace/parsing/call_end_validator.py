"""Validates a call against the text after its arguments, before its final `}` is emitted.

A body can close too early. In `{"cmd": "rm -r ${DIR:-\\"tmp"}/cache"}` one escape is missing, so the object seems to
end after `tmp`, which truncates the command. Only the following text, `/cache"}`, reveals the error.

Another call or the end of generation confirms a call at once. So does an end tag, unless values are raw, since those
may contain end tags. If text follows instead, the rest of the turn is buffered and searched for unmatched syntax.
"""

import re
from typing import Final

from tailrace.parsing.call_boundaries import CallBoundaryResolver, CallEnding, FollowedBy, MarkupIndex
from tailrace.parsing.call_builder import CallBuilder
from tailrace.parsing.compiled_dialect import CallStartMarker, CompiledDialect
from tailrace.parsing.compiled_frames import CompiledFrame, CompiledRawFrame
from tailrace.parsing.patterns import (
    OPTIONAL_WHITESPACE,
    WHITESPACE,
    Match,
    PatternAtom,
    StreamingPattern,
    build_exact_atoms,
)
from tailrace.parsing.scanner import BufferedTail, ParseCoroutine, Scanner
from tailrace.parsing.tools import ToolSet

NEVER_MATCH: Final[StreamingPattern[bool]] = StreamingPattern([])
AMBIGUOUS_VALUE_ERROR: Final = "has a value that contains markup, and the end of that value is ambiguous"

_MAX_LOOKAHEAD_TOKENS: Final = 12  # markup and punctuation tokens between two calls
_PUNCTUATION: Final = ")]},;`"
_ENVELOPE: Final = StreamingPattern([(None, [*build_exact_atoms("{"), OPTIONAL_WHITESPACE, PatternAtom("[\"']")])])
_BRACE: Final = re.compile("[{}]")
_QUOTES: Final = (re.compile(r'(?<!\\)"'), re.compile(r"(?<!\\)'"))
_AFTER_STRING: Final = re.compile(
    rf"""{OPTIONAL_WHITESPACE.regex}(?:[)\]}}]|,{OPTIONAL_WHITESPACE.regex}["']?[\w-]{{1,64}}["']?{OPTIONAL_WHITESPACE.regex}[:=])"""
)


class CallEndValidator:
    """Looks ahead of one call's arguments to verify where they end."""

    def __init__(
        self,
        scanner: Scanner,
        call: CallBuilder,
        frame: CompiledFrame,
        compiled_dialect: CompiledDialect,
        tool_set: ToolSet,
    ) -> None:
        self.is_enabled = True  # False for a tentative call, which any following text rejects
        self.ending: CallEnding | None = None  # set by `resolve_call_end`
        self.has_raw_values = frame.has_raw_values
        self._scanner = scanner
        self._call = call
        self._frame = frame
        self._compiled_dialect = compiled_dialect
        self._tool_set = tool_set

    def validate_call_end(self) -> ParseCoroutine[bool]:
        """Return False if the text after the arguments shows that they ended early, or is truncated and undecided."""
        call = self._call
        if call.is_confirmed or not self.is_enabled:
            return True
        if self.ending is not None:
            return (yield from self._validate_resolved_end(self.ending))
        if (yield from self.is_unambiguous_end(0)):
            return True
        tail, offset = yield from self._scanner.wait_for_tail()
        if self.has_raw_values:
            return self._get_boundary_resolver(tail, offset).is_tail_balanced(offset, tail.end == "stop") or (
                yield from self.discard_remaining_input(AMBIGUOUS_VALUE_ERROR)
            )
        if self._is_string_continuation(tail, offset):
            return call.record_error("has arguments that close too early, perhaps at a quote that was not escaped")
        is_undecided = tail.end != "stop" and (
            self._frame.final_end_tags is not None or tail.text[offset] not in WHITESPACE
        )
        return not is_undecided or (yield from self.discard_remaining_input(""))

    def is_unambiguous_end(self, lookahead: int) -> ParseCoroutine[bool]:
        """Return whether only markup lies between `lookahead` and another call or the end of generation."""
        scanner, frame, starts = self._scanner, self._frame, self._compiled_dialect.call_start_markers
        end_tag_confirms = not (self.has_raw_values and self.is_enabled)
        has_separator = is_closed = False
        pending_end_tag_count = 0 if end_tag_confirms else frame.call_end_tag_count
        needs_start_tag = not end_tag_confirms and frame.is_enclosed and frame.frame.layout == "each"
        punctuation = ("}" if frame.has_keys else "},") if self.has_raw_values else _PUNCTUATION
        for _ in range(_MAX_LOOKAHEAD_TOKENS):
            lookahead, char = yield from scanner.peek_after_whitespace(lookahead)
            if not char:
                return True
            if match := (yield from scanner.peek_match(frame.end_tags, lookahead)):
                if end_tag_confirms:
                    return True
                is_closed |= frame.end_tags.get_label(match)
                pending_end_tag_count -= not frame.end_tags.get_label(match)
                needs_start_tag |= is_closed
            elif char in punctuation:
                lookahead, has_separator = lookahead + 1, has_separator or char in ",;"
                continue
            elif match := (yield from scanner.peek_match(frame.delimiters, lookahead)):
                if end_tag_confirms:
                    return True
            elif match := (yield from scanner.peek_match(starts, lookahead)):
                start = starts.get_label(match)
                if start.header_frame is not None:
                    needs_start_tag &= frame.has_keys or is_closed or start.is_drift  # a brace has closed the body
                    return not (needs_start_tag or pending_end_tag_count > 0) and (
                        yield from self._is_call_start(start, start.header_frame, match, lookahead)
                    )
                if end_tag_confirms or (frame.is_enclosed and not is_closed):
                    return end_tag_confirms
                has_separator, needs_start_tag = True, False
            else:
                is_truncated_start = (has_separator or char in "<[") and scanner.ends_inside(starts, lookahead)
                return (
                    is_truncated_start
                    or scanner.ends_inside(frame.end_tags, lookahead)
                    or scanner.ends_inside(frame.delimiters, lookahead)
                )
            lookahead += len(match[0])
        return False

    def _is_call_start(
        self, start: CallStartMarker, frame: CompiledFrame, header: Match, lookahead: int
    ) -> ParseCoroutine[bool]:
        scanner, body_offset = self._scanner, lookahead + len(header[0])
        name = self._compiled_dialect.call_start_markers.get_slot(header, "name")
        if not name and not lookahead and frame is not self._frame:  # a second object may be more arguments
            return False
        if not name:
            body_offset, _ = yield from scanner.peek_after_whitespace(body_offset)
            return bool((yield from scanner.peek_match(_ENVELOPE, body_offset))) or scanner.ends_inside(
                _ENVELOPE, body_offset
            )
        if start.is_terminated:
            return True
        if (yield from scanner.peek_match(frame.body_start, body_offset)):
            return start.starts_with_markup or self._tool_set.resolve_name(name, exact=False) is not None
        return scanner.end is not None and (lookahead > 0 or start.starts_with_markup)

    def _is_string_continuation(self, tail: BufferedTail, offset: int) -> bool:
        """Return whether the text from `offset` looks like the rest of a string and of the enclosing arguments."""
        if tail.text[offset] == "{":
            return True
        if self._frame.final_end_tags is not None:
            end_tag = tail.find_match(self._frame.final_end_tags.full_regex, offset)
            start_tag = tail.find_match(self._compiled_dialect.call_start.full_regex, offset)
            if end_tag and not (start_tag and start_tag.start() < end_tag.start()):
                return True
        for pattern in _QUOTES:
            quote = tail.find_match(pattern, offset)
            if quote and _AFTER_STRING.match(tail.text, quote.end()):
                return True
        while tail.text[offset] in _PUNCTUATION and tail.text[offset + 1 : offset + 2]:  # the rest of the envelope
            offset += 1
        brace = tail.find_match(_BRACE, offset)
        return brace is not None and brace[0] == "}"

    # Markup in a raw value

    def resolve_call_end(self) -> ParseCoroutine[tuple[MarkupIndex, int, bool]]:
        """Wait for the end of the turn, and set `ending` if the call has one.

        Return the markup index, the scanner's offset in its text, and whether generation ended with `stop`.
        """
        tail, offset = yield from self._scanner.wait_for_tail()
        resolver, is_turn_complete = self._get_boundary_resolver(tail, offset), tail.end == "stop"
        ending = self.ending or resolver.find_call_ending(offset)
        if ending is not None and (is_turn_complete or self.ending or _is_certain_despite_truncation(ending, offset)):
            self.ending = ending
        return resolver.markup_index, offset, is_turn_complete

    def discard_remaining_input(self, error: str) -> ParseCoroutine[bool]:
        """Drop the rest of the turn, since any of it may be quoted in this call. Record `error` and return False."""
        parts: list[str] = []
        yield from self._scanner.scan_until(NEVER_MATCH, parts.append)
        self._call.report_dropped("".join(parts))
        return self._call.record_error(error)

    def _validate_resolved_end(self, ending: CallEnding) -> ParseCoroutine[bool]:
        tail, offset = yield from self._scanner.wait_for_tail()
        is_at_ending = offset >= ending.start or not tail.text[offset : ending.start].strip(WHITESPACE)
        return (
            self.validate_keys() if is_at_ending else (yield from self.discard_remaining_input(AMBIGUOUS_VALUE_ERROR))
        )

    def validate_keys(self) -> bool:
        """Require all required keys and no undeclared ones. Otherwise a call with markup in it may be misparsed."""
        call = self._call
        return call.check_required_parameters() and (
            all(map(call.schema.is_key_allowed, call.keys)) or call.record_error(AMBIGUOUS_VALUE_ERROR)
        )

    def _get_boundary_resolver(self, tail: BufferedTail, offset: int) -> CallBoundaryResolver:
        assert isinstance(self._frame, CompiledRawFrame)
        if self._frame not in tail.analysis_cache:
            tail.analysis_cache[self._frame] = CallBoundaryResolver(
                MarkupIndex(tail.text, offset, self._frame, self._tool_set)
            )
        resolver: CallBoundaryResolver = tail.analysis_cache[self._frame]
        return resolver


def _is_certain_despite_truncation(ending: CallEnding, offset: int) -> bool:
    """Return whether `ending` ends the call regardless of what the model would have generated next."""
    is_quoted = ending.header is not None and ending.header.start >= offset
    is_unambiguous = ending.followed_by is not FollowedBy.TEXT or (
        ending.start == offset and ending.is_fully_closed and ending.is_at_line_end
    )
    return ending.closes_value and ending.end_tag_count > 0 and is_unambiguous and not is_quoted
