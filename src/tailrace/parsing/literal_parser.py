"""A streaming transcoder from JSON or Python literals to JSON. `gemma_parser` extends it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from tailrace.parsing.patterns import (
    MAX_HEADER_LENGTH,
    OPTIONAL_WHITESPACE,
    WHITESPACE,
    PatternAtom,
    StreamingPattern,
    build_exact_atoms,
    build_repeat_atom,
)
from tailrace.parsing.scanner import ParseCoroutine, Scanner, Sink, discard_text, parse_complete_text
from tailrace.parsing.string_parser import (
    escape_json,
    get_path_quote_style,
    get_quote_style,
    get_raw_quote_style,
    get_windows_path_pattern,
    parse_quoted_string,
)

MAX_DEPTH = 256

NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(r"\+?(-?)(?=\.?[0-9])(0|[1-9][0-9]*|)(?:\.([0-9]*))?([eE][+-]?[0-9]+|)")
CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_CLOSING_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_WORD = StreamingPattern([(None, [build_repeat_atom(r"[\w.+-]")])])
_QUOTES = ('"""', "'''", '"', "'")
_PYTHON_QUOTES = StreamingPattern((None, build_exact_atoms(quote)) for quote in _QUOTES)
_RAW_QUOTES = StreamingPattern((quote, build_exact_atoms("r" + quote)) for quote in _QUOTES)


@dataclass(frozen=True, eq=False)
class LiteralNotation:
    key: StreamingPattern[str]  # a key and its colon, labeled with the key's quote
    is_json: bool = False


def build_quoted_key_alternatives(colon: str) -> list[tuple[str, list[PatternAtom]]]:
    def build_key_atoms(quote: str) -> list[PatternAtom]:
        text = rf"(?:[^{quote}\\\n]|\\.|\\\Z){{0,{MAX_HEADER_LENGTH}}}+"
        return [
            PatternAtom(quote),
            PatternAtom(text, 2 * MAX_HEADER_LENGTH, is_extensible=True, slot="key"),
            PatternAtom(quote),
            OPTIONAL_WHITESPACE,
            PatternAtom(colon),
        ]

    return [(quote, build_key_atoms(quote)) for quote in "\"'"]


JSON = LiteralNotation(StreamingPattern(build_quoted_key_alternatives(":")), is_json=True)
PYTHON = LiteralNotation(
    StreamingPattern(
        [
            *build_quoted_key_alternatives("[:=]"),
            ("", [build_repeat_atom(r"[\w.$@-]", "key"), OPTIONAL_WHITESPACE, PatternAtom("[:=]")]),
        ]
    )
)

_SET = StreamingPattern(  # a first item with no colon after it
    (None, [*build_exact_atoms("{"), OPTIONAL_WHITESPACE, *item, OPTIONAL_WHITESPACE, PatternAtom("[,}]")])
    for item in (*(atoms[:-2] for _, atoms in build_quoted_key_alternatives(":")), [build_repeat_atom(r"[\w.+-]")])
)


class ItemState(Enum):
    ITEM = auto()
    CLOSED = auto()
    ERROR = auto()


