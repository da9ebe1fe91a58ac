"""Detects which parts of a tool's schema a template omits, by rendering the tool.

Searching the output for the tool's own text is unreliable: a parameter may be named `type`, and the template may escape
a description. So each name, enum value and description is first replaced by a unique sentinel of the same length, since
some templates abbreviate long types:

    original   {"properties": {"deck": {"type": "integer", "enum": [1, 2]}}}
    marked     {"properties": {"zq1z": {"type": "integer", "enum": ["zq2z", "zq3z"]}}}
    rendered   zq1z?: number        so the enum values of `deck` are omitted

Two things cannot be replaced, because templates compare them with literals. A name that is a literal in the template is
rendered again unchanged. For types, each form of declaration is probed once, with two types that must render unequally.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tailrace.prompts.schema_simplifier import (
    DEFINITION_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    SUBSCHEMA_LABELS,
    UNION_KEYWORDS,
)
from tailrace.templates.probes import TemplateProber

_SENTINEL_PATTERN = re.compile(r"zq(\d+)z")
_MAX_SENTINEL_CHARS = 200
_REFERENCE_PATTERN = re.compile(r'"\$ref": "#/(?:\$defs|definitions)/([^"/]*)')
_TYPE_FORMS: dict[str, Callable[[str], dict[str, Any]]] = {
    "anyOf": lambda type_name: {"anyOf": [{"type": type_name}, {"type": "null"}]},
    "oneOf": lambda type_name: {"oneOf": [{"type": type_name}, {"type": "null"}]},
    "allOf": lambda type_name: {"allOf": [{"type": type_name}]},
    "$ref": lambda type_name: {"$ref": "#/$defs/Kind"},
    "type": lambda type_name: {"type": [type_name, "null"]},
    "items": lambda type_name: {"type": "array", "items": {"type": type_name}},
}


@dataclass(frozen=True, slots=True)
class SchemaCoverage:
    """Each set contains the `id()` of subschemas of the tool, or of the function itself."""

    incomplete: set[int]  # its name, type, description or an enum value is omitted
    annotatable: set[int]  # its name and description are rendered


class SchemaCoverageAnalyzer:
    def __init__(self, prober: TemplateProber) -> None:
        self._prober = prober
        self._template_literals = frozenset(re.findall(r"""['"](\w+)(?=['"])""", prober.template.source))

    def analyze_tool(self, tool: Mapping[str, Any]) -> SchemaCoverage | None:
        """Return which parts of `tool` the template renders, or None if the template rejects it."""
        instrumenter = _SchemaInstrumenter(tool["function"], self._omitted_type_forms)
        text = self._render_tool({**tool, "function": instrumenter.instrumented})
        rendered = Counter(map(int, _SENTINEL_PATTERN.findall(text)))
        if literal_names := self._template_literals.intersection(instrumenter.name_sentinels):
            with_literal_names = _SchemaInstrumenter(tool["function"], self._omitted_type_forms, literal_names)
            if not (second_text := self._render_tool({**tool, "function": with_literal_names.instrumented})):
                return None
            still_rendered = set(map(int, _SENTINEL_PATTERN.findall(second_text)))
            for name in literal_names:
                sentinels, word = instrumenter.name_sentinels[name], name.lower()
                if second_text.count(word) - text.count(word) >= sum(rendered[sentinel] for sentinel in sentinels):
                    still_rendered.update(sentinels)
            rendered = Counter(still_rendered.intersection(rendered))
        if not text:
            return None
        return SchemaCoverage(
            incomplete={
                owner
                for owner, sentinels in instrumenter.required_sentinels.items()
                if not all(sentinel in rendered for sentinel in sentinels)
            },
            annotatable={
                owner
                for owner, sentinels in instrumenter.label_sentinels.items()
                if all(sentinel in rendered for sentinel in sentinels)
            },
        )

    @cached_property
    def _omitted_type_forms(self) -> frozenset[str]:
        """The forms of type declaration that the template does not render."""

        def render_type_form(type_form: str, type_name: str) -> str:
            parameters = {
                "type": "object",
                "properties": {"a": {"description": "A.", **_TYPE_FORMS[type_form](type_name)}},
            }
            definitions = {"$defs": {"Kind": {"type": type_name}}} if type_form == "$ref" else {}
            function = {"name": "f", "description": "F.", "parameters": {**parameters, "required": [], **definitions}}
            return self._render_tool({"type": "function", "function": function})

        return frozenset(
            type_form
            for type_form in _TYPE_FORMS
            if render_type_form(type_form, "integer") == render_type_form(type_form, "boolean")
        )

    def _render_tool(self, tool: Mapping[str, Any]) -> str:
        prober = replace(self._prober, tools=[tool])
        return (prober.render("system user") or prober.render("user")).lower()


