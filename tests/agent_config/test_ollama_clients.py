"""Ollama's official clients and langchain-ollama complete a tool loop through Ollama's API."""

import subprocess
from pathlib import Path

import pytest

from tailrace.testing import Script
from tests.agent_config.agent_runner import install_programs
from tests.agent_config.scripted_server import (
    KEY,
    TEXT,
    TriggeredEngine,
    build_chunked_script,
    build_truncated_script,
    serve_scripted,
)
from tests.agent_config.test_python_examples import CALL, REPLY

pytestmark = pytest.mark.heavy

PYTHON_LOOPS = Path(__file__).with_name("ollama_loops.py")
JAVASCRIPT_LOOP = Path(__file__).with_name("ollama_loop.mjs")


def run_tool_loop(client_name, mode, engine, working_directory):
    """Return the client's output. The server sends keep-alives between the chunks."""
    bin_directory = install_programs("ollama")
    if client_name == "javascript":  # read from standard input, so that imports resolve in the installation directory
        command = [bin_directory / "node", "--input-type=module", "-", working_directory]
        options = {"cwd": bin_directory, "input": JAVASCRIPT_LOOP.read_text(encoding="utf-8")}
    else:
        command, options = [bin_directory / "python", PYTHON_LOOPS, client_name], {"cwd": working_directory}
    environment = {"HOME": str(working_directory.with_name("home")), "PYTHONUTF8": "1"}
    with serve_scripted(engine, key=KEY, keep_alive_seconds=0.01) as url:
        process = subprocess.run(
            [*command, url, KEY, mode], env=environment, capture_output=True, encoding="utf-8", timeout=300, **options
        )
    assert process.returncode == 0, process.stderr
    assert "invalid json" not in process.stderr
    return process.stdout


@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize("client_name", ["python", "javascript", "langchain"])
def test_the_file_is_written_byte_for_byte(client_name, mode, notes_path):
    engine = TriggeredEngine(CALL.name, build_chunked_script(REPLY), Script(["All ", "done."], delay=0.05))
    assert run_tool_loop(client_name, mode, engine, notes_path.parent) == "All done.\n"
    assert notes_path.read_bytes() == TEXT.encode()
    assert len(engine.prompts) == 2
    assert "Written." in engine.prompts[1]


def test_langchain_continues_after_truncated_call_and_writes_no_file(notes_path):
    engine = TriggeredEngine(CALL.name, build_truncated_script(REPLY))
    assert run_tool_loop("langchain", "stream", engine, notes_path.parent) == "All done.\n"
    assert not notes_path.exists()
