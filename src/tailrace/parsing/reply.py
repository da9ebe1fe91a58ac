"""The non-streaming result, which is built only by aggregating the streamed events."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from tailrace.parsing.events import (
    CallArguments,
    CallEnd,
    CallStart,
    CallStatus,
    Event,
    FinishReason,
    Notice,
    Reasoning,
    Text,
)


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call.

    Attributes:
        name: The tool's name.
        arguments: JSON text, which is valid only if the call is complete.
        status: `complete` if it can be run, `cut` if generation ended inside it, and otherwise `invalid`.
        id: The id that the model wrote, if its dialect has one. It is ignored by `==`.
    """

    name: str
    arguments: str
    status: CallStatus = "complete"
    id: str | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Reply:
    """The aggregated output of one model turn.

    Attributes:
        parts: The content, reasoning and calls, in the order in which they were written.
        notices: What was repaired, rejected or omitted.
        finish_reason: `stop`, `tool_calls` or `length`. It is None until the events include `Finish`.
    """

    parts: list[Text | Reasoning | Call]
    notices: list[Notice]
    finish_reason: FinishReason | None

    @property
    def content(self) -> str:
        """The text addressed to the user, or "" if there is none."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def reasoning(self) -> str:
        """The reasoning text, or "" if there is none."""
        return "".join(part.text for part in self.parts if isinstance(part, Reasoning))

    @property
    def calls(self) -> list[Call]:
        """Every call, complete or not. Check a call's `status` before you run it."""
        return [part for part in self.parts if isinstance(part, Call)]

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> Self:
        """Aggregate a parser's events into a reply. A call with no `CallEnd` yet has the status `cut`.

        >>> Reply.from_events([Text("High "), Text("tide")]).content
        'High tide'
        """
        runs: list[tuple[Text | Reasoning | CallStart, list[str]]] = []
        arguments: dict[int, list[str]] = {}
        ends: dict[int, CallEnd] = {}
        notices = []
        finish_reason = None
        for event in events:
            if isinstance(event, Text | Reasoning):
                if not runs or type(runs[-1][0]) is not type(event):
                    runs.append((event, []))
                runs[-1][1].append(event.text)
            elif isinstance(event, CallArguments):
                arguments[event.index].append(event.text)
            elif isinstance(event, CallStart):
                runs.append((event, arguments.setdefault(event.index, [])))
            elif isinstance(event, CallEnd):
                ends[event.index] = event
            elif isinstance(event, Notice):
                notices.append(event)
            else:
                finish_reason = event.reason
        parts = [
            _build_call(first, "".join(fragments), ends.get(first.index))
            if isinstance(first, CallStart)
            else type(first)("".join(fragments))
            for first, fragments in runs
        ]
        return cls(parts, notices, finish_reason)


def build_notices_field(notices: Iterable[Notice]) -> dict[str, Any]:
    """Return the `tailrace` field for a response body or a stream's final event, or `{}` if `notices` is empty."""
    serialized = [{"kind": notice.kind, "raw": notice.raw, "message": notice.message} for notice in notices]
    return {"tailrace": {"notices": serialized}} if serialized else {}


def _build_call(start: CallStart, arguments: str, end: CallEnd | None) -> Call:
    if end is None:
        return Call(start.name, arguments, "cut", start.id)
    return Call(start.name, arguments, end.status, end.id or start.id)
