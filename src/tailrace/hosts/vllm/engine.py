"""An `Engine` on vLLM's `EngineClient`. It exchanges token ids, so vLLM neither tokenizes nor detokenizes."""

import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer
from vllm.entrypoints.generate.base.protocol import validate_cache_salt
from vllm.exceptions import VLLMError
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from tailrace.engines.detokenizer import Detokenizer, create_bytes_lookup
from tailrace.engines.early_error_detection import wait_for_first_step
from tailrace.engines.protocol import Job, Logprob, Step
from tailrace.engines.sampling_extensions import build_vllm_extension_fields
from tailrace.engines.upstream.adapters.base import build_sampling_fields
from tailrace.engines.upstream.adapters.vllm import VllmAdapter, build_structured_outputs
from tailrace.errors import EngineError, RequestError
from tailrace.hosts.vllm.errors import convert_engine_error, convert_validation_errors
from tailrace.hosts.vllm.vision import VllmVision, build_renderer_input, get_max_images
from tailrace.server.logs import request_id


class VllmOutputReader:
    def __init__(self, job: Job, detokenizer: Detokenizer, get_token_bytes: Callable[[int], bytes]) -> None:
        self._by_token = job.by_token
        self._top_logprob_count = job.logprobs
        self._decode_token = detokenizer.decode_token
        self._get_token_bytes = get_token_bytes
        self._is_first_output = True

    def read_output(self, output: Any) -> list[Step]:
        """Return one step per token if `job.by_token`, else one step, so that a slow client catches up in one write."""
        (completion,) = output.outputs
        finish_reason = completion.finish_reason
        if finish_reason not in (None, "stop", "length"):
            raise EngineError(f"vLLM did not complete the response: finish_reason is {finish_reason!r}")
        steps = [self._decode_token(token) for token in completion.token_ids]
        if self._top_logprob_count is not None:
            for step, ranked_logprobs in zip(steps, completion.logprobs or (), strict=True):
                step.logprobs = (self._build_logprob(step.token_ids[0], ranked_logprobs),)
        if finish_reason == "stop" and steps and steps[-1].end != "stop":  # an end token that only vLLM has configured
            steps[-1].text = ""
        if not steps or (len(steps) > 1 and not self._by_token):
            steps = [Step("".join(step.text for step in steps), len(steps), token_ids=completion.token_ids)]
        steps[-1].end = finish_reason
        if self._is_first_output:  # every output repeats num_cached_tokens
            steps[0].cached_tokens, self._is_first_output = output.num_cached_tokens or 0, False
        return steps

    def _build_logprob(self, token: int, ranked_logprobs: Mapping[int, Any]) -> Logprob:
        """Return `token`'s logprob. vLLM lists the sampled token first, so the alternatives are sorted by rank."""
        top_token_ids = sorted(ranked_logprobs, key=lambda token_id: ranked_logprobs[token_id].rank)[
            : self._top_logprob_count
        ]
        alternatives = [
            Logprob(token_id, self._get_token_bytes(token_id), ranked_logprobs[token_id].logprob)
            for token_id in top_token_ids
        ]
        return Logprob(token, self._get_token_bytes(token), ranked_logprobs[token].logprob, alternatives)


_INTEGER_PATTERN = re.compile("-?[0-9]{1,9}")
_TRACE_HEADERS = ("traceparent", "tracestate")


