"""The plugin in the CPU build of vLLM, with a real engine."""

import json
import os
import subprocess
from contextlib import contextmanager
from unittest.mock import patch

import anthropic
import openai
import psutil
import pytest
from tokenizers import Tokenizer

from tests.contract.suite import COUNTING, END_ID, EngineContract
from tests.http_client import HELLO, Client, summarize_completion
from tests.server.harness import wait_until
from tests.tiny_models import BASE_CONFIG
from tests.upstream import fake_model
from tests.upstream.programs import SCRIPTS, UpstreamProcess

pytestmark = pytest.mark.heavy

ROOT = SCRIPTS.parent
API_KEY = "a-key"


@contextmanager
def start_vllm_with_plugin(*flags, **environment):
    environment = {"VLLM_PLUGINS": "tailrace"} | environment
    with patch.dict(os.environ, environment), UpstreamProcess("vllm", *flags) as process:
        client = Client(f"{process.url}/v1")
        client.process = process
        yield client


def get_metric_value(client, name):
    lines = client.process.fetch_path("/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def test_plugin_install_changes_no_vllm_dependency():
    subprocess.run([SCRIPTS / "upstreams/vllm.sh", "install"], check=True)
    pip = [ROOT / ".tools/vllm/bin/python", "-m", "pip", "install", "--quiet", "--dry-run", "--report", "-", ROOT]
    report = json.loads(subprocess.run(pip, check=True, capture_output=True).stdout)
    assert [each["metadata"]["name"] for each in report["install"]] == ["tailrace"]


class TestContract(EngineContract):
    truncation_stride = 4

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        with start_vllm_with_plugin() as client:
            yield client

    def test_client_disconnect_aborts_request(self, client):
        with client.sdk.chat.completions.create(
            model="any", stream=True, logit_bias={END_ID: -100}, **COUNTING
        ) as chunks:
            assert any(chunk.choices[0].delta.content for chunk in chunks)
            assert get_metric_value(client, "vllm:num_requests_running") == 1
        wait_until(lambda: get_metric_value(client, "vllm:num_requests_running") == 0)


def save_tiny_model(model_directory):
    """Save a model, and a LoRA adapter in `loras/spare`. vLLM's CPU attention needs `head_dim` >= 32."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    fake_model.write_model_files(model_directory)
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])  # required by vLLM's reasoning parser
    tokenizer.save(str(model_directory / "tokenizer.json"))
    sizes = BASE_CONFIG | {"vocab_size": tokenizer.get_vocab_size(), "hidden_size": 64, "head_dim": 32}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes)).save_pretrained(model_directory)
    lora_directory = model_directory / "loras" / "spare"
    lora_directory.mkdir(parents=True)
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    weights = {f"{layer}.lora_A.weight": torch.randn(8, 64), f"{layer}.lora_B.weight": torch.randn(64, 8)}
    save_file(weights, lora_directory / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (lora_directory / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": str(model_directory)})
    )


class TestVllmFeatures:
    """Uses a tiny model with random weights. The last test kills the engine."""

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, tmp_path_factory):
        model_directory = tmp_path_factory.mktemp("model")
        save_tiny_model(model_directory)
        flags = {
            "api-key": API_KEY,
            "served-model-name": ["tiny", "alias"],
            "allowed-origins": '["http://friend.test"]',
            "chat-template": "{{ greeting }}" + fake_model.TEMPLATE,
            "default-chat-template-kwargs": '{"greeting": "Ahoy"}',
            "override-generation-config": '{"temperature": 0, "max_new_tokens": 40}',
            "additional-config": '{"tailrace": {"dialect": "hermes"}}',
            "scheduling-policy": "priority",
            "reasoning-parser": "deepseek_r1",
            "enable-lora": True,
        }
        (model_directory / "flags.yaml").write_text(json.dumps(flags))
        with start_vllm_with_plugin(
            f"--model={model_directory}",
            "--dtype=bfloat16",  # vLLM's LoRA layers do not support float32
            "--config",
            model_directory / "flags.yaml",
            VLLM_PLUGINS="tailrace,lora_filesystem_resolver",
            VLLM_ALLOW_RUNTIME_LORA_UPDATING="1",
            VLLM_LORA_RESOLVER_CACHE_DIR=str(model_directory / "loras"),
            VLLM_KEEP_ALIVE_ON_ENGINE_DEATH="1",
        ) as client:
            client.sdk.api_key, client.directory = API_KEY, model_directory
            yield client

    def test_vllm_flags_configure_prompt_and_sampling(self, client):
        suppress_end_tokens = {"logit_bias": dict.fromkeys(range(256, 262), -100)}
        non_streamed, streamed = (
            client.create_completion(stream=stream, **suppress_end_tokens) for stream in (False, True)
        )
        assert summarize_completion(non_streamed) == summarize_completion(streamed)
        assert (
            non_streamed.model,
            non_streamed.usage.completion_tokens,
            summarize_completion(non_streamed).finish_reason,
        ) == ("tiny", 40, "length")
        rendered = client.sdk.post("/chat/completions/render", body={"messages": HELLO}, cast_to=object)
        assert fake_model.decode_ids(rendered["token_ids"]).startswith("Ahoy")

    def test_vllm_api_key_protects_plugin_routes(self, client):
        def count_tokens(key):
            claude = anthropic.Anthropic(base_url=client.process.url, api_key=key)
            return claude.messages.count_tokens(model="tiny", messages=HELLO).input_tokens

        assert count_tokens(API_KEY) > 0
        with pytest.raises(anthropic.AuthenticationError):
            count_tokens("wrong")

    def test_other_routes_and_cors_rules_are_unchanged(self, client):
        assert [model.owned_by for model in client.sdk.models.list()][:2] == ["vllm", "vllm"]
        assert client.sdk.completions.create(model="tiny", prompt="Hi", max_tokens=1).system_fingerprint[:4] == "vllm"
        assert client.process.fetch_path("/health")[0] == client.process.fetch_path("/openapi.json")[0] == 200
        for origin, allowed in [("http://friend.test", "http://friend.test"), ("http://other.test", None)]:
            create = client.sdk.responses.with_raw_response.create
            reply = create(model="tiny", input="Hi", max_output_tokens=1, extra_headers={"origin": origin})
            assert reply.headers.get("access-control-allow-origin") == allowed

    def test_metrics_include_vllm_and_tailrace_counters(self, client):
        names = ("tailrace_completion_tokens_total", "vllm:generation_tokens_total")
        before = [get_metric_value(client, name) for name in names]
        tokens = client.create_completion(stream=False, max_tokens=3).usage.completion_tokens
        assert [get_metric_value(client, name) - tokens for name in names] == before

    def test_logprobs_match_vllm_completions_route(self, client):
        extra = {"return_token_ids": True, "priority": -1, "cache_salt": "ours"}
        plugin_reply = client.create_completion(
            stream=False, max_tokens=1, logprobs=True, top_logprobs=3, extra_body=extra
        )
        extra = {"return_tokens_as_token_ids": True, "cache_salt": "its"}
        vllm_reply = client.sdk.completions.create(
            model="tiny", prompt=plugin_reply.prompt_token_ids, max_tokens=1, logprobs=3, extra_body=extra
        )
        (token,), (expected,) = plugin_reply.choices[0].logprobs.content, vllm_reply.choices[0].logprobs.top_logprobs
        assert [entry.logprob for entry in token.top_logprobs] == pytest.approx(sorted(expected.values(), reverse=True))
        assert vllm_reply.choices[0].logprobs.tokens == [f"token_id:{id}" for id in plugin_reply.choices[0].token_ids]

    def test_cache_salt_isolates_prefix_cache(self, client):
        def get_cached_token_count(salt):
            messages = [{"role": "user", "content": "Ebb and flow. " * 20}]
            reply = client.create_completion(messages, stream=True, max_tokens=2, extra_body={"cache_salt": salt})
            return reply.usage.prompt_tokens_details.cached_tokens

        assert [get_cached_token_count(salt) > 0 for salt in ("one", "one", "other")] == [False, True, False]

    def test_grammar_applies_with_reasoning_parser(self, client):
        answer = {"type": "json_schema", "json_schema": {"name": "tide", "schema": {"enum": ["ebb", "flow"]}}}
        assert json.loads(
            summarize_completion(client.create_completion(stream=True, response_format=answer)).content
        ) in ("ebb", "flow")

    def test_lora_adapter_is_selectable_while_loaded(self, client):
        def request_model(name):
            reply = client.sdk.chat.completions.create(model=name, messages=HELLO, max_tokens=8)
            return reply.model, summarize_completion(reply)

        _, base_output = request_model("alias")
        load_request = {"lora_name": "late", "lora_path": str(client.directory / "loras/spare")}
        client.sdk.post("/load_lora_adapter", body=load_request, cast_to=str)
        (name, lora_output), resolved = request_model("late"), request_model("spare")
        assert (name, resolved) == ("late", ("spare", lora_output))
        assert lora_output != base_output
        client.sdk.post("/unload_lora_adapter", body={"lora_name": "late"}, cast_to=str)
        assert request_model("late") == ("tiny", base_output)

    def test_vllm_validation_error_returns_400_when_streaming(self, client):
        with pytest.raises(openai.BadRequestError, match=r"vLLM rejected.*vocab"):
            client.create_completion(stream=True, logit_bias={10**7: 1})
        with pytest.raises(openai.BadRequestError, match=r"vLLM rejected.*cache_salt"):
            client.create_completion(stream=True, extra_body={"cache_salt": "a/b"})

    def test_dead_engine_fails_stream_then_returns_503(self, client):
        (core,) = [child for child in psutil.Process(client.process.pid).children() if "Engine" in child.name()]
        core.suspend()
        chunks = client.sdk.chat.completions.create(model="tiny", messages=HELLO, stream=True)
        core.kill()
        with pytest.raises(openai.APIError, match="engine has died"):
            list(chunks)
        with pytest.raises(openai.InternalServerError) as failure:
            client.create_completion(stream=True)
        assert failure.value.status_code == 503
