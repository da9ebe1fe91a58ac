"""A client that only records chunks and arrival times. It parses and verifies afterwards, so it delays no stream."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiohttp
import msgspec

from harness.apis import MESSAGES, Api, Json, make_tools
from harness.processes import Server
from harness.workloads import Workload, parse_send_times


@dataclass
class RecordedResponse:
    api: Api
    workload: Workload
    status: int = 0
    chunks: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def record_chunk(self, chunk: bytes) -> None:
        self.times.append(time.monotonic())
        self.chunks.append(chunk)

    def verify_reply(self, *, finished: bool = True) -> None:
        """Assert that the reply matches the workload, and that it has a terminal event if and only if `finished`."""
        *events, _ = b"".join(self.chunks).split(b"\n\n")
        assert self.status == 200, f"{self.workload} got {self.status} {self.chunks}"
        assert finished == any(self.api.terminal_marker in event for event in events[-1:]), (
            f"{self.workload} got {events[-1:]}"
        )
        payloads = [event.partition(b"data: ")[2] for event in events]
        texts = [self.api.get_text(msgspec.json.decode(payload)) for payload in payloads if payload.startswith(b"{")]
        self.workload.verify_text("".join(texts), finished=finished)

    def get_token_latencies(self) -> list[tuple[float, float]]:
        """Return (send time at the upstream, latency in seconds) for each token."""
        arrivals: dict[float, float] = {}
        for chunk, arrived in zip(self.chunks, self.times, strict=True):
            for sent_at in parse_send_times(chunk.decode()):
                arrivals.setdefault(sent_at, arrived)  # Responses repeats its text
        return [(sent_at, arrived - sent_at) for sent_at, arrived in arrivals.items()]


def create_session() -> aiohttp.ClientSession:
    """Create a session that closes idle connections before uvicorn's five-second keep-alive timeout."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    headers = {"Content-Type": "application/json"}
    return aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(total=120))


def build_request_body(
    api: Api, workload: Workload, history: Sequence[Json] = (), tool_definitions: Sequence[Json] = ()
) -> bytes:
    messages = [*history, {"role": "user", "content": workload.format_as_text()}]
    return msgspec.json.encode(
        api.build_body(messages, tool_definitions or make_tools(workload.as_call)) | {"stream": True}
    )


async def send_request(
    session: aiohttp.ClientSession, server: Server, api: Api, workload: Workload, body: bytes = b""
) -> RecordedResponse:
    async with session.post(server.url + api.path, data=body or build_request_body(api, workload)) as response:
        received = RecordedResponse(api, workload, response.status)
        async for chunk in response.content.iter_any():
            received.record_chunk(chunk)
    return received


async def count_tokens(
    session: aiohttp.ClientSession,
    server: Server,
    workload: Workload,
    history: Sequence[Json],
    tool_definitions: Sequence[Json],
) -> int:
    body = build_request_body(MESSAGES, workload, history, tool_definitions)
    async with session.post(f"{server.url}/messages/count_tokens", data=body, raise_for_status=True) as response:
        return (await response.json())["input_tokens"]
