"""Builds the generation plan before the engine starts. Nearly all request validation errors are raised here."""

import json
from dataclasses import dataclass, replace
from functools import partial

from tailrace.backends.generation_state import PromptMeasurement
from tailrace.backends.raw.output_validator import OutputContract
from tailrace.backends.raw.structured_output import Constraint, build_constraint, get_reasoning_state
from tailrace.backends.request import Request
from tailrace.engines.protocol import Capabilities, Job, is_sampling_extension
from tailrace.engines.sampling_extensions import END_MASKING_EXTENSIONS
from tailrace.errors import PromptTooLongError, RequestError, TemplateError
from tailrace.models.model import Model
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import Notice
from tailrace.parsing.markers import get_canonical_marker
from tailrace.parsing.parser import CallMode, DialectParser, UnknownTools
from tailrace.parsing.tools import Tool, ToolChoice
from tailrace.prompts.cache_boundaries import find_cache_boundaries
from tailrace.prompts.conversation import Conversation
from tailrace.prompts.exact_history import HistoryLookup
from tailrace.prompts.prompt import Prompt
from tailrace.prompts.token_escape import wrap_untrusted
from tailrace.structured_output.spec import get_call_prefill

_HINT_FIELDS = ("priority", "seed")  # ignoring these still gives a valid response to the request


@dataclass(frozen=True, slots=True)
class ParserSettings:
    """The constructor arguments of a `DialectParser`."""

    dialect: Dialect
    tools: tuple[Tool, ...]
    in_reasoning: bool
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    unknown_tools: UnknownTools
    calls: CallMode


@dataclass(frozen=True, slots=True)
class GenerationPlan:
    """The immutable inputs of a generation. One plan can be used for any number of responses."""

    job: Job
    parser_settings: ParserSettings
    prompt_tokens: int  # without the prefill
    notices: list[Notice]
    prefill: str  # the forced start of the response, included in the job's prompt
    has_deferred_grammar: bool  # `job` only generates reasoning; a second job applies the grammar
    contract: OutputContract | None
    prompt: Prompt  # without the prefill
    history_lookup: HistoryLookup | None = None  # set if the response is recorded in `ExactHistory`
    tool_names: tuple[str, ...] = ()  # the candidates for `tool_selection_job`
    tool_selection_job: Job | None = None

    def create_parser(self, *, offsets: bool = False) -> DialectParser:
        """Return a new parser. A malformed tool raises `RequestError`, so call this before the engine starts."""
        settings = self.parser_settings
        try:
            return DialectParser(
                settings.dialect,
                settings.tools,
                in_reasoning=settings.in_reasoning,
                tool_choice=settings.tool_choice,
                parallel_tool_calls=settings.parallel_tool_calls,
                unknown_tools=settings.unknown_tools,
                calls=settings.calls,
                offsets=offsets,
            )
        except ValueError as error:
            raise RequestError(str(error), param="tools") from error


def build_plan(model: Model, request: Request) -> GenerationPlan:
    """Render and tokenize the prompt, and return the plan. Slow on a long history, so run it off the event loop."""
    support_notices = check_support(request, model.capabilities)
    conversation = _apply_template_defaults(model, request.conversation)
    try:
        prompt, history_lookup = _render_prompt(model, request, conversation)
    except PromptTooLongError as error:
        raise _build_overflow_error(error.tokens, model.context_length) from None
    constraint = build_constraint(model, request, prompt)
    if constraint.grammar:
        _reject_end_masking(request, model.capabilities)
    reasoning_constraint = _defer_grammar(model, prompt, constraint)
    constraint = reasoning_constraint or constraint
    prefilled_prompt = _extend_prompt(model, prompt, constraint.prefill, constraint.marked_prefill)
    job = replace(
        build_job(model, request, prefilled_prompt),
        opening=next((message.content for message in conversation.messages if message.role == "user"), ""),
        has_history=any(message.role == "assistant" for message in conversation.messages),
        grammar=constraint.grammar,
        json_schema=constraint.json_schema,
        find_boundaries=partial(
            find_cache_boundaries, model.renderer, conversation, prompt.token_ids, request.cache_salt
        ),
        wants_ids=request.wants_ids or history_lookup is not None,
    )
    notices = [*request.notices, *support_notices, *prompt.notices, *constraint.notices]
    return GenerationPlan(
        job,
        _build_parser_settings(model, request, prompt),
        prompt.length,
        notices,
        constraint.prefill,
        reasoning_constraint is not None,
        constraint.contract if model.checks_replies else None,
        prompt,
        history_lookup,
        constraint.tool_names,
        _build_tool_selection_job(model, job, prompt, constraint) if constraint.tool_names else None,
    )


