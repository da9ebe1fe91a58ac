"""Request builders and stream readers for each API."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

SENTENCE = "The gate opens when the level in the upper pool is below the mark on the north wall. "
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


@dataclass(frozen=True)
class Api:
    name: str
    path: str
    build_body: Callable[[Sequence[Json], Sequence[Json]], Json]  # (messages, tools) -> request body
    get_text: Callable[[Json], str]  # the content or arguments in an event
    terminal_marker: bytes  # occurs only in the last event of a finished reply


def _get_chat_text(event: Json) -> str:
    delta = event["choices"][0]["delta"] if "choices" in event else {}
    return delta.get("content", "") + "".join(call["function"]["arguments"] for call in delta.get("tool_calls", ()))


def _get_messages_text(event: Json) -> str:
    delta = event.get("delta", {})
    return delta.get("text", "") + delta.get("partial_json", "")


CHAT = Api(
    "Chat",
    "/chat/completions",
    lambda messages, tools: {
        "messages": messages,
        "tools": [{"type": "function", "function": tool | {"parameters": _SCHEMA}} for tool in tools],
    },
    _get_chat_text,
    b"data: [DONE]",
)
RESPONSES = Api(
    "Responses",
    "/responses",
    lambda messages, tools: {
        "input": messages,
        "tools": [tool | {"type": "function", "parameters": _SCHEMA} for tool in tools],
    },
    lambda event: event.get("delta", ""),
    b"event: response.completed",
)
MESSAGES = Api(
    "Messages",
    "/messages",
    lambda messages, tools: {
        "messages": messages,
        "tools": [tool | {"input_schema": _SCHEMA} for tool in tools],
        "max_tokens": 100_000,
    },
    _get_messages_text,
    b"event: message_stop",
)
APIS = (CHAT, RESPONSES, MESSAGES)

# These paths are not under /v1. Both routes stream by default.
OLLAMA_CHAT = Api(
    "Ollama chat",
    "/api/chat",
    lambda messages, tools: {"model": "mock", **CHAT.build_body(messages, tools)},
    lambda event: event["message"]["content"],
    b'"done":true',
)
OLLAMA_GENERATE = Api(
    "Ollama generate",
    "/api/generate",
    lambda messages, _: {"model": "mock", "prompt": messages[-1]["content"]},
    lambda event: event["response"],
    b'"done":true',
)

# The upstream's API, which the bare relay forwards.
COMPLETIONS = Api(
    "Completions",
    "/completions",
    lambda messages, _: {"model": "mock", "prompt": messages[-1]["content"]},
    lambda event: event["choices"][0]["text"],
    b"data: [DONE]",
)


def make_tools(count: int, *, sentences: int = 1) -> list[Json]:
    return [{"name": f"tool_{number}", "description": SENTENCE * sentences} for number in range(count)]
