"""The parser for arguments written as one raw value per tag.

A value streams until the first markup token. Nearly always that is its end tag, followed by the next key or the end of
the call. Otherwise the rest of the turn is buffered, and `value_boundaries` finds where the values end.
"""

from html import unescape
from json.encoder import encode_basestring
from typing import Final

from tailrace.parsing.body_parser import BodyParser, is_at_body_end
from tailrace.parsing.call_boundaries import FollowedBy
from tailrace.parsing.call_builder import MALFORMED_KEY_ERROR, CallBuilder
from tailrace.parsing.call_end_validator import AMBIGUOUS_VALUE_ERROR, CallEndValidator
from tailrace.parsing.compiled_frames import CompiledFrame, CompiledTagFrame, KeyTagVariant, MarkupKind
from tailrace.parsing.patterns import WHITESPACE, Match, StreamingPattern, build_exact_atoms
from tailrace.parsing.scanner import ParseCoroutine, Scanner
from tailrace.parsing.string_parser import escape_json
from tailrace.parsing.type_coercion import ValueCoercer
from tailrace.parsing.value_boundaries import OpenValue, ValueBoundary, ValueBoundaryResolver

_NEWLINE: Final = StreamingPattern([(None, build_exact_atoms("\n"))])
_MAX_BUFFERED_NEWLINES: Final = 2  # the padding, and the newline of a missing end tag


