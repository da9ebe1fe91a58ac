"""Ollama's parser tests, from the corpus, run on tailrace's parser.

Each has a model-labeled `kind`. Kind 0 always agreed, so it is compared exactly. Kinds 1 and 2 were once a tailrace bug
or missing format, and are compared without whitespace, against `want` where Ollama's result is inexact. Higher kinds
differ intentionally or harmlessly, so only chunking invariance is checked. A null expected value is not compared.
"""

import pytest

import tailrace
from tests.corpus import load_corpus_cases, needs_corpus
from tests.parser_helpers import decode_arguments, parse_and_verify

pytestmark = [needs_corpus, pytest.mark.sweep]  # as a sweep, it adds no coverage that a run without the corpus lacks

CASES = {case["id"]: case for case in load_corpus_cases("outside/ollama")}
DUPLICATE_KEY_CASE = "ollama/2f7fae"


def parse_case(case):
    dialect = tailrace.get_dialect(case["dialect"])
    if case.get("tool_parser_only"):
        dialect = dialect.with_reasoning()
    return parse_and_verify(case["output"], dialect, case["tools"], end=case["end"], **case["options"])


def normalize_value(value):
    """Normalize numbers to compare by value, since Go writes 3.0 as 3. True must still differ from 1."""
    if isinstance(value, dict):
        return {key: normalize_value(field_value) for key, field_value in value.items()}
    if isinstance(value, list):
        return [normalize_value(item) for item in value]
    return isinstance(value, bool), value


def assert_same_call(expected, call):
    assert expected["name"] in (None, call.name)
    if isinstance(expected["arguments"], str):  # Ollama's are not JSON either
        assert call.status != "complete"
    else:
        assert (call.status, normalize_value(decode_arguments(call.arguments))) == (
            "complete",
            normalize_value(expected["arguments"]),
        )


@pytest.mark.parametrize("name", [name for name in CASES if name != DUPLICATE_KEY_CASE])
def test_reply_matches_ollama_case(name):
    case = CASES[name]
    reply = parse_case(case)
    if case["kind"] > 2:
        return
    expected = case.get("want", case["expect"])
    normalize_text = (lambda text: "".join(text.split())) if case["kind"] else str
    for part in ("content", "reasoning"):
        assert expected[part] is None or normalize_text(getattr(reply, part)) == normalize_text(expected[part])
    if expected["calls"] is not None:
        for expected_call, call in zip(expected["calls"], reply.calls, strict=True):
            assert_same_call(expected_call, call)


def test_duplicate_key_with_different_values_is_invalid():
    assert [call.status for call in parse_case(CASES[DUPLICATE_KEY_CASE]).calls] == ["invalid"]
