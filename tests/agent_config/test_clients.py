"""Checks the output of `connect` with the parsers and the shell that will read it."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path
from typing import get_args

import pytest

from tailrace.agent_config.clients import CONFIG_BUILDERS
from tailrace.cli.connect import AgentName
from tests.agent_config.connect_output import run_connect
from tests.agent_config.scripted_server import KEY, SPECIAL_CHARACTER_NAME, serve_scripted

every_client = pytest.mark.parametrize("client", CONFIG_BUILDERS)


@pytest.fixture(scope="module")
def url():
    with serve_scripted(name=SPECIAL_CHARACTER_NAME, context_length=40_000) as url:
        yield url


def capture_invocation(command, program, directory):
    """Run `command` with a stub for `program`, and return the arguments and the environment that it receives."""
    stub = directory / program
    stub.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\" --; env\n")
    stub.chmod(0o755)
    environment = {"PATH": f"{directory}{os.pathsep}{os.defpath}", "HOME": str(directory), "TAILRACE_API_KEY": KEY}
    lines = subprocess.check_output(command, shell=True, env=environment, encoding="utf-8").splitlines()
    separator_index = lines.index("--")
    return lines[:separator_index], dict(line.split("=", 1) for line in lines[separator_index + 1 :])


def test_client_choices_match_config_builders():
    assert set(get_args(AgentName)) == CONFIG_BUILDERS.keys()


def test_codex_config(url):
    settings = tomllib.loads(run_connect("codex", url).files[".codex/config.toml"])
    assert (settings["model"], settings["model_context_window"]) == (SPECIAL_CHARACTER_NAME, 40_000)
    provider = settings["model_providers"][settings["model_provider"]]
    assert provider == {"name": "tailrace", "base_url": f"{url}/v1", "wire_api": "responses"}


def test_claude_config(url, tmp_path):
    _, environment = capture_invocation(run_connect("claude", url).command, "claude", tmp_path)
    assert environment["ANTHROPIC_BASE_URL"] == url
    assert {value for name, value in environment.items() if name.endswith("_MODEL")} == {SPECIAL_CHARACTER_NAME}
    assert (environment["ANTHROPIC_AUTH_TOKEN"], environment["ANTHROPIC_API_KEY"]) == ("none", "")
    assert environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "40000"
    assert int(environment["API_TIMEOUT_MS"]) >= int(environment["CLAUDE_STREAM_IDLE_TIMEOUT_MS"]) > 600_000


def test_claude_reads_key_from_environment(tmp_path):
    with serve_scripted(key=KEY) as url:
        _, environment = capture_invocation(run_connect("claude", url, "--api-key", KEY).command, "claude", tmp_path)
    assert environment["ANTHROPIC_AUTH_TOKEN"] == KEY


def test_opencode_config(url):
    (text,) = run_connect("opencode", url).files.values()
    assert not re.search(r"\{(env|file):", text)
    settings = json.loads(text)
    ((name, model),) = settings["provider"]["tailrace"]["models"].items()
    assert settings["model"] == settings["small_model"] == f"tailrace/{name}"
    assert model["limit"] == {"context": 40_000, "output": 10_000}


def test_pi_config(url, tmp_path):
    connect_output = run_connect("pi", url)
    provider = json.loads(connect_output.files[".pi/agent/models.json"])["providers"]["tailrace"]
    assert [(model["id"], model["contextWindow"]) for model in provider["models"]] == [(SPECIAL_CHARACTER_NAME, 40_000)]
    assert sum(json.loads(connect_output.files[".pi/agent/settings.json"])["compaction"].values()) < 40_000
    assert capture_invocation(connect_output.command, "pi", tmp_path)[0] == [
        "--provider",
        "tailrace",
        "--model",
        SPECIAL_CHARACTER_NAME,
    ]


def test_qwen_config(url, tmp_path):
    connect_output = run_connect("qwen", url)
    (text,) = connect_output.files.values()
    assert "$" not in text
    settings = json.loads(text)
    (provider,) = settings["modelProviders"]["openai"]
    assert (provider["id"], provider["generationConfig"]) == (settings["model"]["name"], {"contextWindowSize": 40_000})
    assert capture_invocation(connect_output.command, "qwen", tmp_path)[1][provider["envKey"]] == "none"


@every_client
def test_output_names_key_variable_without_printing_key(client):
    with serve_scripted(key=KEY) as url:
        connect_output = run_connect(client, url, "--api-key", KEY)
    assert KEY not in connect_output.text
    assert "TAILRACE_API_KEY" in "".join([*connect_output.files.values(), connect_output.command])


@every_client
def test_client_needs_no_serve_flag_or_header(client, url):
    assert not re.search("tailrace serve|Tailrace-", run_connect(client, url).text)


@every_client
def test_connect_writes_no_files(client, url, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    run_connect(client, url)
    assert list(tmp_path.iterdir()) == []


def test_short_context_prints_warning():
    with serve_scripted(context_length=8192) as url:
        assert "--context-length" in run_connect("codex", url).text
        assert "--context-length" not in run_connect("pi", url).text


def test_manual_matches_connect_output():
    page = (Path(__file__).parents[2] / "docs/agents.md").read_text(encoding="utf-8")
    with serve_scripted(name="ibm-granite/granite-4.0-350m", context_length=32768) as url:
        ((path, settings),) = run_connect("codex", url).files.items()
    assert f"~/{path}" in page
    assert settings.replace(url, "http://127.0.0.1:8000").strip() in page


def test_pi_api_key_references_variable():
    with serve_scripted(key=KEY) as url:
        models = json.loads(run_connect("pi", url, "--api-key", KEY).files[".pi/agent/models.json"])
    assert models["providers"]["tailrace"]["apiKey"] == "$TAILRACE_API_KEY"
