"""Token usage of a response."""

from dataclasses import dataclass, field

from tailrace.engines.protocol import Step
from tailrace.parsing.events import CallArguments, Event, Reasoning, Text


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0  # a subset of `prompt_tokens`
    reasoning_tokens: int = 0  # a subset of `completion_tokens`
    exact_turns: int = 0  # with `--exact-history`: assistant turns in the prompt that use their sampled ids
    rendered_turns: int = 0  # assistant turns that were re-rendered
    _unattributed_tokens: int = field(default=0, init=False, repr=False)  # tokens with no text yet

    def add_step(self, step: Step, events: list[Event]) -> None:
        """Count `step`. Markup counts with the text after it. A mixed step is split in proportion to text length."""
        self.completion_tokens += step.tokens
        self.cached_tokens += step.cached_tokens
        if len(events) == 1 and type(events[0]) is Text:  # fast path for nearly every token
            self._unattributed_tokens = 0
            return
        self._unattributed_tokens += step.tokens
        reasoning_length = content_length = 0
        for event in events:
            if isinstance(event, Reasoning):
                reasoning_length += len(event.text)
            elif isinstance(event, (Text, CallArguments)):
                content_length += len(event.text)
        if reasoning_length:
            self.reasoning_tokens += round(
                self._unattributed_tokens * reasoning_length / (reasoning_length + content_length)
            )
        if reasoning_length or content_length:
            self._unattributed_tokens = 0
