"""Determines which keys an object may have, and the schema of each.

A key is listed if `properties`, `required` or an enum in `propertyNames` names it. Any other key is additional. The
model may generate an additional key only if `additionalProperties` or `patternProperties` allows it explicitly, or if
the schema lists no key. JSON Schema allows more, but a misspelled optional key would then be valid.

Additional keys are partitioned by the patterns that they match. For

    {"properties": {"id": INTEGER}, "patternProperties": {"^x-": STRING}, "additionalProperties": BOOLEAN}

the partitions are `^x-` with STRING, and the keys that are neither `id` nor match `^x-`, with BOOLEAN. No partition
contains `id`, so it cannot be generated with a boolean.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from tailrace.structured_output.grammar_builder import GrammarBuilder
from tailrace.structured_output.key_sets import (
    ALL_KEYS,
    MAX_KEY_LENGTH,
    NO_KEYS,
    KeySet,
    build_key_set,
    build_literal_set,
)
from tailrace.structured_output.regex_ast import ANY_CHARACTER, PatternError, Repetition
from tailrace.structured_output.schema_keywords import (
    SchemaNode,
    find_complex_keywords,
    get_count_keyword,
    get_key_rules,
    get_mapping_keyword,
    get_required_keys,
)
from tailrace.structured_output.schema_normalizer import SchemaNormalizer
from tailrace.structured_output.schema_rewriter import build_intersection
from tailrace.structured_output.string_formats import build_string_constraint

_MAX_PARTITIONS = 32
_MAX_PATTERN_RANGES = 5_000  # in a pattern's automaton; llguidance exhausts its fuel on the complement of a larger one


@dataclass(frozen=True, slots=True)
class ObjectLayout:
    """The satisfiable members of an object."""

    properties: Mapping[str, object]  # listed key -> schema
    required: frozenset[str]
    additional: tuple[tuple[KeySet, object], ...]  # partitions of the additional keys, each with its schema
    is_map: bool  # the schema implies no key order
    min_count: int
    max_count: int | None


class LayoutResolver:
    """Resolves normalized object schemas, and records the keywords that it cannot enforce on `builder`."""

    def __init__(self, normalizer: SchemaNormalizer, builder: GrammarBuilder) -> None:
        self._normalizer = normalizer
        self._builder = builder
        self._get_pattern_keys = cache(_build_pattern_keys)

    def get_key_schema(self, node: SchemaNode, key: str) -> object:
        """Return the intersection of all schemas that apply to the value of `key`."""
        self._builder.check_deadline()
        if "propertyNames" in node and not self._normalizer.is_valid_constant(key, node["propertyNames"]):
            return False
        matched_patterns = [
            pattern
            for pattern, keys in self._get_patterns(node).items()
            if keys is not None and keys.automaton.accepts_text(key)
        ]
        own_schema = get_mapping_keyword(node, "properties").get(key)
        return build_intersection([own_schema, *self._iter_rule_schemas(node, matched_patterns, key)])

    def build_layout(self, node: SchemaNode, is_satisfiable: Callable[[object], bool]) -> ObjectLayout:
        declared, required = get_mapping_keyword(node, "properties"), get_required_keys(node)
        names = self._normalizer.list_alternatives({"type": "string", "allOf": [node.get("propertyNames")]})
        keys = list(dict.fromkeys([*declared, *required, *(name["const"] for name in names if "const" in name)]))
        self._builder.check_sequence_length(len(keys), "keys in one object")
        properties = {key: schema for key in keys if is_satisfiable(schema := self.get_key_schema(node, key))}
        min_count = get_count_keyword(node, "minProperties") or 0
        has_listed_keys = bool(required) or any(schema is not False for schema in declared.values())
        patterns = self._get_patterns(node)
        is_open = (
            any("additionalProperties" in rule for rule in get_key_rules(node))
            or not (has_listed_keys or patterns)
            or (min_count > len(properties) and not patterns)
        ) and not (node.get("unevaluatedProperties") is False and not get_key_rules(node))
        try:
            additional = tuple(self._iter_additional(node, keys, names, is_open, is_satisfiable))
        except (PatternError, RecursionError):
            fallback_keywords = {"patternProperties" if patterns else "additionalProperties"}
            self._builder.unenforced_keywords |= fallback_keywords | (node.keys() & {"propertyNames"})
            schema = True if patterns else build_intersection(self._iter_rule_schemas(node, ()))
            additional = ((ALL_KEYS, schema),)
        max_count = get_count_keyword(node, "maxProperties")
        return ObjectLayout(properties, frozenset(required), additional, not has_listed_keys, min_count, max_count)

    def _get_patterns(self, node: SchemaNode) -> dict[str, KeySet | None]:
        """Map each pattern of `patternProperties` to its keys, or to None if it cannot be enforced."""
        return {
            pattern: self._get_pattern_keys(self._builder, pattern)
            for rule in get_key_rules(node)
            for pattern in get_mapping_keyword(rule, "patternProperties")
        }

    def _iter_rule_schemas(
        self, node: SchemaNode, matched_patterns: Collection[str], key: str | None = None
    ) -> Iterator[object]:
        """Yield the `patternProperties` and `additionalProperties` schemas of a key. None is any additional key."""
        for rule in get_key_rules(node):
            schemas = get_mapping_keyword(rule, "patternProperties")
            yield from (schemas[pattern] for pattern in matched_patterns if pattern in schemas)
            may_match = any(
                pattern in matched_patterns or self._get_pattern_keys(self._builder, pattern) is None
                for pattern in schemas
            )
            if not may_match and key not in get_mapping_keyword(rule, "properties"):
                yield rule.get("additionalProperties")

    def _iter_additional(
        self,
        node: SchemaNode,
        listed_keys: list[str],
        names: list[SchemaNode],
        is_open: bool,
        is_satisfiable: Callable[[object], bool],
    ) -> Iterator[tuple[KeySet, object]]:
        """Yield the partitions of the additional keys. Raises `PatternError` if they are too complex."""
        patterns = self._get_patterns(node)
        if not (is_open or patterns):
            return
        partitions: list[tuple[KeySet, tuple[str, ...]]] = [
            (self._build_name_keys(name), ()) for name in names if "const" not in name
        ]
        for pattern, pattern_keys in patterns.items():
            self._builder.check_deadline()
            if pattern_keys is None or len(partitions) > _MAX_PARTITIONS:
                raise PatternError(f"patternProperties has an unenforceable pattern or over {_MAX_PARTITIONS} subsets")
            matching = [(keys & pattern_keys, (*matched, pattern)) for keys, matched in partitions]
            others = [(keys - pattern_keys, matched) for keys, matched in partitions]
            partitions = [(keys, matched) for keys, matched in matching + others if keys]
        for keys, matched in partitions:
            schema = build_intersection(self._iter_rule_schemas(node, matched))
            if (matched or is_open) and is_satisfiable(schema):
                yield keys - build_literal_set(listed_keys) if listed_keys else keys, schema

    def _build_name_keys(self, name: SchemaNode) -> KeySet:
        """Build the keys that validate against `name`, a string alternative of `propertyNames`."""
        keys = ALL_KEYS
        if constraint := build_string_constraint(name.get("pattern"), name.get("format")):
            keys = KeySet(constraint.trees, (), constraint.automaton)
        ignored_keywords = (name.keys() & {"pattern", "format"}).difference(constraint.keywords if constraint else ())
        if ignored_keywords or find_complex_keywords(name):
            self._builder.unenforced_keywords.add("propertyNames")
        minimum, maximum = get_count_keyword(name, "minLength") or 0, get_count_keyword(name, "maxLength")
        if minimum > min(MAX_KEY_LENGTH, MAX_KEY_LENGTH if maximum is None else maximum):
            return NO_KEYS
        if minimum or maximum is not None:
            keys &= build_key_set(Repetition(ANY_CHARACTER, minimum, maximum and min(maximum, MAX_KEY_LENGTH)))
        return keys


def _build_pattern_keys(builder: GrammarBuilder, pattern: str) -> KeySet | None:
    builder.check_deadline()
    constraint = build_string_constraint(pattern, None)
    if constraint is None or not constraint.keywords:
        return None
    range_count = sum(len(ranges) for edges in constraint.automaton.edges for ranges, _ in edges)
    return KeySet(constraint.trees, (), constraint.automaton) if range_count <= _MAX_PATTERN_RANGES else None
