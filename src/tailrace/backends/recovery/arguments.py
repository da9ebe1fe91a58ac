"""Validates a call's arguments against its tool's schema, and converts values of the wrong JSON type.

A value has at most one lossless conversion. A string may hold the JSON text of another type, and a number has its
spelling. The conversions are kept only if all the arguments then validate:

    {"limit": "80", "items": "[1.50]", "zip": 10115}    ->    {"limit": 80, "items": [1.50], "zip": "10115"}

The general validator costs as much CPU time as a short request, and needs a thread. So `is_plainly_valid` first accepts
the arguments that satisfy a schema of common keywords, which is nearly every call.
"""

import asyncio
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from jsonschema import ValidationError

from tailrace.errors import GrammarTooComplexError
from tailrace.parsing.schema import get_declared_types
from tailrace.structured_output.validation import SchemaValidator

_MAX_CONVERSION_ROUNDS = 4  # a decoded string may hold further values of the wrong type
_MAX_ERRORS = 64  # per round
_MAX_REPORTED_ERRORS = 5
_MAX_QUOTED_LENGTH = 300  # characters of a schema keyword's value in an error
_MAX_PLAIN_CHECKS = 2000  # subschemas, which bounds the time spent on the event loop

_TYPE_NAMES: Mapping[type, tuple[str, ...]] = {
    str: ("string",),
    int: ("integer", "number"),
    float: ("number",),
    bool: ("boolean",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
_ANNOTATIONS = frozenset({"description", "title", "default", "examples", "$schema", "$defs", "deprecated"})
_BOUNDS: Mapping[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    **dict.fromkeys(("minLength", "minItems"), lambda value, bound: len(value) >= bound),
    **dict.fromkeys(("maxLength", "maxItems"), lambda value, bound: len(value) <= bound),
}

type _Path = tuple[str | int, ...]


class ArgumentCheck(NamedTuple):
    arguments: str  # as written, unless values were converted
    error: str = ""  # for the model; empty if `arguments` is valid


async def check_arguments(arguments: str, schema: Mapping[str, Any]) -> ArgumentCheck:
    """Validate the JSON text `arguments`. Arguments that are too costly to validate count as valid."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        if is_plainly_valid(msgspec.json.decode(arguments), schema, iter(range(_MAX_PLAIN_CHECKS))):
            return ArgumentCheck(arguments)
    try:
        return await asyncio.to_thread(_validate_and_convert, arguments, schema)
    except (GrammarTooComplexError, ValueError, RecursionError):
        return ArgumentCheck(arguments)


def is_plainly_valid(value: Any, schema: Any, budget: Iterator[int]) -> bool:
    """Return True only if `value` is valid. False, or an exception, leaves the decision to the general validator."""
    if next(budget, None) is None:
        return False
    for keyword, expected in schema.items():
        if keyword in _ANNOTATIONS:
            continue
        if keyword == "type":
            names = _TYPE_NAMES[type(value)]
            is_valid = expected in names or (type(expected) is list and names[0] in expected)
        elif keyword == "properties":
            is_valid = all(is_plainly_valid(value[key], expected[key], budget) for key in value if key in expected)
        elif keyword == "required":
            is_valid = value.keys() >= set(expected)
        elif keyword == "additionalProperties":
            is_valid = (
                expected is True or value.keys() <= schema["properties"].keys() if "properties" in schema else False
            )
        elif keyword == "items":
            is_valid = type(value) is list and all(is_plainly_valid(item, expected, budget) for item in value)
        elif keyword == "enum":
            is_valid = type(value) is str and type(expected) is list and value in expected
        elif keyword == "anyOf":
            is_valid = any(is_plainly_valid(value, branch, budget) for branch in expected)
        else:
            is_valid = keyword in _BOUNDS and _BOUNDS[keyword](value, expected)
        if not is_valid:
            return False
    return True


def _validate_and_convert(arguments: str, schema: Mapping[str, Any]) -> ArgumentCheck:
    validator = SchemaValidator(schema)
    converted = arguments
    errors = validator.find_errors(json.loads(arguments), schema, _MAX_ERRORS)
    for _ in range(_MAX_CONVERSION_ROUNDS):
        if not (paths := set(_find_convertible_paths(errors))):
            break
        previous, converted = converted, _convert_values(converted.encode(), paths).decode()
        if converted == previous:
            break
        errors = validator.find_errors(json.loads(converted), schema, _MAX_ERRORS)
    if not errors:
        return ArgumentCheck(converted)
    descriptions = dict.fromkeys(description for error in errors for description in _describe_error(error))
    return ArgumentCheck(arguments, " ".join(list(descriptions)[:_MAX_REPORTED_ERRORS]))


def _find_convertible_paths(errors: Iterable[ValidationError]) -> Iterator[_Path]:
    for error in errors:
        if branch_errors := _get_matching_branch(error):
            yield from _find_convertible_paths(branch_errors)
        elif error.validator in ("type", "enum", "const", "anyOf", "oneOf") and error.absolute_path:
            yield tuple(error.absolute_path)


def _get_matching_branch(error: ValidationError) -> list[ValidationError]:
    """Return the errors of the only branch of a union that has the value's type, or else an empty list."""
    errors_by_branch: dict[object, list[ValidationError]] = {}
    for branch_error in error.context or ():
        errors_by_branch.setdefault(branch_error.relative_schema_path[0], []).append(branch_error)
    matching = [
        errors
        for errors in errors_by_branch.values()
        if not any(each.validator in ("type", "enum", "const") and not each.relative_path for each in errors)
    ]
    return matching[0] if len(matching) == 1 else []


def _convert_values(text: bytes, paths: Iterable[_Path]) -> bytes:
    """Convert the values at `paths` in the JSON `text`. Every other value keeps its spelling."""
    paths_by_key: dict[str | int, list[_Path]] = {}
    for path in paths:
        if path:
            paths_by_key.setdefault(path[0], []).append(path[1:])
    if not paths_by_key:
        return _convert_value(text)

    def convert_member(key: str | int, member: msgspec.Raw) -> bytes:
        return _convert_values(bytes(member), paths_by_key[key]) if key in paths_by_key else bytes(member)

    if text.lstrip().startswith(b"["):
        items = msgspec.json.decode(text, type=list[msgspec.Raw])
        return b"[%b]" % b", ".join(convert_member(index, item) for index, item in enumerate(items))
    members = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    return b"{%b}" % b", ".join(
        b"%b: %b" % (msgspec.json.encode(key), convert_member(key, member)) for key, member in members.items()
    )


def _convert_value(text: bytes) -> bytes:
    value = json.loads(text)
    if type(value) in (int, float):
        return b'"%b"' % text
    with suppress(ValueError):
        if isinstance(value, str) and not isinstance(msgspec.json.decode(value), str):
            return value.strip().encode()
    return text


def _describe_error(error: ValidationError) -> Iterator[str]:
    """Yield sentences that name the parameter, and say what it must be."""
    path, expected = list(error.absolute_path), error.validator_value
    subject = f"The parameter {_format_path(path)}" if path else "The arguments"
    if branch_errors := _get_matching_branch(error):
        for branch_error in branch_errors:
            yield from _describe_error(branch_error)
    elif error.validator == "required" and isinstance(expected, list) and isinstance(error.instance, dict):
        missing_keys = (key for key in expected if key not in error.instance)
        yield from (f"The required parameter {_format_path([*path, key])} is missing." for key in missing_keys)
    elif error.validator == "type" and isinstance(error.schema, Mapping):
        yield f"{subject} must be of type {' or '.join(sorted(get_declared_types(error.schema)))}."
    elif error.validator == "enum":
        yield f"{subject} must be one of {_quote_json(expected)}."
    elif error.validator in (None, "additionalProperties"):
        yield f"{subject} is not allowed."
    else:
        yield f"{subject} must satisfy {_quote_json({error.validator: expected})}."


def _format_path(path: Sequence[object]) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def _quote_json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}..."
