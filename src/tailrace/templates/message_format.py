"""Converts Chat Completions messages to the format that a specific chat template expects."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal, Protocol

type Messages = Sequence[Mapping[str, Any]]
type Tools = Sequence[Mapping[str, Any]]
ReasoningLocation = Literal["fields", "part", "blocks"]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class RenderableTemplate(Protocol):
    """The part of `ChatTemplate` that formatting and probing use. `ChatTemplate` imports both."""

    source: str

    def render(
        self, messages: Messages, tools: Tools | None = None, *, add_generation_prompt: bool = True, **variables: Any
    ) -> str: ...


@dataclass(frozen=True, slots=True)
class MessageFormat:
    """The input format that a template expects. Conversion never adds, moves or removes a message."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # some templates render calls only when the content is None
    reasoning_in: ReasoningLocation = "fields"
    tools_always_listed: bool = False  # pass an empty list instead of None
    tools_as_text: bool = False  # as JSON in `functions`, with the date in `datetime`
    tools_on_system: bool = False  # as JSON on the first message, if that is a system message

    def render(
        self,
        template: RenderableTemplate,
        messages: Messages,
        tools: Tools | None,
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> str:
        formatted = self._format_messages(messages)
        if self.tools_as_text:
            variables = {"datetime": f"{date.today():%b %d %Y}", **variables, "functions": _serialize_tools(tools)}
        if self.tools_on_system and tools and formatted[0]["role"] == "system":
            formatted[0].update(tools=_serialize_tools(tools), functions=_serialize_tools(tools))
        tools = tools or ([] if self.tools_always_listed else None)
        return template.render(formatted, tools, add_generation_prompt=add_generation_prompt, **variables)

    def _format_messages(self, messages: Messages) -> list[dict[str, Any]]:
        names: dict[str, str] = {}
        formatted = []
        for original in messages:
            message = {**original, "content": original.get("content") or ""}
            if calls := message.pop("tool_calls", None):
                message["tool_calls"] = [self._format_call(call) for call in calls]
                names.update((call.get("id"), call["function"]["name"]) for call in calls)
            if message.get("tool_call_id", "") in names:
                message.setdefault("name", names[message["tool_call_id"]])
            reasoning = message.pop("reasoning_content", "")
            if reasoning and self.reasoning_in == "fields":
                message.update(dict.fromkeys(_REASONING_FIELDS, reasoning))
            message["content"] = self._format_content(message, reasoning)
            formatted.append(message)
        return formatted

    def _format_content(self, message: Mapping[str, Any], reasoning: str) -> Any:
        text = message["content"]
        if isinstance(text, list):  # content parts with images
            return text
        parts = [{"type": "text", "text": text}] if text else []
        if self.reasoning_in == "blocks" and message["role"] == "assistant":
            blocks = {"thoughts": reasoning, "response": text}
            return {"blocks": [{"type": kind, "text": body} for kind, body in blocks.items() if body]}
        if self.reasoning_in == "part" and reasoning:
            return [{"type": "thinking", "thinking": reasoning}, *parts]
        if self.null_beside_calls and not text and "tool_calls" in message:
            return None
        return parts if self.content_as_parts else text

    def _format_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if self.arguments_as_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return {"type": "function", **call, "function": function}


def _serialize_tools(tools: Tools | None) -> str:
    return json.dumps([tool["function"] for tool in tools or ()], ensure_ascii=False)
