"""Frames compiled into the patterns that the parsers match. There is one class for each body type.

Subclasses of `CompiledRawFrame` have raw values: nothing escapes markup in them, so their parsers must recognize all of
the dialect's markup. Each pattern is compiled lazily, on first use.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cached_property

from tailrace.parsing.dialect import Dialect, Envelope, Frame, Gemma, NestedTags, Tags
from tailrace.parsing.literal_parser import JSON, PYTHON, LiteralNotation, build_quoted_key_alternatives
from tailrace.parsing.markers import (
    SLOT,
    MatchTolerance,
    build_marker_atoms,
    compile_markers,
    get_canonical_marker,
    get_literal_prefix,
    get_marker_variants,
    split_tags,
    starts_with_markup,
)
from tailrace.parsing.patterns import (
    OPTIONAL_WHITESPACE,
    PatternAtom,
    StreamingPattern,
    build_exact_atoms,
    build_repeat_atom,
)

_ANY_QUOTE = PatternAtom("[\"']")
_SEPARATOR = [OPTIONAL_WHITESPACE, PatternAtom("[,;]?+", is_extensible=True), OPTIONAL_WHITESPACE]


class CompiledFrame:
    """The patterns common to all body types, which are sufficient for a JSON body."""

    notation = JSON
    has_raw_values = False  # markup in values is not escaped
    has_keys = False  # each value has its own start tag
    _brackets = "{"  # that may start the body

    def __init__(self, frame: Frame, dialect: Dialect) -> None:
        self.frame = frame
        self._dialect = dialect
        self._call_end_tags = [tag for text in get_marker_variants(frame.closer) for tag in split_tags(text)]
        wrappers = [other.wrapper for other in (frame, *dialect.calls, *dialect.drift) if other.wrapper]
        self._wrapper_end_tags = [
            tag for span in wrappers for text in get_marker_variants(span.closer) for tag in split_tags(text)
        ]
        self.call_end_tag_count = len(split_tags(get_canonical_marker(frame.closer)))
        self.is_enclosed = bool(frame.wrapper and get_canonical_marker(frame.wrapper.closer))
        unwrapped_frames = (
            other for other in dialect.calls if other.wrapper is None and type(other.body) is type(frame.body)
        )
        self.unmarked_layout = next((other.layout for other in unwrapped_frames), None)

    @cached_property
    def end_tags(self) -> StreamingPattern[bool]:
        """Every tag that may follow the body, labeled with whether it closes the wrapper."""
        labeled_tags = [(False, tag) for tag in self._call_end_tags] + [(True, tag) for tag in self._wrapper_end_tags]
        return StreamingPattern(
            (ends_wrapper, build_marker_atoms(tag, tolerance))
            for tolerance in (MatchTolerance.EXACT, MatchTolerance.END_TAG)
            for ends_wrapper, tag in labeled_tags
        )

    @cached_property
    def final_end_tags(self) -> StreamingPattern[None] | None:
        """The tags that end a call, valid or not, or None if the frame has no end tag."""
        tags = [split_tags(text)[-1] for text in get_marker_variants(self.frame.closer)]
        tags += self._wrapper_end_tags if self.frame.wrapper and self.frame.wrapper.closer else []
        return compile_markers((None, tags), tolerance=MatchTolerance.END_TAG) if tags else None

    @cached_property
    def header_end(self) -> StreamingPattern[None]:
        """The tag that ends the call header, which a model may duplicate."""
        return compile_markers(
            (None, filter(None, (split_header(text)[1] for text in get_marker_variants(self.frame.head))))
        )

    @cached_property
    def body_start(self) -> StreamingPattern[bool]:
        """The text after a header that makes it a call, labeled with whether that holds for any word as the name."""
        is_conclusive = self.has_keys and self.frame in self._dialect.calls
        end_tags = (*self._call_end_tags, *self._wrapper_end_tags)
        return StreamingPattern(
            [
                *((not self.has_keys, build_exact_atoms(bracket)) for bracket in self._brackets),
                *((False, [OPTIONAL_WHITESPACE, *build_exact_atoms(bracket)]) for bracket in self._brackets),
                *self._build_extra_body_starts(),
                *(
                    (is_conclusive, [OPTIONAL_WHITESPACE, *build_marker_atoms(tag, MatchTolerance.END_TAG)])
                    for tag in end_tags
                ),
            ]
        )

    @cached_property
    def unmarked_body_start(self) -> StreamingPattern[bool]:
        """Like `body_start`, for a header that no marker precedes."""
        return self.body_start

    @cached_property
    def delimiters(self) -> StreamingPattern[None]:
        return compile_markers((None, self._get_delimiters()))

    def build_next_call_alternatives(self) -> list[list[PatternAtom]]:
        """Return patterns for the end of one call and the name of the next, with only a separator between them."""
        return []

    def _build_extra_body_starts(self) -> list[tuple[bool, list[PatternAtom]]]:
        return []

    def _get_delimiters(self) -> list[str]:
        dialect = self._dialect
        spans = [*dialect.reasoning, dialect.answer] if dialect.message_start else [dialect.answer]
        end_tags = [text for span in spans if span for text in get_marker_variants(span.closer)]
        return [*get_marker_variants(dialect.message_start), *dialect.markup, *end_tags]


class CompiledPythonFrame(CompiledFrame):
    notation = PYTHON
    _brackets = "("

    @cached_property
    def unmarked_body_start(self) -> StreamingPattern[bool]:
        keyword = [build_repeat_atom(r"[\w.$@-]"), OPTIONAL_WHITESPACE, *build_exact_atoms("=")]
        return StreamingPattern(
            (True, [*build_exact_atoms("("), OPTIONAL_WHITESPACE, *rest]) for rest in (build_exact_atoms(")"), keyword)
        )

    def build_next_call_alternatives(self) -> list[list[PatternAtom]]:
        return [[*build_exact_atoms(")"), *_SEPARATOR, build_repeat_atom(r"[\w.-]", "name"), *build_exact_atoms("(")]]


class CompiledEnvelopeFrame(CompiledFrame):
    def __init__(self, frame: Frame, dialect: Dialect) -> None:
        super().__init__(frame, dialect)
        assert isinstance(frame.body, Envelope)
        self.envelope = frame.body
        self.notation = PYTHON if frame.body.is_python else JSON

    def build_next_call_alternatives(self) -> list[list[PatternAtom]]:
        start, name = (
            [*build_exact_atoms("}"), *_SEPARATOR, *build_exact_atoms("{"), OPTIONAL_WHITESPACE],
            [_ANY_QUOTE, build_repeat_atom(r"[\w.-]", "name")],
        )
        if not self.envelope.name:
            return [[*start, *name]]
        id_field = [
            *_build_key_atoms(self.envelope.id or "id"),
            build_repeat_atom(r"""[\w"'-]"""),
            OPTIONAL_WHITESPACE,
            PatternAtom(","),
            OPTIONAL_WHITESPACE,
        ]
        return [[*start, *first, *_build_key_atoms(self.envelope.name), *name] for first in ([], id_field)]


