"""Removes the unsatisfiable parts of a schema, so that a grammar never leads a model into a dead state.

An optional property with `enum: []` is never generated. A required one makes its object unsatisfiable, and so on up to
the root. A recursive schema with no base case has no finite value and is unsatisfiable too.
"""

import hashlib
import json
import math
from fractions import Fraction

from tailrace.parsing.schema import get_keyword_items
from tailrace.structured_output.grammar_builder import MAX_COUNT, GrammarBuilder
from tailrace.structured_output.object_layout import LayoutResolver, ObjectLayout
from tailrace.structured_output.schema_keywords import BOUND_KEYWORDS, SchemaNode, get_count_keyword, get_required_keys
from tailrace.structured_output.schema_normalizer import SchemaNormalizer


class SchemaPruner:
    def __init__(self, root: SchemaNode, builder: GrammarBuilder) -> None:
        self._builder = builder
        self._normalizer = SchemaNormalizer(root, builder)
        self._layouts = LayoutResolver(self._normalizer, builder)
        self._results: dict[bytes, bool] = {}
        self._in_progress: set[bytes] = set()  # schemas being evaluated
        self._cycle_count = 0  # how often one of those was re-entered

    def list_alternatives(self, schema: object) -> list[SchemaNode]:
        """Return the satisfiable alternatives of `schema`, pruned."""
        return [
            self._prune_node(node)
            for node in self._normalizer.list_alternatives(schema)
            if self._is_node_satisfiable(node)
        ]

    def build_layout(self, node: SchemaNode) -> ObjectLayout:
        """Return the satisfiable members of the object alternative `node`."""
        return self._layouts.build_layout(node, self.is_satisfiable)

    def is_satisfiable(self, schema: object) -> bool:
        key = hash_json(schema)
        if key in self._results:
            return self._results[key]
        if key in self._in_progress:
            self._cycle_count += 1
            return False
        cycle_count = self._cycle_count
        self._in_progress.add(key)
        has_value = any(map(self._is_node_satisfiable, self._normalizer.iter_alternatives(schema)))
        self._in_progress.remove(key)
        if has_value or cycle_count == self._cycle_count or not self._in_progress:  # else the result is provisional
            self._results[key] = has_value
        return has_value

    def _is_node_satisfiable(self, node: SchemaNode) -> bool:
        json_type = node.get("type")
        if json_type == "object":
            required = get_required_keys(node)
            minimum, maximum = _get_count_bounds(node, "Properties")
            return max(minimum, len(required)) <= maximum and all(
                self.is_satisfiable(self._layouts.get_key_schema(node, key)) for key in required
            )
        if json_type == "array":
            minimum, maximum = _get_count_bounds(node, "Items")
            return minimum <= maximum and (not minimum or minimum <= self._get_max_item_count(node))
        if json_type == "string":
            minimum, maximum = _get_count_bounds(node, "Length")
            if minimum <= min(maximum, MAX_COUNT) and (constraint := self._builder.get_string_constraint(node)):
                return constraint.automaton.accepts_length(
                    minimum, get_count_keyword(node, "maxLength"), self._builder.check_deadline
                )
            return minimum <= maximum
        return json_type not in ("integer", "number") or has_number_in_range(node)

    def _get_max_item_count(self, node: SchemaNode) -> float:
        """Return the index of the first unsatisfiable item of an array, or infinity."""
        prefix_items = get_keyword_items(node, "prefixItems")
        self._builder.check_sequence_length(len(prefix_items), "items in a tuple")
        indexed_items = enumerate([*prefix_items, node.get("items")])
        return next((index for index, schema in indexed_items if not self.is_satisfiable(schema)), math.inf)

    def _prune_node(self, node: SchemaNode) -> SchemaNode:
        if node.get("type") == "array" and (max_item_count := self._get_max_item_count(node)) < math.inf:
            prefix_items = get_keyword_items(node, "prefixItems")[: int(max_item_count)]
            tuple_part = {"prefixItems": prefix_items} if "prefixItems" in node else {}
            return {
                **node,
                **tuple_part,
                "items": True,
                "maxItems": min(max_item_count, _get_count_bounds(node, "Items")[1]),
            }
        return node


def hash_json(value: object) -> bytes:
    """Hash a JSON value, for use as a key that does not retain its text."""
    return hashlib.sha256(json.dumps(value).encode()).digest()


def _get_count_bounds(node: SchemaNode, keyword_suffix: str) -> tuple[int, float]:
    maximum = get_count_keyword(node, f"max{keyword_suffix}")
    return get_count_keyword(node, f"min{keyword_suffix}") or 0, math.inf if maximum is None else maximum


def has_number_in_range(node: SchemaNode) -> bool:
    bounds = {key: _convert_to_fraction(node.get(key)) for key in BOUND_KEYWORDS}
    lower_bounds = [(bound, key != "minimum") for key in BOUND_KEYWORDS[:2] if (bound := bounds[key]) is not None]
    negated_upper_bounds = [
        (-bound, key != "maximum") for key in BOUND_KEYWORDS[2:] if (bound := bounds[key]) is not None
    ]
    if not (lower_bounds and negated_upper_bounds):
        return True
    (low, excludes_low), (negated_high, excludes_high) = max(lower_bounds), max(negated_upper_bounds)
    step = abs(_convert_to_fraction(node.get("multipleOf")) or Fraction(0))
    if node["type"] == "integer":
        step = Fraction(step.numerator or 1)
    if step:
        low, excludes_low = step * (low // step + 1 if excludes_low else -(-low // step)), False
    return low < -negated_high or (low == -negated_high and not (excludes_low or excludes_high))


def _convert_to_fraction(number: object) -> Fraction | None:
    is_finite = type(number) is int or (type(number) is float and math.isfinite(number))
    return Fraction(str(number)) if is_finite else None
