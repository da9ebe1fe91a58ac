"""The token log of a response, for a client that requests token ids or logprobs.

Tokens are kept separately from events, since a token may produce no event (markup, the first byte of a character, the
end of the turn) or several. The backend appends to the `TokenLog` in `GenerationState`, and an encoder writes the
new entries each time it receives events. So streaming and non-streaming responses have the same tokens.

The prompt ids followed by the output ids are exactly the model's input and output. Tokens that tailrace inserted, such
as the end tag for a thinking budget, are also logged, and are marked as forced:

    ids        <think>  Ebb   or    </think>  Flow  <|end|>
    logprobs   -0.1     -2.3  -0.9  0.0       -1.2  -0.4
    forced                          3
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tailrace.engines.protocol import Logprob, Step
from tailrace.errors import EngineError
from tailrace.parsing.events import Event, Text

__all__ = ["ForcedStep", "Logprob", "TokenLog"]


class ForcedStep(Step):
    """A step whose ids tailrace inserted. Its `tokens` count is of tokens that were sampled and discarded."""

    __slots__ = ()


@dataclass(slots=True)
class TokenLog:
    """An append-only log. If it has both ids and logprobs, there is one of each per token."""

    prompt_ids: Sequence[int] = ()
    needs_logprobs: bool = False
    ids: list[int] = field(default_factory=list)
    has_missing_ids: bool = False  # the engine omitted an id, so `ids` is unusable
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: Sequence[Logprob] = ()  # for an echoed prompt
    forced_indexes: list[int] = field(default_factory=list)  # indexes of the forced tokens
    content_tokens: list[tuple[int, int]] = field(default_factory=list)  # (content offset, token index)
    _content_length: int = field(default=0, init=False, repr=False)
    _next_unmapped_index: int = field(default=0, init=False, repr=False)  # after the last token with an event

    def __len__(self) -> int:
        return len(self.logprobs if self.needs_logprobs else self.ids)

    def add_step(self, step: Step, events: Sequence[Event] = ()) -> None:
        """Append the tokens of `step`. Raises `EngineError` for a missing logprob, since a gap would go unnoticed."""
        start = len(self)
        self.ids += step.token_ids
        self.prompt_logprobs = step.prompt_logprobs or self.prompt_logprobs
        if self.needs_logprobs:
            self.logprobs += step.logprobs
        if isinstance(step, ForcedStep):
            self.forced_indexes += range(start, len(self))
        elif step.text or not step.end:  # some engines omit an end token or a truncated character
            self.has_missing_ids |= len(step.token_ids) != step.tokens
            if self.needs_logprobs and len(step.logprobs) != step.tokens:
                raise EngineError("the engine did not give the logprob of every token")
        if self.needs_logprobs and events:
            self._map_content_tokens(events, len(self) - (step.end == "stop" and bool(step.logprobs) and not step.text))

    def _map_content_tokens(self, events: Sequence[Event], end: int) -> None:
        """Map new content to the last tokens that have produced no event. Earlier such tokens were markup."""
        text = "".join(event.text for event in events if isinstance(event, Text))
        start, remaining_bytes = end, len(text.encode(errors="replace"))
        while remaining_bytes > 0 and start > self._next_unmapped_index:
            start -= 1
            remaining_bytes -= len(self.logprobs[start].token_bytes)
        while text and start > self._next_unmapped_index and not self.logprobs[start - 1].token_bytes:
            start -= 1  # a partial character, from an engine that does not report token bytes
        self.content_tokens += [(self._content_length, token_index) for token_index in range(start, end)]
        self._content_length += len(text)
        self._next_unmapped_index = end
