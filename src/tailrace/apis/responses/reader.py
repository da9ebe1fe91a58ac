"""The Responses request schema, and its conversion to an internal `Request`."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from tailrace.apis.logprobs import TokenOptions, TopLogprobsCount
from tailrace.apis.request_fields import (
    IgnoredChatFields,
    OutputFormat,
    drop_nulls,
    read_reasoning_budget,
    read_token_limit,
    reject_fields,
    report_not_applied,
)
from tailrace.apis.request_limits import BoundedList
from tailrace.apis.responses.input_items import read_input
from tailrace.apis.responses.tool_mapping import index_tools_by_flat_name
from tailrace.apis.responses.tool_registry import ToolRegistry, read_tool_choice
from tailrace.apis.serialization import convert_value
from tailrace.apis.writer_utils import JsonObject
from tailrace.backends.request import Request
from tailrace.parsing.events import Notice
from tailrace.parsing.tools import ChoiceMode
from tailrace.prompts.conversation import Message, ReasoningSettings

_DEFAULT_COMPACT_RATIO = 0.75  # of the context length; the rest is for the summary


class ReasoningOptions(Struct):
    effort: str | None = None
    summary: Any = None
    context: Any = None
    max_tokens: Any = None
    experimental: Any = None


class TextFormat(OutputFormat):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: Any = None


class _ConfigurationUpdate(Struct):
    """An input item that overrides the request's settings. `ToolRegistry` reads its `tools`."""

    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None


class _PromptCacheOptions(Struct):
    prewarm: bool | None = None


class ConversationReference(Struct):
    id: str


class ContextManagement(Struct):
    type: Literal["compaction"]
    compact_threshold: Annotated[int, Meta(ge=1)] | None = None


class ResponsesRequest(IgnoredChatFields, kw_only=True):
    """The request body. Unknown fields are ignored, and null is equivalent to an absent field."""

    input: str | BoundedList[dict[str, Any]] | None = None
    instructions: str | None = None
    tools: BoundedList[dict[str, Any]] | None = None
    tool_choice: ChoiceMode | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    conversation: str | ConversationReference | None = None
    context_management: BoundedList[ContextManagement] | None = None
    generate: bool | None = None
    include: list[str] | None = None
    top_logprobs: TopLogprobsCount | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    # Declared only so that they can be echoed in the response.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    # Read by the WebSocket transport, and declared only so that a chat upstream does not receive them.
    type: Any = None
    stream_id: Any = None

    # Unsupported: declared only so that they can be reported or rejected.
    max_tokens: Any = None
    max_tool_calls: int | None = None
    truncation: str | None = None
    prompt: Any = None
    background: bool | None = None
    moderation: Any = None

    def get_token_options(self) -> TokenOptions:
        is_requested = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        logprobs = (self.top_logprobs or 0) if is_requested else None
        return TokenOptions(logprobs, bool(self.return_token_ids), bool(self.return_tokens_as_token_ids))

    def get_conversation_id(self) -> str | None:
        return self.conversation.id if isinstance(self.conversation, ConversationReference) else self.conversation

    def get_compact_threshold(self, context_length: int) -> float:
        """Return the prompt length in tokens above which `context_management` compacts the history."""
        default = context_length * _DEFAULT_COMPACT_RATIO or math.inf
        return min((entry.compact_threshold or default for entry in self.context_management or ()), default=math.inf)

    def get_input_items(self) -> list[JsonObject]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []


def read_request(api_request: ResponsesRequest, tool_registry: ToolRegistry, first_index: int = 0) -> Request:
    """Convert `api_request`, after updating its `reasoning` and `text` from any `configuration_update` items."""
    _reject_unsupported_fields(api_request)
    _apply_configuration_updates(api_request, first_index)
    notices = [
        *report_not_applied(_get_ignored_fields(api_request)),
        *api_request.report_ignored_fields(),
        *tool_registry.notices,
    ]
    if api_request.conversation and api_request.store is False:
        message = "The request has store: false, so this turn was not added to the conversation."
        notices.append(Notice("not_applied", "conversation", message))
    budget = read_reasoning_budget(
        {"reasoning.max_tokens": api_request.reasoning and api_request.reasoning.max_tokens}, notices
    )
    instructions = [Message("system", api_request.instructions)] if api_request.instructions else []
    messages = (*instructions, *read_input(api_request.get_input_items(), tool_registry, notices, first_index))
    reject_fields(("input", not messages and api_request.generate is not False, "there are no messages"))
    conversation = api_request.build_conversation(messages, tool_registry.get_functions(), _read_thinking(api_request))
    output_format = api_request.get_output_format(
        {"text.format": api_request.text.format if api_request.text else None}
    )
    tool_choice = read_tool_choice(api_request.tool_choice, index_tools_by_flat_name(tool_registry.definitions))
    return Request(
        conversation=conversation,
        sampling=api_request.get_sampling_params(),
        max_tokens=read_token_limit({"max_output_tokens": api_request.max_output_tokens}),
        tool_choice=tool_choice,
        strict_tools=frozenset(tool_registry.strict_names),
        parallel_tool_calls=api_request.parallel_tool_calls is not False and not tool_choice.is_named,
        answer_schema=output_format.schema,
        answer_param=output_format.param,
        answer_text=output_format.text,
        thinking_budget=budget,
        wants_ids=api_request.get_token_options().needs_ids,
        logprobs=api_request.get_token_options().logprobs,
        model=api_request.model or "",
        cache_salt=api_request.cache_salt or "",
        prompt_cache_key=api_request.prompt_cache_key or "",
        priority=api_request.priority or 0,
        notices=tuple(notices),
    )


