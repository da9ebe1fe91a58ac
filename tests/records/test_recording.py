"""`--record`, over a real socket."""

import errno
import gzip
import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace.engines.protocol import Step
from tailrace.errors import RequestError, SetupError
from tailrace.records import redaction
from tailrace.records.schema import RecordedContent, RecordedReasoning, RecordedToolCall, read_record
from tailrace.records.store import RecordStore
from tailrace.server import recorder
from tailrace.server.auth import AccessPolicy
from tailrace.server.limits import ServerLimits
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, parametrize_stream
from tests.records.recording_server import serve_with_recording
from tests.server.harness import EndlessEngine, wait_until

KEY, UPSTREAM_KEY = "our-key-0123456789", "their-key-0123456789"
FUNCTION = TIDE_TOOL["function"]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "tools": [TIDE_TOOL]},
    "/v1/responses": {"input": "Hello", "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {
        "messages": HELLO,
        "max_tokens": 999,
        "tools": [{"name": "tide_table", "input_schema": FUNCTION["parameters"]}],
    },
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve_with_recording(
        tmp_path_factory.mktemp("records"), keys=(KEY, UPSTREAM_KEY), limits=ServerLimits(max_body_mib=1)
    ) as client:
        yield client


def get_warnings(caplog):
    return [line.getMessage() for line in caplog.records if line.name == recorder.logger.name]


@parametrize_stream
@pytest.mark.parametrize("route", BODIES)
def test_record_contains_request_and_response(client, route, stream):
    chunks, body = (
        ["<think>Hm.</th", "ink>So.", TIDE_CALL.replace('"Oban"', "'Oban'")],
        BODIES[route] | {"stream": stream},
    )
    record = client.record_request(Script(chunks), body=body, path=route, headers={"x-request-id": "mine-1"})
    assert (record.id, record.route, record.model, record.status) == ("mine-1", route, "test", 200)
    assert (record.request, record.prompt, record.omitted) == (body, client.engine.prompts[-1], [])
    assert (record.parser.dialect, record.parser.tools[0]["function"]["name"]) == ("hermes", "tide_table")
    [choice] = record.choices
    assert (choice.chunks, choice.end, choice.completion_tokens) == ([*chunks, ""], "stop", len("".join(chunks)))
    assert choice.reply.parts == [
        RecordedReasoning("Hm."),
        RecordedContent("So."),
        RecordedToolCall("tide_table", '{"port": "Oban"}', "complete"),
    ]
    assert ([notice.kind for notice in choice.reply.notices], choice.reply.finish_reason) == (["repair"], "tool_calls")
    assert 0 <= choice.accepted_at <= choice.first_token_at <= record.seconds


def test_each_choice_has_its_own_output(client):
    record = client.record_request("Ebb", "Flow", n=2)
    assert sorted((each.chunks[0], each.reply.parts[0].text) for each in record.choices) == [
        ("Ebb",) * 2,
        ("Flow",) * 2,
    ]


def test_requests_without_parser_are_recorded(client):
    completion = client.record_request("<think>", body={"prompt": "Ebb"}, path="/v1/completions")
    assert (completion.parser, completion.choices[0].reply.parts) == (None, [RecordedContent("<think>")])
    count = client.record_request(path="/v1/messages/count_tokens")
    assert (count.status, count.request, count.choices) == (200, {"messages": HELLO}, [])


def test_request_notices_are_separate_from_reply_notices(client):
    record = client.record_request(
        "Ebb", body={"input": "Hello", "tools": [{"type": "web_search"}]}, path="/v1/responses"
    )
    assert ([notice.kind for notice in record.notices], record.choices[0].reply.notices) == (["tool_skipped"], [])


@pytest.mark.parametrize(
    ("body", "status", "as_json", "as_text"),
    [
        ({"messages": 3}, 400, {"messages": 3}, None),
        (b'{"messages": \xff', 400, None, '{"messages": \ufffd'),
        (b'{"temperature": NaN}', 400, None, '{"temperature": NaN}'),
        (b" " * (2**20 + 1), 413, None, None),
    ],
    ids=["a bad field", "not JSON", "NaN", "too large"],
)
def test_rejected_request_is_recorded_with_error(client, body, status, as_json, as_text):
    responses = []
    record = read_record(client.wait_for_new_file(lambda: responses.append(client.send_request(body)[1])))
    assert (record.status, record.request, record.request_text) == (status, as_json, as_text)
    assert record.error.message == json.loads(responses[0])["error"]["message"]
    assert record.is_omitted("request") == (status == 413)


