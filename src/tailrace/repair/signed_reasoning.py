"""Carries the fields of a chat upstream's response that events cannot represent to the writer of any API.

Some providers reject the next turn, or reason less well, unless fields such as `reasoning_details` are sent back
unchanged. Messages and Responses lack those fields, but each has an opaque string that clients send back. So the fields
are encoded, not encrypted, into that string. Each encoded payload includes all fields received so far, so only the last
payload of a turn is decoded.
"""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field

from tailrace.repair.aggregation import Json, aggregate_chunks, filter_objects

_PAYLOAD_PREFIX = "tailrace-sealed:"
_SIGNED_FIELDS = ("reasoning_details", "thinking_blocks", "reasoning_opaque", "thought_signature", "extra_content")
_STANDARD_CALL_FIELDS = ("index", "id", "type", "function", "custom")


@dataclass(slots=True)
class SignedFieldsEncoder:
    """Accumulates the signed fields of one response, and encodes them as a payload."""

    _signed_chunks: list[Json] = field(default_factory=list)
    _last_payload: str = ""

    def record_signed_fields(self, delta: Json) -> None:
        signed = {name: delta[name] for name in _SIGNED_FIELDS if delta.get(name)}
        if call_deltas := [
            call_delta
            for call_delta in delta.get("tool_calls") or ()
            if "id" in call_delta or _get_extra_fields(call_delta)
        ]:
            signed["tool_calls"] = call_deltas
        if signed:
            self._signed_chunks.append({"choices": [{"index": 0, "delta": signed}]})

    def encode_signed_fields(self) -> str:
        """Return the encoded payload, or an empty string if it has not changed since the previous call."""
        message = aggregate_chunks(self._signed_chunks)["choices"][0]["message"] if self._signed_chunks else {}
        message_fields = {name: message[name] for name in _SIGNED_FIELDS if name in message}
        call_fields = {
            call["id"]: _get_extra_fields(call)
            for call in filter_objects(message.get("tool_calls"))
            if _get_extra_fields(call)
        }
        payload = (
            _PAYLOAD_PREFIX + b64encode(json.dumps([message_fields, call_fields]).encode()).decode()
            if message_fields or call_fields
            else ""
        )
        is_new, self._last_payload = payload != self._last_payload, payload
        return payload if is_new else ""


def split_signed_payload(text: str | None) -> tuple[str, str]:
    """Split a client's `text` into the prefix and the encoded payload. Either may be empty."""
    before, separator, rest = (text or "").partition(_PAYLOAD_PREFIX)
    return before, separator + rest


def decode_signed_fields(payload: str) -> tuple[Json, dict[str, Json]]:
    """Return the message fields and the fields of each call by id. Both are empty for an unrecognized `payload`."""
    try:
        match json.loads(b64decode(payload.removeprefix(_PAYLOAD_PREFIX), validate=True)) if payload else None:
            case [dict(message_fields), dict(call_fields)]:
                return message_fields, {id: extras for id, extras in call_fields.items() if isinstance(extras, dict)}
    except (ValueError, RecursionError):
        pass
    return {}, {}


def _get_extra_fields(call: Json) -> Json:
    return {name: value for name, value in call.items() if value and name not in _STANDARD_CALL_FIELDS}
