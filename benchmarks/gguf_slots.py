"""Compares the default GGUF slots with --parallel 1 and 4: python benchmarks/gguf_slots.py FILE CONTEXT

Each configuration runs in its own process and receives four concurrent requests. The output shows its memory, tokens
per CPU second, and how many requests were decoded concurrently. To compare llama-server too, append its path.
"""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

import psutil

REQUEST_COUNT, TOKEN_COUNT = 4, 24
TAILRACE = str(Path(sys.executable).with_name("tailrace"))


def stream_completion(url: str, first: int) -> list[float]:
    """Stream one completion and return the arrival time of each token."""
    body = {
        "prompt": f"{first}, {first + 1}, {first + 2},",
        "max_tokens": TOKEN_COUNT,
        "temperature": 0,
        "stream": True,
    }
    with urlopen(
        Request(f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    ) as lines:
        return [time.monotonic() for line in lines if line.startswith(b"data: {")]


def is_healthy(url: str) -> bool:
    try:
        urlopen(f"{url}/health").close()
    except OSError:
        return False
    return True


def measure_server(name: str, command: list[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", str(port)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_healthy(url):
                if server.poll() is not None:
                    sys.exit(f"{name} did not start")
                time.sleep(0.2)
            start = sum(server.cpu_times()[:2])
            with ThreadPoolExecutor(REQUEST_COUNT) as pool:
                replies = list(pool.map(stream_completion, [url] * REQUEST_COUNT, range(10, 50, 10)))
            rate = REQUEST_COUNT * TOKEN_COUNT / (sum(server.cpu_times()[:2]) - start)
            concurrent_count = sum(times[0] < min(timestamps[-1] for timestamps in replies) for times in replies)
            memory = server.memory_info().rss / 2**20
            print(f"{name:<22} {memory:5.0f} MiB {rate:6.1f} tokens a second, {concurrent_count} at once", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    _, path, context, *programs = sys.argv
    serve_command = [TAILRACE, "serve", path, "--context-length", context]
    measure_server("tailrace", serve_command)
    for slots in ("1", "4"):
        measure_server(f"tailrace --parallel {slots}", [*serve_command, "--parallel", slots])
    for program in programs:
        measure_server("llama-server", [program, "--model", path, "--ctx-size", context, "--offline", "--no-ui"])
