"""GBNF grammars for llama.cpp and xgrammar, which match a special token by its text."""

import re
from contextlib import suppress

from tailrace.structured_output.automata import Automaton, build_exclusion_automaton, get_marker_transitions
from tailrace.structured_output.grammar_builder import (
    EMPTY,
    FreeTextSpec,
    GrammarBuilder,
    build_alternation,
    build_optional,
    build_repetition,
    build_sequence,
)
from tailrace.structured_output.key_sets import KeySet
from tailrace.structured_output.regex_ast import (
    ALL_CODE_POINTS,
    CodePointRanges,
    PatternError,
    format_class_body,
    group_by_escape,
    subtract_ranges,
)

# llama.cpp discards a grammar in which a repetition count, times the rules under it, reaches 2,000. llama-server then
# generates unconstrained text and reports no error. So a large count is split into blocks.
_REPEAT_BLOCK_SIZE = 400
_MAX_STRING_STATES = 2_500  # per string; xgrammar precomputes a token mask for each state
_UNSAFE_IN_CLASS = re.compile(r"[^A-Za-z0-9\x80-\U0010ffff]")
_UNSAFE_IN_LITERAL = re.compile(r'["\\\x00-\x1f\x7f]')
_JSON_CHARACTER = (
    r"""[^"\\\x00-\x1f] | [\\] (["\\/bfnrt] | [u] ([0-9a-cA-CefEF] [0-9a-fA-F] | [dD] [0-7]) [0-9a-fA-F]{2})"""
)


