"""Grammars for the values of a schema, as JSON, Python or Gemma literals."""

import json
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tailrace.parsing.schema import get_keyword_items
from tailrace.structured_output.grammar_builder import (
    FreeTextSpec,
    GrammarBuilder,
    build_alternation,
    build_sequence,
)
from tailrace.structured_output.key_sets import ALL_KEYS, MAX_KEY_LENGTH, KeySet, build_key_set
from tailrace.structured_output.member_lists import build_item_list, build_property_list, build_subset_list
from tailrace.structured_output.number_ranges import build_range_regex, get_step_decimals
from tailrace.structured_output.object_layout import ObjectLayout
from tailrace.structured_output.regex_ast import PatternError, parse_pattern
from tailrace.structured_output.schema_keywords import (
    BOUND_KEYWORDS,
    SchemaNode,
    find_complex_keywords,
    get_count_keyword,
)
from tailrace.structured_output.schema_pruner import SchemaPruner, has_number_in_range, hash_json

_BARE_KEY = ("[A-Za-z0-9_$@]", r"[A-Za-z0-9_$@.\x2d]")  # the first character, and each following one
_IDENTIFIER = ("[A-Za-z_]", "[A-Za-z0-9_]")
_INTEGER = "[-]?([0]|[1-9][0-9]{0,19})"
_NUMBER = _INTEGER + "([.][0-9]{1,20})?([eE][+-]?[0-2]?[0-9]{1,2})?"
_JSON_STRING = r"""["]([^"\\\x00-\x1f]|[\\](["\\/bfnrt]|[u][0-9a-fA-F]{4}))*["]"""
_PYTHON_STRING = r"""[']([^'\\\n]|[\\]['"\\nrt])*[']"""
# Container keywords are never delegated to an engine, since engines silently ignore some.
_DELEGATED_KEYWORDS = {*BOUND_KEYWORDS, "multipleOf"}
_MAX_SET_VALUES = 8  # `uniqueItems` takes a rule per subset of the allowed values


@dataclass(frozen=True, slots=True)
class LiteralSyntax:
    """The syntax of literals. The default is JSON."""

    allows_python: bool = False  # also allow Python's quotes and constants
    raw_quote: str | None = None  # Gemma: the delimiter of unescaped strings; keys are unquoted


def build_string_text(builder: GrammarBuilder, node: SchemaNode, *forbidden_markers: str) -> FreeTextSpec:
    """Build the `FreeTextSpec` for a string schema. An unescaped string must exclude `forbidden_markers`."""
    lengths = builder.limit_count_bounds(
        "Length", get_count_keyword(node, "minLength") or 0, get_count_keyword(node, "maxLength")
    )
    return FreeTextSpec(forbidden_markers, "", *lengths, builder.get_string_constraint(node))


