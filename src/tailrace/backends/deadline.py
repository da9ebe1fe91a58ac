"""Reschedulable deadlines that cancel a block and raise a `ReplyError`, with no overhead inside the block.

Every request enters several of these context managers. They are classes because the event loop registers and
finalizes each async generator, which makes `asynccontextmanager` cost more than the timeout itself.
"""

import asyncio
from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any, Self

from tailrace.errors import ReplyError


class Deadline:
    """Cancels its block after `seconds` and raises `error`. With None, there is no deadline until it is rescheduled."""

    __slots__ = ("_error", "_timeout")

    def __init__(self, seconds: float | None, error: ReplyError) -> None:
        self._timeout = asyncio.timeout(seconds)
        self._error = error

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        return self

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await self._timeout.__aexit__(error_type, error, traceback)
        except TimeoutError:
            raise self._error from None
        if isinstance(error, TimeoutError) and self._timeout.expired():
            raise self._error from None

    def reschedule(self, seconds_from_now: float) -> None:
        """Reschedule the deadline, unless it has expired. Any task may call this while the block runs."""
        if not self._timeout.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + seconds_from_now)


class BackgroundTask:
    """Runs `function(*arguments)`, such as a watchdog, as a task, and cancels it when the block exits.

    The task is created when the event loop next runs, so a block that never suspends does not pay for it.
    """

    __slots__ = ("_arguments", "_function", "_pending")

    def __init__[*Arguments](
        self, function: Callable[[*Arguments], Coroutine[Any, Any, None]], *arguments: *Arguments
    ) -> None:
        self._function: Callable[..., Coroutine[Any, Any, None]] = function
        self._arguments = arguments

    def __enter__(self) -> None:
        self._pending: asyncio.Handle | asyncio.Task[None] = asyncio.get_running_loop().call_soon(self._start_task)

    def __exit__(self, *_: object) -> None:
        self._pending.cancel()
        del self._pending  # a handle refers to this object, which would be a reference cycle

    def _start_task(self) -> None:
        self._pending = asyncio.create_task(self._function(*self._arguments))
