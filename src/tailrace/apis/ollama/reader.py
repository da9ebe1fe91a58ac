"""The request schemas of `/api/chat` and `/api/generate`, and their conversion to an internal `Request`.

Ollama's own client sends a field's zero value when it is unset, so an empty string or list is equivalent to null.
"""

from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from msgspec import Struct

from tailrace.apis.content_parts import ContentPart, HistoryBuilder, read_message
from tailrace.apis.logprobs import TopLogprobsCount
from tailrace.apis.request_fields import (
    CommonFields,
    IgnoredChatFields,
    OutputFormat,
    SamplingFields,
    Schema,
    build_past_call,
    drop_nulls,
    reject_fields,
    report_not_applied,
    validate_tools,
)
from tailrace.apis.request_limits import BoundedList, check_count, read_stop_strings
from tailrace.apis.serialization import convert_value
from tailrace.backends.request import PlainPrompt, Request
from tailrace.errors import RequestError
from tailrace.parsing.events import Notice
from tailrace.parsing.tools import Tool
from tailrace.prompts.conversation import HistoryToolCall, Message, ReasoningSettings

_MAX_OPTIONS = 256  # each unknown option becomes a notice
_RANDOM_SEED = -1
_APPLIED_OPTIONS = frozenset({*SamplingFields.__struct_fields__, "repeat_penalty", "num_predict", "stop"})
# Ollama's images have no media type, and some chat upstreams check the one in a `data:` URL.
_IMAGE_TYPES_BY_BASE64_PREFIX = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}


class OllamaFunctionCall(Struct):
    name: str
    arguments: dict[str, Any] | str | None = None


class OllamaToolCall(Struct):
    function: OllamaFunctionCall
    id: str | None = None


