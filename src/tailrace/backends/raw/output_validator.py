"""Validates constrained output before the client receives the finish event.

A grammar may not enforce every schema keyword, an engine may silently ignore a grammar, and a stop string may truncate
the output. In each case, invalid output ends with an error. Output with the finish reason `length` is not validated.
"""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tailrace.errors import GrammarTooComplexError, InvalidOutputError
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Finish, Text
from tailrace.structured_output.validation import SchemaValidator


@dataclass(frozen=True, slots=True)
class OutputContract:
    """The guarantees on a response's content and tool calls."""

    content_schema: Mapping[str, Any] | None = None  # the content's schema, unless there are tool calls
    tool_schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # argument schemas, by tool name
    must_call: bool = False


class OutputValidator:
    def __init__(self, contract: OutputContract) -> None:
        self._contract = contract
        self._content: list[str] = []
        self._calls: dict[int, tuple[str, list[str]]] = {}

    async def validate_events(self, events: list[Event], stop_string: str | None) -> None:
        """Validate `events`. Raises `InvalidOutputError`, so call it before they are sent."""
        contract = self._contract
        for event in events:
            if isinstance(event, Text) and contract.content_schema is not None:
                self._content.append(event.text)
            elif isinstance(event, CallStart):
                self._calls[event.index] = event.name, []
            elif isinstance(event, CallArguments):
                self._calls[event.index][1].append(event.text)
            elif isinstance(event, CallEnd) and event.status != "cut":
                name, fragments = self._calls[event.index]
                if name in contract.tool_schemas:
                    await _validate_json(f"the call to {name}", "".join(fragments), contract.tool_schemas[name])
            elif isinstance(event, Finish) and event.reason == "stop":
                if contract.must_call:
                    raise InvalidOutputError("the reply has no call, but tool_choice requires one")
                if contract.content_schema is not None:
                    subject = "the answer" if stop_string is None else "the answer, which a stop string ended,"
                    await _validate_json(subject, "".join(self._content), contract.content_schema)


async def _validate_json(subject: str, text: str, schema: Mapping[str, Any]) -> None:
    if validation_error := await asyncio.to_thread(_get_validation_error, text, schema):
        raise InvalidOutputError(f"{subject} {validation_error}")


def _get_validation_error(text: str, schema: Mapping[str, Any]) -> str:
    """Return why `text` is invalid under `schema`, or an empty string. Errors are logged, so no output is quoted."""
    try:
        value = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return "is not JSON"
    try:
        keyword = SchemaValidator(schema).find_violated_keyword(value, schema)
    except GrammarTooComplexError as error:
        return f"could not be validated against its schema: {error}"
    return "" if keyword is None else f"does not match its schema at #/{keyword}"
