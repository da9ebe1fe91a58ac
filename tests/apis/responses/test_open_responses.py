"""Tests the fields that the Open Responses specification requires."""

from tests.responses_client import create_response, stream_events

NULLABLE = (
    "completed_at incomplete_details previous_response_id instructions error reasoning usage max_output_tokens "
    "max_tool_calls safety_identifier prompt_cache_key"
)
NEVER_NULL = (
    "id object created_at status model output tools tool_choice truncation parallel_tool_calls text top_p "
    "presence_penalty frequency_penalty top_logprobs temperature store background service_tier metadata"
)


def test_every_streamed_response_has_required_fields(client):
    client.engine.add("Ebb")
    events = stream_events(client, tools=[{"type": "function", "name": "look"}])
    first, _, last = (event["response"] for event in events if "response" in event)
    for response in first, last:
        assert set(NULLABLE.split()) <= set(response)
        assert [name for name in NEVER_NULL.split() if response.get(name) is None] == []
        assert set(response["tools"][0]) == {"type", "name", "description", "parameters", "strict"}
    assert first["completed_at"] is None
    assert last["completed_at"] >= last["created_at"]
    assert last["output"][0]["content"][0]["logprobs"] == []


def test_response_echoes_request_fields(client):
    text_format = {"type": "json_schema", "name": "tide", "description": "A tide.", "schema": {}, "strict": True}
    request_fields = {
        "text": {"format": text_format},
        "temperature": 0,
        "prompt_cache_key": "k",
        "safety_identifier": "s",
    }
    request_fields |= {"reasoning": {"effort": "low", "summary": None}, "presence_penalty": 0.5}
    response = create_response(client, "{}", stream=False, extra_body=request_fields).to_dict()
    assert {name: response[name] for name in request_fields} == request_fields
