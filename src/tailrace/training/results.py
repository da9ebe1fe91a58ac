"""The return types of `Renderer`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tailrace.parsing.events import Notice
from tailrace.parsing.reply import Reply


class TokenPrompt:
    """A tokenized prompt.

    Attributes:
        token_ids: The prompt. Pass these to the engine: only they distinguish a control token from identical text.
        notices: What was added, moved or omitted, or kept although the template would drop it.
        in_reasoning: Whether the template left reasoning open.
    """

    __slots__ = ("_text", "in_reasoning", "notices", "token_ids")

    def __init__(
        self, text: str | Callable[[], str], token_ids: list[int], notices: list[Notice], in_reasoning: bool
    ) -> None:
        self._text = text
        self.token_ids = token_ids
        self.notices = notices
        self.in_reasoning = in_reasoning

    @property
    def text(self) -> str:
        """The prompt as text. After `extend`, it is decoded on first access."""
        if not isinstance(self._text, str):
            self._text = self._text()
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text, self.token_ids, self.notices, self.in_reasoning)

    def __repr__(self) -> str:
        return f"<TokenPrompt of {len(self.token_ids)} tokens, notices={self.notices}>"


@dataclass(frozen=True, slots=True)
class TokenReply(Reply):
    """A reply parsed from token ids.

    Attributes:
        spans: For each of `parts`, the slice of the ids that it came from. Two parts may share a token.
    """

    spans: list[slice] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Sample:
    """A tokenized conversation for training.

    Attributes:
        token_ids: Each assistant turn follows exactly the prompt that the model would have received.
        mask: For each token, whether the model generates it.
        notices: What was repaired, or kept although the template would drop it.
        spans: For each assistant turn, the slice of `token_ids` in which `mask` is true.
    """

    token_ids: list[int]
    mask: list[bool]
    notices: list[Notice]
    spans: list[slice]
