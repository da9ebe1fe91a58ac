"""Measures the benefit and overhead of --strict-tools on the test model: python benchmarks/constraints.py GGUF_FILE

The benefit is the fraction of valid calls on the GGUF engine: complete, to an offered tool, and accepted by
`jsonschema`. The overhead is the grammar's time per token, relative to the rest of the transformers engine's decode
time. The exit status is 1 if that exceeds 5%, or if a strict call is invalid.
"""

import asyncio
import json
import sys
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from time import monotonic
from typing import Any
from unittest.mock import patch

import jsonschema

from tailrace import Call, Reply
from tailrace.backends.raw.backend import generate
from tailrace.backends.request import Request
from tailrace.engines.grammar_matcher import GrammarMatcher
from tailrace.models.config import DEMO_MODEL, InProcessRuntime, ModelSource
from tailrace.models.model import Defaults, Model
from tailrace.prompts.conversation import Conversation, Message

MAX_OVERHEAD = 0.05
TEMPERATURES = (0.0, 1.0)
TIMED_PROMPTS = 4


def make_strict_object(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


TEXT = {"type": "string"}
SCHEMAS = {
    "tide_table": make_strict_object(
        port=TEXT, days={"type": "integer", "minimum": 1, "maximum": 7}, unit={"enum": ["m", "ft"]}
    ),
    "book_berth": make_strict_object(
        boat=make_strict_object(name=TEXT, metres={"type": "number"}),
        date={"type": "string", "pattern": r"^\d{4}-\d\d-\d\d$"},
    ),
    "order_supplies": make_strict_object(
        items={"type": "array", "items": make_strict_object(name=TEXT, count={"type": "integer"})}
    ),
}
TOOLS = tuple({"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items())
PROMPTS = [
    "Get the tide table for Oban for 3 days, in metres.",
    "Book a berth on 2027-05-04 for Kittiwake, 9.5 metres long.",
    "Order 2 ropes and 6 flares.",
    "Show me two weeks of tides at Wick, in feet.",
    "Tides at Leith today?",
    "Get tomorrow's tides for Ayr in fathoms.",
    "Book a berth for my 30 ft sloop Puffin on the 3rd of June 2027.",
    "Reserve a berth for Skua next Friday.",
    "Order a dozen eggs and some bread.",
    "We need one and a half drums of diesel. Order it.",
    "Cancel the berth for Puffin.",
    "Order an anchor, and get 2 days of tides for Troon in m.",
]


async def generate_reply(model: Model, prompt: str, **sampling: float) -> tuple[Reply, int, float]:
    """Return the reply, the number of tokens after the first, and their duration in seconds."""
    request = Request(Conversation((Message("user", prompt),), TOOLS), sampling, max_tokens=120)
    async with generate(model, request) as generation:
        events = [event async for step in generation for event in step]
    assert generation.first_token_at is not None
    return (
        Reply.from_events(events),
        generation.state.usage.completion_tokens - 1,
        monotonic() - generation.first_token_at,
    )


def is_valid(call: Call) -> bool:
    if call.status != "complete" or call.name not in SCHEMAS:
        return False
    return jsonschema.Draft202012Validator(SCHEMAS[call.name]).is_valid(json.loads(call.arguments))


async def check_strict_calls(gguf_file: str) -> bool:
    loaded = ModelSource(gguf_file, InProcessRuntime(cache_bytes=0), context_length=1024).load()
    strict_results = []
    async with aclosing(loaded.engine):
        for temperature in TEMPERATURES:
            for strict in (False, True):
                model = replace(loaded, defaults=Defaults(unknown_tools="call", strict_tools=strict))
                replies = [
                    (await generate_reply(model, prompt, temperature=temperature, seed=1))[0] for prompt in PROMPTS
                ]
                results = [is_valid(call) for reply in replies for call in reply.calls]
                strict_results += results if strict else []
                print(
                    f"temperature {temperature:g}, {'strict' if strict else 'free':6}: {sum(results)} of "
                    f"{len(results)} calls valid; {sum(not reply.calls for reply in replies)} of {len(replies)} "
                    "replies had no call"
                )
    return all(strict_results)


async def measure_grammar_overhead() -> float:
    """Return the grammar's relative overhead. It is timed directly, since run-to-run noise would exceed it."""
    grammar_durations: list[float] = []

    def wrap_with_timer(method: Callable[..., Any]) -> Callable[..., Any]:
        def run_timed(*arguments: object) -> Any:
            start = monotonic()
            result = method(*arguments)
            grammar_durations.append(monotonic() - start)
            return result

        return run_timed

    model = ModelSource(
        DEMO_MODEL, InProcessRuntime("transformers", cache_bytes=2**30), Defaults(strict_tools=True)
    ).load()
    async with aclosing(model.engine):
        with patch.multiple(
            GrammarMatcher,
            mask_logits=wrap_with_timer(GrammarMatcher.mask_logits),
            consume_token=wrap_with_timer(GrammarMatcher.consume_token),
        ):
            runs = [await generate_reply(model, prompt) for prompt in PROMPTS[:TIMED_PROMPTS]]
    tokens = sum(tokens for _, tokens, _ in runs)
    grammar_seconds = sum(grammar_durations) / (tokens + len(runs))
    other_seconds = sum(seconds for *_, seconds in runs) / tokens - grammar_seconds
    print(
        f"a token: {grammar_seconds * 1000:.2f} ms in the grammar, {other_seconds * 1000:.0f} ms in the rest: "
        f"{grammar_seconds / other_seconds:.1%}"
    )
    return grammar_seconds / other_seconds


async def main(gguf_file: str) -> bool:
    are_valid = await check_strict_calls(gguf_file)
    return await measure_grammar_overhead() < MAX_OVERHEAD and are_valid


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(not asyncio.run(main(sys.argv[1])))
