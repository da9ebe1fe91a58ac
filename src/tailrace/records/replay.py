"""Re-parses a record's raw output with the configuration that the server used."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from tailrace.backends.stop_checker import StopChecker
from tailrace.dialects.serialization import deserialize_dialect
from tailrace.parsing.events import EndReason, Event, Finish, Notice, Text
from tailrace.parsing.parser import DialectParser
from tailrace.parsing.reply import Call, Reply
from tailrace.records.schema import (
    Record,
    RecordedAttempt,
    RecordedChoice,
    RecordedContent,
    RecordedNotice,
    RecordedParserConfig,
    RecordedReasoning,
    RecordedReply,
    RecordedToolCall,
)


def get_parser_options(config: RecordedParserConfig) -> dict[str, Any]:
    """Return the parser's keyword arguments."""
    names = ("in_reasoning", "tool_choice", "parallel_tool_calls", "unknown_tools", "calls")
    return {name: getattr(config, name) for name in names}


def create_parser(config: RecordedParserConfig, *, offsets: bool = False) -> DialectParser:
    """Create the recorded parser. Raises `ValueError` for an invalid dialect, tool or `tool_choice`."""
    return DialectParser(
        deserialize_dialect(config.dialect), config.tools, offsets=offsets, **get_parser_options(config)
    )


def parse_chunks(config: RecordedParserConfig, chunks: Iterable[str], end: EndReason) -> RecordedReply:
    """Parse `chunks` and return the reply, without applying stop strings."""
    parser = create_parser(config)
    return build_recorded_reply([*(event for chunk in chunks for event in parser.feed(chunk)), *parser.finish(end)])


def get_end_reason(choice: RecordedChoice | RecordedAttempt) -> EndReason:
    """Return why generation ended. If only the reply has an end, and there is raw output, a stop string matched."""
    if choice.end or not choice.reply.finish_reason:
        return choice.end or "abort"
    if choice.chunks:
        return "stop_sequence"
    return "length" if choice.reply.finish_reason == "length" else "stop"


def build_recorded_reply(events: Iterable[Event]) -> RecordedReply:
    reply = Reply.from_events(events)
    parts = [
        RecordedToolCall(part.name, part.arguments, part.status)
        if isinstance(part, Call)
        else (RecordedContent if isinstance(part, Text) else RecordedReasoning)(part.text)
        for part in reply.parts
    ]
    return RecordedReply(parts, build_recorded_notices(reply.notices), reply.finish_reason)


def build_recorded_notices(notices: Iterable[Notice]) -> list[RecordedNotice]:
    return [RecordedNotice(notice.kind, notice.raw, notice.message, notice.tool_name) for notice in notices]


def get_unreplayable_reason(record: Record) -> str:
    """Return the reason why the record cannot be replayed, or "" if it can."""
    if record.is_omitted("parser") or record.is_omitted("choices"):
        return "The record was truncated because it was too long, so it cannot be parsed again."
    if not record.choices:
        return "The record contains no output, so there is nothing to parse again."
    if record.parser is None and record.mended:
        return "The upstream parsed the calls itself, so their raw text was never seen and cannot be parsed again."
    if record.parser is None:
        return "This reply did not come from raw text that tailrace parsed, so there is nothing to parse again."
    return ""


def find_changed_reply(config: RecordedParserConfig, choice: RecordedChoice) -> RecordedReply | None:
    """Re-parse the chunks, and return the first new reply that differs from the recorded one, or else None.

    If recovery changed the reply, each attempt is compared with what the parser made of it then.
    """
    if not choice.attempts:
        return _find_changed_output(config, choice)
    changed_replies = (
        _find_changed_output(replace(config, in_reasoning=attempt.in_reasoning), attempt)
        for attempt in choice.attempts
        if attempt.has_result
    )
    return next(filter(None, changed_replies), None)


def _find_changed_output(
    config: RecordedParserConfig, choice: RecordedChoice | RecordedAttempt
) -> RecordedReply | None:
    *earlier, last = _replay_chunks(config, choice)
    before_last = [event for step in earlier for event in step]
    replayed = build_recorded_reply(before_last + last)
    if is_same_reply(replayed, choice.reply):
        return None
    # After a failure or a client disconnect, the events of the last chunk may not have been sent.
    return (
        None
        if choice.reply.finish_reason is None and is_same_reply(build_recorded_reply(before_last), choice.reply)
        else replayed
    )


def is_same_reply(left: RecordedReply, right: RecordedReply) -> bool:
    """Return whether two replies are equal. Notice messages may change between releases, so they are ignored."""
    left_notices, right_notices = ([(notice.kind, notice.raw) for notice in reply.notices] for reply in (left, right))
    return (left.parts, left.finish_reason, left_notices) == (right.parts, right.finish_reason, right_notices)


def _replay_chunks(config: RecordedParserConfig, choice: RecordedChoice | RecordedAttempt) -> Iterator[list[Event]]:
    """Yield the events of each chunk. The last chunk, which may be empty, includes the end of generation."""
    parser, stops = create_parser(config), StopChecker(config.stop)
    feed = stops.wrap_parser_feed(parser)
    chunks = choice.chunks or [""]
    for count, chunk in enumerate(chunks, 1):
        events = feed(chunk)
        if choice.end and count == len(chunks):
            events = [*events, *parser.finish(choice.end)]
        yield (events := stops.filter_events(events))
        if events and isinstance(events[-1], Finish):
            return
