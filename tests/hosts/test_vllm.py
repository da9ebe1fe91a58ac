"""The vLLM plugin on a fake vLLM, tested through the official SDKs."""

import asyncio
import json
import logging
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

import anthropic
import openai
import pytest

from tailrace.errors import SetupError
from tailrace.hosts.vllm.plugin import PLUGIN_NAME, Plugin, require_endpoint_plugins
from tailrace.server.http_server import serve_in_background
from tests.hosts import fake_vllm
from tests.hosts.fake_vllm import (
    HANG,
    FakeEngineClient,
    GracefulHTTPError,
    RetryableRequestError,
    VLLMClientError,
    VLLMError,
)
from tests.http_client import HELLO, TIDE_CALL, TIDE_TOOL, Client, parametrize_stream, summarize_completion
from tests.images.fixtures import make_image, make_user_message, request_completion
from tests.server.harness import wait_until
from tests.tiny_models import END, MARKER
from tests.upstream import fake_model
from tests.upstream.fake_model import DIALECT_END_TOKEN, decode_ids, encode_text

API_KEYS = ["first-key", "second-key"]


@pytest.fixture(scope="module", autouse=True)
def vllm():
    log = logging.getLogger("tailrace")
    before = log.handlers, log.level
    with fake_vllm.install_fake_vllm() as module:
        yield module
    log.handlers, level = before
    log.setLevel(level)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return fake_model.write_model_files(tmp_path_factory.mktemp("model"))


@contextmanager
def serve_plugin(engine, **flags):
    """Yield a client of the fake server. As in vLLM, the plugin is initialized on the serving event loop."""
    apps = []

    async def app(scope, receive, send):
        if not apps:
            apps.append(await fake_vllm.start_app(engine, **flags))
        await apps[0](scope, receive, send)

    with serve_in_background(app) as url:
        client = Client(f"{url}/v1", engine)
        client.send_request(None, path="/v1/models", method="GET")
        client.state = apps[0].state
        client.sdk.api_key = API_KEYS[0]
        yield client


@pytest.fixture(scope="module")
def client(model_directory):
    with serve_plugin(FakeEngineClient(model_directory), api_key=API_KEYS) as client:
        yield client


def post_request(client, path="/v1/chat/completions", body=None, **headers):
    headers = {"x-api-key": API_KEYS[0], "content-type": "application/json"} | headers
    with client.open_connection(body or {"messages": HELLO}, path=path, headers=headers) as connection:
        response = connection.getresponse()
        return response.status, response.headers, response.read()


# Responses.


@parametrize_stream
def test_tool_call_is_parsed_from_any_token_grouping(client, stream):
    ids = encode_text(f"\N{FLAMINGO}{TIDE_CALL}{END}")
    client.engine.add_script(ids[:2], ids[2:3], ids[3:20], ids[20:])
    reply = client.create_completion(stream=stream, tools=[TIDE_TOOL])
    assert summarize_completion(reply) == ("\N{FLAMINGO}", None, [("tide_table", '{"port": "Oban"}')], "tool_calls")
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (len(ids), 4)
    assert not client.engine.requests[-1].is_aborted


def test_plugin_serves_messages_responses_and_token_counts(client):
    claude = anthropic.Anthropic(base_url=client.base_url.removesuffix("/v1"), api_key=API_KEYS[1])
    message = claude.messages.create(model="tide", messages=HELLO, max_tokens=9)
    prompt_token_ids = client.engine.requests[-1].prompt["prompt_token_ids"]
    assert message.content[0].text == client.sdk.responses.create(model="tide", input="Hello").output_text == "Hi"
    assert claude.messages.count_tokens(model="tide", messages=HELLO).input_tokens == len(prompt_token_ids)
    assert client.sdk.responses.input_tokens.count(model="tide", input="Hello").input_tokens == len(prompt_token_ids)
    assert json.loads(post_request(client, "/v1/chat/completions/render")[2])["token_ids"] == prompt_token_ids
    assert post_request(client, "/v1/completions")[2] == b'"vLLM\'s own"'


