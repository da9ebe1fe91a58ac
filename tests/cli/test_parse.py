import io
import json
from pathlib import Path

import pytest

from tailrace import parse
from tailrace.cli import main

REPLY = 'Grüße\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


@pytest.fixture
def file_arguments(tmp_path):
    (tmp_path / "tools.json").write_text('{"tools": [{"name": "f", "inputSchema": {}}]}', encoding="utf-8-sig")
    (tmp_path / "reply.txt").write_text(REPLY + "<|im_end|>\n", encoding="utf-16", newline="\r\n")
    return ["--tools", str(tmp_path / "tools.json"), str(tmp_path / "reply.txt")]


def test_prints_the_reply(file_arguments, capsys):
    assert main(["parse", "--dialect", "hermes", *file_arguments]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "reasoning": "",
        "content": "Grüße",
        "calls": [{"name": "f", "arguments": '{"a": 1}', "status": "complete"}],
        "finish_reason": "tool_calls",
        "notices": [],
    }


def test_prints_the_events(file_arguments, capsys):
    assert main(["parse", "--dialect", "hermes", "--events", *file_arguments]) == 0
    events = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {"event": "CallStart", "index": 0, "name": "f"} in events
    assert events[-1] == {"event": "Finish", "reason": "tool_calls"}


def test_reads_stdin_and_warns_about_missing_tools(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"Hm</think>{REPLY}".encode())))
    assert main(["parse", "--dialect", "hermes", "--in-reasoning", "--end", "length"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out).items() >= {"reasoning": "Hm", "content": REPLY, "finish_reason": "length"}.items()
    assert "--tools" in err


def test_missing_dialect_is_guessed_and_reported(file_arguments, capsys):
    assert main(["parse", *file_arguments]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["content"], len(json.loads(out)["calls"])) == ("Grüße", 1)
    assert "this is a guess: hermes" in err


@pytest.mark.parametrize(
    ("text", "reasoning", "expected_message"),
    [("Hm[/THINK]So.</s>", "Hm", "mistral with --in-reasoning"), ("So.", "", "read as plain text")],
)
def test_guess_handles_open_reasoning_and_plain_text(text, reasoning, expected_message, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert main(["parse"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out).items() >= {"reasoning": reasoning, "content": "So."}.items()
    assert expected_message in err


@pytest.mark.parametrize("flags", [[], ["--events"]])
def test_notice_is_printed_with_message(file_arguments, flags, capsys):
    Path(file_arguments[-1]).write_text(REPLY.replace("1}", "1,}"), encoding="utf-8")
    assert main(["parse", "--dialect", "hermes", *flags, *file_arguments]) == 0
    [notice] = parse(Path(file_arguments[-1]).read_text(encoding="utf-8"), "hermes", [{"name": "f"}]).notices
    assert f'"message": {json.dumps(notice.message, ensure_ascii=False)}' in capsys.readouterr().out


def test_mixed_line_endings_are_kept_with_warning(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\r\nb\nc")))
    assert main(["parse", "--dialect", "hermes"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["content"] == "a\r\nb\nc"
    assert "carriage returns" in err


@pytest.mark.parametrize(
    ("dialect", "expected_message"), [("nonesuch", "nonesuch"), ("hermes", "cannot read absent.txt")]
)
def test_error_is_printed_as_one_line(dialect, expected_message, capsys):
    assert main(["parse", "--dialect", dialect, "absent.txt"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert expected_message in line
