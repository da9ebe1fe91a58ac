"""Real coding agents write a file through the server, from scripted output."""

import json
from dataclasses import replace

import pytest

from tailrace.dialects.registry import get_dialect
from tailrace.dialects.writer import write_reply
from tailrace.parsing.reply import Call
from tailrace.testing import Script
from tests.agent_config import agent_runner
from tests.agent_config.agent_runner import CLAUDE, CODEX, OPENCODE, PI, QWEN, run_agent
from tests.agent_config.scripted_server import (
    KEY,
    SPECIAL_CHARACTER_NAME,
    TEXT,
    TriggeredEngine,
    build_chunked_script,
    build_truncated_script,
    serve_scripted,
)

pytestmark = pytest.mark.heavy

TASK = "Write the tide notes."
REASONING = "The notes belong in a file."
DIALECTS = ["hermes", "qwen3-coder", "gemma4"]  # arguments as JSON, as raw values in tags, and in Gemma's notation

TIMEOUT_MS = 3000
PREFILL_SECONDS = 10
SHORT_TIMEOUTS = {
    agent_runner.CODEX_SETTINGS: {
        "model_providers": {"tailrace": {"stream_idle_timeout_ms": TIMEOUT_MS, "stream_max_retries": 0}}
    },
    agent_runner.OPENCODE_SETTINGS: {
        "provider": {"tailrace": {"options": {"headerTimeout": TIMEOUT_MS, "chunkTimeout": TIMEOUT_MS}}}
    },
    agent_runner.PI_SETTINGS: {"retry": {"provider": {"timeoutMs": TIMEOUT_MS}}},
}


def parametrize_agents(*agents):
    return pytest.mark.parametrize("agent", agents, ids=lambda agent: agent.name)


def build_write_reply(agent, path, dialect="hermes"):
    call = Call(agent.tool, json.dumps(agent.build_write_arguments(path, TEXT)), "complete")
    return write_reply(get_dialect(dialect), reasoning=REASONING, content="Writing them.", calls=[call])


def assert_written(notes_path, process, engine):
    assert process.returncode == 0, process.stdout
    assert notes_path.read_bytes() == TEXT.encode(), process.stdout
    assert "All done." in process.stdout
    assert len(engine.prompts) == 2, "expected one request for the call and one for its result, with no retry"


def assert_nothing_written(notes_path, process, engine):
    assert engine.prompts, process.stdout
    assert list(notes_path.parent.iterdir()) == [], process.stdout


def build_pi_api_settings(api, url):
    base_url = url if api == "anthropic-messages" else f"{url}/v1"
    return {agent_runner.PI_MODELS: {"providers": {"tailrace": {"api": api, "baseUrl": base_url}}}}


@parametrize_agents(CLAUDE, CODEX, PI, OPENCODE, QWEN)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_file_is_written_byte_for_byte(agent, dialect, notes_path):
    engine = TriggeredEngine(agent.trigger, build_chunked_script(build_write_reply(agent, notes_path, dialect)))
    with serve_scripted(engine, dialect) as url:
        process = run_agent(agent, url, notes_path.parent, TASK)
    assert_written(notes_path, process, engine)


@parametrize_agents(CLAUDE, CODEX, PI, OPENCODE, QWEN)
def test_api_key_and_special_characters_in_model_name(agent, notes_path):
    engine = TriggeredEngine(agent.trigger, build_write_reply(agent, notes_path))
    with serve_scripted(engine, name=SPECIAL_CHARACTER_NAME, key=KEY) as url:
        process = run_agent(agent, url, notes_path.parent, TASK, key=KEY)
    assert_written(notes_path, process, engine)


@pytest.mark.parametrize(  # `test_recovery_matrix` covers hermes for the other agents
    ("agent", "dialect"), [(CODEX, "qwen3-coder"), (PI, "qwen3-coder"), (QWEN, "hermes")], ids=["codex", "pi", "qwen"]
)
def test_truncated_call_writes_no_file(agent, dialect, notes_path):
    engine = TriggeredEngine(agent.trigger, build_truncated_script(build_write_reply(agent, notes_path, dialect)))
    with serve_scripted(engine, dialect) as url:
        process = run_agent(agent, url, notes_path.parent, TASK)
    assert_nothing_written(notes_path, process, engine)


