"""Request ids and the access log."""

import logging
import re
import socket
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from tailrace.server.auth import AccessPolicy
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, parametrize_stream
from tests.server.harness import run_test_server, send_request, wait_until

GENERATED_ID_PATTERN = re.compile(r"req_[0-9a-f]{24}")


@pytest.fixture
def wait_for_log_lines(caplog):
    caplog.set_level(logging.INFO, "tailrace.requests")

    def wait_for_lines(count):
        def get_lines():
            return [record.tailrace for record in caplog.records if record.name == "tailrace.requests"]

        wait_until(lambda: len(get_lines()) >= count)
        return get_lines()

    return wait_for_lines


@parametrize_stream
def test_request_logs_one_line_with_counts_and_no_text(stream, wait_for_log_lines, caplog):
    messages = [{"role": "user", "content": "the secret"}]
    with run_test_server(ScriptedEngine(Script(TIDE_CALL[:-18], end="length"))) as client:
        usage = client.create_completion(
            messages, stream=stream, tools=[TIDE_TOOL], extra_headers={"X-Request-ID": "a-1"}
        ).usage
    (line,) = wait_for_log_lines(1)
    assert 0 <= line.pop("seconds") < 60
    assert line == {
        "request_id": "a-1",
        "client": "127.0.0.1",
        "method": "POST",
        "path": "/v1/chat/completions",
        "status": 200,
        "model": "test",
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": 0,
        "completion_tokens": usage.completion_tokens,
        "finish_reason": "length",
        "notices": ["cut_call", "placeholder"],
    }
    assert not re.search("secret|tide_table", caplog.text)


def test_failed_stream_is_logged_with_error_status(wait_for_log_lines):
    with run_test_server(ScriptedEngine(Script("Ebb", end="error"))) as client, pytest.raises(openai.APIError):
        client.create_completion(stream=True)
    assert [(line["status"], line.get("finish_reason")) for line in wait_for_log_lines(1)] == [(500, None)]


def test_every_response_has_unique_logged_request_id(wait_for_log_lines):
    key = {"x-api-key": "k"}
    preflight = {"Origin": "https://page.example", "Access-Control-Request-Method": "POST"}
    requests = [
        (200, {"method": "GET", "path": "/health"}),
        (200, {"method": "OPTIONS", "headers": preflight}),
        (400, {"body": b"{", "headers": key}),
        (401, {}),
        (403, {"headers": {"Origin": "https://other.example"}}),
        (404, {"path": "/a%0Ab%1B?key=k", "headers": key}),
        (405, {"method": "GET", "headers": key}),
        (413, {"headers": {"Content-Length": str(2**40), **key}}),
    ]
    with run_test_server(access=AccessPolicy("k", ["https://page.example"])) as client:
        responses = [send_request(client, **request) for _, request in requests]
    statuses = {headers["x-request-id"]: status for status, headers, _ in responses}
    assert list(statuses.values()) == [status for status, _ in requests]
    assert {line["request_id"]: line["status"] for line in wait_for_log_lines(len(requests))} == statuses
    assert "/a%0Ab%1B" in [line["path"] for line in wait_for_log_lines(len(requests))]


def test_invalid_http_gets_request_id(wait_for_log_lines):
    with (
        run_test_server() as client,
        socket.create_connection(("127.0.0.1", urlsplit(client.base_url).port), 60) as client_socket,
    ):
        client_socket.sendall(b"hello\r\n\r\n")
        assert f"x-request-id: {wait_for_log_lines(1)[0]['request_id']}\r\n" in client_socket.recv(1024).decode()


def test_unsafe_client_request_id_is_replaced():
    with run_test_server() as client:
        for client_request_id in ("", "a b", 'a"', "a=b", "é", "%s", "a" * 129):
            assert GENERATED_ID_PATTERN.fullmatch(
                send_request(client, headers={"X-Request-ID": client_request_id})[1]["x-request-id"]
            )


def test_openai_and_anthropic_sdks_read_request_id():
    with (
        run_test_server() as client,
        anthropic.Anthropic(base_url=client.base_url.removesuffix("/v1"), api_key="k") as anthropic_client,
    ):
        assert GENERATED_ID_PATTERN.fullmatch(
            client.sdk.chat.completions.create(model="any", messages=HELLO)._request_id
        )
        assert GENERATED_ID_PATTERN.fullmatch(
            anthropic_client.messages.create(model="any", messages=HELLO, max_tokens=9)._request_id
        )
