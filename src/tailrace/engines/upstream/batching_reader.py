"""Reads several tokens per wake-up from an upstream's socket, for `--stream-interval`.

A wake-up and a socket read cost more than parsing a token. Sleeping between reads would avoid them, but would delay
the last token. So the socket's low-water mark (`SO_RCVLOWAT`) is set to the size of a batch, and the upstream is asked
to close the connection after its response. Linux then reports the socket as readable in three cases:

    a batch has arrived             its tokens are decoded as one step, and are parsed and encoded once
    the upstream has closed it      so the last token is not delayed
    a timer has reset the mark      so no token waits for longer than `StepBatching.max_delay_seconds`
"""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

import aiohttp

from tailrace.engines.protocol import StepBatching
from tailrace.engines.upstream.stream_state import PacketSource

IS_SUPPORTED = sys.platform == "linux"
_MAX_BATCH_BYTES = 2**16


class BatchingReader:
    """A `PacketSource`. `get_token_count` returns the number of tokens that were decoded from its packets so far."""

    def __init__(
        self,
        response: aiohttp.ClientResponse,
        batching: StepBatching,
        interval: int,
        get_token_count: Callable[[], int],
    ) -> None:
        self._response = response
        self._batching = batching
        self._interval = interval
        self._get_token_count = get_token_count
        self._previous_token_count = self._previous_byte_count = 0

    async def readany(self) -> bytes:
        content, batch_bytes = self._response.content, self._estimate_batch_bytes()
        if batch_bytes and self._batching.has_output:
            self._batching.is_active = True
            self._set_low_water_mark(batch_bytes)
            timer = asyncio.get_running_loop().call_later(self._batching.max_delay_seconds, self._set_low_water_mark, 1)
            try:
                data = await content.readany()
            finally:
                timer.cancel()
        else:
            if self._batching.is_active:
                self._set_low_water_mark(1)
            data = await content.readany()
        self._previous_byte_count = len(data)
        return data

    def _estimate_batch_bytes(self) -> int:
        """Extrapolate from the last packet. Return 0 if it had no token, or was the first, which has prompt ids."""
        earlier_count, self._previous_token_count = self._previous_token_count, self._get_token_count()
        if not 0 < earlier_count < self._previous_token_count:
            return 0
        bytes_per_token = self._previous_byte_count / (self._previous_token_count - earlier_count)
        return min(int(bytes_per_token * (self._interval - 0.5)) + 1, _MAX_BATCH_BYTES)

    def _set_low_water_mark(self, byte_count: int) -> None:
        connection = self._response.connection  # None once the entire response has arrived
        if connection and connection.transport and (upstream_socket := connection.transport.get_extra_info("socket")):
            with suppress(OSError):  # the socket is closed, which the read reports
                upstream_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, byte_count)


def create_packet_source(
    response: aiohttp.ClientResponse, batching: StepBatching | None, interval: int, get_token_count: Callable[[], int]
) -> PacketSource:
    """Return the body of `response`, in batches of `interval` tokens if the upstream confirms that it will close."""
    if batching and interval > 1 and response.headers.get("Connection", "").lower() == "close":
        return BatchingReader(response, batching, interval, get_token_count)
    return response.content
