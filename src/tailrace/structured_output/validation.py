"""Validates a value with the jsonschema library, hardened for untrusted schemas.

By default, that library runs patterns with no timeout, fetches remote references, and raises on a malformed keyword.
Here a pattern has a deadline, only local references are resolved, and a malformed keyword is ignored. Validation can
block for up to `MAX_SECONDS`, so it must run off the event loop.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from functools import cache, partial
from itertools import islice
from time import thread_time
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators

from tailrace.errors import GrammarTooComplexError
from tailrace.parsing.schema import get_declared_types, resolve_ref
from tailrace.structured_output.regex_ast import PatternError, translate_to_python
from tailrace.structured_output.schema_keywords import BOUND_KEYWORDS, SchemaNode
from tailrace.structured_output.string_formats import FORMAT_PATTERNS

MAX_SECONDS = 2  # of CPU time, for one value
_STANDARD_VALIDATORS: Mapping[str, Any] = {
    "dependencies": Draft7Validator.VALIDATORS["dependencies"],
    **Draft202012Validator.VALIDATORS,
}
_IGNORED_KEYWORDS = (
    "$dynamicRef",
    "unevaluatedItems",
    "unevaluatedProperties",
)  # the library resolves references for these
_KEYWORD_VALUE_TYPES: Mapping[str, tuple[type, ...]] = {
    **dict.fromkeys(BOUND_KEYWORDS, (int, float)),
    **dict.fromkeys(("required", "enum", "allOf", "anyOf", "oneOf", "prefixItems"), (list,)),
}
_Errors = Iterable[ValidationError]


class SchemaValidator:
    """Validates against one root schema and its subschemas. It is not thread-safe."""

    def __init__(self, root: SchemaNode) -> None:
        self._root = root
        self._deadline = 0.0
        self._compile_cached = cache(_compile_pattern)
        overrides = {
            "$ref": self._validate_reference,
            "additionalProperties": self._validate_additional_properties,
            "format": self._validate_format,
            "items": _validate_items,
            "multipleOf": _validate_multiple_of,
            "pattern": self._validate_pattern,
            "patternProperties": self._validate_pattern_properties,
            "type": _validate_type,
        }
        checks = {
            key: check for key, check in {**_STANDARD_VALIDATORS, **overrides}.items() if key not in _IGNORED_KEYWORDS
        }
        guarded = {key: partial(self._run_guarded, key, check) for key, check in checks.items()}
        create: Any = validators.create
        validator_class = self._validator = create({}, guarded, id_of=lambda _: None)
        # The library's `evolve` would switch to its default validator wherever a schema has `$schema`.
        validator_class.evolve = lambda _, schema, **__: validator_class(schema)

    def find_violated_keyword(self, value: object, schema: object) -> str | None:
        """Return the schema path of a keyword that `value` violates, or None. Raises `GrammarTooComplexError`."""
        errors = self.find_errors(value, schema, 1)
        return "/".join(map(str, errors[0].schema_path)) if errors else None

    def find_errors(self, value: object, schema: object, max_count: int) -> list[ValidationError]:
        """Return the first `max_count` errors of `value`. Raises `GrammarTooComplexError`."""
        self._deadline = thread_time() + MAX_SECONDS
        try:
            return list(islice(self._validator(schema).iter_errors(value), max_count))
        except TimeoutError:
            raise GrammarTooComplexError(f"validation takes more than {MAX_SECONDS} seconds") from None
        except RecursionError:
            raise GrammarTooComplexError("the schema's $ref nesting exceeds the recursion limit") from None

    def _run_guarded(
        self,
        keyword: str,
        check: Callable[..., _Errors],
        validator: Any,
        keyword_value: object,
        value: object,
        schema: SchemaNode,
    ) -> Iterator[ValidationError]:
        if thread_time() > self._deadline:
            raise TimeoutError
        is_malformed = keyword in _KEYWORD_VALUE_TYPES and type(keyword_value) not in _KEYWORD_VALUE_TYPES[keyword]
        if is_malformed or (value is None and schema.get("nullable") is True):
            return
        with suppress(TypeError, AttributeError, ValueError, ArithmeticError):
            yield from check(validator, keyword_value, value, schema) or ()

    def _matches_pattern(self, pattern: str, text: str) -> bool:
        remaining_seconds = max(self._deadline - thread_time(), 0.001)
        return self._compile_cached(pattern).search(text, timeout=remaining_seconds, concurrent=True) is not None

    def _validate_reference(self, validator: Any, reference: object, value: object, _: SchemaNode) -> _Errors:
        if (target := resolve_ref(reference, self._root)) is not None:
            yield from validator.descend(value, target)

    def _validate_pattern(self, _: Any, pattern: str, value: object, __: SchemaNode) -> _Errors:
        if isinstance(value, str) and not self._matches_pattern(pattern, value):
            yield ValidationError("does not match the pattern")

    def _validate_format(self, validator: Any, name: str, value: object, schema: SchemaNode) -> _Errors:
        return (
            self._validate_pattern(validator, FORMAT_PATTERNS[name], value, schema) if name in FORMAT_PATTERNS else ()
        )

    def _validate_pattern_properties(
        self, validator: Any, schemas: SchemaNode, value: object, _: SchemaNode
    ) -> _Errors:
        for key, property_value in value.items() if isinstance(value, dict) else ():
            for pattern in filter(partial(self._matches_pattern, text=key), schemas):
                yield from validator.descend(property_value, schemas[pattern], path=key, schema_path=pattern)

    def _validate_additional_properties(
        self, validator: Any, additional_schema: object, value: object, schema: SchemaNode
    ) -> _Errors:
        declared, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for key, property_value in value.items() if isinstance(value, dict) else ():
            if key not in declared and not any(self._matches_pattern(pattern, key) for pattern in patterns):
                if additional_schema is False:  # the library omits the path for a boolean schema
                    yield ValidationError("is not allowed", path=[key])
                else:
                    yield from validator.descend(property_value, additional_schema, path=key)


def _compile_pattern(pattern: str) -> "regex.Pattern[str]":
    try:
        return regex.compile(translate_to_python(pattern), regex.ASCII, cache_pattern=False)
    except regex.error as error:
        raise PatternError(str(error)) from error


def _validate_type(validator: Any, _: object, value: object, schema: SchemaNode) -> _Errors:
    if (json_types := get_declared_types(schema)) and not any(
        validator.is_type(value, json_type) for json_type in json_types
    ):
        yield ValidationError("has the wrong type")


def _validate_items(validator: Any, items: object, value: object, schema: SchemaNode) -> _Errors:
    if isinstance(items, list):  # tuple syntax before draft 2020-12
        yield from validator.descend(value, {"prefixItems": items, "items": schema.get("additionalItems", True)})
    else:
        yield from _STANDARD_VALIDATORS["items"](validator, items, value, schema)


def _validate_multiple_of(validator: Any, step: object, value: object, _: SchemaNode) -> _Errors:
    """Check `multipleOf` in decimal arithmetic: in binary floating point, 0.07 is not a multiple of 0.01."""
    if type(step) in (int, float) and validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("is not a multiple")
