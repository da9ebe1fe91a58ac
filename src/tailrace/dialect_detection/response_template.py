"""Validates a checkpoint's `response_template`, and parses its fields, with their delimiters as markers.

transformers defines the format. Each field is a region of the reply between a start tag and an end tag, which are
literals or regular expressions. The one field with no start tag receives the text that no other field matches.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tailrace.dialect_detection.regex_expansion import expand_regex
from tailrace.errors import DialectInferenceError

_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
_KEYS = {"version", "defaults", "fields", "start_anchor", "start_anchor_pattern"}
_FIELD_KEYS = {"open", "open_pattern", "close", "close_pattern", "content", "content_args"}
_FIELD_KEYS |= {"repeats", "join", "optional", "transform", "transform_each"}


@dataclass(frozen=True)
class TemplateField:
    start_tags: list[str]  # from `expand_regex`, so one may be empty
    end_tags: list[str]
    parser: str  # parses the text between them: `text`, `json`, `xml-inline` and so on
    options: Mapping[str, Any]  # of the parser
    transform: object  # where the parser's result and the named groups go in the message
    is_list: bool  # the parser returns a list, and each item is transformed


@dataclass(frozen=True)
class ResponseTemplate:
    anchors: list[str]  # what starts the assistant's message
    reasoning: TemplateField | None
    content: TemplateField | None
    calls: TemplateField | None


def parse_response_template(value: object) -> ResponseTemplate:
    """Parse `value`. Raises `DialectInferenceError` if it is malformed or has an unsupported field."""
    template = require_object(value, "it")
    if template.get("version", 1) != 1:
        raise DialectInferenceError(f"its version is {template['version']!r}, and only version 1 is known")
    _require_known_keys(template, _KEYS, "it")
    fields = {
        name: _parse_field(name, each) for name, each in require_object(template.get("fields"), '"fields"').items()
    }
    reasoning = fields.pop(next((name for name in _REASONING_NAMES if name in fields), ""), None)
    content, calls = fields.pop("content", None), fields.pop("tool_calls", None)
    if fields:
        raise DialectInferenceError(
            f"it has the unsupported field {next(iter(fields))!r}, not reasoning, content or calls"
        )
    if not (reasoning or content or calls):
        raise DialectInferenceError("it has no fields")
    if any(field and (field.parser != "text" or field.transform) for field in (reasoning, content)):
        raise DialectInferenceError("its reasoning or content is not plain text")
    return ResponseTemplate(_parse_delimiters(template, "start_anchor", "it"), reasoning, content, calls)


def require_object(value: object, description: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise DialectInferenceError(f"{description} must be a JSON object")
    return value


def get_placeholder_path(value: object) -> str:
    """Return the path in a transform's `{path}`, or "" if `value` is anything else."""
    match = re.fullmatch(r"\{([\w.]+)\}", value) if isinstance(value, str) else None
    return match[1] if match else ""


def _parse_field(name: str, value: object) -> TemplateField:
    description = f"the field {name!r}"
    field = require_object(value, description)
    _require_known_keys(field, _FIELD_KEYS, description)
    return TemplateField(
        _parse_delimiters(field, "open", description),
        _parse_delimiters(field, "close", description),
        str(field.get("content", "text")),
        require_object(field.get("content_args", {}), f"content_args in {description}"),
        field.get("transform"),
        bool(field.get("transform_each")),
    )


def _parse_delimiters(owner: Mapping[str, Any], key: str, description: str) -> list[str]:
    literal, expression = owner.get(key), owner.get(f"{key}_pattern")
    if expression is not None:
        if literal is not None or not isinstance(expression, str):
            raise DialectInferenceError(f"{description} must have either {key}, or {key}_pattern as a string")
        return expand_regex(expression)
    literals = [] if literal is None else [literal] if isinstance(literal, str) else literal
    if not isinstance(literals, list | tuple) or not all(isinstance(each, str) for each in literals):
        raise DialectInferenceError(f"{description} has a {key} that is neither a string nor a list of strings")
    return list(literals)


def _require_known_keys(owner: Mapping[str, Any], known: set[str], description: str) -> None:
    """Reject unknown keys, since one might change the meaning of the others."""
    if unknown := [key for key in owner if key not in known]:
        raise DialectInferenceError(f"{description} has the unknown key {unknown[0]!r}")
