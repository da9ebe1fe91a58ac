"""Differences between providers. Each is a mock of that provider's documented or reported behavior."""

import json
import socket

import pytest
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import MistralRequestValidatorV3, ValidationMode

from tailrace.backends.chat.loader import is_public_host
from tests.repair.proxy import API_ERRORS, HELLO, run_tailrace_proxy
from tests.repair.streams import (
    CHUNK_METADATA,
    HERMES_CALL,
    WICK_ARGUMENTS,
    make_call_chunk,
    make_chunk,
    make_text_chunks,
)
from tests.repair.upstream import ChatUpstream, RawResponse, make_error_response

HI_STREAM = [make_chunk("stop", content="Hi")]
CALL_CHUNKS = [make_call_chunk(WICK_ARGUMENTS, "tide", id="abcdefghi"), make_chunk("tool_calls")]
THINKING_PART = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
def model(request):
    """A model name that no other test uses, since adaptations are remembered by model."""
    return request.node.name


def create_rejecting_script(field_name, reply, template="property '{}' is unsupported"):
    return lambda body: (
        make_error_response(400, template.format(field_name)) if f'"{field_name}"' in json.dumps(body) else reply
    )


def run_two_turns(proxy_client, model):
    content = proxy_client.message(model=model).content
    result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": "Noon."}
    messages = [*HELLO, {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    return proxy_client.message(model=model, messages=messages)


def get_notice_texts(reply):
    return [notice["raw"] for notice in reply.to_dict().get("tailrace", {}).get("notices", ())]


@pytest.mark.parametrize(
    ("reasoning_chunks", "expected_fields"),
    [
        ([make_chunk(content=[THINKING_PART])], {"content": [THINKING_PART]}),
        (make_text_chunks("<think>Hm.</think>"), {"content": "<think>Hm.</think>"}),
        ([make_chunk(reasoning="Hm.")], {"content": None, "reasoning": "Hm."}),
    ],
    ids=["mistral", "groq raw", "groq parsed"],
)
def test_reasoning_is_sent_back_in_upstream_form(proxy_client, upstream, model, reasoning_chunks, expected_fields):
    upstream.reply = create_rejecting_script("reasoning_content", [*reasoning_chunks, *CALL_CHUNKS])
    run_two_turns(proxy_client, model)
    message = upstream.last_request_body["messages"][1]
    assert message == {"role": "assistant", "tool_calls": message["tool_calls"], **expected_fields}
    assert len(upstream.requests) == 2


def test_rejected_reasoning_of_chat_client_is_moved_or_reported(proxy_client, upstream, model):
    upstream.reply = create_rejecting_script("reasoning_content", [*make_text_chunks("<think>Hm.</think>"), *HI_STREAM])
    messages = [*HELLO, {"role": "assistant", "content": "Hi", "reasoning_content": "Hm."}, *HELLO]
    assert get_notice_texts(proxy_client.chat(model=model, messages=messages)) == ["messages[].reasoning_content"]
    assert get_notice_texts(proxy_client.chat(model=model, messages=messages)) == []
    assert upstream.last_request_body["messages"][1] == {"role": "assistant", "content": "<think>Hm.</think>Hi"}
    assert len(upstream.requests) == 3


@pytest.mark.parametrize(
    "error_message",
    [
        "The reasoning_content in the thinking mode must be passed back to the API.",
        "thinking is enabled but reasoning_content is missing in assistant tool call message at index 1",
    ],
    ids=["deepseek", "moonshot"],
)
def test_required_reasoning_is_filled_in(proxy_client, upstream, model, error_message):
    upstream.reply = lambda body: (
        make_error_response(400, error_message)
        if any(message.get("tool_calls") and not message.get("reasoning_content") for message in body["messages"])
        else CALL_CHUNKS
    )
    for expected_request_count in (3, 5):
        assert run_two_turns(proxy_client, model).stop_reason == "tool_use"
        assert len(upstream.requests) == expected_request_count


@pytest.mark.parametrize(
    ("field_name", "fields"),
    [
        ("reasoning_effort", {"thinking": {"type": "disabled"}}),
        ("top_k", {"extra_body": {"top_k": 5}}),
        ("continue_final_message", {"messages": [*HELLO, {"role": "assistant", "content": "At"}]}),
        ("cache_control", {"system": [{"type": "text", "text": "Be brief.", **EPHEMERAL}]}),
    ],
)
def test_rejected_field_is_removed_once_and_reported(proxy_client, upstream, model, field_name, fields):
    upstream.reply = create_rejecting_script(field_name, HI_STREAM)
    for expected_request_count in (2, 3):
        assert get_notice_texts(proxy_client.message(model=model, **fields)).count(field_name) == 1
        assert len(upstream.requests) == expected_request_count


def test_rejected_value_does_not_disable_other_values_or_models(proxy_client, upstream, model):
    upstream.reply = create_rejecting_script("none", HI_STREAM, "`reasoning_effort` cannot be {}")
    proxy_client.response(model=model, reasoning={"effort": "none"})
    proxy_client.response(model=model, reasoning={"effort": "low"})
    proxy_client.response(model=f"{model}-2", reasoning={"effort": "none"})
    efforts = [request.body.get("reasoning_effort") for request in upstream.requests]
    assert efforts == ["none", None, "low", "none", None]


def test_essential_or_client_field_is_not_removed(proxy_client, upstream, model):
    upstream.reply = make_error_response(400, "top_k and tools are unsupported")
    with pytest.raises(API_ERRORS, match="unsupported"):
        proxy_client.chat(model=model, extra_body={"top_k": 5})
    with pytest.raises(API_ERRORS, match="unsupported"):
        proxy_client.message(model=model)
    assert len(upstream.requests) == 2


def create_mistral_script(reply):
    """Validate each request with Mistral's own validator, for a model with the v3 tokenizer."""

    def respond(body):
        if extra_fields := body.keys() & {"continue_final_message", "add_generation_prompt"}:
            detail = [{"loc": ["body", name], "msg": "Extra inputs are not permitted"} for name in extra_fields]
            return RawResponse(json.dumps({"object": "error", "message": {"detail": detail}}).encode(), 422)
        try:
            messages = ChatCompletionRequest(messages=body["messages"]).messages
            MistralRequestValidatorV3(ValidationMode.serving).validate_messages(messages)
        except MistralCommonException as error:
            return make_error_response(400, str(error))
        return reply

    return respond


def test_history_is_adapted_to_mistral_validator(proxy_client, upstream, model):
    upstream.reply = create_mistral_script([make_chunk("stop", content=HERMES_CALL)])
    message = proxy_client.chat(model=model).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Noon."}
    messages = [*HELLO, message, result, {"role": "system", "content": "Be brief."}]
    assert get_notice_texts(proxy_client.chat(model=model, messages=messages)) == ["a late system message"]
    _, call_message, result, last_message = upstream.last_request_body["messages"]
    assert call_message["tool_calls"][0]["id"] == result["tool_call_id"]
    assert last_message == {"role": "user", "content": "Be brief."}


def test_assistant_message_is_inserted_after_result_if_required(proxy_client, upstream, model):
    upstream.reply = lambda body: (
        make_error_response(400, "Unexpected role 'user' after role 'tool'")
        if len(body["messages"]) == 2
        else HI_STREAM
    )
    proxy_client.chat(model=model, messages=[{"role": "tool", "tool_call_id": "a", "content": "Noon."}, *HELLO])
    assert [message["role"] for message in upstream.last_request_body["messages"]] == ["tool", "assistant", "user"]


@pytest.mark.parametrize(("reply_text", "expected"), [("At high noon.", " noon."), ("At last.", "At last.")])
def test_prefill_is_marked_as_prefix_and_not_repeated(proxy_client, upstream, model, reply_text, expected):
    upstream.reply = create_mistral_script([*make_text_chunks(reply_text), make_chunk("stop")])
    message = proxy_client.message(model=model, messages=[*HELLO, {"role": "assistant", "content": "At high"}])
    assert upstream.last_request_body["messages"][-1]["prefix"] is True
    assert message.content[0].text.strip() == expected.strip()


def test_cache_settings_are_forwarded(proxy_client, upstream, model):
    upstream.reply = HI_STREAM
    call = {"type": "tool_use", "id": "a", "name": "jobs", "input": {}}
    proxy_client.message(
        model=model,
        system=[{"type": "text", "text": "Be brief.", **EPHEMERAL}],
        tools=[{"name": "jobs", "input_schema": {"type": "object"}, **EPHEMERAL}],
        messages=[
            *HELLO,
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "None.", **EPHEMERAL}]},
        ],
        extra_body=EPHEMERAL,
    )
    body = upstream.last_request_body
    assert [message["content"] for message in body["messages"]] == [
        [{"type": "text", "text": "Be brief.", **EPHEMERAL}],
        "Tides?",
        None,
        [{"type": "text", "text": "None.", **EPHEMERAL}],
    ]
    assert body["cache_control"] == body["tools"][0]["cache_control"] == {"type": "ephemeral"}
    proxy_client.response(model=model, prompt_cache_key="session")
    assert upstream.last_request_body["prompt_cache_key"] == "session"


