"""The public `Parser` and `parse`, which accept a dialect or its registered name."""

from collections.abc import Iterable
from typing import TypedDict, Unpack

from tailrace.dialects.registry import coerce_dialect
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import EndReason
from tailrace.parsing.parser import CallMode, DialectParser, UnknownTools
from tailrace.parsing.reply import Reply
from tailrace.parsing.tools import Tool, ToolChoice, WireToolChoice


class ParserOptions(TypedDict, total=False):
    in_reasoning: bool
    tool_choice: ToolChoice | WireToolChoice
    parallel_tool_calls: bool
    unknown_tools: UnknownTools
    calls: CallMode


class Parser(DialectParser):
    """Parses one reply's raw text into events. Call `feed` with each chunk, and then `finish` once.

    A parser handles one reply, and one thread at a time may use it. Any number of parsers may run concurrently, and
    may share their dialect and their tools. A parser cannot be copied.

    Args:
        dialect: The model's dialect, or its name.
        tools: The tools that were offered, in the Chat, Responses, Anthropic or MCP format, or as SDK objects.
        in_reasoning: Whether the prompt left reasoning open, as returned by `Dialect.opens_reasoning`.
        tool_choice: `auto`, `required`, `none`, or the allowed tools, in the request's format.
        parallel_tool_calls: If False, only the first call is kept, and later ones are reported in notices.
        unknown_tools: Whether a call to a tool that was not offered is `content`, or is emitted as a `call`.
        calls: `live` streams arguments; `whole` buffers each call until it is complete.
        offsets: Whether to enable `stretches` and `stretch_of`, which costs time and memory.

    Raises:
        ValueError: The dialect is unknown, a tool is malformed, or an option has an invalid value.

    >>> parser = Parser("hermes", [{"name": "list_jobs"}])
    >>> parser.feed('One moment.<tool_call>{"name": "list_jobs"')
    [Text(text='One moment.'), CallStart(index=0, name='list_jobs', id=None), CallArguments(index=0, text='{')]
    """

    __slots__ = ()

    def __init__(
        self,
        dialect: Dialect | str,
        tools: Iterable[Tool] | None = None,
        *,
        in_reasoning: bool = False,
        tool_choice: ToolChoice | WireToolChoice = "auto",
        parallel_tool_calls: bool = True,
        unknown_tools: UnknownTools = "content",
        calls: CallMode = "live",
        offsets: bool = False,
    ) -> None:
        super().__init__(
            coerce_dialect(dialect),
            tools,
            in_reasoning=in_reasoning,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            unknown_tools=unknown_tools,
            calls=calls,
            offsets=offsets,
        )


def parse(
    text: str,
    dialect: Dialect | str,
    tools: Iterable[Tool] | None = None,
    *,
    end: EndReason = "stop",
    **options: Unpack[ParserOptions],
) -> Reply:
    """Parse a complete reply. The result equals the aggregation of a `Parser`'s events.

    Args:
        text: The model's entire output, without its end token.
        dialect: The model's dialect, or its name.
        tools: The tools that were offered.
        end: Why generation ended, as for `Parser.finish`.
        options: The other arguments of `Parser`, except `offsets`.

    Raises:
        ValueError: The dialect is unknown, a tool is malformed, or an option has an invalid value.

    >>> parse("<think>Add six hours.</think>At noon.", "hermes").content
    'At noon.'
    """
    parser = Parser(dialect, tools, **options)
    return Reply.from_events(parser.feed(text) + parser.finish(end))
