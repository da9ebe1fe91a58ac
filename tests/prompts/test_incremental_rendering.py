"""A rendering that resumes from loop checkpoints equals a full rendering by the unoptimized template."""

import random
from copy import copy
from itertools import count

import pytest

from tailrace.dialects.registry import get_dialect
from tailrace.prompts.conversation import Conversation, ReasoningSettings
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates import loop_analysis
from tailrace.templates.resource_limits import RenderBudget
from tailrace.templates.template import ChatTemplate
from tests.corpus import needs_corpus, parametrize_corpus_files
from tests.corpus_templates import load_corpus_template
from tests.prompts.samples import (
    make_assistant_message,
    make_call,
    make_system_message,
    make_tool,
    make_tool_result,
    make_user_message,
)
from tests.prompts.test_every_template import get_renderer

TOOLS = (make_tool(), make_tool("time"))
TEXT_FRAGMENTS = ["", "", " é🌊 ", "<tool_call>", "</think>", "/no_think", "STOP", "<tool_", "call>"]
ROLE_AT = "(messages[i] or {}).role"


def build_loop(body, before="", after="", items="messages"):
    calls = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}"
    turn = "<{{ m.role }}>{{ m.content }}" + calls + body
    return "{% set ns = namespace(n=0) %}" + before + "{% for m in " + items + " %}" + turn + "{% endfor %}" + after


def build_scan(condition):
    return (
        "{% set scan = namespace(found=false) %}{% for i in range(loop.index, messages | length) %}"
        "{% if not scan.found %}{% set scan.found = " + condition + " %}{% endif %}{% endfor %}{{ scan.found }}"
    )


RESUMABLE_TEMPLATES = {
    "plain": build_loop(""),
    "counter": build_loop("{% set ns.n = ns.n + 1 %}{{ ns.n }}", after="{{ ns.n }}"),
    "adjacent items": build_loop("{{ loop.last }}{{ (loop.previtem or m).role }}{{ (loop.nextitem or m).role }}"),
    "adjacent indices": build_loop("{% set i = loop.index %}{{ " + ROLE_AT + " }}"),
    "bounded scan": build_loop(build_scan("messages[i].role != 'tool'")),
    "slice": build_loop("{{ loop.index }}", items="messages[0:]"),
    "accumulator": build_loop("{% set ns.n = ns.n ~ '<tool_call>' ~ m.content %}", after="{{ ns.n }}"),
    "macro": build_loop("{{ f(m) }}", "{% macro f(x) %}{% set ns.n = ns.n + 1 %}{{ ns.n }}{{ x.role }}{% endmacro %}"),
}
OTHER_TEMPLATES = {
    "length": build_loop("{{ messages | length > 14 }}"),
    "length variable": build_loop("{{ total > 14 }}", "{% set total = messages | length %}"),
    "reverse index": build_loop("{{ loop.revindex < 6 }}"),
    "loop alias": build_loop("{% set outer = loop %}{{ outer.length }}"),
    "last message": build_loop("{{ messages[-1].content }}"),
    "distant index": build_loop("{% set i = loop.index + 5 %}{{ " + ROLE_AT + " }}"),
    "unbounded scan": build_loop(build_scan("'STOP' in messages[i].content")),
    "counting scan": build_loop("{% for i in range(messages | length) %}.{% endfor %}"),
    "later slice": build_loop("{{ messages[loop.index:] | selectattr('role', 'eq', 'user') | list | length }}"),
    "macro closure": build_loop("{{ f() }}", "{% macro f() %}{{ messages | length }}{% endmacro %}"),
    "macro alias": build_loop("{{ g() }}", "{% macro f() %}{{ messages | length }}{% endmacro %}{% set g = f %}"),
    "content flag": build_loop(
        "{{ ns.n }}",
        "{% for m in messages %}{% if 'STOP' in m.content %}{% set ns.n = loop.index %}{% endif %}{% endfor %}",
    ),
    "mutable list": build_loop("{% set _ = seen.append(m.role) %}", "{% set seen = [] %}", "{{ seen }}"),
    "list in namespace": build_loop("{% set ns.n = [m.role, ns.n | string | length] %}", after="{{ ns.n }}"),
    "nested namespace": build_loop("{% set x = xs[0] %}{% set x.n = x.n + 1 %}", "{% set xs = [ns] %}", "{{ ns.n }}"),
    "cycler": build_loop("{{ parity.next() }}", "{% set parity = cycler('a', 'b', 'c') %}"),
    "filtered": build_loop("{% set ns.n = ns.n + 1 %}", items="messages if ns.n < 11 or m.role == 'user'"),
    "break": build_loop("{% if loop.index > 12 %}{% break %}{% endif %}"),
    "reversed": build_loop("", items="messages[::-1]"),
    "generation prompt": build_loop("{{ add_generation_prompt }}{{ enable_thinking }}{{ tools | tojson }}"),
    "flag with else": build_loop("{% for x in 'abc' %}{% if ns.n %}{{ x }}{% else %}-{% endif %}{% endfor %}"),
    "flag on loop target": build_loop("{% for x in messages[:6] %}{% if x.tool_calls %}!{% endif %}{% endfor %}"),
}


