"""Constraints that the GBNF builder expands itself. `tests/upstream/test_real_grammars.py` uses real engines."""

import json
import math
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.gbnf import GbnfBuilder
from tailrace.structured_output.grammar_builder import FreeTextSpec
from tailrace.structured_output.number_ranges import build_range_regex
from tailrace.structured_output.schema_keywords import BOUND_KEYWORDS
from tailrace.structured_output.spec import OutputSpec
from tests.structured_output.gbnf_matcher import matches_grammar

EIGHTHS = st.integers(-20, 20).map(lambda count: count / 8)


def compile_regex(expression):
    return re.compile(expression or "(?!)")


def compile_answer_grammar(schema):
    return compile_grammar(tailrace.get_dialect("hermes"), OutputSpec({}, answer_schema=schema), "gbnf", {})


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.sampled_from(["integer", "number"]),
    st.dictionaries(
        st.sampled_from(BOUND_KEYWORDS), st.integers(-3, 3) | EIGHTHS | st.integers(-(2**40), 2**40), min_size=1
    ),
    st.lists(st.integers(-(2**41), 2**41), max_size=5),
)
def test_range_regex_matches_exactly_the_valid_numbers(json_type, bounds, others):
    schema = {"type": json_type, **bounds}
    range_regex, validator = compile_regex(build_range_regex(schema)), jsonschema.Draft202012Validator(schema)
    near = [bound + step for bound in (0, *bounds.values()) for step in (-100, -10, -1, -0.25, 0, 0.5, 1, 10, 100)]
    for number in near + others:
        shortest = int(number) if number == int(number) else number
        assert bool(range_regex.fullmatch(json.dumps(shortest))) == validator.is_valid(number), number


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(st.sampled_from(BOUND_KEYWORDS), st.floats(-1e300, 1e300) | EIGHTHS, min_size=1, max_size=2))
def test_range_regex_is_exact_for_adjacent_floats_and_exponents(bounds):
    schema = {"type": "number", **bounds}
    range_regex, validator = compile_regex(build_range_regex(schema)), jsonschema.Draft202012Validator(schema)
    for bound in (1e-06, -1 / 3, *bounds.values()):
        for number in (bound, bound / 10, bound * 10, *(math.nextafter(bound, end) for end in (-math.inf, math.inf))):
            if abs(number) > 1e-320:
                assert bool(range_regex.fullmatch(repr(number))) == validator.is_valid(number), number
            for text in (f"{number:.20f}", f"{number:.20e}", f"{number:.1E}"):
                assert not range_regex.fullmatch(text) or validator.is_valid(float(text)), text


def test_draft_4_exclusive_bound_is_enforced():
    grammar, unenforced = compile_answer_grammar({"type": "integer", "minimum": 1, "exclusiveMinimum": True})
    assert (matches_grammar(grammar, "1"), matches_grammar(grammar, "2"), unenforced) == (False, True, ())


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3), st.text("abc", max_size=12))
def test_free_text_excludes_overlapping_markers(markers, text):
    builder = GbnfBuilder()
    rules = dict(
        line.split(" ::= ")
        for line in builder.render_grammar(builder.build_free_text(FreeTextSpec(tuple(markers)))).splitlines()
    )
    state = rules["root"]
    for char in text:
        step = re.search(rf'(?:"{char}"|\[\^[^{char}\]]*\]) (r\d+)', rules.get(state, ""))
        state = step and step[1]
    assert bool(state) == all(marker not in text for marker in markers)


def test_integer_accepts_fractional_bounds():
    range_regex = compile_regex(build_range_regex({"type": "integer", "minimum": -1.5, "exclusiveMaximum": 2.5}))
    assert [number for number in range(-9, 9) if range_regex.fullmatch(str(number))] == [-1, 0, 1, 2]


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        ({"type": "integer", "minimum": -(2**53), "maximum": 2**53}, ()),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1.0}, ()),
        ({"type": "string", "minLength": 1, "maxLength": 1000, "format": "date"}, ()),
        ({"type": "array", "maxItems": 1000}, ()),
        ({"const": "(a){1,5000}"}, ()),
        ({"type": "number", "maximum": 0.5}, ()),
        ({"type": "number", "minimum": 1e-300}, ()),
        ({"type": "integer", "minimum": "none"}, ("minimum",)),
        ({"type": "integer", "multipleOf": 2}, ("multipleOf",)),
        ({"type": "string", "pattern": "a"}, ()),
        ({"type": "string", "maxLength": 5000}, ()),
        ({"type": "string", "maxLength": 2**31}, ("maxLength",)),
        ({"type": "string", "format": "uri", "maxLength": 2083}, ("maxLength",)),
        ({"type": "array", "minItems": 3000, "maxItems": 5000}, ()),
    ],
)
def test_unenforced_keywords_are_reported(schema, keywords):
    assert compile_answer_grammar(schema).unenforced_keywords == keywords
