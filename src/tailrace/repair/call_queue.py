"""Emits a response's text and tool calls in start order, one call at a time, without duplicates.

Every API writer needs a call to end before anything else starts, but upstreams interleave them. So each new item joins
a queue. The item at the head is streamed, and the rest are buffered.

An upstream may also parse a call and leave its text in the content. A call with a duplicate candidate, which is a call
of the same name from the other source, is therefore buffered until the two can be compared. Each candidate matches at
most one duplicate, so a call that the model really made twice is still sent twice.
"""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context
from typing import Any

from tailrace.parsing.call_policy import CallPolicy
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Notice
from tailrace.repair.tool_call_deltas import PendingCall, try_parse_json

type _DuplicateCandidates = defaultdict[tuple[bool, str], dict[str, list[PendingCall]]]  # keyed by (source, name)
_EXACT_CONTEXT = Context(prec=MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[])


@dataclass
class CallQueue:
    policy: CallPolicy
    single_call: bool
    generate_id: Callable[[str, int], str]  # takes a call's name and index
    sent: list[PendingCall] = field(default_factory=list)
    call_indexes: dict[PendingCall, int] = field(default_factory=dict)  # into `sent`; duplicates share one
    newly_indexed_calls: list[PendingCall] = field(default_factory=list)  # the reader clears it
    has_truncated_call: bool = False
    _queue: deque[Event | PendingCall] = field(default_factory=deque)
    _extracted_name_counts: Counter[str] = field(default_factory=Counter)  # of the extracted calls in `_queue`
    _sent_fragment_count: int = 0  # argument fragments of the call at the head
    _used_ids: set[str] = field(default_factory=set)
    _unmatched_calls: _DuplicateCandidates = field(default_factory=lambda: defaultdict(dict))

    def enqueue_event(self, event: Event) -> None:
        self._queue.append(event)

    def enqueue_call(self, call: PendingCall) -> None:
        """Enqueue `call`. An upstream call precedes an unsent duplicate candidate, as the upstream may need its id."""
        insert_index = len(self._queue)
        if call.is_from_upstream and self._extracted_name_counts[call.name]:
            queued_calls = (
                (index, queued) for index, queued in enumerate(self._queue) if isinstance(queued, PendingCall)
            )
            candidates = (
                index
                for index, queued in queued_calls
                if not (queued.is_from_upstream or queued in self.call_indexes) and queued.name == call.name
            )
            insert_index = next(candidates, insert_index)
        if not call.is_from_upstream:
            self._extracted_name_counts[call.name] += 1
        self._queue.insert(insert_index, call)

    def drain_events(self) -> list[Event]:
        """Dequeue and return all events that can be sent now."""
        events: list[Event] = []
        while self._queue:
            head = self._queue[0]
            if not isinstance(head, PendingCall):
                events.append(head)
            elif not self._advance_call(head, events):
                break
            elif not head.is_from_upstream:
                self._extracted_name_counts[head.name] -= 1
            self._queue.popleft()
        return events

    def _advance_call(self, call: PendingCall, events: list[Event]) -> bool:
        """Append the sendable events of `call` to `events`. Return True if the call is finished."""
        if call not in self.call_indexes:
            if not (call.status or (call.name and call.arguments)):  # the name may be incomplete
                return False
            has_candidate, rejection = self._has_duplicate_candidate(call), self._get_rejection_notice(call)
            if not call.status and (has_candidate or rejection or self.policy.buffers_calls):
                return False
            if (
                notice := (self._match_duplicate(call) if has_candidate else None)
                or rejection
                or self._get_suppression_notice(call)
            ):
                events.append(notice)
                return True
            events.append(self._start_call(call))
        index = self.call_indexes[call]
        if text := "".join(call.arguments[self._sent_fragment_count :]):
            events.append(CallArguments(index, text))
        self._sent_fragment_count = len(call.arguments)
        if call.status:
            self.has_truncated_call |= call.status == "cut"
            self._unmatched_calls[call.is_from_upstream, call.name].setdefault(_normalize_arguments(call), []).append(
                call
            )
            events += [*filter(None, [call.notice]), CallEnd(index, call.status, call.id)]
        return call.status is not None

    def _start_call(self, call: PendingCall) -> CallStart:
        index = self.call_indexes[call] = len(self.sent)
        self.newly_indexed_calls.append(call)
        attempt = index
        while not call.id or call.id in self._used_ids:
            call.id, attempt = self.generate_id(call.name, attempt), attempt + 1
        self._used_ids.add(call.id)
        self.sent.append(call)
        self._sent_fragment_count = 0
        return CallStart(index, call.name, call.id)

    def _has_duplicate_candidate(self, call: PendingCall) -> bool:
        return (
            bool(self._unmatched_calls[not call.is_from_upstream, call.name]) or call.repeated_call in self.call_indexes
        )

    def _match_duplicate(self, call: PendingCall) -> Notice | None:
        """Return a notice if `call` is a duplicate. An incomplete call with a candidate counts as a corrupt copy."""
        normalized, candidates = _normalize_arguments(call), self._unmatched_calls[not call.is_from_upstream, call.name]
        key = normalized or next(iter(candidates), "")
        if (
            call.repeated_call
            and call.repeated_call in self.call_indexes
            and normalized in ("", _normalize_arguments(call.repeated_call))
            and not _has_different_string(call, call.repeated_call)
        ):
            original = call.repeated_call
        elif match := next(
            (other for other in candidates.get(key, ()) if not _has_different_string(call, other)), None
        ):
            original = match
            candidates[key].remove(match)
            if not candidates[key]:
                del candidates[key]
        else:
            return None
        self.call_indexes[call] = self.call_indexes[original]
        self.newly_indexed_calls.append(call)
        return Notice("echoed_call", _format_call(call), f"The upstream sent the call to {call.name} twice.")

    def _get_rejection_notice(self, call: PendingCall) -> Notice | None:
        tool_set = self.policy.tool_set
        if not call.name:
            return Notice("invalid_call", _format_call(call), "The upstream sent a call with no name.")
        if tool_set.is_restricted and not tool_set.resolve_name(call.name, exact=True):
            message = f"The call to {call.name} was dropped, because tool_choice does not allow it."
            return Notice("extra_call", _format_call(call), message)
        return Notice("extra_call", _format_call(call)) if self.single_call and self.sent else None

    def _get_suppression_notice(self, call: PendingCall) -> Notice | None:
        if not self.policy.buffers_calls or call.status == "complete":
            return None
        self.has_truncated_call |= call.status == "cut"
        cause = call.notice or Notice("cut_call", "")
        return Notice(cause.kind, _format_call(call) + cause.raw, cause.message, call.name)


