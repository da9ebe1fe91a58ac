"""The parser for Gemma's notation: unquoted keys, and raw strings delimited by a quote token.

Errors are tolerated where the schema makes the intent unambiguous: a missing comma, an unquoted string, and a string
that lacks its opening token. A string streams until the first markup token. Unless that is a quote token, the rest of
the turn is buffered, and `value_boundaries` finds where the string ends.
"""

import re
from json.encoder import encode_basestring
from typing import Final

from tailrace.parsing.body_parser import ArgumentsParser, BodyParser
from tailrace.parsing.call_builder import CallBuilder
from tailrace.parsing.call_end_validator import AMBIGUOUS_VALUE_ERROR, CallEndValidator
from tailrace.parsing.compiled_frames import CompiledGemmaFrame, MarkupKind
from tailrace.parsing.literal_parser import CONSTANTS, convert_word_to_json
from tailrace.parsing.patterns import (
    MAX_HEADER_LENGTH,
    OPTIONAL_WHITESPACE,
    WHITESPACE,
    Match,
    StreamingPattern,
    build_repeat_atom,
)
from tailrace.parsing.scanner import ParseCoroutine, Scanner, Sink
from tailrace.parsing.string_parser import escape_json
from tailrace.parsing.type_coercion import ValueCoercer
from tailrace.parsing.value_boundaries import resolve_string_length

_UNQUOTED_VALUE: Final = StreamingPattern([(None, [build_repeat_atom(r"[^,{}\[\]()<\n]")])])
_LATER_KEY: Final = re.compile(r" +([\w-]+) *[:=]")
_KEY_IN_TEXT: Final = re.compile(r", ?([\w-]{1,64}):")
_AFTER_FIELD: Final = re.compile(rf"{OPTIONAL_WHITESPACE.regex}(?:[)}}]|,{OPTIONAL_WHITESPACE.regex}[\w-]+:)")


class GemmaParser(BodyParser):
    def parse_arguments(self) -> ParseCoroutine[bool]:
        assert isinstance(self.frame, CompiledGemmaFrame)
        start = self.scanner.position
        arguments_parser = _GemmaArgumentsParser(self.scanner, self.call, self.frame, self.validator)
        is_closed = yield from arguments_parser.parse_object(self.frame.end_tags)
        self.call.label_range(start, self.scanner.position)
        if (
            not is_closed and arguments_parser.is_last_value_string and not self.call.error
        ):  # its last quote token may be literal
            return (yield from self.validator.discard_remaining_input(AMBIGUOUS_VALUE_ERROR))
        return is_closed


class _GemmaArgumentsParser(ArgumentsParser):
    __slots__ = ("_frame", "_validator", "is_last_value_string")

    def __init__(
        self, scanner: Scanner, call: CallBuilder, frame: CompiledGemmaFrame, validator: CallEndValidator
    ) -> None:
        super().__init__(scanner, call, frame.notation)
        self.quote = frame.quote
        self._frame = frame
        self._validator = validator
        self.is_last_value_string = False

    def parse_field_value(self) -> ParseCoroutine[bool]:
        """Parse one value. Gemma's quotes do not always determine its type, so the schema is also used."""
        schema = self.call.schema.get_property_schema(self.key)
        char = yield from self.advance_to_value()
        self.is_last_value_string = False
        if schema and char.isdigit() and schema.json_types - {"null"} == {"string"}:
            return (yield from self._parse_unquoted_value(as_string=True))
        is_typed = self._frame.gemma.quotes_all and schema is not None and "string" not in schema.json_types
        if not (is_typed and (yield from self._consume_quote())):
            return (yield from self.parse_value())
        value = ValueCoercer(self.write, schema)
        if not (yield from self._parse_raw_string(value.write_text)):
            self.call.report_dropped(value.buffered_text)
            return False
        self.call.report_type_mismatch(value.buffered_text, is_valid=value.finish_value())
        return True

    def parse_scalar(self, char: str) -> ParseCoroutine[bool]:
        if (yield from self._consume_quote()):
            self.write('"')
            is_closed = yield from self._parse_raw_string(self._write_escaped)
            if is_closed:
                self.write('"')
            self.is_last_value_string = is_closed
            return is_closed
        is_closed = yield from ArgumentsParser.parse_scalar(self, char)
        if is_closed and char in "\"'" and (yield from self._consume_quote()):
            self.report_repair(self._frame.gemma.quote)
        return is_closed

    def parse_word(self) -> ParseCoroutine[bool]:
        return self._parse_unquoted_value(as_string=False)

    def _write_escaped(self, text: str) -> None:
        self.write(encode_basestring(text)[1:-1])  # `escape_json`, inlined for speed

    def _consume_quote(self) -> ParseCoroutine[bool]:
        match = yield from self.scanner.consume_match(self._frame.quote)
        if match:
            self.call.label_range(self.scanner.position - len(match[0]), self.scanner.position, "markup")
        return match is not None

    def _parse_raw_string(self, write: Sink) -> ParseCoroutine[bool]:
        """Parse a string from after its opening quote token. Return True if it is closed."""
        match = yield from self.scanner.scan_until(self._frame.stop_pattern, write)
        if match and not self._is_quote_token(match):
            markup_index, offset, _ = yield from self._validator.resolve_call_end()
            ending = self._validator.ending
            length = resolve_string_length(markup_index, offset, ending) if ending else None
            if length is None:
                return (yield from self._validator.discard_remaining_input(AMBIGUOUS_VALUE_ERROR))
            write(self.scanner.consume_chars(length))
        return (yield from self._consume_quote())

    def _is_quote_token(self, match: Match) -> bool:
        return self._frame.stop_pattern.get_label(match) is MarkupKind.FRAGMENT

    def _parse_unquoted_value(self, *, as_string: bool) -> ParseCoroutine[bool]:
        """Parse a number, a constant, or an unquoted string."""
        match = yield from self.scanner.peek_match(_UNQUOTED_VALUE)
        unquoted_text = match[0] if match else ""
        word = self._trim_at_next_key(unquoted_text.rstrip(WHITESPACE))
        text = None if as_string and word not in CONSTANTS else convert_word_to_json(word)
        if text is not None:
            return len(word) < MAX_HEADER_LENGTH and self.write_word(word, text)
        string = yield from self._find_unopened_string()
        if not string and len(unquoted_text) in (0, MAX_HEADER_LENGTH):
            return False
        is_closed = self.write_word(string or word, f'"{escape_json(string or word)}"')
        self.report_repair(string or word)
        return is_closed and (string is None or (yield from self._consume_quote()))

    def _trim_at_next_key(self, unquoted_text: str) -> str:
        """Trim at a key whose comma is missing. An unquoted string may only resemble one, as in `at 10:30`."""
        for key in _LATER_KEY.finditer(unquoted_text):
            word = unquoted_text[: key.start()]
            if convert_word_to_json(word) or self.call.is_key_expected(key[1]):
                return word
        return unquoted_text

    def _find_unopened_string(self) -> ParseCoroutine[str | None]:
        """Return the text up to the next quote token if it is a string that lacks only its opening token."""
        tail, offset = yield from self.scanner.wait_for_tail()
        stop_pattern = self._frame.stop_pattern
        match = tail.find_match(stop_pattern.full_regex, offset)
        if not (
            match
            and stop_pattern.get_label(match) is MarkupKind.FRAGMENT
            and _AFTER_FIELD.match(tail.text, match.end())
        ):
            return None
        has_key = any(
            self.call.is_key_expected(key[1]) for key in _KEY_IN_TEXT.finditer(tail.text, offset, match.start())
        )
        return None if has_key else tail.text[offset : match.start()]
