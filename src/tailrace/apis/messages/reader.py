"""The Messages request schema, and its conversion to an internal `Request`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from tailrace.apis.messages.blocks import (
    AnthropicMessage,
    ContentBlock,
    OutputConfig,
    find_tool_changes,
    read_messages,
    require_field,
)
from tailrace.apis.request_fields import (
    NO_LIMIT,
    IgnoredChatFields,
    OutputFormat,
    drop_nulls,
    read_reasoning_budget,
    reject_fields,
    report_not_applied,
    validate_tools,
)
from tailrace.apis.request_limits import BoundedList, read_stop_strings
from tailrace.apis.serialization import convert_value
from tailrace.backends.request import Request
from tailrace.errors import RequestError
from tailrace.parsing.events import Notice
from tailrace.parsing.tools import Tool, ToolChoice
from tailrace.prompts.conversation import Message, ReasoningSettings


class ToolDefinition(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    input_examples: list[Any] | None = None
    cache_control: dict[str, Any] | None = None


class ToolChangeTarget(Struct):
    """The `tool` of a `tool_addition` or `tool_removal` block."""

    type: str
    name: str | None = None
    definition: ToolDefinition | None = None


class ToolChoiceField(Struct):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: str | None = None
    budget_tokens: Any = None
    display: str | None = None


class ThreadField(Struct):
    type: str | None = None


class MessagesRequest(IgnoredChatFields, kw_only=True):
    """The request body. Unknown fields are ignored, and null is equivalent to an absent field."""

    messages: Annotated[BoundedList[AnthropicMessage], Meta(min_length=1)]
    system: str | BoundedList[ContentBlock] | None = None
    tools: BoundedList[ToolDefinition] | None = None
    tool_choice: ToolChoiceField | None = None
    max_tokens: Annotated[int, Meta(ge=NO_LIMIT)] | None = None
    stop_sequences: list[str] | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the former name of `output_config.format`
    thread: ThreadField | None = None

    # Not applied: declared only so that they can be reported.
    context_management: Any = None
    container: Any = None
    mcp_servers: Any = None
    resumption: Any = None

    # Unsupported: declared only so that it can be rejected.
    compaction: Any = None


class ThreadError(RequestError):
    """The request contains only the messages since an earlier response. On this code, the SDK resends the history."""

    def __init__(self) -> None:
        message = "thread: this server keeps no state, so send the whole conversation"
        super().__init__(message, param="thread", code="thread_unsupported_request")


def read_request(api_request: MessagesRequest) -> Request:
    if api_request.thread and api_request.thread.type != "create":
        raise ThreadError
    choice = api_request.tool_choice or ToolChoiceField("auto")
    thinking, output_config = api_request.thinking or ThinkingConfig(), api_request.output_config or OutputConfig()
    reject_fields(("compaction", api_request.compaction is not None, "not supported"))
    notices = [*report_not_applied(_get_ignored_fields(api_request)), *api_request.report_ignored_fields()]
    budget = read_reasoning_budget({"thinking.budget_tokens": thinking.budget_tokens}, notices)
    messages = read_messages(api_request.system, api_request.messages, notices)
    if api_request.continue_final_message is None:
        api_request = structs.replace(api_request, continue_final_message=_resolve_prefill(messages, notices))
    definitions = {} if choice.type == "none" else _find_enabled_tools(api_request, notices)
    tools = _read_tools(definitions, notices)
    enabled = thinking.type != "disabled" if thinking.type else None
    conversation = api_request.build_conversation(
        tuple(messages), tools, ReasoningSettings(enabled, output_config.effort, thinking.type == "adaptive")
    )
    formats = {"output_config.format": output_config.format, "output_format": api_request.output_format}
    output_format = api_request.get_output_format(formats)
    tool_choice = _read_tool_choice(choice)
    max_tokens = (
        1 if api_request.max_tokens == 0 else api_request.max_tokens
    )  # an engine must generate to cache a prompt
    return Request(
        conversation=conversation,
        sampling=api_request.get_sampling_params(),
        max_tokens=None if max_tokens == NO_LIMIT else max_tokens,
        stop=read_stop_strings(api_request.stop_sequences or (), "stop_sequences"),
        tool_choice=tool_choice,
        strict_tools=frozenset(tool.name for tool in definitions.values() if tool.name and tool.strict),
        parallel_tool_calls=not (choice.disable_parallel_tool_use or tool_choice.is_named),
        calls="whole",  # a message cannot represent a partial tool call
        answer_schema=output_format.schema,
        answer_param=output_format.param,
        answer_text=output_format.text,
        thinking_budget=budget,
        model=api_request.model or "",
        cache_salt=api_request.cache_salt or "",
        tools_cache_control=next(
            filter(None, (tool.cache_control for tool in reversed(api_request.tools or ()))), None
        ),
        priority=api_request.priority or 0,
        notices=tuple(notices),
    )


def _read_tool_choice(choice: ToolChoiceField) -> ToolChoice:
    if choice.type == "tool":
        return ToolChoice.from_names(require_field(choice.name, "tool_choice.name"))
    return ToolChoice("required" if choice.type == "any" else choice.type)


def _get_ignored_fields(api_request: MessagesRequest) -> dict[str, Any]:
    return {
        "context_management": api_request.context_management,
        "container": api_request.container,
        "mcp_servers": api_request.mcp_servers or None,
        "resumption": api_request.resumption,
    }


def _resolve_prefill(messages: list[Message], notices: list[Notice]) -> bool:
    """Return whether the final message is a prefill. An assistant message with no content or calls is removed."""
    ends_with_assistant = bool(messages) and messages[-1].role == "assistant"
    if not ends_with_assistant or messages[-1].calls:
        return False
    if messages[-1].content:
        return True
    if messages.pop().reasoning:
        message = "The final assistant message holds only thinking, which cannot be continued, so it was left out."
        notices.append(Notice("not_applied", "a final message of only thinking", message))
    return False


def _find_enabled_tools(api_request: MessagesRequest, notices: list[Notice]) -> dict[str, ToolDefinition]:
    """Return the tools that remain after every addition and removal, by their paths in the request."""
    tools = {f"tools[{index}]": tool for index, tool in enumerate(api_request.tools or ())}
    paths_by_name = {tool.name: path for path, tool in tools.items()}
    disabled_paths: set[str] = set()
    for block_path, block in find_tool_changes(api_request.system, api_request.messages):
        target = convert_value(block.tool, ToolChangeTarget, path := f"{block_path}.tool")
        if block.type == "tool_addition" and target.definition:
            disabled_paths.add(paths_by_name.get(target.definition.name, ""))
            paths_by_name[target.definition.name] = definition_path = f"{path}.definition"
            tools[definition_path] = target.definition
        elif target.type != "tool_reference":  # a tool on an MCP server
            notices.append(Notice("tool_skipped", f"{path}: {target.type}"))
        elif (definition_path := paths_by_name.get(require_field(target.name, f"{path}.name"), "")) not in tools:
            raise RequestError(f"{path}: no earlier definition is named {target.name!r:.100}", param=path)
        elif block.type == "tool_addition":
            disabled_paths.discard(definition_path)
            tools[definition_path].defer_loading = None
        else:
            disabled_paths.add(definition_path)
    return {path: tool for path, tool in tools.items() if path not in disabled_paths}


def _read_tools(tools_by_path: dict[str, ToolDefinition], notices: list[Notice]) -> tuple[Tool, ...]:
    functions = []
    for path, tool in tools_by_path.items():
        if tool.type not in (None, "custom"):  # a built-in tool, whose schema only Anthropic has
            notices.append(Notice("tool_skipped", f"{path}: {tool.type}"))
            continue
        ignored_fields = {"defer_loading": tool.defer_loading, "input_examples": tool.input_examples}
        notices += [Notice("not_applied", f"{path}.{name}") for name, value in ignored_fields.items() if value]
        name = require_field(tool.name or None, f"{path}.name")
        functions.append(drop_nulls({"name": name, "description": tool.description, "parameters": tool.input_schema}))
    return validate_tools(functions)
