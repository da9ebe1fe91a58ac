"""Connecting to a chat upstream: URL parsing, HTTPS, proxies, and the fallback to the chat route."""

import asyncio
import os
import select
import socket
import ssl
import struct
import subprocess
import threading
from contextlib import aclosing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tailrace.asgi import SetupError, create_app
from tailrace.backends.chat.client import ChatAddress, ChatClient
from tests.repair.proxy import HELLO, KEY, run_tailrace_proxy
from tests.repair.streams import make_chunk
from tests.repair.upstream import ChatUpstream, RawResponse

HI_STREAM = [make_chunk("stop", content="Hi")]


@pytest.fixture(scope="module")
def https_upstream(tmp_path_factory):
    """An HTTPS upstream and the path of its certificate."""
    tls_directory = tmp_path_factory.mktemp("tls")
    key, certificate = tls_directory / "key.pem", tls_directory / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ChatUpstream(tls) as upstream:
        upstream.reply = HI_STREAM
        yield upstream, str(certificate)


@contextmanager
def run_connect_proxy(port):
    """Run a CONNECT proxy to a local `port`. Yield its URL and the request headers that it receives."""
    request_headers = []

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            request_headers.append(f"{self.path}\n{self.headers}")
            self.send_response(200)
            self.end_headers()
            with socket.create_connection(("127.0.0.1", port)) as upstream_socket:
                peers = {upstream_socket: self.connection, self.connection: upstream_socket}
                while (ready := select.select(list(peers), [], [], 5)[0]) and (data := ready[0].recv(2**16)):
                    peers[ready[0]].sendall(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", request_headers
        server.shutdown()


@pytest.mark.parametrize(
    ("base_url", "expected_url"),
    [
        ("http://h:1", "http://h:1/v1/chat/completions"),
        ("https://h/api/v1/#name", "https://h/api/v1/chat/completions"),
        ("https://h/v1beta/openai", "https://h/v1beta/openai/chat/completions"),
        ("https://h/team", "https://h/team/v1/chat/completions"),
        (
            "https://h/deployments/x/chat/completions?api-version=2",
            "https://h/deployments/x/chat/completions?api-version=2",
        ),
    ],
)
def test_chat_url_is_derived_from_base_url(base_url, expected_url):
    assert ChatAddress.parse(base_url, None, None).build_url("/v1/chat/completions") == expected_url


def test_https_with_path_prefix_query_and_proxy(https_upstream, monkeypatch):
    upstream, certificate = https_upstream
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    url = f"{upstream.origin}/api/v4?api-version=2"
    with run_connect_proxy(int(upstream.origin.rpartition(":")[2])) as (proxy, request_headers):
        with run_tailrace_proxy(url, upstream_key=KEY, upstream_proxy=proxy) as proxy_client:
            assert proxy_client.chat().choices[0].message.content == "Hi"
        assert upstream.requests[-1].path == "/api/v4/chat/completions?api-version=2"
        assert request_headers
        assert KEY not in "".join(request_headers)
        request_headers.clear()
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        with run_tailrace_proxy(url) as proxy_client:
            assert (proxy_client.send_request({"messages": HELLO})[0], request_headers) == (200, [])


def test_untrusted_certificate_is_rejected(https_upstream):
    with pytest.raises(SetupError, match=r"certificate is refused \(self.signed"):
        create_app(upstream=https_upstream[0].url, upstream_kind="chat")


def test_model_list_is_optional_but_key_must_be_accepted():
    with ChatUpstream() as upstream:
        upstream.reply, upstream.model_list = HI_STREAM, RawResponse(b"", 404)
        with run_tailrace_proxy(upstream.url) as proxy_client:
            assert proxy_client.send_request({"messages": HELLO})[0] == 200
            assert "model" not in upstream.last_request_body
            assert [model.max_model_len for model in proxy_client.sdk.models.list()] == [None]
        upstream.model_list = RawResponse(KEY.encode(), 401)
        with pytest.raises(SetupError, match=r"^the upstream refused --upstream-key$"):
            create_app(upstream=upstream.url, upstream_kind="chat", upstream_key=KEY)


def test_unusable_raw_route_falls_back_to_chat(caplog):
    with (
        ChatUpstream(server_name="BaseHTTP/0.6") as upstream,
        run_tailrace_proxy(upstream.url, upstream_kind=None) as proxy_client,
    ):
        upstream.reply = HI_STREAM
        assert proxy_client.send_request({"messages": HELLO})[0] == 200
        assert upstream.last_request_body["model"] == "default_model"
    assert "mlx_lm.server" in caplog.text
    assert "weaker" in caplog.text


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"upstream_proxy": "http://127.0.0.1:1"}, "need --upstream-kind chat"),
        ({"upstream_kind": "chat", "upstream_proxy": "socks5://127.0.0.1:1"}, "--upstream-proxy must be"),
        ({"upstream_kind": "chat", "dialect": "hermez"}, "Did you mean"),
    ],
)
def test_invalid_setting_is_named_in_error(upstream, options, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        create_app(upstream=upstream.url, **options)


@pytest.mark.parametrize(("reset_count", "expects_success"), [(2, True), (99, False)])
def test_connection_reset_is_retried_up_to_limit(reset_count, expects_success):
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])))
            if len(posts) <= reset_count:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                os.close(self.connection.detach())
            else:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")

    async def post_request(port):
        async with aclosing(ChatClient(ChatAddress(f"http://127.0.0.1:{port}/v1"))) as client:
            with suppress(OSError):
                async with client.post_chat({}):
                    return True
        return False

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        has_succeeded = asyncio.run(post_request(server.server_port))
        server.shutdown()
    assert (has_succeeded, len(posts)) == (expects_success, min(reset_count + 1, 4))
