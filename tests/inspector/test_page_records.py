"""The inspector page agrees with what a recorded request's client got. These tests use a real browser."""

import json

import pytest
from playwright.sync_api import expect

from tailrace.backends.loader import load_model_registry
from tailrace.cli import main
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.server.inspector.report import MAX_CHARACTERS
from tailrace.server.recorder import RecordSettings
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, Client
from tests.inspector.captures import WRITE_COMPLETE, WRITE_TOOL, build_long_capture
from tests.inspector.page_helpers import get_highlighted_text, open_record_file, paste_text, save_test, set_tools
from tests.records.recording_server import SAMPLE_PATH, serve_with_recording
from tests.repair.streams import make_chunk, make_text_chunks
from tests.repair.upstream import ChatUpstream
from tests.server.harness import wait_until

UNKNOWN_CALL = TIDE_CALL.replace("tide_table", "moon")
TIDE_SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
ANTHROPIC_TOOL = {"name": "tide_table", "input_schema": TIDE_SCHEMA}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve_with_recording(tmp_path_factory.mktemp("records")) as client:
        yield client


@pytest.fixture(scope="module")
def record_upstream_reply(tmp_path_factory):
    """Return a function that makes a chat upstream send `text` in `field_name`, and returns the record's path."""
    with ChatUpstream() as upstream:
        registry = load_model_registry([ModelSource(None, UpstreamRuntime(upstream.url, "chat"))])
        with serve_with_recording(tmp_path_factory.mktemp("records"), backend=registry) as client:

            def record_reply(text, field_name="content"):
                upstream.reply = [*make_text_chunks(text, field_name, chunk_size=200), make_chunk("stop")]
                return client.record_to_file(tools=[WRITE_TOOL])

            yield record_reply


@pytest.mark.parametrize("dialect_name", ["deepseek-v3.1", "gemma4", "harmony"])
def test_repaired_record_shows_and_exports_call(
    record_upstream_reply, open_inspector, download_directory, capfd, dialect_name
):
    path = record_upstream_reply(build_long_capture(dialect_name))
    with open_inspector() as page:
        open_record_file(page, path)
        expect(page.locator("#outcome-text")).to_have_text(WRITE_COMPLETE)
        expect(page.locator("#dialect option:checked")).to_contain_text(dialect_name)
        assert "src/table.py" in get_highlighted_text(page, "call")
        assert "Call('write_file'" in save_test(page, download_directory)
    assert main(["replay", str(path), "--test"]) == 0
    assert "Call('write_file'" in capfd.readouterr().out


def test_call_repaired_from_reasoning_field_is_shown_but_not_exported(record_upstream_reply, open_inspector):
    path = record_upstream_reply(build_long_capture("hermes").partition("</think>")[2], "reasoning_content")
    with open_inspector() as page:
        open_record_file(page, path)
        expect(page.locator("#outcome-text")).to_have_text(WRITE_COMPLETE)
        expect(page.locator("#save-test")).to_be_hidden()
    assert main(["replay", str(path), "--test"]) == 1


@pytest.mark.parametrize(
    ("text", "position"),
    [('<tool_call>\n{"name": "tide_t', "inside a call's name"), ("<think>Ebb and", "inside its reasoning")],
)
def test_token_limit_is_named(client, open_inspector, text, position):
    path = client.record_to_file(text + "able", tools=[TIDE_TOOL], max_tokens=len(text))
    with open_inspector() as page:
        open_record_file(page, path)
        expect(page.locator("#outcome-text")).to_have_text(f"The token limit ended the reply {position}.")
        expect(page.locator("#hints")).to_contain_text("Raise the client's max_tokens")
        expect(page.locator("#findings")).not_to_contain_text("began like a call")


def test_truncated_call_has_same_heading_on_every_api(client, open_inspector):
    responses_tool = {"type": "function", "name": "tide_table", "parameters": TIDE_SCHEMA}
    requests = [
        ("messages", {"messages": HELLO, "tools": [ANTHROPIC_TOOL], "max_tokens": 500}),
        ("messages", {"messages": HELLO, "tools": [ANTHROPIC_TOOL | {"input_schema": {}}], "max_tokens": 500}),
        ("chat/completions", {"messages": HELLO, "tools": [TIDE_TOOL]}),
        ("responses", {"input": "Hello", "tools": [responses_tool]}),
    ]
    with open_inspector() as page:
        for route, body in requests:
            script = Script(TIDE_CALL[:-18], end="length")
            open_record_file(page, client.record_to_file(script, body=body, path=f"/v1/{route}"))
            expect(page.locator("#outcome-text")).to_have_text("The call to tide_table was truncated.")


def test_completions_record_shows_token_limit_in_options(client, open_inspector):
    path = client.record_to_file("Ebb and flow", body={"prompt": "Hello", "max_tokens": 3}, path="/v1/completions")
    with open_inspector() as page:
        open_record_file(page, path)
        expect(page.locator("#options-summary")).to_contain_text("Generation ended by the token limit")


