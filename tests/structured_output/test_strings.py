"""Patterns, formats and large length bounds, in both notations and in every body type."""

import datetime
import json
import re
from itertools import product

import pydantic
import pytest

import tailrace
from tailrace.dialects.writer import write_calls
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.spec import OutputSpec
from tests.structured_output.byte_vocabulary import compile_for_vocabulary, get_vocabulary
from tests.structured_output.gbnf_matcher import matches_grammar
from tests.structured_output.test_grammars import get_free_text_terminators
from tests.structured_output.test_schemas import BODIES, build_forced_spec

both_notations = pytest.mark.parametrize("notation", ["lark", "gbnf"])
FORMATS = [
    ("date", "2024-02-29", "2023-02-29"),
    ("time", "23:59:01.5+01:00", "24:00:00Z"),
    ("date-time", "2000-02-29T08:00:00Z", "Tuesday"),
    ("duration", "P1DT2H30M", "P1DT"),
    ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    ("email", "harbour.master+tide@oban.example", "harbour..master@oban.example"),
    ("hostname", "tide-1.example", "-tide.example"),
    ("uri", "https://example.com:80/a%20b?c=1#d", "example.com"),
    ("ipv4", "192.0.2.255", "192.0.2.256"),
    ("ipv6", "2001:db8::1", "2001::db8::1"),
]


def compile_matcher(notation, spec, dialect="hermes"):
    """Return a predicate for whether the grammar accepts a text, and the unenforced keywords."""
    dialect = tailrace.get_dialect(dialect)
    vocabulary = get_vocabulary(dialect, True)
    grammar, unenforced = compile_grammar(dialect, spec, notation, vocabulary.ids)
    if notation == "gbnf":
        return lambda text: matches_grammar(grammar, text), unenforced
    return lambda text: vocabulary.find_rejected_suffix(grammar, text) is None, unenforced


def assert_enforced_in_call(notation, dialect, schema, valid, invalid):
    accepts, unenforced = compile_matcher(notation, build_forced_spec(schema), dialect)
    calls = ([tailrace.Call("f", json.dumps({"x": value}, ensure_ascii=False))] for value in (valid, invalid))
    assert ([accepts(write_calls(tailrace.get_dialect(dialect), call)) for call in calls], unenforced) == (
        [True, False],
        (),
    )


@both_notations
@pytest.mark.parametrize(("name", "valid", "invalid"), FORMATS)
def test_format_is_enforced_in_answer(notation, name, valid, invalid):
    accepts, unenforced = compile_matcher(notation, OutputSpec({}, answer_schema={"type": "string", "format": name}))
    assert (accepts(json.dumps(valid)), accepts(json.dumps(invalid)), unenforced) == (True, False, ())


@both_notations
@pytest.mark.parametrize("dialect", BODIES)
@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"format": "date"}, "2024-12-31", "Tuesday"),
        ({"format": "date", "pattern": "^19"}, "1999-12-31", "2024-12-31"),
        ({"pattern": r'^\p{Lu}["\\]+\d$', "maxLength": 4}, 'É"\\1', 'É"""1'),
        ({"minLength": 2, "maxLength": 3}, "<é<", "<é<<"),
    ],
    ids=str,
)
def test_string_constraint_is_enforced_in_every_body(notation, dialect, keywords, valid, invalid):
    assert_enforced_in_call(notation, dialect, {"type": "string", **keywords}, valid, invalid)


@both_notations
@pytest.mark.parametrize(
    "pattern", ["ab", "^a|b$", "^(ab?){2}$", "^a$|^b+$", "(?i)^A[^B]", r"^(?<n>a)\n?$", "^$", r"^\S*\s", "^.{2}$"]
)
def test_pattern_matches_same_strings_as_python_re(notation, pattern):
    accepts, unenforced = compile_matcher(
        notation, OutputSpec({}, answer_schema={"type": "string", "pattern": pattern})
    )
    texts = ["".join(letters) for length in range(4) for letters in product("ab\n", repeat=length)]
    expected = re.compile(pattern.replace("$", r"\Z").replace("(?<", "(?P<"))
    assert ([text for text in texts if accepts(json.dumps(text))], unenforced) == (
        list(filter(expected.search, texts)),
        (),
    )


@both_notations
@pytest.mark.parametrize(("minimum", "maximum"), [(0, 1500), (450, 2450)])
def test_large_length_bounds_are_exact(notation, minimum, maximum):
    strings = {"type": "string", "minLength": minimum, "maxLength": maximum}
    arrays = {"type": "array", "items": {"const": 1}, "minItems": minimum, "maxItems": maximum}
    for schema, unit in ((strings, "a"), (arrays, [1])):
        accepts, unenforced = compile_matcher(notation, OutputSpec({}, answer_schema=schema))
        sizes = [max(minimum - 1, 0), minimum, minimum + 400, maximum, maximum + 1]
        assert [accepts(json.dumps(unit * size)) for size in sizes] == [minimum <= size <= maximum for size in sizes]
        assert unenforced == ()


@both_notations
def test_pattern_is_enforced_except_for_lookahead(notation):
    accepts, unenforced = compile_matcher(
        notation, OutputSpec({}, answer_schema={"type": "string", "pattern": r"^(?!0)\d+$"})
    )
    assert (accepts('"01"'), accepts('"a"'), unenforced) == (True, False, ("pattern",))


@both_notations
@pytest.mark.parametrize("pattern", [r"^(.{1,80}\n?){1,10}$", r"(a)\1", "(", "a" * 40_000], ids=lambda text: text[:20])
def test_unenforceable_pattern_is_reported_and_length_is_enforced(notation, pattern):
    accepts, unenforced = compile_matcher(
        notation, OutputSpec({}, answer_schema={"type": "string", "pattern": pattern, "maxLength": 2})
    )
    assert (accepts('"ab"'), accepts('"abc"'), unenforced) == (True, False, ("pattern",))


@pytest.mark.parametrize("type_name", ["date", "time", "datetime", "timedelta", "UUID4", "IPvAnyAddress"])
def test_pydantic_validates_sampled_output(type_name):
    adapter = pydantic.TypeAdapter(getattr(pydantic, type_name, None) or getattr(datetime, type_name))
    vocabulary, grammar, unenforced = compile_for_vocabulary(
        tailrace.get_dialect("hermes"), OutputSpec({}, answer_schema=adapter.json_schema())
    )
    assert not unenforced
    for seed in range(20):
        assert adapter.validate_json(vocabulary.sample_text(grammar, seed)) is not None


@pytest.mark.parametrize("dialect", ["qwen3-coder", "gemma4", "minimax-m3"])
def test_raw_text_with_large_bound_does_not_exhaust_llguidance(dialect):
    dialect = tailrace.get_dialect(dialect)
    vocabulary, grammar, unenforced = compile_for_vocabulary(
        dialect, build_forced_spec({"type": "string", "minLength": 3, "maxLength": 1500})
    )
    assert (vocabulary.sample_text(grammar, 0, markers=get_free_text_terminators(dialect)) != "", unenforced) == (
        True,
        set(),
    )


@both_notations
@pytest.mark.parametrize("valid", ["2024-12-31", "never", 2024, None])
def test_raw_text_with_format_allows_other_alternatives(notation, valid):
    choices = [{"type": "string", "format": "date"}, {"const": "never"}, {"type": ["integer", "null"]}]
    assert_enforced_in_call(notation, "qwen3-coder", {"anyOf": choices}, valid, "Tuesday")
