"""llama-server's `/infill`, run as an ordinary job.

llama.cpp never batches an infill task with a completion task, so one would wait for all of the other. We therefore
build the same fill-in-the-middle prompt as token ids, and send it to its `/completion` route, which has the same
response format. The request is always streamed, so that the scheduler can count its tokens and cancel it.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from tailrace.engines.gguf import CAPABILITIES
from tailrace.engines.gguf.server import PREFILL_CHUNK, SEED_MODULUS, LlamaServer
from tailrace.engines.gguf.slot_scheduler import StreamJob
from tailrace.engines.pass_through import PassThroughResponse, RawFields, decode_fields
from tailrace.engines.protocol import Job, Sampling, Step
from tailrace.engines.worker import EmitStep
from tailrace.errors import EngineError, RequestError
from tailrace.prompts.prompt import Prompt

type SubmitJob = Callable[[Job, StreamJob], AbstractAsyncContextManager[AsyncIterator[Step]]]
type _Chunk = dict[str, Any]

_MAX_PREFIX_TOKENS = 3 * PREFILL_CHUNK // 4  # llama.cpp's own budgets
_MAX_SUFFIX_TOKENS = PREFILL_CHUNK // 4 - 2
_MAX_CHARACTERS_PER_TOKEN = 16  # on average; text beyond a budget is cut before tokenization
_MAX_EXTRA_CHUNKS = 1024
_PROBE_PATTERN = re.compile(r"(?:(.*?) ?myproject\n)?(?:(.*?) ?filename\n)?(.*)", re.DOTALL)
_FORWARDED_FIELDS = frozenset(
    {
        *("temperature", "dynatemp_range", "dynatemp_exponent", "top_k", "top_p", "min_p", "typical_p", "top_n_sigma"),
        *("repeat_penalty", "repetition_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
        *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta", "min_keep", "samplers"),
        *("adaptive_target", "adaptive_decay", "logit_bias", "ignore_eos", "n_indent", "t_max_predict_ms"),
        *("cache_prompt", "n_cache_reuse", "timings_per_token", "post_sampling_probs"),
    }
)
_REJECTED_FIELDS = ("grammar", "json_schema", "lora", "cache_salt")
_TokenLimit = Annotated[int, Meta(ge=-1)] | None


class _ExtraChunk(Struct):
    text: str
    filename: Annotated[str, Meta(max_length=4096)] = "tmp"


class _InfillRequest(Struct):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[_ExtraChunk], Meta(max_length=_MAX_EXTRA_CHUNKS)] = []
    prompt: str = ""
    n_predict: _TokenLimit = None
    max_tokens: _TokenLimit = None
    n_cmpl: int | None = None
    n: int | None = None
    n_probs: Annotated[int, Meta(ge=0, le=20)] = 0
    seed: int = -1
    priority: int = 0
    stop: list[str] | str = []
    stream: bool = False
    return_tokens: bool = False
    return_progress: bool = False
    response_fields: Annotated[list[str], Meta(max_length=64)] = []


@dataclass(slots=True)
class _InfillStep(Step):
    chunk: _Chunk = field(default_factory=dict)


class _InfillFormat:
    """The model's fill-in-the-middle tokens, read from the prompt that llama.cpp builds for an empty request."""

    def __init__(self, server: LlamaServer, empty_prompt: str) -> None:
        self._server = server
        match = _PROBE_PATTERN.fullmatch(empty_prompt)
        assert match is not None
        self._repository_ids, self._separator_ids, self._marker_ids = (
            server.encode(text, add_special_tokens=False) for text in match.groups("")
        )

    def build_prompt(self, request: _InfillRequest, reserved_tokens: int) -> list[int]:
        """Return the prompt's ids. The oldest extra context is cut so that `reserved_tokens` remain for the output."""
        encode, context_length = self._server.encode_plain, self._server.context_length
        if len(request.prompt) > _MAX_CHARACTERS_PER_TOKEN * context_length:
            raise _build_overflow_error(context_length)
        middle = self._server.encode(request.prompt, add_special_tokens=False)
        prefix = encode(request.input_prefix[-_MAX_CHARACTERS_PER_TOKEN * _MAX_PREFIX_TOKENS :])[-_MAX_PREFIX_TOKENS:]
        suffix = encode(request.input_suffix[: _MAX_CHARACTERS_PER_TOKEN * _MAX_SUFFIX_TOKENS])
        suffix = suffix[: max(_MAX_SUFFIX_TOKENS - len(middle), 0)]
        *start_ids, suffix_id, middle_id = self._marker_ids  # `start_ids` are any BOS token and the prefix token
        ids = [*start_ids, *prefix, *middle, suffix_id, *suffix, middle_id]
        if len(ids) >= context_length:
            raise _build_overflow_error(context_length)
        budget = context_length - max(PREFILL_CHUNK, len(ids) + 1) - min(reserved_tokens, context_length // 4)
        extra = self._encode_extra(request.input_extra, budget) if budget > 0 else []
        return extra + ids

    def _encode_extra(self, chunks: list[_ExtraChunk], budget: int) -> list[int]:
        """Return the last `budget` tokens of the other files and their headers."""
        encode = self._server.encode_plain
        ids = [*self._separator_ids, *encode("filename\n")] if self._separator_ids else []
        for chunk in reversed(chunks):
            header = f"{chunk.filename}\n" if self._separator_ids else "\n\n--- snippet ---\n\n"
            ids[:0] = [
                *self._separator_ids,
                *encode(header),
                *encode(chunk.text[-_MAX_CHARACTERS_PER_TOKEN * budget :]),
            ]
            if len(ids) >= budget:
                break
        if self._repository_ids:
            ids[:0] = [*self._repository_ids, *encode("myproject\n")]
        return ids[-budget:]


class InfillRoute:
    """llama.cpp emits `control_tokens` as text for our parser, so they are added to the stop strings."""

    def __init__(self, server: LlamaServer, control_tokens: Collection[str], submit_job: SubmitJob) -> None:
        self._server = server
        self._control_tokens = control_tokens
        self._submit_job = submit_job
        empty_prompt = server.probe_infill_prompt()
        self._format = None if empty_prompt is None else _InfillFormat(server, empty_prompt)

    @asynccontextmanager
    async def handle_request(self, name: str, fields: RawFields) -> AsyncIterator[PassThroughResponse]:
        """Run the request, as `PassThrough.proxy_request` does."""
        job, request, body = await asyncio.to_thread(self._prepare_job, fields)
        async with aclosing(self._generate_chunks(name, job, request, body)) as chunks:
            if request.stream:
                first_chunk = await anext(chunks)  # so that a rejection sets the HTTP status
                yield PassThroughResponse("text/event-stream", _encode_events(first_chunk, chunks, request))
            else:
                yield PassThroughResponse("application/json", _iterate_once(await _aggregate_chunks(chunks, request)))

    def _prepare_job(self, fields: RawFields) -> tuple[Job, _InfillRequest, _Chunk]:
        if self._format is None:
            error = RequestError("Infill is not supported by this model: it has no fill-in-the-middle tokens")
            error.status = 501
            raise error
        for name in _REJECTED_FIELDS:
            if decode_fields({name: fields[name]} if name in fields else {}, dict).get(name):
                raise CAPABILITIES.build_unsupported_error(name)
        request = decode_fields(fields, _InfillRequest)
        limit = next((limit for limit in (request.n_predict, request.max_tokens) if limit not in (None, -1)), None)
        ids = self._format.build_prompt(request, limit or 0)
        remaining_tokens = self._server.context_length - len(ids)
        sampling = Sampling(seed=None if request.seed == -1 else request.seed)
        max_tokens = remaining_tokens if limit is None else min(limit, remaining_tokens)
        body = decode_fields({name: fields[name] for name in _FORWARDED_FIELDS & fields.keys()}, dict) | {
            "stop": [*([request.stop] if isinstance(request.stop, str) else request.stop), *self._control_tokens],
            "n_probs": request.n_probs,
            "return_progress": True,  # one chunk per prefill batch, each a cancellation point
        }
        return Job(Prompt("", ids), max_tokens, sampling, priority=request.priority), request, body

    async def _generate_chunks(
        self, name: str, job: Job, request: _InfillRequest, body: _Chunk
    ) -> AsyncGenerator[_Chunk, None]:
        for index in range(request.n_cmpl or request.n or 1):
            sampling = Sampling(seed=None if job.sampling.seed is None else job.sampling.seed + index)
            async with self._submit_job(replace(job, sampling=sampling), partial(self._stream_job, body)) as steps:
                async for step in steps:
                    assert isinstance(step, _InfillStep)
                    if request.return_progress or "prompt_progress" not in step.chunk:
                        yield step.chunk | {"index": index} | ({"model": name} if step.end else {})

    def _stream_job(self, body: _Chunk, job: Job, emit_step: EmitStep) -> None:
        seed = (job.sampling.seed or 0) % SEED_MODULUS  # the scheduler always sets one
        body = body | {"prompt": job.input.token_ids, "n_predict": job.max_tokens, "seed": seed}
        token_count = 0

        def on_chunk(chunk: _Chunk) -> bool:
            nonlocal token_count
            if error := chunk.get("error"):
                raise (RequestError if error.get("code") == 400 else EngineError)(f"llama.cpp: {error['message']}")
            step = _InfillStep(chunk["content"], chunk["tokens_predicted"] - token_count, chunk=chunk)
            step.end, token_count = "stop" if chunk["stop"] else None, chunk["tokens_predicted"]
            return not emit_step(step) or chunk["stop"]

        self._server.stream_native_completion(body, on_chunk)


def _build_overflow_error(context_length: int) -> RequestError:
    message = f"prompt is too long: it does not fit in a context of {context_length} tokens"
    return RequestError(message, param="prompt", code="context_length_exceeded")


async def _encode_events(
    first_chunk: _Chunk, chunks: AsyncIterator[_Chunk], request: _InfillRequest
) -> AsyncIterator[bytes]:
    chunk: _Chunk | None = first_chunk
    while chunk is not None:
        yield b"data: %b\n\n" % msgspec.json.encode(_select_fields(chunk, request) if chunk["stop"] else chunk)
        chunk = await anext(chunks, None)


async def _aggregate_chunks(chunks: AsyncIterator[_Chunk], request: _InfillRequest) -> bytes:
    """Return the non-streaming body: one result, or a list of them if there are several choices."""
    results, texts, probabilities = [], [], []
    token_ids: list[int] = []
    async for chunk in chunks:
        if "prompt_progress" in chunk:
            continue
        texts.append(chunk["content"])
        token_ids += chunk["tokens"] if request.return_tokens else []
        probabilities += chunk.get("completion_probabilities", [])
        if chunk["stop"]:
            result = chunk | {"content": "".join(texts), "tokens": token_ids}
            results.append(
                _select_fields(result | ({"completion_probabilities": probabilities} if probabilities else {}), request)
            )
            texts, token_ids, probabilities = [], [], []
    return msgspec.json.encode(results[0] if len(results) == 1 else results)


def _select_fields(result: _Chunk, request: _InfillRequest) -> _Chunk:
    """Apply `response_fields`, whose entries are paths such as `timings/prompt_n`."""
    selected = {}
    for path in request.response_fields:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected if request.response_fields else result


async def _iterate_once(data: bytes) -> AsyncIterator[bytes]:
    yield data
