"""Runs each server in its own process, on loopback, so that its CPU time and memory can be measured separately."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from urllib.error import HTTPError
from urllib.request import urlopen

import psutil
from huggingface_hub import snapshot_download

from tailrace.models.config import DEMO_MODEL

CHAT_MODEL_NAME = "chat-upstream"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_HOST = "127.0.0.1"


class Server:
    def __init__(self, process: psutil.Popen, url: str) -> None:
        self.url = url
        self._process = process

    def get_cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._get_process_tree())

    def get_precise_cpu_seconds(self) -> float:
        """Return the main process's CPU time in nanosecond resolution. `get_cpu_seconds` has 10 ms. Linux only."""
        clock_id = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(self._process.pid, ctypes.byref(clock_id)):
            raise OSError(error, os.strerror(error))
        return time.clock_gettime(clock_id.value)

    def get_resident_mib(self) -> float:
        return sum(process.memory_info().rss for process in self._get_process_tree()) / 2**20

    def count_open_files(self) -> int:
        return sum(process.num_fds() for process in self._get_process_tree())

    def count_threads(self) -> int:
        return sum(process.num_threads() for process in self._get_process_tree())

    def count_tasks_and_objects(self) -> tuple[int, int]:
        self._process.send_signal(signal.SIGUSR1)
        _, tasks, objects = next(line for line in self._process.stdout if line.startswith("Counts")).split()
        return int(tasks), int(objects)

    def _get_process_tree(self) -> list[psutil.Process]:
        return [self._process, *self._process.children()]


def start_mock_upstream() -> AbstractContextManager[Server]:
    return _start_process("harness.upstream")


def start_bare_relay(upstream: Server) -> AbstractContextManager[Server]:
    return _start_process("harness.bare_relay", upstream.url)


def start_tailrace(upstream: Server, *flags: str) -> AbstractContextManager[Server]:
    """Start `tailrace serve` with the demo model's template and tokenizer."""
    return _start_process(
        "harness.instrumented_server", "serve", DEMO_MODEL, "--upstream", upstream.url, "--port", "0", *flags
    )


@contextmanager
def start_tailrace_with_chat_model(upstream: Server, *flags: str) -> Iterator[Server]:
    """Start `tailrace serve` with the raw route of `upstream` as the default model, and its chat route as another."""
    config = f"""
        [[models]]
        model = "{DEMO_MODEL}"
        alias = ["*"]
        upstream = "{upstream.url}"

        [[models]]
        name = "{CHAT_MODEL_NAME}"
        upstream = "{upstream.url}"
        upstream-kind = "chat"
    """
    with NamedTemporaryFile("w", suffix=".toml") as config_file:
        print(config, file=config_file, flush=True)
        arguments = ("serve", "--config", config_file.name, "--port", "0", *flags)
        with _start_process("harness.instrumented_server", *arguments) as server:
            yield server


@contextmanager
def start_tailrace_with_vision_model() -> Iterator[Server]:
    """Start `tailrace serve` with a vision model's template and tokenizer, in front of its own mock upstream."""
    with _start_process("harness.vision_upstream") as upstream:
        arguments = ("serve", VISION_MODEL, "--upstream", upstream.url, "--port", "0")
        with _start_process("harness.instrumented_server", *arguments) as server:
            yield server


@contextmanager
def start_vllm_renderer(executable: str) -> Iterator[Server]:
    """Start `vllm-rs render` with the demo model's template and tokenizer."""
    directory = snapshot_download(DEMO_MODEL, allow_patterns=["*.json", "*.jinja"])
    port = find_free_port()
    with start_peer(port, executable, "render", directory, "--served-model-name", DEMO_MODEL) as server:
        yield server


@contextmanager
def start_smg(executable: str, upstream: Server) -> Iterator[Server]:
    """Start smg as an HTTP router, which relays the stream of `upstream` without parsing it."""
    arguments = [
        *("launch", "--worker-urls", upstream.url.removesuffix("/v1"), "--backend", "vllm", "--policy", "round_robin"),
        *("--prometheus-host", _HOST, "--prometheus-port", str(find_free_port()), "--log-level", "error"),
        *("--disable-tokenizer-autoload", "--disable-load-monitoring", "--shutdown-grace-period-secs", "1"),
    ]
    with start_peer(find_free_port(), executable, *arguments, base_path="/v1") as server:
        for _ in range(300):  # it registers the upstream after it starts to listen
            with suppress(HTTPError), urlopen(server.url.removesuffix("/v1") + "/readiness"):
                break
            time.sleep(0.1)
        else:
            sys.exit("smg did not become ready in 30 seconds")
        yield server


def find_free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def start_peer(port: int, *command: str, base_path: str = "") -> Iterator[Server]:
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    address_flags = ("--host", _HOST, "--port", str(port))
    with psutil.Popen([*command, *address_flags], env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            while not any(item.laddr.port == port for item in process.net_connections()):
                if process.poll() is not None:
                    sys.exit(f"{command[0]} exited with status {process.returncode}")
                time.sleep(0.1)
            yield Server(process, f"http://{_HOST}:{port}{base_path}")
        finally:
            process.terminate()


@contextmanager
def _start_process(module: str, *arguments: str) -> Iterator[Server]:
    command, directory = [sys.executable, "-m", module, *arguments], Path(__file__).parents[1]
    with (
        TemporaryFile("w+") as log,
        psutil.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            url = next((line.split()[-1] for line in process.stdout if line.startswith("Base URL")), None)
            if url is None:
                log.seek(0)
                sys.exit(f"{module} did not start:\n{log.read()}")
            yield Server(process, url)
        finally:
            process.terminate()