class GbnfBuilder(GrammarBuilder):
    def build_literal(self, text: str) -> str:
        return f'"{_escape_unsafe(text, _UNSAFE_IN_LITERAL)}"' if text else ""

    def build_counted_repetition(self, expression: str, minimum: int, maximum: int | None) -> str:
        if not expression or max(minimum, maximum or 0) <= 1:
            return build_repetition(expression, minimum, maximum)
        item_rule = self.intern_rule(expression)
        if max(minimum, maximum or 0) <= _REPEAT_BLOCK_SIZE:
            return build_repetition(item_rule, minimum, maximum)
        block = self.intern_rule(build_repetition(item_rule, _REPEAT_BLOCK_SIZE, _REPEAT_BLOCK_SIZE))
        (blocks, singles), optional_count = (
            divmod(minimum, _REPEAT_BLOCK_SIZE),
            None if maximum is None else maximum - minimum,
        )
        optional_items = build_repetition(
            item_rule, 0, None if optional_count is None else optional_count % _REPEAT_BLOCK_SIZE
        )
        for _ in range((optional_count or 0) // _REPEAT_BLOCK_SIZE):
            optional_items = self.intern_rule(
                build_alternation(
                    [
                        self.intern_rule(build_repetition(item_rule, 0, _REPEAT_BLOCK_SIZE - 1)),
                        build_sequence(block, optional_items),
                    ]
                )
            )
        return build_sequence(
            build_repetition(block, blocks, blocks), build_repetition(item_rule, singles, singles), optional_items
        )

    def build_json_string(self, text: FreeTextSpec) -> str | None:
        if text.constraint is None:
            inside = self.build_counted_repetition(self.intern_rule(_JSON_CHARACTER), text.min_length, text.max_length)
        elif automaton := self._apply_length_bounds(text, text.constraint.automaton):
            inside = self._build_state_rules(automaton, '"')
        else:
            return None
        return self.intern_rule(build_sequence('["]', inside, '["]'))

    def build_key(self, keys: KeySet, quote: str) -> str:
        delimiter = self.build_literal(quote)
        return build_sequence(delimiter, self._build_state_rules(keys.automaton, quote), delimiter)

    def build_character_class(self, ranges: CodePointRanges) -> str:
        return _format_character_class(ranges)

    def build_regex_rule(self, regex: str) -> str:
        return self.intern_rule(regex)

    def build_free_text(self, text: FreeTextSpec, terminator: str = "") -> str:
        automaton = self._build_raw_text_automaton(text) if text.keywords or text.constraint else None
        if automaton:
            body = build_alternation(
                [self._build_state_rules(automaton, ""), *map(self.build_literal, text.extra_literals)]
            )
        else:
            body = self._build_exclusion_rule(text.forbidden_markers, "")
        if text.forbidden_first_chars:
            body = build_optional(
                build_sequence(self.whitespace, f"[^{_escape_unsafe(text.forbidden_first_chars)} \\t\\r\\n]", body)
            )
        return build_sequence(body, self.build_marker(terminator))

    def render_grammar(self, start: str) -> str:
        return "".join(f"{name} ::= {rule}\n" for name, rule in {"root": start or EMPTY, **self._rules}.items())

    def _build_raw_text_automaton(self, text: FreeTextSpec) -> Automaton | None:
        with suppress(PatternError):
            without_markers = build_exclusion_automaton(text.forbidden_markers)
            return self._apply_length_bounds(
                text, without_markers & text.constraint.automaton if text.constraint else without_markers
            )
        self.unenforced_keywords |= text.keywords
        return None

    def _apply_length_bounds(self, text: FreeTextSpec, automaton: Automaton) -> Automaton | None:
        """Intersect `automaton` with as many of the length bounds of `text` as the state limit allows."""
        minimum, maximum = text.min_length, text.max_length
        for bounds, dropped_keywords in (
            ((minimum, maximum), ()),
            ((minimum, None), ("maxLength",)),
            ((0, None), ("minLength", "maxLength")),
        ):
            with suppress(PatternError):
                if 0 < len((narrowed := automaton.restrict_length(*bounds)).edges) <= _MAX_STRING_STATES:
                    self.unenforced_keywords |= text.keywords.intersection(dropped_keywords)
                    return narrowed
        self.unenforced_keywords |= text.keywords
        return None

    def _build_state_rules(self, automaton: Automaton, quote: str) -> str:
        """Define one rule per state. Names derive from the first rule's, so a rule can refer to an undefined one."""
        key = ("automaton", automaton, quote)

        def define_rule() -> str:
            name = self._rule_names[key]
            for state, edges in enumerate(automaton.edges):
                alternatives = [f"{self._get_class_rule(ranges, quote)} {name}-{target}" for ranges, target in edges]
                rule = self._rules[f"{name}-{state}"] = " | ".join(
                    alternatives + [EMPTY] * (state in automaton.accepting)
                )
                self._add_size(len(rule))
            return f"{name}-0"

        return self.get_or_define_rule(key, define_rule)

    def _get_class_rule(self, ranges: CodePointRanges, quote: str) -> str:
        def define_rule() -> str:
            groups = group_by_escape(ranges, quote) if quote else {"": ranges}
            return build_alternation(
                build_sequence(self.build_literal(prefix), _format_character_class(last_characters))
                for prefix, last_characters in groups.items()
            )

        return self.get_or_define_rule(("class", ranges, quote), define_rule)

    def _build_exclusion_rule(self, markers: tuple[str, ...], prefix: str) -> str:
        """Build a rule for text without `markers`. GBNF has no negation, so each marker prefix is a DFA state."""

        def define_rule() -> str:
            transitions = get_marker_transitions(markers, prefix)
            other = f"[^{_escape_unsafe(''.join(transitions))}]" if transitions else r"[^\x00]"
            alternatives = [build_sequence(other, self._build_exclusion_rule(markers, ""))]
            alternatives += [
                build_sequence(self.build_literal(char), self._build_exclusion_rule(markers, state))
                for char, state in transitions.items()
                if not state.endswith(markers)
            ]
            return f"{build_alternation(alternatives)} | {EMPTY}"

        return self.get_or_define_rule(("avoiding", markers, prefix), define_rule)


def _format_character_class(ranges: CodePointRanges) -> str:
    others = subtract_ranges(ALL_CODE_POINTS, ranges)
    is_negated = bool(others) and others[-1][1] < 128  # engines are quicker with these
    return f"[{'^' * is_negated}" + format_class_body(others if is_negated else ranges, "\\U{:08x}") + "]"


def _escape_unsafe(text: str, unsafe: re.Pattern[str] = _UNSAFE_IN_CLASS) -> str:
    return unsafe.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
