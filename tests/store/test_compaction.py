"""`POST /v1/responses/compact`, `compaction_trigger`, `context_management`, and compaction items as input."""

import openai
import pytest

from tailrace.apis.writer_utils import encode_reasoning
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import parametrize_stream
from tests.responses_client import TIDE_FUNCTION_TOOL, stream_events
from tests.store.servers import get_prompt_lines, run_turn, serve_with_store

HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": "Long answer " * 100},
    {"role": "user", "content": "Second question"},
]
NEXT_MESSAGE = {"role": "user", "content": "Go on"}
SUMMARY_REPLY = "<think>Private</think>Marée summary"


@pytest.fixture(scope="module")
def client():
    with serve_with_store() as client:
        yield client


def send_request(client, stream, **fields):
    """Return the response as a dict. A stream's finished items must equal the output."""
    if not stream:
        return client.sdk.responses.create(model="any", **fields).to_dict()
    events = stream_events(client, **fields)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    return response


def assert_history_is_compacted(client):
    prompt = client.engine.prompts[-1]
    assert all(text in prompt for text in ("Be brief.", "Second question", "Marée summary")), prompt
    assert not any(text in prompt for text in ("Long answer", "Private")), prompt


@pytest.mark.parametrize("is_stored", [False, True])
def test_compacted_output_replaces_the_history(client, is_stored):
    fields = {"previous_response_id": run_turn(client, HISTORY).id} if is_stored else {"input": HISTORY}
    client.engine.add(SUMMARY_REPLY)
    compacted = client.sdk.responses.compact(model="any", **fields).to_dict(warnings=False)
    assert "Long answer" in client.engine.prompts[-1]
    assert [item.get("role", item["type"]) for item in compacted["output"]] == [
        "developer",
        "user",
        "user",
        "compaction",
    ]
    with serve_with_store() as other_client:  # the item needs no store
        run_turn(other_client, [*compacted["output"], NEXT_MESSAGE])
        assert_history_is_compacted(other_client)
        assert "First question" in other_client.engine.prompts[-1]


@parametrize_stream
def test_trigger_returns_one_compaction_item(client, stream):
    client.engine.add(SUMMARY_REPLY)
    items = [*HISTORY, {"type": "compaction_trigger"}]
    response = send_request(client, stream, input=items, tools=[TIDE_FUNCTION_TOOL])
    assert ([item["type"] for item in response["output"]], response["status"]) == (["compaction"], "completed")
    second = run_turn(client, "Go on", previous_response_id=response["id"])
    assert_history_is_compacted(client)
    run_turn(client, "And on", previous_response_id=second.id)
    assert_history_is_compacted(client)


@parametrize_stream
def test_context_management_compacts_above_the_threshold(client, stream):
    fields = {"context_management": [{"type": "compaction", "compact_threshold": 1000}]}
    client.engine.add(SUMMARY_REPLY, "Ebb")
    response = send_request(client, stream, input=HISTORY, **fields)
    assert [item["type"] for item in response["output"]] == ["compaction", "message"]
    assert_history_is_compacted(client)
    client.engine.add("Flood", "Flood")
    resent = send_request(client, stream, input=[*HISTORY, *response["output"], NEXT_MESSAGE], **fields)
    send_request(client, stream, input=[NEXT_MESSAGE], previous_response_id=response["id"], **fields)
    assert [item["type"] for item in resent["output"]] == ["message"]
    assert client.engine.prompts[-1] == client.engine.prompts[-2]
    assert get_prompt_lines(client)[-2:] == ["assistant: Ebb", "user: Go on"]


@pytest.mark.parametrize(
    ("script", "message"), [(Script("Half a summ", end="length"), "did not fit"), (Script(" "), "empty")]
)
def test_unusable_summary_is_an_error(script, message):
    with serve_with_store(engine=ScriptedEngine(*[script] * 6)) as client:  # enough for the retries
        with pytest.raises(openai.APIStatusError, match=message):
            client.sdk.responses.compact(model="any", input=HISTORY)
        response = stream_events(client, input=[*HISTORY, {"type": "compaction_trigger"}])[-1]["response"]
    assert (response["status"], response["output"]) == ("failed", [])


def test_compacted_items_are_still_validated(client):
    items = [{"role": "assistant", "content": [7]}, {"type": "compaction", "encrypted_content": encode_reasoning("A")}]
    with pytest.raises(openai.BadRequestError, match=r"input\[0\]"):
        client.sdk.responses.create(model="any", input=items)


def test_compact_requires_a_model(client):
    assert client.send_request({"input": HISTORY}, path="/v1/responses/compact")[0] == 400
