"""Property tests of chunking invariance, for every registered dialect."""

import json
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tailrace
from tailrace import Call
from tailrace.dialects.writer import write_reply
from tests import strategies
from tests.parser_helpers import TOOLS, get_calls, parse_and_verify, parse_chunks, parse_prefix

pytestmark = pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)
deterministic_settings = settings(
    derandomize=True, max_examples=30, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.sweep
@deterministic_settings
@given(data=st.data())
def test_written_reply_round_trips(dialect, data):
    text, tools, (reasoning, content, calls) = data.draw(strategies.generate_replies(dialect))
    reply = parse_and_verify(text, dialect, tools)
    assert (reply.reasoning, reply.content, get_calls(reply), reply.notices) == (reasoning, content, calls, [])


@pytest.mark.sweep
@deterministic_settings
@given(data=st.data())
def test_truncated_reply_has_no_incorrect_complete_call(dialect, data):
    text, tools, (_, _, calls) = data.draw(strategies.generate_replies(dialect))
    prefix = text[: data.draw(st.integers(0, len(text)))]
    reply = parse_and_verify(prefix, dialect, tools, end="length")
    assert reply.finish_reason == "length"
    for (name, arguments), expected_call in zip(get_calls(reply), calls, strict=False):
        assert (name, arguments) in (expected_call, (expected_call[0], "cut"))


@pytest.mark.sweep
@deterministic_settings
@given(data=st.data(), options=strategies.parser_options)
def test_marker_fragments_parse_identically_under_any_chunking(dialect, data, options):
    text = data.draw(strategies.generate_marker_noise(dialect))
    assert parse_chunks(data.draw(strategies.generate_chunkings(text)), dialect, **options) == parse_and_verify(
        text, dialect, **options
    )


@pytest.mark.sweep
@deterministic_settings
@given(data=st.data(), options=strategies.parser_options)
def test_text_among_marker_fragments_is_never_lost(dialect, data, options):
    fragments = data.draw(st.lists(st.sampled_from(strategies.get_marker_fragments(dialect)), max_size=8))
    index = data.draw(st.integers(0, len(fragments)))
    text = "".join(fragments[:index]) + "\n☃ ☃\n" + "".join(fragments[index:])
    reply = tailrace.parse(text, dialect, TOOLS, **options)
    outputs = [reply.content, reply.reasoning, *(call.name + call.arguments for call in reply.calls)]
    assert Counter("".join([*outputs, *(notice.raw for notice in reply.notices)]))["☃"] >= 2


def test_long_argument_streams_incrementally(dialect):
    body = 'def gate(level):\n    return {"open": level < 3}\n\n' * 40
    text = write_reply(dialect, calls=[Call("save", json.dumps({"path": "a.py", "body": body + "END"}))])
    [partial_call] = parse_prefix(text[: text.index("END")], dialect).calls
    assert partial_call.status == "cut"
    assert json.loads(partial_call.arguments + '"}')["body"].rstrip() == body.rstrip()


def test_text_streams_incrementally(dialect):
    text = write_reply(dialect, reasoning="Think it over" * bool(dialect.reasoning), content="High water is at six")
    assert parse_prefix(text[: text.index(" is at")], dialect).content == "High water"
    if dialect.reasoning:
        assert parse_prefix(text[: text.index(" over")], dialect).reasoning == "Think it"