def iter_turns(rng, turn_count):
    """Yield the messages of each request in a growing conversation. The client sometimes edits an earlier message."""
    numbers = count()

    def generate_text():
        return f"{rng.choice(TEXT_FRAGMENTS)}text{next(numbers)}{rng.choice(TEXT_FRAGMENTS)}"

    messages = [*[make_system_message("S")] * rng.randint(0, 1), make_user_message(generate_text())]
    first_user_index = len(messages) - 1
    for _ in range(turn_count):
        calls = [make_call(f"call_{next(numbers)}", generate_text()) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
        content = generate_text() if not calls or rng.random() < 0.5 else ""
        messages.append(make_assistant_message(content, *calls, reasoning=rng.choice(["", generate_text()])))
        messages += [make_tool_result(call.id, generate_text()) for call in calls]
        if not calls or rng.random() < 0.15:
            messages.append(rng.choice([make_user_message, make_user_message, make_system_message])(generate_text()))
        if rng.random() < 0.05:
            messages[first_user_index] = make_user_message(generate_text())
        yield tuple(messages)


def assert_matches_full_rendering(renderer, monkeypatch, conversation_count):
    reference = copy(renderer)
    reference.template = copy(renderer.template)  # a copy omits the compiled template
    with monkeypatch.context() as patch:
        patch.setattr(loop_analysis, "insert_early_exits", lambda tree: None)
        patch.setattr(loop_analysis, "insert_checkpoint_hooks", lambda tree: None)
        reference.render(Conversation((make_user_message("Q"),)))
    for seed in range(conversation_count):
        rng = random.Random(seed)
        tools, is_thinking = () if seed % 4 == 3 else TOOLS, seed % 2 == 0
        for messages in iter_turns(rng, 10):
            is_thinking ^= rng.random() < 0.1
            conversation = Conversation(messages, tools, ReasoningSettings(is_thinking))
            assert renderer.render_escaped(conversation) == reference.render_escaped(conversation)


def create_renderer(source):
    return PromptRenderer(ChatTemplate(source), get_dialect("hermes"), None)


def make_tool_loop(step_count):
    steps = (
        (make_assistant_message("", make_call(f"c{n}", "Rome"), reasoning="Hm."), make_tool_result(f"c{n}", "Sun"))
        for n in range(step_count)
    )
    return Conversation((make_user_message("Q"), *(message for step in steps for message in step)), TOOLS)


@pytest.fixture
def count_values(monkeypatch):
    """Return a function that renders a tool loop, and counts the calls of a `RenderBudget` method."""

    def count_calls(renderer, step_count, salt="", method="charge_value"):
        calls, original = count(), getattr(RenderBudget, method)
        with monkeypatch.context() as patch:
            patch.setattr(RenderBudget, method, lambda *arguments: (next(calls), original(*arguments))[1])
            renderer.render(make_tool_loop(step_count), None, salt)
        return next(calls)

    return count_calls


@pytest.mark.parametrize("name", [*RESUMABLE_TEMPLATES, *OTHER_TEMPLATES])
def test_incremental_rendering_matches_full_rendering(name, monkeypatch):
    assert_matches_full_rendering(create_renderer((RESUMABLE_TEMPLATES | OTHER_TEMPLATES)[name]), monkeypatch, 4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "path", ["deepseek_v32", "deepseek_v4", *parametrize_corpus_files("templates/*.jinja", sample_step=3)]
)
def test_real_template_matches_full_rendering(path, monkeypatch):
    assert_matches_full_rendering(get_renderer(path), monkeypatch, 4)


@pytest.mark.parametrize("name", RESUMABLE_TEMPLATES)
def test_next_turn_skips_earlier_iterations(name, count_values):
    renderer = create_renderer(RESUMABLE_TEMPLATES[name])
    assert count_values(renderer, 40) > 5 * count_values(renderer, 41)


def test_checkpoints_are_not_shared_between_salts(count_values):
    renderer = create_renderer(RESUMABLE_TEMPLATES["plain"])
    assert count_values(renderer, 40, "one") < count_values(renderer, 41, "another")


@needs_corpus
def test_gemma_4_takes_linear_time(count_values):
    renderer = PromptRenderer(load_corpus_template("google-gemma-4-31B-it"), get_dialect("hermes"), None)
    short, long = (count_values(renderer, steps, str(steps), "charge_step") for steps in (50, 200))
    assert long < 4.2 * short