class _SchemaInstrumenter:
    """Builds a copy of a function with sentinels. Their numbering does not depend on `kept_names`."""

    def __init__(
        self, function: Mapping[str, Any], omitted_type_forms: frozenset[str], kept_names: frozenset[str] = frozenset()
    ) -> None:
        self.required_sentinels: dict[int, list[int]] = {}  # by schema `id()`, the sentinels that must be rendered
        self.label_sentinels: dict[int, list[int]] = {}  # the sentinels of its name and description
        self.name_sentinels: dict[str, list[int]] = {}
        self._omitted_type_forms = omitted_type_forms
        self._kept_names = kept_names
        self._count = 0
        self.instrumented = self._instrument_description(function)
        if isinstance(parameters := function.get("parameters"), Mapping):
            self._used_definitions = set(_REFERENCE_PATTERN.findall(json.dumps(parameters, ensure_ascii=False)))
            self.instrumented["parameters"] = self._instrument_schema(parameters)
            if str(parameters.get("description")) in str(function.get("description")):  # Pydantic duplicates it
                duplicates = self.label_sentinels.get(id(parameters), ())
                self.required_sentinels[id(parameters)] = [
                    n for n in self.required_sentinels.get(id(parameters), ()) if n not in duplicates
                ]

    def _instrument_schema(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self._instrument_schema(subschema) for subschema in schema]
        if not isinstance(schema, Mapping):
            return schema
        instrumented = self._instrument_description(schema)
        for keyword, value in schema.items():
            if keyword == "enum" and isinstance(value, list):
                instrumented[keyword] = [self._instrument_enum_value(enum_value, schema) for enum_value in value]
            elif keyword == "const":
                instrumented[keyword] = self._instrument_enum_value(value, schema)
            elif keyword == "properties" and isinstance(value, Mapping):
                instrumented |= self._instrument_properties(value, schema)
            elif keyword in (*DEFINITION_KEYWORDS, *SCHEMA_MAP_KEYWORDS) and isinstance(value, Mapping):
                used = self._used_definitions if keyword in DEFINITION_KEYWORDS else value
                instrumented[keyword] = {
                    name: self._instrument_schema(subschema) if name in used else subschema
                    for name, subschema in value.items()
                }
            elif keyword in ("items", "allOf", *UNION_KEYWORDS, *SUBSCHEMA_LABELS):
                instrumented[keyword] = self._instrument_schema(value)
        if omitted := self._omitted_type_forms.intersection(_get_type_forms(schema)):
            sentinel = self._create_sentinel("", schema)
            if "$ref" not in omitted:  # a template may dump this schema as JSON, which renders the type
                instrumented["x-mark"] = sentinel
        return instrumented

    def _instrument_properties(self, properties: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
        names, instrumented = {}, {}
        for name, property_schema in properties.items():
            sentinel = self._create_sentinel(name, property_schema if isinstance(property_schema, Mapping) else schema)
            number = self._count
            self.name_sentinels.setdefault(name, []).append(number)
            names[name] = name if name in self._kept_names else sentinel
            instrumented[names[name]] = self._instrument_schema(property_schema)
            self.label_sentinels.get(id(property_schema), []).append(number)
        if not isinstance(required := schema.get("required"), list):
            return {"properties": instrumented}
        return {"properties": instrumented, "required": [names.get(str(name), name) for name in required]}

    def _instrument_description(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        """Replace the description with a sentinel, even if empty, to detect whether a note there is rendered."""
        if not isinstance(description := schema.get("description"), str):
            return dict(schema)
        sentinel = self._create_sentinel(description, schema if description.strip() else None)
        self.label_sentinels[id(schema)] = [self._count]
        return {**schema, "description": sentinel}

    def _instrument_enum_value(self, enum_value: object, schema: Mapping[str, Any]) -> str | None:
        return None if enum_value is None else self._create_sentinel(str(enum_value), schema)

    def _create_sentinel(self, text: str, owner: Mapping[str, Any] | None) -> str:
        self._count += 1
        if owner is not None:
            self.required_sentinels.setdefault(id(owner), []).append(self._count)
        return f"zq{self._count}z".ljust(min(len(text), _MAX_SENTINEL_CHARS), "z")


def _get_type_forms(schema: Mapping[str, Any]) -> set[str]:
    """Return the keywords that declare the type of `schema`, other than a string-valued `type`."""
    if not isinstance(schema.get("type"), str):
        return _TYPE_FORMS.keys() & schema.keys()
    items = schema.get("items")
    return {"items"} if isinstance(items, Mapping) and "type" in items else set()
