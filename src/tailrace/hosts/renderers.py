"""Adapts `Renderer` to the `renderers` package, which loads it as `tailrace.hosts.renderers.TailraceRenderer`."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby, takewhile
from typing import Any, Literal

from renderers import (
    BaseRendererConfig,
    ParsedResponse,
    ParsedToolCall,
    RenderedTokens,
    ToolCallParseStatus,
)
from renderers.base import extract_message_tool_names

from tailrace.engines.detokenizer import TokenBytesTable
from tailrace.errors import SetupError
from tailrace.hosts.token_attribution import attribute_contents, attribute_turns, mark_contents
from tailrace.parsing.events import Notice, Reasoning
from tailrace.parsing.reply import Call
from tailrace.prompts.history_notices import reject_repairs
from tailrace.training.renderer import Renderer
from tailrace.training.results import Sample, TokenReply

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None

_PARSE_STATUS_BY_CALL_STATUS = {
    "complete": ToolCallParseStatus.OK,
    "cut": ToolCallParseStatus.UNCLOSED_BLOCK,
    "invalid": ToolCallParseStatus.INVALID_JSON,
}
# A call that the parser left as text is reported as a failed attempt, for use by reward functions.
_PARSE_STATUS_BY_NOTICE_KIND = {
    "unknown_tool": ToolCallParseStatus.UNKNOWN_TOOL,
    "not_a_call": ToolCallParseStatus.MALFORMED_STRUCTURE,
}


class TailraceRendererConfig(BaseRendererConfig):  # type: ignore[misc]
    name: Literal["tailrace"] = "tailrace"
    dialect: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    repair: bool = False  # `renderers` cannot report notices, so history repairs are opt-in

    # `create_renderer(chat_template_kwargs=...)` accepts only declared fields. None keeps the template's default.
    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: str | float | None = None
    clear_thinking: bool | None = None
    drop_thinking: bool | None = None
    preserve_thinking: bool | None = None
    truncate_history_thinking: bool | None = None

    _internal_fields = frozenset({"dialect", "chat_template_kwargs", "repair"})
    _template_fields = frozenset(
        {
            "enable_thinking",
            "thinking",
            "reasoning_effort",
            "clear_thinking",
            "drop_thinking",
            "preserve_thinking",
            "truncate_history_thinking",
        }
    )


class _ExtendedRenderer(Renderer):
    """Adds the operations that `renderers` needs and that the public `Renderer` does not offer."""

    @cached_property
    def get_token_bytes(self) -> Callable[[int], bytes]:
        return cache(TokenBytesTable(self._tokenizer).lookup_bytes)

    def parse_without_tools(self, token_ids: list[int], prompt_ids: list[int] | None) -> TokenReply:
        """Parse a completion, accepting a call to any tool name."""

        def parse_offering(*names: str) -> TokenReply:
            tools = [{"type": "function", "function": {"name": name}} for name in names]
            return self.parse(token_ids, tools, prompt=prompt_ids, unknown_tools="call")

        # `unknown_tools` needs at least one offered tool, and does not apply to calls that are bare JSON.
        reply = parse_offering("tailrace_placeholder")
        unknown_names = {notice.raw for notice in reply.notices if notice.kind == "unknown_tool"}
        return parse_offering(*unknown_names) if unknown_names else reply

    def render_without_generation_prompt(self, messages: Messages, tools: Tools) -> tuple[list[int], list[Notice]]:
        """Return the token ids of `messages` without the next turn's header, and the notices."""
        conversation, notices = self._parse_request(messages, tools, None, None)
        draft = self._renderer.render_escaped(conversation, add_generation_prompt=False)
        return self._renderer.escaper.encode(draft.text), notices + draft.notices

    def remove_generation_prompt(self, token_ids: list[int], messages: Messages, tools: Tools) -> list[int]:
        """Return `token_ids`, a sample of `messages`, without the next turn's header."""
        prompt_ids = self.render(messages, tools).token_ids
        pairs = zip(prompt_ids, self.render_without_generation_prompt(messages, tools)[0], strict=False)
        header = prompt_ids[sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) :]
        return token_ids[: -len(header)] if header and token_ids[-len(header) :] == header else token_ids