class ValueGrammar:
    def __init__(
        self, builder: GrammarBuilder, syntax: LiteralSyntax, root: SchemaNode, *, in_order: bool = False
    ) -> None:
        self.builder = builder
        self._syntax = syntax
        self._is_raw = syntax.raw_quote is not None
        self._root = root
        self._pruner = SchemaPruner(root, builder)
        self._in_order = in_order
        self._comma = build_sequence(builder.whitespace, '","', builder.whitespace)

    def list_alternatives(self, schema: object) -> list[SchemaNode]:
        return self._pruner.list_alternatives(schema)

    def build_layout(self, node: SchemaNode) -> ObjectLayout:
        return self._pruner.build_layout(node)

    def get_value_rule(self, schema: object) -> str:
        return self.builder.get_or_define_rule(
            self.get_rule_key(schema),
            lambda: build_alternation(map(self.build_alternative, self.list_alternatives(schema))),
        )

    def get_rule_key(self, schema: object) -> Hashable:
        """Return a key that is equal for schemas that can share a rule. A `$ref` resolves differently in each tool."""
        return self._syntax, self._in_order, hash_json(schema), id(self._root) if "$ref" in json.dumps(schema) else None

    def build_alternative(self, node: SchemaNode) -> str:
        if "const" in node:
            return self._build_constant(node["const"])
        json_type, complex_keywords = node["type"], find_complex_keywords(node)
        is_decimal_step = "multipleOf" in complex_keywords and get_step_decimals(node) is not None
        if "multipleOf" in complex_keywords and not is_decimal_step and (multiples := self._build_multiples(node)):
            self.builder.unenforced_keywords |= complex_keywords - _DELEGATED_KEYWORDS
            return multiples
        range_keywords = _DELEGATED_KEYWORDS if is_decimal_step else {*BOUND_KEYWORDS}
        if complex_keywords & range_keywords and (numbers := build_range_regex(node)):
            self.builder.unenforced_keywords |= complex_keywords - range_keywords
            return self.builder.build_regex_rule(numbers)
        if "uniqueItems" in complex_keywords and (unique_items := self._build_unique_items(node)) is not None:
            self.builder.unenforced_keywords |= complex_keywords - {"uniqueItems"}
            return self._build_array(unique_items)
        self.builder.unenforced_keywords |= complex_keywords
        if json_type == "object":
            return build_sequence('"{"', self.build_properties(node, ":"), '"}"')
        if json_type == "array":
            return self._build_array(self._build_literal_items(node))
        if json_type == "string":
            return self._build_string(node)
        if json_type in ("integer", "number"):
            return self.builder.build_regex_rule(_INTEGER if json_type == "integer" else _NUMBER)
        return build_alternation(map(self._build_constant, (True, False) if json_type == "boolean" else (None,)))

    def build_properties(self, node: SchemaNode, colon: str) -> str:
        """Build the expression between an object's brackets. If `colon` is "=", keys are Python keyword arguments."""
        builder, layout = self.builder, self.build_layout(node)
        is_bare = colon == "=" or self._is_raw

        def build_member(key: str, schema: object) -> str:
            return build_sequence(key, builder.build_literal(colon), builder.whitespace, self.get_value_rule(schema))

        listed = {
            key: build_member(builder.build_literal(key) if is_bare else self._build_constant(key), schema)
            for key, schema in layout.properties.items()
        }
        if self._is_raw:  # as Gemma's templates write them
            listed = dict(sorted(listed.items()))
        additional = [
            build_member(key, schema)
            for keys, schema in layout.additional
            if (
                key := self.build_bare_key(keys, is_identifier=colon == "=")
                if is_bare
                else self._build_quoted_key(keys)
            )
        ]
        members = build_property_list(builder, layout, listed, additional, self._comma, in_order=self._in_order)
        return build_sequence(builder.whitespace, members, builder.whitespace if members else "")

    def build_bare_key(self, keys: KeySet, *, is_identifier: bool = False) -> str:
        """Build the expression for those of `keys` that need no quotes, or return "" if there are none."""
        first, following = _IDENTIFIER if is_identifier else _BARE_KEY
        if keys != ALL_KEYS:
            with suppress(PatternError):
                keys &= build_key_set(parse_pattern(f"^{first}{following}*$").tree)
                return self.builder.build_key(keys, "") if keys else ""
            self.builder.unenforced_keywords.add("additionalProperties")
        return self.builder.build_regex_rule(f"{first}{following}{{0,{MAX_KEY_LENGTH - 1}}}")

    def build_items(self, node: SchemaNode, item: str, separator: str, prefix_items: Sequence[str] = ()) -> str:
        """Build the expression between an array's brackets. `prefix_items` has one expression per tuple index."""
        minimum, maximum = self.builder.limit_count_bounds(
            "Items", get_count_keyword(node, "minItems") or 0, get_count_keyword(node, "maxItems")
        )
        return build_item_list(self.builder, item, separator, minimum, maximum, prefix_items)

    def _build_quoted_key(self, keys: KeySet) -> str:
        def build_key(quote: str) -> str:
            if keys != ALL_KEYS:
                return self.builder.build_key(keys, quote)
            character = rf"[^{quote}\\\x00-\x1f]|[\\][{quote}\\bfnrt]"
            return self.builder.build_regex_rule(f"[{quote}]({character}){{0,{MAX_KEY_LENGTH}}}[{quote}]")

        return build_alternation(map(build_key, "\"'" if self._syntax.allows_python else '"')) if keys else ""

    def _build_array(self, items: str) -> str:
        return build_sequence('"["', self.builder.whitespace, items, self.builder.whitespace, '"]"')

    def _build_literal_items(self, node: SchemaNode) -> str:
        prefix_items = list(map(self.get_value_rule, get_keyword_items(node, "prefixItems")))
        return self.build_items(node, self.get_value_rule(node.get("items")), self._comma, prefix_items)

    def _build_unique_items(self, node: SchemaNode) -> str | None:
        """Build the items of an array with `uniqueItems`, or return None unless they are a few scalar constants."""
        minimum, maximum = get_count_keyword(node, "minItems") or 0, get_count_keyword(node, "maxItems")
        if maximum in (0, 1):
            return self._build_literal_items(node)
        items = self.list_alternatives(node.get("items"))
        if "prefixItems" in node or not all(
            isinstance(item.get("const", []), str | int | float | None) for item in items
        ):
            return None
        distinct = dict.fromkeys((item["const"], isinstance(item["const"], bool)) for item in items)  # 1 is not true
        if not minimum <= len(distinct) <= _MAX_SET_VALUES:
            return None
        members = tuple((self.builder.intern_rule(self._build_constant(value)), False) for value, _ in distinct)
        return build_subset_list(self.builder, members, self._comma, minimum, maximum)

    def _build_multiples(self, node: SchemaNode) -> str | None:
        numbers = {key: node[key] for key in sorted(node.keys() & _DELEGATED_KEYWORDS)}
        is_safe_range = all(type(number) in (int, float) and abs(number) < 2**53 for number in numbers.values())
        if not is_safe_range or node["multipleOf"] <= 0:
            return None
        # The llguidance inside xllamacpp cannot generate a negative multiple, and fails during generation if it must.
        is_satisfiable = has_number_in_range({**node, "minimum": max(node.get("minimum", 0), 0)})
        return self.builder.build_number({"type": node["type"], **numbers}) if is_satisfiable else None

    def _build_string(self, node: SchemaNode) -> str:
        builder = self.builder
        if (quote := self._syntax.raw_quote) is not None:
            return build_sequence(
                builder.build_marker(quote), builder.build_free_text(build_string_text(builder, node, quote), quote)
            )
        text = build_string_text(builder, node)
        if (text.keywords or text.constraint) and (constrained := builder.build_json_string(text)):
            return constrained
        return build_alternation(
            [builder.build_regex_rule(_JSON_STRING), *self._include_if_python(builder.build_regex_rule(_PYTHON_STRING))]
        )

    def _build_constant(self, value: object) -> str:
        builder, quote = self.builder, self._syntax.raw_quote
        if isinstance(value, Mapping):
            fixed = {"properties": {key: {"const": item} for key, item in value.items()}, "required": list(value)}
            return self.build_alternative({"type": "object", **fixed, "additionalProperties": False})
        if isinstance(value, list):
            return build_sequence('"["', f" {self._comma} ".join(map(self._build_constant, value)), '"]"')
        if isinstance(value, str) and quote is not None:
            return build_sequence(
                builder.build_marker(quote), builder.build_literal(value), builder.build_marker(quote)
            )
        variants = [json.dumps(value, ensure_ascii=False)]
        if self._syntax.allows_python or self._is_raw:
            variants.append(repr(value))
        return build_alternation(map(builder.build_literal, variants))

    def _include_if_python(self, expression: str) -> list[str]:
        return [expression] if self._syntax.allows_python else []
