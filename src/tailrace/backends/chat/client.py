"""Configures `AsyncClient` for a chat upstream: its URLs, timeouts, routes and error statuses."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, urlencode, urlsplit, urlunsplit

import aiohttp
import msgspec

from tailrace.backends.chat.chunk_reader import MAX_BODY_BYTES
from tailrace.engines.pass_through import PassThroughResponse, RawFields, remove_model_field
from tailrace.engines.upstream.async_client import AsyncClient, Timeouts
from tailrace.engines.upstream.errors import (
    UpstreamError,
    UpstreamResponseError,
    create_context_overflow_error,
    redact_secrets,
)
from tailrace.engines.upstream.sync_client import HttpResponse, UpstreamAddress
from tailrace.errors import ReplyError, RequestError, SetupError
from tailrace.repair.aggregation import Json

_CHAT_ROUTE = "/chat/completions"
_VERSION_PATTERN = re.compile(r"/v\d")
_SECRET_PARAMETER = re.compile("key|token|secret|sig", re.IGNORECASE)
_TIMEOUTS = Timeouts(connect=15, keep_alive=4)  # a hosted API has higher latency than a local engine


@dataclass(frozen=True, slots=True)
class ChatAddress:
    base: str  # the URL prefix of `/chat/completions` and `/models`
    model: str = ""
    query: str = field(default="", repr=False)
    key: str = field(default="", repr=False)
    proxy: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, key: str | None, proxy: str | None) -> Self:
        """Parse `url`. Appends `/v1` unless the path contains a version or ends with `/chat/completions`."""
        before_fragment, separator, fragment = url.partition("#")
        base_url, _, query = before_fragment.partition("?")
        address = UpstreamAddress.parse(base_url + separator + fragment, key)
        base = base_url.rstrip("/")
        is_full_path = base.endswith(_CHAT_ROUTE) or _VERSION_PATTERN.search(urlsplit(base).path)
        if proxy is not None and not re.fullmatch(r"https?://[!-~]+", proxy):
            raise SetupError("--upstream-proxy must be an http or https URL, such as http://127.0.0.1:3128")
        return cls(
            base.removesuffix(_CHAT_ROUTE) if is_full_path else f"{base}/v1", address.model, query, address.key, proxy
        )

    def build_url(self, route: str) -> str:
        """Return the upstream URL for a tailrace `route`, with `base` replacing the `/v1` prefix."""
        is_versioned = route.startswith("/v1/")
        url = self.base + route.removeprefix("/v1") if is_versioned else self.base.removesuffix("/v1") + route
        parts = urlsplit(url)
        return urlunsplit(parts._replace(query="&".join(filter(None, (self.query, parts.query)))))

    @property
    def headers(self) -> dict[str, str]:
        return UpstreamAddress(self.base, self.key).headers

    @property
    def secrets(self) -> list[str]:
        query_secrets = [value for name, value in parse_qsl(self.query) if _SECRET_PARAMETER.search(name)]
        return [secret for secret in (self.key, *query_secrets) if secret]


class ChatClient(AsyncClient[ChatAddress]):
    """The client for a chat upstream. It serves the same API as tailrace, so its error statuses are forwarded."""

    def __init__(self, address: ChatAddress) -> None:
        super().__init__(address, _TIMEOUTS, decompress=True, read_timeout=_TIMEOUTS.first_token, proxy=address.proxy)

    def post_chat(self, body: Json) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Post a chat request and yield its unread response. Use it inside `translate_errors`."""
        return self.open_stream(f"/v1{_CHAT_ROUTE}", msgspec.json.encode(body))

    async def list_models(self, after_id: str = "") -> HttpResponse:
        """Fetch the model list, or its page that follows the model `after_id`."""
        query = f"?{urlencode({'after_id': after_id})}" if after_id else ""
        return await self.fetch_response(f"/v1/models{query}", max_bytes=MAX_BODY_BYTES)

    def convert_response_error(self, response_error: UpstreamResponseError) -> ReplyError:
        """Return an error with the upstream's status, `code`, `param` and retry headers, with secrets redacted.

        The upstream's message may quote the prompt, so it follows a colon, where the logger truncates.
        """
        status, secrets = response_error.status, self.address.secrets
        message = redact_secrets(response_error.message, secrets) or "no reason given"
        if response_error.is_context_overflow and status in (400, 413, 422):
            return create_context_overflow_error(message)
        prefix = "refused this server's --upstream-key" if status == 401 else f"answered with {status}"
        error_class = RequestError if status in (400, 404, 413, 422) else UpstreamError
        error = error_class(
            f"the upstream {prefix}: {message}",
            **{name: redact_secrets(text, secrets) for name, text in response_error.error_fields.items()},
        )
        error.status = status if 400 <= status < 600 and status != 407 else UpstreamError.status
        error.headers = tuple(response_error.retry_headers.items())
        return error


class ChatPassThrough:
    """Proxies the upstream's non-chat routes through `ChatClient`, with the same proxy and secret redaction."""

    def __init__(self, client: ChatClient, resolve_upstream_model: Callable[[str], str]) -> None:
        self._client = client
        self._resolve_upstream_model = resolve_upstream_model

    def should_proxy(self, route: str, fields: RawFields) -> bool:
        """Return whether `route` can be proxied. One outside `/v1` needs a base URL that ends with `/v1`."""
        return route.startswith("/v1/") or self._client.address.base.endswith("/v1")

    @asynccontextmanager
    async def proxy_request(self, route: str, name: str, fields: RawFields) -> AsyncIterator[PassThroughResponse]:
        model = self._resolve_upstream_model(name)
        body = remove_model_field(fields) | ({"model": model} if model else {})
        with self._client.translate_errors():
            async with self._client.open_stream(route, msgspec.json.encode(body)) as response:
                yield self._client.create_pass_through_response(response)
