import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.engines.protocol import Step
from tailrace.engines.upstream.adapters.base import UpstreamAdapter
from tailrace.engines.upstream.errors import UpstreamError, UpstreamResponseError
from tailrace.engines.upstream.model_list import ModelListEntry, ModelListResponse
from tailrace.engines.upstream.stream_decoder import StreamDecoder
from tests.upstream.mock import encode_sse, make_chunk, make_usage

PARSE_EVENT = UpstreamAdapter(None, ModelListResponse([]), ModelListEntry("any")).parse_event


def decode_packets(*packets, stops_on_end_tokens=False):
    decoder = StreamDecoder(PARSE_EVENT, {"<|end|>": 0}, stops_on_end_tokens=stops_on_end_tokens)
    steps = []
    for packet in filter(None, packets):
        decoder.feed(packet)
        steps.append(decoder.pop_step() or Step())
    decoder.feed(b"")
    steps += [decoder.pop_step() or Step(), last := decoder.build_final_step()]
    return "".join(step.text for step in steps), sum(step.tokens for step in steps), last.end, last.cached_tokens


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("a \n\r\u2028🦩:{")), st.sampled_from(["\n", "\r\n"]), st.data())
def test_decoding_is_independent_of_packet_boundaries(texts, newline, data):
    events = [*map(make_chunk, texts), make_chunk("", "length"), {"choices": [], **make_usage(99)}]
    lines = [": comment", "event: message", *(f"data:{json.dumps(event, ensure_ascii=False)}" for event in events)]
    stream = (newline * 2).join(lines).encode()
    split_offsets = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    packets = [stream[start:end] for start, end in zip([0, *split_offsets], [*split_offsets, None], strict=True)]
    assert decode_packets(*packets) == ("".join(texts), 99, "length", 7)


def test_done_event_does_not_set_finish_reason():
    assert decode_packets(encode_sse(make_chunk("Hi")), encode_sse("[DONE]")) == ("Hi", 1, None, 0)


def test_end_token_text_split_across_events_is_content():
    assert decode_packets(encode_sse(make_chunk("<|en")), encode_sse(make_chunk("d|>", "stop"))) == (
        "<|end|>",
        2,
        "stop",
        0,
    )


def test_with_stop_token_ids_only_last_event_is_checked_for_end_token():
    assert (
        decode_packets(
            encode_sse(make_chunk("a<|end|>b")), encode_sse(make_chunk("<|end|>", "stop")), stops_on_end_tokens=True
        )[0]
        == "a<|end|>b"
    )


@pytest.mark.parametrize("finish", ["stop", "length"])
@pytest.mark.parametrize("text", ["<|end|>", "a<|end|>", "a<|end|>b"])
def test_multi_token_end_token_text_in_last_event_is_content(text, finish):
    assert decode_packets(encode_sse(make_chunk(text, finish) | make_usage(len(text))), stops_on_end_tokens=True) == (
        text,
        len(text),
        finish,
        7,
    )


@pytest.mark.parametrize("newline", ["\n", "\r", "\r\n"])
def test_all_sse_syntax_is_parsed_at_every_split(newline):
    lines = [
        *(f"\ufeffdata: {json.dumps(make_chunk('Hi'))}", ""),
        *("event: ping", "data: {}", "", "data: still here", "event: ping", "", "event: ping", ""),
        *(": comment", "id: 4", "retry: 10", "data", ""),
        *('data: {"choices":', ": comment", 'data: [{"text": " there"}]}', "event: message", ""),
        *(f"data:{json.dumps(make_chunk('.', 'stop'))}", "", ""),
    ]
    stream = newline.join(lines).encode()
    for split_offset in range(len(stream)):
        assert decode_packets(stream[:split_offset], stream[split_offset:]) == ("Hi there.", 3, "stop", 0)
    assert decode_packets(*(bytes([byte]) for byte in stream)) == ("Hi there.", 3, "stop", 0)


@pytest.mark.parametrize("count", [-1, 1.5, "7", True, [], 10**30])
def test_invalid_token_count_is_ignored(count):
    counts = {"usage": {"completion_tokens": count, "prompt_tokens_details": {"cached_tokens": count}}}
    assert decode_packets(encode_sse(make_chunk("Hi")), encode_sse(make_chunk(".", "stop") | counts)) == (
        "Hi.",
        2,
        "stop",
        0,
    )


def test_end_token_at_max_tokens_finishes_with_stop():
    assert decode_packets(encode_sse(make_chunk("a<|end|>")), encode_sse(make_chunk("", "length") | make_usage(2))) == (
        "a",
        2,
        "stop",
        7,
    )


@pytest.mark.parametrize(
    "stream",
    [
        b'error: {"message": "no memory"}\n\n',
        b"event: error\ndata: no memory\n\n",
        b'data: {"error":\ndata: "no memory"}',
    ],
)
def test_error_event_formats_are_recognized(stream):
    with pytest.raises(UpstreamResponseError) as error_info:
        decode_packets(stream)
    assert error_info.value.message == "no memory"


def test_unterminated_line_is_limited_in_size():
    with pytest.raises(UpstreamError, match="an event of more than"):
        decode_packets(*[b"x" * 2**20] * 17)
