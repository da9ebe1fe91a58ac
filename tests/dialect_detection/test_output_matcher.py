import os
import subprocess
import sys

import pytest

import tailrace
from tests.corpus import CORPUS, needs_corpus
from tests.dialects.samples import ENVELOPE, FUNCTION, PAIRS, SAMPLES
from tests.parser_helpers import TOOLS, load_cases


def guess_best_name(text):
    return tailrace.guess(text)[0].name


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_guess_is_its_dialect_or_an_equivalent(name):
    text = SAMPLES[name][0]
    guessed = tailrace.guess(text)
    assert tailrace.get_dialect(name) in guessed
    assert tailrace.parse(text, guessed[0], TOOLS).parts == tailrace.parse(text, name, TOOLS).parts


@pytest.mark.parametrize(
    "text",
    [
        "",
        "High tide is at noon.\n",
        "Put a call between <tool_call> tags, and end reasoning with `</think>`.",
        '{"name": "Wick", "population": 7000}',
        "[1, 2] is a list, and print(x) shows it.",
        "<html><body>Here is my response: none</body></html>",
    ],
)
def test_plain_text_has_no_dialect(text):
    assert tailrace.guess(text) == []


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"<tool_call>{ENVELOPE}</tool_call>", "hermes"),
        (f"<tool_call>\n{FUNCTION}\n</tool_call>", "qwen3-coder"),
        (f"<tool_call>tide{PAIRS}</tool_call>", "glm"),
        (f"<tool_calls>[{ENVELOPE}]</tool_calls><|eom|>", "jamba"),
        (f"<tool_calls>[{ENVELOPE}]</tool_calls><|eos|>\n", "hunyuan"),
        ("Noon.<turn|>", "gemma4"),
        ("The prompt opened this.</seed:think>Noon.", "seed-oss"),
        ("<mm:think>This was cut", "minimax-m3"),
        ('<tool_call>\n{"name": "tide", "arguments": {"port": "Wi', "hermes"),
        ("One moment.\n<tool_call>\n<function=ti", "qwen3-coder"),
        ("One moment.[TOOL_CALLS]", "mistral"),
        ('[tide(port="Wick")]', "pythonic"),
        ('<tool_call>{"name": "save", "arguments": {"body": "[TOOL_CALLS]jobs[ARGS]{}"}}</tool_call>', "hermes"),
        (f"<think>Perhaps <tool_call>{ENVELOPE}</tool_call>, or not.</think>Noon.<|end_of_text|>", "hermes"),
    ],
)
def test_best_guess_is_expected_dialect(text, name):
    assert guess_best_name(text) == name


def test_guess_rejects_bytes():
    with pytest.raises(TypeError, match="not bytes"):
        tailrace.guess(b"Noon.")


def test_guess_needs_only_standard_library():
    code = f"import tailrace; print(tailrace.guess('<tool_call>{ENVELOPE}')[0].name)"
    source = os.path.dirname(tailrace.__path__[0])
    assert subprocess.check_output([sys.executable, "-S", "-c", code], env={"PYTHONPATH": source}) == b"hermes\n"


@needs_corpus
@pytest.mark.sweep
def test_guess_accuracy_on_rendered_replies():
    """docs/benchmarks.md states these shares."""
    cases = load_cases(CORPUS / "cases" / "rendered.jsonl")
    correct_count = 0
    for case in cases:
        names = guess_best_name(case["output"]), case["dialect"]
        guessed, expected = (tailrace.parse(case["output"], name, case["tools"], **case["options"]) for name in names)
        assert guessed.parts == expected.parts, case["id"]
        correct_count += names[0] == names[1]
    print(f"{correct_count} of {len(cases)}")
    assert correct_count >= 0.95 * len(cases)


@needs_corpus
@pytest.mark.sweep
def test_guess_accuracy_on_ollama_cases():
    """The ranking was not tuned on these. docs/benchmarks.md states the share."""
    cases = load_cases(CORPUS / "cases" / "outside" / "ollama.jsonl")
    cases = [case for case in cases if case["expect"]["calls"]]
    correct_count = equivalent_count = 0
    for case in cases:
        expected = tailrace.get_dialect(case["dialect"])
        for guessed in tailrace.guess(case["output"])[:1]:
            correct_count += guessed == expected
            # Many of the Qwen cases leave out the padding of values, which is exactly how MiMo writes.
            if (expected.name, guessed.name) == ("qwen3-coder", "mimo"):
                first, second = (tailrace.parse(case["output"], each, case["tools"]) for each in (expected, guessed))
                equivalent_count += first.parts == second.parts
    print(f"{correct_count} of {len(cases)}, and {equivalent_count} more that read the same as mimo")
    assert correct_count + equivalent_count >= 0.9 * len(cases)
