"""The GGUF engine with no `--parallel`, on a tiny model: its slots share one context."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tailrace.engines.protocol import Job, Sampling
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.prompts.prompt import Prompt
from tests.tiny_gguf import VOCABULARY, write_tiny_gguf

pytestmark = pytest.mark.anyio

CONTEXT = 1024


@pytest.fixture
async def engine(tmp_path):
    path = write_tiny_gguf(tmp_path / "tiny.gguf")
    model = ModelSource(
        str(path), InProcessRuntime(device="cpu", cache_bytes=0), dialect="hermes", context_length=CONTEXT
    ).load()
    assert model.context_length == CONTEXT
    yield model.engine
    await model.engine.aclose()


def make_forced_job(letter, count, prompt_length=2, **fields):
    token = VOCABULARY.index(letter)
    return Job(Prompt("", [token] * prompt_length), count, Sampling(logit_bias={token: 100}), **fields)


async def collect_result(steps):
    steps = [step async for step in steps]
    return "".join(step.text for step in steps), sum(step.tokens for step in steps), steps[-1].end


async def run_concurrently(engine, *jobs):
    async with asyncio.timeout(120), AsyncExitStack() as stack:
        started = [await stack.enter_async_context(engine.generate(job)) for job in jobs]
        return await asyncio.gather(*map(collect_result, started), return_exceptions=True)


async def test_prompts_that_each_fill_context_all_complete(engine):
    replies = await run_concurrently(engine, *(make_forced_job(letter, 3, CONTEXT - 4) for letter in "abc"))
    assert replies == [(letter * 3, 3, "length") for letter in "abc"]


@pytest.mark.parametrize("is_preempted", [True, False], ids=["paused", "failed-by-llama.cpp"])
async def test_preempted_jobs_resume_with_complete_output(engine, monkeypatch, is_preempted):
    requests, stream_completion = [], engine._server.stream_completion
    monkeypatch.setattr(
        engine._server,
        "stream_completion",
        lambda body, receive: stream_completion(requests.append(body) or body, receive),
    )
    if not is_preempted:
        monkeypatch.setattr("tailrace.engines.kv_budget._PREEMPTION_THRESHOLD", 2)
    replies = await run_concurrently(engine, make_forced_job("a", 700), make_forced_job("b", 700, wants_ids=True))
    assert replies == [(letter * 700, 700, "length") for letter in "ab"]
    assert len(requests) > 2, "they should have run at once, and one should have been sent again"


@pytest.mark.parametrize("is_preempted", [True, False], ids=["paused", "failed-by-llama.cpp"])
async def test_grammar_jobs_wait_when_context_is_full(engine, monkeypatch, is_preempted):
    if not is_preempted:
        monkeypatch.setattr("tailrace.engines.kv_budget._PREEMPTION_THRESHOLD", 2)
    jobs = (make_forced_job(letter, 700, grammar=f'root ::= "{letter}"+') for letter in "ab")
    assert await run_concurrently(engine, *jobs) == [(letter * 700, 700, "length") for letter in "ab"]


async def test_grammar_job_keeps_its_sampled_text_beside_text_job(engine):
    sampling = Sampling(temperature=1, seed=1, logit_bias={VOCABULARY.index(letter): 100 for letter in "ab"})
    job = Job(Prompt("", [1, 9]), 700, sampling, grammar="root ::= [ab]+")
    (text, *usage), other_reply = await run_concurrently(engine, job, make_forced_job("c", 700))
    assert (len(text), set(text), usage, other_reply) == (700, {"a", "b"}, [700, "length"], ("c" * 700, 700, "length"))
