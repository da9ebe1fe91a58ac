"""Simplifies a JSON Schema to the keywords that templates support, and formats a schema as one line of text.

A *simplified* schema has at most one `type` and a `description` for each value, and may have `enum`, `properties`,
`required`, `items` and `nullable`. Only the model sees it: the parser and the grammars get the original schema.
References are inlined, `allOf` is merged, and a union becomes one value. What those keywords cannot express goes into
the description, so that no name, enum value or description is lost:

>>> simplify_schema({"anyOf": [{"$ref": "#/$defs/Deck"}, {"type": "null"}], "$defs": {"Deck": {"const": "open"}}})
{'enum': ['open'], 'type': 'string', 'nullable': True, 'description': ''}
>>> simplify_schema({"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "integer"}}]})
{'type': 'integer', 'description': 'One of: integer | array of integer.'}
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tailrace.parsing.schema import get_json_type, resolve_ref

type Schema = dict[str, Any]

UNION_KEYWORDS = ("anyOf", "oneOf")
DEFINITION_KEYWORDS = ("$defs", "definitions")
# The other keywords that contain subschemas, with their labels in a description. The last two map names to schemas.
SUBSCHEMA_LABELS = {
    "additionalProperties": "Each value",
    "unevaluatedProperties": "Each other value",
    "propertyNames": "Each key",
    "prefixItems": "Items in order",
    "additionalItems": "Further items",
    "unevaluatedItems": "Further items",
    "contains": "Must contain",
    "not": "Must not be",
    "if": "If",
    "then": "Then",
    "else": "Else",
    "patternProperties": "Keys that match",
    "dependentSchemas": "Together with",
}
SCHEMA_MAP_KEYWORDS = ("patternProperties", "dependentSchemas")
_REWRITTEN_KEYWORDS = frozenset(
    {"$ref", "allOf", "const", "discriminator", *UNION_KEYWORDS, *DEFINITION_KEYWORDS, *SUBSCHEMA_LABELS}
)
_CONSTRAINT_KEYWORDS = (
    *("default", "format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
)
_MAX_REPEATED_CHARS = 20_000  # ten definitions that each use the next twice would be inlined 1,000 times


def simplify_schema(schema: Mapping[str, Any], *, require_types: bool = False) -> Schema:
    """Return a simplified copy that shares no subschema with `schema`. Raises `RecursionError` if it is too deep.

    With `require_types`, an untyped value gets the type `string`, for templates that fail without a type.
    """
    return _add_default_keywords(_SchemaSimplifier(schema).simplify_subschema(schema, ""), require_types)


def format_schema(schema: Schema) -> str:
    """Format a simplified schema as text, without its top-level description.

    >>> format_schema({"properties": {"seat": {"enum": [1, 2], "description": "Where."}}})
    '{seat?: 1 | 2 (Where.)}'
    """
    if schema.get("enum"):
        text = " | ".join(map(_dump_json, schema["enum"]))
    elif schema.get("properties"):
        required = set(schema.get("required", ()))
        properties = (
            _format_key(name, required) + ": " + _format_with_description(subschema)
            for name, subschema in schema["properties"].items()
        )
        text = "{" + ", ".join(properties) + "}"
    elif schema.get("items"):
        text = f"array of {_format_with_description(schema['items'])}"
    else:
        text = schema.get("type", "any")
    constraints = ", ".join(f"{key} {_dump_json(schema[key])}" for key in _CONSTRAINT_KEYWORDS if key in schema)
    return text + (" or null" if schema.get("nullable") else "") + (f" [{constraints}]" if constraints else "")


def add_note(schema: Schema, note: str) -> None:
    schema["description"] = _join_sentences([schema.get("description", ""), note])


class _SchemaSimplifier:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._first_paths = {id(root): ""}  # the path at which each referenced schema was first inlined
        self._enclosing = {id(root)}
        self._remaining_repeat_chars = _MAX_REPEATED_CHARS

    def simplify_subschema(self, schema: Any, path: str) -> Schema:
        """Return the simplified `schema`. `path` locates the value in the arguments, such as `trip.legs[]`."""
        if not isinstance(schema, Mapping):  # `true` is a schema too
            return {}
        parts = [self._simplify_local_keywords(schema, path)]
        if isinstance(schema.get("$ref"), str):
            parts.append(self._inline_reference(schema["$ref"], path))
        parts += [self.simplify_subschema(part, path) for part in _get_list(schema.get("allOf"))]
        for keyword in UNION_KEYWORDS:
            if branches := _get_list(schema.get(keyword)):
                parts.append(_merge_union([self.simplify_subschema(branch, path) for branch in branches]))
        return _merge_all_of(parts)

    def _simplify_local_keywords(self, schema: Mapping[str, Any], path: str) -> Schema:
        simplified = {key: value for key, value in schema.items() if key not in _REWRITTEN_KEYWORDS}
        for key, value_type in ("description", str), ("enum", list), ("required", list), ("properties", Mapping):
            if not isinstance(simplified.get(key), value_type):
                simplified.pop(key, None)
        if "const" in schema:
            simplified["enum"] = [schema["const"]]
        if "required" in simplified:
            simplified["required"] = [name for name in simplified["required"] if isinstance(name, str)]
        if "properties" in simplified:
            properties = simplified["properties"].items()
            simplified["properties"] = {
                name: self.simplify_subschema(subschema, f"{path}.{name}") for name, subschema in properties
            }
        if isinstance(items := simplified.pop("items", None), Mapping):
            simplified["items"] = self.simplify_subschema(items, f"{path}[]")
        _normalize_type(simplified)
        keywords = {**schema, "prefixItems": items} if isinstance(items, list) else schema
        for keyword, label in SUBSCHEMA_LABELS.items():
            if isinstance(subschemas := keywords.get(keyword), Mapping | list) and subschemas:
                add_note(simplified, f"{label}: {self._format_subschemas(keyword, subschemas, f'{path}.*')}.")
        return simplified

    def _format_subschemas(self, keyword: str, subschemas: Any, path: str) -> str:
        if keyword in SCHEMA_MAP_KEYWORDS and isinstance(subschemas, Mapping):
            return ", ".join(
                f"{name}: {_format_with_description(self.simplify_subschema(subschema, path))}"
                for name, subschema in subschemas.items()
            )
        return ", ".join(
            _format_with_description(self.simplify_subschema(subschema, path))
            for subschema in _get_list(subschemas) or [subschemas]
        )

    def _inline_reference(self, reference: str, path: str) -> Schema:
        target = resolve_ref(reference, self._root)
        if not isinstance(target, Mapping):
            return {"type": "object", "description": f"Defined at {reference}."}
        if id(target) in self._first_paths:
            if id(target) not in self._enclosing and self._remaining_repeat_chars > 0:
                self._remaining_repeat_chars -= len(_dump_json(target))
            if id(target) in self._enclosing or self._remaining_repeat_chars <= 0:
                first = self._first_paths[id(target)].removeprefix(".") or "the arguments"
                value_type = target["type"] if isinstance(target.get("type"), str) else "object"
                return {"type": value_type, "description": f"Has the same form as {first}."}
        self._first_paths.setdefault(id(target), path)
        self._enclosing.add(id(target))
        simplified = self.simplify_subschema(target, path)
        self._enclosing.remove(id(target))
        return simplified


def _normalize_type(simplified: Schema) -> None:
    """Reduce `type` to at most one name, and set `nullable` if null is allowed."""
    declared = simplified.pop("type", None)
    types = [name for name in _get_list(declared) or [declared] if isinstance(name, str)]
    if not types and simplified.get("enum"):
        types = list(dict.fromkeys(map(get_json_type, simplified["enum"])))
    elif not types and simplified.keys() & {"properties", "required", "items"}:
        types = ["array" if "items" in simplified else "object"]
    others = [name for name in types if name != "null"]
    if types:
        simplified["type"] = (others or types)[0]
    if others and others != types:
        simplified["nullable"] = True
        if "enum" in simplified:
            simplified["enum"] = [choice for choice in simplified["enum"] if choice is not None]
    if len(others) > 1 and "enum" not in simplified:
        add_note(simplified, f"One of: {' | '.join(others)}.")


def _merge_all_of(parts: Sequence[Schema]) -> Schema:
    """Merge `parts` into one schema. On a conflict, the first part takes precedence."""
    if len(parts) == 1:
        return parts[0]
    merged: Schema = {}
    for part in reversed(parts):
        merged |= part
    if "description" in merged:
        merged["description"] = _join_sentences(part.get("description", "") for part in parts)
    if "required" in merged:
        merged["required"] = list(dict.fromkeys(name for part in parts for name in part.get("required", ())))
    if "properties" in merged:
        merged["properties"] = {name: _merge_all_of(subschema) for name, subschema in _group_properties(parts).items()}
    if "items" in merged:
        merged["items"] = _merge_all_of([part["items"] for part in parts if "items" in part])
    return merged


def _merge_union(branches: Sequence[Schema]) -> Schema:
    """Merge the `branches` of a union into one schema."""
    distinct = list({_dump_json(branch): branch for branch in branches}.values())
    values = [branch for branch in distinct if branch.get("type") != "null"] or distinct
    types = {branch.get("type") for branch in values}
    if len(values) == 1:
        union = values[0]
    elif all(branch.get("enum") and not branch.keys() & {"properties", "items"} for branch in values):
        union = _merge_enum_union(values)
    elif types == {"object"}:
        union = _merge_object_union(values)
    else:
        union = {"type": values[0].get("type", "string"), "description": f"One of: {_format_alternatives(values)}."}
    if len(values) < len(distinct) or any(branch.get("nullable") for branch in values):
        union["nullable"] = True
        for branch in distinct:
            if branch.get("type") == "null" and branch.get("description"):
                add_note(union, f"null: {branch['description']}")
    return union


def _merge_enum_union(branches: Sequence[Schema]) -> Schema:
    choices = {_dump_json(choice): choice for branch in branches for choice in branch["enum"]}
    union = {"type": branches[0]["type"], "enum": list(choices.values())}
    if any(branch.get("description") for branch in branches):
        add_note(union, f"One of: {_format_alternatives(branches)}.")
    return union


def _merge_object_union(branches: Sequence[Schema]) -> Schema:
    """Return an object schema with the properties of every branch, and a note on the valid combinations."""
    common_required = set.intersection(*(set(branch.get("required", ())) for branch in branches))
    forms = " | ".join(map(_format_keys, branches))  # first, because merging mutates the properties
    return {
        "type": "object",
        "description": f"Give the keys of one of: {forms}.",
        "properties": {name: _merge_union(subschema) for name, subschema in _group_properties(branches).items()},
        "required": [name for name in branches[0].get("required", ()) if name in common_required],
    }


def _format_keys(branch: Schema) -> str:
    """Format the keys of `branch`, with the value of each single-valued key, since those discriminate the union."""
    required, properties = branch.get("required", []), branch.get("properties", {})
    required_names = set(required)
    keys = []
    for name in dict.fromkeys([*properties, *required]):
        choices = properties.get(name, {}).get("enum", ())
        keys.append(_format_key(name, required_names) + (f": {_dump_json(choices[0])}" if len(choices) == 1 else ""))
    return _append_description("{" + ", ".join(keys) + "}", branch)


def _add_default_keywords(simplified: Schema, require_types: bool) -> Schema:
    """Add the keywords that templates assume are present."""
    if require_types:
        simplified.setdefault("type", "string")
    simplified.setdefault("description", "")
    if simplified.get("type") == "object":
        simplified.setdefault("properties", {})
    if require_types and simplified["type"] == "array":
        simplified.setdefault("items", {})
    if "enum" in simplified and not isinstance(
        simplified.get("default", ""), str
    ):  # gpt-oss concatenates it to a string
        default = simplified.pop("default")
        add_note(simplified, "" if default is None else f"Default: {_dump_json(default)}.")
    for property_schema in simplified.get("properties", {}).values():
        _add_default_keywords(property_schema, require_types)
    if "items" in simplified:
        _add_default_keywords(simplified["items"], require_types)
    return simplified


def _group_properties(schemas: Iterable[Schema]) -> dict[str, list[Schema]]:
    properties: dict[str, list[Schema]] = {}
    for schema in schemas:
        for name, property_schema in schema.get("properties", {}).items():
            properties.setdefault(name, []).append(property_schema)
    return properties


def _format_alternatives(branches: Iterable[Schema]) -> str:
    return " | ".join(map(_format_with_description, branches))


def _format_with_description(schema: Schema) -> str:
    return _append_description(format_schema(schema), schema)


def _append_description(text: str, schema: Schema) -> str:
    return f"{text} ({schema['description']})" if schema.get("description") else text


def _format_key(name: str, required: set[str]) -> str:
    return name if name in required else f"{name}?"


def _join_sentences(texts: Iterable[str]) -> str:
    return " ".join(dict.fromkeys(filter(None, texts)))


def _get_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
