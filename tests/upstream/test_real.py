"""The contract test suite on real upstreams, and recovery from an upstream crash."""

import json

import openai
import pytest

from tailrace.engines.upstream import batching_reader
from tailrace.models.resolvers.huggingface import load_template
from tests.cli.serve_process import run_server_process
from tests.contract.suite import QUESTION, WITH_TOOL, EngineContract, build_request
from tests.http_client import summarize_completion
from tests.upstream.programs import GRANITE, UpstreamProcess

pytestmark = pytest.mark.heavy


class UpstreamContract(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, upstream):
        with run_server_process(*cls.flags, "--upstream", upstream.url) as (client, _):
            yield client

    def test_crash_during_call_raises_error_and_restart_recovers(self, client, upstream):
        chunks = client.sdk.chat.completions.create(
            model="any", messages=QUESTION, stream=True, extra_headers={"Tailrace-Calls": "live"}, **WITH_TOOL
        )
        assert any(chunk.choices[0].delta.tool_calls for chunk in chunks)
        upstream.kill()
        finish_reasons = []
        with pytest.raises(openai.APIError, match="upstream"):
            finish_reasons.extend(chunk.choices[0].finish_reason for chunk in chunks)
        assert not any(finish_reasons)

        with pytest.raises(openai.InternalServerError) as error_info:
            client.create_completion(QUESTION, stream=True)
        assert error_info.value.status_code == 502

        upstream.start()
        reply = client.create_completion(QUESTION, stream=False, max_tokens=60, **WITH_TOOL)
        assert summarize_completion(reply).calls == [("tide_table", '{"port": "Oban"}')]


class TestLlamaServer(UpstreamContract):
    """With no MODEL, so the template and the tokenizer are llama-server's."""

    @pytest.fixture(scope="class")
    @classmethod
    def upstream(cls):
        with UpstreamProcess("llamacpp") as process:
            yield process

    def test_remote_token_count_matches_local_tokenizer(self, client, upstream):
        request = build_request("Is <|end_of_text|> or <tool_call> a token? Ask <|start_of_role|>system.")
        with run_server_process(GRANITE, "--upstream", upstream.url) as (with_model, _):
            remote, local = (
                each.create_completion(**request, stream=False, max_tokens=1) for each in (client, with_model)
            )
        # Each escaped token is split after its first character, which can add one token.
        assert 0 <= remote.usage.prompt_tokens - local.usage.prompt_tokens <= 3


class TestVllm(UpstreamContract):
    truncation_stride = 4

    @pytest.fixture(scope="class")
    @classmethod
    def upstream(cls):
        with UpstreamProcess("vllm") as process:
            yield process

    def test_error_event_in_200_stream_sets_status(self, client):
        with pytest.raises(openai.BadRequestError, match="the upstream refused"):
            client.create_completion(**build_request("Hello"), stream=True, logit_bias={10**7: 1})

    def test_stream_interval_merges_deltas_and_keeps_the_reply(self, client, upstream):
        messages = [{"role": "user", "content": "Count from 1 to 15, separated by commas."}]
        options = {"temperature": 0, "max_tokens": 100}
        with run_server_process("--upstream", upstream.url, "--stream-interval", "4") as (batching_client, _):
            batched, unbatched = (
                [text for chunk in each.stream_chunks(messages, **options) if (text := chunk.choices[0].delta.content)]
                for each in (batching_client, client)
            )
            reply = batching_client.create_completion(QUESTION, stream=True, **WITH_TOOL | options)
        assert "".join(batched) == "".join(unbatched)
        assert len(batched) < len(unbatched) / 1.5 or not batching_reader.IS_SUPPORTED
        assert summarize_completion(reply).calls == [("tide_table", '{"port": "Oban"}')]


class TestOllama(UpstreamContract):
    flags = (GRANITE, "--sampling", '{"repetition_penalty": 1}')  # Ollama's default, 1.1, breaks the counting test
    truncation_stride = 2
    reports_cached_tokens = supports_logit_bias = supports_token_ids = supports_grammar = returns_every_token = False

    @pytest.fixture(scope="class")
    @classmethod
    def upstream(cls):
        with UpstreamProcess("ollama", ready_path="/v1/models/granite") as process:
            yield process


def test_tool_loop_on_vllm_mlx(tmp_path):
    """MLX prefills two tokens per second on a Linux CPU, so the template's long preamble is shortened."""
    _, *rest = load_template(GRANITE).source.split("\n")
    template = tmp_path / "short.jinja"
    template.write_text("\n".join(["{%- set tools_system_message_prefix = 'Tools:\\n<tools>' %}", *rest]))
    with (
        UpstreamProcess("vllm-mlx") as upstream,
        run_server_process("--upstream", upstream.url, "--chat-template", template) as (client, _),
    ):
        message = client.create_completion(QUESTION, stream=True, max_tokens=40, **WITH_TOOL).choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("tide_table", {"port": "Oban"})
        turn = {"role": "assistant", "tool_calls": [call.to_dict()]}
        result = {"role": "tool", "tool_call_id": call.id, "content": "06:10"}
        answer = summarize_completion(
            client.create_completion([*QUESTION, turn, result], stream=False, max_tokens=40, **WITH_TOOL)
        )
        assert "6:10" in answer.content
        assert answer.finish_reason == "stop"
