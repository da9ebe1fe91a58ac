"""Measures what recovery adds to the CPU time of a healthy request: python benchmarks/recovery_cost.py [PAIRS]

One `tailrace serve --upstream` proxies a mock upstream. A pair is two adjacent short batches of the same requests, in
random order: one with the default settings, and one with `Tailrace-Max-Retries: 0`, which bypasses recovery. Each
result is the median ratio of the server's CPU time in a pair, then its 95% bootstrap confidence interval. The last row
has recovery off on both sides, so its interval should contain 1.
"""

import asyncio
import random
import sys
from statistics import median, quantiles

import aiohttp
import uvloop
from harness.apis import CHAT, make_tools
from harness.clients import build_request_body, create_session, send_request
from harness.processes import Server, start_mock_upstream, start_tailrace
from harness.workloads import Workload

STREAM_COUNT, WARM_UP_PAIRS, BOOTSTRAP_SAMPLES = 4, 10, 2000
ONE_TOKEN_CALL = Workload(0, tokens=1, as_call=True)
CASES = {  # the workload, and the retry limit that is compared with 0
    "Prose, 120 tokens": (Workload(0, tokens=120, interval=1 / 1000, in_step=True), 2),
    "A call, 120 tokens": (Workload(0, tokens=120, interval=1 / 1000, in_step=True, as_call=True), 2),
    "A call, 1 token": (ONE_TOKEN_CALL, 2),
    "Control": (ONE_TOKEN_CALL, 0),
}


async def measure_cpu_seconds(
    session: aiohttp.ClientSession, server: Server, workload: Workload, max_retries: int
) -> float:
    body = build_request_body(CHAT, workload, tool_definitions=make_tools(4))
    session.headers["Tailrace-Max-Retries"] = str(max_retries)
    before = server.get_precise_cpu_seconds()
    replies = await asyncio.gather(*(send_request(session, server, CHAT, workload, body) for _ in range(STREAM_COUNT)))
    await asyncio.sleep(0.003)  # the server logs a request after its last write
    elapsed = server.get_precise_cpu_seconds() - before
    for reply in replies:
        reply.verify_reply()
    return elapsed


async def measure_ratio(session: aiohttp.ClientSession, server: Server, workload: Workload, max_retries: int) -> float:
    limits, seconds = (0, max_retries), [0.0, 0.0]
    for index in random.sample(range(2), 2):
        seconds[index] = await measure_cpu_seconds(session, server, workload, limits[index])
    return seconds[1] / seconds[0]


def estimate_confidence_interval(ratios: list[float]) -> tuple[float, float]:
    medians = [median(random.choices(ratios, k=len(ratios))) for _ in range(BOOTSTRAP_SAMPLES)]
    lower, *_, upper = quantiles(medians, n=40)
    return lower, upper


async def run_benchmark(server: Server, pair_count: int) -> None:
    for label, case in CASES.items():
        async with create_session() as session:
            ratios = [await measure_ratio(session, server, *case) for _ in range(WARM_UP_PAIRS + pair_count)]
        del ratios[:WARM_UP_PAIRS]
        lower, upper = estimate_confidence_interval(ratios)
        print(f"{label:<24} {median(ratios):.3f} times ({lower:.3f} to {upper:.3f})", flush=True)


if __name__ == "__main__":
    with start_mock_upstream() as upstream, start_tailrace(upstream) as tailrace_server:
        uvloop.run(run_benchmark(tailrace_server, pair_count=int(sys.argv[1]) if sys.argv[1:] else 500))
