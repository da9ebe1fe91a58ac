"""The probes that must distinguish a weak model from a faulty server."""

import json

import pytest

from tailrace import Call, get_dialect, parse
from tailrace.check import diagnoses, probe_types
from tailrace.check.faults import Fault
from tailrace.dialects.writer import write_reply
from tailrace.testing import serve
from tests.check.servers import (
    TransformingModel,
    format_call,
    get_diagnoses,
    get_faults,
    get_final_choice,
    get_messages,
    get_verdicts,
    is_truncated,
    run_probes,
    run_proxy,
)
from tests.check.test_faulty_servers import drop_call, mutate_arguments
from tests.check.test_markup import COMMON_DIALECTS

QUOTING_PROBES = ["file that quotes markup", "file that quotes a call"]


@pytest.mark.parametrize(
    ("api", "field_name"), [("chat", "response_format"), ("responses", "text"), ("messages", "output_config")]
)
def test_ignored_answer_schema_is_detected(plain_url, api, field_name):
    with run_proxy(plain_url, ignored_fields=[field_name]) as url:
        report = run_probes(url, api, only=["answer with a schema"])
    assert (get_faults(report), get_diagnoses(report)) == ({Fault.SCHEMA_IGNORED}, [diagnoses.SCHEMA_IGNORED])


def test_json_answer_must_validate(plain_url):
    def mutate(exchange):
        for message in get_messages(exchange):
            message["content"] = message.get("content", "").replace("greet", "meet")

    with run_proxy(plain_url, mutate) as url:
        assert Fault.SCHEMA_IGNORED in get_faults(run_probes(url, only=["answer with a schema"]))


def test_ignored_strict_tool_is_detected(plain_url):
    with run_proxy(
        plain_url, lambda exchange: mutate_arguments(exchange, lambda text: text.replace("red", "purple"))
    ) as url:
        report = run_probes(url, only=["strict tool"])
    assert get_faults(report) == {Fault.STRICT_IGNORED}
    assert "'purple' is not one of" in report.results[0].faults[0].evidence[0]


def test_explicit_schema_rejection_is_not_a_fault(plain_url):
    with run_proxy(plain_url, lambda exchange: exchange.reject_request(400, "schemas are not supported")) as url:
        report = run_probes(url, only=["answer with a schema", "strict tool"])
    assert (get_faults(report), get_verdicts(report)["strict tool"]) == (set(), "inconclusive")


def is_quoting_request(exchange):
    return probe_types.QUOTED_END in json.dumps(exchange.request) and not is_truncated(exchange)


def end_call_at_quoted_end_tag(exchange):
    drop_call(exchange)
    get_messages(exchange)[-1]["content"] = f', {probe_types.QUOTED_END}"}}}}\n</tool_call>'


def return_call_as_text(exchange):
    drop_call(exchange)
    line = exchange.request["messages"][0]["content"].splitlines()[-1]
    get_messages(exchange)[-1]["content"] = format_call("write_file", path="a.md", content=line)


def drop_call_in_stream(exchange):
    if exchange.is_streamed:
        drop_call(exchange)


def truncate_file_at_first_tag(exchange):
    mutate_arguments(exchange, lambda arguments: arguments.partition("<")[0] + '"}')
    assert get_final_choice(exchange)["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    "mutate",
    [
        end_call_at_quoted_end_tag,
        return_call_as_text,
        drop_call_in_stream,
        truncate_file_at_first_tag,
    ],
)
def test_server_misparsing_quoted_markup_has_one_problem(plain_url, mutate):
    with run_proxy(plain_url, lambda exchange: is_quoting_request(exchange) and mutate(exchange)) as url:
        report = run_probes(url, only=QUOTING_PROBES)
    assert [get_verdicts(report)[probe] for probe in QUOTING_PROBES] == ["fail", "fail"]
    assert get_diagnoses(report) == [diagnoses.QUOTES_MISREAD]


WEAK_MODELS = {
    "leaves the tags out": lambda answer: answer.replace("<think> and </think>", "1 and 2"),
    "stops at the quoted closer": lambda answer: answer.partition("</tool_call>")[0] + "</tool_call>",
    "forgets a brace": lambda answer: answer.replace('"}}\n', '" "x\n'),
    "only repeats the line": lambda answer: f'I wrote "{probe_types.QUOTED_TAGS}"',
    "calls another tool": lambda answer: format_call("get_time"),
}


@pytest.mark.parametrize("weakness", WEAK_MODELS)
def test_model_copy_error_is_not_a_server_fault(weakness):
    with serve(
        TransformingModel(lambda answer: WEAK_MODELS[weakness](answer) if "<think>" in answer else answer)
    ) as url:
        report = run_probes(url, only=QUOTING_PROBES[:1])
    assert (get_faults(report), get_verdicts(report)[QUOTING_PROBES[0]]) == (set(), "inconclusive")


@pytest.mark.parametrize("dialect", COMMON_DIALECTS)
@pytest.mark.parametrize("line", [probe_types.QUOTED_TAGS, probe_types.QUOTED_CALL], ids=QUOTING_PROBES)
def test_quoted_files_parse_in_every_common_dialect(dialect, line):
    values = {"path": "a.md", "content": line}
    serialized = write_reply(get_dialect(dialect), calls=[Call("write_file", json.dumps(values), "complete")])
    assert line in serialized
    (parsed_call,) = parse(serialized, dialect, tools=probe_types.TOOLS).calls
    assert (parsed_call.status, json.loads(parsed_call.arguments)) == ("complete", values)
