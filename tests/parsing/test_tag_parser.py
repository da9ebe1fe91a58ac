"""Raw values: where they end, and what type they have."""

import pytest

from tests.parser_helpers import get_calls, get_notice_kinds, make_tool, parse_and_verify, parse_prefix

MINIMAX_PREFIX = "]<]minimax[>["


def build_glm_prefix(key="x"):
    return f"<tool_call>f<arg_key>{key}</arg_key><arg_value>"


def parse_typed_value(text, schema):
    [(_, arguments)] = get_calls(
        parse_and_verify(f"{build_glm_prefix()}{text}</arg_value></tool_call>", "glm", [make_tool("f", x=schema)])
    )
    return arguments["x"]


def parse_qwen(parameters, **options):
    return parse_and_verify(f"<tool_call>\n<function=save>\n{parameters}", "qwen3-coder", **options)


def parse_nested(tags, schema, **options):
    text = f'<tool_call><invoke name="f">{tags}'.replace("<", MINIMAX_PREFIX + "<")
    return parse_and_verify(text, "minimax-m3", [make_tool("f", x=schema)], **options)


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        (" 3.00\n", "integer", 3),
        ("3.5", "integer", "3.5"),
        (" many ", "integer", " many "),
        ("1_0", "integer", "1_0"),
        ("null", "integer", "null"),
        ("None", {"type": "integer", "nullable": True}, None),
        ("7", ["string", "integer"], 7),
        ("007", ["string", "integer"], "007"),
        ('"7"', ["string", "integer"], '"7"'),
        ("[1] and more", ["string", "array"], "[1] and more"),
        ("7", {"enum": ["7", 8]}, "7"),
        ("7", {"const": "7"}, "7"),
        ("7", {"allOf": [{"type": "string"}, {"minLength": 1}]}, "7"),
        ("7", {"anyOf": [{"type": "string"}, {}]}, 7),
        ("[7]", {"items": {}}, [7]),
        ('"7"', {}, "7"),
        ("True", {}, True),
        ("7", {"$ref": "#/properties/x"}, 7),
        ("7", {"$ref": "#/properties/x/$defs/a~1b/0", "$defs": {"a/b": [{"type": "string"}]}}, "7"),
        ("7", {"$ref": "https://example.com/other.json"}, 7),
        ("7", {"type": 5, "enum": "no", "anyOf": [None]}, 7),
    ],
)
def test_schema_determines_value_type(text, schema, value):
    result = parse_typed_value(text, schema)
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": {"type": "string"}},
        {"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"x": {"type": "string"}}}}},
        {"oneOf": [{"properties": {"x": {"type": "string"}}}, {"properties": {"x": {"type": "null"}}}]},
    ],
)
def test_key_may_be_declared_indirectly(parameters):
    reply = parse_and_verify(
        f"{build_glm_prefix()}7</arg_value></tool_call>", "glm", [{"name": "f", "parameters": parameters}]
    )
    assert get_calls(reply) == [("f", {"x": "7"})]


@pytest.mark.parametrize(
    ("text", "expected_output"), [("nul", ""), ("Wick", '"Wick'), ("[1, 2", ""), ("[see here", '"[see here')]
)
def test_union_value_streams_once_only_string_is_possible(text, expected_output):
    [call] = parse_prefix(build_glm_prefix() + text, "glm", [make_tool("f", x=["string", "null", "array"])]).calls
    assert call.arguments == '{"x": ' + expected_output


def test_truncated_buffered_value_does_not_close_arguments():
    reply = parse_and_verify(build_glm_prefix() + "3}", "glm", [make_tool("f", x="integer")], end="length")
    assert (get_calls(reply), reply.notices[0].raw) == ([("f", "cut")], "3}")


@pytest.mark.parametrize(("flag", "value"), [("true", "7"), ("false", 7)])
def test_string_flag_selects_type_from_union(flag, value):
    text = f'<｜DSML｜invoke name="f"><｜DSML｜parameter name="x" string="{flag}">7</｜DSML｜parameter>'
    assert get_calls(parse_and_verify(text, "deepseek-dsml", [make_tool("f", x=["string", "integer"])])) == [
        ("f", {"x": value})
    ]