def test_gzip_body_is_recorded_decompressed(client):
    compressed = gzip.compress(json.dumps({"messages": HELLO}).encode())
    assert client.record_request("Ebb", body=compressed, headers={"content-encoding": "gzip"}).request == {
        "messages": HELLO
    }


@parametrize_stream
def test_engine_failure_records_prompt_and_output(client, stream):
    record = client.record_request(Script("Ebb", end="error"), stream=stream)
    [choice] = record.choices
    assert (record.status, choice.chunks, choice.end, choice.reply.finish_reason) == (500, ["Ebb"], None, None)
    unstarted_record = client.record_request(stream=stream)  # the engine has no script
    assert (unstarted_record.status, unstarted_record.prompt, unstarted_record.choices) == (500, "Hello\n", [])


def test_client_disconnect_records_partial_output(tmp_path):
    def disconnect_client():
        with client.open_connection({"messages": HELLO, "stream": True}) as connection:
            next(line for line in connection.getresponse() if b"Ebb" in line)

    with serve_with_recording(tmp_path, EndlessEngine(Step("Ebb", 1))) as client:
        record = read_record(client.wait_for_new_file(disconnect_client))
    assert (record.status, record.error.message, record.choices[0].chunks) == (499, "the client disconnected", ["Ebb"])


# Redaction


def test_keys_are_masked_in_all_fields(client, replay):
    text = f"env: {KEY} {UPSTREAM_KEY}"
    headers = {"authorization": "Bearer clients-own-key", "x-api-key": KEY, "cookie": "a=secret", "user-agent": text}
    body = {"messages": [{"role": "user", "content": text}], KEY: 1}
    path = client.record_to_file(Script(list(text)), body=body, path="/v1/chat/completions?key=secret", headers=headers)
    record = read_record(path)
    for secret in (KEY, UPSTREAM_KEY, "clients-own-key", "secret"):
        assert secret not in path.read_text() + "".join(record.choices[0].chunks)
    assert record.choices[0].chunks == [*"env: ", *"*" * len(KEY), " ", *"*" * len(UPSTREAM_KEY), ""]
    assert [each.member for each in record.omitted] == ["output", "prompt", "request"]
    assert "gives the same reply" in replay(path)[1]


def test_keys_are_masked_in_errors(tmp_path):
    class RejectingEngine(ScriptedEngine):
        def generate(self, job):
            raise RequestError("neither k3y nor clients-own-key is known")

    with serve_with_recording(tmp_path, RejectingEngine(), keys=("k3y",)) as client:
        record = client.record_request(headers={"authorization": "Bearer clients-own-key"})
    assert record.error.message == "neither *** nor *************** is known"


def test_unauthorized_and_inspector_requests_are_not_recorded(tmp_path):
    with serve_with_recording(tmp_path, ScriptedEngine("Ebb"), access=AccessPolicy(KEY)) as client:
        assert client.send_request({"messages": HELLO})[0] == 401
        assert client.send_request({"prompt": "Hello"}, path="/inspector/ask", headers={"x-api-key": KEY})[0] == 200
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("request_id", ["..", "name.json", "../../elsewhere"])
def test_request_id_is_not_used_in_file_path(client, request_id):
    path = client.record_to_file("Ebb", headers={"x-request-id": request_id})
    assert request_id not in path.name
    assert set(client.directory.iterdir()) == set(client.list_files())


# Size limits


def test_large_media_is_dropped_and_small_media_is_kept(client):
    large, small = "data:image/png;base64," + "A" * 100_000, "data:image/png;base64,AAAA"
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in (large, small)]
    record = client.record_request(
        messages=[{"role": "nobody", "content": [*parts, {"source": {"data": "A" * 100_000}}]}]
    )
    first, second, third = record.request["messages"][0]["content"]
    assert first["image_url"]["url"] == large[:40] + "[tailrace left out 99,982 characters]"
    assert (second, len(third["source"]["data"])) == (parts[1], 77)
    assert [each.member for each in record.omitted] == ["request"]


