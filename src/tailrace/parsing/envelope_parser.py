"""The parser for a JSON object that contains a call's name and arguments, in any order, among any other fields."""

import json
from collections.abc import Iterator
from enum import Enum, auto
from typing import Final

from tailrace.parsing.body_parser import BodyParser, is_at_body_end, parse_arguments_object
from tailrace.parsing.call_builder import CallBuilder
from tailrace.parsing.call_end_validator import CallEndValidator
from tailrace.parsing.compiled_frames import CompiledEnvelopeFrame, CompiledFrame
from tailrace.parsing.literal_parser import JSON, LiteralParser
from tailrace.parsing.patterns import (
    MAX_HEADER_LENGTH,
    OPTIONAL_WHITESPACE,
    WHITESPACE,
    PatternAtom,
    StreamingPattern,
    build_exact_atoms,
    build_repeat_atom,
)
from tailrace.parsing.scanner import ParseCoroutine, Scanner, discard_text

_OPENING_BRACE: Final = StreamingPattern([(True, build_exact_atoms("{{")), (False, build_exact_atoms("{"))])
_ARGUMENTS_FIRST_CHARS: Final = frozenset("{\"'nN")  # an object, a JSON-encoded string, or null
_CLOSING_BRACE: Final = StreamingPattern(
    [(False, build_exact_atoms("}")), (True, [*build_exact_atoms("]"), OPTIONAL_WHITESPACE, *build_exact_atoms("}")])]
)
_KEY_WITH_EQUALS: Final = StreamingPattern(
    [
        (
            None,
            [
                PatternAtom('"'),
                build_repeat_atom(r"\w", "key"),
                PatternAtom('"?+', is_extensible=True),
                PatternAtom("="),
            ],
        )
    ]
)


def _build_short_string_alternatives() -> Iterator[tuple[None, list[PatternAtom]]]:
    for quote in "\"'":
        text = rf"(?:[^{quote}\\\x00-\x1f]|\\u[0-9a-fA-F]{{4}}|\\/){{0,{MAX_HEADER_LENGTH}}}+"
        partial_regex = text + r"(?:\\(?:u[0-9a-fA-F]{0,3})?\Z)?"
        yield (
            None,
            [
                PatternAtom(quote),
                PatternAtom(text, 6 * MAX_HEADER_LENGTH, is_extensible=True, slot="text", partial_regex=partial_regex),
                PatternAtom(quote),
            ],
        )


_NAME: Final = StreamingPattern(_build_short_string_alternatives())


class _ArgumentsState(Enum):
    UNSEEN = auto()
    NEXT = auto()  # their key has been parsed
    CLOSED = auto()


