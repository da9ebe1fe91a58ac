"""Streams quoted strings in JSON or Python syntax as JSON."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache
from json.encoder import encode_basestring
from typing import NamedTuple

from tailrace.parsing.patterns import PatternAtom, StreamingPattern, build_exact_atoms, build_repeat_atom
from tailrace.parsing.scanner import ParseCoroutine, Scanner, Sink

_ANY = PatternAtom("(?s:.)")
_HEX = PatternAtom("[0-9a-fA-F]")
_BACKSLASH = PatternAtom(r"\\")
_PLAIN_IN_RAW = re.compile(r"""[^"'\\\x00-\x1f]+""")
_PYTHON_ESCAPES = {"'": "'", "a": "\a", "v": "\v", "\n": ""}


def escape_json(text: str) -> str:
    """Escape `text` for use inside a JSON string."""
    return encode_basestring(text)[1:-1]


class QuoteStyle(NamedTuple):
    plain: re.Pattern[str]  # text that is already JSON
    special: StreamingPattern[
        Callable[[str], str] | None
    ]  # other text, labeled with its converter; None ends the string


@cache
def get_quote_style(quote: str, is_python: bool) -> QuoteStyle:
    common_escapes = r'["\\bfnrt]' if is_python else r'["\\/bfnrt]'
    special: list[tuple[Callable[[str], str] | None, list[PatternAtom]]] = [
        (None, build_exact_atoms(quote)),
        # These two need no conversion. They are listed so that the scanner waits on a partial escape sequence.
        (str, [_BACKSLASH, PatternAtom(common_escapes)]),
        (str, [_BACKSLASH, PatternAtom("u"), *[_HEX] * 4]),
    ]
    if is_python:
        special += [
            (_convert_python_escape, [_BACKSLASH, PatternAtom(r"['av\n]")]),
            (_convert_python_escape, [_BACKSLASH, PatternAtom("x"), *[_HEX] * 2]),
            (_convert_python_escape, [_BACKSLASH, *build_exact_atoms("U00"), PatternAtom("[01]"), *[_HEX] * 5]),
            (_convert_python_escape, [_BACKSLASH, PatternAtom("[0-7]{1,3}+", 3, is_extensible=True)]),
            (
                _convert_python_escape,
                [_BACKSLASH, *build_exact_atoms("N{"), build_repeat_atom("[A-Za-z0-9 -]"), PatternAtom("}")],
            ),
        ]
    special.append((escape_json, [_ANY]))
    unescaped = rf'[^"{quote[0]}\\\x00-\x1f]*+'
    plain = rf"{unescaped}(?:\\(?:{common_escapes}|u{_HEX.regex}{{4}}){unescaped})*"
    return QuoteStyle(re.compile(plain), StreamingPattern(special))


@cache
def get_raw_quote_style(quote: str) -> QuoteStyle:
    """Return the style for Python's `r"..."`, where a backslash is data but still escapes a quote."""
    special = [(None, build_exact_atoms(quote)), (escape_json, [_BACKSLASH, _ANY]), (escape_json, [_ANY])]
    return QuoteStyle(_PLAIN_IN_RAW, StreamingPattern(special))


@cache
def get_windows_path_pattern(quote: str, is_python: bool) -> StreamingPattern[None]:
    """Match a drive letter and directories up to an invalid escape, which shows that the string is not escaped."""
    escapes = r"""["'\\bfnrtav0-7]""" if is_python else r"""["'\\/bfnrt]"""
    directories = rf"(?:\\[abfnrtv0-7][^\s\\{quote}]{{0,32}}+){{0,8}}+"
    no_escape = rf"(?!{escapes}|u{_HEX.regex}{{4}})[^\n]"
    prefix_atoms = [
        PatternAtom("[A-Za-z]"),
        PatternAtom(":"),
        PatternAtom(directories, 8 * 34, is_extensible=True),
        _BACKSLASH,
    ]
    return StreamingPattern(
        [
            (
                None,
                [
                    *prefix_atoms,
                    PatternAtom(no_escape, 5, is_extensible=True, partial_regex=rf"(?:u{_HEX.regex}{{0,3}}\Z)"),
                ],
            )
        ]
    )


@cache
def get_path_quote_style(quote: str) -> QuoteStyle:
    """Return the style for a Windows path, where a backslash escapes a quote only if the path continues after it."""
    escaped_quote = [_BACKSLASH, *build_exact_atoms(quote), PatternAtom(r"(?=[^\s,)\]}])", is_extensible=True)]
    special = [
        (None, build_exact_atoms(quote)),
        (lambda raw: escape_json(raw[1:]), escaped_quote),
        (escape_json, [_ANY]),
    ]
    return QuoteStyle(_PLAIN_IN_RAW, StreamingPattern(special))


def parse_quoted_string(scanner: Scanner, style: QuoteStyle, write: Sink, report_repair: Sink) -> ParseCoroutine[bool]:
    """Parse from after the opening quote, and pass the content to `write`. Return False if the string is unclosed."""
    while (yield from scanner.scan_while(style.plain, write, style.special)):
        match = yield from scanner.peek_match(style.special)
        assert match  # any character matches
        convert = style.special.get_label(match)
        if convert is escape_json and scanner.ends_inside(style.special):
            return False
        raw = scanner.consume_chars(len(match[0]))
        if convert is None:
            return True
        report_repair(raw)
        if text := convert(raw):
            write(text)
    return False


def _convert_python_escape(raw: str) -> str:
    letter = raw[1]
    if letter in _PYTHON_ESCAPES:
        return escape_json(_PYTHON_ESCAPES[letter])
    try:
        if letter == "N":
            return escape_json(unicodedata.lookup(raw[3:-1]))
        code_point = int(raw[2:], 16) if letter in "xU" else int(raw[1:], 8)
        return f"\\u{code_point:04x}" if 0xD800 <= code_point <= 0xDFFF else escape_json(chr(code_point))
    except (KeyError, ValueError):  # not a valid character, so the backslash is literal
        return escape_json(raw)
