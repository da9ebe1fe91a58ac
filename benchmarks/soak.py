"""Soak test of one worker, with injected faults: python benchmarks/soak.py [REQUESTS]

A third of the requests go to a chat upstream, and the rest to a raw one. Both inject the same faults.

Every reply is verified against its workload. Each tenth of the run also sends every adversarial request once and checks
its status. The worker then becomes idle, and its resource usage is sampled. The run fails if usage grows in the second
half. A cache that is still filling would look like a leak, so no Responses item is stored. The thread pool takes over
100,000 requests to reach its final size, so a run much shorter than the default may fail the memory check.
"""

import asyncio
import dataclasses
import sys
from collections import Counter
from random import Random
from typing import NamedTuple, get_args

import aiohttp
import uvloop
from harness.adversarial import ADVERSARIAL_REQUESTS, CONTEXT_LENGTH, send_adversarial
from harness.apis import CHAT, MESSAGES, RESPONSES, Api
from harness.clients import RecordedResponse, build_request_body, create_session, send_request
from harness.processes import CHAT_MODEL_NAME, Server, start_mock_upstream, start_tailrace_with_chat_model
from harness.workloads import Fault, Workload
from msgspec.structs import replace

REQUESTS, CLIENTS, STAGES = 300_000, 64, 10
IDLE_SECONDS = 8.5  # aiohttp closes a pooled connection within twice its keep-alive timeout, which is at most 4 s
MAX_GROWTH = 1.05
OBJECTS_PER_THREAD, MAX_NEW_THREADS = 24, 32  # the pool starts threads on demand
CACHED_OBJECTS_PER_STAGE = 10  # token blocks and grammar of the adversarial requests
UNSTORED = dataclasses.replace(RESPONSES, build_body=lambda *parts: RESPONSES.build_body(*parts) | {"store": False})
APIS = (CHAT, UNSTORED, MESSAGES)
CHAT_UPSTREAM_SHARE = 1 / 3
TRUNCATION_MARKERS = (b'"finish_reason":"length"', b"response.incomplete", b'"stop_reason":"max_tokens"')
FAULTS = get_args(Fault)
SCENARIO_WEIGHTS = {
    "complete": 61.9,
    "disconnects at once": 5,
    "disconnects midway": 10,
    "reads slowly": 5,
    "blocks the socket": 0.1,
    **dict.fromkeys(FAULTS, 3),
}


class ResourceUsage(NamedTuple):
    tasks: int
    objects: int
    files: int
    mib: float
    threads: int


def select_chat_model(api: Api) -> Api:
    return dataclasses.replace(api, build_body=lambda *parts: api.build_body(*parts) | {"model": CHAT_MODEL_NAME})


async def run_scenario(session: aiohttp.ClientSession, server: Server, number: int) -> str:
    """Send one request, determined only by `number`, verify the outcome, and return the scenario name."""
    random = Random(number)
    (scenario,), api = random.choices(list(SCENARIO_WEIGHTS), list(SCENARIO_WEIGHTS.values())), random.choice(APIS)
    workload = Workload(number, tokens=random.randint(2, 12), interval=0.002, as_call=random.random() < 0.3)
    if uses_chat_upstream := random.random() < CHAT_UPSTREAM_SHARE:
        api = select_chat_model(api)
    if scenario == "complete":
        (await send_request(session, server, api, workload)).verify_reply()
    elif scenario == "early end" and uses_chat_upstream:  # a clean EOF, which is reported as truncation
        body = b"".join((await send_request(session, server, api, replace(workload, fault="early end"))).chunks)
        assert any(marker in body for marker in TRUNCATION_MARKERS), f"{workload} got {body!r}"
    elif scenario in FAULTS:
        failed = await send_request(session, server, api, replace(workload, fault=scenario))
        assert b'"error"' in b"".join(failed.chunks), f"{failed.workload} got {failed.chunks}"
        if failed.status not in (500, 502):  # an early failure gets a status, which a chat upstream sets
            failed.verify_reply(finished=False)
    elif scenario == "disconnects at once":
        request_task = asyncio.create_task(send_request(session, server, api, replace(workload, interval=60)))
        await asyncio.sleep(random.uniform(0, 0.2))
        assert request_task.cancel(), request_task.result()
    else:
        if scenario == "disconnects midway":  # without upstream cancellation it would outlast the stage
            workload = replace(workload, tokens=2000, interval=0.05, as_call=False)
        elif scenario == "blocks the socket":  # 8 MB exceeds the socket buffers
            workload = replace(workload, tokens=500, interval=0, padding=16_000)
        async with session.post(server.url + api.path, data=build_request_body(api, workload)) as response:
            await read_as_faulty_client(response, RecordedResponse(api, workload, response.status), scenario)
    return f"{scenario} (chat upstream)" if uses_chat_upstream else scenario


