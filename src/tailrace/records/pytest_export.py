"""Exports raw model output as a pytest module that needs no model, and only the base install.

Record text is inserted into the source only through `repr`, so it cannot cause a syntax error or inject code.
"""

import ast
import json
from collections.abc import Mapping
from pprint import pformat

from msgspec.structs import replace

from tailrace.dialects.registry import BUILT_IN
from tailrace.dialects.serialization import deserialize_dialect, format_as_python
from tailrace.parsing.events import EndReason
from tailrace.parsing.tools import convert_to_chat_tools
from tailrace.records.analysis import CALL_OUTSIDE_CONTENT_MESSAGE, RecordedOutput, list_outputs
from tailrace.records.replay import (
    create_parser,
    get_parser_options,
    get_unreplayable_reason,
    is_same_reply,
    parse_chunks,
)
from tailrace.records.schema import (
    Record,
    RecordedContent,
    RecordedParserConfig,
    RecordedReasoning,
    RecordedReply,
    RecordedToolCall,
)

_LINE_WIDTH = 100
_HEADER_TEMPLATE = '''"""Tests how tailrace parses a model's raw output. No model is needed."""

{json_import}from tailrace import Call, Parser, Reply
{dialect}
tools = {tools}
'''
_TEST_TEMPLATE = """

def test_{name}():
    chunks = {chunks}
    parser = Parser(dialect, tools{options})
    events = [event for chunk in chunks for event in parser.feed(chunk)]
    reply = Reply.from_events(events + parser.finish({end!r}))

    # These assertions are tailrace's current result. If it is wrong, edit them to the expected values.
    assert reply.reasoning == {reasoning}
    assert reply.content == {content}
    assert reply.calls == [{calls}]
    assert [notice.kind for notice in reply.notices] == {notices}
    assert reply.finish_reason == {finish_reason!r}
"""


def export_record_as_pytest(record: Record) -> str:
    """Return the source of a pytest module for `record`. Raises `ValueError` if it cannot be replayed."""
    if reason := get_unreplayable_reason(record):
        raise ValueError(reason)
    outputs_by_name = {}
    for index, choice in enumerate(record.choices):
        outputs = list_outputs(record, choice)
        name = f"choice_{index}" if len(record.choices) > 1 else "reply"
        for number, output in enumerate(outputs, 1):
            outputs_by_name[f"{name}_attempt_{number}" if len(outputs) > 1 else name] = output
    return generate_pytest_module(outputs_by_name)


def generate_pytest_module(outputs_by_name: Mapping[str, RecordedOutput]) -> str:
    """Return the source of a pytest module with one test per output. Raises `ValueError` if one cannot be parsed.

    The tests share the first output's parser settings, except for `in_reasoning`.
    """
    outputs = list(outputs_by_name.values())
    configs = [output.parser for output in outputs if output.parser]
    if len(configs) < len(outputs):
        raise ValueError(CALL_OUTSIDE_CONTENT_MESSAGE)

    def apply_start_states(config: RecordedParserConfig) -> list[RecordedParserConfig]:
        return [replace(config, in_reasoning=original.in_reasoning) for original in configs]

    def parse_outputs(config: RecordedParserConfig) -> list[RecordedReply]:
        pairs = zip(apply_start_states(config), outputs, strict=True)
        return [parse_chunks(output_config, output.chunks, output.end) for output_config, output in pairs]

    config = configs[0]
    replies = parse_outputs(config)
    text = "".join(chunk for output in outputs for chunk in output.chunks)
    for simplify in (_use_built_in_dialect, _drop_unused_tools):
        if all(map(is_same_reply, parse_outputs(simplified := simplify(config, text)), replies)):
            config = simplified
    tests = zip(outputs_by_name, apply_start_states(config), outputs, replies, strict=True)
    return _format_header(config) + "".join(
        _format_test(name, output_config, output.chunks, output.end, reply)
        for name, output_config, output, reply in tests
    )


def _use_built_in_dialect(config: RecordedParserConfig, _: str) -> RecordedParserConfig:
    """Refer to a model-adapted built-in dialect by name, which is shorter and picks up later fixes to it."""
    name = deserialize_dialect(config.dialect).name
    return replace(config, dialect=name) if name in BUILT_IN else config


def _drop_unused_tools(config: RecordedParserConfig, text: str) -> RecordedParserConfig:
    """Keep only the tools that `text` mentions. An agent defines dozens, and a reply uses one or two."""
    tools = convert_to_chat_tools(config.tools, only_functions=False)
    used_tools = [tool for tool in tools if tool["function"]["name"].lower() in text.lower()]
    simplified = replace(config, tools=used_tools or tools[:1])
    try:
        create_parser(simplified)
    except ValueError:  # `tool_choice` names a removed tool
        return config
    return simplified


def _format_header(config: RecordedParserConfig) -> str:
    by_name = isinstance(config.dialect, str) and config.dialect in BUILT_IN
    dialect = (
        f"\ndialect = {config.dialect!r}" if by_name else format_as_python(deserialize_dialect(config.dialect)).rstrip()
    )
    tools, json_import = _format_literal(config.tools, 0), ""
    try:
        ast.literal_eval(tools)
    except (SyntaxError, ValueError, MemoryError):  # JSON may nest deeper than Python, or contain an infinity
        tools, json_import = f"json.loads({json.dumps(config.tools)!r})", "import json\n\n"
    return _HEADER_TEMPLATE.format(json_import=json_import, dialect=dialect, tools=tools)


def _format_test(
    name: str, config: RecordedParserConfig, chunks: list[str], end: EndReason, reply: RecordedReply
) -> str:
    defaults = get_parser_options(RecordedParserConfig(""))
    calls = [part for part in reply.parts if isinstance(part, RecordedToolCall)]
    lines = [f"\n        Call({call.name!r}, {call.arguments!r}, status={call.status!r})," for call in calls]
    return _TEST_TEMPLATE.format(
        name=name,
        chunks=_format_literal(chunks, 1),
        options="".join(
            f", {key}={value!r}" for key, value in get_parser_options(config).items() if value != defaults[key]
        ),
        end=end,
        reasoning=_format_literal("".join(part.text for part in reply.parts if isinstance(part, RecordedReasoning)), 1),
        content=_format_literal("".join(part.text for part in reply.parts if isinstance(part, RecordedContent)), 1),
        calls="".join(lines) + "\n    " * bool(lines),
        notices=_format_literal([notice.kind for notice in reply.notices], 1),
        finish_reason=reply.finish_reason,
    )


def _format_literal(value: str | list[str] | list[dict[str, object]], depth: int) -> str:
    """Format `value` as a Python literal: on one line if it fits, and otherwise with brackets on separate lines."""
    try:
        source = pformat(value, width=_LINE_WIDTH - 4 * (depth + 1), compact=True, sort_dicts=False)
    except RecursionError:
        source = repr(value)
    if "\n" not in source:
        return source
    indent = "    " * depth
    lines = source[1:-1].replace("\n ", "\n").split("\n")
    return source[0] + "".join(f"\n{indent}    {line}" for line in lines) + f"\n{indent}{source[-1]}"
