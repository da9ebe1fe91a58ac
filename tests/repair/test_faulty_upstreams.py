"""Proxies the faulty servers of `tailrace check`, and every parser case that has a call."""

from contextlib import ExitStack

import pytest

from tailrace.check.faults import Fault
from tests.check import test_faulty_servers
from tests.check.conftest import plain_url, reasoning_url  # noqa: F401
from tests.check.servers import get_faults, get_verdicts, run_probes, run_proxy
from tests.check.test_wire_faults import BOTH_MODE_FAULTS, STREAM_FAULTS
from tests.parsing.test_cases import CASES
from tests.repair.proxy import run_tailrace_proxy
from tests.repair.streams import get_calls, get_expected_calls, make_unparsed_stream

pytestmark = pytest.mark.sweep
WIRE_FAULTS = STREAM_FAULTS["chat"] | BOTH_MODE_FAULTS["chat"]
CI_CASES = (Fault.NO_FINISH, test_faulty_servers.report_truncation_as_stop)
# Faults in which the upstream drops, alters or rejects data before tailrace receives it.
UNREPAIRABLE_FAULTS = (
    test_faulty_servers.drop_call,
    test_faulty_servers.duplicate_streamed_call,  # with two ids, like two real calls, so both modes agree
    test_faulty_servers.corrupt_non_ascii_in_stream,
    test_faulty_servers.drop_last_delta,  # the call is reported as truncated
    test_faulty_servers.reject_streamed_ids,
    test_faulty_servers.close_truncated_call,
    test_faulty_servers.drop_text_before_truncated_call,
    test_faulty_servers.decode_as_latin_1,
    test_faulty_servers.strip_values,
    test_faulty_servers.fail_on_tool_result,
    test_faulty_servers.fail_on_truncated_name,
)


def make_param(value, *extra_values, id):
    return pytest.param(value, *extra_values, id=id, marks=[] if value in CI_CASES else pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def run_proxied_check(plain_url, reasoning_url):  # noqa: F811
    """Yield a function that runs `tailrace check` through the proxy, with a fault injected upstream."""
    with ExitStack() as stack:
        fault, proxy_clients = [None], {}
        for name, valid_server in {"plain_url": plain_url, "reasoning_url": reasoning_url}.items():
            faulty_url = stack.enter_context(run_proxy(valid_server, lambda exchange: fault[0](exchange)))
            proxy_clients[name] = stack.enter_context(run_tailrace_proxy(faulty_url))

        def get_report(inject_fault, url_fixture="reasoning_url", api="chat", **options):
            fault[0] = inject_fault
            return run_probes(proxy_clients[url_fixture].base_url, api, **options)

        yield get_report


@pytest.mark.parametrize("api", [make_param(api, id=api) for api in ("chat", "messages", "responses")])
def test_valid_server_stays_valid(run_proxied_check, api):
    assert not get_faults(run_proxied_check(lambda exchange: None, api=api))


@pytest.mark.parametrize("fault", [make_param(fault, id=fault.name.lower()) for fault in WIRE_FAULTS])
def test_wire_fault_is_repaired(run_proxied_check, fault):
    assert not get_faults(run_proxied_check(WIRE_FAULTS[fault]))


@pytest.mark.parametrize(
    ("inject_fault", "url_fixture", "probe", "fault"),
    [
        make_param(*row, id=row[0].__name__)
        for row in test_faulty_servers.FAULT_CASES
        if row[0] not in UNREPAIRABLE_FAULTS
    ],
)
def test_faulty_server_passes_failed_probe_through_proxy(run_proxied_check, inject_fault, url_fixture, probe, fault):
    report = run_proxied_check(inject_fault, url_fixture, quick=probe != "tool not offered")
    assert get_verdicts(report)[probe] == "pass"
    assert fault not in get_faults(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dialect", sorted({case["dialect"] for case in CASES}))
def test_every_case_yields_its_calls_with_dialect(upstream, dialect):
    cases = [case for case in CASES if case["dialect"] == dialect and case["expect"]["calls"]]
    for in_reasoning in {case["options"].get("in_reasoning", False) for case in cases}:
        with run_tailrace_proxy(upstream.url, dialect=dialect, in_reasoning=in_reasoning) as proxy_client:
            for case in cases:
                options = {"in_reasoning": False, "calls": "live"} | case["options"]
                if options.pop("in_reasoning") != in_reasoning or "unknown_tools" in options:
                    continue
                upstream.reply = make_unparsed_stream(case, 16)
                reply = proxy_client.chat(
                    tools=case["tools"], extra_headers={"Tailrace-Calls": options.pop("calls")}, **options
                )
                assert get_calls(reply.to_dict()) == get_expected_calls(case), case["id"]
