"""Type information from a JSON Schema. An invalid schema allows any type."""

import operator
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

ALL_JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_JSON_TYPE_BY_PYTHON_TYPE = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_COMBINATORS = ("allOf", "anyOf", "oneOf", "not", "$ref")
_KNOWN_KEYWORDS = {*_BOUNDS, *_COMBINATORS, "type", "enum", "const", "nullable", "title", "description", "default"}
_MAX_SCHEMA_DEPTH = 32


def get_json_type(value: object) -> str:
    return _JSON_TYPE_BY_PYTHON_TYPE.get(type(value), "null")


class Schema:
    def __init__(self, node: object, root: object = None) -> None:
        self._node = node
        self._root = node if root is None else root
        self._property_schemas: dict[str, Schema] = {}

    @cached_property
    def json_types(self) -> frozenset[str]:
        """The JSON types that the schema allows."""
        json_types: set[str] = set()
        pending, seen = [self._node], set()
        while pending:
            node = pending.pop()
            if not isinstance(node, Mapping) or id(node) in seen:
                continue
            seen.add(id(node))
            if node.get("nullable") is True:
                json_types.add("null")
            if node_types := _get_node_types(node):
                json_types |= node_types
            elif any(branch in ({}, True) for branch in get_keyword_items(node, "anyOf", "oneOf")):
                return ALL_JSON_TYPES
            else:
                pending += self._get_branches(node, "anyOf", "oneOf", "allOf")
        return frozenset(json_types) or ALL_JSON_TYPES

    @cached_property
    def properties(self) -> Mapping[str, object] | None:
        """The declared properties, or None if the schema does not list any."""
        property_maps = [
            property_map
            for property_map in self._iter_keyword_values("properties")
            if isinstance(property_map, Mapping)
        ]
        if not property_maps:
            return None
        nodes_by_key: dict[str, list[object]] = {}
        for property_map in property_maps:
            for key, node in property_map.items():
                nodes_by_key.setdefault(key, []).append(node)
        return {key: nodes[0] if len(nodes) == 1 else {"anyOf": nodes} for key, nodes in nodes_by_key.items()}

    @cached_property
    def required(self) -> set[str]:
        return {
            key
            for node in self._iter_reachable_nodes("allOf")
            for key in get_keyword_items(node, "required")
            if isinstance(key, str)
        }

    @cached_property
    def enum_strings(self) -> frozenset[str]:
        """The strings that an `enum` or a `const` lists."""
        nodes = self._iter_reachable_nodes("anyOf", "oneOf", "allOf")
        return frozenset(choice for node in nodes for choice in get_enum_values(node) if isinstance(choice, str))

    def rejects_value(self, value: object) -> bool:
        """Return whether a validator would certainly reject `value`, judging by types, enums and numeric bounds."""
        return self._validate_value(value, self._node, {}, 0) is False

    def _validate_value(self, value: object, node: object, results: dict[int, bool | None], depth: int) -> bool | None:
        """Return whether `value` matches `node`, or None if another keyword could decide. `results` is a cache."""
        if not isinstance(node, Mapping) or depth > _MAX_SCHEMA_DEPTH:
            return node if isinstance(node, bool) else None
        if id(node) in results:
            return results[id(node)]
        results[id(node)] = None  # for a reference cycle

        def validate_branches(*branches: object) -> list[bool | None]:
            return [self._validate_value(value, branch, results, depth + 1) for branch in branches]

        checks = [*_check_scalar_keywords(value, node), *validate_branches(*get_keyword_items(node, "allOf"))]
        if "$ref" in node:
            checks += validate_branches(resolve_ref(node["$ref"], self._root))
        if "not" in node:
            checks += [None if check is None else not check for check in validate_branches(node["not"])]
        for keyword, limit in (("anyOf", None), ("oneOf", 1)):
            if matches := validate_branches(*get_keyword_items(node, keyword)):
                match_count = matches.count(True)
                is_exceeded = limit is not None and match_count > limit
                checks.append(False if is_exceeded else None if None in matches else match_count > 0)
        is_nullable = value is None and node.get("nullable") is True
        results[id(node)] = is_nullable or (False if False in checks else None if None in checks else True)
        return results[id(node)]

    def has_property(self, key: str) -> bool:
        return key in (self.properties or ())

    def is_key_allowed(self, key: str) -> bool:
        """Return whether `key` is declared, or the schema allows additional properties."""
        return (
            self.properties is None or self.has_property(key) or any(self._iter_keyword_values("additionalProperties"))
        )

    def get_property_schema(self, key: str) -> "Schema | None":
        if self.properties and key in self.properties:
            if key not in self._property_schemas:
                self._property_schemas[key] = Schema(self.properties[key], self._root)
            return self._property_schemas[key]
        return self._find_subschema("additionalProperties")

    @cached_property
    def item_schema(self) -> "Schema | None":
        return self._find_subschema("items")

    def _find_subschema(self, keyword: str) -> "Schema | None":
        return next(
            (Schema(node, self._root) for node in self._iter_keyword_values(keyword) if isinstance(node, Mapping)), None
        )

    def _iter_keyword_values(self, keyword: str) -> Iterator[object]:
        return (node.get(keyword) for node in self._iter_reachable_nodes("anyOf", "oneOf", "allOf"))

    def _iter_reachable_nodes(self, *keywords: str) -> Iterator[Mapping[str, Any]]:
        pending, seen = [self._node], set()
        while pending:
            node = pending.pop()
            if isinstance(node, Mapping) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += self._get_branches(node, *keywords)

    def _get_branches(self, node: Mapping[str, Any], *keywords: str) -> list[object]:
        return [*get_keyword_items(node, *keywords), resolve_ref(node.get("$ref"), self._root)]


