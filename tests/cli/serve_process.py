"""Runs `tailrace serve` as a subprocess."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from tests.http_client import Client

TAILRACE_EXECUTABLE = Path(sys.executable).with_name("tailrace")


def read_banner(output):
    """Read the banner, which ends with a curl command between two empty lines. Returns "" if startup failed."""
    banner = ""
    while banner.count("\n\n") < 2 and (line := output.readline()):
        banner += line
    return banner


@contextmanager
def run_server_process(*arguments):
    """Yield a client and the banner, then assert that SIGINT stops the server with no traceback."""
    command = [TAILRACE_EXECUTABLE, "serve", "--port", "0", *arguments]
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
        try:
            banner = read_banner(server.stdout)
            log.seek(0)
            assert banner, log.read()
            yield Client(re.search(r"Base URL +(\S+)", banner)[1]), banner
            server.send_signal(signal.SIGINT)
            server.wait(60)
        finally:
            server.kill()
        log.seek(0)
        assert "Traceback" not in log.read()
