"""Measures a worker's CPU time per token and per request: python benchmarks/relay.py [ROUNDS] [--smg EXECUTABLE]

`tailrace serve --upstream`, a bare byte relay and smg alternately proxy a mock upstream. The last two parse nothing.
Each result is the CPU time of that process alone: the median of the rounds, then their range. Ratios are to smg, or to
the bare relay without `--smg`. Every reply is verified.

A process that is short of CPU time reads several tokens at once, which makes each look cheaper. So each row also has
the tokens per client read. Lower `--streams` until that is near 1 in the rows without `--stream-interval`.
"""

import argparse
import asyncio
from contextlib import ExitStack
from statistics import median

import uvloop
from harness.apis import APIS, CHAT, COMPLETIONS, SENTENCE, Api, Json, make_tools
from harness.clients import build_request_body, count_tokens, create_session, send_request
from harness.processes import Server, start_bare_relay, start_mock_upstream, start_smg, start_tailrace
from harness.workloads import Workload
from msgspec.structs import replace

STREAM_INTERVAL = 10
TEXT_WORKLOAD = Workload(0, tokens=100, interval=1 / 25, in_step=True)
WORKLOADS = {
    "Prose": TEXT_WORKLOAD,
    "Token ids": replace(TEXT_WORKLOAD, has_ids=True),
    "Arguments": replace(TEXT_WORKLOAD, as_call=True),
    "Out of step": replace(TEXT_WORKLOAD, in_step=False),
}
AGENT_HISTORY = [{"role": role, "content": SENTENCE * 20} for role in ("user", "assistant") * 19]
type Sides = dict[str, tuple[Server, Api]]  # by label; the first is the baseline


async def measure_batch(server: Server, api: Api, base_workload: Workload, stream_count: int) -> tuple[float, int]:
    """Return the server's CPU seconds for concurrent streams, and the client's number of reads."""
    workloads = [replace(base_workload, number=number) for number in range(stream_count)]
    before = server.get_precise_cpu_seconds()
    async with create_session() as session:
        replies = await asyncio.gather(*(send_request(session, server, api, workload) for workload in workloads))
    elapsed = server.get_precise_cpu_seconds() - before
    for reply in replies:
        reply.verify_reply()
    return elapsed, sum(len(reply.chunks) for reply in replies)


async def measure_token(server: Server, api: Api, workload: Workload, stream_count: int) -> tuple[float, float]:
    """Return the CPU microseconds per token and the tokens per read. Short replies give the per-request overhead."""
    short_seconds, _ = await measure_batch(server, api, replace(workload, tokens=1), stream_count)
    long_seconds, read_count = await measure_batch(server, api, workload, stream_count)
    microseconds = (long_seconds - short_seconds) / stream_count / (workload.tokens - 1) * 1e6
    return microseconds, workload.tokens * stream_count / read_count


async def measure_workload(label: str, sides: Sides, stream_count: int, rounds: int) -> None:
    results = {name: [] for name in sides}
    for _ in range(rounds):
        for name, (server, api) in sides.items():
            workload = replace(WORKLOADS[label], as_call=False) if api is COMPLETIONS else WORKLOADS[label]
            results[name].append(await measure_token(server, api, workload, stream_count))
    baseline_costs = [cost for cost, _ in next(iter(results.values()))]
    print(label)
    for name, samples in results.items():
        costs, tokens_per_read = map(list, zip(*samples, strict=True))
        ratios = [cost / baseline_cost for cost, baseline_cost in zip(costs, baseline_costs, strict=True)]
        print(
            f"  {name:<30} {format_summary(costs, 1)} us a token   {format_summary(ratios, 2)} times",
            f"  {median(tokens_per_read):.1f} tokens a read",
            flush=True,
        )


async def measure_request(
    server: Server, history: list[Json], tool_definitions: list[Json], turns: int, rounds: int
) -> None:
    workload, samples = Workload(0, 1), []
    body = build_request_body(CHAT, workload, history, tool_definitions)
    async with create_session() as session:
        prompt_tokens = await count_tokens(session, server, workload, history, tool_definitions)
        for _ in range(rounds):
            before = server.get_precise_cpu_seconds()
            for _ in range(turns):
                (await send_request(session, server, CHAT, workload, body)).verify_reply()
            samples.append((server.get_precise_cpu_seconds() - before) / turns * 1e3)
    print(f"{f'{prompt_tokens:,} prompt tokens':<32} {format_summary(samples, 1)} ms a request", flush=True)


def format_summary(samples: list[float], digits: int) -> str:
    return f"{median(samples):5.{digits}f} ({min(samples):.{digits}f} to {max(samples):.{digits}f})"


async def run_benchmark(tailrace_server: Server, sides: Sides, arguments: argparse.Namespace) -> None:
    rounds, stream_count = arguments.rounds, arguments.streams
    print(f"{'Resident memory at rest':<32} {tailrace_server.get_resident_mib():5.0f} MiB")
    for server, api in sides.values():  # to warm up
        await measure_batch(server, api, replace(TEXT_WORKLOAD, tokens=5, as_call=api is not COMPLETIONS), stream_count)
    for label in arguments.workload or WORKLOADS:
        await measure_workload(label, sides, stream_count, rounds)
    await measure_request(tailrace_server, [], [], 100, rounds)
    await measure_request(tailrace_server, AGENT_HISTORY, make_tools(12, sentences=20), 20, rounds)
    print(f"{'Resident memory afterwards':<32} {tailrace_server.get_resident_mib():5.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", type=int, nargs="?", default=5)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--smg", metavar="EXECUTABLE")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="repeatable; by default all")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        upstream, sides = stack.enter_context(start_mock_upstream()), {}
        if arguments.smg:
            sides["smg"] = stack.enter_context(start_smg(arguments.smg, upstream)), COMPLETIONS
        sides["Bare relay"] = stack.enter_context(start_bare_relay(upstream)), COMPLETIONS
        server = stack.enter_context(start_tailrace(upstream))
        sides |= {api.name: (server, api) for api in APIS}
        batching_server = stack.enter_context(start_tailrace(upstream, f"--stream-interval={STREAM_INTERVAL}"))
        sides[f"Chat, --stream-interval {STREAM_INTERVAL}"] = batching_server, CHAT
        uvloop.run(run_benchmark(server, sides, arguments))


if __name__ == "__main__":
    main()
