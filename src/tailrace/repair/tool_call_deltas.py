r"""Accumulates upstream-parsed tool calls from `delta.tool_calls`, tolerating omitted and repeated fields.

A delta belongs to the latest call with its index and id, if it has them. It starts a new call if there is no such call,
or if it has a name that the call cannot accept. So these are two calls, although the index repeats:

    {"index": 0, "function": {"name": "tide", "arguments": "{\"port\": "}}
    {"index": 0, "function": {"name": "tide", "arguments": "\"Wick\"}"}}      the arguments are open: a repeated name
    {"index": 0, "function": {"name": "tide", "arguments": "{\"port\": "}}    they had closed: another call

Arguments are forwarded unchanged, except that the final `}` is buffered until the call ends and they parse as JSON.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tailrace.parsing.call_policy import CallPolicy
from tailrace.parsing.events import CallStatus, Notice
from tailrace.parsing.patterns import WHITESPACE
from tailrace.repair.call_names import parse_markup_arguments, split_name_markup
from tailrace.repair.fragments import CumulativeFragmentFilter, SurrogateJoiner

_STRUCTURAL_CHARACTERS = re.compile(r'[{}"\\]')
_STANDARD_FIELDS = frozenset({"index", "id", "type", "function", "custom"})


@dataclass(eq=False, slots=True)
class PendingCall:
    """A tool call waiting to be sent, either extracted from text or parsed by the upstream."""

    name: str = ""
    id: str = ""
    is_from_upstream: bool = False
    is_custom: bool = False  # its arguments are free text
    arguments: list[str] = field(default_factory=list)  # the fragments that may be sent
    status: CallStatus | None = None  # None until the call ends
    notice: Notice | None = None  # why it is not complete, or how it was repaired
    extra_fields: dict[str, Any] = field(default_factory=dict)  # vendor fields not yet sent
    repeated_call: "PendingCall | None" = None  # an earlier call with the same index and id; this may be a resend


class _JsonObjectScanner:
    """Incrementally scans JSON text that should be one object, forwarding it up to the closing brace."""

    def __init__(self, sent: list[str]) -> None:
        self.is_closed = False
        self.buffered: list[str] = []
        self._sent = sent
        self.is_blank = self._is_empty = True  # no text; no text between the braces
        self._depth = 0
        self._in_string = self._is_escaped = False

    @property
    def is_placeholder(self) -> bool:
        """Whether the text is `{}`, which some servers send before the real arguments."""
        return self.is_closed and self._is_empty

    def feed(self, text: str) -> None:
        start = text.lstrip(WHITESPACE)
        if self.is_placeholder and start.startswith("{"):
            self.is_closed, self.buffered, self._depth, text = False, [], 1, start[1:]
        elif self.is_blank and start:
            self.is_blank = False
            if start[0] == "{":
                self._sent.append("".join(self.buffered) + text[: len(text) - len(start) + 1])
                self.buffered, self._depth, text = [], 1, start[1:]
        end = self._find_closing_brace(text) if self._depth else 0
        if end:
            self._sent.append(text[:end])
            self._is_empty = self._is_empty and not text[:end].strip(WHITESPACE)
        if text[end:]:
            self.buffered.append(text[end:])

    def _find_closing_brace(self, text: str) -> int:
        escaped_offset = 0 if self._is_escaped else -1
        for match in _STRUCTURAL_CHARACTERS.finditer(text):
            char, offset = match[0], match.start()
            if offset == escaped_offset:
                continue
            if char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                escaped_offset = offset + 1 if char == "\\" else escaped_offset
            elif char != "\\":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    self.is_closed = True
                    return offset
        self._is_escaped = escaped_offset == len(text)
        return len(text)


class _UpstreamCall:
    def __init__(self, index: int | None, policy: CallPolicy) -> None:
        self.index = index
        self.written_name = ""  # as sent by the upstream, possibly with markup
        self._name_markup = ""
        self._policy = policy
        self._surrogate_joiner = SurrogateJoiner()
        self._cumulative_filter = CumulativeFragmentFilter()
        self.id = ""  # the upstream's id, which a generated id may replace in `call`
        self.call = PendingCall(is_from_upstream=True)
        self.scanner = _JsonObjectScanner(self.call.arguments)
        self.is_renamed = False  # the name changed after the arguments had started
        self.next_name = ""  # a name received after the arguments closed: a repeat, or the next call's

    @property
    def has_arguments(self) -> bool:
        return bool(self.call.arguments) or not self.scanner.is_blank

    def add_name(self, name: str) -> None:
        if name == self.written_name:
            self.next_name = name if self.scanner.is_closed else ""
            return
        previous_name = self.call.name
        self.written_name = name if name.startswith(self.written_name) else self.written_name + name
        self.call.name, self._name_markup = split_name_markup(self.written_name, self._policy.tool_set)
        self.is_renamed |= previous_name not in ("", self.call.name) and self.has_arguments

    def add_arguments(self, text: str) -> None:
        text = self._surrogate_joiner.feed(text)
        if self.call.is_custom:
            self.call.arguments.append(text)
            return
        if self.scanner.is_placeholder and text.lstrip(WHITESPACE).startswith("{"):
            self._cumulative_filter = CumulativeFragmentFilter()  # the real arguments start here
        if self.scanner.is_placeholder or not self.scanner.is_closed:
            text = text and self._cumulative_filter.feed(text)
        if text:
            self.scanner.feed(text)

    def _flush_ambiguous_fragments(self, *, is_truncated: bool) -> None:
        """Treat the buffered fragments as cumulative if the last is a JSON object, and the call was not truncated."""
        if fragments := self._cumulative_filter.ambiguous_fragments:
            is_cumulative = not is_truncated and isinstance(try_parse_json(fragments[-1]), dict)
            self.scanner.feed(self._cumulative_filter.flush(is_cumulative=is_cumulative))

    def _recover_arguments_from_name(self) -> bool:
        """Use the arguments in the name's markup if the upstream sent none. Return False if any would be lost."""
        arguments = parse_markup_arguments(self.call.name, self._name_markup, self._policy)
        if arguments == "{}":
            return True
        if self.scanner.is_blank or self.scanner.is_placeholder:
            self.scanner.feed(arguments or "")
            return arguments is not None
        upstream_arguments = try_parse_json("".join([*self.call.arguments, *self.scanner.buffered]))
        if arguments is None or not isinstance(upstream_arguments, dict):
            return True
        return all(name in upstream_arguments for name in try_parse_json(arguments))

    def finalize(self, *, is_truncated: bool, is_last: bool, needs_arguments: bool) -> None:
        """Set the call's status. An unclosed last call is truncated, regardless of the upstream's finish reason."""
        self._flush_ambiguous_fragments(is_truncated=is_truncated and is_last)
        has_lost_arguments = bool(self._name_markup) and not self._recover_arguments_from_name()
        call, buffered = self.call, "".join(self.scanner.buffered)
        if call.is_custom:
            call.status = "cut" if is_truncated and is_last else "complete"
            return
        sent = "".join(call.arguments)
        suffix = (
            None
            if self.is_renamed or has_lost_arguments or not call.name
            else self._get_closing_suffix(sent, buffered, is_truncated and is_last)
        )
        if needs_arguments and (self.scanner.is_blank or (self.scanner.is_placeholder and is_truncated and is_last)):
            suffix = None  # the real arguments never arrived
        if suffix is not None:
            call.arguments.append(suffix)
            call.status = "complete"
            call.notice = None if suffix == buffered else Notice("repair", buffered)
            if self._name_markup:
                call.notice = Notice("repair", self.written_name, "Markup was removed from the call's name.")
            return
        is_open = self.scanner.is_placeholder or (not self.scanner.is_closed and (bool(sent) or self.scanner.is_blank))
        call.status = "cut" if is_open and (is_truncated or (is_last and bool(sent))) else "invalid"
        call.arguments += [] if sent else ["{"]  # clients treat empty arguments as `{}`
        if call.status == "cut":
            call.notice = Notice("cut_call", "", f"The reply ended in the middle of the call to {call.name}.")
        else:
            call.notice = Notice("invalid_call", buffered, f"The call to {call.name} has arguments that do not parse.")

    def _get_closing_suffix(self, sent: str, buffered: str, is_truncated: bool) -> str | None:
        """Return the suffix that completes the arguments, or None if they are invalid."""
        if not sent:
            if buffered.strip(WHITESPACE) in ("", "null"):
                return None if is_truncated else "{}"
            encoded = try_parse_json(buffered)
            return encoded if isinstance(encoded, str) and isinstance(try_parse_json(encoded), dict) else None
        is_resent = buffered[1:].strip(WHITESPACE) in (f"{sent}}}".strip(WHITESPACE), "{}")
        suffix = "}" if is_resent else buffered
        return suffix if isinstance(try_parse_json(sent + suffix), dict) else None


