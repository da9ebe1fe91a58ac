import pytest

import tailrace
from tailrace.dialects.writer import write_calls
from tailrace.structured_output.spec import get_call_prefill, get_reasoning_end_text
from tests.parser_helpers import get_calls, parse_and_verify

every_dialect = pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)


@every_dialect
def test_call_prefill_ends_before_arguments(dialect):
    call = write_calls(dialect, [tailrace.Call("tide", '{"port": "Wick"}')])
    unnamed, named = get_call_prefill(dialect, None), get_call_prefill(dialect, "tide")
    assert call.startswith(unnamed + "tide")
    assert call.startswith(named)
    assert ("tide" in named, "port" in named) == (True, False)


@every_dialect
def test_call_can_follow_reasoning_end_text(dialect):
    reasoning = "Why." + get_reasoning_end_text(dialect, "") if dialect.reasoning else ""
    reply = parse_and_verify(
        reasoning + write_calls(dialect, [tailrace.Call("jobs", "{}")]), dialect, in_reasoning=True
    )
    assert reply.reasoning == ("Why." if reasoning else "")  # the end tag was parsed, so the call is not tentative
    assert (reply.content, get_calls(reply)) == ("", [("jobs", {})])


def test_reasoning_end_text_matches_last_opened_span():
    assert get_reasoning_end_text(tailrace.get_dialect("mistral"), "Use [THINK] tags.<think>Hm") == "</think>"
