"""llama-server ignores a grammar that it cannot parse and returns 200, so each grammar must be shown to be enforced."""

import json

import jsonschema
import pytest

import tailrace
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.spec import OutputSpec
from tests.http_client import Client
from tests.structured_output.test_grammars import ANSWER, SCHEMAS
from tests.upstream.programs import UpstreamProcess

pytestmark = pytest.mark.heavy

EDGE_CASE_SCHEMAS = {
    "long": {"properties": {"tides": {"type": "array", "maxItems": 5000}, "note": {"maxLength": 1000}}},
    "shaped": {
        "properties": {
            "day": {"type": "string", "format": "date-time"},
            "name": {"type": "string", "pattern": r"^\p{L}+$", "maxLength": 40},
            "essay": {"type": "string", "minLength": 2500, "maxLength": 9000},
        }
    },
    "wide": {"properties": {f"key{number}": {"type": "boolean"} for number in range(200)}},
    "odd": {"properties": {"mark": {"enum": ['"\\]^-#\n', "潮 🦩"]}, "at": {"type": "number", "maximum": 2**53}}},
}
SMALL_SCHEMA = {
    "properties": {"days": {"type": "integer", "minimum": 41, "maximum": 57}, "unit": {"enum": ["m", "ft"]}},
    "required": ["days", "unit"],
}


@pytest.fixture(scope="module")
def run_completion():
    with UpstreamProcess("llamacpp") as process:
        client = Client(process.url)

        def request_completion(grammar, max_tokens):
            body = {"prompt": "Say hello.\n", "n_predict": max_tokens, "temperature": 0, "grammar": grammar}
            status, reply = client.send_request(body, path="/completion")
            assert status == 200, reply
            return json.loads(reply)["content"]

        yield request_completion


@pytest.fixture
def is_enforced(run_completion):
    """Return a function that tests a grammar by requiring a first character that the model would never generate."""
    return lambda grammar: run_completion(grammar.replace("root ::=", 'root ::= "~" ours\nours ::=', 1), 1).startswith(
        "~"
    )


def compile_gbnf(dialect, output_spec):
    return compile_grammar(dialect, output_spec, "gbnf", {}).text


def test_invalid_grammar_is_detected_as_not_enforced(is_enforced):
    assert not is_enforced("root ::= (")


@pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)
def test_grammars_of_every_dialect_are_enforced(is_enforced, dialect):
    assert is_enforced(compile_gbnf(dialect, OutputSpec(SCHEMAS | EDGE_CASE_SCHEMAS, reasoning="allowed")))
    assert is_enforced(compile_gbnf(dialect, OutputSpec(SCHEMAS, answer_schema=ANSWER, reasoning="allowed")))


def test_grammar_with_1024_tools_is_enforced(is_enforced):
    tools = {f"tide_{number}": SMALL_SCHEMA for number in range(1024)}
    assert is_enforced(compile_gbnf(tailrace.get_dialect("hermes"), OutputSpec(tools)))


@pytest.mark.parametrize("name", ["qwen3-coder", "glm", "gemma4", "pythonic", "harmony", "mistral"])
def test_grammar_constrains_model_to_untrained_dialect(run_completion, name, monkeypatch):
    monkeypatch.setattr(
        "tailrace.structured_output.grammar_builder.MAX_WHITESPACE", 1
    )  # an untrained model fills every gap, slowly
    dialect = tailrace.get_dialect(name)
    text = run_completion(
        compile_gbnf(dialect, OutputSpec({"tide": SMALL_SCHEMA}, must_call=True, single_call=True)), 120
    )
    calls = tailrace.parse(text, dialect, [{"name": "tide", "parameters": SMALL_SCHEMA}]).calls
    assert [call.status for call in calls] == ["complete"], repr(text)
    jsonschema.validate(json.loads(calls[0].arguments), SMALL_SCHEMA)
