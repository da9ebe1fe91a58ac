"""Fixtures that run `tailrace serve` as a subprocess, in front of mock upstreams on loopback."""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack, suppress

import psutil
import pytest
import tomli_w

from tests.cli.serve_process import TAILRACE_EXECUTABLE, read_banner
from tests.http_client import HELLO, Client
from tests.repair.streams import make_chunk
from tests.repair.upstream import ChatUpstream
from tests.server.harness import fetch_metrics, send_request, wait_until


class ServerProcess:
    def __init__(self, process, config_path, log_path):
        self.process, self.config_path, self._log_path = process, config_path, log_path
        self.banner = read_banner(process.stdout)
        assert self.banner, self.read_log()
        self.client = Client(re.search(r"Base URL +(\S+)", self.banner)[1])

    def read_log(self):
        return self._log_path.read_text()

    def read_request_lines(self):
        lines = (json.loads(line) for line in self.read_log().splitlines() if line.endswith("}"))
        return [line for line in lines if line["message"] == "request"]

    def send_request(self, method, path, body=None, *, key=None, headers=None):
        """Return the status and the body."""
        headers = ({"x-api-key": key} if key else {}) | (headers or {})
        status, _, content = send_request(self.client, body, method=method, path=path, headers=headers)
        return status, content

    def post_chat(self, model="", *, key=None, headers=None, **fields):
        body = {"model": model, "messages": HELLO, **fields}
        return self.send_request("POST", "/v1/chat/completions", body, key=key, headers=headers)

    def fetch_metrics(self, key="", **options):
        return fetch_metrics(self.client, headers={"x-api-key": key}, **options)

    def reload_config(self, config, *, expected_message="reloaded the keys and models", message_count=1):
        """Write `config`, send SIGHUP to the process group as a terminal does, and wait for the log lines."""
        initial_count = self.read_log().count(expected_message)
        self.config_path.write_text(config if isinstance(config, str) else tomli_w.dumps(config))
        self.process.send_signal(signal.SIGHUP)
        for child in self.process.children():
            if "--multiprocessing-fork" in child.cmdline():
                child.send_signal(signal.SIGHUP)
        wait_until(lambda: self.read_log().count(expected_message) >= initial_count + message_count)

    def stop_server(self):
        self.process.terminate()
        assert self.process.wait(60) == 0
        assert "Traceback" not in self.read_log()


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_server(exit_stack, tmp_path):
    """Return a function that starts a server from a config table, flags and environment variables."""

    def kill_process_group(process):
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def start_process(config, *flags, **environment):
        config_path, log_path = tmp_path / "tailrace.toml", tmp_path / "log"
        config_path.write_text(tomli_w.dumps(config))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "TAILRACE_"))}
        process = psutil.Popen(
            [TAILRACE_EXECUTABLE, "serve", "--config", config_path, "--port", "0", "--log-format", "json", *flags],
            stdout=subprocess.PIPE,
            stderr=exit_stack.enter_context(log_path.open("w")),
            env=inherited | {"TMPDIR": str(tmp_path)} | environment,
            start_new_session=True,
            text=True,
        )
        exit_stack.callback(kill_process_group, exit_stack.enter_context(process))
        return ServerProcess(process, config_path, log_path)

    return start_process


@pytest.fixture
def chat_upstream(exit_stack):
    """A chat upstream with the models `first` and `second`. `table` is its settings in a config file."""
    upstream = exit_stack.enter_context(ChatUpstream())
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    upstream.reply = [make_chunk(content="High tide."), make_chunk("stop") | {"usage": usage}]
    upstream.table = {"upstream": upstream.url, "upstream-kind": "chat"}
    return upstream
