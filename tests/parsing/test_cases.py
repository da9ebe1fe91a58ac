"""Every case gives its expected reply and notices under any split, and no truncated call is marked complete."""

import pytest

import tailrace
from tests.corpus import load_corpus_cases
from tests.parser_helpers import (
    CASE_FILES,
    assert_expected,
    decode_arguments,
    get_notice_kinds,
    load_cases,
    parse_and_verify,
    parse_chunks,
)

CASES = [*(case for path in CASE_FILES for case in load_cases(path)), *load_corpus_cases("rendered")]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
SAMPLED_SPLITS = 12


def parse_case(case):
    return tailrace.parse(case["output"], case["dialect"], case["tools"], end=case["end"], **case["options"])


@parametrize_cases
def test_case_gives_expected_reply(case):
    assert_expected(
        case, parse_and_verify(case["output"], case["dialect"], case["tools"], end=case["end"], **case["options"])
    )


@parametrize_cases
def test_case_gives_expected_notices(case):
    expected = [] if "template" in case else case["expect"]["notices"]  # rendered output needs no repair
    assert sorted(set(get_notice_kinds(parse_case(case)))) == expected


@pytest.mark.sweep
@parametrize_cases
def test_case_is_consistent_under_splits_and_truncation(case, request):
    """Test the project's cases at every offset. Template renderings are long and similar, so they are sampled."""
    text, dialect, tools, options = case["output"], case["dialect"], case["tools"], case["options"]
    is_sampled = "template" in case and not request.config.getoption("--exhaustive")
    step = len(text) // SAMPLED_SPLITS + 1 if is_sampled else 1
    full_reply = parse_case(case)
    for offset in range(len(text) % step, len(text), step):
        assert parse_chunks([text[:offset], text[offset:]], dialect, tools, end=case["end"], **options) == full_reply, (
            offset
        )
        for call in tailrace.parse(text[:offset], dialect, tools, end="length", **options).calls:
            assert (decode_arguments(call.arguments) is not None) == (call.status == "complete"), offset
            assert call.status != "complete" or call in full_reply.calls or case.get("ambiguous"), offset
