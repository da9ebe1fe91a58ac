"""The policy that accepts or rejects tool calls. Parsers report facts, and the two tables here decide.

A call is evaluated twice. Once its name is parsed, `_DISPOSITION_RULES` assigns a disposition from its context and
name. Once its text ends, `_CALL_OUTCOMES` maps that disposition and the call's status to an action. For example:

    The form is:                      the tool is offered, but the call is in a code fence, so it is TENTATIVE
    ```
    <tool_call>{"name": "ls"}</...    it is complete, so it is DEFERRED
    ```
    Shall I?                          text follows, so the emitter outputs the tentative call as text

The markers around calls are markup if any call of their section is accepted, and text if none is. A `CallDispatcher`
buffers them until that is known.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Final, NamedTuple

from tailrace.parsing.call_builder import CallBuilder
from tailrace.parsing.event_emitter import EventEmitter
from tailrace.parsing.events import CallStatus, EndReason, Notice
from tailrace.parsing.patterns import MAX_HEADER_LENGTH, WHITESPACE
from tailrace.parsing.tools import ToolSet


@dataclass(frozen=True, slots=True)
class CallPolicy:
    """The `Parser` options that control which calls are accepted, and whether they are buffered."""

    tool_set: ToolSet
    allows_unknown_tools: bool
    buffers_calls: bool


class CallMarking(Enum):
    MARKED = auto()  # a marker precedes the call
    UNMARKED_BY_DESIGN = auto()  # no marker, and the dialect writes none
    MARKER_MISSING = auto()  # no marker, although the dialect has one


class CallContext(NamedTuple):
    """The context of a call, as known at the end of its name."""

    marking: CallMarking
    is_wrapper_missing: bool
    is_in_code: bool
    is_external_namespace: bool  # addressed outside the client's namespace, like a built-in tool
    has_own_message: bool  # and an end tag delimits the previous message


class CallDisposition(Enum):
    STREAMED = auto()  # emitted incrementally
    BUFFERED = auto()  # emitted once it is complete
    TENTATIVE = auto()  # accepted only if it ends the reply
    EXTRA = auto()  # exceeds the limit of one call
    TEXT = auto()  # not a call


class _CallFacts(NamedTuple):
    context: CallContext
    is_offered: bool
    follows_calls: bool  # of an earlier section
    is_in_reasoning: bool
    follows_invalid_call: bool  # an earlier call was invalid or truncated
    is_call_allowed: bool  # the reply may have one more call
    is_buffered: bool  # `calls="whole"`

    @property
    def is_marked(self) -> bool:
        return self.context.marking is CallMarking.MARKED


class _DispositionRule(NamedTuple):
    predicate: Callable[[_CallFacts], bool]
    disposition: CallDisposition
    rejection_reason: str = ""  # for the notice, if the call is left as text


# The first rule that applies wins.
_DISPOSITION_RULES: Final = (
    _DispositionRule(
        lambda facts: (
            not facts.is_offered and (facts.is_in_reasoning or facts.context.marking is CallMarking.MARKER_MISSING)
        ),
        CallDisposition.TEXT,
    ),
    _DispositionRule(lambda facts: not facts.is_offered, CallDisposition.TEXT, "no such tool was offered"),
    _DispositionRule(lambda facts: facts.is_in_reasoning, CallDisposition.TENTATIVE, "it is inside reasoning"),
    _DispositionRule(
        lambda facts: facts.context.is_in_code, CallDisposition.TENTATIVE, "it is an example in Markdown code"
    ),
    _DispositionRule(
        lambda facts: facts.follows_invalid_call and not facts.context.has_own_message,
        CallDisposition.TENTATIVE,
        "it may be quoted inside the preceding invalid call",
    ),
    _DispositionRule(
        lambda facts: facts.context.marking is CallMarking.MARKER_MISSING,
        CallDisposition.TENTATIVE,
        "it has no marker and does not end the reply",
    ),
    _DispositionRule(
        lambda facts: facts.follows_calls and not facts.is_marked,
        CallDisposition.TENTATIVE,
        "it has no marker and follows other calls",
    ),
    _DispositionRule(lambda facts: not facts.is_call_allowed, CallDisposition.EXTRA),
    _DispositionRule(lambda facts: facts.is_buffered, CallDisposition.BUFFERED),
    _DispositionRule(
        lambda facts: facts.follows_calls and facts.context.is_wrapper_missing, CallDisposition.BUFFERED
    ),  # may be a duplicate
    _DispositionRule(lambda facts: True, CallDisposition.STREAMED),
)


@cache
def _find_disposition_rule(facts: _CallFacts) -> _DispositionRule:
    return next(rule for rule in _DISPOSITION_RULES if rule.predicate(facts))


class _CallOutcome(Enum):
    CLOSED = auto()  # already streamed
    EMITTED = auto()
    DEFERRED = auto()
    DROPPED = auto()  # reported only in a notice
    TEXT = auto()


_CALL_OUTCOMES: Final = {
    CallDisposition.STREAMED: {
        "complete": _CallOutcome.CLOSED,
        "cut": _CallOutcome.CLOSED,
        "invalid": _CallOutcome.CLOSED,
    },
    CallDisposition.BUFFERED: {
        "complete": _CallOutcome.EMITTED,
        "cut": _CallOutcome.DROPPED,
        "invalid": _CallOutcome.TEXT,
    },
    CallDisposition.TENTATIVE: {
        "complete": _CallOutcome.DEFERRED,
        "cut": _CallOutcome.TEXT,
        "invalid": _CallOutcome.TEXT,
    },
    CallDisposition.EXTRA: {
        "complete": _CallOutcome.DROPPED,
        "cut": _CallOutcome.DROPPED,
        "invalid": _CallOutcome.DROPPED,
    },
    CallDisposition.TEXT: {"complete": _CallOutcome.TEXT, "cut": _CallOutcome.TEXT, "invalid": _CallOutcome.TEXT},
}


def get_call_status(call: CallBuilder, is_closed: bool, end: EndReason | None) -> CallStatus:
    """Return the call's status. `end` is None unless the body parser reached the end of generation."""
    if not is_closed and end not in (None, "stop"):
        return "cut"
    return "complete" if is_closed and not call.error else "invalid"


