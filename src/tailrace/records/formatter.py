"""Formats a record for a terminal. Model and client text is escaped and quoted, so it cannot spoof the output."""

import json
from collections.abc import Iterator

from tailrace.dialects.serialization import deserialize_dialect
from tailrace.parsing.tools import convert_to_chat_tools
from tailrace.records.analysis import RecordedOutput, analyze_output, list_outputs
from tailrace.records.outcome import summarize_choice
from tailrace.records.replay import find_changed_reply, get_parser_options, get_unreplayable_reason
from tailrace.records.schema import (
    Record,
    RecordedChoice,
    RecordedContent,
    RecordedNotice,
    RecordedParserConfig,
    RecordedReply,
    RecordedToolCall,
)

_EDGE_LENGTH = 1000  # characters, for the request and the prompt
_REPAIRED_MESSAGE = (
    "The upstream wrote the prompt and parsed the output, and tailrace repaired its reply. "
    "The model's raw text was never seen, so there is nothing to compare."
)
_END_DESCRIPTIONS = {
    "stop": "the model ended its turn",
    "length": "the token limit was reached",
    "stop_sequence": "a stop string matched",
    "abort": "generation was aborted",
}


def format_record(record: Record, *, full: bool) -> str:
    """Return the record as text. Raises `ValueError` if its dialect or tools are invalid."""
    return "".join(f"{escape_unprintable(line)}\n" for line in _format_lines(record, full))


def escape_unprintable(text: str) -> str:
    r"""Replace each control or zero-width character with its escape sequence: `\x1b`, `\r`, `\u202e`."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def replay_choices(record: Record) -> list[tuple[str, RecordedReply | None]]:
    """Replay each choice, and return a result message with the new reply if it differs from the recorded one."""
    if record.parser is None or get_unreplayable_reason(record):
        return [(get_unreplayable_reason(record), None)] * max(len(record.choices), 1)
    if record.mended:
        return [(_REPAIRED_MESSAGE, None)] * len(record.choices)
    same_message, different_message = (
        "Parsed again, the output gives the same reply.",
        "Parsed again, the output gives a different reply.",
    )
    return [
        (different_message, replayed)
        if (replayed := find_changed_reply(record.parser, choice))
        else (same_message, None)
        for choice in record.choices
    ]


def _format_lines(record: Record, full: bool) -> Iterator[str]:
    yield f"Request  {record.id}, to {record.route} at {record.time}"
    if record.model:
        yield f"Model    {record.model}"
    yield f"Status   {record.status}, after {record.seconds:g} seconds"
    if record.error:
        yield f"Error    {record.error.message}"
    if record.parser:
        configs = (output.parser for choice in record.choices for output in list_outputs(record, choice))
        yield from _format_parser_config(record.parser, next(filter(None, configs), record.parser))
    yield from (f"Omitted  {omission.message}" for omission in record.omitted)
    yield from _format_notices(record.notices)
    body = record.request_text if record.request is None else json.dumps(record.request, ensure_ascii=False)
    for title, text in (("The request", body), ("The prompt", record.prompt)):
        if text is not None:
            yield from ("", title, *_quote_lines(text if full else _truncate_middle(text)))
    if not record.choices:
        yield from ("", get_unreplayable_reason(record))
    for index, (choice, (result_message, replayed)) in enumerate(
        zip(record.choices, replay_choices(record), strict=False)
    ):
        yield from _format_choice(record, choice, f" (choice {index})" if len(record.choices) > 1 else "", full)
        yield from ("", result_message, *(_format_reply(replayed) if replayed else ()))


def _format_parser_config(config: RecordedParserConfig, output_config: RecordedParserConfig) -> Iterator[str]:
    defaults, options = (
        get_parser_options(source) | {"stop": source.stop} for source in (RecordedParserConfig(""), config)
    )
    names = [tool["function"]["name"] for tool in convert_to_chat_tools(config.tools, only_functions=False)]
    yield f"Dialect  {deserialize_dialect(output_config.dialect).name}"
    yield f"Tools    {', '.join(names) or 'none'}"
    if overrides := [f"{name}={value!r}" for name, value in options.items() if value != defaults[name]]:
        yield f"Options  {', '.join(overrides)}"


def _format_choice(record: Record, choice: RecordedChoice, label: str, full: bool) -> Iterator[str]:
    source = "The content that the upstream sent" if record.mended else "What the model wrote"
    outputs = list_outputs(record, choice)
    for number, (attempt, output) in enumerate(zip(choice.attempts, outputs, strict=False), 1):
        yield from ("", f"Attempt {number} of {len(choice.attempts)}{label}: {attempt.completion_tokens:,} tokens out")
        if number > 1 and (suffix := attempt.prompt_suffix):
            yield from ("The end of its prompt", *_quote_lines(suffix if full else _truncate_middle(suffix)))
        yield from _format_output(output, source)
        if attempt.failure:
            yield from (f"Failure  {attempt.failure}: {output.failure_message}", f"Action   {attempt.action or 'none'}")
    if any(choice.chunks) and not choice.attempts:
        yield from ("", *_format_output(outputs[0], source + label))
    tokens = f"{choice.prompt_tokens:,} tokens in and {choice.completion_tokens:,} out"
    first_token_text = "" if choice.first_token_at is None else f", the first after {choice.first_token_at:g} seconds"
    yield from ("", f"The reply{label}: {tokens}{first_token_text}", *_format_reply(choice.reply))
    yield f"Outcome  {summarize_choice(record, choice).message}"


def _format_output(output: RecordedOutput, title: str) -> Iterator[str]:
    text = "".join(output.chunks)
    yield from (f"{title}, until {_END_DESCRIPTIONS[output.end]}", *_quote_lines(text))
    if output.parser:
        yield from (f"Hint     {hint.message}" for hint in analyze_output(output.parser, text, output.end).hints)


def _format_reply(reply: RecordedReply) -> Iterator[str]:
    for part in reply.parts:
        if isinstance(part, RecordedToolCall):
            yield from (f"Call     {part.name} ({part.status})", *_quote_lines(part.arguments))
        else:
            yield from ("Content" if isinstance(part, RecordedContent) else "Reasoning", *_quote_lines(part.text))
    yield from _format_notices(reply.notices)
    yield f"Finish   {reply.finish_reason or 'none: the reply was not finished'}"


def _format_notices(notices: list[RecordedNotice]) -> Iterator[str]:
    for notice in notices:
        yield from (f"Notice   {notice.message} ({notice.kind})", *(_quote_lines(notice.raw) if notice.raw else ()))


def _quote_lines(text: str) -> list[str]:
    return [f"  | {line}" for line in text.split("\n")]


def _truncate_middle(text: str) -> str:
    if (hidden_count := len(text) - 2 * _EDGE_LENGTH) < _EDGE_LENGTH:
        return text
    return f"{text[:_EDGE_LENGTH]}\n[--full shows {hidden_count:,} more characters]\n{text[-_EDGE_LENGTH:]}"
