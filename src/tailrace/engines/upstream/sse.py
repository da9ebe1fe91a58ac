"""An incremental parser for server-sent events (SSE) and JSON lines. It does no I/O.

A packet may end at any byte, so only complete lines are parsed, and the remainder is buffered.

In the SSE standard, an event ends only at a blank line: its data may span lines, and its name may come last. But nearly
every event is one line of JSON, so each data line is decoded at once, and is buffered only if that fails:

    data: {"choices":       fails to decode, so it is buffered
    data: []}               is appended to the buffer
                            the two lines are joined and decoded
    data: still here        fails to decode, so it is buffered
    event: ping
                            it is dropped, since it is not a message

An error is never dropped: it is raised as soon as it is decoded, whatever the name of its event.
"""

from codecs import BOM_UTF8
from collections.abc import Callable

import msgspec

from tailrace.engines.upstream.errors import UpstreamError, UpstreamResponseError

_MAX_EVENT_BYTES = 2**24  # an upstream that returns token ids also echoes the prompt's
_CARRIAGE_RETURN = ord("\r")  # searching for an int is faster than for bytes
_BLANK_LINE = [b"", b""]
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


class SseParser:
    """Passes each event's data to `on_event`, which must have no side effects if it raises an error."""

    def __init__(self, on_event: Callable[[bytes], None]) -> None:
        self.received_done = False
        self._on_event = on_event
        self._partial_line = bytearray()
        self._is_after_cr = False
        self._event_name = b""
        self._pending_data = bytearray()
        self._last_payload = b""  # of the current event, in case its name follows and is `error`

    def feed(self, data: bytes) -> None:
        """Parse `data`. Empty `data` marks the end of the stream."""
        if not data:
            data = b"\n\n"
        elif self._is_after_cr or _CARRIAGE_RETURN in data:
            data = self._normalize_newlines(data)
        lines = data.split(b"\n")
        if (
            lines[1:] == _BLANK_LINE
            and data[:7] == b"data: {"
            and not (self._partial_line or self._pending_data or self._event_name)
        ):
            try:  # fast path: exactly one event, as in nearly every packet
                self._on_event(lines[0][6:])
                return
            except (*_DECODE_ERRORS, UpstreamResponseError):
                pass  # the slow path handles it
        remainder = lines.pop()
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        self._parse_lines(lines)
        if remainder or self._pending_data:
            self._partial_line += remainder
            if len(self._partial_line) + len(self._pending_data) > _MAX_EVENT_BYTES:
                raise UpstreamError(f"the upstream sent an event of more than {_MAX_EVENT_BYTES} bytes")

    def _normalize_newlines(self, data: bytes) -> bytes:
        """Convert CR and CR LF to LF. A packet may end between the CR and the LF."""
        remainder = data.removeprefix(b"\n") if self._is_after_cr else data
        self._is_after_cr = data.endswith(b"\r")
        return remainder.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _parse_lines(self, lines: list[bytes]) -> None:
        for line in lines:
            if not line:
                if self._pending_data or self._event_name:
                    self._end_event()
                self._last_payload = b""
            elif line.startswith(b"data:"):
                self._parse_data(line[5:].strip())
            elif line.startswith((b"{", b"[{")):
                self._dispatch_or_raise(line)
            elif line.startswith(b"event:"):
                self._event_name = line[6:].strip()
            elif line.startswith(b"error:"):
                raise UpstreamResponseError(line[6:], is_explicit=True)
            elif line.startswith(BOM_UTF8):
                self._parse_lines([line.lstrip(BOM_UTF8)])

    def _parse_data(self, payload: bytes) -> None:
        if payload == b"[DONE]":
            self._end_event()
            self.received_done = True
        elif self._pending_data or self._event_name == b"error":
            self._pending_data += b"\n" + payload if self._pending_data else payload
        elif payload:
            self._last_payload = payload
            try:
                self._on_event(payload)
            except UpstreamResponseError as error:
                if error.is_explicit:
                    raise
                self._pending_data += payload
            except _DECODE_ERRORS:
                _raise_if_error(payload)
                self._pending_data += payload

    def _end_event(self) -> None:
        name, payload = self._event_name, bytes(self._pending_data)
        self._event_name = b""
        self._pending_data.clear()
        if name == b"error":
            raise UpstreamResponseError(payload or self._last_payload, is_explicit=True)
        if payload and name in (b"", b"message"):
            self._dispatch_or_raise(payload)
        elif payload:
            _raise_if_error(payload)

    def _dispatch_or_raise(self, payload: bytes) -> None:
        try:
            self._on_event(payload)
        except _DECODE_ERRORS:
            _raise_if_error(payload)
            raise UpstreamError("the upstream sent an event that cannot be read") from None


def _raise_if_error(payload: bytes) -> None:
    if (error := UpstreamResponseError(payload)).is_explicit:
        raise error from None