def test_cache_breakpoint_is_removed_if_content_must_be_a_string(proxy_client, upstream, model):
    upstream.reply = lambda body: (
        HI_STREAM if body["messages"][0]["content"] == "Be brief." else make_error_response(400, "expected a string")
    )
    reply = proxy_client.message(model=model, system=[{"type": "text", "text": "Be brief.", **EPHEMERAL}])
    assert "cache_control" in get_notice_texts(reply)


def test_split_surrogate_pair_is_joined(proxy_client, upstream):
    text_chunks = [make_chunk(content="\ud83c"), make_chunk(content="\udf0a")]
    call_chunks = [make_call_chunk('{"port": "\ud83c', "tide"), make_call_chunk('\udf0a"}')]
    upstream.reply = [*text_chunks, *call_chunks, make_chunk("tool_calls")]
    text, call = proxy_client.message(stream=True).content
    assert (text.text, call.input) == ("🌊", {"port": "🌊"})


def test_final_message_is_not_repeated(proxy_client, upstream):
    final_choice = {"index": 0, "message": {"role": "assistant", "content": "At noon."}, "finish_reason": "stop"}
    upstream.reply = [*make_text_chunks("At noon."), CHUNK_METADATA | {"choices": [final_choice]}]
    assert proxy_client.chat().choices[0].message.content == proxy_client.message().content[0].text == "At noon."


