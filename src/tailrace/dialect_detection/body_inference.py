"""Locates the probe's arguments in a rendering, and infers their body type."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from tailrace.dialect_detection.affixes import find_common_prefix, find_common_suffix
from tailrace.dialect_detection.probe_renderer import PLAIN_CALL, ProbeCall, ProbeRenderer
from tailrace.errors import DialectInferenceError
from tailrace.parsing.dialect import Body, Envelope, Gemma, Json, NestedTags, Python, Span, Tags
from tailrace.parsing.markers import get_canonical_marker

_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class CallMatch:
    """The location of a call in a rendering. It starts at the call's name, or at its envelope."""

    body: Body
    start: int
    after_name: str  # between the name and the body
    end: int


class _CallSegments(NamedTuple):
    """The text between the known name, keys and values of a probe call with two arguments."""

    start: int  # of the name
    after_name: str  # from the name to the first key
    start_tag_suffix: str  # from the first key to its value
    between: str  # from that value to the second key
    end: int  # of the second value
    rest: str


@dataclass(frozen=True)
class _CallSearch:
    renderer: ProbeRenderer
    text: str
    call: ProbeCall
    start_offset: int
    split_anywhere: bool

    @cached_property
    def segments(self) -> _CallSegments:
        name, arguments = self.call
        (first_key, first_value), (last_key, last_value) = arguments.items()
        pattern = re.compile(f"{name}(.*?){first_key}(.*?){first_value}(.*?){last_key}.*?{last_value}", re.DOTALL)
        match = pattern.search(self.text, self.start_offset)
        if not match:
            raise DialectInferenceError("the template does not write a call's name and then its arguments")
        return _CallSegments(match.start(), match[1], match[2], match[3], match.end(), self.text[match.end() :])


def find_call(
    renderer: ProbeRenderer, text: str, call: ProbeCall, start_offset: int, *, split_anywhere: bool
) -> CallMatch:
    """Return the first finder's match for `call`. Raises `DialectInferenceError` if no finder matches."""
    search = _CallSearch(renderer, text, call, start_offset, split_anywhere)
    for finder in dict.fromkeys(FINDERS_BY_BODY_TYPE.values()):
        if call_match := finder(search):
            return call_match
    raise DialectInferenceError("the template puts no marker before a key, or none after a value")


def _find_json(search: _CallSearch) -> CallMatch | None:
    text, (name, arguments) = search.text, search.call
    for start, value, end in _iter_json_objects(text, search.start_offset):
        if envelope := _infer_envelope(value, search.call):
            return CallMatch(envelope, start, "", end)
        if value == arguments and (offset := text.rfind(name, search.start_offset, start)) >= 0:
            return CallMatch(Json(), offset, text[offset + len(name) : start], end)
    return None


def _find_python(search: _CallSearch) -> CallMatch | None:
    segments = search.segments
    is_bracketed = segments.after_name.endswith("(") and ")" in segments.rest
    if not (is_bracketed and re.fullmatch(r"""=['"]?""", segments.start_tag_suffix)):
        return None
    return CallMatch(Python(), segments.start, segments.after_name[:-1], segments.end + segments.rest.index(")") + 1)


def _find_gemma(search: _CallSearch) -> CallMatch | None:
    segments = search.segments
    quote = segments.start_tag_suffix.removeprefix(":").strip()
    has_bare_key = segments.after_name.endswith("{") and segments.start_tag_suffix.startswith(":")
    is_quoted = bool(quote) and segments.rest.startswith(quote + "}")
    if not (has_bare_key and is_quoted):
        return None
    quotes_all = f"{quote}7" in _render_value(search.renderer, 7)
    return CallMatch(Gemma(quote, quotes_all), segments.start, segments.after_name[:-1], segments.end + len(quote) + 1)


def _find_tags(search: _CallSearch) -> CallMatch | None:
    segments, (first_key, last_key) = search.segments, search.call[1]
    start_tag_prefix = find_common_suffix(
        segments.after_name, segments.between, split_anywhere=search.split_anywhere
    ).lstrip()
    end_tag = segments.between.removesuffix(start_tag_prefix)
    if not start_tag_prefix or not end_tag.strip():
        return None
    end = segments.end + len(
        find_common_prefix(segments.rest, end_tag.replace(first_key, last_key), split_anywhere=True)
    )
    if first_key in end_tag:
        body: Body = _infer_nested_tags(
            search.renderer, start_tag_prefix, segments.start_tag_suffix, end_tag.replace(first_key, "{key}")
        )
    else:
        body = _infer_tags(search.renderer, start_tag_prefix, segments.start_tag_suffix, end_tag)
    return CallMatch(body, segments.start, segments.after_name.removesuffix(start_tag_prefix), end)


