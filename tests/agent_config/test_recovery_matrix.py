"""Each real agent and framework finishes its task after each kind of failed generation, under default settings."""

import json

import pytest

from tailrace.backends.recovery.placeholder import TRUNCATION_ERROR
from tailrace.dialects.registry import get_dialect
from tailrace.dialects.writer import write_reply
from tailrace.parsing.reply import Call
from tailrace.testing import Script, ScriptedEngine
from tests.agent_config.agent_runner import CLAUDE, CODEX, OPENCODE, PI, Agent, run_agent, run_framework
from tests.agent_config.framework_loops import LOOPS
from tests.agent_config.scripted_server import TEXT, build_chunked_script, build_truncated_script, serve_scripted

pytestmark = pytest.mark.heavy

TASK = "Write the tide notes."
FINAL_ANSWER = "All done."
FRAMEWORKS = [
    Agent(name, "", "write_file", lambda path, text: {"path": str(path), "content": text}, trigger="write_file")
    for name in LOOPS
]


def format_call(name, arguments):
    return write_reply(get_dialect("hermes"), calls=[Call(name, json.dumps(arguments), "complete")])


def build_failure_script(failure, tool, arguments, max_tokens):
    """Return the script of a generation that should have called `tool` with `arguments`."""
    call = format_call(tool, arguments)
    match failure:
        case "truncated call":
            return build_truncated_script(call)
        case "unknown tool":
            return build_chunked_script(format_call("scribble", arguments))
        case "invalid call":  # the turn ends inside the file's text
            return build_chunked_script(call[: call.index("halfway")])
        case "wrong type":
            return build_chunked_script(format_call(tool, {key: [value] for key, value in arguments.items()}))
        case "unclosed reasoning":
            return build_chunked_script("<think>\nThe notes belong in a file.")
        case "empty reply":
            return build_chunked_script("")
        case "reasoning up to the limit":  # it never repeats, so only the token limit can end it
            return Script(["<think>\n", *(f"Consider tide {index}. " for index in range(max_tokens // 10))])
    raise ValueError(f"unknown failure {failure!r}")


FAILURES = [
    "truncated call",
    "unknown tool",
    "invalid call",
    "wrong type",
    "unclosed reasoning",
    "empty reply",
    "reasoning up to the limit",
]


class FailOnceEngine(ScriptedEngine):
    """Fails once, then generates the call until the file exists, and then answers."""

    def __init__(self, client, failure, path):
        super().__init__()
        self._client, self._failure, self._path = client, failure, path

    def generate(self, job):
        if self._client.trigger not in job.input.text:
            return ScriptedEngine("Tides").generate(job)
        self.add(self._build_script(job))
        return super().generate(job)

    def _build_script(self, job):
        tool, arguments = self._client.tool, self._client.build_write_arguments(self._path, TEXT)
        if not self.prompts:
            return build_failure_script(self._failure, tool, arguments, job.max_tokens)
        if self._path.exists():
            return FINAL_ANSWER
        call = format_call(tool, arguments)
        # After a rewind, the prompt ends with the start of the call.
        overlap = next(length for length in range(len(call), -1, -1) if job.input.text.endswith(call[:length]))
        return build_chunked_script(call[overlap:])


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("client", [CLAUDE, CODEX, OPENCODE, PI, *FRAMEWORKS], ids=lambda client: client.name)
def test_client_finishes_task_after_failure(client, failure, notes_path):
    engine = FailOnceEngine(client, failure, notes_path)
    with serve_scripted(engine) as url:
        if client in FRAMEWORKS:
            process = run_framework(client.name, url, notes_path.parent, TASK)
        else:
            process = run_agent(client, url, notes_path.parent, TASK)
    assert process.returncode == 0, process.stdout
    # The engine never repeats the call once the file exists, so a partial file would remain.
    assert {path.name: path.read_bytes() for path in notes_path.parent.iterdir()} == {notes_path.name: TEXT.encode()}
    assert FINAL_ANSWER in process.stdout
    # codex sets no token limit, so the reasoning fills its context, and it also requests a summary.
    compacts_history = client is CODEX and failure == "reasoning up to the limit"
    assert len(engine.prompts) == 3 + compacts_history, "expected the failure, the call and the answer"
    if failure == "truncated call":
        assert TRUNCATION_ERROR in engine.prompts[1]
