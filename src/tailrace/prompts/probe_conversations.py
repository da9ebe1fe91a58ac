"""Renders a few messages as they would appear late in a history, without rendering that history.

A *stub* is a short conversation in which one text is `SENTINEL`. The template's output after that text rarely depends
on earlier messages, so the stub's *tail*, the output after the sentinel, is valid for a history of any length.

Some templates number the calls in a conversation, and some render the first result differently. So a stub can be
rendered twice, alone and after one earlier call. A number that increases is a counter, and is extrapolated:

    alone              "tool_call_id": "0"
    after one call     "tool_call_id": "1"
    after 41 calls     "tool_call_id": "41"
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message
from tailrace.prompts.prompt import Prompt
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.capabilities import TemplateCapabilities
from tailrace.templates.probes import PROBE_TOOLS
from tailrace.templates.reasoning_controls import DISABLE_REASONING_PHRASE

SENTINEL = f"mark{secrets.token_hex(16)}here"
PROBE_TOOL_NAME: str = PROBE_TOOLS[0]["function"]["name"]
PROBE_REASONING = "probethought"
PROBE_USER_MESSAGE = Message("user", "probeuser")
PROBE_ASSISTANT_MESSAGE = Message("assistant", "probetext")

_NUMBER_PATTERN = re.compile(r"(\d+)")
_STUB_ONLY_CHANGES = ("tools_described", "system_added", "thinking_phrase")  # applied before the sentinel


def build_probe_call(number: int, word: str = "probevalue") -> HistoryToolCall:
    """Build a probe call. Its id has nine characters, which every template accepts."""
    return HistoryToolCall(f"id{number:07}", PROBE_TOOL_NAME, f'{{"word": "{word}"}}')


def build_probe_step(*numbers: int, reasoning: str = "", result: str = "proberesult") -> list[Message]:
    """Build an assistant message with one call for each of `numbers`, followed by their results."""
    calls = tuple(map(build_probe_call, numbers))
    return [Message("assistant", "", reasoning, calls), *(Message("tool", result, call_id=call.id) for call in calls)]


def substitute_probe_tools(conversation: Conversation) -> Conversation:
    """Replace the tools with the probe tool. Real ones render much slower, and usually precede the sentinel."""
    return replace(conversation, tools=tuple(PROBE_TOOLS) if conversation.tools else ())


def get_template_capabilities(renderer: PromptRenderer, conversation: Conversation) -> TemplateCapabilities:
    template = renderer.template
    return (
        template.capabilities
        if conversation.tools and template.capabilities.tools
        else template.capabilities_without_tools
    )


def contains_disable_phrase(messages: Sequence[Message]) -> bool:
    """Return whether the system message contains `DISABLE_REASONING_PHRASE`. A stub must then contain it too."""
    return messages[0].role == "system" and DISABLE_REASONING_PHRASE in messages[0].content


def render_stub_tail(
    renderer: PromptRenderer, conversation: Conversation, stub: Sequence[Message], *, add_generation_prompt: bool = True
) -> Prompt:
    """Render `stub` with the tools and settings of `conversation`, and return the escaped text after the sentinel."""
    escaped_prompt = renderer.render_escaped(
        replace(conversation, messages=tuple(stub)), add_generation_prompt=add_generation_prompt
    )
    notices = [notice for notice in escaped_prompt.notices if notice.raw not in _STUB_ONLY_CHANGES]
    return Prompt(escaped_prompt.text.partition(SENTINEL)[2], [], escaped_prompt.in_reasoning, notices)


def prepend_probe_call(stub: Sequence[Message]) -> list[Message]:
    index = 1 if stub[0].role == "system" else 0
    return [*stub[:index], PROBE_USER_MESSAGE, *build_probe_step(9_999_999), PROBE_ASSISTANT_MESSAGE, *stub[index:]]


def has_call_counter(alone: str, after_one: str) -> bool:
    """Return whether the two tails differ, and only in their numbers."""
    return alone != after_one and _NUMBER_PATTERN.split(alone)[::2] == _NUMBER_PATTERN.split(after_one)[::2]


def extrapolate_tail(alone: str, after_one: str, calls_before: int) -> str:
    """Return the tail as it would be rendered after `calls_before` calls."""
    if not has_call_counter(alone, after_one):
        return after_one if calls_before else alone
    pairs = zip(_NUMBER_PATTERN.split(alone), _NUMBER_PATTERN.split(after_one), strict=True)
    return "".join(a if a == b else str(int(a) + (int(b) - int(a)) * calls_before) for a, b in pairs)
