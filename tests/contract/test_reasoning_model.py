"""A real reasoning model thinks, and then calls a tool."""

import json

import pytest

from tests.cli.serve_process import run_server_process
from tests.contract.suite import QUESTION, WITH_TOOL
from tests.gguf_models import fetch_gguf_model
from tests.http_client import parametrize_stream, summarize_completion

pytestmark = [pytest.mark.model, pytest.mark.heavy]


@pytest.fixture(scope="module")
def client():
    with run_server_process(
        fetch_gguf_model("smollm3"), "--context-length", "2048", "--sampling", '{"temperature": 0}'
    ) as (
        client,
        _,
    ):
        yield client


@parametrize_stream
def test_smollm3_thinks_and_then_calls_a_tool(client, stream):
    messages = [{"role": "system", "content": "Think in one short sentence, then act."}, *QUESTION]
    reply = summarize_completion(
        client.create_completion(messages, stream=stream, max_tokens=400, reasoning_effort="low", **WITH_TOOL)
    )
    assert "Oban" in reply.reasoning
    assert "think>" not in reply.reasoning
    assert [(name, json.loads(arguments)) for name, arguments in reply.calls] == [("tide_table", {"port": "Oban"})]
    assert (reply.content, reply.finish_reason) == (None, "tool_calls")
