"""Real upstreams, installed and started by the scripts in `scripts/upstreams/`."""

import http.client
import os
import signal
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryFile

SCRIPTS = Path(__file__).parents[2] / "scripts"
GRANITE = "ibm-granite/granite-4.0-350m"
_STARTUP_TIMEOUT = 600


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class UpstreamProcess:
    """A server process that runs for a `with` block, in which it can be killed and restarted on the same port."""

    def __init__(self, name, *arguments, ready_path="/health"):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._script = SCRIPTS / "upstreams" / f"{name}.sh"
        self._arguments = [str(argument) for argument in (self.port, *arguments)]
        self._ready_path = ready_path

    def __enter__(self):
        subprocess.run([self._script, "install"], check=True)
        self._log = TemporaryFile("w+", errors="replace")
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    def start(self):
        command = [self._script, "start", *self._arguments]
        self._process = subprocess.Popen(command, stdout=self._log, stderr=self._log, start_new_session=True)
        try:
            self._wait_until_ready()
        except BaseException:
            self.kill()
            raise

    @property
    def pid(self):
        return self._process.pid

    def kill(self):
        """Send SIGKILL to the process group that `start` created."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def fetch_path(self, path):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def _wait_until_ready(self):
        deadline = time.monotonic() + _STARTUP_TIMEOUT
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if self.fetch_path(self._ready_path)[0] == 200:
                    return
            time.sleep(0.2)
        self._log.seek(0)
        raise AssertionError(f"{self._script.name} did not start:\n{self._log.read()[-4000:]}")
