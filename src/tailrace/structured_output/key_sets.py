"""Regular sets of object keys, with intersection and difference."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tailrace.structured_output.automata import Automaton, build_automaton
from tailrace.structured_output.regex_ast import (
    ANY_CHARACTER,
    Alternation,
    CharacterClass,
    Concatenation,
    RegexNode,
    Repetition,
    convert_to_ranges,
)

MAX_KEY_LENGTH = 128  # characters of a key that the model chooses; the parser rejects much longer ones


@dataclass(frozen=True, slots=True)
class KeySet:
    """The keys that match all of `included` and none of `excluded`, which are those that `automaton` accepts.

    Lark is built from the trees, and GBNF from the automaton. The right operand of an operator must have no `excluded`
    trees, and for `-` at most one `included` tree. Operators raise `PatternError` if the automaton is too large.
    """

    included: tuple[RegexNode, ...]
    excluded: tuple[RegexNode, ...]
    automaton: Automaton
    has_pattern: bool = True  # if False, it is built only from `ALL_KEYS` and literals

    def __bool__(self) -> bool:
        return self.automaton.accepts_length(0, MAX_KEY_LENGTH, lambda: None)

    def __and__(self, other: "KeySet") -> "KeySet":
        return KeySet((*self.included, *other.included), self.excluded, self.automaton & other.automaton)

    def __sub__(self, other: "KeySet") -> "KeySet":
        if not (self.automaton & other.automaton).edges:
            return self
        excluded, has_pattern = (*self.excluded, *other.included), self.has_pattern or other.has_pattern
        return KeySet(self.included, excluded, self.automaton - other.automaton, has_pattern)


def build_key_set(tree: RegexNode) -> KeySet:
    return KeySet((tree,), (), build_automaton(tree))


def build_literal_set(keys: Iterable[str]) -> KeySet:
    literals = (Concatenation(tuple(CharacterClass(convert_to_ranges(char)) for char in key)) for key in keys)
    return replace(build_key_set(Alternation(tuple(literals))), has_pattern=False)


ALL_KEYS = KeySet((), (), build_automaton(Repetition(ANY_CHARACTER, 0, None)), has_pattern=False)
NO_KEYS = build_literal_set([])
