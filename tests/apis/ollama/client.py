"""Calls Ollama's API over a socket, and aggregates a stream as Ollama's clients do."""

import json

from tests.http_client import HELLO

TIMING_FIELDS = ("created_at", "total_duration", "prompt_eval_duration", "eval_duration")


def send_json(client, path, body=None, **options):
    """Return the status and the decoded body. Without `body`, the request is a GET."""
    status, data = client.send_request(body, path=path, **{"method": "GET" if body is None else "POST"} | options)
    return status, json.loads(data)


def read_chunks(client, path, body, **options):
    with client.open_connection(body, path=path, **options) as connection:
        response = connection.getresponse()
        data = response.read()
    assert (response.status, response.getheader("content-type")) == (200, "application/x-ndjson"), data
    assert data.endswith(b"\n")
    return [json.loads(line) for line in data.decode().splitlines()]


def send_request(client, path, body, *, stream, **options):
    """Return the response without its timings. A stream is aggregated into the non-streaming format."""
    if stream:
        chunks = read_chunks(client, path, body, **options)
        assert [chunk["done"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        response = chunks[-1] | _concatenate_fields(chunks, ("response", "thinking", "logprobs"))
        if "message" in response:
            deltas = [chunk["message"] for chunk in chunks]
            response["message"] = deltas[-1] | _concatenate_fields(deltas, ("content", "thinking", "tool_calls"))
    else:
        status, response = send_json(client, path, body | {"stream": False}, **options)
        assert status == 200, response
    assert all(response.pop(name) for name in TIMING_FIELDS)
    return response


def send_chat(client, messages=HELLO, *, stream=False, headers=None, **fields):
    return send_request(client, "/api/chat", {"messages": messages, **fields}, stream=stream, headers=headers)


def get_calls(response):
    calls = [call["function"] for call in response["message"].get("tool_calls", ())]
    assert [call["index"] for call in calls] == list(range(len(calls)))
    return [(call["name"], call["arguments"]) for call in calls]


def get_notices(response):
    return [(notice["kind"], notice["raw"]) for notice in response.get("tailrace", {}).get("notices", ())]


def _concatenate_fields(objects, names):
    fields = {}
    for item in objects:
        for name in item.keys() & names:
            fields[name] = fields[name] + item[name] if name in fields else item[name]
    return fields