@pytest.mark.parametrize("end", [END, DIALECT_END_TOKEN, MARKER], ids=["the model's", "the dialect's", "only vLLM's"])
def test_end_token_is_excluded_from_content(client, end):
    client.engine.add_script("H", "i" + end)
    assert summarize_completion(client.create_completion(stream=False)) == ("Hi", None, [], "stop")
    assert client.engine.requests[-1].parameters.stop_token_ids == encode_text(END + DIALECT_END_TOKEN)


def test_truncated_call_has_finish_reason_length(client):
    client.engine.add_script(TIDE_CALL[:-20], finish_reason="length")
    assert summarize_completion(client.create_completion(stream=True, tools=[TIDE_TOOL])).finish_reason == "length"


def test_sampling_scheduling_and_routing_fields_are_forwarded(client):
    headers = {"x-data-parallel-rank": "1", "x-session-id": "s", "traceparent": "t", "x-request-id": "mine"}
    extra = {"cache_salt": "salt", "priority": -2, "top_k": -1}
    client.create_completion(
        stream=False, max_tokens=7, top_p=0, logit_bias={5: 2}, extra_body=extra, extra_headers=headers
    )
    request = client.engine.requests[-1]
    parameters = request.parameters
    assert (parameters.max_tokens, parameters.top_k, parameters.logit_bias) == (7, 0, {5: 2})
    assert 0 < parameters.top_p < 0.001
    assert not hasattr(parameters, "temperature")
    assert (request.prompt["cache_salt"], request.priority) == ("salt", -2)
    assert (request.data_parallel_rank, request.session_id, request.trace_headers) == (1, "s", {"traceparent": "t"})
    assert request.id.startswith("mine")

    client.create_completion(stream=False, extra_headers={"x-vllm-priority": "-5", "x-data-parallel-rank": "first"})
    assert (client.engine.requests[-1].priority, client.engine.requests[-1].data_parallel_rank) == (-5, None)


def test_required_tool_choice_sends_grammar_with_reasoning_ended(client):
    client.engine.add_script(TIDE_CALL + END)
    client.create_completion(stream=False, tools=[TIDE_TOOL], tool_choice="required")
    request = client.engine.requests[-1]
    assert "tide_table" in json.loads(request.parameters.structured_outputs.structural_tag)["format"]["grammar"]
    assert request.reasoning_ended


def test_logprobs_and_token_ids_are_returned_per_token(client):
    client.engine.add_script("Hi" + END)
    (choice,) = client.create_completion(
        stream=False, logprobs=True, top_logprobs=1, extra_body={"return_token_ids": True}
    ).choices
    logprobs = [
        (entry.token, entry.logprob, [top.token for top in entry.top_logprobs]) for entry in choice.logprobs.content
    ]
    assert logprobs[:2] == [("H", -3, ["a"]), ("i", -3, ["a"])]
    assert choice.token_ids == encode_text("Hi" + END)


def test_lora_adapter_is_selectable_after_loading(client):
    def request_model(name):
        reply = client.sdk.chat.completions.create(model=name, messages=HELLO)
        return reply.model, client.engine.requests[-1].lora_request

    assert request_model("late") == request_model("tide-alias") == ("tide", None)
    client.state.openai_serving_models.lora_requests["late"] = "its request"
    assert request_model("late") == ("late", "its request")
    assert request_model("on-disk") == ("on-disk", "the adapter on disk")
    with pytest.raises(openai.BadRequestError, match="it is broken"):
        request_model("broken")


def test_vllm_processor_receives_images_and_counts_their_tokens(model_directory):
    template = """{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}
    {%- for part in message.content %}{{ part.text if part.type == "text" else "<|begin|>" }}{% endfor %}
    {%- endif %}{% endfor %}"""
    with serve_plugin(FakeEngineClient(model_directory, images=2), template=template) as client:
        _, tokens, _ = request_completion(
            client, "chat", [make_user_message(make_image("red", (8, 8)), "or", make_image("blue", (20, 8)))]
        )
        with pytest.raises(openai.BadRequestError, match="at most 2 images"):
            request_completion(client, "chat", [make_user_message(*[make_image("red")] * 3)])
    prompt = client.engine.requests[-1].prompt
    assert tokens == len(prompt["prompt_token_ids"]) == len(encode_text("<|begin|>or<|begin|>")) + 28
    assert [image.getpixel((0, 0)) for image in prompt["multi_modal_data"]["image"]] == [(255, 0, 0), (0, 0, 255)]


