"""A raw value in a union with string takes the type that a JSON Schema validator accepts."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from tailrace.parsing.schema import Schema
from tests.parser_helpers import get_calls, make_tool, parse_and_verify

VALUES = [None, True, False, 0, 1, 7, 2.0, 2.5, "null", "7", [1], {"a": 1}]
TYPES = ["string", "null", "integer", "number", "boolean", "array", "object"]
UNEVALUATED_KEYWORDS = [{"multipleOf": 2}, {"minLength": 2}, {"if": {"type": "null"}, "then": False}, {"minItems": 2}]


def generate_schema(rng, depth, extra_keywords=()):
    keywords = [
        {"type": rng.sample(TYPES, rng.randint(1, 4))},
        {"enum": rng.sample(VALUES, 4)},
        {"const": rng.choice(VALUES)},
        {rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): rng.choice([0, 2, 2.5])},
        *extra_keywords,
    ]
    if depth:
        branches = [generate_schema(rng, depth - 1, extra_keywords), generate_schema(rng, depth - 1, extra_keywords)]
        keywords += [{"not": branches[0]}, *({name: branches} for name in ("anyOf", "oneOf", "allOf"))]
    return rng.choice(keywords) | rng.choice(keywords) if rng.random() < 0.9 else rng.random() < 0.5


def parse_value(text, schema):
    output = f"<tool_call>tag<arg_key>label</arg_key><arg_value>{text}</arg_value></tool_call>"
    [(_, arguments)] = get_calls(parse_and_verify(output, "glm", [make_tool("tag", label=schema)]))
    return arguments["label"]


@pytest.mark.parametrize("extra_keywords", [[], UNEVALUATED_KEYWORDS], ids=["evaluated", "unevaluated"])
def test_rejection_agrees_with_validator(extra_keywords):
    rng = random.Random(0)
    for _ in range(200):
        schema = generate_schema(rng, 2, extra_keywords)
        for value in VALUES:
            is_rejected, is_valid = Schema(schema).rejects_value(value), Draft202012Validator(schema).is_valid(value)
            assert is_rejected != is_valid or (extra_keywords and not is_rejected), (schema, value)


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ("null", {"not": {"type": "null"}}, "null"),
        ("null", {"allOf": [{"type": ["string", "null"]}, {"type": "string"}]}, "null"),
        ("null", {"type": "string", "nullable": True}, None),
        ("7", {"anyOf": [{"enum": [1, 2]}, {"type": "string"}]}, "7"),
        ("7", {"type": ["string", "integer"], "maximum": 9}, 7),
        ("0", {"anyOf": [{"type": "integer", "minimum": 1}, {"const": "auto"}]}, 0),  # neither type is valid
        ("null", {"anyOf": [{"type": ["string", "null"]}, {"$ref": "#/properties/label"}]}, None),
    ],
)
def test_literal_stays_string_if_only_string_is_valid(text, schema, expected):
    assert json.dumps(parse_value(text, schema)) == json.dumps(expected)
