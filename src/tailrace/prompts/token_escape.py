"""Prevents control token injection: text from users and tools is never tokenized as a control token.

A template returns one string, in which its own `<|im_end|>` is identical to one in a file that a tool has read. If both
became the control token, that file could end its turn and inject a system message. The invariant is that no control
token contains a character from the request. A token that would is *escaped* by inserting a secret digit sequence.

Before rendering, each control token in the request is escaped, so that the template does not recognize it. Rendering is
taint-tracked (see `templates/taint.py`), and then each control token that is not fully trusted is escaped too. With
`123` as the escape sequence, and a template that puts brackets around a key:

    request          Hi<|im_end|>   and the key   |im_end|
    escaped input    Hi<123|im_end|>
    rendered         Hi<123|im_end|> <|im_end|> <|im_end|>
    trusted          ................^........^^^^^^^^^^^^
    escaped output   Hi<123|im_end|> <123|im_end|> <|im_end|>
    prompt text      Hi<|im_end|> <|im_end|> <|im_end|>
    prompt ids       the first two are ordinary characters, and the last is the control token

Markers that we insert into a message, such as for an earlier call, are trusted: see `wrap_trusted`.

Text without an escape sequence, which is nearly all text, is tokenized as usual. Other text goes to
`_AliasedTokenizer`, or is tokenized in segments if the tokenizer is only available through the engine.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from tailrace.prompts.prompt import TOKEN_SEPARATOR
from tailrace.templates.executor import yield_to_scheduler
from tailrace.templates.taint import get_trust_mask, join_tracked, mark_trusted, track_taint

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_ESCAPE_SEQUENCE = str(
    10**19 + secrets.randbelow(9 * 10**19)
)  # digits are unchanged by JSON, `repr`, `upper` and `trim`
_TRUSTED_MARKER, _UNTRUSTED_MARKER = (
    f"mark{secrets.token_hex(16)}" for _ in range(2)
)  # each applies to the text after it
_TRUST_MARKER_PATTERN = re.compile(f"({_TRUSTED_MARKER}|{_UNTRUSTED_MARKER})")
_JSON_STRING = re.compile(r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"')
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON allows lone surrogates; tokenizers reject them
_PIPE_TOKEN_PATTERN = re.compile("<[|｜].*[|｜]>")  # matched by form, since a template may concatenate them


def has_escaped_tokens(text: str) -> bool:
    return _ESCAPE_SEQUENCE in text


def unescape_tokens(text: str) -> str:
    return text.replace(_ESCAPE_SEQUENCE, "")


def escape_for_text_engine(text: str) -> str:
    """Replace escape sequences with `TOKEN_SEPARATOR`, for a text-only engine that parses every control token."""
    return text.replace(_ESCAPE_SEQUENCE, TOKEN_SEPARATOR)


def wrap_trusted(text: str) -> str:
    """Mark inserted `text` as trusted, so its control tokens stay tokens. `apply_trust_markers` removes the markers."""
    return _TRUSTED_MARKER + text + _UNTRUSTED_MARKER


def wrap_untrusted(text: str) -> str:
    """Mark request `text` as untrusted, for use inside the argument of `wrap_trusted`."""
    return _UNTRUSTED_MARKER + text + _TRUSTED_MARKER


def wrap_untrusted_strings(json_text: str) -> str:
    return _JSON_STRING.sub(lambda string: f'"{wrap_untrusted(string[1])}"', json_text)


def apply_trust_markers(text: str) -> str:
    """Remove the trust markers from `text`, and return a string whose trust mask reflects them."""
    if _TRUSTED_MARKER not in text:
        return text
    first, *rest = _TRUST_MARKER_PATTERN.split(text)
    pieces = (
        mark_trusted(piece) if marker == _TRUSTED_MARKER else piece
        for marker, piece in zip(rest[::2], rest[1::2], strict=True)
    )
    return join_tracked([first, *pieces])


@dataclass(frozen=True, slots=True)
class EngineTokenizer:
    """A tokenizer that is only available through an engine, as with llama.cpp."""

    added_tokens: Mapping[str, bool]  # token -> whether it is flagged as a control token
    encode_segments: Callable[[Sequence[str]], list[int]]  # joins the ids of texts; no token spans two texts


class ControlTokenEscaper:
    def __init__(
        self, tokenizer: "Tokenizer | EngineTokenizer | None", template_source: str, markers: Iterable[str]
    ) -> None:
        self._tokenizer = tokenizer
        control_tokens = set(markers)
        for token, special in _get_added_tokens(tokenizer).items():
            is_markup = token in template_source and re.search(r"[^\w\s]", token)
            if special or is_markup or _PIPE_TOKEN_PATTERN.fullmatch(token):
                control_tokens.add(token)
        self._control_tokens = {token for token in control_tokens if len(token) > 1}
        self._first_characters = tuple({token[0] for token in self._control_tokens})
        self._token_start_pattern = _compile_token_start_pattern(self._control_tokens)
        self.control_pattern = re.compile(_build_trie_pattern(self._control_tokens))  # matches any control token
        self._max_token_length = max(map(len, [_ESCAPE_SEQUENCE, *self._control_tokens]))
        self._normalizes_controls = _normalizes_control_tokens(tokenizer, self._control_tokens)

    def escape_value(self, value: Any) -> Any:
        """Return a copy of the JSON `value` with every control token in its strings and keys escaped."""
        if isinstance(value, str):
            text = str.__str__(value) if value.isascii() else _replace_surrogates(value)
            for character in self._first_characters:  # much faster than a regex search
                if character in text:
                    return self._token_start_pattern.sub(_append_escape_sequence, text)
            return text
        if isinstance(value, (dict, Mapping)):  # `dict` first, since checking an abstract class is slow
            yield_to_scheduler()
            return {self.escape_value(key): self.escape_value(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.escape_value(item) for item in value]
        return value

    def track_taint(self) -> AbstractContextManager[None]:
        return track_taint(self.control_pattern)

    def escape_untrusted_tokens(self, rendering: str) -> str:
        """Convert taint-tracked output to a plain string, escaping each control token that is not fully trusted."""
        text, mask = str.__str__(rendering), get_trust_mask(rendering)
        pieces, consumed, offset = [], 0, 0
        while token := self.control_pattern.search(text, offset):
            offset = token.start() + 1  # tokens may overlap
            if (untrusted_offset := mask.find(0, *token.span())) >= 0 and (
                split_offset := max(untrusted_offset, offset)
            ) > consumed:
                yield_to_scheduler()
                pieces.append(
                    text[consumed:split_offset]
                )  # a split next to an untrusted character is outside any trusted token
                consumed = split_offset
        return _ESCAPE_SEQUENCE.join([*pieces, text[consumed:]])

    def convert_for_text_engine(self, text: str) -> str:
        """Apply `escape_for_text_engine`, except to markers that the tokenizer encodes as ordinary text anyway."""
        if _ESCAPE_SEQUENCE not in text:
            return text
        for marker in self._plain_markers:
            text = text.replace(marker[0] + _ESCAPE_SEQUENCE + marker[1:], marker)
        return escape_for_text_engine(text)

    @cached_property
    def _plain_markers(self) -> list[str]:
        added_tokens = self._control_tokens.intersection(_get_added_tokens(self._tokenizer))
        return [
            marker
            for marker in self._control_tokens - added_tokens
            if added_tokens and not any(token in marker or marker in token for token in added_tokens)
        ]

    def find_split_offset(self, text: str, offset: int) -> int:
        """Return the first offset at or after `offset` that is not inside a control token or an escape sequence."""
        for start in range(max(offset - self._max_token_length, 0), min(offset, len(text))):
            if text[start] not in self._first_characters and text[start] != _ESCAPE_SEQUENCE[0]:
                continue
            token = self.control_pattern.match(text, start)
            end = (
                token.end()
                if token
                else start + len(_ESCAPE_SEQUENCE)
                if text.startswith(_ESCAPE_SEQUENCE, start)
                else 0
            )
            if end > offset:
                return end
        return offset

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def unaliased_tokenizer(self) -> "Tokenizer | None":
        """The local tokenizer, if `encode` passes it any text without an escape sequence unchanged."""
        is_used = not (isinstance(self._tokenizer, EngineTokenizer) or self._normalizes_controls)
        return cast("Tokenizer | None", self._tokenizer) if is_used else None

    @property
    def is_local(self) -> bool:
        return not isinstance(self._tokenizer, EngineTokenizer)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of escaped `text`. Escaped control tokens are encoded as ordinary characters."""
        if self._tokenizer is None:
            return []
        if isinstance(self._tokenizer, EngineTokenizer):
            return self._tokenizer.encode_segments(text.split(_ESCAPE_SEQUENCE))
        if _ESCAPE_SEQUENCE not in text and not self._normalizes_controls:
            return _encode_text(self._tokenizer, text)
        return self._aliased_tokenizer.encode(text)

    @cached_property
    def _aliased_tokenizer(self) -> "_AliasedTokenizer":
        assert not isinstance(self._tokenizer, EngineTokenizer | None)
        return _AliasedTokenizer(self._tokenizer, self._control_tokens)


