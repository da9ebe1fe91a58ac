"""`UpstreamStream` with both decoders: the result is independent of packet boundaries, and no failure succeeds."""

import asyncio
import json
import random
from itertools import pairwise

import aiohttp
import pytest

from tailrace.backends.chat.chunk_reader import ChunkReader
from tailrace.engines.upstream.errors import UpstreamError, UpstreamResponseError
from tailrace.engines.upstream.redaction import redact_error_events
from tailrace.engines.upstream.stream_decoder import StreamDecoder
from tailrace.engines.upstream.stream_state import UpstreamStream
from tailrace.parsing.parser import build_call_policy
from tailrace.repair.choices import RepairOptions
from tailrace.repair.stream import StreamRepairer
from tests.parser_helpers import TOOLS
from tests.repair import streams
from tests.upstream import mock
from tests.upstream.test_stream_decoder import PARSE_EVENT

pytestmark = pytest.mark.anyio
DONE = b"data: [DONE]\n\n"
ERROR_EVENTS = [
    b'data: {"error": {"message": "no memory"}}\n\n',
    b'data: [{"error": {"message": "no memory"}}]\n\n',
    b'data: {"detail": "no memory"}\n\n',
    b'data: {"type": "error", "message": "no memory"}\n\n',
    b'data: {"object": "error", "message": "no memory"}\n\n',
    b'data: {"error": "no memory"}\n',
    b'event: error\ndata: {"message": "no memory"}\n\n',
    b'data: {"message": "no memory"}\nevent: error\n\n',
    b'event: failure\ndata: {"error": "no memory"}\n\n',
    b'event: failure\ndata: {"error":\ndata: "no memory"}\n\n',
    b'error: {"message": "no memory"}\n\n',
    b'{"error": "no memory"}\n',
]


class ScriptedSource:
    def __init__(self, packets, final_error):
        self._packets, self._final_error = iter(packets), final_error

    async def readany(self):
        packet = next(self._packets, b"")
        if self._final_error and not packet:
            raise self._final_error
        return packet


def split_randomly(rng, data):
    offsets = sorted({0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.choice([1, 3, 40])))})
    return [data[start:end] for start, end in pairwise(offsets)]


def make_events(rng, choice_count):
    """Return the events of a valid reply, up to its last finish reason. `choice_count` is 0 for a raw upstream."""
    if not choice_count:
        chunks = [*map(mock.make_chunk, ["At", " 🌊", " noon"]), mock.make_chunk(".", "stop")]
    else:
        queues = [
            [
                *(streams.make_chunk(None, index, content=text) for text in ("At", " 🌊")),
                streams.make_chunk("stop", index),
            ]
            for index in range(choice_count)
        ]
        chunks = [queue.pop(0) for queue in rng.sample(queues * 3, 3 * choice_count)]
    return [f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode() for chunk in chunks]


async def read_stream(choice_count, packets, final_error):
    """Return the output, and the error's type and message or None."""
    output = []
    if choice_count:
        policy = build_call_policy(TOOLS, "auto", "content", "live")
        repairer = StreamRepairer(RepairOptions(policy, choice_count=choice_count))
        decoder = ChunkReader("text/event-stream", repairer, lambda chunk: output.extend(repairer.feed(chunk)))
    else:
        decoder = StreamDecoder(PARSE_EVENT, {"<|end|>": 0}, stops_on_end_tokens=False)
    stream, source = UpstreamStream(decoder), ScriptedSource(packets, final_error)
    while stream.is_open:
        await stream.read_packet(source, 1)
    if not choice_count:
        output = decoder.pop_step()
    try:
        stream.raise_if_failed()
    except (UpstreamResponseError, UpstreamError, aiohttp.ClientError, TimeoutError) as error:
        return output, (type(error), getattr(error, "message", str(error)))
    if choice_count:
        output += repairer.finish(received_done=decoder.received_done)
    return output, None


@pytest.mark.parametrize("choice_count", [0, 1, 3], ids=["raw", "chat", "chat with 3 choices"])
async def test_result_is_independent_of_packets_and_no_failure_succeeds(choice_count):
    rng = random.Random(choice_count)
    for _ in range(200):
        events = make_events(rng, choice_count)
        body, position = b"".join(events), rng.randint(0, len(events))
        fault, final_error = rng.choice(["none", "error event", "garbage", "transport", "eof"]), None
        prefix, suffix = b"".join(events[:position]), b"".join(events[position:])
        if fault == "error event":
            data = prefix + rng.choice(ERROR_EVENTS) + rng.choice([b"", DONE, suffix + DONE])
        elif fault == "garbage":
            data = prefix + b'data: {"choices": [\n\n' + suffix + DONE
        else:
            data = body + DONE if fault == "none" else (body + DONE)[: rng.randint(0, len(body + DONE))]
            if fault == "transport":
                final_error = rng.choice([aiohttp.ClientPayloadError(), TimeoutError()])
        output, error = expected = await read_stream(choice_count, [data], final_error)
        for _ in range(3):
            assert await read_stream(choice_count, split_randomly(rng, data), final_error) == expected, data
        if fault == "error event":
            assert error == (UpstreamResponseError, "no memory"), data
        elif data.startswith(body[:-2] if fault == "eof" else body[:-1]):  # the fault follows every finish reason
            assert error is None, data
        elif not error:  # a chat stream that closes cleanly is marked as truncated
            assert (fault, bool(choice_count)) == ("eof", True), data
            assert "length" in [choice["finish_reason"] for chunk, _ in output for choice in chunk["choices"]], data


async def test_timeout_applies_only_after_every_choice_finished():
    reader = asyncio.StreamReader()

    class Source:
        async def readany(self):
            return await reader.read(2**16)

    policy = build_call_policy(None, "auto", "content", "live")
    repairer = StreamRepairer(RepairOptions(policy, choice_count=2))
    stream = UpstreamStream(ChunkReader("text/event-stream", repairer, repairer.feed))
    for index in range(2):
        event = mock.encode_sse(streams.make_chunk("stop", index, content="Hi"))
        asyncio.get_running_loop().call_later(0.02, reader.feed_data, event)
        await stream.read_packet(Source(), 0)
        assert stream.is_open
    await stream.read_packet(Source(), 0)
    assert (stream.is_open, stream.raise_if_failed()) == (False, None)


@pytest.mark.parametrize(
    ("content_type", "template"),
    [
        *(("text/event-stream", event) for event in ERROR_EVENTS if b"}\nevent" not in event),
        ("application/json", b'{\n "error": {\n  "message": "no memory"\n }\n}'),
    ],
)
async def test_pass_through_redacts_errors_but_not_output(content_type, template):
    async def redact_packets(packets):
        async def iter_packets():
            for packet in packets:
                yield packet

        return b"".join([part async for part in redact_error_events(iter_packets(), content_type, ["sk-secret"])])

    output = b'{"choices": [{"text": "sk-secret a***b %b"}]}'
    prefix = b"data: %b\n\n" % (output % b"") + b"data: %b\n\n" % (output % (b"x" * 2**17))
    if content_type == "application/json":
        prefix = b""
        assert await redact_packets([output]) == output
    data = prefix + template.replace(b"no memory", b"sk-secret or sk-s***et")
    rng = random.Random(0)
    for _ in range(5):
        assert await redact_packets(split_randomly(rng, data)) == prefix + template.replace(
            b"no memory", b"[key] or [key]"
        )
