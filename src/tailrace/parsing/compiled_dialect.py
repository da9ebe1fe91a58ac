"""A dialect compiled into the patterns that distinguish markup from text and detect the start of a call."""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import NamedTuple

from tailrace.parsing.compiled_frames import (
    CompiledEnvelopeFrame,
    CompiledFrame,
    CompiledGemmaFrame,
    CompiledNestedFrame,
    CompiledPythonFrame,
    CompiledTagFrame,
    split_header,
)
from tailrace.parsing.dialect import Dialect, Envelope, Frame, Gemma, Json, NestedTags, Python, Span, Tags
from tailrace.parsing.markers import (
    SLOT,
    MatchTolerance,
    build_gap_atom,
    build_marker_atoms,
    compile_markers,
    get_marker_variants,
    has_control_token,
    split_tags,
    starts_with_markup,
)
from tailrace.parsing.patterns import (
    OPTIONAL_WHITESPACE,
    PatternAtom,
    StreamingPattern,
    build_exact_atoms,
    build_lookahead_atom,
)

_FENCES = ("```json", "```tool_code", "```\n")
_LABELED_HEADER = re.compile(r"(<[^<>]+>)([A-Za-z]+)(<[^<>]+>)")  # such as <|channel|>final<|message|>
_RECIPIENT = "to="  # in a message header, it precedes the tool name
_TEXT_START = [
    PatternAtom(r"\s?+", is_extensible=True),
    PatternAtom(r"(?=[^\s<])(?!json)", 4, is_extensible=True, partial_regex="(?:j(?:so?)?)"),
]
_SENTENCE_ENDS = ".!?。"
_STRAY_CHARS = PatternAtom(r"[^<\s]{0,32}+", 32, is_extensible=True)
_BEFORE_RECIPIENT = PatternAtom(rf"(?:(?!{_RECIPIENT})[^<\s]){{0,32}}+", 32, is_extensible=True)
_FRAME_CLASS_BY_BODY: dict[type, type[CompiledFrame]] = {
    Json: CompiledFrame,
    Python: CompiledPythonFrame,
    Envelope: CompiledEnvelopeFrame,
    Gemma: CompiledGemmaFrame,
    Tags: CompiledTagFrame,
    NestedTags: CompiledNestedFrame,
}


class MarkerRole(Enum):
    CALL = auto()  # a wrapper's start tag or a call header; either may start calls anywhere
    CALL_IN_MESSAGE = auto()  # a call that starts before the current message has ended
    CALL_WITHOUT_TOOLS = auto()  # the same as CALL, when there are no tools
    UNMARKED_CALL = auto()
    FENCE = auto()
    REASONING_START = auto()
    REASONING_END = auto()
    ANSWER_START = auto()
    ANSWER_END = auto()
    MESSAGE_START = auto()
    MARKUP = auto()


class CallStartMarker(NamedTuple):
    """A marker that may start a call: a call header, or a wrapper's start tag if `header_frame` is None."""

    header_frame: CompiledFrame | None
    is_drift: bool = False
    starts_with_markup: bool = True  # and not with a plain word or brace
    is_terminated: bool = True  # the header ends in a tag, so it is a call whatever follows


class ReasoningEndPatterns(NamedTuple):
    end_tag: StreamingPattern[MarkerRole]
    end_tag_or_call: StreamingPattern[MarkerRole]


