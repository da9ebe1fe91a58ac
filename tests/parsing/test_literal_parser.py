"""Arguments in JSON, Python and Gemma's notation."""

import pytest

from tests.parser_helpers import get_calls, get_notice_kinds, make_tool, parse_and_verify

GEMMA_QUOTE = '<|"|>'


def parse_mistral(arguments, **options):
    return parse_and_verify(f"[TOOL_CALLS]tide[ARGS]{arguments}", "mistral", **options)


def parse_hermes(fields, **options):
    return parse_and_verify(f"<tool_call>{fields}", "hermes", **options)


def test_json_formatting_is_preserved():
    text = '{ "b": 1.50E+3,\n "a": ["\\u00e9\\/", -0 ], "k\\u00e9y": {} }'
    reply = parse_mistral(text)
    assert (reply.calls[0].arguments, reply.notices) == (text, [])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"a": "\\x41\\\'"}', {"a": "\\x41\\'"}),
        ("{'a': 'it\\'s', 'b\\'': (1, None,)}", {"a": "it's", "b'": [1, None]}),
        ('{"a": +1., "b": .5}', {"a": 1.0, "b": 0.5}),
        ("null", {}),
        ('""', {}),
        ('"{\\"a\\": 1}"', {"a": 1}),
    ],
)
def test_repairs_are_reported(text, value):
    reply = parse_mistral(text)
    assert (get_calls(reply), get_notice_kinds(reply)) == ([("tide", value)], ["repair"])


@pytest.mark.parametrize(
    "text",
    [
        '{"port": "Wick", "days": 3',
        '{"port": "Wick", "days":',
        '{"port": "Wick", "da',
        '{"port": "Wick", "all": [1, 2]   "days": 3}',
        '{"port": "Wick", "all": ["a"',
        '{"port": NaN}',
        '{"port": ("Wick")}',
        '{"port": 007}',
        '{"days": true',
        "{port: 1}",
        "[1]",
        '"Wick"',
        '"{\\"a\\": 1} and more"',
        '{"port": ' + "1" * 300 + "}",
        '{"' + "k" * 257 + '": 1}',
        '{"port": ' + "[" * 256 + "]" * 256 + "}",
    ],
)
def test_malformed_or_unclosed_body_is_invalid(text):
    reply = parse_mistral(text)
    assert (get_calls(reply), reply.content, reply.finish_reason) == ([("tide", "invalid")], "", "tool_calls")


@pytest.mark.parametrize("text", ['{"port": "Wick"', '{"port": "Wick", ', '{"port": "Wick", "all": true'])
def test_end_of_turn_completes_call_without_open_value(text):
    assert parse_mistral(text).calls[0].status == "complete"
    assert parse_mistral(text, end="abort").calls[0].status == "cut"


def test_nesting_up_to_max_depth_is_accepted():
    assert parse_mistral('{"port": ' + "[" * 255 + "]" * 255 + "}").calls[0].status == "complete"


def test_invalid_call_without_end_tag_ends_at_next_start_tag():
    reply = parse_mistral('{"port": oops}[TOOL_CALLS]jobs[ARGS]{}')
    assert get_calls(reply) == [("tide", "invalid"), ("jobs", {})]
    assert [(notice.kind, notice.raw) for notice in reply.notices] == [("dropped", "oops}"), ("invalid_call", "")]


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        (r"'\x41\101\a\U0001F30A\N{DEGREE SIGN}\d\/'", "AA\a🌊°\\d\\/"),
        (r"'\N{no such name}\U001FFFFF\U0000D800'", "\\N{no such name}\\U001FFFFF\ud800"),
        ("'one \\\ntwo'", "one two"),
        ('"""say "hi"\n\'now\'"""', "say \"hi\"\n'now'"),
        ("''", ""),
        (r'''r"\d+\"'x"''', """\\d+\\"'x"""),
        ("((), (1,))", [[], [1]]),
        ("{1: (2, 3), 'k': False}", {"1": [2, 3], "k": False}),
    ],
)
def test_python_literals_convert_to_json(literal, value):
    reply = parse_and_verify(f"[tide(port={literal})]", "pythonic")
    assert (get_calls(reply), reply.notices) == ([("tide", {"port": value})], [])


@pytest.mark.parametrize(
    ("fields", "value"),
    [
        (f"{GEMMA_QUOTE}port{GEMMA_QUOTE}:New Quay, 'days':3", {"port": "New Quay", "days": 3}),
        (f"days:3 port:{GEMMA_QUOTE}Wick{GEMMA_QUOTE}", {"days": 3, "port": "Wick"}),
        (f"port:42,days:{GEMMA_QUOTE}3{GEMMA_QUOTE}", {"port": "42", "days": "3"}),
        (f"all:[{GEMMA_QUOTE}a{GEMMA_QUOTE}{GEMMA_QUOTE}b{GEMMA_QUOTE}]", {"all": ["a", "b"]}),
    ],
)
def test_gemma_tolerates_malformed_arguments(fields, value):
    assert get_calls(parse_and_verify(f"<|tool_call>call:tide{{{fields}}}<tool_call|>", "gemma4")) == [("tide", value)]


