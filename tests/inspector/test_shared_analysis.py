"""The inspector's routes, `tailrace parse` and `tailrace replay` give the same result for long captures."""

import json

import pytest

from tailrace import get_dialect
from tailrace.cli import main
from tailrace.records import capture_hints
from tailrace.records.analysis import analyze_output
from tailrace.records.outcome import summarize_choice
from tailrace.records.schema import RecordedParserConfig
from tailrace.testing import Script
from tests.http_client import TIDE_CALL, TIDE_TOOL
from tests.inspector.captures import (
    WRITE_ARGUMENTS,
    WRITE_COMPLETE,
    WRITE_TOOL,
    WRITE_TRUNCATED,
    build_long_capture,
    strip_special_tokens,
)
from tests.records.recording_server import serve_with_recording
from tests.server.harness import send_request

MAJOR_DIALECTS = [
    *("hermes", "qwen3-coder", "glm", "kimi-k2", "harmony", "gemma4", "mistral"),
    *("deepseek-v3", "deepseek-v3.1", "deepseek-dsml"),
]


def analyze_text(text, dialect_name, end="stop", **options):
    return analyze_output(RecordedParserConfig(dialect_name, [WRITE_TOOL]), text, end, **options)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve_with_recording(tmp_path_factory.mktemp("records"), dialect=get_dialect("cohere")) as client:
        yield client


@pytest.mark.parametrize("dialect_name", MAJOR_DIALECTS)
def test_long_capture_gets_same_hint_and_call_everywhere(client, tmp_path, capfd, dialect_name):
    text = build_long_capture(dialect_name)
    (tmp_path / "text").write_text(text, encoding="utf-8")
    (tmp_path / "tools").write_text(json.dumps(WRITE_TOOL))

    def fetch_report(**settings):
        request = {"text": text, "tools": [WRITE_TOOL], "chunk_size": 64, **settings}
        return send_request(client, request, path="/inspector/parse")[2]

    def run_parse(*flags):
        assert main(["parse", *flags, "--tools", str(tmp_path / "tools"), str(tmp_path / "text")]) == 0
        return capfd.readouterr()

    [hint] = fetch_report(dialect="cohere")["hints"]
    assert hint["changes"]["dialect"] == dialect_name
    assert hint["message"] in run_parse("--dialect", "cohere").err
    record_path = client.record_to_file(Script([text]), tools=[WRITE_TOOL], headers={"tailrace-max-retries": "0"})
    assert main(["replay", str(record_path)]) == 0
    assert f"Hint     {hint['message']}" in capfd.readouterr().out

    report, (stdout, stderr) = fetch_report(**hint["changes"]), run_parse()
    assert (report["outcome"]["message"], report["hints"]) == (WRITE_COMPLETE, [])
    assert f"this is a guess: {dialect_name}" in stderr
    [call] = json.loads(stdout)["calls"]
    assert json.loads(call["arguments"]) == json.loads(report["streamed"]["parts"][-1]["arguments"]) == WRITE_ARGUMENTS


@pytest.mark.parametrize("dialect_name", MAJOR_DIALECTS)
def test_token_limit_position_is_described(dialect_name):
    text = build_long_capture(dialect_name)
    expected_by_offset = {
        1000: "The token limit ended the reply inside its reasoning.",
        text.index("write_file") + 7: "The token limit ended the reply inside a call's name.",
        len(text) - 1000: WRITE_TRUNCATED,
    }
    for offset, expected_message in expected_by_offset.items():
        analysis = analyze_text(text, dialect_name, cut=offset)
        assert analysis.outcome.message == expected_message
        assert ["token limit" in hint.message for hint in analysis.hints] == [True]


@pytest.mark.parametrize("dialect_name", ["harmony", "gemma4", "kimi-k2", "mistral", "deepseek-v3", "deepseek-v3.1"])
def test_stripped_special_tokens_are_named(dialect_name):
    text = strip_special_tokens(build_long_capture(dialect_name), dialect_name)
    for parser_dialect in (dialect_name, "hermes"):
        [hint] = analyze_text(text, parser_dialect).hints
        assert "special tokens" in hint.message


@pytest.mark.parametrize("dialect_name", MAJOR_DIALECTS)
def test_json_escapes_are_decoded(dialect_name):
    text = build_long_capture(dialect_name)
    for escaped_text in (json.dumps(text), json.dumps(text, ensure_ascii=False)[1:-1]):
        [hint] = analyze_text(escaped_text, dialect_name).hints
        assert hint.changes == {"text": text}


@pytest.mark.parametrize(
    ("dialect_name", "text"),
    [
        (
            "hermes",
            r'<tool_call>{"name": "write_file", "arguments": {"path": "a", "content": "<p>\n</p>"}}</tool_call>',
        ),
        ("hermes", r"Use \n to end a line."),
        ("mimo", build_long_capture("mimo")),
        ("qwen3-coder", build_long_capture("mimo")),
    ],
    ids=["escape in a value", "escape in an answer", "own padding", "padding with no effect"],
)
def test_correctly_parsed_capture_gets_no_hint(dialect_name, text):
    assert analyze_text(text, dialect_name).hints == []


@pytest.mark.parametrize(
    ("max_retries", "expected_message"),
    [
        ("0", "The call to tide_table cannot be parsed."),
        ("2", "The call to tide_table is complete. It took 2 attempts."),
    ],
)
def test_invalid_call_is_a_failure_only_if_no_retry_corrects_it(tmp_path, max_retries, expected_message):
    with serve_with_recording(tmp_path) as client:
        scripts = TIDE_CALL.replace('"Oban"', "@ @"), TIDE_CALL
        record = client.record_request(*scripts, tools=[TIDE_TOOL], headers={"tailrace-max-retries": max_retries})
    assert summarize_choice(record, record.choices[0]).message == expected_message


@pytest.mark.parametrize("template", ["{}", "<think>{}</think>Done."])
def test_source_code_is_not_parsed_with_every_dialect(monkeypatch, template):
    ranked_texts = []
    monkeypatch.setattr(capture_hints, "find_better_guess", lambda text, _: ranked_texts.append(text))
    text = template.format("def get_rows(table):\n    return [row for row in table if row < 3] or {}")
    assert analyze_output(RecordedParserConfig("hermes", [TIDE_TOOL], False), text, "stop").hints == []
    assert ranked_texts == []
