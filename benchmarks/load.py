"""Measures token latency with 1,000 concurrent streams: python benchmarks/load.py [TOKENS_PER_SECOND]

The same load is sent directly to the mock upstream, through the bare relay, through one worker and through two. Each
token carries its send timestamp. Only tokens sent while all streams were running are timed, and every reply is
verified. Streams through tailrace use the three APIs round-robin.
"""

import asyncio
import sys
from collections.abc import Sequence
from statistics import quantiles

import uvloop
from harness.apis import APIS, COMPLETIONS, Api
from harness.clients import RecordedResponse, create_session, send_request
from harness.processes import Server, start_bare_relay, start_mock_upstream, start_tailrace
from harness.workloads import Workload

from tailrace.server.http_server import raise_open_file_limit

STREAM_COUNT, RAMP_SECONDS, DURATION_SECONDS = 1000, 5, 20
MAX_REQUESTS_FLAGS = ("--max-requests", str(STREAM_COUNT))  # per worker: connections are not balanced evenly


async def run_load(server: Server, apis: Sequence[Api], rate: float) -> tuple[list[RecordedResponse], float, float]:
    """Return the replies, and the CPU cores and KiB per stream measured while all streams are running."""
    async with create_session() as session:

        async def run_stream(number: int) -> RecordedResponse:
            await asyncio.sleep(RAMP_SECONDS * number / STREAM_COUNT)
            return await send_request(
                session, server, apis[number % len(apis)], Workload(number, int(DURATION_SECONDS * rate), 1 / rate)
            )

        await asyncio.gather(*(send_request(session, server, api, Workload(0, 2)) for api in apis for _ in range(20)))
        idle_mib = server.get_resident_mib()
        replies = asyncio.gather(*map(run_stream, range(STREAM_COUNT)))
        await asyncio.sleep(RAMP_SECONDS * 1.5)
        before, window = server.get_cpu_seconds(), DURATION_SECONDS - RAMP_SECONDS * 1.5
        await asyncio.sleep(window)
        cores, kib = (
            (server.get_cpu_seconds() - before) / window,
            (server.get_resident_mib() - idle_mib) * 1024 / STREAM_COUNT,
        )
        return await replies, cores, kib


def report_load(label: str, server: Server, apis: Sequence[Api], rate: float) -> None:
    replies, cores, kib = uvloop.run(run_load(server, apis, rate))
    for reply in replies:
        reply.verify_reply()
    streams = [reply.get_token_latencies() for reply in replies]
    start, end = max(tokens[0][0] for tokens in streams), min(tokens[-1][0] for tokens in streams)
    assert start < end, "the streams never all ran at once"
    delays = [delay * 1e3 for tokens in streams for sent_at, delay in tokens if start <= sent_at < end]
    percentiles = quantiles(delays, n=100)
    print(
        f"{label:<12} {len(delays) / (end - start):7,.0f} tokens a second   median {percentiles[49]:6.2f} ms"
        f"   p99 {percentiles[98]:6.1f} ms   {cores:.2f} cores   {kib:4.0f} KiB a stream",
        flush=True,
    )


def main(rate: float) -> None:
    raise_open_file_limit()
    with start_mock_upstream() as upstream:
        report_load("No relay", upstream, [COMPLETIONS], rate)
        with start_bare_relay(upstream) as bare:
            report_load("Bare relay", bare, [COMPLETIONS], rate)
        for label, workers in (("One worker", "1"), ("Two workers", "2")):
            with start_tailrace(upstream, "--workers", workers, *MAX_REQUESTS_FLAGS) as server:
                report_load(label, server, APIS, rate)


if __name__ == "__main__":
    main(rate=float(sys.argv[1]) if sys.argv[1:] else 5)
