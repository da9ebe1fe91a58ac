"""Renders the text between a sampled turn and the model's next turn, so that sampled tokens are never re-rendered.

That text is the *bridge*. It is extracted from the rendering of a stub conversation (see `probe_conversations.py`) in
which a sentinel turn replaces the model's. The stub has the real call names and ids, which many templates repeat:

    stub      user: ...   assistant: call tide(MARK)   tool: 06:12
    tail      "}}\\n</tool_call><|im_end|>\\n<|im_start|>user\\n<tool_response>\\n06:12 ... <|im_start|>assistant\\n
              closing         end token bridge

A turn without an end token also gets that token and any missing closing markup: see `end_of_turn.py`.
`get_unsupported_reason` detects templates for which a stub is not equivalent to a history, e.g. with numbered turns.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from tailrace.errors import TemplateError
from tailrace.lru_cache import ThreadSafeLruCache
from tailrace.parsing.events import Notice
from tailrace.parsing.reply import Call, Reply
from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message, MessageRole
from tailrace.prompts.end_of_turn import TurnEnd, TurnEndDetector
from tailrace.prompts.probe_conversations import (
    PROBE_ASSISTANT_MESSAGE,
    PROBE_REASONING,
    PROBE_USER_MESSAGE,
    SENTINEL,
    build_probe_call,
    build_probe_step,
    extrapolate_tail,
    get_template_capabilities,
    has_call_counter,
    prepend_probe_call,
    render_stub_tail,
    substitute_probe_tools,
)
from tailrace.prompts.prompt import Prompt
from tailrace.prompts.renderer import PromptRenderer
from tailrace.prompts.token_escape import unescape_tokens
from tailrace.templates.probes import PROBE_TOOLS
from tailrace.templates.reasoning_controls import DISABLE_REASONING_PHRASE

type EncodeFunction = Callable[[str], list[int]]
StopLocation = Literal["content", "reasoning", "calls"]

_TRAILING_NUMBER_PATTERN = re.compile(r"\d{1,9}$")
_CACHE_BYTES = 2**20
_SEPARATOR_PREFIXES = ("\n", "0", ".")  # one of these never merges with the following text


@dataclass(frozen=True, slots=True)
class SampledTurn:
    """The properties of the model's last turn that determine the bridge."""

    calls: tuple[HistoryToolCall, ...] = ()
    has_reasoning: bool = False
    end_token_id: int | None = None  # the id of its end token, if any
    padding: str = ""  # whitespace that already follows that token
    stop_location: StopLocation = "content"
    text_suffix: str = ""  # a suffix long enough to contain its closing markup
    calls_before: int | None = 0  # in the conversation; None if unknown
    has_disable_phrase: bool = False  # the system message contains `DISABLE_REASONING_PHRASE`


def get_stop_location(reply: Reply, *, in_reasoning: bool) -> StopLocation:
    return "calls" if reply.parts and isinstance(reply.parts[-1], Call) else "reasoning" if in_reasoning else "content"


def parse_call_number(call_id: str | None) -> int | None:
    """Return the trailing number of `call_id`, or None. A model numbers its calls if its template does."""
    number = _TRAILING_NUMBER_PATTERN.search(call_id or "")
    return int(number[0]) if number else None


