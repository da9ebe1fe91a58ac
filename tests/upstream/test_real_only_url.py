"""Real clients use tailrace, in front of llama-server's router, as their only base URL for every route."""

import json
import os
import re
import subprocess
import urllib.request

import pytest
from PIL import Image

from tests.agent_config.agent_runner import install_programs
from tests.cli.serve_process import run_server_process
from tests.images.test_real import copy_single_tile_gguf
from tests.server.harness import send_request
from tests.upstream.programs import GRANITE, SCRIPTS, UpstreamProcess

pytestmark = pytest.mark.heavy

NO_TELEMETRY_ENVIRONMENT = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1"}
LLAMA_INDEX = """
import sys
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike

server = {"api_base": sys.argv[1], "api_key": "none"}
texts = ["Bread needs flour and yeast.", "The harbour master of Oban is called Morag Finch.", "Owls hunt at night."]
embedder = OpenAILikeEmbedding(model_name="minilm", **server)
llm = OpenAILike(model="granite", is_chat_model=True, context_window=1024, max_tokens=24, temperature=0, **server)
index = VectorStoreIndex.from_documents([Document(text=text) for text in texts], embed_model=embedder)
print(index.as_query_engine(llm=llm, similarity_top_k=1).query("Who is the harbour master of Oban?"))
"""
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Rome", "Paris"], "answer": 1},
    {"text": "One, two, three, four,", "choices": ["five", "cheese"], "answer": 0},
]


def get_gguf_path(name):
    return subprocess.check_output([SCRIPTS / "engines/get-gguf.sh", name], text=True).strip()


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    presets = tmp_path_factory.mktemp("router") / "presets.ini"
    _, vision_model, _, projector = copy_single_tile_gguf(tmp_path_factory.mktemp("smolvlm"))
    presets.write_text(
        f"[granite]\nmodel = {get_gguf_path('granite')}\n"
        f"[minilm]\nmodel = {get_gguf_path('minilm')}\nembeddings = true\n"
        f"[smolvlm]\nmodel = {vision_model}\nmmproj = {projector}\n"
    )
    with UpstreamProcess("llamacpp-router", presets) as router:
        yield router


@pytest.fixture(scope="module")
def client(router):
    with run_server_process("--upstream", router.url) as (client, banner):
        assert "Default   granite" in banner
        yield client


def run_command(*command, **variables):
    result = subprocess.run(
        command,
        env=os.environ | NO_TELEMETRY_ENVIRONMENT | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_llamaindex_answers_from_embedded_documents(client):
    assert "Morag Finch" in run_command(install_programs("llama-index") / "python", "-c", LLAMA_INDEX, client.base_url)


def test_infill_request_completes(client):
    code = {"input_prefix": "def add(a, b):\n    return ", "input_suffix": "\n\nprint(add(1, 2))\n"}
    _, _, reply = send_request(client, {"model": "granite", **code, "n_predict": 8, "temperature": 0}, path="/infill")
    assert reply["content"].strip().startswith("a + b")


def test_llm_cli_describes_image(client, tmp_path):
    """llm puts the text before the image. In that order, a model this small answers few questions correctly."""
    Image.new("RGB", (64, 64), "red").save(tmp_path / "picture.png")
    models = [{"model_id": "ours", "model_name": "smolvlm", "api_base": client.base_url, "vision": True}]
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps(models))
    options = ["-m", "ours", "-a", tmp_path / "picture.png", "-o", "max_tokens", "12", "-o", "temperature", "0"]
    output = run_command(
        install_programs("llama-index") / "llm", *options, "Name the color.", LLM_USER_PATH=str(tmp_path)
    )
    assert "red" in re.findall("[a-z]+", output.lower())


def test_lm_eval_runs_task_with_prompt_logprobs(client, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    model = f"model=granite,base_url={client.base_url}/completions,tokenizer_backend=huggingface,tokenizer={GRANITE}"
    options = ["--tasks", "local", "--include_path", tmp_path, "--output_path", tmp_path / "out"]
    run_command(
        install_programs("lm-eval") / "lm_eval", "--model", "local-completions", "--model_args", model, *options
    )
    (results,) = (tmp_path / "out").rglob("results*.json")
    assert json.loads(results.read_text())["results"]["local"]["acc,none"] == 1


def test_prompt_logprob_matches_llama_server_sampled_logprob(client, router):
    request_body = {
        "model": "granite",
        "prompt": "The capital of France is",
        "max_tokens": 1,
        "logprobs": 2,
        "temperature": 0,
    }
    with urllib.request.urlopen(f"{router.url}/v1/completions", json.dumps(request_body).encode()) as response:
        (sampled,) = json.load(response)["choices"][0]["logprobs"]["content"]
    for alternative in sampled["top_logprobs"]:
        prompt = request_body["prompt"] + alternative["token"]
        scored = client.sdk.completions.create(model="granite", prompt=prompt, echo=True, logprobs=0, max_tokens=0)
        assert scored.choices[0].logprobs.token_logprobs[-1] == pytest.approx(alternative["logprob"], abs=0.15)
