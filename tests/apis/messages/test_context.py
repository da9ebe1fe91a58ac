"""Changes to the tools within a conversation, and what a client learns about the context length."""

import re

import pytest
from anthropic.types import ModelInfo

from tests.apis.messages.client import TIDE, serve_scripted_messages
from tests.http_client import HELLO, parametrize_stream

REFERENCE = {"type": "tool_reference", "name": "tide_table"}
REMOVAL, ADDITION = ({"type": block_type, "tool": REFERENCE} for block_type in ("tool_removal", "tool_addition"))


def make_definition_block(name):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TIDE | {"name": name}}}


@pytest.mark.parametrize(
    ("blocks", "expected_names"),
    [
        ([REMOVAL], []),
        ([REMOVAL, ADDITION], ["tide_table"]),
        ([make_definition_block("wind")], ["tide_table", "wind"]),
        ([make_definition_block("tide_table")], ["tide_table"]),
        ([make_definition_block("tide_table"), REMOVAL], []),
    ],
)
def test_system_blocks_change_tools(client, blocks, expected_names):
    prompt, notices = client.get_prompt([*HELLO, {"role": "system", "content": blocks}], tools=[TIDE])
    assert (re.findall(r'<tool>\{"name": "(\w+)"', prompt), notices) == (expected_names, [])


def test_reference_to_undefined_tool_is_rejected(client):
    status, body = client.post(messages=[*HELLO, {"role": "system", "content": [ADDITION]}])
    assert (status, b"messages[1].content[0].tool: no earlier definition" in body) == (400, True)


@parametrize_stream
def test_full_context_has_own_stop_reason(stream):
    with serve_scripted_messages(context_length=200) as client:
        assert client.run_script("a" * 300, stream=stream).stop_reason == "model_context_window_exceeded"
        assert client.run_script("a" * 300, stream=stream, max_tokens=170).stop_reason == "max_tokens"


def test_model_list_has_context_length():
    with serve_scripted_messages(context_length=200) as client:
        (model,) = client.sdk.models.list()
    assert ModelInfo.model_validate(model.to_dict()).max_input_tokens == 200
