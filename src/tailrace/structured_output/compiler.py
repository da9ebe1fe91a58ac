"""Compiles a dialect and an `OutputSpec` to a grammar of the complete reply, then validates and caches it.

The grammar is derived from the same `Dialect` as the parser, so any text that it accepts parses as the spec requires.
For `hermes`, with a call to `tide` required, it is built from the outside in:

    compiler.py          reasoning, if it is allowed, and then calls
    call_grammar.py      "<tool_call>" whitespace BODY whitespace "</tool_call>"
    argument_grammar.py  "{" "name": "tide" "," "arguments": ARGUMENTS "}"
    value_grammar.py     "{" "port": STRING "}", from the tool's schema

Each part is an expression on a `GrammarBuilder`, which names the rules and serializes them as Lark or GBNF. Whitespace
runs have a maximum length, so that a model cannot generate padding indefinitely.

When a call is allowed but not required, text is unconstrained up to a call's start tag. After `<tool_call>`, the call
must be completed. A schema keyword that the grammar cannot enforce is listed in `unenforced_keywords`.
"""

import sys
import threading
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import fields
from typing import Literal, NamedTuple

from cachetools import LRUCache, cached

from tailrace.errors import GrammarTooComplexError, UnsatisfiableSchemaError
from tailrace.parsing.dialect import Dialect, Span
from tailrace.parsing.markers import get_canonical_marker, starts_with_markup
from tailrace.structured_output.call_grammar import CallGrammar, get_forbidden_end_tags, get_trigger
from tailrace.structured_output.gbnf import GbnfBuilder
from tailrace.structured_output.grammar_builder import (
    FreeTextSpec,
    GrammarBuilder,
    build_alternation,
    build_marker_alternatives,
    build_marker_rule,
    build_optional,
    build_repetition,
    build_sequence,
    get_first_tag,
    get_writable_variants,
)
from tailrace.structured_output.lark import LarkBuilder, get_grammar_error
from tailrace.structured_output.schema_pruner import SchemaPruner, hash_json
from tailrace.structured_output.spec import OutputSpec
from tailrace.structured_output.text_formats import build_text_format
from tailrace.structured_output.value_grammar import LiteralSyntax, ValueGrammar

Notation = Literal["lark", "gbnf"]
CACHE_BYTES = 16 * 2**20


class CompiledGrammar(NamedTuple):
    text: str
    unenforced_keywords: tuple[str, ...]


class _CompileFailure(NamedTuple):
    """A compilation error, returned instead of raised so that it is cached too."""

    text: str
    error_type: type[ValueError] = GrammarTooComplexError


def compile_grammar(
    dialect: Dialect, spec: OutputSpec, notation: Notation, tokens: Mapping[str, int]
) -> CompiledGrammar:
    """Return the grammar for `spec`, usually from the cache, since an agent sends the same tools with each request.

    Raises `GrammarTooComplexError` or `UnsatisfiableSchemaError`.
    """
    result = _compile_cached(dialect, spec, notation, tokens)
    if isinstance(result, _CompileFailure):
        raise result.error_type(result.text)
    return result


def _build_cache_key(dialect: Dialect, spec: OutputSpec, notation: Notation, tokens: Mapping[str, int]) -> Hashable:
    """Return a cache key that retains no schema, whose descriptions may be far larger than its grammar."""
    return dialect, hash_json([getattr(spec, each.name) for each in fields(spec)]), notation, tuple(tokens.items())


