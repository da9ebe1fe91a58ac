"""Normalizes a JSON Schema to a flat list of alternatives, each with one type or one constant.

A grammar can express a union but not an intersection. So `$ref`, `allOf`, `anyOf`, `oneOf`, `enum` and lists of types
are expanded to disjunctive normal form, and the sibling keywords of a union are merged into each of its branches. A
branch that contradicts them is dropped, as `null` is here:

>>> from tailrace.structured_output.gbnf import GbnfBuilder
>>> schema = {"type": ["integer", "string"], "anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["all", None]}]}
>>> list(SchemaNormalizer(schema, GbnfBuilder()).iter_alternatives(schema))
[{'type': 'integer', 'minimum': 1}, {'const': 'all'}]

Some schemas cannot be normalized exactly, such as a `oneOf` whose branches overlap. The alternative is then marked,
so that the keyword is reported as unenforced. `active_refs` lists the references being resolved, to stop cycles.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations, islice

from tailrace.parsing.schema import (
    ALL_JSON_TYPES,
    get_declared_types,
    get_enum_values,
    get_implied_types,
    get_json_type,
    get_keyword_items,
    resolve_ref,
)
from tailrace.structured_output.grammar_builder import MAX_ALTERNATIVES, GrammarBuilder
from tailrace.structured_output.schema_keywords import (
    SchemaNode,
    get_key_rules,
    get_mapping_keyword,
    get_marked_keywords,
    get_node_type,
    get_required_keys,
    mark_unenforced,
)
from tailrace.structured_output.schema_rewriter import merge_keywords, rewrite_keywords
from tailrace.structured_output.validation import SchemaValidator

_ANNOTATION_KEYWORDS = (
    "title",
    "description",
    "default",
    "examples",
    "$schema",
    "$defs",
    "definitions",
    "nullable",
    "discriminator",
    "$id",
    "id",
    "$comment",
    "deprecated",
    "readOnly",
    "writeOnly",
)


class SchemaNormalizer:
    def __init__(self, root: SchemaNode, builder: GrammarBuilder) -> None:
        self._root = root
        self._builder = builder

    def list_alternatives(self, node: object) -> list[SchemaNode]:
        """Return the alternatives of `node`. Raises `GrammarTooComplexError` if they exceed the engine's limit."""
        return self._collect_limited(self.iter_alternatives(node))

    def iter_alternatives(self, node: object, active_refs: tuple[str, ...] = ()) -> Iterator[SchemaNode]:
        """Yield the alternatives of `node`. One that keeps a combinator keyword could not be normalized exactly."""
        self._builder.check_deadline()  # each `allOf` of unions multiplies the work
        if node is False or (isinstance(node, Mapping) and node.get("not") in ({}, True)):  # the second is Zod's
            return
        if not isinstance(node, Mapping):
            node = {}
        keywords = rewrite_keywords({key: value for key, value in node.items() if key not in _ANNOTATION_KEYWORDS})
        if "type" in keywords and not get_declared_types(keywords):  # such as `str` or `dict`
            self._builder.unenforced_keywords.add("type")
        if node.get("nullable") is True:
            yield {"const": None}
        reference = keywords.get("$ref")
        target = None if reference in active_refs else resolve_ref(reference, self._root)
        if isinstance(reference, str) and target is not None:
            yield from self._intersect_schemas(keywords, "$ref", target, (*active_refs, reference))
        elif parts := get_keyword_items(keywords, "allOf"):
            if len(parts) == 1 or _precedes_properties(keywords, "allOf"):
                subschema = parts[0] if len(parts) == 1 else {"allOf": parts}
                yield from self._intersect_schemas(keywords, "allOf", subschema, active_refs)
            else:
                yield from self._intersect_schemas({**keywords, "allOf": parts[1:]}, None, parts[0], active_refs)
        elif branches := get_keyword_items(keywords, "anyOf"):
            for branch in branches:
                yield from self._intersect_schemas(keywords, "anyOf", branch, active_refs)
        elif get_keyword_items(keywords, "oneOf"):
            yield from self._iter_exclusive_alternatives(keywords, active_refs)
        elif (values := get_enum_values(keywords)) or keywords.get("enum") == []:
            del keywords["const" if "const" in keywords else "enum"]
            yield from ({"const": value} for value in values if self.is_valid_constant(value, keywords))
        else:
            json_types = get_declared_types(keywords) or get_implied_types(keywords) or ALL_JSON_TYPES
            for json_type in sorted(json_types - {"integer"} if "number" in json_types else json_types):
                yield {**keywords, "type": json_type}

    def is_valid_constant(self, value: object, node: object) -> bool:
        """Return whether the constant `value` validates against the schema `node`."""
        self._builder.check_deadline()
        if not isinstance(node, Mapping):
            return node is not False
        self._builder.unenforced_keywords |= get_marked_keywords(node)  # `node` no longer has these
        if node.keys() <= {"type"} and get_json_type(value) in (get_declared_types(node) or ALL_JSON_TYPES):
            return True
        return self._validator.find_violated_keyword(value, {"allOf": [node, *get_key_rules(node)]}) is None

    def _collect_limited[Item](self, items: Iterator[Item]) -> list[Item]:
        collected = list(islice(items, MAX_ALTERNATIVES + 1))
        self._builder.check_alternative_count(len(collected), "values")
        return collected

    @cached_property
    def _validator(self) -> SchemaValidator:
        return SchemaValidator(self._root)

    def _iter_exclusive_alternatives(self, node: SchemaNode, active_refs: tuple[str, ...]) -> Iterator[SchemaNode]:
        """Yield the alternatives of a `oneOf`. They are marked as unenforced if two branches may overlap."""
        expanded = self._collect_limited(
            (index, alternative)
            for index, branch in enumerate(node["oneOf"])
            for alternative in self._intersect_schemas(node, "oneOf", branch, active_refs)
        )
        is_exact = not any(
            left_index != right_index and self._may_overlap(left, right)
            for (left_index, left), (right_index, right) in combinations(expanded, 2)
        )
        for _, alternative in expanded:
            if "const" not in alternative:
                yield alternative if is_exact else mark_unenforced(alternative, "oneOf")
            elif is_exact or self.is_valid_constant(alternative["const"], {"oneOf": node["oneOf"]}):
                yield alternative

    def _intersect_schemas(
        self, node: SchemaNode, keyword: str | None, subschema: object, active_refs: tuple[str, ...]
    ) -> Iterator[SchemaNode]:
        """Yield the alternatives of the intersection of `subschema` and `node` without `keyword`."""
        siblings = {key: value for key, value in node.items() if key != keyword}
        json_types = get_declared_types(siblings) or ALL_JSON_TYPES
        for alternative in self.iter_alternatives(subschema, active_refs):
            if "const" in alternative:
                if self.is_valid_constant(alternative["const"], siblings):
                    yield alternative
                continue
            json_type = alternative["type"] if alternative["type"] in json_types else "integer"
            if alternative["type"] in json_types or {"integer", "number"} <= {alternative["type"], *json_types}:
                merged = merge_keywords(siblings, alternative, is_right_first=_precedes_properties(node, keyword))
                yield from self.iter_alternatives({**merged, "type": json_type}, active_refs)

    def _may_overlap(self, left: SchemaNode, right: SchemaNode) -> bool:
        """Return False if the nodes differ in type, in value, or in a property that one of them requires."""
        self._builder.check_deadline()
        if "const" in left and "const" in right:
            return bool(left["const"] == right["const"])
        if _get_type_family(left) != _get_type_family(right):
            return False
        return _get_type_family(left) != "object" or not (
            _excludes_object(left, right) or _excludes_object(right, left)
        )


def _precedes_properties(node: SchemaNode, keyword: str | None) -> bool:
    """Return whether `keyword` is written before `properties`. Merged properties follow that order."""
    return "properties" in node and next(key for key in node if key in (keyword, "properties")) == keyword


def _excludes_object(left: SchemaNode, right: SchemaNode) -> bool:
    """Return whether `left` requires a key that `right` forbids, or for which it allows only other constants."""
    left_properties, right_properties = (get_mapping_keyword(node, "properties") for node in (left, right))
    return any(
        _is_false_schema(right_properties.get(key))
        or _are_disjoint(get_enum_values(left_properties.get(key)), get_enum_values(right_properties.get(key)))
        for key in get_required_keys(left)
    )


def _is_false_schema(schema: object) -> bool:
    parts = get_keyword_items(schema, "allOf") if isinstance(schema, Mapping) else [schema]
    return any(part is False for part in parts)


def _are_disjoint(left: Sequence[object], right: Sequence[object]) -> bool:
    """Return whether both lists of constants are non-empty and have no value in common."""
    return bool(left and right) and not any(value in right for value in left)


def _get_type_family(node: SchemaNode) -> str:
    return get_node_type(node).replace("integer", "number")
