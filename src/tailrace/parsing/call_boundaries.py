"""Finds where a call ends when its raw values contain the dialect's markup.

`MarkupIndex` tokenizes the markup in the rest of the turn, groups it into boundaries, and pairs those like brackets:

    a header    `<function=f>`, followed by a body
    an ending   a run of end tags. `closes_value` is true if a value's end tag is first: `</parameter></function>`

`CallBoundaryResolver` then decides which endings belong to quoted calls, and which one ends the open call.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Final, NamedTuple

from tailrace.parsing.compiled_frames import CompiledRawFrame, MarkupKind
from tailrace.parsing.patterns import WHITESPACE
from tailrace.parsing.tools import ToolSet

_OPTIONAL_WHITESPACE: Final = re.compile(f"[{WHITESPACE}]*")
_MAX_DELIMITER_TOKENS: Final = 8  # between two calls
CALL_END_KINDS: Final = (MarkupKind.CALL_END, MarkupKind.WRAPPER_END)


class MarkupToken(NamedTuple):
    kind: MarkupKind
    start: int
    stop: int
    next_start: int  # offset of the next non-whitespace character
    name: str = ""  # the tool name in a header, or the key in a start or end tag

    def is_adjacent_to(self, later: "MarkupToken") -> bool:
        return later.start <= self.next_start


class FollowedBy(Enum):
    END = auto()  # of generation
    CALL = auto()
    TEXT = auto()


@dataclass(slots=True)
class CallHeader:
    index: int  # of its first token
    start: int
    is_plausible: bool  # it follows a call directly, or names an offered tool
    needs_value_end_tag: bool
    has_body: bool
    is_offered: bool
    depth: int = 0  # number of values that are open in the call
    is_balanced: bool = True  # its tags pair up
    ending: "CallEnding | None" = None


@dataclass(slots=True)
class CallEnding:
    index: int  # of its first token
    next_index: int
    start: int
    end_tags_start: int  # offset of the call's end tags, after the value's
    followed_by: FollowedBy
    closes_value: bool
    is_fully_closed: bool  # no further end tag is expected
    has_call_end_tags: bool  # all that the dialect writes here, and the next call has its start tag
    shares_wrapper: bool  # it has the call's end tags, and the next call follows in the same wrapper
    is_at_line_end: bool
    end_tag_count: int
    header: CallHeader | None = None

    @property
    def is_well_formed(self) -> bool:
        return self.closes_value and self.has_call_end_tags


class MarkupIndex:
    def __init__(self, text: str, start: int, frame: CompiledRawFrame, tool_set: ToolSet) -> None:
        self.text = text
        self._frame = frame
        self._tool_set = tool_set
        self._tokens = self._tokenize_markup(start)
        self._token_starts = [token.start for token in self._tokens]
        self._endings_by_header_index: dict[int, CallEnding] = {}
        self.boundaries = self._pair_boundaries()

    def iter_tokens(self, offset: int, stop: int) -> Iterator[MarkupToken]:
        """Yield the tokens that start between `offset` and `stop`, with each quoted call as one token."""
        index = bisect_left(self._token_starts, offset)
        while index < len(self._tokens) and (token := self._tokens[index]).start < stop:
            ending = self._endings_by_header_index.get(index)
            if ending is not None and self._tokens[ending.next_index - 1].stop < stop:
                last = self._tokens[ending.next_index - 1]
                yield MarkupToken(MarkupKind.QUOTED_CALL, token.start, last.stop, last.next_start)
                index = ending.next_index
                continue
            if token.kind is not MarkupKind.DELIMITER:
                yield token
            index += 1

    def is_first_markup(self, ending: CallEnding, offset: int) -> bool:
        return bisect_left(self._token_starts, offset) == ending.index

    def is_plain_value_end(self, ending: CallEnding) -> bool:
        return ending.index > 0 and self._tokens[ending.index - 1].kind is MarkupKind.KEY

    def _tokenize_markup(self, start: int) -> list[MarkupToken]:
        markup_pattern, tokens = self._frame.markup_pattern, list[MarkupToken]()
        for match in markup_pattern.full_regex.finditer(self.text, start):
            kind, name = (
                markup_pattern.get_label(match),
                markup_pattern.get_slot(match, "name") or markup_pattern.get_slot(match, "key"),
            )
            token = MarkupToken(
                kind, match.start(), match.end(), self.skip_whitespace(match.end()), name.strip(WHITESPACE)
            )
            if kind is not MarkupKind.UNKNOWN_END_TAG:
                tokens.append(token)
            elif tokens and tokens[-1].is_adjacent_to(token) and self._is_substitute_end_tag(token, tokens[-1].kind):
                tokens.append(token._replace(kind=MarkupKind.CALL_END))
        return tokens

    def _is_substitute_end_tag(self, unknown_tag: MarkupToken, previous_kind: MarkupKind) -> bool:
        """Return whether an unknown end tag follows a call's end tag, or replaces it before the wrapper's end tag."""
        following = self._frame.markup_pattern.full_regex.match(self.text, unknown_tag.next_start)
        precedes_wrapper_end = (
            following is not None and self._frame.markup_pattern.get_label(following) is MarkupKind.WRAPPER_END
        )
        return previous_kind is MarkupKind.CALL_END or (
            previous_kind is MarkupKind.VALUE_END and precedes_wrapper_end and self._frame.call_end_tag_count > 0
        )

    def _pair_boundaries(self) -> list[CallHeader | CallEnding]:
        boundaries: list[CallHeader | CallEnding] = []
        open_headers: list[CallHeader] = []
        index = 0
        while index < len(self._tokens):
            latest = boundaries[-1] if boundaries else None
            follows_call = isinstance(latest, CallEnding) and latest.followed_by is FollowedBy.CALL
            if ending := self._parse_ending(index, open_headers[-1] if open_headers else None):
                self._close_header(ending, open_headers)
                boundaries.append(ending)
                index = ending.next_index
                continue
            header_index = self._skip_delimiters(index)
            if header := self._parse_header(index, header_index, follows_call=follows_call):
                open_headers.append(header)
                boundaries.append(header)
                index = header_index
            elif open_headers:
                _update_header_depth(open_headers[-1], self._tokens[index].kind)
            index += 1
        return boundaries

    def _close_header(self, ending: CallEnding, open_headers: list[CallHeader]) -> None:
        while ending.closes_value and open_headers and not open_headers[-1].needs_value_end_tag:
            open_headers.pop()
        if not open_headers:
            return
        header = open_headers[-1]
        if ending.closes_value or ending.followed_by is not FollowedBy.TEXT or not header.needs_value_end_tag:
            ending.header, header.ending = open_headers.pop(), ending
            has_values = header.needs_value_end_tag and self._frame.has_keys
            header.is_balanced &= header.depth == has_values and (ending.closes_value or not header.needs_value_end_tag)
            self._endings_by_header_index[header.index] = ending
        else:
            header.is_balanced = False

    def _parse_header(self, index: int, header_index: int, *, follows_call: bool) -> CallHeader | None:
        if not self._is_header(header_index, follows_call=follows_call):
            return None
        token, is_empty = self._tokens[header_index], self._get_adjacent_kind(header_index) in CALL_END_KINDS
        needs_value_end_tag = not (is_empty or (self._is_braced(token) and self._frame.has_keys))
        is_offered = self._is_offered(token)
        is_plausible = follows_call or (is_offered and self._has_wrapper_start(index))
        return CallHeader(
            index,
            self._tokens[index].start,
            is_plausible,
            needs_value_end_tag,
            self._has_body(header_index),
            is_offered,
        )

    def _is_header(self, index: int, *, follows_call: bool) -> bool:
        """Return whether a body follows the token, or the token follows a call and names an offered tool."""
        if index == len(self._tokens) or self._tokens[index].kind is not MarkupKind.HEADER:
            return False
        return self._has_body(index) or (follows_call and self._is_offered(self._tokens[index]))

    def _has_wrapper_start(self, index: int) -> bool:
        """Return whether the call at `index` has its wrapper's start tag, or the dialect has none."""
        tokens = self._tokens[index : self._skip_delimiters(index) + 1]
        starts = (self._frame.wrapper_start.full_regex.match(self.text, token.start) for token in tokens)
        return not self._frame.is_enclosed or any(starts)

    def _has_body(self, index: int) -> bool:
        token = self._tokens[index]
        starts = (MarkupKind.KEY, MarkupKind.FRAGMENT, *CALL_END_KINDS) if self._frame.has_keys else CALL_END_KINDS
        is_truncated = self._is_at_end_of_input(token.next_start)
        return is_truncated or self._is_braced(token) or self._get_adjacent_kind(index) in starts

    def _is_braced(self, header: MarkupToken) -> bool:
        return self.text[header.stop - 1] == "{" or self.text.startswith(("{", "("), header.next_start)

    def _parse_ending(self, index: int, header: CallHeader | None) -> CallEnding | None:
        first, frame = self._tokens[index], self._frame
        closes_value = first.kind is MarkupKind.VALUE_END
        if not closes_value and first.kind not in CALL_END_KINDS:
            return None
        last = index
        while self._get_adjacent_kind(last) in CALL_END_KINDS:
            last += 1
        end_tag_count, followed_by = last - index + (not closes_value), self._classify_following_text(last)
        if not end_tag_count and followed_by is FollowedBy.TEXT and not self._is_closed_by_last_value(header, last):
            return None
        is_fully_closed = self._tokens[last].kind is MarkupKind.WRAPPER_END or not frame.is_enclosed
        precedes_header = self._get_adjacent_kind(last) is MarkupKind.HEADER
        precedes_sibling = frame.frame.layout != "each" and precedes_header
        needs_wrapper_end = frame.is_enclosed and not precedes_sibling
        is_end_tag_missing = end_tag_count < frame.call_end_tag_count + needs_wrapper_end or (
            needs_wrapper_end and not is_fully_closed
        )
        is_start_tag_missing = (
            followed_by is FollowedBy.CALL and is_fully_closed and not self._has_wrapper_start(last + 1)
        )
        return CallEnding(
            index=index,
            next_index=last + 1,
            start=first.start,
            end_tags_start=first.stop if closes_value else first.start,
            closes_value=closes_value,
            is_fully_closed=is_fully_closed,
            has_call_end_tags=not (is_end_tag_missing or is_start_tag_missing),
            shares_wrapper=precedes_header and not is_fully_closed and 0 < end_tag_count == frame.call_end_tag_count,
            is_at_line_end="\n" in self.text[self._tokens[last].stop : self._tokens[last].next_start],
            end_tag_count=end_tag_count,
            followed_by=followed_by,
        )

    def _is_closed_by_last_value(self, header: CallHeader | None, end_tag_index: int) -> bool:
        """Return whether this value end tag ends a quoted call, in a dialect that has no call end tag."""
        if self._frame.call_end_tag_count or self._frame.is_enclosed or header is None:
            return False
        return header.depth == 1 and self._get_adjacent_kind(end_tag_index) is not MarkupKind.KEY

    def _classify_following_text(self, last: int) -> FollowedBy:
        next_index = last + 1
        if self._get_adjacent_kind(last) is not None:
            next_index = self._skip_delimiters(next_index)
            if self._is_header(next_index, follows_call=True):
                return FollowedBy.CALL
        # A truncated header may start at any of these offsets, since its prefix is tokenized as a start tag.
        is_at_end = any(self._is_at_end_of_input(token.next_start) for token in self._tokens[last:next_index])
        return FollowedBy.END if is_at_end else FollowedBy.TEXT

    def _is_at_end_of_input(self, offset: int) -> bool:
        """Return whether nothing follows `offset`, or only a partial tag."""
        markup_pattern, remaining_length = self._frame.markup_pattern, len(self.text) - offset
        return not remaining_length or (
            remaining_length <= markup_pattern.max_length
            and markup_pattern.partial_regex.match(self.text, offset) is not None
        )

    def _skip_delimiters(self, index: int) -> int:
        """Return the index after up to `_MAX_DELIMITER_TOKENS` adjacent wrapper start tags and delimiters."""
        stop = min(index + _MAX_DELIMITER_TOKENS, len(self._tokens))
        while index < stop and self._tokens[index].kind in (MarkupKind.WRAPPER_START, MarkupKind.DELIMITER):
            if index + 1 < len(self._tokens) and self._get_adjacent_kind(index) is None:
                break
            index += 1
        return index

    def _get_adjacent_kind(self, index: int) -> MarkupKind | None:
        """Return the kind of the token after `index` if only whitespace separates them, else None."""
        is_touching = index + 1 < len(self._tokens) and self._tokens[index].is_adjacent_to(self._tokens[index + 1])
        return self._tokens[index + 1].kind if is_touching else None

    def _is_offered(self, header: MarkupToken) -> bool:
        return self._tool_set.resolve_name(header.name, exact=False) is not None

    def skip_whitespace(self, offset: int) -> int:
        match = _OPTIONAL_WHITESPACE.match(self.text, offset)
        assert match
        return match.end()


