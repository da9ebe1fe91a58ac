"""What the attempts of one turn share: the request, its tools and call syntax, and what the client has received."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from tailrace.backends.request import Request
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.markers import get_canonical_marker, get_literal_prefix, starts_with_markup
from tailrace.parsing.parser import DialectParser
from tailrace.parsing.reply import Call, Reply


@dataclass
class Turn:
    request: Request
    dialect: Dialect
    checks_calls: bool  # calls are buffered, and the request has tools
    sent_calls: list[Call] = field(default_factory=list)
    has_sent_text: bool = False

    @cached_property
    def schemas(self) -> dict[str, Mapping[str, Any]]:
        """The parameter schema of each function. A proxied request's tools are not validated, so skip odd ones."""
        functions = (tool.get("function") for tool in self.request.conversation.tools if isinstance(tool, dict))
        return {
            function["name"]: function["parameters"] if isinstance(function.get("parameters"), dict) else {}
            for function in functions
            if isinstance(function, dict) and isinstance(function.get("name"), str)
        }

    @property
    def can_call(self) -> bool:
        is_parallel = (self.request.chat_body or {}).get("parallel_tool_calls", self.request.parallel_tool_calls)
        return is_parallel is not False or not self.sent_calls

    def parse_first_call(self, text: str) -> Call | None:
        """Return the first call in the raw `text`, even if it is invalid or its tool was not offered."""
        with suppress(ValueError):  # a proxied request's tools may be malformed
            parser = DialectParser(self.dialect, self.request.conversation.tools, unknown_tools="call")
            return next(iter(Reply.from_events([*parser.feed(text), *parser.finish()]).calls), None)
        return None


@lru_cache(maxsize=64)
def get_start_tag(dialect: Dialect) -> str:
    """Return the tag that starts a call in content, or "" if the dialect has none."""
    if not dialect.calls or dialect.message_start:
        return ""
    frame = dialect.calls[0]
    tag = get_literal_prefix(get_canonical_marker(frame.wrapper.opener if frame.wrapper else frame.head)).strip()
    return tag if starts_with_markup(tag) else ""
