"""Measures per-token time and retained memory for long replies, and the cost of constructing a Parser."""

import json
import tracemalloc
from itertools import cycle, islice
from time import thread_time
from timeit import repeat

import tailrace
from tailrace.dialects.writer import write_reply

TOOLS = [{"name": f"tool{number}", "parameters": {"properties": {"body": {"type": "string"}}}} for number in range(50)]
WORDS = [" The", " gate", " opens", " if", " level", " <", " 3", "."]


def make_primed_parser(dialect: str, part: str) -> tailrace.Parser:
    """Return a parser positioned inside `part` of a reply."""
    parts = {"calls": [tailrace.Call("tool0", json.dumps({"body": "HERE"}))]} if part == "argument" else {part: "HERE"}
    parser = tailrace.Parser(dialect, TOOLS)
    parser.feed(write_reply(tailrace.get_dialect(dialect), **parts).partition("HERE")[0])
    return parser


def measure_seconds_per_token(dialect: str, part: str, token_count: int) -> float:
    tokens, parser = list(islice(cycle(WORDS), token_count)), make_primed_parser(dialect, part)
    start = thread_time()
    for token in tokens:
        parser.feed(token)
    return (thread_time() - start) / token_count


def measure_retained_bytes(dialect: str, part: str, token_count: int) -> int:
    parser = make_primed_parser(dialect, part)
    tracemalloc.start()
    for token in islice(cycle(WORDS), token_count):
        parser.feed(token)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return retained_bytes


def main() -> None:
    for dialect in ("hermes", "qwen3-coder", "glm", "deepseek-dsml"):
        for part in ("content", "reasoning", "argument"):
            ratios = []
            for _ in range(3):  # equal token totals on both sides, so that noise affects them equally
                short = sum(measure_seconds_per_token(dialect, part, 2_000) for _ in range(100)) / 100
                ratios.append(measure_seconds_per_token(dialect, part, 200_000) / short)
            retained_bytes = measure_retained_bytes(dialect, part, 200_000)
            print(
                f"{dialect:<14}{part:<10} 200,000 over 2,000 tokens: "
                f"{sorted(ratios)[1]:.2f}, {retained_bytes} bytes kept"
            )
    construction_seconds = (
        min(repeat(lambda: tailrace.Parser("hermes", TOOLS), number=100, repeat=20, timer=thread_time)) / 100
    )
    token = min(measure_seconds_per_token("hermes", "content", 2_000) for _ in range(20))
    print(f"Making a Parser with 50 tools costs as much as {construction_seconds / token:.0f} tokens")


if __name__ == "__main__":
    main()
