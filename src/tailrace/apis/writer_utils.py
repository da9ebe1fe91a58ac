"""Helpers shared by all writers: ids, notices and encoded reasoning. They depend only on the standard library."""

import json
from base64 import b64decode, b64encode
from typing import Any

from tailrace.dialects.writer import generate_call_id as generate_call_id
from tailrace.dialects.writer import generate_random_id as generate_random_id
from tailrace.parsing.reply import build_notices_field as build_notices_field

type JsonObject = dict[str, Any]
_REASONING_PREFIX = b"tailrace:"


def is_strict_json(arguments: str) -> bool:
    """Return whether `arguments` survives decoding and strict re-encoding. `1e999` and lone surrogates do not."""
    try:
        json.dumps(json.loads(arguments), ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return False
    return True


def encode_reasoning(text: str) -> str:
    """Base64-encode reasoning for an opaque field that clients resend, since templates may need it. Not encrypted."""
    return b64encode(_REASONING_PREFIX + text.encode(errors="replace")).decode()


def decode_reasoning(encoded: str) -> str:
    """Decode the result of `encode_reasoning`. Returns "" for a value from another server."""
    try:
        decoded = b64decode(encoded, validate=True)
        return decoded.removeprefix(_REASONING_PREFIX).decode() if decoded.startswith(_REASONING_PREFIX) else ""
    except ValueError:
        return ""
