"""The GGUF engine: converts jobs to llama.cpp requests, and its stream chunks to steps."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import convert

from tailrace.engines.gguf import CAPABILITIES
from tailrace.engines.gguf.infill import InfillRoute
from tailrace.engines.gguf.partial_character import resample_partial_character
from tailrace.engines.gguf.pass_through import InfillPassThrough
from tailrace.engines.gguf.server import FORCING_BIAS, SEED_MODULUS, LlamaServer
from tailrace.engines.gguf.slot_scheduler import SlotScheduler, StreamJob
from tailrace.engines.llamacpp_tokens import LlamaChunk, LlamaTokenizerClient, attach_tokens, build_llama_token_fields
from tailrace.engines.prefix_warmup import PrefixWarmer
from tailrace.engines.prompt_logprobs import generate_with_prompt_logprobs
from tailrace.engines.protocol import Job, Logprob, Step
from tailrace.engines.sampling_extensions import get_extension_fields
from tailrace.engines.worker import EmitStep, ThreadPerJobWorker
from tailrace.errors import EngineError

# Temperature precedes truncation, as in the other engines. By default, the extensions' samplers are inactive.
_SAMPLERS = ["penalties", "dry", "top_n_sigma", "temperature", "top_k", "typ_p", "top_p", "min_p", "xtc"]


class GgufEngine:
    def __init__(
        self,
        server: LlamaServer,
        added_tokens: Mapping[str, bool],
        spare_tokens: Mapping[str, int],
        vocabulary_size: int,
    ) -> None:
        self.capabilities = replace(
            CAPABILITIES,
            device=server.device,
            notation="lark" if _supports_llguidance(server, added_tokens) else "gbnf",
            vocabulary_size=vocabulary_size,
            scores_prompts=True,
            default_sampling=server.default_sampling,
            vision=server.vision,
        )
        control_tokens = [token for token, is_control in added_tokens.items() if is_control]
        self.pass_through = InfillPassThrough(server, InfillRoute(server, control_tokens, self._schedule_job))
        self._server = server
        self._added_tokens = tuple(added_tokens)
        self._spare_tokens = spare_tokens
        self._vocabulary_size = vocabulary_size
        self._threads = ThreadPerJobWorker(server.parallel)  # one per slot, so jobs queue here, by priority
        self._scheduler = SlotScheduler(server)
        self._prefix_warmer = PrefixWarmer(self._submit_job)

    def generate(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        self.capabilities.validate_job(job)
        return (
            generate_with_prompt_logprobs(job, self._submit_job, self.get_token_bytes)
            if job.scores_prompt
            else self._prefix_warmer.run_job(job)
        )

    def _submit_job(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        return self._schedule_job(
            job, self._stream_completion, is_resumable=not (job.grammar or job.sampling.extensions)
        )

    def _schedule_job(
        self, job: Job, stream_job: StreamJob, *, is_resumable: bool = False
    ) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        work = partial(self._scheduler.run_job, job, stream_job, is_resumable=is_resumable)
        return self._threads.submit_job(work, job.priority)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self._server.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._server.vocabulary.decode(token_ids)

    def get_token_bytes(self, token_ids: Sequence[int]) -> list[bytes]:
        return self._server.vocabulary.get_token_bytes(token_ids)

    async def aclose(self) -> None:
        await self.pass_through.aclose()
        await self._threads.aclose()
        self._server.close()

    def _stream_completion(self, job: Job, emit_step: EmitStep) -> None:
        canary = self._select_canary_token(job)
        decoder = LlamaChunkDecoder(self._added_tokens, job.end_tokens, canary)
        decode_chunk = (
            _LlamaTokenDecoder(decoder, job, self._server.vocabulary).decode_chunk
            if job.by_token
            else decoder.decode_chunk
        )
        errors, incomplete_steps = [], []
        output_ids: list[int] = []

        def on_chunk(chunk: dict[str, Any]) -> bool:
            try:
                step = decode_chunk(chunk)
                output_ids.extend(step.token_ids)
                if job.by_token and step.end == "length" and len(step.logprobs) < step.tokens:
                    incomplete_steps.append(step)
                    return True
                return not emit_step(step) or step.end is not None
            except Exception as error:  # cannot propagate through C++
                errors.append(error)
                return True

        body, vision = self._build_body(job, canary), self._server.vision
        if vision and job.input.media:
            self._server.stream_multimodal_completion(vision.build_body(body, job.input), on_chunk)
        else:
            self._server.stream_completion(body, on_chunk)
        if errors:
            raise errors[0]
        for step in incomplete_steps:
            tokens, context_ids = list(step.logprobs), job.input.token_ids + output_ids
            if not job.input.media:
                sampling_body = self._build_body(job, canary=None)
                missing_count = step.tokens - len(tokens)
                tokens += resample_partial_character(
                    self._server, sampling_body, context_ids, missing_count, job.logprobs
                )
            step.tokens = len(tokens)  # the usage counts only the tokens that are reported
            emit_step(attach_tokens(step, tokens))

    def _select_canary_token(self, job: Job) -> str | None:
        """Return a token that the grammar forbids, to be given a forcing bias. It is sampled only if the grammar fails.

        llama.cpp reports a grammar failure only in its log, and then decodes unconstrained.
        """
        if not self._has_lark_grammar(job):
            return None
        return next((token for token, id in self._spare_tokens.items() if f"<[{id}]>" not in job.grammar), None)

    def _build_body(self, job: Job, canary: str | None) -> dict[str, Any]:
        sampling = job.sampling
        biases = {**sampling.logit_bias, **({self._spare_tokens[canary]: FORCING_BIAS} if canary else {})}
        body = {
            "prompt": job.input.token_ids,
            "max_tokens": job.max_tokens,
            "return_progress": True,  # one chunk per prefill batch, each a cancellation point
            "timings_per_token": True,  # running counts, since a stop string may end the reply early
            "samplers": _SAMPLERS,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k and min(max(sampling.top_k, 0), self._vocabulary_size),
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "seed": -1 if sampling.seed is None else sampling.seed % SEED_MODULUS,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repeat_penalty": sampling.repetition_penalty,
            "logit_bias": [[token, bias] for token, bias in biases.items()],
            "grammar": f"%llguidance {{}}\n{job.grammar}" if self._has_lark_grammar(job) else job.grammar,
            **get_extension_fields(job),
            **build_llama_token_fields(job),
        }
        return {name: value for name, value in body.items() if value is not None}  # use llama.cpp's defaults

    def _has_lark_grammar(self, job: Job) -> bool:
        return bool(job.grammar) and self.capabilities.notation == "lark"


def _supports_llguidance(server: LlamaServer, added_tokens: Collection[str]) -> bool:
    """Return False for the two types of vocabulary that llama.cpp describes wrongly to llguidance. They use GBNF.

    For a vocabulary that adds a leading space, it passes the tokens without their spaces. And it declares `<|end|>` the
    only token that may follow a completed grammar, although in gpt-oss that token ends a message and not the turn.
    """
    has_false_end = "<|end|>" in added_tokens and "<|call|>" in added_tokens
    return not server.adds_space and not has_false_end


class LlamaChunkDecoder:
    """Converts llama.cpp's chunks to steps, removing the end-of-turn token from the text.

    llama.cpp emits that token as text, and reports the finish reason only in the next chunk. It has its own set of
    end-of-turn tokens, so every added token is buffered until the next chunk.
    """

    def __init__(self, added_tokens: tuple[str, ...], end_tokens: Collection[str], canary: str | None = None) -> None:
        self._added_tokens = added_tokens
        self._end_tokens = end_tokens
        self._canary = canary
        self._buffered_token = ""
        self._token_count = self._cached_tokens = 0

    @property
    def is_buffering(self) -> bool:
        return bool(self._buffered_token)

    def decode_chunk(self, chunk: dict[str, Any]) -> Step:
        if "error" in chunk:
            raise EngineError(f"llama.cpp failed: {chunk['error']['message']}")
        (choice,) = chunk["choices"]
        end = choice["finish_reason"]
        released = "" if end == "stop" else self._buffered_token
        text, self._buffered_token = self._split_added_token(choice["text"])
        if self._buffered_token == self._canary:
            raise EngineError("the grammar failed in llama.cpp; see the server's log for the cause")
        if self._buffered_token in self._end_tokens:
            end = "stop"
        tokens, cached_tokens = self._update_counts(chunk.get("timings"))
        return Step(released + text, tokens, end, cached_tokens)

    def _split_added_token(self, text: str) -> tuple[str, str]:
        """Split a trailing added token from `text`. A chunk is one token, after any bytes that formed no character."""
        if not text.endswith(self._added_tokens):
            return text, ""
        token = max(filter(text.endswith, self._added_tokens), key=len)
        return text.removesuffix(token), token

    def _update_counts(self, timings: dict[str, int] | None) -> tuple[int, int]:
        """Return the numbers of sampled tokens and cached prompt tokens since the previous chunk."""
        if not timings:
            return 0, 0
        tokens, cached_tokens = timings["predicted_n"], timings["cache_n"]
        deltas = tokens - self._token_count, cached_tokens - self._cached_tokens
        self._token_count, self._cached_tokens = tokens, cached_tokens
        return deltas


class _LlamaTokenDecoder:
    """Adds token ids and logprobs to a decoder's steps. A token is buffered for as long as its text is."""

    def __init__(self, decoder: LlamaChunkDecoder, job: Job, vocabulary: LlamaTokenizerClient) -> None:
        self._decoder = decoder
        self._top_count = job.logprobs or 0
        self._vocabulary = vocabulary
        self._buffered_tokens: list[Logprob] = []

    def decode_chunk(self, chunk: dict[str, Any]) -> Step:
        step = self._decoder.decode_chunk(chunk)
        reported = convert(chunk, LlamaChunk).get_logprobs(self._top_count)
        tokens = self._buffered_tokens + self._vocabulary.recover_omitted_tokens(reported, step.tokens)
        step.tokens += len(self._buffered_tokens)
        self._buffered_tokens = [tokens.pop()] if self._decoder.is_buffering and tokens and not step.end else []
        step.tokens -= len(self._buffered_tokens)
        return attach_tokens(step, tokens)
