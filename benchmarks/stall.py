"""Measures how long a 100,000-token agent prompt stalls other streams: python benchmarks/stall.py

One stream gets a token every 2 ms, while long prompts are sent sequentially. A prompt's stall is the maximum token
latency while that prompt was being processed. The first row, with no prompt, shows the machine's baseline noise.
"""

import asyncio
import json
import time
from statistics import median

import uvloop
from harness.apis import CHAT, MESSAGES, RESPONSES, SENTENCE, Api, Json, make_tools
from harness.clients import build_request_body, count_tokens, create_session, send_request
from harness.processes import Server, start_mock_upstream, start_tailrace
from harness.workloads import Workload

MONITORED_WORKLOAD = Workload(0, tokens=2500, interval=0.002)
STEP_COUNT, TOOLS = 326, make_tools(50, sentences=8)
SOURCE = 'def open_gate(level: float) -> bool:\n    """Is it low?"""\n    return level < MARKS["north"]\n\n' * 9


def build_agent_history(api: Api, result: str = SOURCE) -> list[Json]:
    """Build a history with one task and `STEP_COUNT` calls with their results."""
    history: list[Json] = [{"role": "user", "content": SENTENCE * 50}]
    for step in range(STEP_COUNT):
        id, arguments = f"call_{step}", {"text": f"src/gate_{step}.py"}
        function = {"name": "tool_0", "arguments": json.dumps(arguments)}
        if api is CHAT:
            call = {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]}
            tool_result = {"role": "tool", "tool_call_id": id, "content": result}
        elif api is RESPONSES:
            call = {"type": "function_call", "call_id": id, **function}
            tool_result = {"type": "function_call_output", "call_id": id, "output": result}
        else:
            use = {"type": "tool_use", "id": id, "name": "tool_0", "input": arguments}
            call = {"role": "assistant", "content": [use]}
            tool_result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result}]}
        history += call, tool_result
    return history


async def report_stall(label: str, server: Server, api: Api, history: list[Json] | None) -> None:
    workload, spans = Workload(1, tokens=1), []
    body = build_request_body(api, workload, history or [], TOOLS)
    async with create_session() as session:
        monitored = asyncio.create_task(send_request(session, server, CHAT, MONITORED_WORKLOAD))
        await asyncio.sleep(0.3)
        while not monitored.done():
            start = time.monotonic()
            if history:
                (await send_request(session, server, api, workload, body)).verify_reply()
            else:
                await asyncio.sleep(0.25)
            spans.append((start, time.monotonic()))
    monitored.result().verify_reply()
    delays = monitored.result().get_token_latencies()
    stalls = [
        max((delay for sent_at, delay in delays if start <= sent_at <= end), default=0) * 1e3 for start, end in spans
    ]
    median_ms = median(end - start for start, end in spans) * 1e3
    print(
        f"{label:<36} stall {median(stalls):5.1f} ms, at worst {max(stalls):5.1f}  ({len(spans)} of {median_ms:.0f} ms)"
    )


async def run_benchmark(server: Server) -> None:
    async with create_session() as session:
        size = await count_tokens(session, server, MONITORED_WORKLOAD, build_agent_history(MESSAGES), TOOLS)
    print(f"{size:,} prompt tokens, {STEP_COUNT} calls, {len(TOOLS)} tools")
    await report_stall("No prompt", server, CHAT, None)
    for api in (CHAT, RESPONSES, MESSAGES):
        await report_stall(api.name, server, api, build_agent_history(api))
    await report_stall(
        "Chat, spelling control tokens", server, CHAT, build_agent_history(CHAT, f"{SOURCE}<|end_of_text|>")
    )


if __name__ == "__main__":
    with start_mock_upstream() as upstream, start_tailrace(upstream) as tailrace_server:
        uvloop.run(run_benchmark(tailrace_server))
