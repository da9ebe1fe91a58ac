"""Runs `tailrace serve` under limits on memory and CPU time, and measures its peak memory."""

import re
import resource
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.cli.serve_process import TAILRACE_EXECUTABLE, read_banner
from tests.http_client import Client

MIB = 2**20


def read_status_bytes(process, name):
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


@contextmanager
def run_capped_server(*arguments, max_growth_mib, max_cpu_seconds=60):
    """Yield a client, then assert that the server is alive and its peak memory grew by less than `max_growth_mib`."""
    command = [TAILRACE_EXECUTABLE, "serve", "--port", "0", *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"Base URL +(\S+)", read_banner(process.stdout))[1]
            initial_peak = read_status_bytes(process, "VmHWM")
            process.rlimit(resource.RLIMIT_DATA, (read_status_bytes(process, "VmData") + 600 * MIB,) * 2)
            process.rlimit(resource.RLIMIT_CPU, (max_cpu_seconds,) * 2)
            yield Client(url)
            assert process.poll() is None
            assert read_status_bytes(process, "VmHWM") - initial_peak < max_growth_mib * MIB
        finally:
            process.kill()
