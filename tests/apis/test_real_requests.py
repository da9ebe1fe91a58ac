"""Sends captured requests of real clients to every API, with the templates of six model families."""

import json

import pytest

from tailrace.backends.raw.backend import RawBackend
from tailrace.dialects.registry import get_dialect
from tailrace.models.model import Model
from tailrace.prompts.renderer import PromptRenderer
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tailrace.testing import ScriptedEngine
from tests.corpus import needs_corpus, parametrize_corpus_files
from tests.corpus_templates import load_corpus_template, load_index_row
from tests.http_client import Client

pytestmark = needs_corpus

TEMPLATES = [
    "ibm-granite-granite-4.0-350m",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "google-gemma-4-31B-it",
    "Qwen-Qwen3.6-27B",
    "zai-org-GLM-4.7",
    "deepseek-ai-DeepSeek-V3.1",
]
ANSWER = "Ebb."
TEXT_FIELDS = {"content", "text", "instructions", "system", "output"}  # fields whose text must be in the prompt
SKIPPED_FIELDS = {"tools", "reasoning"}  # schemas are not text, and a template may drop old reasoning


class FixedReplyEngine(ScriptedEngine):
    def generate(self, job):
        self.add(ANSWER)
        return super().generate(job)


@pytest.fixture(scope="module", params=TEMPLATES)
def client(request):
    engine, dialect = FixedReplyEngine(), get_dialect(load_index_row(request.param)["dialect"])
    renderer = PromptRenderer(load_corpus_template(request.param), dialect, None)
    with serve_in_background(create_app(RawBackend(Model("test", engine, renderer, dialect, 1_000_000)))) as url:
        yield Client(f"{url}/v1", engine)


def collect_texts(value, field_name=""):
    if isinstance(value, list):
        return [text for element in value for text in collect_texts(element, field_name)]
    if isinstance(value, dict) and value.get("type") not in SKIPPED_FIELDS:
        return [
            text for name, inner in value.items() if name not in SKIPPED_FIELDS for text in collect_texts(inner, name)
        ]
    return [value] if isinstance(value, str) and field_name in TEXT_FIELDS else []


def collect_tool_names(body):
    lists = [body.get("tools"), *(item.get("tools") for item in body.get("input", ()) if isinstance(item, dict))]
    tools = [member for tools in lists for tool in tools or () for member in tool.get("tools", [tool])]
    return [name for tool in tools if (name := tool.get("function", tool).get("name"))]


@pytest.mark.parametrize("path", parametrize_corpus_files("requests/*.json"))
def test_request_succeeds_and_all_text_is_rendered(client, path):
    request = json.loads(path.read_bytes())
    body = request["body"]
    status, content = client.send_request(body, path=request["path"])
    if body.get("thread", {}).get("type") == "continue":
        assert (status, json.loads(content)["error"]["details"]) == (400, {"error_code": "thread_unsupported_request"})
        return
    assert status == 200, content
    if "_tokens" in request["path"]:
        assert json.loads(content)["input_tokens"] > 0
        return
    assert f'"{ANSWER}"'.encode() in content
    if body.get("stream"):
        assert content.split(b"\n\n")[-2].startswith(
            (b"data: [DONE]", b"event: response.completed", b"event: message_stop")
        )
    prompt = client.engine.prompts[-1]
    assert [text for text in [*collect_texts(body), *collect_tool_names(body)] if text.strip() not in prompt] == []
