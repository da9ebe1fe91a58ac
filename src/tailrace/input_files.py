"""Reads user-supplied files in any common encoding and newline style. Needs only the base install."""

import json
import sys
from pathlib import Path
from typing import Any

from tailrace.errors import SetupError
from tailrace.parsing.tools import convert_to_chat_tools
from tailrace.templates.template import ChatTemplate

STANDARD_INPUT = Path("-")

_TOKEN_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


def read_text(path: Path) -> str:
    """Return the text of `path`, or of standard input for `-`. If every line ends in CRLF, convert those to LF."""
    name = "standard input" if path == STANDARD_INPUT else path
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {name}: {error.strerror}") from error
    encoding = json.detect_encoding(data).removesuffix("-sig")  # UTF-8, UTF-16 or UTF-32, from the first four bytes
    try:
        text = data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{name} is not {encoding.upper()} text (line {line_number}): save it as UTF-8") from error
    return text.replace("\r\n", "\n") if text.count("\r\n") == text.count("\n") else text


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return value


def read_tools(path: Path) -> list[dict[str, Any]]:
    try:
        return extract_tools(read_json(path))
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from error


def extract_tools(value: Any) -> list[dict[str, Any]]:
    """Return Chat Completions tools from a list, one tool, a request body or an MCP `tools/list` response.

    Built-in tools such as `web_search` are skipped. Raises `ValueError` if `value` is none of these.
    """
    for wrapper in ("result", "tools"):
        if isinstance(value, dict) and wrapper in value:
            value = value[wrapper]
    if isinstance(value, dict) and value.keys() & {"name", "function", "custom"}:
        value = [value]
    if not isinstance(value, list):
        raise ValueError('it must hold a list of tools, one tool, or an object with a list under "tools"')
    return convert_to_chat_tools(value, only_functions=False)


def read_template(path: Path, tokens: dict[str, str] | None = None) -> ChatTemplate:
    """Load a template from Jinja source, `tokenizer_config.json`, `chat_template.json` or a list of named templates.

    `tokens` overrides the special tokens that the file defines.
    """
    text = read_text(path)
    try:
        value = _parse_json(text, path)
    except SetupError:
        if path.suffix.lower() == ".json":
            raise
        value = text
    response_template = None
    if isinstance(value, dict):
        if not value.get("chat_template"):
            raise SetupError(f'{path} has no "chat_template": the model may keep it in chat_template.jinja')
        tokens = get_special_tokens(value) | (tokens or {})
        value, response_template = value["chat_template"], value.get("response_template")
    source = _select_template_source(value, path)
    if not source.strip():
        raise SetupError(f"{path} holds an empty chat template")
    return ChatTemplate(source, response_template=response_template, **tokens or {})


def get_special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return the special tokens for a template from a tokenizer `config`, where each is a string or an object."""
    values = {name: config.get(name) for name in _TOKEN_NAMES}
    contents = {name: value.get("content") if isinstance(value, dict) else value for name, value in values.items()}
    return {name: content for name, content in contents.items() if isinstance(content, str)}


def combine_named_templates(templates_by_name: dict[str, str]) -> str | None:
    """Return one source that selects as transformers does: `tool_use` when there are tools, else `default`."""
    if "default" in templates_by_name and "tool_use" in templates_by_name:
        tool_use, default = (
            templates_by_name[name].removesuffix("\n") for name in ("tool_use", "default")
        )  # as Jinja would
        return "{% if tools %}\n" + tool_use + "{%+ else %}\n" + default + "{%+ endif %}"
    return (
        templates_by_name.get("default")
        or templates_by_name.get("tool_use")
        or (next(iter(templates_by_name.values())) if len(templates_by_name) == 1 else None)
    )


def _select_template_source(value: Any, path: Path) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    if not isinstance(value, dict) or not value or not all(isinstance(source, str) for source in value.values()):
        raise SetupError(f'{path}: a chat template is a string, or a list of objects with a "name" and a "template"')
    if source := combine_named_templates(value):
        return source
    raise SetupError(f'{path}: none of its templates ({", ".join(value)}) is named "default" or "tool_use"')


def _parse_json(text: str, path: Path) -> Any:
    if not text.strip():
        raise SetupError(f"{path} is empty")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise SetupError(f"{path} is not JSON: {error.msg} (line {error.lineno}, column {error.colno})") from error
    except (RecursionError, ValueError) as error:
        raise SetupError(f"{path} cannot be read as JSON: {error}") from error


def decode_os_string(text: str) -> str:
    """Reinterpret as UTF-8 any bytes of an argument or a path that the locale could not decode."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
