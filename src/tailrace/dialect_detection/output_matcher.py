"""Ranks the dialects that could have generated a captured reply, by parsing it with each.

The wrong dialect leaves markup in the content, and the right one does not. So the primary score of a dialect is how
much of the text it parses as markup or calls. For example:

    Look it up.</think><tool_call>{"name": "tide", "arguments": {}}</tool_call><|im_end|>

`mistral` explains only `</think>`, by assuming that the prompt opened reasoning. `xing4` also explains the call.
`hermes`, `ernie` and `qwen3-coder` explain the end token too. Of those, `qwen3-coder` emits a notice, because a JSON
body is drift for it. Nothing in the text distinguishes the other two, so the more popular comes first. `_MatchScore`
lists the criteria in order.

A capture comes with no tools, so every name is accepted.
"""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from tailrace.dialect_detection.template_matcher import has_same_padding, list_frame_markers
from tailrace.dialects.registry import all_dialects, get_aliases
from tailrace.parsing.dialect import Dialect, Frame
from tailrace.parsing.markers import (
    SLOT,
    Marker,
    get_canonical_marker,
    get_marker_variants,
    split_tags,
    starts_with_markup,
)
from tailrace.parsing.parser import DialectParser
from tailrace.parsing.reply import Reply

# A markerless call is recognized only if its tool is offered. This finds candidate names: in an object, before Python
# arguments, or on a separate line before a JSON body.
_CANDIDATE_NAME = re.compile(r'"name"\s*:\s*"([^"\s]{1,128})"|(?<![\w.-])([\w.-]{1,128}+)(?:\(|\n\{)')
_TAG_START = re.compile(r"[<\[◁]\S{2}")
_MAX_NAMES = 256
_MAX_HEADER_LENGTH = 256
_MIN_HEADER_SIZE = 5  # a shorter prefix, such as `[`, also ends ordinary text


class _MatchScore(NamedTuple):
    """Compared lexicographically; higher is better. Sizes count non-whitespace characters."""

    explained_size: int  # the size of the markup, the calls, and the reasoning that the text itself opens
    markup_size: int  # the same without the reasoning
    complete_calls: int
    negated_notice_count: int
    marker_size: int  # the size of the dialect's markers that appear without drift
    uses_first_frame: bool  # a call starts as the dialect's first frame does
    is_wrapped: bool  # no content lacks a wrapper that the dialect would have written
    has_same_padding: bool
    alias_count: int  # the number of aliases that other servers have for the dialect


@dataclass(frozen=True)
class DialectGuess:
    dialect: Dialect
    in_reasoning: bool  # the reply parses best as starting in reasoning that the prompt opened


class _Capture:
    """A captured reply, with the results that all dialects share."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.compact_text = _remove_whitespace(text)
        self.tools = find_candidate_tools(text)
        self.has_substring = cache(text.__contains__)
        self.count_non_whitespace = cache(_count_non_whitespace)  # most dialects return the same content


def guess_dialects(text: str) -> list[DialectGuess]:
    """Return the dialects that explain any of `text`, best first."""
    return [guess for score, guess in _rank_dialects(_Capture(text), all_dialects()) if score.markup_size > 0]


def find_better_guess(text: str, dialect: Dialect) -> DialectGuess | None:
    """Return the best guess if it finds markup that `dialect` would leave in the content, or else None."""
    capture = _Capture(text)
    (best, guess), *_ = _rank_dialects(capture, all_dialects())
    [(current, _)] = _rank_dialects(capture, [dialect])
    has_evidence = best.marker_size > current.marker_size or best.complete_calls > current.complete_calls
    return (
        guess
        if has_evidence and best.markup_size > current.markup_size and best.explained_size > current.explained_size
        else None
    )


def find_candidate_tools(text: str) -> list[dict[str, str]]:
    """Return a tool for each word in `text` that may be the name of a markerless call."""
    names: dict[str, None] = {}
    for match in _CANDIDATE_NAME.finditer(text):
        names[match[1] or match[2]] = None
        if len(names) == _MAX_NAMES:
            break
    return [{"name": name} for name in names]


def contains_dialect_tag(text: str) -> bool:
    """Return whether `text` has a tag of any dialect. Unlike ranking, this compiles no dialect's patterns."""
    return any(tag in text for dialect in all_dialects() for tag in _list_dialect_tags(dialect))


def strip_end_token(text: str, dialect: Dialect) -> str:
    """Remove a trailing end token. A capture with special tokens includes it, but a parser is never fed it."""
    trimmed = text.rstrip()
    return next((trimmed.removesuffix(token) for token in dialect.end_tokens if trimmed.endswith(token)), text)


def ends_in_call_header(text: str) -> bool:
    """Return whether `text` ends inside the header of a call, in any dialect, before the call's name is complete."""
    frames = (frame for dialect in all_dialects() for frame in dialect.calls)
    return any(_measure_truncated_header(frame, text[-_MAX_HEADER_LENGTH:]) >= _MIN_HEADER_SIZE for frame in frames)


def has_unopened_reasoning_end(dialect: Dialect, text: str) -> bool:
    for span in dialect.reasoning:
        for end_tag in filter(
            starts_with_markup, get_marker_variants(span.closer)
        ):  # "Here is my response:" may be ordinary text
            literal = re.escape(_get_literal_prefix(end_tag))
            match = re.search(f"{literal}(?<!`{literal})", text)  # a leading lookbehind would disable prefix search
            if match and not any(
                _get_literal_prefix(start_tag) in text[: match.start()]
                for start_tag in get_marker_variants(span.opener)
            ):
                return True
    return False


