"""Plain text completion. No chat template or parser is applied, so all output is content."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from tailrace.backends.generation_state import GenerationState
from tailrace.backends.raw.forced_tokens import create_token_log
from tailrace.backends.raw.plan import apply_choice_seed, build_job, check_support
from tailrace.backends.request import PlainPrompt, Request
from tailrace.backends.stop_checker import StopChecker
from tailrace.backends.usage import Usage
from tailrace.engines.protocol import Job, Step, TokenizingEngine
from tailrace.errors import EngineError, RequestError
from tailrace.models.model import Model
from tailrace.parsing.events import Event, Finish, Notice, Text
from tailrace.prompts.prompt import Prompt
from tailrace.templates.executor import run_cancellable_work

_MAX_CHARACTERS_PER_TOKEN = 128  # on average; a longer prompt is rejected before tokenization


@asynccontextmanager
async def generate_completion(
    model: Model, request: Request, plain_prompt: PlainPrompt
) -> AsyncIterator["CompletionGeneration"]:
    """Start a completion. Entering raises `RequestError` for an unsupported request. Exiting releases the engine."""
    notices = check_support(request, model.capabilities)

    async def prepare_job(choice: Request) -> Job:
        return await run_cancellable_work(_build_completion_job, model, choice, plain_prompt)

    if request.shared_preparation is None:
        job = await prepare_job(request)
    else:
        first_job = await request.shared_preparation.prepare_once(replace(request, sample_index=0), prepare_job)
        job = apply_choice_seed(model, request, first_job)
    state = GenerationState(Usage(job.input.length), create_token_log(model, job, job.input))
    async with AsyncExitStack() as stack:
        if request.max_tokens == 0 and not job.scores_prompt:
            steps = _generate_empty_steps()
        else:
            steps = await stack.enter_async_context(model.engine.generate(job))
        yield CompletionGeneration(request, state, notices, job.input.text if plain_prompt.echo else "", steps)


def _build_completion_job(model: Model, request: Request, plain_prompt: PlainPrompt) -> Job:
    scores_prompt = plain_prompt.echo and request.logprobs is not None
    if scores_prompt and not model.capabilities.scores_prompts:
        message = f"echo: {model.capabilities.name} gives no logprobs for a prompt; send echo or logprobs, not both"
        raise RequestError(message, param="echo")
    prompt = (
        _build_prompt_from_text(model, plain_prompt)
        if isinstance(plain_prompt.content, str)
        else _build_prompt_from_ids(model, plain_prompt.content)
    )
    if not prompt.length:
        raise RequestError("prompt: must not be empty", param="prompt")
    return replace(build_job(model, request, prompt), scores_prompt=scores_prompt)


def _build_prompt_from_text(model: Model, plain_prompt: PlainPrompt) -> Prompt:
    text = str(plain_prompt.content)
    if len(text) > _MAX_CHARACTERS_PER_TOKEN * model.context_length:
        message = f"prompt is too long: {len(text)} characters for a context of {model.context_length} tokens"
        raise RequestError(message, param="prompt", code="context_length_exceeded")
    if isinstance(model.engine, TokenizingEngine):
        return Prompt(text, model.engine.encode(text, add_special_tokens=plain_prompt.add_special_tokens))
    return Prompt(text, model.renderer.encode_reply(text))


def _build_prompt_from_ids(model: Model, ids: list[int]) -> Prompt:
    vocabulary_size = model.capabilities.vocabulary_size
    if vocabulary_size is None or not isinstance(model.engine, TokenizingEngine):
        raise RequestError(f"prompt: {model.capabilities.name} accepts only text, not token ids", param="prompt")
    if (max_id := max(ids, default=0)) >= vocabulary_size:
        raise RequestError(f"prompt: token id {max_id} is outside the range 0 to {vocabulary_size - 1}", param="prompt")
    return Prompt(model.engine.decode(ids) if len(ids) < model.context_length else "", ids)


async def _generate_empty_steps() -> AsyncIterator[Step]:
    yield Step(end="length")


class CompletionGeneration:
    """A `Generation` whose only events are notices, text and the finish."""

    def __init__(
        self, request: Request, state: GenerationState, notices: list[Notice], echo: str, steps: AsyncIterator[Step]
    ) -> None:
        self.state = state
        self.first_token_at: float | None = None  # from `time.monotonic`
        self._request = request
        self._notices = notices
        self._echo = echo
        self._steps = steps

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        yield [*self._request.notices, *self._notices]
        stop_checker = StopChecker(self._request.stop)
        echo: list[Event] = [Text(self._echo)] if self._echo else []
        async for step in self._steps:
            if step.prompt_logprobs and self._request.max_tokens == 0:
                step = replace(step, end="length")
            if step.tokens and self.first_token_at is None:
                self.first_token_at = time.monotonic()
            events: list[Event] = [Text(step.text)] if step.text else []
            if step.end:
                events.append(Finish(step.end))
            self.state.add_step(step, events)
            if events := stop_checker.filter_events(events):
                yield [*echo, *events]  # the echo is delayed until the prompt logprobs have arrived
                echo = []
                if isinstance(events[-1], Finish):
                    return
        raise EngineError("the engine stopped before the reply was finished")
