"""Continuing, retrieving, listing and deleting stored responses, on each database."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.responses import ResponseItem
from pydantic import TypeAdapter

from tailrace.server.auth import AccessPolicy
from tailrace.testing import Script
from tests.http_client import TIDE_CALL, parametrize_stream
from tests.responses_client import TIDE_FUNCTION_TOOL
from tests.server.harness import wait_until
from tests.store.servers import get_prompt_lines, get_used_bytes, run_turn, serve_with_store

OTHER_KEY = {"Authorization": "Bearer another"}


def assert_cannot_continue(client, response_id, **options):
    with pytest.raises(openai.BadRequestError) as error:
        client.sdk.responses.create(model="any", input="Hello", previous_response_id=response_id, **options)
    assert (error.value.code, error.value.param) == ("previous_response_not_found", "previous_response_id")


@parametrize_stream
def test_continuation_renders_the_same_prompt_as_the_whole_history(client, stream):
    fields = {"tools": [TIDE_FUNCTION_TOOL], "stream": stream}
    first = run_turn(client, "Tide\0 🌊?", f"<think>Moon</think>Looking.{TIDE_CALL}", instructions="Old", **fields)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "06:10"}
    second = run_turn(client, [result], previous_response_id=first.id, instructions="New", **fields)
    assert (second.previous_response_id, second.to_dict()["store"]) == (first.id, True)
    run_turn(client, [{"role": "user", "content": "Tide\0 🌊?"}, *first.output, result], instructions="New", **fields)
    assert client.engine.prompts[-1] == client.engine.prompts[-2]
    assert get_prompt_lines(client)[2:] == ['assistant: (Moon) Looking. tide_table{"port": "Oban"}', "tool: 06:10"]
    assert client.sdk.responses.retrieve(first.id).to_dict() == first.to_dict()


def test_branches_are_independent(client):
    root = run_turn(client, "Root", "R")
    left = run_turn(client, "Left", "L", previous_response_id=root.id)
    run_turn(client, "Right", previous_response_id=root.id)
    run_turn(client, "End", previous_response_id=left.id)
    assert get_prompt_lines(client) == ["user: Root", "assistant: R", "user: Left", "assistant: L", "user: End"]


def test_input_token_count_includes_the_history(client):
    first = run_turn(client, "One")
    count = client.sdk.responses.input_tokens.count(input="Two", previous_response_id=first.id).input_tokens
    assert count == run_turn(client, "Two", previous_response_id=first.id).usage.input_tokens


def test_errors_index_the_new_input(client):
    first = run_turn(client, "One")
    orphan = {"type": "function_call_output", "call_id": "call_1", "output": "?"}
    for item, param in [({"role": "pilot"}, "input[0].role"), (orphan, "input[0].call_id")]:
        with pytest.raises(openai.BadRequestError) as error:
            client.sdk.responses.create(model="any", input=[item], previous_response_id=first.id)
        assert error.value.param == param


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_input_items_are_paginated(client, order):
    first = run_turn(client, [{"role": "user", "content": text, "id": "msg_same"} for text in "ab"], "c")
    second = run_turn(client, "d", "e", previous_response_id=first.id)
    items = list(client.sdk.responses.input_items.list(second.id, order=order, limit=1))
    assert "".join(item.content[0].text for item in items) == {"asc": "abcd", "desc": "dcba"}[order]
    TypeAdapter(list[ResponseItem]).validate_python([item.to_dict() for item in items])


@pytest.mark.parametrize(
    ("query", "status", "param"), [("limit=0", 400, "limit"), ("order=up", 400, "order"), ("after=x", 404, "after")]
)
def test_invalid_page_query_is_rejected(client, query, status, param):
    path = f"/v1/responses/{run_turn(client, 'One').id}/input_items?{query}"
    result = client.send_request(None, method="GET", path=path, headers={"Authorization": "Bearer none"})
    assert (result[0], json.loads(result[1])["error"]["param"]) == (status, param)


def test_deleting_a_response_keeps_its_descendants_whole(client):
    used_bytes = get_used_bytes(client)
    first = run_turn(client, "One")
    second = run_turn(client, "Two", previous_response_id=first.id)
    client.sdk.responses.delete(first.id)
    assert_cannot_continue(client, first.id)
    with pytest.raises(openai.NotFoundError):
        client.sdk.responses.retrieve(first.id)
    run_turn(client, "Three", previous_response_id=second.id, store=False)
    assert get_prompt_lines(client)[0] == "user: One"
    client.sdk.responses.delete(second.id)
    assert get_used_bytes(client) == used_bytes


def test_parent_deleted_during_generation_loses_nothing(client):
    first, prompt_count = run_turn(client, "One"), len(client.engine.prompts)
    with ThreadPoolExecutor() as executor:
        second = executor.submit(run_turn, client, "Two", Script("Ebb", delay=0.5), previous_response_id=first.id)
        wait_until(lambda: len(client.engine.prompts) > prompt_count)
        client.sdk.responses.delete(first.id)
    run_turn(client, "Three", previous_response_id=second.result().id)
    assert get_prompt_lines(client)[::2] == ["user: One", "user: Two", "user: Three"]


def test_interrupted_stream_is_stored_as_failed(client):
    client.engine.add(Script("Ebb", delay=60))
    with client.sdk.responses.create(model="any", input="One", stream=True) as events:
        response_id = next(events).response.id
    options = {"method": "GET", "path": f"/v1/responses/{response_id}", "headers": {"Authorization": "Bearer none"}}
    wait_until(lambda: client.send_request(None, **options)[0] == 200)
    assert client.sdk.responses.retrieve(response_id).status == "failed"


@pytest.mark.parametrize("response_id", ["resp_unknown", "a\0b", "é" * 5000], ids=["unknown", "NUL", "long"])
def test_unknown_id_is_rejected(client, response_id):
    assert_cannot_continue(client, response_id)


def test_other_key_cannot_read_or_delete(client):
    response, responses = run_turn(client, "Secret"), client.sdk.responses
    assert_cannot_continue(client, response.id, extra_headers=OTHER_KEY)
    for operation in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError):
            operation(response.id, extra_headers=OTHER_KEY)
    assert responses.retrieve(response.id).id == response.id


def test_owner_is_the_accepted_key_in_either_header():
    with serve_with_store(access=AccessPolicy("secret")) as client:
        response = run_turn(client, "One", extra_headers={"x-api-key": "secret"})
        assert client.sdk.with_options(api_key="secret").responses.retrieve(response.id).id == response.id
        with pytest.raises(openai.AuthenticationError):
            client.sdk.responses.retrieve(response.id)


@parametrize_stream
def test_store_false_writes_nothing(client, stream):
    used_bytes = get_used_bytes(client)
    assert_cannot_continue(client, run_turn(client, "One", store=False, stream=stream).id)
    assert get_used_bytes(client) == used_bytes


def test_chain_takes_linear_space(client):
    sizes, previous_id = [], None
    for _ in range(10):
        previous_id = run_turn(client, "x" * 1000, previous_response_id=previous_id).id
        sizes.append(get_used_bytes(client))
    assert sizes[-1] - sizes[-2] == pytest.approx(sizes[1] - sizes[0], abs=10)
