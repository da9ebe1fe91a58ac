"""The engine for transformers and MLX: our own decode loop around a library's model, wrapped as a `ModelRunner`.

Jobs run round-robin on the worker thread. Each passes through four stages:

1. Resume. Copy the prefix cache's snapshot that has the longest common prefix with the prompt, if any. If a running
   job has a longer one, wait until it has prefilled that prefix and copy its cache, to avoid computing it twice.
2. Prefill. Process the rest of the prompt except its last token, in chunks, yielding to other jobs after each chunk.
3. Decode. Run a forward pass over one token, apply the grammar mask, sample the next token, and yield it as a step.
   Repeat. Jobs are batched where possible: see `batch_scheduler.py`.
4. Store. Put the KV cache in the prefix cache, even if the job was cancelled.

For example, a prompt has 1,000 tokens, and a snapshot matches the first 900. The job prefills 99 tokens, reports 900
cached tokens, and then processes the last one to get the logits for the first output token.

A job that requests prompt logprobs needs logits at every position, so it skips stage 1 and uses smaller chunks.

A recurrent or sliding-window cache cannot be trimmed, so the snapshot from stage 4 is useless once a template rewrites
any earlier token. For such a model, the prefill also stores a snapshot at each cache boundary (see
`prompts/cache_boundaries.py`).
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Protocol

from tokenizers import Tokenizer

from tailrace.engines.batch_scheduler import BatchableModel, BatchScheduler, DecodeRow, create_verified_batch
from tailrace.engines.detokenizer import Detokenizer, create_bytes_lookup, get_end_token_ids
from tailrace.engines.grammar_matcher import GrammarMatcher, GrammarMatcherFactory
from tailrace.engines.kv_budget import KvBudget
from tailrace.engines.multimodal import expand_images, split_prefill_chunks
from tailrace.engines.prefix_cache import PrefixCache, Snapshot, get_common_prefix_length
from tailrace.engines.protocol import Capabilities, Job, Logprob, Step
from tailrace.engines.sampler import Logits, TokenSampler, compute_logprob
from tailrace.engines.worker import BlockingSteps, RoundRobinWorker

# A chunk blocks other jobs and delays cancellation, so it should take only a second or two.
CPU_PREFILL_CHUNK = 256
ACCELERATOR_PREFILL_CHUNK = 2048

_PROMPT_LOGPROBS_CHUNK = 64  # each token's logits may take a megabyte
_MIN_SNAPSHOT_GAIN = 16  # minimum tokens saved over the previous snapshot
_MIN_LIVE_COPY_GAIN = 64  # minimum tokens saved by copying a running job's cache, which unbatches it


class ModelRunner[Cache](BatchableModel[Cache], Protocol):
    """Runs a model's forward passes. The KV cache is None before the first pass, and is then mutated in place."""

    capabilities: Capabilities
    vocabulary_size: int
    prefill_chunk: int | None  # None if it cannot prefill in chunks, and so cannot resume from a snapshot
    is_trimmable: bool  # False for a recurrent or sliding-window cache

    def compute_all_logits(self, cache: Cache | None, tokens: list[int]) -> tuple[Cache, Logits]:
        """Run a forward pass over `tokens`. Return the cache and one row of next-token logits per position."""

    def get_cache_bytes(self, cache: Cache) -> int: ...


