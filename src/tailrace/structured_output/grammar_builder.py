"""The grammar builder. Lark and GBNF share the syntax of sequence, alternation and repetition, so these are strings."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from time import monotonic, thread_time
from typing import Any

from tailrace.errors import GrammarTooComplexError
from tailrace.parsing.markers import SLOT, Marker, get_marker_variants, is_word
from tailrace.structured_output.key_sets import KeySet
from tailrace.structured_output.regex_ast import CodePointRanges
from tailrace.structured_output.string_formats import StringConstraint, build_string_constraint

MAX_GRAMMAR_SIZE = 1_000_000  # characters
MAX_SECONDS = 5  # of CPU time
MAX_COUNT = 100_000  # of a string's characters or an array's items; a greater bound is only validated afterwards
MAX_ALTERNATIVES = 10_000
MAX_SEQUENCE_LENGTH = 500  # keys in an object, or items in a tuple; engines recurse over them on the native stack
MAX_WHITESPACE = 24  # consecutive whitespace characters: enough for indented JSON, too few for padding
EMPTY = '""'
_TAG_BOUNDARY = re.compile(r"\s*\n\s*|(?<=>)(?=<)")
_SLOT_PATTERNS = {"n": "[0-9]{1,4}", "id": "[A-Za-z0-9_]{1,32}"}


@dataclass(frozen=True, slots=True)
class FreeTextSpec:
    """Free text that contains none of `forbidden_markers`."""

    forbidden_markers: tuple[str, ...]
    forbidden_first_chars: str = ""  # characters that it may not start with
    min_length: int = 0
    max_length: int | None = None
    constraint: StringConstraint | None = None
    extra_literals: tuple[str, ...] = ()  # allowed regardless of length and constraint

    @property
    def keywords(self) -> set[str]:
        """The schema keywords that this text represents."""
        lengths = {"minLength": self.min_length > 0, "maxLength": self.max_length is not None}
        return {key for key, is_set in lengths.items() if is_set}.union(
            self.constraint.keywords if self.constraint else ()
        )


class GrammarBuilder(ABC):
    max_alternatives = MAX_ALTERNATIVES

    def __init__(self) -> None:
        self.unenforced_keywords: set[str] = set()  # schema keywords that the grammar ignores
        self._rule_names: dict[Hashable, str] = {}
        self._rules: dict[str, str] = {}
        self._string_constraints: dict[str, StringConstraint | None] = {}
        self._size = 0
        self._earliest_deadline = monotonic() + MAX_SECONDS  # CPU time cannot advance faster than this clock
        self._cpu_deadline = thread_time() + MAX_SECONDS

    def check_deadline(self) -> None:
        """Raise `GrammarTooComplexError` after `MAX_SECONDS` of CPU time. Reading that clock is a system call."""
        if (now := monotonic()) >= self._earliest_deadline:
            if (remaining_seconds := self._cpu_deadline - thread_time()) < 0:
                raise GrammarTooComplexError(f"its grammar takes more than {MAX_SECONDS} seconds to build")
            self._earliest_deadline = now + remaining_seconds

    def check_alternative_count(self, count: int, description: str) -> None:
        """Raise `GrammarTooComplexError` if `count` exceeds the engine's limit on alternatives at one position."""
        if count > self.max_alternatives:
            raise GrammarTooComplexError(
                f"its grammar has too many {description}: the limit is {self.max_alternatives} alternatives"
            )

    def check_sequence_length(self, count: int, description: str) -> None:
        if count > MAX_SEQUENCE_LENGTH:
            raise GrammarTooComplexError(f"its grammar has more than {MAX_SEQUENCE_LENGTH} {description}")

    def get_string_constraint(self, node: Mapping[str, Any]) -> StringConstraint | None:
        """Return the enforceable part of a string's `pattern` and `format`, and record the rest as unenforced."""
        requested = {key: node[key] for key in ("pattern", "format") if key in node}
        if (key := repr(requested)) not in self._string_constraints:
            self.check_deadline()
            constraint = self._string_constraints[key] = build_string_constraint(
                requested.get("pattern"), requested.get("format")
            )
            self.unenforced_keywords |= requested.keys() - (constraint.keywords if constraint else ())
            self._add_size(sum(map(len, constraint.automaton.edges)) if constraint else 0)
        return self._string_constraints[key]

    def limit_count_bounds(self, keyword_suffix: str, minimum: int, maximum: int | None) -> tuple[int, int | None]:
        """Return the bounds on a count. One above `MAX_COUNT` is dropped and recorded as unenforced."""
        if minimum > MAX_COUNT:
            self.unenforced_keywords.add(f"min{keyword_suffix}")
            minimum = 0
        if maximum is not None and maximum > MAX_COUNT:
            self.unenforced_keywords.add(f"max{keyword_suffix}")
            maximum = None
        return minimum, maximum

    def build_counted_repetition(self, expression: str, minimum: int, maximum: int | None) -> str:
        """Like `build_repetition`, for counts that come from a schema and may be large."""
        return build_repetition(expression, minimum, maximum)

    def get_or_define_rule(self, key: Hashable, define: Callable[[], str], prefix: str = "r") -> str:
        """Return the name of the rule for `key`, calling `define` on first use. The rule may be recursive."""
        if key not in self._rule_names:
            self.check_deadline()
            name = self._rule_names[key] = f"{prefix}{len(self._rule_names)}"
            self._rules[name] = define() or EMPTY
            self._add_size(len(self._rules[name]))
        return self._rule_names[key]

    def _add_size(self, size: int) -> None:
        self._size += size
        if self._size > MAX_GRAMMAR_SIZE:
            raise GrammarTooComplexError(f"its grammar is larger than {MAX_GRAMMAR_SIZE:,} characters")

    def intern_rule(self, expression: str) -> str:
        return self.get_or_define_rule(expression, lambda: expression)

    @property
    def whitespace(self) -> str:
        return self.build_regex_rule(rf"[ \t\n]{{1,{MAX_WHITESPACE}}}") + "?"

    def build_literal(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def build_marker(self, text: str) -> str:
        """Build the expression for markup, parts of which may be special tokens."""
        return self.build_literal(text)

    def build_number(self, schema: Mapping[str, Any]) -> str | None:
        """Build the expression for a number schema with `multipleOf`, or return None if the engine cannot."""
        return None

    @abstractmethod
    def build_json_string(self, text: FreeTextSpec) -> str | None:
        """Build a constrained JSON string, or return None and record its keywords as unenforced."""

    @abstractmethod
    def build_key(self, keys: KeySet, quote: str) -> str:
        """Build the expression for one of `keys`, which is not empty. If `quote` is "", the key is not escaped."""

    @abstractmethod
    def build_character_class(self, ranges: CodePointRanges) -> str:
        """Build the expression for one character in `ranges`."""

    @abstractmethod
    def build_regex_rule(self, regex: str) -> str:
        """Build a rule from `regex`, which uses only character classes, so that both notations accept it."""

    @abstractmethod
    def build_free_text(self, text: FreeTextSpec, terminator: str = "") -> str:
        """Build the expression for free text followed by the marker `terminator`."""

    @abstractmethod
    def render_grammar(self, start: str) -> str: ...


def build_sequence(*parts: str) -> str:
    return " ".join(filter(None, parts))


def build_alternation(alternatives: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(alternatives))
    non_empty = [alternative for alternative in distinct if alternative]
    joined = f"({' | '.join(non_empty)})" if len(non_empty) > 1 else "".join(non_empty)
    return build_optional(joined) if len(non_empty) < len(distinct) else joined


def build_optional(expression: str) -> str:
    return build_repetition(expression, 0, 1)


def build_repetition(expression: str, minimum: int = 0, maximum: int | None = None) -> str:
    if not expression or maximum == 0:
        return ""
    count = {(0, 1): "?", (0, None): "*", (1, None): "+"}.get((minimum, maximum))
    return f"({expression})" + (count or f"{{{minimum},{'' if maximum is None else maximum}}}")


def get_writable_variants(marker: Marker) -> list[str]:
    """Return the variants of `marker` that can be generated as well as parsed."""
    texts = (text for text in get_marker_variants(marker) if "{any}" not in text and "{suffix}" not in text)
    return [text.strip() + "\n" * (is_word(text) and text.endswith("\n")) for text in texts]


def build_marker_alternatives(builder: GrammarBuilder, marker: Marker) -> str:
    return build_alternation(build_marker_rule(builder, text) for text in get_writable_variants(marker))


def build_marker_rule(builder: GrammarBuilder, text: str, key_rule: str | None = None, /, **slots: str) -> str:
    """Build the expression for a marker with its `slots` filled, allowing whitespace between its tags.

    `key_rule` is an expression for the slot `key`.
    """
    parts = []
    for tag in [text] if is_word(text) else _TAG_BOUNDARY.split(text):
        literal_run = ""  # literal text stays in one terminal, as the lexer takes the longest match
        for index, segment in enumerate(SLOT.split(tag)):
            if index % 2 and segment not in slots:
                slot_rule = (
                    key_rule
                    if segment == "key" and key_rule is not None
                    else builder.build_regex_rule(_SLOT_PATTERNS.get(segment, "[A-Za-z_][A-Za-z0-9_]{0,63}"))
                )
                parts += [builder.build_marker(literal_run), slot_rule]
                literal_run = ""
            else:
                literal_run += slots[segment] if index % 2 else segment
        parts += [builder.build_marker(literal_run), builder.whitespace]
    return build_sequence(*parts[:-1])


def get_first_tag(text: str) -> str:
    """Return the start of a marker, up to its first slot or tag boundary."""
    return SLOT.split(_TAG_BOUNDARY.split(text.strip())[0])[0]
