"""An index of the registered dialects' markers, for detecting a dialect from output text alone.

A distinctive marker does not occur in ordinary content: it starts like markup and contains a tag. So `<tool_call>` and
`[TOOL_CALLS]` are distinctive, and `functools`, `Action:` and a bare `{` are not. Dialects that share a marker are
distinguished by their call prefix, which is all the text up to the first argument:

    <tool_call>{                            hermes
    <tool_call><function=f><parameter=k>    qwen3-coder
    <tool_call>f<arg_key>k</arg_key>...     glm

Primary frames take priority over `drift` frames. Among dialects with the same prefix, the one with most aliases wins.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property

from tailrace.dialects.registry import all_dialects, get_aliases
from tailrace.parsing.dialect import Dialect, Frame, Python, Span
from tailrace.parsing.markers import (
    SLOT,
    MatchTolerance,
    build_marker_atoms,
    compile_markers,
    get_literal_prefix,
    get_marker_variants,
    split_tags,
    starts_with_markup,
)
from tailrace.parsing.patterns import OPTIONAL_WHITESPACE, StreamingPattern

_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]|◁.+▷")
_SPECIAL_TOKEN = re.compile("<[|｜]")  # unlike `<answer>`, it is never what a user asked for


@dataclass
class CallMarker:
    """A marker that starts tool calls, with the call prefixes that begin with it."""

    wrapper_dialect: Dialect | None = None  # fallback for a malformed prefix: the top dialect with this wrapper
    _dialects_by_prefix: dict[str, Dialect] = field(default_factory=dict)

    def add_prefix(self, prefix: str, dialect: Dialect) -> None:
        self._dialects_by_prefix.setdefault(prefix, dialect)

    @cached_property
    def prefix_pattern(self) -> StreamingPattern[Dialect]:
        """The pattern of all prefixes. Some differ only in whitespace, so those with none are first matched exactly."""
        exact_prefixes = [
            (dialect, [atom for atom in build_marker_atoms(prefix) if atom != OPTIONAL_WHITESPACE])
            for prefix, dialect in self._dialects_by_prefix.items()
            if not any(map(str.isspace, prefix))
        ]
        return StreamingPattern(
            [
                *exact_prefixes,
                *(
                    (dialect, build_marker_atoms(prefix, MatchTolerance.START_TAG))
                    for prefix, dialect in self._dialects_by_prefix.items()
                ),
            ]
        )


class DialectMarkerIndex:
    def __init__(self, dialects: list[Dialect]) -> None:
        self._dialects = sorted(dialects, key=lambda dialect: -len(get_aliases(dialect.name)))
        self._single_message_dialects = [dialect for dialect in self._dialects if not dialect.message_start]
        self._stop_patterns: dict[tuple[tuple[str, ...], bool], StreamingPattern[CallMarker | None]] = {}

    @cached_property
    def initial_pattern(self) -> StreamingPattern[Dialect | Span | None]:
        """The markers recognized before any content, labelled with a reasoning `Span`, a `Dialect`, or None.

        None labels an unmatched reasoning end tag.
        """
        labelled: list[tuple[Dialect | Span | None, str]] = []
        for span in (span for dialect in self._single_message_dialects for span in dialect.reasoning):
            labelled += [(span, text) for text in get_marker_variants(span.opener) if _is_distinctive_marker(text)]
        for dialect in self._dialects:
            labelled += [(dialect, text) for text in _iter_initial_markers(dialect) if _identifies_dialect(text)]
        labelled += [(None, text) for text in self.reasoning_end_tags]
        labelled.sort(key=lambda pair: -len(SLOT.sub("", pair[1]).strip()))  # longest match first
        return StreamingPattern((label, build_marker_atoms(text)) for label, text in labelled)

    @cached_property
    def reasoning_end_tags(self) -> tuple[str, ...]:
        """The tags that can end reasoning with no start tag. End-of-turn tokens are ambiguous, so are excluded."""
        end_tokens = {token for dialect in self._dialects for token in dialect.end_tokens}
        spans = [span for dialect in self._single_message_dialects for span in dialect.reasoning]
        end_tags = [text.strip() for span in spans for text in get_marker_variants(span.closer)]
        return tuple(
            dict.fromkeys(text for text in end_tags if _is_distinctive_marker(text) and text not in end_tokens)
        )

    @cached_property
    def call_delimiters(self) -> StreamingPattern[None]:
        """The tags around calls, which an upstream may leave in the content when it extracts a call."""
        frames = [frame for dialect in self._dialects for frame in dialect.calls]
        markers = [
            marker
            for frame in frames
            for marker in (frame.closer, _get_wrapper(frame).opener, _get_wrapper(frame).closer)
        ]
        tags = [tag for marker in markers for text in get_marker_variants(marker) for tag in split_tags(text)]
        return compile_markers((None, filter(_is_distinctive_marker, tags)))

    def precompile_patterns(self) -> None:
        """Compile the common patterns in advance, since compiling would stall concurrent streams."""
        for end_tags in (self.reasoning_end_tags, ("\n</think>\n\n",)):
            self.get_stop_pattern(end_tags, True).is_absent_from("")
        _ = self.initial_pattern, self.call_delimiters

    def get_stop_pattern(self, end_tags: tuple[str, ...], parses_calls: bool) -> StreamingPattern[CallMarker | None]:
        """Return a pattern of `end_tags`, labelled None, and call markers. Exact matches precede lenient ones."""
        if (end_tags, parses_calls) not in self._stop_patterns:
            calls = self._call_markers if parses_calls else {}
            call_markers = [
                (calls[text], build_marker_atoms(text, tolerance))
                for tolerance in (MatchTolerance.EXACT, MatchTolerance.START_TAG)
                for text in calls
            ]
            self._stop_patterns[end_tags, parses_calls] = StreamingPattern(
                [*((None, build_marker_atoms(text)) for text in end_tags), *call_markers]
            )
        return self._stop_patterns[end_tags, parses_calls]

    @cached_property
    def _call_markers(self) -> dict[str, CallMarker]:
        call_markers: dict[str, CallMarker] = {}
        markers_by_variant: dict[str, CallMarker] = {}
        primary_frames = [(dialect, frame) for dialect in self._dialects for frame in dialect.calls]
        drift_frames = [(dialect, frame) for dialect in self._dialects for frame in dialect.drift]
        for dialect, frame in (*primary_frames, *drift_frames):
            for marker, prefix in _iter_call_prefixes(dialect, frame):
                call_marker = markers_by_variant[marker] = call_markers.setdefault(
                    marker.replace("{suffix}", ""), CallMarker()
                )
                call_marker.add_prefix(prefix, dialect)
                if not dialect.message_start and marker in map(
                    str.strip, get_marker_variants(_get_wrapper(frame).opener)
                ):
                    call_marker.wrapper_dialect = call_marker.wrapper_dialect or dialect
        return dict(sorted(markers_by_variant.items(), key=lambda pair: -len(pair[0])))


@cache
def get_marker_index() -> DialectMarkerIndex:
    return DialectMarkerIndex(all_dialects())


def _is_distinctive_marker(text: str) -> bool:
    return starts_with_markup(text) and bool(_TAG.search(text))


def _identifies_dialect(text: str) -> bool:
    return bool(_SPECIAL_TOKEN.search(text)) and not SLOT.match(text)


def _get_wrapper(frame: Frame) -> Span:
    return frame.wrapper or Span("")


def _iter_initial_markers(dialect: Dialect) -> Iterator[str]:
    """Yield the markers that may start a response in `dialect`, except reasoning tags shared with other dialects."""
    yield from (*dialect.markup, *get_marker_variants(dialect.answer.opener if dialect.answer else ""))
    if dialect.message_start:
        yield from (text for span in dialect.reasoning for text in get_marker_variants(span.opener))
        yield from (
            start + text
            for start in get_marker_variants(dialect.message_start)
            for text in _get_message_headers(dialect)
        )
    for frame in dialect.calls:  # a marker that starts with a word is distinctive only at the start
        yield from (
            text
            for text in get_marker_variants(_get_wrapper(frame).opener or frame.head)
            if not starts_with_markup(text)
        )


def _get_message_headers(dialect: Dialect) -> list[str]:
    spans = [*dialect.reasoning, *([dialect.answer] if dialect.answer else [])]
    return [get_marker_variants(span.opener)[0] for span in spans]


def _iter_call_prefixes(dialect: Dialect, frame: Frame) -> Iterator[tuple[str, str]]:
    """Yield `(marker, call prefix)` for each way to start `frame`. The wrapper is optional."""
    bracket = " [ " if frame.layout == "list" else ""
    for header in get_marker_variants(frame.head) or ("",):
        starts = [
            (start_tag.strip(), start_tag + bracket + header)
            for start_tag in get_marker_variants(_get_wrapper(frame).opener)
        ]
        starts += [(_get_first_tag(header), header)] if header and frame in dialect.calls else []
        starts += [
            (first, f"{first} {prefix}") for first in get_marker_variants(dialect.message_start) for _, prefix in starts
        ]
        for marker, start in starts:
            if (
                marker
                and starts_with_markup(marker)
                and _TAG.search(start)
                and ("<" in marker or _is_distinctive_marker(marker))
            ):
                yield from (
                    (marker, start + body) for body in ([""] if dialect.message_start else _get_body_prefixes(frame))
                )


def _get_first_tag(header: str) -> str:
    literal = get_literal_prefix(header).strip()
    return match[0] if (match := _TAG.match(literal)) else literal


def _get_body_prefixes(frame: Frame) -> list[str]:
    if tags := frame.body._value_tags:
        return [*get_marker_variants(tags.opener), *get_marker_variants(frame.closer or _get_wrapper(frame).closer)]
    return ["(" if isinstance(frame.body, Python) else " {"]
