"""Accessors for the keywords of a normalized JSON Schema alternative, which has `const` or a single `type`."""

from collections.abc import Mapping
from typing import Any

from tailrace.parsing.schema import get_json_type, get_keyword_items

type SchemaNode = Mapping[str, Any]

BOUND_KEYWORDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# The normalizer adds these two keywords. Their values have types that JSON lacks, so no schema can supply them.
KEY_RULES = "$keyRules"
_UNENFORCED = "$unenforced"

_COMBINATOR_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "$dynamicRef")
_COMPLEX_KEYWORDS_BY_TYPE = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    "number": (*BOUND_KEYWORDS, "multipleOf"),
}
_NO_OP_VALUES: Mapping[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "unevaluatedProperties": (False, True),
}


def get_node_type(node: SchemaNode) -> str:
    return node.get("type") or get_json_type(node["const"])


def find_complex_keywords(node: SchemaNode) -> set[str]:
    """Return the keywords of `node` that constrain more than types, keys, items, lengths and patterns."""
    json_type = "number" if node.get("type") == "integer" else node.get("type")
    keywords = (*_COMBINATOR_KEYWORDS, *_COMPLEX_KEYWORDS_BY_TYPE.get(str(json_type), ()))
    complex_keywords = {key for key in keywords if key in node and node[key] not in _NO_OP_VALUES.get(key, ())}
    return complex_keywords | get_marked_keywords(node)


def mark_unenforced(node: SchemaNode, keyword: str) -> dict[str, Any]:
    """Return a copy of `node` for which `find_complex_keywords` includes `keyword`."""
    return {**node, _UNENFORCED: get_marked_keywords(node) | {keyword}}


def get_marked_keywords(node: SchemaNode) -> frozenset[str]:
    return keywords if isinstance(keywords := node.get(_UNENFORCED), frozenset) else frozenset()


def is_unconstrained_type(node: SchemaNode) -> bool:
    """Return whether every value of the node's type validates against it."""
    if "const" in node:
        return node["const"] is None
    structural_keywords = (
        "properties",
        "required",
        "items",
        "prefixItems",
        "minItems",
        "maxItems",
        "minProperties",
        "maxProperties",
    )
    has_structure = (
        any(map(node.get, structural_keywords))
        or node.get("propertyNames", True) not in (True, {}, {"type": "string"})
        or any(
            rule.get("patternProperties") or rule.get("additionalProperties", True) not in (True, {})
            for rule in get_key_rules(node)
        )
    )
    return not (find_complex_keywords(node) or (has_structure and node["type"] in ("array", "object")))


def get_count_keyword(node: SchemaNode, keyword: str) -> int | None:
    value = node.get(keyword)
    is_integer = type(value) is int or (type(value) is float and value.is_integer())
    return int(node[keyword]) if is_integer and node[keyword] >= 0 else None


def get_mapping_keyword(node: SchemaNode, keyword: str) -> SchemaNode:
    return value if isinstance(value := node.get(keyword), Mapping) else {}


def get_required_keys(node: SchemaNode) -> list[str]:
    return list(dict.fromkeys(key for key in get_keyword_items(node, "required") if isinstance(key, str)))


def get_key_rules(node: SchemaNode) -> tuple[SchemaNode, ...]:
    """Return the schemas merged into `node` that have `patternProperties` or `additionalProperties`.

    They stay separate, since `additionalProperties` applies to the keys that its own schema does not list or match.
    """
    if isinstance(rules := node.get(KEY_RULES), tuple):
        return rules
    rule = {key: node[key] for key in ("patternProperties", "additionalProperties") if key in node}
    return ({**rule, "properties": dict.fromkeys(get_mapping_keyword(node, "properties"), True)},) if rule else ()
