"""Parses a schema's `pattern` into a small AST that can be serialized in every grammar notation.

A client's pattern is never passed to an engine verbatim, since engines support different syntax and some fail during
generation. It has JavaScript semantics, as JSON Schema specifies: it matches anywhere unless it is anchored, and `\\d`
and `\\w` are ASCII. The AST always matches a complete string:

>>> serialize_regex(parse_pattern("^a[0-9]?$").tree)
'a(?:[0-9]){0,1}'

Lookarounds and word boundaries are dropped. The AST then accepts more than the pattern does, and `is_exact` is False.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from re import _parser  # type: ignore[attr-defined]  # it only parses, and has no public name
from typing import Any, Literal, NamedTuple

type CodePointRanges = tuple[tuple[int, int], ...]  # of code points: sorted, disjoint and inclusive
type RegexNode = CharacterClass | Concatenation | Alternation | Repetition
_Edge = Literal["open", "inner"]  # "open": more text may lie beyond this end, unless it is anchored

MAX_PATTERN_LENGTH = 4_000  # characters of a pattern
_MAX_EXPANDED_LENGTH = 60_000  # characters, after Unicode categories are expanded
_MAX_UNROLLED_LENGTH = 20_000  # characters to match, after repetitions are unrolled
ALL_CODE_POINTS: CodePointRanges = ((0, 0xD7FF), (0xE000, sys.maxunicode))
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
_CATEGORIES: dict[str, CodePointRanges] = {"DIGIT": ((48, 57),), "WORD": ((48, 57), (65, 90), (95, 95), (97, 122))}
_PATTERN_TOKEN = re.compile(r"\\[pP]\{\w+\}|\\[pP]\w|\\[ux]\{[0-9a-fA-F]{1,6}\}|\\.|\(\?<(?=\w)|.", re.DOTALL)
_PYTHON_EQUIVALENTS = {"$": r"\Z", r"\z": r"\Z", "(?<": "(?P<"}


class PatternError(ValueError):
    """A pattern is malformed, too large, or not a regular language."""


@dataclass(frozen=True, slots=True)
class CharacterClass:
    ranges: CodePointRanges


@dataclass(frozen=True, slots=True)
class Concatenation:
    parts: tuple[RegexNode, ...] = ()


@dataclass(frozen=True, slots=True)
class Alternation:
    parts: tuple[RegexNode, ...]


@dataclass(frozen=True, slots=True)
class Repetition:
    part: RegexNode
    minimum: int
    maximum: int | None


ANY_CHARACTER = CharacterClass(ALL_CODE_POINTS)


class ParsedPattern(NamedTuple):
    tree: RegexNode
    is_exact: bool


def parse_pattern(pattern: object, *, is_anchored: bool = False) -> ParsedPattern:
    """Parse `pattern` into an AST. If it `is_anchored`, it must match the entire string. Raises `PatternError`."""
    parsed, ast_builder = _parse_with_limits(pattern)[1], _RegexAstBuilder(is_anchored=is_anchored)
    return ParsedPattern(ast_builder.convert_sequence(parsed, parsed.state.flags, "open", "open"), ast_builder.is_exact)


def translate_to_python(pattern: object) -> str:
    """Translate `pattern` for Python's regex engines, to be used with their ASCII flag. Raises `PatternError`."""
    return _parse_with_limits(pattern)[0]


def serialize_regex(tree: RegexNode) -> str:
    """Serialize `tree` in the syntax of Rust's `regex` crate, which llguidance uses."""
    if isinstance(tree, Concatenation):
        return "".join(map(serialize_regex, tree.parts))
    if isinstance(tree, Alternation):
        return f"(?:{'|'.join(map(serialize_regex, tree.parts))})"
    if isinstance(tree, Repetition):
        return f"(?:{serialize_regex(tree.part)}){{{tree.minimum},{'' if tree.maximum is None else tree.maximum}}}"
    inside = format_class_body(tree.ranges, "\\x{{{:x}}}")
    return inside if len(inside) == 1 else f"[{inside}]"


def escape_tree(tree: RegexNode, quote: str) -> RegexNode:
    """Convert `tree` to match the escaped form of its strings, as written between two `quote` characters."""
    if isinstance(tree, Concatenation | Alternation):
        return type(tree)(tuple(escape_tree(part, quote) for part in tree.parts))
    if isinstance(tree, Repetition):
        return Repetition(escape_tree(tree.part, quote), tree.minimum, tree.maximum)
    parts = tuple(
        Concatenation((*(CharacterClass(convert_to_ranges(char)) for char in prefix), CharacterClass(ranges)))
        for prefix, ranges in group_by_escape(tree.ranges, quote).items()
    )
    return parts[0] if len(parts) == 1 else Alternation(parts)


