"""The WebSocket transport of the Responses API.

Each `response.create` message is dispatched to the app as a streaming `POST /v1/responses` with the handshake's
headers, and each server-sent event of the result is sent as one message. So a turn has the same access checks, limits,
cancellation, log line and metrics as an HTTP request, and none of them is implemented here.

Turns run one at a time. A reader task keeps receiving meanwhile, since that is how a disconnect is detected.
"""

import asyncio
import json
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from msgspec import Struct
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.apis.protocol import ConnectionState
from tailrace.apis.request_fields import reject_fields
from tailrace.apis.serialization import decode_json, encode_json, encode_openai_error
from tailrace.backends.deadline import BackgroundTask
from tailrace.errors import ReplyError, RequestError
from tailrace.server.limits import BusyError, ServerLimits
from tailrace.server.request_body import RequestBody, RequestBodyReader
from tailrace.server.request_log import RequestLogEntry

WEBSOCKET_PATH = "/v1/responses"
CONNECTION_SCOPE_KEY = "tailrace.connection"  # holds the turn's `ConnectionState`
SHUTDOWN_MESSAGE_TYPE = "tailrace.shutdown"  # from the server: finish the current turn, and close
MAX_CONNECTION_SECONDS = 3600.0  # specified by Open Responses

_MAX_QUEUED_MESSAGES = 64
_MAX_LANES = 16  # each `stream_id` caches one history
_MAX_STREAM_ID_LENGTH = 256  # every event repeats it
_NORMAL_CLOSURE, _POLICY_VIOLATION, _SERVICE_RESTART = 1000, 1008, 1012
_BODY_HEADERS = (b"content-length", b"content-encoding", b"content-type")


class _ClientEvent(Struct):
    type: str
    stream_id: str | None = None
    previous_response_id: str | None = None


async def reject_handshake(scope: Scope, send: Send, error: ReplyError) -> None:
    """Answer the handshake with an HTTP error. If the ASGI server cannot send one, it sends status 403."""
    address, _port = scope.get("client") or (None, None)
    RequestLogEntry(
        client=address, method="GET", path=scope["path"], status=error.status, error_code=error.code
    ).write_log_line()
    if "websocket.http.response" not in scope.get("extensions", {}):
        await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
        return
    headers = [
        (name.encode(), value.encode()) for name, value in (("content-type", "application/json"), *error.headers)
    ]
    await send({"type": "websocket.http.response.start", "status": error.status, "headers": headers})
    await send({"type": "websocket.http.response.body", "body": encode_openai_error(error)})


class WebSocketEndpoint:
    """Serves authorized connections. An idle one caches a history, so their number is limited like requests."""

    def __init__(self, app: ASGIApp, limits: ServerLimits, body_reader: RequestBodyReader) -> None:
        self._create_session = partial(_Session, app, limits, body_reader)
        self._max_connections = limits.max_requests
        self._connection_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._connection_count >= self._max_connections:
            message = f"the server is at its limit of {self._max_connections} WebSocket connections (--max-requests)"
            await reject_handshake(scope, send, BusyError(message, code="rate_limit_exceeded"))
            return
        self._connection_count += 1
        try:
            with suppress(OSError):  # the client disconnected, or stopped reading
                await self._create_session(scope, receive, send).serve_turns()
        finally:
            self._connection_count -= 1