async def read_as_faulty_client(response: aiohttp.ClientResponse, received: RecordedResponse, scenario: str) -> None:
    if scenario == "blocks the socket":
        await asyncio.sleep(1)
    async for chunk in response.content.iter_chunked(300 if scenario == "reads slowly" else 2**16):
        received.record_chunk(chunk)
        if scenario == "reads slowly":
            await asyncio.sleep(0.02)
        elif scenario == "disconnects midway" and b"@" in chunk:
            break
    received.verify_reply(finished=scenario != "disconnects midway")


async def run_stage(server: Server, numbers: range, failures: dict[str, str]) -> Counter[str]:
    """Run one stage, and record in `failures` each adversarial request that got an unexpected status."""
    pending, scenario_counts = iter(numbers), Counter[str]()
    adversarial = dict(
        zip(Random(numbers.start).sample(numbers, len(ADVERSARIAL_REQUESTS)), ADVERSARIAL_REQUESTS, strict=True)
    )

    async def run_client(session: aiohttp.ClientSession) -> None:
        for number in pending:
            if name := adversarial.get(number):
                scenario_counts["adversarial"] += 1
                if error_message := await send_adversarial(session, server, ADVERSARIAL_REQUESTS[name], number):
                    failures[name] = error_message
            else:
                scenario_counts.update([await run_scenario(session, server, number)])

    async with create_session() as session:
        await asyncio.gather(*(run_client(session) for _ in range(CLIENTS)))
    await asyncio.sleep(IDLE_SECONDS)
    return scenario_counts


def sample_resource_usage(server: Server, requests: int) -> ResourceUsage:
    usage = ResourceUsage(
        *server.count_tasks_and_objects(), server.count_open_files(), server.get_resident_mib(), server.count_threads()
    )
    counts = f"{usage.tasks:>6} {usage.objects:>9,} {usage.files:>6} {usage.threads:>8}"
    print(f"{requests:>8,} {counts} {usage.mib:>7.1f}", flush=True)
    return usage


def run_soak_test(server: Server, requests: int) -> None:
    print(f"{'Requests':>8} {'Tasks':>6} {'Objects':>9} {'Files':>6} {'Threads':>8} {'MiB':>7}")
    size, scenario_counts, samples = requests // STAGES, Counter[str](), [sample_resource_usage(server, 0)]
    failures: dict[str, str] = {}
    for start in range(0, size * STAGES, size):
        scenario_counts += uvloop.run(run_stage(server, range(start, start + size), failures))
        samples.append(sample_resource_usage(server, start + size))
    print(", ".join(f"{scenario}: {count:,}" for scenario, count in scenario_counts.most_common()))
    assert not failures, "".join(f"\n{name} got {error_message}" for name, error_message in failures.items())
    # Compare several samples, since the allocator retains a large reply's memory for a while.
    early, late = samples[: STAGES // 2 + 1][-3:], samples[-3:]
    assert all(usage.tasks == samples[0].tasks for usage in samples), "tasks leaked"
    assert all(usage.files == samples[1].files for usage in samples[1:]), "sockets leaked"
    new_threads = max(late[-1].threads - early[-1].threads, 0)
    assert new_threads <= MAX_NEW_THREADS, "threads leaked"
    expected_growth = new_threads * OBJECTS_PER_THREAD + STAGES // 2 * CACHED_OBJECTS_PER_STAGE
    assert late[-1].objects - expected_growth <= early[-1].objects * MAX_GROWTH, "objects leaked"
    assert min(usage.mib for usage in late) <= max(usage.mib for usage in early) * MAX_GROWTH, "memory grew"


if __name__ == "__main__":
    with (
        start_mock_upstream() as upstream,
        start_tailrace_with_chat_model(upstream, "--context-length", str(CONTEXT_LENGTH)) as tailrace_server,
    ):
        run_soak_test(tailrace_server, requests=int(sys.argv[1]) if sys.argv[1:] else REQUESTS)
