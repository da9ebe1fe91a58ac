"""Tests `item_reference` resolution, and reasoning that a client resends in `encrypted_content`."""

import openai
import pytest

from tests.http_client import HELLO, TIDE_CALL, parametrize_stream
from tests.responses_client import TIDE_FUNCTION_TOOL, create_response, get_notices

REPLY = f"<think>Moon</think>Looking.{TIDE_CALL}"


def build_references(response):
    return [{"type": "item_reference", "id": item.id} for item in response.output]


def render_items(client, items, **fields):
    """Send `items` between two user messages, and return their prompt lines and the notice kinds."""
    response = create_response(client, "Ebb", stream=False, input=[*HELLO, *items, *HELLO], **fields)
    return client.engine.prompts[-1].splitlines()[1:-2], [kind for kind, _ in get_notices(response)]


@parametrize_stream
def test_reference_resolves_to_item(client, stream):
    first = create_response(client, REPLY, stream=stream, tools=[TIDE_FUNCTION_TOOL])
    prompt_lines, notices = render_items(client, build_references(first))
    assert prompt_lines[0] == 'assistant: (Moon) Looking. tide_table{"port": "Oban"};'
    assert notices == ["history_repaired"]  # the call has no result


@pytest.mark.parametrize(
    ("first_fields", "next_fields"),
    [
        ({"store": False}, {}),
        ({}, {"extra_headers": {"Authorization": "Bearer another"}}),
    ],
    ids=["not stored", "another key"],
)
def test_inaccessible_item_is_rejected(client, first_fields, next_fields):
    first = create_response(client, "Secret", stream=False, **first_fields)
    with pytest.raises(openai.NotFoundError) as error:
        create_response(client, stream=False, input=[*HELLO, *build_references(first)], **next_fields)
    assert (error.value.param, error.value.code) == ("input[1].id", "item_not_found")


def test_duplicate_reference_resolves_once(client):
    first = create_response(client, "Once", stream=False)
    assert render_items(client, build_references(first) * 2) == (["assistant: Once;"], ["item_skipped"])


@parametrize_stream
def test_encrypted_content_restores_reasoning(client, stream):
    reasoning_item, message_item = create_response(
        client, "<think>Marée 🌊</think>Hi", stream=stream, store=False
    ).output
    encoded_item = {"type": "reasoning", "summary": [], "encrypted_content": reasoning_item.encrypted_content}
    assert render_items(client, [encoded_item, message_item]) == (["assistant: (Marée 🌊) Hi;"], [])
