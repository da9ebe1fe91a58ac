"""HTTP transport to the given address only: http.client follows no redirect and uses no proxy."""

import json
import math
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import quote

from tailrace.check.probe_types import ApiAdapter, JsonObject, SseFrame, format_excerpt

KEY_VARIABLE = "TAILRACE_CHECK_KEY"  # not the server's variable, whose key must not reach other servers

_TIMEOUT_SECONDS = 600
_MAX_BACKOFF_SECONDS = 30  # without a Retry-After header
_MAX_ARGUMENT_LENGTH = 100_000  # characters that every shell can pass in one argument
_MAX_RESPONSE_BYTES = 2**24
_URL = re.compile(
    r"(?P<scheme>https?)://(?P<host>(?:[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?)(?P<path>/[^?#]*)?",
    re.ASCII | re.IGNORECASE,
)


class CheckAbortedError(Exception):
    """The check cannot start or continue. The message gives the reason."""


@dataclass(frozen=True, slots=True)
class RateLimitPolicy:
    """The retry policy for a rate-limited request."""

    max_wait_seconds: int = 0  # total for one request
    on_retry: Callable[[int, str], None] = lambda seconds, error_message: time.sleep(seconds)


class CheckTransport:
    def __init__(self, url: str, api: ApiAdapter, key: str | None, retry_policy: RateLimitPolicy) -> None:
        parts = _URL.fullmatch(url if "://" in url else f"http://{url}")
        if not parts or int(parts["port"] or 0) > 65535:
            raise CheckAbortedError("BASE_URL must be like http://127.0.0.1:8000/v1, with no password or query")
        if key and not re.fullmatch("[!-~]+", key):
            raise CheckAbortedError("the API key must be printable ASCII characters, with no spaces")
        path = quote((parts["path"] or "").rstrip("/").removesuffix(api.route), safe="/%", errors="surrogateescape")
        self._path = path if re.search(r"/v\d", path) else f"{path}/v1"
        self._scheme, self._host = parts["scheme"].lower(), parts["host"]
        self._api, self._key, self._retry_policy = api, key, retry_policy
        self._headers = ("Content-Type: application/json", *api.headers)
        self.url = f"{self._scheme}://{self._host}{self._path}"

    @contextmanager
    def send_request(self, route: str, body: JsonObject | None = None) -> Iterator[HTTPResponse]:
        """Send a request and yield its response. Retries after a 429, or after a 503 with `Retry-After`."""
        waited_seconds = 0
        while True:
            with self._send_once(route, body) as response:
                retry_after_seconds = parse_retry_after(
                    response.headers.get("Retry-After", ""), response.headers.get("Date", "")
                )
                if response.status != 429 and (response.status != 503 or retry_after_seconds is None):
                    yield response
                    return
                error_message = self.redact_key(f"HTTP {response.status}: {read_body(response)}")
            seconds = max(
                1, min(waited_seconds + 1, _MAX_BACKOFF_SECONDS) if retry_after_seconds is None else retry_after_seconds
            )
            if waited_seconds + seconds > self._retry_policy.max_wait_seconds:
                limit_message = f"a wait of {waited_seconds + seconds} s is over --max-wait"
                raise CheckAbortedError(
                    f"the server rejected a request: {format_excerpt(error_message)} ({limit_message})"
                )
            self._retry_policy.on_retry(seconds, format_excerpt(error_message))
            waited_seconds += seconds

    @contextmanager
    def _send_once(self, route: str, body: JsonObject | None) -> Iterator[HTTPResponse]:
        lines = [*self._headers, self._api.key_header + self._key] if self._key else self._headers
        headers = dict(line.split(": ", 1) for line in lines)
        connection_class = HTTPSConnection if self._scheme == "https" else HTTPConnection
        try:
            with closing(connection_class(self._host, timeout=_TIMEOUT_SECONDS)) as connection:
                method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
                connection.request(method, self._path + route, payload, headers)
                response = connection.getresponse()
                if 300 <= response.status < 400:
                    raise CheckAbortedError(f"{self.url}{route} redirects, and only the URL given is contacted")
                yield response
        except (OSError, HTTPException, UnicodeError) as error:
            reason = self.redact_key(str(error) or type(error).__name__)
            raise CheckAbortedError(f"no complete response from {self.url}: {reason}") from None

    def format_curl(self, body: JsonObject) -> str:
        """Format the request as a curl command for a POSIX shell. It names the key's variable, never the key."""
        words = ["curl", "-sgN", self.url + self._api.route]
        for header in self._headers:
            words += ["-H", header]
        key = f' -H "{self._api.key_header}${KEY_VARIABLE}"' if self._key else ""
        command, data = shlex.join(words) + key, shlex.quote(json.dumps(body, separators=(",", ":")))
        return f"{command} -d {data}" if len(data) < _MAX_ARGUMENT_LENGTH else f"printf %s {data} | {command} -d @-"

    def redact_key(self, error_message: str) -> str:
        return error_message.replace(self._key, "[key]") if self._key else error_message


def parse_retry_after(header: str, date: str) -> int | None:
    """Parse `Retry-After` (seconds or a date) to seconds. A date is relative to the server's `date`, if it sent one."""
    with suppress(ValueError, OverflowError):
        if until := parsedate_tz(header):
            now = parsedate_tz(date)
            return math.ceil(mktime_tz(until) - (mktime_tz(now) if now else time.time()))
        return math.ceil(float(header))
    return None


def read_body(response: HTTPResponse) -> str:
    return b"".join(_iter_lines(response)).decode(errors="replace")


def read_sse_frames(response: HTTPResponse) -> list[SseFrame]:
    return list(parse_sse_frames((line, time.monotonic()) for line in _iter_lines(response)))


def parse_sse_frames(lines: Iterable[tuple[bytes, float]]) -> Iterator[SseFrame]:
    """Parse (line, arrival time) pairs into events. Lines are split as bytes, since JSON may hold a raw U+2028."""
    event, data = "", list[str]()
    idle_since: float | None = None
    for raw, now in lines:
        line = raw.decode(errors="replace").rstrip("\r\n")
        name, _, value = line.partition(":")
        if name == "data":
            data.append(value.removeprefix(" "))
        elif name == "event":
            event = value.strip()
        elif line.startswith(":") and idle_since is None:
            idle_since = now
        elif not line:
            if data and data != ["[DONE]"]:
                yield SseFrame(event, "\n".join(data), 0.0 if idle_since is None else now - idle_since)
                idle_since = None
            event, data = "", []


def _iter_lines(response: HTTPResponse) -> Iterator[bytes]:
    remaining_bytes = _MAX_RESPONSE_BYTES
    while line := response.readline(remaining_bytes):
        remaining_bytes -= len(line)
        if remaining_bytes <= 0:
            raise CheckAbortedError(f"a response exceeded {_MAX_RESPONSE_BYTES >> 20} MiB")
        yield line
