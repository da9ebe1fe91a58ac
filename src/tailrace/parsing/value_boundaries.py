"""Finds where raw values end in buffered text, in a call whose values contain the dialect's markup.

There is one resolver for each body type: `ValueBoundaryResolver` for `Tags`, `resolve_leaf_end` for `NestedTags`, and
`resolve_string_length` for `Gemma`. The parsers end a value that has no markup incrementally, without a resolver. Both
paths must give the same result for such a value, which `tests/parsing/test_buffered_parity.py` verifies.

`call_boundaries` has found where the call ends. The markup before that has three interpretations, tried in order:

    quoted tags     Start and end tags in a value pair up, and are data.
    malformed tag   One tag is missing, duplicated or misspelled. The value ends where the next declared key starts.
    literal tag     Unpaired markup in the middle of a value is data.

For example, with the parameters `cmd` and `timeout`:

    <arg_key>cmd</arg_key><arg_value>ls<arg_key>timeout</arg_key><arg_value>5</arg_value></tool_call>

With quoted tags, `cmd` never ends, since the only end tag pairs with the start tag inside it. With a malformed tag, it
lacks its end tag and ends at `timeout`. That is valid, so a literal tag (a command that ends in 5) is not considered.

An interpretation is rejected if a different, about equally likely call would produce the same text. Then none is used.
"""

import re
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Final, NamedTuple

from tailrace.parsing.call_boundaries import CALL_END_KINDS, CallEnding, FollowedBy, MarkupIndex, MarkupToken
from tailrace.parsing.call_builder import CallBuilder
from tailrace.parsing.compiled_frames import CompiledTagFrame, MarkupKind
from tailrace.parsing.markers import get_canonical_marker
from tailrace.parsing.patterns import MAX_HEADER_LENGTH, OPTIONAL_WHITESPACE, WHITESPACE
from tailrace.parsing.type_coercion import is_coercible

_QUOTES: Final = ('"', "'", "`")
_LITERAL_TAG_PREFIXES: Final = (" ", "\t", *_QUOTES)
_LAST_TAG: Final = re.compile(rf"</([^<>\n]{{0,64}})>[{WHITESPACE}]*\Z")
_AFTER_VALUE: Final = re.compile(rf"{OPTIONAL_WHITESPACE.regex}(?:[)\]}}]|,)")
_CALL_START_KINDS: Final = (MarkupKind.WRAPPER_START, MarkupKind.HEADER)


class ValueBoundary(NamedTuple):
    """The boundaries of one value, as offsets in `MarkupIndex.text`."""

    data_start: int  # after a duplicated start tag, or else 0
    data_stop: int
    stop: int  # where the next key, or the call's end tags, start
    has_end_tag: bool
    is_malformed: bool
    has_markup: bool


class OpenValue(NamedTuple):
    """The value that was streaming when the markup was found."""

    key: str
    last_char: str  # or "" if it has no text yet
    is_cdata: bool


class OpenLeaf(NamedTuple):
    """The leaf of nested tags that was streaming when the markup was found."""

    key: str
    is_empty: bool  # it has no text yet
    may_lack_end_tag: bool  # it is a top-level value, and the turn is complete


class _ValueSegment(NamedTuple):
    key: str
    start: int
    tokens: list[MarkupToken]
    end_tag: MarkupToken | None
    stop: int