class OllamaMessage(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: BoundedList[str] | None = None
    tool_calls: BoundedList[OllamaToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Options(CommonFields, kw_only=True):
    num_predict: int | None = None
    stop: list[str] | None = None


class OllamaRequest(IgnoredChatFields, kw_only=True):
    """The fields of both routes. Unknown fields are ignored."""

    format: Schema | str | None = None
    options: dict[str, Any] | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobsCount | None = None

    # Reported as not applied. The last two are Chat Completions fields.
    keep_alive: Any = None
    runner: Any = None
    truncate: bool | None = None
    shift: bool | None = None
    tool_choice: Any = None
    max_tokens: Any = None

    def report_ignored_fields(self) -> list[Notice]:
        names = ("runner", "truncate", "shift", "tool_choice", "max_tokens")
        fields = {"keep_alive": self.keep_alive} | {name: getattr(self, name) or None for name in names}
        return [*super().report_ignored_fields(), *report_not_applied(fields)]


class OllamaChatRequest(OllamaRequest, kw_only=True):
    messages: BoundedList[OllamaMessage] | None = None
    tools: BoundedList[dict[str, Any]] | None = None


class OllamaGenerateRequest(OllamaRequest, kw_only=True):
    prompt: str | None = None
    system: str | None = None
    images: BoundedList[str] | None = None
    raw: bool | None = None

    # Unsupported: declared only so that they can be rejected.
    suffix: str | None = None
    template: str | None = None
    context: list[Any] | None = None


def read_chat_request(chat: OllamaChatRequest) -> Request:
    notices: list[Notice] = []
    messages = _read_messages(chat.messages or [], notices)
    if messages and (last := messages[-1]).role == "assistant" and chat.continue_final_message is None:
        chat.continue_final_message = bool(last.content) and not last.calls  # Ollama continues a final message
    return _build_request(chat, messages, validate_tools(map(_normalize_tool, chat.tools or ())), notices)


def read_generate_request(generate: OllamaGenerateRequest) -> Request:
    reject_fields(
        ("suffix", generate.suffix, "not supported; use /infill, or send raw with the model's own infill tokens"),
        ("template", generate.template, "not supported; render the prompt in the client, and send raw"),
        ("context", generate.context, "not supported; send the conversation to /api/chat"),
    )
    notices: list[Notice] = []
    if generate.raw:
        request = _build_request(generate, (), (), notices)
        reject_fields(
            ("system", generate.system, "cannot be combined with raw"),
            ("images", generate.images, "cannot be combined with raw"),
            (request.answer_param, request.answer_schema is not None, "cannot be combined with raw"),
        )
        all_notices = (*request.notices, *report_not_applied({"think": generate.think}))
        return replace(request, plain_prompt=PlainPrompt(generate.prompt or ""), notices=all_notices)
    content = _build_content(generate.prompt, generate.images)
    user_message = read_message("user", content, "images", notices, is_last_user=True)
    system_messages = (Message("system", generate.system),) if generate.system else ()
    return _build_request(generate, (*system_messages, user_message), (), notices)


def report_options(options: dict[str, Any] | None, applied_names: frozenset[str] = frozenset()) -> list[Notice]:
    """Return a `not_applied` notice for each option that is not in `applied_names`, such as `num_ctx`."""
    check_count(len(options or ()), _MAX_OPTIONS, "entries", "options")
    return report_not_applied(
        {f"options.{name}": value for name, value in (options or {}).items() if name not in applied_names}
    )


def _build_request(
    api_request: OllamaRequest, messages: tuple[Message, ...], tools: tuple[Tool, ...], notices: list[Notice]
) -> Request:
    reject_fields(("top_logprobs", api_request.top_logprobs and not api_request.logprobs, "requires logprobs"))
    notices += [*api_request.report_ignored_fields(), *report_options(api_request.options, _APPLIED_OPTIONS)]
    options = _read_options(api_request.options or {})
    output_format = api_request.get_output_format({"format": _read_format(api_request.format)})
    return Request(
        conversation=api_request.build_conversation(messages, tools, _read_think(api_request.think)),
        sampling=api_request.get_sampling_params() | options.get_sampling_params(),
        max_tokens=max(options.num_predict or 0, 0) or None,  # in Ollama, only a positive value is a limit
        stop=read_stop_strings(options.stop or (), "options.stop"),
        strict_tools=frozenset(tool["function"]["name"] for tool in tools if tool["function"].get("strict")),
        answer_schema=output_format.schema,
        answer_param=output_format.param,
        answer_text=output_format.text,
        logprobs=(api_request.top_logprobs or 0) if api_request.logprobs else None,
        calls="whole",  # a call's arguments are an object, which cannot be partial
        model=api_request.model or "",
        cache_salt=api_request.cache_salt or "",
        priority=api_request.priority or 0,
        notices=tuple(notices),
    )


def _read_options(values: dict[str, Any]) -> _Options:
    """Validate the options that are applied. As in Ollama, an integer may be written as `40.0`."""
    applied_values = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in values.items()
        if name in _APPLIED_OPTIONS and (name, value) != ("seed", _RANDOM_SEED)
    }
    return convert_value(applied_values, _Options, "options")


def _read_format(value: Schema | str | None) -> OutputFormat | None:
    if isinstance(value, dict):
        return OutputFormat("json_schema", value)
    reject_fields(("format", value not in (None, "", "json"), 'must be "json" or a JSON Schema object'))
    return OutputFormat("json_object") if value else None


def _read_think(think: bool | str | None) -> ReasoningSettings:
    if not isinstance(think, str):
        return ReasoningSettings(think)
    return ReasoningSettings(False) if think == "none" else ReasoningSettings(True if think else None, think or None)


def _normalize_tool(tool: dict[str, Any]) -> Tool:
    """Convert the schemas that Ollama's clients write to valid JSON Schema.

    The Go client sends `"type": ""` and `"properties": null`. The Python client writes a union as `"integer, string"`.
    """
    if not isinstance(function := tool.get("function"), dict):
        return tool
    function = drop_nulls(function)
    if isinstance(parameters := function.get("parameters"), dict):
        parameters = function["parameters"] = drop_nulls(parameters) | {"type": parameters.get("type") or "object"}
        properties = parameters.get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            if isinstance(schema, dict) and isinstance(schema.get("type"), str) and ", " in schema["type"]:
                schema["type"] = sorted(schema["type"].split(", "))
    return {"type": "function", "function": function}


def _build_content(text: str | None, images: list[str] | None) -> str | list[ContentPart]:
    """Return the images followed by the text, which is Ollama's order. Part indexes then equal image indexes."""
    if not images:
        return text or ""
    parts = [ContentPart("image_url", image_url=_build_data_url(image)) for image in images]
    return [*parts, ContentPart("text", text)] if text else parts


def _build_data_url(image: str) -> str:
    if image.startswith("data:"):
        return image
    return f"data:image/{_IMAGE_TYPES_BY_BASE64_PREFIX.get(image[:4], 'png')};base64,{image}"


def _read_messages(messages: list[OllamaMessage], notices: list[Notice]) -> tuple[Message, ...]:
    roles = [message.role.lower() for message in messages]
    last_user_index = max((index for index, role in enumerate(roles) if role == "user"), default=None)
    history, matcher = HistoryBuilder(), _CallMatcher()
    for index, (role, message) in enumerate(zip(roles, messages, strict=True)):
        content, path = _build_content(message.content, message.images), f"messages[{index}].images"
        if role == "user":
            history.add_user_message(content, path, notices, is_last_user=index == last_user_index)
        elif role == "assistant":
            calls = matcher.add_calls(message.tool_calls or [])
            text_message = read_message("assistant", content, path, notices)
            history.add_messages(replace(text_message, reasoning=message.thinking or "", calls=calls))
        elif role == "tool":
            history.add_messages(read_message("tool", content, path, notices, call_id=matcher.match_result(message)))
        elif role in ("system", "developer"):
            history.add_messages(read_message("system", content, path, notices))
        else:
            path = f"messages[{index}].role"
            raise RequestError(f"{path}: must be system, user, assistant or tool", param=path)
    return tuple(history.build_messages())


class _CallMatcher:
    """Links results to calls by id. Most clients send no ids, and identify a result by `tool_name` or by its order."""

    def __init__(self) -> None:
        self._call_count = 0
        self._ids_by_name: defaultdict[str, deque[str]] = defaultdict(deque)  # the key "" has every call
        self._unanswered_ids: set[str] = set()

    def add_calls(self, tool_calls: list[OllamaToolCall]) -> tuple[HistoryToolCall, ...]:
        """Convert the calls of an assistant message. A call with no id gets one that depends only on its index."""
        calls = tuple(
            build_past_call(call.id or f"call_{index}", call.function.name, call.function.arguments)
            for index, call in enumerate(tool_calls, self._call_count)
        )
        if calls:
            self._call_count += len(calls)
            self._unanswered_ids = {call.id for call in calls}
            self._ids_by_name.clear()
        for call in calls:
            self._ids_by_name[call.name].append(call.id)
            self._ids_by_name[""].append(call.id)
        return calls

    def match_result(self, result: OllamaMessage) -> str:
        """Return the id of the call that `result` answers: by its id, else by its name, else the first unanswered."""
        call_id = result.tool_call_id or ""
        for candidates in (self._ids_by_name[result.tool_name or ""], self._ids_by_name[""]):
            while candidates and call_id not in self._unanswered_ids:
                call_id = candidates.popleft()
        self._unanswered_ids.discard(call_id)
        return call_id
