"""Markup inside raw values, validation of a call's end, and quoted calls. Expected values are model-labeled."""

import json

import pytest

import tailrace
from tailrace.dialects.writer import write_reply
from tailrace.parsing.markers import get_canonical_marker
from tests.parser_helpers import get_calls, get_notice_kinds, make_tool, parse_and_verify, parse_prefix

TOOLS = [
    make_tool("run", ["cmd"], cmd="string", timeout="integer", cwd="string"),
    make_tool("edit", ["old", "new"], old="string", new="string"),
    make_tool("jobs"),
]
LS_CALL, INVALID, TRUNCATED = ("run", {"cmd": "ls"}), [("run", "invalid")], [("run", "cut")]
MINIMAX_PREFIX, GEMMA_QUOTE = "]<]minimax[>[", '<|"|>'


def expand_shorthand(text):
    """Expand shorthand to `mimo` tags: `(f:` and `)` for a call, `[k:` and `]` for a value."""
    for symbol, tags in (("(", "<tool_call><function="), ("[", "<parameter="), (":", ">")):
        text = text.replace(symbol, tags)
    return text.replace("]", "</parameter>").replace(")", "</function></tool_call>")


def parse_mimo(text, **options):
    return parse_and_verify(expand_shorthand(text), "mimo", TOOLS, **options)


def make_run_calls(**arguments):
    return [
        ("run", {key: expand_shorthand(value) if isinstance(value, str) else value for key, value in arguments.items()})
    ]


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("(run:[cmd:a [x:1] b][timeout:5])", make_run_calls(cmd="a [x:1] b", timeout=5)),
        ("(run:[cmd:a [cwd:1][timeout:2] b])", make_run_calls(cmd="a [cwd:1][timeout:2] b")),
        ("(run:[cmd:[x:1]])", make_run_calls(cmd="[x:1]")),
        ("(run:[cmd:(jobs:)])", make_run_calls(cmd="(jobs:)")),
        (
            '(run:[cmd:a <tool_call>{"name"} </tool_call> b])',
            make_run_calls(cmd='a <tool_call>{"name"} </tool_call> b'),
        ),
        ("(run:[cmd:a '[x:' b][timeout:5])", make_run_calls(cmd="a '[x:' b", timeout=5)),
        ("(run:[cmd:grep '[cwd:' b])", make_run_calls(cmd="grep '[cwd:' b")),
        ("(run:[cmd:grep [timeout: b])", make_run_calls(cmd="grep [timeout: b")),
        ("(run:[cmd:grep ']' b])", make_run_calls(cmd="grep ']' b")),
        ("(run:[cmd:a] b][cwd:c])", make_run_calls(cmd="a] b", cwd="c")),
        ("(run:[cmd:a <function=x>{ b])", make_run_calls(cmd="a <function=x>{ b")),
        ("(run:[cmd:a <tool_call>{ b])", make_run_calls(cmd="a <tool_call>{ b")),
        ("(run:[cmd:a]) b])", make_run_calls(cmd="a]) b")),
        ("(run:[cmd:a (other:[x: ) ] b <function=y> c])", make_run_calls(cmd="a (other:[x: ) ] b <function=y> c")),
        (
            "(run:[cmd:a <tool_call> b])(run:[cmd:c '[x:' d])",
            make_run_calls(cmd="a <tool_call> b") + make_run_calls(cmd="c '[x:' d"),
        ),
        (
            "(edit:[old:a [x: b][new:c [y: d])",
            [("edit", {"old": expand_shorthand("a [x: b"), "new": expand_shorthand("c [y: d")})],
        ),
    ],
)
def test_quoted_or_literal_tags_are_data(text, calls):
    reply = parse_mimo(text)
    assert (get_calls(reply), reply.content, reply.notices) == (calls, "", [])


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("(run:[cmd:ls[timeout:5])", make_run_calls(cmd="ls", timeout=5)),
        ("(run:[cmd:ls[cwd:a[timeout:5)", make_run_calls(cmd="ls", cwd="a", timeout=5)),
        ("(run:[timeout:5[cmd:ls])", make_run_calls(timeout=5, cmd="ls")),
        ("(run:[cmd:ls]])", [LS_CALL]),
        ("(run:[cmd:[cmd:ls])", [LS_CALL]),
        ("(run:[cmd:ls</param>)", [LS_CALL]),
        ("(run:[cmd:ls</cmd>[timeout:5])", make_run_calls(cmd="ls", timeout=5)),
        ("(run:[cmd:<b>ls</b>)", make_run_calls(cmd="<b>ls</b>")),
        ("(run:[cmd:ls)(run:[cmd:ls)", [LS_CALL, LS_CALL]),
        ("(run:[cmd:ls]</function>])", [LS_CALL]),
        ("(run:[cmd:ls]</invoke></tool_call>", [LS_CALL]),
        ("(jobs:])", [("jobs", {})]),
        ("(run:[cmd:ls)(jobs:)", [LS_CALL, ("jobs", {})]),
        ("(run:[cmd:ls](jobs:)", [LS_CALL, ("jobs", {})]),
        ("(run:[cmd:ls])<function=jobs>)", [LS_CALL, ("jobs", {})]),
        ("(run:<parameter=cmd>ls]</function></invoke></tool_call>", [LS_CALL]),
    ],
)
def test_malformed_tag_parses_with_drift_notice(text, calls):
    reply = parse_mimo(text)
    assert (get_calls(reply), reply.content, set(get_notice_kinds(reply))) == (calls, "", {"drift"})


