"""Rewrites and merges schema keywords, for the normalizer.

A grammar has no negation, but the absence of a key is expressible: `{"properties": {key: false}}`. So keywords that
only test which keys are present become unions. A `oneOf` of `required` lists means one list and not the other:

>>> rewrite_keywords({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]})["allOf"][0]["anyOf"][0]
{'type': 'object', 'required': ['a'], 'allOf': [{'anyOf': [{'properties': {'b': False}}]}]}
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tailrace.parsing.schema import get_declared_types, get_keyword_items
from tailrace.structured_output.schema_keywords import (
    KEY_RULES,
    SchemaNode,
    get_key_rules,
    get_mapping_keyword,
    mark_unenforced,
)

# Alternatives times listed keys. An engine tracks every alternative that is still possible, so a larger union is slow.
_MAX_UNION_SIZE = 256
_STRICTER_BOUND = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"), min),
}
_KEY_RULE_KEYWORDS = ("patternProperties", "additionalProperties", KEY_RULES)


def rewrite_keywords(node: SchemaNode) -> dict[str, Any]:
    """Return `node` in the syntax of draft 2020-12, with the keywords that test key presence moved into `allOf`."""
    keywords = dict(node)
    if isinstance(keywords.get("items"), list):  # tuple syntax before draft 2020-12
        keywords |= {"prefixItems": keywords["items"], "items": keywords.get("additionalItems", True)}
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and inclusive in keywords:  # draft 4
            keywords[exclusive] = keywords.pop(inclusive)

    def replace_keyword(keyword: str, replacements: Sequence[object], alternative_count: int) -> None:
        if alternative_count * max(len(get_mapping_keyword(node, "properties")), 1) <= _MAX_UNION_SIZE:
            del keywords[keyword]
            keywords["allOf"] = [*get_keyword_items(keywords, "allOf"), *replacements] or [True]

    key_lists = [keys for branch in get_keyword_items(node, "oneOf") if (keys := _get_required_list(branch))]
    if 1 < len(key_lists) == len(get_keyword_items(node, "oneOf")) <= math.isqrt(_MAX_UNION_SIZE):
        replace_keyword("oneOf", *_build_exclusive_union(key_lists))
    if (get_declared_types(node) or {"object" if "properties" in node else "any"}) == {"object"}:
        if forbidden_keys := _get_required_list(node.get("not")):
            replace_keyword("not", [_build_absence_union(forbidden_keys)], len(forbidden_keys))
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            if dependencies := get_mapping_keyword(keywords, keyword):
                unions = [_build_dependency_union(*dependency) for dependency in dependencies.items()]
                replace_keyword(keyword, unions, 2 ** len(unions))
    return keywords


def _get_required_list(schema: object) -> list[str]:
    """Return the keys of a schema that only requires keys, or [] for any other schema."""
    if not isinstance(schema, Mapping) or schema.keys() - {"required", "type", "title", "description"}:
        return []
    keys = get_keyword_items(schema, "required")
    return keys if schema.get("type", "object") == "object" and all(isinstance(key, str) for key in keys) else []


def _build_absence_union(keys: Sequence[str]) -> object:
    """Build the schema of an object that lacks at least one of `keys`."""
    return {"anyOf": [{"properties": {key: False}} for key in keys]} if keys else False


def _build_exclusive_union(key_lists: Sequence[list[str]]) -> tuple[list[object], int]:
    """Build the schema of an object that has exactly one of `key_lists`, and count its alternatives."""
    branches, alternative_count = [], 0
    for index, keys in enumerate(key_lists):
        other_lists = [
            [key for key in other if key not in keys] for other in (*key_lists[:index], *key_lists[index + 1 :])
        ]
        branches.append({"type": "object", "required": keys, "allOf": list(map(_build_absence_union, other_lists))})
        alternative_count += math.prod(map(len, other_lists))
    return [{"anyOf": branches}], alternative_count


def _build_dependency_union(key: str, dependency: object) -> SchemaNode:
    schema = {"required": dependency} if isinstance(dependency, list) else dependency
    return {"anyOf": [_build_absence_union([key]), {"required": [key], "allOf": [schema]}]}


def build_intersection(schemas: Iterable[object]) -> object:
    """Build the `allOf` of `schemas`. It is flat and has no duplicates, so recursive schemas yield finitely many."""
    parts: dict[str, object] = {}
    for schema in schemas:
        nested = get_keyword_items(schema, "allOf") if isinstance(schema, Mapping) and len(schema) == 1 else []
        for part in nested or [schema]:
            if part is False or (isinstance(part, Mapping) and part):
                parts[json.dumps(part)] = part
    return {"allOf": list(parts.values())} if len(parts) > 1 else next(iter(parts.values()), True)


def merge_keywords(left: SchemaNode, right: SchemaNode, *, is_right_first: bool = False) -> dict[str, Any]:
    """Merge two schemas, except for `type`. With `is_right_first`, properties that only `right` lists come first."""
    merged = {key: value for key, value in {**right, **left}.items() if key not in _KEY_RULE_KEYWORDS}
    if key_rules := (*get_key_rules(left), *get_key_rules(right)):
        merged[KEY_RULES] = key_rules
    # `items` applies after the `prefixItems` of its own schema only.
    has_conflict = any(
        "items" in first and "prefixItems" in second and "prefixItems" not in first
        for first, second in ((left, right), (right, left))
    )
    for key in left.keys() & right.keys() - {"type", *_KEY_RULE_KEYWORDS}:
        values = left[key], right[key]
        if key == "required":
            merged[key] = get_keyword_items(left, key) + get_keyword_items(right, key)
        elif key == "properties":
            merged[key] = _merge_properties(
                get_mapping_keyword(left, key), get_mapping_keyword(right, key), is_right_first
            )
        elif key in ("items", "propertyNames"):
            merged[key] = build_intersection(values)
        elif key in _STRICTER_BOUND and all(type(value) in (int, float) for value in values):
            merged[key] = _STRICTER_BOUND[key](values)
        elif all(isinstance(value, frozenset) for value in values):  # the unenforced keywords of both
            merged[key] = left[key] | right[key]
        else:
            has_conflict |= left[key] != right[key]
    return mark_unenforced(merged, "allOf") if has_conflict else merged


def _merge_properties(left: SchemaNode, right: SchemaNode, is_right_first: bool) -> dict[str, object]:
    shared = {key: build_intersection([left[key], right[key]]) for key in left if key in right}
    right_only = {key: schema for key, schema in right.items() if key not in left}
    return {**right_only, **left, **shared} if is_right_first else {**left, **right_only, **shared}
