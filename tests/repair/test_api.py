"""`tailrace.mend` leaves valid responses unchanged, and returns the same type that it receives."""

import asyncio
import copy

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import tailrace
from tailrace.repair.aggregation import aggregate_chunks
from tests.parser_helpers import TOOLS
from tests.repair.streams import (
    HERMES_CALL,
    TIDE_CALL,
    get_notice_kinds,
    make_chunk,
    make_text_chunks,
    summarize_response,
)
from tests.repair.valid_reply import VALID_BODY, VALID_STREAM

REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Tides?"}], "tools": TOOLS}
UNPARSED_STREAM = [*make_text_chunks(f"<think>Hm.</think>{HERMES_CALL}"), make_chunk("stop")]
EXPECTED_SUMMARY = ("", "Hm.", [TIDE_CALL], "tool_calls")


@pytest.mark.parametrize("dialect", [None, "hermes"])
def test_valid_response_is_unchanged(dialect):
    input_chunks = copy.deepcopy(VALID_STREAM)
    assert aggregate_chunks(tailrace.mend(input_chunks, TOOLS, dialect=dialect)) == VALID_BODY
    assert input_chunks == VALID_STREAM
    assert tailrace.mend(VALID_BODY, TOOLS, dialect=dialect) is VALID_BODY


def test_valid_text_stream_keeps_its_chunks():
    chunks = [make_chunk(role="assistant", content=""), make_chunk(content="At"), make_chunk("stop", content=" noon.")]
    assert list(tailrace.mend(chunks, TOOLS)) == chunks


def test_custom_call_passes_through():
    call = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "not { JSON"}}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    body = {"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}
    assert tailrace.mend(body) is body


def test_notice_from_upstream_tailrace_is_not_duplicated():
    repaired = aggregate_chunks(tailrace.mend([*make_text_chunks(HERMES_CALL[:-20]), make_chunk("length")], TOOLS))
    assert get_notice_kinds(repaired) == get_notice_kinds(tailrace.mend(repaired, TOOLS)) == ["cut_call"]


def test_choices_are_repaired_independently():
    chunks = [make_chunk(index=index, content=text) for char in HERMES_CALL for index, text in ((0, "a"), (1, char))]
    chunks[-2:] = [make_chunk("length", 0), chunks[-1], make_chunk("stop", 1)]
    first, second = aggregate_chunks(tailrace.mend(chunks, TOOLS))["choices"]
    assert summarize_response({"choices": [first]}) == ("a" * (len(HERMES_CALL) - 1), "", [], "length")
    assert summarize_response({"choices": [second]}) == ("", "", [TIDE_CALL], "tool_calls")


def test_sdk_response_and_stream_keep_their_types(upstream):
    upstream.reply = UNPARSED_STREAM
    with openai.OpenAI(base_url=upstream.url, api_key="none") as client:
        response = tailrace.mend(client.chat.completions.create(**REQUEST), TOOLS)
        assert isinstance(response, ChatCompletion)
        assert response.choices[0].message.tool_calls[0].function.name == "tide"
        assert summarize_response(response.to_dict()) == EXPECTED_SUMMARY
        chunks = list(tailrace.mend(client.chat.completions.create(**REQUEST, stream=True), TOOLS))
        assert {type(item) for item in chunks} == {ChatCompletionChunk}
        assert summarize_response(aggregate_chunks(item.to_dict() for item in chunks)) == EXPECTED_SUMMARY


def test_sdk_async_stream_is_repaired_and_closed(upstream):
    upstream.reply = UNPARSED_STREAM

    async def read_chunks():
        async with openai.AsyncOpenAI(base_url=upstream.url, api_key="none") as client:
            async with tailrace.mend(await client.chat.completions.create(**REQUEST, stream=True), TOOLS) as unread:
                assert not unread.response.is_closed
            assert unread.response.is_closed
            stream = tailrace.mend(await client.chat.completions.create(**REQUEST, stream=True), TOOLS)
            return [item.to_dict() async for item in stream]

    assert summarize_response(aggregate_chunks(asyncio.run(read_chunks()))) == EXPECTED_SUMMARY


def test_close_closes_source():
    source = (item for item in UNPARSED_STREAM)
    with tailrace.mend(source, TOOLS) as stream:
        next(stream)
    assert list(source) == list(stream) == []


def test_source_exception_propagates():
    def generate_then_fail():
        yield make_chunk(content="At")
        raise ConnectionError

    stream = tailrace.mend(generate_then_fail())
    assert next(stream)["choices"][0]["finish_reason"] is None
    with pytest.raises(ConnectionError):
        next(stream)


@pytest.mark.parametrize(
    ("reply", "options", "error", "expected_message"),
    [
        ("text", {}, TypeError, "tailrace.parse"),
        (make_chunk(content="a"), {}, TypeError, "all of a stream"),
        ([], {"dialect": "hermez"}, ValueError, "Did you mean"),
        ([], {"calls": "all"}, ValueError, "calls must be"),
        ([], {"dialekt": "hermes"}, TypeError, "no option 'dialekt'"),
    ],
)
def test_invalid_argument_raises_immediately(reply, options, error, expected_message):
    with pytest.raises(error, match=expected_message):
        tailrace.mend(reply, **options)