@pytest.mark.parametrize(
    "body",
    [
        "a\n<parameter=path>\nb",
        "a\n<parameter=other>\nb",
        "a\n<parameter=\nb",
        "a <parameter=body> </function> b",
        "a</parameter>" + " " * 300 + "b",
        "a\n</function>\n</tool_call>\nb",
    ],
)
def test_markers_in_value_are_data(body):
    reply = parse_qwen(f"<parameter=path>\np\n</parameter>\n<parameter=body>\n{body}\n</parameter>\n</function>")
    assert (get_calls(reply), reply.notices) == ([("save", {"path": "p", "body": body})], [])


@pytest.mark.parametrize(
    ("ending", "end", "status"),
    [
        ("\n</function>\n</tool_call>\n", "stop", "complete"),
        ("\n</function>\n</tool_call>", "length", "cut"),
        (" </function>", "stop", "invalid"),
        ("\n</parameter>\n</func", "stop", "complete"),
        ("\n</parameter>\n</func", "length", "cut"),
        ("\n</parameter>\n<parameter=mo", "stop", "invalid"),
        ("\n</parameter>\n<parameter=" + "k" * 257 + ">\nv\n</parameter>\n</function>", "stop", "invalid"),
    ],
)
def test_last_value_ending_determines_call_status(ending, end, status):
    reply = parse_qwen(f"<parameter=path>\np\n</parameter>\n<parameter=body>\nb{ending}", end=end)
    assert (reply.calls[0].status, reply.content) == (status, "")


@pytest.mark.parametrize("suffix", ["</tool_call>", "\n<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"])
def test_key_without_value_is_invalid(suffix):
    assert get_calls(parse_and_verify(f"<tool_call>tide<arg_key>port</arg_key>{suffix}", "glm")) == [
        ("tide", "invalid")
    ]


def test_json_object_is_accepted_instead_of_tags():
    for reply in (parse_qwen('{"x": 1}\n</function>\n</tool_call>'), parse_nested('{"x": 1}</invoke>', {})):
        assert (reply.calls[0].arguments, reply.content, get_notice_kinds(reply)) == ('{"x": 1}', "", ["drift"])


def test_key_attribute_is_unescaped():
    text = '<|open|>call tool="f" index="1"<|sep|><|open|>argument key="a&amp;b" type="number"<|sep|>1'
    reply = parse_and_verify(text + "<|close|>argument<|sep|>", "kimi-k3", [make_tool("f", **{"a&b": "integer"})])
    assert get_calls(reply) == [("f", {"a&b": 1})]


def test_end_tags_in_cdata_are_data():
    text = '<function name="tide"><param name="port"><![CDATA[a</param></function>]]></param></function>'
    assert get_calls(parse_and_verify(text, "minicpm5")) == [("tide", {"port": "a</param></function>"})]


@pytest.mark.parametrize(
    ("tags", "schema", "value"),
    [
        ("<x></x>", "object", {}),
        ("<x>\n<item>1</item>\n</x>", {}, [1]),
        ("<x><item>1</item></x>", "object", {"item": 1}),
        ("<x><item>1</item></x>", {"type": "array", "items": {"type": "string"}}, ["1"]),
        ("<x>[1]</x>", "array", [1]),
        ("<x> a</b>c</x>", "string", f" a{MINIMAX_PREFIX}</b>c"),
    ],
)
def test_nested_tags_convert_to_json(tags, schema, value):
    assert get_calls(parse_nested(tags + "</invoke>", schema)) == [("f", {"x": value})]


@pytest.mark.parametrize("tags", ["<x><a>1</a></invoke>", "<x><a>1</a>", "<x>" * 300])
def test_unclosed_nested_tags_are_invalid(tags):
    assert get_calls(parse_nested(tags, {})) == [("f", "invalid")]


def test_malformed_call_without_required_parameter_is_invalid():
    text = "<tool_call>\n<function=save>\n<parameter=path>\na.txt\n</function>\n</tool_call>"
    assert get_calls(parse_and_verify(text, "qwen3-coder")) == [("save", "invalid")]
