"""Maps each event and each markup token to its range in the input."""

from dataclasses import dataclass
from typing import Literal

from tailrace.parsing.events import Event

StretchKind = Literal["content", "reasoning", "call", "markup", "dropped", "notice"]


@dataclass(frozen=True, slots=True)
class Stretch:
    """A range of a parser's input: `text[stretch.start : stretch.stop]`.

    Attributes:
        kind: Its classification: `content`, `reasoning`, `call` (a name or arguments), `markup`, or `dropped` (it is
            only in a notice). The range of a notice has the kind `notice`, and overlaps the others.
        start: The offset of its first character, counted over all chunks.
        stop: The offset after its last character.
    """

    kind: StretchKind
    start: int
    stop: int


class OffsetMap:
    """The classified ranges of the input. The code that classifies text records it here, so lost text is a gap."""

    def __init__(self) -> None:
        self.cursor = 0  # characters classified so far; text is processed in input order
        # Each chunk adds to both, so they hold tuples, which are several times faster to create than a `Stretch`.
        self._ranges: list[tuple[StretchKind, int, int]] = []
        self._sources: dict[int, tuple[Event, StretchKind, int, int]] = {}  # by identity, since equal events are common

    def advance_cursor(self, length: int) -> tuple[int, int]:
        """Advance `cursor` by `length`, and return the range that it passed."""
        self.cursor += length
        return self.cursor - length, self.cursor

    def add_range(self, kind: StretchKind, start: int, stop: int) -> None:
        ranges = self._ranges
        if start < stop:
            if ranges and ranges[-1][2] == start and ranges[-1][0] == kind:
                start = ranges.pop()[1]
            ranges.append((kind, start, stop))

    def link_event(self, event: Event, kind: StretchKind, start: int, stop: int) -> None:
        self._sources[id(event)] = event, kind, start, stop

    def merge_events(self, event: Event, later: Event) -> None:
        """Extend the range of `event` over that of `later`, whose text was appended to it."""
        _, kind, start, _ = self._sources[id(event)]
        self.link_event(event, kind, start, self._sources.pop(id(later))[3])

    def get_event_source(self, event: Event) -> Stretch:
        if id(event) not in self._sources:
            raise ValueError(f"this parser did not return the event {event!r}")
        _, kind, start, stop = self._sources[id(event)]
        return Stretch(kind, start, stop)

    def get_stretches(self) -> list[Stretch]:
        merged: list[Stretch] = []
        for kind, start, stop in sorted(self._ranges, key=lambda entry: entry[1]):
            if merged and (merged[-1].kind, merged[-1].stop) == (kind, start):
                start = merged.pop().start
            merged.append(Stretch(kind, start, stop))
        return merged
