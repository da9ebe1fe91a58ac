"""`tailrace parse`: parses captured model output."""

# Python 3.15 imports these on first use (PEP 810), so that `tailrace --help` does not load the parser.
__lazy_modules__ = [
    "tailrace.dialects.common",
    "tailrace.dialects.registry",
    "tailrace.parsing.dialect",
    "tailrace.parsing.reply",
]

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tailrace.dialects.common import THINK
from tailrace.dialects.registry import get_dialect
from tailrace.errors import SetupError
from tailrace.input_files import STANDARD_INPUT, read_text, read_tools
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import EndReason
from tailrace.parsing.reply import Reply


def parse(
    dialect: Annotated[
        str | None, Option(help="The reply's dialect; `tailrace dialects` lists them. By default it is guessed.")
    ] = None,
    file: Annotated[Path, Argument(help="The model's raw output; - is standard input.")] = STANDARD_INPUT,
    tools: Annotated[Path | None, Option(help="A JSON file of the tools that were offered.")] = None,
    events: Annotated[bool, Option("--events", help="Print one event per line instead of the reply.")] = False,
    in_reasoning: Annotated[bool, Option("--in-reasoning", help="The prompt ended inside reasoning.")] = False,
    end: Annotated[EndReason, Option(help="Why generation ended.")] = "stop",
) -> None:
    """Parse captured model output and print the result as JSON."""
    from tailrace.dialects.serialization import serialize_dialect
    from tailrace.records.analysis import analyze_output
    from tailrace.records.formatter import escape_unprintable
    from tailrace.records.schema import RecordedParserConfig

    try:
        resolved_dialect = None if dialect is None else get_dialect(dialect)
    except ValueError as error:
        raise SetupError(str(error)) from error
    tool_definitions, text = read_tools(tools) if tools else None, read_text(file)
    if resolved_dialect is None:
        resolved_dialect, in_reasoning = _guess_dialect(text, in_reasoning)
    config = RecordedParserConfig(serialize_dialect(resolved_dialect), tool_definitions or [], in_reasoning)
    analysis = analyze_output(config, text, end)
    parsed_events = [event for _, step_events in analysis.steps for event in step_events]
    if events:
        for event in parsed_events:
            _print_json({"event": type(event).__name__, **_get_non_null_fields(event)})
    else:
        _print_json(_serialize_reply(Reply.from_events(parsed_events)), indent=2)
    for hint in analysis.hints:
        _print_warning(f"hint: {escape_unprintable(hint.message)}")
    if tools is None:
        _print_warning("no --tools was given, so any tool call is parsed as content")
    if "\r" in text:
        _print_warning("not every line ends in CRLF, so the carriage returns were kept as model output")


def _guess_dialect(text: str, in_reasoning: bool) -> tuple[Dialect, bool]:
    """Return the guessed dialect and whether `text` starts inside reasoning. Prints the guess on stderr."""
    from tailrace.dialect_detection.output_matcher import guess_dialects

    candidates = guess_dialects(text)
    if not candidates:
        _print_warning("no --dialect was given, and no dialect finds markup in this reply, so it is read as plain text")
        return Dialect("none", reasoning=[THINK] if in_reasoning else []), in_reasoning
    best, *others = candidates
    details = " with --in-reasoning" if best.in_reasoning and not in_reasoning else ""
    if others:
        details += f" (next best: {', '.join(candidate.dialect.name for candidate in others[:3])})"
    _print_warning(f"no --dialect was given, so this is a guess: {best.dialect.name}{details}")
    return best.dialect, in_reasoning or best.in_reasoning


def _print_warning(message: str) -> None:
    print("tailrace:", message, file=sys.stderr)


def _serialize_reply(reply: Reply) -> dict[str, Any]:
    return {
        "reasoning": reply.reasoning,
        "content": reply.content,
        "calls": [_get_non_null_fields(call) for call in reply.calls],
        "finish_reason": reply.finish_reason,
        "notices": [_get_non_null_fields(notice) for notice in reply.notices],
    }


def _get_non_null_fields(value: Any) -> dict[str, Any]:
    """Return the dataclass fields that are not None, omitting for example an id that the model did not generate."""
    return {key: field_value for key, field_value in asdict(value).items() if field_value is not None}


def _print_json(value: object, indent: int | None = None) -> None:
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    print(json.dumps(value, ensure_ascii=not is_unicode, indent=indent))