class VllmEngine:
    """`loras` is vLLM's live mapping of names to LoRA adapters, which changes as they are loaded and unloaded."""

    def __init__(
        self, client: Any, loras: Any, tokenizer: Tokenizer, end_ids: frozenset[int], max_output_tokens: int
    ) -> None:
        has_priorities = client.vllm_config.scheduler_config.policy == "priority"
        self.capabilities = replace(
            VllmAdapter.base_capabilities,
            name="vLLM",
            loras=loras.keys(),
            vision=VllmVision(client, tokenizer) if get_max_images(client) else None,
            unsupported=frozenset(() if has_priorities else ["priority"]),
        )
        self._client = client
        self._loras = loras
        self._get_token_bytes = create_bytes_lookup(tokenizer)
        self._end_ids = end_ids
        self._max_output_tokens = max_output_tokens

    def generate(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        return wait_for_first_step(self._generate_steps(job))

    def get_token_bytes(self, token_ids: Sequence[int]) -> Sequence[bytes]:
        return [self._get_token_bytes(token) for token in token_ids]

    async def is_ready(self) -> bool:
        return not self._client.errored

    async def aclose(self) -> None:
        """Do nothing: vLLM owns the client."""

    async def _generate_steps(self, job: Job) -> AsyncGenerator[Step, None]:
        """Yield the job's steps. Closing vLLM's generator aborts the request, so it is drained before the last step."""
        read_output = VllmOutputReader(
            job, Detokenizer(self._get_token_bytes, self._end_ids, job.max_tokens), self._get_token_bytes
        ).read_output
        final_steps: list[Step] = []
        try:
            async with aclosing(await self._submit_job(job)) as outputs:
                async for output in outputs:
                    if output.finished:
                        final_steps = read_output(output)
                    else:
                        for step in read_output(output):
                            yield step
        except VLLMError as error:
            raise convert_engine_error(error, self._client) from error
        for step in final_steps:
            yield step

    async def _submit_job(self, job: Job) -> AsyncGenerator[Any, None]:
        prompt = build_renderer_input(job.input)
        if job.cache_salt:
            prompt["cache_salt"] = job.cache_salt
        with convert_validation_errors():
            _validate_job(job)
            parameters = self._build_sampling_params(job)
            (rendered,) = await self._client.renderer.render_cmpl_async([prompt])
        if job.lora and job.lora not in self._loras:
            raise RequestError(f"model: the LoRA adapter {job.lora} has just been unloaded", param="model")
        outputs: AsyncGenerator[Any, None] = self._client.generate(
            rendered,
            parameters,
            f"{request_id.get() or 'tailrace'}-{secrets.token_hex(4)}",  # a response may need several jobs
            lora_request=self._loras.get(job.lora),
            reasoning_ended=True,  # otherwise --reasoning-parser defers the grammar
            **_build_scheduling_arguments(job),
        )
        return outputs

    def _build_sampling_params(self, job: Job) -> Any:
        job = replace(job, max_tokens=min(job.max_tokens, self._max_output_tokens))
        return SamplingParams(
            **build_sampling_fields(job.sampling),
            max_tokens=job.max_tokens,
            **build_vllm_extension_fields(job, sorted(self._end_ids)),
            structured_outputs=StructuredOutputsParams(**build_structured_outputs(job.grammar))
            if job.grammar
            else None,
            logprobs=job.logprobs,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )


def _validate_job(job: Job) -> None:
    """Apply the validation that vLLM's routes do and its engine omits.

    `cache_salt` may become part of a file name in an on-disk cache.
    """
    validate_cache_salt(job.cache_salt or None)
    for name, number in {"seed": job.sampling.seed, "top_k": job.sampling.top_k, "priority": job.priority}.items():
        if number is not None and not -(2**63) <= number < 2**63:
            raise RequestError(f"{name}: vLLM requires a signed 64-bit integer", param=name)


def _build_scheduling_arguments(job: Job) -> dict[str, Any]:
    """Return the scheduling arguments of `generate`, including those from routing and tracing headers."""
    headers = job.headers
    priority = _parse_integer_header(headers.get("x-vllm-priority", ""))
    return {
        "priority": job.priority if priority is None else priority,
        "data_parallel_rank": _parse_integer_header(headers.get("x-data-parallel-rank", "")),
        "session_id": headers.get("x-session-id") or None,
        "trace_headers": {name: headers[name] for name in _TRACE_HEADERS if name in headers} or None,
    }


def _parse_integer_header(header: str) -> int | None:
    """Return the header's integer value. Like vLLM, return None for any other value."""
    return int(header) if _INTEGER_PATTERN.fullmatch(header) else None
