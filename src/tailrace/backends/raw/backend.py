"""The generation pipeline from a conversation to events, shared by all APIs, streaming and non-streaming."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from tailrace.backends.deadline import BackgroundTask, Deadline
from tailrace.backends.generation_state import GenerationState, PromptMeasurement
from tailrace.backends.protocol import DELTA_TYPES, Attempt, Generation, Observer, Resumer
from tailrace.backends.raw.completion import generate_completion
from tailrace.backends.raw.forced_tokens import create_token_log
from tailrace.backends.raw.history_recorder import HistoryRecorder
from tailrace.backends.raw.job_sequence import JobSequence
from tailrace.backends.raw.output_validator import OutputValidator
from tailrace.backends.raw.plan import GenerationPlan, apply_choice_seed, build_plan, measure_prompt
from tailrace.backends.raw.reasoning_controller import ReasoningController
from tailrace.backends.raw.resumer import RawResumer
from tailrace.backends.raw.tool_selection import generate_with_tool_selection
from tailrace.backends.recovery.generation import generate_with_recovery
from tailrace.backends.request import Request
from tailrace.backends.stop_checker import StopChecker
from tailrace.backends.token_log import TokenLog
from tailrace.backends.usage import Usage
from tailrace.engines.pass_through import HasPassThrough, PassThrough
from tailrace.engines.protocol import RemoteEngine, Step
from tailrace.errors import EngineError, EngineStalledError
from tailrace.models.model import Model
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallEnd, Event, Finish, Notice
from tailrace.parsing.parser import CallMode, DialectParser, UnknownTools
from tailrace.templates.executor import run_cancellable_work, run_short_work

logger = logging.getLogger(__name__)

_SHORT_PROMPT_MESSAGES, _SHORT_PROMPT_CHARS = 4, 2000


@dataclass(frozen=True, slots=True)
class RawBackend:
    model: Model

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def adapters(self) -> Sequence[str]:
        return self.model.capabilities.loras

    @property
    def dialect(self) -> Dialect:
        return self.model.dialect

    @property
    def context_length(self) -> int:
        return self.model.context_length

    @property
    def device(self) -> str:
        return self.model.capabilities.device

    @property
    def is_reasoning_model(self) -> bool:
        return self.model.renderer.is_reasoning_model

    @property
    def accepts_images(self) -> bool:
        return self.model.images is not None

    @property
    def calls(self) -> CallMode:
        return self.model.defaults.calls

    @property
    def unknown_tools(self) -> UnknownTools:
        return self.model.defaults.unknown_tools

    @property
    def pass_through(self) -> PassThrough | None:
        engine = self.model.engine
        return engine.pass_through if isinstance(engine, HasPassThrough) else None

    @property
    def accepts_chat_body(self) -> bool:
        return False

    def accepts_model_name(self, name: str) -> bool:
        return name in self.adapters

    def generate(self, request: Request, observer: Observer | None = None) -> AbstractAsyncContextManager[Generation]:
        request = _apply_default_limits(self.model, request)
        if request.plain_prompt:
            return generate_completion(self.model, request, request.plain_prompt)
        return generate_with_recovery(
            partial(generate, self.model), request, observer, self.model.defaults, self.dialect
        )

    async def count_tokens(self, request: Request) -> PromptMeasurement:
        return await count_prompt_tokens(self.model, request)

    async def is_ready(self) -> bool:
        engine = self.model.engine
        return await engine.is_ready() if isinstance(engine, RemoteEngine) else True

    async def aclose(self) -> None:
        await self.model.engine.aclose()


def _apply_default_limits(model: Model, request: Request) -> Request:
    """Apply `--max-tokens` and `--thinking-budget`, where the request has no value of its own."""
    defaults = model.defaults
    if request.max_tokens is None and defaults.max_tokens is not None:
        request = replace(request, max_tokens=defaults.max_tokens)
    if request.thinking_budget is None and defaults.thinking_budget is not None and model.dialect.reasoning:
        request = replace(request, thinking_budget=defaults.thinking_budget)
    return request


async def count_prompt_tokens(model: Model, request: Request) -> PromptMeasurement:
    """Return the prompt's token count without generating, even if it exceeds the context length."""
    run_work = run_short_work if _has_short_prompt(model, request) else run_cancellable_work
    return await run_work(measure_prompt, model, await _load_images(model, request))


