"""The WebSocket transport: continuation, and the same access checks, limits and cancellation as HTTP."""

import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tailrace.engines.protocol import Step
from tailrace.server import websocket
from tailrace.server.auth import AccessPolicy
from tailrace.server.limits import ServerLimits
from tailrace.testing import Script
from tests.responses_client import open_websocket, receive_events, run_websocket_turn, validate_event_stream
from tests.server.harness import EndlessEngine, fetch_metrics
from tests.store.servers import get_prompt_lines, get_used_bytes, run_turn, serve_with_store

CREATE_EVENT = {"type": "response.create", "input": "Hello"}


@pytest.fixture(scope="module")
def client():
    with serve_with_store(limits=ServerLimits(max_tools=1, max_body_mib=0.1)) as client:
        yield client


def complete_turn(client, connection, text, **fields):
    client.engine.add("Ebb")
    return validate_event_stream(run_websocket_turn(connection, input=text, **fields))


def get_error(connection, **fields):
    (event,) = run_websocket_turn(connection, **fields)
    return event["status"], event["error"]["code"]


def test_official_sdk_continues_an_http_response(client):
    first = run_turn(client, "One")
    client.engine.add("Flood")
    with client.sdk.responses.connect() as connection:
        connection.response.create(model="any", input="Two", previous_response_id=first.id)
        second = next(event.response for event in connection if event.type == "response.completed")
    assert get_prompt_lines(client) == ["user: One", "assistant: Ebb", "user: Two"]
    assert client.sdk.responses.retrieve(second.id).output_text == "Flood"


def test_unstored_response_is_visible_only_on_its_connection(client):
    used_bytes = get_used_bytes(client)
    with open_websocket(client) as connection, open_websocket(client) as other_connection:
        first = complete_turn(client, connection, "One", store=False)
        second = complete_turn(client, connection, "Two", store=False, previous_response_id=first["id"])
        assert get_used_bytes(client) == used_bytes
        assert get_error(other_connection, previous_response_id=second["id"]) == (400, "previous_response_not_found")
        third = complete_turn(client, connection, "Three", previous_response_id=second["id"])
    run_turn(client, "Four", previous_response_id=third["id"])
    assert get_prompt_lines(client)[::2] == ["user: One", "user: Two", "user: Three", "user: Four"]


def test_deleted_response_cannot_be_continued_from_the_cache(client):
    with open_websocket(client) as connection:
        first = complete_turn(client, connection, "One")
        client.sdk.responses.delete(first["id"])
        assert get_error(connection, previous_response_id=first["id"]) == (400, "previous_response_not_found")


def test_failed_continuation_evicts_the_previous_response(client):
    with open_websocket(client) as connection:
        first = complete_turn(client, connection, "One", store=False)
        tools = [{"type": "function", "name": name} for name in "ab"]
        assert get_error(connection, previous_response_id=first["id"], tools=tools) == (400, "invalid_request_error")
        assert get_error(connection, previous_response_id=first["id"]) == (400, "previous_response_not_found")


def test_generate_false_only_caches_the_input(client):
    prompt_count = len(client.engine.prompts)
    with open_websocket(client) as connection:
        events = run_websocket_turn(
            connection, input=[{"role": "developer", "content": "A"}], generate=False, store=False
        )
        assert len(client.engine.prompts) == prompt_count
        complete_turn(client, connection, "B", previous_response_id=validate_event_stream(events)["id"])
    assert get_prompt_lines(client) == ["system: A", "user: B"]


def test_queued_turns_run_in_order_and_each_lane_has_a_cache(client):
    client.engine.add(Script("Slow", delay=0.1), "Fast")
    with open_websocket(client) as connection:
        for lane in "ab":
            connection.send(json.dumps(CREATE_EVENT | {"stream_id": lane, "store": False}))
        turns = [receive_events(connection) for _ in "ab"]
        assert [{event["stream_id"] for event in events} for events in turns] == [{"a"}, {"b"}]
        complete_turn(client, connection, "Next", previous_response_id=turns[0][-1]["response"]["id"])
    assert get_prompt_lines(client)[1] == "assistant: Slow"


@pytest.mark.parametrize("message", ["", "{", "[]", b"\xff", '{"type": "response.steer"}', "[" * 1000])
def test_malformed_message_keeps_the_connection_open(client, message):
    with open_websocket(client) as connection:
        connection.send(message)
        assert [event["status"] for event in receive_events(connection)] == [400]
        assert complete_turn(client, connection, "One")["status"] == "completed"


def test_oversized_message_closes_the_connection(client):
    with open_websocket(client) as connection, pytest.raises(ConnectionClosed, match="1009"):
        run_websocket_turn(connection, input="x" * 200_000)


@pytest.mark.parametrize(
    ("key", "headers", "status"),
    [
        ("secret", {}, 401),
        ("secret", {"x-api-key": "secret", "Origin": "http://page.example"}, 403),
        (None, {"Origin": "http://page.example"}, 403),
    ],
)
def test_handshake_is_access_checked(key, headers, status):
    with serve_with_store(access=AccessPolicy(key)) as client, pytest.raises(InvalidStatus) as error:
        open_websocket(client, headers).__enter__()
    assert error.value.response.status_code == status
    assert json.loads(error.value.response.body)["error"]["message"]


def test_turn_holds_a_slot_until_the_client_disconnects():
    engine = EndlessEngine(Step("Ebb"))
    with serve_with_store(engine=engine, limits=ServerLimits(max_requests=1)) as client:
        with open_websocket(client) as connection:
            connection.send(json.dumps(CREATE_EVENT))
            assert engine.wait_for_events(2) == {"queued", "started"}
            assert client.send_request({"input": "Hello"}, path="/v1/responses")[0] == 429
            with pytest.raises(InvalidStatus, match="429"):
                open_websocket(client).__enter__()
        assert engine.wait_for_events(2) == {"cancelled", "stopped"}


def test_turns_are_counted_as_requests():
    with serve_with_store() as client, open_websocket(client) as connection:
        complete_turn(client, connection, "One")
        assert fetch_metrics(client)["requests_total", "/v1/responses", "200"] == 1


def test_connection_expires(client, monkeypatch):
    monkeypatch.setattr(websocket, "MAX_CONNECTION_SECONDS", 0.05)
    with open_websocket(client) as connection:
        assert receive_events(connection)[0]["error"]["code"] == "websocket_connection_limit_reached"
        with pytest.raises(ConnectionClosed, match="1000"):
            connection.recv(30)
