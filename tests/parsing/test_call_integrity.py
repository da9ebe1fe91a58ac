"""The call integrity invariant, for every registered dialect: a complete call is the call that was intended."""

import json
import random
import re
from itertools import pairwise, product

import pytest

import tailrace
from tailrace import Call
from tailrace.dialects.writer import write_calls
from tailrace.parsing import markers
from tests.corpus import CORPUS, needs_corpus
from tests.parser_helpers import get_calls, make_tool, parse_and_verify

pytestmark = pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)

TOOLS = [
    make_tool("save", ["path"], path="string", body="string"),
    make_tool("run", ["cmd"], cmd="string", timeout="integer"),
]
RUN_CALL = ("run", {"cmd": "ls docs", "timeout": 30})
QUOTED_CALL = ("run", {"cmd": "make clean", "timeout": 5})
TAG = re.compile(r"(?:\]<\]minimax\[>\[)?<(?!!\[CDATA)[^<>\n]+>|<!\[CDATA\[|\]\]>|\[[A-Z_/]+\]")
TAG_OR_BRACKET = re.compile(TAG.pattern + r"""|[\[\]{}()",]""")
INSIGNIFICANT_TEXT = re.compile(r'\s|(?:string|type)="\w+"')


def serialize_calls(dialect, calls):
    return write_calls(dialect, [Call(name, json.dumps(arguments)) for name, arguments in calls])


def parse_complete_calls(dialect, text, end="stop"):
    return [call for call in get_calls(tailrace.parse(text, dialect, TOOLS, end=end)) if isinstance(call[1], dict)]


def is_subsequence(actual, expected):
    return actual == [call for call in expected if call in actual]


def is_ambiguous(dialect, text, actual):
    """Return whether a model that intended `actual[0]` could have written the same text, up to its next call.

    It may have omitted one tag, or given a value another type flag. The manual lists these limits.
    """
    two_calls = serialize_calls(dialect, [actual[0], RUN_CALL])
    prefix = two_calls[: two_calls.rindex("run") + len("run")]
    malformed_variants = [prefix[: tag.start()] + prefix[tag.end() :] for tag in TAG_OR_BRACKET.finditer(prefix)]
    normalized, *interpretations = (
        INSIGNIFICANT_TEXT.sub("", variant)
        for variant in (text, serialize_calls(dialect, actual[:1]), prefix, *malformed_variants)
    )
    return normalized == interpretations[0] or normalized.startswith(tuple(interpretations[1:]))


def get_markup_samples(dialect):
    """Return a complete call, a complete parameter, and each of the call's tags."""
    text = serialize_calls(dialect, [QUOTED_CALL])
    tags = list(TAG.finditer(text))
    pairs = [
        text[first.start() : last.end()]
        for first, last in pairwise(tags)
        if "make clean" in text[first.end() : last.start()]
    ]
    return [text, *pairs, *(tag[0] for tag in tags)]


def make_save_call(body, rng=None):
    arguments = [("path", "notes.txt"), ("body", body)]
    return "save", dict(arguments[:: rng.choice((1, -1)) if rng else 1])


def test_value_with_markup_is_exact_or_incomplete(dialect):
    rng, samples = random.Random(dialect.name), get_markup_samples(dialect)
    for _ in range(150):
        middle = "".join(rng.choice(("", " ", "\n", " and ")) + rng.choice(samples) for _ in range(rng.randint(1, 4)))
        expected = [make_save_call(f"First{middle}{rng.choice(' ' + chr(10))}last.", rng), RUN_CALL][
            : rng.randint(1, 2)
        ]
        text = serialize_calls(dialect, expected)
        actual = parse_complete_calls(dialect, text)
        assert is_subsequence(actual, expected) or is_ambiguous(dialect, text, actual), text


@pytest.mark.parametrize("body", ["High tide is at six.", "if a < b:\n    print('x', [1])\n"])
def test_reply_with_one_malformed_tag_is_exact_or_incomplete(dialect, body):
    expected = [make_save_call(body), RUN_CALL]
    text = serialize_calls(dialect, expected)
    value = text.index(body[:4]), text.index(body.strip()[-4:]) + 4
    for tag_match in TAG_OR_BRACKET.finditer(text):
        for copy_count in (0, 2) if not value[0] <= tag_match.start() < value[1] else ():
            malformed_text = text[: tag_match.start()] + tag_match[0] * copy_count + text[tag_match.end() :]
            actual = parse_complete_calls(dialect, malformed_text)
            assert is_subsequence(actual, expected), malformed_text


