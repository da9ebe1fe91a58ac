"""Receives and decodes request bodies, enforcing the size and nesting limits without blocking other clients.

Work on the event loop stalls every stream, so a large body is decoded on a thread. That is not sufficient, because a
thread holds the GIL for the whole of a native call. So nesting depth is measured in small chunks, and the APIs count
a body's JSON values before they decode it.
"""

import asyncio
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from tailrace.apis.request_limits import mask_escapes
from tailrace.backends.deadline import Deadline
from tailrace.errors import RequestError
from tailrace.server.limits import ClientDisconnectedError, ClientTimeoutError, RequestTooLargeError, ServerLimits

MAX_NESTING_DEPTH = 272  # tool arguments may nest 256 deep, and return inside the history
MAX_INLINE_DECODE_BYTES = 2**17  # a typical agent request is smaller, and is decoded on the event loop

_THREAD_COUNT = 2
_MAX_GZIP_MEMBERS = 16  # each member copies the remaining input, and clients send only one
_SCAN_CHUNK_BYTES = 2**16
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_DELTA_TABLE = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1, as signed bytes


class UnsupportedEncodingError(RequestError):
    status = 415
    headers = (("accept-encoding", "gzip"),)


@dataclass(frozen=True, slots=True)
class RequestBody:
    """A request body as received, possibly compressed."""

    chunks: list[bytes]
    size: int
    is_gzip: bool

    @classmethod
    def from_bytes(cls, text: bytes) -> "RequestBody":
        """Wrap bytes that are already decompressed."""
        return cls([text], len(text), is_gzip=False)


class RequestBodyReader:
    def __init__(self, limits: ServerLimits) -> None:
        self._limits = limits
        # Not the loop's default executor, or a few large bodies would block the rendering of small prompts.
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="tailrace-body")

    async def receive_body(self, request: HttpRequest) -> RequestBody:
        """Receive the body. Raises `RequestTooLargeError` once Content-Length or the bytes read exceed the limit."""
        is_gzip = _is_gzip(request.headers.getlist("content-encoding"))
        content_length = request.headers.get("content-length", "")
        if content_length.isdecimal():
            self._check_size(int(content_length))
        timeout = self._limits.client_timeout_seconds
        timeout_error = ClientTimeoutError(f"the request's body took more than {timeout:g} seconds to arrive")
        chunks, size = [], 0
        try:
            async with Deadline(timeout, timeout_error):
                async for chunk in request.stream():
                    size += len(chunk)
                    self._check_size(size)
                    chunks.append(chunk)
        except ClientDisconnect:
            raise ClientDisconnectedError("the client disconnected while sending its request") from None
        return RequestBody(chunks, size, is_gzip)

    async def decode_body[Decoded](self, body: RequestBody, decoder: Callable[[bytes], Decoded]) -> Decoded:
        """Return `decoder` applied to the JSON text. `body` is cleared, so that a long response does not retain it."""
        if body.size <= MAX_INLINE_DECODE_BYTES and not body.is_gzip:
            return self._decode_sync(body, decoder)
        return await asyncio.get_running_loop().run_in_executor(self._executor, self._decode_sync, body, decoder)

    def _decode_sync[Decoded](self, body: RequestBody, decoder: Callable[[bytes], Decoded]) -> Decoded:
        text = b"".join(body.chunks)
        body.chunks.clear()
        if body.is_gzip:
            text = self._decompress_gzip(text)
        if exceeds_nesting_depth(MAX_NESTING_DEPTH, text):
            raise RequestError(f"the JSON is nested too deeply: the limit is {MAX_NESTING_DEPTH} levels")
        return decoder(text)

    def _decompress_gzip(self, compressed: bytes) -> bytes:
        """Decompress a gzip body, producing at most one byte more than the size limit."""
        max_bytes, text = self._limits.max_body_bytes, b""
        for _ in range(_MAX_GZIP_MEMBERS):
            decompressor = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
            try:
                text += decompressor.decompress(compressed, max_bytes + 1 - len(text))
            except zlib.error as error:
                raise RequestError(f"the body is not valid gzip: {error}") from error
            self._check_size(len(text))
            if not decompressor.eof:
                raise RequestError("the body is not valid gzip: the data is truncated")
            if not (compressed := decompressor.unused_data):
                return text
        raise RequestError(f"the gzip body has more than {_MAX_GZIP_MEMBERS} members")

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_body_bytes:
            message = f"the request's body is over the limit of {self._limits.max_body_mib:g} MiB (--max-body-mib)"
            raise RequestTooLargeError(message, code="request_too_large")


def _is_gzip(headers: list[str]) -> bool:
    if not headers:
        return False
    names = (name.strip().lower() for header in headers for name in header.split(","))
    encodings = [name for name in names if name not in ("", "identity")]
    if encodings not in ([], ["gzip"], ["x-gzip"]):
        message = f"the Content-Encoding {', '.join(encodings)[:60]!r} is not supported: use gzip, or none"
        raise UnsupportedEncodingError(message, param="Content-Encoding", code="unsupported_encoding")
    return bool(encodings)


def exceeds_nesting_depth(max_depth: int, json_text: bytes) -> bool:
    """Return whether `json_text` nests deeper than `max_depth`, without decoding it, which would recurse."""
    if len(json_text) <= _SCAN_CHUNK_BYTES and json_text.count(b"{") + json_text.count(b"[") <= max_depth:
        return False
    depth = 0
    for brackets in _iter_structural_brackets(json_text):
        depth_deltas = brackets.translate(_DEPTH_DELTA_TABLE)
        if max_depth + 1 in accumulate(memoryview(depth_deltas).cast("b"), initial=depth):
            return True
        depth += depth_deltas.count(1) - depth_deltas.count(255)
    return False


def _iter_structural_brackets(json_text: bytes) -> Iterator[bytes]:
    """Yield the brackets outside JSON strings, one chunk at a time, with no per-byte loop in Python."""
    carryover = b""  # an open quote or a trailing backslash from the previous chunk
    for start in range(0, len(json_text), _SCAN_CHUNK_BYTES):
        chunk = mask_escapes(carryover + json_text[start : start + _SCAN_CHUNK_BYTES])
        parts = chunk.translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b"").split(b'"')
        carryover = b'"' * (len(parts) % 2 == 0) + b"\\" * chunk.endswith(b"\\")
        yield b"".join(parts[::2])
