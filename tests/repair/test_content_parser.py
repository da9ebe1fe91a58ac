"""Extraction of tool calls and reasoning that an upstream left unparsed in its text."""

import pytest

import tailrace
from tailrace.dialects.writer import write_reply
from tailrace.repair.aggregation import aggregate_chunks
from tests.parser_helpers import TOOLS
from tests.parsing.test_cases import CASES
from tests.repair.streams import (
    HERMES_CALL,
    TIDE_CALL,
    get_calls,
    get_expected_calls,
    get_notice_kinds,
    make_chunk,
    make_text_chunks,
    make_unparsed_stream,
    repair_and_aggregate,
    summarize_response,
)

DSML_CALL = write_reply(tailrace.get_dialect("deepseek-dsml"), calls=[tailrace.Call("tide", '{"port": "Wick"}')])
MARKERLESS_DIALECTS = {"llama3-json", "pythonic", "xlam", "phi4-mini", "functionary-v3.2", "command-r"}
PLAIN_TEXTS = [
    "  \n Plain prose, with its outer whitespace. \n\n",
    "If a < b and x[0] > 1, use <b>bold</b> & [links](x).",
    "Models write `<tool_call>` or <tool_call> and then JSON. `</think>` ends `<think>`.",
    f"For example:\n```\n{HERMES_CALL}\n```\nShall I?",
    f"For example: `{HERMES_CALL}` and so on.",
    '{"answer": 3, "note": "<tool_call>"}\n',
    '[1, 2, {"a": "<function=x>"}]',
    "<answer>42</answer>",
    "```python\ndef tide(port):\n    return port\n```\n",
    "It ends in half a marker: <tool_c",
    " ",
]


def repair_case(case, chunk_size, **options):
    return aggregate_chunks(
        tailrace.mend(make_unparsed_stream(case, chunk_size), case["tools"], **case["options"], **options)
    )


@pytest.mark.sweep
@pytest.mark.exhaustive
def test_detection_finds_most_calls_and_no_false_ones():
    match_count = case_count = 0
    for case in CASES:
        unchunked, expected = repair_case(case, len(case["output"]) + 1), get_expected_calls(case)
        assert summarize_response(repair_case(case, 2)) == summarize_response(unchunked), case["id"]
        assert all(call in expected for call in get_calls(unchunked) if call[1] is not None), case["id"]
        if expected and case["dialect"] not in MARKERLESS_DIALECTS:
            match_count, case_count = match_count + (get_calls(unchunked) == expected), case_count + 1
    assert match_count / case_count > 0.98


@pytest.mark.parametrize("dialect", [each for each in tailrace.all_dialects() if each.calls], ids=lambda d: d.name)
def test_dialect_with_marker_is_detected(dialect):
    text = write_reply(dialect, calls=[tailrace.Call("tide", '{"port": "Wick"}')])
    body = repair_and_aggregate([*make_text_chunks(text), make_chunk("stop")])
    assert summarize_response(body)[2:] == (
        ([], "stop") if dialect.name in MARKERLESS_DIALECTS else ([TIDE_CALL], "tool_calls")
    )


@pytest.mark.parametrize("dialect", [None, "hermes", "deepseek-dsml"])
@pytest.mark.parametrize("field_name", ["content", "reasoning_content"])
@pytest.mark.parametrize("text", PLAIN_TEXTS)
def test_plain_text_passes_through_unchanged(text, field_name, dialect):
    for chunk_size in (1, 1000):
        body = repair_and_aggregate(
            [*make_text_chunks(text, field_name, chunk_size), make_chunk("stop")], dialect=dialect
        )
        assert summarize_response(body) == ((text, "") if field_name == "content" else ("", text)) + ([], "stop")


@pytest.mark.parametrize(
    "text",
    [f"Like so:\n```\n{HERMES_CALL}\n```", '{"name": "jobs", "arguments": {}}', '{"a": "<function=jobs></function>"}'],
)
def test_detection_ignores_calls_in_code_and_data(text):
    assert summarize_response(repair_and_aggregate([*make_text_chunks(text), make_chunk("stop")])) == (
        text,
        "",
        [],
        "stop",
    )


