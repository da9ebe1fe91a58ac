"""An expensive prompt does not affect other requests. The server is a subprocess with memory and CPU rlimits."""

import json
import re
import resource
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.cli.serve_process import TAILRACE_EXECUTABLE
from tests.http_client import HELLO
from tests.server.harness import wait_until
from tests.server.test_processes import ServerProcess

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's rlimits and VmHWM")

MIB = 2**20
SLOW_REQUEST = {"messages": [{"role": "user", "content": "slow"}] * 2000}  # 2,000 messages allow a 30-second render
TEMPLATE = """
{%- if messages[0].content == "slow" %}
    {%- for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}
{%- endif %}
{%- for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"""


@pytest.fixture(scope="module")
def server(model_directory, upstream, tmp_path_factory):
    directory = shutil.copytree(model_directory, tmp_path_factory.mktemp("costly") / "model")
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    flags = ["--dialect", "hermes", "--upstream", upstream.url, "--port", "0", "--context-length", "32768"]
    command, log = [TAILRACE_EXECUTABLE, "serve", directory, *flags, "--grace-seconds", "1"], directory / "log"
    with log.open("w") as stderr, psutil.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            process.rlimit(resource.RLIMIT_DATA, (1024 * MIB,) * 2)
            process.rlimit(resource.RLIMIT_CPU, (25, 25))
            yield ServerProcess(process, log)
        finally:
            if process.poll() is None:
                process.kill()


def get_peak_memory(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) * 1024


def get_cpu_seconds(server):
    return sum(server.process.cpu_times()[:2])


def is_idle(server):
    baseline = get_cpu_seconds(server)
    time.sleep(0.5)
    return get_cpu_seconds(server) - baseline < 0.02


def start_slow_requests(server, stack, count):
    baseline = get_cpu_seconds(server)
    for _, path in zip(range(count), ["/v1/chat/completions", "/v1/messages/count_tokens"] * count, strict=False):
        stack.enter_context(server.client.open_connection(SLOW_REQUEST, path=path))
    wait_until(lambda: get_cpu_seconds(server) > baseline + 0.1 * count)


def test_huge_prompt_is_rejected_and_counted_with_bounded_memory(server):
    text = "1,0," * (3 * MIB)  # one token per byte
    baseline = get_peak_memory(server)
    status, body = server.client.send_request({"messages": [{"role": "user", "content": text}]})
    error = json.loads(body)["error"]
    assert (status, error["code"]) == (400, "context_length_exceeded")
    counts = [int(re.fullmatch(r"prompt is too long: (\d+) tokens > 32767 maximum", error["message"])[1])]
    for path, fields in {
        "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": text}]},
        "/v1/responses/input_tokens": {"input": text},
    }.items():
        counts.append(json.loads(server.client.send_request(fields, path=path)[1])["input_tokens"])
    assert counts == [pytest.approx(len(text), rel=0.01)] * 3
    assert get_peak_memory(server) - baseline < 250 * MIB


def test_slow_rendering_does_not_block_others_and_stops_on_disconnect(server):
    with ExitStack() as clients:
        start_slow_requests(server, clients, 12)
        assert server.client.send_request({"messages": HELLO, "max_tokens": 1})[0] == 200
    wait_until(lambda: is_idle(server))
    assert server.process.poll() is None  # RLIMIT_CPU did not kill it


def test_sigterm_stops_server_during_rendering(server):
    with ExitStack() as clients:
        start_slow_requests(server, clients, 3)
        server.process.terminate()
        server.wait_for_clean_exit()