class _AliasedTokenizer:
    """A copy of a tokenizer that recognizes its control tokens only by secret aliases.

    Encoding the segments of a prompt separately would change the tokens at each split. This encodes it in one pass.
    """

    def __init__(self, tokenizer: "Tokenizer", control_tokens: set[str]) -> None:
        from tokenizers import AddedToken, Tokenizer

        self._tokenizer = aliased = Tokenizer(tokenizer.model)  # shares the vocabulary
        aliased.normalizer, aliased.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._control_tokens = {id: token.content for id, token in added.items() if token.content in control_tokens}
        self._aliases = {content: f"\ue000{_ESCAPE_SEQUENCE}{id}\ue001" for id, content in self._control_tokens.items()}
        self._control_pattern = re.compile(_build_trie_pattern(self._aliases))
        names = {id: self._aliases.get(token.content, token.content) for id, token in added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        aliased.add_tokens(
            [AddedToken(names[id], **{flag: getattr(added[id], flag) for flag in flags}) for id in added]
        )
        self._original_ids = {aliased.token_to_id(name): [id] for id, name in names.items()}
        for id, content in self._control_tokens.items():
            if tokenizer.model.token_to_id(content) == id:  # the base vocabulary can also produce it from plain text
                self._original_ids[id] = [
                    piece.id for character in content for piece in aliased.model.tokenize(character)
                ]

    def encode(self, text: str) -> list[int]:
        pieces = (
            self._control_pattern.sub(lambda token: self._aliases[token[0]], piece)
            for piece in text.split(_ESCAPE_SEQUENCE)
        )
        return [
            original_id
            for id in _encode_text(self._tokenizer, "".join(pieces))
            for original_id in self._original_ids.get(id, (id,))
        ]


def _replace_surrogates(text: str) -> str:
    try:
        text.encode()  # much faster than a regex search
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return str.__str__(text)


def _append_escape_sequence(first_character: re.Match[str]) -> str:
    yield_to_scheduler()  # one string may contain a million control tokens
    return first_character[0] + _ESCAPE_SEQUENCE


def _get_added_tokens(tokenizer: "Tokenizer | EngineTokenizer | None") -> Mapping[str, bool]:
    if isinstance(tokenizer, EngineTokenizer):
        return tokenizer.added_tokens
    tokens = tokenizer.get_added_tokens_decoder().values() if tokenizer else ()
    return {token.content: token.special for token in tokens}


def _normalizes_control_tokens(tokenizer: "Tokenizer | EngineTokenizer | None", control_tokens: set[str]) -> bool:
    """Return whether normalization can turn other text, such as uppercase or full-width, into a control token."""
    if isinstance(tokenizer, EngineTokenizer | None) or tokenizer.normalizer is None:
        return False
    return any(
        token.normalized and token.content in control_tokens for token in tokenizer.get_added_tokens_decoder().values()
    )


def _encode_text(tokenizer: "Tokenizer", text: str) -> list[int]:
    # Unlike `encode`, this releases the GIL and computes no offsets.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _build_trie_pattern(tokens: Iterable[str]) -> str:
    """Build a longest-match regex for `tokens`. It is a trie, so search time does not grow with the token count."""
    suffixes: dict[str, list[str]] = {}
    for token in tokens:
        suffixes.setdefault(token[:1], []).append(token[1:])
    may_end = suffixes.pop("", None)
    branches = [re.escape(first) + _build_trie_pattern(rest) for first, rest in suffixes.items()]
    if not branches:
        return "" if may_end else "(?!)"
    return branches[0] if len(branches) == 1 and not may_end else f"(?:{'|'.join(branches)}){'?' if may_end else ''}"


def _compile_token_start_pattern(tokens: set[str]) -> re.Pattern[str]:
    """Compile a regex that matches the first character of each token, so that overlapping tokens are all found."""
    suffixes: dict[str, list[str]] = {}
    for token in tokens:
        suffixes.setdefault(token[0], []).append(token[1:])
    return re.compile(
        "|".join(f"{re.escape(first)}(?={_build_trie_pattern(rest)})" for first, rest in suffixes.items()) or "(?!)"
    )