@pytest.mark.parametrize(
    "text",
    [
        "(run:[cmd:ls]/srv])",  # the start tag of cwd may be missing
        "(run:[cmd:ls] <paramter=timeout>soon])",
        "(run:[cmd:ls [cwd:/srv])",
        "(run:[cmd:ls[timeout:soon])",
        "(run:[cmd:a '[x:' b][cwd:c [y: d])",
        "(run:[cmd:a '[x:' b][cwd:c][cwd:d])",
        "(run:[cmd:a <tool_call> b][why:c])",
        "(run:[why:c][cmd:a <tool_call> b])",
        "(run:[cmd:echo ]])",
        "(run:[cmd:ls][timeout:4]) b])",
        "(run:[cmd:ls]<tool_call> and [timeout:4])",
        "(run:[cmd:echo <tool_call>])",
        "(run:[cmd:</function> a])",
        "(run:[cmd:a <tool_call> b)",
        "(run:[cmd:write </tool_call>",
        "(run:[cmd:ls]</function> b </tool_call>",
        "(run:[cmd:a]) b (run:[cmd:c]) d])",
        "(run:[cmd:a])[cmd:b])",
        "(run:[cmd:a])(run:b])",
    ],
)
def test_ambiguous_call_is_invalid_and_emits_no_nested_call(text):
    reply = parse_mimo(text)
    assert (get_calls(reply), reply.content, get_notice_kinds(reply)[-1]) == (INVALID, "", "invalid_call")


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("(run:[cmd:a [x:1] b])", make_run_calls(cmd="a [x:1] b")),
        ("(run:[cmd:ls])\nDone, and", [LS_CALL]),
        ("(run:[cmd:grep '])' lo", TRUNCATED),
        ("(run:[cmd:a '[x:' b])", TRUNCATED),
        ("(run:[cmd:ls]])", TRUNCATED),
    ],
)
def test_truncation_keeps_only_unambiguous_calls_complete(text, calls):
    assert get_calls(parse_mimo(text, end="length")) == calls


@pytest.mark.parametrize("suffix", ["(jobs:)", "(other:[x:1])", "Use </tool_call> last.", " " * 300 + "(jobs:)"])
def test_call_stays_complete_when_text_and_markup_follow(suffix):
    assert (
        get_calls(parse_mimo(f"(run:[cmd:ls])\nNext.\n{suffix}"))[0]
        == get_calls(parse_mimo(f"(run:[cmd:ls]){suffix}"))[0]
        == LS_CALL
    )


def test_value_streams_until_first_markup():
    assert (
        parse_prefix(expand_shorthand("(run:[cmd:a <b> c [x: d"), "mimo", TOOLS).calls[0].arguments
        == '{"cmd": "a <b> c '
    )
    assert get_calls(parse_prefix(expand_shorthand("(run:[cmd:ls])"), "mimo", TOOLS)) == TRUNCATED
    assert (
        parse_prefix(expand_shorthand("(run:[cmd:ls])(run:[cmd:pw"), "mimo", TOOLS).calls[1].arguments == '{"cmd": "pw'
    )


