"""Grammars for a tool call's arguments, one per body type."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial, singledispatch
from typing import NamedTuple

from tailrace.parsing.dialect import Body, Envelope, Gemma, Json, NestedTags, Python, Tags
from tailrace.parsing.schema import Schema
from tailrace.structured_output.grammar_builder import (
    GrammarBuilder,
    build_alternation,
    build_marker_rule,
    build_repetition,
    build_sequence,
    get_first_tag,
    get_writable_variants,
)
from tailrace.structured_output.member_lists import build_property_list
from tailrace.structured_output.object_layout import ObjectLayout
from tailrace.structured_output.schema_keywords import (
    SchemaNode,
    find_complex_keywords,
    get_key_rules,
    get_node_type,
    is_unconstrained_type,
)
from tailrace.structured_output.value_grammar import LiteralSyntax, ValueGrammar, build_string_text

_LITERALS_BY_TYPE = {"null": ("null",), "boolean": ("true", "false")}


class _CallSpec(NamedTuple):
    builder: GrammarBuilder
    name: str
    schema: SchemaNode
    forbidden_markers: tuple[str, ...]

    def create_value_grammar(self, syntax: LiteralSyntax) -> ValueGrammar:
        return ValueGrammar(self.builder, syntax, self.schema)

    def build_object_alternatives(self, values: ValueGrammar, build_arguments: Callable[[SchemaNode], str]) -> str:
        """Build the alternation of the schema's object alternatives, each converted by `build_arguments`."""
        objects = [
            {**node, "additionalProperties": False} if _declares_no_parameters(node) else node
            for node in values.list_alternatives(self.schema)
            if node.get("type") == "object"
        ]
        return build_alternation(map(build_arguments, objects or [{"type": "object"}]))


def _declares_no_parameters(node: SchemaNode) -> bool:
    """Return whether a tool takes no arguments. In a nested object, an empty `properties` allows any key instead."""
    other_keywords = node.keys() & {"propertyNames", "minProperties"}
    return node.get("properties") == {} and not (node.get("required") or other_keywords or get_key_rules(node))


def build_body_rule(
    builder: GrammarBuilder, body: Body, name: str, schema: SchemaNode, forbidden_markers: tuple[str, ...] = ()
) -> str:
    """Return the rule for a call's arguments. `forbidden_markers` adds to the markers that a raw value excludes."""
    return builder.get_or_define_rule(
        ("body", body, name, forbidden_markers),
        partial(build_body_grammar, body, _CallSpec(builder, name, schema, forbidden_markers)),
    )


@singledispatch
def build_body_grammar(body: object, call: _CallSpec) -> str:
    """Build the grammar expression for `body`. Each body type registers an implementation below."""
    raise TypeError(f"no grammar is registered for the body {body!r}")


@build_body_grammar.register
def _build_json_body(body: Json, call: _CallSpec) -> str:
    values = call.create_value_grammar(LiteralSyntax())
    return call.build_object_alternatives(values, values.build_alternative)


@build_body_grammar.register
def _build_envelope_body(body: Envelope, call: _CallSpec) -> str:
    values = call.create_value_grammar(LiteralSyntax(allows_python=body.is_python))
    return _build_envelope(values, body, call.name, call.build_object_alternatives(values, values.build_alternative))


@build_body_grammar.register
def _build_gemma_body(body: Gemma, call: _CallSpec) -> str:
    values = call.create_value_grammar(LiteralSyntax(raw_quote=body.quote))
    return call.build_object_alternatives(values, values.build_alternative)


@build_body_grammar.register
def _build_python_body(body: Python, call: _CallSpec) -> str:
    values = call.create_value_grammar(LiteralSyntax(allows_python=True))

    def build_keyword_arguments(node: SchemaNode) -> str:
        call.builder.unenforced_keywords |= find_complex_keywords(node)
        return build_sequence('"("', values.build_properties(node, "="), '")"')

    return call.build_object_alternatives(values, build_keyword_arguments)


@build_body_grammar.register
def _build_tags_body(body: Tags, call: _CallSpec) -> str:
    return _TagBodyGrammar(call, body, padding=body.padding).build_body()


@build_body_grammar.register
def _build_nested_body(body: NestedTags, call: _CallSpec) -> str:
    return _TagBodyGrammar(call, body, item=body.item).build_body()


def _build_envelope(values: ValueGrammar, envelope: Envelope, name: str, arguments: str) -> str:
    builder, whitespace = values.builder, values.builder.whitespace

    def build_field(key: str, value: str) -> str:
        return build_sequence(whitespace, values.get_value_rule({"const": key}), '":"', whitespace, value)

    call_id = builder.build_regex_rule('["][A-Za-z0-9_]{1,32}["]')
    parts = [build_field(envelope.id, call_id)] if envelope.id else []
    parts += [build_field(envelope.name, values.get_value_rule({"const": name}))] if envelope.name else []
    parts.append(build_field(envelope.arguments if envelope.name else name, arguments))
    trailing_id = build_repetition(build_sequence('","', build_field("id", call_id)), 0, 1)  # as Mistral writes it
    return build_sequence('"{"', ' "," '.join(parts), trailing_id, whitespace, '"}"')


class _Key(NamedTuple):
    rule: str
    text: str = ""  # empty if the model chooses the key


