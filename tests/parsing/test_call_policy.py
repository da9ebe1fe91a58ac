"""Which calls are accepted, deferred or left as text."""

import pytest

import tailrace
from tailrace.dialects.writer import write_calls
from tests.parser_helpers import get_calls, get_notice_kinds, make_tool, parse_and_verify, parse_prefix

TIDE_JSON, UNKNOWN_TOOL_JSON = '{"name": "tide", "arguments": {"port": "Wick"}}', '{"name": "ebb", "arguments": {}}'
CALL, EXPECTED_CALL = f"<tool_call>{TIDE_JSON}</tool_call>", ("tide", {"port": "Wick"})


@pytest.mark.parametrize("text", [TIDE_JSON, f"[{TIDE_JSON}]", f"```json\n{TIDE_JSON}\n```"])
def test_unmarked_call_is_tentative_when_dialect_has_marker(text):
    reply = parse_and_verify(text + "\n", "hermes")
    assert (get_calls(reply), reply.content, get_notice_kinds(reply)) == ([EXPECTED_CALL], "", ["drift"])
    for suffix, end in ((" is an example.", "stop"), ("", "length"), ("<think>Hm</think>", "stop")):
        reply = parse_and_verify(text + suffix, "hermes", end=end)
        assert (reply.calls, reply.content) == ([], text + suffix)


def test_json_content_is_not_buffered():
    assert parse_prefix('{"name": "Morag", "trade": "mill', "hermes").content == '{"name": "Morag", "trade": "mill'


def test_unknown_tool_call_requires_marker():
    assert parse_and_verify(UNKNOWN_TOOL_JSON, "llama3-json", unknown_tools="call").content == UNKNOWN_TOOL_JSON
    assert get_calls(parse_and_verify("<|python_tag|>" + UNKNOWN_TOOL_JSON, "llama3-json", unknown_tools="call")) == [
        ("ebb", {})
    ]


def test_rejected_call_keeps_start_tag_and_emits_notice():
    reply = parse_and_verify('[TOOL_CALLS]ebb[ARGS]{}[TOOL_CALLS]tide[ARGS]{"port": "Wick"}', "mistral")
    assert (reply.content, get_calls(reply), get_notice_kinds(reply)) == (
        "[TOOL_CALLS]ebb[ARGS]{}",
        [EXPECTED_CALL],
        ["unknown_tool"],
    )


def test_tentative_calls_respect_parallel_tool_calls():
    reply = parse_and_verify(f"<think>Both.{CALL}\n{CALL}</think>", "hermes", parallel_tool_calls=False)
    assert (reply.reasoning, get_calls(reply), get_notice_kinds(reply)) == ("Both.", [EXPECTED_CALL], ["extra_call"])


def test_rejected_call_after_tentative_call_is_text():
    reasoning = f"[TOOL_CALLS][{TIDE_JSON}, {UNKNOWN_TOOL_JSON}]"
    reply = parse_and_verify(f"[THINK]{reasoning}", "mistral")
    assert (reply.reasoning, reply.calls) == (reasoning, [])


def test_invalid_call_in_reasoning_does_not_reject_later_call():
    reply = parse_and_verify(
        f'<think><tool_call>{{"name": "tide", "arguments": ...}}</tool_call></think>{CALL}Done.', "hermes"
    )
    assert (get_calls(reply), reply.content) == ([EXPECTED_CALL], "Done.")


