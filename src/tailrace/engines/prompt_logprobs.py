"""Prompt logprobs for llama.cpp, which reports logprobs only for sampled tokens.

The prompt is therefore sampled one token at a time. Each job is a prefix of the prompt, with a logit bias that forces
the next token. Logprobs are computed before the bias. The prefix is cached, so each job costs one forward pass:

    High              forced token " tide"     -7.1
    High tide         forced token " is"       -2.3
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import replace

from tailrace.engines.protocol import Job, Logprob, Sampling, Step
from tailrace.prompts.prompt import Prompt
from tailrace.templates.executor import run_cancellable_work

type Generate = Callable[[Job], AbstractAsyncContextManager[AsyncIterator[Step]]]

_FORCING_BIAS = 1e4  # a logit bias that forces a token


@asynccontextmanager
async def generate_with_prompt_logprobs(
    job: Job, generate: Generate, get_token_bytes: Callable[[list[int]], list[bytes]]
) -> AsyncIterator[AsyncIterator[Step]]:
    """Yield the steps of `job`, preceded by one that has its prompt logprobs. `get_token_bytes` may block."""
    async with aclosing(
        _generate_steps(job, generate, await run_cancellable_work(get_token_bytes, job.input.token_ids))
    ) as steps:
        yield steps


async def _generate_steps(job: Job, generate: Generate, all_token_bytes: list[bytes]) -> AsyncGenerator[Step, None]:
    job, ids = replace(job, scores_prompt=False), job.input.token_ids
    prompt_logprobs = []
    for index, (token, token_bytes) in enumerate(zip(ids, all_token_bytes, strict=True)):
        logprob = (
            await _score_forced_token(token, ids[:index], job, generate)
            if index and _is_complete_utf8(token_bytes)
            else None
        )
        prompt_logprobs.append(
            replace(logprob, token_bytes=token_bytes) if logprob else Logprob(token, token_bytes, None)
        )
    yield Step(prompt_logprobs=prompt_logprobs)
    async with generate(job) as steps:
        async for step in steps:
            yield step


async def _score_forced_token(token: int, prefix_ids: list[int], job: Job, generate: Generate) -> Logprob | None:
    sampling = Sampling(temperature=0, logit_bias={token: _FORCING_BIAS})
    logprobs: list[Logprob] = []
    async with generate(replace(job, input=Prompt("", prefix_ids), max_tokens=1, sampling=sampling)) as steps:
        async for step in steps:
            logprobs += step.logprobs
            if step.end:
                break
    return next((logprob for logprob in logprobs if logprob.token_id == token), None)


def _is_complete_utf8(token_bytes: bytes) -> bool:
    """Return whether the bytes are complete UTF-8. llama.cpp reports nothing for a partial character."""
    return "\ufffd" not in token_bytes.decode(errors="replace")
