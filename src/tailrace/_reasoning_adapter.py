"""Chains another server's reasoning parser with tailrace's tool call parser."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from tailrace._api import Parser
from tailrace.dialects.registry import coerce_dialect
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import EndReason, Event, Reasoning
from tailrace.parsing.tools import Tool


class ReasoningParser(Protocol):
    """A third-party reasoning parser. It may also have `reset_state()` and `finalize_stream()`."""

    def extract_reasoning_streaming(self, previous_text: str, current_text: str, delta_text: str, /) -> Any:
        """Return None, or a delta with optional `content` and `reasoning` (or `reasoning_content`)."""


class ReasoningAdapter:
    """Like `Parser`, but another server's reasoning parser extracts the reasoning, and tailrace parses the rest.

    Streaming and non-streaming results are equal only if that parser's result is independent of chunk boundaries.

    Args:
        reasoning_parser: An object with `extract_reasoning_streaming(previous_text, current_text, delta_text)`.
            Its `reset_state()` and `finalize_stream()` are called too, if it has them.
        dialect: The model's dialect, or its name. Its own reasoning markers are not used.
        tools: The tools that were offered.
        in_reasoning: Whether the prompt left reasoning open. It is passed on if `reset_state` takes `implicit_mode`.
        options: The other arguments of `Parser`.

    Raises:
        TypeError: `reasoning_parser` lacks that method, or the method needs more arguments.
        ValueError: The dialect is unknown, a tool is malformed, or an option has an invalid value.

    >>> class AllIsReasoning:
    ...     def extract_reasoning_streaming(self, previous_text, current_text, delta_text):
    ...         return {"reasoning": delta_text}
    >>> ReasoningAdapter(AllIsReasoning(), "hermes").feed("Add six hours.")
    [Reasoning(text='Add six hours.')]
    """

    def __init__(
        self,
        reasoning_parser: ReasoningParser,
        dialect: Dialect | str,
        tools: Iterable[Tool] | None = None,
        *,
        in_reasoning: bool = False,
        **options: Any,
    ) -> None:
        if not _can_bind_arguments(getattr(reasoning_parser, "extract_reasoning_streaming", None), "", "", ""):
            raise TypeError(
                "a reasoning parser needs extract_reasoning_streaming(previous_text, current_text, delta_text); "
                "one that needs token ids too cannot be adapted"
            )
        self._call_parser = Parser(coerce_dialect(dialect).with_reasoning(), tools, **options)
        self._reasoning_parser = reasoning_parser
        self._text = ""
        self._is_finished = False
        if reset := getattr(reasoning_parser, "reset_state", None):
            # vllm-mlx's parsers take `implicit_mode=True` when the prompt has opened reasoning.
            if in_reasoning and _can_bind_arguments(reset, implicit_mode=True):
                reset(implicit_mode=True)
            else:
                reset()

    def feed(self, text: str) -> list[Event]:
        """Parse the next chunk of output, and return the events that are now final, which may be none.

        Args:
            text: The chunk, of any size.

        Raises:
            RuntimeError: The adapter has finished.
        """
        self._check_open()
        if not text:
            return []
        previous, self._text = self._text, self._text + text
        return self._route_delta(self._reasoning_parser.extract_reasoning_streaming(previous, self._text, text))

    def finish(self, end: EndReason = "stop") -> list[Event]:
        """End the input, and return the events for the text that either parser buffered, followed by `Finish`.

        Args:
            end: `stop` if the model ended its turn, and otherwise `length`, `stop_sequence` or `abort`.

        Raises:
            ValueError: `end` is none of these.
            RuntimeError: The adapter has already finished.
        """
        self._check_open()
        self._is_finished = True
        finalize = getattr(self._reasoning_parser, "finalize_stream", None)
        return self._route_delta(finalize() if finalize else None) + self._call_parser.finish(end)

    def _route_delta(self, delta: Any) -> list[Event]:
        reasoning = _get_delta_field(delta, "reasoning") or _get_delta_field(delta, "reasoning_content")
        content = _get_delta_field(delta, "content")
        events: list[Event] = [Reasoning(reasoning)] if reasoning else []
        return events + self._call_parser.feed(content) if content else events

    def _check_open(self) -> None:
        if self._is_finished:
            raise RuntimeError("this ReasoningAdapter has finished: create a new one for each reply")


def _get_delta_field(delta: Any, name: str) -> str | None:
    text: str | None = delta.get(name) if isinstance(delta, Mapping) else getattr(delta, name, None)
    return text


def _can_bind_arguments(function: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> bool:
    try:
        return function is not None and bool(inspect.signature(function).bind(*args, **kwargs))
    except TypeError:
        return False
    except ValueError:  # compiled code may have no signature
        return True
