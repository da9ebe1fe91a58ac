import numpy as np
import pytest

from tailrace.engines.protocol import Sampling
from tailrace.engines.sampler import TokenSampler, _find_top_p_threshold

LOGITS = np.log([0.4, 0.3, 0.2, 0.1], dtype=np.float32) + 3  # all positive


def sample_tokens(count, prompt=(), **fields):
    sampler = TokenSampler(Sampling(**fields), list(prompt), len(LOGITS))
    return [sampler.sample_token(LOGITS) for _ in range(count)]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"temperature": 0}, {0}),
        ({"temperature": 1e-40}, {0}),
        ({"temperature": 0.01}, {0}),
        ({"temperature": 1}, {0, 1, 2, 3}),
        ({"temperature": 1, "top_k": -1}, {0, 1, 2, 3}),
        ({"temperature": 1, "top_k": 99}, {0, 1, 2, 3}),
        ({"temperature": 1, "top_k": 3}, {0, 1, 2}),
        ({"temperature": 1, "top_p": 0.6}, {0, 1}),
        ({"temperature": 1, "top_p": 0}, {0}),
        ({"temperature": 1, "min_p": 0.6}, {0, 1}),
        ({"temperature": 1, "logit_bias": {0: -100}}, {1, 2, 3}),
        ({"temperature": 0, "logit_bias": {3: 100}}, {3}),
    ],
    ids=str,
)
def test_sampling_parameters_restrict_candidate_tokens(fields, tokens):
    assert set(sample_tokens(200, seed=1, **fields)) == tokens


def test_sampling_is_reproducible_only_with_seed():
    assert (
        sample_tokens(50, temperature=1, seed=-7)
        == sample_tokens(50, temperature=1, seed=-7)
        != sample_tokens(50, temperature=1, seed=8)
    )
    assert sample_tokens(50, temperature=1) != sample_tokens(50, temperature=1)


def test_presence_penalty_applies_once_and_frequency_penalty_per_occurrence():
    assert sample_tokens(5, presence_penalty=0.5) == [0, 1, 0, 0, 0]
    assert sample_tokens(5, frequency_penalty=0.5) == [0, 1, 0, 2, 1]


def test_only_repetition_penalty_includes_prompt_tokens():
    assert sample_tokens(2, prompt=[0], repetition_penalty=2) == [1, 2]
    assert sample_tokens(1, prompt=[0], presence_penalty=2, frequency_penalty=2) == [0]


@pytest.mark.parametrize("top_p", [0, 0.01, 0.5, 0.95, 0.999999])
@pytest.mark.parametrize("spread", [0, 0.01, 1, 4, 50])
def test_top_p_threshold_matches_full_sort(spread, top_p):
    random = np.random.default_rng(0)
    for size in (1, 7, 20_000):
        logits = random.normal(0, spread, size).astype(np.float32)
        for scores in (logits, logits.round(1)):  # with ties
            weights = np.exp(scores - scores.max())
            ordered = np.sort(weights)[::-1]
            totals = ordered.cumsum(dtype=np.float64)
            assert _find_top_p_threshold(weights, top_p) == ordered[totals.searchsorted(top_p * totals[-1])]
