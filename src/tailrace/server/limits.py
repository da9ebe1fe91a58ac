"""Request size limits, the concurrency limiter, and the errors that they raise."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from tailrace.backends.deadline import Deadline
from tailrace.backends.request import Request
from tailrace.errors import ReplyError, RequestError, SetupError


class ClientTimeoutError(RequestError):
    status = 408


class RequestTooLargeError(RequestError):
    status = 413


class BusyError(ReplyError):
    status = 429
    headers = (("retry-after", "1"),)


class ClientDisconnectedError(RequestError):
    """Recorded in logs and metrics but never sent. 499 is nginx's status for a client disconnect."""

    status = 499


class ShuttingDownError(ReplyError):
    status = 503
    headers = (("retry-after", "1"),)


@dataclass(frozen=True, slots=True)
class ServerLimits:
    max_body_mib: float = 32  # an agent's history can contain screenshots
    max_tools: int = 1024
    max_requests: int = 512  # running or queued, per process
    client_timeout_seconds: float = 120  # for receiving the body, and for each blocked write
    stream_interval: int = 1  # tokens per write of a stream

    @property
    def max_body_bytes(self) -> int:
        return int(min(self.max_body_mib * 2**20, sys.maxsize // 2))

    def __post_init__(self) -> None:
        limits_by_flag = {
            "--max-body-mib": self.max_body_mib,
            "--max-tools": self.max_tools,
            "--max-requests": self.max_requests,
        }
        for flag, limit in limits_by_flag.items():
            if not limit > 0:
                raise SetupError(f"{flag} must be above 0, not {limit}")


def check_tool_count(request: Request, limits: ServerLimits) -> None:
    if (tool_count := len(request.conversation.tools)) > limits.max_tools:
        raise RequestError(f"tools: {tool_count} are over the limit of {limits.max_tools} (--max-tools)", param="tools")


class _RequestSlot(Deadline):
    """A shutdown deadline that is a member of `active_deadlines` while its block runs."""

    __slots__ = ("_active_deadlines",)

    def __init__(self, active_deadlines: set[Deadline], shutdown_error: ShuttingDownError) -> None:
        super().__init__(None, shutdown_error)
        self._active_deadlines = active_deadlines

    async def __aenter__(self) -> Self:
        self._active_deadlines.add(await super().__aenter__())
        return self

    async def __aexit__(self, *error_info: Any) -> None:
        self._active_deadlines.remove(self)
        await super().__aexit__(*error_info)


class ConcurrencyLimiter:
    """Limits the number of in-flight requests, and cancels them at shutdown."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._active_deadlines: set[Deadline] = set()
        self._extra_slot_count = 0  # slots used by each request's choices after the first
        self._is_shutting_down = False

    def acquire_slot(self) -> Deadline:
        """Return a context manager, to be entered at once, that holds one slot. Raises `BusyError` if none is free."""
        if self._is_shutting_down:
            raise ShuttingDownError("the server is shutting down", code="shutting_down")
        self._check_capacity(1)
        shutdown_error = ShuttingDownError("the server shut down before the reply was finished", code="shutting_down")
        return _RequestSlot(self._active_deadlines, shutdown_error)

    @contextmanager
    def acquire_choice_slots(self, choice_count: int) -> Iterator[None]:
        """Acquire a slot for each choice after the first. Raises `BusyError` if too few are free."""
        if choice_count > self._limit:
            raise RequestError(
                f"n: {choice_count} choices are over the limit of {self._limit} (--max-requests)", param="n"
            )
        self._check_capacity(choice_count - 1)
        self._extra_slot_count += choice_count - 1
        try:
            yield
        finally:
            self._extra_slot_count -= choice_count - 1

    def _check_capacity(self, slot_count: int) -> None:
        if len(self._active_deadlines) + self._extra_slot_count + slot_count > self._limit:
            message = f"the server is at its limit of {self._limit} requests running or queued (--max-requests)"
            raise BusyError(message, code="rate_limit_exceeded")

    def start_shutdown(self, grace_seconds: float) -> None:
        """Reject new requests, and cancel with `ShuttingDownError` those still running after `grace_seconds`."""
        self._is_shutting_down = True
        for shutdown_deadline in self._active_deadlines:
            shutdown_deadline.reschedule(grace_seconds)
