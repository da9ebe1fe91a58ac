"""Decodes a chat upstream's response body, streaming or not, into Chat Completions chunks. It does no I/O."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from tailrace.engines.upstream.errors import UpstreamError, UpstreamResponseError
from tailrace.engines.upstream.sse import SseParser
from tailrace.engines.upstream.stream_state import StreamState
from tailrace.repair.aggregation import Json, filter_objects, is_error_chunk
from tailrace.repair.final_message import FinalMessageFilter
from tailrace.repair.stream import StreamRepairer

MAX_BODY_BYTES = 2**26


class ChunkReader:
    """The `ReplyDecoder` for a chat upstream. `on_chunk` receives each chunk, and must feed it to `repairer`."""

    def __init__(self, content_type: str, repairer: StreamRepairer, on_chunk: Callable[[Json], None]) -> None:
        self._repairer = repairer
        self._on_chunk = on_chunk
        self._may_be_non_streaming = not content_type.endswith(("event-stream", "ndjson"))
        self._body = bytearray()  # of a non-streaming response
        self._sse_parser = SseParser(self._handle_payload)
        self._message_filter = FinalMessageFilter()
        self._is_at_eof = False

    @property
    def received_done(self) -> bool:
        """Whether the upstream marked the end of the response, by `[DONE]` or by completing a JSON body."""
        return self._sse_parser.received_done or (self._is_at_eof and bool(self._body))

    def get_state(self) -> StreamState:
        """Return the state. At the end of the response, the repairer supplies missing finish reasons."""
        has_ended = self._is_at_eof or self._sse_parser.received_done
        is_finished = self._repairer.is_finished or (has_ended and not self._repairer.missing_choice_count)
        return StreamState.FINISHED if is_finished else StreamState.GENERATING

    def feed(self, data: bytes) -> None:
        if self._may_be_non_streaming and data.strip():
            self._may_be_non_streaming = False
            if data.lstrip().startswith((b"{", b"[")):
                self._body += data
                return
        if not self._body:
            self._sse_parser.feed(data)
        elif data:
            self._body += data
            if len(self._body) > MAX_BODY_BYTES:
                raise UpstreamError(f"the upstream's response exceeds {MAX_BODY_BYTES} bytes")
        else:
            try:
                self._handle_payload(bytes(self._body))
            except msgspec.DecodeError:
                raise UpstreamError("the upstream's response is not valid JSON") from None
        self._is_at_eof = not data
        if self._is_at_eof or self._sse_parser.received_done:
            self._require_all_choices()

    def _require_all_choices(self) -> None:
        if not self._repairer.has_started:
            raise UpstreamError("the upstream's reply has no choices: check that --upstream is a Chat Completions API")
        if count := self._repairer.missing_choice_count:
            raise UpstreamError(f"the upstream's reply lacks {count} of the requested choices: it may not support n")

    def _handle_payload(self, payload: bytes) -> None:
        chunk = _decode_json(payload)
        if is_error_chunk(chunk):
            raise UpstreamResponseError(payload, is_explicit=True)
        if not isinstance(chunk, dict):
            return
        for choice in filter_objects(chunk.get("choices")):
            if choice.get("error") or choice.get("finish_reason") in ("error", "abort"):
                raise UpstreamResponseError(json.dumps({"error": choice.get("error") or "the reply failed"}).encode())
        self._on_chunk(self._message_filter.convert_chunk(chunk))


def _decode_json(payload: bytes) -> Any:
    try:
        return msgspec.json.decode(payload)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        pass
    try:
        return json.loads(payload, strict=False)  # also accepts lone surrogates and `-Infinity` logprobs
    except (ValueError, RecursionError):
        raise msgspec.DecodeError("not JSON") from None