class TailraceRenderer:
    """Implements `renderers.Renderer`. Tokens that the template adds, such as role headers, have message index -1."""

    config_class = TailraceRendererConfig
    is_prefix_stable = False  # the template may rewrite earlier turns in a prompt

    def __init__(self, tokenizer: Any, config: TailraceRendererConfig | None = None) -> None:
        self.config = config = config or TailraceRendererConfig()
        self._tokenizer = tokenizer
        template = getattr(tokenizer, "chat_template", None)
        variables = config.model_dump(include=config.template_field_names(), exclude_none=True)
        self._renderer = _ExtendedRenderer.load(
            tokenizer.name_or_path,
            chat_template=template if isinstance(template, str) else None,
            dialect=config.dialect,
            chat_template_kwargs=(config.chat_template_kwargs or {}) | variables,
        )
        probe = self._renderer.render([{"role": "user", "content": "Is it high tide?"}])
        if tokenizer.encode(probe.text, add_special_tokens=False) != probe.token_ids:
            raise SetupError(f"the tokenizer differs from the files in {tokenizer.name_or_path}: save and reload it")

    def render(self, messages: Messages, *, tools: Tools = None, add_generation_prompt: bool = False) -> RenderedTokens:
        """Return a prompt if `add_generation_prompt`, else a sample (see `Renderer.sample`), with message indices."""

        def render_marked(marked_messages: Messages) -> list[int]:
            return self.render_ids(marked_messages, tools=tools, add_generation_prompt=add_generation_prompt)

        token_ids, sample = self._render_tokens(messages, tools, add_generation_prompt)
        content_indices = self._attribute_contents(token_ids, messages, render_marked)
        indices = content_indices or [-1] * len(token_ids)
        if sample:
            for message_index, span in _get_turn_spans(messages, sample).items():
                indices[span] = [message_index] * (span.stop - span.start)
        elif content_indices and _has_assistant_turn(messages):
            with suppress(ValueError):  # a template that cannot make a sample can still make a prompt
                sample = self._renderer.sample(messages, tools, repair=True)
                turns = {index: sample.token_ids[span] for index, span in _get_turn_spans(messages, sample).items()}
                attribute_turns(token_ids, indices, turns)
        return _build_rendered_tokens(token_ids, indices, messages, has_content_mask=content_indices is not None)

    def render_ids(self, messages: Messages, *, tools: Tools = None, add_generation_prompt: bool = False) -> list[int]:
        return self._render_tokens(messages, tools, add_generation_prompt)[0]

    def parse_response(
        self, token_ids: list[int], *, tools: Tools = None, prompt_ids: list[int] | None = None
    ) -> ParsedResponse:
        """Parse a completion. If `tools` is None, a call to any tool name is valid."""
        if tools is None:
            reply = self._renderer.parse_without_tools(token_ids, prompt_ids)
        else:
            reply = self._renderer.parse(token_ids, tools, prompt=prompt_ids)
        calls = [
            ParsedToolCall(
                self._tokenizer.decode(token_ids[span]),
                part.name,
                json.loads(part.arguments) if part.status == "complete" else part.arguments,
                (span.start, span.stop),
                _PARSE_STATUS_BY_CALL_STATUS[part.status],
                part.id,
            )
            for part, span in zip(reply.parts, reply.spans, strict=True)
            if isinstance(part, Call)
        ]
        calls += [
            ParsedToolCall(notice.raw, status=_PARSE_STATUS_BY_NOTICE_KIND[notice.kind])
            for notice in reply.notices
            if notice.kind in _PARSE_STATUS_BY_NOTICE_KIND
        ]
        is_truncated_in_reasoning = reply.finish_reason == "length" and isinstance(
            next(reversed(reply.parts), None), Reasoning
        )
        is_reasoning_open = is_truncated_in_reasoning or any(
            notice.kind == "unclosed_reasoning" for notice in reply.notices
        )
        return ParsedResponse(reply.content, reply.reasoning or None, calls, reasoning_complete=not is_reasoning_open)

    def get_stop_token_ids(self) -> list[int]:
        return list(self._renderer.stop_token_ids)

    def bridge_to_next_turn(
        self,
        previous_prompt_ids: list[int],
        previous_completion_ids: list[int],
        new_messages: Messages,
        *,
        tools: Tools = None,
    ) -> RenderedTokens | None:
        """Return the next prompt, or None to request a full render, which raises if the messages are invalid."""
        roles = [message["role"] for message in new_messages]
        if "assistant" in roles or self.config.thinking_retention == "template":
            return None
        previous_ids = [*previous_prompt_ids, *previous_completion_ids]
        try:
            prompt = self._renderer.extend(previous_ids, new_messages, tools)
        except ValueError:
            return None
        self._reject_repairs(prompt.notices)
        is_history_kept = any(notice.kind == "history_kept" for notice in prompt.notices)
        if is_history_kept and "user" in roles and self.config.thinking_retention != "all":
            return None

        def render_marked(marked_messages: Messages) -> list[int]:
            return self._renderer.extend(previous_ids, marked_messages, tools).token_ids[len(previous_ids) :]

        added_ids = prompt.token_ids[len(previous_ids) :]
        content_indices = self._attribute_contents(added_ids, new_messages, render_marked)
        indices = [-1] * len(previous_ids) + (content_indices or [-1] * len(added_ids))
        has_content_mask = content_indices is not None
        return _build_rendered_tokens(prompt.token_ids, indices, new_messages, has_content_mask=has_content_mask)

    def _render_tokens(
        self, messages: Messages, tools: Tools, add_generation_prompt: bool
    ) -> tuple[list[int], Sample | None]:
        """Return the token ids, and the sample if they come from one."""
        if add_generation_prompt:
            prompt = self._renderer.render(messages, tools)
            self._reject_repairs(prompt.notices)
            return prompt.token_ids, None
        if not _has_assistant_turn(messages):
            token_ids, notices = self._renderer.render_without_generation_prompt(messages, tools)
            self._reject_repairs(notices)
            return token_ids, None
        sample = self._renderer.sample(messages, tools, repair=self.config.repair)
        if messages[-1]["role"] == "assistant":
            return sample.token_ids, sample
        return self._renderer.remove_generation_prompt(sample.token_ids, messages, tools), sample

    def _attribute_contents(
        self, token_ids: list[int], messages: Messages, render_marked: Callable[[Messages], list[int]]
    ) -> list[int] | None:
        """Return each token's message index, for roles other than the assistant. Warn and return None on failure."""
        get_bytes = self._renderer.get_token_bytes
        with suppress(ValueError):  # the template may reject the marked content
            marked_prompt = b"".join(map(get_bytes, render_marked(mark_contents(messages))))
            if (indices := attribute_contents(list(map(get_bytes, token_ids)), marked_prompt)) is not None:
                return indices
        logger.warning("the chat template transforms message content, so is_content is empty for this conversation")
        return None

    def _reject_repairs(self, notices: Sequence[Notice]) -> None:
        if not self.config.repair:
            reject_repairs(notices)


def _has_assistant_turn(messages: Messages) -> bool:
    return any(message["role"] == "assistant" for message in messages)


def _get_turn_spans(messages: Messages, sample: Sample) -> dict[int, slice]:
    """Map the index of the first message of each assistant turn to the turn's slice of `sample.token_ids`."""
    runs = groupby(range(len(messages)), lambda index: messages[index]["role"])
    turn_starts = [next(run) for role, run in runs if role == "assistant"]
    if len(turn_starts) != len(sample.spans):
        raise ValueError("a history repair split an assistant turn, so its tokens cannot be attributed to one message")
    return dict(zip(turn_starts, sample.spans, strict=True))


def _build_rendered_tokens(
    token_ids: list[int], indices: list[int], messages: Messages, *, has_content_mask: bool
) -> RenderedTokens:
    roles = [message["role"] for message in messages]
    return RenderedTokens(
        token_ids,
        indices,
        sampled_mask=[index >= 0 and roles[index] == "assistant" for index in indices],
        is_content=[index >= 0 for index in indices] if has_content_mask else [],
        message_roles=roles,
        message_tool_names=extract_message_tool_names(messages),
    )
