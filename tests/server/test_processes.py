"""`tailrace serve` as a subprocess, with an API key, workers and signals."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from starlette.responses import Response

from tailrace.server.http_server import serve_in_background
from tests.cli.serve_process import TAILRACE_EXECUTABLE, read_banner
from tests.http_client import HELLO, Client
from tests.server.harness import fetch_metrics, send_request, wait_until
from tests.server.mock_upstream import TOKEN_TEXT

CHAT_PATH = "/v1/chat/completions"
LONG_REPLY_TOKENS = 100_000

one_or_two_workers = pytest.mark.parametrize("workers", [1, 2])


class ServerProcess:
    def __init__(self, process, log):
        self.process = process
        self.read_log = log.read_text
        self.banner = read_banner(process.stdout)
        self.children = process.children() if self.banner else []

    @property
    def client(self):
        assert self.banner, self.read_log()
        return Client(self.banner.splitlines()[3].split()[-1])

    @property
    def workers(self):
        return [child for child in self.process.children() if is_running(child) and is_worker(child)]

    def start_stream(self, max_tokens):
        """Start a streaming request and return the stream after its first chunk."""
        stream = self.client.sdk.chat.completions.create(
            model="any", messages=HELLO, stream=True, max_tokens=max_tokens
        )
        next(stream)
        return stream

    def refuses_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", urlsplit(self.client.base_url).port)) != 0

    def wait_for_clean_exit(self, status=0):
        assert self.process.wait(60) == status
        wait_until(lambda: not any(map(is_running, self.children)))
        assert self.process.stdout.read() == ""  # the banner was printed only once
        assert "Traceback" not in self.read_log()


def is_worker(process):
    return "--multiprocessing-fork" in process.cmdline()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def start_server(model_directory, upstream, tmp_path):
    @contextmanager
    def start_process(*flags, url=upstream.url, program=(TAILRACE_EXECUTABLE,), **environment):
        command = [*program, "serve", model_directory, "--dialect", "hermes", "--upstream", url, "--port", "0"]
        log = tmp_path / "log"
        options = {
            "env": {**os.environ, "TMPDIR": str(tmp_path), **environment},
            "start_new_session": True,
            "text": True,
        }
        with (
            log.open("w") as stderr,
            psutil.Popen([*command, *map(str, flags)], stdout=subprocess.PIPE, stderr=stderr, **options) as process,
        ):
            try:
                yield ServerProcess(process, log)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    return start_process


def read_stream_text(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


@one_or_two_workers
def test_sigterm_finishes_short_reply_and_aborts_long_reply(start_server, workers, tmp_path):
    with start_server("--workers", workers, "--grace-seconds", 3) as server:
        long_stream, short_stream = server.start_stream(LONG_REPLY_TOKENS), server.start_stream(30)
        server.process.terminate()
        wait_until(server.refuses_connections)
        assert read_stream_text(short_stream) == TOKEN_TEXT * 30
        with pytest.raises(openai.APIError, match="shut down before the reply was finished"):
            read_stream_text(long_stream)
        server.wait_for_clean_exit()
    assert not list(tmp_path.glob("tailrace-metrics-*"))


@one_or_two_workers
def test_sigint_ends_grace_period(start_server, workers):
    with start_server("--workers", workers, "--grace-seconds", 3600) as server:
        long_stream = server.start_stream(LONG_REPLY_TOKENS)
        server.process.terminate()
        wait_until(server.refuses_connections)
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        with pytest.raises(openai.APIError, match="shut down"):
            read_stream_text(long_stream)
        server.wait_for_clean_exit()


def test_workers_exit_when_parent_is_killed(start_server):
    with start_server("--workers", 2) as server:
        assert len(server.workers) == 2
        server.process.kill()
        server.wait_for_clean_exit(-signal.SIGKILL)


@contextmanager
def suspend_worker(worker):
    """Suspend `worker` for the block, so that the other worker handles the requests."""
    worker.suspend()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        worker.resume()


def test_metrics_aggregate_across_workers_and_survive_worker_restart(start_server):
    with start_server("--workers", 2) as server:
        first, second = server.workers
        for worker, tokens in ((first, 2), (second, 3)):
            with suspend_worker(worker):
                assert send_request(server.client, {"messages": HELLO, "max_tokens": tokens})[0] == 200
        with suspend_worker(second):
            aborted_stream = server.start_stream(LONG_REPLY_TOKENS)
        for worker in (first, second):
            with suspend_worker(worker):
                metrics = fetch_metrics(server.client)
            assert (metrics["requests_total", CHAT_PATH, "200"], metrics["completion_tokens_total",]) == (2, 5)
            assert metrics["requests_in_flight",] == 1
        first.kill()
        wait_until(lambda: "is being replaced" in server.read_log())
        with suspend_worker(second):
            metrics = fetch_metrics(server.client)
        assert (metrics["requests_total", CHAT_PATH, "200"], metrics["requests_in_flight",]) == (2, 0)
        aborted_stream.close()


def test_worker_startup_failure_stops_server_with_one_line_error(start_server, upstream, tmp_path):
    async def fail_after_workers_start(scope, receive, send):
        should_fail = scope["type"] == "http" and any(tmp_path.glob("tailrace-metrics-*"))
        await (Response(status_code=401) if should_fail else upstream.app)(scope, receive, send)

    with serve_in_background(fail_after_workers_start) as url, start_server("--workers", 2, url=url) as server:
        server.wait_for_clean_exit(1)
        assert not server.banner
        assert server.read_log().splitlines()[-1].startswith("tailrace: a worker could not start")


def test_flags_reach_workers_and_secrets_are_not_logged_or_forwarded(start_server, upstream):
    flags = ("--workers", 2, "--upstream-key", "secret-b", "--allow-origin", "https://page.example", "--max-tools", 1)
    request = {"messages": [{"role": "user", "content": "secret-c"}], "max_tokens": 1}
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    headers = {"Authorization": "Bearer secret-a", "x-api-key": "secret-a", "Origin": "https://page.example"}
    with start_server(*flags, TAILRACE_API_KEY="secret-a") as server:
        assert send_request(server.client, request, path=f"{CHAT_PATH}?key=secret-a")[0] == 401
        assert send_request(server.client, {**request, "tools": tools}, headers=headers)[0] == 400
        assert send_request(server.client, request, headers=headers)[0] == 200
        server.process.terminate()
        server.wait_for_clean_exit()
    assert upstream.last_headers["authorization"] == "Bearer secret-b"
    assert "secret-a" not in str(upstream.last_headers)
    assert "$TAILRACE_API_KEY" in server.banner
    assert f"method=POST path={CHAT_PATH} status=401" in server.read_log()
    assert "secret" not in server.read_log() + server.banner


@one_or_two_workers
def test_config_file_sets_model_name_and_json_log_format(start_server, workers, tmp_path):
    config = tmp_path / "tailrace.toml"
    config.write_text(f'served-model-name = "ours"\nlog-format = "json"\nworkers = {workers}')
    with start_server("--config", config) as server:
        _, headers, body = send_request(server.client, {"messages": HELLO, "max_tokens": 2})
        assert fetch_metrics(server.client)["upstream_up",] == 1
        server.process.terminate()
        server.wait_for_clean_exit()
    lines = {line.get("request_id"): line for line in map(json.loads, server.read_log().splitlines())}
    line = lines[headers["x-request-id"]]
    assert (body["model"], line["model"], line["completion_tokens"], line["level"]) == ("ours", "ours", 2, "info")
    assert abs(datetime.fromisoformat(line["time"]) - datetime.now(UTC)) < timedelta(minutes=5)


def test_warning_log_level_omits_requests(start_server):
    with start_server("--log-level", "warning") as server:
        assert send_request(server.client, {"messages": HELLO, "max_tokens": 1})[0] == 200
        server.process.terminate()
        server.wait_for_clean_exit()
    assert CHAT_PATH not in server.read_log()


HUNG_THREAD_SCRIPT = """
import asyncio, ctypes, sys, time
from tailrace.backends.raw.backend import RawBackend
from tailrace.cli import main

def work():
    print("stuck", flush=True)
    time.sleep({gil_free_seconds})
    ctypes.PyDLL(None).sleep(600)  # native code that holds the GIL

RawBackend.count_tokens = lambda *_: asyncio.to_thread(work)
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("gil_free_seconds", "grace_seconds", "status"),
    [(600, 0, 0), (600, 3600, 0), (2.5, 0, 1)],
    ids=["waited for", "abandoned", "locked"],
)
def test_sigterm_exits_process_despite_hung_thread(start_server, gil_free_seconds, grace_seconds, status):
    with (
        start_server(
            "--grace-seconds",
            grace_seconds,
            program=[sys.executable, "-c", HUNG_THREAD_SCRIPT.format(gil_free_seconds=gil_free_seconds)],
        ) as server,
        server.client.open_connection(
            {"model": "any", "messages": HELLO}, path="/v1/messages/count_tokens"
        ) as connection,
    ):
        assert server.process.stdout.readline() == "stuck\n"
        server.process.terminate()
        if grace_seconds:
            connection.close()
        else:
            assert connection.getresponse().status == 503
        server.wait_for_clean_exit(status)
