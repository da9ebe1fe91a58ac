"""The end of a raw value is decided incrementally or on buffered text. Both paths must give the same reply.

`force_buffering` disables the incremental decisions, so `call_boundaries` and `value_boundaries` resolve every value.
"""

import json
import random
import re
from contextlib import contextmanager
from operator import itemgetter

import pytest

import tailrace
from tailrace import Call
from tailrace.dialects.writer import write_reply
from tailrace.parsing import gemma_parser, tag_parser
from tailrace.parsing.call_end_validator import CallEndValidator
from tailrace.parsing.dialect import Gemma, NestedTags, Tags
from tailrace.parsing.nested_tag_parser import NestedTagParser
from tests.corpus import load_corpus_cases
from tests.parser_helpers import CASE_FILES, TOOLS, get_calls, get_notice_kinds, load_cases

pytestmark = pytest.mark.skipif(not tag_parser.__file__.endswith(".py"), reason="compiled methods cannot be patched")

RAW_DIALECTS = {
    dialect.name: dialect
    for dialect in tailrace.all_dialects()
    if any(isinstance(frame.body, Tags | NestedTags | Gemma) for frame in dialect.calls)
}
CASES = [
    case
    for case in (*(case for path in CASE_FILES for case in load_cases(path)), *load_corpus_cases("rendered"))
    if case["dialect"] in RAW_DIALECTS
]
# Gemma and nested tags buffer only at markup in a value. That and a syntax error together are ambiguous.
INVALID_WHEN_BUFFERED = {
    "gemma4/comma-missing",
    "gemma4/stop-after-brace",
    "gemma4/two-calls-in-one-envelope",
    "minimax-m3/closer-in-camel-case",
}
GEMMA_MISSING_END_TAG = re.compile(r"\}(<[^>]*)?\Z")
KEYS_BY_TOOL = {"tide": ["port", "days"], "save": ["path", "body"], "jobs": []}
VALUES = ["Wick", "", " a b ", "one\ntwo\n", "\n", "a < b", "<b>x</b>", "007", '"q"', 3, True, [1, "a"], {"a": "b"}]
REPLY_COUNT = 40


def reject_lookahead(*_):
    yield from ()
    return False


@contextmanager
def force_buffering():
    is_unambiguous_end = CallEndValidator.is_unambiguous_end
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tag_parser.TagParser, "_is_value_end", reject_lookahead)
        patch.setattr(NestedTagParser, "_peek_end_tag_length", reject_lookahead)
        patch.setattr(gemma_parser._GemmaArgumentsParser, "_is_quote_token", lambda *_: False)
        patch.setattr(
            CallEndValidator,
            "is_unambiguous_end",
            lambda self, lookahead: (reject_lookahead if self.has_raw_values else is_unambiguous_end)(self, lookahead),
        )
        yield


def summarize_reply(reply):
    """Return what both paths must agree on. Of a call that is not complete, they may emit different prefixes."""
    is_complete = all(call.status == "complete" for call in reply.calls)
    notices = [(notice.kind, notice.message) for notice in reply.notices] if is_complete else None
    # Whether the message start of a truncated header is content depends on lookahead, and not on a value's end.
    has_truncated_header = reply.finish_reason == "length" and "not_a_call" in get_notice_kinds(reply)
    return (
        None if has_truncated_header else reply.content,
        reply.reasoning,
        get_calls(reply),
        notices,
        reply.finish_reason,
    )


def assert_paths_agree(text, dialect, tools, **options):
    incremental = tailrace.parse(text, dialect, tools, **options)
    with force_buffering():
        buffered = tailrace.parse(text, dialect, tools, **options)
    assert summarize_reply(buffered) == summarize_reply(incremental), (text, options)


def generate_call(rng, *, has_valid_keys):
    """Return a call with values of any type. Unless `has_valid_keys`, keys may be missing or undeclared."""
    name = rng.choice(list(KEYS_BY_TOOL))
    keys = [key for key in KEYS_BY_TOOL[name] if has_valid_keys or rng.random() < 0.8]
    keys += ["unit"] * (not has_valid_keys and rng.random() < 0.3)
    rng.shuffle(keys)
    return Call(name, json.dumps({key: rng.choice(VALUES) for key in keys}))


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["id"] not in INVALID_WHEN_BUFFERED], ids=itemgetter("id")
)
def test_paths_agree_on_case(case):
    assert_paths_agree(case["output"], case["dialect"], case["tools"], end=case["end"], **case["options"])


@pytest.mark.parametrize("case_id", sorted(INVALID_WHEN_BUFFERED))
def test_buffered_call_with_syntax_error_is_invalid(case_id):
    [case] = [case for case in CASES if case["id"] == case_id]
    with force_buffering():
        reply = tailrace.parse(case["output"], case["dialect"], case["tools"])
    assert [call.status for call in reply.calls] == ["invalid"]


@pytest.mark.sweep
@pytest.mark.parametrize("dialect", RAW_DIALECTS)
def test_paths_agree_on_generated_replies(dialect):
    rng = random.Random(dialect)
    body = RAW_DIALECTS[dialect].calls[0].body
    # The other body types buffer only at markup in a value, after which the keys must match the schema.
    has_valid_keys = not isinstance(body, Tags)
    for _ in range(REPLY_COUNT):
        calls = [generate_call(rng, has_valid_keys=has_valid_keys) for _ in range(rng.randint(1, 3))]
        text = write_reply(RAW_DIALECTS[dialect], content=rng.choice(["", "Checking."]), calls=calls)
        assert_paths_agree(text, dialect, TOOLS)
        if not text.endswith("<|message|>"):  # text would be a malformed body, which makes a buffered call ambiguous
            assert_paths_agree(text + "\nDone.", dialect, TOOLS)
        assert_paths_agree(text, dialect, TOOLS, end="length")
        prefix, end = text[: rng.randrange(len(text))], rng.choice(["stop", "length"])
        if not (isinstance(body, Gemma) and GEMMA_MISSING_END_TAG.search(prefix)):  # see `INVALID_WHEN_BUFFERED`
            assert_paths_agree(prefix, dialect, TOOLS, end=end)
