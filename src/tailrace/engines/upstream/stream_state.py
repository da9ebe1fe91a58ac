"""The state machine that decides whether an upstream's stream succeeded, for raw and chat upstreams alike.

A reply succeeds only if every requested choice finished and the upstream reported no error. `[DONE]` alone proves
nothing, since vLLM also sends it after an error.

| State      | Output or a finish reason | An error event | Undecodable data, EOF, a reset or a timeout |
|------------|---------------------------|----------------|---------------------------------------------|
| GENERATING | set by the decoder        | FAILED         | FAILED                                      |
| FINISHED   | set by the decoder        | FAILED         | CLOSED, since only the usage can be lost    |

`CLOSED` and `FAILED` are terminal. The decoder consumes events in order and stops at the first fault, so the result
does not depend on packet boundaries. A fault is stored instead of raised, so that the caller first emits the output
that preceded it in the same packet:

    while stream.is_open:
        await stream.read_packet(content, trailer_timeout)
        ...  # emit the decoder's output
    stream.raise_if_failed()
"""

import asyncio
from enum import Enum, auto
from typing import Protocol

from tailrace.engines.upstream.async_client import TRANSPORT_ERRORS
from tailrace.engines.upstream.errors import UpstreamError, UpstreamResponseError


class StreamState(Enum):
    GENERATING = auto()  # a requested choice has not finished
    FINISHED = auto()  # every choice has finished, but the usage or an error may follow
    CLOSED = auto()  # the reply succeeded, and later data is ignored
    FAILED = auto()


class ReplyDecoder(Protocol):
    """Decodes the events of one protocol, without I/O."""

    def feed(self, data: bytes, /) -> None:
        """Decode `data`, which is empty at EOF. Raises `UpstreamResponseError` or `UpstreamError` at a fault."""

    def get_state(self) -> StreamState:
        """Return the state implied by the events decoded so far. It is never `FAILED`."""


class PacketSource(Protocol):
    async def readany(self) -> bytes:
        """Return the next bytes of the response body, or no bytes at EOF."""


class UpstreamStream:
    """Feeds one response body to `decoder`, and tracks its `StreamState`."""

    def __init__(self, decoder: ReplyDecoder) -> None:
        self.state = StreamState.GENERATING
        self.is_open = True  # the state is not terminal
        self._decoder = decoder
        self._error: Exception | None = None

    async def read_packet(self, source: PacketSource, trailer_timeout: float) -> None:
        """Read and decode one packet. In the `FINISHED` state, wait for at most `trailer_timeout` seconds."""
        try:
            if self.state is StreamState.GENERATING:
                data = await source.readany()
            else:
                async with asyncio.timeout(trailer_timeout):
                    data = await source.readany()
            self._decoder.feed(data)
        except (UpstreamResponseError, UpstreamError, TimeoutError, *TRANSPORT_ERRORS) as error:
            self._terminate(error)
            return
        self.state = self._decoder.get_state()
        if not data or self.state is StreamState.CLOSED:
            self._terminate(UpstreamError("the upstream's stream ended before the reply was finished"))

    def raise_if_failed(self) -> None:
        try:
            if self._error:
                raise self._error
        finally:
            self._error = None  # the traceback refers to this object, which would be a reference cycle

    def _terminate(self, error: Exception) -> None:
        """Enter a terminal state. `error` is discarded if the reply succeeded."""
        state = self._decoder.get_state()
        is_error_event = isinstance(error, UpstreamResponseError) and error.is_explicit
        if state is StreamState.GENERATING or (state is StreamState.FINISHED and is_error_event):
            self.state, self._error = StreamState.FAILED, error
        else:
            self.state = StreamState.CLOSED
        self.is_open = False
