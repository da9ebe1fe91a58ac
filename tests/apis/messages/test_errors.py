import json

import anthropic
import pytest
from anthropic.types import ErrorResponse

from tailrace.engines.protocol import Step
from tailrace.server.auth import AccessPolicy
from tailrace.server.limits import ServerLimits
from tailrace.testing import Script
from tests.apis.messages.client import TIDE, MessagesClient, read_events
from tests.http_client import HELLO, parametrize_stream
from tests.server.harness import EndlessEngine, run_test_server, send_request

REQUEST = {"messages": HELLO}
both_routes = pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])


def get_error(server, body=REQUEST, path="/v1/messages", **options):
    status, _, envelope = send_request(server, body, path=path, **options)
    assert envelope["type"] == "error"
    assert envelope["error"]["message"]
    return status, envelope["error"]["type"]


def build_request(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@both_routes
@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        (build_request({"text": "x"}), "messages[0].content[0].type"),
        (build_request({"type": "text"}), "messages[0].content[0].text"),
        (build_request({"type": "tool_use", "id": "x"}, role="assistant"), "messages[0].content[0].name"),
        (build_request({"type": "image", "source": {"type": "base64", "data": "AAAA"}}), "messages[0].content[0]"),
        (build_request({"type": "document", "source": {"type": "file", "file_id": "f"}}), "messages[0].content[0]"),
        (build_request(role="assistant"), "messages"),
        ({"system": 3}, "system"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"top_p": 2}, "top_p"),
        ({"stop_sequences": "END"}, "stop_sequences"),
        ({"tools": [{"type": "bash_20250124"}, {"input_schema": {}}]}, "tools[1].name"),
        ({"tools": [TIDE | {"input_schema": []}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "some"}}, "tool_choice.type"),
        ({"tools": [TIDE], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_invalid_request_names_field_before_streaming(client, path, fields, field):
    status, body = client.post(path, stream=True, **fields)
    error = ErrorResponse.model_validate_json(body).error
    assert (status, error.type, error.param) == (400, "invalid_request_error", field)
    assert field in error.message


def test_thread_continuation_is_rejected(client):
    status, body = client.post(thread={"type": "continue", "previous_message_id": "msg_1"})
    assert (status, json.loads(body)["error"]["details"]) == (400, {"error_code": "thread_unsupported_request"})


@both_routes
def test_guard_errors_use_anthropic_format(path):
    key = {"x-api-key": "none"}
    with run_test_server(access=AccessPolicy(key="none"), limits=ServerLimits(max_body_mib=0.001)) as server:
        assert get_error(server, path=path) == (401, "authentication_error")
        assert get_error(server, path=path, headers=key | {"origin": "http://page.test"}) == (403, "permission_error")
        assert get_error(server, path=f"{path}/batches", headers=key) == (404, "not_found_error")
        assert get_error(server, None, path, method="GET", headers=key) == (405, "invalid_request_error")
        assert get_error(server, b" " * 2000, path, headers=key) == (413, "request_too_large")
        assert get_error(server, b"{", path, headers=key) == (400, "invalid_request_error")
        assert MessagesClient(server.base_url).create_message().content[0].text == "Ebb"


def test_concurrency_limit_returns_429_and_disconnect_cancels():
    engine = EndlessEngine()
    with run_test_server(engine, limits=ServerLimits(max_requests=1)) as server:
        with server.open_connection(REQUEST, path="/v1/messages"):
            assert engine.wait_for_events(2) == {"queued", "started"}
            assert get_error(server) == (429, "rate_limit_error")
        assert engine.wait_for_events(2) == {"cancelled", "stopped"}


def test_stalled_engine_times_out():
    with run_test_server(EndlessEngine(Step("Eb", 1)), stall_seconds=0.05) as server:
        assert get_error(server) == (504, "timeout_error")
        events = read_events(MessagesClient(server.base_url).post(stream=True)[1])
    assert events[-1]["error"]["type"] == "timeout_error"


@parametrize_stream
def test_the_sdk_raises_when_the_engine_fails(client, stream):
    with pytest.raises(anthropic.APIStatusError, match="scripted engine failed") as raised:
        client.run_script(Script("Eb", end="error"), stream=stream)
    assert raised.value.body["error"]["type"] == "api_error"


def test_failed_stream_has_no_stop_event(client):
    events = client.stream_events(
        Script(["Wait", '<tool_call>{"name": "tide_table", "argu'], end="error"), tools=[TIDE]
    )
    assert [event["type"] for event in events] == [
        "message_start",
        "content_block_start",
        "content_block_delta",
        "error",
    ]
