"""Compiles a client's regex, list of choices or GBNF grammar to an expression for the answer.

The client's text is never sent to an engine. It is parsed here and rebuilt on the `GrammarBuilder`, so that it works in
both notations, can follow reasoning or alternate with calls, and cannot clash with our rule names. That also validates
it: llama.cpp may discard a grammar that it cannot use, and then generate unconstrained text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from tailrace.errors import GrammarTooComplexError
from tailrace.structured_output.automata import build_automaton
from tailrace.structured_output.grammar_builder import (
    MAX_COUNT,
    FreeTextSpec,
    GrammarBuilder,
    build_alternation,
    build_sequence,
)
from tailrace.structured_output.regex_ast import (
    ALL_CODE_POINTS,
    CodePointRanges,
    PatternError,
    intersect_ranges,
    merge_ranges,
    parse_pattern,
    subtract_ranges,
)
from tailrace.structured_output.string_formats import StringConstraint

_GBNF_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
    | (?P<definition>[\w-]+)\s*::=
    | (?P<reference>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*)"
    | \[(?P<characters>(?:[^]\\]|\\.)*)]
    | (?P<repetition>[?*+]|\{\s*\d{1,9}\s*(?:,\s*(?:\d{1,9}\s*)?)?})
    | (?P<operator>[().|])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPED_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CHARACTER = re.compile(_ESCAPED_CHARACTER, re.DOTALL)
_CHARACTER_RANGE = re.compile(f"({_ESCAPED_CHARACTER})(?:-({_ESCAPED_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in "\\\"'[]-^/"}
_REPETITION_BOUNDS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


def build_text_format(builder: GrammarBuilder, kind: str, sources: tuple[str, ...]) -> str:
    """Return the expression for a `regex`, `choice` or `grammar`. Raises `GrammarTooComplexError` if it is invalid."""
    if kind == "choice":
        builder.check_alternative_count(len(sources), "choices")
        return builder.intern_rule(build_alternation(map(builder.build_literal, sources)))
    if kind == "grammar":
        return _GbnfTranslator(builder, _GbnfParser(sources[0]).parse_rules()).build_root()
    try:
        tree, is_exact = parse_pattern(sources[0], is_anchored=True)
        constraint = StringConstraint((tree,), build_automaton(tree), frozenset({"regex"}))
    except PatternError as error:
        raise GrammarTooComplexError(str(error)) from error
    if not is_exact:
        raise GrammarTooComplexError("lookarounds, word boundaries and inner anchors are not supported")
    expression = builder.build_free_text(FreeTextSpec((), constraint=constraint))
    if "regex" in builder.unenforced_keywords:
        raise GrammarTooComplexError("its automaton has too many states")
    return expression


@dataclass(frozen=True, slots=True)
class _Group:
    alternatives: list[list["_Node"]]
    minimum: int = 1
    maximum: int | None = 1


type _Node = _Group | CodePointRanges | str  # a string is a rule name


class _GbnfParser:
    def __init__(self, source: str) -> None:
        self._tokens = _tokenize_gbnf(source)
        self._kind, self._text = next(self._tokens)

    def parse_rules(self) -> dict[str, _Group]:
        rules = {}
        while self._kind != "end":
            if self._kind != "definition":
                raise GrammarTooComplexError(f"expected `name ::=` in GBNF, but found {self._text[:40]!r}")
            name = self._consume_token()
            rules[name] = self._parse_group()
        return rules

    def _consume_token(self) -> str:
        text = self._text
        self._kind, self._text = next(self._tokens)
        return text

    def _parse_group(self) -> _Group:
        alternatives: list[list[_Node]] = [[]]
        while self._kind not in ("definition", "end", ")"):
            kind, text, sequence = self._kind, self._consume_token(), alternatives[-1]
            if kind == "|":
                alternatives.append([])
            elif kind == "repetition":
                if not sequence:
                    raise GrammarTooComplexError(f"{text} follows no expression")
                sequence[-1] = _Group([[sequence[-1]]], *_parse_repetition_bounds(text))
            else:
                sequence.append(self._parse_item(kind, text))
        return _Group(alternatives)

    def _parse_item(self, kind: str, text: str) -> _Node:
        if kind == "(":
            group = self._parse_group()
            if self._kind != ")":
                raise GrammarTooComplexError("a parenthesis is not closed")
            self._consume_token()
            return group
        if kind == "literal":
            return _Group([[((code, code),) for code in map(_decode_character, _CHARACTER.findall(text))]])
        if kind == "characters":
            return _parse_character_class(text)
        return ALL_CODE_POINTS if kind == "." else text


def _tokenize_gbnf(source: str) -> Iterator[tuple[str, str]]:
    """Yield the kind and text of each token. An operator is its own kind."""
    offset = 0
    while offset < len(source):
        if (match := _GBNF_TOKEN.match(source, offset)) is None:
            raise GrammarTooComplexError(f"unsupported GBNF syntax at {source[offset : offset + 40]!r}")
        offset, kind = match.end(), str(match.lastgroup)
        if kind != "space":
            yield match[kind] if kind == "operator" else kind, match[kind]
    yield "end", ""


def _parse_repetition_bounds(text: str) -> tuple[int, int | None]:
    if text in _REPETITION_BOUNDS:
        return _REPETITION_BOUNDS[text]
    counts = text[1:-1].split(",")
    minimum, maximum = int(counts[0]), int(counts[-1]) if counts[-1].strip() else None
    if not minimum <= (minimum if maximum is None else maximum) <= MAX_COUNT:
        raise GrammarTooComplexError(f"the counts in {text} must be in order, and at most {MAX_COUNT:,}")
    return minimum, maximum


def _decode_character(text: str) -> int:
    if len(text) == 1:
        return ord(text)
    if text[1:] in _ESCAPES:
        return ord(_ESCAPES[text[1:]])
    if len(text) > 2 and intersect_ranges(((code := int(text[2:], 16), code),), ALL_CODE_POINTS):
        return code
    raise GrammarTooComplexError(f"{text} is not a valid escape")


def _parse_character_class(text: str) -> CodePointRanges:
    pairs = _CHARACTER_RANGE.findall(text.removeprefix("^"))
    spans = ((_decode_character(low), _decode_character(high or low)) for low, high in pairs)
    members = merge_ranges((low, high) for low, high in spans if low <= high)
    if ranges := (subtract_ranges if text.startswith("^") else intersect_ranges)(ALL_CODE_POINTS, members):
        return ranges
    raise GrammarTooComplexError(f"[{text[:40]}] matches no character")


class _GbnfTranslator:
    """Each character is its own terminal, since llguidance's lexer would commit to the longest of two literals."""

    def __init__(self, builder: GrammarBuilder, rules: dict[str, _Group]) -> None:
        self._builder = builder
        self._rules = rules
        self._nullable_names: set[str] = set()

    def build_root(self) -> str:
        self._reject_left_recursion()
        return self._build_node("root")

    def _build_node(self, node: _Node) -> str:
        builder = self._builder
        if isinstance(node, str):
            if node not in self._rules:
                raise GrammarTooComplexError(f"the rule {node[:40]} is not defined")
            return builder.get_or_define_rule(("client rule", node), lambda: self._build_node(self._rules[node]))
        if not isinstance(node, _Group):
            return builder.build_character_class(node)
        builder.check_alternative_count(len(node.alternatives), "alternatives")
        expression = build_alternation(build_sequence(*map(self._build_node, each)) for each in node.alternatives)
        if (node.minimum, node.maximum) == (1, 1):
            return expression
        if node.maximum is None and self._is_nullable(_Group(node.alternatives)):  # overflows llama.cpp's stack
            raise GrammarTooComplexError("an expression that can match an empty string is repeated without a limit")
        return builder.build_counted_repetition(expression, node.minimum, node.maximum)

    def _reject_left_recursion(self) -> None:
        """Find the rules that match an empty string, and then reject a cycle of leading rules, as llama.cpp does."""
        while names := {
            name for name, rule in self._rules.items() if name not in self._nullable_names and self._is_nullable(rule)
        }:
            self._builder.check_deadline()
            self._nullable_names |= names
        try:
            TopologicalSorter({name: self._iter_leading_names(rule) for name, rule in self._rules.items()}).prepare()
        except CycleError as error:
            raise GrammarTooComplexError(f"the rule {error.args[1][0][:40]} is left-recursive") from None

    def _is_nullable(self, node: _Node) -> bool:
        if isinstance(node, _Group):
            return not node.minimum or any(all(map(self._is_nullable, each)) for each in node.alternatives)
        return isinstance(node, str) and node in self._nullable_names

    def _iter_leading_names(self, node: _Node) -> Iterator[str]:
        if isinstance(node, str):
            yield node
        elif isinstance(node, _Group):
            for sequence in node.alternatives:
                for item in sequence:
                    yield from self._iter_leading_names(item)
                    if not self._is_nullable(item):
                        break