def group_by_escape(ranges: CodePointRanges, quote: str) -> dict[str, CodePointRanges]:
    """Escape `ranges` as JSON does, and map each prefix, such as a backslash or "", to the characters after it."""
    special = convert_to_ranges([quote, "\\", *map(chr, range(32))])
    groups = {"": subtract_ranges(ranges, special)}
    for low, high in intersect_ranges(ranges, special):
        for char in map(chr, range(low, high + 1)):
            escape = "\\" + char if char == quote else json.dumps(char)[1:-1]
            groups[escape[:-1]] = merge_ranges(groups.get(escape[:-1], ()) + convert_to_ranges(escape[-1]))
    return {prefix: last_characters for prefix, last_characters in groups.items() if last_characters}


def format_class_body(ranges: CodePointRanges, escape: str) -> str:
    """Format the inside of a character class. `escape` formats a code point that is not an ASCII letter or digit."""

    def format_code_point(code_point: int) -> str:
        return chr(code_point) if code_point < 128 and chr(code_point).isalnum() else escape.format(code_point)

    return "".join(
        format_code_point(low) if low == high else f"{format_code_point(low)}-{format_code_point(high)}"
        for low, high in ranges
    )


def convert_to_ranges(characters: Iterable[str]) -> CodePointRanges:
    return merge_ranges((ord(char), ord(char)) for char in characters)


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> CodePointRanges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def subtract_ranges(ranges: CodePointRanges, others: CodePointRanges) -> CodePointRanges:
    return _complement_ranges(merge_ranges(_complement_ranges(ranges) + others))


def intersect_ranges(ranges: CodePointRanges, others: CodePointRanges) -> CodePointRanges:
    return subtract_ranges(ranges, _complement_ranges(others))


def _complement_ranges(ranges: CodePointRanges) -> CodePointRanges:
    starts, ends = (0, *(high + 1 for _, high in ranges)), (*(low - 1 for low, _ in ranges), sys.maxunicode)
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def _parse_with_limits(pattern: object) -> tuple[str, Any]:
    if not isinstance(pattern, str) or len(pattern) > MAX_PATTERN_LENGTH:
        raise PatternError(f"pattern must be a string of at most {MAX_PATTERN_LENGTH} characters")
    try:
        text = _translate_syntax(pattern)
        parsed = _parser.parse(text)
        if _get_unrolled_length(parsed) > _MAX_UNROLLED_LENGTH or parsed.state.flags & re.MULTILINE:
            raise PatternError(
                f"pattern unrolls to more than {_MAX_UNROLLED_LENGTH} characters, or has the multiline flag"
            )
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        raise PatternError(str(error)) from error
    return text, parsed


def _translate_syntax(pattern: str) -> str:
    """Rewrite the syntax that Python's `re` lacks or writes differently."""
    tokens, size, in_class = [], 0, False
    for token in _PATTERN_TOKEN.findall(pattern):
        if token[:2] in (r"\p", r"\P", r"\s", r"\S"):
            ranges = convert_to_ranges(_SPACES) if token[1] in "sS" else _get_category_ranges(token[2:].strip("{}"))
            token = format_class_body(
                subtract_ranges(ALL_CODE_POINTS, ranges) if token[1].isupper() else ranges, "\\U{:08x}"
            )
            token = token if in_class else f"[{token}]"
        elif token[:3] in (r"\u{", r"\x{"):
            token = f"\\U{int(token[3:-1], 16):08x}"
        elif in_class:
            in_class = token != "]"
            token = "\\" + token if token in "[&~|" else token  # Python warns of these
        else:
            in_class, token = token == "[", _PYTHON_EQUIVALENTS.get(token, token)
        tokens.append(token)
        if (size := size + len(token)) > _MAX_EXPANDED_LENGTH:
            raise PatternError(
                f"pattern exceeds {_MAX_EXPANDED_LENGTH} characters once its Unicode categories are expanded"
            )
    return "".join(tokens)


def _get_category_ranges(name: str) -> CodePointRanges:
    if not name or not (
        ranges := merge_ranges(span for category, span in _list_category_spans() if category.startswith(name))
    ):
        raise PatternError(f"{name} is not a general category of Unicode")
    return ranges