class DecodeLoopEngine[Cache]:
    def __init__(
        self,
        runner: ModelRunner[Cache],
        tokenizer: Tokenizer,
        eos_ids: frozenset[int],
        *,
        cache_bytes: int,
        worker: RoundRobinWorker | None = None,
        shared_context: int | None = None,
    ) -> None:
        """Run up to `worker.max_concurrency` jobs at once, as long as their prompts total `shared_context` at most."""
        self.capabilities = replace(
            runner.capabilities, vocabulary_size=runner.vocabulary_size, gives_logprobs=True, scores_prompts=True
        )
        self._tokenizer = tokenizer
        self._lookup_bytes = create_bytes_lookup(tokenizer)
        self._eos_ids = eos_ids
        self._worker = worker or RoundRobinWorker()
        self._kv_budget = KvBudget(shared_context)
        batch = (
            self._worker.call_on_thread(partial(create_verified_batch, runner))
            if self._worker.max_concurrency > 1
            else None
        )
        prefix_cache: PrefixCache[Cache] = PrefixCache(cache_bytes if runner.prefill_chunk else 0)
        self._state = _EngineState(runner, prefix_cache, BatchScheduler(runner, batch), self._lookup_bytes)
        self._get_matcher_factory = cache(partial(GrammarMatcherFactory, tokenizer, runner.vocabulary_size))

    def generate(self, job: Job) -> AbstractAsyncContextManager[AsyncIterator[Step]]:
        self.capabilities.validate_job(job)
        return self._worker.submit_job(self._generate_steps(job), job.priority)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)  # frees the GIL
        ids: list[int] = encoding.ids
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(token_ids), skip_special_tokens=False)
        return text

    def get_token_bytes(self, token_ids: Sequence[int]) -> list[bytes]:
        return [self._lookup_bytes(token) for token in token_ids]

    async def aclose(self) -> None:
        await self._worker.aclose()

    def _generate_steps(self, job: Job) -> BlockingSteps:
        end_ids = self._eos_ids | get_end_token_ids(self._tokenizer, job.end_tokens)
        matcher = self._get_matcher_factory(end_ids).create_matcher(job.grammar) if job.grammar else None
        run = _JobRun(
            self._state, expand_images(job), Detokenizer(self._lookup_bytes, end_ids, job.max_tokens), matcher
        )
        with (
            self._kv_budget.reserve_tokens(job.input.length, job.priority) as reservation,
            closing(run.generate_steps()) as steps,
        ):
            while not self._kv_budget.try_admit(reservation):
                yield None
            for step in steps:
                reservation.token_count += step.tokens if step else 0
                yield step


@dataclass(frozen=True, slots=True)
class _EngineState[Cache]:
    """State shared by all jobs of one engine."""

    runner: ModelRunner[Cache]
    prefix_cache: PrefixCache[Cache]
    scheduler: BatchScheduler[Cache]
    lookup_bytes: Callable[[int], bytes]
    runs: "list[_JobRun[Cache]]" = field(default_factory=list)  # in start order


