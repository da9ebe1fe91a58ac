"""The base class of all body parsers, and the parser for a body that is one JSON or Python literal."""

import json
import re
from functools import partial
from typing import Final

from tailrace.parsing.call_builder import CallBuilder
from tailrace.parsing.call_end_validator import NEVER_MATCH, CallEndValidator
from tailrace.parsing.compiled_frames import CompiledFrame
from tailrace.parsing.literal_parser import JSON, PYTHON, ItemState, LiteralNotation, LiteralParser
from tailrace.parsing.patterns import (
    OPTIONAL_WHITESPACE,
    PatternAtom,
    StreamingPattern,
    build_exact_atoms,
    build_repeat_atom,
)
from tailrace.parsing.scanner import ParseCoroutine, Scanner, parse_complete_text

_STRAY_BRACKET: Final = StreamingPattern(
    [(None, [*build_exact_atoms("]"), OPTIONAL_WHITESPACE, *build_exact_atoms("}")])]
)
_NULL: Final = StreamingPattern((None, [*build_exact_atoms(word), PatternAtom(r"(?!\w)")]) for word in ("null", "None"))
_ZERO_PADDED: Final = StreamingPattern([(None, [PatternAtom("0"), build_repeat_atom(r"[\w.+-]")])])
_BRACE_IN_PARENTHESES: Final = StreamingPattern(
    [(None, [*build_exact_atoms("("), OPTIONAL_WHITESPACE, PatternAtom(r"(?=\{)")])]
)
_PARENTHESIS: Final = StreamingPattern([(None, [OPTIONAL_WHITESPACE, *build_exact_atoms(")")])])


class BodyParser:
    """Parses a call in two steps, so that its disposition can be decided between its name and its arguments."""

    def __init__(self, scanner: Scanner, call: CallBuilder, frame: CompiledFrame, validator: CallEndValidator) -> None:
        self.scanner = scanner
        self.call = call
        self.frame = frame
        self.validator = validator

    def parse_name(
        self, header_name: str, *, is_marked: bool, is_offered: bool, is_header: bool
    ) -> ParseCoroutine[str | None]:
        """Return the tool name if a call body follows, else None. `is_header` is false for a plain word."""
        scanner = self.scanner
        starts = self.frame.body_start if is_marked else self.frame.unmarked_body_start
        if match := (yield from scanner.peek_match(starts)):
            return header_name if starts.get_label(match) or is_offered or is_header else None
        is_alone = (
            is_marked and is_offered and scanner.end == "stop" and not (yield from scanner.peek_after_whitespace(0))[1]
        )
        return header_name if is_alone and not (self.frame.call_end_tag_count or self.frame.is_enclosed) else None

    def parse_arguments(self) -> ParseCoroutine[bool]:
        """Parse the arguments into `call`. Return True if the body is closed."""
        start = self.scanner.position
        is_closed = yield from parse_arguments_object(self.scanner, self.call, self.frame.end_tags, self.frame.notation)
        self.call.label_range(start, self.scanner.position)
        return is_closed

    def parse_fallback_body(self, char: str) -> ParseCoroutine[bool]:
        """Parse JSON or Python keyword arguments where tags were expected. Return True if the body is closed."""
        scanner, call, start = self.scanner, self.call, self.scanner.position
        self.validator.has_raw_values = False
        call.add_notice("drift", char, "The arguments were not written in this dialect's tags.", length=0)
        is_wrapped = bool((yield from scanner.consume_match(_BRACE_IN_PARENTHESES)))
        notation = PYTHON if char == "(" and not is_wrapped else JSON
        is_closed = yield from parse_arguments_object(scanner, call, self.frame.end_tags, notation)
        if is_wrapped:
            yield from scanner.consume_match(_PARENTHESIS)
        call.label_range(start, scanner.position)
        return is_closed


def is_at_body_end(scanner: Scanner, call: CallBuilder, end_tags: StreamingPattern[bool]) -> ParseCoroutine[bool]:
    """Return whether an end tag or the end of the turn closes the body here. No value may be open."""
    if (yield from scanner.peek_match(end_tags)):
        return True
    return (
        scanner.end == "stop"
        and (scanner.is_exhausted or scanner.ends_inside(end_tags))
        and call.check_required_parameters()
    )


