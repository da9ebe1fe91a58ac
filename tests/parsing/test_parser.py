"""The public parser API: its results, and the arguments that it rejects."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tailrace
from tailrace import Call, CallArguments, CallEnd, CallStart, Finish, Parser, Reasoning, Reply, Text
from tailrace.parsing.parser import is_in_content
from tailrace.parsing.tools import convert_to_chat_tools
from tests.parser_helpers import TOOLS, get_calls, parse_and_verify

CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Wick"}}</tool_call>'


def test_events_are_ordered_and_merged_within_chunk():
    parser = Parser("hermes", TOOLS)
    assert parser.feed(f"<think>Why</think>So.{CALL}Done.") == [
        Reasoning("Why"),
        Text("So."),
        CallStart(0, "tide"),
        CallArguments(0, '{"port": "Wick"}'),
        CallEnd(0, "complete"),
        Text("Done."),
    ]
    assert parser.finish("stop") == [Finish("tool_calls")]


def test_reply_parts_preserve_order():
    parts = parse_and_verify(f"<think>Why</think>So.{CALL}Done.", "hermes").parts
    assert parts == [Reasoning("Why"), Text("So."), Call("tide", '{"port": "Wick"}'), Text("Done.")]


def test_trailing_whitespace_is_buffered_until_next_event():
    parser = Parser("hermes", TOOLS)
    assert parser.feed("abc\n") == [Text("abc")]
    assert parser.feed("") == []
    assert parser.finish() == [Text("\n"), Finish("stop")]


def test_in_reasoning_tracks_open_span():
    parser = Parser("hermes")
    assert [(parser.feed(text), parser.in_reasoning)[1] for text in ("<thi", "nk>Hm", "</think>")] == [
        False,
        True,
        False,
    ]


def test_opening_brace_is_emitted_with_call_start():
    assert Parser("hermes", TOOLS).feed('<tool_call>{"name": "tide"') == [CallStart(0, "tide"), CallArguments(0, "{")]


def test_call_without_end_event_is_truncated():
    reply = Reply.from_events([CallStart(0, "tide"), CallArguments(0, "{")])
    assert (reply.calls, reply.finish_reason) == ([Call("tide", "{", "cut")], None)


@pytest.mark.parametrize("method", ["feed", "finish"])
def test_finished_parser_raises_runtime_error(method):
    parser = Parser("hermes")
    parser.feed("Some text")
    parser.finish()
    with pytest.raises(RuntimeError, match=rf"{method}\(\) was called after finish"):
        getattr(parser, method)("stop")


def test_feed_rejects_bytes():
    with pytest.raises(TypeError, match="bytes"):
        Parser("hermes").feed(b"text")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dialect": "hermez"}, "Unknown dialect 'hermez'. Did you mean 'hermes'"),
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": ["tide"]}, r"tools\[0\] must be an object"),
        ({"tools": [TOOLS[0], {"type": "function", "function": {}}]}, r"tools\[1\] has no function name"),
        ({"tools": [{"name": "tide", "parameters": "port"}]}, r"parameters of tools\[0\] \(tide\)"),
        ({"tool_choice": "tide"}, "tool_choice must be"),
        ({"tool_choice": {"type": "function", "function": {"name": "ebb"}}}, "'ebb', which is not among"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice must be"),
        ({"tool_choice": {"type": "function"}}, "tool_choice must be"),
        ({"unknown_tools": "drop"}, "unknown_tools must be one of"),
        ({"calls": "held"}, "calls must be one of"),
        ({"end": "eos"}, "end must be one of"),
    ],
)
def test_invalid_argument_is_named_in_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        tailrace.parse("text", **{"dialect": "hermes", "tools": TOOLS, **arguments})


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_tools_accept_every_api_format(key):
    tools = [{"name": "tide", key: {"properties": {"port": {"type": "string"}}}}]
    reply = parse_and_verify("<tool_call>tide<arg_key>port</arg_key><arg_value>7</arg_value></tool_call>", "glm", tools)
    assert get_calls(reply) == [("tide", {"port": "7"})]
    assert convert_to_chat_tools(tools) == [
        {"type": "function", "function": {"name": "tide", "parameters": tools[0][key]}}
    ]


@pytest.mark.parametrize(
    ("choice", "is_offered"),
    [
        ("required", True),
        (None, True),
        ({"type": "any"}, True),
        ({"type": "none"}, False),
        ({"type": "tool", "name": "tide"}, True),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:2]}}, True),
        ({"type": "allowed_tools", "tools": [{"type": "function", "name": "jobs"}]}, False),
    ],
)
def test_tool_choice_restricts_tool_set(choice, is_offered):
    assert bool(parse_and_verify(CALL, "hermes", tool_choice=choice).calls) is is_offered


def test_importing_loads_only_the_standard_library():
    names = ", ".join(name for name in tailrace.__all__ if name != "Renderer")
    code = f"import sys; old = set(sys.modules); from tailrace import {names}; print(*set(sys.modules) - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded if not name.endswith("__mypyc")} - sys.stdlib_module_names == {
        "tailrace"
    }


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_parser_cannot_be_copied_or_pickled(duplicate):
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(Parser("hermes"))


@pytest.mark.parametrize(("dialect", "is_open"), [("hermes", True), ("harmony", True), ("llama3-json", False)])
def test_in_reasoning_option_applies_before_first_chunk(dialect, is_open):
    assert Parser(dialect, in_reasoning=True).in_reasoning is is_open


def test_header_may_follow_reasoning_opened_by_prompt():
    reply = parse_and_verify("Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.", "harmony", in_reasoning=True)
    assert (reply.reasoning, reply.content) == ("Hm.", "So.")


@pytest.mark.parametrize(("text", "is_content"), [("So", True), ("<think>Hm", False), (CALL[:30], False), (CALL, True)])
def test_is_in_content_excludes_reasoning_and_calls(text, is_content):
    parser = Parser("hermes", TOOLS, calls="whole")
    parser.feed(text)
    assert is_in_content(parser) is is_content


def test_parsers_run_concurrently_in_threads():
    with ThreadPoolExecutor(8) as pool:
        replies = list(
            pool.map(lambda port: parse_and_verify(CALL.replace("Wick", port), "hermes"), map(str, range(64)))
        )
    assert [get_calls(reply) for reply in replies] == [[("tide", {"port": str(port)})] for port in range(64)]


def test_tools_accept_builtin_custom_and_sdk_objects():
    from anthropic import beta_tool
    from openai.types.chat import ChatCompletionFunctionTool
    from openai.types.responses import FunctionTool, WebSearchTool

    @beta_tool
    def moor(berth: str) -> str:
        """Tie up."""

    tools = [
        moor,
        WebSearchTool(type="web_search"),
        ChatCompletionFunctionTool(**TOOLS[0]),
        FunctionTool(type="function", name="jobs"),
        {"type": "custom", "custom": {"name": "patch"}},
        {"type": "namespace", "name": "sea", "tools": [{"type": "custom", "name": "chart"}]},
    ]
    arguments = {"tide": "port", "jobs": "all", "patch": "input", "chart": "input", "moor": "berth"}
    text = "".join(
        f"<tool_call>{n}<arg_key>{k}</arg_key><arg_value>7</arg_value></tool_call>" for n, k in arguments.items()
    )
    assert [call_arguments for _, call_arguments in get_calls(parse_and_verify(text, "glm", tools))] == [
        {"port": "7"},
        {"all": 7},
        *[{"input": "7"}] * 2,
        {"berth": "7"},
    ]


@pytest.mark.parametrize(
    ("names", "expected_name"), [(["Tide"], "Tide"), (["Tide", "TIDE"], None), (["tide", "Tide"], "tide")]
)
def test_tool_name_is_case_insensitive_when_unambiguous(names, expected_name):
    calls = parse_and_verify(CALL, "hermes", [{"name": name} for name in names]).calls
    assert [call.name for call in calls] == [expected_name] * bool(expected_name)


@pytest.mark.parametrize(
    ("dialect", "text", "call_id"),
    [
        ("mistral", "[TOOL_CALLS]jobs[CALL_ID]aB3dE6gH0[ARGS]{}", "aB3dE6gH0"),
        ("mistral", '[TOOL_CALLS][{"name": "jobs", "arguments": {}, "id": "aB3dE6gH0"}]', "aB3dE6gH0"),
        ("kimi-k2", "<|tool_call_begin|>functions.jobs:4<|tool_call_argument_begin|>{}", "functions.jobs:4"),
        ("cohere", '<|START_ACTION|>[{"tool_call_id": 7, "type": "function", "tool_name": "jobs"}]', "7"),
        ("harmony", "<|channel|>analysis to=functions.jobs<|message|>{}", None),
        ("hermes", CALL, None),
    ],
)
def test_call_id_is_taken_from_model_output(dialect, text, call_id):
    assert [call.id for call in parse_and_verify(text, dialect).calls] == [call_id]
