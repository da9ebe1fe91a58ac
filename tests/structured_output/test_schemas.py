"""Which keywords are enforced, which are reported, and which schemas are too complex."""

import json

import pytest

import tailrace
from tailrace.dialects.writer import write_calls
from tailrace.errors import GrammarTooComplexError
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.spec import OutputSpec
from tests.corpus import CORPUS, needs_corpus
from tests.dialect_detection.test_inference import SHAPES
from tests.structured_output.byte_vocabulary import compile_for_vocabulary

BODIES = ["hermes", "qwen3-coder", "deepseek-dsml", "gemma4", "pythonic", "minimax-m3"]
PAIR = [{"type": "integer"}, {"type": "boolean"}]
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}}


def build_tagged_schema(kind, **properties):
    return {"type": "object", "properties": {"kind": {"const": kind}, **properties}, "required": ["kind", *properties]}


def build_forced_spec(schema):
    parameters = {"properties": {"x": schema}, "required": ["x"], "$defs": {"Tree": TREE}}
    return OutputSpec({"f": parameters}, must_call=True)


def accepts_arguments(dialect, spec, arguments):
    dialect = tailrace.get_dialect(dialect) if isinstance(dialect, str) else dialect
    vocabulary, grammar, unenforced = compile_for_vocabulary(dialect, spec)
    assert not unenforced
    return (
        vocabulary.find_rejected_suffix(grammar, write_calls(dialect, [tailrace.Call("f", json.dumps(arguments))]))
        is None
    )


@pytest.mark.parametrize("dialect", BODIES)
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"$ref": "#/$defs/Tree"}, {"kids": [{"kids": []}]}, {"kids": [{"other": 1}]}),
        (
            {"oneOf": [build_tagged_schema("a", n={"type": "integer"}), build_tagged_schema("b")]},
            {"kind": "a", "n": 1},
            {"kind": "b", "n": 1},
        ),
        ({"allOf": [{"type": "number"}, {"type": "integer", "minimum": 2}]}, 2, 1),
        ({"type": "integer", "nullable": True}, None, 1.5),
        ({"type": "string", "pattern": "b/"}, "ab/c", "abc"),
        ({"type": "string", "enum": ["a b", 7]}, "a b", "a"),
        ({"type": "array", "items": {"type": "boolean"}, "maxItems": 1}, [True], [True, False]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0.25, 0),
        ({"enum": [1, 50], "minimum": 10}, 50, 1),
        ({"anyOf": [{"type": "string", "pattern": "^[0-9]{5}$"}, {"type": "null"}]}, None, "1234"),
        ({"type": ["string", "boolean"], "minLength": 8}, True, "short"),
        (
            {"oneOf": [build_tagged_schema(kind, api={"const": 1}) for kind in "ab"]},
            {"kind": "b", "api": 1},
            {"kind": "c", "api": 1},
        ),
    ],
)
def test_a_keyword_is_enforced_in_every_body(dialect, schema, valid, invalid):
    assert accepts_arguments(dialect, build_forced_spec(schema), {"x": valid})
    assert not accepts_arguments(dialect, build_forced_spec(schema), {"x": invalid})


@pytest.mark.parametrize("dialect", BODIES[:-1])  # nested tags cannot type these, so the grammar requires JSON
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "array", "prefixItems": PAIR, "minItems": 2, "maxItems": 2}, [1, True], [1]),
        ({"type": "array", "items": PAIR, "additionalItems": False}, [1], [1, True, 1]),
        ({"type": "array", "prefixItems": PAIR, "items": {"type": "null"}}, [1, False, None], [True]),
        ({"type": "object", "minProperties": 1}, {"a": 1}, {}),
        ({"type": "object", "maxProperties": 1}, {}, {"a": 1, "b": 2}),
    ],
)
def test_tuples_and_maps_are_enforced(dialect, schema, valid, invalid):
    assert accepts_arguments(dialect, build_forced_spec(schema), {"x": valid})
    assert not accepts_arguments(dialect, build_forced_spec(schema), {"x": invalid})


@pytest.mark.parametrize("dialect", BODIES)
def test_keys_are_unique_unordered_and_include_required(dialect):
    spec = OutputSpec({"f": {"properties": {key: {"type": "integer"} for key in "abc"}, "required": ["b"]}}, True)
    assert accepts_arguments(dialect, spec, {"c": 1, "b": 2})
    assert not accepts_arguments(dialect, spec, {"a": 1, "c": 2})
    assert not accepts_arguments(dialect, spec, {"b": 1, "d": 2})


@pytest.mark.parametrize("dialect", ["hermes", "gemma4", "glm"])
def test_constant_may_be_a_container(dialect):
    spec = build_forced_spec({"const": [1, {"k": True}]})
    assert accepts_arguments(dialect, spec, {"x": [1, {"k": True}]})
    assert not accepts_arguments(dialect, spec, {"x": [1]})