def split_header(header: str) -> tuple[str, str]:
    """Split `header` into its text up to the last slot and the complete tags after it. `>` and `.call` are not tags."""
    end = SLOT.split(header)[-1]
    return (header.removesuffix(end), end) if end.lstrip().startswith(("<", "[", "`")) else (header, "")


def _build_key_atoms(key: str) -> list[PatternAtom]:
    return [_ANY_QUOTE, *build_exact_atoms(key), _ANY_QUOTE, OPTIONAL_WHITESPACE, PatternAtom(":"), OPTIONAL_WHITESPACE]


class MarkupKind(Enum):
    """The kind of a markup token, which may also occur as literal text inside a value."""

    WRAPPER_START = auto()
    HEADER = auto()
    KEY = auto()  # the start tag of a value
    FRAGMENT = auto()  # part of a value's start tag, or Gemma's quote
    SPECIAL_TOKEN = auto()  # one of the special tokens that a longer tag is made of
    VALUE_END = auto()
    CALL_END = auto()
    WRAPPER_END = auto()
    DELIMITER = auto()  # may occur between calls, like the start of a message
    UNKNOWN_END_TAG = auto()  # any other end tag
    QUOTED_CALL = auto()  # a header and everything through its end tags


type MarkupAlternatives = list[tuple[MarkupKind, list[PatternAtom]]]