@pytest.mark.parametrize("abandoned_name", ["save", "run"])
def test_abandoned_header_never_takes_next_body(dialect, abandoned_name):
    abandoned_call = serialize_calls(dialect, [(abandoned_name, {"path": "notes.txt"})])
    name_stop, body_start = abandoned_call.rindex(abandoned_name) + len(abandoned_name), abandoned_call.index("path")
    tags = list(TAG.finditer(abandoned_call, name_stop, body_start))
    stops = {name_stop, *(tag.start() for tag in tags), *(tag.end() for tag in tags)}
    stops |= {abandoned_call.find(char, name_stop, body_start) + 1 for char in '>\n"'} - {0}
    next_call, message_start = serialize_calls(dialect, [RUN_CALL]), markers.get_canonical_marker(dialect.message_start)
    header_starts = {0, *(tag.start() for tag in TAG.finditer(next_call, 0, next_call.rindex("run")))}
    earlier_call = serialize_calls(dialect, [QUOTED_CALL])
    for before, stop, separator, start in product(("", earlier_call), stops, {"", "\n", message_start}, header_starts):
        text = before + abandoned_call[:stop] + separator + next_call[start:]
        assert is_subsequence(parse_complete_calls(dialect, text), [QUOTED_CALL, RUN_CALL]), text


def test_key_without_delimiter_never_becomes_parameter(dialect):
    expected = [("save", {"path": "notes.txt", "body": "tide"}), RUN_CALL]
    text = serialize_calls(dialect, expected)
    for key, value in (*expected[0][1].items(), *RUN_CALL[1].items()):
        key_start = text.index(key)
        key_stop = key_start + len(key)
        value_start = text.index(str(value), key_stop)
        delimiter = text[key_stop:value_start]
        for start, replacement in product((key_start, key_stop), ("", "=", ":", " ", "\n", delimiter[1:])):
            malformed_text = text[:start] + replacement + text[value_start:]
            for name, arguments in parse_complete_calls(dialect, malformed_text):
                assert arguments.keys() <= dict(expected)[name].keys(), malformed_text


@pytest.mark.parametrize("padding", ["", "x" * 2000], ids=["short", "long"])
def test_nested_duplicate_key_never_loses_value(dialect, padding):
    tools = [make_tool("save", options={"type": "object", "properties": {"mode": {"type": "string"}}})]
    for second_value, expected in (("w", {"options": {"note": padding, "mode": "w"}}), ("a", "invalid")):
        text = serialize_calls(dialect, [("save", {"options": {"note": padding, "mode": "w", "other": second_value}})])
        assert get_calls(parse_and_verify(text.replace("other", "mode"), dialect, tools)) == [("save", expected)]


@pytest.mark.parametrize("last_line", ["That is all.", ""])
@pytest.mark.parametrize("call_count", [1, 2])
def test_value_quoting_complete_calls_is_preserved(dialect, call_count, last_line):
    example = serialize_calls(dialect, [QUOTED_CALL] * call_count).replace("<![CDATA[", "").replace("]]>", "")
    expected = [make_save_call(f"Like this:\n{example}\nOr this:\n{example}\n{last_line}"), RUN_CALL]
    reply = parse_and_verify(serialize_calls(dialect, expected), dialect, TOOLS)
    assert (get_calls(reply), reply.content, reply.notices) == (expected, "", [])


@pytest.mark.parametrize("end", ["stop", "length"])
def test_value_ending_after_quoted_call_yields_no_complete_call(dialect, end):
    text = serialize_calls(dialect, [make_save_call(f"Like this:\n{serialize_calls(dialect, [QUOTED_CALL])}☃")])
    assert parse_complete_calls(dialect, text[: text.index("☃")], end) == []


def test_call_in_markdown_code_is_not_emitted(dialect):
    call = serialize_calls(dialect, [QUOTED_CALL]).lstrip("\n")
    if dialect.message_start:
        call = markers.get_canonical_marker(dialect.message_start) + call
    for example in (f"Like this:\n```\n{call}\n```\nShall I?", f"It writes `{call}` and stops."):
        assert parse_and_verify(example, dialect, TOOLS).calls == []


@needs_corpus
@pytest.mark.sweep
def test_chat_template_as_value_is_exact_or_incomplete(dialect):
    tags = set(TAG.findall(serialize_calls(dialect, [RUN_CALL])))
    for path in sorted(CORPUS.glob("templates/*.jinja")):
        body = path.read_text(encoding="utf-8")
        if any(tag in body for tag in tags):
            expected = [make_save_call(body), RUN_CALL]
            assert is_subsequence(parse_complete_calls(dialect, serialize_calls(dialect, expected)), expected), (
                path.name
            )
