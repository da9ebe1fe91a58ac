"""The Chat Completions request schema, and its conversion to an internal `Request`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tailrace.apis.content_parts import Content, HistoryBuilder, read_assistant_content, read_message
from tailrace.apis.logprobs import TokenOptions, TopLogprobsCount
from tailrace.apis.request_fields import (
    AllowedTools,
    CommonFields,
    OutputFormat,
    Schema,
    build_past_call,
    drop_nulls,
    read_reasoning_budget,
    read_token_limit,
    reject_fields,
    report_not_applied,
    validate_tools,
)
from tailrace.apis.request_limits import BoundedList, ChoiceCount, read_stop_strings
from tailrace.apis.serialization import convert_value
from tailrace.backends.request import Request
from tailrace.errors import RequestError
from tailrace.parsing.events import Notice
from tailrace.parsing.tools import CUSTOM_TOOL_SCHEMA, ChoiceMode, Tool, ToolChoice
from tailrace.prompts.conversation import HistoryToolCall, Message, MessageRole, ReasoningSettings


class ChatFunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ChatCustomCall(Struct):
    name: str
    input: str | None = None


class ChatToolCall(Struct):
    id: str | None = None
    function: ChatFunctionCall | None = None
    custom: ChatCustomCall | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: BoundedList[ChatToolCall] | None = None
    tool_call_id: str | None = None
    function_call: ChatFunctionCall | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: Schema


class ResponseFormat(OutputFormat):
    json_schema: NamedSchema | None = None

    def get_output_schema(self, path: str) -> Schema | None:
        if self.type != "json_schema":
            return super().get_output_schema(path)
        if self.json_schema is None:
            raise RequestError(f"{path}.json_schema: this field is required", param=f"{path}.json_schema")
        return self.json_schema.schema


class ThinkingOptions(Struct):
    """The fields of Anthropic's `thinking` and OpenRouter's `reasoning`, which clients also send to this API."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Any = None
    max_tokens: Any = None
    clear_thinking: bool | None = None  # Z.ai's negation of `preserve_thinking`
    keep: Any = None  # "all" is Moonshot's form of `preserve_thinking`


class _ChatToolType(Struct):
    type: Literal["function", "custom"] | None = None


class _ChatToolName(Struct):
    name: str


class ChatRequest(CommonFields, kw_only=True):
    """The request body. Unknown fields are ignored, and null is equivalent to an absent field."""

    messages: Annotated[BoundedList[ChatMessage], Meta(min_length=1)]
    tools: BoundedList[dict[str, Any]] | None = None
    tool_choice: ChoiceMode | dict[str, Any] | None = None
    functions: BoundedList[dict[str, Any]] | None = None  # the legacy form of `tools`
    function_call: Literal["auto", "none"] | _ChatToolName | None = None  # the legacy form of `tool_choice`
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    stream_options: StreamOptions | None = None
    n: ChoiceCount | None = None
    logprobs: bool | TopLogprobsCount | None = None  # an integer also sets `top_logprobs`, as in /v1/completions
    top_logprobs: TopLogprobsCount | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    # Clients send these by default, so they are applied or reported but never rejected.
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    thinking: ThinkingOptions | bool | None = None
    reasoning: ThinkingOptions | bool | None = None
    thinking_budget: Any = None
    thinking_token_budget: Any = None
    verbosity: Any = None

    # Unsupported: declared only so that they can be rejected.
    prompt_logprobs: int | None = None
    modalities: list[str] | None = None
    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None

    def get_token_options(self) -> TokenOptions:
        alternatives = self.top_logprobs or (0 if self.logprobs is True else self.logprobs)
        logprobs = alternatives if self.logprobs else None
        return TokenOptions(logprobs, bool(self.return_token_ids), bool(self.return_tokens_as_token_ids))