@pytest.mark.parametrize(("name", "valid"), [("uri", "https://example.com/a?b=1"), ("date", "2024-02-29")])
def test_a_known_format_is_enforced_in_a_quoted_string(name, valid):
    spec = build_forced_spec({"type": "string", "format": name})
    assert accepts_arguments("hermes", spec, {"x": valid})
    assert not accepts_arguments("hermes", spec, {"x": "Hello!"})


def test_many_keys_follow_schema_order():
    keys = [f"k{number}" for number in range(250)]
    spec = OutputSpec({"f": {"properties": {key: {"type": "integer"} for key in keys}, "required": ["k7"]}}, True)
    assert accepts_arguments("hermes", spec, {"k1": 1, "k7": 1, "k249": 1})
    assert not accepts_arguments("hermes", spec, {"k7": 1, "k1": 1})


def test_tool_without_properties_accepts_any_keys():
    assert all(
        accepts_arguments(name, OutputSpec({"f": {"type": "object"}}, True), {"a": "b", "c": "d"})
        for name in BODIES[:-1]
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_a_learned_dialect_has_a_grammar(shape):
    dialect, spec = tailrace.learn(SHAPES[shape][0]), build_forced_spec({"type": "integer", "maximum": 5})
    assert accepts_arguments(dialect, spec, {"x": 5})
    assert not accepts_arguments(dialect, spec, {"x": 6})


@pytest.mark.parametrize(
    ("notation", "schema", "keywords"),
    [
        ("lark", {"type": "array", "uniqueItems": True}, ("uniqueItems",)),
        ("lark", {"type": "array", "contains": {"type": "string"}}, ("contains",)),
        ("lark", {"type": "string", "pattern": "(?=a)"}, ("pattern",)),
        ("lark", {"oneOf": [{"type": "number"}, {"type": "integer"}]}, ("oneOf",)),
        ("lark", {"$ref": "https://example.com/other.json"}, ("$ref",)),
        ("lark", {"type": "string", "format": "no such format"}, ("format",)),
        ("lark", {"type": "object", "minProperties": 2}, ("minProperties",)),
        ("lark", {"type": "object", "oneOf": [{"required": ["a"]}, {"minProperties": 1}]}, ("oneOf",)),
        ("lark", {"type": "str"}, ("type",)),
        ("lark", {"type": "integer", "multipleOf": 2, "maximum": -7}, ("multipleOf",)),
        ("gbnf", {"type": "integer", "multipleOf": 2, "minimum": 7}, ("multipleOf",)),
    ],
)
@pytest.mark.parametrize("dialect", ["hermes", "glm"])
def test_unenforceable_keyword_is_reported(dialect, notation, schema, keywords):
    assert (
        compile_grammar(tailrace.get_dialect(dialect), build_forced_spec(schema), notation, {}).unenforced_keywords
        == keywords
    )


def test_ambiguous_raw_text_is_reported_as_unenforced():
    spec = build_forced_spec({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]})
    unenforced = [
        compile_grammar(tailrace.get_dialect(name), spec, "lark", {}).unenforced_keywords for name in BODIES[:3]
    ]
    assert unenforced == [(), ("anyOf",), ()]


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [f"value {number:02000}" for number in range(600)]},
        {"enum": list(range(2_000))},
        {"properties": {f"k{number}": {"type": "string"} for number in range(400)}},
        {"allOf": [{"anyOf": [{"title": "a"}, {"title": f"b{number}"}]} for number in range(40)]},
    ],
    ids=["size", "values", "keys", "time"],
)
def test_grammar_limits_raise_too_complex_error(schema, monkeypatch):
    monkeypatch.setattr("tailrace.structured_output.grammar_builder.MAX_SECONDS", 0.5)
    with pytest.raises(GrammarTooComplexError, match="its grammar"):
        compile_grammar(tailrace.get_dialect("hermes"), build_forced_spec(schema), "lark", {})


def iter_tool_schemas(value):
    if isinstance(value, dict):
        yield from (value[key] for key in ("parameters", "input_schema") if isinstance(value.get(key), dict))
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from iter_tool_schemas(item)


@needs_corpus
@pytest.mark.parametrize("dialect", BODIES)
def test_every_real_client_schema_compiles(dialect):
    requests = [json.loads(path.read_text(encoding="utf-8")) for path in (CORPUS / "requests").glob("*.json")]
    schemas = sorted({json.dumps(schema) for schema in iter_tool_schemas(requests)})
    assert len(schemas) > 30
    spec = OutputSpec({f"tool{index}": json.loads(schema) for index, schema in enumerate(schemas)}, reasoning="allowed")
    vocabulary, grammar, unenforced = compile_for_vocabulary(tailrace.get_dialect(dialect), spec)
    assert any(vocabulary.create_matcher(grammar).compute_logit_bias())
    assert not unenforced