def test_whole_mode_buffers_call_and_reports_truncation():
    prefix = CALL[: CALL.index("ck")]
    assert parse_prefix(prefix, "hermes", calls="whole").calls == []
    reply = parse_and_verify(prefix, "hermes", calls="whole", end="abort")
    assert ([(item.kind, item.raw) for item in reply.notices], reply.finish_reason) == (
        [("cut_call", prefix)],
        "length",
    )


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", f"<tool_call\n{TIDE_JSON}</tool_call>"),
        ("hermes", f"<tool_call>\n<tool_call>{TIDE_JSON}</tool_call></tool_call>"),
        ("hermes", "<tool_call>tide<arg_key>port</arg_key><arg_value>Wick</arg_value></tool_call>"),
        ("qwen3-coder", "<tool_call>\n<function=tide\n<parameter=port\nWick\n</parameter>\n</tool_call>"),
        ("glm", "<tool_call>functions.tide<arg_key>port<arg_value>Wick</arg_value></tool_call>"),
        ("minimax-m2", "<tool_call><invoke name=tide><parameter name='port'>Wick</parameter></invoke></tool_call>"),
        ("hermes", f"<tool_call>\n```json\n{TIDE_JSON}\n```\n</tool_call>"),
        ("qwen3-coder", '<tool_call><function="tide"><parameter=port>Wick</parameter></function></tool_call>'),
        ("qwen3-coder", "<tool_call><function=tide><parameter=port>Wick</parameter></tool_call>"),
        ("qwen3-coder", "<tool_call><function=tide><parameter=port>Wick</function>\n</tool_call>"),
        ("glm", "<tool_call>tide<arg_key>port</arg_key><arg_value><arg_value>Wick</arg_value></tool_call>"),
        ("mistral", '[TOOL_CALLS]tide[ARGS][ARGS]{"port": "Wick"}'),
        (
            "kimi-k2",
            '<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0 {"port": "Wick"}<|tool_call_end|>',
        ),
        ("muse", ' to=tide<|message|>{"port": "Wick"}'),
        ("gemma4", '<|tool_call>:tide{port:"Wick"}<tool_call|>'),
        ("deepseek-v3.1", '<|tool_call_begin|>tide<|tool_sep|>{"port": "Wick"}<|tool_call_end|>'),
    ],
)
def test_drift_parses_as_call_with_notice(dialect, text):
    reply = parse_and_verify(text, dialect)
    assert (get_calls(reply), reply.content) == ([EXPECTED_CALL], "")
    assert "drift" in get_notice_kinds(reply)


@pytest.mark.parametrize(
    ("dialect", "text", "content"),
    [
        ("hunyuan", "<answer>\nYes.\n</answer>", "Yes."),
        ("hunyuan", "End it with </answer>.", "End it with </answer>."),
        ("functionary-v3.2", "all\nTry:\n>>> print(1)\n1", "Try:\n>>> print(1)\n1"),
        ("hunyuan", "<answer>Write <answer>1</answer> there.</answer>", "Write <answer>1</answer> there."),
        ("functionary", "Use <function=jobs> to list them.", "Use <function=jobs> to list them."),
        ("harmony", "No header at all.", "No header at all."),
        ("harmony", "<|channel|>analysis<|message|>Hm<|channel|>final<|message|>Yes.", "Yes."),
        (
            "muse",
            ' to=user<|message|>Use <atem:invoke name="jobs"></atem:invoke>',
            'Use <atem:invoke name="jobs"></atem:invoke>',
        ),
    ],
)
def test_answer_wrappers_and_headers_yield_content(dialect, text, content):
    reply = parse_and_verify(text, dialect)
    assert (reply.content, reply.calls) == (content, [])


@pytest.mark.parametrize("choice", ["none", {"name": "jobs"}])
def test_restricted_tool_choice_rejects_other_calls(choice):
    assert parse_and_verify(CALL, "hermes", unknown_tools="call", tool_choice=choice).content == CALL


def test_namespaced_name_does_not_resolve_to_different_tool():
    built_in = '<|channel|>analysis to=browser.tide<|message|>{"port": "Wick"}'
    assert parse_and_verify(built_in, "harmony").content == built_in
    text = CALL.replace("tide", "sea.tide")
    assert (
        parse_and_verify(
            text, "hermes", [make_tool("tide"), make_tool("sea.tide")], tool_choice={"name": "tide"}
        ).content
        == text
    )


def test_call_quoted_in_invalid_message_is_not_emitted():
    reply = parse_and_verify('tide\n{"port": "a "b" >>>jobs\n{} more"}', "functionary-v3.2")
    assert get_calls(reply) == [("tide", "invalid")]


def test_invalid_unmarked_json_is_content():
    text = '{"name": "ebb", "parameters": oops} and more'
    assert parse_prefix(text, "llama3-json").content == text