def parse_arguments_object(
    scanner: Scanner, call: CallBuilder, end_tags: StreamingPattern[bool], notation: LiteralNotation = JSON
) -> ParseCoroutine[bool]:
    return ArgumentsParser(scanner, call, notation).parse_object(end_tags)


class ArgumentsParser(LiteralParser):
    """Parses the outermost container, whose keys are the tool's parameters."""

    __slots__ = ("call",)

    def __init__(self, scanner: Scanner, call: CallBuilder, notation: LiteralNotation) -> None:
        super().__init__(scanner, notation, call.write_json, call.report_repair)
        self.call = call

    def parse_object(self, call_end_tags: StreamingPattern[bool]) -> ParseCoroutine[bool]:
        """Parse the arguments object. Return True if it is closed."""
        scanner, call = self.scanner, self.call
        _, char = yield from scanner.consume_whitespace()
        if char == "{" or (char == "(" and not self.notation.is_json):
            scanner.consume_chars()
            if char == "(" and self.quote:
                call.report_drift(char)
            return (yield from self._parse_fields("}" if char == "{" else ")", call_end_tags))
        if char in ('"', "'"):
            return (yield from self._parse_encoded_arguments(char))
        if match := (yield from scanner.consume_match(_NULL)):
            call.report_repair(match[0])
            return not scanner.is_exhausted or scanner.end == "stop"
        return (yield from is_at_body_end(scanner, call, call_end_tags))

    def parse_field_value(self) -> ParseCoroutine[bool]:
        """Parse one value. Python forbids `09`, but it is unambiguous if the schema excludes strings."""
        if self.notation is PYTHON and (yield from self.advance_to_value()) == "0":
            match, schema = (
                (yield from self.scanner.peek_match(_ZERO_PADDED)),
                self.call.schema.get_property_schema(self.key),
            )
            if match and re.fullmatch("[0-9]{2,32}", match[0]) and schema and "string" not in schema.json_types:
                is_closed = self.write_word(match[0], match[0].lstrip("0") or "0")
                self.report_repair(match[0])
                return is_closed
        return (yield from self.parse_value())

    def _parse_fields(self, closing_bracket: str, call_end_tags: StreamingPattern[bool]) -> ParseCoroutine[bool]:
        is_first = True
        while (
            item_state := (yield from self.advance_to_next_item(closing_bracket, is_first, self._write_key))
        ) is ItemState.ITEM:
            if not (yield from self.parse_field_value()):
                return False
            is_first = False
        if item_state is ItemState.CLOSED:
            return True
        if stray := (yield from self.scanner.consume_match(_STRAY_BRACKET)):
            self.call.report_drift(stray[0])
            return True
        is_closed = yield from is_at_body_end(self.scanner, self.call, call_end_tags)
        if is_closed:
            self.call.add_notice(
                "repair",
                closing_bracket,
                f"The arguments lacked their last {closing_bracket}, which was supplied.",
                length=0,
            )
        return is_closed

    def _write_key(self, text: str) -> None:
        self.call.add_key(self.key)
        self.call.write_key(text)

    def _parse_encoded_arguments(self, quote: str) -> ParseCoroutine[bool]:
        """Parse arguments that are given as a JSON-encoded string."""
        self.call.add_notice("repair", quote, "The arguments were written as a string, and were decoded.", length=0)
        parts: list[str] = []
        is_closed = yield from LiteralParser(self.scanner, JSON, self.write).parse_string(quote, parts.append)
        decoded = json.loads('"' + "".join(parts) + '"')
        return parse_complete_text(decoded, partial(_parse_decoded_arguments, self.call), "abort") and is_closed


def _parse_decoded_arguments(call: CallBuilder, scanner: Scanner) -> ParseCoroutine[bool]:
    _, char = yield from scanner.consume_whitespace()
    is_closed = not char or (char == "{" and (yield from parse_arguments_object(scanner, call, NEVER_MATCH)))
    yield from scanner.consume_whitespace()
    trailing_parts: list[str] = []
    yield from scanner.scan_until(NEVER_MATCH, trailing_parts.append)
    call.report_dropped("".join(trailing_parts), length=0)
    return is_closed and not trailing_parts
