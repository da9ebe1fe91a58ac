"""Scores tailrace, llama-server's chat route and forge's proxy on BFCL, with one llama-server behind all three.

    cd benchmarks && python -m recovery_gain.compare_bfcl WHEEL UPSTREAM_URL OUTPUT_DIRECTORY

Each case is appended to OUTPUT_DIRECTORY when it ends, and a later run continues from there. After a change to
recovery, delete the `bfcl-*.jsonl` files and keep the cache.
"""

import argparse
import itertools
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from recovery_gain.bfcl import classify_reply, load_cases
from recovery_gain.caching_proxy import CachingProxy, send_request
from recovery_gain.servers import NO_RECOVERY, SAMPLING, Target, start_targets

MAX_TOKENS = 400
OUTCOMES = ("correct", "wrong", "no_call", "undeliverable")


def score_target(target: Target, case: dict[str, Any], body: dict[str, Any], proxy: CachingProxy) -> dict[str, Any]:
    status, _, content = send_request(f"{target.base_url}/chat/completions", json.dumps(body).encode(), target.headers)
    reply = json.loads(content)
    message = reply["choices"][0]["message"] if status == 200 else None
    outcome, cause = classify_reply(case, message) if message else ("undeliverable", f"HTTP {status}")
    # forge's `usage` omits its discarded attempts, so the proxy counts the tokens of the chat route.
    token_count = proxy.chat_tokens_by_seed.pop(body["seed"], 0) or reply.get("usage", {}).get("completion_tokens", 0)
    return {"outcome": outcome, "cause": cause, "token_count": token_count, "reply": reply}


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def print_summary(rows: list[dict[str, Any]]) -> None:
    print(f"{len(rows)} cases")
    for name in rows[0]["results"] if rows else ():
        results = [row["results"][name] for row in rows]
        counts = Counter(result["outcome"] for result in results)
        token_count = sum(result["token_count"] for result in results)
        print(
            f"{name:20}", *(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES), f"{token_count} tokens", sep="\t"
        )
        print("    causes:", dict(Counter(result["cause"] for result in results if result["cause"])))
    for baseline, name in ((NO_RECOVERY, "tailrace"), ("llama-server", "forge")):
        pairs = Counter((row["results"][baseline]["outcome"], row["results"][name]["outcome"]) for row in rows)
        for (before, after), count in sorted(pairs.items()):
            if before != after:
                print(f"{name}: {count} {before} -> {after}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel_path")
    parser.add_argument("upstream_url", help="a running llama-server, such as http://127.0.0.1:8080")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[1.0, 0.0])
    parser.add_argument("--count", type=int, default=100, help="the sample size")
    parser.add_argument("--start", type=int, default=1, help="the number of the sample's first case to run")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this time")
    parser.add_argument("--concurrency", type=int, default=4, help="at most llama-server's slot count")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    output_paths = {
        temperature: options.output_directory / f"bfcl-{temperature:g}.jsonl" for temperature in options.temperatures
    }
    finished = {(row["id"], temperature) for temperature, path in output_paths.items() for row in read_rows(path)}
    cases = load_cases(options.wheel_path)[: options.count]
    deadline, output_lock = time.monotonic() + options.seconds, threading.Lock()

    def score_case(seed: int, case: dict[str, Any]) -> None:
        """Send all requests of `case` in sequence, so that llama-server processes its prompt once."""
        tools = [{"type": "function", "function": function} for function in case["functions"]]
        for temperature, path in output_paths.items():
            if seed < options.start or (case["id"], temperature) in finished or time.monotonic() > deadline:
                continue
            body = {"model": "default", "messages": case["messages"], "tools": tools, "max_tokens": MAX_TOKENS}
            body |= SAMPLING | {"temperature": temperature, "seed": seed}
            results = {name: score_target(target, case, body, proxy) for name, target in targets.items()}
            with output_lock, path.open("a") as output:
                print(json.dumps({"id": case["id"], "seed": seed, "results": results}), file=output)

    with (
        start_targets(options.upstream_url, options.output_directory) as (targets, proxy),
        ThreadPoolExecutor(options.concurrency) as executor,
    ):
        list(executor.map(score_case, itertools.count(1), cases))
    for temperature, path in output_paths.items():
        print(f"Temperature {temperature:g}")
        print_summary(read_rows(path))


if __name__ == "__main__":
    main()
