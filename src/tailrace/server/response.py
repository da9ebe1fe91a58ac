"""Sends a backend's events to the client over ASGI, as a streaming or a non-streaming response."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from starlette.types import Send

from tailrace.apis.choices import ChoicesEncoder
from tailrace.apis.delta_encoder import create_stream_encoder
from tailrace.apis.protocol import ResponseEncoder
from tailrace.backends.deadline import BackgroundTask, Deadline
from tailrace.backends.parallel_sampling import generate_choices
from tailrace.backends.protocol import DELTA_TYPES, Generation, SupportsGenerate
from tailrace.backends.request import Request, StepBatching
from tailrace.errors import ReplyError
from tailrace.parsing.events import Event, Finish
from tailrace.server.limits import ClientTimeoutError, ServerLimits
from tailrace.server.metrics import Metrics
from tailrace.server.request_log import RequestLogEntry
from tailrace.server.stream_batcher import StreamBatcher, create_step_batching

_STREAM_HEADERS = (
    ("cache-control", "no-cache"),
    ("x-accel-buffering", "no"),  # disables nginx's response buffering
)


class AsgiResponseWriter:
    def __init__(self, send: Send) -> None:
        self.encode_stream_error: Callable[[ReplyError], bytes] | None = None  # encodes an error; set once streaming
        self.save_response: Callable[[], Awaitable[None]] | None = None  # set once the response has an encoder
        self.pending_chunks: list[bytes] = []  # deferred by `StreamBatcher`
        self._send = send

    async def start_stream(
        self,
        encode_stream_error: Callable[[ReplyError], bytes],
        content_type: str,
        extra_headers: Iterable[tuple[str, str]] = (),
    ) -> None:
        self.encode_stream_error = encode_stream_error
        await self._send_headers(200, [("content-type", content_type), *_STREAM_HEADERS, *extra_headers])

    def write_chunk(self, data: bytes) -> Awaitable[None]:
        """Send one chunk of the stream. Awaiting it applies backpressure, so nothing is buffered here."""
        return self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def finish_response(
        self, status: int, final_bytes: bytes, extra_headers: Iterable[tuple[str, str]] = ()
    ) -> None:
        """Send a non-streaming response, or the last chunk of an open stream, in which case `status` is ignored."""
        if self.encode_stream_error is None:
            await self._send_headers(
                status,
                [("content-type", "application/json"), ("content-length", f"{len(final_bytes)}"), *extra_headers],
            )
        await self._send({"type": "http.response.body", "body": b"".join([*self.pending_chunks, final_bytes])})

    async def _send_headers(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        encoded = [(name.encode(), value.encode(errors="replace")) for name, value in headers]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})


def build_write_timeout_error(limits: ServerLimits) -> ClientTimeoutError:
    return ClientTimeoutError(f"the client read nothing for {limits.client_timeout_seconds:g} seconds")


@dataclass(frozen=True, slots=True)
class ResponseSender:
    """Generates one response. Its methods return the unsent bytes: a complete body, or the last chunk of a stream."""

    encoder: ResponseEncoder
    is_streaming: bool
    writer: AsgiResponseWriter
    log_entry: RequestLogEntry
    metrics: Metrics
    limits: ServerLimits
    keep_alive_seconds: float

    async def send_single_choice(self, backend: SupportsGenerate, request: Request) -> bytes:
        entry = self.log_entry
        if batching := create_step_batching(self.limits.stream_interval) if self.is_streaming else None:
            request = replace(request, step_batching=batching)
        async with backend.generate(request, self.encoder.observer) as generation:
            entry.usage = generation.state.usage
            self.encoder.attach_generation(generation)
            with self.metrics.track_generation(generation, entry):
                if self.is_streaming:
                    # A separate task, or each token would resume the dozen coroutines on this call stack.
                    return await asyncio.create_task(self._stream_generation(generation, batching))
                all_events: list[Event] = []
                async for events in generation:
                    entry.count_events(events)
                    all_events += events
                entry.finish_reason = _get_finish_reason(all_events)
                return self.encoder.encode_response(all_events, generation.state)

    async def send_multiple_choices(self, backend: SupportsGenerate, requests: Sequence[Request]) -> bytes:
        encoder, entry = self.encoder, self.log_entry
        assert isinstance(encoder, ChoicesEncoder)
        async with AsyncExitStack() as stack:
            choices = await stack.enter_async_context(generate_choices(backend, requests, encoder.observer))
            stack.enter_context(self.metrics.track_generation(choices, entry))
            stack.callback(lambda: setattr(entry, "usage", choices.state.usage))
            batching = create_step_batching(self.limits.stream_interval)
            batcher = await stack.enter_async_context(self._open_stream(batching)) if self.is_streaming else None
            events_by_choice: list[list[Event]] = [[] for _ in requests]
            async for choice_index, events in choices:
                entry.count_events(events)
                entry.finish_reason = _get_finish_reason(events) or entry.finish_reason
                if not self.is_streaming:
                    events_by_choice[choice_index] += events
                elif data := encoder.encode_choice_events(choice_index, events, choices.states[choice_index]):
                    if batcher is None:
                        await self.writer.write_chunk(data)
                    elif batcher.add_chunk(data, events, 1, choice_index):
                        await batcher.flush_chunks()
            return (
                encoder.encode_stream_end()
                if self.is_streaming
                else encoder.encode_choices(events_by_choice, choices.states)
            )

    async def _stream_generation(self, generation: Generation, batching: StepBatching | None) -> bytes:
        encode, count_events, write = (
            create_stream_encoder(self.encoder, generation.state),
            self.log_entry.count_events,
            self.writer.write_chunk,
        )
        usage, sent_token_count = generation.state.usage, 0
        async with self._open_stream(batching) as batcher:
            async for events in generation:
                if not (is_delta := len(events) == 1 and type(events[0]) in DELTA_TYPES):
                    count_events(events)
                data = encode(events)
                if not data or (not is_delta and _get_finish_reason(events)):
                    continue
                if batcher is None:
                    await write(data)
                    continue
                token_count, sent_token_count = usage.completion_tokens - sent_token_count, usage.completion_tokens
                if batcher.add_chunk(data, events, token_count):
                    await batcher.flush_chunks()
        self.log_entry.finish_reason = _get_finish_reason(events)
        return data

    @asynccontextmanager
    async def _open_stream(self, batching: StepBatching | None) -> AsyncIterator[StreamBatcher | None]:
        """Start the stream, send periodic keep-alives, and time out a client that stops reading.

        Yields None if `batching` is None.
        """
        await self.writer.start_stream(self.encoder.encode_stream_error, self.encoder.stream_content_type)
        write_timeout = self.keep_alive_seconds + self.limits.client_timeout_seconds

        async def send_keep_alives(write_deadline: Deadline) -> None:
            while True:
                await asyncio.sleep(self.keep_alive_seconds)
                await self.writer.write_chunk(self.encoder.encode_keep_alive())
                write_deadline.reschedule(write_timeout)  # the client is still reading; avoids a per-token timer

        async with Deadline(write_timeout, build_write_timeout_error(self.limits)) as write_deadline:
            with BackgroundTask(send_keep_alives, write_deadline):
                if batching is None:
                    yield None
                    return
                batcher = StreamBatcher(batching, self.writer.pending_chunks, self.writer.write_chunk)
                with BackgroundTask(batcher.flush_periodically):
                    yield batcher


def _get_finish_reason(events: list[Event]) -> str | None:
    return events[-1].reason if events and isinstance(events[-1], Finish) else None
