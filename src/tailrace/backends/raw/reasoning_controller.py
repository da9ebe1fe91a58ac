"""Continues a `JobSequence` at the end of reasoning, to enforce a thinking budget or to apply a deferred grammar.

A model may reopen its reasoning after the forced end tag. The budget is still exhausted, so it is closed immediately.

If the response's tokens are logged, the log must equal the next job's input, so discarded tokens are never logged. They
are a premature end-of-turn token, or a token that extends past the end tag, which is replaced by the rest of the tag.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace

from tailrace.backends.raw.forced_tokens import build_forced_step
from tailrace.backends.raw.job_sequence import JobSequence
from tailrace.backends.raw.plan import GenerationPlan, build_continuation_job
from tailrace.backends.request import Request
from tailrace.backends.token_log import ForcedStep
from tailrace.engines.protocol import Step
from tailrace.models.model import Model
from tailrace.parsing.parser import DialectParser
from tailrace.prompts.prompt import Prompt
from tailrace.templates.executor import run_cancellable_work

_MAX_JOBS = 4  # a model that is still reasoning after this many jobs will not answer
_GRACE_TOKENS = 16  # allowed beyond the budget, to complete an end tag or a multi-byte character
_TAIL_LENGTH = 256  # in characters; longer than any end tag


class ReasoningController:
    """Produces one response's steps. The caller must feed each step to the parser before requesting the next."""

    def __init__(
        self, model: Model, request: Request, plan: GenerationPlan, parser: DialectParser, jobs: JobSequence
    ) -> None:
        self.is_between_jobs = False  # the next job's time in the engine's queue is unbounded
        self._model = model
        self._request = request
        self._parser = parser
        self._jobs = jobs
        self._is_grammar_pending = plan.has_deferred_grammar
        self._token_count = 0  # across all jobs
        self._reset_job_state()

    def _reset_job_state(self) -> None:
        self._tail = ""
        self._has_stopped = self._has_partial_character = False

    async def generate_steps(self, steps: AsyncIterator[Step], job_stack: AsyncExitStack) -> AsyncGenerator[Step, None]:
        """Yield the steps of all jobs. `job_stack` owns the job that produces `steps`, and each later job."""
        for job_count in range(1, _MAX_JOBS + 1):
            while not self._should_stop_job():
                if (step := await anext(steps, None)) is None:
                    return
                self.is_between_jobs &= not step.tokens
                if job_count > 1:
                    step = replace(step, cached_tokens=0)  # this job's prompt is not the client's
                if not self._is_grammar_pending:
                    self._record_step(step)
                    yield step
                    continue
                async for fragment in self._truncate_at_end_tag(step):
                    self._record_step(fragment)
                    yield fragment
            await job_stack.aclose()
            self.is_between_jobs = True
            inserted_step = await run_cancellable_work(self._prepare_next_job)
            if self._jobs.job.max_tokens < 1 or job_count == _MAX_JOBS:
                inserted_step.end = "length"
            yield inserted_step
            steps = await job_stack.enter_async_context(self._model.engine.generate(self._jobs.job))

    async def _truncate_at_end_tag(self, step: Step) -> AsyncIterator[Step]:
        """Yield `step` while a grammar is pending, discarding text after the end tag and any end of turn.

        The text is split at end tags, so the parser can report where reasoning ends. The last fragment has the tokens.
        """
        if step.end == "stop":
            self._has_stopped = True
            step = ForcedStep(step.text, step.tokens, None, step.cached_tokens)
            if not self._jobs.job.by_token:
                self._jobs.has_token_ids = False  # the step may have contained other tokens
        ends = [
            match.end() - len(self._tail) for match in self._jobs.end_tags.full_regex.finditer(self._tail + step.text)
        ]
        start = 0
        for end in (end for end in ends if 0 < end < len(step.text)):
            yield Step(step.text[start:end])
            if not self._parser.in_reasoning:  # otherwise the end tag was literal text
                yield await run_cancellable_work(self._retokenize_step, step, step.text[:end])
                return
            start = end
        yield replace(step, text=step.text[start:])

    def _retokenize_step(self, step: Step, kept_text: str) -> Step:
        """Return forced tokens for `kept_text`, to replace those of a `step` that extended past it."""
        if not self._jobs.job.by_token:
            self._jobs.has_token_ids = False
        tokenized = Prompt(kept_text, self._model.renderer.encode_reply(kept_text))
        forced = build_forced_step(self._model, self._jobs.job, Prompt(""), tokenized)
        return replace(forced, text="", tokens=step.tokens, cached_tokens=step.cached_tokens)

    def _record_step(self, step: Step) -> None:
        self._jobs.steps.append(step)
        self._tail = (self._tail + step.text)[-_TAIL_LENGTH:]
        self._token_count += step.tokens
        self._has_partial_character = step.tokens > 0 and not step.text

    def _should_stop_job(self) -> bool:
        """Return whether the current job must stop at this step."""
        budget = self._request.thinking_budget
        if self._has_stopped or not self._parser.in_reasoning:
            return self._is_grammar_pending
        if budget is None or self._token_count < budget:
            return False
        has_partial_end_tag = self._jobs.end_tags.partial_regex.search(self._tail) is not None
        return not (self._has_partial_character or has_partial_end_tag) or self._token_count >= budget + _GRACE_TOKENS

    def _prepare_next_job(self) -> Step:
        """Build the next job, and return the forced step between the two jobs."""
        model, jobs, in_reasoning = self._model, self._jobs, self._parser.in_reasoning
        prompt = jobs.build_sampled_prompt(in_reasoning=in_reasoning)
        end_tag = jobs.get_closing_text(prompt, in_reasoning=in_reasoning)
        jobs.advance_job(build_continuation_job(model, self._request, jobs.job, prompt, end_tag, jobs.token_count))
        self._is_grammar_pending = False
        self._reset_job_state()
        return build_forced_step(model, jobs.job, prompt, jobs.job.input)
