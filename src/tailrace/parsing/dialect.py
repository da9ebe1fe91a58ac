"""The declarative description of a model's output format.

A marker is a markup string, or a tuple of variants, of which all are parsed and the first is written. It may contain
slots such as `{name}`. A writer emits its whitespace as given; a parser accepts any run of whitespace there, or none.

A new body type needs a class here, and one entry in each of `parsing/compiled_dialect.py` (`_FRAME_CLASS_BY_BODY`),
`parsing/section_parser.py` (`_BODY_PARSERS`, unless `BodyParser` suffices), `dialects/writer.py` (serialization),
`structured_output/argument_grammar.py` (its grammar) and `dialect_detection/body_inference.py` (inference).
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

from tailrace.parsing.markers import SLOT, Marker, compile_markers, get_marker_variants, has_control_token, is_word
from tailrace.parsing.patterns import WHITESPACE

_SPECIAL_TOKEN_REGEXES = (r"<[^<>\s{}=\[\]]+>", r"\[/?[A-Z_]+\]", r"｜[A-Z]+｜", r"\]<\]\w+\[>\[")
_ROLE_TOKEN = r"<[|｜][^<>\s]{1,40}>|<\w{1,40}\|>|\[/INST\]"  # such as those that start a turn


@dataclass(frozen=True)
class Span:
    """The markers around reasoning, an answer or calls.

    Args:
        opener: The marker before the text.
        closer: The marker after it. Reasoning needs one; an answer or a wrapper may have none.

    Example:
        >>> dialect = Dialect("mine", reasoning=[Span("<plan>", "</plan>")])
        >>> parse("<plan>Add six hours.</plan>At noon.", dialect).reasoning
        'Add six hours.'
    """

    opener: Marker
    closer: Marker = ""


class _Body:
    """Properties common to all body types, so that other modules need no type tests."""

    _contains_name: ClassVar[bool] = False  # the tool name is in the body, not in the call header
    _is_adjacent_to_header: ClassVar[bool] = False  # after a space it would be text, as in `name (`

    @property
    def _value_tags(self) -> Span | None:
        """The markers around each value, if values are raw text."""
        return None

    @property
    def _name_prefix(self) -> str:
        """The constant text at the start of the body, if the body contains the tool name."""
        return ""


@dataclass(frozen=True)
class Json(_Body):
    """A body in which the arguments are a JSON object. The tool name is in the frame's `head`.

    Example:
        >>> frame = Frame("<use={name}>", Json(), "</use>")
        >>> reply = parse('<use=tide>{"port": "Wick"}</use>', Dialect("mine", [frame]), [{"name": "tide"}])
        >>> reply.calls[0].arguments
        '{"port": "Wick"}'
    """


@dataclass(frozen=True)
class Python(_Body):
    """A body in which the arguments are Python keyword arguments. They are parsed as literals, and never executed.

    Example:
        >>> frame = Frame("<use>{name}", Python(), "</use>")
        >>> reply = parse("<use>tide(port='Wick')</use>", Dialect("mine", [frame]), [{"name": "tide"}])
        >>> reply.calls[0].arguments
        '{"port":"Wick"}'
    """

    _is_adjacent_to_header = True


@dataclass(frozen=True)
class Gemma(_Body):
    """A body with unquoted keys, in which a string is unescaped text between two `quote` tokens.

    Args:
        quote: The token on each side of a string.
        quotes_all: Whether numbers may be quoted too. If so, the tool's schema decides the type of a quoted value.

    Example:
        >>> frame = Frame("<use>{name}", Gemma("<q>"), "</use>")
        >>> reply = parse("<use>tide{port:<q>Wick<q>}</use>", Dialect("mine", [frame]), [{"name": "tide"}])
        >>> reply.calls[0].arguments
        '{"port":"Wick"}'
    """

    quote: str
    quotes_all: bool = False


@dataclass(frozen=True)
class Envelope(_Body):
    """A body that is one JSON object, which contains both the tool name and the arguments.

    Args:
        name: The field that contains the tool name. If this is empty, the tool name is the key of the arguments.
        arguments: The field that contains the arguments.
        id: The field that contains the call's id, if the model writes one.
        is_python: Whether the model writes the object as a Python dict, and not as JSON.

    Example:
        >>> frame = Frame("<use>", Envelope("tool", "with"), "</use>")
        >>> reply = parse('<use>{"tool": "tide", "with": {}}</use>', Dialect("mine", [frame]), [{"name": "tide"}])
        >>> reply.calls[0].arguments
        '{}'
    """

    name: str = "name"
    arguments: str = "arguments"
    id: str = ""
    is_python: bool = False

    _contains_name = True

    @property
    def _name_prefix(self) -> str:
        first_key = self.id or self.name
        prefix = f'{{"{first_key}": "' if first_key else '{"'
        return prefix.replace('"', "'") if self.is_python else prefix


@dataclass(frozen=True)
class Tags(_Body):
    """A body in which each value is raw text between two tags. The tool's schema gives a value its type.

    Args:
        opener: The marker before a value. It has `{key}`, and perhaps `{type}` or `{string}`, which state the type.
        closer: The marker after a value.
        padding: A newline, if the model writes one on each side of a value that is not part of the value.
        cdata: Markers that may enclose a string, as `<![CDATA[` and `]]>` do in XML.

    Raises:
        ValueError: `opener` has no `{key}`, `closer` is empty, a marker starts with a slot, or `padding` is neither
            a newline nor empty.

    Example:
        >>> frame = Frame("<use={name}>", Tags("<arg={key}>", "</arg>"), "</use>")
        >>> reply = parse("<use=tide><arg=port>Wick</arg></use>", Dialect("mine", [frame]), [{"name": "tide"}])
        >>> reply.calls[0].arguments
        '{"port": "Wick"}'
    """

    opener: Marker
    closer: Marker
    padding: str = ""
    cdata: Span | None = None

    def __post_init__(self) -> None:
        _validate_key_marker(self.opener)
        _require_condition(bool(get_marker_variants(self.closer)), "Tags needs a closer")
        _validate_markers(self.closer)
        _require_condition(self.padding in ("", "\n"), f"Tags padding must be a newline or empty, not {self.padding!r}")

    @property
    def _value_tags(self) -> Span:
        return Span(self.opener, self.closer)


@dataclass(frozen=True)
class NestedTags(_Body):
    """A body of tags that are named after their keys, in which objects and lists are tags too.

    Args:
        opener: The marker before a value, with `{key}`.
        closer: The marker after a value, with `{key}`.
        item: The tag name of each list element.

    Raises:
        ValueError: A marker has no `{key}`, or starts with a slot.

    Example:
        >>> frame = Frame("<use={name}>", NestedTags("<:{key}>", "</:{key}>"), "</use>")
        >>> reply = parse("<use=tide><:port>Wick</:port></use>", Dialect("mine", [frame]), [{"name": "tide"}])
        >>> reply.calls[0].arguments
        '{"port": "Wick"}'
    """

    opener: str
    closer: str
    item: str = "item"

    def __post_init__(self) -> None:
        _validate_key_marker(self.opener)
        _validate_key_marker(self.closer)

    @property
    def _value_tags(self) -> Span:
        return Span(self.opener, self.closer)


Body = Json | Python | Gemma | Envelope | Tags | NestedTags


@dataclass(frozen=True)
class Frame:
    """One tool call format: a header, a body and an end tag, inside an optional wrapper.

    Args:
        head: The marker before the body. It has `{name}`, unless the body is an `Envelope`. It may have `{id}` for
            the call's id and `{n}` for its number.
        body: How the arguments are written: `Json`, `Python`, `Gemma`, `Envelope`, `Tags` or `NestedTags`.
        closer: The marker after the body.
        wrapper: The markers outside `head` and `closer`.
        layout: `each` for a wrapper around each call, `section` for one around all calls, or `list` for one around
            a list of calls in square brackets.
        separator: The text between two calls.

    Raises:
        ValueError: `body` or `layout` is unknown, `head` lacks `{name}`, or `closer` starts with a slot.

    Example:
        >>> frame = Frame("<use={name}>", Json(), "</use>", wrapper=Span("<uses>", "</uses>"), layout="section")
        >>> text = "<uses><use=tide>{}</use><use=moon>{}</use></uses>"
        >>> reply = parse(text, Dialect("mine", [frame]), [{"name": "tide"}, {"name": "moon"}])
        >>> [call.name for call in reply.calls]
        ['tide', 'moon']
    """

    head: Marker
    body: Body
    closer: Marker = ""
    _: KW_ONLY
    wrapper: Span | None = None
    layout: Literal["each", "section", "list"] = "each"
    separator: str = ""

    def __post_init__(self) -> None:
        _require_condition(isinstance(self.body, Body), f"{self.body!r} is not a body, such as Json() or Tags(...)")
        _require_condition(self.layout in ("each", "section", "list"), f"unknown layout {self.layout!r}")
        _validate_markers(self.closer)
        heads = get_marker_variants(self.head)
        has_name_slot = bool(heads) and all("{name}" in head for head in heads)
        _require_condition(has_name_slot or self.body._contains_name, f"the head {self.head!r} has no {{name}}")


@dataclass(frozen=True)
class Dialect:
    """A model family's format for reasoning and tool calls. It is immutable, so parsers and threads may share it.

    Of several frames or reasoning spans, all are parsed and the first is written.

    Args:
        name: The dialect's name in flags and messages.
        calls: The tool call formats that the model writes.
        reasoning: The markers around its reasoning.
        answer: The markers around its content, if it writes any.
        markup: Strings that are removed wherever they occur in the content.
        message_start: If set, a reply is a series of messages delimited by this marker, and each span's `opener` is
            a message header.
        drift: Non-canonical frames that the model is known to write. One with a `wrapper` is parsed only inside one.
        end_tokens: The tokens with which the model ends its turn.
        call_id: The format of a call id. `{id}` is nine letters and digits, and `{n}` counts the conversation's calls.

    Raises:
        ValueError: A field has the wrong type, a reasoning span lacks a marker, or a marker other than a frame's
            `head` starts with a slot.

    Example:
        >>> dialect = Dialect("mine", [Frame("<use={name}>", Json(), "</use>")], reasoning=[Span("<plan>", "</plan>")])
        >>> reply = parse("<plan>Look it up.</plan><use=tide>{}</use>", dialect, [{"name": "tide"}])
        >>> reply.reasoning, reply.calls[0].name
        ('Look it up.', 'tide')
    """

    name: str
    calls: Sequence[Frame] = ()
    _: KW_ONLY
    reasoning: Sequence[Span] = ()
    answer: Span | None = None
    markup: Sequence[str] = ()
    message_start: Marker = ""
    drift: Sequence[Frame] = ()
    end_tokens: Sequence[str] = ()
    call_id: str = "call_{id}"

    def __post_init__(self) -> None:
        field_types = {"calls": Frame, "drift": Frame, "reasoning": Span, "markup": str, "end_tokens": str}
        for field, field_type in field_types.items():
            value = getattr(self, field)
            items = (value,) if isinstance(value, field_type) else tuple(value or ())
            _require_condition(
                all(isinstance(item, field_type) for item in items), f"{field} takes {field_type.__name__} values"
            )
            object.__setattr__(self, field, items)
        for span in self.reasoning:
            _require_condition(
                bool(get_marker_variants(span.opener) and get_marker_variants(span.closer)),
                "reasoning needs an opener and a closer",
            )
        spans = [*self.reasoning, self.answer, *(frame.wrapper for frame in (*self.calls, *self.drift))]
        _validate_markers((spans, self.markup, self.message_start))

    def __hash__(self) -> int:
        return hash(self.name)  # must be cheap: every Parser does a cache lookup by dialect

    def with_reasoning(self, *spans: Span) -> Self:
        """Return a copy with other reasoning markers, as a fine-tune may need.

        Args:
            spans: The markers that replace `reasoning`. With none, the copy parses no reasoning.

        Raises:
            ValueError: A span lacks its `opener` or its `closer`.

        Example:
            >>> dialect = get_dialect("hermes").with_reasoning(Span("<plan>", "</plan>"))
            >>> parse("<plan>Add six hours.</plan>At noon.", dialect).content
            'At noon.'
        """
        return replace(self, reasoning=spans)

    def opens_reasoning(self, prompt: str) -> bool:
        r"""Return whether `prompt` leaves reasoning open, which is the value for `Parser(in_reasoning=...)`.

        It does if it ends with a reasoning start tag, or with a start tag followed by reasoning text.

        Args:
            prompt: The text that the model continues, as its chat template rendered it.

        Example:
            >>> get_dialect("hermes").opens_reasoning("<|im_start|>assistant\n<think>\nSo far I")
            True
        """
        turn = prompt[max((prompt.rfind(token) + 1 for token in self.end_tokens), default=0) :].rstrip(WHITESPACE)
        last = deque(
            (match for match in self._reasoning_boundary_regex.finditer(turn) if not match["mention"]), maxlen=1
        )
        if not last or last[0]["opener"] is None:
            return False
        opener = last[0]
        is_at_turn_start = turn[: opener.start()].rstrip(" ")[-1:] in ("", "\n", ">", "]")  # else it is user text
        return opener.end() == len(turn) or (is_at_turn_start and not is_word(opener[0]))

    @cached_property
    def special_tokens(self) -> tuple[str, ...]:
        """The parts of markers that may be special tokens in a vocabulary, which the detokenizer must keep.

        Example:
            >>> "[TOOL_CALLS]" in get_dialect("mistral").special_tokens
            True
        """
        markers = list(
            _iter_markers((self.calls, self.drift, self.reasoning, self.answer, self.markup, self.message_start))
        )
        tokens = (
            token for marker in markers for regex in _SPECIAL_TOKEN_REGEXES for token in re.findall(regex, marker)
        )
        return tuple(dict.fromkeys(token for token in tokens if token not in self.end_tokens))

    @property
    def _content_only_markers(self) -> list[str]:
        """The special tokens that belong to the content. In reasoning, they show that its end tag was omitted."""
        markers = (*get_marker_variants(self.answer.opener if self.answer else ""), *self.markup)
        return [] if self.message_start else list(filter(has_control_token, markers))

    @cached_property
    def _reasoning_boundary_regex(self) -> re.Pattern[str]:
        """Matches reasoning start tags, and every marker that implies the end of reasoning."""
        opener = compile_markers(
            *((None, get_marker_variants(span.opener)) for span in self.reasoning)
        ).full_regex.pattern
        closers = [span.closer for span in self.reasoning] + [self.answer.opener if self.answer else ""]
        closer = compile_markers(*((None, get_marker_variants(marker)) for marker in closers)).full_regex.pattern
        return re.compile(rf"(?P<mention>`(?:{closer})`)|{closer}|(?P<opener>{opener})|{_ROLE_TOKEN}")


def _iter_markers(node: object) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, tuple | list):
        for item in node:
            yield from _iter_markers(item)
    elif is_dataclass(node):
        yield from _iter_markers([getattr(node, field.name) for field in fields(node)])


def _validate_markers(node: object) -> None:
    for marker in _iter_markers(node):
        _require_condition(
            not SLOT.match(marker.lstrip(WHITESPACE)), f"{marker!r} starts with a slot, as only a head may"
        )


def _validate_key_marker(marker: Marker) -> None:
    texts = get_marker_variants(marker)
    is_valid = bool(texts) and all("{key}" in text and not SLOT.match(text.lstrip(WHITESPACE)) for text in texts)
    _require_condition(is_valid, f"{marker!r} must be a marker followed by {{key}}")


def _require_condition(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