class LiteralParser:
    """Writes JSON as it parses. On a syntax error, methods return False, None or `ItemState.ERROR`."""

    __slots__ = ("key", "notation", "quote", "report_repair", "scanner", "write")

    def __init__(
        self, scanner: Scanner, notation: LiteralNotation, write: Sink, report_repair: Sink = discard_text
    ) -> None:
        self.scanner = scanner
        self.notation = notation
        self.write = write
        self.report_repair = report_repair
        self.quote: StreamingPattern[None] | None = None  # Gemma's quote token; if set, a missing comma is tolerated
        self.key = ""  # the last key parsed

    def parse_value(self) -> ParseCoroutine[bool]:
        closing_brackets: list[str] = []
        possible_tuple_depths: set[int] = set()  # parentheses with no comma yet, which may not be tuples
        is_object_stack: list[bool] = []  # for each container, whether its items have keys
        while True:
            char = yield from self.advance_to_value()
            is_first = char in _CLOSING_BRACKETS and not (
                self.quote and (yield from self.scanner.peek_match(self.quote))
            )
            if is_first:
                if len(closing_brackets) + 2 > MAX_DEPTH:  # the arguments object is a level too
                    return False
                is_set = char == "{" and self.notation is PYTHON and bool((yield from self.scanner.peek_match(_SET)))
                is_object_stack.append(char == "{" and not is_set)
                closing_brackets.append(_CLOSING_BRACKETS[self.scanner.consume_chars()])
                self.write("{" if is_object_stack[-1] else "[")
                if char == "(":
                    self._report_non_json_syntax(char)
                    possible_tuple_depths.add(len(closing_brackets))
            elif not (yield from self.parse_scalar(char)):
                return False
            while closing_brackets:
                if len(closing_brackets) in possible_tuple_depths and not is_first:
                    possible_tuple_depths.remove(len(closing_brackets))
                    if (yield from self.advance_to_value()) != ",":
                        return False
                item_state = yield from self.advance_to_next_item(
                    closing_brackets[-1], is_first, self.write if is_object_stack[-1] else None
                )
                if item_state is ItemState.ITEM:
                    break
                if item_state is ItemState.ERROR:
                    return False
                possible_tuple_depths.discard(len(closing_brackets))
                closing_brackets.pop()
                self.write("}" if is_object_stack.pop() else "]")
                is_first = False
            else:
                return True

    def advance_to_value(self) -> ParseCoroutine[str]:
        whitespace, char = yield from self.scanner.consume_whitespace()
        if whitespace:
            self.write(whitespace)
        return char

    def advance_to_next_item(
        self, closing_bracket: str, is_first: bool, write_key: Callable[[str], None] | None
    ) -> ParseCoroutine[ItemState]:
        """Advance to a container's next value, or past `closing_bracket`. `write_key` is None for a list."""
        scanner = self.scanner
        whitespace, char = yield from scanner.consume_whitespace()
        comma = ""  # buffered, since it may be a trailing comma
        if char == "," and not is_first:
            scanner.consume_chars()
            after, char = yield from scanner.consume_whitespace()
            comma = "," + after
        if char == closing_bracket:
            scanner.consume_chars()
            if comma:
                self._report_non_json_syntax(comma + closing_bracket)
            if whitespace:
                self.write(whitespace)
            return ItemState.CLOSED
        is_comma_missing = not (is_first or comma)
        if not char or (is_comma_missing and not self.quote):
            return ItemState.ERROR
        key = (yield from self.parse_key()) if write_key else ""
        if key is None:
            return ItemState.ERROR
        if is_comma_missing:
            self.report_repair(key or char)
            comma = ","
        if prefix := whitespace + comma + key:
            (write_key or self.write)(prefix)
        return ItemState.ITEM

    def parse_key(self) -> ParseCoroutine[str | None]:
        """Parse a key and its colon, set `key`, and return them as JSON without writing them."""
        pattern = self.notation.key
        match = yield from self.scanner.consume_match(pattern)
        if not match:
            return None
        quote, text = pattern.get_label(match), pattern.get_slot(match, "key")
        if quote == "'":
            self._report_non_json_syntax(match[0])
        if quote and "\\" in text:
            parts: list[str] = []
            style = get_quote_style(quote, quote == "'" or not self.notation.is_json)
            parse_complete_text(
                text + quote,
                lambda scanner: parse_quoted_string(scanner, style, parts.append, self._report_non_json_syntax),
            )
            text = "".join(parts)
            self.key = json.loads(f'"{text}"')
        else:
            self.key = text if quote else text.rstrip(WHITESPACE)
            text = escape_json(self.key)
        return f'"{text}":'

    def parse_string(self, char: str, write: Sink) -> ParseCoroutine[bool]:
        """Parse a quoted string, and pass its JSON-escaped content to `write`. Return True if it is closed."""
        is_python = char == "'" or not self.notation.is_json
        if is_python:
            match = yield from self.scanner.consume_match(_PYTHON_QUOTES)
            assert match
            char = match[0]
            self._report_non_json_syntax(char)
        else:
            self.scanner.consume_chars()
        if (yield from self.scanner.peek_match(get_windows_path_pattern(char[0], is_python))):
            return (yield from parse_quoted_string(self.scanner, get_path_quote_style(char), write, self.report_repair))
        return (
            yield from parse_quoted_string(
                self.scanner, get_quote_style(char, is_python), write, self._report_non_json_syntax
            )
        )

    def parse_scalar(self, char: str) -> ParseCoroutine[bool]:
        write = self.write
        if char in ('"', "'"):
            write('"')
            is_closed = yield from self.parse_string(char, write)
        elif (
            char == "r" and self.notation is PYTHON and (match := (yield from self.scanner.consume_match(_RAW_QUOTES)))
        ):
            write('"')
            is_closed = yield from parse_quoted_string(
                self.scanner, get_raw_quote_style(_RAW_QUOTES.get_label(match)), write, discard_text
            )
        else:
            return (yield from self.parse_word())
        if is_closed:
            write('"')
        return is_closed

    def parse_word(self) -> ParseCoroutine[bool]:
        """Parse a number or a constant."""
        match = yield from self.scanner.peek_match(_WORD)
        text = convert_word_to_json(match[0]) if match and len(match[0]) < MAX_HEADER_LENGTH else None
        return match is not None and text is not None and self.write_word(match[0], text)

    def write_word(self, word: str, text: str) -> bool:
        self.scanner.consume_chars(len(word))
        if text != word:
            self._report_non_json_syntax(word)
        self.write(text)
        return word in CONSTANTS or not self.scanner.is_exhausted  # at end of input, a number may be truncated

    def _report_non_json_syntax(self, raw: str) -> None:
        """Report Python syntax as a repair if the notation is JSON."""
        if self.notation.is_json:
            self.report_repair(raw)


def parse_standalone_literal(scanner: Scanner, write: Sink, report_repair: Sink = discard_text) -> ParseCoroutine[bool]:
    """Parse a JSON or Python literal. Return True if it is valid and only whitespace follows it."""
    if not (yield from LiteralParser(scanner, JSON, write, report_repair).parse_value()):
        return False
    _, char = yield from scanner.consume_whitespace()
    return not char


def convert_literal_to_json(text: str, *, repair: bool = True) -> str | None:
    """Convert a complete literal to JSON. Return None if `text` is not one, or needs repair and `repair` is false."""
    text = text.strip(WHITESPACE)
    if NUMBER.fullmatch(text) and len(text) < MAX_HEADER_LENGTH:
        return text
    parts: list[str] = []
    repairs: list[str] = []
    is_literal = parse_complete_text(
        text + " ", lambda scanner: parse_standalone_literal(scanner, parts.append, repairs.append)
    )
    return "".join(parts) if is_literal and (repair or not repairs) else None


def convert_word_to_json(word: str) -> str | None:
    """Convert a number or a constant to JSON. Return None if `word` is neither."""
    if word in CONSTANTS:
        return CONSTANTS[word]
    if NUMBER.fullmatch(word):
        return word
    match = _PYTHON_NUMBER.fullmatch(word)
    if not match:
        return None
    sign, integer_part, fraction, exponent = match.groups()
    return sign + (integer_part or "0") + ("" if fraction is None else "." + (fraction or "0")) + exponent
