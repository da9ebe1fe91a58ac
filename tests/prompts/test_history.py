import json
import re

import pytest

from tailrace.errors import TemplateError
from tailrace.parsing.events import Notice
from tailrace.prompts.conversation import HistoryToolCall
from tests.prompts.samples import (
    build_template_source,
    make_assistant_message,
    make_call,
    make_system_message,
    make_tool,
    make_tool_result,
    make_user_message,
    reject_if,
    render_prompt,
)

ROME, OSLO = make_call("a", "Rome"), make_call("b", "Oslo")
TOOL_LOOP = (make_user_message("Q"), make_assistant_message("", ROME), make_tool_result("a", "Sun"))
ALTERNATING = build_template_source(
    check=reject_if(
        "m.role == 'system' and not loop.first"
        " or m.role == 'user' and loop.previtem and loop.previtem.role in ['user', 'tool']"
        " or m.role == 'assistant' and (loop.first or loop.previtem.role in ['system', 'assistant'])"
        " or m.role == 'assistant' and not (m.content or m.tool_calls)"
    )
)


def test_supported_history_is_unchanged():
    prompt = render_prompt(
        build_template_source(),
        make_system_message("S"),
        *TOOL_LOOP,
        make_system_message("Late"),
        make_user_message("A"),
        make_user_message("B"),
        tools=(make_tool(),),
    )
    assert prompt.text == (
        '<tool>weather<system>S<user>Q<assistant>(a {"city": "Rome"})<tool a>Sun<system>Late<user>A<user>B'
    )
    assert prompt.notices == []


@pytest.mark.parametrize("arguments", ['{"city": "Ro', "[1]", "null", '{"a": NaN}', '{"a":' * 999 + "1" + "}" * 999])
def test_invalid_arguments_become_empty_with_notice(arguments):
    prompt = render_prompt(
        build_template_source(),
        make_user_message("Q"),
        make_assistant_message("", HistoryToolCall("a", "unoffered", arguments)),
        make_tool_result("a", "Error"),
    )
    assert prompt.text == "<user>Q<assistant>(a {})<tool a>Error"
    assert prompt.notices == [Notice("history_arguments_dropped", arguments)]


@pytest.mark.parametrize(("arguments", "expected"), [("", "{}"), (json.dumps('{"b": 1, "a": 2}'), '{"b": 1, "a": 2}')])
def test_blank_and_double_encoded_arguments_are_decoded(arguments, expected):
    prompt = render_prompt(
        build_template_source(),
        make_user_message("Q"),
        make_assistant_message("", HistoryToolCall("a", "weather", arguments)),
        make_tool_result("a", "R"),
    )
    assert prompt.text == f"<user>Q<assistant>(a {expected})<tool a>R"
    assert [notice.raw for notice in prompt.notices] == (["arguments_decoded"] if arguments else [])


def test_text_arguments_keep_original_formatting():
    template = build_template_source(calls="{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}")
    assert (
        '{"b":1.50,"a":2}'
        in render_prompt(
            template, make_user_message("Q"), make_assistant_message("", HistoryToolCall("a", "f", '{"b":1.50,"a":2}'))
        ).text
    )


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([make_tool_result("b", "Snow"), make_tool_result("a", "Sun")], "<tool a>Sun<tool b>Snow"),
        ([make_tool_result("x", "Sun"), make_tool_result("", "Snow")], "<tool a>Sun<tool b>Snow"),
        (
            [make_tool_result("b", "Snow"), make_user_message("Go")],
            "<tool a>This call was not run.<tool b>Snow<user>Go",
        ),
        (
            [make_tool_result("a", "Sun"), make_system_message("S"), make_tool_result("b", "Snow")],
            "<tool a>Sun<tool b>Snow<system>S",
        ),
        (
            [make_tool_result("a", "1"), make_tool_result("b", "2"), make_tool_result("c", "3")],
            "<tool a>1<tool b>2<user>Tool result:\n3",
        ),
    ],
    ids=["out of order", "wrong ids", "one missing", "interrupted", "one too many"],
)
def test_each_call_is_followed_by_its_result(after, expected):
    assert render_prompt(
        build_template_source(), make_user_message("Q"), make_assistant_message("", ROME, OSLO), *after
    ).text.endswith('"Oslo"})' + expected)


def test_calls_in_separate_messages_are_merged():
    separate = render_prompt(
        build_template_source(),
        make_user_message("Q"),
        make_assistant_message("", ROME),
        make_assistant_message("", OSLO),
        make_tool_result("a", "1"),
        make_tool_result("b", "2"),
    )
    assert (
        separate.text
        == render_prompt(
            build_template_source(),
            make_user_message("Q"),
            make_assistant_message("", ROME, OSLO),
            make_tool_result("a", "1"),
            make_tool_result("b", "2"),
        ).text
    )


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([make_user_message("A"), make_user_message("B")], "<user>A\n\nB"),
        ([make_system_message("S"), make_system_message("T"), make_user_message("A")], "<system>S\n\nT<user>A"),
        (
            [make_user_message("A"), make_assistant_message("B"), make_system_message("Late"), make_user_message("C")],
            "<user>A<assistant>B<user>Late\n\nC",
        ),
        (
            [*TOOL_LOOP, make_user_message("B")],
            '<user>Q<assistant>(a {"city": "Rome"})<tool a>Sun<assistant>OK.<user>B',
        ),
        ([make_assistant_message("Hi"), make_user_message("A")], "<user>Continue.<assistant>Hi<user>A"),
        ([make_user_message("A"), make_assistant_message(), make_user_message("B")], "<user>A<assistant>OK.<user>B"),
    ],
)
def test_roles_alternate_if_template_requires_it(messages, expected):
    assert render_prompt(ALTERNATING, *messages).text == expected