# Failures.


def test_client_disconnect_aborts_request(client):
    client.engine.add_script("Hi", HANG)
    with client.sdk.chat.completions.create(model="tide", messages=HELLO, stream=True) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)
        assert client.state.server_load_metrics == 1
    wait_until(lambda: client.engine.requests[-1].is_aborted and not client.state.server_load_metrics)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (VLLMClientError("no"), 400),
        (GracefulHTTPError("no"), 503),
        (RetryableRequestError("no"), 503),
        (VLLMError("no"), 500),
    ],
)
def test_error_before_first_token_sets_http_status(client, error, status):
    client.engine.add_script(error)
    with pytest.raises(openai.APIStatusError, match=r"vLLM.*: no") as failure:
        client.create_completion(stream=True)
    assert failure.value.status_code == status


@pytest.mark.parametrize("field", [{"cache_salt": "a/b"}, {"seed": 2**63}, {"priority": -(2**64)}, {"top_k": 2**70}])
def test_invalid_fields_are_rejected_before_engine(client, field):
    before = len(client.engine.requests)
    with pytest.raises(openai.BadRequestError, match=min(field)):
        client.create_completion(stream=True, extra_body=field)
    assert len(client.engine.requests) == before


@pytest.mark.parametrize("finish_reason", ["abort", "error"])
def test_abort_or_error_finish_reason_is_reported_as_error(client, finish_reason):
    client.engine.add_script(TIDE_CALL, [], finish_reason=finish_reason)
    with pytest.raises(openai.APIError, match=f"did not complete.*{finish_reason}"):
        client.create_completion(stream=True, tools=[TIDE_TOOL])


def test_dead_engine_returns_503_and_updates_metrics(client, monkeypatch):
    sample = client.state.registry.get_sample_value
    assert sample("tailrace_upstream_up", {"model": "tide"}) == 1
    monkeypatch.setattr(client.engine, "errored", True)
    client.engine.add_script(VLLMError())
    status, _, body = post_request(client, "/v1/messages", {"model": "tide", "messages": HELLO, "max_tokens": 1})
    assert (status, b"has died" in body) == (503, True)
    assert (
        sample("tailrace_requests_total", {"route": "/v1/messages", "status": "503", "key": "", "model": "tide"}) == 1
    )
    wait_until(lambda: sample("tailrace_upstream_up", {"model": "tide"}) == 0)
    monkeypatch.undo()
    post_request(client)


# Authentication and CORS.


@pytest.mark.parametrize(
    ("bearer", "api_key", "status"),
    [
        (API_KEYS[1], "", 200),
        ("placeholder", API_KEYS[1], 200),
        (API_KEYS[0], "placeholder", 200),
        ("", "", 401),
        ("a", "b", 401),
    ],
)
def test_api_keys_are_accepted_in_either_header(client, bearer, api_key, status):
    assert post_request(client, authorization=f"Bearer {bearer}", **{"x-api-key": api_key})[0] == status


def test_vllm_cors_rules_apply_and_form_posts_are_rejected(client):
    assert post_request(client, origin="http://friend.test")[1].get_all("access-control-allow-origin") == [
        "http://friend.test"
    ]
    assert "access-control-allow-origin" not in post_request(client, origin="http://other.test")[1]
    assert post_request(client, origin="http://other.test", **{"content-type": "text/plain"})[0] == 403


# Startup.