def build_job(model: Model, request: Request, prompt: Prompt) -> Job:
    """Return a `Job` with the fields that do not depend on how `prompt` was rendered."""
    remaining_tokens = _get_max_output_tokens(prompt.length, model.context_length)
    return Job(
        prompt,
        max_tokens=min(request.max_tokens or remaining_tokens, remaining_tokens),
        has_requested_limit=request.max_tokens is not None,
        sampling=model.sampling.merge_values(
            request.merge_sampling(model.defaults.sampling), model.capabilities.sampling_extensions
        ),
        end_tokens=model.dialect.end_tokens,
        cache_salt=request.cache_salt,
        priority=request.priority,
        lora=_get_lora_name(model, request),
        headers=request.headers,
        wants_ids=request.wants_ids,
        logprobs=request.logprobs,
    )


def apply_choice_seed(model: Model, request: Request, job: Job) -> Job:
    """Return `job`, which was built for the first choice, with the seed of the choice `request`."""
    return replace(
        job, sampling=replace(job.sampling, seed=request.merge_sampling(model.defaults.sampling).get("seed"))
    )


def build_continuation_job(
    model: Model, request: Request, job: Job, sampled_prompt: Prompt, end_tag: str, token_count: int
) -> Job:
    """Return the job that continues `job` after `token_count` reasoning tokens and `end_tag`."""
    prompt = _extend_prompt(model, replace(sampled_prompt, in_reasoning=False), end_tag)
    constraint = build_constraint(model, request, prompt, has_reasoned=True)
    prefilled_prompt = _extend_prompt(model, prompt, constraint.prefill, constraint.marked_prefill)
    remaining_tokens = min(job.max_tokens - token_count, model.context_length - prefilled_prompt.length)
    extensions = dict(job.sampling.extensions)
    if "min_tokens" in extensions:
        extensions["min_tokens"] = max(extensions["min_tokens"] - token_count, 0)
    return replace(
        job,
        input=prefilled_prompt,
        max_tokens=remaining_tokens,
        sampling=replace(job.sampling, extensions=extensions),
        grammar=constraint.grammar,
        json_schema=constraint.json_schema,
    )


def append_tool_name(model: Model, job: Job, name: str) -> Job:
    """Extend the prompt of `job`, which ends before a tool name, with `name` and the markup up to the arguments."""
    prefix_length = len(get_call_prefill(model.dialect, None))
    plain_text, marked_text = (
        get_call_prefill(model.dialect, variant)[prefix_length:] for variant in (name, wrap_untrusted(name))
    )
    extended_prompt = _extend_prompt(model, job.input, plain_text, marked_text)
    return replace(
        job, input=extended_prompt, max_tokens=min(job.max_tokens, model.context_length - extended_prompt.length)
    )


def _build_tool_selection_job(model: Model, job: Job, prompt: Prompt, constraint: Constraint) -> Job:
    """Return the job that selects a tool name. The schema supplies the opening quote, so the prefill omits it."""
    prefilled_prompt = _extend_prompt(model, prompt, constraint.prefill.removesuffix('"'))
    max_name_length = max(len(json.dumps(name)) for name in constraint.tool_names)
    return replace(
        job,
        input=prefilled_prompt,
        max_tokens=min(max_name_length, _get_max_output_tokens(prefilled_prompt.length, model.context_length)),
        json_schema={"type": "string", "enum": list(constraint.tool_names)},
        logprobs=None,
    )


def _defer_grammar(model: Model, prompt: Prompt, constraint: Constraint) -> Constraint | None:
    """Return the constraint for a reasoning-only first job if the engine defers grammars past reasoning, else None."""
    if not (constraint.grammar and model.capabilities.grammar_waits_for_reasoning):
        return None
    state = get_reasoning_state(model, prompt)
    start_tag = get_canonical_marker(model.dialect.reasoning[0].opener) if state == "allowed" else ""
    return None if state == "none" else replace(constraint, grammar="", prefill=start_tag)


