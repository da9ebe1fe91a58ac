"""The API-independent representation of a request's conversation."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tailrace.prompts.prompt import Media

MessageRole = Literal["system", "user", "assistant", "tool"]
IMAGE_SENTINEL = f"image{secrets.token_hex(16)}"  # random, so that no client can send it
_IMAGE_LINE_PATTERN = re.compile(f"\n?{IMAGE_SENTINEL}\n?")  # request readers join content parts with newlines


@dataclass(frozen=True, slots=True)
class Image:
    """An image as the client sent it. Parsing a request does not validate, decode or fetch it."""

    url: str = field(repr=False)  # a `data:` URL for an inline image; empty if only a file id was given
    path: str  # its field path in the request
    detail: str = ""
    is_new: bool = False  # in the last user message, so the client can remove it after a rejection
    media: Media | None = None  # set once it is loaded for a vision model


@dataclass(frozen=True, slots=True)
class HistoryToolCall:
    """A tool call in the history. `arguments` is the text that the client sent, which may not be valid JSON."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Message:
    role: MessageRole
    content: str = ""
    reasoning: str = ""
    calls: tuple[HistoryToolCall, ...] = ()
    call_id: str = ""  # tool messages: the id of the corresponding call
    images: tuple[Image, ...] = ()  # user and tool messages: one per `IMAGE_SENTINEL` in `content`, in order
    signed_fields: str = ""  # assistant messages: signed fields that a chat upstream requires back
    cache_control: dict[str, Any] | None = field(default=None, compare=False)  # a cache breakpoint at its end

    def get_parts(self) -> list[str | Image]:
        """Return the content as texts and images, in order."""
        first, *rest = split_at_images(self.content)
        pairs = zip(self.images, rest, strict=True)
        return [part for part in (first, *(item for pair in pairs for item in pair)) if part]


def split_at_images(content: str) -> list[str]:
    """Return the texts before, between and after the images in `content`."""
    return _IMAGE_LINE_PATTERN.split(content)


@dataclass(frozen=True, slots=True)
class ReasoningSettings:
    """The client's reasoning settings. None keeps the template's default."""

    enabled: bool | None = None
    effort: str | None = None
    is_adaptive: bool = False  # if enabled, the model decides whether to reason, where its template has that mode
    preserve: bool | None = None  # whether to render the reasoning that precedes the last user message


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()  # in Chat Completions form; empty under `tool_choice: none`
    thinking: ReasoningSettings = ReasoningSettings()
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    extra_fields: Mapping[str, Any] = field(default_factory=dict)  # unrecognized fields, forwarded to a chat upstream