def _update_header_depth(header: CallHeader, kind: MarkupKind) -> None:
    header.depth += (kind is MarkupKind.KEY) - (kind is MarkupKind.VALUE_END)
    header.is_balanced &= header.depth >= 0 and kind not in (MarkupKind.HEADER, MarkupKind.WRAPPER_START)


class TailValidity(IntEnum):
    """The validity of the text after an ending, from best to worst."""

    VALID = auto()  # text, and calls whose tags pair up
    IRREGULAR = auto()  # a later call has a literal or malformed tag, is unfinished, or names no offered tool
    SUSPICIOUS = auto()  # no ending is unmatched, but only because a call to an unknown tool consumes an end tag
    AMBIGUOUS = auto()  # an ending is unmatched, unless it belongs to a later malformed call
    INVALID = auto()  # an ending is unmatched


class CallBoundaryResolver:
    """Selects the ending of an open call among the headers and endings of a `MarkupIndex`.

    Raw values have no escaping, so a value that quotes a call contains the same tags that would end the enclosing call.
    Only the rest of the turn can distinguish them.

    An ending that pairs with a header inside the value belongs to a quoted call. The open call's ending is the first
    that has no such header, provided that its *tail*, the text after it, has no unmatched ending that closes a value.

        <function=save><parameter=text>  A  <function=ls>...</parameter></function>  B  </parameter></function>
                                            ^ header     ^ its ending: quoted           ^ no header: the open call's

    An ending with an unmatched ending in its tail is literal text, and is skipped. But if the unmatched ending could
    also belong to a later call that the model intended, the text is ambiguous, and there is no result.

    Every boundary is visited a constant number of times, and all the calls of a reply share one resolver.
    """

    def __init__(self, markup_index: MarkupIndex) -> None:
        self.markup_index = markup_index
        self._boundaries = markup_index.boundaries
        self._starts = [boundary.start for boundary in self._boundaries]
        self._tail_validity: dict[int, TailValidity] = {}  # keyed by each ending's start offset
        self._classify_tails()

    def find_call_ending(self, offset: int) -> CallEnding | None:
        """Return the ending of the call that has a value open at `offset`, or None if it is missing or ambiguous."""
        for index in range(bisect_left(self._starts, offset), len(self._boundaries)):
            ending = self._boundaries[index]
            if not isinstance(ending, CallEnding):
                continue
            header, validity = ending.header, self._tail_validity[ending.start]
            if header is not None and header.start >= offset:
                # A quoted header that is never closed pairs with the open call's ending.
                if (
                    ending.is_well_formed
                    and validity is TailValidity.VALID
                    and not (header.is_balanced or header.is_plausible)
                ):
                    return ending
            elif not ending.end_tag_count and ending.followed_by is FollowedBy.TEXT:
                continue  # a value's end tag before text ends only a quoted call
            elif self._is_plausible_ending(ending, index, offset):
                return ending
            elif validity is not TailValidity.INVALID and (
                ending.closes_value or ending.followed_by is not FollowedBy.TEXT
            ):
                return None
        return None

    def is_tail_balanced(self, offset: int, is_turn_complete: bool) -> bool:
        """Return whether the text after a body has no unmatched ending. After truncation, one could still follow."""
        index = bisect_left(self._starts, offset)
        previous = self._boundaries[index - 1] if index else None
        first = self._boundaries[index] if index < len(self._boundaries) else None
        if isinstance(previous, CallEnding) and previous.end_tag_count and previous.end_tags_start == offset:
            first = previous  # an index built for an earlier call includes the end tag that this body consumed
        elif not isinstance(first, CallEnding):
            return is_turn_complete and (first is None or self._classify_tail_from(first) <= TailValidity.SUSPICIOUS)
        elif first.closes_value or first.start != self.markup_index.skip_whitespace(offset):  # the end tags are delayed
            return False
        may_be_literal = not is_turn_complete and first.followed_by is FollowedBy.TEXT and not first.is_at_line_end
        return self._tail_validity[first.start] <= TailValidity.SUSPICIOUS and not may_be_literal

    def _is_plausible_ending(self, ending: CallEnding, index: int, offset: int) -> bool:
        """Return whether ending here implies at most one anomaly: markup before `ending`, or a malformed tag in it."""
        validity, is_first = self._tail_validity[ending.start], self.markup_index.is_first_markup(ending, offset)
        if ending.is_well_formed:
            return validity <= (TailValidity.SUSPICIOUS if is_first else TailValidity.IRREGULAR)
        # If only the value's end tag is missing, `ValueBoundaryResolver` handles the markup before it.
        lacks_only_value_end = not ending.closes_value and ending.has_call_end_tags
        has_single_anomaly = is_first or lacks_only_value_end or ending.followed_by is FollowedBy.END
        has_single_anomaly |= ending.closes_value and ending.shares_wrapper
        worst_allowed = (
            TailValidity.IRREGULAR
            if lacks_only_value_end and ending.followed_by is FollowedBy.CALL
            else TailValidity.VALID
        )  # a model quirk
        return validity <= worst_allowed and has_single_anomaly and not self._has_delayed_end_tag(ending, index)

    def _has_delayed_end_tag(self, ending: CallEnding, index: int) -> bool:
        """Return whether an expected end tag appears only after other text."""
        is_end_tag_expected = (
            ending.closes_value and not ending.is_fully_closed and ending.followed_by is FollowedBy.TEXT
        )
        return is_end_tag_expected and any(
            isinstance(later, CallEnding) for later in self._boundaries[index + 1 : index + 2]
        )

    def _classify_tails(self) -> None:
        """Classify each ending's tail, iterating backwards and treating each boundary as if text preceded it."""
        validity = TailValidity.VALID
        for boundary in reversed(self._boundaries):
            if isinstance(boundary, CallHeader):
                validity = self._classify_tail_from(boundary)
                continue
            self._tail_validity[boundary.start] = validity
            if boundary.closes_value:  # after a plain value, it may be the remainder of a call with a malformed header
                validity = (
                    TailValidity.AMBIGUOUS if self.markup_index.is_plain_value_end(boundary) else TailValidity.INVALID
                )

    def _classify_tail_from(self, header: CallHeader) -> TailValidity:
        if not header.has_body:
            return TailValidity.AMBIGUOUS
        following_validity = (
            TailValidity.IRREGULAR if header.ending is None else self._tail_validity[header.ending.start]
        )
        if not header.is_plausible:
            return max(following_validity, TailValidity.SUSPICIOUS if header.is_balanced else TailValidity.AMBIGUOUS)
        call_validity = TailValidity.VALID if header.is_balanced and header.is_offered else TailValidity.IRREGULAR
        return min(max(following_validity, call_validity), TailValidity.AMBIGUOUS)
