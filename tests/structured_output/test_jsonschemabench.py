"""Grammars for 300 schemas of JSONSchemaBench (Geng et al., 2025), against its valid and invalid instances.

Most failing schemas have an instance with an unlisted key or with keys out of order, which is forbidden by design.
"""

import json

import pytest

from tailrace.errors import GrammarTooComplexError
from tailrace.structured_output.spec import OutputSpec
from tailrace.structured_output.validation import SchemaValidator
from tests.corpus import load_corpus_cases, needs_corpus
from tests.structured_output.test_strings import both_notations, compile_matcher


def classifies_all_instances(case, notation):
    """Return whether the grammar accepts exactly the valid instances. Fails if it accepts an invalid one silently."""
    schema = case["schema"]
    try:
        accepts, unenforced = compile_matcher(notation, OutputSpec({}, answer_schema=schema))
    except GrammarTooComplexError:
        return False
    errors = [test for test in case["tests"] if accepts(json.dumps(test["data"], ensure_ascii=False)) != test["valid"]]
    for test in errors:
        if not test["valid"]:
            assert unenforced, f"{case['id']} accepts an invalid instance with no notice"
            assert SchemaValidator(schema).find_violated_keyword(test["data"], schema), case["id"]
    return not errors


@needs_corpus
@both_notations
@pytest.mark.parametrize(
    ("sample_step", "max_failure_count"),
    [pytest.param(10, 2, id="sample"), pytest.param(1, 30, id="all", marks=pytest.mark.exhaustive)],
)
def test_grammar_accepts_exactly_the_valid_instances(notation, sample_step, max_failure_count):
    cases = load_corpus_cases("outside/jsonschemabench")[sample_step - 1 :: sample_step]
    failed_ids = [case["id"] for case in cases if not classifies_all_instances(case, notation)]
    assert len(failed_ids) <= max_failure_count, failed_ids
