"""Converts a `Reply` to the assistant's entries in a conversation history, through each API's writer."""

from collections.abc import Iterator
from typing import Any, Literal

from tailrace.apis.chat.writer import ChatWriter
from tailrace.apis.messages.writer import MessagesWriter
from tailrace.apis.responses.writer import ResponsesWriter
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Finish
from tailrace.parsing.reply import Call, Reply


def convert_reply(
    reply: Reply,
    dialect: Dialect | str,
    api: Literal["chat", "responses", "messages"] = "chat",
    *,
    earlier_calls: int = 0,
) -> list[dict[str, Any]]:
    """Return the entries to append to a conversation for the assistant's `reply`, as dicts ready for `json.dumps`.

    Only complete calls are included, because servers reject a history with invalid arguments or an unanswered call.

    Args:
        reply: The result of `parse` or `Reply.from_events`.
        dialect: The model's dialect, or its name. It determines the format of tool call ids.
        api: `chat` for Chat Completions, `responses` for Responses, or `messages` for Anthropic's Messages.
        earlier_calls: The number of tool calls already in the conversation, for dialects with sequential ids.

    Returns:
        One assistant message, or for `responses` one item per part. It is empty if the reply has nothing to include.

    Raises:
        ValueError: The dialect or the API is unknown.

    >>> from tailrace import parse
    >>> convert_reply(parse("At noon.", "hermes"), "hermes")
    [{'role': 'assistant', 'content': 'At noon.'}]
    """
    part_events = list(_iter_part_events(reply))
    events = [*part_events, Finish("stop")]
    entries: list[dict[str, Any]]
    if api == "chat":
        entries = [ChatWriter(dialect, model="", earlier_calls=earlier_calls).body(events)["choices"][0]["message"]]
    elif api == "responses":
        entries = ResponsesWriter(dialect, model="", earlier_calls=earlier_calls).body(events)["output"]
    elif api == "messages":
        content = MessagesWriter(dialect, model="", earlier_calls=earlier_calls).body(events)["content"]
        entries = [{"role": "assistant", "content": content}]
    else:
        raise ValueError(f"api must be chat, responses or messages, not {api!r}")
    return entries if part_events else []


def _iter_part_events(reply: Reply) -> Iterator[Event]:
    index = 0
    for part in reply.parts:
        if not isinstance(part, Call):
            yield part
        elif part.status == "complete":
            yield CallStart(index, part.name, part.id)
            yield CallArguments(index, part.arguments)
            yield CallEnd(index, part.status, part.id)
            index += 1
