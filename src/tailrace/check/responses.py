"""The Responses adapter. A stream holds three copies of the reply, and some clients read only one of them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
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

_CODEX_IDLE_SECONDS = 300
_TERMINAL_EVENTS = ("response.completed", "response.incomplete")
_CALL_TEXT_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


def _build_body(request: ProbeRequest) -> JsonObject:
    items: list[JsonObject] = [{"role": "user", "content": request.prompt}]
    if call := request.answered_call:
        items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments})
        items.append({"type": "function_call_output", "call_id": call.id, "output": TOOL_RESULT})
    body: JsonObject = {"max_output_tokens": request.max_tokens, "store": False, "input": items}
    if request.tool_choice != "auto":
        body["tool_choice"] = (
            {"type": "function", "name": request.tool_choice} if request.has_named_tool_choice else request.tool_choice
        )
    if request.single_call:
        body["parallel_tool_calls"] = False
    if request.tools:
        body["tools"] = [{"type": "function", "strict": False, **tool} for tool in request.tools]
    if request.schema:
        body["text"] = {"format": {"type": "json_schema", "name": "answer", "strict": True, "schema": request.schema}}
    return body


def _parse_response(response: JsonObject) -> ProbeReply:
    if response.get("status") == "failed":
        return ProbeReply(status=500, error=json.dumps(response.get("error")))
    items, usage = response["output"], response.get("usage")
    calls = tuple(_parse_call(item) for item in items if item["type"].endswith("_call"))
    finish_reason = {"completed": "tool_calls" if calls else "stop", "incomplete": "length"}.get(
        response.get("status", ""), ""
    )
    wire_faults = find_call_faults(calls, finish_reason)
    if usage and "total_tokens" not in usage:
        wire_faults[Fault.NO_TOTAL_TOKENS] = json.dumps(usage)
    content, reasoning = (
        "".join(_get_item_text(item) for item in items if item["type"] == item_type)
        for item_type in ("message", "reasoning")
    )
    return ProbeReply(
        content,
        reasoning,
        calls,
        finish_reason,
        token_count=get_usage_count(usage, "output_tokens"),
        wire_faults=wire_faults,
    )


def _parse_call(item: JsonObject) -> ObservedCall:
    """Convert a call item. For a built-in tool, which a custom request may offer, only the item type is compared."""
    if item["type"] in _CALL_TEXT_FIELDS:
        return ObservedCall(coerce_string(item["name"]), _get_item_text(item), coerce_string(item.get("call_id")))
    return ObservedCall(item["type"], "{}", coerce_string(item.get("call_id") or item.get("id")))


def _get_item_text(item: JsonObject) -> str:
    if field_name := _CALL_TEXT_FIELDS.get(item["type"]):
        return coerce_string(item.get(field_name))
    return "".join(coerce_string(part.get("text")) for part in item.get("content") or item.get("summary") or ())


def _parse_stream(sse_events: Sequence[SseFrame]) -> ProbeReply:
    events = [json.loads(sse_event.data) for sse_event in sse_events]
    for event in events:
        if event.get("error") or event["type"] in ("error", "response.failed"):
            return ProbeReply(status=500, error=json.dumps(event.get("response", event).get("error") or event))
    wire_faults: dict[Fault, str] = {}
    if events[0]["type"] != "response.created":
        wire_faults[Fault.NO_CREATED] = f"it starts with {events[0]['type']}"
    if (idle := max(sse_event.idle_seconds for sse_event in sse_events)) >= _CODEX_IDLE_SECONDS:
        wire_faults[Fault.ONLY_COMMENTS] = f"{idle:.0f} seconds with no event"
    _check_stable_id((event["response"].get("id") for event in events if "response" in event), wire_faults)

    last: JsonObject = next((event["response"] for event in reversed(events) if event["type"] in _TERMINAL_EVENTS), {})
    final = dict(enumerate(last.get("output") or ()))
    by_item = _group_events_by_item(events)
    if last and not final and by_item:
        wire_faults[Fault.EMPTY_OUTPUT] = f"{len(by_item)} items were streamed"
    items = [
        _aggregate_item(by_item.get(index, []), final.get(index), wire_faults) for index in sorted({*by_item, *final})
    ]
    if final and len(items) != len(final):
        wire_faults[Fault.COPIES_DIFFER] = f"items {list(by_item)} were streamed, and the last event has {len(final)}"
    reply = _parse_response(last | {"output": items})
    return replace(reply, wire_faults=reply.wire_faults | wire_faults)


def _group_events_by_item(events: list[JsonObject]) -> dict[int, list[JsonObject]]:
    """Group events by `output_index`. An event without one goes to the item with its id, or else to the latest."""
    by_item: dict[int, list[JsonObject]] = defaultdict(list)
    indexes: dict[str, int] = {}
    index = -1
    for event in events:
        if "item" in event or "item_id" in event or "output_index" in event:
            is_new = event["type"] == "response.output_item.added"
            index = event.get("output_index", indexes.get(_get_item_id(event), index + is_new))
            if _get_item_id(event):
                indexes[_get_item_id(event)] = index
            by_item[index].append(event)
    return by_item


def _get_item_id(event: JsonObject) -> str:
    return coerce_string(event.get("item_id") or event.get("item", {}).get("id"))


def _aggregate_item(events: list[JsonObject], final: JsonObject | None, wire_faults: dict[Fault, str]) -> JsonObject:
    def filter_events(type_suffix: str) -> list[JsonObject]:
        return [event for event in events if event["type"].endswith(type_suffix)]

    added, done = ([event["item"] for event in filter_events(f"output_item.{stage}")] for stage in ("added", "done"))
    copies = [*done, final] if final else done
    item: JsonObject = (copies or added)[0]
    location = f"the {item['type']} item"
    if len(added) != 1:
        wire_faults[Fault.ITEM_ADDED_TWICE if added else Fault.NO_ITEM_ADDED] = location
    if not done and item.get("status") != "incomplete":
        wire_faults[Fault.NO_ITEM_DONE] = location
    if filter_events("output_text.delta") and not filter_events("content_part.added"):
        wire_faults[Fault.NO_PART_ADDED] = location
    _check_stable_id([*map(_get_item_id, events), *(copy.get("id") for copy in copies)], wire_faults)

    # Reasoning may be streamed both as text and as a summary of it.
    deltas = filter_events("reasoning_text.delta") or filter_events(".delta")
    streamed = "".join(coerce_string(event["delta"]) for event in deltas)
    if not deltas and (streamed := _get_item_text(item)) and item["type"] == "message":
        wire_faults[Fault.NO_DELTAS] = location
    if len(versions := list(dict.fromkeys([streamed, *map(_get_item_text, copies)]))) > 1:
        wire_faults[Fault.COPIES_DIFFER] = f"{location} is {versions}"
    return item | {"arguments": streamed, "input": streamed, "content": [{"text": streamed}]}


def _check_stable_id(ids: Iterable[str | None], wire_faults: dict[Fault, str]) -> None:
    if len(distinct := list(dict.fromkeys(filter(None, ids)))) > 1:
        wire_faults[Fault.ID_CHANGED] = f"ids {distinct}"


RESPONSES = ApiAdapter("/responses", _build_body, _parse_response, _parse_stream, limit_fields=("max_output_tokens",))
