"""Real clients complete a tool loop that depends on stored state."""

import subprocess
from typing import NamedTuple

import pytest

from tailrace.apis.responses.state import TurnState
from tailrace.testing import ScriptedEngine, serve
from tests.agent_config.agent_runner import CODEX, CODEX_SETTINGS, run_agent
from tests.agent_config.scripted_server import KEY, TriggeredEngine, build_chunked_script, serve_scripted
from tests.agent_config.test_python_examples import CALL, EXAMPLES, REPLY, TEXT, run_example
from tests.agent_config.test_real_agents import TASK, assert_written, build_write_reply
from tests.agent_config.test_vercel import run_vercel_loop
from tests.apis.responses.conftest import TEMPLATE
from tests.cli.serve_process import TAILRACE_EXECUTABLE, read_banner
from tests.http_client import TIDE_CALL

pytestmark = pytest.mark.heavy


class SavedTurn(NamedTuple):
    response: dict
    input_items: list
    is_websocket: bool


@pytest.fixture
def saved_turns(monkeypatch):
    """The turns that an in-process server finishes."""
    turns, save_response = [], TurnState.save_response

    async def record_turn(state, response):
        turns.append(SavedTurn(response, state.input_items, state._context.connection is not None))
        await save_response(state, response)

    monkeypatch.setattr(TurnState, "save_response", record_turn)
    return turns


def test_openai_agents_sends_only_the_tool_result(notes_path, saved_turns):
    example = EXAMPLES["OpenAI Agents SDK"].replace("agent, TASK", "agent, TASK, auto_previous_response_id=True")
    engine = TriggeredEngine(CALL.name, build_chunked_script(REPLY))
    process = run_example(example, engine, notes_path.parent)
    assert process.stdout.endswith("All done.\n"), process.stderr
    assert notes_path.read_bytes() == TEXT.encode()
    first, second = saved_turns
    assert second.response["previous_response_id"] == first.response["id"]
    assert [item["type"] for item in second.input_items] == ["function_call_output"]
    assert "Writing them." in engine.prompts[1]


def test_codex_continues_over_a_websocket(notes_path, saved_turns):
    engine = TriggeredEngine(CODEX.trigger, build_chunked_script(build_write_reply(CODEX, notes_path)))
    overrides = {CODEX_SETTINGS: {"model_providers": {"tailrace": {"supports_websockets": True}}}}
    with serve_scripted(engine, key=KEY) as url:
        process = run_agent(CODEX, url, notes_path.parent, TASK, key=KEY, overrides=overrides)
    assert_written(notes_path, process, engine)
    assert all(turn.is_websocket for turn in saved_turns)
    assert saved_turns[-1].response["previous_response_id"] == saved_turns[-2].response["id"]
    assert TASK in engine.prompts[1]


def test_vercel_references_resolve_with_four_workers():
    engine = ScriptedEngine()
    with serve(engine, chat_template=TEMPLATE) as upstream_url:
        flags = ["--upstream", upstream_url, "--upstream-kind", "chat", "--workers", "4", "--port", "0"]
        with subprocess.Popen([TAILRACE_EXECUTABLE, "serve", *flags], stdout=subprocess.PIPE, text=True) as process:
            try:
                url = read_banner(process.stdout).partition("Base URL")[2].split()[0]
                for mode in ("generate", "stream") * 3:
                    engine.add(f"<think>Moon</think>Looking.{TIDE_CALL}", "At 06:10.")
                    assert run_vercel_loop(url, mode, {}) == {"text": "At 06:10.", "warnings": []}
                    assert 'assistant: (Moon) Looking. tide_table{"port": "Oban"};\ntool: 06:10;' in engine.prompts[-1]
            finally:
                process.terminate()
