"""`tailrace check` as a user runs it."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest

from tailrace.cli import main
from tests.check.servers import get_messages, is_truncated, run_proxy

KEY = "s3cret-key"


def inject_truncated_content(text):
    def mutate(exchange):
        if exchange.is_streamed and is_truncated(exchange):
            get_messages(exchange)[0]["content"] = text

    return mutate


def test_valid_server_exits_0_with_progress_table_and_json(plain_url, tmp_path, capsys):
    file = tmp_path / "report.json"
    assert main(["check", plain_url.removesuffix("/v1"), "--quick", "--json", str(file)]) == 0
    out, err = capsys.readouterr()
    report = json.loads(file.read_text())
    assert re.match(r"\[1/20\] determinism\n\[2/20\] plain reply, about \d+ \w+ left\n", err)
    assert out.splitlines()[-1].startswith("No faults found. 20 passed, 0 failed, 1 not shown")
    assert (report["url"], report["model"], report["exit_status"]) == (plain_url, "scripted", 0)
    assert all(probe["name"] in out for probe in report["probes"])
    assert (report["problems"], report["obstacle"]) == ([], "")


def test_fault_does_not_hide_inconclusive_required_probe(plain_url, tmp_path, capsys):
    file = tmp_path / "report.json"
    with run_proxy(plain_url, ignored_fields=["max_tokens", "tool_choice"]) as url:
        assert main(["check", url, "--quick", "--json", str(file)]) == 1
    assert "Could not judge the rest: the server ignores the token limit" in capsys.readouterr().out
    assert json.loads(file.read_text())["obstacle"] == "the server ignores the token limit"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_url_may_include_api_route(plain_url):
    assert main(["check", f"{plain_url}/chat/completions", "--quick"]) == 0


def test_curl_command_omits_key_and_reproduces_request(plain_url, tmp_path, capsys):
    received = []

    def mutate(exchange):
        received.append((exchange.request, exchange.headers["Authorization"]))
        inject_truncated_content("extra")(exchange)

    with run_proxy(plain_url, mutate, models=["it's $(touch here) `a` \\ !"]) as url:
        assert main(["check", url, "--quick", "--api-key", KEY, "--json", str(tmp_path / "report.json")]) == 1
        out = capsys.readouterr().out
        line = next(line for line in out.splitlines() if line.startswith("  curl "))
        environment = {"PATH": os.environ["PATH"], "TAILRACE_CHECK_KEY": KEY}
        process = subprocess.run(["sh", "-c", line], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "streamed:     content 'extra" in out
    assert "extra" in process.stdout
    assert received[-1] in received[:-1]
    assert KEY not in out + (tmp_path / "report.json").read_text()
    assert not (tmp_path / "here").exists()


def test_server_text_is_escaped(plain_url, capsys):
    control_text = "\x1b[2J\x9b\u202e[/bold]:smile:\ud800"
    with run_proxy(
        plain_url, inject_truncated_content(control_text), ignored_fields=["model"], models=[control_text]
    ) as url:
        assert main(["check", url, "--quick"]) == 1
    out = capsys.readouterr().out
    assert out.replace("\n", "").isprintable()
    assert out.count(r"\x1b[2J\x9b\u202e[/bold]:smile:\ud800") > 1


def test_key_echoed_by_server_is_redacted(plain_url, capsys):
    with run_proxy(plain_url, lambda exchange: exchange.reject_request(401, f"bad key {KEY}")) as url:
        assert main(["check", url, "--api-key", KEY]) == 2
    err = capsys.readouterr().err
    assert "bad key [key]" in err
    assert KEY not in err


def test_no_redirect_is_followed_and_no_proxy_is_used(plain_url, monkeypatch, capsys):
    other_requests = []
    with run_proxy(plain_url, other_requests.append) as other_url:

        def redirect(exchange):
            exchange.status, exchange.reply_headers = 307, {"Location": f"{other_url}/chat/completions"}

        for variable in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(variable, other_url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        with run_proxy(plain_url, redirect) as url:
            assert main(["check", url]) == 2
    assert "redirects" in capsys.readouterr().err
    assert not other_requests


def test_rate_limit_keeps_earlier_results(plain_url, capsys):
    with run_proxy(
        plain_url, lambda exchange: "parallel_tool_calls" in exchange.request and exchange.reject_request(429, "busy")
    ) as url:
        assert main(["check", url, "--quick", "--max-wait", "0"]) == 2
    assert "Could not judge: the server rejected a request: HTTP 429" in capsys.readouterr().out


def test_several_models_require_model_option(plain_url, capsys):
    with run_proxy(plain_url, models=["one", "two"]) as url:
        assert main(["check", url]) == 2
        assert "give --model, one of one, two" in capsys.readouterr().err
        assert main(["check", url, "--quick", "--model", "two"]) == 0


def test_connection_refused_exits_2(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["check", f"127.0.0.1:{unused.getsockname()[1]}"]) == 2
    assert "refused" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ftp://{host}", "BASE_URL"),
        ("http://user:hunter2@{host}", "no password"),
        ("http://{host}?key=hunter2", "or query"),
        ("{host} --api-key hunter2é", "printable ASCII"),
        ("{host} --api soap", "--api"),
        ("{host} --json no/such/directory/report.json", "directory no/such/directory does not exist"),
    ],
)
def test_bad_input_exits_2_with_one_line(plain_url, capsys, arguments, message):
    assert main(["check", *arguments.format(host=plain_url.removeprefix("http://")).split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "hunter2" not in line