@cache
def _list_category_spans() -> list[tuple[str, tuple[int, int]]]:
    spans, start = [], 0
    for category, run in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        end = start + sum(1 for _ in run)
        spans.append((category, (start, end - 1)))
        start = end
    return spans


def _get_unrolled_length(parsed: Any) -> int:
    if isinstance(parsed, _parser.SubPattern):
        return sum(
            _get_repeat_count(str(opcode), value) * max(_get_unrolled_length(value), 1) for opcode, value in parsed
        )
    return sum(map(_get_unrolled_length, parsed)) if isinstance(parsed, list | tuple) else 0


def _get_repeat_count(opcode: str, value: Any) -> int:
    return max(1, value[0] + 1 if value[1] == _parser.MAXREPEAT else value[1]) if opcode.endswith("_REPEAT") else 1


class _RegexAstBuilder:
    def __init__(self, *, is_anchored: bool) -> None:
        self.is_exact = True
        self._is_anchored = is_anchored

    def convert_sequence(
        self, items: Sequence[Any], flags: int, start: _Edge = "inner", end: _Edge = "inner"
    ) -> RegexNode:
        last = len(items) - 1
        parts = (
            self._convert_item(
                str(opcode), value, flags, start if index == 0 else "inner", end if index == last else "inner"
            )
            for index, (opcode, value) in enumerate(items)
        )
        return Concatenation(tuple(parts)) if items else self._pad_unanchored(Concatenation(), start, end)

    def _convert_item(self, opcode: str, value: Any, flags: int, start: _Edge, end: _Edge) -> RegexNode:
        if opcode == "SUBPATTERN":
            return self.convert_sequence(value[3], (flags | value[1]) & ~value[2], start, end)
        if opcode == "BRANCH":
            return Alternation(tuple(self.convert_sequence(branch, flags, start, end) for branch in value[1]))
        if opcode == "AT" and "BEGINNING" in str(value) and start == "open":
            return self._pad_unanchored(Concatenation(), "inner", end)
        if opcode == "AT" and "END" in str(value) and end == "open":
            return self._pad_unanchored(Concatenation(), start, "inner")
        if opcode in ("AT", "ASSERT", "ASSERT_NOT"):
            self.is_exact = False
            return self._pad_unanchored(Concatenation(), start, end)
        if opcode in ("MAX_REPEAT", "MIN_REPEAT"):
            maximum = None if value[1] == _parser.MAXREPEAT else value[1]
            return self._pad_unanchored(
                Repetition(self.convert_sequence(value[2], flags), value[0], maximum), start, end
            )
        if not (ranges := intersect_ranges(_get_class_ranges(opcode, value, flags), ALL_CODE_POINTS)):
            raise PatternError("pattern has an empty character class")
        return self._pad_unanchored(CharacterClass(ranges), start, end)

    def _pad_unanchored(self, tree: RegexNode, start: _Edge, end: _Edge) -> RegexNode:
        if self._is_anchored or "open" not in (start, end):
            return tree
        anything = (Repetition(ANY_CHARACTER, 0, None),)
        return Concatenation((*anything * (start == "open"), tree, *anything * (end == "open")))


def _get_class_ranges(opcode: str, value: Any, flags: int) -> CodePointRanges:
    if opcode == "ANY":
        return ALL_CODE_POINTS if flags & re.DOTALL else _complement_ranges(convert_to_ranges("\n\r"))
    if opcode == "NOT_LITERAL":
        return _complement_ranges(_get_class_ranges("LITERAL", value, flags))
    if opcode == "IN":
        members = merge_ranges(
            span for name, each in value if str(name) != "NEGATE" for span in _get_class_ranges(str(name), each, flags)
        )
        return _complement_ranges(members) if str(value[0][0]) == "NEGATE" else members
    if opcode == "CATEGORY":
        members = _CATEGORIES[str(value).rpartition("_")[2]]
        return _complement_ranges(members) if "_NOT_" in str(value) else members
    if opcode not in ("LITERAL", "RANGE"):
        raise PatternError(f"pattern is not a regular language: it uses {opcode}")
    low, high = (value, value) if opcode == "LITERAL" else value
    ascii_part = "".join(map(chr, range(low, min(high + 1, 128)))) if flags & re.IGNORECASE else ""
    return merge_ranges(((low, high), *convert_to_ranges(ascii_part.swapcase())))
