"""Common prefixes and suffixes of two texts, split at marker boundaries and never inside a marker."""

import re
import unicodedata

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s{}]+\]|\[[^\[\]\s]+\[|[^\w\s\x00-\x7f]\S+?[^\w\s\x00-\x7f]")


def find_common_prefix(first: str, second: str, *, split_anywhere: bool = False) -> str:
    size = _count_common_prefix(first, second)
    while size and not (split_anywhere or (_is_marker_boundary(first, size) and _is_marker_boundary(second, size))):
        size -= 1
    return first[:size]


def find_common_suffix(first: str, second: str, *, split_anywhere: bool = False) -> str:
    size = _count_common_prefix(first[::-1], second[::-1])
    while size and not (
        split_anywhere
        or (_is_marker_boundary(first, len(first) - size) and _is_marker_boundary(second, len(second) - size))
    ):
        size -= 1
    return first[len(first) - size :]


def match_prefix_ignoring_whitespace(prefix: str, text: str) -> str | None:
    """Return the start of `text` that equals `prefix` when whitespace is ignored, or None."""
    expected, offset = "".join(prefix.split()), 0
    for size, char in enumerate(text):
        if offset == len(expected):
            return text[:size]
        if not char.isspace():
            if char != expected[offset]:
                return None
            offset += 1
    return text if offset == len(expected) else None


def _count_common_prefix(first: str, second: str) -> int:
    differences = (
        offset
        for offset, (first_char, second_char) in enumerate(zip(first, second, strict=False))
        if first_char != second_char
    )
    return next(differences, min(len(first), len(second)))


def _is_marker_boundary(text: str, offset: int) -> bool:
    if offset in (0, len(text)):
        return True
    before, after = text[offset - 1], text[offset]
    starts_a_tag = _is_opening_bracket(after) and not _is_opening_bracket(before)
    ends_a_tag = _is_closing_bracket(before) and not _is_closing_bracket(after)
    return "\n" in (before, after) or starts_a_tag or ends_a_tag


def _is_opening_bracket(char: str) -> bool:
    return char == "<" or unicodedata.category(char) in ("Ps", "Pi")


def _is_closing_bracket(char: str) -> bool:
    return char == ">" or unicodedata.category(char) in ("Pe", "Pf")
