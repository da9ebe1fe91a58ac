"""An earlier assistant turn is rendered as the model would have generated it, in linear time."""

import ast
import sys

import pytest

from tailrace.dialects.registry import get_dialect
from tailrace.prompts import history_repair
from tailrace.prompts.conversation import Conversation
from tailrace.prompts.history_adapter import HistoryAdapter
from tailrace.templates.template import ChatTemplate
from tests.corpus import parametrize_corpus_files
from tests.corpus_templates import load_corpus_template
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
from tests.prompts.test_every_template import get_renderer

REASONING_TEMPLATE = build_template_source(
    text="{{ '[' + m.reasoning_content + ']' if m.reasoning_content }}{{ m.content }}"
)


@pytest.mark.parametrize(
    ("template", "turn", "expected"),
    [
        (REASONING_TEMPLATE, make_assistant_message("<think>\nHm.\n</think>\n\nYes."), "[Hm.]Yes."),
        (REASONING_TEMPLATE, make_assistant_message("<think>Hm.</think>Yes.", reasoning="Hm."), "[Hm.]Yes."),
        (REASONING_TEMPLATE, make_assistant_message("<think>Hm.</think>Yes.", reasoning="So."), "[So.\n\nHm.]Yes."),
        (REASONING_TEMPLATE, make_assistant_message("Write <think>it</think>."), "Write <think>it</think>."),
        (REASONING_TEMPLATE, make_assistant_message("<think>Never closed."), "<think>Never closed."),
        (build_template_source(), make_assistant_message("<think>Hm.</think>Yes."), "<think>Hm.</think>Yes."),
    ],
)
def test_think_tags_become_reasoning_if_template_supports_it(template, turn, expected):
    assert (
        render_prompt(template, make_user_message("Q"), turn, make_user_message("R")).text
        == f"<user>Q<assistant>{expected}<user>R"
    )


def test_think_tags_are_kept_in_user_and_continued_messages():
    tagged = "<think>Hm.</think>"
    prompt = render_prompt(
        REASONING_TEMPLATE, make_user_message(tagged), make_assistant_message(tagged), continue_final_message=True
    )
    assert prompt.text == f"<user>{tagged}<assistant>{tagged}"


@pytest.mark.parametrize("path", parametrize_corpus_files("templates/*.jinja"))
def test_think_tags_are_converted_and_not_duplicated(path):
    def render_without_whitespace(turn):
        history = make_user_message("Go"), turn, make_tool_result("c1", "Rain")
        return "".join(get_renderer(path).render(Conversation(history, (make_tool(),))).text.split())

    tagged = render_without_whitespace(make_assistant_message("<think>Hm.</think>Yes.", make_call("c1", "Oslo")))
    in_field = render_without_whitespace(make_assistant_message("Yes.", make_call("c1", "Oslo"), reasoning="Hm."))
    if load_corpus_template(path.stem).capabilities.reasoning:
        assert tagged == in_field
    else:
        assert "Yes." in tagged
        assert "</think><think>Hm." not in tagged


@pytest.mark.parametrize("quote", ["'", '"'])
@pytest.mark.parametrize("value", ["it's late", 'say "hi"', "C:\\new", 'it\'s\n"two"\r\nlines\\', "plain"])
def test_argument_is_escaped_if_template_only_quotes_it(quote, value):
    calls = (
        "{% for c in m.tool_calls %}" + quote + "{{ c.function.arguments.values() | first }}" + quote + "{% endfor %}"
    )
    text = render_prompt(
        build_template_source(calls=calls),
        make_user_message("Q"),
        make_assistant_message("", make_call("c1", value)),
        make_tool_result("c1", "R"),
    ).text
    assert ast.literal_eval(text.partition("<assistant>")[2].partition("<tool")[0]) == value


@pytest.mark.parametrize(
    "path", parametrize_corpus_files("templates/*LFM2.5*.jinja") + parametrize_corpus_files("templates/*pythonic.jinja")
)
def test_python_call_in_history_round_trips(path):
    value = 'it\'s "late" in C:\\new'
    history = (
        make_user_message("Go"),
        make_assistant_message("", make_call("c1", value)),
        make_tool_result("c1", "Rain"),
    )
    text = get_renderer(path).render(Conversation(history, (make_tool(),))).text
    assert ast.literal_eval(text.rpartition("weather(city=")[2].partition(")]")[0]) == value


def make_calls(n):
    return [make_call(f"c{index}", "Oslo") for index in range(n)]


LONG_HISTORIES = {
    "a turn for each unanswered call": lambda n: [
        make_user_message("Go"),
        *(make_assistant_message("On.", each) for each in make_calls(n)),
        make_user_message("So?"),
    ],
    "calls answered by other ids": lambda n: [
        make_assistant_message("", *make_calls(n)),
        *(make_tool_result(f"x{index}", "R") for index in range(n)),
    ],
    "calls answered last first": lambda n: [
        make_assistant_message("", *make_calls(n)),
        *(make_tool_result(c.id, "R") for c in make_calls(n)[::-1]),
    ],
    "unanswered calls, then users": lambda n: [
        make_assistant_message("", *make_calls(n)),
        *[make_user_message("So?")] * n,
    ],
    "systems, then answers": lambda n: [*[make_system_message("Note.")] * n, *[make_assistant_message("Yes.")] * n],
}
STRICT_TEMPLATE = build_template_source(
    check=reject_if(
        "m.tool_calls | length > 1 or (m.role == 'system' and not loop.first)"
        " or (not loop.first and loop.previtem.role == m.role)"
    )
)


def measure_adaptation_cost(adapter, messages):
    """Return the number of Python lines executed, plus the characters and calls that merging copies."""
    work = 0

    def count_trace_event(frame, event, value):
        nonlocal work
        work += 1
        if event == "return" and frame.f_code is history_repair.merge_messages.__code__:
            work += len(value.content) + len(value.calls)
        return count_trace_event

    tracer = sys.gettrace()
    sys.settrace(count_trace_event)
    try:
        adapter.adapt_messages(messages, set())
    finally:
        sys.settrace(tracer)
    return work


@pytest.mark.parametrize("history", LONG_HISTORIES)
@pytest.mark.parametrize("template_source", [build_template_source(), STRICT_TEMPLATE], ids=["lenient", "strict"])
def test_history_adaptation_is_linear(template_source, history):
    template = ChatTemplate(template_source)
    adapter = HistoryAdapter(template, template.capabilities, get_dialect("hermes"))
    short, long = (measure_adaptation_cost(adapter, LONG_HISTORIES[history](n)) for n in (50, 400))
    assert long < 8.5 * short