def read_request(chat: ChatRequest, *, needs_ids: bool = False) -> Request:
    _reject_unsupported_fields(chat)
    chat = _convert_legacy_functions(chat)
    notices = [*report_not_applied({"verbosity": chat.verbosity}), *chat.report_ignored_fields()]
    budget = read_reasoning_budget(_get_budget_fields(chat), notices)
    messages = _read_messages(chat.messages, notices)
    tools = () if chat.tool_choice == "none" else _read_tools(chat.tools or [], notices)
    stops = [chat.stop] if isinstance(chat.stop, str) else chat.stop or []
    conversation = chat.build_conversation(messages, tools, _read_thinking(chat))
    output_format = chat.get_output_format({"response_format": chat.response_format})
    tool_choice = _read_tool_choice(chat.tool_choice)
    limits = {"max_completion_tokens": chat.max_completion_tokens, "max_tokens": chat.max_tokens}
    token_options = chat.get_token_options()
    return Request(
        conversation=conversation,
        sampling=chat.get_sampling_params(),
        max_tokens=read_token_limit(limits),
        stop=read_stop_strings(stops, "stop"),
        tool_choice=tool_choice,
        strict_tools=frozenset(tool["function"]["name"] for tool in tools if tool["function"].get("strict")),
        parallel_tool_calls=chat.parallel_tool_calls is not False and not tool_choice.is_named,
        answer_schema=output_format.schema,
        answer_param=output_format.param,
        answer_text=output_format.text,
        thinking_budget=budget,
        wants_ids=needs_ids or token_options.needs_ids,
        logprobs=token_options.logprobs,
        model=chat.model or "",
        cache_salt=chat.cache_salt or "",
        priority=chat.priority or 0,
        notices=tuple(notices),
    )


def _reject_unsupported_fields(chat: ChatRequest) -> None:
    reject_fields(
        ("top_logprobs", chat.top_logprobs and not chat.logprobs, "requires logprobs to be true"),
        ("prompt_logprobs", chat.prompt_logprobs is not None, "not supported; send echo to /v1/completions"),
        ("functions", chat.functions and (chat.tools or chat.tool_choice), "cannot be sent with tools or tool_choice"),
        ("function_call", isinstance(chat.function_call, _ChatToolName) and not chat.functions, "requires functions"),
        ("modalities", set(chat.modalities or ()) - {"text"}, "only 'text' is supported"),
        ("audio", chat.audio is not None, "not supported"),
        ("web_search_options", chat.web_search_options is not None, "not supported"),
        ("moderation", chat.moderation is not None, "not supported"),
    )


def _convert_legacy_functions(chat: ChatRequest) -> ChatRequest:
    """Convert `functions` and `function_call`. The legacy response has one `function_call`, so only one is allowed."""
    if not chat.functions:
        return chat
    choice = chat.function_call
    return replace(
        chat,
        tools=[{"type": "function", "function": function} for function in chat.functions],
        tool_choice={"function": {"name": choice.name}} if isinstance(choice, _ChatToolName) else choice,
        parallel_tool_calls=False,
    )


def _get_budget_fields(chat: ChatRequest) -> dict[str, Any]:
    return {
        "thinking_budget": chat.thinking_budget,
        "thinking_token_budget": chat.thinking_token_budget,
        "thinking.budget_tokens": _normalize_thinking_options(chat.thinking).budget_tokens,
        "reasoning.max_tokens": _normalize_thinking_options(chat.reasoning).max_tokens,
    }


def _read_thinking(chat: ChatRequest) -> ReasoningSettings:
    thinking, reasoning = _normalize_thinking_options(chat.thinking), _normalize_thinking_options(chat.reasoning)
    effort = chat.reasoning_effort or reasoning.effort
    switches = (  # in order of precedence
        chat.enable_thinking,
        thinking.type != "disabled" if thinking.type else thinking.enabled,
        reasoning.enabled,
        effort != "none" if effort else None,
    )
    enabled = next((switch for switch in switches if isinstance(switch, bool)), None)
    is_adaptive = thinking.type == "adaptive" and chat.enable_thinking is None
    preserve = None if thinking.clear_thinking is None else not thinking.clear_thinking
    return ReasoningSettings(
        enabled, None if effort == "none" else effort, is_adaptive, thinking.keep == "all" or preserve
    )