@pytest.mark.parametrize(
    ("tags", "calls"),
    [
        (
            "<cmd>a <cmd>b</cmd> c</cmd></invoke>",
            [("run", {"cmd": f"a {MINIMAX_PREFIX}<cmd>b{MINIMAX_PREFIX}</cmd> c"})],
        ),
        (
            "<cmd><b>c</b></cmd><timeout>5</timeout></invoke>",
            [("run", {"cmd": f"{MINIMAX_PREFIX}<b>c{MINIMAX_PREFIX}</b>", "timeout": 5})],
        ),
        ("<cmd>ls</cmd></cmd></invoke>", [LS_CALL]),
        ("<cmd>ls</invoke></tool_call>", [LS_CALL]),
        ("<cmd>ls<timeout>5</timeout></invoke>", make_run_calls(cmd="ls", timeout=5)),
        ('<cmd>ls</cmd><invoke name="jobs"></invoke>', [LS_CALL, ("jobs", {})]),
        ("<cmd>ls<b></cmd></invoke>", INVALID),
        ("<cmd><cmd>ls</cmd></invoke>", INVALID),
        ("<cmd>ls</cmd></invoke> a</cmd></invoke>", INVALID),
        ("<cmd>ls<b> a", INVALID),
    ],
)
def test_markup_in_nested_tags(tags, calls):
    text = f'<tool_call><invoke name="run">{tags}'.replace("<", MINIMAX_PREFIX + "<")
    assert get_calls(parse_and_verify(text, "minimax-m3", TOOLS)) == calls


def test_repeated_tag_parses_as_list_of_objects():
    stops = {"type": "array", "items": {"properties": {"port": {"type": "string"}}}}
    text = '<invoke name="f"><stop><port>Ayr</port></stop><stop><port>Wick</port></stop></invoke>'
    reply = parse_and_verify(text.replace("<", MINIMAX_PREFIX + "<"), "minimax-m3", [make_tool("f", stop=stops)])
    assert get_calls(reply) == [("f", {"stop": [{"port": "Ayr"}, {"port": "Wick"}]})]


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        (
            f"cmd:{GEMMA_QUOTE}a <|tool_call> {GEMMA_QUOTE}b{GEMMA_QUOTE} c{GEMMA_QUOTE},timeout:5}}",
            [("run", {"cmd": f"a <|tool_call> {GEMMA_QUOTE}b{GEMMA_QUOTE} c", "timeout": 5})],
        ),
        (f"cmd:{GEMMA_QUOTE}a <|tool_call> {GEMMA_QUOTE} c{GEMMA_QUOTE}}}", INVALID),
        (f"cmd:{GEMMA_QUOTE}a <|tool_call> b{GEMMA_QUOTE}}} c{GEMMA_QUOTE}}}", INVALID),
        (f"cmd:{GEMMA_QUOTE}a{GEMMA_QUOTE}}}<tool_call|> b{GEMMA_QUOTE}}}", INVALID),
        (f"cmd:{GEMMA_QUOTE}a{GEMMA_QUOTE}}} b", INVALID),
        ("cmd:,}", INVALID),
        (f"cmd:<p>a</p>{GEMMA_QUOTE}}}", [("run", {"cmd": "<p>a</p>"})]),
        (f"cmd:ls,cwd:a{GEMMA_QUOTE}}}", make_run_calls(cmd="ls", cwd="a")),
        ("cmd:" + "x" * 300 + "}", INVALID),
    ],
)
def test_markup_in_gemma_strings(fields, calls):
    assert get_calls(parse_and_verify(f"<|tool_call>call:run{{{fields}<tool_call|>", "gemma4", TOOLS)) == calls


