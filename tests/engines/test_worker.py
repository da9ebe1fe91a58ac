import asyncio
import threading
import weakref
from contextlib import AsyncExitStack

import pytest

from tailrace.engines.protocol import Step
from tailrace.engines.worker import MAX_UNREAD_STEPS, RoundRobinWorker, SlowReaderError

pytestmark = pytest.mark.anyio


def block_until(gate):
    yield Step("started")
    assert gate.wait(30)


def record_start(log, name):
    log.append(name)
    yield Step(name)


async def test_jobs_run_by_priority_then_arrival_and_cancelled_job_never_starts():
    worker, gate, log = RoundRobinWorker(), threading.Event(), []
    async with AsyncExitStack() as stack:
        await anext(await stack.enter_async_context(worker.submit_job(block_until(gate))))
        async with worker.submit_job(record_start(log, "cancelled")):
            pass
        jobs = [("first", 0), ("idle", 1), ("second", 0), ("urgent", -1)]
        queued = [
            await stack.enter_async_context(worker.submit_job(record_start(log, name), priority))
            for name, priority in jobs
        ]
        gate.set()  # only the event loop can do this, so the blocked job was not running on it
        await asyncio.gather(*map(anext, queued))
    assert log == ["urgent", "first", "second", "idle"]


async def test_jobs_run_round_robin_up_to_max_concurrency():
    def log_twice(name):
        for _ in range(2):
            log.append(name)
            yield None

    worker, gate, log = RoundRobinWorker(max_concurrency=2), threading.Event(), []
    worker._executor.submit(gate.wait)
    async with AsyncExitStack() as stack:
        jobs = [await stack.enter_async_context(worker.submit_job(log_twice(name))) for name in "abc"]
        gate.set()
        assert [step for job in jobs async for step in job] == []
    assert "".join(log) == "ababcc"


async def test_exiting_context_closes_infinite_job():
    def run_forever():
        yield Step("started")
        while True:
            yield None

    worker = RoundRobinWorker()
    async with worker.submit_job(run_forever()) as steps:
        await anext(steps)
    async with worker.submit_job(record_start([], "next")) as steps:
        assert [step async for step in steps] == [Step("next")]


async def test_error_fails_only_its_job():
    def fail_after_one_step():
        yield Step("so far")
        raise MemoryError

    worker = RoundRobinWorker()
    async with (
        worker.submit_job(fail_after_one_step()) as failed,
        worker.submit_job(record_start([], "next")) as healthy,
    ):
        assert await anext(failed) == Step("so far")
        with pytest.raises(MemoryError):
            await anext(failed)
        assert await anext(healthy) == Step("next")


async def test_slow_reader_is_cancelled_without_blocking_other_jobs():
    def emit_forever():
        while True:
            yield Step("a", 1)

    worker = RoundRobinWorker()
    async with worker.submit_job(emit_forever()) as unread, worker.submit_job(record_start([], "next")) as next_job:
        assert await anext(next_job) == Step("next")
        for _ in range(MAX_UNREAD_STEPS):
            await anext(unread)
        with pytest.raises(SlowReaderError):
            await anext(unread)


async def test_step_limit_applies_only_to_unread_steps(monkeypatch):
    monkeypatch.setattr("tailrace.engines.worker.MAX_UNREAD_STEPS", 2)
    read = threading.Semaphore(0)

    def emit_in_lockstep():
        for _ in range(5):
            yield Step("a", 1)
            assert read.acquire(timeout=30)

    tokens = 0
    async with RoundRobinWorker().submit_job(emit_in_lockstep()) as steps:
        async for step in steps:
            tokens += step.tokens
            read.release()
    assert tokens == 5


async def test_cancelled_queued_job_is_released_immediately():
    worker, gate, job = RoundRobinWorker(), threading.Event(), record_start([], "left")
    job_reference = weakref.ref(job)
    async with worker.submit_job(block_until(gate)) as running:
        await anext(running)
        async with worker.submit_job(job):
            del job
        assert job_reference() is None
        gate.set()