def resolve_ref(reference: object, root: object) -> object:
    """Return the target of a local `$ref` in `root`, or None."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    node = root
    for segment in unquote(reference).split("/")[1:]:
        fields = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        node = fields.get(segment.replace("~1", "/").replace("~0", "~")) if isinstance(fields, Mapping) else None
    return node


def get_keyword_items(node: Mapping[str, Any], *keywords: str) -> list[Any]:
    return [item for keyword in keywords if isinstance(node.get(keyword), list) for item in node[keyword]]


def get_enum_values(node: object) -> list[Any]:
    fields = node if isinstance(node, Mapping) else {}
    return [fields["const"]] if "const" in fields else get_keyword_items(fields, "enum")


def get_declared_types(node: Mapping[str, Any]) -> set[str]:
    """Return the valid JSON Schema type names in the `type` keyword of `node`."""
    return {
        name.lower() for name in (node.get("type"), *get_keyword_items(node, "type")) if isinstance(name, str)
    } & ALL_JSON_TYPES


def get_implied_types(node: Mapping[str, Any]) -> set[str]:
    return {json_type for keyword, json_type in (("properties", "object"), ("items", "array")) if keyword in node}


def _check_scalar_keywords(value: object, node: Mapping[str, Any]) -> Iterator[bool | None]:
    json_type = get_json_type(value)
    is_integer = json_type == "integer" or (isinstance(value, float) and value.is_integer())
    if json_types := get_declared_types(node):
        yield not json_types.isdisjoint(("integer", "number") if is_integer else (json_type,))
    for choices in filter(None, (get_enum_values(node), get_keyword_items(node, "enum"))):  # `const`, then `enum`
        yield any(choice == value and isinstance(choice, bool) == isinstance(value, bool) for choice in choices)
    if isinstance(value, int | float) and json_type != "boolean":
        yield from (
            compare(value, node[key]) for key, compare in _BOUNDS.items() if type(node.get(key)) in (int, float)
        )
    if "if" in node or (json_type not in ("null", "boolean") and not node.keys() <= _KNOWN_KEYWORDS):
        yield None


def _get_node_types(node: Mapping[str, Any]) -> set[str]:
    return get_declared_types(node) or set(map(get_json_type, get_enum_values(node))) or get_implied_types(node)