class ToolCallAccumulator:
    """Accumulates one choice's upstream calls. `new_calls` collects new calls, and `notices` reports late deltas."""

    def __init__(self, policy: CallPolicy) -> None:
        self.new_calls: list[PendingCall] = []
        self.notices: list[Notice] = []
        self._policy = policy
        self._tool_set = policy.tool_set
        self._latest_calls: dict[tuple[int | None, str], _UpstreamCall] = {}  # by (index, id); each is optional
        self._open_calls: deque[_UpstreamCall] = deque()

    def add_delta(self, call_delta: Mapping[str, Any]) -> PendingCall:
        """Process one tool call delta, and return the call that it belongs to."""
        is_custom = isinstance(call_delta.get("custom"), dict)
        function = call_delta.get("custom" if is_custom else "function")
        function = function if isinstance(function, dict) else {}
        index = call_delta["index"] if isinstance(call_delta.get("index"), int) else None
        id, name = str(call_delta.get("id") or ""), str(function.get("name") or "")
        raw_arguments = function.get("input" if is_custom else "arguments")
        text = (
            raw_arguments
            if isinstance(raw_arguments, str)
            else ""
            if raw_arguments is None
            else json.dumps(raw_arguments, ensure_ascii=False)
        )
        upstream_call = self._get_or_create_call(index, id, name, text)
        call = upstream_call.call
        upstream_call.id, call.id, call.is_custom = upstream_call.id or id, call.id or id, call.is_custom or is_custom
        self._latest_calls |= dict.fromkeys([(index, id), (index, ""), (None, id), (None, "")], upstream_call)
        call.extra_fields |= {key: value for key, value in call_delta.items() if key not in _STANDARD_FIELDS}
        if extra_fields := {key: value for key, value in function.items() if key not in ("name", "arguments", "input")}:
            call.extra_fields["custom" if is_custom else "function"] = extra_fields
        if name:
            upstream_call.add_name(name)
        if call.status:
            if text.strip(WHITESPACE):
                self.notices.append(Notice("dropped", text, f"The call to {call.name} got arguments after it ended."))
        else:
            upstream_call.add_arguments(text)
        return call

    def finalize_closed_calls(self) -> None:
        """Finalize the calls whose arguments have closed. Called when other output starts."""
        while (
            self._open_calls
            and self._open_calls[0].scanner.is_closed
            and not self._open_calls[0].scanner.is_placeholder
        ):
            if not self._open_calls[0].call.name:
                return
            self._finalize_call(self._open_calls.popleft(), is_truncated=False, is_last=False)

    def finalize_all_calls(self, *, is_truncated: bool) -> None:
        for upstream_call in self._open_calls:
            self._finalize_call(upstream_call, is_truncated=is_truncated, is_last=upstream_call is self._open_calls[-1])
        self._open_calls.clear()

    def _finalize_call(self, upstream_call: _UpstreamCall, *, is_truncated: bool, is_last: bool) -> None:
        name = self._tool_set.resolve_name(upstream_call.call.name, exact=True)
        needs_arguments = name is not None and bool(self._tool_set.get_schema(name).required)
        upstream_call.finalize(is_truncated=is_truncated, is_last=is_last, needs_arguments=needs_arguments)

    def _get_or_create_call(self, index: int | None, id: str, name: str, text: str) -> _UpstreamCall:
        upstream_call = self._latest_calls.get((index, id)) or self._latest_calls.get((index, ""))
        if upstream_call and not self._is_new_call(upstream_call, id, name, text):
            return upstream_call
        self.finalize_closed_calls()
        new_call = _UpstreamCall(index, self._policy)
        if upstream_call:
            new_call.add_name("" if name else upstream_call.next_name)
            new_call.call.repeated_call = upstream_call.call if id and id == upstream_call.id else None
        self._open_calls.append(new_call)
        self.new_calls.append(new_call.call)
        return new_call

    def _is_new_call(self, upstream_call: _UpstreamCall, id: str, name: str, text: str) -> bool:
        call, start = upstream_call.call, text.lstrip(WHITESPACE)[:1]
        if name and call.name and start in ("", "{"):
            if id and upstream_call.id and id != upstream_call.id:
                return True
            if name != upstream_call.written_name:
                are_known_tools = self._tool_set.resolve_name(call.name, exact=True) and self._tool_set.resolve_name(
                    name, exact=True
                )
                return upstream_call.has_arguments or bool(are_known_tools)
        if upstream_call.scanner.is_placeholder:  # with no index or id, each complete delta is a separate call
            return bool(name and start and upstream_call.index is None and not upstream_call.id)
        return upstream_call.scanner.is_closed and start == "{" and bool(name or upstream_call.next_name)


def try_parse_json(text: str, parse_number: Callable[[str], Any] = float) -> Any:
    """Return the value of JSON `text`, or None if invalid. Numbers default to `float`, as `int` rejects long ones."""
    try:
        return json.loads(text, parse_constant=_reject_constant, parse_int=parse_number, parse_float=parse_number)
    except (ValueError, RecursionError):
        return None


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
