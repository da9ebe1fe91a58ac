import json

import pytest

from tailrace.errors import SetupError
from tailrace.input_files import read_template, read_text, read_tools

SCHEMA = {"type": "object", "properties": {"città": {"type": "string"}}}
CHAT_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}
MCP_TOOL = {"name": "f", "description": "d", "inputSchema": SCHEMA}


@pytest.fixture
def write_file(tmp_path):
    def save(value, name="file.json"):
        text = value if isinstance(value, str | bytes) else json.dumps(value)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_read_text_normalizes_encoding_and_newlines(write_file, encoding, byte_order_mark, newline):
    assert (
        read_text(write_file(f"{byte_order_mark}<｜a｜> é{newline}two{newline}".encode(encoding))) == "<｜a｜> é\ntwo\n"
    )


def test_read_text_preserves_mixed_line_endings(write_file):
    assert read_text(write_file("a\r\nb\nc")) == "a\r\nb\nc"


@pytest.mark.parametrize(
    "value",
    [
        [CHAT_TOOL],
        CHAT_TOOL,
        {"model": "m", "tools": [{"type": "function", **CHAT_TOOL["function"]}]},
        [{"name": "f", "description": "d", "input_schema": SCHEMA}],
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [MCP_TOOL]}},
        {"tools": [{"type": "web_search"}, CHAT_TOOL]},
    ],
    ids=["chat", "one tool", "responses request", "anthropic", "mcp", "built-in"],
)
def test_read_tools_accepts_every_format(write_file, value):
    assert read_tools(write_file(value)) == [CHAT_TOOL]


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ("", "is empty"),
        ('[\n{"name": "f",}]', r"is not JSON: .*line 2"),
        ("[" * 100_000, "cannot be read as JSON"),
        ({"messages": []}, "must hold a list of tools"),
        ([{"description": "d"}], "file.json: .*name"),
        ('[\n"città"]'.encode("cp1252"), r"is not UTF-8 text \(line 2\): save it as UTF-8"),
    ],
    ids=["empty", "comma", "deep", "no tools", "no name", "cp1252"],
)
def test_invalid_tool_list_raises_setup_error(write_file, value, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        read_tools(write_file(value))


def test_missing_file_raises_setup_error(tmp_path):
    with pytest.raises(SetupError, match=r"cannot read .*absent: No such file"):
        read_text(tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("t.jinja", "{% if true %}\r\na\r\n{% endif %}", "a\n"),
        ("t.jinja", "[INST]{{ 1 }}", "[INST]1"),
        ("t.jinja", '{"role": {{ 1 }}}', '{"role": 1}'),
        ("t.json", {"chat_template": "{{ bos_token }}a", "bos_token": {"content": "<s>"}}, "<s>a"),
        ("t.txt", {"chat_template": "a"}, "a"),
        ("t.json", json.dumps("a\n{{ 1 }}"), "a\n1"),
        ("t.json", [{"name": "rag", "template": "b"}, {"name": "default", "template": "a"}], "a"),
        ("t.json", {"chat_template": [{"name": "only", "template": "a"}]}, "a"),
    ],
)
def test_read_template_accepts_every_format(write_file, name, value, expected):
    assert read_template(write_file(value, name)).render([]) == expected


def test_named_template_is_selected_by_presence_of_tools(write_file):
    named = [{"name": "default", "template": "\nplain  "}, {"name": "tool_use", "template": "  {% set a = 1 %}tools\n"}]
    template = read_template(write_file({"chat_template": named}))
    assert (template.render([]), template.render([], [CHAT_TOOL])) == ("\nplain  ", "tools")


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ({"eos_token": "</s>"}, 'has no "chat_template"'),
        ({"chat_template": 3}, "a chat template is a string"),
        ({"chat_template": " "}, "empty chat template"),
        ([{"name": "a", "template": "x"}, {"name": "b", "template": "y"}], r"none of its templates \(a, b\)"),
    ],
)
def test_invalid_template_file_raises_setup_error(write_file, value, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        read_template(write_file(value))
