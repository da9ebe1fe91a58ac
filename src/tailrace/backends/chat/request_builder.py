"""Builds the upstream Chat Completions request body from a `Request`.

A Chat request is forwarded unchanged. A request on another API is translated from its conversation, and an option with
no Chat equivalent produces a notice or an error.
"""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from tailrace.backends.chat.history_rewrites import add_cache_control, move_reasoning
from tailrace.backends.request import Request
from tailrace.errors import RequestError
from tailrace.models.model import Defaults
from tailrace.parsing.events import Notice
from tailrace.parsing.tools import ToolChoice
from tailrace.prompts.conversation import Image, Message
from tailrace.repair.aggregation import Json, filter_objects
from tailrace.repair.signed_reasoning import decode_signed_fields
from tailrace.repair.tool_call_deltas import try_parse_json

# Messages and Responses fields that do not affect the output, and are undefined or mean something else on Chat.
_EXCLUDED_FIELDS = frozenset({"metadata", "client_metadata", "service_tier", "stream_options", "n"})
_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1000


def build_chat_body(request: Request, defaults: Defaults, reasoning_form: str, notices: list[Notice]) -> Json:
    """Return the upstream request body with `defaults` applied. The caller sets `model` and the streaming fields.

    Reasoning in a translated history is written in `reasoning_form`, or in `reasoning_content` if that is empty.
    """
    body = dict(request.chat_body or _translate_request(request, notices))
    if reasoning_form and not request.chat_body:
        body["messages"] = move_reasoning(body["messages"], "reasoning_content", reasoning_form)
    body |= {name: value for name, value in defaults.sampling.items() if body.get(name) is None}
    if defaults.template_variables and isinstance(request_kwargs := body.get("chat_template_kwargs") or {}, dict):
        body["chat_template_kwargs"] = {**defaults.template_variables, **request_kwargs}
    if defaults.strict_tools and (tools := filter_objects(body.get("tools"))):
        body["tools"] = [_mark_strict(tool) for tool in tools]
    return body


def _get_vendor_fields(request: Request) -> Json:
    """Return the non-standard fields of a Messages or Responses request, which the upstream may support."""
    return {name: value for name, value in request.conversation.extra_fields.items() if name not in _EXCLUDED_FIELDS}


