"""Tokenizes a complete conversation as one sequence, with a loss mask for the tokens that the model generates.

The invariant is that each assistant turn appears as it would have been sampled, after exactly the prompt that the model
would have received. So a sample is built like a rollout, and old reasoning is kept even where the template drops it:

    first prompt | turn | bridge | turn | bridge | turn
    false          true   false    true   false    true

A turn is extracted from the template's rendering of it as a final turn, which may not start with the prompt. If a
prompt ends with `<think>` and a history renders no reasoning, the turn is the reasoning, its end tag, and the rest.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from tailrace.errors import TemplateError
from tailrace.parsing.events import Notice
from tailrace.parsing.markers import get_canonical_marker
from tailrace.prompts.conversation import Conversation, Message
from tailrace.prompts.end_of_turn import TurnEnd
from tailrace.prompts.history_adapter import split_parallel_calls
from tailrace.prompts.history_notices import HistoryChanges, build_history_notices, deduplicate_notices
from tailrace.prompts.history_repair import get_reasoning_markers, merge_messages, normalize_call_ids, pair_results
from tailrace.prompts.probe_conversations import (
    PROBE_ASSISTANT_MESSAGE,
    PROBE_REASONING,
    PROBE_USER_MESSAGE,
    SENTINEL,
    build_probe_step,
    contains_disable_phrase,
    extrapolate_tail,
    get_template_capabilities,
    has_call_counter,
    prepend_probe_call,
    render_stub_tail,
    substitute_probe_tools,
)
from tailrace.prompts.prompt import Prompt
from tailrace.prompts.think_tags import extract_tagged_reasoning
from tailrace.prompts.turn_bridge import SampledTurn, TurnBridge
from tailrace.templates.probes import PROBE_TOOLS
from tailrace.templates.reasoning_controls import DISABLE_REASONING_PHRASE
from tailrace.training.last_turn import TurnFinder
from tailrace.training.results import Sample


@dataclass(frozen=True, slots=True)
class _TurnContext:
    """The context on which the rendering of a turn may depend."""

    conversation: Conversation  # for its tools and settings
    follows_results: bool
    calls_before: int
    has_disable_phrase: bool


class SampleBuilder:
    def __init__(self, bridge: TurnBridge, finder: TurnFinder) -> None:
        self._bridge = bridge
        self._turn_finder = finder
        self._renderer = bridge.renderer

    def build_sample(self, conversation: Conversation) -> Sample:
        changes = HistoryChanges()
        inputs, *rest = self._group_turns(conversation, changes)
        if not rest:
            raise TemplateError("a sample needs at least one assistant message")
        prompt = self._renderer.render(replace(conversation, messages=inputs))
        ids, notices, spans = list(prompt.token_ids), list(prompt.notices), []
        has_disable_phrase = contains_disable_phrase(inputs)
        calls_before = 0
        prompt_tails: dict[tuple[bool, int], Prompt] = {}
        for index in range(0, len(rest), 2):
            message = merge_messages(*rest[index])
            context = _TurnContext(conversation, inputs[-1].role == "tool", calls_before, has_disable_phrase)
            inputs = rest[index + 1] if index + 1 < len(rest) else ()
            turn = SampledTurn(
                message.calls,
                bool(message.reasoning),
                calls_before=calls_before * self._results_need_call_count,
                has_disable_phrase=has_disable_phrase,
            )
            expected = Message("tool" if message.calls else "user")
            end = self._bridge.get_turn_end(turn, replace(conversation, messages=(expected,)))
            tail_key = context.follows_results, calls_before if self._has_call_counter else 0
            if tail_key not in prompt_tails:
                prompt_tails[tail_key] = self._render_tail(context)
            prompt_tail = prompt_tails[tail_key]
            text = self._render_turn(message, context, prompt_tail, end, changes, notices)
            reply = self._bridge.encode_after(prompt_tail.text, text + end.sampled_end_token)
            spans.append(slice(len(ids), len(ids) + len(reply)))
            ids += reply
            calls_before += len(message.calls)
            if inputs:
                bridge = self._bridge.render_bridge(
                    replace(turn, end_token_id=reply[-1]), replace(conversation, messages=inputs)
                )
                ids += bridge.token_ids
                notices += bridge.notices
            elif end.padding:
                ids += self._bridge.encode_after(end.sampled_end_token, end.padding)
        mask = [False] * len(ids)
        for span in spans:
            mask[span] = [True] * (span.stop - span.start)
        return Sample(ids, mask, deduplicate_notices(notices + build_history_notices(changes)), spans)

    def _group_turns(self, conversation: Conversation, changes: HistoryChanges) -> list[tuple[Message, ...]]:
        """Split the messages into alternating input and assistant groups. Each assistant group is one turn."""
        dialect = self._renderer.dialect
        extracted = [
            extract_tagged_reasoning(item, dialect) if item.role == "assistant" else item
            for item in conversation.messages
        ]
        if extracted != list(conversation.messages):
            changes.add("think_tags")
        messages = pair_results(extracted, changes)
        if messages[0].role == "assistant":
            raise TemplateError("a sample cannot start with an assistant message")
        capabilities = get_template_capabilities(self._renderer, conversation)
        adapted = normalize_call_ids(
            messages, dialect.call_id, capabilities.long_call_ids, changes if capabilities.call_ids else set()
        )
        adapted = split_parallel_calls(adapted, capabilities, changes)
        groups = [tuple(group) for _, group in groupby(adapted, lambda message: message.role == "assistant")]
        if any(len(group) > 1 for group in groups[1::2]):
            changes.add("messages_merged")
        return groups

    def _render_turn(
        self,
        message: Message,
        context: _TurnContext,
        prompt: Prompt,
        end: TurnEnd,
        changes: HistoryChanges,
        notices: list[Notice],
    ) -> str:
        """Return the model's output after `prompt`, the tail of the turn's prompt, without the end token."""
        rendered = self._render_tail(context, message)
        text = rendered.text[len(prompt.text) :]
        end_tags = (get_canonical_marker(span.closer).strip() for span in self._renderer.dialect.reasoning)
        leaves_reasoning_open = prompt.in_reasoning and not any(end_tag in text for end_tag in end_tags)
        if (
            not rendered.text.startswith(prompt.text)
            or leaves_reasoning_open
            or self._omits_reasoning(context, message, text)
        ):
            rendered = self._render_tail(replace(context, follows_results=False), replace(message, reasoning=""))
            text = self._serialize_reasoning(prompt, message, changes) + self._strip_header_and_tags(rendered.text)
        notices += [notice for notice in rendered.notices if notice not in prompt.notices and notice.raw != "call_ids"]
        return text.rsplit(end.sampled_end_token, end.sampled_end_token_count)[0]

    def _omits_reasoning(self, context: _TurnContext, message: Message, text: str) -> bool:
        """Return whether `text` omits the reasoning. Escaped reasoning, or 40 characters or fewer, needs a probe."""
        if not message.reasoning or (len(message.reasoning) > 40 and message.reasoning.strip() in text):
            return False
        return (
            PROBE_REASONING
            not in self._render_tail(
                context,
                replace(message, content="", reasoning=PROBE_REASONING)
                if message.calls
                else replace(PROBE_ASSISTANT_MESSAGE, reasoning=PROBE_REASONING),
            ).text
        )

    def _serialize_reasoning(self, prompt: Prompt, message: Message, changes: HistoryChanges) -> str:
        """Serialize the reasoning in the dialect, for a template that does not render it after `prompt`."""
        text: str = self._renderer.escaper.escape_value(message.reasoning)
        source = self._renderer.template.source
        spans = [
            span for span in self._renderer.dialect.reasoning if get_canonical_marker(span.closer).strip() in source
        ]
        opening = self._turn_finder.strip_header(prompt.text)
        if prompt.in_reasoning:
            opened = [
                span
                for span in self._renderer.dialect.reasoning
                if get_canonical_marker(span.opener).strip() in opening
            ]
            return text + get_canonical_marker(opened[0].closer)
        if text and spans and not opening.strip():
            return get_canonical_marker(spans[0].opener) + text + get_canonical_marker(spans[0].closer)
        if text:
            changes.add("reasoning_dropped")
        return ""

    def _strip_header_and_tags(self, tail: str) -> str:
        """Remove the header and any empty reasoning tags from a turn that has no reasoning."""
        text = self._turn_finder.strip_header(tail).lstrip()
        for markers in get_reasoning_markers(self._renderer.dialect):
            for marker in markers:
                text = text.removeprefix(marker).lstrip()
        return text

    @cached_property
    def _has_call_counter(self) -> bool:
        stub, with_tools = [Message("user", SENTINEL), build_probe_step(0)[0]], Conversation((), tuple(PROBE_TOOLS))
        alone, after_one = (
            render_stub_tail(self._renderer, with_tools, item).text for item in (stub, prepend_probe_call(stub))
        )
        return has_call_counter(alone, after_one)

    @property
    def _results_need_call_count(self) -> bool:
        """Whether results need the call count. They repeat the call number, which some templates reset each turn."""
        return self._has_call_counter or "{n}" not in self._renderer.dialect.call_id

    def _render_tail(self, context: _TurnContext, *turn: Message) -> Prompt:
        """Return the template's output after the last input text: the `turn`, or else the generation prompt."""
        system = [Message("system", DISABLE_REASONING_PHRASE)] if context.has_disable_phrase else []
        inputs = (
            [PROBE_USER_MESSAGE, *build_probe_step(9_999_998, result=SENTINEL)]
            if context.follows_results
            else [Message("user", SENTINEL)]
        )
        stub, conversation = [*system, *inputs, *turn], substitute_probe_tools(context.conversation)
        tail = render_stub_tail(self._renderer, conversation, stub, add_generation_prompt=not turn)
        calls_before = context.calls_before - context.follows_results
        if calls_before < 1 or not self._has_call_counter:
            return tail
        after_one = render_stub_tail(
            self._renderer, conversation, prepend_probe_call(stub), add_generation_prompt=not turn
        )
        return replace(tail, text=extrapolate_tail(tail.text, after_one.text, calls_before))
