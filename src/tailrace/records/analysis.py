"""The analysis of raw model output, shared by the inspector, `tailrace parse` and `tailrace replay`.

`analyze_output` parses a text and diagnoses the result. `list_outputs` returns the texts of a record, each with the
parser settings that reproduce what the server did.
"""

from dataclasses import dataclass
from typing import Any, cast, get_args

from msgspec import Struct
from msgspec.structs import replace

from tailrace.backends.recovery.policy import RECOVERY_NOTICE_KINDS, Failure, FailureKind
from tailrace.dialect_detection.output_matcher import strip_end_token
from tailrace.dialects.serialization import deserialize_dialect, serialize_dialect
from tailrace.parsing.events import EndReason, Event
from tailrace.parsing.offsets import Stretch
from tailrace.parsing.tools import convert_to_chat_tools
from tailrace.records.capture_hints import Hint, find_capture_hint
from tailrace.records.hints import build_hints
from tailrace.records.outcome import Outcome, find_truncated_header_notice, summarize_reply
from tailrace.records.replay import (
    build_recorded_reply,
    create_parser,
    get_end_reason,
    get_unreplayable_reason,
    parse_chunks,
)
from tailrace.records.schema import (
    Record,
    RecordedAttempt,
    RecordedChoice,
    RecordedNotice,
    RecordedParserConfig,
    RecordedReply,
    RecordedToolCall,
)
from tailrace.repair.choices import RepairOptions
from tailrace.repair.content_parser import UNKNOWN_DIALECT_NAME, ContentParser, SegmentStart

CALL_OUTSIDE_CONTENT_MESSAGE = (
    "The client got a call that is not in the recorded content, so it cannot be parsed again."
)


@dataclass(frozen=True, slots=True)
class Analysis:
    """The result of `analyze_output`. Its input is `text`, followed by either `end_token` or `remainder`."""

    text: str  # what the parser was fed
    end_token: str
    remainder: str  # the input after `cut`
    end: EndReason
    steps: list[tuple[str | None, list[Event]]]  # each chunk with its events; the last chunk is None, for the end
    stretches: list[Stretch]
    reply: RecordedReply
    notices: list[RecordedNotice]  # those of `reply` that no hint supersedes
    hints: list[Hint]
    outcome: Outcome

    @property
    def chunks(self) -> list[str]:
        return [chunk for chunk, _ in self.steps if chunk is not None]


class RecordedOutput(Struct):
    """One generation in a record: an attempt, or a choice that recovery did not change."""

    chunks: list[str]
    end: EndReason
    parser: RecordedParserConfig | None  # None if the chunks cannot be parsed again
    failure_message: str = ""  # why the attempt failed, and what the server did next


def analyze_output(
    config: RecordedParserConfig,
    capture: str,
    end: EndReason,
    *,
    cut: int | None = None,
    chunk_size: int | None = None,
    is_generating: bool = False,
) -> Analysis:
    """Parse `capture`, and diagnose the result.

    Args:
        config: The parser settings. Its stop strings are not applied.
        capture: The raw output, with or without its end token.
        end: Why generation ended.
        cut: The offset at which to simulate the token limit.
        chunk_size: The characters in each chunk. By default the text is one chunk.
        is_generating: More text will follow, so nothing is diagnosed yet.

    Raises:
        ValueError: `config` has an invalid dialect, tool or `tool_choice`.
    """
    config = replace(config, tools=convert_to_chat_tools(config.tools, only_functions=False))
    parser, dialect = create_parser(config, offsets=True), deserialize_dialect(config.dialect)
    turn_text = strip_end_token(capture, dialect)
    text = turn_text[:cut]
    is_cut = len(text) < len(turn_text)
    end = "abort" if is_generating else "length" if is_cut else end
    chunk_size = chunk_size or len(text) or 1
    chunks = (text[offset : offset + chunk_size] for offset in range(0, len(text), chunk_size))
    steps = [*((chunk, parser.feed(chunk)) for chunk in chunks), (None, parser.finish(end))]
    reply = build_recorded_reply(event for _, events in steps for event in events)
    stretches, hints, notices = parser.stretches, [], []
    if not is_generating:
        uncut_reply = parse_chunks(config, [turn_text], "stop") if is_cut else reply
        tool_names = [tool["function"]["name"] for tool in config.tools]
        capture_hint = find_capture_hint(capture, dialect, tool_names, uncut_reply)
        hints = [capture_hint] if capture_hint else build_hints(text, end, config, reply, stretches)
        superseded_notice = find_truncated_header_notice(reply) if end == "length" else None
        notices = [notice for notice in reply.notices if notice is not superseded_notice]
    return Analysis(
        text=text,
        end_token="" if is_cut else capture[len(text) :],
        remainder=capture[len(text) :] if is_cut else "",
        end=end,
        steps=steps,
        stretches=stretches,
        reply=reply,
        notices=notices,
        hints=hints,
        outcome=summarize_reply(reply, None if is_generating else end),
    )


def list_outputs(record: Record, choice: RecordedChoice) -> list[RecordedOutput]:
    """Return the generations of `choice` in order. Raises `ValueError` if the record's parser settings are invalid."""
    config = None if get_unreplayable_reason(record) else record.parser
    if config and record.mended and deserialize_dialect(config.dialect).name == UNKNOWN_DIALECT_NAME:
        config = replace(config, dialect=_detect_repaired_dialect(config, choice) or config.dialect)
    outputs = []
    sources: list[RecordedChoice | RecordedAttempt] = [*choice.attempts] or [choice]
    for source in sources:
        output = RecordedOutput(source.chunks, get_end_reason(source), config)
        if isinstance(source, RecordedAttempt):
            output.parser = config and replace(config, in_reasoning=source.in_reasoning)
            output.failure_message = _describe_failure(source)
        if record.mended and output.parser:
            replayed = parse_chunks(output.parser, output.chunks, output.end)
            if _count_complete_calls(replayed) < _count_complete_calls(source.reply):  # one was in the reasoning field
                output.parser = None
        outputs.append(output)
    return outputs


def _detect_repaired_dialect(config: RecordedParserConfig, choice: RecordedChoice) -> str | dict[str, Any] | None:
    """Return the dialect that repair detected in the upstream's content, by running the same detector."""
    policy = RepairOptions.from_parser_options(config.tools, unknown_tools=config.unknown_tools).policy
    for chunks in [attempt.chunks for attempt in reversed(choice.attempts)] or [choice.chunks]:
        parser = ContentParser(
            None, policy, SegmentStart.OPEN_REASONING if config.in_reasoning else SegmentStart.CONTENT
        )
        parser.feed("".join(chunks))
        parser.finish("stop")
        if parser.dialect:
            return serialize_dialect(parser.dialect)
    return None


def _count_complete_calls(reply: RecordedReply) -> int:
    return sum(isinstance(part, RecordedToolCall) and part.status == "complete" for part in reply.parts)


def _describe_failure(attempt: RecordedAttempt) -> str:
    if attempt.failure not in get_args(FailureKind):  # None, or a kind from a later release
        return attempt.failure or ("" if attempt.has_result else "An error or a disconnect ended this attempt.")
    failure = Failure(cast("FailureKind", attempt.failure))
    action = attempt.action or ""
    return failure.build_notice(action).message if action in RECOVERY_NOTICE_KINDS else failure.description
