"""Additional keys, key order, key presence and counts, in both notations."""

import enum
import json
from itertools import combinations, permutations
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

import tailrace
from tailrace.dialects.writer import write_calls
from tailrace.structured_output.spec import OutputSpec
from tests.structured_output.test_schemas import BODIES, build_forced_spec
from tests.structured_output.test_strings import assert_enforced_in_call, both_notations, compile_matcher

INTEGER, STRING, BOOLEAN = ({"type": name} for name in ("integer", "string", "boolean"))
THREE_KEYS = {"type": "object", "properties": dict.fromkeys("abc", INTEGER), "additionalProperties": False}
Weekday = enum.StrEnum("Weekday", "mon tue wed thu fri sat sun")


def compile_answer_matcher(notation, schema):
    """Return a predicate for whether the grammar accepts a value. All keywords of `schema` must be enforced."""
    accepts, unenforced = compile_matcher(notation, OutputSpec({}, answer_schema=schema))
    assert unenforced == ()
    return lambda value: accepts(json.dumps(value, ensure_ascii=False))


def assert_agrees_with_jsonschema(notation, schema, values):
    accepts, validator = compile_answer_matcher(notation, schema), jsonschema.Draft202012Validator(schema)
    expected = list(filter(validator.is_valid, values))
    assert 0 < len(expected) < len(values)
    assert list(filter(accepts, values)) == expected


@both_notations
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"id": INTEGER}, "additionalProperties": True},
        {"properties": {"id": INTEGER}, "required": ["id"], "additionalProperties": STRING},
        {"properties": {"id": INTEGER}, "patternProperties": {"^x-": STRING}, "additionalProperties": BOOLEAN},
        {
            "properties": {"id": {}},
            "patternProperties": {"d": INTEGER, "^i": {"minimum": 2}},
            "additionalProperties": False,
        },
        {"properties": {"id": False}},
        {"properties": {}, "maxProperties": 1},
        {"propertyNames": {"pattern": "^i", "minLength": 2}, "additionalProperties": INTEGER},
        {"propertyNames": {"anyOf": [{"const": "id"}, {"maxLength": 1}]}},
        {"allOf": [{"properties": {"id": {}}, "additionalProperties": STRING}, {"properties": {"i": {}}}]},
        {
            "patternProperties": {"^x": {}},
            "additionalProperties": INTEGER,
            "allOf": [{"patternProperties": {"a$": STRING}}],
        },
    ],
    ids=str,
)
def test_additional_keys_agree_with_jsonschema(notation, schema):
    keys, values = ["id", "i", "idea", "x-a", 'é"\\\n'], [1, 2, "a", True]
    objects = [{key: value} for key in keys for value in values]
    objects += [{first: 2, second: value} for first, second in permutations(keys[:4], 2) for value in values[1:3]]
    assert_agrees_with_jsonschema(notation, {"type": "object", **schema}, [{}, *objects])


@both_notations
@pytest.mark.parametrize(
    "keywords",
    [
        {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"oneOf": [{"required": ["a", "b"]}, {"required": ["a"]}, {"required": ["b", "c"]}]},
        {"oneOf": [{"required": ["a"], "not": {"required": ["b"]}, "type": "object"}, {"required": ["b"]}]},
        {"not": {"required": ["a", "c"]}},
        {"dependentRequired": {"a": ["b"], "c": ["a"]}},
        {"dependentSchemas": {"a": {"properties": {"b": {"minimum": 5}}}}},
        {"minProperties": 2},
        {"maxProperties": 2, "required": ["c"]},
        {"minProperties": 1, "maxProperties": 1},
    ],
    ids=str,
)
def test_key_presence_agrees_with_jsonschema(notation, keywords):
    objects = [dict.fromkeys(keys, 1) for count in range(4) for keys in combinations("abc", count)]
    assert_agrees_with_jsonschema(notation, THREE_KEYS | keywords, objects)


@both_notations
@pytest.mark.parametrize(
    ("annotation", "valid", "invalid"),
    [
        (dict[Weekday, int], {"sun": 1, "mon": 2}, {"someday": 1}),
        (dict[Literal["a", "b"], int], {"b": 1, "a": 2}, {"c": 1}),
        (dict[Annotated[str, pydantic.Field(pattern="^[a-z]+$")], int], {"ab": 1}, {"Ab": 1}),
        (set[Weekday], ["sun", "mon"], ["sun", "mon", "sun"]),
        (Annotated[set[Literal[1, 2, 3]], pydantic.Field(min_length=2)], [3, 1], [3]),
        (Annotated[str, pydantic.Field(pattern=r"^\\\n{2}b?$", min_length=4)], "\\\n\nb", "\\\n\n"),
        (Annotated[float, pydantic.Field(multiple_of=0.01, lt=20)], -19.99, 19.999),
        (pydantic.NonNegativeFloat, 1e-06, -1e-06),
        (Literal["\x7f"], "\x7f", "a"),
    ],
    ids=str,
)
def test_pydantic_type_is_enforced(notation, annotation, valid, invalid):
    accepts = compile_answer_matcher(notation, pydantic.TypeAdapter(annotation).json_schema())
    assert (accepts(valid), accepts(invalid)) == (True, False)


