"""Serializes a reply as a model of the dialect would generate it."""

import json
import secrets
import string
from collections.abc import Iterator, Mapping, Sequence
from functools import singledispatch
from typing import Any

from tailrace.parsing.dialect import Dialect, Envelope, Frame, Gemma, Json, NestedTags, Python, Span, Tags
from tailrace.parsing.markers import SLOT, Marker, get_canonical_marker
from tailrace.parsing.reply import Call
from tailrace.parsing.schema import get_json_type

_ALPHABET = string.ascii_letters + string.digits


def generate_random_id(length: int) -> str:
    return "".join(secrets.choice(_ALPHABET) for _ in range(length))


class IssuedId(str):
    """A call id that a backend issued and will recognize. Unlike a model-generated id, it is sent unchanged."""

    __slots__ = ()


def generate_call_id(dialect: Dialect, name: str, calls_before: int, issued: str | None = None) -> str:
    """Generate a call id in the format that the model's template accepts on the next turn."""
    if isinstance(issued, IssuedId):
        return str(issued)
    return dialect.call_id.format(id=generate_random_id(9), name=name, n=calls_before)


def write_reply(dialect: Dialect, *, reasoning: str = "", content: str = "", calls: Sequence[Call] = ()) -> str:
    """Serialize a complete reply, without its end token."""
    if reasoning and not dialect.reasoning:
        raise ValueError(f"the dialect {dialect.name} has no reasoning")
    parts = [_wrap_in_span(dialect.reasoning[0], reasoning)] if reasoning else []
    answer = [_wrap_in_span(dialect.answer, content)] if content else []
    written_calls = [write_calls(dialect, calls)] if calls else []
    is_markerless = bool(calls) and _has_no_marker(dialect.calls[0])
    parts += written_calls + answer if is_markerless else answer + written_calls  # a markerless call must come first
    return get_canonical_marker(dialect.message_start).join(parts)


def write_calls(dialect: Dialect, calls: Sequence[Call]) -> str:
    """Serialize complete calls in the dialect's first frame."""
    if not dialect.calls:
        raise ValueError(f"the dialect {dialect.name} has no calls")
    frame = dialect.calls[0]
    texts = [_write_call(frame, call, index) for index, call in enumerate(calls)]
    if frame.layout == "each":
        wrapped = (_wrap_in_span(frame.wrapper, text, name=call.name) for call, text in zip(calls, texts, strict=True))
        return (frame.separator + get_canonical_marker(dialect.message_start)).join(wrapped)
    joined = frame.separator.join(texts)
    return _wrap_in_span(frame.wrapper, f"[{joined}]" if frame.layout == "list" else joined)


def _has_no_marker(frame: Frame) -> bool:
    return frame.wrapper is None and get_canonical_marker(frame.head) in ("", "{name}")


def _write_call(frame: Frame, call: Call, index: int) -> str:
    header = _fill_slots(frame.head, name=call.name, n=str(index), id=f"call{index:05}")
    return header + write_body(frame.body, call.name, json.loads(call.arguments), index) + _fill_slots(frame.closer)


@singledispatch
def write_body(body: object, name: str, arguments: Mapping[str, Any], index: int) -> str:
    """Serialize the arguments of the call at `index`. Each body type registers an implementation below."""
    raise TypeError(f"no writer is registered for the body {body!r}")


@write_body.register
def _write_json_body(body: Json, name: str, arguments: Mapping[str, Any], index: int) -> str:
    return _dump_json(arguments)


@write_body.register
def _write_envelope_body(body: Envelope, name: str, arguments: Mapping[str, Any], index: int) -> str:
    fields = {body.name: name, body.arguments: arguments} if body.name else {name: arguments}
    serialize = repr if body.is_python else _dump_json
    return serialize({body.id: str(index), **fields} if body.id else fields)


@write_body.register
def _write_python_body(body: Python, name: str, arguments: Mapping[str, Any], index: int) -> str:
    return "(" + ", ".join(f"{key}={_write_python_value(value)}" for key, value in arguments.items()) + ")"


@write_body.register
def _write_gemma_body(body: Gemma, name: str, arguments: Mapping[str, Any], index: int) -> str:
    return _write_gemma_value(arguments, body.quote)


@write_body.register
def _write_tags_body(body: Tags, name: str, arguments: Mapping[str, Any], index: int) -> str:
    return "".join(_write_tag(body, key, value) for key, value in arguments.items())


@write_body.register
def _write_nested_body(body: NestedTags, name: str, arguments: Mapping[str, Any], index: int) -> str:
    return "".join(_write_nested_tags(body, arguments))


def _write_python_value(value: object) -> str:
    return repr(value) if value is None or isinstance(value, bool) else _dump_json(value)


def _write_gemma_value(value: object, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write_gemma_value(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_write_gemma_value(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _dump_json(value)


def _write_tag(tags: Tags, key: str, value: object) -> str:
    json_type = "number" if get_json_type(value) == "integer" else get_json_type(value)
    text = value if isinstance(value, str) else _dump_json(value)
    if tags.cdata and isinstance(value, str) and any(char in value for char in "<&\n"):
        text = _wrap_in_span(tags.cdata, text)
    start_tag = _fill_slots(tags.opener, key=key, type=json_type, string=_dump_json(json_type == "string"))
    return start_tag + tags.padding + text + tags.padding + _fill_slots(tags.closer)


def _write_nested_tags(tags: NestedTags, value: object) -> Iterator[str]:
    if not isinstance(value, Mapping | list):
        yield value if isinstance(value, str) else _dump_json(value)
        return
    for key, item in value.items() if isinstance(value, Mapping) else ((tags.item, item) for item in value):
        yield _fill_slots(tags.opener, key=key)
        yield from _write_nested_tags(tags, item)
        yield _fill_slots(tags.closer, key=key)


def _wrap_in_span(span: Span | None, text: str, **slots: str) -> str:
    return _fill_slots(span.opener, **slots) + text + _fill_slots(span.closer) if span else text


def _fill_slots(marker: Marker, **slots: str) -> str:
    return SLOT.sub(lambda slot: slots.get(slot[1], ""), get_canonical_marker(marker))


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
