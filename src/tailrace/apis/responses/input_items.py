"""Converts Responses input items to internal `Message` objects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from tailrace.apis.content_parts import Content, HistoryBuilder, read_assistant_content, read_message, read_text_content
from tailrace.apis.request_fields import build_past_call
from tailrace.apis.responses.compaction import count_compacted_items, is_instruction, read_compaction_item
from tailrace.apis.responses.tool_mapping import TOOL_SEARCH_NAME, flatten_tool_name
from tailrace.apis.responses.tool_registry import ToolRegistry, TypeField
from tailrace.apis.serialization import convert_value
from tailrace.apis.writer_utils import JsonObject, decode_reasoning
from tailrace.parsing.events import Notice
from tailrace.prompts.conversation import Message
from tailrace.prompts.history_repair import join_paragraphs
from tailrace.repair.signed_reasoning import split_signed_payload


class MessageInput(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = None


class AgentMessageInput(Struct):
    """A message between codex agents, such as a sub-agent's task."""

    author: str | None = None
    content: Content = None


class ReasoningInput(Struct):
    content: Content = None
    encrypted_content: str | None = None
    summary: Content = None


class CallInput(Struct):
    name: str
    namespace: str | None = None
    call_id: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None


class ResultInput(Struct):
    call_id: str | None = None
    output: Content = None


class SearchInput(Struct):
    """A tool search call, or its output."""

    call_id: str | None = None
    arguments: Any = None


class ItemReference(Struct):
    id: str


def find_item_references(items: list[JsonObject], field: str = "input") -> dict[str, int]:
    """Return the index of the first `item_reference` to each id. Resolving a repeated one would amplify the input."""
    indexes_by_id: dict[str, int] = {}
    for index, item in enumerate(items):
        may_be_reference = item.get("type") == "item_reference" or not (item.get("type") or "role" in item)
        if may_be_reference and _get_item_type(item, f"{field}[{index}]") == "item_reference":
            indexes_by_id.setdefault(convert_value(item, ItemReference, f"{field}[{index}]").id, index)
    return indexes_by_id


def validate_items(items: list[JsonObject], field: str) -> None:
    """Raise `RequestError` for a malformed item, which would fail every later turn of the conversation that has it."""
    # An update may refer to tools that only a later request defines, so it cannot be validated here.
    checked_items = [{} if item.get("type") == "configuration_update" else item for item in items]
    tool_registry = ToolRegistry([], checked_items, field=field)
    for index, item in enumerate(items):
        _read_item(item, f"{field}[{index}]", tool_registry, [])


def read_input(
    items: list[JsonObject], tool_registry: ToolRegistry, notices: list[Notice], first_index: int = 0
) -> Iterator[Message]:
    """Yield the messages for `items`. Consecutive assistant items are merged into one message.

    `first_index` is the index of `items[0]` in field paths. Stored items, which precede the input, have negative ones.
    """
    last_user_index = max(
        (index for index, item in enumerate(items, first_index) if item.get("role") == "user"), default=None
    )
    compacted_end = first_index + count_compacted_items(items)
    history = HistoryBuilder()
    for index, item in enumerate(items, first_index):
        path = f"input[{index}]" if index >= 0 else f"stored_items[{index - first_index}]"
        if index < compacted_end and not is_instruction(item):
            _read_item(item, path, tool_registry, [])  # only validated, since it is still stored
        elif _get_item_type(item, path) == "message" and item.get("role") == "user":
            content = convert_value(item, MessageInput, path).content
            history.add_user_message(content, f"{path}.content", notices, is_last_user=0 <= index == last_user_index)
        elif message := _read_item(item, path, tool_registry, notices):
            history.add_messages(message)
    for role, group in groupby(history.build_messages(), key=lambda message: message.role):
        messages = list(group)
        yield from [_merge_assistant_messages(messages)] if role == "assistant" else messages


def _get_item_type(item: JsonObject, path: str) -> str:
    default_type = "item_reference" if "id" in item and "role" not in item else "message"
    return convert_value(item, TypeField, path).type or default_type


def _merge_assistant_messages(messages: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        content=join_paragraphs(*(message.content for message in messages)),
        reasoning=join_paragraphs(*(message.reasoning for message in messages)),
        calls=tuple(call for message in messages for call in message.calls),
        signed_fields=next((message.signed_fields for message in reversed(messages) if message.signed_fields), ""),
    )


def _read_item(item: JsonObject, path: str, tool_registry: ToolRegistry, notices: list[Notice]) -> Message | None:
    is_client_executed = item.get("execution") == "client"
    match item_type := _get_item_type(item, path):
        case "message":
            message = convert_value(item, MessageInput, path)
            if message.role == "assistant":
                return read_assistant_content(message.content, f"{path}.content", notices)
            return Message("system", read_text_content(message.content, f"{path}.content", notices))
        case "agent_message":
            return _read_agent_message(convert_value(item, AgentMessageInput, path), path, notices)
        case "reasoning":
            return _read_reasoning(convert_value(item, ReasoningInput, path), path, notices)
        case "function_call" | "custom_tool_call":
            call = convert_value(item, CallInput, path)
            arguments = call.arguments if item_type == "function_call" else {"input": call.input or ""}
            history_call = build_past_call(call.call_id, flatten_tool_name(call.name, call.namespace), arguments)
            return Message("assistant", calls=(history_call,))
        case "function_call_output" | "custom_tool_call_output":
            result = convert_value(item, ResultInput, path)
            return read_message("tool", result.output, f"{path}.output", notices, call_id=result.call_id or "")
        case "tool_search_call" if is_client_executed:
            search = convert_value(item, SearchInput, path)
            return Message("assistant", calls=(build_past_call(search.call_id, TOOL_SEARCH_NAME, search.arguments),))
        case "tool_search_output" if is_client_executed:
            names = ", ".join(tool_registry.names_by_item_path.get(path, ()))
            text = f"You can now call these tools: {names}" if names else "No tools were found."
            return Message("tool", text, call_id=convert_value(item, SearchInput, path).call_id or "")
        case "additional_tools" | "tool_search_output" | "configuration_update":  # these are settings, not messages
            return None
        case "item_reference":
            notice_message = f"{path} repeats an earlier item_reference, so it was omitted from the prompt."
            notices.append(Notice("item_skipped", f"{path}: {item_type}", notice_message))
            return None
        case "compaction":
            return read_compaction_item(item, path)
        case "compaction_trigger":  # the handler reads it
            return None
        case _:  # such as a built-in tool's call, from a conversation that began on another server
            notices.append(Notice("item_skipped", f"{path}: {item_type}"))
            return None


def _read_agent_message(message: AgentMessageInput, path: str, notices: list[Notice]) -> Message:
    """Convert to a user message prefixed with the author's name, since templates have no role for another agent."""
    user_message = read_message("user", message.content, f"{path}.content", notices)
    return (
        replace(user_message, content=f"From {message.author}:\n{user_message.content}")
        if message.author
        else user_message
    )


def _read_reasoning(item: ReasoningInput, path: str, notices: list[Notice]) -> Message | None:
    encoded_reasoning, signed_fields = split_signed_payload(item.encrypted_content)
    text = (
        read_text_content(item.content, f"{path}.content", notices)
        or decode_reasoning(encoded_reasoning)
        or read_text_content(item.summary, f"{path}.summary", notices)
    )
    return Message("assistant", reasoning=text, signed_fields=signed_fields) if text or signed_fields else None
