"""Coerces raw text values to the JSON types that the tool's schema declares."""

import json
import re
from json.encoder import encode_basestring

from tailrace.parsing.literal_parser import convert_literal_to_json, parse_standalone_literal
from tailrace.parsing.patterns import WHITESPACE
from tailrace.parsing.scanner import ParseCoroutine, Scanner, Sink, discard_text
from tailrace.parsing.schema import ALL_JSON_TYPES, Schema
from tailrace.parsing.string_parser import escape_json

_ONLY_STRING = frozenset({"string"})
_DECIMAL = re.compile(r"(-?)([0-9]+)(?:\.([0-9]+))?(?:[eE]([+-]?[0-9]{1,2}))?")
_QUOTES = ('"', "'")
_JSON_TYPE_BY_FIRST_CHAR = {"{": "object", '"': "string", "'": "string"} | {
    char: json_type
    for chars, json_type in (("[(", "array"), ("tTfF", "boolean"), ("nN", "null"), ("+-.0123456789", "number"))
    for char in chars
}


class ValueCoercer:
    """Buffers a raw value until every non-string type is excluded, and then streams it as a JSON string."""

    __slots__ = ("_buffer", "_is_declared", "_json_types", "_literal_scanner", "_schema", "_write", "is_string")

    def __init__(self, write: Sink, schema: Schema | None, string_flag: bool | None = None) -> None:
        json_types = schema.json_types if schema else ALL_JSON_TYPES
        self._json_types = _ONLY_STRING if string_flag and "string" in json_types else json_types
        self._is_declared = schema is not None or string_flag is not None
        self._schema = schema
        self._write = write
        self._buffer: list[str] | None = []
        self._literal_scanner = None
        self.is_string = False  # if True, the value is streaming
        if self._json_types == _ONLY_STRING and not (schema and schema.enum_strings):
            self._switch_to_string()
        elif "string" in json_types:
            self._literal_scanner = Scanner(self._exclude_non_string_types)

    def write_text(self, text: str) -> None:
        if self._buffer is None:
            self._write(escape_json(text))
            return
        self._buffer.append(text)
        if self._literal_scanner:
            self._literal_scanner.feed_chunk(text)

    def finish_value(self) -> bool:
        """Write the rest of the value. Return False if it does not match its type, and so was left as a string."""
        literal = None if self._buffer is None else self._coerce_literal("".join(self._buffer))
        if literal and not (self._literal_scanner and self._is_valid_only_as_string(literal)):
            self._write(literal)
            return True
        self._switch_to_string()
        self._write('"')
        return "string" in self._json_types

    @property
    def buffered_text(self) -> str:
        return "".join(self._buffer or ())

    def _switch_to_string(self) -> None:
        if self._buffer is not None:
            self._write('"' + escape_json("".join(self._buffer)))
            self._buffer, self.is_string = None, True

    def _exclude_non_string_types(self, scanner: Scanner) -> ParseCoroutine[None]:
        _, char = yield from scanner.consume_whitespace()
        may_be_enum_value = char in _QUOTES and self._schema is not None and bool(self._schema.enum_strings)
        if may_be_enum_value or self._is_type_allowed(_JSON_TYPE_BY_FIRST_CHAR.get(char)):
            yield from parse_standalone_literal(
                scanner, discard_text
            )  # returns only on a syntax error: this scanner is never finished
        self._switch_to_string()

    def _is_valid_only_as_string(self, literal: str) -> bool:
        schema = self._schema
        return (
            schema is not None
            and schema.rejects_value(json.loads(literal))
            and not schema.rejects_value(self.buffered_text)
        )

    def _is_type_allowed(self, json_type: str | None) -> bool:
        if json_type == "string":  # if the schema declares a string, quotes are data
            return self._json_types == ALL_JSON_TYPES
        return json_type in self._json_types or (json_type == "number" and "integer" in self._json_types)

    def _coerce_literal(self, text: str) -> str | None:
        text = text.strip(WHITESPACE)
        enum_strings = self._schema.enum_strings if self._literal_scanner and self._schema else ()
        if text in enum_strings:
            return None
        if text[1:-1] in enum_strings and text[:1] in _QUOTES and text[-1] == text[0]:
            return encode_basestring(text[1:-1])
        json_type = _JSON_TYPE_BY_FIRST_CHAR.get(text[:1])
        literal = convert_literal_to_json(text, repair=self._is_declared) if self._is_type_allowed(json_type) else None
        if literal and json_type == "number" and "number" not in self._json_types:
            return _convert_to_integer(literal)
        return literal


def is_coercible(text: str, schema: Schema | None) -> bool:
    """Return whether the raw value `text` can be coerced to a type that `schema` allows."""
    value = ValueCoercer(discard_text, schema)
    value.write_text(text)
    return value.finish_value()


def _convert_to_integer(number: str) -> str | None:
    """Return the digits of an integral `number` such as `3.0` or `1.5e1`, or None. `float` would lose precision."""
    match = _DECIMAL.fullmatch(number)
    if not match:
        return None
    digits, point = match[2] + (match[3] or ""), max(0, len(match[2]) + int(match[4] or 0))
    if digits[point:].strip("0"):
        return None
    return match[1] + (digits[:point].ljust(point, "0").lstrip("0") or "0")
