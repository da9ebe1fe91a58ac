import json
import threading

import pytest

import tailrace
from tailrace.engines.protocol import Step
from tailrace.server.auth import AccessPolicy
from tailrace.server.inspector import routes
from tailrace.server.inspector.report import MAX_CHARACTERS, MAX_STEPS
from tailrace.server.limits import ServerLimits
from tailrace.testing import Script, ScriptedEngine
from tests.http_client import TIDE_CALL, TIDE_TOOL
from tests.records.recording_server import OPEN_REASONING_TEMPLATE, SAMPLE_PATH, serve_with_recording
from tests.server.harness import EndlessEngine, fetch_metrics, run_test_server, send_request, wait_until

SETUP_PATH, PARSE_PATH, GENERATE_PATH = "/inspector/setup", "/inspector/parse", "/inspector/ask"
PARSE_REQUEST = {"text": "Ebb", "dialect": "hermes"}
DATA_REQUESTS = [
    ("GET", SETUP_PATH, None),
    ("GET", "/inspector/status", None),
    ("POST", PARSE_PATH, PARSE_REQUEST),
    ("POST", "/inspector/test", PARSE_REQUEST),
    ("POST", "/inspector/record", json.loads(SAMPLE_PATH.read_bytes())),
    ("POST", GENERATE_PATH, {"prompt": "Hello"}),
]


@pytest.fixture(scope="module")
def client():
    with run_test_server(ScriptedEngine()) as client:
        yield client


@pytest.fixture(scope="module")
def api_key_client():
    with run_test_server(access=AccessPolicy("sesame")) as client:
        yield client


def fetch_report(client, text, **fields):
    status, _, body = send_request(
        client, {**PARSE_REQUEST, "text": text, "tools": [TIDE_TOOL], **fields}, path=PARSE_PATH
    )
    assert status == 200, body
    return body


def fetch_raw_deltas(client, **fields):
    _, _, stream = send_request(client, {"prompt": "Hello", **fields}, path=GENERATE_PATH)
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]


@pytest.mark.parametrize("path", routes.STATIC_FILES)
def test_static_files_are_public_with_same_origin_csp(api_key_client, path):
    status, headers, _ = send_request(api_key_client, method="GET", path=path)
    assert status == 200
    sources = {source for rule in headers["content-security-policy"].split(";") for source in rule.split()[1:]}
    assert sources == {"'none'", "'self'", "'script'"}


@pytest.mark.parametrize(("method", "path", "body"), DATA_REQUESTS)
def test_data_routes_enforce_access_control(api_key_client, method, path, body):
    key = {"x-api-key": "sesame"}
    headers = [{}, {**key, "origin": "https://elsewhere.example"}, key]
    assert [send_request(api_key_client, body, method=method, path=path, headers=item)[0] for item in headers] == [
        401,
        403,
        200,
    ]


def test_every_dialect_sample_parses_to_valid_call(client):
    _, _, setup = send_request(client, method="GET", path=SETUP_PATH)
    assert [item["name"] for item in setup["dialects"]] == [dialect.name for dialect in tailrace.all_dialects()]
    for item in setup["dialects"]:
        body = fetch_report(client, item["sample"], dialect=item["name"], tools=setup["tools"])
        assert (body["whole"]["finish_reason"], body["whole"]["notices"], body["hints"]) == ("tool_calls", [], [])


@pytest.mark.parametrize(
    "text",
    [
        "Use print(x) or f(a=1).",
        "[1, 2]",
        '{"name": "Bob"}',
        "<p>Hi</p>",
        "Split on `</think>`.",
        "</think>Ebb",
        TIDE_CALL,
    ],
)
def test_ordinary_text_gets_no_hint(client, text):
    assert fetch_report(client, text)["hints"] == []


@pytest.mark.parametrize(
    ("text", "fields", "hint"),
    [
        ("[moon(phase=1)]", {"dialect": "pythonic", "tools": []}, "The model called moon, but no tools were offered."),
        (f"<think>Or {TIDE_CALL}?</think>No.", {"tools": []}, "it is inside reasoning"),
        ("Ebb. " * 2000 + '[TOOL_CALLS]moon[ARGS]{"a": "' + "Flow. " * 2000, {}, "This looks like mistral"),
    ],
    ids=["no marker", "in reasoning", "far from both ends"],
)
def test_call_without_parser_notice_gets_hint(client, text, fields, hint):
    [actual_hint] = fetch_report(client, text, chunk_size=64, **fields)["hints"]
    assert hint in actual_hint["message"]


def test_token_limit_hint_requires_truncated_call(client):
    [actual_hint] = fetch_report(client, TIDE_CALL[:-20], end="length")["hints"]
    assert "Raise the client's max_tokens" in actual_hint["message"]
    assert fetch_report(client, TIDE_CALL[:-20], end="abort")["hints"] == []
    assert fetch_report(client, TIDE_CALL, end="length")["hints"] == []


def test_record_route_serves_only_records_and_requires_key(tmp_path):
    (tmp_path / "notes.json").write_bytes(SAMPLE_PATH.read_bytes())
    (tmp_path / "2001-01-01T00-00-00.000000Z-00000000.json").write_text("damaged")
    key = {"x-api-key": "sesame"}
    with serve_with_recording(tmp_path, access=AccessPolicy("sesame")) as client:
        name = client.record_to_file("Ebb", headers=key).name
        _, _, status = send_request(client, method="GET", path="/inspector/status", headers=key)
        assert [(item["name"], item["preview"]) for item in status["records"]] == [(name, "Ebb")]
        requests = [(name, {}), (name, key), ("notes.json", key), (f"..%2F{tmp_path.name}%2F{name}", key)]
        responses = [
            send_request(client, method="GET", path=f"/inspector/records/{item}", headers=request_headers)
            for item, request_headers in requests
        ]
    assert [status for status, _, _ in responses] == [401, 200, 404, 404]


