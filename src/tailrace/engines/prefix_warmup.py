"""Warms llama.cpp's prompt cache with the system prompt, in-process or upstream.

The cache of a sliding-window or hybrid model cannot be trimmed, so llama.cpp restores a checkpoint instead. For a raw
prompt it saves checkpoints only near the end, so a second conversation that diverges earlier gets no cache hit:

    first conversation     [ system prompt ][ a long message   ^  ^]       ^ is a checkpoint
    second conversation    [ system prompt ][ another ]                    nothing is reused

So the shared prefix is first sent as a separate request with `max_tokens=1`, which leaves a checkpoint at its end.

llama.cpp does not report the model's cache type, and with any model the warmup discards what was cached after the
prefix. So it runs only for a conversation's first request, and only once per system prompt, unless a response shows
that llama.cpp has evicted it. If the warmup fails, as llama-server does on a token that is not valid UTF-8, the job
still runs, and raises any error that also applies to it.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace

from tailrace.engines.protocol import Job, Step
from tailrace.errors import EngineError
from tailrace.prompts.prompt import Prompt

type StepStream = AbstractAsyncContextManager[AsyncIterator[Step]]

_MIN_PREFIX_TOKENS = 256  # shorter prefixes are not worth a request
_MAX_TRACKED_PREFIXES = 32


class PrefixWarmer:
    def __init__(self, generate: Callable[[Job], StepStream]) -> None:
        self._generate = generate
        self._warm_prefixes: deque[list[int]] = deque(maxlen=_MAX_TRACKED_PREFIXES)

    def run_job(self, job: Job) -> StepStream:
        if job.has_history or job.input.length < _MIN_PREFIX_TOKENS:
            return self._generate(job)
        return self._run_with_warmup(job)

    @asynccontextmanager
    async def _run_with_warmup(self, job: Job) -> AsyncIterator[AsyncIterator[Step]]:
        ids = job.input.token_ids
        warm_prefix = next((prefix for prefix in self._warm_prefixes if ids[: len(prefix)] == prefix), None)
        prefix_length = 0 if warm_prefix else min(await asyncio.to_thread(job.find_boundaries), default=0)
        async with AsyncExitStack() as stack:
            request_stack = await stack.enter_async_context(AsyncExitStack())
            warmup_steps = None
            if prefix_length >= _MIN_PREFIX_TOKENS:
                warmup_job = replace(
                    job, input=Prompt("", ids[:prefix_length]), max_tokens=1, grammar="", json_schema=None
                )
                with suppress(EngineError):
                    warmup_steps = await request_stack.enter_async_context(self._generate(warmup_job))
            if warmup_steps is not None:
                steps = self._run_after_warmup(warmup_steps, request_stack, job, ids[:prefix_length])
            else:
                steps = self._detect_eviction(
                    await request_stack.enter_async_context(self._generate(job)), warm_prefix or []
                )
            yield await stack.enter_async_context(aclosing(steps))

    async def _run_after_warmup(
        self, warmup_steps: AsyncIterator[Step], request_stack: AsyncExitStack, job: Job, prefix: list[int]
    ) -> AsyncGenerator[Step, None]:
        """Finish the warmup, then yield the job's steps. Tokens that the warmup computed do not count as cached."""
        computed_tokens = len(prefix)
        with suppress(EngineError):
            async for step in warmup_steps:
                computed_tokens -= step.cached_tokens
                if step.end:
                    break
        await request_stack.aclose()
        self._warm_prefixes.append(prefix)
        async for step in await request_stack.enter_async_context(self._generate(job)):
            step.cached_tokens = max(step.cached_tokens - computed_tokens, 0)
            yield step

    async def _detect_eviction(self, steps: AsyncIterator[Step], prefix: list[int]) -> AsyncGenerator[Step, None]:
        cached_tokens = 0
        async for step in steps:
            cached_tokens += step.cached_tokens
            if step.end and cached_tokens < len(prefix) // 2 and prefix in self._warm_prefixes:
                self._warm_prefixes.remove(prefix)
            yield step
