"""Minimal templates, each with one behavior of a real template, and message factories."""

import json

from tailrace.dialects.registry import get_dialect
from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.template import ChatTemplate


def make_tool(name="weather", **function):
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters, **function},
    }


def make_system_message(text):
    return Message("system", text)


def make_user_message(text):
    return Message("user", text)


def make_assistant_message(text="", *calls, reasoning=""):
    return Message("assistant", text, reasoning, calls)


def make_call(id, city, name="weather"):
    return HistoryToolCall(id, name, json.dumps({"city": city}))


def make_tool_result(id, text):
    return Message("tool", text, call_id=id)


def build_template_source(
    *,
    before="",
    tools="{% for t in tools or [] %}<tool>{{ t.function.name }}{% endfor %}",
    check="",
    text="{{ m.content }}",
    calls="{% for c in m.tool_calls %}({{ c.id }} {{ c.function.arguments | tojson }}){% endfor %}",
    after="",
):
    """Build a template that renders everything, except for the fragments that the arguments override."""
    turn = check + "<{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}>" + text + calls
    return before + tools + "{% for m in messages %}" + turn + "{% endfor %}" + after


def reject_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('not allowed') }}{% endif %}"


def render_prompt(template_source, *messages, dialect="hermes", tokenizer=None, **fields):
    renderer = PromptRenderer(ChatTemplate(template_source), get_dialect(dialect), tokenizer)
    return renderer.render(Conversation(messages, **fields))
