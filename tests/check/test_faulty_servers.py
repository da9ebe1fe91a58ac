"""Servers with one parsing fault each. The faults that motivated the project come first."""

import json
import re

import pytest

from tailrace.check.faults import Fault
from tailrace.testing import serve
from tests.check.servers import (
    READ_CALL,
    REASONING,
    FakeModel,
    get_call_deltas,
    get_faults,
    get_final_choice,
    get_first_call_deltas,
    get_messages,
    get_verdicts,
    is_truncated,
    run_probes,
    run_proxy,
)


def remove_field(exchange, field_name):
    for message in get_messages(exchange):
        message.pop(field_name, None)


def mutate_arguments(exchange, mutate):
    """Apply `mutate` to each call's arguments, and send the result in the call's first delta."""
    all_deltas = get_call_deltas(exchange)
    for first_delta in get_first_call_deltas(exchange):
        call_deltas = (
            [call_delta for call_delta in all_deltas if call_delta.get("index") == first_delta.get("index")]
            if exchange.is_streamed
            else [first_delta]
        )
        arguments = "".join(call_delta["function"].pop("arguments") for call_delta in call_deltas)
        first_delta["function"]["arguments"] = mutate(arguments)


def drop_call(exchange):
    if get_final_choice(exchange)["finish_reason"] == "tool_calls":
        remove_field(exchange, "tool_calls")
        get_final_choice(exchange)["finish_reason"] = "stop"


def duplicate_streamed_call(exchange):
    if exchange.is_streamed and len(get_first_call_deltas(exchange)) == 1 and not is_truncated(exchange):
        duplicates = [
            call_delta | {"index": 1} | ({"id": "again"} if "id" in call_delta else {})
            for call_delta in get_call_deltas(exchange)
        ]
        get_final_choice(exchange)["delta"]["tool_calls"] = duplicates


def drop_partial_marker_in_stream(exchange):
    for message in get_messages(exchange) if exchange.is_streamed and is_truncated(exchange) else ():
        if re.fullmatch(r"\s*<\w*", message.get("content", "")):
            del message["content"]


def corrupt_non_ascii_in_stream(exchange):
    if exchange.is_streamed:
        mutate_arguments(exchange, lambda arguments: arguments.replace("é", "\ufffd\ufffd"))


def drop_last_delta(exchange):
    if exchange.is_streamed and get_call_deltas(exchange) and not is_truncated(exchange):
        get_call_deltas(exchange)[-1]["function"]["arguments"] = ""


def reject_streamed_ids(exchange):
    for first_delta in get_first_call_deltas(exchange) if exchange.is_streamed else ():
        first_delta["id"] = f"chatcmpl-tool-{first_delta['id']}"
    if exchange.request["messages"][-1].get("tool_call_id", "").startswith("chatcmpl"):
        exchange.reject_request(400, "ids are nine letters and digits")


def drop_non_streamed_text_before_truncated_call(exchange):
    if "parallel_tool_calls" in exchange.request and is_truncated(exchange) and not exchange.is_streamed:
        remove_field(exchange, "content")


def drop_unknown_call_in_single_call_mode(exchange):
    if "parallel_tool_calls" in exchange.request and not exchange.is_streamed:
        message = get_messages(exchange)[0]
        if "delete_file" in (message["content"] or ""):
            message["content"] = message["content"].partition("<tool_call>")[0]


def drop_last_newline_in_stream(exchange):
    if exchange.is_streamed and not is_truncated(exchange):
        exchange.events = [e for e in exchange.events if [c["delta"] for c in e["choices"]] != [{"content": "\n"}]]


def leak_end_tag(exchange):
    if get_final_choice(exchange)["finish_reason"] == "tool_calls":
        get_messages(exchange)[-1]["content"] = "</tool_call>"


def leave_calls_unparsed(exchange):
    if get_final_choice(exchange)["finish_reason"] == "tool_calls" and "tool_choice" not in exchange.request:
        drop_call(exchange)
        get_messages(exchange)[-1]["content"] = READ_CALL


def close_truncated_call(exchange):
    if is_truncated(exchange):
        mutate_arguments(exchange, lambda arguments: arguments if arguments.endswith("}") else arguments + '"}')


def report_truncation_as_tool_calls(exchange):
    if get_first_call_deltas(exchange):
        get_final_choice(exchange)["finish_reason"] = "tool_calls"


def report_truncation_as_stop(exchange):
    if is_truncated(exchange) and not get_first_call_deltas(exchange):
        get_final_choice(exchange)["finish_reason"] = "stop"


def drop_text_before_truncated_call(exchange):
    if "parallel_tool_calls" in exchange.request and is_truncated(exchange):
        remove_field(exchange, "content")


