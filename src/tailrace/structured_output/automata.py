"""Deterministic finite automata (DFAs) over characters.

A CFG cannot express the intersection "this pattern and that length and no end tag", but the product of DFAs can, and it
converts to a grammar with one rule per state. That grammar is unambiguous, so an engine matches it in constant time per
character. DFA construction also validates a pattern: `^(.{1,80}\\n?){1,10}$` is so ambiguous that it exceeds the limits
here, and it would exhaust an engine during generation.

Every state can reach an accepting state, so generation never enters a dead state. State 0 is the start state.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from tailrace.structured_output.regex_ast import (
    ALL_CODE_POINTS,
    Alternation,
    CharacterClass,
    CodePointRanges,
    Concatenation,
    PatternError,
    RegexNode,
    convert_to_ranges,
    intersect_ranges,
    merge_ranges,
    subtract_ranges,
)

MAX_STATES = 6_000
_MAX_WORK = 150_000  # NFA states visited during the subset construction of one pattern


@dataclass(frozen=True, slots=True)
class Automaton:
    """A DFA. With no states, it accepts nothing. Construction raises `PatternError` if it exceeds the size limits."""

    edges: tuple[tuple[tuple[CodePointRanges, int], ...], ...]  # per state: (characters, target state)
    accepting: frozenset[int]

    def __and__(self, other: "Automaton") -> "Automaton":
        if not (self.edges and other.edges):
            return _EMPTY_AUTOMATON
        intersect = cache(intersect_ranges)

        def iter_transitions(pair: tuple[int, int]) -> Iterator[tuple[CodePointRanges, tuple[int, int]]]:
            for left_ranges, left_target in self.edges[pair[0]]:
                yield from (
                    (intersect(left_ranges, right_ranges), (left_target, right_target))
                    for right_ranges, right_target in other.edges[pair[1]]
                )

        return _explore_states(
            (0, 0), iter_transitions, lambda pair: pair[0] in self.accepting and pair[1] in other.accepting
        )

    def __sub__(self, other: "Automaton") -> "Automaton":
        sink = len(other.edges)  # the state of the complement after `other` has rejected
        rows = []
        for edges in (*other.edges, ()):
            consumed = merge_ranges(span for ranges, _ in edges for span in ranges)
            rows.append((*edges, (subtract_ranges(ALL_CODE_POINTS, consumed), sink)))
        return self & Automaton(tuple(rows), frozenset(range(sink + 1)) - other.accepting)

    def accepts_text(self, text: str) -> bool:
        states = {0} if self.edges else set()
        for code_point in map(ord, text):
            states = {
                target
                for state in states
                for ranges, target in self.edges[state]
                if any(low <= code_point <= high for low, high in ranges)
            }
        return bool(states & self.accepting)

    def restrict_length(self, minimum: int, maximum: int | None) -> "Automaton":
        def iter_transitions(pair: tuple[int, int]) -> Iterable[tuple[CodePointRanges, tuple[int, int]]]:
            state, length = pair
            next_length = min(length + 1, minimum) if maximum is None else length + 1
            return (
                () if length == maximum else ((ranges, (target, next_length)) for ranges, target in self.edges[state])
            )

        if not self.edges:
            return self
        return _explore_states((0, 0), iter_transitions, lambda pair: pair[0] in self.accepting and pair[1] >= minimum)

    def accepts_length(self, minimum: int, maximum: int | None, check_time: Callable[[], None]) -> bool:
        """Return whether it accepts any string whose length is from `minimum` to `maximum`."""
        reached, length = {0} if self.edges else set(), 0
        while reached and (maximum is None or length <= maximum):
            if length >= minimum and reached & self.accepting:
                return True
            check_time()
            reached, length = {target for state in reached for _, target in self.edges[state]}, length + 1
        return False


_EMPTY_AUTOMATON = Automaton((), frozenset())


def build_exclusion_automaton(markers: tuple[str, ...]) -> Automaton:
    """Build a DFA for text that contains none of `markers`. A state is the marker prefix that the text ends with."""

    def iter_transitions(prefix: str) -> Iterator[tuple[CodePointRanges, str]]:
        transitions = get_marker_transitions(markers, prefix)
        yield subtract_ranges(ALL_CODE_POINTS, convert_to_ranges(["\0", *transitions])), ""
        yield from (
            (convert_to_ranges(char), state) for char, state in transitions.items() if not state.endswith(markers)
        )

    return _explore_states("", iter_transitions, lambda _: True)


def get_marker_transitions(markers: tuple[str, ...], prefix: str) -> dict[str, str]:
    """Map each character that starts or extends a marker to the longest marker prefix that the text then ends with."""
    shortest_first = (prefix[offset:] for offset in reversed(range(len(prefix) + 1)))
    return {
        marker[len(suffix)]: marker[: len(suffix) + 1]
        for suffix in shortest_first
        for marker in markers
        if marker.startswith(suffix) and marker != suffix
    }


def build_automaton(tree: RegexNode) -> Automaton:
    nfa = _Nfa()
    start = nfa.add_tree(tree, _Nfa.END)
    return _explore_states(nfa.compute_epsilon_closure([start]), nfa.iter_transitions, lambda state: _Nfa.END in state)


class _Nfa:
    """The NFA of a pattern. A state consumes one character or has epsilon transitions. A DFA state is a set of them."""

    END = 0

    def __init__(self) -> None:
        self._successors: list[list[int]] = [[]]
        self._consumed_ranges: dict[int, CodePointRanges] = {}
        self._work = 0
        self._partition_cached = cache(self._partition_classes)

    def add_tree(self, tree: RegexNode, next_state: int) -> int:
        """Add the states that match `tree` and continue at `next_state`, and return the entry state."""
        self._charge_work(1)
        if isinstance(tree, CharacterClass):
            self._consumed_ranges[len(self._successors)] = tree.ranges
            return self._add_state(next_state)
        if isinstance(tree, Alternation):
            return self._add_state(*(self.add_tree(part, next_state) for part in tree.parts))
        if isinstance(tree, Concatenation):
            for part in reversed(tree.parts):
                next_state = self.add_tree(part, next_state)
            return next_state
        if tree.maximum is None:
            entry_state = self._add_state(next_state)
            self._successors[entry_state].append(self.add_tree(tree.part, entry_state))
        else:
            entry_state = next_state
            for _ in range(tree.maximum - tree.minimum):
                entry_state = self._add_state(next_state, self.add_tree(tree.part, entry_state))
        for _ in range(tree.minimum):
            entry_state = self.add_tree(tree.part, entry_state)
        return entry_state

    def compute_epsilon_closure(self, nfa_states: Iterable[int]) -> frozenset[int]:
        pending, seen = list(nfa_states), set()
        while pending:
            if (nfa_state := pending.pop()) not in seen:
                seen.add(nfa_state)
                pending += () if nfa_state in self._consumed_ranges else self._successors[nfa_state]
        self._charge_work(len(seen))
        return frozenset(nfa_state for nfa_state in seen if nfa_state in self._consumed_ranges or nfa_state == self.END)

    def iter_transitions(self, state: frozenset[int]) -> Iterator[tuple[CodePointRanges, frozenset[int]]]:
        targets: defaultdict[CodePointRanges, list[int]] = defaultdict(list)
        for nfa_state in state - {self.END}:
            targets[self._consumed_ranges[nfa_state]] += self._successors[nfa_state]
        for ranges, classes in self._partition_cached(frozenset(targets)):
            yield (
                ranges,
                self.compute_epsilon_closure(nfa_state for char_class in classes for nfa_state in targets[char_class]),
            )

    def _partition_classes(
        self, classes: frozenset[CodePointRanges]
    ) -> list[tuple[CodePointRanges, tuple[CodePointRanges, ...]]]:
        """Partition the characters into disjoint sets, each paired with the `classes` that contain it."""
        partitions: list[tuple[CodePointRanges, tuple[CodePointRanges, ...]]] = [(ALL_CODE_POINTS, ())]
        for char_class in sorted(classes):
            self._charge_work(sum(len(ranges) + len(char_class) for ranges, _ in partitions))
            inside = [
                (intersect_ranges(ranges, char_class), (*containing_classes, char_class))
                for ranges, containing_classes in partitions
            ]
            outside = [
                (subtract_ranges(ranges, char_class), containing_classes) for ranges, containing_classes in partitions
            ]
            partitions = [partition for partition in inside + outside if partition[0]]
        return [partition for partition in partitions if partition[1]]

    def _add_state(self, *successors: int) -> int:
        self._successors.append(list(successors))
        return len(self._successors) - 1

    def _charge_work(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise PatternError(f"pattern is too complex: DFA construction exceeded {_MAX_WORK} steps")


def _explore_states[State: Hashable](
    start: State,
    iter_transitions: Callable[[State], Iterable[tuple[CodePointRanges, State]]],
    is_accepting: Callable[[State], bool],
) -> Automaton:
    states, state_indexes, work = [start], {start: 0}, 0
    edges: list[dict[int, CodePointRanges]] = []
    for state in states:  # extended during iteration
        edges.append({})
        for ranges, target in iter_transitions(state):
            work += 1 + len(ranges) // 16
            if ranges:
                if (index := state_indexes.setdefault(target, len(states))) == len(states):
                    states.append(target)
                edges[-1][index] = merge_ranges(edges[-1][index] + ranges) if index in edges[-1] else ranges
        if len(states) > MAX_STATES or work > _MAX_WORK:
            raise PatternError(f"pattern is too complex: its DFA exceeds {MAX_STATES} states or {_MAX_WORK} steps")
    return _remove_dead_states(edges, {index for index, state in enumerate(states) if is_accepting(state)})


def _remove_dead_states(edges: list[dict[int, CodePointRanges]], accepting: set[int]) -> Automaton:
    predecessors = defaultdict(list)
    for state, targets in enumerate(edges):
        for target in targets:
            predecessors[target].append(state)
    pending, live_states = list(accepting), set()
    while pending:
        if (state := pending.pop()) not in live_states:
            live_states.add(state)
            pending += predecessors[state]
    new_indexes = {state: index for index, state in enumerate(sorted(live_states))}
    rows = (
        tuple(
            (ranges, new_indexes[next_state])
            for next_state, ranges in edges[state].items()
            if next_state in new_indexes
        )
        for state in new_indexes
    )
    return Automaton(tuple(rows), frozenset(new_indexes[state] for state in accepting))