class _Session:
    def __init__(
        self,
        app: ASGIApp,
        limits: ServerLimits,
        body_reader: RequestBodyReader,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        self._app, self._limits, self._body_reader = app, limits, body_reader
        self._receive, self._send = receive, send
        headers = [header for header in scope["headers"] if header[0] not in _BODY_HEADERS]
        self._http_scope = {**scope, "type": "http", "method": "POST", "headers": headers}
        self._lanes: dict[str | None, ConnectionState] = {}  # by `stream_id`, least recently used first
        self._queue: deque[bytes] = deque()
        self._close_code: int | None = None  # once set, no further turn starts
        self._close_error: ReplyError | None = None
        self._state_changed = asyncio.Event()
        self._disconnected = asyncio.Event()

    async def serve_turns(self) -> None:
        await self._receive()  # websocket.connect
        await self._send({"type": "websocket.accept"})
        expires_at = time.monotonic() + MAX_CONNECTION_SECONDS
        with BackgroundTask(self._receive_messages):
            while self._close_code is None:
                if (remaining_seconds := expires_at - time.monotonic()) <= 0:
                    message = "the connection has reached its limit of 60 minutes: open a new one"
                    self._request_close(
                        _NORMAL_CLOSURE, RequestError(message, code="websocket_connection_limit_reached")
                    )
                elif self._queue:
                    await self._run_turn(self._queue.popleft())
                else:
                    self._state_changed.clear()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._state_changed.wait(), remaining_seconds)
        if not self._disconnected.is_set():
            if self._close_error:
                await self._send_error(self._close_error)
            await self._send({"type": "websocket.close", "code": self._close_code})

    async def _receive_messages(self) -> None:
        while (message := await self._receive())["type"] != "websocket.disconnect":
            if message["type"] == SHUTDOWN_MESSAGE_TYPE:
                self._request_close(_SERVICE_RESTART)
            elif len(self._queue) >= _MAX_QUEUED_MESSAGES or sum(map(len, self._queue)) > self._limits.max_body_bytes:
                problem = f"over {_MAX_QUEUED_MESSAGES} messages, or over --max-body-mib, are queued on this connection"
                self._request_close(_POLICY_VIOLATION, BusyError(problem, code="rate_limit_exceeded"))
            else:
                self._queue.append(message.get("bytes") or (message.get("text") or "").encode())
                self._state_changed.set()
        self._disconnected.set()
        self._request_close(_NORMAL_CLOSURE)

    def _request_close(self, code: int, error: ReplyError | None = None) -> None:
        self._close_code, self._close_error = code, error
        self._state_changed.set()

    async def _run_turn(self, body: bytes) -> None:
        try:
            event = await self._body_reader.decode_body(RequestBody.from_bytes(body), _decode_client_event)
        except RequestError as error:
            await self._send_error(error)
            return
        previous_id = event.previous_response_id
        source_lane = next((lane for lane in self._lanes.values() if lane.get_history(previous_id)), None)
        connection = ConnectionState(source_lane.latest_history if source_lane else None)
        turn = _Turn(body, event.stream_id, self._send, self._disconnected)
        await self._app({**self._http_scope, CONNECTION_SCOPE_KEY: connection}, turn.receive, turn.send)
        if connection.latest_history and not connection.get_history(previous_id):  # a new response was cached
            self._lanes.pop(event.stream_id, None)
            self._lanes[event.stream_id] = connection
            if len(self._lanes) > _MAX_LANES:
                del self._lanes[next(iter(self._lanes))]
        elif source_lane:  # the chain is now stored, or the turn failed, after which Open Responses requires eviction
            source_lane.latest_history = None
        if not turn.is_complete:  # the client is gone, or a write timed out and it would never get the final event
            raise TimeoutError

    async def _send_error(self, error: ReplyError) -> None:
        event = _encode_error_event(error.status, encode_openai_error(error), ())
        async with asyncio.timeout(self._limits.client_timeout_seconds):
            await self._send({"type": "websocket.send", "text": event.decode()})


class _Turn:
    """The `receive` and `send` callables of one dispatched request."""

    def __init__(self, body: bytes, stream_id: str | None, send: Send, disconnected: asyncio.Event) -> None:
        self.is_complete = False
        self._body: bytes | None = body
        self._event_prefix = b"{" if stream_id is None else b'{"stream_id":%b,' % encode_json(stream_id)
        self._send = send
        self._disconnected = disconnected
        self._response_start: Message = {}
        self._send_lock = asyncio.Lock()  # a keep-alive must not come between the events of a chunk

    async def receive(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body}
        await self._disconnected.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._response_start = message
            return
        if self._disconnected.is_set():
            return
        if (status := self._response_start["status"]) == 200:  # JSON contains no raw newline
            events = [line[6:] for line in message["body"].split(b"\n") if line.startswith(b"data: ")]
        else:
            events = [_encode_error_event(status, message["body"], self._response_start["headers"])]
        async with self._send_lock:
            try:
                for event in events:
                    await self._send({"type": "websocket.send", "text": (self._event_prefix + event[1:]).decode()})
            except OSError:  # as on HTTP, a write to a closed connection is dropped, and `receive` reports it
                self._disconnected.set()
                await asyncio.sleep(0)
        self.is_complete = not message.get("more_body")


def _decode_client_event(text: bytes) -> _ClientEvent:
    event = decode_json(text, _ClientEvent)
    reject_fields(
        ("type", event.type != "response.create", "only response.create is supported"),
        ("stream_id", len(event.stream_id or "") > _MAX_STREAM_ID_LENGTH, f"over {_MAX_STREAM_ID_LENGTH} characters"),
    )
    return event


def _encode_error_event(status: int, error_body: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Convert an HTTP error response to the `error` event, in which `code` is required."""
    error = json.loads(error_body)["error"]
    error["code"] = error["code"] or error["type"]
    error["headers"] = {name.decode(): value.decode() for name, value in headers if name not in _BODY_HEADERS}
    return encode_json({"type": "error", "status": status, "error": error})