@pytest.mark.parametrize(
    ("value", "calls"),
    [
        ("<![CDATA[a <param name='x'> b]]>", [("run", {"cmd": "a <param name='x'> b"})]),
        ("<![CDATA[a]]><![CDATA[b]]>", INVALID),
        ("<![CDATA[a", INVALID),
        ("<![CDATA[<![CDATA[a]]>", INVALID),
        ("a]]>", INVALID),
    ],
)
def test_markup_in_cdata(value, calls):
    text = f'<function name="run"><param name="cmd">{value}</param></function>'
    assert get_calls(parse_and_verify(text, "minicpm5", TOOLS)) == calls


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("mistral", '[TOOL_CALLS]run[ARGS]{"cmd": "rm -r ${DIR:-\\"tmp"}/cache"}'),
        ("mistral", '[TOOL_CALLS]run[ARGS]{"cmd": "a = {b: \\"c"}; f(\'d\'); {e}", "timeout": 5}'),
        ("mistral", '[TOOL_CALLS]run[ARGS]{"cmd": "ls"}{"cwd": "/srv"}'),
        ("llama3-json", '{"name": "run", "parameters": {"cmd": "echo {\\"a"} "b" c"}}'),
        ("pythonic", '[run(cmd="f(\\"a"), g(x)")]'),
        ("harmony", '<|channel|>commentary to=functions.run<|message|>{"cmd": "echo {\\"a"} > b"}'),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"cmd": "ls"}, "cwd": "/srv"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "cwd": "/srv", "arguments": {"cmd": "ls"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"cmd": "ls"}, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"cmd": "ls", "cmd": "pwd"}}</tool_call>'),
        ("glm", "<tool_call>run<arg_key>cmd</arg_key><arg_value>a</arg_value><arg_key>x</arg_key>b</arg_value>"),
    ],
)
def test_misparsed_arguments_are_invalid(dialect, text):
    reply = parse_and_verify(text, dialect, TOOLS)
    assert (get_calls(reply), reply.content) == (INVALID, "")
    assert reply.notices[-1].message.startswith("run has ")


@pytest.mark.parametrize(
    ("dialect", "header"),
    [
        ("mistral", "[TOOL_CALLS]run[ARGS]"),
        ("kimi-k2", "<|tool_call_begin|>functions.run:0<|tool_call_argument_begin|>"),
    ],
)
def test_truncation_before_validation_marks_call_truncated(dialect, header):
    assert (
        get_calls(parse_and_verify(header + '{"cmd": "rm -r ${DIR:-\\"tmp"}/cac', dialect, TOOLS, end="length"))
        == TRUNCATED
    )


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("mistral", '[TOOL_CALLS]run[ARGS]{"cmd": "ls"}' + "," * 20),
        ("gemma4", f"<|tool_call>call:run{{cmd:{GEMMA_QUOTE}ls{GEMMA_QUOTE}}}\nDone."),
        ("mimo", expand_shorthand("(run:[cmd:ls]" + "</function>" * 20)),
    ],
)
def test_uncontradicted_call_is_confirmed_at_end_of_turn(dialect, text):
    assert get_calls(parse_and_verify(text, dialect, TOOLS)) == [LS_CALL]


def test_call_delimiter_inside_value_is_data():
    value = "a <rfl:parameter name='x'>1</rfl:parameter> <|start|>assistant b"
    text = f' to=run<|message|><rfl:parameter name="cmd">\n{value}\n</rfl:parameter>'
    assert get_calls(parse_and_verify(text, "beam", TOOLS)) == [("run", {"cmd": value})]


@pytest.mark.parametrize(
    ("end_tag", "calls"),
    [("</invoke>", [LS_CALL, ("jobs", {})]), ("</parameter>", [LS_CALL, ("jobs", {})]), ("", INVALID)],
)
def test_call_missing_one_end_tag_ends_at_next_call(end_tag, calls):
    text = f'<invoke name="run">\n<parameter name="cmd">ls{end_tag}\n<invoke name="jobs">\n</invoke>\n'
    assert get_calls(parse_and_verify(f"<minimax:tool_call>\n{text}</minimax:tool_call>", "minimax-m2", TOOLS)) == calls


@pytest.mark.parametrize("header", ["final?<|message|>", "comment<|end|><|start|>assistant<|channel|>final<|message|>"])
def test_stray_characters_in_header_are_drift(header):
    reply = parse_and_verify(f"<|channel|>{header}So.", "harmony")
    assert (reply.content, get_notice_kinds(reply)) == ("So.", ["drift"])


def test_valid_call_after_invalid_call_in_list():
    reply = parse_and_verify('[run(cmd=[f(1), g(2)]), run(cmd="ls")]', "pythonic", TOOLS)
    assert get_calls(reply) == [*INVALID, LS_CALL]


