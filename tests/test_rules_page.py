"""Every example in docs/rules.md gives the documented reply, both non-streaming and one character at a time.

The page explains its notation. Its replies are model-labeled from the rules, and are never recorded from the parser.
"""

import ast
import re
from pathlib import Path

import pytest

from tests.parser_helpers import get_notice_kinds, make_tool, parse_and_verify, parse_prefix

PAGE = (Path(__file__).parents[1] / "docs/rules.md").read_text(encoding="utf-8")
LINES = [line for block in re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()]
EXAMPLES = list(zip(LINES[::2], LINES[1::2], strict=True))

CALL = '<tool_call>{"name": "ls", "arguments": {}}</tool_call>'
SHELL = {"type": "string", "enum": ["sh", "zsh"]}
ENV = {"type": "array", "items": {"type": "string"}}
TOOLS = [
    make_tool("ls"),
    make_tool(
        "run", ["cmd"], cmd="string", cwd="string", timeout="integer", env=ENV, shell=SHELL, user=["string", "null"]
    ),
]


def expand_notation(line):
    return re.sub(r"(?<!_)CALL", CALL, line).replace("⏎", "\n")


def parse_example(header, output):
    dialect, *settings = header.split(", ")
    if settings == ["so far"]:
        return parse_prefix(output, dialect, TOOLS)
    options = {name: ast.literal_eval(value) for name, value in (setting.split("=") for setting in settings)}
    return parse_and_verify(output, dialect, TOOLS, **options)


def describe_call(call, reply):
    if call.status == "invalid":
        return f"invalid call {call.name}"
    state = "" if call.status == "complete" else "cut " if reply.finish_reason else "open "
    return f"{state}call {call.name} {call.arguments}"


def get_documented_notices(reply):
    """Return the notice kinds that the page shows. It omits those that every truncated or invalid call has."""
    kinds = set(get_notice_kinds(reply))
    implied_kinds = {f"{call.status}_call" for call in reply.calls if call.status != "complete" and reply.finish_reason}
    assert implied_kinds <= kinds
    return sorted(kinds - implied_kinds - ({"dropped"} if implied_kinds else set()))


def describe_reply(reply, output, *, with_finish):
    parts = [f"reasoning “{reply.reasoning}”"] if reply.reasoning else []
    if reply.content:
        parts.append("unchanged" if reply.content == output else f"content “{reply.content}”")
    parts += [describe_call(call, reply) for call in reply.calls]
    if with_finish:
        parts.append(f"finish {reply.finish_reason}")
    notices = get_documented_notices(reply)
    return f"→ {'; '.join(parts) or 'nothing'}" + (f" ({', '.join(notices)})" if notices else "")


@pytest.mark.parametrize(("example", "expected"), EXAMPLES, ids=[example for example, _ in EXAMPLES])
def test_example_matches_parser_output(example, expected):
    header, output = expand_notation(example).split(": ", 1)
    assert describe_reply(
        parse_example(header, output), output, with_finish="; finish " in expected
    ) == expand_notation(expected)


def test_every_rule_has_example():
    rules = PAGE[PAGE.index("## Nothing is lost") :]
    groups = re.findall(r"```text\n([^→]*→.*?)```\n\n((?:\d\. [^\n]*\n)*)", rules, re.DOTALL)
    assert [examples.count("→") for examples, _ in groups] == [sentences.count("\n") for _, sentences in groups]
    assert len(re.findall(r"^\d\. ", rules, re.MULTILINE)) == rules.count("→") > 0