class CompiledDialect:
    def __init__(self, dialect: Dialect, parses_calls: bool) -> None:
        self.dialect = dialect
        self.is_message_based = bool(get_marker_variants(dialect.message_start))
        self._frames = dialect.calls if parses_calls or self.is_message_based else ()
        self._drift_frames = dialect.drift if self._frames else ()
        self._reasoning_end_cache: dict[Span | None, ReasoningEndPatterns] = {}
        self._recovery_pattern_cache: dict[CompiledFrame, StreamingPattern[bool]] = {}
        self._reasoning_end_tags = [text for span in dialect.reasoning for text in get_marker_variants(span.closer)]
        self._answer = dialect.answer or Span("")

    # Content and reasoning

    @cached_property
    def leading_markers(self) -> StreamingPattern[MarkerRole | Span]:
        """The markers recognized only before any content. A reasoning start tag is labeled with its span."""
        alternatives: list[tuple[MarkerRole | Span, list[PatternAtom]]] = [
            *((span, build_marker_atoms(text)) for span in self.dialect.reasoning for text in _sort_start_tags(span)),
            *((MarkerRole.REASONING_END, build_marker_atoms(text)) for text in self._reasoning_end_tags),
            *((MarkerRole.ANSWER_START, build_marker_atoms(text)) for text in get_marker_variants(self._answer.opener)),
            *self._build_content_alternatives(),
        ]
        if self._frames:
            word_markers = [
                text for frame in self._frames for text in get_marker_variants(frame.head) if text[0].isalpha()
            ]
            alternatives += [(MarkerRole.FENCE, build_exact_atoms(fence)) for fence in _FENCES]
            alternatives += [(MarkerRole.UNMARKED_CALL, build_marker_atoms(text)) for text in ("{", "[", *word_markers)]
        return StreamingPattern(alternatives)

    @cached_property
    def content_markers(self) -> StreamingPattern[MarkerRole]:
        return StreamingPattern(self._build_content_alternatives())

    @cached_property
    def call_start(self) -> StreamingPattern[MarkerRole]:
        return StreamingPattern(self._build_call_starts())

    @cached_property
    def reasoning_start(self) -> StreamingPattern[None]:
        return compile_markers(*((None, _sort_start_tags(span)) for span in self.dialect.reasoning))

    def get_reasoning_end_patterns(self, span: Span | None) -> ReasoningEndPatterns:
        """Return the patterns that end `span`. If it is None, the prompt opened reasoning, and any end tag matches."""
        if span not in self._reasoning_end_cache:
            closers = get_marker_variants(span.closer) if span else self._reasoning_end_tags
            texts = (*closers, *self.dialect._content_only_markers)
            end_tags = [(MarkerRole.REASONING_END, build_marker_atoms(text)) for text in texts]
            self._reasoning_end_cache[span] = ReasoningEndPatterns(
                StreamingPattern(end_tags), StreamingPattern([*end_tags, *self._build_call_alternatives()])
            )
        return self._reasoning_end_cache[span]

    def _build_content_alternatives(self) -> list[tuple[MarkerRole, list[PatternAtom]]]:
        disabled_frames = () if self._frames else self.dialect.calls
        headers = [text for frame in disabled_frames if not frame.wrapper for text in get_marker_variants(frame.head)]
        return [
            *self._build_call_alternatives(),
            *((MarkerRole.MARKUP, build_marker_atoms(text)) for text in self.dialect.markup),
            *((MarkerRole.ANSWER_END, build_marker_atoms(text)) for text in get_marker_variants(self._answer.closer)),
            *(
                (MarkerRole.REASONING_END, build_marker_atoms(text))
                for text in filter(has_control_token, self._reasoning_end_tags)
            ),
            *(
                (MarkerRole.CALL_WITHOUT_TOOLS, build_marker_atoms(text))
                for text in (*_get_wrapper_start_tags(disabled_frames), *headers)
                if starts_with_markup(text)
            ),
        ]

    def _build_call_starts(self) -> list[tuple[MarkerRole, list[PatternAtom]]]:
        starts = [
            (MarkerRole.MESSAGE_START, build_marker_atoms(text))
            for text in get_marker_variants(self.dialect.message_start)
        ]
        return [*starts, *self._build_call_alternatives()]

    def _build_call_alternatives(self) -> list[tuple[MarkerRole, list[PatternAtom]]]:
        texts = [
            text
            for text in _get_wrapper_start_tags((*self._frames, *self._drift_frames))
            if not self.is_message_based
            or (starts_with_markup(text) and (has_control_token(text) or text in _get_wrapper_start_tags(self._frames)))
        ]
        # In a message-based dialect, a wrapped call header is literal text until a message header opens the wrapper.
        standalone_frames = [frame for frame in self._frames if not (self.is_message_based and frame.wrapper)]
        standalone_frames += [frame for frame in self._drift_frames if not (self.is_message_based or frame.wrapper)]
        texts += [
            text for frame in standalone_frames for text in get_marker_variants(frame.head) if starts_with_markup(text)
        ]
        return [(MarkerRole.CALL, build_marker_atoms(text, MatchTolerance.START_TAG)) for text in texts]

    # Messages

    @cached_property
    def message_start(self) -> StreamingPattern[None]:
        return compile_markers((None, get_marker_variants(self.dialect.message_start)))

    @cached_property
    def message_header(self) -> StreamingPattern[MarkerRole]:
        """Any message header. Wrapper start tags come first, since a header may be a prefix of one."""
        wrappers = filter(starts_with_markup, _get_wrapper_start_tags((*self._frames, *self._drift_frames)))
        return compile_markers((MarkerRole.CALL, wrappers), *self._get_message_headers())

    @cached_property
    def malformed_message_header(self) -> StreamingPattern[MarkerRole]:
        """A header whose last tag is missing or follows stray characters. One that has no message is markup."""
        alternatives = [(MarkerRole.MARKUP, atoms) for atoms in self._iter_abandoned_headers()]
        truncated_headers: list[tuple[MarkerRole, list[PatternAtom]]] = []
        for role, texts in self._get_message_headers():
            for match in filter(None, map(_LABELED_HEADER.fullmatch, texts)):
                first, label, last = (
                    build_marker_atoms(match[1]),
                    build_marker_atoms(match[1] + match[2]),
                    build_marker_atoms(match[3]),
                )
                alternatives += [
                    (role, [*label, _STRAY_CHARS, *last]),
                    (MarkerRole.CALL, [*label, _BEFORE_RECIPIENT, OPTIONAL_WHITESPACE, *build_exact_atoms(_RECIPIENT)]),
                    (role, [*label, *_TEXT_START]),
                ]
                truncated_headers += [
                    (MarkerRole.MARKUP, [*first, _STRAY_CHARS, *build_marker_atoms(end)])
                    for end in self._get_message_end_tags()
                ]
        return StreamingPattern([*alternatives, *truncated_headers])

    def _iter_abandoned_headers(self) -> Iterator[list[PatternAtom]]:
        """Yield each call header that another one interrupts. Its `{any}` slot would otherwise span that header."""
        delimiters = [*get_marker_variants(self.dialect.message_start), *self._get_message_end_tags(), _RECIPIENT]
        for frame in (*self._frames, *self._drift_frames) if self.is_message_based else ():
            for before, slot, after in (text.partition("{any}") for text in get_marker_variants(frame.head)):
                if slot:
                    stops = [*delimiters, *get_marker_variants(frame.closer)]
                    gap = build_gap_atom(after, *stops)
                    yield [*build_marker_atoms(before), gap, build_lookahead_atom(stops)]

    @cached_property
    def message_markers(self) -> StreamingPattern[MarkerRole]:
        """The markers that end a message's text. A `CALL_IN_MESSAGE` match starts with one character of text."""
        headers = [(role, filter(starts_with_markup, texts[:1])) for role, texts in self._get_message_headers()]
        starts = get_marker_variants(self.dialect.message_start)
        labeled_markers = [
            (MarkerRole.MARKUP, self._get_message_end_tags()),
            # The first token of a longer start marker is markup only after an end tag.
            (MarkerRole.MESSAGE_START, [starts[0], *(text for text in starts if not starts[0].startswith(text))]),
            *headers,
        ]
        # A wrapper with no header is a quotation, unless it follows a sentence with no whitespace between them.
        # That character has no slot, since a leading group disables the first-character search of `re`.
        calls = [
            [*build_exact_atoms(char), *build_marker_atoms(text)]
            for text in _get_wrapper_start_tags((*self._frames, *self._drift_frames))
            for char in _SENTENCE_ENDS + ("" if starts_with_markup(text) else " \n:)`")
        ]
        return StreamingPattern(
            [
                *((role, build_marker_atoms(text)) for role, texts in labeled_markers for text in texts),
                *((MarkerRole.CALL_IN_MESSAGE, atoms) for atoms in calls),
                *self._build_call_alternatives(),
            ]
        )

    def _get_message_end_tags(self) -> list[str]:
        return [*self._reasoning_end_tags, *get_marker_variants(self._answer.closer), *self.dialect.markup]

    def _get_message_headers(self) -> list[tuple[MarkerRole, Sequence[str]]]:
        reasoning = [text for span in self.dialect.reasoning for text in get_marker_variants(span.opener)]
        return [
            (MarkerRole.REASONING_START, reasoning),
            (MarkerRole.ANSWER_START, get_marker_variants(self._answer.opener)),
        ]

    # Calls

    @cached_property
    def call_start_markers(self) -> StreamingPattern[CallStartMarker]:
        """Every start of a call. Exact variants come first, so that a lenient match never shadows another marker."""
        canonical_frames = [compile_frame(frame, self.dialect) for frame in self._frames]
        drift_frames = [compile_frame(frame, self.dialect) for frame in self._drift_frames]
        alternatives = [
            *((CallStartMarker(None, is_drift=True), atoms) for atoms in self._iter_abandoned_headers()),
            *_iter_start_alternatives(canonical_frames, MatchTolerance.EXACT, is_drift=False),
            *_iter_start_alternatives(canonical_frames, MatchTolerance.START_TAG, is_drift=True),
            *_iter_start_alternatives(drift_frames, MatchTolerance.START_TAG, is_drift=True),
            *([] if self.is_message_based else _iter_incomplete_headers(canonical_frames, drift_frames)),
        ]
        # Every model family may fall back to a JSON envelope.
        envelope = next(
            (compiled for compiled in canonical_frames if not get_marker_variants(compiled.frame.head)), None
        )
        wrapper = self._frames[0].wrapper if self._frames else None
        fallback = envelope or compile_frame(Frame("", Envelope(), wrapper=wrapper), self.dialect)
        return StreamingPattern(
            [
                *alternatives,
                (CallStartMarker(fallback, envelope is None, starts_with_markup=False), [PatternAtom(r"(?=\{)")]),
            ]
        )

    @cached_property
    def malformed_call_header(self) -> StreamingPattern[None]:
        """A call header up to its name, with at least a marker or a word before the name."""
        headers = [text.partition("{name}") for frame in self._frames for text in get_marker_variants(frame.head)]
        return compile_markers((None, [before + name for before, name, _ in headers if before.strip() and name]))

    def get_recovery_pattern(self, frame: CompiledFrame) -> StreamingPattern[bool]:
        """Return the pattern that ends an invalid call. The label is True for a possible next call in a list."""
        if frame not in self._recovery_pattern_cache:
            ends = frame.final_end_tags.alternatives if frame.final_end_tags else self.call_start.alternatives
            siblings = frame.build_next_call_alternatives() if frame.frame.layout != "each" else []
            self._recovery_pattern_cache[frame] = StreamingPattern(
                [*((False, end) for end in ends), *((True, end) for end in siblings)]
            )
        return self._recovery_pattern_cache[frame]


