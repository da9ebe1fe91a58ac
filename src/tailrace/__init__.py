"""Parses raw model text into content, reasoning and tool calls. The aggregated stream equals the full parse."""

# Python 3.15 imports these on first use (PEP 810), so that `tailrace --help` does not load the parser.
__lazy_modules__ = [
    "tailrace._api",
    "tailrace._dialect_api",
    "tailrace._history_api",
    "tailrace._reasoning_adapter",
    "tailrace.apis.chat.writer",
    "tailrace.apis.messages.writer",
    "tailrace.apis.responses.writer",
    "tailrace.dialects.registry",
    "tailrace.parsing.dialect",
    "tailrace.parsing.events",
    "tailrace.parsing.offsets",
    "tailrace.parsing.reply",
    "tailrace.repair.api",
]

from typing import TYPE_CHECKING

from tailrace._api import Parser, parse
from tailrace._dialect_api import detect, guess, learn
from tailrace._history_api import convert_reply
from tailrace._reasoning_adapter import ReasoningAdapter
from tailrace.apis.chat.writer import ChatWriter
from tailrace.apis.messages.writer import MessagesWriter
from tailrace.apis.responses.writer import ResponsesWriter
from tailrace.dialects.registry import all_dialects, get_dialect
from tailrace.parsing.dialect import Dialect, Envelope, Frame, Gemma, Json, NestedTags, Python, Span, Tags
from tailrace.parsing.events import CallArguments, CallEnd, CallStart, Event, Finish, Notice, Reasoning, Text
from tailrace.parsing.offsets import Stretch
from tailrace.parsing.reply import Call, Reply
from tailrace.repair.api import mend

if TYPE_CHECKING:
    from tailrace.training.renderer import Renderer

__all__ = [
    "Call",
    "CallArguments",
    "CallEnd",
    "CallStart",
    "ChatWriter",
    "Dialect",
    "Envelope",
    "Event",
    "Finish",
    "Frame",
    "Gemma",
    "Json",
    "MessagesWriter",
    "NestedTags",
    "Notice",
    "Parser",
    "Python",
    "Reasoning",
    "ReasoningAdapter",
    "Renderer",
    "Reply",
    "ResponsesWriter",
    "Span",
    "Stretch",
    "Tags",
    "Text",
    "all_dialects",
    "convert_reply",
    "detect",
    "get_dialect",
    "guess",
    "learn",
    "mend",
    "parse",
]


def __getattr__(name: str) -> object:
    """Import `Renderer` lazily, since it needs more than the standard library."""
    if name != "Renderer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tailrace.training.renderer import Renderer

    return Renderer