class ValueBoundaryResolver:
    def __init__(
        self,
        markup_index: MarkupIndex,
        offset: int,
        ending: CallEnding,
        frame: CompiledTagFrame,
        call: CallBuilder,
        value: OpenValue,
    ):
        self._text = markup_index.text
        self._offset = offset
        self._ending = ending
        self._frame = frame
        self._schema = call.schema
        self._seen_keys = call.keys
        self._open_value = value
        self._tokens = list(markup_index.iter_tokens(offset, ending.end_tags_start))

    def resolve_boundaries(self, is_turn_complete: bool) -> list[ValueBoundary] | None:
        """Return the boundaries of each value, or None if ambiguous. A truncated turn allows no malformed tag."""
        keys = self._find_keys_by_pairing()
        if keys is None and is_turn_complete:
            keys = self._find_keys_by_name()
        if keys is None:
            return None
        values = self._split_values(keys)
        missing_keys = set(self._schema.properties or ()) - self._seen_keys - {value.key for value in values}
        boundaries = [self._resolve_value(value, missing_keys) for value in values]
        resolved = [
            boundary
            for boundary in boundaries
            if boundary is not None and (is_turn_complete or not boundary.is_malformed)
        ]
        return resolved if len(resolved) == len(boundaries) else None

    # Which start tags are keys of the call

    def _find_keys_by_pairing(self) -> list[int] | None:
        """Return the indexes of keys that follow an unmatched end tag, or None if the last value is unclosed."""
        tokens, keys, seen_keys, depth = self._tokens, list[int](), set(self._seen_keys), 0
        for index, token in enumerate(tokens[:-1]):
            if token.kind is MarkupKind.KEY and index not in keys[-1:]:
                depth += 1
            elif token.kind is MarkupKind.VALUE_END and depth:
                depth -= 1
            elif self._is_after_end_tag(index + 1):
                following = tokens[index + 1]
                # As in `TagParser`, any key ends a value that has no markup, even an undeclared or repeated one.
                is_plain_value = index == (keys[-1] + 1 if keys else 0)
                if (is_plain_value and following.kind is MarkupKind.KEY) or self._is_expected_key(following, seen_keys):
                    keys.append(index + 1)
                    seen_keys.add(following.name)
        has_markup = len(tokens) > 2 * len(keys) + 1
        lacks_required_key = has_markup and not self._schema.required <= seen_keys
        return keys if self._ending.closes_value and not depth and not lacks_required_key else None

    def _find_keys_by_name(self) -> list[int] | None:
        """Return the indexes of keys that name a parameter not yet seen, or None if one could equally be data."""
        tokens, indexes_by_key = self._tokens, dict[str, list[int]]()
        for index, token in enumerate(tokens):
            if self._is_expected_key(token, self._seen_keys):
                indexes_by_key.setdefault(token.name, []).append(index)
        keys = []
        for key, indexes in indexes_by_key.items():
            is_required = key in self._schema.required
            closed = [index for index in indexes if self._is_after_end_tag(index)]
            candidates = closed or [index for index in indexes if self._may_follow_unclosed_value(index, is_required)]
            if len(candidates) > 1 or (candidates and not is_required and not self._is_unambiguous_key(candidates[0])):
                return None
            keys += candidates
        return sorted(keys)

    def _is_expected_key(self, token: MarkupToken, seen_keys: set[str]) -> bool:
        return token.kind is MarkupKind.KEY and token.name not in seen_keys and self._schema.is_key_allowed(token.name)

    def _is_after_end_tag(self, index: int) -> bool:
        before = self._tokens[index - 1]
        return index > 0 and before.kind is MarkupKind.VALUE_END and before.is_adjacent_to(self._tokens[index])

    def _may_follow_unclosed_value(self, index: int, is_required: bool) -> bool:
        token, value = self._tokens[index], self._get_plain_value(index)
        if is_required:
            return True
        if (
            value is None
            or not self._schema.has_property(token.name)
            or self._get_preceding_char(token.start) in _QUOTES
        ):
            return False
        return self._get_preceding_char(token.start) != " " or is_coercible(
            value, self._schema.get_property_schema(token.name)
        )

    def _is_unambiguous_key(self, index: int) -> bool:
        """Return whether an optional key has the dialect's exact layout. The call is valid with or without it."""
        token, value = self._tokens[index], self._get_plain_value(index)
        if value is None or self._is_after_end_tag(index):
            return value is not None
        schema = self._schema.get_property_schema(token.name)
        accepts_string = schema is None or "string" in schema.json_types
        return is_coercible(value, schema) and not (accepts_string and self._get_preceding_char(token.start) == " ")

    def _get_plain_value(self, index: int) -> str | None:
        """Return the value after the key at `index`, if it has no markup and ends like a top-level value."""
        tokens, start = self._tokens, self._tokens[index].stop
        if index + 1 == len(tokens):
            return self._text[start : self._ending.start]
        after = tokens[index + 1]
        is_last = index + 2 == len(tokens) and self._ending.closes_value
        precedes_key = (
            index + 2 < len(tokens) and tokens[index + 2].kind is MarkupKind.KEY and self._is_after_end_tag(index + 2)
        )
        return (
            self._text[start : after.start]
            if is_last or precedes_key or self._is_expected_key(after, self._seen_keys)
            else None
        )

    def _split_values(self, keys: list[int]) -> list[_ValueSegment]:
        tokens, values = self._tokens, []
        key, start, first = self._open_value.key, self._offset, 0
        for index in [*keys, len(tokens)]:
            is_last = index == len(tokens)
            has_end_tag = self._ending.closes_value if is_last else self._is_after_end_tag(index)
            stop = self._ending.end_tags_start if is_last else tokens[index].start
            inside = tokens[first : index - has_end_tag]
            values.append(_ValueSegment(key, start, inside, tokens[index - 1] if has_end_tag else None, stop))
            if not is_last:
                key, start, first = tokens[index].name, tokens[index].stop, index + 1
        return values

    # The data of each value

    def _resolve_value(self, value: _ValueSegment, missing_keys: set[str]) -> ValueBoundary | None:
        if self._is_cdata(value):
            return self._resolve_cdata_value(value)
        if value.end_tag is None:
            return self._resolve_unclosed_value(value)
        boundary = ValueBoundary(
            0, value.end_tag.start, value.stop, has_end_tag=True, is_malformed=False, has_markup=bool(value.tokens)
        )
        cdata = self._frame.tags.cdata
        if cdata and self._text.endswith(
            get_canonical_marker(cdata.closer), 0, value.end_tag.start
        ):  # `<![CDATA[` may be missing
            return None
        if not value.tokens:
            return boundary
        schema = self._schema.get_property_schema(value.key)
        is_scalar = schema is not None and not schema.json_types & {"string", "array", "object"}
        unpaired = self._find_unpaired_tokens(value.tokens)
        first, last = value.tokens[0], value.tokens[-1]
        if self._may_contain_key(value, value.end_tag, unpaired, missing_keys):
            return None
        if first in unpaired and self._is_at_start(value, first):
            is_duplicated = first.kind is MarkupKind.KEY and first.name == value.key and len(unpaired) == 1
            is_duplicated &= not self._is_cdata(value._replace(start=first.stop))
            return boundary._replace(data_start=first.stop, is_malformed=True) if is_duplicated else None
        if last in unpaired and self._is_at_end(last, value.end_tag):
            extra = sorted(unpaired, key=lambda token: token.start)
            return (
                boundary._replace(data_stop=extra[0].start, is_malformed=True)
                if self._is_duplicated_ending(extra)
                else None
            )
        return None if is_scalar else boundary  # a number cannot contain markup

    def _is_duplicated_ending(self, tokens: list[MarkupToken]) -> bool:
        """Return whether `tokens` duplicate the value's end tag, and possibly the call's end tags."""
        first = tokens[0]
        is_contiguous = all(
            token.kind in CALL_END_KINDS and before.is_adjacent_to(token) for before, token in pairwise(tokens)
        )
        return first.kind is MarkupKind.VALUE_END and self._has_canonical_layout(first) and is_contiguous

    def _resolve_cdata_value(self, value: _ValueSegment) -> ValueBoundary | None:
        assert self._frame.tags.cdata
        cdata_start, cdata_end = (
            get_canonical_marker(self._frame.tags.cdata.opener),
            get_canonical_marker(self._frame.tags.cdata.closer),
        )
        data = self._text[value.start : value.end_tag.start if value.end_tag else value.stop].rstrip(WHITESPACE)
        is_duplicated = data.endswith(cdata_end * 2) or cdata_end + cdata_start in data
        if is_duplicated or not data.endswith(cdata_end):
            return None
        data_stop = value.start + len(data) - len(cdata_end)
        return ValueBoundary(
            0,
            data_stop,
            value.stop,
            has_end_tag=True,
            is_malformed=value.end_tag is None,
            has_markup=bool(value.tokens),
        )

    def _resolve_unclosed_value(self, value: _ValueSegment) -> ValueBoundary | None:
        stop, has_end_tag = value.stop, False
        last_tag = _LAST_TAG.search(self._text, max(value.start, stop - MAX_HEADER_LENGTH), stop)
        if last_tag and self._is_misspelled_end_tag(last_tag[1], value):
            stop, has_end_tag = last_tag.start(), True
        if any(token.start < stop for token in value.tokens):
            return None
        if value.stop == self._ending.end_tags_start and not (has_end_tag or self._has_canonical_ending_layout()):
            return None
        return ValueBoundary(0, stop, value.stop, has_end_tag, is_malformed=True, has_markup=False)

    def _is_misspelled_end_tag(self, name: str, value: _ValueSegment) -> bool:
        expected_name = self._frame.value_end_tag.strip(WHITESPACE + "</>")
        matches_key = name == value.key and name not in ("html", "body", "text", "title", "code")
        return matches_key or SequenceMatcher(None, name, expected_name).ratio() > 0.5

    def _has_canonical_ending_layout(self) -> bool:
        """Return False for one end tag in mid-line where the dialect has none: it is likelier a literal tag."""
        ending, before = self._ending, self._get_preceding_char(self._ending.start)
        if before in _LITERAL_TAG_PREFIXES and not (ending.end_tag_count > 1 and ending.followed_by is FollowedBy.END):
            return False
        is_at_line_start = before in ("\n", "") or not self._frame.has_newline_after_end_tag
        return (is_at_line_start or ending.end_tag_count > 1 or ending.followed_by is FollowedBy.CALL) and (
            ending.is_fully_closed or ending.followed_by is not FollowedBy.TEXT
        )

    def _may_contain_key(
        self, value: _ValueSegment, end_tag: MarkupToken, unpaired: list[MarkupToken], missing_keys: set[str]
    ) -> bool:
        """Return whether the value may end earlier, at an undeclared, repeated, misspelled or missing key."""
        tokens = [token for token in value.tokens if token.kind not in (MarkupKind.FRAGMENT, MarkupKind.SPECIAL_TOKEN)]
        if len(tokens) > 1 and (tokens[-2].kind, tokens[-1].kind) == (MarkupKind.VALUE_END, MarkupKind.KEY):
            return tokens[-2].is_adjacent_to(tokens[-1])
        if not tokens or tokens[-1].kind is not MarkupKind.VALUE_END or tokens[-1] not in unpaired:
            return False
        stray = tokens[-1]
        after = self._text[stray.stop : end_tag.start]
        if not after.strip(WHITESPACE) or not self._has_canonical_layout(stray):
            return False
        has_canonical_layout = (
            after[0] == "\n" if self._frame.has_newline_after_end_tag else after[0] not in _LITERAL_TAG_PREFIXES
        )
        first_line = after.lstrip(WHITESPACE)[:MAX_HEADER_LENGTH].partition("\n")[0]
        return any(
            (key in first_line and ">" in first_line)
            or (has_canonical_layout and is_coercible(after, self._schema.get_property_schema(key)))
            for key in missing_keys
        )

    def _find_unpaired_tokens(self, tokens: list[MarkupToken]) -> list[MarkupToken]:
        """Return the unpaired tokens. Call tags pair loosely, since dialects differ in how many delimit a call."""
        start_tags: list[MarkupToken] = []
        unpaired: list[MarkupToken] = []
        for token in tokens:
            is_closing_fragment = token.kind is MarkupKind.FRAGMENT and "</" in self._text[token.start : token.stop]
            if token.kind is MarkupKind.VALUE_END or is_closing_fragment:
                if start_tags:
                    start_tags.pop()
                else:
                    unpaired.append(token)
            elif token.kind in (MarkupKind.KEY, MarkupKind.FRAGMENT):
                start_tags.append(token)
            elif token.kind is MarkupKind.SPECIAL_TOKEN:
                unpaired.append(token)
        starts = [token for token in tokens if token.kind in _CALL_START_KINDS]
        ends = [token for token in tokens if token.kind in CALL_END_KINDS]
        unpaired += [token for token in starts if not ends or token.start > ends[-1].start]
        unpaired += [token for token in ends if not starts or token.start < starts[0].start]
        return unpaired + start_tags

    # Layout

    def _is_cdata(self, value: _ValueSegment) -> bool:
        cdata = self._frame.cdata_start
        if value.start == self._offset:
            return self._open_value.is_cdata
        return cdata is not None and cdata.full_regex.match(self._text, value.start) is not None

    def _is_at_start(self, value: _ValueSegment, token: MarkupToken) -> bool:
        if value.start == self._offset:
            return token.start == self._offset and not self._open_value.last_char
        return self._text[value.start : token.start] in ("", self._frame.tags.padding)

    def _is_at_end(self, token: MarkupToken, end_tag: MarkupToken) -> bool:
        newline = (
            "\n"
            if token.kind is MarkupKind.VALUE_END and self._frame.has_newline_after_end_tag
            else self._frame.tags.padding
        )
        is_complete_tag = not self._text[token.stop - 1].isalnum()
        return is_complete_tag and self._text[token.stop : end_tag.start] in ("", newline)

    def _has_canonical_layout(self, end_tag: MarkupToken) -> bool:
        """Return whether `end_tag` is positioned as the dialect writes it, and not like a literal tag in a sentence."""
        before = self._get_preceding_char(end_tag.start)
        return before in ("\n", "") if self._frame.tags.padding else before not in _LITERAL_TAG_PREFIXES

    def _get_preceding_char(self, offset: int) -> str:
        return self._text[offset - 1] if offset > self._offset else self._open_value.last_char


