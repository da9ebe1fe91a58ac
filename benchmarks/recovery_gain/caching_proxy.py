"""A proxy for llama-server that generates the reply to each distinct seeded request once.

A seed does not make llama-server deterministic, because batching and the prefix cache change the rounding. With this
proxy, two servers that send the same first request get the same first attempt, and only their retries cost CPU time.
The cache is a directory, so a run after a change to recovery generates only the retries that changed. Its keys do not
name the model, so each model needs its own directory.
"""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

TIMEOUT_SECONDS = 3600
_FIELDS_WITHOUT_EFFECT = ("cache_prompt", "model")


def send_request(url: str, body: bytes | None, headers: dict[str, str] | None = None) -> tuple[int, str, bytes]:
    """Return the status, content type and body of the response. A request with no `body` is a GET."""
    request = Request(url, body, {"Content-Type": "application/json", **(headers or {})})
    try:
        response = urlopen(request, timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        response = error
    with response:
        return response.status, response.headers.get("Content-Type", "text/plain"), response.read()


class CachingProxy(ThreadingHTTPServer):
    def __init__(self, upstream_url: str, cache_directory: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.chat_tokens_by_seed: Counter[int] = Counter()  # completion tokens of the chat route, cached or not
        self._upstream_url = upstream_url
        self._cache_directory = cache_directory
        cache_directory.mkdir(parents=True, exist_ok=True)

    def get_response(self, path: str, body: bytes | None) -> tuple[int, str, bytes]:
        fields = json.loads(body) if body else {}
        if "seed" not in fields:
            return send_request(self._upstream_url + path, body)
        fields = {"stream": False} | {
            name: value for name, value in fields.items() if name not in _FIELDS_WITHOUT_EFFECT
        }
        key = hashlib.sha256(json.dumps([path, sorted(fields.items())]).encode()).hexdigest()
        entry_path = self._cache_directory / f"{key}.json"
        if entry_path.exists():
            entry = json.loads(entry_path.read_text())
            status, content_type, content = entry["status"], entry["content_type"], entry["content"].encode()
        else:
            status, content_type, content = send_request(self._upstream_url + path, body)
            entry = {"request": fields, "status": status, "content_type": content_type, "content": content.decode()}
            temporary_path = entry_path.with_suffix(f".{threading.get_native_id()}")
            temporary_path.write_text(json.dumps(entry))
            temporary_path.replace(entry_path)
        if status == 200 and path.endswith("/chat/completions") and not fields["stream"]:
            self.chat_tokens_by_seed[fields["seed"]] += json.loads(content)["usage"]["completion_tokens"]
        return status, content_type, content


class _Handler(BaseHTTPRequestHandler):
    server: CachingProxy

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content_type, content = self.server.get_response(self.path, body or None)
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self) -> None:
        self.do_POST()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def start_caching_proxy(upstream_url: str, cache_directory: Path) -> Iterator[CachingProxy]:
    with CachingProxy(upstream_url, cache_directory) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
