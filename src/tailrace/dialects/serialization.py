"""Serializes a dialect as Python source or as JSON, and deserializes the JSON."""

from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any, get_args

from tailrace.dialects.registry import BUILT_IN, get_dialect
from tailrace.parsing.dialect import Body, Dialect, Frame, Span
from tailrace.parsing.parser import DialectParser

_BLOCK_TYPES = {block.__name__: block for block in (Dialect, Frame, Span, *get_args(Body))}
_MAX_LINE_WIDTH = 100
_INDENT = "    "


def format_as_python(dialect: Dialect) -> str:
    blocks: set[str] = set()
    value = _format_source(dialect, "", blocks)
    return f"from tailrace import {', '.join(sorted(blocks))}\n\ndialect = {value}\n"


def serialize_dialect(dialect: Dialect) -> str | dict[str, Any]:
    """Return the name of a built-in dialect, or the full JSON structure of any other, such as a learned one."""
    serialized: dict[str, Any] = _serialize_value(dialect)
    return dialect.name if BUILT_IN.get(dialect.name) == dialect else serialized


def deserialize_dialect(value: str | dict[str, Any]) -> Dialect:
    """Reverse `serialize_dialect`. Raises `ValueError`."""
    if isinstance(value, str):
        return get_dialect(value)
    try:
        dialect: Dialect = _deserialize_value(value)
        DialectParser(dialect, [{"name": "any"}])  # raises if a marker is not a string
    except (TypeError, AttributeError, LookupError, RecursionError) as error:
        raise ValueError(f"the dialect's blocks cannot be read: {error!r}") from error
    return dialect


def _serialize_value(value: object) -> Any:
    if isinstance(value, tuple):
        return [_serialize_value(item) for item in value]
    if not is_dataclass(value):
        return value
    return {"block": type(value).__name__} | {
        field.name: _serialize_value(field_value) for field, field_value in _get_non_default_fields(value)
    }


def _deserialize_value(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_deserialize_value(item) for item in value)
    if not isinstance(value, dict):
        return value
    return _BLOCK_TYPES[value["block"]](
        **{name: _deserialize_value(field_value) for name, field_value in value.items() if name != "block"}
    )


def _get_non_default_fields(block: Any) -> list[tuple[Field[Any], object]]:
    """Return the fields of `block` that differ from their defaults, with their values."""
    return [
        (field, field_value) for field in fields(block) if (field_value := getattr(block, field.name)) != field.default
    ]


def _format_source(value: object, indent: str, blocks: set[str]) -> str:
    inner = indent + _INDENT
    if isinstance(value, tuple):
        items = [_format_source(item, inner, blocks) for item in value]
        return _format_bracketed("(", items, ",)" if len(items) == 1 else ")", indent)
    if not is_dataclass(value):
        return repr(value)  # `repr` prevents code injection from a template's text
    blocks.add(type(value).__name__)
    arguments = [
        ("" if field.default is MISSING else f"{field.name}=") + _format_source(field_value, inner, blocks)
        for field, field_value in _get_non_default_fields(value)
    ]
    return _format_bracketed(type(value).__name__ + "(", arguments, ")", indent)


def _format_bracketed(opening: str, items: list[str], closing: str, indent: str) -> str:
    line = opening + ", ".join(items) + closing
    if "\n" not in line and len(indent + line) <= _MAX_LINE_WIDTH:
        return line
    return opening + "".join(f"\n{indent}{_INDENT}{item}," for item in items) + f"\n{indent}{closing[-1]}"
