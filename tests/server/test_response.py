import json

import openai
import pytest

from tailrace.testing import Script
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, parametrize_stream, serve_scripted, summarize_completion

TRUNCATED_CALL = Script(TIDE_CALL.partition("an")[0], end="length")
EXPECTED_CALL = ("tide_table", '{"port": "Oban"}')


@pytest.mark.parametrize("include_usage", [False, True])
def test_stream_ends_with_finish_then_optional_usage_then_done(client, include_usage):
    client.engine.add("Ebb.")
    _, body = client.send_request(
        {"messages": HELLO, "stream": True, "stream_options": {"include_usage": include_usage}}
    )
    *events, sentinel, rest = body.split(b"\n\n")
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events]
    assert (sentinel, rest) == (b"data: [DONE]", b"")
    if include_usage:
        usage = chunks.pop()
        assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 4)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "stop"]
    assert not any("usage" in chunk or "tailrace" in chunk for chunk in chunks)


@parametrize_stream
def test_usage_counts_prompt_and_completion_up_to_max_tokens(client, stream):
    reply = client.run_script("Ebb and flow.", stream=stream, max_completion_tokens=3, max_tokens=100)
    prompt_tokens = len(client.engine.prompts[-1])
    assert summarize_completion(reply) == ("Ebb", None, [], "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 3)
    assert reply.usage.total_tokens == prompt_tokens + 3


def test_streaming_matches_non_streaming_at_every_max_tokens(client):
    text = f"<think>Look.</think>Asking.\n{TIDE_CALL}"
    for max_tokens in range(1, len(text)):
        non_streaming = summarize_completion(
            client.run_script(text, stream=False, tools=[TIDE_TOOL], max_tokens=max_tokens)
        )
        assert (
            summarize_completion(
                client.run_script(Script(list(text)), stream=True, tools=[TIDE_TOOL], max_tokens=max_tokens)
            )
            == non_streaming
        )
        assert non_streaming.finish_reason == "length"


def test_line_separators_and_lone_surrogates_are_escaped(client):
    text = "a\u2028b\x85c\ud83c"
    client.engine.add(text)
    _, body = client.send_request({"messages": HELLO, "stream": True})
    assert body.isascii()
    assert json.loads(body.split(b"\n\n")[1].removeprefix(b"data: "))["choices"][0]["delta"] == {"content": text}


@parametrize_stream
@pytest.mark.parametrize("split_text", [list, str], ids=["by character", "in one step"])
@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("Ebb END flow", "END", ("Ebb ", None, [], "stop")),
        ("Ebb EN", "END", ("Ebb EN", None, [], "stop")),
        ("Ebb\n", "\n", ("Ebb", None, [], "stop")),
        ("Ebb", ["", "x"], ("Ebb", None, [], "stop")),
        ("<think>END?</think>Ebb END", "END", ("Ebb ", "END?", [], "stop")),
        (TIDE_CALL, ["Oban", "tool_call", "\n"], (None, None, [EXPECTED_CALL], "tool_calls")),
        (f"Ebb END{TIDE_CALL}", "END", ("Ebb ", None, [], "stop")),
        (f"{TIDE_CALL}Ebb END{TIDE_CALL}", "END", ("Ebb ", None, [EXPECTED_CALL], "tool_calls")),
    ],
)
def test_stop_strings_match_only_content(client, stream, split_text, text, stop, expected):
    assert (
        summarize_completion(client.run_script(Script(split_text(text)), stream=stream, tools=[TIDE_TOOL], stop=stop))
        == expected
    )


@parametrize_stream
def test_truncated_call_is_sent_incomplete_and_logged_without_text(client, stream, caplog):
    reply = summarize_completion(client.run_script(TRUNCATED_CALL, stream=stream, tools=[TIDE_TOOL]))
    assert reply == (None, None, [("tide_table", '{"port": "Ob')], "length")
    assert caplog.messages == ["tool call 0 of a reply is cut"]


def test_whole_calls_header_withholds_truncated_call_with_notice(client, caplog):
    options = {"tools": [TIDE_TOOL], "extra_headers": {"Tailrace-Calls": "whole"}}
    non_streaming = client.run_script(TRUNCATED_CALL, stream=False, **options)
    client.engine.add(TRUNCATED_CALL)
    _role, finish = client.stream_chunks(**options)
    assert summarize_completion(non_streaming) == (None, None, [], "length")
    assert '"Ob' in non_streaming.tailrace["notices"][0]["raw"]
    assert finish.tailrace == non_streaming.tailrace
    assert caplog.messages == ["a tool call was truncated and not sent"] * 2


def test_server_call_settings_are_applied():
    with serve_scripted(calls="whole", unknown_tools="call") as client:
        buffered = client.run_script(TRUNCATED_CALL, stream=True, tools=[TIDE_TOOL])
        live = client.run_script(
            TRUNCATED_CALL, stream=True, tools=[TIDE_TOOL], extra_headers={"Tailrace-Calls": "live"}
        )
        unknown = client.run_script(TIDE_CALL.replace("tide_table", "almanac"), stream=True, tools=[TIDE_TOOL])
    assert [[name for name, _ in summarize_completion(reply).calls] for reply in (buffered, live, unknown)] == [
        [],
        ["tide_table"],
        ["almanac"],
    ]


def test_open_reasoning_in_prompt_is_detected_per_request():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}>{% if enable_thinking %}<think>\n{% endif %}"
    with serve_scripted(chat_template=template) as client:
        thinking = client.run_script("Hm.</think>Ebb.", stream=True, reasoning_effort="high")
        plain = client.run_script("Ebb.", stream=True, reasoning_effort="none")
    assert (summarize_completion(thinking)[:2], summarize_completion(plain)[:2]) == (("Ebb.", "Hm."), ("Ebb.", None))


@parametrize_stream
def test_engine_failure_during_call_raises_and_next_request_succeeds(client, stream):
    with pytest.raises(openai.APIError, match="the scripted engine failed"):
        client.run_script(Script(TRUNCATED_CALL.output, end="error"), stream=stream, tools=[TIDE_TOOL])
    assert summarize_completion(client.run_script("Ebb.", stream=stream)).content == "Ebb."


def test_failed_stream_ends_with_error_and_no_finish_reason(client):
    client.engine.add(Script("Ebb", end="error"))
    _, body = client.send_request({"messages": HELLO, "stream": True})
    *chunks, last = (json.loads(event.removeprefix(b"data: ")) for event in body.split(b"\n\n")[:-1])
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None]
    assert last["error"]["type"] == "server_error"


def test_models_and_health(client):
    assert [model.id for model in client.sdk.models.list()] == ["scripted"]
    assert client.send_request(None, method="GET", path="/health") == (200, b'{"status":"ok"}')
