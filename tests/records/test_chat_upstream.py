"""Tests the records of a server that repairs a chat upstream's replies, and so has no prompt or raw output."""

import pytest

from tailrace.backends.loader import load_model_registry
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.records.schema import RecordedToolCall, read_record
from tests.cli.serve_process import run_server_process
from tests.http_client import TIDE_CALL, TIDE_TOOL, parametrize_stream
from tests.records.recording_server import RecordingClient, serve_with_recording
from tests.repair.streams import make_call_chunk, make_chunk, make_text_chunks
from tests.repair.upstream import ChatUpstream, make_error_response

KEY, UPSTREAM_KEY = "our-key-0123456789", "their-key-0123456789"


@pytest.fixture(scope="module")
def upstream():
    with ChatUpstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def client(upstream, tmp_path_factory):
    served = load_model_registry([ModelSource(None, UpstreamRuntime(upstream.url, "chat"))])
    with serve_with_recording(tmp_path_factory.mktemp("records"), backend=served) as client:
        yield client


@parametrize_stream
def test_repaired_reply_is_recorded_with_upstream_content(client, upstream, replay, stream):
    upstream.reply = [*make_text_chunks(TIDE_CALL), make_chunk("stop")]
    path = client.record_to_file(tools=[TIDE_TOOL], stream=stream, parallel_tool_calls=False)
    record = read_record(path)
    [choice] = record.choices
    assert (record.mended, record.prompt, record.parser.parallel_tool_calls) == (True, None, False)
    assert ("".join(choice.chunks), choice.end) == (TIDE_CALL, "stop")
    assert choice.reply.parts == [RecordedToolCall("tide_table", '{"port": "Oban"}', "complete")]
    assert "The upstream wrote the prompt" in replay(path)[1]
    assert "Call('tide_table'" in replay(path, "--test")[1]


@pytest.mark.parametrize(("arguments", "status"), [('{"port": "Oban"}', "complete"), ('{"port": "Ob', "cut")])
def test_upstream_parsed_call_has_no_raw_text(client, upstream, replay, arguments, status):
    upstream.reply = [
        make_call_chunk(arguments, "tide_table", id="a"),
        make_chunk("tool_calls" if status == "complete" else "length"),
    ]
    path = client.record_to_file(tools=[TIDE_TOOL], headers={"tailrace-calls": "live"})
    [choice] = read_record(path).choices
    assert ("".join(choice.chunks), choice.reply.parts) == ("", [RecordedToolCall("tide_table", arguments, status)])
    exit_status, output = replay(path, "--test")
    assert exit_status != 0
    assert "The upstream parsed the calls itself" in output


def test_invalid_tools_do_not_prevent_recording(client, upstream):
    upstream.reply = [*make_text_chunks("Ebb"), make_chunk("stop")]
    assert client.record_request(tools=[3], tool_choice=4).parser.tools == []


@pytest.mark.exhaustive
def test_multi_worker_recording_masks_keys(upstream, tmp_path):
    upstream.reply = make_error_response(400, f"neither {KEY} nor {UPSTREAM_KEY} will do")
    flags = ["--upstream", upstream.url, "--upstream-kind", "chat", "--upstream-key", UPSTREAM_KEY, "--api-key", KEY]
    with run_server_process(*flags, "--workers", "2", "--record", tmp_path) as (served, _):
        client = RecordingClient(served.base_url.removesuffix("/v1"), None, tmp_path)
        path = client.record_to_file(messages=[{"role": "user", "content": UPSTREAM_KEY}], headers={"x-api-key": KEY})
    assert "will do" in read_record(path).error.message
    assert "0123456789" not in path.read_text()


def test_key_in_upstream_query_is_masked(upstream, tmp_path):
    upstream.reply = [*make_text_chunks("Ebb"), make_chunk("stop")]
    flags = ["--upstream", f"{upstream.url}?api-key=key%2F0123456789&api-version=2027-01-01", "--upstream-kind", "chat"]
    with run_server_process(*flags, "--record", tmp_path) as (served, _):
        client = RecordingClient(served.base_url.removesuffix("/v1"), None, tmp_path)
        path = client.record_to_file(
            messages=[{"role": "user", "content": "key/0123456789 key%2F0123456789 2027-01-01"}]
        )
    assert read_record(path).request["messages"][0]["content"] == f"{'*' * 14} {'*' * 16} 2027-01-01"
