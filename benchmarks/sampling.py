"""Compares tailrace's sampler with the libraries' samplers, with top-p on 150,000 logits: python benchmarks/sampling.py

The samplers alternate on the same logits, on one thread, and the clock is CPU time. Real logits are peaked, so few
tokens are in the nucleus. Flat logits are the worst case, in which most tokens are.
"""

import time
from collections.abc import Callable
from statistics import median

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.sample_utils import make_sampler
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from tailrace.engines.protocol import Sampling
from tailrace.engines.sampler import Logits, TokenSampler

VOCABULARY_SIZE, ROUNDS, TEMPERATURE, TOP_P = 150_000, 100, 0.8, 0.95
SPREADS = {"Peaked": 4.0, "Flat": 0.5}  # the standard deviation of the logits


def sample_with_transformers(logits: Logits) -> int:
    scores = TopPLogitsWarper(TOP_P)(None, TemperatureLogitsWarper(TEMPERATURE)(None, torch.from_numpy(logits)[None]))
    return int(torch.multinomial(scores.softmax(-1), 1))


def sample_with_mlx(logits: Logits) -> int:
    scores = mx.array(logits)[None]
    return make_sampler(TEMPERATURE, TOP_P)(scores - mx.logsumexp(scores)).item()


def measure_ms(sampler: Callable[[Logits], int], logits: Logits) -> float:
    start = time.process_time()
    sampler(logits)
    return (time.process_time() - start) * 1e3


if __name__ == "__main__":
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    tailrace_sampler = TokenSampler(Sampling(temperature=TEMPERATURE, top_p=TOP_P), [], VOCABULARY_SIZE).sample_token
    for shape, spread in SPREADS.items():
        for name, baseline_sampler in {"transformers": sample_with_transformers, "mlx-lm": sample_with_mlx}.items():
            rounds = (random.normal(0, spread, VOCABULARY_SIZE).astype(np.float32) for _ in range(ROUNDS))
            pairs = [(measure_ms(tailrace_sampler, logits), measure_ms(baseline_sampler, logits)) for logits in rounds]
            measured_ms, baseline_ms = map(median, zip(*pairs, strict=True))
            print(
                f"{shape:<7} {measured_ms:.2f} ms a token against {baseline_ms:.2f} in {name}: "
                f"{measured_ms / baseline_ms:.3f} times"
            )
