"""Lark grammars for llguidance.

Its lexer is greedy and never backtracks, so free text and the marker that ends it must be one terminal.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from tailrace.errors import GrammarTooComplexError
from tailrace.structured_output.automata import build_exclusion_automaton
from tailrace.structured_output.grammar_builder import (
    EMPTY,
    FreeTextSpec,
    GrammarBuilder,
    build_alternation,
    build_sequence,
)
from tailrace.structured_output.key_sets import MAX_KEY_LENGTH, KeySet
from tailrace.structured_output.regex_ast import (
    ANY_CHARACTER,
    CharacterClass,
    CodePointRanges,
    PatternError,
    RegexNode,
    Repetition,
    escape_tree,
    serialize_regex,
)

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_MAX_RULE_DEPTH = 700  # of nested rules; llguidance compiles them recursively and crashes near 2,000
_ANY_TEXT = "(?s:.*)"
# llguidance sees immediately that this matches everything. For `.*` it searches, and a large bound exhausts its fuel.
_ANY_BYTES = '~("a" & "b")'
# With forced text, llguidance would tokenize it for the model, and turn "<|end|>" into a control token.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_MAX_RAW_MIN_LENGTH = 2_000  # llguidance's search for raw text of the minimum length has limited fuel
_TOKEN_ID = re.compile(r"<\[\d+\]>")
_REFERENCE = re.compile(r'"(?:\\.|[^"\\])*"|\b([rT]\d+)\b')


class LarkBuilder(GrammarBuilder):
    max_alternatives = 640  # each uses up to 3 parser items; above 2,000, llguidance fails during generation

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the vocabulary's added tokens. llguidance matches those by id, and never by their text."""
        super().__init__()
        self._tokens = tokens
        longest_first = sorted(tokens, key=len, reverse=True)
        self._token_pattern = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

    def build_literal(self, text: str) -> str:
        return super().build_literal(text).replace("\x7f", "\\u007f")  # llguidance's syntax has no raw DEL

    def build_marker(self, text: str) -> str:
        parts = self._token_pattern.split(text)
        return build_sequence(
            *(
                f"<[{self._tokens[part]}]>" if index % 2 else self.build_literal(part)
                for index, part in enumerate(parts)
            )
        )

    def build_number(self, schema: Mapping[str, Any]) -> str | None:
        return self._build_json_rule(schema)

    def build_json_string(self, text: FreeTextSpec) -> str | None:
        if text.constraint is None:
            lengths = {"minLength": text.min_length} | (
                {} if text.max_length is None else {"maxLength": text.max_length}
            )
            expression = self._build_json_rule({"type": "string", **lengths})
        else:  # with `%json`, the llguidance inside xllamacpp fails on a pattern that has escapes and a length
            has_length = text.min_length > 0 or text.max_length is not None
            length = [Repetition(ANY_CHARACTER, text.min_length, text.max_length)] * has_length
            definition = _format_string_terminal([*text.constraint.trees, *length], (), '"')
            self.check_deadline()
            expression = None if get_grammar_error(f"start: T\nT: {definition}") else self._define_terminal(definition)
        if not expression:
            self.unenforced_keywords |= text.keywords
        return expression

    def build_key(self, keys: KeySet, quote: str) -> str:
        # The search for a key that matches a pattern within a length can exhaust llguidance's fuel.
        length = Repetition(ANY_CHARACTER, 0, None if keys.has_pattern else MAX_KEY_LENGTH)
        return self._define_terminal(_format_string_terminal(keys.included or [length], keys.excluded, quote))

    def build_character_class(self, ranges: CodePointRanges) -> str:
        return self.build_regex_rule(serialize_regex(CharacterClass(ranges)))

    def build_regex_rule(self, regex: str) -> str:
        return self._define_terminal(_format_regex_literal(regex))

    def build_free_text(self, text: FreeTextSpec, terminator: str = "") -> str:
        literal_prefix = self._token_pattern.split(terminator)[0]
        if text.min_length > _MAX_RAW_MIN_LENGTH:
            self.unenforced_keywords.add("minLength")
            text = replace(text, min_length=0)
        patterns = self._build_pattern_regexes(text)
        may_be_empty = not text.min_length and not (
            patterns and text.constraint and 0 not in text.constraint.automaton.accepting
        )
        if text.max_length == 0:
            return build_sequence(
                build_alternation(["", *map(self.build_literal, text.extra_literals)]), self.build_marker(terminator)
            )
        conditions = [f"/(?s:.{{{max(text.min_length, 1)},{text.max_length or ''}}})/"]
        if text.forbidden_markers:
            with_marker = _format_regex_literal(f"{_ANY_TEXT}({'|'.join(map(_escape_regex, text.forbidden_markers))})")
            conditions.append(f"~({with_marker} {self._define_terminal(_ANY_BYTES)})")
        if text.forbidden_first_chars:
            conditions.append(
                "~" + _format_regex_literal(rf"\s*[{_escape_regex(text.forbidden_first_chars)}]{_ANY_TEXT}")
            )
        body = self._define_terminal(" & ".join(conditions + patterns))
        if text.extra_literals:
            body = self._define_terminal(" | ".join([body, *map(self.build_literal, text.extra_literals)]))
        body += "?" * may_be_empty
        return build_sequence(
            self._define_terminal(f"{body} {self.build_literal(literal_prefix)}") if literal_prefix else body,
            self.build_marker(terminator[len(literal_prefix) :]),
        )

    def render_grammar(self, start: str) -> str:
        rules = {"start": start or EMPTY, **self._rules}
        _check_depth(rules)
        return _OPTIONS + "".join(f"{name}: {rule}\n" for name, rule in rules.items())

    def _build_json_rule(self, schema: Mapping[str, Any]) -> str | None:
        expression = "%json " + json.dumps(schema)
        self.check_deadline()
        return None if get_grammar_error(f"start: {expression}") else self.intern_rule(expression)

    def _define_terminal(self, definition: str) -> str:
        return self.get_or_define_rule(("terminal", definition), lambda: definition, prefix="T")

    def _build_pattern_regexes(self, text: FreeTextSpec) -> list[str]:
        """Return the regexes for the constraint of `text`, or [] if only text with a forbidden marker matches them."""
        if text.constraint is None:
            return []
        regexes = [f"/(?:{serialize_regex(tree)})/" for tree in text.constraint.trees]
        with suppress(PatternError):
            without_markers = text.constraint.automaton & build_exclusion_automaton(text.forbidden_markers)
            is_satisfiable = without_markers.accepts_length(text.min_length, text.max_length, self.check_deadline)
            if is_satisfiable and not get_grammar_error(f"start: T\nT: {' & '.join(regexes)}"):
                return regexes
        self.unenforced_keywords |= text.constraint.keywords
        return []


