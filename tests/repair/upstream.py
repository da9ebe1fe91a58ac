"""A mock chat-only server on a real socket, with scripted responses."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tailrace.repair.aggregation import aggregate_chunks

DONE = b"data: [DONE]\n\n"


@dataclass
class RawResponse:
    """A verbatim HTTP response. With `is_truncated`, the connection closes before `Content-Length` bytes are sent."""

    body: bytes
    status: int = 200
    headers: dict = field(default_factory=dict)
    is_truncated: bool = False


@dataclass
class RecordedRequest:
    path: str
    headers: dict
    body: dict | None


def encode_sse(chunks):
    return b"".join(b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks)


def make_error_response(status, message, headers=None, **fields):
    return RawResponse(json.dumps({"error": {"message": message, **fields}}).encode(), status, headers or {})


class ChatUpstream:
    """`reply` is a list of chunks, a `RawResponse`, or a function that maps the request body to either."""

    def __init__(self, tls=None, server_name="mock"):
        self.reply = []
        self.model_list = {"data": [{"id": "first", "context_length": 8000}, {"id": "second"}]}
        self.requests = []
        upstream = self

        class Handler(BaseHTTPRequestHandler):
            server_version = server_name

            def do_GET(self):
                upstream.requests.append(RecordedRequest(self.path, dict(self.headers), None))
                model_list = (
                    upstream.model_list if self.path.partition("?")[0].endswith("/models") else RawResponse(b"", 404)
                )
                model_list = model_list(self.path) if callable(model_list) else model_list
                self.send(
                    model_list if isinstance(model_list, RawResponse) else RawResponse(json.dumps(model_list).encode())
                )

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                upstream.requests.append(RecordedRequest(self.path, dict(self.headers), body))
                reply = upstream.reply(body) if callable(upstream.reply) else upstream.reply
                if not isinstance(reply, RawResponse):
                    reply = RawResponse(
                        encode_sse(reply) + DONE if body.get("stream") else json.dumps(aggregate_chunks(reply)).encode()
                    )
                self.send(reply)

            def send(self, reply):
                self.send_response(reply.status)
                content_type = "text/event-stream" if reply.body.startswith(b"data:") else "application/json"
                length = str(len(reply.body) + reply.is_truncated)
                for name, value in {"Content-Type": content_type, "Content-Length": length, **reply.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.origin}/v1"

    @property
    def last_request_body(self):
        return self.requests[-1].body

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
