"""An upstream's address, a blocking HTTP client for startup and tokenizer threads, and the wait for upstream startup.

Generation requests use `async_client.py` instead.
"""

import http.client
import logging
import ssl
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import msgspec

from tailrace.engines.upstream.errors import NotReadyError, UpstreamError, UpstreamResponseError
from tailrace.errors import SetupError

_MAX_RESPONSE_BYTES = 2**27  # Ollama returns an entire vocabulary
MODEL_LOAD_TIMEOUT = 600


class _ResponseTimeoutError(NotReadyError):
    status = 504


@dataclass(frozen=True, slots=True)
class UpstreamAddress:
    root: str  # without `/v1` or a trailing slash
    key: str = field(default="", repr=False)
    model: str = ""  # which of the upstream's models to use, if it has several
    swap_root: str = ""  # the root of the llama-swap that `root` is behind, if any

    @classmethod
    def parse(cls, url: str, key: str | None) -> Self:
        """Parse and validate `--upstream` and `--upstream-key`. Errors quote neither, since both may hold secrets."""
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not (is_valid and _is_visible_ascii(parts.netloc + parts.path)):
            raise SetupError("--upstream must be an http or https URL, such as http://127.0.0.1:8080")
        if "@" in parts.netloc or parts.query:
            raise SetupError("--upstream takes no user, password or query: pass a key with --upstream-key")
        key = (key or "").strip()
        if not _is_visible_ascii(key):
            raise SetupError("--upstream-key must contain only visible ASCII characters")
        path = parts.path.rstrip("/").removesuffix("/v1")
        return cls(f"{parts.scheme}://{parts.netloc}{path}", key, unquote(parts.fragment))

    @property
    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity", "User-Agent": "tailrace"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        return headers

    @property
    def secrets(self) -> list[str]:
        return [self.key] if self.key else []

    def build_url(self, route: str) -> str:
        return self.root + route


def _is_visible_ascii(text: str) -> bool:
    return all("!" <= character <= "~" for character in text)


@dataclass(frozen=True, slots=True)
class HttpResponse:
    status: int
    server: str
    body: bytes

    def decode_json[ResponseType](self, response_type: type[ResponseType]) -> ResponseType | None:
        if self.status != 200:
            return None
        try:
            return msgspec.json.decode(self.body, type=response_type)
        except (ValueError, RecursionError):
            return None


class SyncClient:
    def __init__(self, address: UpstreamAddress) -> None:
        self.address = address
        self._url = urlsplit(address.root)

    def fetch_optional[ResponseType](
        self, path: str, response_type: type[ResponseType], body: Any = None
    ) -> ResponseType | None:
        """Return the decoded response, or None if the route is missing or has another format, as behind a router."""
        return self.send_request(path, body).decode_json(response_type)

    def fetch_required[ResponseType](
        self, path: str, response_type: type[ResponseType], body: Any = None, *, timeout: float = 60
    ) -> ResponseType:
        response = self.send_request(path, body, timeout=timeout)
        if (value := response.decode_json(response_type)) is not None:
            return value
        if response.status == 200:
            raise UpstreamError(f"the upstream's response to {path} has an unexpected format for this server type")
        raise UpstreamError(f"{path}: {self.describe_error(response)}")

    def raise_if_starting(self, response: HttpResponse) -> HttpResponse:
        """Raise `NotReadyError` on 503 (llama-server is loading), or on 502 or 504 (a proxy has no server yet)."""
        if response.status in (502, 503, 504):
            raise NotReadyError(f"the upstream is not ready: {self.describe_error(response)}")
        return response

    def describe_error(self, response: HttpResponse) -> str:
        response_error = UpstreamResponseError(response.body, response.status)
        return str(response_error.convert_to_client_error(self.address.secrets))

    def send_request(self, path: str, body: Any = None, *, timeout: float = 60) -> HttpResponse:
        """Send a GET, or a POST if there is a `body`. Redirects are not followed, so the key reaches no other host."""
        connection_class = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        method, payload = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            with closing(connection_class(self._url.netloc, timeout=timeout)) as connection:
                connection.request(method, self._url.path + path, payload, self.address.headers)
                response = connection.getresponse()
                return HttpResponse(
                    response.status, response.getheader("Server", ""), response.read(_MAX_RESPONSE_BYTES)
                )
        except TimeoutError:
            raise _ResponseTimeoutError(f"the upstream did not respond within {timeout:g} seconds") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            is_transient = isinstance(error, OSError) and not isinstance(error, ssl.SSLError)  # not a protocol mismatch
            error_class = NotReadyError if is_transient else UpstreamError
            raise error_class(f"the upstream cannot be reached ({cause})") from None


logger = logging.getLogger(__name__)


_RETRY_INTERVAL_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 30


def retry_until_ready[Result](attempt: Callable[[], Result], url: str, timeout: float) -> Result:
    """Retry `attempt` on `NotReadyError` for `timeout` seconds. The first warning notes that the URL may be wrong."""
    started_at = monotonic()
    logged_at, cause = started_at, ""
    while True:
        try:
            return attempt()
        except NotReadyError as error:
            now = monotonic()
            remaining_seconds = started_at + timeout - now
            if remaining_seconds <= 0:
                raise NotReadyError(f"{error}{_format_timeout_hint(timeout)}") from None
            if str(error) != cause or now - logged_at >= _LOG_INTERVAL_SECONDS:
                hint = "" if cause else ". If no server is starting there, check the URL"
                logger.warning("waiting up to %.0f more seconds for %s: %s%s", remaining_seconds, url, error, hint)
                logged_at, cause = now, str(error)
            sleep(min(_RETRY_INTERVAL_SECONDS, remaining_seconds))


def _format_timeout_hint(timeout: float) -> str:
    return f". Timed out after {timeout:g} seconds: check the URL, or increase --upstream-wait" if timeout else ""