def test_paste_after_record_restores_user_tools_and_dialect(open_inspector):
    with open_inspector() as page:
        set_tools(page, '{"name": "moon"}')
        page.get_by_label("Dialect").select_option("mistral")
        for _ in range(2):
            open_record_file(page, SAMPLE_PATH)
            expect(page.locator("#tools-summary")).to_contain_text("tide_table")
        paste_text(page, "[TOOL_CALLS]moon[ARGS]{}")
        expect(page.locator("#tools")).to_have_value('{"name": "moon"}')
        expect(page.locator("#outcome-text")).to_have_text("The call to moon is complete.")


def test_record_over_limit_shows_no_previous_reply(client, open_inspector):
    path = client.record_to_file(Script(["Ebb. " * (MAX_CHARACTERS // 5 + 1)]))
    with open_inspector() as page:
        open_record_file(page, SAMPLE_PATH)
        open_record_file(page, path)
        expect(page.get_by_role("alert")).to_contain_text("limit of 200,000")
        expect(page.locator("#results")).not_to_contain_text("north pier")
        expect(page.locator("#coloured")).to_be_hidden()


def test_record_with_retries_shows_each_attempt(client, open_inspector, capfd):
    path = client.record_to_file("<think>Hm.", UNKNOWN_CALL, TIDE_CALL, tools=[TIDE_TOOL])
    expected_heading = "The call to tide_table is complete. It took 3 attempts."
    with open_inspector() as page:
        open_record_file(page, path)
        expect(page.locator("#outcome-text")).to_have_text(expected_heading)
        expect(page.locator("#attempts li")).to_contain_text(["gave no answer", "not offered", "needed no retry"])
        expect(page.locator("#record-reply dd").last).to_be_visible()
        expect(page.locator("#record-reply dd").last).to_have_text('{"port": "Oban"}')
        expect(page.locator("#record-prompt")).to_contain_text("no tool named moon")
        page.get_by_role("button", name="Attempt 2").press("Enter")
        expect(page.locator("#outcome-text")).to_contain_text("Attempt 2 of 3 failed. The model called a tool that")
        expect(page.locator("#coloured")).to_contain_text("moon")
        expect(page.get_by_role("button", name="Attempt 2")).to_be_focused()
    assert main(["replay", str(path)]) == 0
    assert f"Outcome  {expected_heading}" in capfd.readouterr().out
    assert main(["replay", str(path), "--test"]) == 0
    assert capfd.readouterr().out.count("def test_reply_attempt_") == 3


@pytest.mark.parametrize(
    ("text", "expected_heading"),
    [
        (UNKNOWN_CALL, "The request failed after 3 attempts."),
        (TIDE_CALL.replace('"Oban"', "@ @"), "The call to tide_table cannot be parsed. It took 3 attempts."),
    ],
    ids=["error", "placeholder"],
)
def test_exhausted_retries_are_a_failure(client, open_inspector, text, expected_heading):
    body = {"messages": HELLO, "tools": [ANTHROPIC_TOOL], "max_tokens": 500}
    path = client.record_to_file(*[text] * 3, body=body, path="/v1/messages")
    with open_inspector() as page:
        open_record_file(page, path)
        expect(page.locator("#outcome-text")).to_have_text(expected_heading)
        expect(page.locator("#outcome")).to_have_class("bad")
        expect(page.locator("#attempts .tag")).to_have_count(3)


def test_old_failed_request_is_found_by_paging_and_filter(open_inspector, tmp_path):
    with open_inspector(ScriptedEngine(*["Ebb"] * 112), records=RecordSettings(tmp_path)) as page:
        client = Client(f"{page.origin}/v1")
        for messages in ("invalid", *[HELLO] * 112):
            client.send_request({"messages": messages})
        wait_until(lambda: len(list(tmp_path.glob("*.json"))) == 113)
        rows, page_range = page.locator("#recent button"), page.locator("#page-range")
        expect(page_range).to_have_text("1 to 100 of 113")
        expect(rows.first).to_contain_text(page.evaluate("new Date().toLocaleDateString([], {dateStyle: 'short'})"))
        page.get_by_role("button", name="Older").click()
        expect(page_range).to_have_text("101 to 113 of 113")
        expect(rows.last).to_contain_text("error 400")
        page.get_by_label("Only problems").check()
        expect(rows).to_contain_text(["error 400"])
        expect(page_range).to_have_text("1 to 1 of 1")
        page.get_by_label("Search requests").fill("ebb")
        expect(page_range).to_have_text("No request matches.")
        page.get_by_label("Only problems").uncheck()
        expect(page_range).to_have_text("1 to 100 of 112")
        page.get_by_label("Search requests").fill(json.loads(min(tmp_path.glob("*.json")).read_bytes())["id"])
        expect(page_range).to_have_text("1 to 1 of 1")
        rows.click()
        expect(page.locator("#record-error")).to_contain_text("status 400")
