"""The placeholder that replaces a call which cannot be sent: the token limit truncated it, or no retry could parse it.

If such a call is dropped, most agents take the reply as the final answer and stop. If its partial arguments are sent,
some clients close the JSON and run it. The placeholder has the tool's name and none of the model's arguments:

    write_file {"tailrace_error": "This call was not executed, because ..."}

The client rejects it for a missing parameter, and returns that error as the tool's result. So the agent continues, and
the model reads the cause in its history. The alternatives stop some clients: arguments that are not JSON stop
LangGraph, and an invented tool name makes OpenAI's Agents SDK raise an error.
"""

import json
from collections.abc import Mapping
from typing import Any, Final

from tailrace.backends.recovery.policy import PLACEHOLDER_ERROR_KEY
from tailrace.backends.recovery.turn import Turn
from tailrace.backends.request import Request
from tailrace.dialects.writer import generate_call_id
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, CallStatus, Event
from tailrace.parsing.reply import Call
from tailrace.parsing.schema import Schema
from tailrace.parsing.tools import CUSTOM_TOOL_SCHEMA
from tailrace.repair.aggregation import filter_objects

TRUNCATION_ERROR: Final = (
    "This call was not executed, because the reply ended inside its arguments, probably at the token limit. "
    "Make a shorter call, or split the work into several calls."
)
SYNTAX_ERROR: Final = "This call was not executed, because its arguments could not be parsed. Make the call again."
_MAX_CONSECUTIVE_PLACEHOLDERS: Final = 2  # a limit that no call fits in would otherwise make an agent loop forever


def add_placeholder_call(turn: Turn, tool_name: str, error: str, status: CallStatus) -> list[Event]:
    """Add a placeholder to `turn.sent_calls` and return its events, or return none if it is unsafe or of no use."""
    request = turn.request
    if (
        not turn.can_call
        or _has_named_tool_choice(request)  # the client reads the arguments as structured output, and runs no tool
        or not _has_mandatory_parameter(turn.schemas.get(tool_name, {}), is_strict=_is_strict(request, tool_name))
        or _is_history_looping(request)
    ):
        return []
    index, arguments = len(turn.sent_calls), json.dumps({PLACEHOLDER_ERROR_KEY: error})
    call_id = generate_call_id(turn.dialect, tool_name, index) if request.chat_body else None
    turn.sent_calls.append(Call(tool_name, arguments))
    return [CallStart(index, tool_name, call_id), CallArguments(index, arguments), CallEnd(index, status, call_id)]


def _has_named_tool_choice(request: Request) -> bool:
    proxied_choice = (request.chat_body or {}).get("tool_choice")
    return request.tool_choice.is_named or (isinstance(proxied_choice, dict) and "function" in proxied_choice)


def _is_strict(request: Request, tool_name: str) -> bool:
    functions = filter_objects([tool.get("function") for tool in filter_objects(list(request.conversation.tools))])
    return tool_name in request.strict_tools or any(
        function.get("name") == tool_name and function.get("strict") for function in functions
    )


def _has_mandatory_parameter(parameters: Mapping[str, Any], *, is_strict: bool) -> bool:
    """Return whether the tool has a required parameter for which the client has no default.

    A strict schema lists every parameter as required. An optional one is then nullable or has a `default`, except for
    a list or a dict from a default factory. A custom tool's input is not validated at all.
    """
    if parameters == CUSTOM_TOOL_SCHEMA:
        return False
    schema = Schema(parameters)
    optional_types = {"null", "array", "object"} if is_strict else {"null"}
    return any(
        key in schema.required - {PLACEHOLDER_ERROR_KEY}
        and not (isinstance(node, Mapping) and "default" in node)
        and Schema(node, parameters).json_types.isdisjoint(optional_types)
        for key, node in (schema.properties or {}).items()
    )


def _is_history_looping(request: Request) -> bool:
    """Return whether each of the last `_MAX_CONSECUTIVE_PLACEHOLDERS` assistant turns has a placeholder."""
    calls_by_turn: list[object]
    if request.chat_body:
        messages = filter_objects(request.chat_body["messages"])
        calls_by_turn = [message.get("tool_calls") for message in messages if message.get("role") == "assistant"]
    else:
        calls_by_turn = [message.calls for message in request.conversation.messages if message.role == "assistant"]
    recent_calls = calls_by_turn[-_MAX_CONSECUTIVE_PLACEHOLDERS:]
    return sum(PLACEHOLDER_ERROR_KEY in str(calls) for calls in recent_calls) == _MAX_CONSECUTIVE_PLACEHOLDERS