class TurnBridge:
    """Renders bridges. Thread-safe. Raises `TemplateError` if a bridge cannot be rendered correctly."""

    def __init__(self, renderer: PromptRenderer, end_tokens: Iterable[str] = ()) -> None:
        """`end_tokens` are the model's end tokens, in addition to those of the dialect and the template."""
        self.renderer = renderer
        self.end_detector = TurnEndDetector(renderer, end_tokens)
        self._turn_end_cache: ThreadSafeLruCache[str, TurnEnd] = ThreadSafeLruCache(_CACHE_BYTES)

    def render_bridge(
        self, turn: SampledTurn, conversation: Conversation, encode: EncodeFunction | None = None
    ) -> Prompt:
        """Return the escaped text and ids to append after `turn`. `conversation` has only the new messages."""
        if unsupported_reason := self.get_unsupported_reason(with_tools=bool(conversation.tools)):
            raise TemplateError(unsupported_reason)
        end = self.get_turn_end(turn, conversation)
        tail = self._render_tail(turn, conversation, end)
        *closing, bridge = tail.text.split(end.history_end_token, end.closing_markup.count(end.history_end_token) + 1)
        if not closing:
            raise TemplateError(f"the chat template does not end the assistant turn with {end.history_end_token} here")
        is_other_end = turn.end_token_id not in (None, self.end_detector.get_token_id(end.history_end_token))
        notices = tail.notices
        if end.rewrites_history or (is_other_end and not end.starts_next_message):
            notices = [*notices, Notice("history_kept", "")]
        if turn.end_token_id is None:
            text = self._get_missing_markup(turn, end) + end.history_end_token + bridge
            ids, notices = self.encode_after("", text, encode), [*notices, Notice("turn_closed", turn.stop_location)]
        elif is_other_end and end.starts_next_message:
            text = end.history_end_token + bridge
            ids = self.encode_after("", text, encode)
        else:
            text = bridge.removeprefix(turn.padding)
            ids = self.encode_after(end.history_end_token + turn.padding, text, encode)
        return replace(tail, text=text, token_ids=ids, notices=notices)

    def get_turn_end(self, turn: SampledTurn, conversation: Conversation) -> TurnEnd:
        roles = tuple(dict.fromkeys(message.role for message in conversation.messages))
        settings = bool(conversation.tools), conversation.thinking, conversation.template_variables
        key = repr((bool(turn.calls), turn.has_reasoning, roles, settings))
        if (end := self._turn_end_cache.get(key)) is None:
            probe_conversation = replace(substitute_probe_tools(conversation), continue_final_message=False)
            end = self.end_detector.detect_turn_end(
                probe_conversation, has_calls=bool(turn.calls), has_reasoning=turn.has_reasoning, roles=roles
            )
            self._turn_end_cache.put(key, end, len(key) + len(repr(end)))
        return end

    def encode_after(self, prefix: str, text: str, encode: EncodeFunction | None = None) -> list[int]:
        """Return the ids of escaped `text` after `prefix`, with no leading space and no token that spans both."""
        encode = encode or self.renderer.escaper.encode
        for separator in (prefix, *_SEPARATOR_PREFIXES) if prefix else _SEPARATOR_PREFIXES:
            separator_ids, ids = encode(separator), encode(separator + text)
            if ids[: len(separator_ids)] == separator_ids:
                return ids[len(separator_ids) :]
        raise TemplateError(f"the tokenizer cannot start a token at {unescape_tokens(text)[:20]!r}")

    @cached_property
    def end_tokens(self) -> dict[str, int]:
        """The ids of all tokens that can end a turn, whether the model or the template writes them."""
        tokens = [*self.end_detector.end_ids, *(end.history_end_token for end in self._iter_default_turn_ends())]
        return {token: id for token in tokens if (id := self.end_detector.get_token_id(token)) is not None}

    def get_unsupported_reason(self, *, with_tools: bool) -> str:
        """Return why bridges are unreliable for this template, or "" if all probes passed."""
        return self._unsupported_reasons[with_tools]

    @cached_property
    def _unsupported_reasons(self) -> dict[bool, str]:
        chat_reason = self._compare_stub_to_history(
            Conversation((PROBE_USER_MESSAGE,)),
            SampledTurn(),
            [PROBE_USER_MESSAGE, PROBE_ASSISTANT_MESSAGE] * 3 + [PROBE_USER_MESSAGE],
        )
        if not self.renderer.dialect.calls:
            return {False: chat_reason, True: "the model has no known dialect for tool calls"}
        earlier = [
            PROBE_USER_MESSAGE,
            *build_probe_step(0, 1),
            PROBE_ASSISTANT_MESSAGE,
            PROBE_USER_MESSAGE,
            *build_probe_step(2),
        ]
        results = Conversation(tuple(build_probe_step(3)[1:]), tuple(PROBE_TOOLS))
        tool_loop_reason = self._compare_stub_to_history(
            results, SampledTurn((build_probe_call(3),), calls_before=3), earlier
        )
        follow_up_reason = self._compare_stub_to_history(
            replace(results, messages=(PROBE_USER_MESSAGE,)), SampledTurn(calls_before=3), earlier
        )
        return {False: chat_reason, True: tool_loop_reason or follow_up_reason}

    def _compare_stub_to_history(
        self, conversation: Conversation, turn: SampledTurn, earlier: Sequence[Message]
    ) -> str:
        try:
            from_stub = self._render_tail(turn, conversation, self.get_turn_end(turn, conversation)).text
            full_history = [*earlier, self._build_sentinel_turn(turn, conversation), *conversation.messages]
            from_history = render_stub_tail(self.renderer, conversation, full_history).text
        except TemplateError as error:
            return str(error)
        if from_stub == from_history:
            return ""
        return (
            "what the chat template writes between turns depends on the turns before them: "
            f"it wrote {from_history!r} after a long history, and {from_stub!r} after a short one"
        )

    def _iter_default_turn_ends(self) -> Iterable[TurnEnd]:
        kinds: list[tuple[SampledTurn, MessageRole]] = [
            (SampledTurn(), "user"),
            (SampledTurn((build_probe_call(0),)), "tool"),
        ]
        for turn, role in kinds:
            if not self.get_unsupported_reason(with_tools=bool(turn.calls)):
                yield self.get_turn_end(turn, Conversation((Message(role),), tuple(PROBE_TOOLS) if turn.calls else ()))

    def _render_tail(self, turn: SampledTurn, conversation: Conversation, end: TurnEnd) -> Prompt:
        system = [Message("system", DISABLE_REASONING_PHRASE)] if turn.has_disable_phrase else []
        stub = [*system, PROBE_USER_MESSAGE, self._build_sentinel_turn(turn, conversation), *conversation.messages]
        if not end.lists_tools:
            conversation = substitute_probe_tools(conversation)
        tail = render_stub_tail(self.renderer, conversation, stub)
        has_later_calls = any(message.calls for message in conversation.messages)
        # The sentinel turn is not output, and a numbered id is correct only after renumbering.
        silent_changes = {"calls_as_text", "call_ids"} if not has_later_calls or end.depends_on_earlier_calls else set()
        if not has_later_calls:  # the client's call ids may differ from those that the model generated
            silent_changes.add("result_reassigned")
        tail = replace(tail, notices=[notice for notice in tail.notices if notice.raw not in silent_changes])
        if turn.calls_before == 0 or not (end.depends_on_earlier_calls or (has_later_calls and conversation.tools)):
            return tail
        after_one = render_stub_tail(self.renderer, conversation, prepend_probe_call(stub)).text
        if turn.calls_before is None and has_call_counter(tail.text, after_one):
            raise TemplateError("the chat template numbers the calls, and the last assistant turn has no call number")
        return replace(tail, text=extrapolate_tail(tail.text, after_one, turn.calls_before or 0))

    def _build_sentinel_turn(self, turn: SampledTurn, conversation: Conversation) -> Message:
        """Build the sentinel turn. If the template renders one call per turn, later calls belong to the bridge."""
        reasoning = PROBE_REASONING if turn.has_reasoning else ""
        if not turn.calls:
            return Message("assistant", SENTINEL, reasoning)
        capabilities = get_template_capabilities(self.renderer, conversation)
        is_split = capabilities.calls and not capabilities.parallel_calls
        calls = [call if is_split else HistoryToolCall(call.id, call.name, "{}") for call in turn.calls]
        index = 0 if is_split else -1
        calls[index] = HistoryToolCall(calls[index].id, calls[index].name, build_probe_call(0, SENTINEL).arguments)
        return Message("assistant", "", reasoning, tuple(calls))

    def _get_missing_markup(self, turn: SampledTurn, end: TurnEnd) -> str:
        """Return the closing markup that `turn` lacks. A truncated call is left open, so it never looks complete."""
        if turn.stop_location == "reasoning":
            return end.truncated_reasoning_markup
        control_tokens, text = self.end_detector.find_control_tokens(end.closing_markup), turn.text_suffix.rstrip()
        generated_tokens = [
            token
            for token in control_tokens
            if text.endswith(end.closing_markup[control_tokens[0].start() : token.end()])
        ]
        missing = (
            end.closing_markup[generated_tokens[-1].end() :]
            if generated_tokens
            else ""
            if turn.calls
            else end.closing_markup
        )
        return missing if missing.strip() and (generated_tokens or turn.stop_location == "content") else ""
