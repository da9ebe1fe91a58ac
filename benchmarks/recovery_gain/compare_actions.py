"""Compares sequences of feedback and resampling on the turns of a `compare_bfcl` run that violate a tool's schema.

    cd benchmarks
    PYTHONPATH=.. python -m recovery_gain.compare_actions WHEEL MODEL UPSTREAM_URL RESULTS OUTPUT_DIRECTORY

RESULTS is a `bfcl-*.jsonl` file, which may be that of another model. Each failed turn is written in the dialect of
MODEL and injected as the first attempt. Policies that start with the same action share that retry.
"""

import argparse
import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

from recovery_gain.bfcl import classify_reply, load_cases
from recovery_gain.caching_proxy import start_caching_proxy
from recovery_gain.compare_bfcl import MAX_TOKENS, OUTCOMES, read_rows
from recovery_gain.servers import NO_RECOVERY, SAMPLING
from tailrace import Reply
from tailrace.backends.raw.backend import RawBackend
from tailrace.backends.recovery.policy import RETRY_ACTIONS
from tailrace.backends.request import Request
from tailrace.dialects.writer import write_calls
from tailrace.errors import ReplyError
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.parsing.reply import Call
from tailrace.prompts.conversation import Conversation, Message
from tests.recovery.engines import InjectingEngine

POLICIES = ("feedback,feedback", "resample,feedback")
SEEDS_PER_CASE = 1000  # the range reserved for each case, so that no two cases share a seed

remaining_actions: ContextVar[Iterator[str]] = ContextVar("remaining_actions")


class TaskLocalActions:
    """A value for `RETRY_ACTIONS` that gives the next action of the current task's policy."""

    def __iter__(self) -> Iterator[str]:
        yield next(remaining_actions.get())
        yield "feedback"  # if that action does not apply


class OutputRecorder:
    """An `Observer` that keeps the raw output of each attempt."""

    def __init__(self) -> None:
        self.outputs: list[str] = []

    def on_prompt(self, text: str, *, in_reasoning: bool) -> None:
        self.outputs.append("")

    def on_output(self, text: str, end: object) -> None:
        self.outputs[-1] += text

    def on_attempt(self, result: object) -> None:
        pass


async def replay_turn(model: Any, case: dict[str, Any], failed_output: str, policy: str, seed: int) -> dict[str, Any]:
    engine, recorder, actions = InjectingEngine(model), OutputRecorder(), policy.split(",")
    engine.injected_output = failed_output
    remaining_actions.set(iter(actions))
    conversation = Conversation(
        tuple(Message(message["role"], message["content"]) for message in case["messages"]),
        tuple({"type": "function", "function": function} for function in case["functions"]),
        template_variables={"enable_thinking": False},
    )
    request = Request(conversation, SAMPLING | {"temperature": 1, "seed": seed}, MAX_TOKENS, max_retries=len(actions))
    try:
        async with RawBackend(replace(model, engine=engine)).generate(request, recorder) as generation:
            reply = Reply.from_events([event async for events in generation for event in events])
    except ReplyError:
        outcome = "undeliverable"
    else:
        calls = [{"function": {"name": call.name, "arguments": call.arguments}} for call in reply.calls]
        outcome, _ = classify_reply(case, {"content": reply.content, "tool_calls": calls})
    token_count = sum(len(model.renderer.encode_reply(output)) for output in recorder.outputs[1:])
    return {"outcome": outcome, "token_count": token_count, "outputs": recorder.outputs}


def write_failed_output(model: Any, row: dict[str, Any]) -> str:
    message = row["results"][NO_RECOVERY]["reply"]["choices"][0]["message"]
    calls = [Call(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    return (message.get("content") or "") + write_calls(model.dialect, calls)


def has_schema_violation(row: dict[str, Any]) -> bool:
    """Return whether the first attempt violated a schema in a way that no conversion corrects."""
    first, final = row["results"][NO_RECOVERY], row["results"]["tailrace"]
    return first["cause"].startswith("schema") and final["token_count"] > first["token_count"]


def print_summary(rows: list[dict[str, Any]], policies: list[str]) -> None:
    print(f"{len({row['id'] for row in rows})} failed turns, {len(rows)} replays")
    for policy in policies:
        results = [row["results"][policy] for row in rows]
        counts = Counter(result["outcome"] for result in results)
        token_count = sum(result["token_count"] for result in results)
        print(policy, *(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES), f"{token_count} tokens", sep="\t")


async def compare_actions(options: argparse.Namespace, upstream_url: str) -> None:
    RETRY_ACTIONS["schema_violation"] = TaskLocalActions()
    cases = {case["id"]: case for case in load_cases(options.wheel_path)}
    model = await asyncio.to_thread(ModelSource(options.model, UpstreamRuntime(upstream_url)).load)
    # A case's requests are sequential, because llama-server's busy slots share no prefix cache.
    semaphore, rows = asyncio.Semaphore(options.concurrency), []

    async def replay_failure(row: dict[str, Any]) -> None:
        case, failed_output = cases[row["id"]], write_failed_output(model, row)
        async with semaphore:
            for seed in range(row["seed"] * SEEDS_PER_CASE, row["seed"] * SEEDS_PER_CASE + options.seeds):
                results = {
                    policy: await replay_turn(model, case, failed_output, policy, seed) for policy in options.policies
                }
                rows.append({"id": row["id"], "seed": seed, "results": results})
                print(json.dumps(rows[-1]), file=output, flush=True)

    with (options.output_directory / "actions.jsonl").open("w") as output:
        try:
            await asyncio.gather(*map(replay_failure, filter(has_schema_violation, read_rows(options.results_path))))
        finally:
            print_summary(rows, options.policies)
            await model.engine.aclose()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel_path")
    parser.add_argument("model", help="the Hub repository with the template and tokenizer")
    parser.add_argument("upstream_url", help="a running llama-server, such as http://127.0.0.1:8080")
    parser.add_argument("results_path", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--concurrency", type=int, default=4, help="at most llama-server's slot count")
    parser.add_argument("--policies", nargs="+", default=POLICIES, help="each is the actions of its retries, in order")
    parser.add_argument("--seeds", type=int, default=3, help="the number of replays of each turn, for each policy")
    options = parser.parse_args()
    with start_caching_proxy(options.upstream_url, options.output_directory / "cache") as proxy:
        asyncio.run(compare_actions(options, proxy.url))


if __name__ == "__main__":
    main()