def test_vllm_flags_and_plugin_options_configure_model(model_directory, caplog):
    generation = {"temperature": 0.3, "max_new_tokens": 50, "skip_special_tokens": False}
    engine = FakeEngineClient(model_directory, policy="fcfs", generation=generation)
    options = {"dialect": "qwen3", "reasoning-field": "reasoning", "max_tools": "3"}
    with serve_plugin(
        engine,
        template="{{ greeting }} {{ messages[-1].content }}<think>",
        default_chat_template_kwargs={"greeting": "Ahoy"},
        additional_config={"tailrace": options, "another": "plugin's"},
        tool_call_parser="hermes",
        reasoning_effort_map={"medium": "low"},
        kv_transfer_config="a connector",
    ) as client:
        engine.add_script("Hm.</think>Hi" + END)
        reply = client.create_completion(stream=False, extra_body={"priority": 1})
    (request,) = engine.requests
    assert decode_ids(request.prompt["prompt_token_ids"]) == "Ahoy Hello<think>"
    assert (request.parameters.temperature, request.parameters.max_tokens) == (0.3, 50)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("Hm.", "Hi")
    assert "does not support priority" in reply.to_json()
    assert "ignore --reasoning-effort-map, --tool-call-parser" in caplog.text
    assert "kv_transfer_params" in caplog.text


def test_records_redact_vllm_api_keys(model_directory, tmp_path):
    options = {"tailrace": {"record": str(tmp_path / "records")}}
    with serve_plugin(FakeEngineClient(model_directory), api_key=API_KEYS, additional_config=options) as client:
        client.create_completion([{"role": "user", "content": f"The other key is {API_KEYS[1]}"}], stream=False)
        wait_until(lambda: any(tmp_path.rglob("*.json")))
    (record,) = tmp_path.rglob("*.json")
    assert "The other key is" in record.read_text()
    assert API_KEYS[1] not in record.read_text()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"dialekt": "x"}, "unknown field `dialekt`.*The options are dialect"),
        ({"calls": "late"}, "'late'.*calls"),
        ({"max_tools": 0}, "max_tools"),
        ({"dialect": "klingon"}, "klingon"),
        ("qwen3", "Expected `object`"),
    ],
)
def test_invalid_option_fails_startup(model_directory, options, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        asyncio.run(fake_vllm.start_app(FakeEngineClient(model_directory), additional_config={"tailrace": options}))


def test_untested_version_warns_and_generates_probe_token(vllm, model_directory, monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", "9.1.0")
    engine = FakeEngineClient(model_directory)
    asyncio.run(fake_vllm.start_app(engine))
    assert "not with 9.1.0" in caplog.text
    assert [request.parameters.max_tokens for request in engine.requests] == [1]

    engine.generate = lambda prompt, parameters, request_id: None
    with pytest.raises(SetupError, match=r"cannot run inside vLLM 9\.1\.0: .*unexpected keyword.*--upstream"):
        asyncio.run(fake_vllm.start_app(engine))


def test_unsupported_vllm_fails_only_if_plugin_is_enabled(vllm, monkeypatch):
    monkeypatch.setattr(vllm.envs, "VLLM_USE_RUST_FRONTEND", True)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    require_endpoint_plugins()
    monkeypatch.setenv("VLLM_PLUGINS", "another,tailrace")
    with pytest.raises(SetupError, match="Rust"):
        require_endpoint_plugins()
    monkeypatch.delattr(vllm.plugins, "load_endpoint_plugins")
    with pytest.raises(SetupError, match="no endpoint plugins"):
        require_endpoint_plugins()


def test_entry_points_import_only_standard_library():
    """vLLM only logs an exception from importing or instantiating a plugin."""
    root = Path(__file__).parents[2]
    groups = tomllib.loads((root / "pyproject.toml").read_text())["project"]["entry-points"]
    entry_point_names = [
        resolve_name(groups[f"vllm.{group}_plugins"][PLUGIN_NAME]).__name__ for group in ("general", "endpoint")
    ]
    assert entry_point_names == [require_endpoint_plugins.__name__, Plugin.__name__]
    code = f"import {Plugin.__module__} as module; module.Plugin()"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=root / "src", check=True)
