"""Request ids and the access log: one line per request, with names and counts but never prompt or output text."""

import logging
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace.backends.recovery.policy import RECOVERY_NOTICE_KINDS
from tailrace.backends.usage import Usage
from tailrace.parsing.events import CallEnd, Event, Notice
from tailrace.server.logs import LOG_FIELDS_ATTRIBUTE, request_id

logger = logging.getLogger("tailrace.requests")

_SCOPE_KEY = "tailrace.log_entry"
_SAFE_ID_PATTERN = re.compile(r"[A-Za-z0-9._:-]{1,128}")
_MAX_PATH_LENGTH = 200
_create_counts: Callable[[], defaultdict[Any, int]] = partial(defaultdict, int)  # a `Counter` is slower to construct
_quote_path = lru_cache(maxsize=64)(partial(quote, errors="replace"))


def _generate_request_id() -> str:
    return f"req_{secrets.token_hex(12)}"


@dataclass(slots=True)
class RequestLogEntry:
    """The outcome of one request, filled in by the code that serves it."""

    id: str = field(default_factory=_generate_request_id)
    client: str | None = None
    method: str | None = None
    path: str | None = None
    key_name: str = ""  # the name of the API key, never the key
    trace_id: str | None = None
    status: int | None = None  # for a failed stream, the error's status, although 200 was sent
    error_code: str | None = None
    model: str | None = None  # the server's name for it, never the client's string
    served_model_name: str = ""  # the selected model; equals `model` unless that is a variant of it
    usage: Usage | None = None
    finish_reason: str | None = None
    call_counts: dict[str, int] = field(default_factory=_create_counts)  # by status
    notice_counts: dict[str, int] = field(default_factory=_create_counts)  # by kind
    recovery_counts: dict[tuple[str, str], int] = field(default_factory=_create_counts)  # by action and failure
    first_token_seconds: float | None = None
    is_polling: bool = False  # the inspector's status poll, logged only at debug level
    arrived_at: float = field(default_factory=time.monotonic)

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's SDKs read the first, and Anthropic's the second."""
        return [(b"x-request-id", self.id.encode()), (b"request-id", self.id.encode())]

    def count_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, CallEnd):
                self.call_counts[event.status] += 1
            elif isinstance(event, Notice):
                self.notice_counts[event.kind] += 1
                if event.kind in RECOVERY_NOTICE_KINDS:
                    self.recovery_counts[event.kind, event.raw] += 1

    def write_log_line(self) -> None:
        level = logging.DEBUG if self.is_polling else logging.INFO
        if not logger.isEnabledFor(level):
            return
        fields = {
            "request_id": self.id,
            "trace_id": self.trace_id,
            "client": self.client,
            "key": self.key_name or None,
            "method": self.method,
            "path": self.path and _quote_path(self.path[:_MAX_PATH_LENGTH]),
            "status": self.status,
            "error_code": self.error_code,
            "model": self.model,
            "prompt_tokens": self.usage and self.usage.prompt_tokens,
            "cached_tokens": self.usage and self.usage.cached_tokens,
            "completion_tokens": self.usage and self.usage.completion_tokens,
            "seconds": round(time.monotonic() - self.arrived_at, 3),
            "finish_reason": self.finish_reason,
            "notices": sorted(self.notice_counts) or None,
        }
        non_null_fields = {name: value for name, value in fields.items() if value is not None}
        message = " ".join([f"{name}={_format_field_value(value)}" for name, value in non_null_fields.items()])
        # `logger.log` would also inspect the stack for the caller.
        extra = {LOG_FIELDS_ATTRIBUTE: non_null_fields}
        logger.handle(logger.makeRecord(logger.name, level, __file__, 0, message, (), None, extra=extra))


def _format_field_value(value: object) -> str:
    text = ",".join(value) if isinstance(value, list) else str(value)
    return text if text.isprintable() and " " not in text else ascii(text)


def get_log_entry(scope: Scope) -> RequestLogEntry:
    entry: RequestLogEntry = scope[_SCOPE_KEY]
    return entry


async def run_with_request_log(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run `app` on an HTTP request, add the request id to the response headers, and log the request when it ends."""
    client_request_id = Headers(scope=scope).get("x-request-id", "")
    address, _port = scope.get("client") or (None, None)
    entry = RequestLogEntry(
        client_request_id if _SAFE_ID_PATTERN.fullmatch(client_request_id) else _generate_request_id(),
        address,
        scope["method"],
        scope["path"],
    )

    def send_with_id(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            entry.status = entry.status or message["status"]
            message = {**message, "headers": [*message.get("headers", ()), *entry.headers]}
        return send(message)

    context_token = request_id.set(entry.id)
    try:
        await app({**scope, _SCOPE_KEY: entry}, receive, send_with_id)
    finally:
        request_id.reset(context_token)
        entry.write_log_line()
