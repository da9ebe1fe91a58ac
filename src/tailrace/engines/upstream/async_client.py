"""The async HTTP client for every upstream: raw generation, chat, and proxied routes.

Nothing is buffered: the socket is read on demand, and closing it cancels the upstream request. Redirects and proxy
environment variables are ignored, so the API key is sent only to the configured address.

A request can fail in three ways:

- The connection closes before the response headers. `send_request` retries it. Nothing else is retried.
- The upstream reports an error, as a status or as a stream event. That raises `UpstreamResponseError`.
- The transport fails. That raises one of `TRANSPORT_ERRORS`.

The last two may contain secrets, so callers wrap the request and all reads of its body in `translate_errors`.
"""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import aiohttp

from tailrace.engines.early_error_detection import FIRST_STEP_TIMEOUT_SECONDS
from tailrace.engines.pass_through import PassThroughResponse
from tailrace.engines.upstream.errors import UpstreamError, UpstreamResponseError, UpstreamTimeoutError
from tailrace.engines.upstream.redaction import redact_error_events
from tailrace.engines.upstream.sync_client import HttpResponse
from tailrace.errors import ReplyError

TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError)
_DISCONNECT_ERRORS = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError)
_MAX_RETRIES = 3  # under load, the pool may hold several stale connections
_MAX_ERROR_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class Timeouts:
    """Upstream HTTP timeouts, in seconds."""

    connect: float = 4
    keep_alive: float = 2  # for an idle pooled connection; the upstreams close theirs after 5
    first_step: float = FIRST_STEP_TIMEOUT_SECONDS  # for an early error, before the client's stream opens
    first_token: float = 1800  # the upstream's queue and prefill
    usage: float = 1  # for usage events after the finish reason
    model_check: float = 2  # for a model identity or readiness check
    disconnect: float = 1  # for a single-job upstream to detect that the last job was cancelled


class Address(Protocol):
    """The URLs and credentials of an upstream."""

    @property
    def headers(self) -> dict[str, str]:
        """The headers of every request, including authorization."""

    @property
    def secrets(self) -> Sequence[str]:
        """The non-empty strings to redact from error text."""

    def build_url(self, route: str) -> str:
        """Return the upstream URL for `route`."""


class AsyncClient[AddressType: Address]:
    """A connection pool for one upstream. It is created by the first request, and again after `aclose`.

    `keep_alive` enables connection reuse, and `decompress` enables decoding of `Content-Encoding`. `read_timeout`
    limits each socket read, in seconds. `proxy` is the URL of an HTTP proxy.
    """

    def __init__(
        self,
        address: AddressType,
        timeouts: Timeouts,
        *,
        keep_alive: bool = True,
        decompress: bool = False,
        read_timeout: float | None = None,
        proxy: str | None = None,
    ) -> None:
        self.address = address
        self._timeouts = timeouts
        self._keep_alive = keep_alive
        self._decompress = decompress
        self._read_timeout = read_timeout
        self._proxy = proxy
        self._session: aiohttp.ClientSession | None = None

    async def send_request(
        self, route: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> aiohttp.ClientResponse:
        """Send a GET, or a POST if there is a `body`, and return the response with any status. The caller closes it.

        An upstream may close a pooled connection as it is reused, as llama-server does after a stream. So a disconnect
        before the response headers is retried up to `_MAX_RETRIES` times. A failure to connect is not retried.
        """
        self._session = self._session or self._create_session()
        send_once = partial(
            self._session.request,
            "GET" if body is None else "POST",
            self.address.build_url(route),
            data=body,
            headers={**self.address.headers, **(headers or {})},  # aiohttp would send session headers to the proxy
            allow_redirects=False,
        )
        for _ in range(_MAX_RETRIES):
            try:
                return await send_once()
            except aiohttp.ClientConnectorError:  # a subclass of `ClientOSError`
                raise
            except _DISCONNECT_ERRORS:
                continue
        return await send_once()

    @asynccontextmanager
    async def open_stream(self, route: str, body: bytes) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST `body` and yield the unread response. Raises `UpstreamResponseError` unless the status is 200."""
        async with await self.send_request(route, body) as response:
            await raise_for_status(response)
            yield response

    def create_pass_through_response(self, response: aiohttp.ClientResponse) -> PassThroughResponse:
        """Wrap an unread `response` for relaying to a client, with secrets redacted from the errors in its body."""
        content_type = response.headers.get("Content-Type", "application/json")
        chunks: AsyncIterator[bytes] = response.content.iter_any()
        if secrets := self.address.secrets:
            chunks = redact_error_events(chunks, content_type, secrets)
        return PassThroughResponse(content_type, chunks)

    async def fetch_response(self, route: str, body: bytes | None = None, *, max_bytes: int) -> HttpResponse:
        """Send a request, and return the response with any status and at most `max_bytes` of its body."""
        async with await self.send_request(route, body) as response:
            response_body = await read_up_to(response.content, max_bytes)
            return HttpResponse(response.status, response.headers.get("Server", ""), response_body)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert response and transport errors to a `ReplyError` that contains no secret or upstream address."""
        try:
            yield
        except UpstreamResponseError as response_error:
            raise self.convert_response_error(response_error) from None
        except aiohttp.ClientHttpProxyError as error:
            raise UpstreamError(f"--upstream-proxy refused to connect, with status {error.status}") from None
        except aiohttp.ConnectionTimeoutError:
            raise UpstreamTimeoutError("the upstream did not accept a connection in time") from None
        except aiohttp.SocketTimeoutError:
            raise UpstreamTimeoutError("the upstream sent nothing for too long") from None
        except aiohttp.ClientConnectorError as error:
            raise UpstreamError(f"the upstream cannot be reached ({_describe_cause(error)})") from None
        except TRANSPORT_ERRORS:  # their text may contain headers or output
            raise UpstreamError("the connection to the upstream broke before the reply was finished") from None

    def convert_response_error(self, response_error: UpstreamResponseError) -> ReplyError:
        """Return the client error for `response_error`. A subclass may map statuses differently."""
        return response_error.convert_to_client_error(self.address.secrets)

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    def _create_session(self) -> aiohttp.ClientSession:
        # aiohttp's default context reads SSL_CERT_FILE only on import. Loading a new one is slow, so HTTP skips it.
        may_use_tls = self._proxy or not self.address.build_url("/").startswith("http:")
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                force_close=not self._keep_alive,
                keepalive_timeout=self._timeouts.keep_alive if self._keep_alive else None,
                ssl=ssl.create_default_context() if may_use_tls else True,
            ),
            timeout=aiohttp.ClientTimeout(sock_connect=self._timeouts.connect, sock_read=self._read_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),  # a load balancer's cookie would pin all clients to one engine
            proxy=self._proxy,
            auto_decompress=self._decompress,
            read_bufsize=2**16,
        )


async def raise_for_status(response: aiohttp.ClientResponse) -> None:
    """Raise `UpstreamResponseError` with the body of `response`, unless its status is 200."""
    if response.status != 200:
        body = await read_up_to(response.content, _MAX_ERROR_BYTES)
        raise UpstreamResponseError(body, response.status, response.headers)


async def read_up_to(content: aiohttp.StreamReader, max_bytes: int) -> bytes:
    try:
        return await content.readexactly(max_bytes)
    except asyncio.IncompleteReadError as incomplete:
        return incomplete.partial


def _describe_cause(error: aiohttp.ClientConnectorError) -> str:
    """Describe the connection error without the upstream's address, which must not reach a client."""
    cause = error.os_error
    return os.strerror(cause.errno) if isinstance(cause, ConnectionError) and cause.errno else type(cause).__name__
