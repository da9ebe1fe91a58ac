"""The Chat Completions adapter. It parses leniently, and records each wire fault that would break a real client."""

import json
from collections.abc import Sequence

from tailrace.check.faults import Fault
from tailrace.check.probe_types import (
    TOOL_RESULT,
    ApiAdapter,
    JsonObject,
    ObservedCall,
    ProbeReply,
    ProbeRequest,
    SseFrame,
    coerce_string,
    find_call_faults,
    get_usage_count,
)

_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter", "function_call")


def _build_body(request: ProbeRequest) -> JsonObject:
    messages: list[JsonObject] = [{"role": "user", "content": request.prompt}]
    if call := request.answered_call:
        tool_call = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [tool_call]})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": TOOL_RESULT})
    body: JsonObject = {"max_tokens": request.max_tokens, "messages": messages}
    if request.tool_choice != "auto":
        named_choice = {"type": "function", "function": {"name": request.tool_choice}}
        body["tool_choice"] = named_choice if request.has_named_tool_choice else request.tool_choice
    if request.single_call:
        body["parallel_tool_calls"] = False
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
    if request.schema:
        json_schema = {"name": "answer", "strict": True, "schema": request.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return body


def _parse_response(body: JsonObject) -> ProbeReply:
    choice = body["choices"][0]
    message = choice["message"]
    calls = [
        ObservedCall(
            _get_function_field(call, "name"), _get_function_field(call, "arguments"), coerce_string(call.get("id"))
        )
        for call in message.get("tool_calls") or ()
    ]
    return _build_reply([message], calls, coerce_string(choice.get("finish_reason")), body.get("usage"), {})


def _parse_stream(sse_events: Sequence[SseFrame]) -> ProbeReply:
    wire_faults: dict[Fault, str] = {}
    deltas: list[JsonObject] = []
    finish_reason, usage = "", None
    for sse_event in sse_events:
        chunk = json.loads(sse_event.data)
        if chunk.get("error"):
            return ProbeReply(status=500, error=sse_event.data)
        usage = chunk.get("usage") or usage
        if chunk.get("choices") is None:
            wire_faults[Fault.PING_EVENT if chunk.get("type") == "ping" else Fault.NO_CHOICES] = sse_event.data
        for choice in chunk.get("choices") or ():
            if choice.get("index") is None:
                wire_faults[Fault.NO_CHOICE_INDEX] = json.dumps(choice)
            if choice.get("delta") is None:
                wire_faults[Fault.NO_DELTA] = json.dumps(choice)
            deltas.append(choice.get("delta") or {})
            finish_reason = coerce_string(choice.get("finish_reason")) or finish_reason
    role_count = sum(bool(delta.get("role")) for delta in deltas)
    if role_count != 1:
        wire_faults[Fault.ROLE_REPEATED if role_count else Fault.NO_ROLE] = (
            f"{role_count} of {len(deltas)} chunks have a role"
        )
    calls = [_aggregate_call(call_deltas, wire_faults) for call_deltas in _group_call_deltas(deltas, wire_faults)]
    return _build_reply(deltas, calls, finish_reason, usage, wire_faults)


def _group_call_deltas(deltas: list[JsonObject], wire_faults: dict[Fault, str]) -> list[list[JsonObject]]:
    calls: dict[int, list[JsonObject]] = {}
    for delta in deltas:
        for call_delta in delta.get("tool_calls") or ():
            index = call_delta.get("index")
            if index is None:
                wire_faults[Fault.NO_CALL_INDEX] = json.dumps(call_delta)
                index = len(calls) if _get_function_field(call_delta, "name") else max(len(calls) - 1, 0)
            calls.setdefault(index, []).append(call_delta)
    if list(calls) != list(range(len(calls))):
        wire_faults[Fault.CALL_INDEX_GAP] = f"indexes {list(calls)}"
    return list(calls.values())


def _aggregate_call(call_deltas: list[JsonObject], wire_faults: dict[Fault, str]) -> ObservedCall:
    ids = [coerce_string(call_delta["id"]) for call_delta in call_deltas if call_delta.get("id")]
    names = [name for call_delta in call_deltas if (name := _get_function_field(call_delta, "name"))]
    arguments = "".join(_get_function_field(call_delta, "arguments") for call_delta in call_deltas)
    if len(ids) > 1:
        wire_faults[Fault.ID_REPEATED] = f"ids {ids}"
    if len(names) > 1:
        wire_faults[Fault.NAME_REPEATED if len(set(names)) == 1 else Fault.NAME_SPLIT] = f"names {names}"
    if not _get_function_field(call_deltas[0], "name"):
        wire_faults[Fault.NAME_LATE] = json.dumps(call_deltas[0])
    if not any(call_delta.get("type") for call_delta in call_deltas):
        wire_faults[Fault.NO_CALL_TYPE] = json.dumps(call_deltas[0])
    if arguments.startswith("{}{"):
        wire_faults[Fault.PLACEHOLDER_ARGUMENTS] = arguments
        arguments = arguments[2:]
    return ObservedCall("".join(dict.fromkeys(names)), arguments, ids[0] if ids else "")


def _get_function_field(call: JsonObject, field_name: str) -> str:
    if custom := call.get("custom"):
        return coerce_string(custom.get("input" if field_name == "arguments" else field_name))
    return coerce_string((call.get("function") or {}).get(field_name))


def _build_reply(
    deltas: list[JsonObject],
    calls: list[ObservedCall],
    finish_reason: str,
    usage: JsonObject | None,
    wire_faults: dict[Fault, str],
) -> ProbeReply:
    if finish_reason and finish_reason not in _FINISH_REASONS:
        wire_faults[Fault.UNKNOWN_FINISH] = finish_reason
    return ProbeReply(
        "".join(coerce_string(delta.get("content")) for delta in deltas),
        "".join(coerce_string(delta.get("reasoning_content") or delta.get("reasoning")) for delta in deltas),
        tuple(calls),
        finish_reason,
        token_count=get_usage_count(usage, "completion_tokens"),
        wire_faults=wire_faults | find_call_faults(calls, finish_reason),
    )


CHAT = ApiAdapter(
    "/chat/completions",
    _build_body,
    _parse_response,
    _parse_stream,
    stream_fields={"stream_options": {"include_usage": True}},
    limit_fields=("max_tokens", "max_completion_tokens"),
)