class _PendingSegment(NamedTuple):
    raw: str
    is_marker: bool
    notice: Notice | None = None


class CallDispatcher:
    """Applies the call policy to one section, and routes its calls, markers and text to the emitter."""

    def __init__(self, emitter: EventEmitter, policy: CallPolicy) -> None:
        self.disposition = CallDisposition.TEXT  # of the latest call
        self._emitter = emitter
        self._policy = policy
        self._rejection_reason = ""
        self._may_be_duplicate = False
        self._follows_calls = emitter.has_calls
        self._accepted_disposition: CallDisposition | None = None
        self._pending_segments: list[_PendingSegment] = []

    # Calls

    def decide_disposition(self, call: CallBuilder, context: CallContext) -> None:
        """Set `disposition` for a call whose name is complete, and start the call if it is streamed."""
        emitter, policy, written_name = self._emitter, self._policy, call.name
        name = policy.tool_set.resolve_name(written_name, exact=context.is_external_namespace)
        if name:
            call.name, call.schema = name, policy.tool_set.get_schema(name)
            if name != written_name:
                call.add_notice(
                    "drift", written_name, f"The model wrote the name {written_name}, which was read as {name}."
                )
        is_marked = context.marking is CallMarking.MARKED
        self._may_be_duplicate = self._follows_calls and (context.is_wrapper_missing or not is_marked)
        is_offered = bool(name) or (policy.allows_unknown_tools and is_marked and bool(written_name))
        in_reasoning = emitter.channel is emitter.reasoning
        facts = _CallFacts(
            context,
            is_offered,
            self._follows_calls,
            in_reasoning,
            emitter.has_invalid_call,
            emitter.can_accept_call,
            policy.buffers_calls,
        )
        _, self.disposition, self._rejection_reason = _find_disposition_rule(facts)
        if self.disposition is CallDisposition.STREAMED:
            self._accept_section()
            emitter.start_call(call)

    def finish_call(self, call: CallBuilder, status: CallStatus, raw: str) -> None:
        """Apply the outcome for a call that has ended. `raw` is its text, unless it was streamed."""
        emitter, outcome = self._emitter, _CALL_OUTCOMES[self.disposition][status]
        emitter.has_invalid_call |= status != "complete"
        emitter.has_truncated_call |= status == "cut" and outcome is not _CallOutcome.TEXT
        if outcome is _CallOutcome.TEXT:
            self._emit_as_text(call, raw, self._build_rejection_notice(call, raw))
        elif outcome is _CallOutcome.DROPPED and self.disposition is CallDisposition.EXTRA:
            self._drop_call(
                "extra_call", raw, f"The call to {call.name} was left out, because only one call was allowed."
            )
        elif outcome is _CallOutcome.DROPPED:
            self._drop_call("cut_call", raw, _build_failure_notice(call, status).message, call.name)
        elif self._may_be_duplicate and emitter.is_duplicate_call(call):
            self.disposition = CallDisposition.EXTRA
            self._drop_call(
                "echoed_call", raw, f"The call to {call.name} only repeats an earlier one, and was left out."
            )
        elif outcome is _CallOutcome.DEFERRED:
            self._accept_section()
            emitter.defer_tentative_call(raw, call, self._build_rejection_notice(call, raw))
        else:
            if outcome is _CallOutcome.EMITTED:
                self._accept_section()
                emitter.start_call(call)
            emitter.end_call(call, status, None if status == "complete" else _build_failure_notice(call, status))

    def reject_unnamed_call(self, call: CallBuilder, raw: str, *, is_marked: bool, resembles_call: bool) -> None:
        """Emit `raw` as text: it started like a call, but no name was parsed."""
        self._emitter.has_invalid_call |= is_marked and bool(call.keys)
        self._emit_as_text(call, raw, Notice("not_a_call", self._get_prefix() + raw) if resembles_call else None)

    def reject_call_prefix(self, header: str) -> None:
        """Report a call marker that is not followed by a valid call header."""
        raw = self._get_prefix() + header
        self._emitter.reject_tentative_calls()
        self._emitter.emit_notice(Notice("not_a_call", raw), len(raw))

    def _build_rejection_notice(self, call: CallBuilder, raw: str) -> Notice | None:
        if self.disposition is CallDisposition.BUFFERED:
            return Notice("invalid_call", raw, _build_failure_notice(call, "invalid").message, call.name)
        if not self._rejection_reason:
            return None
        message = f"The call to {call.name} was left as text, because {self._rejection_reason}."
        if self.disposition is CallDisposition.TEXT:
            return Notice("unknown_tool", call.name, message)
        return Notice("quoted_call", raw, message, call.name)

    def _emit_as_text(self, call: CallBuilder, raw: str, notice: Notice | None) -> None:
        self.disposition = CallDisposition.TEXT
        if notice:
            self._emitter.reject_tentative_calls()
            self._emitter.emit_notice(notice, call.stop - call.start, call.start)
        self.add_text(raw)

    def _drop_call(self, kind: str, raw: str, message: str, tool_name: str = "") -> None:
        prefix = self._get_prefix()
        if prefix:
            self._pending_segments = []
        self._accept_section()
        self._emitter.drop_text(Notice(kind, prefix + raw, message, tool_name))

    # Text and markers around calls

    def add_text(self, raw: str) -> None:
        if self._accepted_disposition is CallDisposition.TENTATIVE and raw.strip(WHITESPACE):
            self._accepted_disposition = None  # text rejects the preceding tentative calls
        if self._accepted_disposition:
            self._emitter.write_text(raw)
        elif raw:
            self._pending_segments.append(_PendingSegment(raw, False))

    def add_marker(self, raw: str, *, is_drift: bool = False) -> None:
        if raw:
            self._route_marker(raw, Notice("drift", raw) if is_drift else None)

    def add_call_end_marker(self, raw: str, *, is_drift: bool = False) -> None:
        """Add markup that belongs to the latest call. It is text if that call was left as text."""
        if self.disposition is CallDisposition.TEXT:
            self.add_text(raw)
        else:
            self.add_marker(raw, is_drift=is_drift)

    @property
    def is_prefix_too_long(self) -> bool:
        return (
            bool(self._pending_segments)
            and sum([len(segment.raw) for segment in self._pending_segments]) > MAX_HEADER_LENGTH
        )

    def flush_pending(self) -> None:
        if self._pending_segments:
            self._emitter.write_text("".join([segment.raw for segment in self._pending_segments]))

    def _route_marker(self, raw: str, notice: Notice | None) -> None:
        if not self._accepted_disposition:
            self._pending_segments.append(_PendingSegment(raw, True, notice))
        elif self._accepted_disposition is CallDisposition.TENTATIVE:
            self._emitter.defer_tentative_call(raw)
        else:
            self._emitter.write_markup(raw, notice)

    def _get_prefix(self) -> str:
        """Return the markers before the section's first call."""
        is_first = all(segment.is_marker or not segment.raw.strip(WHITESPACE) for segment in self._pending_segments)
        return "".join([segment.raw for segment in self._pending_segments]) if is_first else ""

    def _accept_section(self) -> None:
        pending_segments, self._pending_segments = self._pending_segments, []
        if self.disposition is not CallDisposition.TENTATIVE:
            self._emitter.reject_tentative_calls()
        self._accepted_disposition = self.disposition
        for raw, is_marker, notice in pending_segments:
            if is_marker:
                self._route_marker(raw, notice)
            else:
                self._emitter.write_text(raw)
        if self.disposition is not CallDisposition.TENTATIVE:
            self._emitter.write_markup()


def _build_failure_notice(call: CallBuilder, status: CallStatus) -> Notice:
    if status == "cut":
        return Notice("cut_call", "", f"Generation ended in the middle of the call to {call.name}.", call.name)
    return Notice("invalid_call", "", f"{call.name} {call.error or 'has malformed or incomplete arguments'}.")
