r"""Expands a regular expression from a response template into the variants of a marker.

A marker is literal text with slots, so the expression is expanded to the list of texts that it matches:

    <call(?:ing)?\s+name="(?P<name>[^"]+)">    gives    <calling name="{name}">    and    <call name="{name}">

- Alternatives and optional parts multiply the variants. The most complete comes first, as it is the one to write.
- A named group is a slot of that name. An unnamed wildcard is `{n}` if it matches digits, and `{id}` otherwise.
- A wildcard that may be empty, such as `[^>]*`, is omitted in one variant and is `{any}` in another.
- Optional whitespace is dropped, since the parser always accepts whitespace between tags.
- Anchors and lookarounds match no text, so they are dropped.

The expression is untrusted, and is never executed. A marker may therefore accept slightly more or less than it does.
"""

import re
from collections.abc import Iterable

from tailrace.errors import DialectInferenceError

_MAX_VARIANTS = 64
_MAX_LENGTH = 2000
_MAX_DEPTH = 32
_BOUNDARY = "\0"  # placeholder for `\b` until its neighbours are known
_GROUP = re.compile(r"\((?:\?(?:P?<(?P<name>\w+)>|P=(?P<again>\w+)(?=\))|(?P<look><?[=!])|[a-z]*:|>|[a-z]+(?=\))))?")
_ATOM = re.compile(r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)|.", re.DOTALL)
_REPEAT = re.compile(r"(?:(?P<sign>[?*+])|\{(?=[\d,])(?P<least>\d{0,3})(?:,\d*)?\})[?+]?")
_SPACE = re.compile(r"\\s|\[(?:\\[snrt]|\s)+\]")
_WILDCARD = re.compile(r"\.|\\[dDwWS]|\[.*\]", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": _BOUNDARY, "A": "", "Z": "", "z": "", "B": ""}


def expand_regex(expression: str) -> list[str]:
    """Return the variants that `expression` matches. One of them is empty if it matches the empty string.

    Raises:
        CannotLearnError: The expression is malformed, or a marker cannot express it.
    """
    if len(expression) > _MAX_LENGTH:
        raise DialectInferenceError(f"a pattern is longer than {_MAX_LENGTH} characters")
    expander = _RegexExpander(expression)
    texts = expander.expand_alternatives(0)
    if expander.offset < len(expression):
        raise expander.build_error("has an unmatched )")
    spaced = (re.sub(rf"(?<=\w){_BOUNDARY}+(?=\w)", " ", text).replace(_BOUNDARY, "") for text in texts)
    return _deduplicate(text for text in spaced if _is_usable_marker(text))


class _RegexExpander:
    def __init__(self, expression: str) -> None:
        self.expression = expression
        self.offset = 0

    def build_error(self, problem: str) -> DialectInferenceError:
        return DialectInferenceError(f"the pattern {self.expression!r} {problem}")

    def expand_alternatives(self, depth: int, *, should_expand: bool = True) -> list[str]:
        """Expand up to the end of a group. Unless `should_expand`, as in a slot or a lookaround, it is only skipped."""
        if depth > _MAX_DEPTH:
            raise self.build_error(f"is nested too deeply: the limit is {_MAX_DEPTH} groups")
        finished, texts = [], [""]
        while self.offset < len(self.expression) and self.expression[self.offset] != ")":
            if self.expression[self.offset] == "|":
                self.offset += 1
                finished += texts
                texts = [""]
                continue
            suffixes = self._expand_item(depth, should_expand)
            texts = _deduplicate(text + suffix for text in texts for suffix in suffixes)
            if len(finished) + len(texts) > _MAX_VARIANTS:
                raise self.build_error(f"has more than {_MAX_VARIANTS} variants")
        return _deduplicate([*finished, *texts])

    def _expand_item(self, depth: int, should_expand: bool) -> list[str]:
        """Expand one group, class or character, with its quantifier."""
        if group := self._consume_match(_GROUP):
            slot = group["name"] or group["again"]
            inside = self.expand_alternatives(depth + 1, should_expand=should_expand and not (slot or group["look"]))
            if self.offset == len(self.expression):
                raise self.build_error("has a ( that is not closed")
            self.offset += 1
            repeat = self._consume_match(_REPEAT)
            return self._apply_quantifier([f"{{{slot}}}"] if slot else inside, repeat) if should_expand else [""]
        atom, repeat = self._consume_match(_ATOM), self._consume_match(_REPEAT)
        return self._expand_atom(atom[0], repeat) if atom and should_expand else [""]

    def _expand_atom(self, atom: str, repeat: re.Match[str] | None) -> list[str]:
        may_be_empty = _get_min_repeat(repeat) == 0
        if _SPACE.fullmatch(atom):
            return [""] if may_be_empty else [" "]
        if re.fullmatch(r"\[[^\\^-]{1,4}\]", atom) and (repeat is None or repeat["sign"] == "?"):
            return self._apply_quantifier(list(atom[1:-1]), repeat)
        if _WILDCARD.fullmatch(atom):
            if may_be_empty:
                return ["", "{any}"]
            return ["{n}" if atom in (r"\d", "[0-9]") else "{id}"]
        return self._apply_quantifier([self._decode_character(atom)], repeat)

    def _decode_character(self, atom: str) -> str:
        if atom in ("^", "$"):
            return ""
        if atom in ("[", "*", "+", "?", "\\"):
            raise self.build_error(f"has a stray {atom}")
        if len(atom) > 2:
            return chr(int(atom[2:], 16))
        if len(atom) == 2 and atom[1].isalnum():
            if atom[1] not in _ESCAPES:
                raise self.build_error(f"uses {atom}, which a marker cannot express")
            return _ESCAPES[atom[1]]
        return atom[-1]

    def _apply_quantifier(self, texts: list[str], repeat: re.Match[str] | None) -> list[str]:
        minimum = _get_min_repeat(repeat)
        if minimum * max(map(len, texts)) > _MAX_LENGTH:
            raise self.build_error(f"has a repetition longer than {_MAX_LENGTH} characters")
        return [text * minimum for text in texts] if minimum else [*texts, ""]

    def _consume_match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.expression, self.offset)
        if match:
            self.offset = match.end()
        return match


def _get_min_repeat(repeat: re.Match[str] | None) -> int:
    if repeat is None or repeat["sign"] == "+":
        return 1
    return int(repeat["least"] or 0)


def _is_usable_marker(text: str) -> bool:
    """Return whether `text` is a usable marker: `{any}` needs literal text after it, to determine where it ends."""
    before, match, rest = text.partition("{any}")
    return not match or bool(before.strip() and rest.strip() and not re.search(r"\{\w+\}", rest))


def _deduplicate(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