def test_status_polling_is_not_logged_at_info(client, caplog):
    with caplog.at_level("INFO", "tailrace.requests"):
        for path in ("/inspector/status", SETUP_PATH):
            send_request(client, method="GET", path=path)
        wait_until(lambda: SETUP_PATH in caplog.text)
    assert "/inspector/status" not in caplog.text


def test_report_has_highlights_and_notice_message(client):
    text = f"<think>Why.</think>So.{TIDE_CALL}{TIDE_CALL.replace('Oban', 'Wick')}"
    body = fetch_report(client, text, parallel_tool_calls=False)
    assert "".join(item["text"] for item in body["stretches"]) == text
    kind_by_text = {
        word: item["colour"]
        for item in body["stretches"]
        for word in ("<think>", "Why.", "So.", "Oban", "Wick")
        if word in item["text"]
    }
    assert kind_by_text == {
        "<think>": "markup",
        "Why.": "reasoning",
        "So.": "content",
        "Oban": "call",
        "Wick": "dropped",
    }
    [notice] = body["whole"]["notices"]
    assert "only one call was allowed" in notice["message"]


def test_cut_counts_code_points_and_ends_with_length(client):
    text = "🌊" + TIDE_CALL
    body = fetch_report(client, text, cut=text.index("ban"), chunk_size=20)
    assert (body["rest"], body["end"], body["chunks"]) == ('ban"}}\n</tool_call>', "length", 3)
    assert body["streamed"] == body["whole"]
    _, call = body["whole"]["parts"]
    assert call == {"type": "call", "name": "tide_table", "arguments": '{"port": "O', "status": "cut"}
    assert body["steps"][0] == {"chunk": text[:20], "events": [{"type": "Text", "text": "🌊"}]}


def test_maximum_length_text_lists_only_last_chunks(client):
    body = fetch_report(client, "e" * MAX_CHARACTERS, chunk_size=50)
    assert (body["chunks"], len(body["steps"]), body["rest"]) == (MAX_CHARACTERS / 50, MAX_STEPS, "")


@pytest.mark.parametrize(
    ("fields", "status", "expected_message"),
    [
        ({"text": "e" * (MAX_CHARACTERS + 1)}, 400, "limit of 200,000"),
        ({"text": "e" * 2**22}, 413, "limit of 4 MiB"),
        ({"dialect": "herpes"}, 400, "Did you mean 'hermes'?"),
        ({"tools": [{}]}, 400, "name"),
        ({"tools": {}}, 400, "Tools: it must hold a list of tools"),
        ({"dialect": {"block": "Span"}}, 400, "the dialect's blocks cannot be read"),
        ({"chunk_size": 0}, 400, "chunk_size"),
        ({"cut": -1}, 400, "cut"),
        ({"end": "never"}, 400, "end"),
    ],
)
def test_invalid_parse_request_reports_reason(client, fields, status, expected_message):
    actual_status, _, body = send_request(client, PARSE_REQUEST | fields, path=PARSE_PATH)
    assert actual_status == status
    assert expected_message in body["error"]["message"]


def test_parsing_uses_slot_without_blocking_event_loop(monkeypatch):
    started, released = threading.Event(), threading.Event()
    monkeypatch.setattr(routes, "_handle_parse_request", lambda *_: started.set() or released.wait(30))
    with (
        run_test_server(limits=ServerLimits(max_requests=1)) as client,
        client.open_connection({"text": ""}, path=PARSE_PATH) as first,
    ):
        assert started.wait(30)
        assert send_request(client, {"text": ""}, path=PARSE_PATH)[0] == 429
        released.set()
        assert first.getresponse().read() == b"true"


@pytest.mark.parametrize(("max_tokens", "end"), [(500, "stop"), (30, "length")])
def test_generation_returns_raw_text_and_end_reason(client, max_tokens, end):
    raw = f"<think>Why.</think>{TIDE_CALL}"
    client.engine.add(Script(list(raw)))
    deltas = fetch_raw_deltas(client, tools=[TIDE_TOOL], max_tokens=max_tokens)
    assert ("".join(item["text"] for item in deltas), deltas[-1]["end"]) == (raw[:max_tokens], end)
    assert "tide_table" in client.engine.prompts[-1]
    assert fetch_metrics(client)["requests_total", GENERATE_PATH, "200"] >= 1


def test_generation_reports_in_reasoning():
    with run_test_server(template=OPEN_REASONING_TEMPLATE) as client:
        assert fetch_raw_deltas(client)[-1]["in_reasoning"]


def test_engine_failure_returns_partial_text_and_error(client):
    client.engine.add(Script("<tool_", end="error"))
    *deltas, last = fetch_raw_deltas(client, tools=[TIDE_TOOL])
    assert "".join(item["text"] for item in deltas) == "<tool_"
    assert "failed" in last["error"]["message"]


def test_generation_enforces_limits_and_cancels_on_disconnect():
    with run_test_server(EndlessEngine(Step("Ebb", 1)), limits=ServerLimits(max_tools=1)) as client:
        tools = [{"name": "ebb"}, {"name": "flood"}]
        assert send_request(client, {"prompt": "Hello", "tools": tools}, path=GENERATE_PATH)[0] == 400
        with client.open_connection({"prompt": "Hello"}, path=GENERATE_PATH):
            assert client.engine.wait_for_events(2) == {"queued", "started"}
        assert client.engine.wait_for_events(2) == {"cancelled", "stopped"}
