"""Decides which events of an attempt reach the client, and finds the attempt's failure.

Text, reasoning and valid calls are sent as they arrive. Three things are buffered instead:

    a failed call       and everything after it, so that the calls of the retry keep the model's order
    a repeated call     and everything after it, until the end of the turn shows whether it was a loop
    the text of a retry until it ends, because next to a call it is only an apology for an error that nobody saw

The parser leaves a failed call as text, after a notice. Such text is a suspect until enough of it has arrived to tell
a call from an example in Markdown code, or from a sentence about the start tag. Those are answers, and are sent.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

from tailrace.backends.recovery.arguments import check_arguments
from tailrace.backends.recovery.policy import Failure, FailureKind
from tailrace.backends.recovery.turn import Turn, get_start_tag
from tailrace.parsing.call_end_validator import AMBIGUOUS_VALUE_ERROR
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Finish, Notice, Reasoning, Text
from tailrace.parsing.markdown import MarkdownCodeTracker
from tailrace.parsing.reply import Call, Reply

MAX_REPEATS = 16
_FAILURES_BY_NOTICE: Mapping[str, FailureKind] = {
    "invalid_call": "invalid_call",
    "unknown_tool": "unknown_tool",
    "not_a_call": "unnamed_call",
}
# The parser reports a call that follows an invalid one as `quoted_call`.
_REJECTED_CALL_NOTICES = frozenset({*_FAILURES_BY_NOTICE, "quoted_call"})


class TextMode(Enum):
    """How an attempt's text and reasoning are sent."""

    STREAMED = auto()
    BUFFERED = auto()  # a structured answer, which is sent once it has been validated
    ANSWER_ONLY = auto()  # reasoning is dropped, and text is sent at the end unless the turn has calls


