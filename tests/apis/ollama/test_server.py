"""Ollama's model routes, and the server's features on its API: keys, limits, records, metrics and upstreams."""

import math
from dataclasses import replace

import pytest

from tailrace.backends.loader import load_model_registry
from tailrace.backends.model_registry import ModelRegistry
from tailrace.backends.raw.backend import RawBackend
from tailrace.backends.served_model import ServedModel
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.server.app import create_app
from tailrace.server.auth import AccessPolicy
from tailrace.server.http_server import serve_in_background
from tailrace.server.limits import ServerLimits
from tailrace.testing import ScriptedEngine
from tests.apis.ollama.client import get_calls, get_notices, send_chat, send_json
from tests.apis.responses.conftest import TEMPLATE
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, Client, make_model, parametrize_stream, serve_scripted
from tests.records.recording_server import serve_with_recording
from tests.repair.proxy import run_tailrace_proxy

KEY = "sk-spring-tide"


@pytest.fixture(scope="module")
def client():
    """A client of three models, each of which always answers with its name."""
    models = [
        ServedModel.from_backend(RawBackend(replace(make_model(ScriptedEngine(*[name] * 9), **fields), name=name)))
        for name, fields in {"first": {}, "org/second": {"template": TEMPLATE}, "third:latest": {}}.items()
    ]
    with serve_in_background(create_app(ModelRegistry(models))) as url:
        yield Client(url)


@pytest.mark.parametrize("path", ["/api/tags", "/api/ps"])
def test_each_listed_name_selects_its_model(client, path):
    entries = send_json(client, path)[1]["models"]
    assert [entry["name"] for entry in entries] == ["first:latest", "org/second:latest", "third:latest"]
    assert len({entry["digest"] for entry in entries}) == 3
    responses = [send_chat(client, model=entry["model"]) for entry in entries]
    assert [response["message"]["content"] for response in responses] == ["first", "org/second", "third:latest"]
    assert not any(map(get_notices, responses))


def test_name_without_tag_selects_tagged_model(client):
    response = send_chat(client, model="third")
    assert (response["model"], response["message"]["content"]) == ("third", "third:latest")


def test_show_has_capabilities_and_context_length(client):
    plain, reasoning = (send_json(client, "/api/show", {"model": name})[1] for name in ("first", "org/second:latest"))
    assert plain["capabilities"] == ["completion", "tools"]
    assert reasoning["capabilities"] == ["completion", "tools", "thinking"]
    assert plain["model_info"][f"{plain['model_info']['general.architecture']}.context_length"] == 1000


@pytest.mark.parametrize(
    "route", ["POST pull", "POST push", "POST create", "POST copy", "DELETE delete", "POST blobs/sha256:00"]
)
def test_management_route_is_reported_as_unsupported(client, route):
    method, path = route.split()
    status, response = send_json(client, f"/api/{path}", {"model": "first"}, method=method)
    assert status == 501
    assert "does not manage models" in response["error"]


def test_embed_error_names_the_requirement(client):
    status, response = send_json(client, "/api/embed", {"model": "first", "input": "Ebb"})
    assert status == 400
    assert "needs an embedding model" in response["error"]


@pytest.mark.parametrize("path", ["chat", "generate", "embed", "embeddings", "show", "tags", "ps", "version", "pull"])
def test_every_route_requires_the_key(path):
    body = None if path in ("tags", "ps", "version") else {}
    with serve_in_background(create_app(RawBackend(make_model(ScriptedEngine())), AccessPolicy(KEY))) as url:
        status, response = send_json(Client(url), f"/api/{path}", body)
        assert (status, type(response["error"])) == (401, str)
        status, _ = send_json(Client(url), f"/api/{path}", body, headers={"Authorization": f"Bearer {KEY}"})
        assert status == (501 if path == "pull" else 200)


def test_request_is_limited_recorded_and_counted(tmp_path):
    with serve_with_recording(tmp_path, limits=ServerLimits(max_tools=1)) as client:
        record = client.record_request(TIDE_CALL, path="/api/chat", tools=[TIDE_TOOL])
        tools = [TIDE_TOOL, {"type": "function", "function": {"name": "wind"}}]
        assert send_json(client, "/api/chat", {"messages": HELLO, "tools": tools})[0] == 400
        metrics = client.send_request(None, path="/metrics", method="GET")[1].decode().splitlines()
    assert record.route == "/api/chat"
    assert "tide_table" in repr(record)
    counted = [line for line in metrics if line.startswith("tailrace_requests_total") and 'route="/api/chat"' in line]
    assert {status for status in ("200", "400") for line in counted if f'"{status}"' in line} == {"200", "400"}


@parametrize_stream
def test_tailrace_upstream_is_detected_as_a_chat_upstream(stream, caplog):
    with (
        serve_scripted(chat_template=TEMPLATE) as upstream,
        run_tailrace_proxy(upstream.base_url, upstream_kind=None) as client,
    ):
        upstream.engine.add(f"<think>Moon</think>{TIDE_CALL}", "At 06:10.")
        response = send_chat(client, stream=stream, model="scripted:latest", tools=[TIDE_TOOL])
        assert get_calls(response) == [("tide_table", {"port": "Oban"})]
        del response["message"]["tool_calls"][0]["id"]
        history = [*HELLO, response["message"], {"role": "tool", "content": "06:10"}]
        assert send_chat(client, history, stream=stream, tools=[TIDE_TOOL])["message"]["content"] == "At 06:10."
    assert 'assistant: (Moon) tide_table{"port": "Oban"};\ntool: 06:10;' in upstream.engine.prompts[-1]
    assert "another tailrace server" in caplog.text


def test_embeddings_equal_those_of_the_openai_route(tmp_path):
    pytest.importorskip("xllamacpp")
    import gguf

    from tests.tiny_gguf import write_tiny_gguf

    path = write_tiny_gguf(tmp_path / "e.gguf", None, uint32_metadata={"llama.pooling_type": gguf.PoolingType.MEAN})
    source = ModelSource(str(path), InProcessRuntime(), context_length=256, served_name="embedder")
    texts = ["a b", "c c c"]
    with serve_in_background(create_app(load_model_registry([source]))) as url:
        client = Client(f"{url}/v1")
        expected = client.sdk.embeddings.create(model="embedder", input=texts)
        _, batch = send_json(client, "/api/embed", {"model": "embedder:latest", "input": texts})
        _, truncated = send_json(client, "/api/embed", {"input": texts[0], "dimensions": 4})
        _, legacy = send_json(client, "/api/embeddings", {"prompt": texts[1]})
        assert send_json(client, "/api/show", {})[1]["capabilities"] == ["embedding"]
    assert batch["embeddings"] == [pytest.approx(item.embedding, abs=1e-3) for item in expected.data]
    assert (batch["model"], batch["prompt_eval_count"]) == ("embedder:latest", expected.usage.prompt_tokens)
    assert legacy["embedding"] == pytest.approx(expected.data[1].embedding, abs=1e-3)
    (vector,) = truncated["embeddings"]
    assert (len(vector), math.hypot(*vector)) == (4, pytest.approx(1))
