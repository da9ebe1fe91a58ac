"""Probe conversations in which every text is a unique word, so the output shows which texts a template renders."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tailrace.errors import TemplateError, TemplateLimitError
from tailrace.templates.message_format import MessageFormat, Messages, RenderableTemplate, Tools

PROBE_TOOLS: Tools = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Looks a word up.",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "The word."}},
                "required": ["word"],
            },
        },
    }
]
_PROBE_WORD_PATTERN = re.compile(r"probe[a-z]+\d+")


def build_probe_messages(script: str) -> list[dict[str, Any]]:
    """Build one message for each word of `script`: `system`, `user`, `result`, or an assistant message.

    An assistant message joins any of `thought`, `text` and `call` with `+`. An empty one is `blank`.
    """
    messages: list[dict[str, Any]] = []
    call_count = result_count = 0
    for index, step in enumerate(script.split()):
        if step in ("system", "user"):
            messages.append({"role": step, "content": f"probe{step}{index}"})
            result_count = call_count
        elif step == "result":
            messages.append({"role": "tool", "content": f"proberesult{index}", "tool_call_id": f"id{result_count:07}"})
            result_count += 1
        else:
            message: dict[str, Any] = {"role": "assistant", "content": ""}
            for part in step.split("+"):
                if part == "call":
                    function = {"name": "look_up", "arguments": {"word": f"probevalue{call_count}"}}
                    message.setdefault("tool_calls", []).append({"id": f"id{call_count:07}", "function": function})
                    call_count += 1
                elif part != "blank":
                    message["content" if part == "text" else "reasoning_content"] = f"probe{part}{index}"
            messages.append(message)
    return messages


@dataclass(frozen=True, slots=True)
class TemplateProber:
    template: RenderableTemplate
    message_format: MessageFormat
    tools: Tools

    def replace_format(self, **changes: Any) -> "TemplateProber":
        """Return a copy whose message format has `changes` applied."""
        return replace(self, message_format=replace(self.message_format, **changes))

    def render(
        self, script: str | Messages, variables: Mapping[str, Any] | None = None, *, add_generation_prompt: bool = True
    ) -> str:
        """Return the rendered text, or "" if the template rejects the messages."""
        messages = build_probe_messages(script) if isinstance(script, str) else script
        try:
            return self.message_format.render(
                self.template, messages, self.tools, add_generation_prompt, variables or {}
            )
        except TemplateLimitError:
            raise
        except TemplateError:
            return ""

    def renders_all(self, *scripts: str) -> bool:
        """Return whether every text of every script is rendered."""
        return all(
            set(_get_probe_words(script)) <= set(_PROBE_WORD_PATTERN.findall(self.render(script))) for script in scripts
        )

    def renders_in_order(self, *scripts: str) -> bool:
        return all(_PROBE_WORD_PATTERN.findall(self.render(script)) == _get_probe_words(script) for script in scripts)

    def render_after_last_text(self, script: str, *, followed_by: str = "") -> str:
        """Return the output after the last text of `script`, up to the next message's text or the end."""
        rest = self.render(f"{script} {followed_by}").partition(_get_probe_words(script)[-1])[2]
        return _PROBE_WORD_PATTERN.split(rest)[0]


def _get_probe_words(script: str) -> list[str]:
    return _PROBE_WORD_PATTERN.findall(json.dumps(build_probe_messages(script)))
