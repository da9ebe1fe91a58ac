"""Diagnostic hints about a parse, for problems that have no parser notice.

A notice reports what the parser did. A hint reports a probable misconfiguration, such as a missing tool, or what the
parser accepts by design, such as a call that lacks a parameter. Most hints include the settings change that fixes them.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from tailrace.dialect_detection.output_matcher import find_candidate_tools, has_unopened_reasoning_end
from tailrace.dialects.serialization import deserialize_dialect
from tailrace.parsing.dialect import Dialect
from tailrace.parsing.events import EndReason
from tailrace.parsing.offsets import Stretch
from tailrace.records.capture_hints import Hint
from tailrace.records.outcome import describe_token_limit
from tailrace.records.replay import create_parser, parse_chunks
from tailrace.records.schema import RecordedContent, RecordedParserConfig, RecordedReply, RecordedToolCall

_MAX_HINTS_PER_KIND = 10


def build_hints(
    text: str, end: EndReason, parser_settings: RecordedParserConfig, reply: RecordedReply, stretches: list[Stretch]
) -> list[Hint]:
    """Return the hints about `reply`, the result of parsing `text`. The tools must be in the Chat format."""
    return [
        *_check_unopened_reasoning(text, deserialize_dialect(parser_settings.dialect), parser_settings, reply),
        *_check_unoffered_tools(text, end, parser_settings, reply),
        *_check_call_in_reasoning(text, parser_settings, reply, stretches),
        *_check_missing_parameters(parser_settings, reply),
        *_check_token_limit(end, reply),
    ]


def _check_unopened_reasoning(
    text: str, dialect: Dialect, parser_settings: RecordedParserConfig, reply: RecordedReply
) -> Iterator[Hint]:
    content = "".join(part.text for part in reply.parts if isinstance(part, RecordedContent))
    if not parser_settings.in_reasoning and all(
        has_unopened_reasoning_end(dialect, candidate) for candidate in (text, content)
    ):
        message = (
            "The text closes reasoning that it never opened, so the prompt probably opened it. "
            "As it stands, the reasoning is read as content, and a call in it as a real call."
        )
        yield Hint(message, "Start inside reasoning", {"in_reasoning": True})


def _check_unoffered_tools(
    text: str, end: EndReason, parser_settings: RecordedParserConfig, reply: RecordedReply
) -> Iterator[Hint]:
    """Reparse with every name offered: an unoffered tool's call gets no notice if it is unmarked or in reasoning."""
    offered_names = {tool["function"]["name"] for tool in parser_settings.tools}
    called_names = {part.name for part in reply.parts if isinstance(part, RecordedToolCall)}
    unoffered_tools = [tool for tool in find_candidate_tools(text) if tool["name"] not in offered_names]
    lenient_settings = replace(
        parser_settings, tools=[*parser_settings.tools, *unoffered_tools], tool_choice="auto", unknown_tools="call"
    )
    lenient_reply = parse_chunks(lenient_settings, [text], end)
    names = dict.fromkeys(part.name for part in lenient_reply.parts if isinstance(part, RecordedToolCall))
    name_variants = {notice.raw for notice in reply.notices if notice.kind == "drift"}
    for name in [name for name in names if name not in offered_names | called_names | name_variants][
        :_MAX_HINTS_PER_KIND
    ]:
        cause = f"{name} is not among the tools" if offered_names else "no tools were offered"
        message = f"The model called {name}, but {cause}. Only a tool that was offered can be called."
        yield Hint(message, f"Offer {name}", {"tools": [*parser_settings.tools, {"name": name}]})
    if not any(notice.kind in ("quoted_call", "unknown_tool") for notice in reply.notices):
        quoted_call_messages = dict.fromkeys(
            notice.message for notice in lenient_reply.notices if notice.kind == "quoted_call"
        )
        has_special_tokens = deserialize_dialect(
            parser_settings.dialect
        ).special_tokens  # else any `name(...)` in text would get a hint
        yield from (Hint(message) for message in list(quoted_call_messages)[:_MAX_HINTS_PER_KIND] if has_special_tokens)


def _check_call_in_reasoning(
    text: str, parser_settings: RecordedParserConfig, reply: RecordedReply, stretches: list[Stretch]
) -> Iterator[Hint]:
    call = next((part for part in reply.parts if isinstance(part, RecordedToolCall)), None)
    start = next((stretch.start for stretch in stretches if stretch.kind == "call"), None)
    if call is None or start is None:
        return
    parser = create_parser(parser_settings)
    parser.feed(text[:start])
    if parser.in_reasoning and not deserialize_dialect(parser_settings.dialect).message_start:
        yield Hint(f"The call to {call.name} is inside reasoning. It is accepted only because nothing follows it.")


def _check_missing_parameters(parser_settings: RecordedParserConfig, reply: RecordedReply) -> Iterator[Hint]:
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in parser_settings.tools}
    for call in reply.parts:
        if not isinstance(call, RecordedToolCall) or call.status != "complete":
            continue
        with suppress(ValueError, RecursionError, TypeError):  # a huge number, or an invalid `required`
            arguments = json.loads(call.arguments)
            if missing := [name for name in schemas.get(call.name, {}).get("required", ()) if name not in arguments]:
                yield Hint(
                    f"The call to {call.name} lacks its required parameter{'s' * (len(missing) > 1)} "
                    f"{', '.join(missing)}. Unless a retry corrects it, the tool may reject it."
                )


def _check_token_limit(end: EndReason, reply: RecordedReply) -> Iterator[Hint]:
    if end == "length" and (description := describe_token_limit(reply)):
        yield Hint(
            f"{description} Raise the client's max_tokens, "
            "or the server's --context-length if the prompt nearly fills it."
        )
