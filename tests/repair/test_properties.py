"""For any upstream input, repair does not raise and outputs a valid stream."""

import random

import pytest

import tailrace
from tailrace.repair.aggregation import aggregate_chunks
from tests.parser_helpers import TOOLS
from tests.repair.streams import (
    CHUNK_METADATA,
    HERMES_CALL,
    WICK_ARGUMENTS,
    make_chunk,
    make_text_chunks,
    repair_and_aggregate,
    summarize_response,
)

TEXT_FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    HERMES_CALL,
    "`",
    "```\n",
    "\n",
    " ",
    "a",
    "{",
    "[",
    "<",
]
TEXT_FRAGMENTS += [
    "<function=tide>",
    "<parameter=port>",
    "</parameter>",
    "</function>",
    "[TOOL_CALLS]",
    "jobs",
    "[ARGS]",
    "{}",
]
INVALID_VALUES = [None, 3, True, "", "x", [], [None], [{}], {}, {"a": 1}]


def make_random_call_delta(rng):
    function = {
        "name": rng.choice(["tide", "jobs", "ti", *INVALID_VALUES]),
        "arguments": rng.choice([WICK_ARGUMENTS, "{", "}", *INVALID_VALUES]),
    }
    fields = {
        "index": rng.choice([0, 1, *INVALID_VALUES]),
        "id": rng.choice(["a", *INVALID_VALUES]),
        "function": function,
    }
    return {name: value if rng.random() < 0.9 else rng.choice(INVALID_VALUES) for name, value in fields.items()}


def make_random_chunk(rng):
    if rng.random() < 0.1:
        return CHUNK_METADATA | {"choices": rng.choice(INVALID_VALUES), "usage": rng.choice([None, {"cost": 1}])}
    field_name = rng.choice(["content", "reasoning", "tool_calls"])
    value = [make_random_call_delta(rng)] if field_name == "tool_calls" else rng.choice(TEXT_FRAGMENTS)
    return make_chunk(rng.choice([None] * 9 + ["stop", "length"]), **{field_name: value})


@pytest.mark.sweep
def test_random_chunks_yield_valid_stream():
    rng = random.Random(0)
    for _ in range(300):
        chunks = [make_chunk(role="assistant"), *(make_random_chunk(rng) for _ in range(rng.randrange(9)))]
        assert summarize_response(repair_and_aggregate(chunks))[3] in ("stop", "length", "tool_calls"), chunks
        assert all(
            arguments is not None for _, arguments in summarize_response(repair_and_aggregate(chunks, calls="whole"))[2]
        ), chunks


@pytest.mark.sweep
@pytest.mark.exhaustive
@pytest.mark.parametrize("field_name", ["content", "reasoning"])
def test_result_is_independent_of_chunking(field_name):
    rng = random.Random(0)
    for _ in range(200):
        text, final_chunk = "".join(rng.choices(TEXT_FRAGMENTS, k=7)), make_chunk(rng.choice(["stop", "length"]))
        replies = [
            aggregate_chunks(tailrace.mend([*make_text_chunks(text, field_name, size), final_chunk], TOOLS))
            for size in (1, 5, 1000)
        ]
        assert summarize_response(replies[0]) == summarize_response(replies[1]) == summarize_response(replies[2]), text
