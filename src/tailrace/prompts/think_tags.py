"""Moves reasoning that a client sent inside assistant content to the message's reasoning field.

Many clients keep `<think>...</think>` in the content, whichever model generated it. Unchanged, Gemma 4 would get
unknown tags, and Kimi would get them after the empty pair that its template writes. The content is left unchanged for
templates that parse the tags themselves, and for models without reasoning.
"""

from dataclasses import replace

from tailrace.parsing.dialect import Dialect
from tailrace.prompts.conversation import Conversation, Message
from tailrace.prompts.history_notices import HistoryChanges
from tailrace.prompts.history_repair import get_reasoning_markers, join_paragraphs
from tailrace.templates.probes import PROBE_TOOLS, TemplateProber, build_probe_messages
from tailrace.templates.template import ChatTemplate

_COMMON_TAGS = ("<think>", "</think>")
_PROBE_SCRIPTS = ("user thought+text+call result", "user thought+text user")  # the current turn, and an earlier one


class ThinkTagExtractor:
    def __init__(self, template: ChatTemplate, dialect: Dialect) -> None:
        capabilities, dialect_tags = template.capabilities, get_reasoning_markers(dialect)
        prober = TemplateProber(template, capabilities.message_format, PROBE_TOOLS if capabilities.tools else ())
        self._known_tags = list(dict.fromkeys([*dialect_tags, _COMMON_TAGS]))
        if capabilities.reasoning:
            self._passthrough_tags = {tags for tags in self._known_tags if _renders_as_reasoning(prober, *tags)}
        elif any(start_tag in template.source for start_tag, _ in dialect_tags):
            self._passthrough_tags = {tags for tags in dialect_tags if not _duplicates_tags(prober, *tags)}
        else:
            self._passthrough_tags = set(self._known_tags)
        self._renders_reasoning_field = capabilities.reasoning

    def extract_reasoning(self, request: Conversation, changes: HistoryChanges) -> list[Message]:
        """Extract tagged reasoning, except from a message being continued. Must run before escaping hides the tags."""
        extracted = [
            self._extract_from_message(message) if message.role == "assistant" else message
            for message in request.messages
        ]
        if request.continue_final_message:
            extracted[-1:] = request.messages[-1:]
        if extracted != list(request.messages):
            changes.add("think_tags")
        return extracted

    def _extract_from_message(self, message: Message) -> Message:
        content = message.content.lstrip()
        would_duplicate = self._renders_reasoning_field and bool(message.reasoning)
        for start_tag, end_tag in self._known_tags:
            should_extract = would_duplicate or (start_tag, end_tag) not in self._passthrough_tags
            if should_extract and content.startswith(start_tag) and end_tag in content:
                return _move_to_reasoning(message, start_tag, end_tag)
        return message


def extract_tagged_reasoning(message: Message, dialect: Dialect) -> Message:
    """Return the assistant `message` with tagged reasoning moved out of its content, regardless of the template."""
    content = message.content.lstrip()
    for start_tag, end_tag in (*get_reasoning_markers(dialect), _COMMON_TAGS):
        if content.startswith(start_tag) and end_tag in content:
            return _move_to_reasoning(message, start_tag, end_tag)
    return message


def _move_to_reasoning(message: Message, start_tag: str, end_tag: str) -> Message:
    tagged, _, answer = message.content.lstrip().removeprefix(start_tag).partition(end_tag)
    new_reasoning = "" if tagged.strip() in message.reasoning else tagged.strip()  # some clients send both
    return replace(message, content=answer.lstrip("\n"), reasoning=join_paragraphs(message.reasoning, new_reasoning))


def _renders_as_reasoning(prober: TemplateProber, start_tag: str, end_tag: str) -> bool:
    """Return whether tags in the content render the same as the reasoning field."""
    pairs = (
        (prober.render(script), _render_with_tags(prober, script, start_tag, end_tag)) for script in _PROBE_SCRIPTS
    )
    return all("".join(in_field.split()) == "".join(tagged.split()) for in_field, tagged in pairs)


def _duplicates_tags(prober: TemplateProber, start_tag: str, end_tag: str) -> bool:
    """Return whether tags in the content are rendered directly after the template's own tags."""
    renderings = ("".join(_render_with_tags(prober, script, start_tag, end_tag).split()) for script in _PROBE_SCRIPTS)
    return any(
        f"{template_tag}{start_tag}probethought" in text for text in renderings for template_tag in (start_tag, end_tag)
    )


def _render_with_tags(prober: TemplateProber, script: str, start_tag: str, end_tag: str) -> str:
    first, turn, last = build_probe_messages(script)
    turn["content"] = start_tag + turn.pop("reasoning_content") + end_tag + turn["content"]
    return prober.render([first, turn, last])