ANY_END_TAG = [
    *build_exact_atoms("</"),
    PatternAtom(r"[^<>\n]{0,64}+", 64, is_extensible=True),
    *build_exact_atoms(">"),
]


class CompiledRawFrame(CompiledFrame, ABC):
    has_raw_values = True

    @cached_property
    def wrapper_start(self) -> StreamingPattern[None]:
        wrappers = [frame.wrapper for frame in (*self._dialect.calls, *self._dialect.drift) if frame.wrapper]
        return compile_markers(
            *((None, get_marker_variants(wrapper.opener)) for wrapper in wrappers), tolerance=MatchTolerance.START_TAG
        )

    @cached_property
    def markup_pattern(self) -> StreamingPattern[MarkupKind]:
        """All the markup that decides where a raw value ends."""
        frames = (*self._dialect.calls, *self._dialect.drift)
        start_tags = [text for frame in frames if frame.wrapper for text in get_marker_variants(frame.wrapper.opener)]
        starts = [
            *((MarkupKind.HEADER, text) for frame in frames for text in self._iter_full_headers(frame)),
            *((MarkupKind.HEADER, text) for text in self._get_word_header_suffixes()),
            *((MarkupKind.WRAPPER_START, text) for text in (*start_tags, *self._get_call_start_tags())),
        ]
        end_tags = [
            *((MarkupKind.CALL_END, tag) for tag in self._call_end_tags),
            *((MarkupKind.WRAPPER_END, tag) for tag in self._wrapper_end_tags),
        ]
        longest_first = sorted(starts, key=lambda start: -len(start[1].strip()))
        return StreamingPattern(
            [
                *((kind, build_marker_atoms(text, MatchTolerance.START_TAG)) for kind, text in longest_first),
                *(  # exact matches first, or `</tool_calls>` would be a misspelled `</tool_call>`
                    (kind, build_marker_atoms(tag, tolerance))
                    for tolerance in (MatchTolerance.EXACT, MatchTolerance.END_TAG)
                    for kind, tag in end_tags
                ),
                *((MarkupKind.DELIMITER, build_marker_atoms(text)) for text in self._get_delimiters()),
                *self._build_value_alternatives(),
                (MarkupKind.UNKNOWN_END_TAG, ANY_END_TAG),
            ]
        )

    @abstractmethod
    def _build_value_alternatives(self) -> MarkupAlternatives:
        """Return the alternatives for the markup that starts and ends a value."""

    def _build_call_alternatives(self) -> MarkupAlternatives:
        """Return the alternatives for a call's start and end tags, at which a streaming value must stop."""
        start_tags = (*self._get_call_start_tags(), *self._get_word_header_suffixes())
        end_tags = (*self._call_end_tags, *self._wrapper_end_tags)
        return [
            *((MarkupKind.WRAPPER_START, build_marker_atoms(text, MatchTolerance.IN_VALUE)) for text in start_tags),
            *((MarkupKind.CALL_END, build_marker_atoms(text, MatchTolerance.IN_VALUE)) for text in end_tags),
        ]

    def _build_token_alternatives(self, *markers: str) -> MarkupAlternatives:
        """Match each token of a multi-token tag like `<|close|>argument<|sep|>`: a malformed tag may have only one."""
        tags = [tag.strip() for marker in markers for tag in split_tags(marker)]
        tokens = [token for token in self._dialect.special_tokens if token not in tags]
        partial_tags = [token for token in tokens if any(token in tag and token[0] == tag[0] for tag in tags)]
        return [
            (MarkupKind.SPECIAL_TOKEN, build_exact_atoms(token))
            for token in partial_tags
            if "|" in token or not token.startswith("<")
        ]

    def _get_call_start_tags(self) -> list[str]:
        frames = (self.frame, *self._dialect.calls)
        markers = [marker for frame in frames for marker in (frame.head, frame.wrapper.opener if frame.wrapper else "")]
        tags = [
            tag
            for marker in markers
            for text in get_marker_variants(marker)
            for tag in split_tags(text)
            if starts_with_markup(tag)
        ]
        return [tag.partition("{name}")[0] for tag in tags]

    def _get_word_header_suffixes(self) -> list[str]:
        """Return the last tags of unwrapped headers that start with a word. Only those are detectable in a value."""
        headers = (
            []
            if self.frame.wrapper
            else [header for header in get_marker_variants(self.frame.head) if not starts_with_markup(header)]
        )
        return [end for _, end in map(split_header, headers) if end]

    def _iter_full_headers(self, frame: Frame) -> Iterator[str]:
        """Yield headers in a form distinct from text: one that is a plain word includes its wrapper's start tag."""
        brace = "{" if isinstance(frame.body, Envelope) else ""
        for header in get_marker_variants(frame.head) or ("",):
            needs_start_tag = frame.wrapper is not None and not (header and starts_with_markup(header))
            start_tags = get_marker_variants(frame.wrapper.opener) if frame.wrapper and needs_start_tag else ("",)
            yield from (start_tag + header + brace for start_tag in start_tags if start_tag + header)


