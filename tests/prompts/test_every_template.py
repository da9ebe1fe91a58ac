"""No corpus or bundled template rejects a history or drops any part of it."""

import json
import random
import re
from functools import cache
from itertools import count

import pytest

from tailrace.dialects.registry import get_dialect
from tailrace.models.resolvers.huggingface import load_bundled_template
from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message, ReasoningSettings
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.template import render_formatted_messages
from tests.corpus import parametrize_corpus_files
from tests.corpus_templates import load_corpus_template, load_index_row
from tests.prompts.samples import (
    make_assistant_message,
    make_call,
    make_system_message,
    make_tool,
    make_tool_result,
    make_user_message,
)

COMPLEX_SCHEMA = {
    "type": "object",
    "properties": {
        "either": {"type": ["string", "null"]},
        "union": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        "bare_list": {"type": "array"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Row"}},
        "level": {"enum": [1, 2], "default": 1},
        "anything": {},
    },
    "$defs": {"Row": {"type": "object", "properties": {"type": {"type": "string"}}}},
}
TOOL_SETS = [
    (),
    (make_tool("first_tool"), make_tool("second_tool")),
    (make_tool("first_tool", parameters=COMPLEX_SCHEMA), {"type": "function", "function": {"name": "second_tool"}}),
]
AGENT_HISTORY = (
    make_system_message("kept1"),
    make_user_message("kept2"),
    make_assistant_message("kept3", make_call("call_1", "kept4"), make_call("toolu_02", "kept5"), reasoning="Both."),
    make_tool_result("call_1", "kept6"),
    make_tool_result("toolu_02", "kept7"),
    make_assistant_message("kept8", reasoning="Done."),
    make_system_message("kept9"),
    make_user_message("kept10"),
    make_assistant_message("", HistoryToolCall("call_3", "weather", '{"city": "Ro')),
    make_tool_result("call_3", "kept11"),
    make_user_message("kept12"),
    make_assistant_message("kept13", make_call("call_4", "kept14"), reasoning="Again."),
    make_tool_result("call_4", "kept15"),
    make_system_message("kept16"),
)

every_template = pytest.mark.parametrize(
    "path", ["deepseek_v32", "deepseek_v4", *parametrize_corpus_files("templates/*.jinja")]
)


@cache
def get_renderer(path):
    if isinstance(path, str):
        return PromptRenderer(load_bundled_template(path), get_dialect("deepseek-dsml"), None)
    name = load_index_row(path.stem)["dialect"]
    return PromptRenderer(load_corpus_template(path.stem), get_dialect("hermes" if name == "none" else name), None)


def assert_fully_rendered(path, conversation):
    text = get_renderer(path).render(conversation).text
    assert set(re.findall(r"kept\d+|\w+_tool\b", repr(conversation))) <= set(
        re.findall(r"kept\d+|(?:first|second)_tool", text)
    )
    return text


def generate_history(rng):
    words = (f"kept{n}" for n in count())
    messages = []
    for _ in range(rng.randint(0, 6)):
        role = rng.choice(["system", "user", "user", "assistant", "assistant", "assistant", "tool"])
        content = rng.choice([next(words), next(words), ""])
        if role != "assistant":
            messages.append(Message(role, content))
            continue
        calls = [
            HistoryToolCall(
                rng.choice(["", "same", f"call_{rng.random()}"]), "weather", json.dumps({"city": next(words)})
            )
            for _ in range(rng.choice([0, 1, 2]))
        ]
        messages.append(make_assistant_message(content, *calls, reasoning=rng.choice(["", "Hm."])))
        messages += [
            make_tool_result(tool_call.id, rng.choice([next(words), ""])) for tool_call in calls if rng.random() < 0.8
        ]
    return (*messages, Message(rng.choice(["user", "user", "system", "tool"]), next(words)))


@every_template
@pytest.mark.parametrize("tools", TOOL_SETS, ids=["no tools", "tools", "awkward tools"])
def test_agent_history_is_fully_rendered(path, tools):
    text = assert_fully_rendered(path, Conversation(AGENT_HISTORY, tools))
    assert text.index("kept8") < text.index("kept9") < text.index("kept12") < text.index("kept16")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "path", ["deepseek_v32", "deepseek_v4", *parametrize_corpus_files("templates/*.jinja", sample_step=3)]
)
def test_random_history_is_fully_rendered(path):
    rng = random.Random(0)
    for _ in range(40):
        thinking = ReasoningSettings(rng.choice([None, True, False]), rng.choice([None, "minimal", "medium", "max"]))
        assert_fully_rendered(path, Conversation(generate_history(rng), rng.choice(TOOL_SETS), thinking))


@every_template
def test_plain_chat_matches_direct_template_output(path):
    template = load_bundled_template(path) if isinstance(path, str) else load_corpus_template(path.stem)
    messages = make_user_message("One"), make_assistant_message("Two"), make_user_message("Three")
    message_format = template.capabilities_without_tools.message_format
    chat = [{"role": message.role, "content": message.content} for message in messages]
    requires_formatting = message_format.tools_as_text or message_format.tools_always_listed
    expected = (
        render_formatted_messages(template, chat, add_generation_prompt=True)
        if requires_formatting
        else template.render(chat)
    )
    assert get_renderer(path).render(Conversation(messages)).text == expected


@every_template
def test_split_assistant_turn_renders_as_one_message(path):
    call, user, result = make_call("a", "Rome"), make_user_message("Q"), make_tool_result("a", "Sun")
    split = (
        make_assistant_message(reasoning="Hm."),
        make_assistant_message("Looking."),
        make_assistant_message("", call),
    )
    joined = make_assistant_message("Looking.", call, reasoning="Hm.")
    split_text, joined_text = (
        get_renderer(path).render(Conversation((user, *turn, result), (make_tool(),), ReasoningSettings(True))).text
        for turn in (split, [joined])
    )
    assert split_text == joined_text


@every_template
def test_system_message_after_result_preserves_prefix(path):
    def render_text(*messages):
        return get_renderer(path).render(Conversation(messages, (make_tool(),), ReasoningSettings(True))).text

    step = make_assistant_message("", make_call("a", "Rome"), reasoning="Hm."), make_tool_result("a", "kept1")
    history = make_system_message("kept0"), make_user_message("Q"), *step
    text = render_text(*history, make_system_message("kept2"))
    assert text.index("kept0") < text.index("kept1") < text.index("kept2")
    assert text.partition("kept1")[0] == render_text(*history).partition("kept1")[0]


@every_template
def test_assistant_message_can_be_continued(path):
    prompt = get_renderer(path).render(
        Conversation((make_user_message("Q"), make_assistant_message("It is")), continue_final_message=True)
    )
    assert prompt.text.endswith("It is")
