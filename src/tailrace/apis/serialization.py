"""JSON decoding and encoding, and server-sent event (SSE) framing, shared by all APIs."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from tailrace.apis.request_limits import MAX_VALUES, has_too_many_values
from tailrace.errors import ReplyError, RequestError

SSE_CONTENT_TYPE = "text/event-stream; charset=utf-8"
KEEP_ALIVE = b": keep-alive\n\n"  # an SSE comment, since a ping event breaks OpenAI's JavaScript SDKs

_ERROR_LOCATION = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`$")
_TOO_LONG_ERROR = re.compile(r"Expected `(array|object|str)` of length <= (\d+)")
_MISSING_FIELD_ERROR = re.compile(r"Object missing required field `(.*)`")


def decode_json[DecodedT](body: bytes, target_type: type[DecodedT]) -> DecodedT:
    """Decode and validate, or raise a `RequestError` that names the field."""
    if not (encoding := json.detect_encoding(body)).startswith("utf-8"):
        raise RequestError(f"not valid JSON: it must be in UTF-8, and seems to be in {encoding.upper()}")
    if has_too_many_values(body):
        raise _build_value_limit_error(body, target_type)
    try:
        try:
            return msgspec.json.decode(body, type=target_type)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return msgspec.json.decode(_replace_lone_surrogates(body), type=target_type)
    except msgspec.ValidationError as error:
        raise _build_field_error(str(error)) from error
    except ValueError as error:
        raise RequestError(f"not valid JSON: {error}") from error
    except RecursionError as error:
        raise RequestError("the JSON is nested too deeply") from error


def convert_value[DecodedT](value: Any, target_type: type[DecodedT], path: str) -> DecodedT:
    """Validate and convert an already decoded part of a request. `path` is its location, for error messages."""
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        raise _build_field_error(str(error), parent_path=path) from error


def decode_unknown_fields(body: bytes, target_type: type[msgspec.Struct]) -> dict[str, Any]:
    """Return the fields of an already validated `body` that the struct does not declare. Only those are decoded."""
    try:
        raw_fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except msgspec.DecodeError:
        raw_fields = msgspec.json.decode(_replace_lone_surrogates(body), type=dict[str, msgspec.Raw])
    unknown_fields = {}
    for name in raw_fields.keys() - target_type.__struct_fields__:
        with suppress(ValueError):  # e.g. an out-of-range number, which should not fail the request
            unknown_fields[name] = msgspec.json.decode(raw_fields[name])
    return unknown_fields


def _build_value_limit_error(body: bytes, target_type: type) -> RequestError:
    """Build the `MAX_VALUES` error, naming a field that alone exceeds the limit. Fields are sliced, not decoded."""
    problem = f"more than the limit of {MAX_VALUES:,} JSON values"
    names = getattr(target_type, "__struct_fields__", ())
    fields = msgspec.defstruct("Fields", [(name, msgspec.Raw, msgspec.Raw()) for name in names])
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        for name, text in msgspec.structs.asdict(msgspec.json.decode(body, type=fields)).items():
            if has_too_many_values(bytes(text)):
                return RequestError(f"{name}: it contains {problem}", param=name)
    return RequestError(f"the request contains {problem}")


def _replace_lone_surrogates(body: bytes) -> str:
    """Replace lone surrogates. JavaScript clients can split a pair when truncating tool output, and resend it."""
    text = json.dumps(json.loads(body), ensure_ascii=False)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _build_field_error(error_message: str, parent_path: str = "") -> RequestError:
    location = _ERROR_LOCATION.search(error_message)
    problem, path = (error_message[: location.start()], location[1]) if location else (error_message, "")
    path = f"{parent_path}.{path}".strip(".")
    if missing := _MISSING_FIELD_ERROR.fullmatch(problem):
        problem, path = "this field is required", f"{path}.{missing[1]}".lstrip(".")
    if too_long := _TOO_LONG_ERROR.fullmatch(problem):
        problem = (
            f"it has more than the limit of {int(too_long[2]):,} {'characters' if too_long[1] == 'str' else 'entries'}"
        )
    return RequestError(f"{path}: {problem}" if path else problem, param=path or None)


def encode_json(value: Any, *, ensure_ascii: bool = True) -> bytes:
    """Encode as ASCII JSON, since some clients split lines at U+2028 and U+0085, which JSON strings may contain.

    `ensure_ascii=False` allows UTF-8, which is several times faster for a large value with non-ASCII text.
    """
    try:
        encoded = msgspec.json.encode(value)
        if not ensure_ascii or encoded.isascii():
            return encoded
    except UnicodeEncodeError:  # a lone surrogate, which must be escaped
        pass
    return json.dumps(value, separators=(",", ":")).encode()


def encode_data_event(value: Any) -> bytes:
    return b"data: %b\n\n" % encode_json(value)


def encode_named_events(events: Iterable[Mapping[str, Any]]) -> bytes:
    """Encode each event as SSE, with an `event:` line equal to its `type`."""
    return b"".join([b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode_json(event)) for event in events])


def encode_openai_error(error: ReplyError) -> bytes:
    error_type = "invalid_request_error" if error.status < 500 else "server_error"
    return encode_json({"error": {"message": str(error), "type": error_type, "param": error.param, "code": error.code}})


def encode_openai_error_event(error: ReplyError) -> bytes:
    return b"data: %b\n\n" % encode_openai_error(error)