def test_a_late_system_message_is_not_hoisted():
    hoist = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    template = build_template_source(before=hoist, text="{{ m.content if m.role != 'system' }}")
    assert (
        render_prompt(template, make_user_message("A"), make_assistant_message("B"), make_system_message("Late")).text
        == "<user>A<assistant>B<user>Late"
    )


def test_a_late_system_message_does_not_repeat_the_tools():
    template = build_template_source(tools="", check="{{ tools[0].function.name if tools and m.role == 'system' }}")
    text = render_prompt(
        template, make_system_message("S"), make_user_message("A"), make_system_message("Late"), tools=(make_tool(),)
    ).text
    assert text == "weather<system>S<user>A<user>Late"


def test_parallel_calls_are_split_if_unsupported():
    template = build_template_source(check=reject_if("m.tool_calls | length > 1"))
    text = render_prompt(
        template,
        make_user_message("Q"),
        make_assistant_message("Both.", ROME, OSLO),
        make_tool_result("a", "1"),
        make_tool_result("b", "2"),
    ).text
    assert text == '<user>Q<assistant>Both.(a {"city": "Rome"})<tool a>1<assistant>(b {"city": "Oslo"})<tool b>2'


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({}, '<assistant>Looking.<assistant>(a {"city": "Rome"})'),
        ({"check": "{{ m.reasoning }}"}, 'Looking.<assistant>(a {"city": "Rome"})'),
        (
            {"calls": "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"},
            '<assistant>Looking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>',
        ),
    ],
    ids=["a turn of its own", "as reasoning", "with the calls written out"],
)
def test_text_beside_calls_is_preserved(parts, expected):
    template = build_template_source(text="{{ m.content if not m.tool_calls }}", **parts)
    assert (
        render_prompt(
            template, make_user_message("Q"), make_assistant_message("Looking.", ROME), make_tool_result("a", "1")
        ).text
        == f"<user>Q{expected}<tool a>1"
    )


def test_tools_are_rendered_as_text_if_unsupported():
    template = build_template_source(tools="", calls="", check=reject_if("m.role == 'tool'"))
    instructions, history = render_prompt(
        template, make_system_message("S"), *TOOL_LOOP, tools=(make_tool(),)
    ).text.split("<user>", 1)
    assert instructions.startswith("<system>S\n\n")
    assert json.dumps(make_tool()["function"]) in instructions
    assert "<tool_call>" in instructions
    assert history == (
        'Q<assistant><tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
        "<user>Tool result:\nSun"
    )


def test_calls_are_preserved_if_template_needs_tools_to_render_them():
    template = build_template_source(calls="{% if tools and m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}")
    assert '{"city": "Rome"}' in render_prompt(template, *TOOL_LOOP).text


def test_unsupported_schema_is_simplified():
    listing = "{% for t in tools or [] %}{{ t.function.name }}{% for p in t.function.parameters.properties.values() %}"
    template = build_template_source(tools=listing + "{{ ':' + p.type + p.description }}{% endfor %}{% endfor %}")
    unsupported_tool = make_tool(parameters={"properties": {"a": {"type": ["null", "integer"]}, "b": True}})
    assert (
        render_prompt(template, make_user_message("Q"), tools=(unsupported_tool,)).text
        == "weather:integer:string<user>Q"
    )


def test_tools_are_described_if_template_omits_one():
    template = build_template_source(tools="{{ tools[0].function.name if tools }}")
    assert (
        '"name": "second"'
        in render_prompt(template, make_user_message("Q"), tools=(make_tool(), make_tool("second"))).text
    )


def extract_call_ids(prompt):
    return re.findall(r"\((\S+) ", prompt.text), re.findall(r"<tool (\S+?)>", prompt.text)


def test_call_ids_are_normalized_to_nine_characters_deterministically():
    history = [
        make_user_message("Q"),
        make_assistant_message("", make_call("toolu_01", "A"), make_call("aB3dE6gH0", "B")),
        make_tool_result("toolu_01", "1"),
    ]
    calls, results = extract_call_ids(render_prompt(build_template_source(), *history, dialect="mistral"))
    assert re.fullmatch("[a-zA-Z0-9]{9}", calls[0])
    assert calls[1] == "aB3dE6gH0"
    assert (
        results
        == calls
        == extract_call_ids(
            render_prompt(build_template_source(), *history, make_user_message("More"), dialect="mistral")
        )[0]
    )


def test_kimi_ids_are_rebuilt():
    prompt = render_prompt(
        build_template_source(),
        *TOOL_LOOP,
        make_assistant_message("", make_call("x", "Oslo", "time")),
        make_tool_result("x", "9"),
        dialect="kimi-k2",
    )
    assert extract_call_ids(prompt) == (["functions.weather:0", "functions.time:1"],) * 2


def test_a_reused_id_is_made_unique():
    calls, results = extract_call_ids(render_prompt(build_template_source(), *TOOL_LOOP, *TOOL_LOOP))
    assert calls == results
    assert len(set(calls)) == 2


@pytest.mark.parametrize("rest", [[], ["Be brief."]])
def test_the_billing_line_is_dropped(rest):
    billed = make_system_message("\n\n".join(["x-anthropic-billing-header: cch=1a2b;", *rest]))
    assert (
        render_prompt(build_template_source(), billed, make_user_message("Q")).text
        == render_prompt(build_template_source(), *map(make_system_message, rest), make_user_message("Q")).text
    )


def test_template_error_message_is_propagated():
    with pytest.raises(TemplateError, match="not allowed"):
        render_prompt(
            build_template_source(check=reject_if("m.content == 'Bad'")), make_user_message("Bad"), tools=(make_tool(),)
        )
