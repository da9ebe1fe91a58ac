"""HTTP transport: `Upgrade` headers, chunked transfer encoding and compression."""

import gzip
import http.client
import json
import shutil
import socket
import subprocess
import threading
import tracemalloc
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from tailrace.apis.handlers import ChatHandler
from tailrace.server.app import API_HANDLERS
from tailrace.server.limits import ServerLimits
from tailrace.server.request_body import MAX_INLINE_DECODE_BYTES
from tailrace.testing import ScriptedEngine
from tests.http_client import HELLO
from tests.server.harness import run_test_server, send_request

MIB = 2**20
CHAT_PATH = "/v1/chat/completions"
BODY = json.dumps({"messages": HELLO}).encode()
GZIP_HEADERS = {"Content-Encoding": "gzip"}
UPGRADE_HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
CONTENT_LENGTH_REQUEST = UPGRADE_HEAD + b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED_REQUEST = UPGRADE_HEAD + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)

JAVA_CLIENT_SOURCE = """
import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.*;
import java.net.http.HttpRequest.BodyPublishers;

class Post {
    public static void main(String[] words) throws Exception {
        var client = HttpClient.newHttpClient();
        var chunked = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(words[1].getBytes()));
        for (var body : java.util.List.of(BodyPublishers.ofString(words[1]), chunked)) {
            var request = HttpRequest.newBuilder(URI.create(words[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""


@pytest.fixture(scope="module")
def client():
    with run_test_server(ScriptedEngine(*["Ebb"] * 1000), limits=ServerLimits(max_body_mib=4)) as client:
        yield client


@contextmanager
def open_socket(client):
    with (
        socket.create_connection(("127.0.0.1", urlsplit(client.base_url).port), 60) as client_socket,
        client_socket.makefile("rb") as file,
    ):
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        yield client_socket, file


def read_response(file):
    status = int(file.readline().split()[1])
    return status, file.read(int(http.client.parse_headers(file).get("content-length", 0)))


def get_content(body):
    return json.loads(body)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("request_bytes", [CONTENT_LENGTH_REQUEST, CHUNKED_REQUEST], ids=["sized", "chunked"])
def test_upgrade_header_is_ignored_at_every_split_offset(client, request_bytes):
    with open_socket(client) as (client_socket, file):
        for split_offset in range(request_bytes.index(b"\r\n\r\n"), len(request_bytes) + 1, 2):
            client_socket.sendall(request_bytes[:split_offset])
            send_request(client, method="GET", path="/health")  # by now the server has read the first part
            client_socket.sendall(request_bytes[split_offset:])
            assert get_content(read_response(file)[1]) == "Ebb"


def test_upgrade_requests_can_be_pipelined_and_closed(client):
    with open_socket(client) as (client_socket, file):
        client_socket.sendall(
            CONTENT_LENGTH_REQUEST
            + CHUNKED_REQUEST
            + CONTENT_LENGTH_REQUEST.replace(b"Connection: ", b"Connection: close, ")
        )
        assert [get_content(read_response(file)[1]) for _ in range(3)] == ["Ebb"] * 3
        assert file.read() == b""


def test_upgrade_request_body_is_not_parsed_as_request(client):
    inner = b"GET /health HTTP/1.1\r\n\r\n"
    with open_socket(client) as (client_socket, file):
        client_socket.sendall(UPGRADE_HEAD + b"Content-Length: %d\r\nExpect: 100-continue\r\n\r\n" % len(inner))
        assert read_response(file)[0] == 100
        client_socket.sendall(inner + CONTENT_LENGTH_REQUEST)
        assert [read_response(file)[0] for _ in range(2)] == [400, 200]


@pytest.mark.parametrize(("headers", "status", "expected_text"), [(256, 200, b"ok"), (257, 400, b"256 headers")])
def test_header_count_limit_is_inclusive(client, headers, status, expected_text):
    with open_socket(client) as (client_socket, file):
        client_socket.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n" + b"A: b\r\n" * (headers - 1) + b"\r\n")
        actual_status, body = read_response(file)
    assert actual_status == status
    assert expected_text in body


def test_oversized_trailers_are_rejected(client):
    with open_socket(client) as (client_socket, file):
        client_socket.sendall(CHUNKED_REQUEST.removesuffix(b"\r\n") + b"Endless: ")
        send_request(client, method="GET", path="/health")
        client_socket.sendall(b"a" * (MIB + 1))
        assert read_response(file)[0] == 400


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("framing", [[], ["-H", "Transfer-Encoding: chunked"]], ids=["sized", "chunked"])
def test_curl_can_post_with_http2(client, framing):
    command = ["curl", "-sS", "--noproxy", "*", "--http2", *framing, "-d", BODY, f"{client.base_url}/chat/completions"]
    assert get_content(subprocess.check_output(command, timeout=60)) == "Ebb"


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("java"), reason="needs a JDK")
def test_javas_default_client_can_post(client, tmp_path):
    (tmp_path / "Post.java").write_text(JAVA_CLIENT_SOURCE)
    command = ["java", tmp_path / "Post.java", f"{client.base_url}/chat/completions", BODY]
    assert [get_content(line) for line in subprocess.check_output(command, timeout=120).splitlines()] == ["Ebb"] * 2


@pytest.mark.parametrize(
    ("compressed", "status", "expected_text"),
    [
        (gzip.compress(BODY), 200, "Ebb"),
        (gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), 200, "Ebb"),
        (gzip.compress(BODY.ljust(4 * MIB)), 200, "Ebb"),
        (gzip.compress(BODY.ljust(4 * MIB + 1)), 413, "--max-body-mib"),
        (gzip.compress(b" " * 3 * MIB) * 2, 413, "--max-body-mib"),
        (gzip.compress(b"[" * 1000), 400, "nested too deeply"),
        (gzip.compress(BODY)[:-1], 400, "truncated"),
        (gzip.compress(b"") * 1000, 400, "members"),
        (BODY, 400, "not valid gzip"),
    ],
    ids=["plain", "two members", "at the limit", "over it", "over it in two", "deep", "cut", "endless", "not gzip"],
)
def test_gzip_body_is_decoded_within_limits(client, compressed, status, expected_text):
    actual_status, _, body = send_request(client, compressed, headers=GZIP_HEADERS)
    assert actual_status == status
    assert expected_text in str(body)


def test_decompression_stops_at_size_limit(client):
    compressed = gzip.compress(bytes(40 * MIB), 1)
    tracemalloc.start()
    try:
        assert send_request(client, compressed, headers=GZIP_HEADERS)[0] == 413
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["br", "zstd", "deflate", "gzip, gzip"])
def test_unsupported_encoding_is_rejected_by_name(client, encoding):
    status, headers, body = send_request(client, BODY, headers={"Content-Encoding": encoding})
    assert (status, headers["accept-encoding"]) == (415, "gzip")
    assert repr(encoding) in body["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_utf16_and_utf32_cannot_bypass_nesting_limit(client, encoding):
    text = '{"hidden": "\u2200", "deep": ' + "[" * 400 + "]" * 400 + ', "messages": [{"role": "user", "content": "a"}]}'
    status, _, body = send_request(client, text.encode(encoding))
    assert status == 400
    assert "UTF-8" in body["error"]["message"]


def test_only_large_body_is_decoded_on_thread_without_blocking_others(monkeypatch):
    entered, released, threads = threading.Event(), threading.Event(), []

    class SlowHandler(ChatHandler):
        def __init__(self, body, *rest):
            threads.append(threading.current_thread().name)
            if len(body) > MAX_INLINE_DECODE_BYTES:
                entered.set()
                released.wait(60)
            super().__init__(body, *rest)

    monkeypatch.setitem(API_HANDLERS, CHAT_PATH, SlowHandler)
    with run_test_server() as client, client.open_connection(BODY.ljust(MAX_INLINE_DECODE_BYTES + 1)) as large:
        assert entered.wait(60)
        assert send_request(client, BODY)[0] == 200
        released.set()
        assert large.getresponse().status == 200
    assert threads == ["tailrace-body_0", "tailrace-server"]
