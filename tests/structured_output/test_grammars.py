"""A grammar accepts only output that satisfies its spec, and accepts what chat templates render."""

import json

import jsonschema
import pytest

import tailrace
from tailrace.dialects.writer import write_reply
from tailrace.parsing.dialect import NestedTags, Tags
from tailrace.structured_output.grammar_builder import get_first_tag, get_writable_variants
from tailrace.structured_output.spec import OutputSpec
from tests.corpus import CORPUS, needs_corpus
from tests.parser_helpers import load_cases
from tests.structured_output.byte_vocabulary import compile_for_vocabulary

SCHEMAS = {
    "tide": {
        "type": "object",
        "properties": {
            "port": {"type": "string", "minLength": 2, "maxLength": 9},
            "days": {"type": "integer", "minimum": 1, "maximum": 14},
            "unit": {"enum": ["m", "ft", 7]},
        },
        "required": ["port", "days"],
        "additionalProperties": False,
    },
    "tide_log": {
        "properties": {
            "code": {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
            "note": {"type": ["string", "null"]},
            "boats": {"type": "array", "items": {"$ref": "#/$defs/Boat"}, "minItems": 1, "maxItems": 2},
        },
        "required": ["boats"],
        "$defs": {
            "Boat": {
                "type": "object",
                "properties": {
                    "metres": {"type": "number"},
                    "sails": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
                },
                "required": ["metres"],
            }
        },
    },
    "jobs": {"type": "object", "properties": {}},
}
TOOLS = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
ANSWER = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}

every_dialect = pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)
both_vocabularies = pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])


def get_free_text_terminators(dialect):
    markers = [dialect.message_start, *(span.closer for span in dialect.reasoning)]
    markers += [dialect.answer.closer] if dialect.answer else []
    for frame in dialect.calls:
        markers += [frame.wrapper.opener if frame.wrapper else frame.head, getattr(frame.body, "quote", "")]
    texts = [get_first_tag(text) for marker in markers for text in get_writable_variants(marker)]
    for body in (frame.body for frame in dialect.calls if isinstance(frame.body, Tags | NestedTags)):
        end_tag = getattr(body, "padding", "") + get_writable_variants(body.closer)[0]
        texts += [end_tag.replace("{key}", key) for key in ("port", "note", "code")]
    return [text for text in texts if text]


def sample_replies(dialect, spec, has_tokens, count=4):
    vocabulary, grammar, unenforced = compile_for_vocabulary(dialect, spec, has_tokens)
    assert not unenforced
    for seed in range(count):
        text = vocabulary.sample_text(grammar, seed, markers=get_free_text_terminators(dialect))
        reply = tailrace.parse(text, dialect, TOOLS if spec.tools else [], in_reasoning=spec.reasoning == "open")
        for call in reply.calls:
            assert call.status == "complete", repr(text)
            jsonschema.validate(json.loads(call.arguments), spec.tools[call.name])
        yield text, reply


@every_dialect
@both_vocabularies
def test_forced_reply_contains_only_valid_complete_calls(dialect, has_tokens):
    for text, reply in sample_replies(dialect, OutputSpec(SCHEMAS, must_call=True, reasoning="allowed"), has_tokens):
        assert (bool(reply.calls), reply.content.strip()) == (True, ""), repr(text)


@every_dialect
def test_single_named_call_follows_open_reasoning(dialect):
    spec = OutputSpec({"tide": SCHEMAS["tide"]}, True, True, reasoning="open" if dialect.reasoning else "none")
    for text, reply in sample_replies(dialect, spec, True, count=2):
        assert [call.name for call in reply.calls] == ["tide"], repr(text)


@every_dialect
# The forced-call test above also covers a vocabulary that has no tokens for the markers.
@pytest.mark.parametrize(
    "has_tokens", [True, pytest.param(False, marks=pytest.mark.exhaustive)], ids=["tokens", "text"]
)
def test_strict_mode_allows_free_text_and_constrains_calls(dialect, has_tokens):
    spec = OutputSpec(SCHEMAS, reasoning="allowed")
    assert list(sample_replies(dialect, spec, has_tokens))
    vocabulary, grammar, _ = compile_for_vocabulary(dialect, spec, has_tokens)
    content = 'Use `a < b`, {"k": [1]} or import functools.\n\nDone ✓'
    valid, invalid = ([tailrace.Call("tide", f'{{"days": {days}, "port": "Wick"}}')] for days in (3, 15))
    assert vocabulary.find_rejected_suffix(grammar, write_reply(dialect, content=content)) is None
    text = write_reply(dialect, reasoning="Why." * bool(dialect.reasoning), calls=valid * 2)
    text = text.replace("'Wick'", '"Wick"')  # a constrained string is always JSON, also in a Python dict
    assert vocabulary.find_rejected_suffix(grammar, text) is None
    assert vocabulary.find_rejected_suffix(grammar, write_reply(dialect, calls=invalid)).startswith("5")


@every_dialect
@pytest.mark.parametrize("tools", [{}, SCHEMAS], ids=["alone", "beside tools"])
def test_json_answer_is_content_after_open_reasoning(dialect, tools):
    spec = OutputSpec(tools, answer_schema=ANSWER, reasoning="open" if dialect.reasoning else "none")
    for text, reply in sample_replies(dialect, spec, True, count=3):
        assert reply.calls or json.loads(reply.content) in ({"ok": True}, {"ok": False}), repr(text)
    vocabulary, grammar, _ = compile_for_vocabulary(dialect, OutputSpec(tools, answer_schema=ANSWER))
    assert vocabulary.find_rejected_suffix(grammar, write_reply(dialect, content='{"ok": true}')) is None


def test_whitespace_is_bounded():
    vocabulary, grammar, _ = compile_for_vocabulary(tailrace.get_dialect("hermes"), OutputSpec(SCHEMAS, must_call=True))
    call = '<tool_call>{"name": "tide", "arguments": {"port": "Wick", "days": 3}}</tool_call>'
    for offset in (0, call.index("{"), call.index('"days"'), call.index("}"), len(call)):
        assert vocabulary.find_rejected_suffix(grammar, call[:offset] + " " * 200 + call[offset:]).startswith(" ")


@needs_corpus
@both_vocabularies
@pytest.mark.sweep
def test_template_renderings_are_accepted(has_tokens):
    rejected = {}
    for case in load_cases(CORPUS / "cases" / "rendered.jsonl"):
        tools = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in case["tools"]}
        spec = OutputSpec(tools, reasoning="open" if case["options"].get("in_reasoning") else "allowed")
        vocabulary, grammar, _ = compile_for_vocabulary(tailrace.get_dialect(case["dialect"]), spec, has_tokens)
        if (rest := vocabulary.find_rejected_suffix(grammar, case["output"])) is not None:
            rejected[case["id"]] = rest[:60]
    assert not rejected, "\n".join(f"{name} {rest!r}" for name, rest in rejected.items())
