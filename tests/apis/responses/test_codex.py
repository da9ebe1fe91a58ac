"""Real codex executes custom and namespaced tool calls, and never a truncated one."""

import json
from dataclasses import replace

import pytest

from tests.agent_config.agent_runner import CODEX, CODEX_SETTINGS, run_agent
from tests.agent_config.scripted_server import TriggeredEngine, build_chunked_script, serve_scripted

pytestmark = pytest.mark.heavy

MODEL = "gpt-5.5"  # codex offers its custom tool only to a model that it knows
LINE = '  é "spring" 🌊\n'
PATCH = f"*** Begin Patch\n*** Add File: notes.txt\n+{LINE}*** End Patch\n"
NO_RETRIES = {CODEX_SETTINGS: {"model_providers": {"tailrace": {"stream_max_retries": 0}}}}


def format_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def run_codex(working_directory, script, name=MODEL):
    """Run codex, and return the prompts that the engine received."""
    working_directory.mkdir()
    engine = TriggeredEngine(CODEX.trigger, script)
    with serve_scripted(engine, name=name) as url:
        run_agent(CODEX, url, working_directory, "Write the tide notes.", overrides=NO_RETRIES)
    return engine.prompts


def test_a_custom_call_writes_the_file(tmp_path):
    run_codex(tmp_path / "work", build_chunked_script(format_call("apply_patch", input=PATCH)))
    assert (tmp_path / "work/notes.txt").read_bytes() == LINE.encode()


@pytest.mark.parametrize(("end", "attempt_count"), [("length", 1), ("stop", 2)], ids=["cut", "invalid"])
def test_incomplete_custom_call_is_not_executed(tmp_path, end, attempt_count):
    unclosed = format_call("apply_patch", input=PATCH).rpartition('"')[0]
    assert len(run_codex(tmp_path / "work", build_chunked_script(unclosed, end))) == attempt_count
    assert list((tmp_path / "work").iterdir()) == []


def test_namespaced_call_is_dispatched(tmp_path):
    script = build_chunked_script(format_call("multi_agent_v1__close_agent", target="nobody"))
    assert "invalid agent id nobody" in run_codex(tmp_path / "work", script, name="org/model")[-1]


def test_tool_search_loads_callable_tools(tmp_path):
    (tmp_path / "work").mkdir()
    close_call = format_call("multi_agent_v1__close_agent", target="nobody")
    engine = TriggeredEngine(CODEX.trigger, format_call("tool_search", query="close agent"), close_call)
    with serve_scripted(engine, name=MODEL) as url:
        run_agent(CODEX, url, tmp_path / "work", "Close the agent.", overrides=NO_RETRIES)
    assert ["multi_agent_v1__close_agent" in prompt for prompt in engine.prompts] == [False, True, True]
    assert "invalid agent id nobody" in engine.prompts[-1]


def test_sub_agent_receives_task(tmp_path):
    (tmp_path / "work").mkdir()
    spawn_call = format_call(
        "collaboration__spawn_agent", task_name="count", message="Count the boats.", fork_turns="none"
    )
    wait_call = format_call("collaboration__wait_agent", timeout_ms=10_000)
    engine = TriggeredEngine(
        CODEX.trigger, spawn_call, wait_call, wait_call
    )  # whichever agent asks first, the parent waits
    persistent_agent = replace(CODEX, arguments=CODEX.arguments.replace("--ephemeral", ""))  # for sub-agents
    with serve_scripted(engine) as url:
        overrides = {CODEX_SETTINGS: {"features": {"multi_agent_v2": True}}}
        run_agent(persistent_agent, url, tmp_path / "work", "Share the work.", overrides=overrides)
    assert any("Count the boats." in prompt for prompt in engine.prompts if "Share the work." not in prompt)