def _get_entry_size(result: CompiledGrammar | _CompileFailure) -> int:
    return max(sys.getsizeof(result.text), CACHE_BYTES // 256)


@cached(LRUCache(CACHE_BYTES, _get_entry_size), _build_cache_key, threading.Lock())
def _compile_cached(
    dialect: Dialect, spec: OutputSpec, notation: Notation, tokens: Mapping[str, int]
) -> CompiledGrammar | _CompileFailure:
    builder = LarkBuilder(tokens) if notation == "lark" else GbnfBuilder()
    try:
        text = build_reply_grammar(builder, dialect, spec)
    except (GrammarTooComplexError, UnsatisfiableSchemaError) as error:
        return _CompileFailure(str(error), type(error))
    except RecursionError:
        return _CompileFailure("the nesting of its $ref keywords or rules exceeds the recursion limit")
    if notation == "lark" and (error_message := get_grammar_error(text)):
        return _CompileFailure(error_message.partition("\n")[0])
    return CompiledGrammar(text, tuple(sorted(builder.unenforced_keywords)))


def build_reply_grammar(builder: GrammarBuilder, dialect: Dialect, spec: OutputSpec) -> str:
    """Build the grammar of a complete reply that satisfies `spec`."""
    for name, schema in spec.tools.items():
        _require_satisfiable(
            SchemaPruner(schema, builder), {"type": "object", "allOf": [schema]}, f"the schema of {name}"
        )
    if spec.answer_schema is not None:
        _require_satisfiable(SchemaPruner(spec.answer_schema, builder), spec.answer_schema, "the schema")
    return builder.render_grammar(_ReplyGrammar(builder, dialect, spec).build_reply())


def _require_satisfiable(pruner: SchemaPruner, schema: object, description: str) -> None:
    if not pruner.is_satisfiable(schema):
        raise UnsatisfiableSchemaError(
            f"no value validates against {description}: check for an empty enum or contradictory keywords"
        )


class _ReplyGrammar:
    def __init__(self, builder: GrammarBuilder, dialect: Dialect, spec: OutputSpec) -> None:
        self._builder = builder
        self._dialect = dialect
        self._spec = spec
        self._frames = dialect.calls if spec.tools else ()
        self._answer = dialect.answer or Span("")
        self._message_start = get_canonical_marker(dialect.message_start)
        self._calls = CallGrammar(builder, spec, self._message_start)
        self._triggers = {
            frame: start for frame in self._frames if (start := get_trigger(frame)) and not self._message_start
        }
        self._wrappers = [
            *get_writable_variants(self._answer.opener),
            *get_writable_variants(self._answer.closer),
            *dialect.markup,
        ]

    def build_reply(self) -> str:
        spec = self._spec
        for frame_count in Counter(map(get_trigger, self._frames)).values():
            self._builder.check_alternative_count(len(spec.tools) * frame_count, "tools")
        alternatives = [self._build_calls_only()] if self._frames else []
        if spec.has_answer_format and not spec.must_call:
            alternatives.append(self._build_formatted_answer())
        elif not spec.must_call:
            alternatives = (
                [*alternatives, self._build_text_message()] if self._message_start else [self._build_text_and_calls()]
            )
        return build_sequence(self._build_reasoning(), build_alternation(alternatives))

    def _build_reasoning(self) -> str:
        builder, state = self._builder, self._spec.reasoning
        if state == "none":
            return ""
        spans = self._dialect.reasoning
        ends = [get_first_tag(end_tag) for span in spans for end_tag in get_writable_variants(span.closer)]
        ends += map(get_first_tag, self._dialect._content_only_markers)
        reasoning_text = FreeTextSpec((*ends, *self._triggers.values(), *self._get_message_headers()))
        blocks = []
        for span in spans:
            body = build_alternation(
                self._build_text_until(reasoning_text, end_tag) for end_tag in get_writable_variants(span.closer)
            )
            blocks.append(
                body
                if state == "open"
                else build_sequence(builder.whitespace, build_marker_alternatives(builder, span.opener), body)
            )
            if state != "open" and not self._message_start:  # a lone end tag skips reasoning
                blocks.append(build_marker_alternatives(builder, span.closer))
        block = build_sequence(build_alternation(blocks), builder.build_marker(self._message_start))
        if self._spec.answer_text:  # the parser strips these newlines, but other whitespace would be content
            block = build_sequence(block, build_optional(builder.build_regex_rule(r"[\n]{1,2}")))
        return block if state == "open" else build_optional(block)

    def _build_formatted_answer(self) -> str:
        builder, schema = self._builder, self._spec.answer_schema or {}
        whitespace = "" if self._spec.answer_text else builder.whitespace
        if self._spec.answer_text:
            value = build_text_format(builder, *self._spec.answer_text)
        else:
            value = ValueGrammar(builder, LiteralSyntax(), schema, in_order=True).get_value_rule(schema)
        if self._message_start:
            return build_sequence(
                whitespace,
                build_marker_alternatives(builder, self._answer.opener),
                value,
                build_optional(build_marker_alternatives(builder, self._answer.closer)),
            )
        return build_sequence(
            whitespace if self._spec.reasoning != "none" else "", self._allow_answer_wrapper(value, whitespace)
        )

    def _allow_answer_wrapper(self, expression: str, whitespace: str) -> str:
        """Allow `expression` with or without the answer's wrapper, and with the dialect's markup around it."""
        builder, answer = self._builder, self._answer
        markup = build_repetition(
            build_alternation(build_marker_rule(builder, text) for text in self._dialect.markup), 0, 2
        )
        inner = builder.intern_rule(expression)
        closed = (
            build_optional(build_sequence(whitespace, build_marker_alternatives(builder, answer.closer)))
            if get_canonical_marker(answer.closer)
            else ""
        )
        opened = (
            [build_sequence(build_marker_alternatives(builder, answer.opener), markup, whitespace, inner, closed)]
            if answer.opener
            else []
        )
        return build_sequence(build_alternation([build_sequence(markup, inner), *opened]), markup)

    def _build_calls_only(self) -> str:
        builder = self._builder
        calls = build_alternation(self._calls.build_consecutive_calls(frame) for frame in self._frames)
        if self._message_start:
            return build_sequence(builder.whitespace, calls)
        return build_sequence(
            builder.whitespace, self._allow_answer_wrapper(calls, builder.whitespace), builder.whitespace
        )

    def _build_text_message(self) -> str:
        builder, end_tags = self._builder, get_writable_variants(self._answer.closer)
        content_text = FreeTextSpec((*end_tags, *self._get_message_headers()))
        ended = [self._build_text_until(content_text, end_tag) for end_tag in end_tags]
        restarted = build_alternation(build_sequence(each, builder.build_marker(self._message_start)) for each in ended)
        continuation = restarted or self._build_text_until(content_text, self._message_start)
        endings = [
            builder.build_free_text(content_text),
            *ended,
            *([build_sequence(continuation, self._build_calls_only())] if self._frames else []),
        ]
        return build_sequence(
            builder.whitespace, build_marker_alternatives(builder, self._answer.opener), build_alternation(endings)
        )

    def _build_text_and_calls(self) -> str:
        """Allow free text up to the start of a marker. The call that the marker starts must be completed."""
        builder = self._builder
        markerless_frames = [frame for frame in self._frames if frame not in self._triggers]
        end_tags = dict.fromkeys(end_tag for frame in self._frames for end_tag in get_forbidden_end_tags(frame))
        forbidden_markers = (*self._triggers.values(), *map(get_first_tag, self._wrappers), *end_tags)
        content_text = FreeTextSpec(
            forbidden_markers,
            forbidden_first_chars="".join(
                sorted({"[" if frame.layout == "list" else "{" for frame in markerless_frames})
            ),
        )
        markup = build_repetition(
            build_alternation(self._build_text_until(content_text, text) for text in self._wrappers)
        )
        closed_calls: list[str] = []
        endings = [builder.build_free_text(content_text)]
        for frame, start in self._triggers.items():
            leading_text = builder.build_free_text(content_text, start)
            if get_canonical_marker(frame.wrapper.closer if frame.wrapper else frame.closer):
                closed_calls.append(build_sequence(leading_text, self._calls.get_section_rule(frame, start)))
            else:  # without an end tag before it, text could be parsed as another call
                endings.append(
                    build_sequence(leading_text, self._calls.build_consecutive_calls(frame, start), builder.whitespace)
                )
        if self._spec.single_call:
            free_text_reply = build_alternation(
                [
                    *endings,
                    *(build_sequence(call, markup, builder.build_free_text(content_text)) for call in closed_calls),
                ]
            )
        else:
            free_text_reply = build_sequence(
                build_repetition(build_sequence(build_alternation(closed_calls), markup) if closed_calls else ""),
                build_alternation(endings),
            )
        return build_alternation(
            [
                build_sequence(markup, free_text_reply),
                *(
                    build_sequence(builder.whitespace, self._calls.build_consecutive_calls(frame), builder.whitespace)
                    for frame in markerless_frames
                ),
            ]
        )

    def _get_message_headers(self) -> list[str]:
        """Return the first tag of each marker that starts another message."""
        dialect = self._dialect
        markers = [self._answer.opener, *(span.opener for span in dialect.reasoning), *(f.head for f in dialect.calls)]
        texts = [
            *get_writable_variants(dialect.message_start),
            *(text for marker in markers for text in get_writable_variants(marker)),
        ]
        return (
            list(dict.fromkeys(get_first_tag(text) for text in texts if starts_with_markup(text)))
            if self._message_start
            else []
        )

    def _build_text_until(self, text: FreeTextSpec, marker: str) -> str:
        start = get_first_tag(marker)
        return build_sequence(
            self._builder.build_free_text(text, start), build_marker_rule(self._builder, marker.removeprefix(start))
        )