def compile_frame(frame: Frame, dialect: Dialect) -> CompiledFrame:
    return _FRAME_CLASS_BY_BODY[type(frame.body)](frame, dialect)


def _iter_start_alternatives(
    frames: list[CompiledFrame], tolerance: MatchTolerance, *, is_drift: bool
) -> Iterator[tuple[CallStartMarker, list[PatternAtom]]]:
    headers = [(text, compiled) for compiled in frames for text in get_marker_variants(compiled.frame.head)]
    texts = {text for text, _ in headers}
    # A header that is a prefix of another frame's header would shadow it, so it sorts last.
    for text, compiled in sorted(
        headers, key=lambda header: any(other.startswith(header[0]) for other in texts - {header[0]})
    ):
        yield _build_start_marker(compiled, text, is_drift=is_drift), build_marker_atoms(text, tolerance)
    for text in sorted(_get_wrapper_start_tags(compiled.frame for compiled in frames), key=len, reverse=True):
        yield CallStartMarker(None, is_drift), build_marker_atoms(text, tolerance)


def _build_start_marker(frame: CompiledFrame, header: str, *, is_drift: bool) -> CallStartMarker:
    ends_with_tag = bool(split_header(header)[1]) and not (frame.has_keys or isinstance(frame, CompiledEnvelopeFrame))
    return CallStartMarker(frame, is_drift, starts_with_markup(header), ends_with_tag)


