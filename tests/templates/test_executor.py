import asyncio
import threading
import time

import pytest

from tailrace.templates.executor import (
    WorkCancelled,
    limit_native_concurrency,
    run_cancellable_work,
    run_short_work,
    yield_to_scheduler,
)


def test_all_work_progresses_and_stops_on_cancellation():
    seconds, cancelled = dict.fromkeys("abc", 0.0), threading.Semaphore(0)

    def run_work(name):
        start = time.thread_time()
        try:
            while True:
                yield_to_scheduler()
                seconds[name] = time.thread_time() - start
        except WorkCancelled:
            cancelled.release()
            raise

    async def main():
        tasks = [asyncio.create_task(run_cancellable_work(run_work, name)) for name in seconds]
        while min(seconds.values()) < 0.15:  # so each has had more than one time slice
            await asyncio.sleep(0.05)
        assert await run_cancellable_work(str.upper, "hi") == "HI"
        for task in tasks:
            task.cancel()

    asyncio.run(asyncio.wait_for(main(), 60))
    assert all(cancelled.acquire(timeout=30) for _ in seconds)


def test_failed_work_releases_semaphore():
    def run_work():
        with limit_native_concurrency():
            raise ValueError("no")

    async def main():
        for _ in range(20):  # more than the semaphore's permit count
            with pytest.raises(ValueError, match="no"):
                await run_cancellable_work(run_work)

    asyncio.run(asyncio.wait_for(main(), 60))


def spin_until_restarted():
    while not threading.current_thread().name.startswith("tailrace-prompt"):
        yield_to_scheduler()


def enter_native_call():
    with limit_native_concurrency():
        pass


@pytest.mark.parametrize(
    ("work", "is_inline"), [(lambda: None, True), (spin_until_restarted, False), (enter_native_call, False)]
)
def test_short_work_moves_to_a_thread_only_if_it_would_block(work, is_inline):
    def run_work():
        work()
        return threading.current_thread()

    assert (asyncio.run(run_short_work(run_work)) is threading.current_thread()) == is_inline
