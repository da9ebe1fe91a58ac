"""Validation and lossless conversion of a call's arguments."""

import asyncio
import itertools

import pytest

from tailrace.backends.recovery.arguments import check_arguments, is_plainly_valid
from tailrace.structured_output.validation import SchemaValidator

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
POINT = {"type": "object", "properties": {"x": INTEGER}, "required": ["x"], "additionalProperties": False}


def check_value(text, schema):
    return asyncio.run(check_arguments(f'{{"kept": 1.50, "a": {text}}}', {"properties": {"a": schema}}))


@pytest.mark.parametrize(
    ("text", "schema", "expected"),
    [
        ('"80"', INTEGER, "80"),
        ('"1.10"', {"type": "number"}, "1.10"),
        ('"true"', {"type": "boolean"}, "true"),
        ("1.10", STRING, '"1.10"'),
        ('"2"', {"enum": [1, 2]}, "2"),
        (r'"[\"1\", 2]"', {"type": "array", "items": INTEGER}, "[1, 2]"),
        (r'"{\"x\": \"1\"}"', {"anyOf": [POINT, {"type": "null"}]}, '{"x": 1}'),
        ('{"k": "1"}', {"additionalProperties": INTEGER}, '{"k": 1}'),
        ('"80"', {"type": ["integer", "string"]}, '"80"'),
    ],
)
def test_lossless_conversion_keeps_spelling(text, schema, expected):
    assert check_value(text, schema) == (f'{{"kept": 1.50, "a": {expected}}}', "")


@pytest.mark.parametrize(
    ("text", "schema", "error"),
    [
        *[(f'"{text}"', INTEGER, "a must be of type integer") for text in ("080", "1_0", "1.5", "NaN", "all", "")],
        ('"80"', INTEGER | {"maximum": 9}, 'a must satisfy {"maximum": 9}'),
        ('"a"', {"type": "array"}, "a must be of type array"),
        ('{"b": 1}', STRING, "a must be of type string"),
        ("null", STRING, "a must be of type string"),
        ('"mid"', {"enum": ["low"]}, 'a must be one of ["low"]'),
        ('[{"y": 1}]', {"items": POINT}, "a[0].x is missing. The parameter a[0].y is not allowed"),
    ],
)
def test_invalid_value_is_unchanged_and_explained(text, schema, error):
    result = check_value(text, schema)
    assert result.arguments == f'{{"kept": 1.50, "a": {text}}}'
    assert error in result.error


def test_schema_that_cannot_be_evaluated_accepts_the_call():
    assert not check_value("1", {"$ref": "#/properties/a"}).error


def test_fast_path_accepts_nothing_that_the_validator_rejects():
    values = [None, True, 0, 5, 1.5, "", "low", [], [1], ["a"], {}, {"x": 1}, {"x": "1"}, {"x": 1, "y": 1}]
    schemas = [INTEGER, STRING, POINT, {"type": ["number", "null"]}, {"enum": ["low", 1]}, {"items": INTEGER}]
    schemas += [{"anyOf": [POINT, STRING]}, {"minimum": 1}, {"minLength": 1}, {"maxItems": 0}, {"const": 5}]
    accepted_count = 0
    for first, second in itertools.combinations_with_replacement(schemas, 2):
        validator = SchemaValidator(schema := first | second)
        for value in values:
            try:
                is_accepted = is_plainly_valid(value, schema, iter(range(99)))
            except (TypeError, AttributeError):
                continue
            accepted_count += is_accepted
            assert not (is_accepted and validator.find_violated_keyword(value, schema)), (value, schema)
    assert accepted_count > 40
