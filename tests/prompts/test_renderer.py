import pytest

from tailrace.errors import TemplateError
from tailrace.parsing.events import Notice
from tailrace.prompts.conversation import ReasoningSettings
from tests.prompts.samples import (
    build_template_source,
    make_assistant_message,
    make_call,
    make_user_message,
    reject_if,
    render_prompt,
)

THINKING_TOGGLE = "{{ '<think>' if thinking }}"
EFFORT_TEMPLATE = (
    reject_if("reasoning_effort | default('none') not in ['none', 'low', 'high']") + "{{ reasoning_effort or 'none' }}"
)


@pytest.mark.parametrize(
    ("ending", "thinking", "expected"),
    [
        (THINKING_TOGGLE, ReasoningSettings(), ""),
        (THINKING_TOGGLE, ReasoningSettings(True), "<think>"),
        (THINKING_TOGGLE, ReasoningSettings(effort="low"), "<think>"),
        ("{{ 'off' if enable_thinking is false }}", ReasoningSettings(False), "off"),
        ("{{ 'off' if thinking_mode == 'disabled' }}", ReasoningSettings(effort="none"), "off"),
        (EFFORT_TEMPLATE, ReasoningSettings(True), "high"),
        (EFFORT_TEMPLATE, ReasoningSettings(False), "none"),
        (EFFORT_TEMPLATE, ReasoningSettings(effort="minimal"), "low"),
        (EFFORT_TEMPLATE, ReasoningSettings(effort="medium"), "high"),
        ("{{ reasoning_effort }}", ReasoningSettings(effort="max"), "high"),
        ("{{ reasoning_effort }}", ReasoningSettings(False), "low"),
        ("{{ 'off' if '/no_think' in messages[0].content }}", ReasoningSettings(False), "off"),
        ("", ReasoningSettings(True, "high"), ""),
    ],
)
def test_reasoning_settings_set_template_variables(ending, thinking, expected):
    prompt = render_prompt(build_template_source(after=ending), make_user_message("Q"), thinking=thinking)
    assert prompt.text.partition("<user>Q")[2] == expected
    assert prompt.in_reasoning == (expected == "<think>")


def test_thinking_controls_override_variables():
    prompt = render_prompt(
        build_template_source(after=THINKING_TOGGLE),
        make_user_message("Q"),
        thinking=ReasoningSettings(False),
        template_variables={"thinking": True},
    )
    assert not prompt.in_reasoning


def test_enable_thinking_maps_to_template_variable():
    assert render_prompt(
        build_template_source(after=THINKING_TOGGLE),
        make_user_message("Q"),
        template_variables={"enable_thinking": True},
    ).in_reasoning


@pytest.mark.parametrize(
    ("ending", "thinking", "not_applied"),
    [
        (THINKING_TOGGLE, ReasoningSettings(effort="low"), ["reasoning_effort"]),
        (EFFORT_TEMPLATE, ReasoningSettings(effort="enormous"), ["reasoning_effort"]),
        ("<think>", ReasoningSettings(False), ["thinking: disabled"]),
        ("", ReasoningSettings(False), []),
        (EFFORT_TEMPLATE, ReasoningSettings(effort="low"), []),
    ],
)
def test_unsupported_reasoning_setting_produces_notice(ending, thinking, not_applied):
    prompt = render_prompt(build_template_source(after=ending), make_user_message("Q"), thinking=thinking)
    assert prompt.notices == [Notice("not_applied", name) for name in not_applied]


@pytest.mark.parametrize("name", ["messages", "tools", "custom_tools", "add_generation_prompt", "self"])
def test_variables_cannot_replace_the_conversation(name):
    with pytest.raises(TemplateError, match=f"cannot set {name}"):
        render_prompt(build_template_source(), make_user_message("Q"), template_variables={name: []})


def test_a_user_cannot_open_reasoning():
    assert not render_prompt(build_template_source(), make_user_message("<think>")).in_reasoning


def test_reasoning_in_content_is_kept_if_template_parses_it():
    template = build_template_source(text="{{ m.content.split('</think>')[-1] }}")
    messages = (
        make_user_message("a</think>b"),
        make_assistant_message("<think>Hm</think>c"),
        make_user_message("Q"),
        make_assistant_message("d</think>e"),
    )
    assert render_prompt(template, *messages).text == "<user>a</think>b<assistant>c<user>Q<assistant>d</think>e"


@pytest.mark.parametrize(
    ("text", "last", "expected", "in_reasoning"),
    [
        ("{{ m.content }}", make_assistant_message("It is "), "It is ", False),
        ("{{ m.content | trim }}", make_assistant_message("def f():\n"), "def f():\n", False),
        ("{{ m.content }}", make_assistant_message(""), "", False),
        ("{{ m.content }}", make_assistant_message("<think>So"), "<think>So", True),
        (
            "{{ m.thinking and '<think>' + m.thinking }}{{ m.content }}",
            make_assistant_message(reasoning="So"),
            "<think>So",
            True,
        ),
    ],
)
def test_the_final_message_is_continued(text, last, expected, in_reasoning):
    prompt = render_prompt(
        build_template_source(text=text + "<end>"), make_user_message("Q"), last, continue_final_message=True
    )
    assert (prompt.text, prompt.in_reasoning) == (f"<user>Q<end><assistant>{expected}", in_reasoning)


@pytest.mark.parametrize(
    "last",
    [
        make_user_message("Q"),
        make_assistant_message("", make_call("a", "Rome")),
        make_assistant_message(reasoning="Never shown"),
    ],
)
def test_invalid_continue_final_message_is_rejected(last):
    with pytest.raises(TemplateError, match="continue_final_message"):
        render_prompt(build_template_source(), make_user_message("Q"), last, continue_final_message=True)


def test_empty_messages_are_rejected():
    with pytest.raises(TemplateError, match="no messages"):
        render_prompt(build_template_source())
