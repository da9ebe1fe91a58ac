"""Servers with one wire fault each. Exactly that fault must be reported."""

import json
from dataclasses import replace

import pytest

from tailrace.check.faults import Fault
from tailrace.check.probe_types import SseFrame
from tailrace.check.responses import RESPONSES
from tailrace.check.transport import parse_sse_frames
from tests.check.servers import (
    get_call_deltas,
    get_choices,
    get_faults,
    get_final_choice,
    get_first_call_deltas,
    get_messages,
    is_truncated,
    run_probes,
    run_proxy,
)


def inject_missing_field(field_name, select):
    return lambda exchange: [each.pop(field_name, None) for each in select(exchange)]


def inject_fields(select, **fields):
    return lambda exchange: [each.update(fields) for each in select(exchange)]


def inject_index_offset(select):
    return lambda exchange: [each.update(index=each["index"] + 1) for each in select(exchange) if "index" in each]


def inject_dropped_events(*types):
    return lambda exchange: exchange.drop_events(*types)


def select_event_field(field_name, *types):
    return lambda exchange: [event[field_name] for event in exchange.filter_events(*types)]


def get_first_delta_functions(exchange):
    return [first_delta["function"] for first_delta in get_first_call_deltas(exchange)]


def inject_in_later_deltas(mutate):
    def tamper(exchange):
        first = {first_delta["index"]: first_delta for first_delta in get_first_call_deltas(exchange)}
        for call_delta in get_call_deltas(exchange):
            if call_delta is not first[call_delta["index"]]:
                mutate(first[call_delta["index"]], call_delta)

    return tamper


def inject_split_name(split_offset):
    def tamper(exchange):
        for message in get_messages(exchange):
            for first_delta in [call_delta for call_delta in message.get("tool_calls", ()) if "id" in call_delta]:
                name = first_delta["function"]["name"]
                first_delta["function"]["name"] = name[:split_offset]
                message["tool_calls"].append({"index": first_delta["index"], "function": {"name": name[split_offset:]}})

    return tamper


def send_placeholder_arguments(exchange):
    if not is_truncated(exchange) and "tool_choice" not in exchange.request:
        inject_fields(get_first_delta_functions, arguments="{}")(exchange)


def send_empty_arguments(exchange):
    if [function["name"] for function in get_first_delta_functions(exchange)] == ["get_time"]:
        for call_delta in get_call_deltas(exchange):
            call_delta["function"]["arguments"] = ""


def inject_finish_reason(old, new):
    return lambda exchange: [c.update(finish_reason=new) for c in get_choices(exchange) if c["finish_reason"] == old]


def repeat_item_added(exchange):
    exchange.events[-1:-1] = exchange.filter_events("output_item.added")


def get_done_calls(exchange):
    return [
        item for item in select_event_field("item", "output_item.done")(exchange) if item["type"] == "function_call"
    ]


def get_final_responses(exchange):
    return select_event_field("response", ".completed", ".incomplete")(exchange)


def send_blank_partial_json(exchange):
    for event in exchange.filter_events("content_block_delta"):
        if "partial_json" in event["delta"]:
            exchange.events.insert(
                exchange.events.index(event), event | {"delta": event["delta"] | {"partial_json": " "}}
            )


def report_end_turn(exchange):
    for outcome in [*select_event_field("delta", "message_delta")(exchange), *exchange.filter_events("message")]:
        if outcome["stop_reason"] == "tool_use":
            outcome["stop_reason"] = "end_turn"


def clear_signature(exchange):
    for delta in select_event_field("delta", "content_block_delta")(exchange):
        if "signature" in delta:
            delta["signature"] = ""


