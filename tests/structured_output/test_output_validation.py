"""A completed constrained reply validates against its schema, whatever the engine generated."""

import json

import openai
import pydantic
import pytest

from tailrace.models.model import Defaults
from tailrace.structured_output.spec import OutputSpec
from tailrace.structured_output.validation import SchemaValidator
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import HELLO, parametrize_stream, summarize_completion
from tests.server.harness import run_test_server
from tests.structured_output.test_strings import both_notations, compile_matcher

UNIQUE = {"type": "object", "properties": {"ports": {"type": "array", "uniqueItems": True}}, "required": ["ports"]}
TOOL = {"type": "function", "function": {"name": "visit", "parameters": UNIQUE, "strict": True}}
INFINITE_SCHEMA = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}


@pytest.fixture(scope="module")
def client():
    with run_test_server(ScriptedEngine(), context_length=10_000, defaults=Defaults(max_retries=0)) as client:
        yield client


def build_response_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}}


def format_visit_call(*ports):
    return f"<tool_call>{json.dumps({'name': 'visit', 'arguments': {'ports': ports}})}</tool_call>"


def test_set_is_parsed_and_unique_items_is_reported(client):
    class Trip(pydantic.BaseModel):
        ports: set[str]

    client.engine.add('{"ports": ["Oban", "Wick"]}')
    reply = client.sdk.chat.completions.parse(model="any", messages=HELLO, response_format=Trip)
    assert reply.choices[0].message.parsed == Trip(ports={"Oban", "Wick"})
    assert [notice["raw"] for notice in reply.tailrace["notices"]] == ["the schema keyword uniqueItems"]


@parametrize_stream
def test_duplicate_in_set_is_retried(stream):
    engine = ScriptedEngine('{"ports": ["Oban", "Oban"]}', '{"ports": ["Oban"]}')
    with run_test_server(engine, context_length=10_000) as client:
        completion = client.create_completion(stream=stream, **build_response_format(UNIQUE))
        assert summarize_completion(completion).content == '{"ports": ["Oban"]}'


@parametrize_stream
@pytest.mark.parametrize(
    ("output", "fields", "message"),
    [
        (
            '{"ports": [1, 1]}',
            build_response_format(UNIQUE),
            "the answer does not match its schema at #/properties/ports/uniqueItems",
        ),
        ('{ "ports": "', build_response_format(UNIQUE), "the answer is not JSON"),
        ('{"ports": [NaN]}', build_response_format(UNIQUE), "the answer is not JSON"),
        ('{"ports": [1, 2]}', {**build_response_format(UNIQUE), "stop": ","}, "a stop string ended"),
        (format_visit_call(1, 1), {"tools": [TOOL]}, "the call to visit does not match"),
        ("Ebb", {"tools": [TOOL], "tool_choice": "required"}, "has no call"),
    ],
)
def test_invalid_reply_is_an_error(client, stream, output, fields, message):
    with pytest.raises(openai.APIError, match=message):
        client.run_script(output, stream=stream, **fields)


def test_call_with_response_format_and_truncated_answer_are_not_errors(client):
    fields = {"stream": False, "tools": [TOOL], **build_response_format(UNIQUE)}
    assert summarize_completion(client.run_script(format_visit_call(1, 2), **fields)).finish_reason == "tool_calls"
    assert summarize_completion(client.run_script(Script('{"po', end="length"), **fields)).finish_reason == "length"


def test_backtracking_pattern_times_out(client, monkeypatch):
    monkeypatch.setattr("tailrace.structured_output.validation.MAX_SECONDS", 0.05)
    with pytest.raises(openai.APIError, match="could not be validated"):
        client.run_script(
            f'"{"a" * 80}!"', stream=False, **build_response_format({"type": "string", "pattern": "^(a|aa)+$"})
        )


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": []},
        {"not": {}},
        {"type": "array", "minItems": 3, "maxItems": 2},
        {"type": "array", "minItems": 1, "items": False},
        {"type": "string", "minLength": 3, "maxLength": 2},
        {"type": "string", "format": "date", "maxLength": 9},
        {"type": "string", "pattern": "^a$", "enum": ["b"]},
        {"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2},
        {"type": "number", "minimum": 1, "maximum": 4, "multipleOf": 5},
        {"type": "object", "required": ["a"], "additionalProperties": False},
        {"allOf": [{"type": "string"}, {"type": "null"}]},
        INFINITE_SCHEMA,
    ],
    ids=str,
)
def test_unsatisfiable_schema_is_rejected(client, schema):
    tool = {
        "type": "function",
        "function": {**TOOL["function"], "parameters": {**UNIQUE, "properties": {"ports": schema}}},
    }
    for fields in (build_response_format(schema), {"tools": [tool]}):
        with pytest.raises(openai.BadRequestError, match="no value validates"):
            client.create_completion(stream=True, **fields)


@both_notations
def test_unsatisfiable_optional_part_is_never_generated(notation):
    unsatisfiable = {"enum": []}
    schema = {
        "properties": {
            "a": unsatisfiable,
            "b": {"type": "array", "items": unsatisfiable},
            "c": {"anyOf": [unsatisfiable, {"$ref": "#"}]},
        }
    }
    accepts, unenforced = compile_matcher(notation, OutputSpec({}, answer_schema=schema))
    assert (list(map(accepts, ['{"b": [], "c": {}}', '{"a": 1}', '{"b": [1]}'])), unenforced) == (
        [True, False, False],
        (),
    )


@pytest.mark.parametrize(
    ("schema", "value", "violated_keyword"),
    [
        ({"type": "string", "nullable": True}, None, None),
        ({"multipleOf": 0.01}, 0.07, None),
        ({"minimum": "none", "required": "ab", "type": "dict"}, {}, None),
        ({"$ref": "elsewhere.json"}, 1, None),
        ({"items": [{"type": "null"}], "additionalItems": False}, [None, 1], "items/items"),
        ({"format": "date"}, "Tuesday", "format"),
        ({"pattern": "^a$"}, "a\n", "pattern"),
        ({"patternProperties": {r"^\p{Lu}": {}}, "additionalProperties": False}, {"É": 1}, None),
        ({"items": {"$schema": "http://json-schema.org/draft-07/schema#", "format": "date"}}, ["x"], "items/format"),
    ],
    ids=str,
)
def test_validator_interprets_schema_like_grammar(schema, value, violated_keyword):
    assert SchemaValidator(schema).find_violated_keyword(value, schema) == violated_keyword
