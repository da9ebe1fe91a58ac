"""Concurrent jobs on tiny transformers and MLX models. Each must get the same reply as when it runs alone."""

import asyncio
import threading
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import NamedTuple

import pytest

from tailrace.engines.decode_loop import DecodeLoopEngine
from tailrace.engines.protocol import Job, Sampling
from tailrace.engines.worker import RoundRobinWorker
from tailrace.errors import EngineError
from tailrace.prompts.prompt import Prompt
from tests.tiny_models import BASE_CONFIG, make_byte_tokenizer, make_tiny_model, save_tiny_mlx_model

pytestmark = pytest.mark.anyio

TOKENIZER = make_byte_tokenizer()
SYSTEM = "system: " + "mind the weir. " * 8
CACHE_TYPES = ["attention", "sliding-window", "recurrent"]
EXTRA_ARCHITECTURES = {
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 16},  # with eager attention
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "mamba_n_heads": 2,
        "position_embedding_type": "rope",
    },  # the demo model
}
MODELS = [(library, kind) for library in ("transformers", "mlx") for kind in CACHE_TYPES]
FULL_ATTENTION_MODELS = [(library, "attention") for library in ("transformers", "mlx")]


def parametrize_models(*models):
    return pytest.mark.parametrize("harness", models, indirect=True, ids="-".join)


class JobResult(NamedTuple):
    ids: list
    logprobs: list
    cached_tokens: int


def make_job(text, max_tokens=12, sampling=Sampling(), **fields):  # noqa: B008
    return Job(Prompt(text, TOKENIZER.encode(text).ids), max_tokens, sampling, logprobs=0, **fields)


async def collect_result(steps):
    steps = [step async for step in steps]
    logprobs = [logprob for step in steps for logprob in step.logprobs]
    return JobResult(
        [item.token_id for item in logprobs], [item.value for item in logprobs], sum(s.cached_tokens for s in steps)
    )


class BatchHarness:
    """An engine with four slots, which records the row count of each batch step."""

    def __init__(self, load, **options):
        self.worker = RoundRobinWorker(4)
        self.runner = self.worker.call_on_thread(load)
        self.engine = DecodeLoopEngine(
            self.runner, TOKENIZER, frozenset(), cache_bytes=2**26, worker=self.worker, **options
        )
        self.batch_sizes, self.before_step = [], lambda: None
        self.scheduler = self.engine._state.scheduler
        if batch := self.scheduler._batch:
            step = batch.run_step
            batch.run_step = lambda: (
                self.batch_sizes.append(len(self.scheduler._batched_rows)),
                self.before_step(),
                step(),
            )

    async def start_jobs(self, stack, *jobs):
        """Queue all `jobs` before the first one starts, and return their step iterators."""
        gate = threading.Event()
        self.worker._executor.submit(gate.wait)
        started = [await stack.enter_async_context(self.engine.generate(item)) for item in jobs]
        gate.set()
        return started

    async def run_concurrently(self, *jobs):
        async with AsyncExitStack() as stack:
            return await asyncio.gather(
                *map(collect_result, await self.start_jobs(stack, *jobs)), return_exceptions=True
            )

    async def assert_matches_unbatched(self, jobs, replies):
        for item, reply in zip(jobs, replies, strict=True):
            (unbatched,) = await self.run_concurrently(replace(item, cache_salt=f"cold {id(item)}"))
            assert (reply.ids, reply.logprobs) == (unbatched.ids, pytest.approx(unbatched.logprobs, abs=1e-3))


def load_transformers(kind, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tailrace.engines.transformers.model_runner import TransformersModelRunner

    if kind in CACHE_TYPES:
        return TransformersModelRunner(make_tiny_model(kind))
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **BASE_CONFIG, **EXTRA_ARCHITECTURES.get(kind, {}), **settings)
    return TransformersModelRunner(AutoModelForCausalLM.from_config(config).eval())


def load_mlx(model_directory, kind):
    from tailrace.engines.mlx.model_runner import MlxModelRunner, load_weights

    save_tiny_mlx_model(model_directory, kind)
    return MlxModelRunner(load_weights(model_directory, "cpu", "auto"))


