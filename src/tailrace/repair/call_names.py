"""Recovers a tool name from an upstream-parsed name that includes markup.

An upstream whose parser misses the end of a name returns the following markup as part of it:

    read<|channel|>commentary                                the markup is dropped
    read<arg_key>path</arg_key><arg_value>a</arg_value>      the markup is parsed as the arguments
"""

import re

from tailrace.parsing.call_policy import CallPolicy
from tailrace.parsing.events import CallArguments, CallEnd
from tailrace.parsing.tools import ToolSet
from tailrace.repair.content_parser import ContentParser, SegmentStart

_MARKUP_START_PATTERN = re.compile(r"\s*+[<>]")
_NAME_PATTERN = re.compile(r"[^\s<>]*")
_VALUELESS_MARKUP_PATTERN = re.compile(r"(?:<\|\w++\|>[\w ]*+|</?\w++>|[\s>])*+")
_CALL_TEMPLATES = (
    "<tool_call>{name}{markup}</tool_call>",
    "<tool_call>\n<function={name}>{markup}\n</function>\n</tool_call>",
)


def split_name_markup(written_name: str, tool_set: ToolSet) -> tuple[str, str]:
    """Return the name and the markup after it. The markup is empty unless the name is that of an offered tool."""
    match = _NAME_PATTERN.match(written_name)
    name = match[0] if match else ""
    has_markup = _MARKUP_START_PATTERN.match(written_name, len(name))
    if has_markup and tool_set.resolve_name(name, exact=True) and not tool_set.resolve_name(written_name, exact=True):
        return name, written_name[len(name) :]
    return written_name, ""


def parse_markup_arguments(name: str, markup: str, policy: CallPolicy) -> str | None:
    """Return the JSON arguments in `markup`, which is `{}` if it has no values, or None if it does not parse."""
    if _VALUELESS_MARKUP_PATTERN.fullmatch(markup):
        return "{}"
    for template in _CALL_TEMPLATES:
        parser = ContentParser(None, policy, SegmentStart.CONTENT)
        events = [*parser.feed(template.format(name=name, markup=markup.removeprefix(">"))), *parser.finish("stop")]
        arguments = "".join(event.text for event in events if isinstance(event, CallArguments))
        if [event.status for event in events if isinstance(event, CallEnd)] == ["complete"] and arguments != "{}":
            return arguments
    return None