def test_model_list_is_read_across_pages():
    def get_page(path):
        name = "second" if path.endswith("?api-version=2&after_id=first") else "first"
        return {"data": [{"id": name, "max_input_tokens": len(name)}], "has_more": name == "first", "last_id": name}

    with ChatUpstream() as upstream:
        upstream.model_list = get_page
        with run_tailrace_proxy(f"{upstream.url}?api-version=2") as proxy_client:
            models = [(model.id, model.max_model_len) for model in proxy_client.sdk.models.list()]
    assert models == [("first", 5), ("second", 6)]


def test_local_upstream_gets_only_allowed_image_urls(proxy_client, upstream):
    upstream.reply, url = HI_STREAM, f"{upstream.origin}/a.png"
    fields_by_api = {
        "chat": {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]},
        "message": {
            "messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": url}}]}]
        },
        "response": {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]},
    }
    for api, fields in fields_by_api.items():
        with pytest.raises(API_ERRORS, match="--image-host"):
            getattr(proxy_client, api)(**fields)
    assert upstream.requests == []
    with run_tailrace_proxy(upstream.url, image_hosts=[upstream.origin.removeprefix("http://")]) as allowing_client:
        allowing_client.chat(**fields_by_api["chat"])
    assert upstream.last_request_body["messages"] == fields_by_api["chat"]["messages"]


def test_public_upstream_gets_any_image_url(upstream, monkeypatch):
    assert not is_public_host("127.0.0.1")
    monkeypatch.setattr("tailrace.backends.chat.loader.is_public_host", lambda host: True)
    upstream.reply = HI_STREAM
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"{upstream.origin}/a.png"}}]}]
    with run_tailrace_proxy(upstream.url) as proxy_client:
        proxy_client.chat(messages=messages)
    assert upstream.last_request_body["messages"] == messages


def test_unresolvable_host_is_not_public(monkeypatch):
    def fail_to_resolve(*_):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", fail_to_resolve)
    assert not is_public_host("localhost")
