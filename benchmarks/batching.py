"""Compares batched decoding with each library's own loop: python benchmarks/batching.py transformers|mlx MODEL

Both decode the same prompts, greedily, with the same loaded weights, in alternating order. tailrace's time
includes the engine's queue, thread, batch, sampler and detokenizer. The clock is CPU time, so set OMP_NUM_THREADS=1,
or on a GPU pass --wall-clock. It runs from the end of the last prefill to the last token, so tailrace's time includes
batch formation.

The last line compares time to first token for a short request during a long reply, and on an idle engine.
"""

import asyncio
import random
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from tailrace.engines.protocol import Job, Sampling
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.prompts.prompt import Prompt

Prompts = list[list[int]]
SHORT_PROMPT_TOKENS = 16


class Stopwatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.restart()

    def restart(self) -> None:
        self._start, self._token_count = self._clock(), 0

    def record_tokens(self, token_count: int) -> None:
        self._end, self._token_count = self._clock(), self._token_count + token_count

    @property
    def seconds(self) -> float:
        return self._end - self._start

    @property
    def tokens_per_second(self) -> float:
        return self._token_count / self.seconds


def generate_prompt(length: int) -> list[int]:
    return random.choices(range(20, 250), k=length)


def make_job(engine: Any, prompt: list[int], token_count: int) -> Job:
    """Build a job in which EOS tokens are suppressed, so that it generates all `token_count` tokens."""
    return Job(Prompt("", prompt), token_count, Sampling(logit_bias=dict.fromkeys(engine._eos_ids, -100)))


async def run_tailrace(engine: Any, prompts: Prompts, token_count: int, stopwatch: Stopwatch) -> None:
    async def run_request(prompt: list[int]) -> None:
        async with engine.generate(make_job(engine, prompt, token_count)) as steps:
            await anext(steps)  # prefill has finished
            stopwatch.restart()
            async for step in steps:
                stopwatch.record_tokens(step.tokens)

    await asyncio.gather(*map(run_request, prompts))


def run_transformers_loop(model: Any, prompts: Prompts, token_count: int, stopwatch: Stopwatch) -> None:
    import torch

    max_length = max(map(len, prompts))

    def record_tokens(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        if ids.shape[1] == max_length + 1:  # these tokens come from the prefill
            stopwatch.restart()
        else:
            stopwatch.record_tokens(len(ids))
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    ids = torch.tensor([[0] * (max_length - len(prompt)) + prompt for prompt in prompts], device=model.device)
    options = {"max_new_tokens": token_count + 1, "min_new_tokens": token_count + 1, "do_sample": False}
    model.generate(ids, attention_mask=(ids != 0).long(), stopping_criteria=[record_tokens], **options)


def run_mlx_loop(model: Any, prompts: Prompts, token_count: int, stopwatch: Stopwatch) -> None:
    """Run mlx-lm's generation loop, which computes one token ahead of those that it yields."""
    import mlx.core as mx
    from mlx_lm.generate import BatchGenerator, generate_step

    if len(prompts) == 1:
        generator = generate_step(mx.array(prompts[0]), model, max_tokens=token_count + 2)
    else:
        generator = iter((batch := BatchGenerator(model, max_tokens=token_count + 2)).next_generated, None)
        batch.insert(prompts)
    next(generator)
    next(generator)
    stopwatch.restart()
    for _ in range(token_count - 1):
        next(generator)
        stopwatch.record_tokens(len(prompts))


def compare_throughput(engine: Any, requests: int, flags: Namespace) -> None:
    loop, weights = run_mlx_loop if flags.engine == "mlx" else run_transformers_loop, engine._state.runner._model

    def run_round(baseline_first: bool) -> tuple[float, float]:
        prompts = [generate_prompt(flags.prompt - index * flags.prompt_step) for index in range(requests)]
        measured, baseline = Stopwatch(flags.clock), Stopwatch(flags.clock)
        runners = [
            lambda: asyncio.run(run_tailrace(engine, prompts, flags.tokens, measured)),
            lambda: engine._worker.call_on_thread(lambda: loop(weights, prompts, flags.tokens, baseline)),
        ]
        for runner in reversed(runners) if baseline_first else runners:
            runner()
        return measured.tokens_per_second, baseline.tokens_per_second

    pairs = [run_round(bool(number % 2)) for number in range(flags.rounds)]
    ratios = sorted(measured / baseline for measured, baseline in pairs)
    measured, baseline = map(median, zip(*pairs, strict=True))
    spread = f"{median(ratios):.0%} ({ratios[0]:.0%} to {ratios[-1]:.0%})"
    print(f"{requests} at once: {measured:.1f} tokens a second against {baseline:.1f}, which is {spread}", flush=True)


async def compare_first_token_latency(engine: Any, flags: Namespace) -> None:
    async def measure_first_token() -> float:
        stopwatch = Stopwatch(flags.clock)
        async with engine.generate(make_job(engine, generate_prompt(SHORT_PROMPT_TOKENS), 1)) as steps:
            async for step in steps:
                stopwatch.record_tokens(step.tokens)
        return stopwatch.seconds * 1e3

    pairs = []
    for _ in range(flags.rounds):
        idle = await measure_first_token()
        async with engine.generate(make_job(engine, generate_prompt(flags.prompt), 1000)) as long_reply:
            for _ in range(3):
                await anext(long_reply)
            pairs.append((await measure_first_token(), idle))
        await measure_first_token()  # waits until the long reply has stopped
    busy, idle = map(median, zip(*pairs, strict=True))
    print(f"First token during a long reply: {busy:.0f} ms against {idle:.0f} when idle: {busy / idle:.1f} times")


def load_engine(flags: Namespace) -> Any:
    with TemporaryDirectory() as directory:
        if flags.random_layers:
            from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

            config = AutoConfig.from_pretrained(flags.model, num_hidden_layers=flags.random_layers)
            AutoModelForCausalLM.from_config(config, dtype="float32").save_pretrained(directory)
            AutoTokenizer.from_pretrained(flags.model).save_pretrained(directory)
        name = directory if flags.random_layers else flags.model
        runtime = InProcessRuntime(flags.engine, parallel=max([2, *flags.requests]))  # each with a full context
        return ModelSource(name, runtime, dialect="hermes").load().engine


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["transformers", "mlx"])
    parser.add_argument("model")
    parser.add_argument(
        "--random-layers", type=int, help="use random weights in the model's architecture, with this many layers"
    )
    parser.add_argument("--requests", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--prompt", type=int, default=64, help="tokens in each prompt")
    parser.add_argument("--prompt-step", type=int, default=0, help="tokens by which each further prompt is shorter")
    parser.add_argument("--tokens", type=int, default=64, help="tokens in each reply")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--wall-clock", dest="clock", action="store_const", const=time.perf_counter)
    flags = parser.parse_args(namespace=Namespace(clock=time.process_time))
    engine = load_engine(flags)
    for requests in flags.requests:
        compare_throughput(engine, requests, flags)
    asyncio.run(compare_first_token_latency(engine, flags))