class TagParser(BodyParser):
    def __init__(self, scanner: Scanner, call: CallBuilder, frame: CompiledFrame, validator: CallEndValidator) -> None:
        super().__init__(scanner, call, frame, validator)
        assert isinstance(frame, CompiledTagFrame)
        self._frame = frame
        self._key = ""
        self._coercer: ValueCoercer
        self._start = 0
        self._trailing_newlines = ""  # buffered, since they may be padding
        self._latest_text = ""
        self._has_newline_after_end_tag = frame.has_newline_after_end_tag  # varies between models of one family
        self._is_padded = self._is_cdata = self._is_omittable = False

    def parse_arguments(self) -> ParseCoroutine[bool]:
        scanner, call, frame, key_pattern = self.scanner, self.call, self._frame, self._frame.key_tag
        whitespace, char = yield from scanner.consume_whitespace()
        self._has_newline_after_end_tag |= "\n" in whitespace
        if char in ("{", "(") and not (yield from scanner.peek_match(frame.key_start)):
            return (yield from self.parse_fallback_body(char))
        if stray := (yield from scanner.consume_match(frame.stray_end_tag)):
            call.report_drift(stray[0])
            yield from scanner.consume_whitespace()
        while (match := (yield from scanner.peek_match(key_pattern))) and not scanner.ends_inside(key_pattern):
            yield from self._open_value(match)
            if key_pattern.get_label(match) is KeyTagVariant.INCOMPLETE and (
                yield from scanner.peek_match(frame.missing_value)
            ):
                return call.record_error(f"has no value for its parameter {self._key}")
            stop_pattern = frame.cdata_stop_pattern if self._is_cdata else frame.stop_pattern
            stop = yield from scanner.scan_until(stop_pattern, self._write_text)
            if not stop:
                self._abort_value()
                return call.record_error(f"has a value for {self._key} that never ends")
            if stop_pattern.get_label(stop) is not MarkupKind.VALUE_END or not (
                yield from self._is_value_end(len(stop[0]))
            ):
                return (yield from self._parse_buffered_values())
            self._close_value(has_end_tag=True)
            scanner.consume_chars(len(stop[0]))
            self._has_newline_after_end_tag |= "\n" in (yield from scanner.consume_whitespace())[0]
        return (yield from self._is_at_body_end())

    def _is_at_body_end(self) -> ParseCoroutine[bool]:
        scanner, frame = self.scanner, self._frame
        return not scanner.ends_inside(frame.key_tag) and (
            yield from is_at_body_end(scanner, self.call, frame.end_tags)
        )

    def _is_value_end(self, length: int) -> ParseCoroutine[bool]:
        scanner, frame = self.scanner, self._frame
        lookahead, char = yield from scanner.peek_after_whitespace(length)
        if (
            not char
            or (yield from scanner.peek_match(frame.key_start, lookahead))
            or scanner.ends_inside(frame.key_start, lookahead)
        ):
            return True
        if (yield from scanner.peek_match(frame.end_tags, lookahead)):
            self.call.is_confirmed = yield from self.validator.is_unambiguous_end(lookahead)
            return self.call.is_confirmed
        return scanner.ends_inside(frame.end_tags, lookahead)

    def _parse_buffered_values(self) -> ParseCoroutine[bool]:
        """Parse the rest of a call that has markup in a value, or text after it."""
        call, validator = self.call, self.validator
        markup_index, offset, is_turn_complete = yield from validator.resolve_call_end()
        ending = validator.ending
        value = OpenValue(self._key, (self._trailing_newlines or self._latest_text)[-1:], self._is_cdata)
        boundaries = (
            ValueBoundaryResolver(markup_index, offset, ending, self._frame, call, value).resolve_boundaries(
                is_turn_complete
            )
            if ending
            else None
        )
        if ending is None or boundaries is None:
            self._abort_value()
            return (yield from validator.discard_remaining_input(AMBIGUOUS_VALUE_ERROR))
        for index, boundary in enumerate(boundaries):
            if index:
                key = yield from self.scanner.peek_match(self._frame.key_tag)
                assert key
                yield from self._open_value(key)
            yield from self._apply_boundary(boundary)
        call.is_confirmed = True
        needs_validation = any(boundary.has_markup or boundary.is_malformed for boundary in boundaries)
        if not ending.end_tag_count and ending.followed_by is FollowedBy.END:
            yield from self.scanner.consume_whitespace()
            yield from self.scanner.peek_match(self._frame.key_tag)  # sets `scanner.end` if the turn ends inside a key
            if not (yield from self._is_at_body_end()):
                return False
        elif not ending.end_tag_count:
            call.add_notice("drift", self._frame.value_end_tag.strip(WHITESPACE), "The call lacked its end tag.")
            needs_validation = True
        return not needs_validation or validator.validate_keys()

    def _apply_boundary(self, boundary: ValueBoundary) -> ParseCoroutine[None]:
        scanner, call = self.scanner, self.call
        if boundary.data_start:
            _, offset = yield from scanner.wait_for_tail()
            call.report_drift(scanner.consume_chars(boundary.data_start - offset))
            yield from self._consume_padding(bool(self._frame.tags.padding))
        _, offset = yield from scanner.wait_for_tail()
        if data := scanner.consume_chars(boundary.data_stop - offset):
            self._write_text(data)
        self._close_value(has_end_tag=boundary.has_end_tag)
        markup = scanner.consume_chars(boundary.stop - boundary.data_stop)
        if boundary.is_malformed:
            message = f"The value of {self._key} did not have exactly one end tag."
            call.add_notice("drift", markup or self._frame.value_end_tag.strip(WHITESPACE), message, len(markup))

    # One value

    def _open_value(self, match: Match) -> ParseCoroutine[None]:
        scanner, call, frame, key_pattern = self.scanner, self.call, self._frame, self._frame.key_tag
        start, stop = key_pattern.get_slot_range(match, "key")
        call.label_range(scanner.position + start, scanner.position + stop)
        key, length = key_pattern.get_slot(match, "key").strip(WHITESPACE), len(match[0])
        is_joined_to_value = False
        if not call.schema.has_property(key):
            key, length = yield from self._resolve_undeclared_key(match, key)
            is_joined_to_value = length < len(match[0])
        self._key = key
        scanner.consume_chars(length)
        if key_pattern.get_label(match) is not KeyTagVariant.CANONICAL:
            call.report_drift(match[0][:length])
        schema, type_flag = (
            call.schema.get_property_schema(key),
            key_pattern.get_slot(match, "type") or key_pattern.get_slot(match, "string"),
        )
        self._is_omittable = (
            schema is not None and "string" not in schema.json_types and key not in call.schema.required
        )
        if (
            call.has_fields
            and key_pattern.get_label(match) is KeyTagVariant.INCOMPLETE
            and not call.schema.is_key_allowed(key)
        ):
            call.record_error(AMBIGUOUS_VALUE_ERROR)  # these tags may be literal text in the previous value
        call.add_key(key)
        if not self._is_omittable:
            self._write_key()
        self._coercer = ValueCoercer(call.write_json, schema, type_flag in ("string", "true") if type_flag else None)
        self._trailing_newlines = self._latest_text = ""
        yield from self._consume_padding(bool(frame.tags.padding))
        self._is_padded |= is_joined_to_value
        if (
            key_pattern.get_label(match) is KeyTagVariant.INCOMPLETE
            and match[0].endswith(">")
            and "</" in match[0].rpartition(key)[2]
        ):
            yield from scanner.consume_match(_NEWLINE)  # it separated the start marker's tags
        self._is_cdata = frame.cdata_start is not None and bool((yield from scanner.consume_match(frame.cdata_start)))
        if self._is_cdata and frame.cdata_start is not None and (yield from scanner.peek_match(frame.cdata_start)):
            call.record_error(AMBIGUOUS_VALUE_ERROR)  # the CDATA start may be duplicated
        self._start = scanner.position

    def _resolve_undeclared_key(self, match: Match, key: str) -> ParseCoroutine[tuple[str, int]]:
        """Return the key of the tag `match` and the tag's length. Record an error if a value may be part of `key`."""
        call, frame, tag = self.call, self._frame, match[0]
        if "&" in key and call.schema.has_property(unescape(key)):
            return unescape(key), len(tag)
        start, stop = frame.key_tag.get_slot_range(match, "key")
        is_terminated, (name, _, value) = ">" in tag[stop:], key.partition("=")
        if not is_terminated and value and call.schema.has_property(name):  # `<parameter=path=a.py</parameter>`
            lookahead, _ = yield from self.scanner.peek_after_whitespace(len(tag))
            if stop == len(tag) and (yield from self.scanner.peek_match(frame.stray_end_tag, lookahead)):
                return name, start + len(name) + len("=")
        is_misquoted = "=" in key and frame.key_tag.get_label(match) is not KeyTagVariant.CANONICAL
        if not is_terminated or is_misquoted or "\n" in tag[:start]:
            call.record_error(MALFORMED_KEY_ERROR)
        return key, len(tag)

    def _consume_padding(self, is_expected: bool) -> ParseCoroutine[None]:
        self._is_padded = is_expected and bool((yield from self.scanner.consume_match(_NEWLINE)))
        self._start = self.scanner.position

    def _write_key(self) -> None:
        self.call.write_key(f'{", " if self.call.has_fields else ""}"{escape_json(self._key)}": ')

    def _write_text(self, text: str) -> None:
        if text[-1] == "\n":
            text = self._trailing_newlines + text
            split_index = max(len(text.rstrip("\n")), len(text) - _MAX_BUFFERED_NEWLINES)
            text, self._trailing_newlines = text[:split_index], text[split_index:]
            if not text:
                return
        elif self._trailing_newlines:
            text, self._trailing_newlines = self._trailing_newlines + text, ""
        self._latest_text = text
        if self._coercer.is_string:  # `ValueCoercer.write_text`, inlined for speed
            self.call.write_json(encode_basestring(text)[1:-1])
        else:
            self._coercer.write_text(text)

    def _close_value(self, *, has_end_tag: bool) -> None:
        """Finish the value. A trailing newline is padding only after leading padding, or if the end tag is missing."""
        call, coercer = self.call, self._coercer
        padding = self._is_padded + (self._has_newline_after_end_tag and not has_end_tag)
        data = self._trailing_newlines[padding:]
        call.label_range(self._start, self.scanner.position - len(self._trailing_newlines) + len(data))
        if data:
            coercer.write_text(data)
        if self._is_omittable:
            if not coercer.buffered_text.strip(WHITESPACE):
                call.add_notice("repair", self._key, f"The empty value of {self._key} was left out.", length=0)
                return
            self._write_key()
        call.report_type_mismatch(coercer.buffered_text, is_valid=coercer.finish_value())

    def _abort_value(self) -> None:
        if self._trailing_newlines:
            self._coercer.write_text(self._trailing_newlines)
        if self._is_omittable:
            self._write_key()
        self.call.label_range(self._start, self.scanner.position)
        self.call.report_dropped(self._coercer.buffered_text)
