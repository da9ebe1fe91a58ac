from datetime import datetime

import pytest

from tailrace.errors import TemplateError
from tailrace.templates.probes import PROBE_TOOLS, build_probe_messages
from tailrace.templates.template import ChatTemplate, render_formatted_messages
from tests.corpus import parametrize_corpus_files
from tests.corpus_templates import load_corpus_template, load_index_row

PLAIN_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
HISTORY = [
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Hm",
        "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": {"z": "é", "a": 1}}}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Done"},
]


def wrap_in_message_loop(body):
    return "{% for m in messages %}" + body + "|{% endfor %}"


def wrap_in_call_loop(body):
    return "{% for c in m.tool_calls %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (wrap_in_message_loop("{{ m.content + '.' }}"), "Hi.|.|Done.|"),
        (wrap_in_message_loop("{% for p in m.content %}{{ p.text }}{% endfor %}"), "Hi||Done|"),
        (wrap_in_message_loop("{{ m.content }}{{ m.thinking }}{{ m.name }}"), "Hi|Hm|Donef|"),
        (
            wrap_in_message_loop("{{ m.content }}" + wrap_in_call_loop("{{ c.function.arguments }}")),
            'Hi|{"z": "é", "a": 1}|Done|',
        ),
        (
            wrap_in_message_loop("{{ m.content }}" + wrap_in_call_loop("{{ c.function.arguments | tojson }}")),
            'Hi|{"z": "é", "a": 1}|Done|',
        ),
        (
            wrap_in_message_loop(
                "{% if m.content is none %}"
                + wrap_in_call_loop("{{ c.function.arguments.values() | join }}")
                + "{% else %}{{ m.content }}{% endif %}"
            ),
            "Hi|é1|Done|",
        ),
        (
            wrap_in_message_loop(
                "{{ m.content if m.content is string else m.content | map(attribute='thinking', default='') | join }}"
            ),
            "Hi|Hm|Done|",
        ),
    ],
    ids=["never null", "parts", "other names", "text arguments", "object arguments", "null content", "thinking part"],
)
def test_messages_are_converted_to_template_format(source, expected):
    assert (
        render_formatted_messages(ChatTemplate(source), HISTORY, PROBE_TOOLS, add_generation_prompt=False) == expected
    )


@pytest.mark.parametrize("listing", ["{{ tools | tojson }}", "{{ '' + functions }}", "{{ messages[0].tools }}"])
def test_tools_are_passed_where_template_reads_them(listing):
    text = render_formatted_messages(
        ChatTemplate(listing + PLAIN_TEMPLATE),
        build_probe_messages("system user"),
        PROBE_TOOLS,
        add_generation_prompt=True,
    )
    assert '"name": "look_up"' in text


def test_a_template_that_always_loops_over_tools_gets_an_empty_list():
    template = ChatTemplate("{% for tool in tools %}{% endfor %}" + PLAIN_TEMPLATE)
    assert render_formatted_messages(template, HISTORY[:1], add_generation_prompt=True) == "[user]Hi"


@pytest.mark.parametrize(
    ("source", "cause"),
    [("Hello", "does not render the user message"), ("{{ raise_exception('no') }}", "refused"), ("{%", "compile")],
)
def test_capability_detection_fails_for_unusable_template(source, cause):
    with pytest.raises(TemplateError, match=cause):
        _ = ChatTemplate(source).capabilities


@pytest.mark.parametrize("path", parametrize_corpus_files("templates/*.jinja"))
def test_capabilities_match_corpus_notes(path):
    capabilities, row = load_corpus_template(path.stem).capabilities, load_index_row(path.stem)
    assert capabilities.calls == (row["dialect"] != "none" and "ignores message.tool_calls" not in row["notes"])
    if "raises on two calls" in row["notes"] or "first call only" in row["notes"]:
        assert not capabilities.parallel_calls
    if "drops prose" in row["notes"]:
        assert not capabilities.text_beside_calls


@pytest.mark.parametrize("path", parametrize_corpus_files("templates/*.jinja"))
@pytest.mark.parametrize("script", ["system user text user", "user call result"])
def test_the_sandbox_renders_as_transformers_does(path, script):
    compile_reference = pytest.importorskip("transformers.utils.chat_template_utils")._compile_jinja_template
    template = load_corpus_template(path.stem)

    class ReferenceTemplate(ChatTemplate):
        def render(self, messages, tools, **variables):
            tokens = {"bos_token": template.bos_token, "eos_token": template.eos_token}
            compiled = compile_reference(template.source)
            return compiled.render(messages=messages, tools=tools, documents=None, **tokens, **variables)

    messages = build_probe_messages(
        script if template.capabilities.results and template.capabilities.system else "user text user"
    )
    clock = {"strftime_now": datetime(2026, 1, 1).strftime}
    actual, expected = (
        template.capabilities.message_format.render(candidate, messages, PROBE_TOOLS, True, clock)
        for candidate in (template, ReferenceTemplate(""))
    )
    assert actual == expected
