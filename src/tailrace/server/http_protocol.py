"""Uvicorn's HTTP/1.1 protocol, with fixes to header parsing that an ASGI app cannot make.

Java's HttpClient and `curl --http2` send `Upgrade: h2c` with each request. A server may ignore it, but httptools stops
after such headers and treats the body as the next protocol. So the request head is rebuilt without `Upgrade` and fed to
a new parser, followed by the bytes that the first parser left unread. Only the WebSocket upgrade of the
Responses API is honoured.
"""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from tailrace.server.request_log import RequestLogEntry
from tailrace.server.websocket import SHUTDOWN_MESSAGE_TYPE, WEBSOCKET_PATH

_MAX_HEAD_BYTES = 2**20
_MAX_HEADERS = 256  # a megabyte of tiny headers would block the event loop before authentication


class _UpgradeAwareParser(httptools.HttpRequestParser):
    unread_data: bytes | memoryview | None = None  # the bytes after the head of an upgrade request

    def __init__(self, protocol: "HttpProtocol") -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as in uvicorn's parser

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.unread_data = memoryview(data)[upgrade.args[0] :]


class HttpProtocol(HttpToolsProtocol):
    parser: _UpgradeAwareParser
    _rewritten_head: bytes | None = None  # an upgrade request's head, without `Upgrade`
    _is_websocket_handshake = False
    _head_bytes = 0  # since the last body byte: httptools buffers headers and trailers without limit

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parser = _UpgradeAwareParser(self)

    def data_received(self, data: Any) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        while self._rewritten_head is not None and not self.transport.is_closing():
            head, unread = self._rewritten_head, self.parser.unread_data
            self._rewritten_head, self.parser = None, _UpgradeAwareParser(self)
            super().data_received(head)
            super().data_received(unread or b"")
        if self._is_websocket_handshake and not self.transport.is_closing():
            self.handle_websocket_upgrade()
        elif self._head_bytes > _MAX_HEAD_BYTES:
            self.send_400_response("the request's headers are over the limit of 1 MiB")

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == _MAX_HEADERS:
            self.send_400_response(f"the request has more than the limit of {_MAX_HEADERS} headers")
            raise httptools.HttpParserError  # the only way to stop the parser
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self._should_upgrade_to_websocket():
            self._is_websocket_handshake = True
            super().on_headers_complete()
        elif self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers):
            request_line = b"%b %b HTTP/%b" % (
                self.parser.get_method(),
                self.url,
                self.parser.get_http_version().encode(),
            )
            headers = (b"%b: %b" % header for header in self.headers if header[0] != b"upgrade")
            self._rewritten_head = b"\r\n".join([request_line, *headers, b"", b""])
        else:
            super().on_headers_complete()

    def _should_upgrade_to_websocket(self) -> bool:
        return (
            self.parser.should_upgrade()
            and self._should_upgrade()
            and self.parser.get_method() == b"GET"
            and self.url.partition(b"?")[0].endswith(WEBSOCKET_PATH.encode())
            and (self.cycle is None or self.cycle.response_complete)  # not pipelined after a running request
        )

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._rewritten_head is None:
            self._head_bytes = 0
            super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        """Reject invalid HTTP, with a request id and a log line: the app, which normally adds those, never sees it."""
        if self.transport.is_closing():
            return
        entry = RequestLogEntry(client=self.client[0] if self.client else None, status=400)
        headers = [
            (b"content-type", b"text/plain; charset=utf-8"),
            (b"content-length", b"%d" % len(msg)),
            (b"connection", b"close"),
            *entry.headers,
        ]
        lines = [b"HTTP/1.1 400 Bad Request", *(b"%b: %b" % header for header in headers), b"", msg.encode("ascii")]
        self.transport.write(b"\r\n".join(lines))
        self.transport.close()
        entry.write_log_line()


class WebSocketProtocol(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        """Let the current turn finish within the grace period. Uvicorn would close the connection at once."""
        if self.handshake_complete and self.initial_response is None and not self.close_sent:
            message: Any = {"type": SHUTDOWN_MESSAGE_TYPE}
            self.queue.put_nowait(message)
        else:
            super().shutdown()
