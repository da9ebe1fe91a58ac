"""No schema may crash the process or make it retain much memory."""

import json
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tailrace
from tailrace.engines.grammar_matcher import GrammarMatcherFactory
from tailrace.errors import GrammarTooComplexError, UnsatisfiableSchemaError
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.spec import OutputSpec
from tests.structured_output.fuzz import FuzzCase

HERMES = tailrace.get_dialect("hermes")
# Runs on a thread with half the default stack, limited to 1 GiB and 30 CPU seconds.
RESOURCE_LIMITED_SCRIPT = """
import json, resource, sys, threading
from concurrent.futures import ThreadPoolExecutor
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
threading.stack_size(2**22)
import tailrace
from tailrace.structured_output.compiler import compile_grammar
from tailrace.structured_output.spec import OutputSpec
from tailrace.errors import GrammarTooComplexError

def get_outcome(schema, notation):
    try:
        spec = OutputSpec({"f": {"properties": {"x": schema}}}, answer_schema=schema)
        return " ".join(compile_grammar(tailrace.get_dialect("hermes"), spec, notation, {})[1]) or "enforced"
    except GrammarTooComplexError:
        return "rejected"

with ThreadPoolExecutor(1) as pool:
    schemas, notations = json.load(sys.stdin), ("lark", "gbnf")
    print(json.dumps([[pool.submit(get_outcome, each, name).result() for name in notations] for each in schemas]))
"""


def build_tuple_schema(length, last=None):
    return {"type": "array", "prefixItems": [{}] * length + [last or {}]}


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit requires Linux")
def test_adversarial_schemas_are_rejected_or_reported_within_resource_limits():
    cases = [
        (build_tuple_schema(2000), ["rejected", "rejected"]),
        (build_tuple_schema(499), ["enforced", "enforced"]),
        (
            build_tuple_schema(499, build_tuple_schema(499, build_tuple_schema(499, build_tuple_schema(499)))),
            ["rejected", "enforced"],
        ),
        ({"type": "object", "required": [f"{number}" for number in range(3000)]}, ["rejected", "rejected"]),
        ({"type": "string", "pattern": r"\w{9}" * 8000}, ["pattern", "pattern"]),
        ({"type": "string", "pattern": "((a{1000}){1000}){1000}"}, ["pattern", "pattern"]),
        ({"type": "string", "pattern": "(" * 1900 + ")" * 1900}, ["pattern", "pattern"]),
        ({"type": "string", "pattern": "a.{30}$"}, ["pattern", "pattern"]),
        ({"type": "string", "minLength": 10**12}, ["minLength", "minLength"]),
        ({"type": "array", "maxItems": 10**12}, ["maxItems", "maxItems"]),
        ({"enum": list(range(50_000))}, ["rejected", "rejected"]),
    ]
    schemas, expected = zip(*cases, strict=True)
    run = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT], input=json.dumps(schemas), capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == list(expected)


def test_cache_is_size_limited_and_retains_no_schema():
    tracemalloc.start()
    try:
        for number in range(40):
            schema = {"const": f"{number} " + "a" * 900_000, "description": "b" * 500_000}
            compile_grammar(HERMES, OutputSpec({}, answer_schema=schema), "gbnf", {})
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < 24 * 2**20


def test_constant_containing_control_token_is_generated_as_text():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|role|>"])
    grammar = compile_grammar(HERMES, OutputSpec({}, answer_schema={"enum": ["<|end|><|role|>"]}), "lark", {}).text
    matcher, generated = GrammarMatcherFactory(tokenizer, 258, frozenset({256})).create_matcher(grammar), []
    while (token := int(matcher.mask_logits(np.arange(258, dtype=np.float32)).argmax())) < 256:
        matcher.consume_token(token)
        generated.append(token)
    assert (tokenizer.decode(generated), token) == ('"<|end|><|role|>"', 256)


@pytest.mark.sweep
def test_sampled_output_validates_against_random_schema():
    outcomes = []
    for seed in (*range(40), 219, 282, 763, 3161, 10_083):  # the last five are regressions
        with suppress(UnsatisfiableSchemaError, GrammarTooComplexError):
            outcomes.append(FuzzCase(seed).run_random_walk())
    assert outcomes.count("valid") > 10
