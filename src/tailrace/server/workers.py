"""Worker processes that share one socket, and the supervisor that starts, restarts and stops them.

The parent binds the port and serves no requests. Each worker loads its own backend and accepts from the same socket, so
the kernel distributes the connections. A worker that fails at startup stops the whole server, because the others would
fail in the same way. A worker that exits later is replaced. Each worker has a pipe, on which it reports its startup
and receives the settings of a reload.
"""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from tailrace.errors import SetupError
from tailrace.server import metrics
from tailrace.server.http_server import GracefulServer
from tailrace.server.logs import LogSettings, configure_logging
from tailrace.server.reload import block_sighup

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

logger = logging.getLogger(__name__)

# Called in each worker with the server's `on_ready` callback, and a function that blocks until `update_workers` sends
# a message. It must be picklable.
type ServerLoader = Callable[[Callable[[], None], Callable[[], Any]], GracefulServer]

_POLL_INTERVAL_SECONDS = 0.1
_RESTART_DELAY_SECONDS = 1.0  # prevents a tight restart loop
_KILL_TIMEOUT_SECONDS = 4.0  # after the grace period, before a hung worker is killed


class WorkerSupervisor:
    def __init__(
        self, load_server: ServerLoader, listener: socket.socket, grace_seconds: float, log_settings: LogSettings
    ) -> None:
        self._load_server = load_server
        self._log_settings = log_settings
        self._grace_seconds = grace_seconds
        self._listener = listener
        self._workers: list[_WorkerProcess] = []
        self._update_lock = threading.Lock()  # a worker that starts during an update must not miss it
        self._is_stopping = False

    def run_workers(self, worker_count: int, on_ready: Callable[[], None]) -> None:
        """Serve until SIGINT or SIGTERM. If an initial worker fails to start, stop all and raise `SetupError`."""
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._forward_signal)
        with metrics.share_metrics_between_workers():
            try:
                for _ in range(worker_count):
                    with self._update_lock:
                        self._workers.append(_WorkerProcess(self._load_server, self._listener, self._log_settings))
                if self._wait_until_ready():
                    on_ready()
                while not self._is_stopping:
                    self._replace_dead_workers()
                    time.sleep(_POLL_INTERVAL_SECONDS)
            finally:
                self._stop_workers()

    def update_workers(self, load_server: ServerLoader, message: object) -> None:
        """Send `message` to the running workers, and start later ones with `load_server`. Thread-safe."""
        with self._update_lock:
            self._load_server, workers = load_server, list(self._workers)
        for worker in workers:
            worker.send_message(message)

    def _forward_signal(self, signal_number: int, _: FrameType | None) -> None:
        self._is_stopping = True
        for worker in self._workers:
            worker.send_signal(signal_number)

    def _wait_until_ready(self) -> bool:
        while not self._is_stopping:
            if all(worker.is_ready for worker in self._workers):
                return True
            time.sleep(_POLL_INTERVAL_SECONDS)
            for worker in self._workers:
                if (failure := worker.poll_exit_reason()) and not self._is_stopping:
                    raise SetupError(f"a worker could not start: {failure}")
        return False

    def _replace_dead_workers(self) -> None:
        for index, worker in enumerate(self._workers):
            if (failure := worker.poll_exit_reason()) and not self._is_stopping:
                logger.error("worker %d is being replaced: %s", worker.pid, failure)
                metrics.mark_worker_dead(worker.pid)
                time.sleep(_RESTART_DELAY_SECONDS)
                with self._update_lock:
                    self._workers[index] = _WorkerProcess(self._load_server, self._listener, self._log_settings)

    def _stop_workers(self) -> None:
        self._listener.close()  # or the port would keep accepting connections that no worker serves
        for worker in self._workers:
            worker.send_signal(signal.SIGTERM)
        kill_time = time.monotonic() + self._grace_seconds + _KILL_TIMEOUT_SECONDS
        for worker in self._workers:
            worker.wait_or_kill(kill_time - time.monotonic())


class _WorkerProcess:
    """The parent's handle to a worker. The worker reports once: None when it is serving, or its startup error."""

    def __init__(self, load_server: ServerLoader, listener: socket.socket, log_settings: LogSettings) -> None:
        self.is_ready = False
        self._startup_error: str | None = None
        context = multiprocessing.get_context("spawn")  # a fork would not copy the tokenizer's threads
        self._connection, worker_connection = context.Pipe()
        self._process = context.Process(
            target=_run_worker, args=(load_server, listener, log_settings, worker_connection)
        )
        # A terminal sends SIGINT to the workers too. Inheriting SIG_IGN avoids a traceback during their imports.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            with block_sighup():  # inherited: only the parent reloads on it
                self._process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        worker_connection.close()
        self.pid = self._process.pid or 0

    def poll_exit_reason(self) -> str | None:
        """Read any startup report. Returns the reason the process exited, or None if it is running."""
        exit_code = self._process.exitcode  # read first, so that a report sent just before exit is not missed
        with suppress(EOFError, OSError):
            if self._connection.poll():
                self._startup_error = self._connection.recv()
                self.is_ready = self._startup_error is None
        return None if exit_code is None else self._startup_error or f"the process exited with status {exit_code}"

    def send_message(self, message: object) -> None:
        with suppress(OSError):  # the worker has exited, and its replacement gets the new loader
            self._connection.send(message)

    def send_signal(self, signal_number: int) -> None:
        if self._process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def wait_or_kill(self, timeout: float) -> None:
        self._process.join(max(timeout, 0))
        self._process.kill()
        self._process.join()


def _run_worker(
    load_server: ServerLoader, listener: socket.socket, log_settings: LogSettings, connection: "Connection"
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logging(log_settings)
    logging.disable(logging.WARNING)  # the parent has already logged this model's warnings
    try:
        server = load_server(lambda: connection.send(None), connection.recv)
    except SetupError as error:
        connection.send(str(error))
        return
    logging.disable(logging.NOTSET)
    server.run([listener])


def _exit_with_parent() -> None:
    """Send this process SIGTERM when the parent exits: a parent killed by SIGKILL cannot signal its workers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