def _rank_dialects(capture: _Capture, dialects: list[Dialect]) -> list[tuple[_MatchScore, DialectGuess]]:
    scored = []
    for dialect in dialects:
        starts = (False, True) if has_unopened_reasoning_end(dialect, capture.text) else (False,)
        guesses = [DialectGuess(dialect, start) for start in starts]
        candidates = [(_score_guess(guess, capture), guess) for guess in guesses]
        scored.append(max(candidates, key=lambda candidate: candidate[0]))
    return sorted(scored, key=lambda candidate: candidate[0], reverse=True)


def _score_guess(guess: DialectGuess, capture: _Capture) -> _MatchScore:
    dialect, text, compact_text = guess.dialect, capture.text, capture.compact_text
    parser = DialectParser(dialect, capture.tools, in_reasoning=guess.in_reasoning, unknown_tools="call")
    reply = Reply.from_events(parser.feed(strip_end_token(text, dialect)) + parser.finish())
    complete_calls = sum(call.status == "complete" for call in reply.calls)
    dialect_markers = _find_dialect_markers(dialect, capture)
    reasoning_size = capture.count_non_whitespace(reply.reasoning)
    markup_size = len(compact_text) - capture.count_non_whitespace(reply.content) - reasoning_size
    if complete_calls < len(reply.calls):  # an invalid call consumes later text without explaining it
        parsed_size = sum(_count_non_whitespace(call.name + call.arguments) for call in reply.calls)
        markup_size = min(
            markup_size, parsed_size + sum(_count_non_whitespace(part) * text.count(part) for part in dialect_markers)
        )
    else:
        markup_size += max(
            (_measure_truncated_header(frame, reply.content[-_MAX_HEADER_LENGTH:]) for frame in dialect.calls),
            default=0,
        )
    return _MatchScore(
        explained_size=markup_size + (0 if guess.in_reasoning else reasoning_size),
        markup_size=markup_size,
        complete_calls=complete_calls,
        negated_notice_count=-len(reply.notices),
        marker_size=sum(map(_count_non_whitespace, dialect_markers)),
        uses_first_frame=any(_get_call_prefix(frame) in compact_text for frame in dialect.calls[:1] if reply.calls),
        is_wrapped=not (reply.content and dialect.answer)
        or bool(_find_marker_literals(dialect.answer.opener, capture)),
        has_same_padding=not reply.calls or has_same_padding(dialect, text),
        alias_count=len(get_aliases(dialect.name)),
    )


def _find_dialect_markers(dialect: Dialect, capture: _Capture) -> set[str]:
    """Return the literal parts of the dialect's markers that occur in `capture`."""
    return {part for marker in _list_markers(dialect) for part in _find_marker_literals(marker, capture)}


@lru_cache(maxsize=256)
def _list_dialect_tags(dialect: Dialect) -> frozenset[str]:
    """Return the literal parts of the dialect's markers, except those that are common in text, such as `call:`."""
    variants = (variant for marker in _list_markers(dialect) for variant in get_marker_variants(marker))
    return frozenset(part for variant in variants for part in _split_literals(variant) if _TAG_START.search(part))


def _list_markers(dialect: Dialect) -> list[Marker]:
    """Return the dialect's markers, excluding those of drift frames."""
    spans = [*dialect.reasoning, *([dialect.answer] if dialect.answer else [])]
    markers = [marker for frame in dialect.calls for marker in list_frame_markers(frame)]
    markers += [marker for span in spans for marker in (span.opener, span.closer)]
    return [*markers, dialect.message_start, *dialect.markup, *dialect.end_tokens]


def _find_marker_literals(marker: Marker, capture: _Capture) -> list[str]:
    """Return the literal parts of the first variant of `marker` that occurs completely in `capture`."""
    for variant in get_marker_variants(marker):
        parts = _split_literals(variant)
        if all(map(capture.has_substring, parts)):
            return parts
    return []


def _split_literals(marker: str) -> list[str]:
    literals = SLOT.split(marker.replace("{suffix}", ""))[::2]
    return [tag.strip() for literal in literals for tag in split_tags(literal)]


def _measure_truncated_header(frame: Frame, text_suffix: str) -> int:
    """Return the size of a trailing call header truncated before its name ends, which the parser leaves as content."""
    first = _get_literal_prefix(get_canonical_marker(frame.wrapper.opener if frame.wrapper else frame.head))
    if not first or not starts_with_markup(first) or first not in text_suffix:
        return 0
    expected, tail = _get_call_prefix(frame), text_suffix[text_suffix.rindex(first) :]
    if expected.startswith(_remove_whitespace(tail)):
        return _count_non_whitespace(tail)
    name = _remove_whitespace(tail).removeprefix(expected)
    is_name = len(name) < _count_non_whitespace(tail) and tail.endswith(name) and re.fullmatch(r"[\w.:-]+", name)
    return len(expected) if is_name else 0


def _get_call_prefix(frame: Frame) -> str:
    """Return the text that precedes a call's name, without whitespace."""
    start = get_canonical_marker(frame.wrapper.opener) if frame.wrapper else ""
    start += ("[" if frame.layout == "list" else "") + get_canonical_marker(frame.head)
    return _remove_whitespace(_get_literal_prefix(start + frame.body._name_prefix))


def _get_literal_prefix(marker: str) -> str:
    return SLOT.split(marker)[0].strip()


def _count_non_whitespace(text: str) -> int:
    return len(_remove_whitespace(text))


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