def _normalize_thinking_options(value: ThinkingOptions | bool | None) -> ThinkingOptions:
    return value if isinstance(value, ThinkingOptions) else ThinkingOptions(enabled=value)


def _read_tools(tools: list[dict[str, Any]], notices: list[Notice]) -> tuple[Tool, ...]:
    functions = []
    for index, tool in enumerate(tools):
        reject_fields(
            (f"tools[{index}]", tool.get("type") == "namespace", "only /v1/responses takes a namespace of tools")
        )
        function, custom = tool.get("function"), tool.get("custom")
        if isinstance(custom, dict):
            message = f"The custom tool at tools[{index}] was shown to the model as a function that takes one string."
            notices.append(Notice("not_applied", f"tools[{index}].custom", message))
            function = {
                "name": custom.get("name"),
                "description": custom.get("description"),
                "parameters": CUSTOM_TOOL_SCHEMA,
            }
        if isinstance(function, dict):
            tool = {"type": "function", "function": drop_nulls(function)}
        functions.append(tool)
    return validate_tools(functions)


def _read_messages(messages: list[ChatMessage], notices: list[Notice]) -> tuple[Message, ...]:
    last_user_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    history = HistoryBuilder()
    for index, message in enumerate(messages):
        path = f"messages[{index}]"
        if message.role == "user":
            history.add_user_message(message.content, f"{path}.content", notices, is_last_user=index == last_user_index)
        elif message.role == "assistant":
            history.add_messages(_read_assistant_message(message, path, notices))
        else:
            role: MessageRole = "tool" if message.role in ("tool", "function") else "system"
            history.add_messages(
                read_message(role, message.content, f"{path}.content", notices, call_id=message.tool_call_id or "")
            )
    return tuple(history.build_messages())


def _read_assistant_message(message: ChatMessage, path: str, notices: list[Notice]) -> Message:
    """Convert an assistant message. If several fields contain reasoning they are duplicates, so the first is used."""
    parsed_content = read_assistant_content(message.content or message.refusal, f"{path}.content", notices)
    calls = tuple(
        _read_tool_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(message.tool_calls or ())
    )
    if message.function_call and not calls:
        calls = (build_past_call(None, message.function_call.name, message.function_call.arguments),)
    return Message(
        "assistant",
        parsed_content.content,
        message.reasoning_content or message.reasoning or parsed_content.reasoning,
        calls,
    )


def _read_tool_call(call: ChatToolCall, path: str) -> HistoryToolCall:
    if call.function:
        return build_past_call(call.id, call.function.name, call.function.arguments)
    if call.custom:
        return build_past_call(call.id, call.custom.name, {"input": call.custom.input or ""})
    raise RequestError(f"{path}.function: this field is required", param=f"{path}.function")


def _read_tool_choice(tool_choice: ChoiceMode | dict[str, Any] | None) -> ToolChoice:
    if not isinstance(tool_choice, dict):
        return ToolChoice(tool_choice or "auto")
    if tool_choice.get("type") == "allowed_tools":
        path = "tool_choice.allowed_tools"
        return convert_value(tool_choice.get("allowed_tools"), AllowedTools, path).to_tool_choice(path, _get_tool_names)
    return ToolChoice.from_names(*_get_tool_names(tool_choice, "tool_choice"))


def _get_tool_names(tool: dict[str, Any], path: str) -> list[str]:
    tool_type = convert_value(tool, _ChatToolType, path).type or "function"
    return [convert_value(tool.get(tool_type, {}), _ChatToolName, f"{path}.{tool_type}").name]
