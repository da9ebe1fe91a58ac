"""The rendered prompt, which the renderer produces and an engine consumes."""

from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from tailrace.parsing.events import Notice

TOKEN_SEPARATOR = "\N{ZERO WIDTH SPACE}"  # splits an untrusted control token for text-only engines


@dataclass(frozen=True, slots=True)
class Media:
    """The image for one placeholder in the prompt. It is correctly oriented, opaque and known to decode."""

    media_type: str  # `image/png` or `image/jpeg`
    data: bytes = field(repr=False)
    size: tuple[int, int] = (0, 0)  # in pixels
    placeholder: str = ""  # as the template writes it
    tokens: int = 0  # the number of tokens that replace the placeholder
    is_first_frame: bool = False  # of an animation

    @property
    def base64(self) -> str:
        return b64encode(self.data).decode()

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


@dataclass(frozen=True, slots=True)
class Prompt:
    """The same prompt as text and as token ids.

    An engine uses the ids if it can, because only they distinguish a control token from identical user text.
    """

    text: str
    token_ids: list[int] = field(default_factory=list)  # empty when there is no tokenizer
    in_reasoning: bool = False  # whether the template left reasoning open
    notices: list[Notice] = field(default_factory=list)  # what rendering changed or omitted
    media: tuple[Media, ...] = ()  # in the order of their placeholders
    placeholder_ids: list[int] = field(default_factory=list)  # occur in `token_ids` once per media item
    around_media: tuple[str, ...] = ()  # the text around the placeholders, with `TOKEN_SEPARATOR` where needed

    @property
    def length(self) -> int:
        """The length in tokens. Without a tokenizer, each character counts as one token."""
        expansion = sum(item.tokens - len(self.placeholder_ids) for item in self.media)
        return len(self.token_ids or self.text) + expansion

    def format_with_markers(self, markers: Iterable[str], reserved: str) -> str:
        """Return the text with `markers` in place of the placeholders, and any other `reserved` text escaped."""
        first, *rest = (
            text.replace(reserved, reserved[0] + TOKEN_SEPARATOR + reserved[1:]) for text in self.around_media
        )
        return first + "".join(marker + text for marker, text in zip(markers, rest, strict=True))

    @property
    def ids_or_characters(self) -> list[int]:
        """The token ids or, without a tokenizer, the code point of each character."""
        return self.token_ids or [ord(character) for character in self.text]

    def append_prefill(self, text: str, token_ids: list[int]) -> Self:
        """Return a copy with `text` and `token_ids` appended as a prefill of the reply."""
        around = (*self.around_media[:-1], self.around_media[-1] + text) if self.media else ()
        return replace(self, text=self.text + text, token_ids=self.token_ids + token_ids, around_media=around)