class _JobRun[Cache]:
    """One job's progress through the resume, prefill, decode and store stages."""

    def __init__(
        self, state: _EngineState[Cache], job: Job, detokenizer: Detokenizer, matcher: GrammarMatcher | None
    ) -> None:
        self._runner, self._prefix_cache, self._scheduler = state.runner, state.prefix_cache, state.scheduler
        self._lookup_bytes, self._runs = state.lookup_bytes, state.runs
        self._job = job
        self._prefill_ids = job.input.token_ids[:-1]  # the last token is always recomputed, for its logits
        self._detokenizer = detokenizer
        self._matcher = matcher
        self._sampler = TokenSampler(job.sampling, job.input.token_ids, state.runner.vocabulary_size)
        self._row: DecodeRow[Cache] = DecodeRow(self._sample_step)
        self._boundary_snapshots: list[Snapshot[Cache]] = []

    def generate_steps(self) -> BlockingSteps:
        self._runs.append(self)
        try:
            # Store a cancelled job's cache, since the client is likely to retry. A failed job's may be inconsistent.
            with suppress(GeneratorExit):
                yield from self._run_stages()
            # The final snapshot helps only if the reply is sent back unchanged, so it must not evict boundary ones.
            if self._row.cache is not None:
                self._prefix_cache.store_snapshot(
                    self._create_snapshot(self._row.cache), pinned=self._boundary_snapshots
                )
        finally:
            self._runs.remove(self)
            self._row.cache = None  # free it now, since the row and this object form a reference cycle
            self._boundary_snapshots.clear()

    def _run_stages(self) -> BlockingSteps:
        if not self._job.scores_prompt:
            yield from self._restore_prefix()
        cached_tokens = len(self._row.tokens)
        can_resume = self._runner.prefill_chunk is not None
        if self._job.scores_prompt:
            yield from self._compute_prompt_logprobs(self._job.input.token_ids)
        elif can_resume and not self._runner.is_trimmable:
            yield from self._prefill_to_boundaries(self._prefill_ids)
        yield from self._prefill_chunks(self._prefill_ids)
        with self._scheduler.register_row(self._row, self._job.input.token_ids[-1]):
            yield Step(cached_tokens=cached_tokens)
            yield from self._decode_tokens()

    def _restore_prefix(self) -> BlockingSteps:
        prefill_ids, salt = self._prefill_ids, self._job.cache_salt
        snapshot, length = self._prefix_cache.find_snapshot(prefill_ids, salt) or (None, 0)
        source_run, common_length = self._find_prefix_source()
        if common_length >= length + _MIN_LIVE_COPY_GAIN:
            while source_run in self._runs and len(source_run._row.tokens) < common_length:
                yield None
            snapshot, length = self._prefix_cache.find_snapshot(prefill_ids, salt) or (None, 0)
            self._scheduler.unbatch_row(source_run._row)
            live_snapshot = source_run._row.cache is not None and source_run._create_snapshot(source_run._row.cache)
            if live_snapshot and (reusable_length := live_snapshot.get_reusable_length(prefill_ids, salt)) > length:
                snapshot, length = live_snapshot, reusable_length
        if snapshot:
            self._row.cache = self._runner.copy_cache(snapshot.state, trim_count=len(snapshot.tokens) - length)
            self._row.tokens = prefill_ids[:length]

    def _find_prefix_source(self) -> "tuple[_JobRun[Cache], int]":
        """Return the earlier job with the longest common prompt prefix, and that prefix's length."""
        earlier_runs = self._runs[: self._runs.index(self)] if self._prefix_cache.is_enabled else []
        same_salt_runs = (run for run in earlier_runs if run._job.cache_salt == self._job.cache_salt)
        matches = ((run, get_common_prefix_length(run._prefill_ids, self._prefill_ids)) for run in same_salt_runs)
        return max(matches, key=lambda match: match[1], default=(self, 0))

    def _prefill_to_boundaries(self, prefill_ids: list[int]) -> BlockingSteps:
        """Prefill to each cache boundary and store a snapshot there, for a cache that cannot be trimmed."""
        for boundary in sorted(self._job.find_boundaries()):
            prefix = prefill_ids[:boundary]
            # A hit also refreshes the LRU order, so the snapshot at the start of a turn survives a long tool loop.
            snapshot, length = self._prefix_cache.find_snapshot(prefix, self._job.cache_salt) or (None, 0)
            is_ahead = len(prefix) >= len(self._row.tokens)  # this cache cannot rewind to an earlier boundary
            saves_enough = len(prefix) >= length + _MIN_SNAPSHOT_GAIN
            if is_ahead and saves_enough:
                yield from self._prefill_chunks(prefix)
                assert self._row.cache is not None
                snapshot = self._create_snapshot(self._runner.copy_cache(self._row.cache))
                self._prefix_cache.store_snapshot(snapshot)
            if snapshot:
                self._boundary_snapshots.append(snapshot)

    def _prefill_chunks(self, tokens: list[int]) -> BlockingSteps:
        for chunk in split_prefill_chunks(tokens[len(self._row.tokens) :], self._runner.prefill_chunk):
            self._row.cache = self._runner.prefill_tokens(self._row.cache, chunk)
            self._row.tokens += chunk
            yield None

    def _compute_prompt_logprobs(self, prompt: list[int]) -> BlockingSteps:
        """Prefill `prompt`, and yield a step with the logprob of each of its tokens."""
        logprobs = [Logprob(prompt[0], self._lookup_bytes(prompt[0]), None)]
        for chunk in split_prefill_chunks(prompt[:-1], min(self._runner.prefill_chunk or 1, _PROMPT_LOGPROBS_CHUNK)):
            self._row.cache, rows = self._runner.compute_all_logits(self._row.cache, chunk)
            self._row.tokens += chunk
            logprobs += [
                self._compute_logprob(prompt[index], logits) for index, logits in enumerate(rows, len(logprobs))
            ]
            yield None
        yield Step(prompt_logprobs=logprobs)

    def _compute_logprob(self, token: int, logits: Logits) -> Logprob:
        return compute_logprob(token, logits, self._job.logprobs or 0, self._lookup_bytes)

    def _decode_tokens(self) -> BlockingSteps:
        while True:
            if self._scheduler.has_lost_cache(self._row) and self._row.pending_result is None:
                tokens, self._row.tokens = self._row.tokens, []
                yield from self._prefill_chunks(tokens)
            step = self._scheduler.advance_row(self._row)
            yield step
            if step and step.end:
                return

    def _sample_step(self, logits: Logits) -> Step:
        token = self._sampler.sample_token(self._matcher.mask_logits(logits) if self._matcher else logits)
        if self._matcher:
            self._matcher.consume_token(token)
        step = self._detokenizer.decode_token(token)
        if self._job.logprobs is not None:
            step.logprobs = (self._compute_logprob(token, logits),)
        return step

    def _create_snapshot(self, cache: Cache) -> Snapshot[Cache]:
        tokens = tuple(self._row.tokens)
        size, prompt_length = self._runner.get_cache_bytes(cache), min(len(self._job.input.token_ids), len(tokens))
        return Snapshot(cache, size, tokens, prompt_length, self._runner.is_trimmable, self._job.cache_salt)