def _format_call(call: PendingCall) -> str:
    return f"{call.name} {''.join(call.arguments)}"


def _normalize_arguments(call: PendingCall) -> str:
    """Return a comparison key that ignores parser differences: padding, and whether `3` is a string or a number.

    The key is empty for a call that is not complete.
    """
    arguments = try_parse_json("".join(call.arguments), _normalize_number) if call.status == "complete" else None
    if not isinstance(arguments, dict):
        return "".join(call.arguments) if call.is_custom else ""
    normalized = {
        key: _normalize_string(value) if isinstance(value, str) else value for key, value in arguments.items()
    }
    return json.dumps(normalized, sort_keys=True)


def _normalize_string(text: str) -> Any:
    value = try_parse_json(text, _normalize_number)
    return text.strip() if value is None else value


def _normalize_number(text: str) -> dict[str, str]:
    """Return an exact key for a JSON number. A `float` would make distinct 64-bit integers equal."""
    return {"\0number": str(_EXACT_CONTEXT.create_decimal(text).normalize(_EXACT_CONTEXT))}


def _has_different_string(call: PendingCall, other: PendingCall) -> bool:
    """Return whether an argument is a different string in each call, such as `"3.10"` and `"3.1"`."""
    first, second = (try_parse_json("".join(each.arguments)) for each in (call, other))
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return False
    pairs = ((value, second.get(name)) for name, value in first.items())
    return any(
        isinstance(left, str) and isinstance(right, str) and left.strip() != right.strip() for left, right in pairs
    )