@pytest.fixture
async def harness(request, tmp_path):
    library, kind = request.param
    harness = BatchHarness(lambda: load_mlx(tmp_path, kind) if library == "mlx" else load_transformers(kind))
    harness.is_batched = request.param != ("transformers", "recurrent")
    yield harness
    await harness.engine.aclose()
    assert not harness.scheduler._batched_rows


@parametrize_models(*MODELS, *(("transformers", kind) for kind in EXTRA_ARCHITECTURES))
async def test_concurrent_jobs_match_unbatched_output_and_leave_reusable_caches(harness):
    jobs = [
        make_job("a", 5),
        make_job("the tide at Oban is higher than usual", 20, Sampling(temperature=1, top_p=0.9, seed=1)),
        make_job("a weir", 8, Sampling(repetition_penalty=1.5, logit_bias={7: 3})),
        make_job("yes or no?", 9, grammar="start: /[a-c]{20}/"),
        make_job("one that has to wait for a place", 6, Sampling(temperature=2, seed=2, frequency_penalty=1)),
    ]
    replies = await harness.run_concurrently(*jobs)
    assert max(harness.batch_sizes, default=0) == (4 if harness.is_batched else 0)
    turns = [
        replace(item, input=Prompt("", [*item.input.token_ids, *reply.ids, 5]), max_tokens=2)
        for item, reply in zip(jobs[1:3], replies[1:3], strict=True)
    ]
    later = await harness.run_concurrently(*turns)
    assert [reply.cached_tokens for reply in later] == [turn.input.length - 2 for turn in turns]
    await harness.assert_matches_unbatched(jobs + turns, replies + later)


@parametrize_models(("transformers", "sliding-window"), ("transformers", "gpt_oss"))
@pytest.mark.parametrize("second_prompt", ["low", "and flow", "a prompt longer than the sliding window"])
async def test_rows_grow_past_sliding_window_and_spare_capacity(harness, monkeypatch, second_prompt):
    monkeypatch.setattr("tailrace.engines.transformers.batch._SPARE_TOKENS", 5)
    jobs = [make_job("ebb", 24), make_job(second_prompt, 24)]
    await harness.assert_matches_unbatched(jobs, await harness.run_concurrently(*jobs))
    assert harness.batch_sizes == [2] * 24
    assert harness.scheduler._batch._padded_cache is None


def test_removed_row_does_not_retain_padded_tensors():
    runner = load_transformers("attention")
    batch, selectors = runner.create_batch(), [lambda _: 0, lambda _: 0]
    for select_token, length in zip(selectors, (3, 30), strict=True):
        batch.add_row(select_token, runner.prefill_tokens(None, [1] * length), 1)
    batch.run_step()
    expected_bytes = runner.get_cache_bytes(runner.prefill_tokens(None, [1] * 4))
    assert runner.get_cache_bytes(batch.remove_row(selectors[0])) == expected_bytes


@pytest.mark.parametrize(
    ("lengths", "forward_pass_bytes", "expected"),
    [
        ([10**7] * 8, 2**26, True),
        ([10, 10**6], 2**26, False),  # time limit
        ([10, 10**7], 2**40, True),
        ([10, 10, 10**7], 2**40, False),  # memory limit
    ],
)
def test_should_batch_limits_padding_but_not_length(lengths, forward_pass_bytes, expected):
    batch = load_transformers("attention").create_batch()
    batch._forward_pass_bytes = forward_pass_bytes
    assert batch.should_batch(lengths) == expected


def test_model_whose_attention_depends_on_padded_length_is_not_batched():
    with pytest.raises(ValueError, match="attn_temperature_tuning"):
        load_transformers("llama4_text", intermediate_size_mlp=32, num_local_experts=2).create_batch()


