"""Schedules llama.cpp slots that share one context, so that they do not overflow it.

When concurrent requests need more tokens than the context has, llama.cpp fails all of them. So a job is admitted only
if its prompt fits (see `kv_budget.py`). If the outputs then fill the context, the last job is preempted. llama.cpp has
no preemption, so we cancel that job's request, wait for capacity, and resend its prompt with the output so far.

llama.cpp cannot resume in the middle of a grammar, so such a job can only restart, which is safe only while the client
has seen none of its output. It therefore emits output only once it is *pinned*, that is, exempt from preemption. A job
is pinned if it fits beside the other pinned jobs even when all of them reach `max_tokens`. Until then it runs with its
output buffered:

    A (grammar)    pinned      streams ......................... ends
    B (grammar)    buffered    runs ....... preempted, waits ... pinned, restarts, streams
    C (text)       streams ...... preempted, waits ............. resumes

llama.cpp runs ahead of our token count, so it can still overflow and fail a pinned job. That job is then replayed with
the same seed, and the output that was already emitted is verified and skipped.
"""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace

from tailrace.engines.gguf.server import LlamaServer
from tailrace.engines.kv_budget import KvBudget, KvReservation
from tailrace.engines.protocol import Job, Step
from tailrace.engines.worker import EmitStep
from tailrace.errors import EngineError

type StreamJob = Callable[[Job, EmitStep], None]

_POLL_SECONDS = 0.02
_OVERFLOW_MESSAGE = "Context size has been exceeded"
_MAX_OVERFLOW_RETRIES = 3
_FLUSH_BATCH_STEPS = 512  # emitted between pauses, so that the client is not mistaken for a slow reader


class SlotScheduler:
    def __init__(self, server: LlamaServer) -> None:
        self._server = server
        self._kv_budget = KvBudget(server.context_length if server.shares_context else None)

    def run_job(self, job: Job, stream_job: StreamJob, emit_step: EmitStep, *, is_resumable: bool) -> None:
        """Call `stream_job` until `job` finishes. Unless it `is_resumable`, it is never sent its own partial output."""
        if not is_resumable and job.sampling.seed is None:
            job = replace(job, sampling=replace(job.sampling, seed=secrets.randbits(31)))
        overflow_count = 0
        with self._kv_budget.reserve_tokens(job.input.length, job.priority, is_preemptible=True) as reservation:
            progress = (_ResumableProgress if is_resumable else _RestartableProgress)(
                job, self._kv_budget, reservation, emit_step
            )
            while self._wait_for_admission(reservation, emit_step):
                try:
                    stream_job(progress.prepare_request(self._server), progress.handle_step)
                except EngineError as error:
                    if (
                        _OVERFLOW_MESSAGE not in str(error)
                        or (overflow_count := overflow_count + 1) > _MAX_OVERFLOW_RETRIES
                    ):
                        raise
                if progress.is_finished:
                    return
                reservation.is_running = False

    def _wait_for_admission(self, reservation: KvReservation, emit_step: EmitStep) -> bool:
        """Block until the job is admitted. Return False if it was cancelled first."""
        while emit_step(None):
            if self._kv_budget.try_admit(reservation):
                return True
            time.sleep(_POLL_SECONDS)
        return False


class _JobProgress:
    """The state of a job across all of its llama.cpp requests."""

    def __init__(self, job: Job, kv_budget: KvBudget, reservation: KvReservation, emit_step: EmitStep) -> None:
        self._job = job
        self._kv_budget = kv_budget
        self._reservation = reservation
        self._emit_step = emit_step
        self._texts: list[str] = []  # of the emitted steps
        self._token_count = 0  # of the output in the context
        self._request_count = 0
        self.is_finished = False

    def _count_tokens(self, step: Step) -> None:
        if self._request_count > 1:
            step.cached_tokens = 0  # the hit is on this job's own tokens
        self._token_count += step.tokens
        # A restarted job keeps its earlier reservation, since it will reach that length again.
        self._reservation.token_count = max(self._reservation.token_count, self._job.input.length + self._token_count)


class _ResumableProgress(_JobProgress):
    def __init__(self, job: Job, kv_budget: KvBudget, reservation: KvReservation, emit_step: EmitStep) -> None:
        super().__init__(job, kv_budget, reservation, emit_step)
        self._ids: list[int] = []  # llama.cpp returns them only on request

    def prepare_request(self, server: LlamaServer) -> Job:
        """Return the job for the next request: the prompt, followed by the output so far."""
        self._request_count += 1
        job = self._job
        if not self._token_count:
            return job
        text = "".join(self._texts)
        ids = self._ids if len(self._ids) == self._token_count else server.encode_apart(["", text])
        return replace(job, input=job.input.append_prefill(text, ids), max_tokens=job.max_tokens - self._token_count)

    def handle_step(self, step: Step | None) -> bool:
        """Record and emit `step`. Return whether the current request should continue."""
        assert step is not None
        self._texts.append(step.text)
        self._ids += step.token_ids
        self._count_tokens(step)
        self.is_finished = not self._emit_step(step) or step.end is not None
        is_token_buffered = step.tokens > 0 and not step.text
        may_end_now = self._token_count >= self._job.max_tokens or is_token_buffered
        return not self.is_finished and (may_end_now or not self._kv_budget.should_preempt(self._reservation))


class _RestartableProgress(_JobProgress):
    def __init__(self, job: Job, kv_budget: KvBudget, reservation: KvReservation, emit_step: EmitStep) -> None:
        super().__init__(job, kv_budget, reservation, emit_step)
        self._buffered_steps: list[Step] = []
        self._texts_to_replay: list[str] = []  # last first

    def prepare_request(self, server: LlamaServer) -> Job:
        """Discard the buffered output, and return the unchanged job."""
        self._request_count += 1
        self._buffered_steps.clear()
        self._texts_to_replay = self._texts[::-1]
        self._token_count = 0
        return self._job

    def handle_step(self, step: Step | None) -> bool:
        """Skip, buffer or emit `step`. Return whether the current request should continue."""
        assert step is not None
        self._count_tokens(step)
        is_pinned = self._kv_budget.try_pin(self._reservation, self._job.input.length + self._job.max_tokens)
        if not self._texts_to_replay:
            self._buffered_steps.append(step)
        elif _has_output(step) and (step.end or step.text != self._texts_to_replay.pop()):
            raise EngineError("llama.cpp overflowed the shared context, and could not reproduce this reply. Retry it")
        if is_pinned or step.end:
            self._flush_steps()
        self.is_finished = not self._emit_step(None) or step.end is not None
        return not self.is_finished and (is_pinned or not self._kv_budget.should_preempt(self._reservation))

    def _flush_steps(self) -> None:
        for count, step in enumerate(self._buffered_steps, 1):
            if _has_output(step):
                self._texts.append(step.text)
            self._emit_step(step)
            if not count % _FLUSH_BATCH_STEPS:
                time.sleep(_POLL_SECONDS)
        self._buffered_steps.clear()


def _has_output(step: Step) -> bool:
    """Return False for a step that only reports prefill progress."""
    return bool(step.tokens or step.text or step.end)