@both_notations
def test_unlisted_key_is_forbidden_unless_a_keyword_allows_it(notation):
    accepts = compile_answer_matcher(notation, {"properties": {"a": INTEGER}})
    assert (accepts({"a": 1}), accepts({"a": 1, "b": 1})) == (True, False)


@both_notations
def test_closed_answer_follows_schema_order_across_subschemas(notation):
    first, second, own = ({"properties": {key: INTEGER}} for key in "abc")
    for schema, expected in (({"allOf": [first, second], **own}, "abc"), ({**own, "allOf": [first, second]}, "cab")):
        accepts = compile_answer_matcher(notation, schema)
        assert ["".join(keys) for keys in permutations("abc") if accepts(dict.fromkeys(keys, 1))] == [expected]


@both_notations
def test_large_object_with_additional_keys_accepts_any_order(notation):
    schema = {"properties": dict.fromkeys("abcdefgh", INTEGER), "required": ["c", "f"], "additionalProperties": STRING}
    accepts = compile_answer_matcher(notation, schema)
    assert accepts({"h": 1, "f": 1, "z": "", "a": 1, "c": 1})
    assert not accepts({"h": 1, "f": 1})
    assert not accepts({"c": 1, "f": 1, "a": ""})


@both_notations
@pytest.mark.parametrize("dialect", BODIES[:-1])  # a nested end tag repeats its key
def test_additional_argument_is_generated_and_parsed(notation, dialect):
    schema = {"properties": {"id": BOOLEAN}, "required": ["id"], "additionalProperties": INTEGER}
    accepts, unenforced = compile_matcher(notation, OutputSpec({"f": schema}, must_call=True), dialect)
    arguments = {"i": 1, "id": True, "idea": 2} | ({} if dialect == "pythonic" else {"x-a.b": 3})
    valid, *invalid = (
        write_calls(tailrace.get_dialect(dialect), [tailrace.Call("f", json.dumps(value))])
        for value in (arguments, {"id": 1}, {"id": True, "idea": True}, {"idea": 1})
    )
    assert (accepts(valid), any(map(accepts, invalid)), unenforced) == (True, False, ())
    assert (
        json.loads(tailrace.parse(valid, dialect, [{"name": "f", "parameters": schema}]).calls[0].arguments)
        == arguments
    )


@both_notations
@pytest.mark.parametrize("dialect", BODIES)
def test_enum_keys_are_enforced_in_every_body(notation, dialect):
    schema = {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER}
    assert_enforced_in_call(notation, dialect, schema, {"a": 1, "b": 2}, {"c": 1})


@both_notations
def test_empty_properties_means_no_arguments_only_at_the_root(notation):
    empty = {"type": "object", "properties": {}}
    call = '<tool_call>{"name": "f", "arguments": {"x": {"a": 1}}}</tool_call>'
    assert not compile_matcher(notation, OutputSpec({"f": empty}, must_call=True))[0](call)
    assert compile_matcher(notation, build_forced_spec(empty))[0](call)


@both_notations
@pytest.mark.parametrize(
    ("schema", "valid", "keyword"),
    [
        ({"patternProperties": {"^(?!a)": INTEGER}, "additionalProperties": False}, {"b": 1}, "patternProperties"),
        ({"type": "number", "allOf": [{"oneOf": [{"minimum": 1}, {"minimum": 5}]}, {"enum": [1, 5]}]}, 1, "oneOf"),
        ({"propertyNames": {"not": {"const": "a"}}}, {"b": 1}, "propertyNames"),
        ({"properties": {"a": {}}, "additionalProperties": True, "maxProperties": 1}, {"b": 1}, "maxProperties"),
        ({"allOf": [{"items": INTEGER}, {"prefixItems": [{}], "type": "array"}, {}], "type": "array"}, [1], "allOf"),
    ],
    ids=str,
)
def test_unenforceable_keyword_is_reported_and_allows_valid_values(notation, schema, valid, keyword):
    accepts, unenforced = compile_matcher(notation, OutputSpec({}, answer_schema={"type": "object", **schema}))
    assert (accepts(json.dumps(valid)), unenforced) == (True, (keyword,))


@both_notations
def test_constant_in_two_branches_of_one_of_is_forbidden(notation):
    assert_agrees_with_jsonschema(notation, {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, [1, 2, 3])
