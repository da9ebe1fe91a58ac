import json

import pytest

from tests.apis.messages.client import TIDE, TIDE_USE, get_blocks, serve_scripted_messages
from tests.http_client import HELLO, TIDE_CALL, parametrize_stream

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
HISTORY_WITH_CALL = [*HELLO, {"role": "assistant", "content": [TIDE_USE]}]


def build_text_block(content):
    return {"type": "text", "text": content, "cache_control": {"type": "ephemeral"}}


def build_result_block(content=None, id="toolu_1", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


def build_turn(role, *content, **fields):
    return {"role": role, "content": list(content), **fields}


def test_full_history_is_rendered(client):
    thinking_blocks = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "Hm", "signature": "é"},
    ]
    second_use = TIDE_USE | {"id": "toolu_2", "input": {"port": "Ås", "days": 2}}
    messages = [
        build_turn("user", build_text_block("One"), build_text_block("Two")),
        build_turn(
            "assistant", *thinking_blocks, build_text_block("First "), TIDE_USE, build_text_block("then"), second_use
        ),
        build_turn(
            "user", build_result_block("07:00", "toolu_2"), build_result_block("06:12"), build_text_block("Thanks")
        ),
    ]
    prompt, notices = client.get_prompt(messages, system=[build_text_block("Be brief."), build_text_block("Be kind.")])
    assert prompt == (
        "<system>Be brief.\nBe kind.</system>\n<user>One\nTwo</user>\n<assistant><think>Hm</think>First then"
        '<tool_call>{"name": "tide_table", "arguments": {"port": "Oban"}}</tool_call>'
        '<tool_call>{"name": "tide_table", "arguments": {"port": "Ås", "days": 2}}</tool_call></assistant>\n'
        "<tool>06:12</tool>\n<tool>07:00</tool>\n<user>Thanks</user>\n<assistant>"
    )
    assert notices == [("history_repaired", "results_moved")]


@pytest.mark.parametrize(
    ("block", "expected_text"),
    [
        (build_result_block(), ""),
        (build_result_block([build_text_block("a"), build_text_block("b")]), "a\nb"),
        (build_result_block("no such port", is_error=True), "Error: no such port"),
        (build_result_block("Error: no such port", is_error=True), "Error: no such port"),
        (build_result_block(status="failed"), "Error"),
        (build_result_block([{"type": "tool_reference", "tool_name": "moon"}]), "moon"),
        (
            build_result_block(
                [{"type": "search_result", "title": "T", "source": "S", "content": [build_text_block("a")]}]
            ),
            "T\nS\na",
        ),
        (build_result_block([{"type": "document", "title": "T", "source": {"type": "text", "data": "a"}}]), "T\na"),
        (
            build_result_block(
                [{"type": "document", "source": {"type": "content", "content": [build_text_block("a")]}}]
            ),
            "a",
        ),
    ],
)
def test_tool_result_rendering(client, block, expected_text):
    prompt, notices = client.get_prompt([*HISTORY_WITH_CALL, build_turn("user", block)])
    assert (prompt.endswith(f"<tool>{expected_text}</tool>\n<assistant>"), notices) == (True, [])


@pytest.mark.parametrize(
    ("messages", "path"),
    [
        (
            [build_turn("user", IMAGE), build_turn("assistant", build_text_block("No.")), *HELLO],
            "messages[0].content[0]",
        ),
        (
            [*HISTORY_WITH_CALL, build_turn("user", build_result_block([build_text_block("Chart"), IMAGE]))],
            "messages[2].content[0].content[1]",
        ),
        ([*HISTORY_WITH_CALL, build_turn("user", build_result_block("Chart"), IMAGE)], "messages[2].content[1]"),
    ],
)
def test_earlier_or_tool_image_becomes_placeholder(client, messages, path):
    prompt, notices = client.get_prompt(messages)
    assert "[image omitted]" in prompt
    assert notices == [("media_omitted", path)]


def test_claude_codes_billing_block_does_not_change_the_prompt(client):
    for stamp in ("a1", "b2"):
        client.engine.add("Ebb")
        system = [
            build_text_block(f"x-anthropic-billing-header: cc_version=2; cch={stamp};"),
            build_text_block("Be brief."),
        ]
        assert client.post("/v1/messages?beta=true", {"anthropic-beta": "any"}, system=system)[0] == 200
        assert client.engine.prompts[-1] == "<system>Be brief.</system>\n<user>Hello</user>\n<assistant>"


