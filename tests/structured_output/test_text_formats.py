"""Regex, choice and GBNF constraints, in both grammar notations."""

import pytest

import tailrace
from tailrace.errors import GrammarTooComplexError
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.grammar_builder import get_writable_variants
from tailrace.structured_output.spec import OutputSpec
from tests.http_client import TIDE_CALL
from tests.structured_output.byte_vocabulary import compile_for_vocabulary
from tests.structured_output.gbnf_matcher import matches_grammar

HERMES = tailrace.get_dialect("hermes")
LIST_GRAMMAR = """# A list of numbers.\r
root ::= "[" item-list? "]"  # with a "comment\r
item-list ::= r0 (\r
  "," r0\r
){0, 2}\r
r0 ::= [1-9] [0-9]* | "\\u00e9\\x21" | [^\\]0-9,a-z-]\r
"""


def check_accepted(spec, text):
    """Return whether the grammar for `spec` accepts `text`, and assert that both notations agree."""
    vocabulary, lark_grammar, _ = compile_for_vocabulary(HERMES, spec)
    is_accepted = matches_grammar(compile_grammar(HERMES, spec, "gbnf", {}).text, text)
    assert (vocabulary.find_rejected_suffix(lark_grammar, text) is None) == is_accepted
    return is_accepted


@pytest.mark.parametrize(
    ("kind", "sources", "valid_texts", "invalid_texts"),
    [
        ("regex", (r"\d\d:\d\d",), ["06:10"], ["at 06:10", "06:10.", ""]),
        ("regex", ("^ebb$|flow",), ["ebb", "flow"], ["ebbs", "a flow"]),
        ("regex", ("(?i)ye+s",), ["YEes"], ["ys"]),
        ("choice", ("a", "a.b", 'say "é"\n'), ["a", "a.b", 'say "é"\n'], ["a.", "axb", ""]),
        ("grammar", (LIST_GRAMMAR,), ["[]", "[10,é!,Z]"], ["[01]", "[1,2,3,4]", "[-]", "[a]"]),
        ("grammar", ('root ::= ("a" | "ab") "bc" | "(" root ")" | "!" .',), ["abc", "((abbc))", "!\n"], ["(abc"]),
    ],
)
def test_grammar_accepts_only_the_format(kind, sources, valid_texts, invalid_texts):
    spec = OutputSpec({}, answer_text=(kind, sources))
    assert [text for text in valid_texts + invalid_texts if check_accepted(spec, text)] == valid_texts


def test_format_follows_reasoning_and_allows_calls():
    spec = OutputSpec({"tide_table": {"type": "object"}}, reasoning="open", answer_text=("choice", ("ebb",)))
    texts = ["Hm.</think>\n\nebb", f"Hm.</think>{TIDE_CALL}", "Hm.</think>flow"]
    assert [check_accepted(spec, text) for text in texts] == [True, True, False]


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("regex", "a)|(b", "unbalanced"),
        ("regex", r"(a)\1", "not a regular language"),
        ("regex", "a(?=b)b", "lookarounds"),
        ("grammar", "root ::= <think>", "unsupported GBNF syntax"),
        ("grammar", '"a"', "expected `name ::=`"),
        ("grammar", 'answer ::= "a"', "root is not defined"),
        ("grammar", 'root ::= ("a"', "not closed"),
        ("grammar", "root ::= *", "follows no expression"),
        ("grammar", 'root ::= "a"{3,2}', "in order"),
        ("grammar", 'root ::= "\\q"', "not a valid escape"),
        ("grammar", "root ::= []", "matches no character"),
        ("grammar", 'root ::= space root "a" | "a"\nspace ::= " "?', "left-recursive"),
        ("grammar", 'root ::= ("a"*)*', "empty string"),
        ("grammar", "root ::= " + "(" * 5000, "recursion limit"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_format_is_rejected(kind, source, message):
    with pytest.raises(GrammarTooComplexError, match=message):
        compile_grammar(HERMES, OutputSpec({}, answer_text=(kind, (source,))), "gbnf", {})


@pytest.mark.parametrize("dialect", tailrace.all_dialects(), ids=lambda dialect: dialect.name)
def test_sampled_output_parses_to_exactly_the_choice(dialect):
    spec = OutputSpec({}, reasoning="allowed" if dialect.reasoning else "none", answer_text=("choice", ("ebb",)))
    vocabulary, grammar, _ = compile_for_vocabulary(dialect, spec)
    markers = [text for span in dialect.reasoning for text in get_writable_variants(span.closer)]
    for seed in range(6):
        output = vocabulary.sample_text(grammar, seed, markers=markers)
        assert tailrace.parse(output, dialect).content == "ebb", output
