"""Repairs one choice of a response: parses its deltas into events, and builds repaired deltas from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tailrace.dialects.registry import coerce_dialect
from tailrace.dialects.writer import generate_call_id
from tailrace.parsing.call_policy import CallPolicy
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, EndReason, Event, Finish, Notice, Reasoning, Text
from tailrace.parsing.parser import CallMode, UnknownTools, build_call_policy
from tailrace.parsing.patterns import WHITESPACE
from tailrace.parsing.reply import Call
from tailrace.parsing.tools import Tool, ToolChoice, WireToolChoice
from tailrace.repair.aggregation import Json, filter_objects
from tailrace.repair.call_queue import CallQueue
from tailrace.repair.content_parser import ContentParser, SegmentStart
from tailrace.repair.fragments import SurrogateJoiner
from tailrace.repair.tool_call_deltas import PendingCall, ToolCallAccumulator

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
_REASONING_FIELD_SET = frozenset(REASONING_FIELDS)
_TEXT_FIELDS = _REASONING_FIELD_SET | {"content"}
_DEFAULT_DIALECT = Dialect("none")  # uses the default call id format


@dataclass(frozen=True, slots=True)
class RepairOptions:
    """The request and operator settings that affect the repair of a response."""

    policy: CallPolicy
    dialect: Dialect | None = None
    in_reasoning: bool = False
    single_call: bool = False
    prior_call_count: int = 0
    token_limit: int | None = None
    choice_count: int = 1  # the request's `n`, if it is known
    reasoning_fields: tuple[str, ...] = ()  # written in addition to the upstream's reasoning fields

    @classmethod
    def from_parser_options(
        cls,
        tools: Iterable[Tool] | None,
        *,
        dialect: Dialect | str | None = None,
        in_reasoning: bool = False,
        tool_choice: ToolChoice | WireToolChoice = "auto",
        parallel_tool_calls: bool = True,
        unknown_tools: UnknownTools = "content",
        calls: CallMode = "live",
    ) -> Self:
        """Build the options from `Parser` arguments. Raises `ValueError` for the same values as `Parser`."""
        policy = build_call_policy(tools, tool_choice, unknown_tools, calls)
        return cls(
            policy, None if dialect is None else coerce_dialect(dialect), in_reasoning, parallel_tool_calls is False
        )


class ChoiceRepairer:
    def __init__(self, options: RepairOptions) -> None:
        self._options = options
        self._accumulator = ToolCallAccumulator(options.policy)
        self._queue = CallQueue(options.policy, options.single_call, self._generate_call_id)
        self._dialect = options.dialect
        self._content_parser: ContentParser | None = None  # lasts until an upstream-parsed call
        self._reasoning_parser: ContentParser | None = None  # lasts until any non-reasoning delta
        self._next_start = SegmentStart.OPEN_REASONING if options.in_reasoning else SegmentStart.CONTENT
        self._pending_whitespace: list[str] = []  # whitespace-only content, which does not end reasoning
        self._extracted_calls: dict[ContentParser, PendingCall] = {}  # latest call per parser
        self._is_text_truncated = False
        self._has_role = False
        self._calls_with_extras: list[PendingCall] = []  # since the last delta was built
        self._content_joiner, self._reasoning_joiner = SurrogateJoiner(), SurrogateJoiner()
        self._reasoning_fields = dict.fromkeys(options.reasoning_fields)

    # Parsing a delta into events

    def parse_delta(self, delta: Mapping[str, Any]) -> list[Event]:
        if not _REASONING_FIELD_SET.isdisjoint(delta) and (
            field_names := [name for name in REASONING_FIELDS if _is_text(delta.get(name))]
        ):
            self._reasoning_fields |= dict.fromkeys(field_names)  # several fields duplicate one text
            self._parse_reasoning(self._reasoning_joiner.feed(delta[field_names[0]]))
        if (content := delta.get("content")) and isinstance(content, str):
            self._parse_content(self._content_joiner.feed(content))
        if "tool_calls" in delta and (call_deltas := filter_objects(delta["tool_calls"])):
            self._parse_call_deltas(call_deltas)
        return self._queue.drain_events()

    def finish(self, end: EndReason, *, is_at_token_limit: bool) -> list[Event]:
        """Flush and return the final events. Ending inside markup at the token limit always counts as truncation."""
        if is_at_token_limit and self._content_parser and self._content_parser.is_in_call:
            end = "length"
        self._accumulator.finalize_all_calls(is_truncated=end != "stop")
        self._enqueue_upstream_calls()
        queued_events = self._queue.drain_events()
        self._finish_reasoning(end)
        if self._content_parser:
            self._enqueue_events(self._content_parser, self._content_parser.finish(end))
        events = self._queue.drain_events()
        if is_at_token_limit and any(
            isinstance(event, Text | Reasoning) and event.text.strip(WHITESPACE) for event in events
        ):
            end = "length"
        is_truncated = end == "length" or self._is_text_truncated or self._queue.has_truncated_call
        return [
            *queued_events,
            *events,
            Finish("length" if is_truncated else "tool_calls" if self._queue.sent else "stop"),
        ]

    def get_upstream_calls(self) -> list[Call] | None:
        if self._next_start is not SegmentStart.AFTER_CALL:
            return None
        calls = [
            call
            for call in self._queue.sent
            if call.is_from_upstream and call.status == "complete" and not call.is_custom
        ]
        return [Call(call.name, "".join(call.arguments)) for call in calls]

    def _parse_reasoning(self, text: str) -> None:
        if not self._reasoning_parser:
            self._reasoning_parser = ContentParser(
                self._options.dialect, self._options.policy, SegmentStart.REASONING_FIELD
            )
            if self._next_start is SegmentStart.OPEN_REASONING:  # the upstream did separate the reasoning
                self._next_start = SegmentStart.CONTENT
        self._enqueue_events(self._reasoning_parser, self._reasoning_parser.feed(text))

    def _parse_content(self, text: str) -> None:
        if (self._reasoning_parser or self._next_start is SegmentStart.AFTER_CALL) and text.strip(WHITESPACE):
            self._accumulator.finalize_closed_calls()
            self._finish_reasoning("abort")  # content follows, so a call in the reasoning was tentative
        if self._reasoning_parser:
            self._pending_whitespace.append(text)
            return
        self._content_parser = self._content_parser or ContentParser(
            self._options.dialect, self._options.policy, self._next_start
        )
        self._enqueue_events(self._content_parser, self._content_parser.feed(text))

    def _parse_call_deltas(self, call_deltas: Iterable[Json]) -> None:
        self._finish_reasoning("abort")
        for call_delta in call_deltas:
            call = self._accumulator.add_delta(call_delta)
            self._calls_with_extras += [call] if call.extra_fields else []
        if self._accumulator.new_calls:
            if self._content_parser and not self._content_parser.is_in_call:
                self._enqueue_events(self._content_parser, self._content_parser.finish_before_call())
                self._content_parser = None
            self._next_start = SegmentStart.AFTER_CALL
        self._enqueue_upstream_calls()

    def _finish_reasoning(self, end: EndReason) -> None:
        if not self._reasoning_parser:
            return
        reasoning_parser, self._reasoning_parser = self._reasoning_parser, None
        self._enqueue_events(reasoning_parser, reasoning_parser.finish(end))
        whitespace, self._pending_whitespace = "".join(self._pending_whitespace), []
        if whitespace and reasoning_parser not in self._extracted_calls:  # otherwise it is padding after a call
            self._parse_content(whitespace)

    def _enqueue_events(self, parser: ContentParser, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, (Text, Reasoning, Notice)):  # a union would be built for each token
                self._queue.enqueue_event(event)
            elif isinstance(event, CallStart):
                self._dialect, self._extracted_calls[parser] = parser.dialect, PendingCall(event.name)
                self._queue.enqueue_call(self._extracted_calls[parser])
            elif isinstance(event, CallArguments):
                self._extracted_calls[parser].arguments.append(event.text)
            elif isinstance(event, CallEnd):
                self._extracted_calls[parser].status = event.status
            else:
                self._is_text_truncated |= event.reason == "length"

    def _enqueue_upstream_calls(self) -> None:
        for call in self._accumulator.new_calls:
            self._queue.enqueue_call(call)
        for notice in self._accumulator.notices:
            self._queue.enqueue_event(notice)
        self._accumulator.new_calls.clear()
        self._accumulator.notices.clear()

    def _generate_call_id(self, name: str, index: int) -> str:
        return generate_call_id(self._dialect or _DEFAULT_DIALECT, name, self._options.prior_call_count + index)

    # Building a delta from events

    def build_delta(self, original: Mapping[str, Any], events: list[Event]) -> Json:
        """Return the delta for `events`, with every field of `original` that was not consumed."""
        delta = {
            name: value
            for name, value in original.items()
            if not (value and (isinstance(value, str) if name in _TEXT_FIELDS else name in ("role", "tool_calls")))
        }
        if not self._has_role:
            delta, self._has_role = {"role": "assistant"} | delta | {"role": original.get("role") or "assistant"}, True
        has_extras = self._calls_with_extras or self._queue.newly_indexed_calls
        if len(events) == 1 and not has_extras:  # nearly every token
            event = events[0]
            if type(event) is Text:
                delta["content"] = event.text
                return delta
            if type(event) is Reasoning:
                for name in self._reasoning_fields or REASONING_FIELDS[:1]:
                    delta[name] = event.text
                return delta
            if type(event) is CallArguments:
                delta["tool_calls"] = [self._build_call_delta(event.index, event.text, {}, is_first=False)]
                return delta
        content: list[str] = []
        reasoning: list[str] = []
        argument_fragments: dict[int, list[str]] = {}
        started_indexes = set()
        for event in events:
            if isinstance(event, Text):
                content.append(event.text)
            elif isinstance(event, Reasoning):
                reasoning.append(event.text)
            elif isinstance(event, CallStart):
                started_indexes.add(event.index)
                argument_fragments[event.index] = []
            elif isinstance(event, CallArguments):
                argument_fragments.setdefault(event.index, []).append(event.text)
        if content:
            delta["content"] = "".join(content)
        if reasoning:
            delta |= dict.fromkeys(self._reasoning_fields or REASONING_FIELDS[:1], "".join(reasoning))
        extras = self._drain_extra_fields() if has_extras else {}
        if argument_fragments or extras:
            delta["tool_calls"] = [
                self._build_call_delta(
                    index,
                    "".join(argument_fragments.get(index, ())),
                    extras.get(index, {}),
                    is_first=index in started_indexes,
                )
                for index in sorted({*argument_fragments, *extras})
            ]
        return delta

    def _drain_extra_fields(self) -> dict[int, Json]:
        """Remove and return the vendor fields, such as a thought signature, of each sent call, by index."""
        call_indexes, extras = self._queue.call_indexes, dict[int, Json]()
        for call in (*self._calls_with_extras, *self._queue.newly_indexed_calls):
            if call in call_indexes and call.extra_fields:
                extras[call_indexes[call]], call.extra_fields = (
                    extras.get(call_indexes[call], {}) | call.extra_fields,
                    {},
                )
        self._calls_with_extras.clear()  # an unsent call is visited again when it gets an index
        self._queue.newly_indexed_calls.clear()
        return extras

    def _build_call_delta(self, index: int, text: str, extras: Json, *, is_first: bool) -> Json:
        call = self._queue.sent[index]
        call_type, field_name = ("custom", "input") if call.is_custom else ("function", "arguments")
        header, name = ({"id": call.id, "type": call_type}, {"name": call.name}) if is_first else ({}, {})
        return {"index": index, **header, **extras, call_type: {**name, field_name: text, **extras.get(call_type, {})}}


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""
