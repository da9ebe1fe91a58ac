"""Compares the in-process engines with their libraries' own loops: python benchmarks/engines.py transformers|GGUF_FILE

Both decode the same tokens, greedily, with the same loaded weights, in alternating order. tailrace's time includes the
engine's thread, the event loop, the detokenizer and the parser. The clock runs from the first token to the last.
"""

import asyncio
import sys
import time
from collections.abc import Callable
from statistics import median, quantiles

from tailrace.backends.raw.backend import generate
from tailrace.backends.raw.plan import build_plan
from tailrace.backends.request import Request
from tailrace.models.config import DEMO_MODEL, InProcessRuntime, ModelSource
from tailrace.models.model import Model
from tailrace.parsing.events import Text
from tailrace.prompts.conversation import Conversation, Message

MIN_SECONDS, MIN_ROUNDS, TOKEN_COUNT = 60, 4, 32
QUESTION = Conversation((Message("user", "Explain at length how a tide mill works."),))
REQUEST = Request(QUESTION, max_tokens=TOKEN_COUNT, sampling={"temperature": 0})


class Stopwatch:
    """Records the wall-clock time and CPU time of each token."""

    def __init__(self) -> None:
        self.text = ""
        self._timestamps: list[tuple[float, float]] = []

    def record_token(self, text: str = "") -> None:
        self._timestamps.append((time.perf_counter(), time.process_time()))
        self.text += text

    def get_ms_per_token(self) -> list[float]:
        """Return the milliseconds per token in wall-clock time and in CPU time."""
        return [
            (last - first) / (TOKEN_COUNT - 1) * 1e3
            for first, last in zip(self._timestamps[0], self._timestamps[-1], strict=True)
        ]


async def run_tailrace(model: Model, stopwatch: Stopwatch) -> None:
    async with generate(model, REQUEST) as generation:
        async for events in generation:
            if events:
                stopwatch.record_token("".join(event.text for event in events if isinstance(event, Text)))
    assert generation.state.usage.completion_tokens == TOKEN_COUNT


def run_transformers_loop(model: Model, stopwatch: Stopwatch) -> None:
    import torch

    def record_token(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        stopwatch.record_token()
        return torch.zeros(1, dtype=torch.bool, device=ids.device)

    network, prompt = model.engine._state.runner._model, build_plan(model, REQUEST).job.input.token_ids
    ids = torch.tensor([prompt], device=network.device)
    output = network.generate(ids, max_new_tokens=TOKEN_COUNT, do_sample=False, stopping_criteria=[record_token])
    stopwatch.text = model.engine._tokenizer.decode(output[0, len(prompt) :].tolist())


def run_llamacpp_loop(model: Model, stopwatch: Stopwatch) -> None:
    body = {"prompt": build_plan(model, REQUEST).job.input.token_ids, "max_tokens": TOKEN_COUNT, "temperature": 0}
    model.engine._server.stream_completion(
        body, lambda chunk: bool(stopwatch.record_token(chunk["choices"][0]["text"]))
    )


def compare_latency(model: Model, baseline_loop: Callable[[Model, Stopwatch], None]) -> None:
    runners = {
        "ours": lambda stopwatch: asyncio.run(run_tailrace(model, stopwatch)),
        "theirs": lambda stopwatch: baseline_loop(model, stopwatch),
    }
    rounds, end = [], time.monotonic() + MIN_SECONDS
    while len(rounds) < MIN_ROUNDS or time.monotonic() < end:
        stopwatches = {runner_name: Stopwatch() for runner_name in runners}
        for runner_name in sorted(runners, reverse=bool(len(rounds) % 2)):
            runners[runner_name](stopwatches[runner_name])
        assert stopwatches["ours"].text == stopwatches["theirs"].text, [
            stopwatch.text for stopwatch in stopwatches.values()
        ]
        rounds.append([stopwatch.get_ms_per_token() for stopwatch in stopwatches.values()])
    print(f"{len(rounds) - 1} rounds: the median ratio, then its quartiles")
    for clock, name in enumerate(("Wall clock", "CPU time")):
        pairs = [(measured[clock], baseline[clock]) for measured, baseline in rounds[1:]]  # the first round warms up
        low, middle, high = quantiles([measured / baseline for measured, baseline in pairs])
        measured, baseline = map(median, zip(*pairs, strict=True))
        print(
            f"{name:<10} {measured:.2f} ms a token against {baseline:.2f}: {middle:.3f} times ({low:.3f} to {high:.3f})"
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["transformers"]:
            compare_latency(
                ModelSource(DEMO_MODEL, InProcessRuntime("transformers", cache_bytes=2**30)).load(),
                run_transformers_loop,
            )
        case [path]:
            compare_latency(
                ModelSource(path, InProcessRuntime("gguf", cache_bytes=2**30), context_length=512).load(),
                run_llamacpp_loop,
            )
        case _:
            sys.exit(__doc__)
