"""Vercel's AI SDK runs a tool loop through its default OpenAI provider, which uses the Responses API."""

import json
import subprocess
from pathlib import Path

import pytest

from tailrace.testing import ScriptedEngine, serve
from tests.agent_config.agent_runner import install_programs
from tests.apis.responses.conftest import TEMPLATE
from tests.http_client import TIDE_CALL

pytestmark = pytest.mark.heavy

LOOP_SCRIPT = Path(__file__).with_name("vercel_loop.mjs")


def run_vercel_loop(url, mode, options):
    bin_directory = install_programs("cli")
    # Read from standard input, so that imports resolve in the installation directory.
    command = [bin_directory / "node", "--input-type=module", "-", url, mode, json.dumps(options)]
    script = LOOP_SCRIPT.read_text(encoding="utf-8")
    process = subprocess.run(
        command, input=script, cwd=bin_directory, env={}, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("mode", ["generate", "stream"])
@pytest.mark.parametrize("options", [{}, {"store": False}], ids=["default", "no store"])
def test_second_step_prompt_contains_first_step_output(mode, options):
    engine = ScriptedEngine(f"<think>Moon</think>Looking.{TIDE_CALL}", "At 06:10.")
    with serve(engine, chat_template=TEMPLATE) as url:
        assert run_vercel_loop(url, mode, options) == {"text": "At 06:10.", "warnings": []}
    assert 'assistant: (Moon) Looking. tide_table{"port": "Oban"};\ntool: 06:10;' in engine.prompts[1]
