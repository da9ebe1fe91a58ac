"""How many times each client shows the reasoning under `--reasoning-field both`, which decides the default."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.agent_config.agent_runner import OPENCODE, PI, QWEN, install_programs, run_agent
from tests.agent_config.scripted_server import TriggeredEngine, build_chunked_script, serve_scripted

pytestmark = pytest.mark.heavy

REASONING = "The moon decides."
SCRIPT = build_chunked_script(f"<think>{REASONING}</think>At noon.")
AGENTS = [  # each prints the final message's reasoning on one line
    replace(OPENCODE, arguments="run --thinking"),
    replace(PI, arguments="--no-session --mode json --print"),
    replace(QWEN, arguments="--output-format json"),
]


@pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: agent.name)
def test_agent_shows_reasoning_once(agent, notes_path):
    with serve_scripted(TriggeredEngine(agent.trigger, SCRIPT), reasoning_field="both") as url:
        output = run_agent(agent, url, notes_path.parent, "When is high tide?").stdout
    lines = [line for line in output.splitlines() if REASONING in line]
    final_lines = lines[-1:] if agent.name == "pi" else lines  # pi repeats the message in each of its events
    assert "".join(final_lines).count(REASONING) == 1, output


def test_only_streaming_openai_agents_duplicates_reasoning(tmp_path):
    command = [install_programs("frameworks") / "python", Path(__file__).with_name("reasoning_clients.py")]
    with serve_scripted(TriggeredEngine("Tide?", *[SCRIPT] * 4), reasoning_field="both") as url:
        output = subprocess.check_output([*command, url], env={"HOME": str(tmp_path)}, timeout=300)
    assert json.loads(output) == {
        "openai-agents stream": [REASONING, REASONING],  # in `summary` and in `content`, so `both` is not the default
        "openai-agents whole": [REASONING],
        "pydantic-ai stream": [REASONING],
        "pydantic-ai whole": [REASONING],
    }
