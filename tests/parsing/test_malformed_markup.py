"""Malformed headers, keys and end tags, beside the nearest input that the same rule must not change."""

import pytest

from tests.parser_helpers import get_calls, get_notice_kinds, make_tool, parse_and_verify

TOOLS = [
    make_tool("read", ["path"], path="string", max_lines="integer", line_range="object"),
    make_tool("delete", path="string"),
    make_tool("find-port"),
    make_tool("list-jobs"),
    make_tool("List_jobs"),
]
READ = ("read", {"path": "a.py"})
HARMONY_READ = '<|channel|>commentary to=functions.read<|message|>{"path":"a.py"}'
HARMONY_DELETE = "<|channel|>commentary to=functions.delete"
ATEM = (
    '<atem:function_calls><atem:invoke name="read"><atem:parameter name="path">a.py</atem:parameter>'
    "</atem:invoke></atem:function_calls>"
)
INVOKE = '<invoke name="read"><parameter name="path">a.py</parameter></invoke>'


def write_minimax_call(body):
    return f'<tool_call><invoke name="read">{body}</invoke></tool_call>'.replace("<", "]<]minimax[>[<")


@pytest.mark.parametrize(
    ("dialect", "text", "reasoning", "content", "calls"),
    [
        ("harmony", HARMONY_DELETE + HARMONY_READ, "", "", [READ]),
        ("harmony", f"{HARMONY_READ}<|call|>{HARMONY_DELETE}<|start|>assistant{HARMONY_READ}", "", "", [READ, READ]),
        ("harmony", f"{HARMONY_DELETE}<|end|><|start|>assistant<|channel|>final<|message|>{{}}", "", "{}", []),
        ("harmony", "<|channel|>finalYes.<|end|>", "", "Yes.", []),
        ("harmony", HARMONY_READ.replace("commentary", "commentary?"), "", "", [READ]),
        ("harmony", HARMONY_READ.replace("commentary", "commentary json"), "", "", [READ]),
        ("harmony", "<|channel|>final<|message|>Yes.<|end|><|start|>assistant", "", "Yes.", []),
        ("functionary-v3.2", "all\nThe prompt is >>>", "", "The prompt is >>>", []),
        ("muse", f" to=user<|message|>Reading.to=read<|message|>{ATEM}", "", "Reading.", [READ]),
        ("muse", f" to=self<|message|>Try.{ATEM} Or not.", f"Try.{ATEM} Or not.", "", []),
        ("muse", f" to=user<|message|>Like this:\n{ATEM}", "", f"Like this:\n{ATEM}", []),
        ("muse", " to=user<|message|>Use `<|start|>` here.", "", "Use `<|start|>` here.", []),
        ("cohere", "<|START_THINKING|>Hm.<|START_RESPONSE|>Yes.<|END_RESPONSE|>", "Hm.", "Yes.", []),
        ("hunyuan", "<think>Use <answer> next.</think>Yes.", "Use <answer> next.", "Yes.", []),
        ("gemma4", "Yes.<channel|><channel|>", "", "Yes.", []),
        ("gemma4", "It ends at <channel|> there.", "", "It ends at <channel|> there.", []),
        ("glm", f"<function_calls>{INVOKE}</function_calls>", "", "", [READ]),
        ("qwen3-coder", f"Write `{INVOKE}` there.", "", f"Write `{INVOKE}` there.", []),
        ("minimax-m2", INVOKE.replace("parameter name", "parameter"), "", "", [READ]),
        ("pythonic", "[Find_Port()]", "", "", [("find-port", {})]),
        ("pythonic", "[list_jobs()]", "", "[list_jobs()]", []),
        ("xlam", '{"tool_calls": []}', "", '{"tool_calls": []}', []),
        (
            "sarashina",
            r"""<|tool_calls|>[{'name': 'read', 'arguments': {'path': "a'\x1b"}}]""",
            "",
            "",
            [("read", {"path": "a'\x1b"})],
        ),
    ],
)
def test_malformed_markup_gives_expected_reply(dialect, text, reasoning, content, calls):
    reply = parse_and_verify(text, dialect, TOOLS)
    assert (reply.reasoning, reply.content, get_calls(reply)) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ("<parameter=path=a.py\n</parameter>", {"path": "a.py"}),
        ("<parameter=path=a=b</parameter>", {"path": "a=b"}),
        ("<parameter=path\na.py\n</parameter>", {"path": "a.py"}),
        ("<parameter=extra note>\na\n</parameter>", {"extra note": "a"}),
        ("<parameter=path=a.py\nb.py\n</parameter>", "invalid"),
        ("<parameter=path=a.py>\n</parameter>", "invalid"),
        ("<parameter=path a.py</parameter>", "invalid"),
        ("<parameter=\nls > out\n</parameter>", "invalid"),
    ],
)
def test_key_is_separated_from_value_or_call_is_invalid(parameter, expected):
    text = f"<tool_call>\n<function=read>\n{parameter}\n</function>\n</tool_call>"
    assert get_calls(parse_and_verify(text, "qwen3-coder", TOOLS)) == [("read", expected)]


@pytest.mark.parametrize("key", ["", "a\\nb", "path=a.py"])
def test_malformed_json_key_makes_call_invalid(key):
    reply = parse_and_verify(
        f'<tool_call>{{"arguments": {{"{key}": ""}}, "name": "read"}}</tool_call>', "hermes", TOOLS
    )
    assert get_calls(reply) == [("read", "invalid")]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "<line_range><a>1.50</a><b>x</b><a><c>2</c><c>3</c></a></line_range>",
            '{"a": [1.50, {"c": [2, 3]}], "b": "x"}',
        ),
        ("<line_range><a>1</a><a>1</a></line_range>", '{"a": 1}'),
        ("<line_range><a>1</a></lineRange>", '{"a": 1}'),
    ],
)
def test_untyped_nested_object_merges_repeated_tags(body, expected):
    [call] = parse_and_verify(write_minimax_call(body), "minimax-m3", TOOLS).calls
    assert call.arguments == f'{{"line_range": {expected}}}'


def test_end_tag_of_undeclared_key_must_match_exactly():
    reply = parse_and_verify(write_minimax_call("<maxLines>5</max_lines>"), "minimax-m3", TOOLS)
    assert get_calls(reply) == [("read", "invalid")]


def test_truncated_untyped_object_is_reported():
    text = write_minimax_call("<line_range><a>Wick☃</a></line_range>").partition("☃")[0]
    reply = parse_and_verify(text, "minimax-m3", TOOLS, end="length")
    assert get_notice_kinds(reply) == ["dropped", "cut_call"]
    assert "Wick" in reply.notices[0].raw
