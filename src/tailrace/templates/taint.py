"""Taint tracking: records, for each character of the rendered text, whether it came from the template.

Escaping the request does not prevent control token injection, because the template may supply part of the token:
`<{{ key }}>` produces one from the key `think`. So template literals are `TaintTrackedString`s, which carry a mask
with a 1 for each *trusted* character. Every other string is *untrusted*. With a trusted role and an untrusted key:

    '<|' + role + '|><' + key + '>'      <|user|><think>
                                         111111111000001

No text is modified, so a template sees and compares the same values as in transformers. The mask is exact through `+`,
`~`, slices and output. Any other operation is treated as a black box:

1. If all operands are trusted, the result is trusted.
2. Otherwise, if the result contains a control token, the operation is run again with parts of its operands replaced by
   secret numeric placeholders. If restoring those parts gives the first result, the placeholders give their offsets.
3. Otherwise the result is untrusted.

So imprecise tracking can turn a template's control token into text, but never request text into a control token.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, SupportsIndex

from markupsafe import Markup

_TRUSTED, _UNTRUSTED = b"\1", b"\0"
_UNTRUSTED_RUN_PATTERN = re.compile(b"\0+")
_PLACEHOLDER_PREFIX = str(
    10**19 + secrets.randbelow(9 * 10**19)
)  # digits are unchanged by JSON, `repr`, `upper` and `trim`
_PLACEHOLDER_PATTERN = re.compile(rf"{_PLACEHOLDER_PREFIX}(\d{{8}})")
_JOINING_OPERATIONS = ("format", "join", "%")  # these can build a token from several trusted operands

_active_control_pattern: ContextVar[re.Pattern[str] | None] = ContextVar("controls", default=None)


class TaintTrackedString(str):
    """A string with a trust mask. The attribute starts with an underscore, so the sandbox hides it from templates."""

    __slots__ = ("_mask",)
    _mask: bytes

    def __str__(self) -> str:
        return self  # Jinja calls `str` on all output

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        mask = get_trust_mask(self)
        return _attach_mask(super().__getitem__(key), mask[key] if isinstance(key, slice) else bytes([mask[key]]))


class TemplateLiteral(TaintTrackedString):
    """A string literal from the template source."""

    __slots__ = ()


class _TaintTrackedMarkup(Markup):
    """The result of the `safe` filter. It must remain `Markup`, which escapes any text concatenated to it."""

    __slots__ = ("_mask",)
    _mask: bytes

    def __str__(self) -> str:
        return _attach_mask(str.__str__(self), get_trust_mask(self))

    def __repr__(self) -> str:
        return repr(Markup(self))


_TRACKED_TYPES = frozenset({TaintTrackedString, TemplateLiteral, _TaintTrackedMarkup})
_POSSIBLY_TRUSTED_TYPES = _TRACKED_TYPES | {list, tuple, dict}


@contextmanager
def track_taint(control_pattern: re.Pattern[str]) -> Iterator[None]:
    """Enable taint tracking for renderings in this block. `control_pattern` matches any control token."""
    token = _active_control_pattern.set(control_pattern)
    try:
        yield
    finally:
        _active_control_pattern.reset(token)


def mark_trusted(text: str) -> str:
    return _attach_mask(text, _TRUSTED * len(text))


@lru_cache(maxsize=4096)
def _create_literal(text: str) -> str:
    tracked = TemplateLiteral(text)
    tracked._mask = _TRUSTED * len(text)
    return tracked


def mark_literal(text: str) -> str:
    """Mark `text` as a trusted template literal. Outside `track_taint`, return it as a plain string."""
    return _create_literal(text) if _active_control_pattern.get() else text


def get_trust_mask(text: str) -> bytes:
    return getattr(text, "_mask", None) or bytes(len(text))


def join_tracked(pieces: Sequence[str]) -> str:
    text = "".join(pieces)
    if _TRACKED_TYPES.isdisjoint(map(type, pieces)):
        return text
    return _attach_mask(text, b"".join([getattr(piece, "_mask", None) or bytes(len(piece)) for piece in pieces]))


def add_tracked(left: Any, right: Any) -> Any:
    total = left + right
    if type(left) not in _TRACKED_TYPES and type(right) not in _TRACKED_TYPES:
        return total
    if type(total) is str:  # the common case, inlined for speed
        tracked = TaintTrackedString(total)
        tracked._mask = (getattr(left, "_mask", None) or bytes(len(left))) + get_trust_mask(right)
        return tracked
    if isinstance(left, str) and isinstance(right, str) and len(total) == len(left) + len(right):
        return _attach_mask(total, get_trust_mask(left) + get_trust_mask(right))
    return _propagate_masks(total, "+", lambda left, right: left + right, (left, right))  # `Markup` escaped one operand


def run_tracked_operation(name: str, operation: Callable[..., Any], *operands: Any) -> Any:
    """Run the side-effect-free `operation` and propagate trust masks to the string or strings that it returns."""
    result = operation(*operands)
    if not isinstance(result, str | list | tuple):
        return result
    if _POSSIBLY_TRUSTED_TYPES.isdisjoint(map(type, operands)) or (
        type(result) in _TRACKED_TYPES and hasattr(result, "_mask")
    ):
        return result
    return _propagate_masks(result, name, operation, operands)


def _propagate_masks(result: Any, name: str, operation: Callable[..., Any], operands: Sequence[Any]) -> Any:
    is_split = isinstance(operands[0], str) and isinstance(result, list | tuple)
    texts = result if is_split else [result]
    control_pattern = _active_control_pattern.get()
    if control_pattern is None or not all(isinstance(text, str) for text in texts):
        return result
    if _is_trusted(operands):
        tracked = [mark_trusted(text) for text in texts]
    elif tokens := {token for text in texts for token in control_pattern.findall(text)}:
        tracked = texts
        for substitution in (_UntrustedTextSubstitution(), _ControlTokenSubstitution(control_pattern, tokens))[
            name not in _JOINING_OPERATIONS :
        ]:
            with suppress(Exception):  # it may fail on placeholders; an exceeded limit is raised again later
                substituted_result = operation(*map(substitution.substitute_value, operands))
                tracked = [
                    substitution.restore_text(*pair)
                    for pair in zip(substituted_result if is_split else [substituted_result], texts, strict=True)
                ]
                break
    else:
        return result
    return type(result)(tracked) if is_split else tracked[0]


def _is_trusted(value: Any) -> bool:
    if isinstance(value, str):
        return _UNTRUSTED not in get_trust_mask(value)
    return isinstance(value, list | tuple) and all(map(_is_trusted, value))


def _attach_mask(text: str, mask: bytes) -> str:
    tracked = _TaintTrackedMarkup(text) if isinstance(text, Markup) else TaintTrackedString(text)
    tracked._mask = mask
    return tracked


class _Substitution:
    """Replaces parts of an operation's operands with secret numeric placeholders, and restores them in its result."""

    replaced_mask: bytes  # the mask byte of the replaced text
    remainder_mask: bytes

    def __init__(self) -> None:
        self._placeholders: dict[str, int] = {}

    def find_spans(self, text: str) -> Iterator[tuple[int, int]]:
        raise NotImplementedError

    def substitute_value(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self.substitute_value, value))
        if not isinstance(value, str):
            return self.substitute_non_string(value)
        text, pieces, offset = str.__str__(value), [], 0
        for start, end in self.find_spans(value):
            pieces += [
                text[offset:start],
                f"{_PLACEHOLDER_PREFIX}{self._placeholders.setdefault(text[start:end], len(self._placeholders)):08}",
            ]
            offset = end
        text = "".join(pieces) + text[offset:]
        return Markup(text) if isinstance(value, Markup) else text

    def substitute_non_string(self, value: Any) -> Any:
        raise NotImplementedError

    def restore_text(self, substituted: str, result: str) -> str:
        parts, pieces = list(self._placeholders), _PLACEHOLDER_PATTERN.split(substituted)
        pieces[1::2] = [parts[int(number)] for number in pieces[1::2]]
        if "".join(pieces) != result:
            raise ValueError("the operation's result depends on the substituted text")
        masks = (
            (self.replaced_mask if index % 2 else self.remainder_mask) * len(piece)
            for index, piece in enumerate(pieces)
        )
        return _attach_mask(result, b"".join(masks))