def test_oversized_fields_are_truncated_and_listed(client, monkeypatch, replay):
    monkeypatch.setattr(redaction, "MAX_CHARACTERS", 400_000)
    monkeypatch.setattr(recorder, "MAX_OUTPUT_CHARACTERS", 1000)
    tool = {"type": "function", "function": {"name": "moon", "description": "d" * 410_000}}
    messages = [{"role": "user", "content": f"start{' e' * 210_000}end"}]
    path = client.record_to_file(Script(["Ebb "] * 500), messages=messages, tools=[tool])
    record = read_record(path)
    assert sorted(each.member for each in record.omitted) == ["choices", "parser", "prompt", "request"]
    assert (record.request, record.prompt[:5], record.prompt[-4:]) == (None, client.engine.prompts[-1][:5], "end\n")
    assert (record.choices[0].reply.finish_reason, path.stat().st_size < 410_000) == ("stop", True)
    assert "truncated because it was too long" in replay(path)[1]


def test_directory_and_files_are_owner_only(tmp_path):
    (empty := tmp_path / "empty").mkdir(0o755)
    before = os.umask(0)
    try:
        for path in (tmp_path / "new" / "records", empty):
            with serve_with_recording(path) as client:
                file = client.record_to_file("Ebb")
            assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(file.stat().st_mode)) == (0o700, 0o600)
    finally:
        os.umask(before)


def test_uncreatable_directory_fails_startup(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"--record: cannot write to .*file: it is not a directory"):
        RecordStore(tmp_path / "file", 1).prepare_directory()


def test_eviction_deletes_only_oldest_record_files(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    (tmp_path / "0-notes.json").write_bytes(b"mine" * 100)
    (tmp_path / "2001-01-01T00-00-00.000000Z-00000000.json.part").write_bytes(b"left by a crash")
    store = RecordStore(tmp_path, 30)
    store.prepare_directory()
    for digit in b"12345":
        store.write_record(bytes([digit]) * 10)
    assert [path.read_text()[0] for path in sorted(tmp_path.iterdir())] == ["m", "3", "4", "5"]
    monkeypatch.setattr("tailrace.records.store.MAX_FILES", 2)
    store.write_record(b"6")
    assert [path.read_text()[0] for path in sorted(tmp_path.iterdir())] == ["m", "5", "6"]
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_workers_share_size_limit(tmp_path):
    def write_records(_):
        store = RecordStore(tmp_path, 1000)
        for _ in range(50):
            store.write_record(b"." * 10)

    with ThreadPoolExecutor(4) as workers:
        list(workers.map(write_records, range(4)))
    assert 90 <= len(list(tmp_path.iterdir())) <= 104


# Disk errors


def test_full_disk_warns_once_without_failing_requests(tmp_path, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with serve_with_recording(tmp_path, ScriptedEngine(*["Ebb"] * 3)) as client:
        monkeypatch.setattr(os, "replace", raise_disk_full)
        assert [client.send_request({"messages": HELLO})[0] for _ in range(3)] == [200] * 3
    [warning] = get_warnings(caplog)
    assert "a record was lost: No space left on device" in warning
    assert list(tmp_path.iterdir()) == []


def test_deleted_directory_is_recreated(tmp_path, caplog):
    with serve_with_recording(tmp_path / "records") as client:
        shutil.rmtree(client.directory)
        assert client.record_request("Ebb").status == 200
    assert "the directory was removed" in get_warnings(caplog)[0]


def test_stalled_disk_does_not_block_requests_or_grow_queue(tmp_path, monkeypatch, caplog):
    may_write, add = threading.Event(), RecordStore.write_record
    monkeypatch.setattr(RecordStore, "write_record", lambda *arguments: may_write.wait(30) and add(*arguments))
    monkeypatch.setattr(recorder, "MAX_QUEUED_BYTES", 0)
    with serve_with_recording(tmp_path, ScriptedEngine(*["Ebb"] * 3)) as client:
        assert [client.send_request({"messages": HELLO})[0] for _ in range(3)] == [200] * 3
        assert "the disk is too slow" in wait_until(lambda: get_warnings(caplog))[0]
        may_write.set()
    assert len(client.list_files()) == 1  # the server waited for it before it stopped


def test_oversized_record_is_dropped_and_others_stay(tmp_path, caplog):
    with serve_with_recording(tmp_path, max_mib=0.05) as client:
        first_path = client.record_to_file("Ebb")
        client.run_script("Ebb", [{"role": "user", "content": "a " * 50_000}], stream=False)
        last_path = client.record_to_file("Flow")
        assert client.list_files() == [first_path, last_path]
    assert "larger than --record-max-mib" in caplog.text