def estimate_token_count(value: object) -> int:
    """Estimate the token count of `value` from the byte length of its strings, without a tokenizer."""
    size, pending = 0, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item.encode(errors="replace")) + 2
        elif isinstance(item, Mapping) and "image_url" in item:
            size += _TOKENS_PER_IMAGE * _BYTES_PER_TOKEN
        elif isinstance(item, Mapping):
            pending += [*item.keys(), *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
    return size // _BYTES_PER_TOKEN


def _translate_request(request: Request, notices: list[Notice]) -> Json:
    if request.plain_prompt:
        raise RequestError("model: its upstream has only a chat route, so it cannot continue a prompt", param="model")
    if request.needs_token_log:
        raise RequestError("a chat upstream's logprobs and token ids are returned only on /v1/chat/completions")
    if text_format := request.answer_text:
        message = f"{text_format.param}: a chat upstream receives this field only from /v1/chat/completions"
        raise RequestError(message, param=text_format.param)
    conversation = request.conversation
    thinking = conversation.thinking
    if request.thinking_budget is not None:
        notices.append(Notice("not_applied", "a thinking budget"))
    effort = thinking.effort
    if "enable_thinking" not in conversation.template_variables:
        if thinking.enabled is False:
            effort = "none"
        elif thinking.enabled and not effort:
            notices.append(Notice("not_applied", "thinking to be on"))
    optional = {
        "max_tokens": request.max_tokens,
        "stop": list(request.stop),
        "reasoning_effort": effort,
        "response_format": _build_response_format(request.answer_schema),
        "chat_template_kwargs": dict(conversation.template_variables),
        "cache_salt": request.cache_salt,
        "prompt_cache_key": request.prompt_cache_key,
        "priority": request.priority,
    }
    body = {"messages": list(_convert_messages(conversation.messages, notices)), **request.sampling}
    body |= {name: value for name, value in optional.items() if value}
    if thinking.preserve is not None and "preserve_thinking" not in conversation.template_variables:
        body["preserve_thinking"] = thinking.preserve
    if conversation.continue_final_message:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return _get_vendor_fields(request) | body | _build_tool_fields(request)


def _build_tool_fields(request: Request) -> Json:
    """Build the tool fields. Few servers support `allowed_tools`, so only the allowed tools are sent."""
    choice, strict_names = request.tool_choice, request.strict_tools
    tools_by_name = {tool["function"]["name"]: dict(tool) for tool in request.conversation.tools}
    if missing := [name for name in choice.allowed or () if name not in tools_by_name]:
        raise RequestError(f"tool_choice names {missing[0]!r}, which is not among the tools", param="tool_choice")
    allowed_tools = (
        tools_by_name
        if choice.allowed is None or _is_single_named_tool(choice)
        else {name: tools_by_name[name] for name in choice.allowed}
    )
    if not allowed_tools:
        return {}
    fields: Json = {
        "tools": [_mark_strict(tool) if name in strict_names else tool for name, tool in allowed_tools.items()]
    }
    if request.tools_cache_control:
        fields["tools"][-1]["cache_control"] = request.tools_cache_control
    if choice.allowed and _is_single_named_tool(choice):
        fields["tool_choice"] = {"type": "function", "function": {"name": choice.allowed[0]}}
    elif choice.mode != "auto":
        fields["tool_choice"] = choice.mode
    if not (request.parallel_tool_calls or choice.is_named):
        fields["parallel_tool_calls"] = False
    return fields


def _is_single_named_tool(choice: ToolChoice) -> bool:
    return choice.is_named and len(choice.allowed or ()) == 1


def _mark_strict(tool: Json) -> Json:
    return tool | {"function": tool["function"] | {"strict": True}} if isinstance(tool.get("function"), dict) else tool


def _build_response_format(schema: Mapping[str, Any] | None) -> Json | None:
    if schema is None:
        return None
    if schema in ({}, {"type": "object"}):
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _convert_messages(messages: tuple[Message, ...], notices: list[Notice]) -> Iterator[Json]:
    """Yield Chat messages. A tool message cannot hold images, so they follow the tool results in a user message."""
    for role, group in groupby(messages, key=lambda message: message.role):
        image_parts: list[Json] = []
        for message in group:
            if role == "assistant":
                chat_message = _convert_assistant_message(message, notices)
            elif role == "tool":
                text = "\n".join(part if isinstance(part, str) else "[image]" for part in message.get_parts())
                image_parts += map(_convert_content_part, message.images)
                chat_message = {"role": role, "tool_call_id": message.call_id, "content": text}
            else:
                chat_message = {
                    "role": role,
                    "content": list(map(_convert_content_part, message.get_parts()))
                    if message.images
                    else message.content,
                }
            yield add_cache_control(chat_message, message.cache_control)
        if image_parts:
            yield {"role": "user", "content": image_parts}


def _convert_content_part(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not part.url:
        raise RequestError(f"{part.path}: file ids are not supported, so send the image data", param=part.path)
    return {"type": "image_url", "image_url": {"url": part.url} | ({"detail": part.detail} if part.detail else {})}


def _convert_assistant_message(message: Message, notices: list[Notice]) -> Json:
    message_fields, call_fields = decode_signed_fields(message.signed_fields)
    chat_message = message_fields | {"role": "assistant", "content": message.content or (None if message.calls else "")}
    if message.reasoning:
        chat_message["reasoning_content"] = message.reasoning
    if message.calls:
        chat_message["tool_calls"] = [
            call_fields.get(call.id, {})
            | {"id": call.id, "type": "function"}
            | {"function": {"name": call.name, "arguments": _sanitize_arguments(call.arguments, notices)}}
            for call in message.calls
        ]
    return chat_message


def _sanitize_arguments(arguments: str, notices: list[Notice]) -> str:
    """Replace invalid `arguments` with `{}`. Agents resend truncated calls, which most servers reject on every turn."""
    if isinstance(try_parse_json(arguments), dict):
        return arguments
    if arguments.strip():
        notices.append(Notice("history_arguments_dropped", arguments))
    return "{}"