class _ControlTokenSubstitution(_Substitution):
    """Locates the trusted control tokens in the result."""

    replaced_mask, remainder_mask = _TRUSTED, _UNTRUSTED

    def __init__(self, control_pattern: re.Pattern[str], tokens: set[str]) -> None:
        super().__init__()
        self._control_pattern, self._tokens = control_pattern, tokens

    def find_spans(self, text: str) -> Iterator[tuple[int, int]]:
        mask = get_trust_mask(text)
        for token in self._control_pattern.finditer(text):
            if token[0] in self._tokens and mask.find(_UNTRUSTED, *token.span()) < 0:
                yield token.span()

    def substitute_non_string(self, value: Any) -> Any:
        return (
            {self.substitute_value(key): self.substitute_value(item) for key, item in value.items()}
            if isinstance(value, dict)
            else value
        )


class _UntrustedTextSubstitution(_Substitution):
    """Locates all untrusted text in the result."""

    replaced_mask, remainder_mask = _UNTRUSTED, _TRUSTED

    def find_spans(self, text: str) -> Iterator[tuple[int, int]]:
        return (run.span() for run in _UNTRUSTED_RUN_PATTERN.finditer(get_trust_mask(text)))

    def substitute_non_string(self, value: Any) -> Any:
        return self.substitute_value(str(value))
