"""Runs uvicorn on a listening socket: in the foreground with graceful shutdown, or on a thread for tests."""

import asyncio
import ctypes
import errno
import faulthandler
import gc
import logging
import math
import os
import platform
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from tailrace.errors import SetupError
from tailrace.server.app import AsgiApp
from tailrace.server.http_protocol import HttpProtocol, WebSocketProtocol
from tailrace.server.limits import ServerLimits

logger = logging.getLogger(__name__)

_GIL_TIMEOUT_SECONDS = 1.0  # after this delay, assume that native code holds the GIL and blocks the watchdog


class ExitWatchdog:
    """Forces the process to exit by a deadline. Python cannot kill a thread, and joins running threads at exit."""

    def __init__(self) -> None:
        self._exit_time = math.inf
        self._exit_times: queue.SimpleQueue[float] = queue.SimpleQueue()  # the only signal-safe queue
        threading.Thread(target=self._wait_and_exit, name="tailrace-watchdog", daemon=True).start()

    def schedule_exit(self, seconds: float) -> None:
        """Exit the process after `seconds`, unless an earlier deadline is already set."""
        if (exit_time := time.monotonic() + seconds) < self._exit_time:
            self._exit_time = exit_time
            self._exit_times.put(exit_time)
            # This timer does not need the GIL. It dumps each thread's traceback and exits with status 1.
            faulthandler.dump_traceback_later(seconds + _GIL_TIMEOUT_SECONDS, exit=True, file=2)

    def _wait_and_exit(self) -> None:
        exit_time = self._exit_times.get()
        with suppress(queue.Empty):
            while True:
                exit_time = self._exit_times.get(timeout=max(exit_time - time.monotonic(), 0))
        logger.warning("exiting without waiting for work that did not stop")
        os._exit(0)


_OPEN_FILE_LIMIT = 10_240  # the highest limit that every macOS version allows
_ERROR_FLUSH_SECONDS = 2.0  # for the errors of aborted responses to reach their clients
_CLEANUP_SECONDS = 1.0  # after that, for the engine to close and threads to exit
_GIL_SWITCH_INTERVAL_SECONDS = 0.0005
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8  # from glibc's malloc.h


def create_listener(host: str, port: int) -> socket.socket:
    """Bind and listen on `host` and `port`. Clients that connect before the server runs wait in the backlog."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (socket.gaierror, UnicodeError) as error:
        raise SetupError(f"--host {host!r} is not a known name or address") from error
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {port} on {host} is already in use: choose another with --port") from error
        raise SetupError(f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # send each token without delay
    return listener


def raise_open_file_limit() -> None:
    """Raise `RLIMIT_NOFILE`. A proxied request uses two sockets, so 256 or 1,024 is too few for a full queue."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        target_limit = _OPEN_FILE_LIMIT if hard_limit == resource.RLIM_INFINITY else min(_OPEN_FILE_LIMIT, hard_limit)
        if soft_limit != resource.RLIM_INFINITY and soft_limit < target_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard_limit))


def configure_malloc() -> None:
    """Make glibc release freed memory. By default each thread has an arena, which stays at its peak size."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**20)  # larger blocks return to the OS when freed
        mallopt(_M_ARENA_MAX, 2)


def get_listener_url(listener: socket.socket) -> str:
    """Return the URL at which a local client reaches `listener`."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer(uvicorn.Server):
    """Shuts down immediately by aborting the open connections, which cancels their requests."""

    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=HttpProtocol,
            log_config=None,
            access_log=False,
            lifespan="on",
            ws=WebSocketProtocol,
            ws_max_size=(app.limits if isinstance(app, AsgiApp) else ServerLimits()).max_body_bytes,
            ws_ping_timeout=None,  # a client may not answer pings while it runs a tool
            ws_per_message_deflate=False,  # compressing each token costs more than it saves
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        async with asyncio.TaskGroup() as tasks:
            termination_task = tasks.create_task(self._terminate_requests())
            await super().shutdown(sockets)  # stops listening, and waits for every connection to close
            termination_task.cancel()

    async def _terminate_requests(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class GracefulServer(HttpServer):
    """Gives running requests `grace_seconds` on SIGTERM and no time on Ctrl-C, then ends them with an API error."""

    def __init__(self, app: AsgiApp, grace_seconds: float, on_ready: Callable[[], None]) -> None:
        super().__init__(app)
        self._limiter = app.limiter
        self._grace_seconds = grace_seconds
        self._on_ready = on_ready
        self._is_interrupted = False
        self._watchdog = ExitWatchdog()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        _reduce_event_loop_pauses()
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start shutdown. A second SIGTERM has no effect: a worker may get one from its parent and one from init."""
        self.should_exit = True
        self._is_interrupted |= sig == signal.SIGINT
        self._schedule_exit(0 if self._is_interrupted else self._grace_seconds)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self._schedule_exit(0)

    def _schedule_exit(self, grace_seconds: float) -> None:
        self._watchdog.schedule_exit(grace_seconds + _ERROR_FLUSH_SECONDS + _CLEANUP_SECONDS)

    async def _terminate_requests(self) -> None:
        self._limiter.start_shutdown(self._grace_seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._grace_seconds):
                # Polled, since a signal handler cannot safely wake the loop.
                while not self._is_interrupted and (self.server_state.connections or self.server_state.tasks):
                    await asyncio.sleep(0.1)
        self._limiter.start_shutdown(0)
        self._schedule_exit(0)
        await asyncio.sleep(_ERROR_FLUSH_SECONDS)
        await super()._terminate_requests()


def _reduce_event_loop_pauses() -> None:
    """Reduce event loop pauses, which stall every stream. The settings are process-wide: a mounted app skips them."""
    # A full collection would traverse every object loaded at startup, for tens of milliseconds.
    gc.collect()
    gc.freeze()
    # While a thread renders a prompt, the event loop waits this long for the GIL after each read and write.
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)


@contextmanager
def serve_in_background(app: ASGIApp) -> Iterator[str]:
    """Serve `app` on a free loopback port and yield the URL. Requests still running on exit are cancelled."""
    server = HttpServer(app)
    with create_listener("127.0.0.1", 0) as listener:
        url = get_listener_url(listener)
        thread = threading.Thread(target=server.run, args=([listener],), name="tailrace-server", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
