"""Every rejection produces a notice with its reason."""

import re
from pathlib import Path

import pytest

import tailrace
from tailrace import Notice
from tailrace.dialects.writer import write_calls
from tailrace.parsing.events import NOTICE_KINDS
from tailrace.parsing.reply import build_notices_field
from tests.parser_helpers import parse_and_verify

CALL = '<tool_call>{"name": "jobs"}</tool_call>'
GLM_CALL_PREFIX = "<tool_call>tide<arg_key>port</arg_key><arg_value>Wick</arg_value>"


@pytest.mark.parametrize(
    ("dialect", "text", "options", "kind", "expected_message"),
    [
        (
            "glm",
            "<tool_call>save<arg_key>path</arg_key><arg_value>a</arg_value>",
            {},
            "invalid_call",
            "save lacks its required parameter body",
        ),
        ("glm", GLM_CALL_PREFIX[:-14], {}, "invalid_call", "port that never ends"),
        ("glm", GLM_CALL_PREFIX[:-14], {"end": "length"}, "cut_call", "in the middle of the call to tide"),
        ("glm", GLM_CALL_PREFIX[:-14], {"calls": "whole"}, "invalid_call", "port that never ends"),
        ("glm", GLM_CALL_PREFIX + "<arg_key>days</arg_key><arg_value>soon</arg_value>", {}, "misfit", "value of days"),
        ("glm", GLM_CALL_PREFIX + "<arg_key>days</arg_key><arg_value>1e100</arg_value>", {}, "misfit", "value of days"),
        ("hermes", CALL.replace("jobs", "ebb"), {}, "unknown_tool", "no such tool was offered"),
        ("hermes", CALL + CALL, {"tool_choice": "none"}, "not_a_call", "no tools were offered"),
        ("hermes", '<tool_call>{"nam": "jobs"}', {}, "not_a_call", "began like a call"),
        ("qwen3-coder", "<tool_call>\n<functoin=jobs>", {}, "not_a_call", "began like a call"),
        ("harmony", "<|channel|>commentary to=functions.jobs\n{}", {}, "not_a_call", "began like a call"),
        ("hermes", f"<think>{CALL} No.</think>Hi", {}, "quoted_call", "inside reasoning"),
        ("hermes", f"`{CALL}` So.", {}, "quoted_call", "example in Markdown code"),
        ("hermes", "<think>Hm", {}, "unclosed_reasoning", "closed its reasoning"),
    ],
)
def test_notice_message_states_reason(dialect, text, options, kind, expected_message):
    [notice] = parse_and_verify(text, dialect, **options).notices
    assert notice.kind == kind
    assert expected_message in notice.message


def test_notice_message_defaults_by_kind():
    assert Notice("not_applied", "verbosity").message == "The request asked for verbosity, which had no effect."
    assert Notice("drift", "x", "Some other words.") == Notice("drift", "x")


def test_all_notice_kinds_are_registered_and_documented():
    root = Path(__file__).parents[2]
    source = "".join(path.read_text(encoding="utf-8") for path in (root / "src").rglob("*.py"))
    assert set(re.findall(r'(?:Notice|\.add_notice|\._drop_call)\(\s*"(\w+)"', source)) <= set(NOTICE_KINDS)
    assert set(NOTICE_KINDS) <= set(re.findall(r"`(\w+)`", (root / "docs" / "rules.md").read_text(encoding="utf-8")))


@pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)
def test_truncated_call_always_emits_notice(dialect):
    text = write_calls(dialect, [tailrace.Call("tide", '{"port": "Wick"}')])
    reply = parse_and_verify(text[: text.index("ck")], dialect, end="length")
    assert [notice.kind for notice in reply.notices] == ["cut_call"]


def test_notices_field_is_omitted_when_empty():
    notice_fields = {"kind": "drift", "raw": "<tool-call>", "message": "Nearly."}
    assert build_notices_field([Notice(**notice_fields)]) == {"tailrace": {"notices": [notice_fields]}}
    assert build_notices_field([]) == {}
