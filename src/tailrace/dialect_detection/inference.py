"""Infers a dialect from a chat template alone, and keeps it only if it parses new renderings correctly.

A model generates calls as its template renders them. So we render a turn with known names, keys and values, and any
text between those must be markup. With the probe's words abbreviated, two calls may render as:

    <uses><use=one><arg=a>x</arg><arg=b>y</arg></use><use=two><arg=c>z</arg><arg=d>w</arg></use></uses>

1. `body_inference.py` examines the text between keys and values. `<arg=` precedes each key and `</arg>` follows each
   value, so the body is `Tags("<arg={key}>", "</arg>")`.
2. `marker_inference.py` compares the text before, between and after the calls. `<use=` and `</use>` repeat, so they are
   the call header and the end tag. `<uses>` and `</uses>` do not, so they wrap the section.
3. It finds the markers around reasoning and the answer in the same way.
4. `verify_dialect` renders harder turns, with indented code, nested values and no arguments, and parses them. If any
   differs from its message, inference fails: a wrong dialect would silently corrupt calls.

Markers are first split only at brackets and newlines. If that fails, a second attempt may split them anywhere.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from tailrace.dialect_detection.affixes import TAG
from tailrace.dialect_detection.marker_inference import infer_answer_span, infer_frame, infer_reasoning_span
from tailrace.dialect_detection.probe_renderer import NAMED_ID, PLAIN_CALL, ProbeCall, ProbeRenderer, RenderedTurn
from tailrace.dialects.registry import LEARNED
from tailrace.errors import DialectInferenceError
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.markers import get_canonical_marker, starts_with_markup

# Held-out cases: none of these is used for inference.
_FILE_CALL: ProbeCall = ("write_file", {"path": "mühle/水車.py", "text": "    if a < b:\n        return {1: [2]}\n"})
_SEARCH_CALL: ProbeCall = (
    "find-parts.v2",
    {"code": "007", "exact": True, "filter": {"max": 2.5, "tags": ["a b", "c,d"]}, "limit": 10},
)
_NO_ARGUMENTS: ProbeCall = ("list_jobs", {})
VERIFICATION_CASES: tuple[tuple[str, str, tuple[ProbeCall, ...]], ...] = (
    ("", "", (_FILE_CALL,)),
    ("", "", (_SEARCH_CALL,)),
    ("", "", (_NO_ARGUMENTS, _FILE_CALL)),
    ("Two steps.\nFirst one.", "Looking it up.", (_SEARCH_CALL,)),
    ("No tool is needed.", "It is sunny.", ()),
)


def infer_dialect(renderer: ProbeRenderer) -> Dialect:
    """Infer and verify a dialect from `renderer`. Raises `DialectInferenceError` with the reason if that fails."""
    errors = []
    for split_anywhere in (False, True):
        try:
            dialect = _infer_candidate(renderer, split_anywhere)
            _require_marker(dialect)
            verify_dialect(dialect, renderer)
        except ValueError as error:  # includes a block's validation error for a marker
            errors.append(str(error))
        else:
            return dialect
    raise DialectInferenceError(errors[0])


def _infer_candidate(renderer: ProbeRenderer, split_anywhere: bool) -> Dialect:
    frame, after_calls = infer_frame(renderer, split_anywhere=split_anywhere)
    reasoning = infer_reasoning_span(renderer)
    answer = infer_answer_span(renderer, reasoning)
    dialect = Dialect(LEARNED, [frame], reasoning=[reasoning] if reasoning else [], answer=answer)
    return add_turn_conventions(dialect, renderer, after_calls)


def add_turn_conventions(dialect: Dialect, renderer: ProbeRenderer, after_calls: str = "") -> Dialect:
    """Add the call id format that the template requires, and the tokens with which it ends a turn."""
    if renderer.has_name_in_call_id:
        dialect = replace(dialect, call_id=NAMED_ID)
    elif not renderer.template.capabilities.long_call_ids:
        dialect = replace(dialect, call_id="{id}")
    end_tokens = [*dialect.end_tokens, *_iter_end_tokens(dialect, (after_calls, renderer.end_of_turn))]
    return replace(dialect, end_tokens=list(dict.fromkeys(end_tokens)))


def _iter_end_tokens(dialect: Dialect, endings: tuple[str, ...]) -> Iterator[str]:
    """Yield the first tag of each of `endings` that is not one of the dialect's special tokens."""
    for ending in endings:
        yield from [tag for tag in TAG.findall(ending) if tag not in dialect.special_tokens][:1]


def _require_marker(dialect: Dialect) -> None:
    frame = dialect.calls[0]
    head = get_canonical_marker(frame.head)
    is_python_list = head == "{name}" and frame.layout == "list"
    if not (frame.wrapper or starts_with_markup(head) or is_python_list):
        raise DialectInferenceError("a header routes its calls, and no marker distinguishes them from text")


def verify_dialect(dialect: Dialect, renderer: ProbeRenderer) -> None:
    """Raise `DialectInferenceError` unless `dialect` parses the template's turns back to their messages."""
    check_turn(dialect, renderer.render_turn(PLAIN_CALL), "", "", [PLAIN_CALL])
    for reasoning, content, calls in VERIFICATION_CASES:
        turn = renderer.render_turn(*calls, content=content, reasoning=reasoning)
        if calls and any(token in turn.text.partition(calls[0][0])[0] for token in dialect.end_tokens):
            continue  # the content and the calls became two turns
        # Many templates omit something, such as content beside a call. What they render must round-trip.
        rendered_calls = [call for call in calls if call[0] in turn.text]
        rendered_reasoning, rendered_content = (text if text in turn.text else "" for text in (reasoning, content))
        check_turn(dialect, turn, rendered_reasoning, rendered_content, rendered_calls)


def check_turn(dialect: Dialect, turn: RenderedTurn, reasoning: str, content: str, calls: list[ProbeCall]) -> None:
    """Raise `DialectInferenceError` unless `dialect` parses `turn` to `reasoning`, `content` and `calls`."""
    reply = turn.parse_reply(dialect)
    parsed_calls = [
        (call.name, json.loads(call.arguments) if call.status == "complete" else None) for call in reply.calls
    ]
    for part, actual, expected in (
        ("calls", parsed_calls, calls),
        ("reasoning", reply.reasoning.strip(), reasoning),
        ("content", reply.content.strip(), content),
    ):
        if actual != expected:
            raise DialectInferenceError(f"the inferred dialect parses the {part} of {turn.text!r} as {actual!r}")
