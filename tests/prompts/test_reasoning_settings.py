"""Adaptive and preserved reasoning reach the template from each API, under the variable name that it reads."""

import httpx2
import pytest

from tailrace.prompts.conversation import ReasoningSettings
from tailrace.testing import ScriptedEngine, serve
from tests.prompts.samples import (
    build_template_source,
    make_assistant_message,
    make_call,
    make_system_message,
    make_tool,
    make_tool_result,
    make_user_message,
    render_prompt,
)

FIND_LAST_USER = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)
MODE_PROMPT = "<{{ thinking_mode if thinking_mode in ['enabled', 'adaptive'] else 'disabled' }}>"
HISTORY = make_user_message("Q"), make_assistant_message("A", reasoning="Hm."), make_user_message("R")
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def build_reasoning_template(preserve_condition="false", **fragments):
    check = "{{ m.reasoning if loop.index0 > ns.last or (" + preserve_condition + ") }}"
    return build_template_source(before=FIND_LAST_USER, check=check, **fragments)


@pytest.fixture(scope="module")
def request_prompt():
    engine = ScriptedEngine(*["Done."] * 100)
    template = build_reasoning_template("clear_thinking is false", after=MODE_PROMPT)
    turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A"}]}
    messages = [{"role": "user", "content": "Q"}, turn, {"role": "user", "content": "R"}]
    reasoning_item = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    items = [messages[0], reasoning_item, {"role": "assistant", "content": "A"}, messages[2]]
    with serve(engine, "hermes", chat_template=template) as url:

        def send_request(route, fields):
            history = {"input": items} if route == RESPONSES else {"messages": messages}
            response = httpx2.post(url.anthropic + route, json={**history, **fields}, timeout=60)
            assert response.status_code == 200, response.text
            return engine.prompts[-1]

        yield send_request


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
@pytest.mark.parametrize(
    ("fields", "expected_mode"),
    [
        ({"thinking": {"type": "adaptive"}}, "<adaptive>"),
        ({"thinking": {"type": "enabled"}}, "<enabled>"),
        ({"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"enable_thinking": True}}, "<enabled>"),
        ({"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"enable_thinking": False}}, "<disabled>"),
    ],
)
def test_thinking_type_selects_mode(request_prompt, route, fields, expected_mode):
    assert request_prompt(route, fields).endswith(expected_mode)


def test_adaptive_enables_reasoning_without_adaptive_mode():
    template = build_template_source(after="{{ '<on>' if enable_thinking }}")
    assert render_prompt(template, *HISTORY, thinking=ReasoningSettings(True, is_adaptive=True)).text.endswith("<on>")


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize(
    ("fields", "is_preserved"),
    [
        ({}, False),
        ({"preserve_thinking": True}, True),
        ({"clear_thinking": False}, True),
        ({"chat_template_kwargs": {"preserve_thinking": True}}, True),
        ({"preserve_thinking": True, "chat_template_kwargs": {"preserve_thinking": False}}, False),
    ],
)
def test_preserve_field_applies_on_every_api(request_prompt, route, fields, is_preserved):
    assert ("Hm." in request_prompt(route, fields)) == is_preserved


@pytest.mark.parametrize("thinking", [{"clear_thinking": False}, {"keep": "all"}])
def test_vendor_thinking_options_preserve_reasoning(request_prompt, thinking):
    assert "Hm." in request_prompt(CHAT, {"thinking": thinking})


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize(
    "condition", ["preserve_thinking", "not clear_thinking", "not drop_thinking", "not truncate_history_thinking"]
)
def test_preserve_sets_template_variable(condition, preserve):
    prompt = render_prompt(build_reasoning_template(condition), *HISTORY, thinking=ReasoningSettings(preserve=preserve))
    assert ("Hm." in prompt.text, prompt.notices) == (preserve, [])


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("always_preserves", [True, False])
def test_unsupported_preserve_is_reported(always_preserves, preserve):
    template = build_reasoning_template(str(always_preserves))
    prompt = render_prompt(template, *HISTORY, thinking=ReasoningSettings(preserve=preserve))
    expected = [] if preserve == always_preserves else [("not_applied", "preserve_thinking")]
    assert [(notice.kind, notice.raw) for notice in prompt.notices] == expected


def test_system_message_is_appended_to_result_if_it_would_drop_reasoning():
    template = build_reasoning_template(text="{{ m.content if m.role != 'system' }}")
    step = make_assistant_message("", make_call("a", "Rome"), reasoning="Hm."), make_tool_result("a", "Sun")
    prompt = render_prompt(template, HISTORY[0], *step, make_system_message("Be brief."), tools=(make_tool(),))
    assert prompt.text.endswith('Hm.<assistant>(a {"city": "Rome"})<tool a>Sun\n\nSystem message:\nBe brief.')
    assert [notice.raw for notice in prompt.notices] == ["system_in_result"]


def test_reasoning_message_is_merged_with_its_answer():
    turn = make_assistant_message(reasoning="Hm."), make_assistant_message("A")
    prompt = render_prompt(build_reasoning_template("true"), HISTORY[0], *turn, HISTORY[2])
    assert prompt.text == "<user>QHm.<assistant>A<user>R"
