"""Runs prompt rendering in worker threads, with cooperative cancellation and round-robin time slicing.

A thread cannot be killed, and CPU-bound Python threads slow each other and the event loop. So the work calls
`yield_to_scheduler` often, which does two things:

1. It raises `WorkCancelled` if the task that awaits the work was cancelled.
2. After each time slice of CPU time, it waits on a FIFO semaphore that admits one thread at a time.

Each work item gets a thread immediately, and its first time slice does not need the semaphore. So a short request never
waits, and competes for the GIL with at most one long request. Outside `run_cancellable_work`, the module has no effect.

Switching threads costs as much as rendering a one-line prompt, so `run_short_work` first tries the event loop's thread.
"""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context

_TIME_SLICE_SECONDS = 0.05
_INLINE_SECONDS = 0.002
_MAX_THREADS = 1024  # a thread is started only when none is idle


class WorkCancelled(BaseException):
    """The awaiting task was cancelled. Like `asyncio.CancelledError`, it is not caught by `except Exception`."""


class _ThreadRequired(BaseException):
    """Work on the event loop's thread has used its time slice, or is about to block."""


class CpuTimer:
    """Expires once the current thread has used `seconds` of CPU time.

    Reading that clock is a system call. It cannot run faster than the wall clock, so it is read only if that is due.
    """

    def __init__(self, seconds: float) -> None:
        self._earliest_expiry = time.monotonic() + seconds
        self._cpu_deadline = time.thread_time() + seconds

    def has_expired(self) -> bool:
        if (now := time.monotonic()) < self._earliest_expiry:
            return False
        self._earliest_expiry = now + self._cpu_deadline - time.thread_time()
        return self._earliest_expiry < now


class _WorkItem:
    def __init__(self, *, is_inline: bool = False) -> None:
        self.is_inline = is_inline
        self.is_cancelled = False
        self.wakeup_event = threading.Event()
        self.time_slice: CpuTimer | None = None  # started on its thread


class _FifoSemaphore:
    """A FIFO semaphore: the first `permit_count` work items in the queue may run."""

    def __init__(self, permit_count: int) -> None:
        self._permit_count = permit_count
        self._queue: deque[_WorkItem] = deque()
        self._lock = threading.Lock()

    def acquire(self, work: _WorkItem) -> None:
        """Block until `work` has a permit. Call `release` afterwards, even if this raises `WorkCancelled`."""
        with self._lock:
            work.wakeup_event.clear()
            self._queue.append(work)
            if len(self._queue) <= self._permit_count:
                work.wakeup_event.set()
        if not work.is_cancelled:
            work.wakeup_event.wait()
        if work.is_cancelled:
            raise WorkCancelled

    def release(self, work: _WorkItem) -> None:
        with self._lock:
            if work in self._queue:
                had_permit = self._queue.index(work) < self._permit_count
                self._queue.remove(work)
                if had_permit and len(self._queue) >= self._permit_count:
                    self._queue[self._permit_count - 1].wakeup_event.set()


_current_work: ContextVar[_WorkItem | None] = ContextVar("work", default=None)
_thread_pool = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="tailrace-prompt")
_python_semaphore = _FifoSemaphore(1)
_native_semaphore = _FifoSemaphore(min(os.cpu_count() or 1, 8))


async def run_cancellable_work[**P, T](function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `function` like `asyncio.to_thread`, but stop it at its next `yield_to_scheduler` when cancelled."""
    work = _WorkItem()

    def run_work() -> T:
        _current_work.set(work)
        work.time_slice = CpuTimer(_TIME_SLICE_SECONDS)
        try:
            return function(*args, **kwargs)
        finally:
            _python_semaphore.release(work)

    try:
        return await asyncio.get_running_loop().run_in_executor(_thread_pool, copy_context().run, run_work)
    finally:
        work.is_cancelled = True
        work.wakeup_event.set()


async def run_short_work[**P, T](function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `function` on the event loop's thread. If it is slow, abort it and restart it with `run_cancellable_work`.

    `function` must do no I/O, and must be safe to run twice.
    """
    work = _WorkItem(is_inline=True)
    work.time_slice = CpuTimer(_INLINE_SECONDS)
    token = _current_work.set(work)
    try:
        with suppress(_ThreadRequired):
            return function(*args, **kwargs)
    finally:
        _current_work.reset(token)
    return await run_cancellable_work(function, *args, **kwargs)


def yield_to_scheduler() -> None:
    """Raise `WorkCancelled` if the current work was cancelled, and requeue it if its time slice has expired."""
    if (work := _current_work.get()) is None:
        return
    if work.is_cancelled:
        raise WorkCancelled
    if work.time_slice and work.time_slice.has_expired():
        if work.is_inline:
            raise _ThreadRequired
        _python_semaphore.release(work)
        _python_semaphore.acquire(work)
        work.time_slice = CpuTimer(_TIME_SLICE_SECONDS)


@contextmanager
def limit_native_concurrency() -> Iterator[None]:
    """Limit the concurrency of a native call that releases the GIL but uses a CPU core and much memory."""
    if (work := _current_work.get()) is None:
        yield
        return
    if work.is_inline:
        raise _ThreadRequired
    _python_semaphore.release(work)
    try:
        _native_semaphore.acquire(work)
        yield
    finally:
        _native_semaphore.release(work)
