"""Compiles a dialect's markers to patterns: their slots, their whitespace, and the tolerated misspellings."""

import re
from collections.abc import Iterable, Iterator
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

type Marker = str | tuple[str, ...]  # of several variants, all are parsed and the first is written

SLOT = re.compile(r"\{(name|id|n|key|type|string|suffix|any)\}")

_NAME_CHAR = r"[\w.:/$+-]"  # for names that no marker terminates
_MARKER_SEGMENT = re.compile(
    rf"{SLOT.pattern}|[{WHITESPACE}]+|</?(?:[a-z]+:)?(?=[A-Za-z])|(?i:calls?)(?![A-Za-z])|.", re.DOTALL
)
_BETWEEN_TAGS = re.compile(r"\n|(?<=>)(?=<)|(?<=```)(?=<)")
_NAMESPACE_PREFIX = PatternAtom(r"(?:[\w-]{1,32}:)?", 33, is_extensible=True, partial_regex=r"(?:[\w-]{1,32}(?::|\Z))?")
_QUOTE = PatternAtom("[\"']?+", is_extensible=True)
_BARS = [PatternAtom("[|｜]{1,2}+", 2, is_extensible=True), PatternAtom(" ?+", is_extensible=True)]


class MatchTolerance(Enum):
    EXACT = auto()
    IN_VALUE = auto()  # look-alike characters only: a value may contain the tag in another case or namespace
    START_TAG = auto()
    END_TAG = auto()


def get_marker_variants(marker: Marker) -> tuple[str, ...]:
    return tuple(text for text in ((marker,) if isinstance(marker, str) else marker) if text.strip(WHITESPACE))


def get_canonical_marker(marker: Marker) -> str:
    return marker if isinstance(marker, str) else marker[0]


def split_tags(text: str) -> list[str]:
    return [tag for tag in _BETWEEN_TAGS.split(text) if tag.strip(WHITESPACE)]


def get_literal_prefix(text: str) -> str:
    """Return the part of a marker before its first slot."""
    return SLOT.split(text)[0]


def starts_with_markup(text: str) -> bool:
    """Return whether a marker starts with neither a word nor a slot, and so can be searched for in text."""
    return not re.match(rf"\s*(?:\w|{SLOT.pattern})", text)


def has_control_token(text: str) -> bool:
    """Return whether a marker has a token such as `<|end|>`. Unlike `<answer>`, it does not occur in ordinary text."""
    return "<|" in text or "|>" in text


def is_word(text: str) -> bool:
    return bool(re.fullmatch(r"\w+|\{name\}", text.strip(WHITESPACE)))


def compile_markers[Label](
    *labeled_markers: tuple[Label, Iterable[str]], tolerance: MatchTolerance = MatchTolerance.EXACT
) -> StreamingPattern[Label]:
    return StreamingPattern(
        (label, build_marker_atoms(text, tolerance)) for label, texts in labeled_markers for text in texts
    )


def build_marker_atoms(marker: str, tolerance: MatchTolerance = MatchTolerance.EXACT) -> list[PatternAtom]:
    text = marker.strip(WHITESPACE)
    result: list[PatternAtom] = []
    for segment in _MARKER_SEGMENT.finditer(text):
        if segment[1]:
            segment_atoms = _build_slot_atoms(segment[1], text[: segment.start()], text[segment.end() :], tolerance)
        else:
            segment_atoms = list(_build_literal_atoms(segment[0], tolerance))
        for atom in segment_atoms:
            if atom != OPTIONAL_WHITESPACE or (result and result[-1] != OPTIONAL_WHITESPACE):
                result.append(atom)
    if result[-1] == OPTIONAL_WHITESPACE:
        result.pop()
    if not SLOT.match(text):
        result[0] = build_exact_atoms(text[0])[0]
    if is_word(text) and marker.endswith("\n"):  # only its newline distinguishes it from text
        result += [PatternAtom(r"[ \r]{0,2}+", 2, is_extensible=True), PatternAtom(r"\n")]
    return result


def build_gap_atom(*terminators: str) -> PatternAtom:
    """Return the atom for the slot `{any}`: the rest of a header, up to one of `terminators`."""
    char = rf"(?:(?!{'|'.join(map(re.escape, terminators))})[^\n{{\"])"
    return PatternAtom(f"{char}{{0,{MAX_HEADER_LENGTH}}}+", MAX_HEADER_LENGTH, is_extensible=True)