class CompiledGemmaFrame(CompiledRawFrame):
    _brackets = "{("

    def __init__(self, frame: Frame, dialect: Dialect) -> None:
        super().__init__(frame, dialect)
        assert isinstance(frame.body, Gemma)
        self.gemma = frame.body
        token = build_exact_atoms(self.gemma.quote)
        in_tokens = [
            *token,
            build_repeat_atom(rf"[^{token[0].regex}\n]", "key"),
            *token,
            OPTIONAL_WHITESPACE,
            PatternAtom("[:=]"),
        ]
        bare = [build_repeat_atom(r"""[^:=,{}\[\]()<"'\n]""", "key"), PatternAtom("[:=]")]
        self._key_alternatives = [("", in_tokens), *build_quoted_key_alternatives("[:=]"), ("", bare)]

    @cached_property
    def notation(self) -> LiteralNotation:  # type: ignore[override]
        return LiteralNotation(StreamingPattern(self._key_alternatives))

    @cached_property
    def quote(self) -> StreamingPattern[None]:
        return StreamingPattern([(None, build_exact_atoms(self.gemma.quote))])

    @cached_property
    def stop_pattern(self) -> StreamingPattern[MarkupKind]:
        """The markup at which a streaming string must stop."""
        return StreamingPattern(
            [(MarkupKind.FRAGMENT, build_exact_atoms(self.gemma.quote)), *self._build_call_alternatives()]
        )

    def _build_value_alternatives(self) -> MarkupAlternatives:
        end_tags = "|".join(re.escape(tag) for tag in (*self._call_end_tags, *self._wrapper_end_tags))
        return [
            (MarkupKind.FRAGMENT, build_exact_atoms(self.gemma.quote)),
            (MarkupKind.VALUE_END, [PatternAtom(rf"[}})](?={OPTIONAL_WHITESPACE.regex}(?:{end_tags}))")]),
        ]


