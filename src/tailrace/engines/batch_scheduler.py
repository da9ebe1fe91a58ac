"""Schedules decode steps: in the library's batch when that is faster, otherwise one job at a time.

Each job prefills its own KV cache, so prefix caching and images are independent of batching. While two or more jobs
decode, their caches move into the library's batch, and one forward pass serves all of them. A job's cache moves back
when it finishes or is the only job left, so a single job has no batching overhead.

Jobs run round-robin on one thread (see `worker.py`). The first job to be scheduled runs the batch for all of them:

    A runs    the batch does a forward pass for A, B and C, and each samples a token. A yields its step
    B runs    B yields its pending step, and so does C
    A runs    the batch does the next forward pass

A sampling error fails only its own job. If the batch itself fails, the caches in it are lost. Each of its jobs then
repeats its prefill and continues unbatched, so that the error recurs only in the job that caused it. After an
out-of-memory error, later batches are limited to half of the failed batch's token count.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

import numpy as np

from tailrace.engines.protocol import Step
from tailrace.engines.sampler import Logits
from tailrace.errors import get_first_line

logger = logging.getLogger(__name__)

TokenSelector = Callable[[Logits], int]  # takes one row's logits and returns its next input token

_LOGIT_TOLERANCE = 0.25  # as a fraction of the logit distance between two different prompts


class Batch[Cache](Protocol):
    """A tensor library's decode batch. Each row is identified by its `select_token` callback."""

    def should_batch(self, lengths: Sequence[int]) -> bool:
        """Return whether batching rows of these `lengths` (tokens, ascending) is worth the time and memory."""

    def add_row(self, select_token: TokenSelector, cache: Cache, token: int) -> None:
        """Add a row, taking ownership of `cache`. `token` is the row's next input."""

    def run_step(self) -> None:
        """Run one forward pass over one token per row, and call each row's `select_token`."""

    def remove_row(self, select_token: TokenSelector) -> Cache:
        """Remove a row and return its cache. Removing the last row frees the batch's memory."""

    def clear(self) -> None:
        """Drop every row, regardless of its state."""


class BatchableModel[Cache](Protocol):
    """The subset of `ModelRunner` that the batch scheduler uses."""

    def prefill_tokens(self, cache: Cache | None, tokens: list[int]) -> Cache:
        """Extend `cache` with text tokens or with the tokens of one image (see `multimodal.py`), and return it."""

    def compute_logits(self, cache: Cache | None, token: int) -> tuple[Cache, Logits]:
        """Run a forward pass over `token`. Return the cache and the logits for the next token."""

    def copy_cache(self, cache: Cache, *, trim_count: int = 0) -> Cache:
        """Return an independent copy of `cache` without its last `trim_count` tokens."""

    def create_batch(self) -> Batch[Cache]:
        """Return an empty batch. May raise any exception if the library cannot batch this model."""


@dataclass(eq=False)
class DecodeRow[Cache]:
    """One job's decode state: the tokens processed so far, and their KV cache."""

    sample_step: Callable[[Logits], Step]
    tokens: list[int] = field(default_factory=list)
    cache: Cache | None = None  # also None while batched, and after a batch failure
    next_token: int | None = None  # the next input, while the job decodes
    pending_result: Step | Exception | None = None  # returned when the job next runs
    is_batching_disabled: bool = False

    def select_token(self, logits: Logits) -> int:
        assert self.next_token is not None
        self.tokens.append(self.next_token)
        try:
            self.pending_result = step = self.sample_step(logits)
            self.next_token = None if step.end else step.token_ids[0]
        except Exception as error:  # belongs to this job, not to the job that runs the batch
            self.pending_result, self.next_token = error, None
        return self.next_token or 0