def test_name_over_length_limit_is_not_truncated():
    assert parse_and_verify(f" to=functions.{'x' * 300}<|message|>{{}}", "harmony", unknown_tools="call").calls == []


@pytest.mark.parametrize(
    ("dialect", "text", "content"),
    [
        ("harmony", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant", ""),
        ("harmony", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|chan", "<|chan"),
        ("xlam", f"```json\n[{TIDE_JSON}]\n``", f"```json\n[{TIDE_JSON}]\n``"),
    ],
)
def test_truncation_between_markers_gives_expected_content(dialect, text, content):
    assert parse_and_verify(text, dialect, end="length").content == content


@pytest.mark.parametrize("unknown_tools", ["content", "call"])
@pytest.mark.parametrize(
    ("dialect", "content"),
    [
        ("hermes", "Use <tool_call> with {name} so."),
        ("hermes", "Use <tool_call> and </tool_call> tags."),
        ("qwen3-coder", "Write <tool_call>...</tool_call> for one."),
        ("glm", "Use <tool_call> with {name} so."),
        ("gemma4", "I use the <|tool_call> token (as usual)."),
        ("lfm2", "The <|tool_call_start|> token (as usual)."),
        ("mistral", "After [TOOL_CALLS] comes {name}."),
    ],
)
def test_word_after_literal_marker_is_content(dialect, content, unknown_tools):
    call = write_calls(tailrace.get_dialect(dialect), [tailrace.Call("tide", '{"port": "Wick"}')])
    reply = parse_and_verify(f"{content}\n{call}", dialect, unknown_tools=unknown_tools)
    assert (reply.content, get_calls(reply), reply.notices) == (content, [EXPECTED_CALL], [])


@pytest.mark.parametrize(
    "dialect", [item for item in tailrace.all_dialects() if not item.message_start], ids=lambda item: item.name
)
@pytest.mark.parametrize("content", ["```py\nx\n```", 'Result: {"t": 3}'])
def test_text_after_call_is_preserved(dialect, content):
    call = write_calls(dialect, [tailrace.Call("tide", '{"port": "Wick"}')])
    reply = parse_and_verify(f"{call}\n{content}", dialect, unknown_tools="call")
    assert (reply.content, get_calls(reply)) == (content, [EXPECTED_CALL])


ARGUMENTS_JSON = '{"port": "Wick"}'


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("hermes", f"<tool_call>\n{TIDE_JSON} ]\n</tool_call>"),
        ("mistral", f"[TOOL_CALLS]tide[CALL_ID]aB3dE6gH0{ARGUMENTS_JSON}"),
        ("harmony", f"<|channel|>commentary to=function.tide<|message|>{ARGUMENTS_JSON}"),
        ("harmony", f"<|channel|>commentary to=functions.tide <|constrain|>json{ARGUMENTS_JSON}"),
        (
            "kimi-k2",
            f"<|tool_calls_section_begin|>functions.tide:0<|tool_call_argument_begin|>{ARGUMENTS_JSON}<|tool_call_end|>",
        ),
        (
            "deepseek-v3.1",
            f"<｜tool▁calls▁begin｜>tide<｜tool▁sep｜>{ARGUMENTS_JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        ("hy3", "<tool_call>\n<function=tide>\n<parameter=port>\nWick\n</parameter>\n</function>\n</tool_call>"),
        (
            "step3",
            '<｜tool_calls_begin｜><steptml:invoke name="tide">'
            '<steptml:parameter name="port">Wick</steptml:parameter></steptml:invoke>',
        ),
        (
            "muse",
            ' to=tide<|message|><atem:invoke name="tide">'
            '<atem:parameter name="port">Wick</atem:parameter></atem:invoke>',
        ),
    ],
)
def test_unambiguous_malformed_tag_parses_with_drift_notice(dialect, text):
    reply = parse_and_verify(text, dialect)
    assert (reply.content, get_calls(reply), set(get_notice_kinds(reply))) == ("", [EXPECTED_CALL], {"drift"})


def test_arguments_key_without_value_is_invalid():
    assert get_calls(parse_and_verify('<tool_call>{"name": "jobs", "arguments":\n</tool_call>', "hermes")) == [
        ("jobs", "invalid")
    ]
