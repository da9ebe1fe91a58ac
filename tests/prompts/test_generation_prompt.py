"""For any history, the prompt ends with a generation prompt."""

import re
from itertools import product

import pytest

from tailrace.prompts.conversation import Conversation, ReasoningSettings
from tests.corpus import parametrize_corpus_files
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
from tests.prompts.test_every_template import get_renderer

CALL, OTHER_CALL = make_call("c1", "Oslo"), make_call("c2", "Rome")
RESULT = make_tool_result("c1", "Rain")
STEPS = {
    "user": [make_user_message("More")],
    "system": [make_system_message("Note")],
    "answer": [make_assistant_message("Yes", reasoning="Hm")],
    "unanswered call": [make_assistant_message("", CALL)],
    "call": [make_assistant_message("", CALL), RESULT],
    "prose and call": [make_assistant_message("Looking", CALL, reasoning="Hm"), RESULT],
    "prose and two calls": [make_assistant_message("Looking", CALL, OTHER_CALL), RESULT, make_tool_result("c2", "Sun")],
    "empty result": [make_assistant_message("", CALL), make_tool_result("c1", "")],
}
HISTORIES = {
    "system alone": [make_system_message("Note")],
    **{name: [make_user_message("Go"), *step] for name, step in STEPS.items()},
}
LONGER_HISTORIES = {f"{a}, {b}": [make_user_message("Go"), *STEPS[a], *STEPS[b]] for a, b in product(STEPS, STEPS)}


def get_generation_prompts(render_text):
    """Return the generation prompts after a user message and after a tool result, from minimal conversations.

    Each starts at the last marker that distinguishes it from a finished assistant turn followed by a user message.
    """
    after_user = render_text(make_user_message("LAST")).rpartition("LAST")[2]
    after_result = render_text(
        make_user_message("Go"), make_assistant_message("", CALL), make_tool_result("c1", "LAST")
    ).rpartition("LAST")[2]
    after_answer = (
        render_text(make_user_message("Go"), make_assistant_message("LAST"), make_user_message("NEXT"))
        .rpartition("LAST")[2]
        .partition("NEXT")[0]
    )
    endings = []
    for tail in after_user, after_result:
        ends = [tail[match.start() :] for match in re.finditer(r"[<\[]|^", tail)]
        endings.append([end for end in ends if end not in after_answer][-1])
    return tuple(endings)


@pytest.mark.sweep
@pytest.mark.parametrize("path", ["deepseek_v32", "deepseek_v4", *parametrize_corpus_files("templates/*.jinja")])
@pytest.mark.parametrize(
    "histories",
    [
        pytest.param(HISTORIES, id="one step"),
        pytest.param(LONGER_HISTORIES, id="two steps", marks=pytest.mark.exhaustive),
    ],
)
def test_every_history_ends_with_generation_prompt(path, histories):
    for tools, thinking in ((make_tool(),), None), ((make_tool(),), True), ((), False):

        def render_text(*messages, tools=tools, thinking=thinking):
            return get_renderer(path).render(Conversation(messages, tools, ReasoningSettings(thinking))).text.rstrip()

        endings = get_generation_prompts(render_text)
        prompts = {name: render_text(*history) for name, history in histories.items()}
        assert not {name: text[-60:] for name, text in prompts.items() if not text.endswith(endings)}, endings


@pytest.mark.parametrize("path", parametrize_corpus_files("templates/google-gemma-4-???-it.jinja"))
def test_gemma_renders_text_before_tool_call(path):
    history = (make_user_message("Go"), *STEPS["prose and call"])
    prompt = get_renderer(path).render(Conversation(history, (make_tool(),), ReasoningSettings(True)))
    assert "<|turn>model\n<|channel>thought\nHm\n<channel|>Looking<|tool_call>call:weather{" in prompt.text
    assert prompt.text.endswith("<tool_response|><|channel>thought\n")


PROMPTS_AFTER_USER_OR_TOOL = build_template_source(
    calls="{{ '(call)' if m.tool_calls }}", after="{{ '<assistant>' if messages[-1].role in ('user', 'tool') }}"
)


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        (make_assistant_message("Yes"), "<assistant>Yes<user>Continue.<assistant>"),
        (make_system_message("Note"), "<user>Go<user>Note<assistant>"),
    ],
)
def test_history_is_adapted_to_get_generation_prompt(last, ending):
    assert render_prompt(PROMPTS_AFTER_USER_OR_TOOL, make_user_message("Go"), last).text.endswith(ending)


def test_empty_result_gets_placeholder_if_template_omits_it():
    turn = "<{{ m.role }}>{{ m.content }}{{ m.tool_calls }}"
    skipping = "{% for m in messages if m.content or m.tool_calls %}" + turn + "{% endfor %}"
    assert render_prompt(skipping, make_user_message("Go"), *STEPS["empty result"]).text.endswith("<tool>(no output)")
