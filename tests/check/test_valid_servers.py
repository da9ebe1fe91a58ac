"""tailrace passes the check, and the model's behaviour is never reported as a server fault."""

import itertools
import random

import pytest

from tailrace.check import probe_types
from tailrace.check.client import APIS, CheckClient
from tailrace.check.faults import Fault
from tailrace.check.probe_session import CheckSession
from tailrace.check.probes import PROBES
from tailrace.check.run import run_check
from tailrace.check.truncation import find_token_boundaries
from tailrace.testing import serve
from tests.check.servers import (
    LEADING_TEXT,
    READ_CALL,
    REASONING,
    FakeModel,
    TransformingModel,
    get_faults,
    get_messages,
    get_verdicts,
    run_probes,
    run_proxy,
)


@pytest.mark.parametrize("api", APIS)
def test_tailrace_passes_every_probe(reasoning_url, api):
    report = run_check(CheckClient(reasoning_url, api), quick=api != "chat", probes=PROBES)
    assert set(get_verdicts(report).values()) == {"pass"}
    assert report.exit_status == 0


@pytest.mark.parametrize("api", APIS)
def test_model_without_reasoning_leaves_one_probe_inconclusive(plain_url, api):
    report = run_probes(plain_url, api)
    assert {name for name, verdict in get_verdicts(report).items() if verdict != "pass"} == {"cut in reasoning"}
    assert report.exit_status == 0


@pytest.mark.parametrize("api", ["chat", "messages"], ids=["calls streamed", "calls held"])
def test_quick_token_limits_fall_in_their_regions(reasoning_url, api):
    session = CheckSession(CheckClient(reasoning_url, api), quick=True, on_request=lambda: None)
    request = session.build_request(probe_types.READ_PROMPT)
    boundaries = find_token_boundaries(session, request, session.send_cached(request, stream=True))
    output = f"<think>\n{REASONING}\n</think>\n\n{LEADING_TEXT}\n{READ_CALL}"

    def has_limit_in(region, part):
        return any(
            0 < limit - output.index(part) < len(part) for limit in boundaries.get_token_limits(region, quick=True)
        )

    assert has_limit_in("reasoning", REASONING)
    assert has_limit_in("name", '"read_file"')
    assert has_limit_in("arguments", '"path": "tides.txt"')
    assert has_limit_in("after", "</tool_call>")


def test_buffering_calls_is_a_policy():
    with serve(FakeModel(), calls="whole") as url:
        report = run_probes(url, only=["cut in the arguments"])
    assert report.exit_status == 0
    assert Fault.CUT_CALL_WITHHELD in {finding.fault for result in report.results for finding in result.findings}


@pytest.mark.parametrize("api", APIS)
def test_placeholder_for_truncated_call_is_not_a_fault(api):
    with serve(FakeModel(), calls="whole", max_retries=2) as url:
        report = run_probes(url, api, only=["cut in the arguments", "cut after the arguments"])
    assert (get_faults(report), get_verdicts(report)["cut in the arguments"]) == (set(), "pass")


@pytest.mark.parametrize("seed", range(4))
def test_nondeterministic_model_is_inconclusive(seed):
    rng = random.Random(seed)
    with serve(TransformingModel(lambda answer: rng.choice(["", "Well. "]) + answer)) as url:
        report = run_probes(url)
    assert (report.exit_status, get_faults(report)) == (2, set())
    assert "vary" in report.blocking_reason
    assert get_verdicts(report)["tool_choice named"] == "pass"


def test_cold_cache_difference_is_not_nondeterminism():
    counter = itertools.count()
    with serve(TransformingModel(lambda answer: answer if next(counter) else f"Well. {answer}")) as url:
        assert run_probes(url, only=["determinism", "call"]).exit_status == 0


@pytest.mark.parametrize("output", ["I would rather not.", '<tool_call>\n{"nam": read_file}\n</tool_call>'])
def test_model_without_call_is_inconclusive(output):
    with serve(TransformingModel(lambda answer: output)) as url:
        report = run_probes(url)
    assert (report.exit_status, get_faults(report)) == (2, set())
    assert report.blocking_reason == "no call came"


def test_model_copy_error_is_inconclusive():
    with serve(TransformingModel(lambda answer: answer.replace("é", "e").replace("    ", ""))) as url:
        report = run_probes(url, only=["non-ASCII arguments", "leading indentation"])
    assert report.exit_status == 0
    assert get_verdicts(report)["non-ASCII arguments"] == get_verdicts(report)["leading indentation"] == "inconclusive"


def test_harmless_wire_variations_are_not_faults(reasoning_url):
    def apply_variations(exchange):
        for message in get_messages(exchange):
            message["reasoning"] = message.pop("reasoning_content", None)
            message.setdefault("tool_calls", [])
        for event in exchange.events:
            event.pop("usage", None)
        if exchange.is_streamed:
            exchange.events.insert(0, {"choices": []})

    with run_proxy(reasoning_url, apply_variations) as url:
        assert set(get_verdicts(run_probes(url)).values()) == {"pass"}


def test_explicit_tool_choice_rejection_is_a_policy(plain_url):
    def reject_tool_choice(exchange):
        if "tool_choice" in exchange.request:
            exchange.reject_request(400, "tool_choice is not supported")

    with run_proxy(plain_url, reject_tool_choice) as url:
        report = run_probes(url)
    assert (report.exit_status, get_verdicts(report)["tool_choice named"]) == (0, "inconclusive")


def test_ignored_token_limit_is_inconclusive(plain_url):
    with run_proxy(plain_url, ignored_fields=["max_tokens"]) as url:
        report = run_probes(url)
    assert (report.exit_status, report.blocking_reason) == (2, "the server ignores the token limit")


def test_interrupted_check_reports_partial_results(plain_url):
    def interrupt(stage):
        if stage.probe == "two calls":
            raise KeyboardInterrupt

    report = run_check(CheckClient(plain_url), quick=True, progress=interrupt)
    assert (report.exit_status, report.blocking_reason) == (2, "the check was interrupted")
    assert (get_verdicts(report)["call"], get_verdicts(report)["indentation"]) == ("pass", "inconclusive")
