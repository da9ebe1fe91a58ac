"""Every body type has a parser, a writer, a grammar and inference. A new type fails here until it has all four."""

import json
from typing import get_args

import pytest

from tailrace import Call, Dialect, Envelope, Frame, Gemma, Json, NestedTags, Python, Span, Tags, learn, parse
from tailrace.dialect_detection.body_inference import FINDERS_BY_BODY_TYPE
from tailrace.dialects.writer import write_calls
from tailrace.parsing.dialect import Body
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.spec import OutputSpec
from tailrace.templates.template import ChatTemplate

# For each type: a body, and the text of a call to `tide` inside the wrapper.
SAMPLES = {
    Json: (Json(), '<name>tide</name>{"port": "Wick"}'),
    Python: (Python(), '<name>tide</name>(port="Wick")'),
    Gemma: (Gemma("<q>"), "<name>tide</name>{port:<q>Wick<q>}"),
    Envelope: (Envelope(), '{"name": "tide", "arguments": {"port": "Wick"}}'),
    Tags: (Tags("<arg={key}>", "</arg>"), "<name>tide</name><arg=port>Wick</arg>"),
    NestedTags: (NestedTags("<{key}>", "</{key}>"), "<name>tide</name><port>Wick</port>"),
}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
CALL = Call("tide", '{"port": "Wick"}')

pytestmark = pytest.mark.parametrize("kind", get_args(Body))


def build_sample(kind):
    body, text = SAMPLES[kind]
    head = "" if kind is Envelope else "<name>{name}</name>"
    return Dialect("sample", [Frame(head, body, wrapper=Span("<act>", "</act>"))]), f"<act>{text}</act>"


def test_body_is_parsed(kind):
    dialect, text = build_sample(kind)
    reply = parse(text, dialect, [{"name": "tide", "parameters": SCHEMA}])
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [("tide", {"port": "Wick"})]
    assert not reply.notices


def test_body_is_serialized(kind):
    dialect, text = build_sample(kind)
    assert write_calls(dialect, [CALL]) == text


@pytest.mark.parametrize("notation", ["lark", "gbnf"])
def test_body_grammar_names_the_argument(kind, notation):
    grammar = compile_grammar(build_sample(kind)[0], OutputSpec({"tide": SCHEMA}, must_call=True), notation, {})
    assert "port" in grammar.text
    assert grammar.unenforced_keywords == ()


def test_body_is_inferred_from_template(kind, monkeypatch):
    dialect, render = build_sample(kind)[0], ChatTemplate.render
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ write(c.function) }}{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )

    def write(function):
        arguments = function["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return write_calls(dialect, [Call(function["name"], text)])

    monkeypatch.setattr(ChatTemplate, "render", lambda *args, **variables: render(*args, write=write, **variables))
    assert kind in FINDERS_BY_BODY_TYPE
    assert learn(source).calls[0].body == dialect.calls[0].body