def _iter_incomplete_headers(
    canonical_frames: list[CompiledFrame], drift_frames: list[CompiledFrame]
) -> Iterator[tuple[CallStartMarker, list[PatternAtom]]]:
    """Yield headers that lack their first tag, and then those that lack everything after their last slot."""
    for compiled in canonical_frames:
        for text in get_marker_variants(compiled.frame.head):
            first = split_tags(text)[0]
            remainder = text.removeprefix(first)
            if "{name}" in remainder and starts_with_markup(remainder) and not SLOT.search(first):
                yield (
                    _build_start_marker(compiled, remainder, is_drift=True),
                    build_marker_atoms(remainder, MatchTolerance.START_TAG),
                )
    headers = [
        (*split_header(text), compiled)
        for compiled in canonical_frames + drift_frames
        for text in get_marker_variants(compiled.frame.head)
    ]
    for start, end, compiled in sorted(headers, key=lambda header: -len(header[0])):
        if end and "{name}" in start:
            yield (
                CallStartMarker(compiled, True, starts_with_markup(start), False),
                build_marker_atoms(start, MatchTolerance.START_TAG),
            )


def _get_wrapper_start_tags(frames: Iterable[Frame]) -> list[str]:
    return [text for frame in frames if frame.wrapper for text in get_marker_variants(frame.wrapper.opener)]


def _sort_start_tags(span: Span) -> list[str]:
    return sorted(get_marker_variants(span.opener), key=len, reverse=True)


compile_dialect = lru_cache(maxsize=256)(CompiledDialect)
