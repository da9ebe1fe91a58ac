"""The adapter for Anthropic's Messages API."""

import json
from collections.abc import Sequence
from dataclasses import replace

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

_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


def _build_body(request: ProbeRequest) -> JsonObject:
    messages: list[JsonObject] = [{"role": "user", "content": request.prompt}]
    if call := request.answered_call:
        tool_use = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.parsed_arguments or {}}
        result = {"type": "tool_result", "tool_use_id": call.id, "content": TOOL_RESULT}
        messages += [{"role": "assistant", "content": [tool_use]}, {"role": "user", "content": [result]}]
    body: JsonObject = {"max_tokens": request.max_tokens, "messages": messages}
    if request.has_named_tool_choice:
        body["tool_choice"] = {"type": "tool", "name": request.tool_choice}
    elif request.tool_choice != "auto" or request.single_call:
        body["tool_choice"] = {"type": "any" if request.tool_choice == "required" else request.tool_choice}
    if request.single_call:
        body["tool_choice"]["disable_parallel_tool_use"] = True
    if request.tools:
        body["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            | ({"strict": True} if tool.get("strict") else {})
            for tool in request.tools
        ]
    if request.schema:
        body["output_config"] = {"format": {"type": "json_schema", "schema": request.schema}}
    return body


def _parse_response(message: JsonObject) -> ProbeReply:
    blocks, stop_reason = message["content"], coerce_string(message.get("stop_reason"))
    finish_reason = _FINISH_REASONS.get(stop_reason, stop_reason)
    calls = tuple(
        ObservedCall(coerce_string(block["name"]), _get_arguments(block, finish_reason), coerce_string(block.get("id")))
        for block in blocks
        if block["type"] == "tool_use"
    )
    wire_faults = find_call_faults(calls, finish_reason)
    if calls and stop_reason == "end_turn":
        wire_faults[Fault.CALL_ENDS_TURN] = f"the call to {calls[0].name}"
    if any(block["type"] == "thinking" and not block.get("signature") for block in blocks):
        wire_faults[Fault.EMPTY_SIGNATURE] = "a thinking block"
    content, reasoning = (
        "".join(coerce_string(block.get(field_name)) for block in blocks) for field_name in ("text", "thinking")
    )
    return ProbeReply(
        content,
        reasoning,
        calls,
        finish_reason,
        token_count=get_usage_count(message.get("usage"), "output_tokens"),
        wire_faults=wire_faults,
    )


def _get_arguments(block: JsonObject, finish_reason: str) -> str:
    """Return a block's arguments. `input` cannot hold partial JSON, so a truncated call has none, in both modes."""
    json_text = coerce_string(block.get("partial_json")) or json.dumps(block["input"], ensure_ascii=False)
    return "" if finish_reason == "length" and not ObservedCall("", json_text).parsed_arguments else json_text


def _parse_stream(sse_events: Sequence[SseFrame]) -> ProbeReply:
    wire_faults: dict[Fault, str] = {}
    blocks: dict[int, JsonObject] = {}
    final_fields: JsonObject = {}
    for sse_event in sse_events:
        event = json.loads(sse_event.data)
        if event.get("error"):
            return ProbeReply(status=500, error=sse_event.data)
        if not sse_event.event:
            wire_faults[Fault.NO_EVENT_LINE] = sse_event.data
        if event["type"] in ("message_start", "message_delta") and event.get("message", event).get("usage") is None:
            wire_faults[Fault.NO_USAGE] = sse_event.data
        if event["type"] == "content_block_start":
            block = blocks[event["index"]] = event["content_block"]
            if block["type"] == "text" and block.get("text") is None:
                wire_faults[Fault.NO_OPENING_TEXT] = sse_event.data
        elif event["type"] == "content_block_delta":
            _apply_delta(blocks[event["index"]], event["delta"], wire_faults)
        elif event["type"] == "message_delta":
            final_fields = {"stop_reason": event["delta"].get("stop_reason"), "usage": event.get("usage")}
    if list(blocks) != list(range(len(blocks))):
        wire_faults[Fault.BLOCK_INDEX_GAP] = f"indexes {list(blocks)}"
    reply = _parse_response(final_fields | {"content": list(blocks.values())})
    return replace(reply, wire_faults=reply.wire_faults | wire_faults)


def _apply_delta(block: JsonObject, delta: JsonObject, wire_faults: dict[Fault, str]) -> None:
    for field_name in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
        block[field_name] = coerce_string(block.get(field_name)) + coerce_string(delta[field_name])
    if coerce_string(block.get("partial_json")).isspace():
        wire_faults[Fault.BLANK_FIRST_JSON] = json.dumps(delta)


MESSAGES = ApiAdapter(
    "/messages", _build_body, _parse_response, _parse_stream, "x-api-key: ", ("anthropic-version: 2023-06-01",)
)