CALL = '<tool_call>{"name": "jobs", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("before", "after", "is_accepted"),
    [
        ("```\n", "\n```\nShall I?", False),
        ("```\n", f"\n{CALL}\n```\nShall I?", False),
        ("See:\n~~~xml\n```\n", "\n~~~\nShall I?", False),
        ("See:\n````\n```\n", "\n```\n````", False),
        ("See: ```xml\n\n", "\n```\nShall I?", False),
        ("See ``a ` ", "`` there.", False),
        ("See `a\n", "` there.", False),
        ("See:\n```\n" + "word " * 100, "\n```\nShall I?", False),
        ("See:\n```\n", "\n```\n", True),
        ("See:\n```\nls\n```\n", " Done.", True),
        ("See `ls` and ~5 ~~~ more.", " Done.", True),
        ("See ``a ` b`` and `c\nd`.", " Done.", True),
        ("The ` key.\n\n", " Done.", True),
        ("Use ``` to fence.\n\n", " Done.", True),
    ],
)
def test_call_in_code_is_accepted_only_at_end_of_reply(before, after, is_accepted):
    reply = parse_and_verify(before + CALL + after, "hermes", TOOLS)
    assert (get_calls(reply), set(get_notice_kinds(reply))) == (
        ([("jobs", {})], set()) if is_accepted else ([], {"quoted_call"})
    )


def test_call_after_code_example_is_accepted():
    example = f"See:\n```\n{CALL}\n```"
    reply = parse_and_verify(f"{example}\n{CALL}", "hermes", TOOLS)
    assert (reply.content, get_calls(reply)) == (example, [("jobs", {})])


@pytest.mark.parametrize(
    ("dialect", "start_tag", "reasoning", "end_tag"),
    [
        ("hermes", "<think>", f"Try {CALL} or `</think>` so.", "</think>"),
        ("hermes", "<think>", "It ends in `x`", "</think>"),
        ("harmony", "<|channel|>analysis<|message|>", "Is `<|end|>` so?", "<|end|>"),
    ],
)
def test_reasoning_end_tag_in_code_span_is_text(dialect, start_tag, reasoning, end_tag):
    reply = parse_and_verify(f"{start_tag}{reasoning}{end_tag}`So`.", dialect, TOOLS)
    assert (reply.reasoning, reply.content) == (reasoning, "`So`.")


def test_echoed_call_is_dropped_but_repeated_call_is_kept():
    assert get_calls(parse_mimo("(jobs:)(jobs:)")) == [("jobs", {})] * 2
    reply = parse_mimo("(jobs:)<function=jobs>)")
    assert (get_calls(reply), reply.content, get_notice_kinds(reply)) == ([("jobs", {})], "", ["echoed_call"])


@pytest.mark.parametrize(
    ("suffix", "end", "is_complete"),
    [
        ("", "stop", True),
        ("<param", "stop", False),
        ("<", "stop", False),
        ("[timeout:5][timeout:5])", "stop", True),
        ("[timeout:5][timeout:6])", "stop", False),
        (")<tool_call><function=jo", "length", True),
    ],
)
def test_markup_in_earlier_value_does_not_change_call_status(suffix, end, is_complete):
    plain, quoting = (parse_mimo(f"(run:[cmd:{value}]{suffix}", end=end) for value in ("a", "a [x:1] b"))
    assert [call.status for call in quoting.calls] == [call.status for call in plain.calls]
    assert (quoting.calls[0].status == "complete") == is_complete


@pytest.mark.parametrize("dialect_name", ["hy3", "k2-horizon", "step3"])
def test_wrapper_end_tag_that_resembles_call_end_tag_closes_the_wrapper(dialect_name):
    [dialect] = [dialect for dialect in tailrace.all_dialects() if dialect.name == dialect_name]
    arguments = {"cmd": f"grep '{get_canonical_marker(dialect.calls[0].body.closer).strip()}' log"}
    text = write_reply(dialect, calls=[tailrace.Call("run", json.dumps(arguments))]) + "\nDone."
    assert get_calls(parse_and_verify(text, dialect, TOOLS)) == [("run", arguments)]


def test_gemma_call_after_buffered_call_is_complete_despite_later_truncation():
    text = "<|tool_call>call:jobs{}<tool_call|>\nOne.\n" * 2
    assert get_calls(parse_and_verify(text, "gemma4", TOOLS, end="length")) == [("jobs", {})] * 2


@pytest.mark.parametrize("first_value", ["a", 'a <rfl:parameter name="x">1</rfl:parameter> b'])
def test_value_end_tag_before_text_does_not_end_call_that_has_no_end_tag(first_value):
    [dialect] = [dialect for dialect in tailrace.all_dialects() if dialect.name == "beam"]
    calls = [tailrace.Call("run", json.dumps({"cmd": value})) for value in (first_value, "ls")]
    reply = parse_and_verify(write_reply(dialect, calls=calls) + "\nDone.", dialect, TOOLS)
    assert reply.calls[-1].status == "invalid"
