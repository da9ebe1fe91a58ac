"""The Conversations API, on each database."""

import openai
import pytest
from openai.types.conversations import ConversationItem
from pydantic import TypeAdapter

from tests.http_client import parametrize_stream
from tests.responses_client import get_notices
from tests.store.servers import get_prompt_lines, get_used_bytes, run_turn


def build_messages(texts):
    return [{"role": "user", "content": text} for text in texts]


def list_texts(client, conversation, **query):
    items = list(client.sdk.conversations.items.list(conversation.id, **{"order": "asc", **query}))
    TypeAdapter(list[ConversationItem]).validate_python([item.to_dict() for item in items])
    return "".join(item.content[0].text for item in items)


@parametrize_stream
def test_turns_are_appended(client, stream):
    conversation = client.sdk.conversations.create(items=build_messages("a"))
    first = run_turn(client, "b", "<think>c</think>d", conversation=conversation.id, stream=stream)
    run_turn(client, "e", "f", conversation={"id": conversation.id}, stream=stream)
    assert first.conversation.id == conversation.id
    assert get_prompt_lines(client)[-2:] == ["assistant: (c) d", "user: e"]
    assert list_texts(client, conversation, limit=2) == "abcdef"
    assert list_texts(client, conversation, limit=4, order="desc") == "fedcba"


def test_response_in_a_conversation_can_be_continued_by_id(client):
    conversation = client.sdk.conversations.create()
    run_turn(client, "a", "b", conversation=conversation.id)
    second = run_turn(client, "c", "d", conversation=conversation.id)
    run_turn(client, "later", conversation=conversation.id)
    run_turn(client, "e", previous_response_id=second.id)
    assert [line.split()[1] for line in get_prompt_lines(client)] == list("abcde")


def test_store_false_appends_nothing(client):
    conversation = client.sdk.conversations.create(items=build_messages("a"))
    response = run_turn(client, "b", conversation=conversation.id, store=False)
    assert ("not_applied", "conversation") in get_notices(response)
    assert list_texts(client, conversation) == "a"


def test_create_update_and_delete(client):
    conversations, used_bytes = client.sdk.conversations, get_used_bytes(client)
    conversation = conversations.create(metadata={"port": "Oban"})
    assert conversations.retrieve(conversation.id) == conversation
    conversations.update(conversation.id, metadata={"port": "Tobermory"})
    first, second = conversations.items.create(conversation.id, items=build_messages("ab")).data
    assert conversations.items.retrieve(second.id, conversation_id=conversation.id) == second
    assert conversations.items.delete(first.id, conversation_id=conversation.id).metadata == {"port": "Tobermory"}
    assert list_texts(client, conversation) == "b"
    assert conversations.delete(conversation.id).deleted
    assert get_used_bytes(client) == used_bytes
    with pytest.raises(openai.NotFoundError, match="conversation"):
        client.sdk.responses.create(model="any", input="c", conversation=conversation.id)


def test_references_resolve_and_duplicate_ids_are_replaced(client):
    conversation = client.sdk.conversations.create(items=build_messages("a"))
    (item,) = client.sdk.conversations.items.list(conversation.id)
    references = [{"type": "item_reference", "id": entry.id} for entry in (item, *run_turn(client, "?", "b").output)]
    client.sdk.conversations.items.create(conversation.id, items=references)
    assert list_texts(client, conversation, limit=1) == "aab"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"items": [{"role": "pilot", "content": "a"}]}, "items[0].role"),
        ({"items": [{"role": "user", "content": [7]}]}, "items[0].content[0]"),
        ({"items": [{"type": "additional_tools", "tools": [{}]}]}, "items[0].tools[0].name"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata"),
    ],
)
def test_malformed_conversation_is_rejected(client, fields, param):
    with pytest.raises(openai.BadRequestError) as error:
        client.sdk.conversations.create(**fields)
    assert error.value.param == param


def test_other_key_has_no_access(client):
    conversation = client.sdk.conversations.create(items=build_messages("a"))
    (item,) = client.sdk.conversations.items.list(conversation.id)
    other = client.sdk.with_options(api_key="another")
    for operation in (
        lambda: other.conversations.retrieve(conversation.id),
        lambda: other.conversations.update(conversation.id, metadata={}),
        lambda: other.conversations.delete(conversation.id),
        lambda: other.conversations.items.list(conversation.id),
        lambda: other.conversations.items.create(conversation.id, items=build_messages("b")),
        lambda: other.conversations.items.retrieve(item.id, conversation_id=conversation.id),
        lambda: other.conversations.items.delete(item.id, conversation_id=conversation.id),
        lambda: other.responses.create(model="any", input="b", conversation=conversation.id),
        lambda: other.responses.create(model="any", input=[{"type": "item_reference", "id": item.id}]),
    ):
        with pytest.raises(openai.NotFoundError):
            operation()
    assert list_texts(client, conversation) == "a"
