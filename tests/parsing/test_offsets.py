"""The input ranges of events and markup."""

import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tailrace
from tailrace import Parser, Reply, Text
from tests import strategies
from tests.parser_helpers import CASE_FILES, TOOLS, load_cases

deterministic_settings = settings(
    derandomize=True, max_examples=20, deadline=None, suppress_health_check=list(HealthCheck)
)

CALL = '{"name": "tide", "arguments": {"port": "Wick"}}'
UNKNOWN_TOOL_CALL = '{"name": "other", "arguments": {}}'
KINDS = {"r": "reasoning", "t": "content", "c": "call", "d": "dropped"}


def parse_with_offsets(chunks, dialect, tools=TOOLS, *, end="stop", **options):
    parser = Parser(dialect, tools, offsets=True, **options)
    return parser, [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish(end)


def get_verified_stretches(chunks, dialect, tools=TOOLS, **options):
    """Return each stretch's kind and text, asserting that they cover every character once and match the reply."""
    text = "".join(chunks)
    parser, events = parse_with_offsets(chunks, dialect, tools, **options)
    assert [0, *(item.stop for item in parser.stretches)] == [*(item.start for item in parser.stretches), len(text)]
    stretches = [(item.kind, text[item.start : item.stop]) for item in parser.stretches]
    reply = Reply.from_events(events)
    assert reply == tailrace.parse(text, dialect, tools, **options)
    for kind, expected_text in (("content", reply.content), ("reasoning", reply.reasoning)):
        assert "".join(segment for item, segment in stretches if item == kind) == expected_text
    assert all(0 <= source.start <= source.stop <= len(text) for source in map(parser.stretch_of, events))
    return stretches


@pytest.mark.parametrize(
    ("dialect", "annotated_text", "options"),
    [
        ("hermes", f"<think>\n«r:Why.»\n</think>\n\n«t:So.»\n<tool_call>\n«c:{CALL}»\n</tool_call>", {}),
        ("hermes", "«t: \n»", {}),
        ("hermes", "«r:think»</think>«t:think>»", {"in_reasoning": True}),
        ("hermes", "<think>«r:<»</think>«t:>»", {}),
        ("hermes", f"<think></think>«t:<»<tool_call>«c:{CALL}»</tool_call>«t:<»", {}),
        ("hermes", f"«t:a »<tool_call>«c:{CALL}»</tool_call>«t:\n b\n»", {}),
        ("hermes", f"«t:Use <tool_call> so:» <tool_call>«c:{CALL}»</tool_call>", {}),
        ("hermes", f"«t:<tool_call>{UNKNOWN_TOOL_CALL}</tool_call>»<tool_call>«c:{CALL}»</tool_call>", {}),
        ("hermes", f"<think>«r:Try»<tool_call>«c:{CALL}»</tool_call></think>", {}),
        ("hermes", f"<think>«r:Try<tool_call>{CALL}</tool_call>»</think>«t:No»", {}),
        ("hermes", '<tool_call>«c:{"name": "tide", "arguments": {"port": "a</tool_call>b"}}»</tool_call>', {}),
        ("hermes", '<tool_call>«c:{"name": "tide", "arguments": {"port": "a</tool_»', {"end": "length"}),
        ("hermes", f"<tool_call>«c:{CALL}»</tool_", {"end": "length"}),
        ("hermes", '«t:<tool_call>{"name": "ti»', {"end": "length"}),
        ("hermes", '«d:<tool_call>{"name": "tide", "arguments": {»', {"end": "length", "calls": "whole"}),
        ("hermes", '<tool_call>«c:{"name": "tide", "arguments": {"port": »«d:@ }}»</tool_call>', {}),
        (
            "hermes",
            f"<tool_call>«c:{CALL}»</tool_call>«d:<tool_call>{CALL}»</tool_call>",
            {"parallel_tool_calls": False},
        ),
        (
            "qwen3-coder",
            "<tool_call>\n<function=«c:tide»>\n<parameter=«c:days»>\n«c:  a»\n</parameter>\n"
            "<parameter=«c:port»>\n«c:b\n</parameter>\nc»\n</parameter>\n</function>\n</tool_call>",
            {},
        ),
        ("gemma4", '<|tool_call>call:«c:tide{port:»<|"|>«c:Wick»<|"|>«c:}»<tool_call|>', {}),
        ("pythonic", '[«c:tide(port="Wick")»]', {}),
        (
            "harmony",
            "<|channel|>analysis<|message|>«r:final»<|end|><|start|>assistant<|channel|>final<|message|>«t:final»",
            {},
        ),
    ],
)
def test_each_character_has_expected_kind(dialect, annotated_text, options):
    """`annotated_text` gives the expected kinds inline, and its unannotated text is markup."""
    segments = re.findall(r"«(\w):([^»]*)»|([^«]+)", annotated_text)
    expected = [(KINDS.get(kind, "markup"), inside + outside) for kind, inside, outside in segments]
    text = "".join(segment for _, segment in expected)
    assert (
        get_verified_stretches([text], dialect, **options)
        == get_verified_stretches(text, dialect, **options)
        == expected
    )


@pytest.mark.parametrize("path", CASE_FILES, ids=lambda path: path.stem)
def test_stretches_cover_input_of_every_case(path):
    for case in load_cases(path):
        stretches = get_verified_stretches(
            [case["output"]], case["dialect"], case["tools"], end=case["end"], **case["options"]
        )
        assert "".join(text for _, text in stretches) == case["output"]


@pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)
@pytest.mark.sweep
@deterministic_settings
@given(data=st.data(), options=strategies.parser_options)
def test_stretches_are_independent_of_chunking(dialect, data, options):
    text = data.draw(strategies.generate_marker_noise(dialect))
    chunks = data.draw(strategies.generate_chunkings(text))
    assert get_verified_stretches(chunks, dialect, **options) == get_verified_stretches([text], dialect, **options)


def test_each_event_maps_to_source_range():
    chunks = ["So.\n<tool_call>", '{"name": "tide"', ', "arguments": {"port": "Wi', 'ck",}}', "</tool_call>"]
    parser, events = parse_with_offsets(chunks, "hermes")
    sources = [(type(event).__name__, parser.stretch_of(event)) for event in events]
    assert [(name, "".join(chunks)[source.start : source.stop]) for name, source in sources] == [
        ("Text", "So."),
        ("CallStart", '{"name": "tide"'),
        ("CallArguments", ""),
        ("CallArguments", ', "arguments": {"port": "Wi'),
        ("CallArguments", 'ck"'),
        ("CallArguments", ",}}"),
        ("Notice", ",}"),
        ("CallEnd", ""),
        ("Finish", ""),
    ]


def test_offsets_require_option_and_reject_unknown_events():
    with pytest.raises(RuntimeError, match="offsets=True"):
        Parser("hermes").stretches  # noqa: B018
    with pytest.raises(ValueError, match="did not return"):
        parse_with_offsets(["So."], "hermes")[0].stretch_of(Text("So."))