class EnvelopeParser(BodyParser):
    def __init__(self, scanner: Scanner, call: CallBuilder, frame: CompiledFrame, validator: CallEndValidator) -> None:
        super().__init__(scanner, call, frame, validator)
        assert isinstance(frame, CompiledEnvelopeFrame)
        self._envelope = frame.envelope
        self._literal_parser = LiteralParser(scanner, frame.notation, discard_text, call.report_repair)
        self._start = 0
        self._is_marked = False
        self._is_first = True
        self._name: str | None = None
        self._arguments_state = _ArgumentsState.UNSEEN
        self._unknown_fields: list[str] = []  # fields that the envelope does not define
        self._unknown_keys: list[str] = []

    def parse_name(
        self, header_name: str, *, is_marked: bool, is_offered: bool, is_header: bool
    ) -> ParseCoroutine[str | None]:
        """Return the tool name, or None. Without a marker, an object is a call only if it also has arguments."""
        yield from self.scanner.consume_whitespace()
        self._start, self._is_marked = self.scanner.position, is_marked
        opening_brace = yield from self.scanner.consume_match(_OPENING_BRACE)
        if not opening_brace:
            return None
        if _OPENING_BRACE.get_label(opening_brace):
            self.call.report_drift(opening_brace[0])
        while self._name is None or not (is_marked or self._arguments_state is not _ArgumentsState.UNSEEN):
            key = yield from self._parse_next_key()
            if key is None or not (yield from self._parse_field(key)):
                return None
            if (
                self._name is None
                and self._arguments_state is _ArgumentsState.NEXT
                and not (yield from self._parse_arguments_value())
            ):
                return None
        return self._name

    def parse_arguments(self) -> ParseCoroutine[bool]:
        is_closed = yield from self._parse_through_arguments()
        if is_closed and self._arguments_state is _ArgumentsState.CLOSED:
            yield from self._parse_trailing_fields()
        for key in self._unknown_keys:
            if self.call.is_key_expected(key):
                self.call.record_error(f"has its parameter {key} outside its arguments")
            elif key in ("arguments", self._envelope.arguments, self._envelope.name):
                self.call.record_error(f"has the field {key} twice")
        self.call.label_range(self._start, self.scanner.position)
        return is_closed

    def _parse_through_arguments(self) -> ParseCoroutine[bool]:
        scanner, call = self.scanner, self.call
        while (
            self._arguments_state is _ArgumentsState.UNSEEN and (key := (yield from self._parse_next_key())) is not None
        ):
            if not (yield from self._parse_field(key)):
                return False
        if self._arguments_state is not _ArgumentsState.UNSEEN:
            return self._arguments_state is _ArgumentsState.CLOSED or (yield from self._parse_arguments_value())
        if self._unknown_fields:
            return call.record_error("has no arguments field, but has other fields that may be its arguments")
        is_closed = bool((yield from scanner.consume_match(_CLOSING_BRACE))) or (
            yield from is_at_body_end(scanner, call, self.frame.end_tags)
        )
        if is_closed:
            call.add_notice("repair", "{}", "The call had no arguments, and was given empty ones.", length=0)
        return is_closed

    def _parse_trailing_fields(self) -> ParseCoroutine[None]:
        """Parse the fields that follow the arguments, and the envelope's closing brace."""
        scanner, call = self.scanner, self.call
        while (key := (yield from self._parse_next_key())) is not None:
            if not (yield from self._parse_extra_field(key)):
                return
        if closing_brace := (yield from scanner.consume_match(_CLOSING_BRACE)):
            if _CLOSING_BRACE.get_label(closing_brace):
                call.report_drift(closing_brace[0])
        elif scanner.ends_inside(JSON.key):
            call.report_dropped(scanner.consume_remaining())
        elif scanner.end == "stop" or (yield from scanner.peek_match(self.frame.end_tags)):
            call.add_notice("repair", "}", "The call lacked its last }, which was supplied.", length=0)

    def _parse_next_key(self) -> ParseCoroutine[str | None]:
        scanner, is_first, self._is_first = self.scanner, self._is_first, False
        _, char = yield from scanner.consume_whitespace()
        if not is_first:
            if char != ",":
                return None
            scanner.consume_chars()
            yield from scanner.consume_whitespace()
        if self._is_marked and (match := (yield from scanner.consume_match(_KEY_WITH_EQUALS))):
            self.call.report_drift(match[0])
            return _KEY_WITH_EQUALS.get_slot(match, "key")
        return self._literal_parser.key if (yield from self._literal_parser.parse_key()) else None

    def _parse_field(self, key: str) -> ParseCoroutine[bool]:
        envelope = self._envelope
        if key in ("name", envelope.name) and self._name is None:
            yield from self.scanner.consume_whitespace()
            if match := (yield from self.scanner.consume_match(_NAME)):
                text = _NAME.get_slot(match, "text")
                self._name = json.loads('"' + text.replace('"', r"\"") + '"') if "\\" in text else text
                return True
            if envelope.name:
                return False
        if key in ("arguments", "parameters", envelope.arguments) and self._arguments_state is _ArgumentsState.UNSEEN:
            if key != envelope.arguments or self._name is None:
                self.call.add_notice("repair", key, length=len(key) + len('"":'))
            self._arguments_state = _ArgumentsState.NEXT
            return True
        if not envelope.name and self._name is None and self._is_marked:
            self._name, self._arguments_state = key, _ArgumentsState.NEXT
            return True
        if not (self._is_metadata_key(key) or self._is_marked):  # ordinary JSON content must not be buffered
            return False
        is_parsed = yield from self._parse_extra_field(key)
        return is_parsed and (self._name is not None or sum(map(len, self._unknown_fields)) <= MAX_HEADER_LENGTH)

    def _parse_arguments_value(self) -> ParseCoroutine[bool]:
        _, char = yield from self.scanner.consume_whitespace()
        self._arguments_state = _ArgumentsState.CLOSED
        return char in _ARGUMENTS_FIRST_CHARS and (
            yield from parse_arguments_object(self.scanner, self.call, self.frame.end_tags, self.frame.notation)
        )

    def _parse_extra_field(self, key: str) -> ParseCoroutine[bool]:
        start, parts = self.scanner.position - len(key) - len('"":'), list[str]()
        is_parsed = yield from LiteralParser(self.scanner, JSON, parts.append).parse_value()
        value = "".join(parts)
        if not self._is_metadata_key(key) and value.strip(WHITESPACE) != json.dumps(self._name):
            self._unknown_keys.append(key)
        if not (is_parsed and self._is_metadata_key(key)):
            self._unknown_fields.append(f'"{key}":{value}')
            self.call.report_dropped(
                ", " * (len(self._unknown_fields) > 1) + self._unknown_fields[-1], self.scanner.position - start
            )
        elif key != "type":
            self.call.id = json.loads(value) if value.lstrip(WHITESPACE).startswith('"') else value.strip(WHITESPACE)
        return is_parsed

    def _is_metadata_key(self, key: str) -> bool:
        return key in ("id", "type", self._envelope.id or "id")
