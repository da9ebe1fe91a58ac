"""The decode loop on tiny transformers models, with each type of KV cache."""

import asyncio
import threading
from typing import NamedTuple

import pytest
import torch

from tailrace.engines.decode_loop import DecodeLoopEngine
from tailrace.engines.protocol import Job, Sampling
from tailrace.engines.transformers.model_runner import TransformersModelRunner
from tailrace.errors import RequestError
from tailrace.prompts.prompt import Prompt
from tests.tiny_models import END, END_ID, MARKER, MARKER_ID, make_byte_tokenizer, make_tiny_model

pytestmark = pytest.mark.anyio

TOKENIZER = make_byte_tokenizer()
LETTERS = TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz").ids
ONLY_LETTERS = Sampling(logit_bias=dict.fromkeys(LETTERS, 100))  # so that a reply can be sent back as text
HISTORY = f"system: {'mind the weir. ' * 20}{END}user: how high is the tide?{END}"  # longer than a prefill chunk
HISTORY_TOKENS = len(TOKENIZER.encode(HISTORY).ids)


class JobResult(NamedTuple):
    text: str
    end: str
    cached_tokens: int


@pytest.fixture(scope="module", params=["attention", "sliding-window", "recurrent"])
def tiny_model(request):
    return make_tiny_model(request.param)


def make_engine(tiny_model, cache_bytes=2**30):
    return DecodeLoopEngine(
        TransformersModelRunner(tiny_model), TOKENIZER, frozenset([END_ID]), cache_bytes=cache_bytes
    )


def make_job(prompt, sampling=ONLY_LETTERS, **fields):
    return Job(
        Prompt(prompt, TOKENIZER.encode(prompt).ids), 8, sampling, find_boundaries=lambda: [HISTORY_TOKENS], **fields
    )


async def run_job(engine, *arguments, **fields):
    async with engine.generate(make_job(*arguments, **fields)) as stream:
        steps = [step async for step in stream]
    return JobResult("".join(step.text for step in steps), steps[-1].end, sum(step.cached_tokens for step in steps))


def generate_without_cache(tiny_model, prompt):
    """Return the greedy reply, computed with no KV cache."""
    ids = TOKENIZER.encode(prompt).ids
    with torch.inference_mode():
        for _ in range(8):
            logits = tiny_model(torch.tensor([ids]), use_cache=False).logits[0, -1]
            ids.append(LETTERS[logits[LETTERS].argmax()])
    return TOKENIZER.decode(ids[-8:])


async def test_cached_output_matches_uncached_through_agent_session(tiny_model):
    engine = make_engine(tiny_model)

    async def get_cached_token_count(prompt):
        result = await run_job(engine, prompt)
        assert result.text == generate_without_cache(tiny_model, prompt)
        return result.cached_tokens

    first = f"{HISTORY}assistant: "
    reply = generate_without_cache(tiny_model, first)
    assert await get_cached_token_count(first) == 0
    assert await get_cached_token_count(f"Give this a title.{END}assistant: ") == 0
    echoed = await get_cached_token_count(f"{first}{reply}{END}user: and tomorrow?{END}assistant: ")
    assert echoed >= HISTORY_TOKENS + len("assistant: ") + len(reply) - 1
    assert await get_cached_token_count(f"{HISTORY}model, rewritten: {reply}{END}assistant: ") >= HISTORY_TOKENS
    assert await get_cached_token_count(first) >= HISTORY_TOKENS
    assert await get_cached_token_count(f"{HISTORY[:100]} no, the sluice{END}assistant: ") <= 100


async def test_model_without_chunked_prefill_gives_correct_output():
    tiny_model = make_tiny_model("forgetful")
    engine = make_engine(tiny_model)
    for prompt in (f"{HISTORY}>>", f"{HISTORY}>> more{END}>>"):
        assert (await run_job(engine, prompt)).text == generate_without_cache(tiny_model, prompt)


async def test_single_token_prompt_is_repeatable(tiny_model):
    engine = make_engine(tiny_model)
    assert (
        await run_job(engine, "a")
        == await run_job(engine, "a")
        == (generate_without_cache(tiny_model, "a"), "length", 0)
    )


async def test_prefix_cache_respects_size_limit_and_salt(tiny_model):
    for engine, salt in [
        (make_engine(tiny_model, cache_bytes=10_000), ""),
        (make_engine(tiny_model), "another client"),
    ]:
        await run_job(engine, HISTORY)
        assert (await run_job(engine, HISTORY, cache_salt=salt)).cached_tokens == 0


async def test_cancelled_prefill_stops_after_one_chunk_and_is_cached():
    tiny_model, prefill_started, cancelled = make_tiny_model(), threading.Event(), threading.Event()

    def block_prefill(*_):
        prefill_started.set()
        assert cancelled.wait(30)

    engine, prompt = make_engine(tiny_model), HISTORY * 4
    tiny_model.register_forward_hook(block_prefill)
    async with engine.generate(make_job(prompt)):
        await asyncio.to_thread(prefill_started.wait, 30)
    cancelled.set()
    assert await run_job(engine, prompt) == (generate_without_cache(tiny_model, prompt), "length", 256)


async def test_failed_forward_pass_stores_no_snapshot():
    tiny_model = make_tiny_model()
    engine = make_engine(tiny_model)

    def fail_on_the_second_chunk(_layer, inputs, _output):
        if inputs[0].shape[1] < 256:
            raise MemoryError

    failing = tiny_model.model.layers[0].register_forward_hook(fail_on_the_second_chunk)
    with pytest.raises(MemoryError):
        await run_job(engine, HISTORY)
    failing.remove()
    assert await run_job(engine, HISTORY) == (generate_without_cache(tiny_model, HISTORY), "length", 0)


async def test_control_token_is_emitted_as_text_unless_end_token():
    engine, marker = make_engine(make_tiny_model()), Sampling(logit_bias={MARKER_ID: 100})
    assert (await run_job(engine, "a", marker))[:2] == (MARKER * 8, "length")
    assert (await run_job(engine, "a", marker, end_tokens=(MARKER,)))[:2] == ("", "stop")
    assert (await run_job(engine, "a", Sampling(logit_bias={END_ID: 100})))[:2] == ("", "stop")


@pytest.mark.parametrize("token", [-1, 258])
async def test_out_of_range_logit_bias_is_rejected(token):
    with pytest.raises(RequestError, match=f"logit_bias names token {token}"):
        await run_job(make_engine(make_tiny_model()), "a", Sampling(logit_bias={token: 1}))
