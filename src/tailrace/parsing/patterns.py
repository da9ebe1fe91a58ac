"""Regular expressions with partial matching, which detects text that ends before a match is decidable."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

WHITESPACE = " \t\r\n"
MAX_HEADER_LENGTH = 256  # characters in a name, a key, or a gap inside a marker
_PREFILTER_ATOM_COUNT = 2  # enough to exclude nearly all text that only shares a marker's first character

type Match = re.Match[str]


class PatternAtom(NamedTuple):
    """One element of a pattern. Its width is bounded, which bounds the text that is buffered or rescanned."""

    regex: str
    width: int = 1
    is_extensible: bool = False  # more text could change what it matches
    slot: str = ""
    partial_regex: str = ""  # matches when the text ends inside the atom, if `regex` does not


OPTIONAL_WHITESPACE = PatternAtom(f"[{WHITESPACE}]{{0,{MAX_HEADER_LENGTH}}}+", MAX_HEADER_LENGTH, is_extensible=True)


def build_exact_atoms(text: str) -> list[PatternAtom]:
    return [PatternAtom(re.escape(char)) for char in text]


def build_repeat_atom(chars: str, slot: str = "") -> PatternAtom:
    return PatternAtom(f"{chars}{{1,{MAX_HEADER_LENGTH}}}+", MAX_HEADER_LENGTH, is_extensible=True, slot=slot)


def build_lookahead_atom(texts: Sequence[str]) -> PatternAtom:
    """Return an atom that requires one of `texts` next, and consumes nothing."""
    prefixes = "|".join(_build_prefix_regex(build_exact_atoms(text)) for text in texts)
    regex = f"(?={'|'.join(map(re.escape, texts))})"
    return PatternAtom(regex, max(map(len, texts)), is_extensible=True, partial_regex=f"(?:{prefixes})")


class StreamingPattern[Label]:
    """Labeled alternatives, of which the first that matches wins."""

    def __init__(self, alternatives: Iterable[tuple[Label, Sequence[PatternAtom]]]) -> None:
        distinct: dict[tuple[PatternAtom, ...], Label] = {}
        for label, atoms in alternatives:
            distinct.setdefault(tuple(atoms), label)
        self.alternatives = list(distinct)
        self._labels: dict[int | None, Label] = {}
        self._slots: dict[int | None, dict[str, int]] = {}
        group_count = 0
        for atoms, label in distinct.items():
            slots = [atom.slot for atom in atoms if atom.slot]
            numbered = {slot: number for number, slot in enumerate(slots, group_count + 1)}
            group_count += len(slots) + 1
            self._labels[group_count], self._slots[group_count] = label, numbered
        self.max_length = max((sum(atom.width for atom in atoms) for atoms in distinct), default=0)
        self.full_regex = _compile_alternation(map(_build_full_regex, distinct))
        # A match is undecided while its alternative could still consume another character.
        pending = (atoms if atoms[-1].is_extensible else atoms[:-1] for atoms in distinct)
        self.partial_regex = _compile_alternation(_iter_partial_regexes(pending))

    @cached_property
    def is_absent_from(self) -> Callable[[str], object]:
        """A fast predicate that no match can start in a text. Alternatives must start with a literal character."""
        if not self.alternatives:
            return bool
        followers: dict[str, dict[str, None]] = {}
        for first, *later in self.alternatives:
            followers.setdefault(first.regex, {})[_build_prefix_regex(later[:_PREFILTER_ATOM_COUNT])] = None
        non_matching = [f"{first}(?!{'|'.join(later)})" for first, later in followers.items()]
        return re.compile(f"(?:[^{''.join(followers)}]++|{'|'.join(non_matching)})++").fullmatch

    @cached_property
    def sentinel(self) -> str:
        """The one character that every match starts with, or "" if there are several."""
        first_chars = {atoms[0].regex[-1] for atoms in self.alternatives}
        return first_chars.pop() if len(first_chars) == 1 else ""

    def get_label(self, match: Match) -> Label:
        return self._labels[match.lastindex]

    def get_slot(self, match: Match, name: str) -> str:
        group = self._slots[match.lastindex].get(name)
        return match.group(group) if group else ""

    def get_slot_range(self, match: Match, name: str) -> tuple[int, int]:
        """Return the start and stop of slot `name`, relative to the start of `match`."""
        group = self._slots[match.lastindex].get(name)
        return (match.start(group) - match.start(), match.end(group) - match.start()) if group else (0, 0)


def _compile_alternation(regexes: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(filter(None, regexes)) or "(?!)")


def _build_full_regex(atoms: Sequence[PatternAtom]) -> str:
    # The empty group identifies the alternative. Placed last, it lets `re` skip ahead to a first character.
    return "".join(f"({atom.regex})" if atom.slot else atom.regex for atom in atoms) + "()"


def _iter_partial_regexes(sequences: Iterable[Sequence[PatternAtom]]) -> Iterator[str]:
    """Yield regexes that match if the text ends after a non-empty prefix of one of `sequences`.

    They form a trie, since the variants of a marker share most atoms, and each streamed token of it is matched again.
    """
    branches: dict[str, list[Sequence[PatternAtom]]] = {}
    for atoms in filter(None, sequences):
        branches.setdefault(atoms[0].partial_regex or atoms[0].regex, []).append(atoms[1:])
    for first, suffixes in branches.items():
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*suffixes, strict=False))]
        endings = "|".join([r"\Z", *_iter_partial_regexes(atoms[len(shared) :] for atoms in suffixes)])
        yield f"{first}{_build_prefix_regex(shared)}(?:{endings})"


def _build_prefix_regex(atoms: Sequence[PatternAtom]) -> str:
    """Return a regex that matches `atoms`, or any prefix of them at the end of the text."""
    return "".join(rf"(?:{atom.partial_regex or atom.regex}|\Z)" for atom in atoms)
