"""SIGHUP handling, and the thread on which reloads run, so that loading a model never blocks the event loop."""

import logging
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tailrace.errors import SetupError

logger = logging.getLogger(__name__)


@contextmanager
def listen_for_sighup() -> Iterator[Callable[[], None]]:
    """Yield a function that blocks until SIGHUP. A signal that arrives earlier, as during startup, is not lost."""
    signals: queue.SimpleQueue[None] = queue.SimpleQueue()  # the only signal-safe queue
    if sys.platform == "win32":
        yield signals.get
        return
    previous_handler = signal.signal(signal.SIGHUP, lambda *_: signals.put(None))
    try:
        yield signals.get
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


@contextmanager
def block_sighup() -> Iterator[None]:
    """Block SIGHUP on this thread. A process that is started in the block inherits that, and never receives it."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def start_reload_thread[Settings](
    wait_for_settings: Callable[[], Settings], apply_settings: Callable[[Settings], None]
) -> None:
    """Apply each result of `wait_for_settings` in turn. If either function raises, the error is logged."""

    def run_reloads() -> None:
        while True:
            try:
                apply_settings(wait_for_settings())
            except (EOFError, ConnectionResetError):  # this is a worker, and its parent has exited
                return
            except SetupError as error:
                logger.error("the reload failed, so the previous configuration is still in force: %s", error)
            except Exception:
                logger.exception("the reload failed, so the previous configuration is still in force")

    threading.Thread(target=run_reloads, name="tailrace-reload", daemon=True).start()
