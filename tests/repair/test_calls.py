"""Repair of upstream-parsed tool calls and finish reasons."""

import itertools
import sys

import pytest

import tailrace
from tailrace.repair.aggregation import aggregate_chunks
from tests.repair.streams import (
    CHUNK_METADATA,
    HERMES_CALL,
    TIDE_CALL,
    WICK_ARGUMENTS,
    get_calls,
    get_message,
    get_notice_kinds,
    make_call_chunk,
    make_chunk,
    make_text_chunks,
    repair_and_aggregate,
    summarize_response,
)

OBAN_CALL, JOBS_CALL = ("tide", {"port": "Oban"}), ("jobs", {})
ARGUMENTS_PREFIX, WICK_SUFFIX, OBAN_SUFFIX = '{"port": ', '"Wick"}', '"Oban"}'
UPSTREAM_CALL = [make_call_chunk("", "tide", id="a"), make_call_chunk(ARGUMENTS_PREFIX), make_call_chunk(WICK_SUFFIX)]
STREAM_CASES = {
    "valid": (UPSTREAM_CALL, [TIDE_CALL]),
    "index repeated": (
        [*UPSTREAM_CALL, make_call_chunk(ARGUMENTS_PREFIX, "tide", id="b"), make_call_chunk(OBAN_SUFFIX)],
        [TIDE_CALL, OBAN_CALL],
    ),
    "index and name repeated, no ids": (
        [
            make_call_chunk(ARGUMENTS_PREFIX, "tide"),
            make_call_chunk(WICK_SUFFIX, "tide"),
            make_call_chunk("", "tide"),
            make_call_chunk(ARGUMENTS_PREFIX + OBAN_SUFFIX),
        ],
        [TIDE_CALL, OBAN_CALL],
    ),
    "no index or id": (
        [make_call_chunk(WICK_ARGUMENTS, "tide", index=None)] * 2 + [make_call_chunk("{}", "jobs", index=None)] * 2,
        [TIDE_CALL, TIDE_CALL, JOBS_CALL, JOBS_CALL],
    ),
    "no arguments, no ids": (
        [make_call_chunk("", "jobs", index=None), make_call_chunk(WICK_ARGUMENTS, "tide", index=None)],
        [JOBS_CALL, TIDE_CALL],
    ),
    "an id for each delta": (
        [make_call_chunk(ARGUMENTS_PREFIX, "tide", id="a"), make_call_chunk(WICK_SUFFIX, id="b")],
        [TIDE_CALL],
    ),
    "interleaved": (
        [
            make_call_chunk(ARGUMENTS_PREFIX, "tide"),
            make_call_chunk(ARGUMENTS_PREFIX, "tide", index=1),
            make_call_chunk(WICK_SUFFIX),
            make_call_chunk(OBAN_SUFFIX, index=1),
        ],
        [TIDE_CALL, OBAN_CALL],
    ),
    "interleaved by id": (
        [
            make_call_chunk(ARGUMENTS_PREFIX, "tide", id="a"),
            make_call_chunk(ARGUMENTS_PREFIX, "tide", id="b"),
            make_call_chunk(OBAN_SUFFIX, id="b"),
            make_call_chunk(WICK_SUFFIX, id="a"),
        ],
        [TIDE_CALL, OBAN_CALL],
    ),
    "placeholders": (
        [
            make_call_chunk("{}", "tide"),
            make_call_chunk("{}", "tide", index=1),
            make_call_chunk(WICK_ARGUMENTS),
            make_call_chunk(ARGUMENTS_PREFIX + OBAN_SUFFIX, index=1),
        ],
        [TIDE_CALL, OBAN_CALL],
    ),
    "call resent": ([*UPSTREAM_CALL, make_call_chunk(WICK_ARGUMENTS, "tide", id="a")], [TIDE_CALL]),
    "arguments resent": ([*UPSTREAM_CALL, make_call_chunk(WICK_ARGUMENTS)], [TIDE_CALL]),
    "two identical calls": (
        [*UPSTREAM_CALL, make_call_chunk(WICK_ARGUMENTS, "tide", index=1, id="b")],
        [TIDE_CALL, TIDE_CALL],
    ),
    "arguments as an object": ([make_call_chunk({"port": "Wick"}, "tide")], [TIDE_CALL]),
    "arguments encoded twice": ([make_call_chunk('"{\\"port\\": \\"Wick\\"}"', "tide")], [TIDE_CALL]),
    "a finish after each": (
        [*UPSTREAM_CALL, make_chunk("tool_calls"), make_call_chunk(ARGUMENTS_PREFIX + OBAN_SUFFIX, "tide", index=1)],
        [TIDE_CALL, OBAN_CALL],
    ),
    "braces in a string": (
        [make_call_chunk('{"port": "}\\', "tide"), make_call_chunk('"}\\\\'), make_call_chunk('"}\n')],
        [("tide", {"port": '}"}\\'})],
    ),
    "parsed, then as text": ([*UPSTREAM_CALL, *make_text_chunks(HERMES_CALL)], [TIDE_CALL]),
    "as text, then parsed": ([*make_text_chunks(HERMES_CALL), *UPSTREAM_CALL], [TIDE_CALL]),
    "both at once": (
        [
            *make_text_chunks(HERMES_CALL[:30]),
            *UPSTREAM_CALL[:2],
            *make_text_chunks(HERMES_CALL[30:]),
            UPSTREAM_CALL[2],
        ],
        [TIDE_CALL],
    ),
    "twice in both": (
        [*make_text_chunks(HERMES_CALL * 2), *UPSTREAM_CALL, make_call_chunk(WICK_ARGUMENTS, "tide", index=1)],
        [TIDE_CALL, TIDE_CALL],
    ),
    "twice, one parsed": ([*UPSTREAM_CALL, *make_text_chunks(HERMES_CALL * 2)], [TIDE_CALL, TIDE_CALL]),
    "one of each": (
        [*make_text_chunks(HERMES_CALL), make_call_chunk(ARGUMENTS_PREFIX + OBAN_SUFFIX, "tide")],
        [TIDE_CALL, OBAN_CALL],
    ),
    "leftover markers": (
        [*make_text_chunks("<tool_call>\n"), *UPSTREAM_CALL, *make_text_chunks("\n</tool_call>")],
        [TIDE_CALL],
    ),
}