def decode_as_latin_1(exchange):
    mutate_arguments(exchange, lambda arguments: arguments.encode().decode("latin-1"))


def strip_values(exchange):
    def strip_arguments(arguments):
        return json.dumps({name: value.strip() for name, value in json.loads(arguments).items()})

    if not is_truncated(exchange):
        mutate_arguments(exchange, strip_arguments)


def fail_on_tool_result(exchange):
    if exchange.request["messages"][-1]["role"] == "tool":
        exchange.reject_request(500, "Internal Server Error")


def fail_on_truncated_name(exchange):
    if is_truncated(exchange) and "parallel_tool_calls" in exchange.request:
        exchange.reject_request(500, "Internal Server Error")


FAULT_CASES = [
    (drop_call, "plain_url", "call", Fault.CALL_LOST),
    (duplicate_streamed_call, "plain_url", "call", Fault.MODES_DIFFER),
    (drop_partial_marker_in_stream, "reasoning_url", "cut in reasoning", Fault.MODES_DIFFER),
    (drop_partial_marker_in_stream, "plain_url", "cut in the name", Fault.MODES_DIFFER),
    (corrupt_non_ascii_in_stream, "plain_url", "non-ASCII arguments", Fault.TEXT_GARBLED),
    (drop_last_delta, "plain_url", "call", Fault.MODES_DIFFER),
    (reject_streamed_ids, "plain_url", "call id on the next turn", Fault.ID_REFUSED),
    (drop_non_streamed_text_before_truncated_call, "reasoning_url", "one-call mode, cut", Fault.MODES_DIFFER),
    (drop_unknown_call_in_single_call_mode, "reasoning_url", "tool not offered", Fault.MODES_DIFFER),
    (drop_last_newline_in_stream, "plain_url", "plain reply", Fault.WHITESPACE_DIFFERS),
    (leak_end_tag, "plain_url", "call", Fault.MARKUP_LEAKED),
    (leave_calls_unparsed, "plain_url", "call", Fault.CALL_IN_CONTENT),
    (close_truncated_call, "plain_url", "cut in the arguments", Fault.CUT_AS_COMPLETE),
    (report_truncation_as_tool_calls, "plain_url", "cut in the arguments", Fault.CUT_AS_COMPLETE),
    (report_truncation_as_stop, "plain_url", "cut in the name", Fault.CUT_UNREPORTED),
    (drop_text_before_truncated_call, "reasoning_url", "one-call mode, cut", Fault.PROSE_LOST),
    (decode_as_latin_1, "plain_url", "non-ASCII arguments", Fault.TEXT_GARBLED),
    (strip_values, "plain_url", "leading indentation", Fault.TEXT_ALTERED),
    (fail_on_tool_result, "plain_url", "call id on the next turn", Fault.RESULT_REFUSED),
    (fail_on_truncated_name, "plain_url", "one-call mode, cut", Fault.SERVER_ERROR),
]


@pytest.mark.parametrize(
    ("mutate", "url_fixture", "probe", "fault"), FAULT_CASES, ids=[row[0].__name__ for row in FAULT_CASES]
)
def test_probe_detects_fault(request, mutate, url_fixture, probe, fault):
    with run_proxy(request.getfixturevalue(url_fixture), mutate) as url:
        report = run_probes(url, only=[probe])
    (result,) = (result for result in report.results if result.name == probe)
    assert fault in {finding.fault for finding in result.faults}
    assert report.exit_status == 1


def test_call_lost_after_reasoning_is_detected():
    with serve(FakeModel(f"<think>{REASONING}</think>")) as upstream_url, run_proxy(upstream_url, drop_call) as url:
        assert get_faults(run_probes(url, only=["call"])) == {Fault.TOKENS_LOST}


@pytest.mark.parametrize(
    ("api", "ignored", "failing"),
    [
        ("chat", "tool_choice", {"tool_choice required", "tool_choice named", "tool_choice none"}),
        ("responses", "tool_choice", {"tool_choice required", "tool_choice named", "tool_choice none"}),
        ("messages", "tool_choice", {"tool_choice required", "tool_choice named", "tool_choice none", "one-call mode"}),
        ("chat", "parallel_tool_calls", {"one-call mode"}),
        ("responses", "parallel_tool_calls", {"one-call mode"}),
    ],
)
def test_ignored_option_is_detected(plain_url, api, ignored, failing):
    with run_proxy(plain_url, ignored_fields=[ignored]) as url:
        assert {name for name, verdict in get_verdicts(run_probes(url, api)).items() if verdict == "fail"} == failing
