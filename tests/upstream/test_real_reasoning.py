"""Grammars on real vLLM, with and without its reasoning parser.

The model has random weights and its markers are special tokens, so a valid reply proves that the grammar was enforced.
"""

import json
from contextlib import contextmanager

import pytest

from tailrace.backends.raw.backend import RawBackend
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.server.app import create_app
from tailrace.server.http_server import serve_in_background
from tests.http_client import Client, summarize_completion
from tests.tiny_models import END, END_ID, make_byte_tokenizer
from tests.upstream.fake_model import TEMPLATE
from tests.upstream.programs import UpstreamProcess
from tests.upstream.test_constraints import make_response_format

pytestmark = pytest.mark.heavy

TOKENIZER = make_byte_tokenizer()
TOKENIZER.add_special_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
REASONING_TEMPLATE = TEMPLATE + '{{ {"open": "<think>", "closed": "<think></think>", "allowed": ""}[start or "open"] }}'
SCHEMA = {"type": "object", "properties": {"bird": {"enum": ["🦩"]}}, "required": ["bird"]}
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": TOKENIZER.get_vocab_size(),
    **dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], 64),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1),
    "eos_token_id": END_ID,
}


def write_model(directory):
    TOKENIZER.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": REASONING_TEMPLATE, "eos_token": END}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    (directory / "config.json").write_text(json.dumps(CONFIG))
    return directory


@contextmanager
def serve_upstream(url, directory, **options):
    model = ModelSource(str(directory), UpstreamRuntime(url), dialect="hermes", **options).load()
    with serve_in_background(create_app(RawBackend(model))) as server_url:
        yield Client(f"{server_url}/v1")


@pytest.fixture(scope="module", params=[("--reasoning-parser", "qwen3"), ()], ids=["parser", "no parser"])
def client(request, tmp_path_factory):
    directory = write_model(tmp_path_factory.mktemp("random"))
    with (
        UpstreamProcess("vllm", "--model", directory, "--load-format", "dummy", *request.param) as upstream,
        serve_upstream(upstream.url, directory) as client,
    ):
        yield client


def request_reply(client, start, **options):
    """Request a reply, with a logit bias towards the markers so that the model does not reason or pad forever."""
    bias_by_token = {"</think>": 9, "<tool_call>": 6, "</tool_call>": 6, "}": 6, END: 3}
    biases = {TOKENIZER.token_to_id(token): bias for token, bias in bias_by_token.items()}
    extra = {"chat_template_kwargs": {"start": start}}
    return summarize_completion(
        client.create_completion(stream=False, max_tokens=300, seed=1, logit_bias=biases, extra_body=extra, **options)
    )


@pytest.mark.parametrize("start", ["open", "allowed", "closed"])
def test_response_format_and_forced_call_are_enforced_in_every_reasoning_state(client, start):
    assert json.loads(request_reply(client, start, **make_response_format(SCHEMA)).content) == {"bird": "🦩"}
    tools = [{"type": "function", "function": {"name": "spot", "parameters": SCHEMA}}]
    reply = request_reply(client, start, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert [(name, json.loads(arguments)) for name, arguments in reply.calls] == [("spot", {"bird": "🦩"})]