def _apply_configuration_updates(api_request: ResponsesRequest, first_index: int) -> None:
    for index, item in enumerate(api_request.get_input_items(), first_index):
        if item.get("type") != "configuration_update":
            continue
        update = convert_value(item, _ConfigurationUpdate, f"input[{index}]")
        if update.reasoning:
            changes = drop_nulls(structs.asdict(update.reasoning))
            api_request.reasoning = structs.replace(api_request.reasoning or ReasoningOptions(), **changes)
        if update.text:
            changes = drop_nulls(structs.asdict(update.text))
            api_request.text = structs.replace(api_request.text or TextOptions(), **changes)


def is_prewarm_request(request: Request) -> bool:
    """Read `prompt_cache_options.prewarm`. The field is undeclared, so that a chat upstream receives its other keys."""
    options = request.conversation.extra_fields.get("prompt_cache_options") or {}
    return bool(convert_value(options, _PromptCacheOptions, "prompt_cache_options").prewarm)


def build_tool_registry(api_request: ResponsesRequest, first_index: int = 0) -> ToolRegistry:
    """Build the tool registry. It is separate from the `Request` because the response echoes the original tools."""
    if api_request.tool_choice == "none":
        return ToolRegistry([], [])
    return ToolRegistry(api_request.tools, api_request.get_input_items(), first_index)


def build_echo_fields(api_request: ResponsesRequest, tool_registry: ToolRegistry, request: Request) -> JsonObject:
    """Return the request fields that the response echoes. The writer supplies defaults for the others."""
    controls = ("instructions", "tool_choice", "parallel_tool_calls", "top_logprobs")
    labels = ("metadata", "safety_identifier", "prompt_cache_key")
    sampling = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
    echo = {name: getattr(api_request, name) for name in (*controls, *labels, *sampling)}
    echo |= {"tools": tool_registry.definitions, "max_output_tokens": request.max_tokens}
    echo |= {"store": api_request.store is not False, "previous_response_id": api_request.previous_response_id}
    if conversation_id := api_request.get_conversation_id():
        echo["conversation"] = {"id": conversation_id}
    if api_request.reasoning:
        echo["reasoning"] = {"effort": api_request.reasoning.effort, "summary": None}
    if api_request.text and api_request.text.format:
        echo["text"] = {"format": _build_echo_format(api_request.text.format)}
    return drop_nulls(echo)


def _build_echo_format(text_format: TextFormat) -> JsonObject:
    if text_format.type == "text" or text_format.schema is None:
        return {"type": text_format.type or "text"}
    return structs.asdict(text_format) | {
        "type": "json_schema",
        "name": text_format.name or "",
        "strict": bool(text_format.strict),
    }


def _reject_unsupported_fields(api_request: ResponsesRequest) -> None:
    reject_fields(
        ("prompt", api_request.prompt, "this server stores no prompts, so send the text in instructions or input"),
        ("background", api_request.background, "not supported, so wait for the reply or stream it"),
        ("moderation", api_request.moderation is not None, "not supported"),
    )


def _get_ignored_fields(api_request: ResponsesRequest) -> dict[str, Any]:
    reasoning = api_request.reasoning or ReasoningOptions()
    return {
        "max_tokens": api_request.max_tokens,
        "max_tool_calls": api_request.max_tool_calls,
        "truncation": None if api_request.truncation == "disabled" else api_request.truncation,
        "text.verbosity": api_request.text and api_request.text.verbosity,
        "reasoning.summary": reasoning.summary,
        "reasoning.experimental": reasoning.experimental,
        "reasoning.context": None if reasoning.context == "auto" else reasoning.context,
    }


def _read_thinking(api_request: ResponsesRequest) -> ReasoningSettings:
    effort = api_request.reasoning.effort if api_request.reasoning else None
    if not effort:
        return ReasoningSettings()
    return ReasoningSettings(enabled=False) if effort == "none" else ReasoningSettings(enabled=True, effort=effort)
