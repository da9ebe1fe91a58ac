"""The interface for routes that are proxied unchanged to a model's server, such as embeddings."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import msgspec

from tailrace.errors import RequestError

type RawFields = Mapping[str, Any]  # a request's top-level fields, each as raw JSON


@dataclass(frozen=True, slots=True)
class PassThroughResponse:
    content_type: str
    chunks: AsyncIterator[bytes]


class PassThrough(Protocol):
    def should_proxy(self, route: str, fields: RawFields) -> bool:
        """Return whether this request should be proxied."""

    def proxy_request(
        self, route: str, name: str, fields: RawFields
    ) -> AbstractAsyncContextManager[PassThroughResponse]:
        """Proxy the request. `name` is the served model's name, or the requested adapter's.

        Entering raises `ReplyError`, with the server's status, if it rejects the request. Exiting cancels the request.
        """


@runtime_checkable
class PropertiesProvider(Protocol):
    async def fetch_properties(self) -> bytes | None:
        """Return the body of llama-server's `GET /props`, or None if there is no such route. Raises `ReplyError`."""


@runtime_checkable
class HasPassThrough(Protocol):
    """A backend or engine whose server has non-chat routes. It is responsible for closing its `pass_through`."""

    @property
    def pass_through(self) -> PassThrough | None: ...


def decode_fields[DecodedT](fields: RawFields, target_type: type[DecodedT]) -> DecodedT:
    """Decode `fields`, treating null as absent. Raises a `RequestError` that names the invalid field."""
    text = msgspec.json.encode({name: value for name, value in fields.items() if bytes(value) != b"null"})
    try:
        return msgspec.json.decode(text, type=target_type)
    except msgspec.DecodeError as error:
        field_name = re.search(r"(?:at `\$\.|required field `)(\w+)", str(error))
        raise RequestError(str(error), param=field_name[1] if field_name else None) from error


def remove_model_field(fields: RawFields) -> dict[str, Any]:
    """Remove `model` in any letter case. Ollama ignores key case, so `Model` could select an unlisted model."""
    return {key: value for key, value in fields.items() if key.casefold() != "model"}