def _extend_prompt(model: Model, prompt: Prompt, text: str, marked_text: str = "") -> Prompt:
    if not text:
        return prompt
    return prompt.append_prefill(*model.renderer.render_prefill(marked_text or text))


def measure_prompt(model: Model, request: Request) -> PromptMeasurement:
    """Count the prompt's tokens. The count is an estimate if the prompt is far too long, unless ids are requested."""
    try:
        prompt, _ = _render_prompt(model, request, _apply_template_defaults(model, request.conversation))
    except PromptTooLongError as error:
        if request.wants_ids:
            raise _build_overflow_error(error.tokens, model.context_length) from None
        return PromptMeasurement(error.tokens)
    return PromptMeasurement(prompt.length, prompt=prompt)


def check_support(request: Request, capabilities: Capabilities) -> list[Notice]:
    """Return a notice for each unsupported hint. Raises `RequestError` for any other unsupported field."""
    if request.wants_ids and not capabilities.gives_token_ids:
        raise capabilities.build_unsupported_error("return_token_ids")
    if request.logprobs is not None and not capabilities.gives_logprobs:
        raise capabilities.build_unsupported_error("logprobs")
    scheduling = {"cache_salt": request.cache_salt, "priority": request.priority}
    unsupported_fields = capabilities.find_unsupported_sampling(request.sampling)
    unsupported_fields += [name for name, value in scheduling.items() if value and name in capabilities.unsupported]
    for name in unsupported_fields:
        if name not in _HINT_FIELDS and not (name in request.sampling and is_sampling_extension(name)):
            raise capabilities.build_unsupported_error(name)
    return [
        Notice("not_applied", name, f"The engine does not support {name}, so it had no effect.")
        for name in unsupported_fields
    ]


def _reject_end_masking(request: Request, capabilities: Capabilities) -> None:
    for name in END_MASKING_EXTENSIONS:
        if request.sampling.get(name) and name in capabilities.sampling_extensions:
            message = f"{name}: cannot be combined with a forced call, a strict tool or an output format"
            raise RequestError(message, param=name)


def _get_lora_name(model: Model, request: Request) -> str:
    return request.model if request.model in model.capabilities.loras else ""


def _apply_template_defaults(model: Model, conversation: Conversation) -> Conversation:
    variables = {**model.defaults.template_variables, **conversation.template_variables}
    return replace(conversation, template_variables=variables)


def _render_prompt(model: Model, request: Request, conversation: Conversation) -> tuple[Prompt, HistoryLookup | None]:
    if conversation.tools and not model.dialect.calls:
        raise RequestError(
            f"{model.name} has no known dialect for tool calls: start the server with --dialect or --chat-template",
            param="tools",
        )
    try:
        if model.history is None:
            return model.renderer.render(conversation, model.context_length, request.cache_salt), None
        history_lookup = model.history.render(
            conversation, model.context_length, request.cache_salt, _get_lora_name(model, request)
        )
        return history_lookup.prompt, history_lookup
    except TemplateError as error:
        raise RequestError(str(error), param=error.param) from error


def _get_max_output_tokens(prompt_tokens: int, context_length: int) -> int:
    if not prompt_tokens:
        raise RequestError("these messages render an empty prompt", param="messages")
    if prompt_tokens >= context_length:
        raise _build_overflow_error(prompt_tokens, context_length)
    return context_length - prompt_tokens


def _build_overflow_error(prompt_tokens: int, context_length: int) -> RequestError:
    # Agents match this exact text to trigger history compaction.
    message = f"prompt is too long: {prompt_tokens} tokens > {context_length - 1} maximum"
    return RequestError(message, param="messages", code="context_length_exceeded")


def _build_parser_settings(model: Model, request: Request, prompt: Prompt) -> ParserSettings:
    return ParserSettings(
        model.dialect,
        request.conversation.tools,
        in_reasoning=prompt.in_reasoning,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        unknown_tools=model.defaults.unknown_tools if request.conversation.tools else "content",
        calls=request.calls or model.defaults.calls,
    )