class BatchScheduler[Cache]:
    def __init__(self, runner: BatchableModel[Cache], batch: Batch[Cache] | None) -> None:
        self._runner = runner
        self._batch = batch
        self._decoding_rows: list[DecodeRow[Cache]] = []
        self._batched_rows: list[DecodeRow[Cache]] = []
        self._max_batch_tokens = inf

    @contextmanager
    def register_row(self, row: DecodeRow[Cache], token: int) -> Iterator[None]:
        """Register `row` as decoding from `token`. Within the block, its cache may be moved into the batch."""
        row.next_token = token
        self._decoding_rows.append(row)
        try:
            yield
        finally:
            self._decoding_rows.remove(row)
            self.unbatch_row(row)

    def advance_row(self, row: DecodeRow[Cache]) -> Step | None:
        """Return the row's next step, or None if it must wait for other rows or has lost its cache."""
        if row.pending_result is None:
            batch_rows = self._select_rows()
            if row not in batch_rows:
                self._run_unbatched(row)
            elif all(batch_row.pending_result is None for batch_row in batch_rows):
                self._run_batched(batch_rows)
        result, row.pending_result = row.pending_result, None
        if isinstance(result, Exception):
            raise result
        return result

    def has_lost_cache(self, row: DecodeRow[Cache]) -> bool:
        return row.cache is None and bool(row.tokens) and row not in self._batched_rows

    def unbatch_row(self, row: DecodeRow[Cache]) -> None:
        """Move the row's cache out of the batch, if it is there."""
        if self._batch and row in self._batched_rows:
            with self._recover_from_failure(self._batch):
                row.cache = self._batch.remove_row(row.select_token)
                self._batched_rows.remove(row)

    def _select_rows(self) -> list[DecodeRow[Cache]]:
        """Return the largest group of rows of similar length that the batch accepts: at least two rows, or none."""
        if self._batch is None:
            return []
        rows = sorted(filter(_is_batchable, self._decoding_rows), key=lambda row: len(row.tokens))
        lengths = [len(row.tokens) for row in rows]
        spans = (
            slice(start, start + size) for size in range(len(rows), 1, -1) for start in range(len(rows) - size + 1)
        )
        spans_within_limit = (span for span in spans if sum(lengths[span]) <= self._max_batch_tokens)
        return next((rows[span] for span in spans_within_limit if self._batch.should_batch(lengths[span])), [])

    def _run_unbatched(self, row: DecodeRow[Cache]) -> None:
        self.unbatch_row(row)
        if not self.has_lost_cache(row):
            assert row.next_token is not None
            row.cache, logits = self._runner.compute_logits(row.cache, row.next_token)
            row.select_token(logits)

    def _run_batched(self, batch_rows: list[DecodeRow[Cache]]) -> None:
        assert self._batch is not None
        with self._recover_from_failure(self._batch):
            for row in [row for row in self._batched_rows if row not in batch_rows]:
                row.cache = self._batch.remove_row(row.select_token)
                self._batched_rows.remove(row)
            for row in batch_rows:
                if row.cache is not None and row.next_token is not None:
                    self._batched_rows.append(row)
                    cache, row.cache = row.cache, None
                    self._batch.add_row(row.select_token, cache, row.next_token)
            self._batch.run_step()

    @contextmanager
    def _recover_from_failure(self, batch: Batch[Cache]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.warning(
                "A batch failed, so its %d requests run unbatched: %s", len(self._batched_rows), get_first_line(error)
            )
            if isinstance(error, MemoryError) or re.search("memory|alloc", str(error)):  # the class varies by device
                self._max_batch_tokens = sum(len(row.tokens) for row in self._batched_rows) / 2
            batch.clear()
            while self._batched_rows:
                self._batched_rows.pop().is_batching_disabled = True


def _is_batchable[Cache](row: DecodeRow[Cache]) -> bool:
    """Return False for a row with an empty cache, or whose next token is an image token (a negative id)."""
    return bool(row.tokens) and row.next_token is not None and row.next_token >= 0 and not row.is_batching_disabled


def create_verified_batch[Cache](runner: BatchableModel[Cache]) -> Batch[Cache] | None:
    """Return the library's batch if its logits match unbatched logits for this model and device, otherwise None."""
    try:
        batch = runner.create_batch()
        _verify_batch(runner, batch)
    except Exception as error:  # the exception type varies by library, architecture and device
        logger.warning("Requests will run unbatched, because this model cannot be batched: %s", get_first_line(error))
        return None
    return batch


def _verify_batch[Cache](runner: BatchableModel[Cache], batch: Batch[Cache]) -> None:
    """Compare batched with unbatched logits, for two rows of different lengths and after removing the shorter."""
    actual: list[Logits] = []

    def create_selector() -> TokenSelector:
        return lambda logits: actual.append(logits) or 0  # type: ignore[func-returns-value]

    long_row, short_row, caches = (
        create_selector(),
        create_selector(),
        [runner.prefill_tokens(None, [11, 12]), runner.prefill_tokens(None, [13])],
    )
    unbatched = [runner.compute_logits(runner.copy_cache(cache), 14) for cache in caches]
    expected = [*(logits for _, logits in unbatched), runner.compute_logits(unbatched[1][0], 15)[1]]
    batch.add_row(long_row, caches[0], 14)
    batch.add_row(short_row, caches[1], 14)
    batch.run_step()
    actual.append(runner.compute_logits(batch.remove_row(short_row), 15)[1])
    batch.remove_row(long_row)
    tolerance = _LOGIT_TOLERANCE * np.linalg.norm(expected[0] - expected[1])
    if not all(
        np.linalg.norm(actual_logits - expected_logits) <= tolerance
        for actual_logits, expected_logits in zip(actual, expected, strict=True)
    ):
        raise ValueError("batched logits differ from unbatched logits")
