"""What a backend reports in addition to events: the state of a generation, and the token count of a prompt."""

from dataclasses import dataclass, field
from typing import Any

from tailrace.backends.metadata import ResponseMetadata
from tailrace.backends.token_log import TokenLog
from tailrace.backends.usage import Usage
from tailrace.engines.protocol import Step
from tailrace.parsing.events import Event
from tailrace.prompts.prompt import Prompt


@dataclass(slots=True)
class GenerationState:
    """The mutable state of one response. A backend updates it before it yields the corresponding events.

    An encoder reads the attributes again for each list of events, so a wrapper that spans several generations can
    expose its own state and replace `token_log`, `metadata` or `chat_chunks` between them.
    """

    usage: Usage
    token_log: TokenLog | None = None  # if the request asks for ids or logprobs
    metadata: ResponseMetadata = field(default_factory=ResponseMetadata)
    chat_chunks: list[dict[str, Any]] = field(default_factory=list)  # the unsent response to `Request.chat_body`

    def add_step(self, step: Step, events: list[Event]) -> None:
        """Add an engine's `step`, which produced `events`, to `usage` and `token_log`."""
        self.usage.add_step(step, events)
        if self.token_log is not None:
            self.token_log.add_step(step, events)


@dataclass(frozen=True, slots=True)
class PromptMeasurement:
    """The result of `Backend.count_tokens`."""

    token_count: int
    prompt: Prompt | None = None  # if the backend renders the prompt
    is_estimate: bool = False  # counted without a tokenizer