STREAM_FAULTS = {
    "chat": {
        Fault.NO_ROLE: inject_missing_field("role", get_messages),
        Fault.ROLE_REPEATED: inject_fields(get_messages, role="assistant"),
        Fault.ID_REPEATED: inject_in_later_deltas(
            lambda first_delta, call_delta: call_delta.update(id=first_delta["id"])
        ),
        Fault.NAME_REPEATED: inject_in_later_deltas(
            lambda first_delta, p: p["function"].update(name=first_delta["function"]["name"])
        ),
        Fault.NAME_SPLIT: inject_split_name(4),
        Fault.NAME_LATE: inject_split_name(0),
        Fault.NO_CALL_ID: inject_missing_field("id", get_first_call_deltas),
        Fault.SHARED_CALL_ID: inject_fields(get_first_call_deltas, id="call00000"),
        Fault.NO_CALL_TYPE: inject_missing_field("type", get_first_call_deltas),
        Fault.NO_CALL_INDEX: inject_missing_field("index", get_call_deltas),
        Fault.CALL_INDEX_GAP: inject_index_offset(get_call_deltas),
        Fault.NO_CHOICE_INDEX: inject_missing_field("index", get_choices),
        Fault.NO_DELTA: inject_missing_field("delta", lambda exchange: [get_final_choice(exchange)]),
        Fault.NO_CHOICES: inject_missing_field("choices", lambda exchange: exchange.events[-1:]),
        Fault.NO_FINISH: inject_fields(get_choices, finish_reason=None),
        Fault.PLACEHOLDER_ARGUMENTS: send_placeholder_arguments,
        Fault.PING_EVENT: lambda exchange: exchange.events.insert(1, {"type": "ping"}),
    },
    "responses": {
        Fault.NO_CREATED: inject_dropped_events(".created"),
        Fault.NO_PART_ADDED: inject_dropped_events("content_part.added"),
        Fault.NO_ITEM_ADDED: inject_dropped_events("output_item.added"),
        Fault.NO_ITEM_DONE: inject_dropped_events("output_item.done"),
        Fault.NO_DELTAS: inject_dropped_events(".delta"),
        Fault.EMPTY_OUTPUT: inject_fields(get_final_responses, output=[]),
        Fault.NO_TOTAL_TOKENS: inject_missing_field(
            "total_tokens", lambda exchange: [last["usage"] for last in get_final_responses(exchange)]
        ),
        Fault.ID_CHANGED: inject_fields(get_final_responses, id="resp_other"),
        Fault.ITEM_ADDED_TWICE: repeat_item_added,
        Fault.COPIES_DIFFER: inject_fields(get_done_calls, arguments="{}"),
    },
    "messages": {
        Fault.NO_EVENT_LINE: lambda exchange: setattr(exchange, "has_event_lines", False),
        Fault.NO_USAGE: inject_missing_field("usage", select_event_field("message", "message_start")),
        Fault.NO_OPENING_TEXT: inject_missing_field("text", select_event_field("content_block", "content_block_start")),
        Fault.BLOCK_INDEX_GAP: inject_index_offset(lambda exchange: exchange.events),
        Fault.BLANK_FIRST_JSON: send_blank_partial_json,
        Fault.EMPTY_SIGNATURE: clear_signature,
    },
}
BOTH_MODE_FAULTS = {
    "chat": {Fault.EMPTY_ARGUMENTS: send_empty_arguments, Fault.UNKNOWN_FINISH: inject_finish_reason("stop", "eos")},
    "messages": {Fault.CALL_ENDS_TURN: report_end_turn},
}
# These could be mistaken for signs of truncation, so only they justify the requests of a truncation probe.
TRUNCATION_LIKE_FAULTS = (
    Fault.NO_FINISH,
    Fault.NO_ITEM_DONE,
    Fault.EMPTY_OUTPUT,
    Fault.EMPTY_ARGUMENTS,
    Fault.CALL_ENDS_TURN,
)
CASES = [
    pytest.param(api, fault, mutate, table is BOTH_MODE_FAULTS, id=f"{api}-{fault.name.lower()}")
    for table in (STREAM_FAULTS, BOTH_MODE_FAULTS)
    for api, changes in table.items()
    for fault, mutate in changes.items()
]


@pytest.mark.parametrize(("api", "fault", "mutate", "in_both_modes"), CASES)
def test_fault_is_reported_with_affected_clients(reasoning_url, api, fault, mutate, in_both_modes):
    truncation_probes = ["cut in the arguments"] if fault in TRUNCATION_LIKE_FAULTS else []
    with run_proxy(reasoning_url, lambda exchange: (in_both_modes or exchange.is_streamed) and mutate(exchange)) as url:
        report = run_probes(url, api, only=["plain reply", "two calls", "tool_choice named", *truncation_probes])
    assert (report.exit_status, get_faults(report)) == (1, {fault})
    assert fault.affected_clients


@pytest.mark.parametrize("api", STREAM_FAULTS)
@pytest.mark.parametrize("events", [[], [{"choices": 3, "type": 4}], [{"choices": [None]}]])
def test_malformed_stream_is_a_fault_without_crash(plain_url, api, events):
    with run_proxy(plain_url, lambda exchange: exchange.is_streamed and setattr(exchange, "events", events)) as url:
        assert get_faults(run_probes(url, api, only=["call", "cut in reasoning"])) & {Fault.UNREADABLE, Fault.NO_FINISH}


def test_long_comment_only_interval_is_a_fault():
    response = {"id": "resp_1", "status": "completed", "output": []}
    created, completed = (
        json.dumps({"type": f"response.{at}", "response": response}) for at in ("created", "completed")
    )
    lines = [(f"data: {created}\r\n", 0), ("\r\n", 0), (": wait\n", 5), ("\n", 5), (f"data:{completed}\n", 400)]
    frames = list(parse_sse_frames((line.encode(), at) for line, at in [*lines, ("\n", 400)]))
    assert frames == [SseFrame("", created), SseFrame("", completed, idle_seconds=395)]
    assert set(RESPONSES.parse_stream(frames).wire_faults) == {Fault.ONLY_COMMENTS}
    assert not RESPONSES.parse_stream([frames[0], replace(frames[1], idle_seconds=30)]).wire_faults
