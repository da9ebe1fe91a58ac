"""Features of an engine that tailrace passes on: sampling extensions, `/props` and llama-swap."""

import json

import pytest

from tailrace.errors import SetupError
from tailrace.models.model import Defaults
from tests.cli.serve_process import run_server_process
from tests.http_client import HELLO, TIDE_TOOL
from tests.upstream import mocks
from tests.upstream.llama_swap import MockLlamaSwap

EXTENSIONS = {"min_tokens": 3, "bad_words": ["ebb"], "dry_multiplier": 0.8, "mirostat": 2, "repeat_last_n": 32}


def get_json(client, path):
    status, body = client.send_request(None, path=path, method="GET")
    return status, json.loads(body)


@pytest.mark.parametrize(
    ("mock_class", "forwarded_names"),
    [
        (mocks.LlamaCpp, {"dry_multiplier", "mirostat", "repeat_last_n"}),
        (mocks.Vllm, {"min_tokens", "bad_words"}),
        (mocks.SGLang, {"min_tokens"}),
        (mocks.Ollama, {"repeat_last_n"}),
    ],
)
def test_extension_is_forwarded_or_reported(serve_mock, mock_class, forwarded_names):
    client = serve_mock(mock_class())
    reply = client.run_script("Hi.", stream=False, extra_body=EXTENSIONS)
    body = client.engine.received[-1].body
    sent_fields = body.get("options", body)
    assert {name: sent_fields[name] for name in EXTENSIONS if name in sent_fields} == {
        name: EXTENSIONS[name] for name in forwarded_names
    }
    assert {notice["raw"] for notice in reply.tailrace["notices"]} == EXTENSIONS.keys() - forwarded_names


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 50}])
def test_vllm_min_tokens_is_limited_to_max_tokens(serve_mock, fields):
    client = serve_mock(mocks.Vllm())
    client.run_script("Hi.", stream=False, max_tokens=9, extra_body=fields | {"stop_token_ids": [7]})
    body = client.engine.received[-1].body
    assert (body["min_tokens"], "ignore_eos" in body, body["stop_token_ids"][-1]) == (9, False, 7)
    assert len(body["stop_token_ids"]) > 1


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 3},
        {"repeat_last_n": 2**31},
        {"xtc_probability": -1},
        {"dry_sequence_breakers": ["a"] * 65},
        {"ignore_eos": True, "tools": [TIDE_TOOL], "tool_choice": "required"},
    ],
)
def test_invalid_extension_is_rejected(serve_mock, fields):
    client = serve_mock(mocks.LlamaCpp())
    status, body = client.send_request({"messages": HELLO, **fields})
    assert (status, json.loads(body)["error"]["param"], client.engine.received) == (400, next(iter(fields)), [])


def test_unsupported_extension_in_sampling_flag_fails_at_startup(load_model):
    with pytest.raises(SetupError, match="--sampling: vllm does not support mirostat"):
        load_model(mocks.Vllm(), defaults=Defaults({"mirostat": 2}))


def test_props_is_read_only_and_needs_llama_server(serve_mock):
    client = serve_mock(mocks.LlamaCpp())
    assert get_json(client, "/props") == (200, client.engine.routes["/props"])
    assert client.send_request({}, path="/props")[0] == 405
    assert get_json(serve_mock(mocks.Vllm()), "/props")[0] == 404


def test_llama_swap_loads_only_the_requested_model(exit_stack):
    servers = {"org/first:q4": mocks.LlamaCpp(), "second": mocks.Vllm()}
    urls = {name: exit_stack.enter_context(mock).url for name, mock in servers.items()}
    swap = exit_stack.enter_context(MockLlamaSwap(urls, ["small"]))
    client, _ = exit_stack.enter_context(run_server_process("--upstream", swap.url))
    assert [model.id for model in client.sdk.models.list()] == list(servers)
    assert swap.requested_models == []

    for requested_name, name in (("small", "org/first:q4"), ("second", "second")):
        servers[name].add("Hi.")
        reply = client.sdk.chat.completions.create(model=requested_name, messages=HELLO)
        assert (reply.model, reply.choices[0].message.content, set(swap.requested_models)) == (name, "Hi.", {name})
        assert servers[name].received[-1].body["model"] == "toy"
        swap.requested_models.clear()
        assert (get_json(client, "/ready")[0], swap.requested_models) == (200, [])
