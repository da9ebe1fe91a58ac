"""The interface between the server and each API.

A request is handled in two stages. A `RequestHandler` parses the body without a backend. Once the backend is
selected, the handler creates a `ResponseEncoder`, which serializes that backend's events into the response bytes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from tailrace.apis.chat.writer import ReasoningField
from tailrace.apis.serialization import SSE_CONTENT_TYPE
from tailrace.backends.generation_state import GenerationState, PromptMeasurement
from tailrace.backends.model_registry import ModelRegistry
from tailrace.backends.protocol import Backend, Generation, Observer, SupportsGenerate
from tailrace.backends.request import Request
from tailrace.backends.served_model import ServedModel
from tailrace.backends.usage import Usage
from tailrace.errors import ReplyError
from tailrace.parsing.events import CallArguments, Event, Notice, Reasoning, Text
from tailrace.store.client import Store
from tailrace.store.entries import History

DeltaEvent = Text | Reasoning | CallArguments
type DeltaEncoder = Callable[[str], bytes]


@dataclass(slots=True)
class ConnectionState:
    """The latest `store: false` response of a WebSocket. Stored ones are not cached, so that deletion applies."""

    latest_history: History | None = None

    def get_history(self, response_id: str | None) -> History | None:
        history = self.latest_history
        return history if history and history.response_id == response_id else None


@dataclass(frozen=True, slots=True)
class HandlerContext:
    """Handler state other than the request body. The server has one, and copies it for each request."""

    reasoning_field: ReasoningField = "reasoning_content"
    store: Store = field(default_factory=Store)
    max_history_bytes: float = math.inf  # of the stored items that a request refers to
    owner: str = field(default="", repr=False)  # from `AccessPolicy.identify_owner`
    connection: ConnectionState | None = None  # set for a turn on a WebSocket

    def bind_request(self, owner: str, connection: ConnectionState | None) -> "HandlerContext":
        return HandlerContext(self.reasoning_field, self.store, self.max_history_bytes, owner, connection)


class ResponseEncoder(ABC):
    """Serializes one response, streaming or non-streaming."""

    observer: Observer | None = None  # for a response that needs more data than the events
    stream_content_type: ClassVar[str] = SSE_CONTENT_TYPE

    def attach_generation(self, generation: Generation) -> None:
        """Receive the generation of a single choice before its events, for an API that reports timings."""
        return

    @abstractmethod
    def encode_events(self, events: list[Event], state: GenerationState) -> bytes:
        """Return the next bytes of the stream. If `events` ends with `Finish`, they include the end of the stream."""

    def create_delta_encoder(self, sample_delta: DeltaEvent, state: GenerationState) -> DeltaEncoder | None:
        """Return a fast encoder for more deltas of the type last streamed, or None. See `delta_templates`."""
        return None

    @abstractmethod
    def encode_keep_alive(self) -> bytes:
        """Return the bytes that are sent periodically so that an idle stream does not time out."""

    @abstractmethod
    def encode_stream_error(self, error: ReplyError) -> bytes:
        """Return the bytes that terminate a stream after `error`."""

    @abstractmethod
    def encode_response(self, events: list[Event], state: GenerationState) -> bytes:
        """Return the non-streaming body for all events of a response."""

    async def save_response(self) -> None:
        """Store the finished or failed response, if the API is stateful. Its last bytes are sent only afterwards."""
        return


class RequestHandler(ABC):
    """One parsed request."""

    request: Request
    is_streaming: bool
    proxy_class: ClassVar[type["RequestHandler"] | None] = None  # used instead if `Backend.accepts_chat_body`
    choices: Sequence[Request] = ()  # one per choice, if the API supports `n`; it then uses `ChoicesEncoder`

    @abstractmethod
    def __init__(self, body: bytes, context: HandlerContext) -> None:
        """Parse the request body, or raise `RequestError`."""

    async def load_history(self) -> None:
        """Load the stored items that the request refers to. `request` may be unset until this returns."""
        return

    def resolve_model_name(self, registry: ModelRegistry) -> None:
        """Convert `request.model` from this API's naming convention, before the model is selected."""
        return

    async def respond_without_generation(self, served_model: ServedModel, usage: Usage) -> bytes | None:
        """Return the response body if the request generates no text, and add any tokens that it used to `usage`."""
        return None

    async def prepare_generation(self, backend: Backend, generator: SupportsGenerate) -> SupportsGenerate:
        """Do any work that needs the model before the response starts, and return `generator` or its replacement."""
        return generator

    def set_model_name(self, name: str) -> None:
        """Replace the model name in the request and in each choice."""
        self.request, *self.choices = (replace(request, model=name) for request in (self.request, *self.choices))

    def add_notices(self, notices: Sequence[Notice]) -> None:
        """Prepend `notices` to those of the request and of each choice."""
        self.request, *self.choices = (
            replace(request, notices=(*notices, *request.notices)) for request in (self.request, *self.choices)
        )

    @abstractmethod
    def create_encoder(self, backend: Backend) -> ResponseEncoder:
        """Create an encoder for the response of `backend`."""

    @staticmethod
    @abstractmethod
    def encode_error(error: ReplyError) -> bytes:
        """Serialize `error` in this API's error format. It is static because parsing the request may have failed."""


class TokenCountHandler(RequestHandler):
    """A request for the prompt's token count. No output is generated."""

    @abstractmethod
    def encode_token_count(self, measurement: PromptMeasurement) -> bytes: ...
