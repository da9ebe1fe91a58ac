"""Compares the render route with vLLM's Rust frontend: python benchmarks/render_server.py VLLM_RS [ROUNDS]

VLLM_RS is the `vllm-rs` executable in vLLM's wheel. All servers load the demo model's template and tokenizer, and
alternately get the same requests. Each result is the CPU time of the server process alone: the median of the rounds,
then their range. The conversations are source code that no server has seen. All must return the same token ids.
"""

import json
import sys
import sysconfig
from collections.abc import Iterator
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from harness.apis import Json
from harness.processes import Server, start_mock_upstream, start_tailrace, start_vllm_renderer

from tailrace.models.config import DEMO_MODEL

CONVERSATIONS_PER_ROUND, ONE_LINE_REQUESTS_PER_ROUND = 20, 300
PEER_NAME = "vllm-rs"
STEP_COUNT, RESULT_CHARS = 20, 4800
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{number}", "description": "Reads a file.", "parameters": PARAMETERS},
    }
    for number in range(8)
]


def iter_source_chunks() -> Iterator[str]:
    for directory in ("stdlib", "purelib"):
        for path in sorted(Path(sysconfig.get_path(directory)).rglob("*.py")):
            text = path.read_text(encoding="utf-8", errors="replace")
            if "<|" not in text and "<tool" not in text:  # the peer would tokenize these as control tokens
                yield from (text[end - RESULT_CHARS : end] for end in range(RESULT_CHARS, len(text), RESULT_CHARS))


def build_conversation(chunks: Iterator[str]) -> list[Json]:
    messages: list[Json] = [{"role": "user", "content": "Review this project."}]
    for number, chunk in enumerate(islice(chunks, STEP_COUNT + 1)):
        function = {"name": "tool_0", "arguments": json.dumps({"path": f"module_{number}.py"})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "Reading the next file.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": chunk})
    return messages


def build_workloads(chunks: Iterator[str]) -> dict[str, list[Json]]:
    conversations = [build_conversation(chunks) for _ in range(CONVERSATIONS_PER_ROUND)]
    return {
        "A new conversation": [{"messages": messages[:-2], "tools": TOOLS} for messages in conversations],
        "Its next turn": [{"messages": messages, "tools": TOOLS} for messages in conversations],
        "A one-line request": [
            {"messages": [{"role": "user", "content": f"What is {number} squared?"}]}
            for number in range(ONE_LINE_REQUESTS_PER_ROUND)
        ],
    }


def measure_requests(server: Server, requests: list[Json]) -> tuple[float, list[list[int]]]:
    """Return the server's CPU milliseconds per request, and the token ids of each request."""
    connection, bodies = HTTPConnection(urlsplit(server.url).netloc), []
    before = server.get_precise_cpu_seconds()
    for request in requests:
        body = json.dumps({"model": DEMO_MODEL, **request}).encode()
        connection.request("POST", "/v1/chat/completions/render", body, {"content-type": "application/json"})
        response = connection.getresponse()
        bodies.append(response.read())
        assert response.status == 200, bodies[-1]
    elapsed = server.get_precise_cpu_seconds() - before
    connection.close()
    return elapsed / len(requests) * 1e3, [json.loads(body)["token_ids"] for body in bodies]


def format_summary(samples: list[float]) -> str:
    return f"{median(samples):6.2f} ({min(samples):.2f} to {max(samples):.2f})"


def run_benchmark(servers: dict[str, Server], rounds: int) -> None:
    chunks, results, token_counts = iter_source_chunks(), {}, {}
    memory_at_rest = {name: server.get_resident_mib() for name, server in servers.items()}
    for round_index in range(rounds + 1):
        for label, requests in build_workloads(chunks).items():
            measurements = {name: measure_requests(server, requests) for name, server in servers.items()}
            peer_ms, expected_ids = measurements[PEER_NAME]
            for name, (milliseconds, ids) in measurements.items():
                assert ids == expected_ids, f"{label}: the token ids of {name} differ"
                if round_index:  # round 0 is the warm-up
                    results.setdefault((label, name), []).append((milliseconds, milliseconds / peer_ms))
            token_counts.setdefault(label, []).extend(map(len, expected_ids))
    for (label, name), samples in results.items():
        times, ratios = map(format_summary, zip(*samples, strict=True))
        print(f"{label:<19}{median(token_counts[label]):7,.0f} tokens  {name:<10}{times} ms {ratios} times")
    for name, server in servers.items():
        print(f"{name}: {memory_at_rest[name]:.0f} MiB at rest, {server.get_resident_mib():.0f} MiB afterwards")


if __name__ == "__main__":
    with (
        start_mock_upstream() as upstream,
        start_tailrace(upstream) as server,
        start_vllm_renderer(sys.argv[1]) as peer,
    ):
        run_benchmark({"tailrace": server, PEER_NAME: peer}, rounds=int(sys.argv[2]) if sys.argv[2:] else 5)
