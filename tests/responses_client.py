"""Helpers that call /v1/responses with the official SDK, and validate every stream against the API's grammar."""

import json
import re

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from websockets.sync.client import connect

from tests.http_client import TIDE_TOOL

TIDE_FUNCTION_TOOL = {"type": "function", **TIDE_TOOL["function"]}
PATCH_CUSTOM_TOOL = {"type": "custom", "name": "patch", "description": "Change a file"}
HARBOUR_NAMESPACE_TOOL = {
    "type": "namespace",
    "name": "harbour",
    "description": "Port matters.",
    "tools": [TIDE_FUNCTION_TOOL, PATCH_CUSTOM_TOOL],
}

_EVENT = TypeAdapter(ResponseStreamEvent)
_GRAMMAR = re.compile(
    r"""created, in_progress,
    ( output_item.added,
      ( content_part.added, (?P<prose>reasoning_text|output_text).delta, ((?P=prose).delta,)*
          ( (?P=prose).done, content_part.done, output_item.done, | (?=failed) )
      | (function_call_arguments.delta,)+ ( function_call_arguments.done, output_item.done, | (?=failed) )
      | (custom_tool_call_input.delta,)* ( custom_tool_call_input.done, output_item.done, )?
      )
    )*
    (completed|incomplete|failed)""",
    re.VERBOSE,
)


def get_item_text(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item.get("arguments", item.get("input"))


def validate_event_stream(events):
    """Return the final response, asserting that the events are valid and ordered, and items match their deltas."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [event["type"].removeprefix("response.") for event in events]
    assert _GRAMMAR.fullmatch(",".join(names[:2] + [name for name in names[2:] if name != "in_progress"])), names
    final, texts = events[-1]["response"], []
    for name, event in zip(names, events, strict=True):
        _EVENT.validate_python(event)
        if "response" in event:
            assert event["response"]["id"] == final["id"]
            assert [get_item_text(item) for item in event["response"]["output"]] == texts
            continue
        if name == "output_item.added":
            texts.append("")
        assert event["output_index"] == len(texts) - 1
        item = final["output"][len(texts) - 1]
        assert event.get("item_id", event.get("item", {}).get("id")) == item["id"]
        if "delta" in event:
            assert event["delta"]
            texts[-1] += event["delta"]
        else:
            copy = event.get("item") or event.get("part") or event
            assert copy.get("text", get_item_text(copy)) == texts[-1]
        assert name != "output_item.done" or event["item"] == item
    return final


def stream_events(client, **fields):
    stream = client.sdk.responses.create(**{"model": "any", "input": "Hello", **fields}, stream=True)
    return [event.to_dict() for event in stream]


def open_websocket(client, headers=None):
    url = f"{client.base_url.replace('http', 'ws', 1)}/responses"
    return connect(url, additional_headers={"Authorization": "Bearer none", **(headers or {})}, proxy=None)


def receive_events(connection):
    """Return the events of the next turn on a WebSocket."""
    events = [json.loads(connection.recv(60))]
    while events[-1]["type"] not in ("error", "response.completed", "response.incomplete", "response.failed"):
        events.append(json.loads(connection.recv(60)))
    return events


def run_websocket_turn(connection, **fields):
    connection.send(json.dumps({"type": "response.create", "model": "any", "input": "Hello", **fields}))
    return receive_events(connection)


def create_response(client, *scripts, stream, **fields):
    """Queue `scripts` and return the response, taken from the end of a validated stream if `stream` is true."""
    if scripts:
        client.engine.add(*scripts)
    if stream:
        return Response.model_validate(validate_event_stream(stream_events(client, **fields)))
    return Response.model_validate(
        client.sdk.responses.create(**{"model": "any", "input": "Hello", **fields}).to_dict()
    )


def summarize_items(response):
    """Return the type, text and status of each output item."""
    return [(item["type"], get_item_text(item), item["status"]) for item in response.to_dict()["output"]]


def get_notices(response):
    return [(notice["kind"], notice["raw"]) for notice in response.to_dict().get("tailrace", {}).get("notices", ())]
