from contextlib import asynccontextmanager

import pytest

from tailrace.errors import EngineError
from tailrace.testing import ScriptedEngine
from tests.server.harness import run_test_server, send_request

SECRET = "the combination is 1234"


class PromptLeakingEngine(ScriptedEngine):
    def __init__(self, error_type):
        self._error_type = error_type

    @asynccontextmanager
    async def generate(self, job):
        try:
            yield {}[job.prompt]
        except KeyError as error:
            raise self._error_type(f"the engine said: {job.prompt}") from error


@pytest.mark.parametrize(
    ("error_type", "expected_log_text"), [(ValueError, "KeyError"), (EngineError, "500: the engine said")]
)
def test_error_log_omits_prompt_quoted_by_exception(error_type, expected_log_text, caplog):
    with run_test_server(PromptLeakingEngine(error_type)) as client:
        assert send_request(client, {"messages": [{"role": "user", "content": SECRET}]})[0] == 500
    assert expected_log_text in caplog.text
    assert SECRET not in caplog.text