@pytest.mark.parametrize("calls", ["live", "whole"])
@pytest.mark.parametrize("final_chunks", [[make_chunk("tool_calls")], [make_chunk("stop")], []])
@pytest.mark.parametrize("case_name", STREAM_CASES)
def test_each_call_is_sent_once(case_name, final_chunks, calls):
    chunks, expected = STREAM_CASES[case_name]
    body = repair_and_aggregate([*chunks, *final_chunks], calls=calls)
    assert summarize_response(body) == ("", "", expected, "tool_calls")
    assert len({call["id"] for call in get_message(body)["tool_calls"]}) == len(expected)


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        ARGUMENTS_PREFIX,
        ARGUMENTS_PREFIX + "Wick}",
        WICK_ARGUMENTS + '{"days": 2}',
        "[1]",
        "7",
        '{"days": NaN}',
        WICK_ARGUMENTS + "x",
    ],
)
def test_invalid_arguments_are_never_reported_complete(arguments):
    chunks = [
        make_call_chunk("", "tide", id="a"),
        *(make_call_chunk(char) for char in arguments),
        make_chunk("tool_calls"),
    ]
    live = repair_and_aggregate(chunks)
    assert get_calls(live) == [("tide", None)]
    assert "}" not in get_message(live)["tool_calls"][0]["function"]["arguments"]
    assert summarize_response(live)[3] == ("length" if arguments == ARGUMENTS_PREFIX else "tool_calls")
    assert get_calls(repair_and_aggregate(chunks, calls="whole")) == []


@pytest.mark.parametrize("arguments", ["", "{}", ARGUMENTS_PREFIX])
def test_call_truncated_by_token_limit_is_reported(arguments):
    body = repair_and_aggregate([make_call_chunk(arguments, "tide", id="a"), make_chunk("length")])
    assert summarize_response(body)[2:] == ([("tide", None)], "length")
    assert get_notice_kinds(body) == ["cut_call"]