class CompiledTagFrame(CompiledRawFrame):
    has_keys = True

    def __init__(self, frame: Frame, dialect: Dialect) -> None:
        super().__init__(frame, dialect)
        assert isinstance(frame.body, Tags)
        self.tags = frame.body
        self.value_end_tag = get_canonical_marker(self.tags.closer)
        self.has_newline_after_end_tag = self.value_end_tag.endswith("\n")
        self._value_start_tags, self._value_end_tags = (
            get_marker_variants(self.tags.opener),
            get_marker_variants(self.tags.closer),
        )

    @cached_property
    def key_tag(self) -> StreamingPattern["KeyTagVariant"]:
        return StreamingPattern(self._build_key_alternatives())

    @cached_property
    def key_start(self) -> StreamingPattern[None]:
        return StreamingPattern((None, sequence) for sequence in self._build_key_starts())

    @cached_property
    def stray_end_tag(self) -> StreamingPattern[None]:
        return compile_markers((None, self._value_end_tags))

    @cached_property
    def missing_value(self) -> StreamingPattern[None]:
        end_tags = [
            build_marker_atoms(text, MatchTolerance.IN_VALUE)
            for text in (*self._call_end_tags, *self._wrapper_end_tags)
        ]
        return StreamingPattern(
            (None, [OPTIONAL_WHITESPACE, *sequence]) for sequence in (*self._build_key_starts(), *end_tags)
        )

    @cached_property
    def cdata_start(self) -> StreamingPattern[None] | None:
        return compile_markers((None, get_marker_variants(self.tags.cdata.opener))) if self.tags.cdata else None

    @cached_property
    def stop_pattern(self) -> StreamingPattern[MarkupKind]:
        """The markup at which a streaming value must stop."""
        cdata_end = get_canonical_marker(self.tags.cdata.closer) if self.tags.cdata else ""
        unopened = [
            (MarkupKind.FRAGMENT, build_marker_atoms(cdata_end + text)) for text in self._value_end_tags if cdata_end
        ]
        return StreamingPattern([*unopened, *self._build_stop_alternatives(MarkupKind.VALUE_END)])

    @cached_property
    def cdata_stop_pattern(self) -> StreamingPattern[MarkupKind]:
        assert self.tags.cdata
        end = get_canonical_marker(self.tags.cdata.closer)
        end_tags = [(MarkupKind.VALUE_END, build_marker_atoms(end + text)) for text in self._value_end_tags]
        return StreamingPattern(
            [
                *end_tags,
                (MarkupKind.FRAGMENT, build_marker_atoms(end)),
                *self._build_stop_alternatives(MarkupKind.FRAGMENT),
            ]
        )

    def _build_stop_alternatives(self, end_tag_kind: MarkupKind) -> MarkupAlternatives:
        call_alternatives = self._build_call_alternatives()
        followers = [
            *self._build_key_starts(),
            *(sequence for kind, sequence in call_alternatives if kind is MarkupKind.CALL_END),
        ]
        return [
            *((end_tag_kind, build_marker_atoms(text, MatchTolerance.IN_VALUE)) for text in self._value_end_tags),
            *((MarkupKind.FRAGMENT, sequence) for sequence in (*self._build_key_starts(), *self._build_fragments())),
            *call_alternatives,
            *self._build_token_alternatives(*self._value_end_tags),
            *(
                (MarkupKind.UNKNOWN_END_TAG, [*ANY_END_TAG, OPTIONAL_WHITESPACE, *sequence]) for sequence in followers
            ),  # may be misspelled
        ]

    def _build_value_alternatives(self) -> MarkupAlternatives:
        return [
            *((MarkupKind.KEY, sequence) for _, sequence in self._build_key_alternatives()),
            *(
                (MarkupKind.VALUE_END, build_marker_atoms(text, MatchTolerance.IN_VALUE))
                for text in self._value_end_tags
            ),
            *((MarkupKind.FRAGMENT, sequence) for sequence in (*self._build_fragments(), *self._build_key_starts())),
            *self._build_token_alternatives(*self._value_end_tags),
        ]

    def _build_extra_body_starts(self) -> list[tuple[bool, list[PatternAtom]]]:
        end_tags = [
            build_marker_atoms(tag, MatchTolerance.IN_VALUE) for tag in (*self._call_end_tags, *self._wrapper_end_tags)
        ]
        strays = [
            [*build_marker_atoms(text), OPTIONAL_WHITESPACE] for text in self._value_end_tags
        ]  # with no value before it
        parenthesis = build_exact_atoms("(")
        return [
            *(
                (True, [OPTIONAL_WHITESPACE, *stray, *sequence])
                for stray in ([], *strays)
                for sequence in self._build_key_starts()
            ),
            *((False, [OPTIONAL_WHITESPACE, *stray, *end_tag]) for stray in strays for end_tag in end_tags),
            (False, [*parenthesis, OPTIONAL_WHITESPACE, PatternAtom(r"[{)]")]),
            (False, [*parenthesis, build_repeat_atom(r"\w"), PatternAtom("=")]),
        ]

    def _build_key_alternatives(self) -> list[tuple["KeyTagVariant", list[PatternAtom]]]:
        return [
            *(
                (KeyTagVariant.MALFORMED, build_marker_atoms(text))
                for start_tag in self._value_start_tags
                for text in _get_duplicated_tag_variants(start_tag)
            ),
            *((KeyTagVariant.CANONICAL, build_marker_atoms(text)) for text in self._value_start_tags),
            *(
                (KeyTagVariant.MALFORMED, build_marker_atoms(text, MatchTolerance.IN_VALUE))
                for text in self._value_start_tags
            ),
            *((KeyTagVariant.MALFORMED, sequence) for sequence in self._iter_attribute_variants()),
            *(
                (KeyTagVariant.INCOMPLETE, build_marker_atoms(text))
                for start_tag in self._value_start_tags
                for text in _get_missing_tag_variants(start_tag)
            ),
        ]

    def _build_key_starts(self) -> list[list[PatternAtom]]:
        return [
            *(build_marker_atoms(get_literal_prefix(text), MatchTolerance.IN_VALUE) for text in self._value_start_tags),
            *self._iter_attribute_variants(),
        ]

    def _build_fragments(self) -> list[list[PatternAtom]]:
        """Match each tag of a multi-tag start marker, and an end tag that lacks its slash."""
        tags = [
            tag
            for start_tag in self._value_start_tags
            for part in re.split(r"\{key\}|\{type\}", start_tag)
            for tag in split_tags(part)
        ]
        tags += [end_tag.replace("</", "<") for end_tag in self._value_end_tags if "</" in end_tag]
        return [
            build_marker_atoms(tag, MatchTolerance.IN_VALUE) for tag in tags if re.fullmatch(r"<[^<>\s]+>", tag.strip())
        ]

    def _iter_attribute_variants(self) -> Iterator[list[PatternAtom]]:
        """Yield the key tags that have other attributes before the key, or lack the name of the key's attribute."""
        others = PatternAtom(r"\s[^<>\n]{0,64}?(?<=\s)", 65, is_extensible=True, partial_regex=r"\s[^<>\n]{0,64}")
        for start_tag in self._value_start_tags:
            if match := re.fullmatch(r'(<[^<>]+?) (\w+="\{key\}")[^<>]*>', start_tag.strip()):
                yield [*build_marker_atoms(match[1]), others, *build_marker_atoms(match[2]), *ANY_END_TAG[2:]]
                yield build_marker_atoms(f'{match[1]}="{{key}}"', MatchTolerance.IN_VALUE) + ANY_END_TAG[2:]