@asynccontextmanager
async def generate(model: Model, request: Request, observer: Observer | None = None) -> AsyncIterator[Attempt]:
    """Start one attempt. Entering raises `RequestError` for an unsupported request. Exiting releases the engine."""
    request, plan, parser, log = await _prepare_choice(model, request)
    async with _run_plan(model, request, plan, observer, parser, log) as generation:
        yield generation


@asynccontextmanager
async def _run_plan(
    model: Model,
    request: Request,
    plan: GenerationPlan,
    observer: Observer | None,
    parser: DialectParser | None = None,
    log: TokenLog | None = None,
) -> AsyncIterator[Attempt]:
    parser, jobs = parser or plan.create_parser(), JobSequence(model, plan)
    if observer:
        observer.on_prompt(plan.job.input.text, in_reasoning=plan.parser_settings.in_reasoning)
    async with AsyncExitStack() as stack:
        job_stack = await stack.enter_async_context(AsyncExitStack())
        has_controller, job = request.thinking_budget is not None or plan.has_deferred_grammar, plan.job
        if request.step_batching and not (has_controller or request.stop):  # either may end the job at any token
            job = replace(job, step_batching=request.step_batching)
        first_job = (
            generate_with_tool_selection(model, plan, plan.tool_selection_job)
            if plan.tool_selection_job
            else model.engine.generate(job)
        )
        steps = await job_stack.enter_async_context(first_job)
        controller = None
        if has_controller:
            controller = ReasoningController(model, request, plan, parser, jobs)
            steps = await stack.enter_async_context(aclosing(controller.generate_steps(steps, job_stack)))
        if observer:
            steps = await stack.enter_async_context(aclosing(_observe_steps(observer, plan.prefill, steps)))
        if model.history and plan.history_lookup:
            recorder = HistoryRecorder(model.history, plan.history_lookup, parser)
            steps = await stack.enter_async_context(aclosing(_observe_steps(recorder, plan.prefill, steps)))
        generation = RawGeneration(plan, parser, steps, StopChecker(request.stop), controller, log, jobs)
        generation.resumer = RawResumer(model, request, plan, jobs, parser, _run_plan)
        generation.state.metadata.sampling = (
            model.capabilities.default_sampling.get_reported_values() | plan.job.sampling.get_reported_values()
        )
        generation.yields_every_step = request.yields_every_step
        async with _enforce_stall_timeout(generation, model.stall_seconds):
            yield recorder.attach_generation(generation) if plan.history_lookup else generation


async def _prepare_choice(
    model: Model, request: Request
) -> tuple[Request, GenerationPlan, DialectParser, TokenLog | None]:
    """Load the images and prepare the generation. All choices of a request share one plan, apart from its seed."""
    if request.shared_preparation is None:
        request = await _load_images(model, request)
        is_short = _has_short_prompt(model, request) and not request.needs_token_log  # a log may query the engine
        run_work = run_short_work if is_short else run_cancellable_work
        return request, *await run_work(_prepare_generation, model, request)
    first_choice, plan, *_ = await request.shared_preparation.prepare_once(
        replace(request, sample_index=0, shared_preparation=None), partial(_prepare_choice, model)
    )
    request = replace(first_choice, sample_index=request.sample_index)
    plan = replace(
        plan,
        job=apply_choice_seed(model, request, plan.job),
        tool_selection_job=plan.tool_selection_job and apply_choice_seed(model, request, plan.tool_selection_job),
    )
    return request, *await run_cancellable_work(_prepare_generation, model, request, plan)


async def _load_images(model: Model, request: Request) -> Request:
    if model.images is None:
        return request
    conversation, notices = await model.images.load_images(request.conversation, request.cache_salt)
    return replace(request, conversation=conversation, notices=(*request.notices, *notices))


def _has_short_prompt(model: Model, request: Request) -> bool:
    """Return whether `request` needs only a short rendering: no grammar, image or request to the engine's tokenizer."""
    conversation = request.conversation
    messages = conversation.messages
    return (
        model.renderer.escaper.is_local
        and not (conversation.tools or conversation.template_variables or model.history)
        and not request.has_answer_format
        and len(messages) <= _SHORT_PROMPT_MESSAGES
        and not any(message.images or message.calls for message in messages)
        and sum(len(message.content) + len(message.reasoning) for message in messages) <= _SHORT_PROMPT_CHARS
    )