# In the order in which they are tried. Tags come last, since almost any text around a value could be a tag.
FINDERS_BY_BODY_TYPE: Mapping[type, Callable[[_CallSearch], CallMatch | None]] = {
    Envelope: _find_json,
    Json: _find_json,
    Python: _find_python,
    Gemma: _find_gemma,
    Tags: _find_tags,
    NestedTags: _find_tags,
}


def complete_body(body: Body, rendered: str) -> Body:
    """Add what a response template omits: whether values are padded, and which field is the call's id."""
    if isinstance(body, Tags):
        is_padded = any(f"\n{value}\n" in rendered for value in PLAIN_CALL[1].values())
        return replace(body, padding="\n" if is_padded else "")
    if isinstance(body, Envelope) and not body.id:
        others = {*re.findall(r'"(\w+)"\s*:', rendered)} - {body.name, body.arguments, "id", "type", *PLAIN_CALL[1]}
        return replace(body, id=min(others, default=""))
    return body


def has_same_body_padding(body: Body, text: str) -> bool:
    if not isinstance(body, Tags):
        return True
    end_tag = get_canonical_marker(body.closer).strip()
    return end_tag not in text or bool(body.padding) == ("\n" + end_tag in text)  # with no value, any padding matches


def may_lose_quotes(body: Body) -> bool:
    """Return whether some templates render this body's strings unquoted, so that only a number round-trips."""
    return isinstance(body, Python)


def _iter_json_objects(text: str, start_offset: int) -> Iterator[tuple[int, Any, int]]:
    for brace in re.compile(r'\{\s*"').finditer(text, start_offset):
        try:
            value, end = _DECODER.raw_decode(text, brace.start())
        except (ValueError, RecursionError):
            continue
        yield brace.start(), value, end


def _infer_envelope(fields: dict[str, Any], call: ProbeCall) -> Envelope | None:
    name, arguments = call
    if fields == {name: arguments}:
        return Envelope(name="")
    name_key, arguments_key = _find_key(fields, [name]), _find_key(fields, [arguments, json.dumps(arguments)])
    if not (name_key and arguments_key):
        return None
    others = [key for key in fields if key not in (name_key, arguments_key, "id", "type")]
    return Envelope(name_key, arguments_key, others[0] if others else "")


def _find_key(fields: dict[str, Any], values: Sequence[object]) -> str:
    return next((key for key, value in fields.items() if value in values), "")


def _infer_tags(renderer: ProbeRenderer, start_tag_prefix: str, start_tag_suffix: str, end_tag: str) -> Tags:
    padding = "\n" if start_tag_suffix.endswith("\n") and end_tag.startswith("\n") else ""
    as_number = _extract_between(_render_value(renderer, 73), "akey", "73")
    typed_end = start_tag_suffix
    for word, other, slot in (("true", "false", "{string}"), ("string", "", "{type}"), ("str", "", "{type}")):
        before, match, after = start_tag_suffix.rpartition(word)
        if match and re.fullmatch(re.escape(before) + (other or r"\w+") + re.escape(after), as_number):
            typed_end = before + slot + after if as_number != start_tag_suffix else start_tag_suffix
            break
    tags = Tags(start_tag_prefix + "{key}" + typed_end.removesuffix(padding), end_tag.removeprefix(padding), padding)
    special_value = "a<b\nc"
    before, _, after = _render_value(renderer, special_value).partition(special_value)
    cdata = Span(before.rpartition("akey" + start_tag_suffix)[2], after.partition(end_tag.rstrip())[0])
    return replace(tags, cdata=cdata) if cdata.opener and cdata.closer else tags


def _infer_nested_tags(
    renderer: ProbeRenderer, start_tag_prefix: str, start_tag_suffix: str, end_tag: str
) -> NestedTags:
    listed = _extract_between(
        _render_value(renderer, ["avalue"]), "akey" + start_tag_suffix, start_tag_suffix + "avalue"
    )
    item = listed.strip().removeprefix(start_tag_prefix)
    return NestedTags(start_tag_prefix + "{key}" + start_tag_suffix, end_tag, item if item.isidentifier() else "item")


def _render_value(renderer: ProbeRenderer, value: object) -> str:
    return renderer.render_turn((PLAIN_CALL[0], {"akey": value})).text


def _extract_between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]
