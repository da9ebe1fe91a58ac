"""Runs the Python examples in docs/agents.md unchanged, with the real libraries."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tailrace.dialects.registry import get_dialect
from tailrace.dialects.writer import write_reply
from tailrace.parsing.reply import Call
from tests.agent_config.agent_runner import install_programs
from tests.agent_config.scripted_server import (
    KEY,
    TEXT,
    TRUNCATED_TEXT,
    TriggeredEngine,
    build_chunked_script,
    build_truncated_script,
    serve_scripted,
)

pytestmark = pytest.mark.heavy

PAGE = (Path(__file__).parents[2] / "docs/agents.md").read_text(encoding="utf-8")
PREAMBLE, *_ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
EXAMPLES = dict(re.findall(r"### (.*?)\n.*?```python\n(.*?)```", PAGE.partition("## Python")[2], re.DOTALL))
EXAMPLES["LangChain on Responses"] = EXAMPLES["LangChain"].replace("streaming=", "use_responses_api=True, streaming=")
EXAMPLES["Pydantic AI on Responses"] = EXAMPLES["Pydantic AI"].replace("OpenAIChatModel", "OpenAIResponsesModel")

CALL = Call("write_file", json.dumps({"path": "notes.txt", "content": TEXT}), "complete")
REPLY = write_reply(get_dialect("hermes"), reasoning="They belong in a file.", content="Writing them.", calls=[CALL])


def run_example(example, engine, working_directory):
    with serve_scripted(engine, key=KEY) as url:
        command = [
            install_programs("frameworks") / "python",
            "-c",
            PREAMBLE.replace("http://127.0.0.1:8000", url) + example,
        ]
        environment = {"HOME": str(working_directory.with_name("home")), "TAILRACE_API_KEY": KEY, "PYTHONUTF8": "1"}
        return subprocess.run(
            command, cwd=working_directory, env=environment, capture_output=True, encoding="utf-8", timeout=300
        )


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_file_is_written_byte_for_byte(name, notes_path):
    process = run_example(EXAMPLES[name], TriggeredEngine(CALL.name, build_chunked_script(REPLY)), notes_path.parent)
    assert process.stdout.endswith("All done.\n"), process.stderr
    assert notes_path.read_bytes() == TEXT.encode()


@pytest.mark.parametrize("name", EXAMPLES)
def test_loop_continues_after_truncated_call_and_writes_no_file(name, notes_path):
    engine = TriggeredEngine(CALL.name, build_truncated_script(REPLY))
    process = run_example(EXAMPLES[name], engine, notes_path.parent)
    assert process.stdout.endswith("All done.\n"), process.stderr
    assert not notes_path.exists()


@pytest.mark.parametrize("name", ["LangChain", "LangChain on Responses"])
def test_langchain_writes_partial_file_in_live_mode(name, notes_path):
    example = EXAMPLES[name].replace("streaming=", 'default_headers={"Tailrace-Calls": "live"}, streaming=')
    run_example(example, TriggeredEngine(CALL.name, build_truncated_script(REPLY)), notes_path.parent)
    assert notes_path.read_text(encoding="utf-8").rstrip() == TRUNCATED_TEXT.rstrip()
