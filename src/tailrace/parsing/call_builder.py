"""The accumulator for a call that is being parsed: its arguments so far, and its notices."""

import json
import re
import sys
from itertools import groupby
from typing import Final, NamedTuple

from tailrace.parsing.events import CallArguments, CallEnd, CallStart, CallStatus, Event, Notice
from tailrace.parsing.literal_parser import convert_literal_to_json
from tailrace.parsing.offsets import OffsetMap, StretchKind
from tailrace.parsing.patterns import WHITESPACE
from tailrace.parsing.scanner import Scanner
from tailrace.parsing.schema import Schema

MALFORMED_KEY_ERROR: Final = "has a parameter whose name is missing, or is joined to its value"

_KEY_DELIMITER: Final = re.compile(r"[=:\s]")
_WRAPPER_KEYS: Final = ("arguments", "input", "parameters", "properties")
_NO_SCHEMA: Final = Schema(None)
_MAX_VALUE_PREFIX: Final = 1024  # characters kept per value, to compare the values of a duplicate key


class _LocatedNotice(NamedTuple):
    notice: Notice
    start: int
    stop: int


class CallBuilder:
    """Accumulates the fields of the arguments object. It writes the outer braces, so only it can make the JSON valid.

    Parsers write JSON and report notices to it. `call_policy` decides whether the call is emitted.
    """

    __slots__ = (
        "_buffer",
        "_dropped",
        "_dropped_range",
        "_duplicate_value",
        "_events",
        "_header_stop",
        "_index",
        "_is_passthrough",
        "_key",
        "_labeled_ranges",
        "_linked_until",
        "_notices",
        "_offset_map",
        "_remaining_prefix_length",
        "_scanner",
        "_value_prefixes",
        "_wrapper_key",
        "error",
        "has_fields",
        "id",
        "is_confirmed",
        "name",
        "schema",
        "start",
        "stop",
    )

    def __init__(self, scanner: Scanner, offset_map: OffsetMap | None) -> None:
        self.name = ""
        self.id: str | None = None
        self.schema = _NO_SCHEMA
        self.error = ""  # why the call is invalid even if its body closes; follows the tool name in a message
        self.is_confirmed = False  # its parser has already validated the text after it
        self.has_fields = False
        self.start = self._header_stop = self._linked_until = scanner.position
        self.stop = -1  # until the call's text ends
        self._scanner = scanner
        self._offset_map = offset_map
        self._events: list[Event] = []
        self._index = -1  # until streaming starts
        self._buffer: list[str] | None = []
        self._is_passthrough = False  # writes are emitted with no buffering or offset tracking
        self._wrapper_key = ""
        self._value_prefixes: dict[str, list[str]] = {}
        self._key = ""
        self._remaining_prefix_length = 0  # characters of the current value still to keep
        self._duplicate_value: list[str] | None = None  # the value of a duplicate key
        self._notices: dict[str, _LocatedNotice] = {}
        self._dropped: list[str] = []
        self._dropped_range = (0, 0)
        self._labeled_ranges: list[tuple[StretchKind, int, int]] = []

    # The arguments

    def add_key(self, key: str) -> None:
        """Start a field. Its key and its value are written next."""
        self.end_field()
        if not self._value_prefixes and key in _WRAPPER_KEYS:
            self._wrapper_key = key
            if self._is_wrapped() and self._buffer is None:
                self._buffer = []
        self._key = key
        if key in self._value_prefixes:
            self._duplicate_value = []
        else:
            self._value_prefixes[key] = []
        self._is_passthrough = self._buffer is None and self._duplicate_value is None and self._offset_map is None

    def write_key(self, text: str) -> None:
        """Write the current key, with the comma before it and the colon after it."""
        if self._duplicate_value is None:
            self.write_json(text)
            self.has_fields, self._remaining_prefix_length = True, _MAX_VALUE_PREFIX

    def write_json(self, text: str) -> None:
        if self._remaining_prefix_length > 0:
            self._remaining_prefix_length -= len(text)
            self._value_prefixes[self._key].append(text)
            if self._remaining_prefix_length <= 0 and self.get_value_prefix(self._key).startswith(("{", "[")):
                self._remaining_prefix_length = sys.maxsize  # `end_field` searches it for duplicate keys
        if self._is_passthrough:
            self._events.append(CallArguments(self._index, text))
        elif self._duplicate_value is not None:
            self._duplicate_value.append(text)
        elif self._buffer is not None:
            self._buffer.append(text)
        else:
            self._emit_event(CallArguments(self._index, text))

    def end_field(self) -> None:
        if self._remaining_prefix_length > 0:
            value = "".join(self._value_prefixes[self._key])
            self._value_prefixes[self._key] = [value[:_MAX_VALUE_PREFIX]]
            if "{" in value and _has_conflicting_keys(value):
                self.record_error(f"has two values for one key inside its parameter {self._key}")
        self._remaining_prefix_length = 0
        if self._duplicate_value is None:
            return
        duplicate_value, self._duplicate_value = "".join(self._duplicate_value).strip(WHITESPACE), None
        if len(duplicate_value) < _MAX_VALUE_PREFIX and duplicate_value == self.get_value_prefix(self._key):
            self.add_notice("repair", self._key, f"The parameter {self._key} came twice with the same value.")
        else:
            self.record_error(f"has two values for its parameter {self._key}")
            self.report_dropped(f"{json.dumps(self._key, ensure_ascii=False)}: {duplicate_value}", length=0)

    def get_value_prefix(self, key: str) -> str:
        """Return the first `_MAX_VALUE_PREFIX` characters of the JSON value of `key`."""
        return "".join(self._value_prefixes[key])[:_MAX_VALUE_PREFIX].strip(WHITESPACE)

    @property
    def keys(self) -> set[str]:
        return set(self._value_prefixes)

    def is_key_expected(self, key: str) -> bool:
        return key not in self._value_prefixes and self.schema.has_property(key)

    def check_key_syntax(self) -> None:
        """Record an error for an undeclared key that is empty, spans lines, or is a declared key and its value."""
        schema = self.schema
        for key in self._value_prefixes:
            if not schema.is_key_allowed(key) and (
                not key or "\n" in key or schema.has_property(_KEY_DELIMITER.split(key, maxsplit=1)[0])
            ):
                self.record_error(MALFORMED_KEY_ERROR)

    def check_required_parameters(self) -> bool:
        """Return whether every required parameter is present. If one is missing, record that as the error."""
        for key in sorted(self.schema.required.difference(self._value_prefixes)):
            return self.record_error(f"lacks its required parameter {key}")
        return True

    @property
    def fingerprint(self) -> int:
        """A hash of the name, the keys and the value prefixes, for detecting duplicate calls."""
        return hash((self.name, *[(key, self.get_value_prefix(key)) for key in self._value_prefixes]))

    # Notices. Each covers the last `length` characters that the scanner consumed, by default `len(raw)`.

    def record_error(self, error: str) -> bool:
        """Record why the call is invalid, keeping the first error. Return False, for parsers to propagate."""
        self.error = self.error or error
        return False

    def add_notice(self, kind: str, raw: str, message: str = "", length: int | None = None) -> None:
        """Add a notice unless one of this `kind` exists, so that many repairs produce one notice."""
        if raw and kind not in self._notices:
            stop = self._scanner.position
            start = max(self.start, stop - (len(raw) if length is None else length))
            self._notices[kind] = _LocatedNotice(Notice(kind, raw, message), start, stop)

    def report_repair(self, raw: str) -> None:
        self.add_notice("repair", raw)

    def report_drift(self, raw: str) -> None:
        self.add_notice("drift", raw)

    def report_type_mismatch(self, raw: str, *, is_valid: bool) -> None:
        if not is_valid:
            message = f"The value of {self._key} does not have the type that {self.name} declares, so it is a string."
            self.add_notice("misfit", raw or self._key, message, len(raw))

    def report_dropped(self, raw: str, length: int | None = None) -> None:
        """Report text that belongs to the call but is not in its arguments."""
        if not raw:
            return
        stop = self._scanner.position
        start = max(self.start, stop - (len(raw) if length is None else length))
        self.label_range(start, stop, "dropped")
        self._dropped.append(raw)
        self._dropped_range = (start if len(self._dropped) == 1 else self._dropped_range[0], stop)

    def label_range(self, start: int, stop: int, kind: StretchKind = "call") -> None:
        """Label an input range as `kind`. Unlabeled text is markup, and any other kind overrides `call`."""
        if self._offset_map is not None and start < stop:
            self._labeled_ranges.append((kind, start, stop))

    # Event emission

    def end_header(self, name: str) -> None:
        self.name = name
        self._header_stop = self._linked_until = self._scanner.position

    def end_text(self) -> None:
        self.end_field()
        self.stop = self._scanner.position

    def start_streaming(self, index: int, events: list[Event]) -> None:
        """Emit `CallStart` and the buffered arguments to `events`. Later arguments are streamed."""
        self._index, self._events = index, events
        start, brace = CallStart(index, self.name, self.id), CallArguments(index, "{")
        events += (start, brace)
        if self._offset_map is not None:
            self._offset_map.link_event(start, "call", self.start, self._header_stop)
            self._offset_map.link_event(brace, "call", self._header_stop, self._header_stop)
        if not self._is_wrapped():
            self._flush_buffer("".join(self._buffer or ()))

    def finish_streaming(self, status: CallStatus, reason: Notice | None) -> None:
        """Emit the remaining arguments, the notices and `CallEnd`. `reason` explains an incomplete `status`."""
        buffered = "".join(self._buffer or ())
        self._flush_buffer(self._unwrap_arguments(buffered) + "}" if status == "complete" else buffered)
        notices = list(self._notices.values())
        if self._dropped:
            notices.append(_LocatedNotice(Notice("dropped", "".join(self._dropped)), *self._dropped_range))
        if reason:
            notices.append(_LocatedNotice(reason, self.start, self.stop))
        self._events += [located.notice for located in notices]
        self._emit_event(CallEnd(self._index, status, self.id))
        if self._offset_map is not None:
            for notice, start, stop in notices:
                self._offset_map.link_event(notice, "notice", start, stop)
            self._record_ranges(self._offset_map)

    def _flush_buffer(self, text: str) -> None:
        self._buffer, self._is_passthrough = None, self._offset_map is None and self._duplicate_value is None
        if text:
            self._emit_event(CallArguments(self._index, text))

    def _emit_event(self, event: Event) -> None:
        self._events.append(event)
        if self._offset_map is not None:
            position = self._scanner.position if self.stop < 0 else self.stop
            self._offset_map.link_event(event, "call", self._linked_until, position)
            self._linked_until = position

    def _record_ranges(self, offset_map: OffsetMap) -> None:
        kinds: list[StretchKind] = ["markup"] * (self.stop - self.start)
        for kind, start, stop in sorted(self._labeled_ranges, key=lambda labeled_range: labeled_range[0] != "call"):
            kinds[start - self.start : stop - self.start] = [kind] * (stop - start)
        run_start = self.start
        for kind, run in groupby(kinds):
            run_stop = run_start + len(list(run))
            offset_map.add_range(kind, run_start, run_stop)
            run_start = run_stop
        offset_map.advance_cursor(len(kinds))

    def _is_wrapped(self) -> bool:
        """Return whether the first key may be a wrapper that the model put around all the arguments."""
        return (
            bool(self._wrapper_key)
            and self.schema.properties is not None
            and not self.schema.has_property(self._wrapper_key)
        )

    def _unwrap_arguments(self, fields_json: str) -> str:
        if not self._is_wrapped():
            return fields_json
        value = convert_literal_to_json(fields_json.partition(":")[2])  # None if other fields follow
        if value and value.startswith('"'):
            value = convert_literal_to_json(json.loads(value))
        if not value or not value.startswith("{"):
            return fields_json
        notice = Notice(
            "drift", self._wrapper_key, f"The arguments were wrapped in {self._wrapper_key}, and were unwrapped."
        )
        self._notices.setdefault("drift", _LocatedNotice(notice, self._header_stop, self.stop))
        return value[1:-1].strip(WHITESPACE)


def _has_conflicting_keys(value_json: str) -> bool:
    """Return whether an object in `value_json` has two values for one key, of which a decoder would lose one."""
    conflicts: list[bool] = []

    def build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
        fields = dict(pairs)
        conflicts.append(len(fields) < len(pairs) and any(fields[key] != value for key, value in pairs))
        return fields

    try:  # numbers stay text, since `1 == True` and `float` loses digits
        json.loads(value_json, object_pairs_hook=build_object, parse_int=str.encode, parse_float=str.encode)
    except ValueError:  # the value is incomplete, which its parser reports
        return False
    return any(conflicts)