def test_functiongemma_coerces_quoted_number():
    text = "<start_function_call>call:tide{port:<escape>7<escape>,days:<escape>3"
    assert get_calls(parse_and_verify(text + "<escape>}", "functiongemma")) == [("tide", {"port": "7", "days": 3})]
    assert parse_and_verify(text, "functiongemma", end="length").notices[0].raw == "3"


@pytest.mark.parametrize(
    ("fields", "notices"),
    [
        ('{"arguments": {"port": "Wick"}, "name": "tide"}', ["repair"]),
        ('{"name": "t\\u0069de", "id": 7, "arguments": {"port": "Wick"}}', []),
        ('{{"name": "tide", "arguments": {"port": "Wick"}}}', ["drift", "drift"]),
        ('{"name": "tide", "arguments": {"port": "Wick"}]}', ["drift"]),
        ('[{"name": "tide", "arguments": {"port": "Wick"}}]', []),
        ('{"why": "asked", "name": "tide", "arguments": {"port": "Wick"}}', ["dropped"]),
        ('{"name": "tide", "arguments": {"port": "Wick"}, "why": 3}', ["dropped"]),
        ('{"name": "tide", "arguments": {"port": "Wick"}, "id": "a', ["dropped"]),
        ('{"name": "tide", "arguments": {"port": "Wick"}, "i', ["dropped"]),
        ('{"name": "tide", "arguments": {"arguments": {"port": "Wick"}}}', ["drift"]),
        ('{"name": "tide", "arguments": {"input": "{\\"port\\": \\"Wick\\"}"}}', ["drift"]),
    ],
)
def test_envelope_variants_parse_with_expected_notices(fields, notices):
    reply = parse_hermes(fields)
    assert (get_calls(reply), reply.content, get_notice_kinds(reply)) == ([("tide", {"port": "Wick"})], "", notices)


def test_wrapped_arguments_are_unwrapped_in_whole_mode():
    reply = parse_hermes('{"name": "tide", "arguments": {"input": {"port": "Wick"}}}', calls="whole")
    assert get_calls(reply) == [("tide", {"port": "Wick"})]


def test_ambiguous_wrapper_key_is_preserved():
    text = '{"name": "tide", "arguments": {"input": {"a": 1}%s}}'
    assert get_calls(parse_hermes(text % ', "b": 2')) == [("tide", {"input": {"a": 1}, "b": 2})]
    assert get_calls(parse_hermes(text % "", tools=[{"name": "tide"}])) == [("tide", {"input": {"a": 1}})]
    assert get_calls(parse_hermes(text % "", tools=[make_tool("tide", input="object")])) == [
        ("tide", {"input": {"a": 1}})
    ]


@pytest.mark.parametrize(
    "fields",
    [
        '{"name": 7, "arguments": {}}',
        '{"arguments": {"port": oops}, "name": "tide"}',
        '{"arguments": {"port": "Wick"}}',
        '{"why": "' + "x" * 300 + '", "name": "tide", "arguments": {}}',
        '{"name": "' + "x" * 300 + '", "arguments": {}}',
        " " * 300 + '{"name": "tide", "arguments": {}}',
    ],
)
def test_malformed_or_oversized_header_is_content(fields):
    reply = parse_hermes(fields, unknown_tools="call")
    assert (reply.content, reply.calls) == (f"<tool_call>{fields}", [])


def test_long_arguments_may_precede_name():
    assert get_calls(parse_hermes('{"arguments": {"port": "%s"}, "name": "tide"}' % ("x" * 999)))[0][0] == "tide"


def test_truncated_unknown_field_is_reported():
    reply = parse_hermes('{"name": "tide", "input_data": {"port": "Wi', end="length")
    assert (get_calls(reply), reply.notices[0].raw) == ([("tide", "cut")], '"input_data": {"port": "Wi')


def test_keyed_envelope_accepts_tool_named_name():
    reply = parse_and_verify('<|tools_prefix|>[{"name": {"a": 1}}]<|tools_suffix|>', "apertus", [make_tool("name")])
    assert get_calls(reply) == [("name", {"a": 1})]


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("port:see http://example.com", {"port": "see http://example.com"}),
        ("port:at 10:30", {"port": "at 10:30"}),
        ("port:New York days:3", {"port": "New York", "days": 3}),
        ("port:[a b:c]", {"port": ["a b:c"]}),
    ],
)
def test_unquoted_string_ends_only_at_expected_key(body, arguments):
    assert get_calls(parse_and_verify(f"<|tool_call>call:tide{{{body}}}<tool_call|>", "gemma4")) == [
        ("tide", arguments)
    ]


def test_header_without_envelope_is_content():
    assert parse_and_verify("<|content_invoke_tool_json|>tide", "inkling").content == "<|content_invoke_tool_json|>tide"
