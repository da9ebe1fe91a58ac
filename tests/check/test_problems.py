"""Findings are grouped by diagnosis and ranked by severity, and each remedy matches the server."""

import json

import pytest
from rich.console import Console

from tailrace.check import diagnoses
from tailrace.check.diagnoses import DIAGNOSES, Severity
from tailrace.check.faults import Fault, FaultBasis
from tailrace.check.report import print_report, serialize_report
from tests.check import test_faulty_servers
from tests.check.servers import (
    READ_CALL,
    get_diagnoses,
    get_faults,
    get_final_choice,
    get_messages,
    run_probes,
    run_proxy,
)
from tests.repair.test_faulty_upstreams import UNREPAIRABLE_FAULTS

TRUNCATION_AND_CHOICE_PROBES = ["cut in the name", "one-call mode, cut", "tool_choice required", "tool_choice named"]


@pytest.fixture(scope="module")
def report(plain_url):
    """The report on a server with llama-server's two faults. The less severe one is found first."""
    with run_proxy(plain_url, test_faulty_servers.drop_partial_marker_in_stream, ignored_fields=["tool_choice"]) as url:
        return run_probes(url, only=TRUNCATION_AND_CHOICE_PROBES)


def test_ignored_tool_choice_outranks_partial_marker(report):
    assert [(each["id"], each["harm"], each["probes"]) for each in serialize_report(report)["problems"]] == [
        ("choice_ignored", "high", TRUNCATION_AND_CHOICE_PROBES[2:]),
        ("cut_text_differs", "low", TRUNCATION_AND_CHOICE_PROBES[:2]),
    ]


def test_problem_is_printed_once_with_consequence_evidence_and_remedy(report):
    console = Console(record=True, width=80)
    print_report(report, console)
    text = " ".join(console.export_text().split())
    parts = [
        "1. The server accepts tool_choice and does not obey it (high harm)",
        diagnoses.CHOICE_IGNORED.consequence,
        "'Read the file tides.txt.', with tool_choice get_time: streamed or not: it sent a call to read_file",
        diagnoses.CHOICE_IGNORED.advice,
        diagnoses.TRUNCATED_TEXT_DIFFERS.title,
        "The worst problem: The server accepts tool_choice",
        "Faults found: 1 of high harm, 1 of low harm.",
    ]
    assert [text.count(part) for part in parts] == [1] * len(parts)
    assert sorted(parts, key=text.index) == parts
    assert text.count("curl ") == 2


def test_json_keeps_fields_of_first_release(report):
    serialized = json.loads(json.dumps(serialize_report(report)))
    probe = serialized["probes"][0]
    assert serialized.keys() >= {"url", "api", "model", "quick", "requests", "exit_status", "probes"}
    assert probe.keys() >= {"name", "verdict", "reason", "findings"}
    assert probe["findings"][0].keys() >= {"id", "title", "policy", "breaks", "evidence", "curl"}
    assert (probe["verdict"], probe["findings"][0]["id"]) == ("fail", "modes_differ")


@pytest.mark.parametrize(
    ("mutate", "probe", "diagnosis"),
    [
        (test_faulty_servers.duplicate_streamed_call, "call", diagnoses.CALLS_DIFFER),
        (test_faulty_servers.drop_last_newline_in_stream, "plain reply", diagnoses.SPACING_DIFFERS),
        (test_faulty_servers.corrupt_non_ascii_in_stream, "non-ASCII arguments", diagnoses.VALUES_DAMAGED),
    ],
)
def test_mode_difference_is_diagnosed_by_differing_part(plain_url, mutate, probe, diagnosis):
    with run_proxy(plain_url, mutate) as url:
        assert get_diagnoses(run_probes(url, only=[probe])) == [diagnosis]


def test_minor_difference_does_not_hide_severe_one_in_same_probe(plain_url):
    def mutate(exchange):
        test_faulty_servers.drop_partial_marker_in_stream(exchange)
        if exchange.is_streamed:
            test_faulty_servers.mutate_arguments(
                exchange, lambda arguments: "{}" if arguments.endswith("tides") else arguments
            )

    with run_proxy(plain_url, mutate) as url:
        report = run_probes(url, quick=False, only=["cut in the name", "cut in the arguments"])
    assert [diagnosis.severity for diagnosis in get_diagnoses(report)] == [Severity.HIGH, Severity.LOW]


def test_server_that_parses_no_call_has_one_problem(plain_url):
    def mutate(exchange):
        if get_final_choice(exchange)["finish_reason"] == "tool_calls":
            test_faulty_servers.drop_call(exchange)
            get_messages(exchange)[-1]["content"] = READ_CALL

    with run_proxy(plain_url, mutate) as url:
        report = run_probes(url, only=["call", "two calls", "tool_choice required", "file that quotes markup"])
    assert get_faults(report) == {Fault.CALL_IN_CONTENT, Fault.CHOICE_IGNORED}
    assert get_diagnoses(report) == [diagnoses.CALLS_UNPARSED]


@pytest.mark.parametrize(
    ("only_with_tool_choice", "diagnosis"), [(True, diagnoses.CHOICE_IGNORED), (False, diagnoses.CALLS_LOST)]
)
def test_withheld_forbidden_call_is_distinguished_from_lost_calls(plain_url, only_with_tool_choice, diagnosis):
    def mutate(exchange):
        if "tool_choice" in exchange.request or not only_with_tool_choice:
            test_faulty_servers.drop_call(exchange)

    with run_proxy(plain_url, mutate) as url:
        assert get_diagnoses(run_probes(url, only=["call", "tool_choice named"])) == [diagnosis]


def test_only_wire_faults_use_fallback_diagnosis():
    general = [fault for fault in Fault if diagnoses.get_default_diagnosis(fault) is diagnoses.WIRE_FORMAT]
    assert all(fault.affected_clients or fault.basis is FaultBasis.POLICY for fault in general)


@pytest.mark.parametrize(
    ("owner", "expected", "unexpected"),
    [
        ("vllm", ["--enable-auto-tool-choice", "--upstream URL --upstream-kind chat"], ["--jinja"]),
        ("someone", ["--enable-auto-tool-choice", "--jinja"], ["If tailrace"]),
        ("tailrace", ["This server is tailrace", "--dialect"], ["--jinja", "--upstream-kind"]),
    ],
)
def test_remedy_names_flags_of_detected_server(owner, expected, unexpected):
    remedies = " ".join(diagnoses.CALLS_UNPARSED.get_remedies("URL", owner))
    assert [words for words in expected + unexpected if words in remedies] == expected


def test_proxy_remedy_is_not_offered_for_unrepairable_faults():
    unrepairable = {
        diagnoses.get_default_diagnosis(fault)
        for mutate, _, _, fault in test_faulty_servers.FAULT_CASES
        if mutate in UNREPAIRABLE_FAULTS
    }
    assert unrepairable
    assert not [diagnosis.id for diagnosis in unrepairable if "--upstream-kind chat" in diagnosis.tailrace_remedy]


def test_every_diagnosis_has_remedy_and_low_severity_omits_tailrace():
    for diagnosis in DIAGNOSES:
        remedies = " ".join(diagnosis.get_remedies("URL", "vllm"))
        assert remedies
        assert diagnosis.severity > Severity.LOW or "tailrace" not in remedies
