"""The check's markup patterns, tested against the dialects' output."""

import pytest

from tailrace import Call, get_dialect
from tailrace.check.validators import CALL_START_TAG, MARKER, compile_call_header
from tailrace.dialects.writer import write_reply

OFFERED_CALL = compile_call_header(["read_file", "get_time"])
COMMON_DIALECTS = [
    "hermes",
    "mistral",
    "glm",
    "deepseek-dsml",
    "gemma4",
    "qwen3-coder",
    "pythonic",
    "llama3-json",
    "harmony",
]


@pytest.mark.parametrize("dialect", COMMON_DIALECTS)
def test_call_header_matches_only_offered_tools(dialect):
    offered, other = (
        write_reply(get_dialect(dialect), calls=[Call(name, '{"path": "a.txt"}', "complete")])
        for name in ("read_file", "delete_file")
    )
    assert OFFERED_CALL.search(offered)
    assert not OFFERED_CALL.search(other)


@pytest.mark.parametrize("text", ["I would call read_file(path) for <b>a.txt</b>.", "If a < b | c > d, see [1]."])
def test_plain_text_is_not_markup(text):
    assert not any(pattern.search(text) for pattern in (OFFERED_CALL, CALL_START_TAG, MARKER))
