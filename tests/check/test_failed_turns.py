"""A failed generation that the server passes to the client is reported, on every API."""

import pytest

from tailrace.check import diagnoses
from tailrace.check.client import APIS
from tailrace.check.faults import Fault
from tailrace.testing import serve
from tests.check.servers import TransformingModel, format_call, get_diagnoses, get_faults, run_probes, run_proxy
from tests.check.test_faulty_servers import mutate_arguments


def check_output(output, api, probe):
    with serve(TransformingModel(lambda answer: output)) as url:
        return run_probes(url, api, only=[probe])


@pytest.mark.parametrize("api", APIS)
def test_call_without_required_parameter_is_reported(api):
    report = check_output(format_call("read_file", file="tides.txt"), api, "call")
    assert (get_diagnoses(report), report.exit_status) == ([diagnoses.ARGUMENTS_INVALID], 1)
    assert "'path' is a required property" in report.results[0].faults[0].evidence[0]


@pytest.mark.parametrize(
    ("arguments", "evidence"),
    [('{"minutes": "80", "repeat": true}', "'80' is not of type 'integer'"), ('{"minutes": 80,', "which is not JSON")],
)
def test_mistyped_or_unparsable_arguments_are_reported(plain_url, arguments, evidence):
    with run_proxy(plain_url, lambda exchange: mutate_arguments(exchange, lambda _: arguments)) as url:
        report = run_probes(url, only=["typed arguments"])
    assert get_faults(report) == {Fault.ARGUMENTS_INVALID}
    assert evidence in report.results[0].faults[0].evidence[0]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("output", ["", "\n", "<think>A greeting is expected.</think>", "<think>A greeting is"])
def test_turn_without_call_or_answer_is_reported(api, output):
    report = check_output(output, api, "plain reply")
    assert (get_diagnoses(report), report.exit_status) == ([diagnoses.EMPTY_TURNS], 1)


def test_reasoning_truncated_by_token_limit_is_not_an_empty_turn():
    assert get_faults(check_output("<think>" + "Hmm. " * 500, "chat", "plain reply")) == set()


def test_remedy_for_tailrace_names_its_retry_limit():
    assert "--max-retries" in diagnoses.EMPTY_TURNS.get_remedies("URL", "tailrace")[-1]