class _TagBodyGrammar:
    """Builds grammars for values in tags. With `item`, the tag name of array elements, containers are tags too."""

    def __init__(self, call: _CallSpec, tags: Tags | NestedTags, *, padding: str = "", item: str | None = None) -> None:
        self._call = call
        self._values = call.create_value_grammar(LiteralSyntax(allows_python=True))
        self._builder = call.builder
        self._tags = tags
        self._start_tag, self._end_tag = get_writable_variants(tags.opener)[0], get_writable_variants(tags.closer)[0]
        self._has_type_flag = "{type}" in self._start_tag or "{string}" in self._start_tag
        self._padding = padding
        self._item = item
        self._is_flat = item is None

    def build_body(self) -> str:
        def build_arguments(node: SchemaNode) -> str:
            self._builder.unenforced_keywords |= find_complex_keywords(node)
            return self._build_properties(node, self._values.build_layout(node))

        return self._call.build_object_alternatives(self._values, build_arguments)

    def _build_properties(self, node: SchemaNode, layout: ObjectLayout) -> str:
        builder = self._builder
        if not self._has_type_flag and any(rule.get("patternProperties") for rule in get_key_rules(node)):
            builder.unenforced_keywords.add("patternProperties")  # the parser does not type a value by a pattern
        listed = {
            key: self._build_element(_Key(builder.build_literal(key), key), schema)
            for key, schema in layout.properties.items()
        }
        additional = [
            self._build_element(_Key(key_rule), schema)
            for keys, schema in layout.additional
            if self._is_flat and (key_rule := self._values.build_bare_key(keys))  # a nested end tag repeats its key
        ]
        return build_property_list(builder, layout, listed, additional, builder.whitespace)

    def _build_element(self, key: _Key, schema: object) -> str:
        def define_rule() -> str:
            nodes = self._values.list_alternatives(schema)
            string_nodes = [node for node in nodes if node.get("type") == "string"]
            json_types = Schema(schema, self._call.schema).json_types  # as the parser infers them
            if (
                not (self._has_type_flag or string_nodes or self._is_flat)
                and "string" in json_types
                and json_types & {"array", "object"}
            ):
                self._builder.unenforced_keywords.add("anyOf")  # an empty container is parsed as a string
            if self._has_type_flag or not string_nodes:
                return build_alternation(self._build_tagged_value(key, node) for node in nodes)
            # Without a type flag, raw text also matches the other alternatives, and the lexer cannot distinguish them.
            others = [node for node in nodes if node not in string_nodes and not isinstance(node.get("const"), str)]
            if not find_complex_keywords(string_nodes[0]) and not all(
                map(is_unconstrained_type, others)
            ):  # else already reported
                self._builder.unenforced_keywords.add("anyOf")
            extra_literals = tuple(word for node in others for word in _LITERALS_BY_TYPE.get(get_node_type(node), ()))
            is_constrained = all(
                map(self._builder.get_string_constraint, string_nodes)
            )  # if so, it excludes the others
            rest = [
                node
                for node in nodes
                if is_constrained and node not in string_nodes and get_node_type(node) not in _LITERALS_BY_TYPE
            ]
            return build_alternation(
                self._build_tagged_value(key, node, extra_literals) for node in string_nodes + rest
            )

        return self._builder.get_or_define_rule(
            ("element", self._tags, key, self._call.forbidden_markers, self._values.get_rule_key(schema)), define_rule
        )

    def _build_tagged_value(self, key: _Key, node: SchemaNode, extra_literals: tuple[str, ...] = ()) -> str:
        builder, json_type = self._builder, get_node_type(node)
        slots = {"type": "number" if json_type == "integer" else json_type, "string": json.dumps(json_type == "string")}
        # A listed key is a separate terminal, or the greedy lexer would reject additional keys that share its prefix.
        key_slot = {} if self._is_flat else {"key": key.text}
        start_tag = build_marker_rule(builder, self._start_tag, key.rule, **slots, **key_slot)
        end_tag = self._end_tag.replace("{key}", key.text)
        if node.get("type") == "string":
            builder.unenforced_keywords |= find_complex_keywords(node)
            next_key_marker = "\n" + get_first_tag(self._start_tag) if self._is_flat else get_first_tag(self._start_tag)
            text = build_string_text(builder, node, end_tag, next_key_marker, *self._call.forbidden_markers)
            value = builder.build_free_text(replace(text, extra_literals=extra_literals), self._padding + end_tag)
        else:
            value = build_sequence(
                self._build_typed_value(json_type, node),
                builder.build_literal(self._padding),
                builder.build_marker(end_tag),
            )
        return build_sequence(start_tag, builder.build_literal(self._padding), value)

    def _build_typed_value(self, json_type: str, node: SchemaNode) -> str:
        if json_type == "string":
            return self._builder.build_literal(node["const"])
        is_nested = not self._is_flat and "const" not in node and not find_complex_keywords(node)
        if is_nested and json_type == "object":
            layout = self._values.build_layout(node)
            if not layout.additional:
                return self._build_properties(node, layout)
            if layout.properties:  # additional keys need JSON
                return build_alternation([self._build_properties(node, layout), self._values.build_alternative(node)])
        if is_nested and json_type == "array" and "prefixItems" not in node:
            item = self._build_element(_Key("", self._item or ""), node.get("items"))
            return self._values.build_items(node, item, "")
        return self._values.build_alternative(node)