def _prepare_generation(
    model: Model, request: Request, plan: GenerationPlan | None = None
) -> tuple[GenerationPlan, DialectParser, TokenLog | None]:
    """Build the plan, parser and token log. This is slow, so it runs as one call off the event loop."""
    plan = plan or build_plan(model, request)
    return plan, plan.create_parser(), create_token_log(model, plan.job, plan.prompt)


async def _observe_steps(observer: Observer, prefill: str, steps: AsyncIterator[Step]) -> AsyncGenerator[Step, None]:
    observer.on_output(prefill, None)
    async for step in steps:
        observer.on_output(step.text, step.end)
        yield step


@asynccontextmanager
async def _enforce_stall_timeout(generation: "RawGeneration", seconds: float) -> AsyncIterator[None]:
    """Raise `EngineStalledError` after `seconds` idle. Uses one watchdog: a per-token timer costs more than parsing."""

    async def run_watchdog(stall_deadline: Deadline) -> None:
        while (remaining_seconds := seconds - generation.idle_seconds) > 0:
            await asyncio.sleep(remaining_seconds)
        stall_deadline.reschedule(0)

    stall_error = EngineStalledError(f"the engine sent nothing for {seconds:g} seconds")
    async with Deadline(None, stall_error) as stall_deadline:
        with BackgroundTask(run_watchdog, stall_deadline):
            yield


class RawGeneration:
    """Yields the request's notices immediately, then the events of each engine step that has any.

    The stream ends with a `Finish` or raises, so an engine failure never looks like a finished response.
    """

    def __init__(
        self,
        plan: GenerationPlan,
        parser: DialectParser,
        steps: AsyncIterator[Step],
        stop_checker: StopChecker,
        controller: ReasoningController | None,
        log: TokenLog | None,
        jobs: JobSequence,
    ) -> None:
        self.state = GenerationState(Usage(plan.prompt_tokens), log)
        self.first_token_at: float | None = None  # from `time.monotonic`
        self.yields_every_step = False
        self.resumer: Resumer | None = None
        self._plan = plan
        self._parser = parser
        self._steps = steps
        self._stop_checker = stop_checker
        self._controller = controller
        self._sampled_steps = None if controller else jobs.steps  # a controller records them itself
        self._waiting_since: float | None = None

    @property
    def idle_seconds(self) -> float:
        """The time spent waiting for the next step. Queueing and prefill are unbounded, so they are excluded."""
        is_queued = not self.state.usage.completion_tokens or (
            self._controller is not None and self._controller.is_between_jobs
        )
        if self._waiting_since is None or is_queued:
            return 0
        return time.monotonic() - self._waiting_since

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        yield list(self._plan.notices)
        parser, feed = self._parser, self._stop_checker.wrap_parser_feed(self._parser)
        validator = OutputValidator(self._plan.contract) if self._plan.contract else None
        prefill_events = parser.feed(self._plan.prefill)  # sent with the first step, so nothing precedes a failure
        state, sampled_steps, can_bypass = self.state, self._sampled_steps, not (validator or self._stop_checker.stops)
        async for step in self._steps:
            self._waiting_since = None  # time blocked on a slow client is not an engine stall
            if sampled_steps is not None:
                sampled_steps.append(step)
            if self.first_token_at is None and (step.tokens or step.text):
                self.first_token_at = time.monotonic()
            events = feed(step.text)
            if prefill_events:
                events, prefill_events = prefill_events + events, []
            if step.end:
                self.state.metadata.timings = step.timings
                events = [*events, *parser.finish(step.end)]
            state.add_step(step, events)
            if can_bypass and len(events) == 1 and type(events[0]) in DELTA_TYPES:  # nearly every token
                yield events
            elif events := self._stop_checker.filter_events(events):
                self.state.metadata.stop_string = self._stop_checker.matched_stop
                _log_incomplete_calls(events)
                if validator:
                    await validator.validate_events(events, self._stop_checker.matched_stop)
                yield events
                if isinstance(events[-1], Finish):
                    return
            elif self.yields_every_step:
                yield []
            self._waiting_since = time.monotonic()
        raise EngineError("the engine stopped before the reply was finished")


def _log_incomplete_calls(events: list[Event]) -> None:
    for event in events:
        if isinstance(event, CallEnd) and event.status != "complete":
            logger.warning("tool call %d of a reply is %s", event.index, event.status)
        elif isinstance(event, Notice) and event.kind == "cut_call" and event.raw:  # otherwise it has a `CallEnd`
            logger.warning("a tool call was truncated and not sent")