class KeyTagVariant(Enum):
    CANONICAL = auto()
    MALFORMED = auto()
    INCOMPLETE = auto()  # one of its tags is missing


class CompiledNestedFrame(CompiledRawFrame):
    has_keys = True

    def __init__(self, frame: Frame, dialect: Dialect) -> None:
        super().__init__(frame, dialect)
        assert isinstance(frame.body, NestedTags)
        self.tags = frame.body

    @cached_property
    def stop_pattern(self) -> StreamingPattern[MarkupKind]:
        """Any markup. A call's tags come first, since they would also match as an element's tags."""
        return StreamingPattern([*self._build_call_alternatives(), *self._build_value_alternatives()])

    def _build_value_alternatives(self) -> MarkupAlternatives:
        start_tag, end_tag = self.tags.opener, self.tags.closer
        return [
            (MarkupKind.KEY, build_marker_atoms(start_tag)),
            (MarkupKind.VALUE_END, build_marker_atoms(end_tag)),
            *self._build_token_alternatives(start_tag, end_tag),
        ]

    def _build_extra_body_starts(self) -> list[tuple[bool, list[PatternAtom]]]:
        return [
            (
                True,
                [
                    OPTIONAL_WHITESPACE,
                    *build_marker_atoms(get_literal_prefix(self.tags.opener), MatchTolerance.IN_VALUE),
                ],
            )
        ]


def _get_duplicated_tag_variants(start_tag: str) -> Iterable[str]:
    """Return the variants of a multi-tag `start_tag` in which one tag is duplicated."""
    variants = _build_tag_variants(start_tag, 2)
    return [start_tag.partition("{key}")[0] + start_tag, *variants] if variants else []


def _get_missing_tag_variants(start_tag: str) -> Iterable[str]:
    """Return the variants of a multi-tag `start_tag` in which one tag after the key is missing."""
    return _build_tag_variants(start_tag, 0)


def _build_tag_variants(start_tag: str, copy_count: int) -> list[str]:
    before, key, after = start_tag.partition("{key}")
    tags = split_tags(after)
    variants = ("".join([*tags[:index], *[tag] * copy_count, *tags[index + 1 :]]) for index, tag in enumerate(tags))
    return [before + key + variant for variant in variants] if len(tags) > 1 else []
