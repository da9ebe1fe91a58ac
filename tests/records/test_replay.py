"""`tailrace replay`, on records that a server wrote."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tailrace
from tailrace.records.analysis import RecordedOutput
from tailrace.records.pytest_export import generate_pytest_module
from tailrace.records.schema import RecordedParserConfig
from tailrace.testing import Script
from tests.http_client import TIDE_CALL, TIDE_TOOL
from tests.records.recording_server import OPEN_REASONING_TEMPLATE, SAMPLE_PATH, serve_with_recording

SAME, DIFFERENT = "gives the same reply", "gives a different reply"
MOON = {"type": "function", "function": {"name": "moon"}}
MOON_CALL = '<tool_call>{"name": "moon", "arguments": {}}</tool_call>'
ADVERSARIAL_TEXT = "'''\"\"\"\\ {tools} \x1b[2J\x00\r\x85\u2028\u202e\n# coding: ascii\nFinish   stop 🌊"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve_with_recording(tmp_path_factory.mktemp("records")) as client:
        yield client


def run_tests(source):
    """Run the test functions in `source`, and return their count."""
    exec(compile(source.encode(), "test_reply.py", "exec"), names := {})
    return len([test() for name, test in names.items() if name.startswith("test_")])


@pytest.mark.parametrize(
    ("script", "fields", "expected_text"),
    [
        (
            Script(list(TIDE_CALL)),
            {"max_tokens": 60, "headers": {"tailrace-calls": "live"}},
            "Call     tide_table (cut)",
        ),
        (Script(TIDE_CALL + MOON_CALL), {"parallel_tool_calls": False}, "(extra_call)"),
        (Script(list("Ebb and flow")), {"stop": [" and"]}, "until a stop string matched"),
        (Script(["Ebb", "<tool_"], end="error"), {}, "Finish   none"),
        (Script(TIDE_CALL[:60], end="length"), {"headers": {"tailrace-calls": "whole"}}, "calls='whole'"),
        (
            Script(TIDE_CALL + MOON_CALL),
            {
                "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [MOON]}},
                "headers": {"tailrace-max-retries": "0"},
            },
            "(unknown_tool)",
        ),
        (Script(ADVERSARIAL_TEXT + TIDE_CALL), {}, r"\x1b[2J\x00\r\x85\u2028\u202e"),
    ],
    ids=["cut", "one call", "stop string", "failure", "whole calls", "allowed tools", "control characters"],
)
def test_record_replays_and_exports_passing_test(client, replay, script, fields, expected_text):
    path = client.record_to_file(script, tools=[TIDE_TOOL, MOON], **fields)
    status, text = replay(path)
    assert (status, expected_text in text, SAME in text) == (0, True, True), text
    assert text.replace("\n", "").isprintable()
    assert text.count("\nFinish ") == 1
    assert run_tests(replay(path, "--test")[1]) == 1


def test_learned_dialect_and_open_reasoning_are_recorded(tmp_path, replay):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<use={{ c.function.name }}>{{ c.function.arguments | tojson }}</use>{% endfor %}{% endfor %}"
    )
    dialect = tailrace.learn(template).with_reasoning(tailrace.Span("<think>", "</think>"))
    with serve_with_recording(tmp_path, dialect=dialect, template=OPEN_REASONING_TEMPLATE) as client:
        path = client.record_to_file("Hm.</think><use=moon>{}</use>", "No.</think>", tools=[MOON], n=2)
    assert replay(path)[1].count(SAME) == 2
    source = replay(path, "--test")[1]
    assert "Call('moon', '{}', status='complete')" in source
    assert run_tests(source) == 3  # the choice with no answer was retried


def test_changed_reply_is_reported(tmp_path, replay):
    record = json.loads(SAMPLE_PATH.read_bytes())
    record["choices"][0]["reply"]["parts"][1]["status"] = "invalid"
    (path := tmp_path / "older.json").write_text(json.dumps(record))
    recorded_output, replayed_output = replay(path)[1].split(DIFFERENT)
    assert ("tide_table (invalid)" in recorded_output, "tide_table (complete)" in replayed_output) == (True, True)


def test_long_prompt_is_truncated_without_full_flag(client, replay):
    path = client.record_to_file("Ebb", messages=[{"role": "user", "content": "e" * 2000 + "middle" + "e" * 2000}])
    assert ("middle" in replay(path)[1], "middle" in replay(path, "--full")[1]) == (False, True)


def test_rejected_request_is_displayed_but_not_exported(client, replay):
    path = client.record_to_file(messages=3)
    assert "Error    messages: Expected `array`" in replay(path)[1]
    status, error_output = replay(path, "--test")
    assert (status, "contains no output" in error_output) == (1, True)


def test_missing_file_and_unknown_dialect_are_reported(tmp_path, replay):
    assert replay(tmp_path / "none.json") == (
        1,
        f"tailrace: cannot read {tmp_path}/none.json: No such file or directory\n",
    )
    record = json.loads(SAMPLE_PATH.read_bytes())
    record["parser"]["dialect"] = "newer\x1b"
    (path := tmp_path / "newer.json").write_text(json.dumps(record))
    assert "Unknown dialect 'newer\\x1b'" in replay(path)[1]


def test_exported_test_needs_only_base_install_and_detects_changes(client, replay, tmp_path):
    source = replay(client.record_to_file(TIDE_CALL, tools=[MOON, TIDE_TOOL]), "--test")[1]
    assert "moon" not in source
    check = "test_reply(); import sys; assert not {'msgspec', 'starlette', 'typer'} & set(sys.modules)"
    subprocess.run([sys.executable, "-"], input=f"{source}\n{check}", text=True, check=True)
    with pytest.raises(AssertionError):
        run_tests(source.replace("status='complete'", "status='cut'"))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.text(st.characters(), max_size=30).map(lambda text: f"{text} and so on " * 3) | st.just(ADVERSARIAL_TEXT),
        max_size=5,
    )
)
def test_exported_test_is_valid_for_any_text(chunks):
    tools = [{"name": ADVERSARIAL_TEXT, "description": "".join(chunks)}]
    dialect = {"block": "Dialect", "name": ADVERSARIAL_TEXT, "markup": [ADVERSARIAL_TEXT]}
    output = RecordedOutput(chunks, "stop", RecordedParserConfig(dialect, tools))
    assert run_tests(generate_pytest_module({"reply": output})) == 1


def test_exported_test_is_valid_for_non_literal_schema():
    deep = json.loads('{"items": ' * 250 + '{"maximum": 1e999}' + "}" * 250)
    assert (
        run_tests(
            generate_pytest_module(
                {
                    "reply": RecordedOutput(
                        [MOON_CALL], "stop", RecordedParserConfig("hermes", [{"name": "moon", "parameters": deep}])
                    )
                }
            )
        )
        == 1
    )
