"""Runs blocking generation off the event loop.

Jobs queue by priority, then by arrival, for a fixed number of slots. Our decode loop is a generator, so its jobs run
round-robin on one thread. llama.cpp runs its own loop, so each of its jobs gets a thread.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from itertools import count
from queue import PriorityQueue

from tailrace.engines.protocol import Step
from tailrace.errors import RequestError

# None is a yield point with no output, such as the end of a prefill chunk, at which the job can be cancelled.
type BlockingSteps = Generator[Step | None, None, None]
type EmitStep = Callable[[Step | None], bool]  # returns False once the job is cancelled
type CallbackWork = Callable[[EmitStep], None]  # passes its steps to the callback

MAX_UNREAD_STEPS = 16_384  # a few megabytes


class SlowReaderError(RequestError):
    """The client has `MAX_UNREAD_STEPS` unread steps. Waiting for it would block other jobs."""

    status = 408


class _JobQueue[Work]:
    def __init__(self, thread_count: int) -> None:
        self._waiting: PriorityQueue[tuple[int, int, _JobHandle[Work]]] = PriorityQueue()
        self._arrival_counter = count()
        self._executor = ThreadPoolExecutor(max_workers=thread_count, thread_name_prefix="tailrace-engine")

    @asynccontextmanager
    async def submit_job(self, work: Work, priority: int = 0) -> AsyncIterator[AsyncIterator[Step]]:
        """Queue `work`, and yield an iterator of its steps. Exiting the block cancels it."""
        handle = _JobHandle(work)
        del work
        self._waiting.put((priority, next(self._arrival_counter), handle))
        self._executor.submit(self._process_queue)
        try:
            yield handle
        finally:
            handle.cancel()

    async def aclose(self) -> None:
        """Wait for cancelled jobs to stop, and shut down the threads."""
        await asyncio.to_thread(self._executor.shutdown)

    def _process_queue(self) -> None:
        raise NotImplementedError


class RoundRobinWorker(_JobQueue[BlockingSteps]):
    """Runs up to `max_concurrency` generators round-robin on one thread, switching at each yield."""

    def __init__(self, max_concurrency: int = 1) -> None:
        super().__init__(thread_count=1)
        self.max_concurrency = max_concurrency

    def call_on_thread[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` on the worker thread and return its result, for thread-bound setup."""
        return self._executor.submit(function).result()

    def _process_queue(self) -> None:
        running: list[tuple[_JobHandle[BlockingSteps], BlockingSteps]] = []
        while running or not self._waiting.empty():
            while len(running) < self.max_concurrency and not self._waiting.empty():
                *_, handle = self._waiting.get()
                if (steps := handle.work) is not None:
                    running.append((handle, steps))
            running = [job for job in running if _advance_job(*job)]


def _advance_job(handle: "_JobHandle[BlockingSteps]", steps: BlockingSteps) -> bool:
    """Advance the job to its next yield. Return whether it is still running."""
    is_running = False
    try:
        try:
            is_running = handle.work is not None and handle.emit_step(next(steps))
        finally:
            if not is_running:
                steps.close()
    except StopIteration:
        handle.finish()
    except Exception as error:
        handle.finish(error)
    return is_running


class ThreadPerJobWorker(_JobQueue[CallbackWork]):
    """Runs each job on its own thread."""

    def _process_queue(self) -> None:
        *_, handle = self._waiting.get()
        try:
            if (work := handle.work) is not None:
                work(handle.emit_step)
        except Exception as error:
            handle.finish(error)
        else:
            handle.finish()


class _JobHandle[Work]:
    """A channel that carries one job's steps from a worker thread to the event loop."""

    def __init__(self, work: Work) -> None:
        self.work: Work | None = work  # None once cancelled
        self._buffer_slots = threading.Semaphore(MAX_UNREAD_STEPS)
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[Step | Exception | None] = asyncio.Queue()  # None ends the stream

    def cancel(self) -> None:
        """Cancel the job, and release its prompt, which would otherwise be retained until it is dequeued."""
        self.work = None

    def emit_step(self, step: Step | None) -> bool:
        if step:
            if not self._buffer_slots.acquire(blocking=False):
                raise SlowReaderError(f"the client fell {MAX_UNREAD_STEPS} tokens behind the engine")
            self._post_result(step)
        return self.work is not None

    def finish(self, error: Exception | None = None) -> None:
        with suppress(RuntimeError):  # its event loop has closed; other jobs must continue
            self._post_result(error)

    def _post_result(self, result: Step | Exception | None) -> None:
        self._loop.call_soon_threadsafe(self._results.put_nowait, result)

    def __aiter__(self) -> AsyncIterator[Step]:
        return self

    async def __anext__(self) -> Step:
        result = await self._results.get()
        if result is None:
            raise StopAsyncIteration
        if isinstance(result, Exception):
            raise result
        self._buffer_slots.release()
        return result