@parametrize_models(*FULL_ATTENTION_MODELS, ("transformers", "recurrent"))
async def test_short_and_cancelled_jobs_do_not_affect_long_job(harness):
    long, short = make_job("count the tides", 10**6), make_job("a title", 3)
    async with AsyncExitStack() as stack:
        (steps,) = await harness.start_jobs(stack, long)
        async with harness.engine.generate(make_job("never mind", 10**6)) as cancelled:
            for _ in range(3):
                await anext(cancelled)
        reply = await collect_result(await stack.enter_async_context(harness.engine.generate(short)))
        partial_output = [await anext(steps) for _ in range(31)]
    logprobs = [logprob for step in partial_output for logprob in step.logprobs]
    partial_output = JobResult([item.token_id for item in logprobs], [item.value for item in logprobs], 0)
    await harness.assert_matches_unbatched([short, replace(long, max_tokens=30)], [reply, partial_output])


@parametrize_models(*FULL_ATTENTION_MODELS)
async def test_sampling_error_fails_only_its_job(harness):
    valid_jobs = [make_job("ebb"), make_job("flow")]
    failure, *replies = await harness.run_concurrently(make_job("no", grammar="start: ("), *valid_jobs)
    assert isinstance(failure, EngineError)
    assert harness.batch_sizes == [3] + [2] * 11
    await harness.assert_matches_unbatched(valid_jobs, replies)


@parametrize_models(*FULL_ATTENTION_MODELS)
@pytest.mark.parametrize(("error", "later_steps"), [(ArithmeticError, 12), (MemoryError, 0)])
async def test_jobs_continue_unbatched_after_batch_failure(harness, caplog, error, later_steps):
    def fail_once():
        if len(harness.batch_sizes) == 4:
            raise error("it broke")

    harness.before_step, jobs = fail_once, [make_job("ebb"), make_job("and flow")]
    await harness.assert_matches_unbatched(jobs, await harness.run_concurrently(*jobs))
    assert "it broke" in caplog.text
    await harness.run_concurrently(*jobs)
    assert harness.batch_sizes == [2] * (4 + later_steps), "only an out-of-memory error should limit later batches"


@parametrize_models(*FULL_ATTENTION_MODELS, ("transformers", "sliding-window"))
async def test_concurrent_jobs_prefill_common_prefix_once_per_salt(harness):
    jobs = [
        make_job(SYSTEM + text, 3, cache_salt=salt, find_boundaries=lambda: [len(SYSTEM)])
        for text, salt in [("ebb", ""), ("flood", ""), ("slack", ""), ("ebb", "mine")]
    ]
    replies = await harness.run_concurrently(*jobs)
    assert [reply.cached_tokens for reply in replies] == [0, len(SYSTEM), len(SYSTEM), 0]
    await harness.assert_matches_unbatched(jobs, replies)


@parametrize_models(*FULL_ATTENTION_MODELS)
async def test_job_over_padding_limit_runs_unbatched(harness, monkeypatch, request):
    if request.node.callspec.params["harness"][0] == "mlx":
        monkeypatch.setattr("tailrace.engines.mlx.batch._MAX_PADDING_BYTES", 4096)
    else:
        monkeypatch.setattr(harness.scheduler._batch, "_forward_pass_bytes", 2**14)
    jobs = [make_job("ebb", 6), make_job("the tide at Oban is high", 6), make_job("flow", 6)]
    await harness.assert_matches_unbatched(jobs, await harness.run_concurrently(*jobs))
    assert set(harness.batch_sizes) == {2}


async def test_jobs_exceeding_shared_context_run_sequentially():
    harness = BatchHarness(lambda: load_transformers("attention"), shared_context=64)
    jobs = [make_job("e" * 40), make_job("f" * 40)]
    await harness.assert_matches_unbatched(jobs, await harness.run_concurrently(*jobs))
    assert not harness.batch_sizes
    await harness.engine.aclose()


async def test_batching_is_disabled_if_logits_differ(monkeypatch, caplog):
    from tailrace.engines.transformers import batch

    stack_left_padded = batch._stack_left_padded
    monkeypatch.setattr(batch, "_stack_left_padded", lambda *args: -stack_left_padded(*args))
    harness = BatchHarness(lambda: load_transformers("attention"))
    assert "Requests will run unbatched" in caplog.text
    jobs = [make_job("ebb"), make_job("flow")]
    await harness.assert_matches_unbatched(jobs, await harness.run_concurrently(*jobs))
    await harness.engine.aclose()
