"""The interface between the APIs and the backends: a `Request` is the input, and events are the output."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from tailrace.backends.generation_state import GenerationState, PromptMeasurement
from tailrace.backends.request import Request
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import CallArguments, EndReason, Event, Finish, Reasoning, Text
from tailrace.parsing.parser import CallMode, UnknownTools

DELTA_TYPES = (Text, Reasoning, CallArguments)  # the events that only append text


class AttemptResult(NamedTuple):
    """The outcome of one attempt of a generation with recovery."""

    events: Sequence[Event]  # the parser's, before recovery filtered them
    completion_tokens: int
    failure: str | None  # a `FailureKind`
    action: str | None  # the `RetryAction` that starts the next attempt
    finish: Finish | None = None  # None if the attempt was interrupted


class Observer(Protocol):
    """Receives one generation's prompt and raw output. Its methods must not block or raise."""

    def on_prompt(self, text: str, *, in_reasoning: bool) -> None:
        """Receive an attempt's prompt before the engine starts. `text` is empty if an upstream renders it."""

    def on_output(self, text: str, end: EndReason | None) -> None:
        """Receive each chunk of raw text before it is parsed. `end` is set on the last chunk."""

    def on_parsed_calls(self, text: str) -> None:
        """Receive a reconstruction of the raw text of the complete calls that an upstream parsed itself."""

    def on_attempt(self, result: AttemptResult) -> None:
        """Receive the latest attempt's result, if recovery is on. It is repeated if its retry cannot start."""


class Generation(Protocol):
    """One in-progress response."""

    state: GenerationState

    @property
    def first_token_at(self) -> float | None:
        """When the first token arrived, from `time.monotonic`."""

    def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Yield the request's notices immediately, then the events of each step that has any.

        The stream ends with a `Finish` or raises, so a failure never looks like a finished response.
        """


class Resumer(Protocol):
    """Continues a generation from its sampled tokens. A method returns the next attempt, or None if it cannot."""

    @property
    def max_tokens(self) -> int:
        """The generation's token limit: the client's, or the rest of the context."""

    @property
    def is_greedy(self) -> bool:
        """Whether the same prompt is known to give the same output."""

    async def close_reasoning(
        self, max_tokens: int | None, observer: Observer | None
    ) -> "AbstractAsyncContextManager[Attempt] | None":
        """Continue after the reasoning, with its end tag inserted if it is missing."""

    async def rewind_call(
        self, name: str, max_tokens: int | None, observer: Observer | None, *, has_later_calls: bool
    ) -> "AbstractAsyncContextManager[Attempt] | None":
        """Generate the first invalid call, which is to the tool `name`, again under its grammar.

        With `has_later_calls`, the grammar also admits further calls to that tool.
        """


class Attempt(Generation, Protocol):
    """A generation with no recovery of its own."""

    @property
    def resumer(self) -> Resumer | None:
        """None if the backend has no access to the sampled tokens."""


class SupportsGenerate(Protocol):
    def generate(self, request: Request, observer: Observer | None = None) -> AbstractAsyncContextManager[Generation]:
        """Start a generation. Entering raises `RequestError` for an unsupported request. Exiting cancels it."""


class Backend(SupportsGenerate, Protocol):
    @property
    def name(self) -> str:
        """The model's name, as clients see it."""

    @property
    def adapters(self) -> Sequence[str]:
        """The names of the LoRA adapters, which a request may use as its model name."""

    @property
    def dialect(self) -> Dialect:
        """The model's dialect, which also sets the format of tool call ids."""

    @property
    def context_length(self) -> int:
        """The context length in tokens, or 0 if it is unknown."""

    @property
    def device(self) -> str:
        """The device that runs the model. Empty for an upstream."""

    @property
    def calls(self) -> CallMode:
        """The default streaming mode for tool calls."""

    @property
    def unknown_tools(self) -> UnknownTools:
        """The policy for a call to a tool that is not in the request."""

    @property
    def accepts_chat_body(self) -> bool:
        """Whether a Chat Completions request is passed unparsed, in `Request.chat_body`, so that it loses no field."""

    def accepts_model_name(self, name: str) -> bool:
        """Return whether a request for the model `name` is served under that name instead of the backend's own."""

    async def count_tokens(self, request: Request) -> PromptMeasurement:
        """Return the prompt's token count without generating, even if it exceeds the context length."""

    async def is_ready(self) -> bool:
        """Return whether a request can be served now. Runs no inference, returns within seconds and never raises."""

    async def aclose(self) -> None:
        """Release all resources. Called once, on the server's event loop, after the last request."""
