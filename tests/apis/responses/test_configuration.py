"""Settings that are not plain request fields: `configuration_update` items, `prewarm` and the reported sampling."""

import re

import openai
import pytest

from tailrace.backends.loader import load_model_registry
from tailrace.engines.protocol import Sampling
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.models.model import Defaults
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.apis.test_vendor_requests import read_api_request
from tests.http_client import HELLO, TIDE_CALL, Client, parametrize_stream
from tests.repair.streams import make_chunk, make_text_chunks
from tests.repair.upstream import ChatUpstream
from tests.responses_client import (
    HARBOUR_NAMESPACE_TOOL,
    PATCH_CUSTOM_TOOL,
    TIDE_FUNCTION_TOOL,
    create_response,
    get_notices,
)
from tests.server.harness import run_test_server

TIDE_REFERENCE = {"type": "function", "name": "tide_table"}
HARBOUR_NAMES = ["harbour__tide_table", "harbour__patch"]
SCHEMA = {"type": "object", "properties": {"hour": {"type": "integer"}}}


def make_update(**fields):
    return {"type": "configuration_update", **fields}


@pytest.mark.parametrize(
    ("updates", "expected_names"),
    [
        ([{"remove": [TIDE_REFERENCE]}], HARBOUR_NAMES),
        ([{"remove": [{"type": "namespace", "name": "harbour"}, {"type": "web_search"}]}], ["tide_table"]),
        ([{"remove": [{"type": "custom", "name": "patch", "namespace": "harbour"}]}], ["tide_table", HARBOUR_NAMES[0]]),
        ([{"add": [{"definition": PATCH_CUSTOM_TOOL}]}], ["tide_table", *HARBOUR_NAMES, "patch"]),
        ([{"replace": [{"definition": PATCH_CUSTOM_TOOL}]}], ["patch"]),
        ([{"replace": []}], []),
        ([{"replace": []}, {"add": [{"reference": TIDE_REFERENCE}]}], ["tide_table"]),
    ],
)
def test_update_changes_tools_in_prompt(client, updates, expected_names):
    items = [*HELLO, *(make_update(tools=update) for update in updates)]
    tools = [TIDE_FUNCTION_TOOL, HARBOUR_NAMESPACE_TOOL]
    response = create_response(client, "Ebb", stream=False, input=items, tools=tools)
    assert re.findall(r'tool \{"name": "(\w+)"', client.engine.prompts[-1]) == expected_names
    assert get_notices(response) == []


def test_removed_tool_is_not_given_to_parser():
    items = [*HELLO, make_update(tools={"remove": [TIDE_REFERENCE]})]
    tools = [TIDE_FUNCTION_TOOL, PATCH_CUSTOM_TOOL]
    request = read_api_request("responses", items, tools=tools)
    assert [tool["function"]["name"] for tool in request.conversation.tools] == ["patch"]


@pytest.mark.parametrize("entry", [{"reference": TIDE_REFERENCE}, {}])
def test_update_without_definition_is_rejected(client, entry):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].tools.add\[0\]"):
        create_response(client, stream=False, input=[*HELLO, make_update(tools={"add": [entry]})])


def test_last_update_sets_effort_and_format():
    text = {"format": {"type": "json_schema", "name": "tide", "schema": SCHEMA}}
    items = [*HELLO, make_update(reasoning={"effort": "medium"}, text=text), make_update(reasoning={"effort": "high"})]
    request = read_api_request("responses", items, reasoning={"effort": "low"})
    assert (request.conversation.thinking.effort, request.answer_schema) == ("high", SCHEMA)
    items.append(make_update(text={"format": {"type": "text"}}))
    assert read_api_request("responses", items, text=text).answer_schema is None


@parametrize_stream
def test_prewarm_returns_no_output(client, stream):
    response = create_response(client, TIDE_CALL, stream=stream, prompt_cache_options={"prewarm": True})
    assert (response.status, response.output, response.usage.output_tokens) == ("completed", [], 1)


@parametrize_stream
def test_response_reports_sampling_values_that_were_used(stream):
    defaults = Defaults(sampling={"top_p": 0.5})
    with run_test_server(sampling=Sampling(temperature=0.6, top_p=0.9), defaults=defaults) as client:
        response = create_response(client, stream=stream)
        assert (response.temperature, response.top_p) == (0.6, 0.5)
        assert create_response(client, stream=stream, temperature=0).temperature == 0


def test_chat_upstream_response_reports_operator_sampling():
    with ChatUpstream() as upstream:
        upstream.reply = [*make_text_chunks("Ebb"), make_chunk("stop")]
        source = ModelSource(None, UpstreamRuntime(upstream.url, "chat"), Defaults(sampling={"temperature": 0.6}))
        with serve_in_background(create_app(load_model_registry([source]))) as url:
            assert create_response(Client(f"{url}/v1"), stream=False).temperature == 0.6
