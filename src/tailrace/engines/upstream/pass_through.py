"""Proxies requests to an upstream server, or to the in-process llama.cpp server.

Only the JSON body is forwarded, so a client's API key never is. Closing the connection cancels the request.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

import msgspec

from tailrace.engines.pass_through import PassThroughResponse, RawFields, remove_model_field
from tailrace.engines.protocol import Capabilities
from tailrace.engines.upstream.async_client import TRANSPORT_ERRORS, AsyncClient, Timeouts
from tailrace.engines.upstream.errors import UpstreamError, UpstreamResponseError
from tailrace.engines.upstream.sync_client import UpstreamAddress
from tailrace.errors import ReplyError

_MAX_PROPERTIES_BYTES = 2**22
_UNSET_VALUES = (b"", b"null", b'""')
_BATCH_OVERFLOW_MESSAGE = "is too large to process"  # llama.cpp's error for a long embedding input, with status 500


class UpstreamPassThrough:
    """A proxy for one model. `fields` select the model on the upstream, and `loras` has the fields of each adapter.

    It proxies only `routes`. With None it proxies every route, and the upstream rejects those that it lacks.
    Unless `supports_echo` is true, it does not proxy a completion with `echo`, which the upstream would ignore.
    Each request holds `job_lock`, which a single-job upstream shares with chat. `capabilities` are the upstream's.
    """

    def __init__(
        self,
        address: UpstreamAddress,
        fields: Mapping[str, Any],
        loras: Mapping[str, Mapping[str, Any]] | None = None,
        routes: Collection[str] | None = None,
        *,
        supports_echo: bool = True,
        has_properties: bool = False,
        job_lock: AbstractAsyncContextManager[object] | None = None,
        capabilities: Capabilities | None = None,
    ) -> None:
        self._job_lock = job_lock or nullcontext()
        self._capabilities = capabilities or Capabilities()
        self._fields = fields
        self._loras = loras or {}
        self._routes = routes
        self._supports_echo = supports_echo
        self._has_properties = has_properties
        self._timeouts = Timeouts()
        self._client = AsyncClient(address, self._timeouts, keep_alive=False, read_timeout=self._timeouts.first_token)
        status_address = replace(address, root=address.swap_root or address.root)
        self._status_client = AsyncClient(status_address, self._timeouts, keep_alive=False)

    def should_proxy(self, route: str, fields: RawFields) -> bool:
        if route == "/v1/completions" and not self._supports_echo and bytes(fields.get("echo", b"")) == b"true":
            return False
        return self._routes is None or route in self._routes

    @asynccontextmanager
    async def proxy_request(self, route: str, name: str, fields: RawFields) -> AsyncIterator[PassThroughResponse]:
        if "cache_salt" in self._capabilities.unsupported and bytes(fields.get("cache_salt", b"")) not in _UNSET_VALUES:
            raise self._capabilities.build_unsupported_error("cache_salt")
        body = msgspec.json.encode(self.build_body(name, fields))
        with self._client.translate_errors():
            try:
                async with self._job_lock, self._client.open_stream(route, body) as response:
                    yield self._client.create_pass_through_response(response)
            except UpstreamResponseError as response_error:
                raise self._translate_error(route, response_error) from None

    async def fetch_properties(self) -> bytes | None:
        """Return the body of llama-server's `GET /props`, or None for another type of server."""
        if not self._has_properties:
            return None
        route = f"/props?{urlencode(self._fields)}"
        with self._client.translate_errors():
            response = await self._client.fetch_response(route, max_bytes=_MAX_PROPERTIES_BYTES)
        if response.status != 200:
            raise self._translate_error("/props", UpstreamResponseError(response.body, response.status))
        return response.body

    def build_body(self, name: str, fields: RawFields) -> dict[str, Any]:
        return {**remove_model_field(fields), **self._fields, **self._loras.get(name, {})}

    async def is_ready(self) -> bool:
        with suppress(TimeoutError, *TRANSPORT_ERRORS):
            async with asyncio.timeout(self._timeouts.model_check):
                return (await self._status_client.fetch_response("/v1/models", max_bytes=0)).status == 200
        return False

    async def aclose(self) -> None:
        await self._client.aclose()
        await self._status_client.aclose()

    def _translate_error(self, route: str, response_error: UpstreamResponseError) -> ReplyError:
        """Return an error with the upstream's status, except for 401, 403 and redirects, which concern only us."""
        if response_error.status in (401, 403) or not 400 <= response_error.status < 600:
            return self._client.convert_response_error(response_error)
        message = response_error.get_redacted_message(self._client.address.secrets)
        error = UpstreamError(f"the upstream answered {route} with {response_error.status}: {message}")
        if response_error.is_context_overflow or _BATCH_OVERFLOW_MESSAGE in response_error.message:
            error.code = "context_length_exceeded"
        error.status = 400 if error.code and response_error.status == 500 else response_error.status
        error.headers = self._client.convert_response_error(response_error).headers
        return error
