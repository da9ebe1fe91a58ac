"""The values that the store accepts and returns, and their serialization. Importing this does not import SQLAlchemy."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tailrace.errors import ReplyError, RequestError

type Item = dict[str, Any]

_ID_PATTERN = re.compile(r"[!-~]{1,128}")


class StoreError(ReplyError):
    """The database is unreachable, or a statement failed."""

    status = 503
    headers = (("retry-after", "1"),)

    def __init__(self) -> None:
        message = "the response store is unavailable: the server's log has the database's error"
        super().__init__(message, code="store_unavailable")


class StoreFullError(ReplyError):
    """The disk is full, or one history alone exceeds the size limit."""

    status = 507


class NotFoundError(RequestError):
    """An id is unknown, expired, deleted or another owner's. The cases are indistinguishable to the client."""

    status = 404

    def __init__(self, kind: str, entry_id: str, param: str | None = None) -> None:
        message = describe_missing_id(kind, entry_id)
        super().__init__(f"{param}: {message}" if param else message, param=param, code=f"{kind}_not_found")


@dataclass(frozen=True, slots=True)
class History:
    """The items that precede a request's input, and their origin."""

    items: Sequence[Item] = ()
    size_bytes: int = 0  # of the serialized items
    response_id: str | None = None  # the stored response whose output ends `items`
    conversation_id: str | None = None  # or the conversation that contains them
    conversation_position: int | None = None  # the position of its last item


@dataclass(frozen=True, slots=True)
class Turn:
    """A finished request."""

    history: History
    input_items: Sequence[Item]
    response: Item
    referenced_history_ids: Sequence[str] = ()  # the histories that contain the items of its `item_reference`s


def describe_missing_id(kind: str, entry_id: str) -> str:
    return f"the {kind} {entry_id[:128]!r} was not found: it expired, was deleted, or was not stored with this API key"


def is_valid_id(value: object) -> bool:
    """Return whether `value` can be a key. PostgreSQL rejects NUL in text, and long values in an index."""
    return isinstance(value, str) and _ID_PATTERN.fullmatch(value) is not None


def check_history_size(size_bytes: int, max_bytes: float) -> None:
    """Apply the request body limit to stored items, so that an id cannot expand to more than a client could send."""
    if size_bytes > max_bytes:
        message = f"input: the stored history is over the limit of {max_bytes / 2**20:g} MiB (--max-body-mib)"
        raise RequestError(message, param="input", code="context_length_exceeded")


def encode_value(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate, which only the standard library escapes
        return json.dumps(value).encode()


def decode_value(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # an escaped lone surrogate
        return json.loads(data)
