"""`tailrace check --request`."""

import json

import pytest

from tailrace.check import probe_types
from tailrace.check.client import APIS, CheckClient
from tailrace.check.custom_request import load_custom_request
from tailrace.check.run import run_check
from tailrace.cli import main
from tailrace.records.schema import Omission, Record, encode_record
from tailrace.testing import serve
from tests.check.servers import (
    FakeModel,
    format_call,
    get_faults,
    get_final_choice,
    get_messages,
    get_verdicts,
    run_proxy,
)
from tests.check.test_faulty_servers import drop_call

SHELL = {"name": "shell", "description": "Run it.", "parameters": {"type": "object", "properties": {"cmd": {}}}}
LIST_REQUEST = probe_types.ProbeRequest("List my files.", 500, tools=(SHELL,))
BODY = APIS["chat"].build_body(LIST_REQUEST) | {"model": "mine", "stream": True, "temperature": 0.7, "seed": 3}


class FixedOutputModel(FakeModel):
    def get_answer(self, job):
        return ""


@pytest.fixture(scope="module")
def shell_url():
    with serve(FixedOutputModel(format_call("shell", cmd="ls -la /srv/www"))) as url:
        yield url


@pytest.fixture
def save_request(tmp_path):
    def save(content):
        file = tmp_path / "request.json"
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return file

    return save


def build_record(route="/v1/chat/completions", request=BODY, **fields):
    return encode_record(Record(id="r", time="", route=route, status=200, request=request, **fields))


def check_custom_request(url, file):
    custom_request = load_custom_request(file, None)
    return run_check(CheckClient(url, custom_request.api), quick=True, custom_request=custom_request.request)


@pytest.mark.parametrize("api", APIS)
def test_request_is_sent_on_its_api_and_truncated(shell_url, save_request, api):
    report = check_custom_request(shell_url, save_request(APIS[api].build_body(LIST_REQUEST)))
    assert (report.client.api, report.exit_status) == (api, 0)
    assert get_verdicts(report)["your request"] == get_verdicts(report)["cut in the arguments"] == "pass"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("choice", ["auto", "none", "required", "paint"])
def test_request_constraints_are_parsed_on_every_api(save_request, api, choice):
    tool, schema = probe_types.STRICT_TOOL, probe_types.GREETING_SCHEMA
    original = probe_types.ProbeRequest("Hi.", 77, choice, single_call=True, tools=(tool,), schema=schema)
    loaded = load_custom_request(save_request(APIS[api].build_body(original)), None).request
    assert (loaded.max_tokens, loaded.tool_choice, loaded.single_call, loaded.schema) == (77, choice, True, schema)
    assert loaded.tools == ({"name": "paint", "parameters": tool["parameters"], "strict": True},)


def test_record_detects_leaked_call_to_custom_request_tool(shell_url, save_request, capsys):
    sent = []

    def leak_call(exchange):
        sent.append(exchange.request)
        if get_final_choice(exchange)["finish_reason"] == "tool_calls":
            drop_call(exchange)
            get_messages(exchange)[-1]["content"] = format_call("shell", cmd="ls")

    file = save_request(build_record(omitted=[Omission("request", "An image was left out.")]))
    with run_proxy(shell_url, leak_call, models=["other", "mine"]) as url:
        assert main(["check", url, "--request", str(file)]) == 1
    out, err = capsys.readouterr()
    assert "1. Tool calls arrive as text (high harm)" in out
    assert err.index("An image was left out.") < err.index("determinism")
    assert sent[0] == BODY | {"stream": False, "temperature": 0}


def test_token_limit_keeps_request_field_name(save_request, shell_url):
    body = {"messages": BODY["messages"], "max_completion_tokens": 99.0}
    curl = CheckClient(shell_url).format_curl(
        load_custom_request(save_request(body), None).request.truncate_at(5), stream=False
    )
    assert '"max_completion_tokens":5' in curl
    assert "max_tokens" not in curl


def test_answer_quoting_markup_is_not_a_fault(save_request):
    with serve(
        FixedOutputModel(f"A turn ends with </s>, or `<|im_end|>`. So:\n```\n{format_call('shell')}\n```\nDone.")
    ) as url:
        report = check_custom_request(
            url, save_request(BODY | {"messages": [{"role": "user", "content": "What is </s>?"}]})
        )
    assert (report.exit_status, get_verdicts(report)["cut in the name"]) == (0, "inconclusive")


def test_a_call_to_a_custom_tool_is_not_lost(save_request):
    with serve(FixedOutputModel(format_call("patch", input="*** Begin Patch"))) as url:
        report = check_custom_request(
            url, save_request({"input": "Go.", "tools": [{"type": "custom", "name": "patch"}]})
        )
    assert (get_faults(report), get_verdicts(report)["your request"]) == (set(), "pass")


def test_a_reference_in_a_schema_is_never_fetched(shell_url, save_request, monkeypatch):
    fetched = []
    monkeypatch.setattr("urllib.request.urlopen", fetched.append)
    with run_proxy(shell_url, ignored_fields=["response_format", "tools"], mutate=answer_with_json) as url:
        body = APIS["chat"].build_body(probe_types.ProbeRequest("Hi.", 50, schema={"$ref": f"{url}/schema"}))
        assert not get_faults(check_custom_request(url, save_request(body)))
    assert not fetched


def answer_with_json(exchange):
    for message in get_messages(exchange):
        message["content"] = ""
    get_messages(exchange)[0]["content"], get_final_choice(exchange)["finish_reason"] = "{}", "stop"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"messages": [', "is not JSON"),
        (b"\xff\xff\xff", "is not JSON"),
        ([BODY], "neither a record nor a request"),
        ({"prompt": "Hi."}, "neither a record nor a request"),
        (BODY | {"max_tokens": "500"}, "max_tokens must be a positive integer"),
        ({"tailrace_record": 99}, "upgrade tailrace"),
        (build_record(request=None), "does not hold its request"),
        (build_record("/v1/completions"), "no tool calls to check"),
        (build_record("/v1/messages"), "leave out --api chat"),
        ({"input": "Hi.", "tools": [{"type": "mcp"}]}, "would act on it each time"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_file_exits_2_with_one_line(shell_url, save_request, capsys, content, message):
    assert main(["check", shell_url, "--api", "chat", "--request", str(save_request(content))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