def _check_depth(rules: Mapping[str, str]) -> None:
    """Raise `GrammarTooComplexError` if rules nest too deeply in llguidance's order: depth first, each rule once."""
    seen, path = set(), [iter(["start"])]
    while path:
        if (name := next(path[-1], None)) is None:
            path.pop()
        elif name in rules and name not in seen:
            seen.add(name)
            path.append(iter(_REFERENCE.findall(rules[name])))
            if len(path) > _MAX_RULE_DEPTH:
                raise GrammarTooComplexError(f"its grammar nests more than {_MAX_RULE_DEPTH} rules deep")


def get_grammar_error(grammar: str) -> str:
    """Return llguidance's error for `grammar`, or "". Some errors need a matcher, for which any token id suffices."""
    from llguidance import LLMatcher  # deferred, since a worker that compiles no grammar saves 3 MiB

    return LLMatcher(_get_byte_tokenizer(), _TOKEN_ID.sub("<[257]>", grammar), log_level=0).get_error()


@cache
def _get_byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte", slices=[])


def _format_string_terminal(included: Sequence[RegexNode], excluded: Sequence[RegexNode], quote: str) -> str:
    """Format the terminal for the strings that match all `included` trees and no `excluded` one, in `quote` if any."""
    conditions = " & ".join(
        f"{operator}/(?:{serialize_regex(escape_tree(tree, quote) if quote else tree)})/"
        for operator, trees in (("", included), ("~", excluded))
        for tree in trees
    )
    return f"{json.dumps(quote)} ({conditions}) {json.dumps(quote)}" if quote else conditions


def _escape_regex(text: str) -> str:
    return "".join(char if char.isalnum() or ord(char) > 127 else f"\\x{ord(char):02x}" for char in text)


def _format_regex_literal(regex: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda match: escapes.get(match[0], match[0]), regex) + "/"
