"""Tests histories and fields that are specific to other vendors' servers, on each API."""

import json

import pytest

from tailrace.apis.handlers import ChatHandler, MessagesHandler
from tailrace.apis.protocol import HandlerContext
from tailrace.apis.responses.handler import ResponsesHandler
from tailrace.errors import RequestError
from tailrace.prompts.conversation import Message
from tailrace.prompts.images import omit_images

HELLO = {"role": "user", "content": "Hello"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
HANDLERS = {"chat": ChatHandler, "responses": ResponsesHandler, "messages": MessagesHandler}
IMAGES = {
    "chat": {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
    "responses": {"type": "input_image", "image_url": "data:image/png;base64,AA=="},
    "messages": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}},
}
CALL_AND_RESULT = {
    "chat": [
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "Read."},
    ],
    "responses": [
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Read."},
    ],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Read."}]},
    ],
}

every_api = pytest.mark.parametrize("api", HANDLERS)
openai_apis = pytest.mark.parametrize("api", ["chat", "responses"])


def read_api_request(api, history=(HELLO,), **fields):
    body = {"input" if api == "responses" else "messages": history, **fields}
    return HANDLERS[api](json.dumps(body).encode(), HandlerContext()).request


def get_request_error(api, history=(HELLO,), **fields):
    with pytest.raises(RequestError) as caught:
        read_api_request(api, history, **fields)
    return caught.value


def build_text_part(content):
    return {"type": "text", "text": content}


def build_user_message(*parts):
    return {"role": "user", "content": parts}


def read_assistant_message(api, *parts):
    return read_api_request(api, [HELLO, {"role": "assistant", "content": parts}, HELLO]).conversation.messages[1]


@every_api
@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Moon", "signature": "x"},
        {"type": "reasoning", "reasoning": "Moon"},
        {"type": "reasoning", "text": "Moon"},
    ],
)
def test_thinking_part_becomes_reasoning(api, part):
    assert read_assistant_message(api, part, build_text_part("Ebb")) == Message("assistant", "Ebb", "Moon")


@openai_apis
@pytest.mark.parametrize(
    ("part", "reasoning"),
    [
        ({"type": "thinking", "thinking": [build_text_part("Moon")], "closed": True}, "Moon"),
        ({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Moon"}]}, "Moon"),
        ({"type": "redacted_thinking", "data": "opaque"}, ""),
    ],
)
def test_reasoning_part_may_be_nested_or_redacted(api, part, reasoning):
    assert read_assistant_message(api, part, build_text_part("Ebb")) == Message("assistant", "Ebb", reasoning)


@every_api
def test_image_after_tool_result_merges_into_result(api):
    request = read_api_request(
        api, [HELLO, *CALL_AND_RESULT[api], build_user_message(IMAGES[api]), build_user_message(IMAGES[api])]
    )
    [result], notices = request.conversation.messages[2:], []
    assert [image.url for image in result.images] == ["data:image/png;base64,AA=="] * 2
    assert omit_images(result, notices) == Message("tool", "Read.\n\n[image omitted]\n\n[image omitted]", call_id="a")
    assert [notice.kind for notice in notices] == ["media_omitted"] * 2


@every_api
def test_text_with_image_merges_into_result_except_on_messages(api):
    *_, last = read_api_request(
        api, [HELLO, *CALL_AND_RESULT[api], build_user_message(build_text_part("See:"), IMAGES[api])]
    ).conversation.messages
    *_, caption, image = last.get_parts()
    assert caption.endswith("See:")
    assert not image.is_new
    assert last.role == ("user" if api == "messages" else "tool")


@every_api
def test_user_turn_after_result_is_kept_and_its_image_rejected(api):
    history = [HELLO, *CALL_AND_RESULT[api], HELLO]
    assert read_api_request(api, history).conversation.messages[-1] == Message("user", "Hello")
    with pytest.raises(RequestError, match="only text"):
        omit_images(read_api_request(api, [*history, build_user_message(IMAGES[api])]).conversation.messages[-1], [])


@pytest.mark.parametrize(
    ("api", "field"),
    [
        ("chat", "max_tokens"),
        ("chat", "max_completion_tokens"),
        ("responses", "max_output_tokens"),
        ("messages", "max_tokens"),
    ],
)
def test_minus_one_is_no_token_limit(api, field):
    assert read_api_request(api, **{field: -1}).max_tokens is None
    assert get_request_error(api, **{field: -2}).param == field


@pytest.mark.parametrize(
    ("payload", "expected_text", "notices"),
    [("Count boats.", "Count boats.", []), ("gAAAAABo", "[encrypted content omitted]", ["item_skipped"])],
)
def test_agent_message_becomes_user_message(payload, expected_text, notices):
    content = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": payload}]
    request = read_api_request("responses", [{"type": "agent_message", "author": "/root", "content": content}])
    assert request.conversation.messages == (Message("user", f"From /root:\nTask:\n{expected_text}"),)
    assert [notice.kind for notice in request.notices] == notices


@every_api
@pytest.mark.parametrize("field", ["json_schema", "guided_json"])
def test_engine_schema_field_is_applied(api, field):
    for schema in SCHEMA, json.dumps(SCHEMA):
        request = read_api_request(api, **{field: schema}, grammar="")
        assert (request.answer_schema, request.answer_param) == (SCHEMA, field)
    assert get_request_error(api, **{field: "{"}).param == field
    assert "another format" in str(get_request_error(api, **{field: SCHEMA}, structured_outputs={"json_object": True}))


@every_api
def test_repeat_penalty_is_alias_of_repetition_penalty(api):
    assert read_api_request(api, repeat_penalty=1.2).sampling == {"repetition_penalty": 1.2}
    assert get_request_error(api, repeat_penalty=1.2, repetition_penalty=1.3).param == "repeat_penalty"


@every_api
@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"grammar": "a"}, "grammar"),
        ({"guided_regex": "a", "grammar": ""}, "regex"),
        ({"structured_outputs": {"choice": ["a"]}}, "choice"),
    ],
)
def test_text_format_is_read(api, fields, kind):
    text_format = read_api_request(api, **fields).answer_text
    assert (text_format.kind, text_format.sources) == (kind, ("a",))
    for other_format in ({"json_schema": SCHEMA}, {"regex": "b"}):
        assert "another format" in str(get_request_error(api, **fields, **other_format))


@every_api
@pytest.mark.parametrize("field", ["regex", "guided_grammar"])
def test_empty_text_format_is_rejected(api, field):
    assert get_request_error(api, **{field: ""}).param == field


@every_api
@pytest.mark.parametrize("field", ["structural_tag", "guided_whitespace_pattern"])
def test_unsupported_constraint_is_rejected(api, field):
    error = get_request_error(api, **{field: "a"})
    assert (error.param, "send a JSON Schema in" in str(error)) == (field, True)
