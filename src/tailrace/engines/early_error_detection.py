"""Waits for the first step, for an engine that rejects a job only when that step is requested.

The HTTP status cannot change once the client's stream is open, so we wait a few seconds for the first step before
accepting the job. On timeout the job is accepted, and a later error is sent inside the stream.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager

FIRST_STEP_TIMEOUT_SECONDS = 5.0


@asynccontextmanager
async def wait_for_first_step[Step](
    steps: AsyncGenerator[Step, None],
    timeout: float = FIRST_STEP_TIMEOUT_SECONDS,
    get_first_step: Callable[[AsyncIterator[Step]], Awaitable[Step]] = anext,
) -> AsyncIterator[AsyncIterator[Step]]:
    """Wait up to `timeout` seconds for the first step, then yield an iterator of all `steps`. Exiting closes it."""
    async with aclosing(steps):
        first_step = asyncio.ensure_future(get_first_step(steps))
        try:
            await asyncio.wait([first_step], timeout=timeout)
            if first_step.done():
                first_step.result()  # raises while the HTTP status can still be set
            yield _PrependedIterator(first_step, steps)
        finally:
            first_step.cancel()
            await asyncio.gather(first_step, return_exceptions=True)


class _PrependedIterator[Step](AsyncIterator[Step]):
    """Yields the first step and then the rest, without the cost of resuming a generator for each."""

    def __init__(self, first_step: Awaitable[Step], remaining_steps: AsyncIterator[Step]) -> None:
        self._first: Awaitable[Step] | None = first_step
        self._rest = remaining_steps

    def __anext__(self) -> Awaitable[Step]:
        first_step, self._first = self._first, None
        return first_step or anext(self._rest)
