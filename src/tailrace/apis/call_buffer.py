"""Buffers tool calls for the APIs whose arguments are a JSON object, and so cannot represent a partial call."""

from typing import NamedTuple

from tailrace.apis.writer_utils import generate_call_id, is_strict_json
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Notice


class BufferedCall(NamedTuple):
    number: int  # its index among the calls that are sent
    id: str
    name: str
    arguments: str


class CallBuffer:
    """Returns each complete call at its end. A dropped call is reported in `notices`, which is the writer's list."""

    def __init__(self, dialect: Dialect, earlier_calls: int, notices: list[Notice]) -> None:
        self.sent_call_count = 0
        self._dialect = dialect
        self._earlier_calls = earlier_calls
        self._notices = notices
        self._open_calls: dict[int, tuple[str, list[str]]] = {}  # (name, argument deltas), by call index

    def add_event(self, event: CallStart | CallArguments) -> None:
        if isinstance(event, CallStart):
            self._open_calls[event.index] = event.name, []
        else:
            self._open_calls[event.index][1].append(event.text)

    def end_call(self, end: CallEnd, placeholder_index: int | None) -> BufferedCall | None:
        """Return the call, or None if it is dropped. The placeholder for a truncated call is returned."""
        name, deltas = self._open_calls.pop(end.index)
        arguments = "".join(deltas)
        if end.status != "complete" and end.index != placeholder_index:
            self._report_dropped_call("cut_call" if end.status == "cut" else "invalid_call", f"{name} {arguments}")
            return None
        if not is_strict_json(arguments):
            message = f"The call to {name} was dropped, because it has a value that a JSON object cannot hold."
            self._notices.append(Notice("invalid_call", f"{name} {arguments}", message))
            return None
        index, self.sent_call_count = self.sent_call_count, self.sent_call_count + 1
        call_id = generate_call_id(self._dialect, name, self._earlier_calls + index, end.id)
        return BufferedCall(index, call_id, name, arguments)

    def _report_dropped_call(self, kind: str, raw: str) -> None:
        """Add a notice with the dropped call's text. It replaces the parser's notice, which has only the reason."""
        message = self._notices.pop().message if self._notices[-1:] == [Notice(kind, "")] else ""
        self._notices.append(Notice(kind, raw, message))
