"""Grammars for tool calls in a frame. `consumed_prefix` is the part of the first marker that preceding text matched."""

from tailrace.parsing.dialect import Frame
from tailrace.parsing.markers import Marker, get_canonical_marker
from tailrace.structured_output.argument_grammar import build_body_rule
from tailrace.structured_output.grammar_builder import (
    GrammarBuilder,
    build_alternation,
    build_marker_alternatives,
    build_marker_rule,
    build_repetition,
    build_sequence,
    get_first_tag,
    get_writable_variants,
)
from tailrace.structured_output.spec import OutputSpec


def get_trigger(frame: Frame) -> str:
    """Return the text that starts a call when it appears in content, or "" for a frame with no marker."""
    return get_first_tag(_get_start_tag(frame) or next(iter(get_writable_variants(frame.head)), ""))


def get_forbidden_end_tags(frame: Frame) -> list[str]:
    """Return the end tags that content must not contain: the parser would infer that a raw value ended too early."""
    tags = frame.body._value_tags
    if tags is None:
        return []
    end_tags = (tags.closer, frame.closer, frame.wrapper.closer if frame.wrapper else "")
    return [tag for end_tag in end_tags for text in get_writable_variants(end_tag) if (tag := get_first_tag(text))]


def _get_start_tag(frame: Frame) -> str:
    text = get_writable_variants(frame.wrapper.opener)[0] if frame.wrapper else ""
    return text + "[" if frame.layout == "list" and text.isalpha() else text  # a bare word is no marker


class CallGrammar:
    def __init__(self, builder: GrammarBuilder, spec: OutputSpec, message_start: str) -> None:
        self._builder = builder
        self._spec = spec
        self._message_start = message_start

    def build_consecutive_calls(self, frame: Frame, consumed_prefix: str = "") -> str:
        """Build the expression for consecutive calls with no text between them."""
        builder = self._builder
        if frame.layout != "each" or self._spec.single_call:
            return self.get_section_rule(frame, consumed_prefix)
        separator = build_sequence(
            builder.whitespace,
            build_marker_rule(builder, frame.separator.strip() + self._message_start),
            builder.whitespace,
        )
        return build_sequence(
            self.get_section_rule(frame, consumed_prefix),
            build_repetition(build_sequence(separator, self.get_section_rule(frame))),
        )

    def get_section_rule(self, frame: Frame, consumed_prefix: str = "") -> str:
        """Return the rule for one wrapper and the calls inside it."""
        return self._builder.get_or_define_rule(
            ("section", frame, consumed_prefix), lambda: self._build_section(frame, consumed_prefix)
        )

    def _build_section(self, frame: Frame, consumed_prefix: str) -> str:
        builder, names = self._builder, self._spec.tools
        start_tag = _get_start_tag(frame).removeprefix(consumed_prefix)
        end_tag = self._build_end_tag(frame.wrapper.closer if frame.wrapper else "")
        if frame.layout == "each":
            header_prefix = "" if frame.wrapper else consumed_prefix
            calls = (
                build_sequence(
                    build_marker_rule(builder, start_tag, name=name), self._build_call(frame, name, header_prefix)
                )
                for name in names
            )
            return build_sequence(build_alternation(calls), end_tag)
        call = builder.intern_rule(build_alternation(self._build_call(frame, name) for name in names))
        next_call = build_sequence(builder.whitespace, builder.build_literal(frame.separator.strip()), call)
        further_calls = "" if self._spec.single_call else build_repetition(next_call)
        if frame.layout == "section":
            return build_sequence(build_marker_rule(builder, start_tag), call, further_calls, end_tag)
        bracket = "" if _get_start_tag(frame).endswith("[") else build_sequence(builder.whitespace, '"["')
        return build_sequence(
            build_marker_rule(builder, start_tag), bracket, call, further_calls, builder.whitespace, '"]"', end_tag
        )

    def _build_call(self, frame: Frame, name: str, consumed_prefix: str = "") -> str:
        builder = self._builder
        headers = build_alternation(
            build_marker_rule(builder, text.removeprefix(consumed_prefix), name=name)
            for text in get_writable_variants(frame.head)
        )
        message_ends = (
            (self._message_start, *filter(None, get_writable_variants(frame.closer))) if self._message_start else ()
        )
        body = build_body_rule(builder, frame.body, name, self._spec.tools[name], message_ends)
        is_adjacent_to_body = not headers or frame.body._is_adjacent_to_header
        return build_sequence(
            "" if consumed_prefix else builder.whitespace,
            headers,
            "" if is_adjacent_to_body else builder.whitespace,
            body,
            self._build_end_tag(frame.closer),
        )

    def _build_end_tag(self, marker: Marker) -> str:
        return (
            build_sequence(self._builder.whitespace, build_marker_alternatives(self._builder, marker))
            if get_canonical_marker(marker)
            else ""
        )
