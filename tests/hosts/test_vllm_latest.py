"""The plugin in the API server of the latest vLLM release, with the stub engine core of `vllm_stub_server.py`."""

import json
from pathlib import Path

import anthropic
import openai
import pytest
from websockets.exceptions import InvalidStatus

from tailrace.hosts.vllm.plugin import TESTED_VERSIONS
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, Client, parametrize_stream, summarize_completion
from tests.responses_client import open_websocket, run_websocket_turn
from tests.server.harness import wait_until
from tests.tiny_models import BASE_CONFIG, END
from tests.upstream import fake_model
from tests.upstream.fake_model import decode_ids, encode_text
from tests.upstream.programs import UpstreamProcess

pytestmark = pytest.mark.heavy

API_KEY = "a-key"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model_directory = Path(fake_model.write_model_files(tmp_path_factory.mktemp("model")))
    config = BASE_CONFIG | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": fake_model.TOKENIZER.get_vocab_size(),
        "max_position_embeddings": fake_model.CONTEXT,
    }
    (model_directory / "config.json").write_text(json.dumps(config))
    generation_config = {"temperature": 0.3, "max_new_tokens": 200, "skip_special_tokens": False}
    flags = {
        "model": str(model_directory),
        "api-key": API_KEY,
        "served-model-name": "tiny",
        "chat-template": "{{ greeting }}" + fake_model.TEMPLATE,
        "default-chat-template-kwargs": '{"greeting": "Ahoy"}',
        "override-generation-config": json.dumps(generation_config),
        "reasoning-effort-map": '{"medium": "low"}',
        "scheduling-policy": "priority",
    }
    (model_directory / "flags.yaml").write_text(json.dumps(flags))
    with UpstreamProcess("vllm-stub", "--config", model_directory / "flags.yaml") as process:
        client = Client(f"{process.url}/v1")
        client.process, client.sdk.api_key = process, API_KEY
        yield client


def set_script(client, text="", finish_reason="stop", error=None):
    script = {"token_ids": encode_text(text), "finish_reason": finish_reason, "error": error}
    client.sdk.post(f"{client.process.url}/stub/script", body=script, cast_to=object)


def get_last_request(client):
    return client.sdk.get(f"{client.process.url}/stub/requests", cast_to=object)[-1]


def test_version_is_listed_as_tested(client):
    assert json.loads(client.process.fetch_path("/version")[1])["version"].startswith(f"{TESTED_VERSIONS[-1]}.")


@parametrize_stream
def test_tool_call_and_usage_are_returned(client, stream):
    text = f"\N{FLAMINGO}{TIDE_CALL}{END}"
    set_script(client, text)
    reply = client.create_completion(stream=stream, tools=[TIDE_TOOL])
    assert summarize_completion(reply) == ("\N{FLAMINGO}", None, [("tide_table", '{"port": "Oban"}')], "tool_calls")
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (
        len(encode_text(text)),
        4,
    )


def test_responses_and_messages_apis_are_served(client):
    set_script(client, "Hi" + END)
    claude = anthropic.Anthropic(base_url=client.process.url, api_key=API_KEY)
    assert claude.messages.create(model="tiny", messages=HELLO, max_tokens=9).content[0].text == "Hi"
    assert client.sdk.responses.create(model="tiny", input="Hello").output_text == "Hi"
    assert client.send_request({"messages": HELLO})[0] == 401
    assert "tailrace_completion_tokens_total" in client.process.fetch_path("/metrics")[1]


def test_vllm_flags_and_request_fields_reach_engine_core(client):
    set_script(client, "Hi" + END)
    fields = {"cache_salt": "salt", "priority": -2, "top_k": 5}
    client.create_completion(stream=False, extra_body=fields, extra_headers={"x-session-id": "session"})
    request = get_last_request(client)
    assert decode_ids(request["prompt_token_ids"]).startswith("Ahoy")
    expected = fields | {"temperature": 0.3, "max_tokens": 200, "session_id": "session"}
    assert {name: request[name] for name in expected} == expected


def test_required_tool_choice_grammar_passes_vllm_validation(client):
    set_script(client, TIDE_CALL + END)
    client.create_completion(stream=False, tools=[TIDE_TOOL], tool_choice="required")
    request = get_last_request(client)
    assert "tide_table" in request["structural_tag"]
    assert request["reasoning_ended"]


@pytest.mark.parametrize("fields", [{"logit_bias": {10**7: 1}}, {"cache_salt": "a/b"}])
def test_vllm_validation_error_returns_400(client, fields):
    with pytest.raises(openai.BadRequestError, match="vLLM rejected"):
        client.create_completion(stream=True, extra_body=fields)


@pytest.mark.parametrize(("retryable", "status"), [(True, 503), (False, 500)])
def test_engine_core_error_returns_503_only_if_retryable(client, retryable, status):
    set_script(client, error={"code": "engine_paused", "message": "Paused.", "retryable": retryable})
    with pytest.raises(openai.APIStatusError, match="Paused") as failure:
        client.create_completion(stream=True)
    assert failure.value.status_code == status


def test_client_disconnect_aborts_request(client):
    set_script(client, "Hi", finish_reason=None)
    with client.sdk.chat.completions.create(model="tiny", messages=HELLO, stream=True) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)
    wait_until(lambda: get_last_request(client)["is_aborted"])


def test_disabled_image_route_returns_403(client):
    """Checks the status that the upstream adapter interprets as a missing --enable-scale-out."""
    assert (
        client.send_request({}, path="/inference/v1/generate", headers={"authorization": f"Bearer {API_KEY}"})[0] == 403
    )


def test_stored_response_is_continued_over_a_websocket(client):
    set_script(client, f"Ebb{END}")
    first = client.sdk.responses.create(model="tiny", input="One")
    with open_websocket(client, {"x-api-key": API_KEY}) as connection:
        second = run_websocket_turn(connection, input="Two", previous_response_id=first.id)[-1]["response"]
    items = client.sdk.responses.input_items.list(second["id"], order="asc")
    assert [item.content[0].text for item in items] == ["One", "Ebb", "Two"]
    with pytest.raises(InvalidStatus):
        open_websocket(client).__enter__()
    with pytest.raises(openai.AuthenticationError):
        client.sdk.with_options(api_key="wrong").conversations.create()
