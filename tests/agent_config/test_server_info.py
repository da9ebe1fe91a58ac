"""Tests the server query of `tailrace connect`, and its one-line error messages."""

import socket
import threading
from contextlib import contextmanager

import pytest
from starlette.responses import JSONResponse, RedirectResponse, Response

from tailrace.agent_config import server_info
from tailrace.agent_config.server_info import RunningServerInfo, fetch_server_info
from tailrace.cli import main
from tailrace.server.http_server import serve_in_background
from tests.agent_config.scripted_server import KEY, serve_scripted

ENTRY = {"id": "m", "owned_by": "tailrace", "max_model_len": 100}


@pytest.fixture(autouse=True)
def unset_api_key(monkeypatch):
    monkeypatch.delenv("TAILRACE_API_KEY", raising=False)


@pytest.fixture
def get_connect_error(capsys):
    def get_error(url, *options):
        assert main(["connect", "pi", "--url", url, *options]) == 1
        output, errors = capsys.readouterr()
        assert output == ""
        assert KEY not in errors
        (line,) = errors.splitlines()
        return line

    return get_error


@pytest.fixture
def bound_socket():
    """Yield a bound socket, which refuses connections until `listen` is called."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def get_socket_url(bound_socket):
    return f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


@contextmanager
def serve_fixed_response(response):
    """Yield the URL of a server that always returns `response`, and the list of requests that it receives."""
    requests = []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            requests.append(scope)
            await response(scope, receive, send)

    with serve_in_background(app) as url:
        yield url, requests


def test_url_variants_are_normalized():
    with serve_scripted(name="org/model", context_length=4096) as url:
        for url_variant in (url, f"{url}/", f"{url}/v1", f"{url}/v1/", url.upper(), url.removeprefix("http://")):
            assert fetch_server_info(url_variant, None) == RunningServerInfo(url, "org/model", 4096, needs_key=False)


def test_url_path_is_preserved_and_percent_encoded():
    with serve_fixed_response(JSONResponse({"data": [ENTRY]})) as (url, requests):
        server = fetch_server_info(f"{url}/a%20b/$HOME {{env:X}}'é/v1", None)
    assert server.url == f"{url}/a%20b/%24HOME%20%7Benv%3AX%7D%27%C3%A9"
    assert requests[0]["path"] == "/a b/$HOME {env:X}'é/v1/models"


def test_control_characters_in_model_name_are_replaced():
    with serve_scripted(name="a\nb\x1b[2Jc\x7f\u2028") as url:
        assert fetch_server_info(url, None).model == "a_b_[2Jc__"


def test_key_is_sent_only_after_401():
    with serve_fixed_response(JSONResponse({"data": [ENTRY]})) as (url, requests):
        assert not fetch_server_info(url, KEY).needs_key
    assert KEY not in str(requests[0]["headers"])


def test_key_is_read_from_environment(monkeypatch, capsys):
    monkeypatch.setenv("TAILRACE_API_KEY", KEY)
    with serve_scripted(key=KEY) as url:
        assert main(["connect", "codex", "--url", url]) == 0
    assert 'env_key = "TAILRACE_API_KEY"' in capsys.readouterr().out


def test_missing_or_invalid_key_is_reported(get_connect_error):
    with serve_scripted(key="another") as url:
        assert "needs an API key: set TAILRACE_API_KEY" in get_connect_error(url)
        assert "refused the API key" in get_connect_error(url, "--api-key", KEY)
        assert "printable ASCII" in get_connect_error(url, "--api-key", f"{KEY}\nHost: x")


def test_connection_failure_is_reported(get_connect_error, bound_socket):
    assert get_connect_error(get_socket_url(bound_socket)).startswith(
        f"tailrace: no server answers at {get_socket_url(bound_socket)} ("
    )


def test_timeout_suggests_model_is_loading(get_connect_error, bound_socket, monkeypatch):
    monkeypatch.setattr(server_info, "TIMEOUT_SECONDS", 0.05)
    bound_socket.listen()
    assert "still loading" in get_connect_error(get_socket_url(bound_socket))


def test_non_http_server_is_reported(get_connect_error, bound_socket):
    def send_banner():
        with bound_socket.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"220 ready\r\n")

    bound_socket.listen()
    threading.Thread(target=send_banner, daemon=True).start()
    assert "does not speak HTTP" in get_connect_error(get_socket_url(bound_socket))


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (JSONResponse({"data": [{**ENTRY, "owned_by": "vllm"}]}), "is not tailrace"),
        (JSONResponse({"data": [{**ENTRY, "max_model_len": "1; false"}]}), "is not tailrace"),
        (JSONResponse({"data": []}), "is not tailrace"),
        (Response(b"<html>\xff"), "is not tailrace"),
        (Response(status_code=403), "--allow-host"),
        (Response(status_code=404), "status 404"),
        (RedirectResponse("/elsewhere"), "status 307"),
    ],
)
def test_unexpected_response_is_reported(get_connect_error, response, expected):
    with serve_fixed_response(response) as (url, requests):
        assert expected in get_connect_error(url)
    assert len(requests) == 1


@pytest.mark.parametrize(
    "form", ["", "ftp://{}", f"http://me:{KEY}@{{}}", f"http://{{}}/?key={KEY}", "http://{}99", "http://$(x){}", "[:]"]
)
def test_invalid_url_is_rejected(get_connect_error, bound_socket, form):
    assert get_connect_error(form.format(get_socket_url(bound_socket).removeprefix("http://"))).startswith(
        "tailrace: --url"
    )