def test_late_system_message_keeps_position_until_cleared(client):
    messages = [
        *HELLO,
        build_turn("system", build_text_block("Kept")),
        build_turn("system", build_text_block("Once"), clear_at="next_user_message"),
    ]
    first, _ = client.get_prompt(messages)
    second, _ = client.get_prompt([*messages, build_turn("assistant", build_text_block("Ebb")), *HELLO])
    assert first == "<user>Hello</user>\n<system>Kept</system>\n<system>Once</system>\n<assistant>"
    assert second.startswith("<user>Hello</user>\n<system>Kept</system>\n<assistant>Ebb")


@parametrize_stream
def test_a_final_assistant_message_is_continued(client, stream):
    reply = client.run_script(" 06:12", [*HELLO, {"role": "assistant", "content": "High tide is at"}], stream=stream)
    assert client.engine.prompts[-1] == "<user>Hello</user>\n<assistant>High tide is at"
    assert get_blocks(reply) == [("text", " 06:12")]


@pytest.mark.parametrize(
    ("content", "fields", "expected_suffix"),
    [
        ([], {}, "</user>\n<assistant>"),
        ([{"type": "thinking", "thinking": "Hm", "signature": "x"}], {}, "</user>\n<assistant>"),
        ([build_text_block("Wait"), TIDE_USE], {}, "</assistant>\n<assistant>"),
        ([build_text_block("Ebb")], {"continue_final_message": False}, "Ebb</assistant>\n<assistant>"),
    ],
)
def test_final_assistant_message_without_prefill_starts_new_turn(client, content, fields, expected_suffix):
    assert client.get_prompt([*HELLO, build_turn("assistant", *content)], **fields)[0].endswith(expected_suffix)


@pytest.mark.parametrize(
    ("fields", "expected_suffix"),
    [
        ({}, "\n<assistant>"),
        ({"thinking": {"type": "enabled", "budget_tokens": 32000}}, "\n<assistant><think>"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "(low)<assistant><think>"),
        ({"output_config": {"effort": "max"}}, "(high)<assistant><think>"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "\n<assistant><think></think>"),
        ({"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"enable_thinking": False}}, "<think></think>"),
    ],
)
def test_thinking_controls_set_template_kwargs(client, fields, expected_suffix):
    assert client.get_prompt(**fields)[0].endswith(expected_suffix)


def test_ignored_fields_are_reported(client):
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
    search_turn = build_turn(
        "assistant",
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "web_search_tool_result_error"}},
        build_text_block("Nothing found."),
    )
    prompt, notices = client.get_prompt(
        [*HELLO, search_turn, *HELLO],
        tools=[search, TIDE | {"type": "custom", "strict": True, "eager_input_streaming": True}],
        thinking={"type": "enabled", "budget_tokens": 1024},
        context_management={"edits": []},
        metadata={"user_id": "u"},
        thread={"type": "create"},
        temperature=None,
    )
    assert ("tide_table" in prompt, "web_search" in prompt) == (True, False)
    paths = ["messages[1].content[0]", "messages[1].content[1]"]
    assert notices == [
        *(("not_applied", name) for name in ("context_management", *paths)),
        ("tool_skipped", "tools[0]: web_search_20250305"),
        ("unclosed_reasoning", ""),  # the prompt opens reasoning, and the script never closes it
    ]


def test_tool_choice_none_omits_tools(client):
    reply = client.run_script(TIDE_CALL, tools=[TIDE], tool_choice={"type": "none"})
    assert "tide_table" not in client.engine.prompts[-1]
    assert get_blocks(reply) == [("text", TIDE_CALL)]


def test_count_tokens_matches_rendered_prompt(client):
    request = {
        "messages": [*HISTORY_WITH_CALL, build_turn("user", build_result_block("06:12"))],
        "system": "Be brief.",
        "tools": [TIDE],
    }
    prompt, _ = client.get_prompt(**request)
    prompt_count = len(client.engine.prompts)
    assert client.sdk.messages.count_tokens(model="any", **request).input_tokens == len(prompt)
    assert client.sdk.beta.messages.count_tokens(model="any", **request).input_tokens == len(prompt)
    assert len(client.engine.prompts) == prompt_count


def test_oversized_prompt_is_rejected_but_countable():
    with serve_scripted_messages(context_length=10) as client:
        count = client.sdk.messages.count_tokens(model="any", messages=HELLO).input_tokens
        status, body = client.post(stream=True)
    error = json.loads(body)["error"]
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert error["message"] == f"prompt is too long: {count} tokens > 9 maximum"
