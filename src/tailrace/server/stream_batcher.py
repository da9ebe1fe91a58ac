"""Implements `--stream-interval`, which sends the events of several tokens in one socket write.

Each step is encoded as usual, and only the write is deferred. A step is deferred only if it continues the delta type of
the previous step. With an interval of 3:

    Reasoning | Reasoning Reasoning Reasoning | Reasoning Text | Text Text Text | Text Finish

The first token, the first token after reasoning, a call's start and end, and the last token are thus never deferred.

An engine that pays for each read can merge tokens into one step instead, through `StepBatching`. Such a step has
already waited, so it is written at once.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from tailrace.apis.protocol import DeltaEvent
from tailrace.backends.request import StepBatching
from tailrace.parsing.events import Event, Notice

MAX_DELAY_SECONDS = 0.5  # otherwise the text before a buffered call would wait for the end of that call


def create_step_batching(interval: int) -> StepBatching | None:
    return StepBatching(interval, MAX_DELAY_SECONDS) if interval > 1 else None


class StreamBatcher:
    """Decides when to write `pending_chunks`. The owner of that list sends what remains in it with the last chunk."""

    def __init__(
        self, batching: StepBatching, pending_chunks: list[bytes], write_chunk: Callable[[bytes], Awaitable[None]]
    ):
        self._batching = batching
        self._pending_chunks = pending_chunks
        self._write_chunk = write_chunk
        self._write_lock = asyncio.Lock()  # keeps the order of writes under backpressure
        self._pending_token_count = 0
        self._flush_deadline = time.monotonic() + MAX_DELAY_SECONDS
        self._last_event_types: dict[int, type] = {}  # by choice index

    def add_chunk(self, data: bytes, events: list[Event], token_count: int, choice_index: int = 0) -> bool:
        """Buffer `data`, which encodes the `events` of `token_count` tokens. Return whether a flush is due."""
        self._pending_chunks.append(data)
        self._pending_token_count += token_count or 1  # a chat upstream reports its usage only at the end
        last_type = self._last_event_types.get(choice_index)
        for event in events:
            if type(event) is not last_type or not isinstance(event, DeltaEvent):
                self._last_event_types[choice_index] = type(events[-1])
                self._batching.has_output |= not all(isinstance(each, Notice) for each in events)
                return True
        return not events or self._batching.is_active or self._pending_token_count >= self._batching.interval

    async def flush_chunks(self) -> None:
        async with self._write_lock:
            self._flush_deadline = time.monotonic() + MAX_DELAY_SECONDS
            if chunk_count := len(self._pending_chunks):
                self._pending_token_count = 0
                await self._write_chunk(b"".join(self._pending_chunks))
                del self._pending_chunks[:chunk_count]  # after the write, which may be cancelled

    async def flush_periodically(self) -> None:
        """Flush whenever `MAX_DELAY_SECONDS` have passed since the last flush."""
        while True:
            while (remaining_seconds := self._flush_deadline - time.monotonic()) > 0:
                await asyncio.sleep(remaining_seconds)
            await self.flush_chunks()
