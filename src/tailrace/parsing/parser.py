"""The parser's entry point, which connects the scanner, the turn parser and the event emitter.

A `TurnParser` is the grammar of a reply, written as a coroutine that is suspended while it waits for a marker. The
`Scanner` searches for those markers, and resumes the coroutine when it finds one. Both write to an `EventEmitter`,
whose events `feed` returns. Most chunks cannot be part of a marker, so they go directly to the sink that the coroutine
last set, at the cost of one test and one call.
"""

from collections.abc import Iterable
from typing import Final, Literal, NoReturn, get_args

from tailrace.parsing.call_policy import CallPolicy
from tailrace.parsing.compiled_dialect import compile_dialect
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.event_emitter import EventEmitter
from tailrace.parsing.events import CallArguments, EndReason, Event, Reasoning, Text
from tailrace.parsing.offsets import OffsetMap, Stretch
from tailrace.parsing.scanner import Scanner
from tailrace.parsing.tools import Tool, ToolChoice, ToolSet, WireToolChoice
from tailrace.parsing.turn_parser import TurnParser

UnknownTools = Literal["content", "call"]
CallMode = Literal["live", "whole"]

_TEXT_EVENT_TYPES: Final = (Text, Reasoning, CallArguments)
_END_REASONS, _UNKNOWN_TOOLS, _CALL_MODES = get_args(EndReason), get_args(UnknownTools), get_args(CallMode)


class DialectParser:
    __slots__ = ("_emitter", "_events", "_scanner")

    def __init__(
        self,
        dialect: Dialect,
        tools: Iterable[Tool] | None = None,
        *,
        in_reasoning: bool = False,
        tool_choice: ToolChoice | WireToolChoice = "auto",
        parallel_tool_calls: bool = True,
        unknown_tools: UnknownTools = "content",
        calls: CallMode = "live",
        offsets: bool = False,
    ) -> None:
        policy = build_call_policy(tools, tool_choice, unknown_tools, calls)
        compiled_dialect = compile_dialect(dialect, bool(policy.tool_set) or policy.allows_unknown_tools)
        self._emitter = EventEmitter(
            single_call=parallel_tool_calls is False, offset_map=OffsetMap() if offsets else None
        )
        self._events = self._emitter.events
        self._scanner = Scanner(
            TurnParser(compiled_dialect, policy, self._emitter, in_reasoning=in_reasoning).parse_turn,
            0 if offsets else None,
        )

    def feed(self, text: str) -> list[Event]:
        """Parse the next chunk of output, of any size, and return the events that are now final, which may be none.

        Raises:
            TypeError: `text` is not a string.
            RuntimeError: The parser has finished.
        """
        scanner, events = self._scanner, self._events
        if not isinstance(text, str):
            raise TypeError(f"feed takes decoded text, not {type(text).__name__}")
        # Fast path for text that cannot be part of a marker. This is `Scanner.feed_chunk`, inlined for speed.
        if text and (scanner.sentinel not in text or scanner.is_plain_text(text)):
            scanner.sink(text)
        elif scanner.end is not None:
            raise _build_finished_error("feed")
        elif text:
            scanner.resume_coroutine(text)
        if len(events) == 1:
            return [events.pop()]
        if not events:
            return []
        merged = _merge_adjacent_events(events, self._emitter.offset_map)
        events.clear()
        return merged

    def finish(self, end: EndReason = "stop") -> list[Event]:
        """End the input, and return the events for all buffered text, followed by `Finish`.

        Args:
            end: `stop` if the model ended its turn, and otherwise `length`, `stop_sequence` or `abort`.

        Raises:
            ValueError: `end` is none of these.
            RuntimeError: The parser has already finished.
        """
        if self._scanner.end is not None:
            raise _build_finished_error("finish")
        _check_option("end", end, _END_REASONS)
        self._scanner.finish_input(end)
        self._emitter.finish_reply(end)
        return _merge_adjacent_events(self._events, self._emitter.offset_map)

    @property
    def in_reasoning(self) -> bool:
        """Whether the text so far has left reasoning open."""
        return self._emitter.channel is self._emitter.reasoning

    @property
    def stretches(self) -> list[Stretch]:
        """The classified ranges of the input, in order. After `finish`, every character is in exactly one.

        Raises:
            RuntimeError: The parser was made without `offsets=True`.
        """
        return self._get_offset_map().get_stretches()

    def stretch_of(self, event: Event) -> Stretch:
        """Return the input range that `event` came from. It may be empty.

        Raises:
            RuntimeError: The parser was made without `offsets=True`.
            ValueError: The event is not one that this parser returned.
        """
        return self._get_offset_map().get_event_source(event)

    def _get_offset_map(self) -> OffsetMap:
        if self._emitter.offset_map is None:
            raise RuntimeError("offset tracking is disabled: create the Parser with offsets=True")
        return self._emitter.offset_map

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a Parser cannot be copied or pickled: create another, and feed it the same text")


def build_call_policy(
    tools: Iterable[Tool] | None, tool_choice: ToolChoice | WireToolChoice, unknown_tools: UnknownTools, calls: CallMode
) -> CallPolicy:
    _check_option("unknown_tools", unknown_tools, _UNKNOWN_TOOLS)
    _check_option("calls", calls, _CALL_MODES)
    tool_set = ToolSet(tools, tool_choice)
    # With a restricted `tool_choice`, passing unknown tools through would return calls that the client excluded.
    return CallPolicy(tool_set, unknown_tools == "call" and not tool_set.is_restricted, calls == "whole")


def is_in_content(parser: DialectParser) -> bool:
    """Return whether the latest text is outside reasoning and outside any call, including a buffered one."""
    return not (parser.in_reasoning or parser._emitter.is_in_call)


def _build_finished_error(method: str) -> RuntimeError:
    return RuntimeError(f"{method}() was called after finish(); each reply needs its own Parser")


def _merge_adjacent_events(events: list[Event], offset_map: OffsetMap | None) -> list[Event]:
    """Merge adjacent deltas of the same type, so that one chunk produces few events."""
    merged: list[Event] = []
    parts: list[str] = []
    first: Text | Reasoning | CallArguments | None = None
    for event in events:
        if first is not None and isinstance(event, _TEXT_EVENT_TYPES) and type(event) is type(first):
            parts.append(event.text)
            if offset_map is not None:
                offset_map.merge_events(first, event)
            continue
        if first is not None and parts:
            first.text += "".join(parts)
            parts.clear()
        first = event if isinstance(event, _TEXT_EVENT_TYPES) else None
        merged.append(event)
    if first is not None:
        first.text += "".join(parts)
    return merged


def _check_option(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