def _build_slot_atoms(name: str, before: str, after: str, tolerance: MatchTolerance) -> list[PatternAtom]:
    if name == "suffix":
        return [PatternAtom(r"(?::\w{1,32})?", 33, is_extensible=True, partial_regex=r"(?::\w{0,32})?")]
    if name == "any":
        return [build_gap_atom(after)]
    following = after.lstrip(WHITESPACE)[:1]
    terminator = "" if re.match(_NAME_CHAR, following) or SLOT.match(after) else re.escape(following)
    if name == "key" and after.startswith("</"):  # a tag ends it, so it may contain angle brackets, as in `depth<=`
        own_tag = re.escape(before.lstrip(WHITESPACE)[1:2])
        return [OPTIONAL_WHITESPACE, build_repeat_atom(rf"(?:[^\n<]|<(?!/|{own_tag}))", name), OPTIONAL_WHITESPACE]
    if name == "key":
        quotes = '"' if tolerance is MatchTolerance.EXACT else "\"'"
        key = [
            PatternAtom("(?!/)") if before.endswith("<") else OPTIONAL_WHITESPACE,
            build_repeat_atom(rf"[^\n<>{quotes}{terminator}]", name),
        ]
        return key if following == ">" else [*key, OPTIONAL_WHITESPACE]  # a newline may replace the `>`
    if name == "n":
        return [OPTIONAL_WHITESPACE, build_repeat_atom(r"\d", name), OPTIONAL_WHITESPACE]
    is_delimited = terminator or (name == "id" and after.startswith(" "))
    atom = build_repeat_atom(rf"""[^\s<>{{}}"'{terminator}]""" if is_delimited else _NAME_CHAR, name)
    if re.match(_NAME_CHAR, after):  # the slot must backtrack, as in `{name}:{n}`
        atom = atom._replace(regex=atom.regex.removesuffix("+"))
    if SLOT.match(after):  # otherwise the next slot would consume the end of an overlong name
        return [OPTIONAL_WHITESPACE, atom, PatternAtom(f"(?!{_NAME_CHAR})")]
    quote = [_QUOTE] if tolerance is MatchTolerance.START_TAG and following == ">" else []
    return [OPTIONAL_WHITESPACE, *quote, atom, *quote, OPTIONAL_WHITESPACE]


def _build_literal_atoms(segment: str, tolerance: MatchTolerance) -> Iterator[PatternAtom]:
    if segment[0] in WHITESPACE:
        yield OPTIONAL_WHITESPACE
        return
    if segment[0] == "<":
        yield OPTIONAL_WHITESPACE
    yield from (
        build_exact_atoms(segment) if tolerance is MatchTolerance.EXACT else _build_lenient_atoms(segment, tolerance)
    )
    if segment in (">", "]"):
        yield OPTIONAL_WHITESPACE


def _build_lenient_atoms(segment: str, tolerance: MatchTolerance) -> list[PatternAtom]:
    if segment in ("|", "｜"):
        return _BARS
    if segment == '"':
        return [_QUOTE]
    if segment == ">" and tolerance is not MatchTolerance.END_TAG:
        return [PatternAtom(r"(?:>|(?=[\n<]))" if tolerance is MatchTolerance.IN_VALUE else r"(?:>|(?=[\s{<\[]))")]
    if tolerance is MatchTolerance.IN_VALUE:
        return build_exact_atoms(segment)
    if segment in ("_", "▁"):
        return [PatternAtom("[_▁-]?+", is_extensible=True)]
    if segment[0] == "<":
        return [*build_exact_atoms("</" if segment.startswith("</") else "<"), _NAMESPACE_PREFIX]
    if segment.lower().startswith("call"):
        return [*map(_build_case_insensitive_atom, "call"), PatternAtom("[sS]?", is_extensible=True)]
    return [_build_case_insensitive_atom(segment)]


def _build_case_insensitive_atom(char: str) -> PatternAtom:
    return (
        PatternAtom(f"[{char.lower()}{char.upper()}]")
        if char.isascii() and char.isalpha()
        else build_exact_atoms(char)[0]
    )