def test_text_between_call_deltas_is_buffered_until_call_ends():
    assert summarize_response(
        repair_and_aggregate(
            [make_chunk(content="So\n"), *UPSTREAM_CALL[:2], make_chunk(content="Hm."), UPSTREAM_CALL[2]]
        )
    )[:3] == (
        "So\nHm.",
        "",
        [TIDE_CALL],
    )


def test_text_after_call_is_streamed():
    stream = tailrace.mend([*UPSTREAM_CALL, make_chunk(content="Done."), make_chunk(content=" More.")])
    assert [next(stream) for _ in range(4)][-1]["choices"][0]["delta"]["content"] == "Done."


def test_duplicate_call_in_one_delta_keeps_upstream_id_and_signature():
    upstream_call = {
        "id": "theirs",
        "function": {"name": "tide", "arguments": WICK_ARGUMENTS},
        "extra_content": {"signature": "s"},
    }
    (call,) = get_message(repair_and_aggregate([make_chunk("stop", content=HERMES_CALL, tool_calls=[upstream_call])]))[
        "tool_calls"
    ]
    assert call == upstream_call | {"type": "function"}


def test_calls_disallowed_by_request_are_dropped():
    chunks = [*UPSTREAM_CALL, make_call_chunk("{}", "jobs", index=1), make_chunk("tool_calls")]
    assert get_calls(repair_and_aggregate(chunks, parallel_tool_calls=False)) == [TIDE_CALL]
    assert get_calls(repair_and_aggregate(chunks, tool_choice={"type": "function", "function": {"name": "jobs"}})) == [
        JOBS_CALL
    ]
    assert summarize_response(repair_and_aggregate(chunks, tool_choice="none"))[2:] == ([], "stop")
    assert get_calls(repair_and_aggregate(chunks, tools=None)) == [TIDE_CALL, JOBS_CALL]


@pytest.mark.parametrize(
    ("upstream_reason", "expected"),
    [
        ("eos", "stop"),
        ("MAX_TOKENS", "length"),
        ("tool_calls", "stop"),
        ("content_filter", "content_filter"),
        (None, "length"),
    ],
)
def test_finish_reason_is_normalized(upstream_reason, expected):
    assert summarize_response(repair_and_aggregate([make_chunk(content="Hi"), make_chunk(upstream_reason)])) == (
        "Hi",
        "",
        [],
        expected,
    )


def test_no_finish_reason_follows_error():
    error = {"error": {"message": "overloaded"}}
    stream = list(tailrace.mend([*UPSTREAM_CALL, error]))
    assert stream[-1] == error
    assert not any(choice["finish_reason"] for repaired_chunk in stream[:-1] for choice in repaired_chunk["choices"])


def test_usage_only_chunks_and_pings_are_accepted():
    body = repair_and_aggregate(
        [{"type": "ping"}, make_chunk("stop", content="Hi"), CHUNK_METADATA | {"usage": {"cost": 1}}]
    )
    assert body["usage"] == {"cost": 1}


@pytest.mark.parametrize(
    ("text_value", "upstream_value", "expected_count"),
    [
        ("9007199254740993", "9007199254740992", 2),
        ("[0.10000000000000000001]", "[0.1]", 2),
        ('"9007199254740993"', "9007199254740992", 2),
        ('"3.10"', '"3.1"', 2),
        ('"3.10"', "3.1", 1),
        ("3.0", "3", 1),
        ('"3"', "3", 1),
        ("9007199254740993", "9007199254740993", 1),
    ],
)
def test_duplicate_detection_compares_values_exactly(text_value, upstream_value, expected_count):
    text = HERMES_CALL.replace('"port": "Wick"', f'"id": {text_value}')
    chunks = [make_chunk(content=text), make_call_chunk(f'{{"id": {upstream_value}}}', "tide"), make_chunk("stop")]
    assert len(get_calls(repair_and_aggregate(chunks, [{"name": "tide"}]))) == expected_count


