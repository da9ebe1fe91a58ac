"""Construction, validation and copying of dialects."""

import pytest

import tailrace
from tailrace import Dialect, Envelope, Frame, Json, NestedTags, Span, Tags, get_dialect
from tests.parser_helpers import get_calls, parse_and_verify


def test_custom_dialect_parses_reply():
    frame = Frame("«{name}»", Tags("⟦{key}⟧", "⟦/⟧"), "«end»")
    dialect = Dialect("mine", frame, reasoning=Span("((", "))"))
    reply = parse_and_verify("((Why))So. «tide»⟦port⟧Wick⟦/⟧⟦days⟧3⟦/⟧«end»", dialect)
    assert (reply.reasoning, reply.content, get_calls(reply)) == ("Why", "So.", [("tide", {"port": "Wick", "days": 3})])


def test_with_reasoning_replaces_or_removes_markers():
    hermes = get_dialect("hermes")
    assert parse_and_verify("[R]Why[/R]So.", hermes.with_reasoning(Span("[R]", "[/R]"))).reasoning == "Why"
    assert (
        parse_and_verify("<think>Why</think>", hermes.with_reasoning(), in_reasoning=True).content
        == "<think>Why</think>"
    )
    assert parse_and_verify("<think>Why</think>", hermes).reasoning == "Why"


@pytest.mark.parametrize(
    ("dialect", "prompt", "is_open"),
    [
        ("hermes", "assistant\n<think>\n", True),
        ("hermes", "assistant\n<think>\n\n</think>\n\n", False),
        ("hermes", "user\nWhat is <think>?<|im_end|>\nassistant\n", False),
        ("gemma4", "<tool_response|><|channel>thought\n", True),
        ("hermes", "user\nHi<|im_end|>\nassistant\n<think>\nSo far I", True),
        ("hermes", "assistant\n<think>\nThe tag `</think>` is", True),
        ("hermes", "User: what is <think> for?\nAssistant:", False),
        ("deepseek-v3.1", "<｜User｜><think> what?<｜Assistant｜>", False),
        ("gemma4", "Give it some thought", False),
        ("hy3", "<think:6124c78e>", True),
        ("muse", "<|start|>assistant to=user<|message|>", False),
        ("llama3-json", "<think>", False),
    ],
)
def test_opens_reasoning_detects_open_span(dialect, prompt, is_open):
    assert get_dialect(dialect).opens_reasoning(prompt) is is_open


@pytest.mark.parametrize(
    ("dialect", "tokens"),
    [
        ("mistral", {"[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"}),
        ("gemma4", {"<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"}),
        ("deepseek-dsml", {"｜DSML｜", "<think>", "</think>"}),
        ("harmony", {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}),
        ("minimax-m3", {"]<]minimax[>[", "<mm:think>"}),
    ],
)
def test_special_tokens_include_markers(dialect, tokens):
    assert tokens <= set(get_dialect(dialect).special_tokens)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Frame("<call>", Json()), "has no {name}"),
        (lambda: Frame("<{name}>", "json"), "is not a body"),
        (lambda: Frame("", Envelope(), layout="array"), "unknown layout"),
        (lambda: Frame("<{name}>", Json(), "{any}"), "starts with a slot"),
        (lambda: Tags("<value>", "</value>"), "followed by {key}"),
        (lambda: Tags("<{key}>", ""), "needs a closer"),
        (lambda: Tags("<{key}>", "</>", " "), "padding"),
        (lambda: NestedTags("<{key}>", "</>"), "followed by {key}"),
        (lambda: Dialect("x", reasoning=[Span("<think>")]), "needs an opener and a closer"),
        (lambda: Dialect("x", ["<call>"]), "calls takes Frame"),
        (lambda: Dialect("x", answer=Span("{id}>")), "starts with a slot"),
    ],
)
def test_invalid_definition_raises_value_error(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_parser_rejects_invalid_dialect_type():
    with pytest.raises(TypeError, match="None"):
        tailrace.Parser(None)


@pytest.mark.parametrize(
    ("body", "value_tags", "name_prefix"),
    [
        (Json(), None, ""),
        (Envelope(id="id"), None, '{"id": "'),
        (Envelope(name=""), None, '{"'),
        (Tags("<{key}>", "</>"), Span("<{key}>", "</>"), ""),
        (NestedTags("<{key}>", "</{key}>"), Span("<{key}>", "</{key}>"), ""),
    ],
)
def test_body_types_expose_value_tags_and_name_prefix(body, value_tags, name_prefix):
    assert (body._value_tags, body._name_prefix) == (value_tags, name_prefix)
