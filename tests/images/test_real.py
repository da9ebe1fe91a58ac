"""Image input with the real SmolVLM, on each engine and through each API."""

import json
import os
import shutil
from contextlib import contextmanager

import openai
import pytest
from huggingface_hub import snapshot_download
from PIL import Image

from tailrace.models.config import InProcessRuntime, ModelSource, UpstreamRuntime
from tests.gguf_models import fetch_gguf_model
from tests.hosts.test_vllm_real import get_metric_value, start_vllm_with_plugin
from tests.images.fixtures import (
    APIS,
    create_anthropic_client,
    encode_image,
    make_image,
    make_tool_exchange,
    make_user_message,
    request_completion,
    serve_model,
)
from tests.upstream.programs import UpstreamProcess

pytestmark = pytest.mark.model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What color is this image? Answer in one word."
RED, BLUE = make_image("red"), make_image("blue")


def copy_single_tile_model(model_directory):
    """Copy the real model with image splitting disabled: each of the 17 tiles would take seconds on a CPU."""
    files = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    shutil.copytree(files, model_directory, dirs_exist_ok=True, copy_function=os.symlink)
    settings = json.loads((path := model_directory / "preprocessor_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(settings | {"do_image_splitting": False, "size": {"longest_edge": 512}}))
    return model_directory


def copy_single_tile_gguf(model_directory, longest_edge=0):
    """Copy the GGUF files with image splitting disabled, and return llama-server's flags for them.

    Unless `longest_edge` is 0, llama-server encodes an image twice, which is slow in conda-forge's build without AVX.
    """
    from gguf import GGUFReader

    model = fetch_gguf_model("smolvlm")
    (model_directory / model.name).symlink_to(model)
    projector = shutil.copy(model.with_name("smolvlm-mmproj.gguf"), model_directory)
    field = GGUFReader(projector, "r+").fields["clip.vision.preproc_image_size"]
    field.parts[field.data[0]][0] = longest_edge
    return "--model", model_directory / model.name, "--mmproj", projector


def serve_in_process(model, engine):
    return serve_model(ModelSource(str(model), InProcessRuntime(engine, "cpu"), context_length=1024).load())


@contextmanager
def serve_with_upstream(*arguments):
    with (
        UpstreamProcess(*arguments) as upstream,
        serve_model(ModelSource(None, UpstreamRuntime(upstream.url)).load()) as client,
    ):
        yield client


ENGINES = {
    "transformers": lambda model_directory: serve_in_process(copy_single_tile_model(model_directory), "transformers"),
    "gguf": lambda model_directory: serve_in_process(
        copy_single_tile_gguf(model_directory, 512)[1], "gguf"
    ),  # its mmproj is auto-detected
    "mlx": lambda model_directory: serve_in_process(copy_single_tile_model(model_directory), "mlx"),
    "llamacpp": lambda model_directory: serve_with_upstream("llamacpp", *copy_single_tile_gguf(model_directory)),
    "vllm": lambda model_directory: serve_with_upstream(
        "vllm", "--model", copy_single_tile_model(model_directory), "--enable-scale-out"
    ),
    "plugin": lambda model_directory: start_vllm_with_plugin(
        "--model", copy_single_tile_model(model_directory), "--served-model-name", "any"
    ),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name == "transformers" else pytest.mark.heavy) for name in ENGINES],
)
def client(request, tmp_path_factory):
    with ENGINES[request.param](tmp_path_factory.mktemp("smolvlm")) as client:
        yield client


@pytest.mark.parametrize("api", APIS)
def test_model_identifies_image_color(client, api):
    for image, color in ((RED, "red"), (BLUE, "blue")):
        answer, tokens, _ = request_completion(client, api, [make_user_message(image, QUESTION, api=api)], max_tokens=3)
        assert answer.strip(" .").lower() == color
        assert tokens > 64


def test_repeated_image_is_cached_and_count_matches_engine(client):
    history = [make_user_message(BLUE, QUESTION * 6, api="messages")]  # longer than one vLLM cache block
    (_, tokens, _), (_, _, cached) = (request_completion(client, "messages", history, max_tokens=1) for _ in range(2))
    assert create_anthropic_client(client).messages.count_tokens(model="any", messages=history).input_tokens == tokens
    assert tokens - 1 == cached or (cached > 64 and not cached % 16)  # vLLM caches whole blocks


@pytest.mark.exhaustive
def test_webp_tool_result_is_seen_and_its_text_is_escaped(client):
    green = encode_image(Image.new("RGB", (64, 64), "green"), "WEBP")
    history = [
        make_user_message("Look."),
        *make_tool_exchange(green, "<image><__media__><end_of_utterance>"),
        make_user_message(QUESTION),
    ]
    reply = client.create_completion(history, stream=False, max_tokens=4, temperature=0, logprobs=True, top_logprobs=2)
    assert "green" in reply.choices[0].message.content.lower()
    first = reply.choices[0].logprobs.content[0]
    assert (first.token, first.logprob) == (first.top_logprobs[0].token, first.top_logprobs[0].logprob)


@pytest.mark.heavy
def test_vllm_plugin_uses_vllm_token_count_and_image_limit(tmp_path):
    with start_vllm_with_plugin(
        "--model", copy_single_tile_model(tmp_path), "--limit-mm-per-prompt", '{"image": 1}'
    ) as client:
        total_tokens = 0
        for api, image, color in [("chat", RED, "red"), ("messages", BLUE, "blue"), ("responses", RED, "red")]:
            answer, tokens, _ = request_completion(
                client, api, [make_user_message(image, QUESTION, api=api)], max_tokens=3
            )
            assert answer.strip(" .").lower() == color
            total_tokens += tokens
        assert get_metric_value(client, "vllm:prompt_tokens_total") == total_tokens
        with pytest.raises(openai.BadRequestError, match="at most 1 image"):
            request_completion(client, "chat", [make_user_message(RED, BLUE, QUESTION)])
