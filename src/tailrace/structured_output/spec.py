"""A request's output constraints, and the prefill text that approximates them on an engine without grammar support."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tailrace.dialect_detection.affixes import find_common_prefix
from tailrace.dialects.writer import write_calls
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.markers import get_canonical_marker
from tailrace.parsing.reply import Call


@dataclass(frozen=True, slots=True)
class OutputSpec:
    """The constraints that a reply must satisfy."""

    tools: Mapping[str, Mapping[str, Any]]  # name of each callable tool -> schema of its arguments
    must_call: bool = False
    single_call: bool = False
    answer_schema: Mapping[str, Any] | None = None  # the content's schema, if it must be JSON
    reasoning: Literal["open", "allowed", "none"] = "none"  # "open": the prompt has opened it
    answer_text: tuple[str, tuple[str, ...]] | None = None  # the kind and sources of the content's text format

    @property
    def has_answer_format(self) -> bool:
        return self.answer_schema is not None or self.answer_text is not None


def get_reasoning_end_text(dialect: Dialect, preceding_text: str) -> str:
    """Return the text that ends the reasoning span last opened in `preceding_text` (the prompt and the output)."""
    span = max(dialect.reasoning, key=lambda span: preceding_text.rfind(get_canonical_marker(span.opener).strip()))
    return get_canonical_marker(span.closer) + get_canonical_marker(dialect.message_start)


def get_call_prefill(dialect: Dialect, name: str | None) -> str:
    """Return a call's text up to its arguments or, if `name` is None, up to its name."""
    if name is None:
        return write_calls(dialect, [Call("name0", "{}")]).partition("name0")[0]
    empty, filled = (write_calls(dialect, [Call(name, arguments)]) for arguments in ("{}", '{"key": 0}'))
    start = find_common_prefix(empty, filled)
    return start.rstrip(" ") if name in start else find_common_prefix(empty, filled, split_anywhere=True)


def get_answer_prefill(dialect: Dialect) -> str:
    return get_canonical_marker(dialect.answer.opener) if dialect.answer and dialect.message_start else ""