def make_argument_chunks(fragments, name="tide", finish_reason="tool_calls"):
    return [make_call_chunk("", name, id="a"), *map(make_call_chunk, fragments), make_chunk(finish_reason)]


@pytest.mark.parametrize("step", [1, 2, 3, 8, 9])
@pytest.mark.parametrize("prefix", [[], ["{}"]])
def test_cumulative_fragments_yield_the_last(step, prefix):
    fragments = [WICK_ARGUMENTS[:length] for length in range(step, len(WICK_ARGUMENTS) + step, step)]
    assert get_calls(repair_and_aggregate(make_argument_chunks([*prefix, *fragments]))) == [TIDE_CALL]


def test_nested_object_that_repeats_its_prefix_is_not_cumulative():
    fragments = [ARGUMENTS_PREFIX, WICK_ARGUMENTS]
    for suffix_fragments in ([*fragments, "}"], [ARGUMENTS_PREFIX, WICK_ARGUMENTS + "}"]):
        assert get_calls(repair_and_aggregate(make_argument_chunks(suffix_fragments))) == [
            ("tide", {"port": TIDE_CALL[1]})
        ]
    assert get_calls(repair_and_aggregate(make_argument_chunks(fragments, finish_reason="length"))) == [("tide", None)]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("tide<|channel|>commentary", WICK_ARGUMENTS, TIDE_CALL),
        ("tide<|channel|>commentary <|constrain|>json", WICK_ARGUMENTS, TIDE_CALL),
        ("jobs</tool_call>", "", JOBS_CALL),
        ("tide<arg_key>port</arg_key><arg_value>Wick</arg_value>", "{}", TIDE_CALL),
        ("tide\n<arg_key>port</arg_key>\n<arg_value>Wick</arg_value>", "", TIDE_CALL),
        ("tide\n<parameter=port>\nWick\n</parameter>", "", TIDE_CALL),
        ("tide<arg_key>port</arg_key>", WICK_ARGUMENTS, TIDE_CALL),
        ("jobs<arg_key>port", "{}", ("jobs", None)),
        ("tide<arg_key>days</arg_key><arg_value>2</arg_value>", WICK_ARGUMENTS, ("tide", None)),
        ("other<|channel|>commentary", "{}", ("other<|channel|>commentary", {})),
    ],
)
def test_markup_is_removed_from_name(name, arguments, expected):
    assert get_calls(repair_and_aggregate(make_argument_chunks([arguments], name))) == [expected]


@pytest.mark.parametrize("streamed_length", [0, 2, 8])
def test_final_message_does_not_repeat_deltas(streamed_length):
    call = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": WICK_ARGUMENTS}}
    message = {"role": "assistant", "reasoning": "Hm.", "content": "At noon.", "tool_calls": [call]}
    deltas = [make_chunk(reasoning="Hm."), *make_text_chunks("At noon."[:streamed_length])]
    final_chunk = CHUNK_METADATA | {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}
    body = repair_and_aggregate([*deltas, *(UPSTREAM_CALL if streamed_length == 8 else ()), final_chunk])
    assert summarize_response(body) == ("At noon.", "Hm.", [TIDE_CALL], "tool_calls")


def test_work_is_linear_in_queued_calls_with_extra_fields():
    def count_executed_lines(call_count):
        chunks = [make_call_chunk(ARGUMENTS_PREFIX, "tide")]  # it stays open, so the others are queued
        chunks += [
            make_call_chunk("{}", "jobs", index=index + 1, extra_content={"a": 1}) for index in range(call_count)
        ]
        line_counter, previous_tracer = itertools.count(), sys.gettrace()

        def trace_line(*_):
            next(line_counter)
            return trace_line

        sys.settrace(trace_line)
        try:
            body = aggregate_chunks(tailrace.mend([*chunks, make_chunk("tool_calls")]))
        finally:
            sys.settrace(previous_tracer)
        assert sum("extra_content" in call for call in get_message(body)["tool_calls"]) == call_count
        return next(line_counter)

    assert count_executed_lines(300) < 11 * count_executed_lines(30)