def test_literal_tag_does_not_hide_call_in_other_dialect():
    body = repair_and_aggregate([*make_text_chunks(f"I do not write <tool_call> tags.{DSML_CALL}"), make_chunk("stop")])
    assert summarize_response(body) == ("I do not write <tool_call> tags.", "", [TIDE_CALL], "tool_calls")


def test_text_and_arguments_are_streamed():
    source = iter(
        make_text_chunks(
            '<think>Hm, tides.</think>One moment.<tool_call>{"name": "save", "arguments": {"body": "ebb', chunk_size=1
        )
    )
    stream = tailrace.mend(source, TOOLS)
    partial_response = aggregate_chunks(next(stream) for _ in range(source.__length_hint__()))
    assert summarize_response(partial_response)[:2] == ("One moment.", "Hm, tides.")
    assert partial_response["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"].endswith('"ebb')


@pytest.mark.parametrize("dialect", [None, "deepseek-dsml"])
@pytest.mark.parametrize("field_name", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(
    ("reasoning", "content", "expected"),
    [
        (f"Look it up.{DSML_CALL}", "", ("", "Look it up.", [TIDE_CALL], "tool_calls")),
        (f"Look it up.{DSML_CALL}", "\n\n", ("", "Look it up.", [TIDE_CALL], "tool_calls")),
        (f"Maybe{DSML_CALL}", "At noon.", ("At noon.", f"Maybe{DSML_CALL}", [], "stop")),
        ("<think>Easy.</think>At noon.", "", ("At noon.", "Easy.", [], "stop")),
        (f"Easy.</think>Wait.{DSML_CALL}", "", ("Wait.", "Easy.", [TIDE_CALL], "tool_calls")),
        ("Easy.", "</think>\n\nAt noon.", ("At noon.", "Easy.", [], "stop")),
        ("\nEasy.\n", "\n\nAt noon.", ("\n\nAt noon.", "\nEasy.\n", [], "stop")),
    ],
)
def test_markup_in_reasoning_field_is_parsed(reasoning, content, expected, field_name, dialect):
    body = repair_and_aggregate(
        [*make_text_chunks(reasoning, field_name), *make_text_chunks(content, chunk_size=1), make_chunk("stop")],
        dialect=dialect,
    )
    assert summarize_response(body) == expected
    assert body["choices"][0]["message"].keys() & {"reasoning", "reasoning_content"} == {field_name}


@pytest.mark.parametrize("dialect", [None, "hermes"])
def test_reasoning_opened_by_prompt_is_extracted(dialect):
    chunks = [*make_text_chunks("Easy.\n</think>\n\nAt noon."), make_chunk("stop")]
    assert summarize_response(repair_and_aggregate(chunks, dialect=dialect, in_reasoning=True))[:2] == (
        "At noon.",
        "Easy.",
    )
    parsed = [make_chunk(reasoning="Easy."), make_chunk("stop", content="At noon.")]
    assert summarize_response(repair_and_aggregate(parsed, dialect=dialect, in_reasoning=True))[:2] == (
        "At noon.",
        "Easy.",
    )


def test_reasoning_delta_does_not_truncate_unparsed_call():
    chunks = [
        *make_text_chunks(HERMES_CALL[:40]),
        make_chunk(reasoning="Hm."),
        *make_text_chunks(HERMES_CALL[40:]),
        make_chunk("stop"),
    ]
    assert summarize_response(repair_and_aggregate(chunks)) == ("", "Hm.", [TIDE_CALL], "tool_calls")


def test_unmatched_reasoning_end_tag_is_reported():
    body = repair_and_aggregate([*make_text_chunks("Easy.</think>At noon."), make_chunk("stop")])
    assert summarize_response(body)[0] == "Easy.</think>At noon."
    assert "in_reasoning" in body["tailrace"]["notices"][0]["message"]


@pytest.mark.parametrize("final_chunks", [[make_chunk("length")], []])
def test_truncated_unparsed_call_is_never_valid_json(final_chunks):
    chunks = [*make_text_chunks("<tool_call><function=save>\n<parameter=path>\na\n</parameter>\n"), *final_chunks]
    assert summarize_response(repair_and_aggregate(chunks))[2:] == ([("save", None)], "length")
    buffered = repair_and_aggregate(chunks, calls="whole")
    assert summarize_response(buffered)[2:] == ([], "length")
    assert "cut_call" in get_notice_kinds(buffered)
