"""The inspector's parse report: highlighted spans, events, the streaming and non-streaming replies, and hints."""

import json
from dataclasses import asdict
from typing import Annotated, Any

from msgspec import Meta, field, to_builtins
from msgspec.structs import replace

from tailrace.errors import RequestError
from tailrace.input_files import extract_tools
from tailrace.parsing.events import EndReason
from tailrace.records.analysis import Analysis, RecordedOutput, analyze_output
from tailrace.records.pytest_export import generate_pytest_module
from tailrace.records.replay import parse_chunks
from tailrace.records.schema import RecordedParserConfig

MAX_CHARACTERS = 200_000
MAX_STEPS = 500  # with more rows, browser layout lags behind the slider

_MAX_DIALECT_CHARACTERS = 20_000  # characters of JSON, several times the longest built-in one


class ParseRequest(RecordedParserConfig, forbid_unknown_fields=True, kw_only=True):
    """A text and the parser settings to apply to it."""

    text: str
    tools: Any = field(default_factory=list)  # in any format that `tailrace parse --tools` accepts
    cut: Annotated[int, Meta(ge=0)] = MAX_CHARACTERS
    chunk_size: Annotated[int, Meta(ge=1)] = 1
    end: EndReason = "stop"
    is_generating: bool = False


def _analyze_request(request: ParseRequest) -> tuple[RecordedParserConfig, Analysis]:
    """Validate `request`, and return its parser settings and its analysis."""
    if len(request.text) > MAX_CHARACTERS:
        message = f"text: {len(request.text):,} characters are over the inspector's limit of {MAX_CHARACTERS:,}"
        raise RequestError(f"{message}. `tailrace parse` and `tailrace replay` have no such limit.", param="text")
    if len(json.dumps(request.dialect)) > _MAX_DIALECT_CHARACTERS:
        raise RequestError(f"dialect: it is over the limit of {_MAX_DIALECT_CHARACTERS:,} characters", param="dialect")
    config = replace(request, tools=parse_tools(request.tools))
    try:
        return config, analyze_output(
            config,
            request.text,
            request.end,
            cut=request.cut,
            chunk_size=request.chunk_size,
            is_generating=request.is_generating,
        )
    except ValueError as error:
        raise RequestError(str(error)) from error


def parse_tools(value: Any) -> list[dict[str, Any]]:
    """Extract the tools as `tailrace parse --tools` does. Raises `RequestError` if they are invalid."""
    try:
        return extract_tools(value)
    except ValueError as error:
        raise RequestError(f"Tools: {error}", param="tools") from error


def build_report(request: ParseRequest) -> dict[str, Any]:
    config, analysis = _analyze_request(request)
    text, steps = analysis.text, analysis.steps[:-1] if request.is_generating else analysis.steps
    return {
        "stretches": [
            {"colour": stretch.kind, "text": text[stretch.start : stretch.stop]} for stretch in analysis.stretches
        ],
        "end_token": analysis.end_token,
        "rest": analysis.remainder,
        "end": analysis.end,
        "chunks": len(analysis.chunks),
        "steps": [
            {"chunk": chunk, "events": list(map(_serialize_event, events))} for chunk, events in steps[-MAX_STEPS:]
        ],
        "omitted_step_count": max(len(steps) - MAX_STEPS, 0),
        "streamed": to_builtins(analysis.reply),
        "whole": to_builtins(parse_chunks(config, [text], analysis.end)),
        "outcome": to_builtins(analysis.outcome),
        "notices": to_builtins(analysis.notices),
        "hints": to_builtins(analysis.hints),
        "tools": [tool["function"]["name"] for tool in config.tools],
    }


def export_as_test(request: ParseRequest) -> dict[str, str]:
    config, analysis = _analyze_request(request)
    return {"source": generate_pytest_module({"reply": RecordedOutput(analysis.chunks, analysis.end, config)})}


def _serialize_event(event: Any) -> dict[str, Any]:
    return {"type": type(event).__name__, **asdict(event)}