def resolve_leaf_end(
    markup_index: MarkupIndex, offset: int, ending: CallEnding, call: CallBuilder, leaf: OpenLeaf
) -> tuple[int, int] | None:
    """Return the lengths of the text of `leaf` after `offset` and of its end tag, or None if ambiguous."""
    tokens, end_tag = _find_leaf_end_tag(markup_index, offset, ending, leaf.key)
    if end_tag is not None:
        is_at_value_boundary = tokens and (
            (leaf.is_empty and tokens[0].start == offset) or tokens[-1].stop == end_tag.start
        )
        is_ambiguous = is_at_value_boundary and not _is_balanced(tokens)
        return None if is_ambiguous else (end_tag.start - offset, end_tag.stop - end_tag.start)
    if not leaf.may_lack_end_tag or leaf.is_empty or f"</{leaf.key}>" in call.get_value_prefix(leaf.key):
        return None
    is_call_end = ending.start == offset and not ending.closes_value and ending.followed_by is not FollowedBy.TEXT
    precedes_key = bool(tokens) and tokens[0].kind is MarkupKind.KEY and call.is_key_expected(tokens[0].name)
    return (0, 0) if is_call_end or precedes_key else None


def _find_leaf_end_tag(
    markup_index: MarkupIndex, offset: int, ending: CallEnding, key: str
) -> tuple[list[MarkupToken], MarkupToken | None]:
    """Return the tokens in a leaf, and the first unmatched end tag for `key` that precedes another tag."""
    tokens: list[MarkupToken] = []
    candidate, depth = None, 0
    for token in markup_index.iter_tokens(offset, ending.end_tags_start):
        if candidate is not None and candidate.is_adjacent_to(token):
            return tokens[:-1], candidate
        tokens.append(token)
        candidate = token if (token.kind, token.name, depth) == (MarkupKind.VALUE_END, key, 0) else None
        if token.name == key and candidate is None:
            depth += (token.kind is MarkupKind.KEY) - (token.kind is MarkupKind.VALUE_END)
    is_last = candidate is not None and candidate.start == ending.start
    return (tokens[:-1], candidate) if is_last else (tokens, None)


def _is_balanced(tokens: list[MarkupToken]) -> bool:
    keys = [token.name for token in tokens if token.kind is MarkupKind.KEY]
    closed_keys = [token.name for token in tokens if token.kind is MarkupKind.VALUE_END]
    others = [
        token for token in tokens if token.kind not in (MarkupKind.KEY, MarkupKind.VALUE_END, MarkupKind.QUOTED_CALL)
    ]
    return sorted(keys) == sorted(closed_keys) and not others


def resolve_string_length(markup_index: MarkupIndex, offset: int, ending: CallEnding) -> int | None:
    """Return the length of a Gemma string's text after `offset`, or None if it does not end before `ending`.

    The same token opens and closes a string, so it ends at the first unpaired quote token before a comma or a bracket.
    """
    is_inside_pair = False
    for token in markup_index.iter_tokens(offset, ending.start):
        if token.kind is MarkupKind.FRAGMENT:
            if not is_inside_pair and _AFTER_VALUE.match(markup_index.text, token.stop):
                return token.start - offset
            is_inside_pair = not is_inside_pair
    return None