def test_pi_reports_truncated_call_in_live_mode(notes_path):
    live = {agent_runner.PI_MODELS: {"providers": {"tailrace": {"headers": {"Tailrace-Calls": "live"}}}}}
    engine = TriggeredEngine(PI.trigger, build_truncated_script(build_write_reply(PI, notes_path)))
    with serve_scripted(engine) as url:
        process = run_agent(PI, url, notes_path.parent, TASK, overrides=live)
    assert_nothing_written(notes_path, process, engine)
    assert "was not executed" in engine.prompts[-1]


@parametrize_agents(CODEX, PI, OPENCODE)
def test_keep_alives_prevent_timeout_during_prefill(agent, notes_path):
    engine = TriggeredEngine(agent.trigger, Script(build_write_reply(agent, notes_path), delay=PREFILL_SECONDS))
    with serve_scripted(engine, keep_alive_seconds=0.25) as url:
        process = run_agent(agent, url, notes_path.parent, TASK, overrides=SHORT_TIMEOUTS)
    assert_written(notes_path, process, engine)


@parametrize_agents(CODEX, OPENCODE)  # pi's timeout covers only the response headers
def test_prefill_times_out_without_keep_alives(agent, notes_path):
    engine = TriggeredEngine(agent.trigger, Script(build_write_reply(agent, notes_path), delay=PREFILL_SECONDS))
    with serve_scripted(engine, keep_alive_seconds=300) as url:
        process = run_agent(agent, url, notes_path.parent, TASK, overrides=SHORT_TIMEOUTS)
    assert_nothing_written(notes_path, process, engine)


@parametrize_agents(QWEN)  # `test_recovery_matrix` covers the other agents
def test_agent_recovers_from_unknown_tool_call(agent, notes_path):
    engine = TriggeredEngine(
        agent.trigger,
        build_write_reply(replace(agent, tool="scribble"), notes_path),
        build_write_reply(agent, notes_path),
    )
    with serve_scripted(engine) as url:
        process = run_agent(agent, url, notes_path.parent, TASK)
    assert notes_path.read_bytes() == TEXT.encode(), process.stdout


class TestCodexCustomTool:
    """codex offers `apply_patch` as a custom tool, but only to a model whose name it knows."""

    def run_codex(self, build_script, notes):
        added = "".join(f"+{line}" for line in TEXT.splitlines(keepends=True))
        patch = f"*** Begin Patch\n*** Add File: {notes.name}\n{added}*** End Patch\n"
        patch_agent = replace(CODEX, tool="apply_patch", build_write_arguments=lambda path, text: {"input": patch})
        engine = TriggeredEngine(CODEX.trigger, build_script(build_write_reply(patch_agent, notes)))
        with serve_scripted(engine, name="gpt-5.5") as url:
            return run_agent(CODEX, url, notes.parent, TASK), engine

    def test_the_file_is_written(self, notes_path):
        assert_written(notes_path, *self.run_codex(build_chunked_script, notes_path))

    def test_truncated_call_writes_no_file(self, notes_path):
        assert_nothing_written(notes_path, *self.run_codex(build_truncated_script, notes_path))


@pytest.mark.parametrize("api", ["openai-responses", "anthropic-messages"])
class TestPiOtherApis:
    def test_the_file_is_written(self, api, notes_path):
        engine = TriggeredEngine(PI.trigger, build_chunked_script(build_write_reply(PI, notes_path)))
        with serve_scripted(engine) as url:
            process = run_agent(PI, url, notes_path.parent, TASK, overrides=build_pi_api_settings(api, url))
        assert_written(notes_path, process, engine)

    def test_truncated_call_writes_no_file(self, api, notes_path):
        engine = TriggeredEngine(PI.trigger, build_truncated_script(build_write_reply(PI, notes_path)))
        with serve_scripted(engine) as url:
            process = run_agent(PI, url, notes_path.parent, TASK, overrides=build_pi_api_settings(api, url))
        assert_nothing_written(notes_path, process, engine)
        assert "All done." in process.stdout


@pytest.mark.parametrize("package", ["@ai-sdk/openai", "@ai-sdk/anthropic"])
def test_opencode_writes_the_file_on_the_other_apis(package, notes_path):
    engine = TriggeredEngine(OPENCODE.trigger, build_chunked_script(build_write_reply(OPENCODE, notes_path)))
    overrides = {agent_runner.OPENCODE_SETTINGS: {"provider": {"tailrace": {"npm": package}}}}
    with serve_scripted(engine) as url:
        process = run_agent(OPENCODE, url, notes_path.parent, TASK, overrides=overrides)
    assert_written(notes_path, process, engine)
