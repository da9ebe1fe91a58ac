"""The non-chat routes, on GGUF files that run in this process."""

import os
import subprocess
import sys

import gguf
import pytest

from tailrace.backends.loader import load_model_registry
from tailrace.models.config import InProcessRuntime, ModelSource
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import HELLO, Client
from tests.server.harness import send_request
from tests.tiny_gguf import VOCABULARY, write_tiny_gguf

pytest.importorskip("xllamacpp")

INFILL = {f"tokenizer.ggml.fim_{part}_token_id": id for id, part in enumerate(("pre", "suf", "mid"), 4)}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("routes")
    files = {
        "writer": write_tiny_gguf(model_directory / "writer.gguf", uint32_metadata=INFILL),
        "plain": write_tiny_gguf(model_directory / "plain.gguf"),
        "embedder": write_tiny_gguf(
            model_directory / "e.gguf", None, uint32_metadata={"llama.pooling_type": gguf.PoolingType.MEAN}
        ),
    }
    sources = [
        ModelSource(str(path), InProcessRuntime(), context_length=256, served_name=name) for name, path in files.items()
    ]
    with serve_in_background(create_app(load_model_registry(sources))) as url:
        yield Client(f"{url}/v1")


def test_file_without_template_serves_embeddings(client):
    reply = client.sdk.embeddings.create(model="embedder", input=["a b", "c" * 200, "a b"])
    first, other, repeated = (item.embedding for item in reply.data)
    assert first == pytest.approx(repeated, abs=1e-3)
    assert first != pytest.approx(other, abs=1e-3)
    assert sum(value * value for value in first) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "path", "status", "expected_message"),
    [
        ("writer", "/v1/embeddings", 400, "needs an embedding model"),
        ("embedder", "/v1/rerank", 400, "needs a reranking model"),
        ("embedder", "/infill", 400, "has no /infill"),
        ("embedder", "/v1/chat/completions", 400, "only embeds"),
        ("embedder", "/v1/completions", 400, "only embeds"),
        ("plain", "/infill", 501, "Infill is not supported by this model"),
    ],
)
def test_unsupported_route_returns_error_message(client, model, path, status, expected_message):
    actual_status, _, body = send_request(client, {"model": model, "messages": HELLO, "prompt": "a"}, path=path)
    assert (actual_status, expected_message in body["error"]["message"]) == (status, True), body


@pytest.mark.parametrize(("token", "content"), [("a", "aaa"), ("</s>", ""), ("[TOOL_CALLS]", "")])
def test_infill_never_emits_control_token(client, token, content):
    body = {"input_prefix": "a", "input_suffix": "b", "n_predict": 3, "logit_bias": [[VOCABULARY.index(token), 100]]}
    assert send_request(client, body, path="/infill")[2]["content"] == content


def test_infill_preserves_client_stop_strings(client):
    body = {"input_prefix": "", "input_suffix": "", "n_predict": 3, "logit_bias": [[VOCABULARY.index("a"), 100]]}
    assert send_request(client, {**body, "stop": "aa"}, path="/infill")[2]["content"] == ""
    assert send_request(client, {**body, "stop": 1}, path="/infill")[2]["error"]["param"] == "stop"


def test_tokenize_detokenize_round_trip(client):
    tokens = send_request(client, {"content": "abc"}, path="/tokenize")[2]["tokens"]
    assert send_request(client, {"tokens": tokens}, path="/detokenize")[2]["content"].strip() == "abc"


def test_prompt_logprobs_match_sampled_logprobs(client):
    ids = [VOCABULARY.index(token) for token in ("<s>", "a", "c", "b")]
    create_completion = client.sdk.completions.create
    scored = create_completion(model="plain", prompt=ids, echo=True, logprobs=1, max_tokens=0).choices[0].logprobs
    sampled = create_completion(model="plain", prompt=ids[:-1], logprobs=1, max_tokens=1, logit_bias={ids[-1]: 100})
    assert (scored.tokens[1:], scored.token_logprobs[0]) == (["a", "c", "b"], None)
    assert scored.token_logprobs[-1] == pytest.approx(sampled.choices[0].logprobs.token_logprobs[0], abs=1e-2)
    assert all(value < -1 for value in scored.token_logprobs[1:])  # computed before the forcing bias


def test_embedding_response_has_served_name(client):
    assert client.sdk.embeddings.create(model="embedder", input="a").model == "embedder"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/embeddings", {"input": "a" * 602}),
        ("/v1/embeddings", {"input": [[-100]]}),
        ("/v1/embeddings", {"input": ["a"] * 2049}),
        ("/v1/embeddings", {"input": "a", "dimensions": 3}),
        ("/v1/embeddings", {"input": "a", "encoding_format": 1}),
        ("/v1/embeddings", {}),
        ("/detokenize", {"tokens": [-100]}),
        ("/detokenize", {"tokens": [len(VOCABULARY)]}),
        ("/tokenize", {"content": [-100], "with_pieces": True}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_input_returns_400(client, path, fields):
    assert send_request(client, {"model": "embedder", **fields}, path=path)[0] == 400


def test_limit_inside_character_returns_every_id_and_logprob(client):
    lead_byte_id = VOCABULARY.index("<0xF0>")
    fields = {"max_tokens": 2, "logit_bias": {lead_byte_id: 100}, "logprobs": True, "top_logprobs": 2}
    reply = client.sdk.chat.completions.create(
        model="plain", messages=HELLO, extra_body={"return_token_ids": True}, **fields
    )
    (choice,) = reply.choices
    assert (choice.token_ids, reply.usage.completion_tokens) == ([lead_byte_id] * 2, 2)
    assert [(entry.bytes, len(entry.top_logprobs)) for entry in choice.logprobs.content] == [([0xF0], 2)] * 2
    assert all(-20 < entry.logprob < 0 for entry in choice.logprobs.content)


def test_openmp_threads_do_not_busy_wait_by_default():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", "import tailrace.engines.gguf.server"]
    result = subprocess.run(
        command, env=environment | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True, check=True
    )
    if "GOMP_SPINCOUNT" not in result.stderr:
        pytest.skip("this build does not use libgomp")
    assert "GOMP_SPINCOUNT = '0'" in result.stderr


def test_responses_reports_llama_cpp_default_sampling(client):
    response = client.sdk.responses.create(model="plain", input="a", max_output_tokens=1, top_p=0.5)
    assert (response.temperature, response.top_p) == (0.8, 0.5)
