"""Finds the last assistant turn in a list of token ids, and extracts the properties that `TurnBridge` needs.

A turn starts after a *header*, a suffix of what the template writes after a user message or a tool result: from its
last token that the model never generates, up to any reasoning marker.

    after a user message   <|im_end|>\\n<|im_start|>assistant\\n<think>\\n
    header                             <|im_start|>assistant

The ids are decoded backwards, in growing windows, until a header is found. Ordinary text that is identical to a control
token is escaped during decoding, so neither a tool nor the model can forge a header.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from tailrace.errors import TemplateError
from tailrace.parsing.markers import get_canonical_marker
from tailrace.parsing.parser import DialectParser
from tailrace.parsing.reply import Call, Reply
from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message
from tailrace.prompts.probe_conversations import PROBE_USER_MESSAGE, SENTINEL, build_probe_step, render_stub_tail
from tailrace.prompts.token_escape import unescape_tokens
from tailrace.prompts.turn_bridge import SampledTurn, TurnBridge, get_stop_location, parse_call_number
from tailrace.templates.probes import PROBE_TOOLS
from tailrace.templates.reasoning_controls import DISABLE_REASONING_PHRASE

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_INITIAL_WINDOW_TOKENS = 96
_MAX_PADDING_TOKENS = 4  # whitespace after an end token


class TurnFinder:
    def __init__(self, bridge: TurnBridge, tokenizer: "Tokenizer") -> None:
        self._bridge = bridge
        self._renderer = renderer = bridge.renderer
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._control_tokens = {
            id: token.content for id, token in added.items() if renderer.escaper.control_pattern.match(token.content)
        }
        self._prefix_ids: list[int] = tokenizer.encode("a", add_special_tokens=False).ids  # see `Detokenizer`
        self._prefix_length = len(tokenizer.decode(self._prefix_ids))
        spans = renderer.dialect.reasoning
        self._reasoning_markers = [
            get_canonical_marker(marker).strip() for span in spans for marker in (span.opener, span.closer)
        ]

    def parse_last_turn(self, ids: Sequence[int], conversation: Conversation) -> SampledTurn:
        """Parse the last assistant turn in `ids`. `conversation` has the messages that will follow it."""
        stop, end_token_id, padding = self._find_turn_end(ids)
        text = self._decode_last_turn(ids, stop)
        self._require_thinking_control(text, conversation)
        reply, in_reasoning = self._parse_turn(text, conversation, is_ended=end_token_id is not None)
        calls = _get_pending_calls(reply.calls, conversation)
        turn = SampledTurn(
            calls,
            has_reasoning=bool(reply.reasoning.strip()),
            end_token_id=end_token_id,
            padding=padding,
            stop_location=get_stop_location(reply, in_reasoning=in_reasoning),
            text_suffix=text,
        )
        return replace(turn, calls_before=self._count_earlier_calls(ids, turn, reply, conversation))

    def ends_in_reasoning(self, ids: Sequence[int]) -> bool:
        return self._renderer.dialect.opens_reasoning(self._decode_last_turn(ids, len(ids)))

    def strip_header(self, text: str) -> str:
        """Return the part of the escaped `text` after its first header."""
        matches = [(offset, offset + len(header)) for header in self._headers if (offset := text.find(header)) >= 0]
        if not matches:
            raise TemplateError("the chat template's assistant header in a history matches no generation prompt")
        return text[min(matches)[1] :]

    def _find_turn_end(self, ids: Sequence[int]) -> tuple[int, int | None, str]:
        """Return the index at which the turn's text ends, its end token id, and the whitespace after that token."""
        for index in range(len(ids) - 1, max(len(ids) - 2 - _MAX_PADDING_TOKENS, -1), -1):
            if ids[index] in self._bridge.end_tokens.values():
                padding = self._decode_escaped(ids[index + 1 :])
                if padding.strip():
                    break
                is_markup = self._control_tokens.get(ids[index]) in self._renderer.dialect.special_tokens
                return index + is_markup, ids[index], padding
        return len(ids), None, ""

    def _decode_last_turn(self, ids: Sequence[int], stop: int) -> str:
        window_size = _INITIAL_WINDOW_TOKENS
        while True:
            text = self._decode_escaped(ids[max(stop - window_size, 0) : stop])
            is_full_sequence = window_size >= stop
            if (start := self._find_turn_start(text, is_full_sequence)) is not None:
                return unescape_tokens(text[start:])
            if is_full_sequence:
                raise TemplateError("token_ids has no assistant turn: pass the prompt's ids, then the sampled ids")
            window_size *= 4

    def _find_turn_start(self, text: str, is_full_sequence: bool) -> int | None:
        """Return the offset at which the last turn starts, or None if it may start before `text`."""
        start = self._find_last_header(text, len(text))
        # If a reply is a series of messages, its reasoning and each of its calls may also start with a header.
        while start is not None and self._has_repeated_headers:
            earlier = self._find_last_header(text, start - 1)
            if earlier is None:
                return start if is_full_sequence else None
            if not self._is_within_turn(text[earlier:start]):
                break
            start = earlier
        return start

    @cached_property
    def _has_repeated_headers(self) -> bool:
        return bool(self._renderer.dialect.message_start) or not set(self._headers).isdisjoint(self._reasoning_markers)

    def _is_within_turn(self, text: str) -> bool:
        """Return whether `text`, from one header to the next, is one message after which the turn continued."""
        header = max((header for header in self._decoded_headers if text.endswith(header)), key=len)
        message, control_tokens = text.removesuffix(header), self._bridge.end_detector.find_control_tokens(header)
        if any(token in message for token in (*self._bridge.end_tokens, *(token[0] for token in control_tokens[:1]))):
            return False
        return not any(token in header for token in self._bridge.end_detector.end_ids) and self._has_calls_or_reasoning(
            message
        )

    def _has_calls_or_reasoning(self, message: str) -> bool:
        reply, _ = self._parse_turn(message, Conversation((), tuple(PROBE_TOOLS)), is_ended=True)
        return bool(reply.calls or reply.reasoning)

    def _find_last_header(self, text: str, stop: int) -> int | None:
        ends = (
            offset + len(header) for header in self._decoded_headers if (offset := text.rfind(header, 0, stop)) >= 0
        )
        return max(ends, default=None)

    def _parse_turn(self, text: str, conversation: Conversation, *, is_ended: bool) -> tuple[Reply, bool]:
        """Return the reply and whether it ends in reasoning. Calls to unknown tools count: they may have results."""
        tools = conversation.tools
        parser = DialectParser(self._renderer.dialect, tools, unknown_tools="call" if tools else "content")
        events = parser.feed(text)
        in_reasoning = parser.in_reasoning
        is_answered = is_ended or conversation.messages[0].role == "tool"  # engines may omit the end token
        return Reply.from_events(events + parser.finish("stop" if is_answered else "length")), in_reasoning

    def _count_earlier_calls(
        self, ids: Sequence[int], turn: SampledTurn, reply: Reply, conversation: Conversation
    ) -> int | None:
        """Return the number of earlier calls, or None if unknown. Some templates only distinguish 0 from 1."""
        has_later_calls = any(message.calls for message in conversation.messages)
        if not (has_later_calls or self._bridge.get_turn_end(turn, conversation).depends_on_earlier_calls):
            return 0
        if self._first_result_id is not None:
            return int(self._first_result_id in ids)
        return parse_call_number(reply.calls[0].id) if reply.calls else None

    @cached_property
    def _first_result_id(self) -> int | None:
        """The id of a token that the template writes only before the first tool result of a conversation."""
        first, later = (
            render_stub_tail(self._renderer, Conversation((), tuple(PROBE_TOOLS)), stub).text
            for stub in (
                [Message("user", SENTINEL), *build_probe_step(0)],
                [PROBE_USER_MESSAGE, *build_probe_step(1, result=SENTINEL), *build_probe_step(0)],
            )
        )
        ends = self._bridge.end_detector
        between = first.partition("probevalue")[2].partition("proberesult")[0]
        return next(
            (ends.get_token_id(token[0]) for token in ends.find_control_tokens(between) if token[0] not in later), None
        )

    def _require_thinking_control(self, text: str, conversation: Conversation) -> None:
        is_explicit = conversation.thinking.enabled is not None or "enable_thinking" in conversation.template_variables
        if self._disabled_reasoning_prefix and not is_explicit and text.startswith(self._disabled_reasoning_prefix):
            raise TemplateError(
                f"the last turn starts as if the system message said {DISABLE_REASONING_PHRASE}, which "
                "the ids may not show: "
                "set enable_thinking in chat_template_kwargs to true or false"
            )

    @cached_property
    def _disabled_reasoning_prefix(self) -> str:
        """The start of an assistant turn if the system message disables reasoning. Empty if that is unsupported."""
        without_phrase, with_phrase = (
            render_stub_tail(
                self._renderer, Conversation(()), [Message("system", text), Message("user", SENTINEL)]
            ).text
            for text in ("probesystem", DISABLE_REASONING_PHRASE)
        )
        return "" if without_phrase == with_phrase else self.strip_header(with_phrase)

    @cached_property
    def _headers(self) -> list[str]:
        stubs = [(Conversation(()), [Message("user", SENTINEL)])]
        if self._renderer.dialect.calls:
            with_tools = Conversation((), tuple(PROBE_TOOLS))
            stubs += [
                (with_tools, [Message("user", SENTINEL)]),
                (with_tools, [PROBE_USER_MESSAGE, *build_probe_step(0, result=SENTINEL)]),
            ]
        headers = (self._extract_header(render_stub_tail(self._renderer, *stub).text) for stub in stubs)
        return [header for header in dict.fromkeys(headers) if header]

    def _extract_header(self, tail: str) -> str:
        dialect = self._renderer.dialect
        if not (dialect.message_start and tail.endswith(get_canonical_marker(dialect.message_start))):
            starts = (tail.find(marker) for marker in self._reasoning_markers)
            tail = tail[: min((offset for offset in starts if offset > 0), default=None)]
        template_tokens = [
            token
            for token in self._bridge.end_detector.find_control_tokens(tail)
            if token[0] not in dialect.special_tokens
        ]
        return tail[template_tokens[-1].start() :].rstrip() if template_tokens else tail.strip()

    @cached_property
    def _decoded_headers(self) -> list[str]:
        """The headers after an encode and decode round trip, which may add a space after each control token."""
        return [self._decode_escaped(self._renderer.escaper.encode(header)).strip() for header in self._headers]

    def _decode_escaped(self, ids: Sequence[int]) -> str:
        pieces: list[str] = []
        for is_control, group in groupby(ids, self._control_tokens.__contains__):
            if is_control:
                pieces += map(self._control_tokens.__getitem__, group)
            else:
                text = self._tokenizer.decode([*self._prefix_ids, *group], skip_special_tokens=False)[
                    self._prefix_length :
                ]
                pieces.append(self._renderer.escaper.escape_value(text))
        return "".join(pieces)


def _get_pending_calls(calls: Sequence[Call], conversation: Conversation) -> tuple[HistoryToolCall, ...]:
    """Return the calls that expect results. An invalid call is included only if there are enough results for it."""
    results = [message for message in _take_until_assistant(conversation.messages) if message.role == "tool"]
    offered = {tool["function"]["name"] for tool in conversation.tools}
    valid_calls = [call for call in calls if call.status == "complete" and call.name in offered]
    pending = calls if len(results) > len(valid_calls) else valid_calls
    generated_ids = {call.id for call in pending}
    unmatched_ids = iter([result.call_id for result in results if result.call_id not in generated_ids])
    return tuple(
        HistoryToolCall(
            call.id or next(unmatched_ids, ""), call.name, call.arguments if call.status == "complete" else "{}"
        )
        for call in pending
    )


def _take_until_assistant(messages: Sequence[Message]) -> Sequence[Message]:
    return messages[: next((index for index, message in enumerate(messages) if message.role == "assistant"), None)]
