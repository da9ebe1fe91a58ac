"""Parallel sampling (`n` > 1): concurrent generation of several choices on any backend.

Each choice is a separate request in a separate task, since a backend's deadlines are bound to the task that entered it.
The tasks pass events or exceptions to one consumer through a bounded queue, so a slow client applies backpressure to
all. No choice is read until the backend has accepted all of them, so a rejection can still set the HTTP status.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property

from tailrace.backends.generation_state import GenerationState
from tailrace.backends.protocol import Generation, Observer, SupportsGenerate
from tailrace.backends.request import Request
from tailrace.backends.shared_preparation import SharedPreparation
from tailrace.backends.usage import Usage
from tailrace.parsing.events import Event

type ChoiceEvents = tuple[int, list[Event]]


def expand_choices(request: Request, count: int) -> list[Request]:
    """Return `count` copies of `request`, each with its own `sample_index`."""
    if count == 1:
        return [request]
    preparation = SharedPreparation()
    return [replace(request, sample_index=index, shared_preparation=preparation) for index in range(count)]


def sum_usage(choices: Iterable[tuple[Request, Usage]]) -> Usage:
    """Sum the usage of `choices`, counting each prompt once."""
    total = Usage(0)
    for request, usage in choices:
        if not request.sample_index:
            total.prompt_tokens += usage.prompt_tokens
            total.cached_tokens += usage.cached_tokens
            total.exact_turns += usage.exact_turns
            total.rendered_turns += usage.rendered_turns
        total.completion_tokens += usage.completion_tokens
        total.reasoning_tokens += usage.reasoning_tokens
    return total


@asynccontextmanager
async def generate_choices(
    backend: SupportsGenerate, requests: Sequence[Request], observer: Observer | None = None
) -> AsyncIterator["ParallelGeneration"]:
    """Run `Backend.generate` concurrently for `requests`. `observer` observes only the first.

    A failure in any choice, or exiting the context, cancels all of them.
    """
    choices = ParallelGeneration(requests)
    tasks = [
        asyncio.create_task(choices.run_choice(index, backend, None if index else observer))
        for index in range(len(requests))
    ]
    try:
        await choices.wait_until_accepted()
        yield choices
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class ParallelGeneration:
    """An async iterable of `(choice index, events)`, in order of arrival, after one empty item per choice."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._generations: dict[int, Generation] = {}
        self._all_accepted = asyncio.Event()
        # Each task puts None when its request is accepted, and again when it finishes.
        self._queue: asyncio.Queue[ChoiceEvents | Exception | None] = asyncio.Queue(len(requests))

    @cached_property
    def states(self) -> list[GenerationState]:
        return [self._generations[index].state for index in range(len(self._requests))]

    @property
    def state(self) -> GenerationState:
        """A state with only the total usage of all choices."""
        return GenerationState(sum_usage(zip(self._requests, (state.usage for state in self.states), strict=True)))

    @property
    def first_token_at(self) -> float | None:
        return min(filter(None, (generation.first_token_at for generation in self._generations.values())), default=None)

    async def run_choice(self, index: int, backend: SupportsGenerate, observer: Observer | None) -> None:
        try:
            async with backend.generate(self._requests[index], observer) as generation:
                self._generations[index] = generation
                await self._queue.put(None)
                await self._all_accepted.wait()
                async for events in generation:
                    await self._queue.put((index, events))
        except Exception as error:
            await self._queue.put(error)
        else:
            await self._queue.put(None)

    async def wait_until_accepted(self) -> None:
        for _ in self._requests:
            await self._get_next_item()
        self._all_accepted.set()

    async def __aiter__(self) -> AsyncIterator[ChoiceEvents]:
        # Start the choices in index order: the OpenAI SDK's accumulator raises `IndexError` if an index is skipped.
        for index in range(len(self._requests)):
            yield index, []
        for _ in self._requests:
            while item := await self._get_next_item():
                yield item

    async def _get_next_item(self) -> ChoiceEvents | None:
        item = await self._queue.get()
        if isinstance(item, Exception):
            raise item
        return item