class ReplyFilter:
    """Filters one attempt. While `is_transparent`, the caller may bypass it for a delta with no `start_tag` in it."""

    def __init__(self, turn: Turn, text_mode: TextMode, *, is_retry: bool) -> None:
        self.received: list[Event] = []  # includes the bypassed deltas, which the caller appends
        self.failure: Failure | None = None
        self.finish: Finish | None = None
        self.is_call_loop = False
        self.start_tag = get_start_tag(turn.dialect) if turn.checks_calls else ""
        self._turn = turn
        self.text_mode = text_mode
        self._is_retry = is_retry
        self._needs_separator = is_retry  # until this attempt's first text
        self._earlier_calls = set(map(_get_fingerprint, turn.sent_calls))
        self._calls: list[Call] = []  # the valid calls of this attempt
        self._distinct_calls: set[Call] = set()
        self._output: list[Event] = []
        self._call_events: list[Event] = []  # of the call in progress
        self._withheld: list[Event] = []  # from the suspect or the failed call onwards
        self._withheld_index = 0  # of its first event in `received`
        self._deferred: list[tuple[list[Event], bool]] = []  # from the first repeat on, each with whether it is one
        self._repeat_count = 0
        self._withheld_keys: set[str] = set()
        self._buffered_text: list[str] = []
        self._code_tracker = MarkdownCodeTracker()
        self._tracked_count = 0  # events of `received` that `_code_tracker` has read
        self._is_at_line_start = True

    @property
    def is_transparent(self) -> bool:
        is_holding = self._withheld or self._deferred or self._call_events or self._is_retry
        return not is_holding and self.text_mode is TextMode.STREAMED

    @property
    def has_ended(self) -> bool:
        return self.finish is not None or self.is_call_loop

    @property
    def has_calls(self) -> bool:
        """Whether the turn has a call, or this attempt has started one."""
        return bool(self._turn.sent_calls or self._withheld) or any(type(each) is CallStart for each in self.received)

    @property
    def has_answer(self) -> bool:
        texts = (event.text for event in self.received if type(event) is Text)
        return bool(self._turn.sent_calls) or not all(map(str.isspace, texts)) or self.has_calls  # cheapest first

    @property
    def kept_events(self) -> list[Event]:
        """The events before the failed call."""
        return self.received[: self._withheld_index] if self._withheld else self.received

    @property
    def kept_text(self) -> str:
        return "".join([event.text for event in self.kept_events if type(event) is Text])

    @property
    def kept_calls(self) -> list[Call]:
        return self._calls

    async def filter_events(self, events: list[Event]) -> list[Event]:
        """Return the events to send now. `Finish` is never among them: it is stored in `finish`."""
        for event in events:
            if isinstance(event, Finish):
                self.finish = event
            elif self._turn.checks_calls and not self.is_call_loop:
                for fragment in self._split_at_start_tag(event):
                    await self._check_event(fragment)
            elif not self.is_call_loop:
                self.received.append(event)
                self._emit_events([event])
        output, self._output = self._output, []
        return output

    def finish_attempt(self, *, may_be_empty: bool) -> list[Event]:
        """Set `failure`, and return the buffered events that are to be sent. Call it once, after the last event."""
        is_truncated = self.finish is None or self.finish.reason == "length"
        if self._withheld:
            self._resolve_withheld(is_truncated=is_truncated)
        self.is_call_loop |= bool(self._deferred) and is_truncated
        deferred, self._deferred = self._deferred, []
        for events, is_repeat in deferred:
            is_cut = isinstance(events[0], Notice) and events[0].kind == "cut_call"
            if not (self.is_call_loop and (is_repeat or is_cut)):
                self._emit_events(events)
        if self.is_call_loop and not self.failure:
            self._output.append(Failure("call_loop").build_notice("repeats_dropped"))
        if not (self.failure or is_truncated or may_be_empty):
            has_reasoning = any(type(event) is Reasoning for event in self.received)
            self.failure = Failure("no_answer" if has_reasoning else "empty_reply")
        is_apology = self.text_mode is TextMode.ANSWER_ONLY and self._turn.sent_calls
        if self._buffered_text and not (self.failure or is_apology):
            self._emit_text("".join(self._buffered_text))
        return self._output

    def release_withheld(self) -> list[Event]:
        """Return the withheld events as the model wrote them, except any other call that failed to parse."""
        self._output, withheld, self._withheld = [], self._withheld, []
        groups: list[list[Event]] = []
        for event in withheld:
            if isinstance(event, CallStart) or not groups or isinstance(groups[-1][-1], CallEnd):
                groups.append([])
            groups[-1].append(event)
        for group in groups:
            is_repeat = self.is_call_loop and Reply.from_events(group).calls[:1] in (
                [call] for call in self._turn.sent_calls
            )
            if isinstance(group[0], CallStart) and self._turn.can_call and not is_repeat:
                self._emit_events(group)
        return self._output

    # Finding a failed call

    def _split_at_start_tag(self, event: Event) -> list[Event]:
        if not (self.start_tag and type(event) is Text and self.start_tag in event.text) or self._withheld:
            return [event]
        pattern = rf"(?<!\s)(?=\s*{re.escape(self.start_tag)})"
        return [Text(text) for text in re.split(pattern, event.text) if text]

    async def _check_event(self, event: Event) -> None:
        self.received.append(event)
        if self._withheld:
            self._withheld.append(event)
            self._detect_withheld_loop(event)
        elif self._call_events or isinstance(event, CallStart):
            self._call_events.append(event)
            if isinstance(event, CallEnd):
                await self._check_call()
            return
        elif self._is_suspect(event):
            self._withheld, self._withheld_index = [event], len(self.received) - 1
        else:
            self._emit_events([event])
            return
        if self.failure is None and isinstance(event, Text):
            self._judge_suspect()

    def _detect_withheld_loop(self, event: Event) -> None:
        """Count repeats after a failed call too, or a loop would run to the token limit unseen."""
        is_failure_notice = isinstance(event, Notice) and event.kind in _REJECTED_CALL_NOTICES
        if isinstance(event, CallArguments) or is_failure_notice:
            if (
                key := repr(replace(event, index=0) if isinstance(event, CallArguments) else event)
            ) in self._withheld_keys:
                self._count_repeat()
            self._withheld_keys.add(key)

    def _count_repeat(self) -> None:
        self._repeat_count += 1
        self.is_call_loop = self._repeat_count >= MAX_REPEATS

    def _is_suspect(self, event: Event) -> bool:
        if isinstance(event, Notice):
            return event.kind in _FAILURES_BY_NOTICE and not self._is_in_code()
        if not (self.start_tag and isinstance(event, Text) and event.text.lstrip().startswith(self.start_tag)):
            return False
        previous = self.received[-2] if len(self.received) > 1 else None
        if (isinstance(previous, Notice) and previous.kind == "quoted_call") or self._is_in_code():
            return False
        return self._is_at_line_start or "\n" in event.text.partition(self.start_tag)[0]

    def _is_in_code(self) -> bool:
        """Return whether the content before the latest event has left Markdown code open."""
        for event in self.received[self._tracked_count : -1]:
            if isinstance(event, Text):
                self._code_tracker.add_text(event.text)
                self._is_at_line_start = event.text.endswith("\n")
        self._tracked_count = len(self.received) - 1
        return self._code_tracker.copy().is_open()

    def _judge_suspect(self) -> None:
        """Release the suspect or set `failure`, unless too little of its text has arrived."""
        first, text = self._withheld[0], self._get_withheld_text().lstrip()
        is_reported = isinstance(first, Notice)
        if not text or (not is_reported and text == self.start_tag):
            return
        if text.startswith("`") or (not is_reported and text.startswith(f"{self.start_tag} ")):
            self._release_suspect()
        else:
            self.failure = Failure(_FAILURES_BY_NOTICE[first.kind] if isinstance(first, Notice) else "unnamed_call")

    def _release_suspect(self) -> None:
        withheld, self._withheld, self.failure = self._withheld, [], None
        self._emit_events(withheld)

    def _get_withheld_text(self) -> str:
        return "".join([event.text for event in self._withheld if isinstance(event, Text)])

    def _resolve_withheld(self, *, is_truncated: bool) -> None:
        """Complete `failure`, now that all of the failed call's text has arrived."""
        first, text = self._withheld[0], self._get_withheld_text().strip()
        later_names = frozenset(name for name in map(_get_called_name, self._withheld[1:]) if name is not None)
        if self.failure and self.failure.kind == "schema_violation":
            self.failure = replace(self.failure, later_tool_names=later_names)
            return
        kind = _FAILURES_BY_NOTICE[first.kind] if isinstance(first, Notice) else "unnamed_call"
        if (
            kind == "unnamed_call" and is_truncated and not self.is_call_loop
        ):  # the token limit cut the header, and would cut it again
            self._release_suspect()
            return
        call, detail = self._turn.parse_first_call(text), first.message if isinstance(first, Notice) else ""
        if isinstance(first, Notice) and kind == "unknown_tool" and not (call and call.name == first.raw):
            call = Call(first.raw, "", "invalid")
        elif isinstance(first, Notice) and kind == "invalid_call":
            if AMBIGUOUS_VALUE_ERROR in detail or (self.start_tag and self.start_tag in first.raw[1:]):
                kind = "ambiguous_call"
            name = call.name if call else first.tool_name
            call, text = Call(name, "", "invalid") if name else None, text or first.raw
        self.failure = Failure(kind, None if kind == "unnamed_call" else call, text, detail, later_names)

    async def _check_call(self) -> None:
        events, self._call_events = self._call_events, []
        start, end = events[0], events[-1]
        assert isinstance(start, CallStart)
        assert isinstance(end, CallEnd)
        written = "".join([event.text for event in events if isinstance(event, CallArguments)])
        call = Call(start.name, written, end.status, end.id or start.id)
        if end.status == "complete" and (schema := self._turn.schemas.get(call.name)):
            arguments, error = await check_arguments(written, schema)
            if error:
                self.failure = Failure("schema_violation", call, detail=error)
                self._withheld, self._withheld_index = events, len(self.received) - len(events)
                return
            if arguments != written:
                call = replace(call, arguments=arguments)
                notices = [event for event in events if isinstance(event, Notice) and event.kind != "misfit"]
                notices.append(Failure("wrong_type", call).build_notice("conversion"))
                events = [start, CallArguments(start.index, arguments), *notices, end]
        self._accept_call(call, events)

    def _accept_call(self, call: Call, events: list[Event]) -> None:
        if self._earlier_calls and _get_fingerprint(call) in self._earlier_calls:
            self._count_repeat()  # the retry restates a call that the client already has
            return
        if not self._turn.can_call:
            return
        if call in self._distinct_calls:
            self._deferred.append((events, True))
            self._count_repeat()
        else:
            self._calls.append(call)
            self._distinct_calls.add(call)
            self._emit_events(events)

    # Sending

    def _emit_events(self, events: list[Event]) -> None:
        """Send or buffer `events`, which are one whole call or have none."""
        if self._deferred:
            self._deferred.append((events, False))
        elif isinstance(events[0], CallStart) and self._turn.checks_calls:
            index = len(self._turn.sent_calls)
            self._turn.sent_calls += Reply.from_events(events).calls
            self._output += events if index == events[0].index else [_set_index(event, index) for event in events]
        else:
            for event in events:
                if isinstance(event, Text) and self.text_mode is not TextMode.STREAMED:
                    self._buffered_text.append(event.text)
                elif isinstance(event, Text) and self._needs_separator:
                    self._emit_text(event.text)
                elif not (isinstance(event, Reasoning) and self.text_mode is TextMode.ANSWER_ONLY):
                    self._output.append(event)

    def _emit_text(self, text: str) -> None:
        """Send `text`. The first text of a retry starts a new paragraph, or else loses its leading padding."""
        if self._needs_separator:
            if not (text := text.lstrip()):
                return
            text, self._needs_separator = "\n\n" * self._turn.has_sent_text + text, False
        self._output.append(Text(text))


def _get_called_name(event: Event) -> str | None:
    """Return the offered tool whose call `event` starts or reports, "" for any other call, or None if it is no call."""
    if isinstance(event, Notice):
        return event.tool_name if event.kind in _REJECTED_CALL_NOTICES else None
    return event.name if isinstance(event, CallStart) else None


def _set_index(event: Event, index: int) -> Event:
    return replace(event, index=index) if isinstance(event, CallStart | CallArguments | CallEnd) else event


def _get_fingerprint(call: Call) -> tuple[str, str]:
    """Return a key that is equal for calls that differ only in whitespace and key order."""
    with suppress(ValueError, RecursionError):
        return call.name, json.dumps(json.loads(call.arguments), sort_keys=True)
    return call.name, call.arguments
