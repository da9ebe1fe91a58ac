"""Starts an attempt that continues from the tokens of a failed one: the `Resumer` of a raw generation."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace

from tailrace.backends.protocol import Attempt, Observer
from tailrace.backends.raw.job_sequence import JobSequence
from tailrace.backends.raw.plan import GenerationPlan, build_continuation_job
from tailrace.backends.request import Request
from tailrace.errors import RequestError
from tailrace.models.model import Model
from tailrace.parsing.events import Notice, Text
from tailrace.parsing.markers import get_canonical_marker
from tailrace.parsing.parser import DialectParser
from tailrace.parsing.tools import ToolChoice
from tailrace.prompts.prompt import Prompt
from tailrace.templates.executor import run_cancellable_work

type _Attempt = AbstractAsyncContextManager[Attempt]


@dataclass(slots=True)
class RawResumer:
    model: Model
    request: Request
    plan: GenerationPlan
    jobs: JobSequence
    parser: DialectParser
    run_plan: Callable[[Model, Request, GenerationPlan, Observer | None], _Attempt]

    @property
    def max_tokens(self) -> int:
        return self.plan.job.max_tokens

    @property
    def is_greedy(self) -> bool:
        sampling = self.plan.job.sampling
        return sampling.temperature == 0 or sampling.top_k == 1

    async def close_reasoning(self, max_tokens: int | None, observer: Observer | None) -> _Attempt | None:
        plan = await run_cancellable_work(self._plan_answer, max_tokens)
        request = self.request if self.request.thinking_budget is None else replace(self.request, thinking_budget=0)
        return self.run_plan(self.model, request, plan, observer) if plan else None

    async def rewind_call(
        self, name: str, max_tokens: int | None, observer: Observer | None, *, has_later_calls: bool
    ) -> _Attempt | None:
        plan = await run_cancellable_work(self._plan_rewind, name, max_tokens, has_later_calls)
        return self.run_plan(self.model, self.request, plan, observer) if plan else None

    def _plan_answer(self, max_tokens: int | None) -> GenerationPlan | None:
        text, in_reasoning = self.jobs.sampled_text, self.parser.in_reasoning
        if in_reasoning:
            length = len(text)
        elif end_tags := list(self.jobs.end_tags.full_regex.finditer(text)):
            length = end_tags[-1].end()
        else:  # an earlier job closed the reasoning, and this one was empty
            return None
        prompt = self.jobs.build_sampled_prompt(in_reasoning=in_reasoning, length=length)
        closing_text = self.jobs.get_closing_text(prompt, in_reasoning=in_reasoning)
        if self.is_greedy and not in_reasoning and text[length:] == closing_text:  # it would end the turn again
            return None
        prompt = prompt.append_prefill(closing_text, self.model.renderer.encode_reply(closing_text))
        return self._build_plan(self.request, prompt, max_tokens)

    def _plan_rewind(self, name: str, max_tokens: int | None, has_later_calls: bool) -> GenerationPlan | None:
        """Continue from the start of the failed call. The grammar admits only calls to `name`, so the name is kept."""
        if self.model.capabilities.notation is None or (length := self._find_failed_call()) is None:
            return None
        is_parallel = has_later_calls and self.request.parallel_tool_calls
        request = replace(self.request, tool_choice=ToolChoice.from_names(name), parallel_tool_calls=is_parallel)
        try:
            plan = self._build_plan(
                request, self.jobs.build_sampled_prompt(in_reasoning=False, length=length), max_tokens
            )
        except RequestError:  # the schema has no grammar
            return None
        return plan if plan and plan.job.grammar else None

    def _find_failed_call(self) -> int | None:
        """Return the offset in the current job's text at which the markup of the first invalid call starts."""
        earlier_text = self.jobs.job.input.text[len(self.plan.prompt.text) :]
        text, parser = earlier_text + self.jobs.sampled_text, self.plan.create_parser(offsets=True)
        call_start = None
        for event in (*parser.feed(text), *parser.finish()):
            if call_start is None and isinstance(event, Notice) and event.kind == "invalid_call":
                call_start = parser.stretch_of(event).start
            elif call_start is not None and isinstance(event, Text):  # the call, with its start tag
                # The event may start with whitespace from before an earlier call, which is another stretch.
                stretch_start = max(stretch.start for stretch in parser.stretches if stretch.start <= call_start)
                call_text = text[max(stretch_start, parser.stretch_of(event).start) :].lstrip()
                call_text = call_text.removeprefix(get_canonical_marker(self.model.dialect.message_start))
                offset = len(text) - len(call_text) - len(earlier_text)
                return offset if offset >= 0 else None
        return None

    def _build_plan(self, request: Request, prompt: Prompt, max_tokens: int | None) -> GenerationPlan | None:
        """Return the plan of an attempt whose parser starts in content, after `prompt`."""
        model = self.model
        job = replace(self.jobs.job, max_tokens=max_tokens or model.context_length)
        job = build_continuation_job(model, request, job, prompt, "", 0)
        plan = replace(
            self.plan,
            job=job,
            parser_settings=replace(self.plan.parser_settings, in_reasoning=False),
            prefill=job.input.text[len(prompt.text) :],
            has_deferred_grammar=False,
            prompt=prompt,
            history_lookup=None,
            tool_selection_job=None,
        )
        return plan if job.max_tokens > 0 else None
