"""Upstream detection and configuration errors at startup."""

import json
import subprocess
import sys

import pytest

from tailrace.errors import SetupError
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.models.model import Defaults
from tests.cli.serve_process import run_server_process
from tests.dialect_detection.templates import NAMED
from tests.http_client import summarize_completion
from tests.parser_helpers import TOOLS
from tests.upstream import mocks
from tests.upstream.fake_model import CONTEXT, TEMPLATE, write_model_files
from tests.upstream.mock import MockUpstream
from tests.upstream.mocks import make_model_list
from tests.upstream.programs import find_free_port


def make_mock(kind, routes, **attributes):
    mock = kind()
    mock.routes |= routes
    vars(mock).update(attributes)
    return mock


@pytest.mark.parametrize("kind", mocks.MOCKS)
def test_server_type_and_context_length_are_detected(load_model, kind):
    model = load_model(kind(), suffix="/v1/")
    exceptions = {mocks.VllmMlx: 2 * CONTEXT, mocks.SGLang: CONTEXT - 128}  # the model's own; minus drafts
    assert (model.context_length, model.dialect.name) == (exceptions.get(kind, CONTEXT), "hermes")


def test_model_argument_is_optional_if_upstream_files_are_readable(load_model, model_directory):
    for mock in [
        make_mock(mocks.SGLang, {"/model_info": {"tokenizer_path": model_directory}}),
        make_mock(
            mocks.Vllm,
            {"/v1/models": make_model_list("vllm", root=model_directory, max_model_len=99), "/tokenizer_info": None},
        ),
        make_mock(mocks.VllmMlx, {"/v1/models": make_model_list("vllm-mlx", id=model_directory)}),
    ]:
        assert load_model(mock, name=None).dialect.name == "hermes"


def test_upstream_template_is_used_only_without_model_or_flag(serve_mock, model_directory, tmp_path):
    (file := tmp_path / "flag.jinja").write_text(f"flag{TEMPLATE}")
    info = {"chat_template": f"upstream{TEMPLATE}", "bos_token": "<|begin|>"}
    routes = {
        "/v1/models": make_model_list("vllm", root=model_directory, max_model_len=CONTEXT),
        "/tokenizer_info": info,
    }
    token_counts = []
    for options in ({}, {"name": None, "chat_template": file}, {"name": None}):
        token_counts.append(
            serve_mock(make_mock(mocks.Vllm, routes), **options).run_script("Hi.", stream=False).usage.prompt_tokens
        )
    assert [count - token_counts[0] for count in token_counts] == [0, len("flag"), len("upstream")]


def test_response_template_is_used_with_upstream_chat_template(serve_mock, tmp_path):
    model_directory = write_model_files(tmp_path)
    calls = {"open_pattern": r"<use (?P<name>\w+)>", "close": "</use>", "content": "json", "transform": NAMED}
    path = tmp_path / "tokenizer_config.json"
    declared = {"start_anchor": "assistant: ", "fields": {"tool_calls": calls}}
    path.write_text(json.dumps({**json.loads(path.read_text()), "response_template": declared}))
    info = {"chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant: "}
    routes = {
        "/v1/models": make_model_list("vllm", root=model_directory, max_model_len=CONTEXT),
        "/tokenizer_info": info,
    }
    client = serve_mock(make_mock(mocks.Vllm, routes), name=None)
    completion = client.run_script('<use tide>{"port": "Wick"}</use>', stream=False, tools=TOOLS)
    [call] = completion.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("tide", '{"port": "Wick"}')


_MINIMAL_ROUTES = {"/v1/models": {"data": [{"id": "toy"}]}}
_TWO_MODEL_ROUTES = {"/v1/models": make_model_list("library", {"id": "other:8b"}, id="toy:latest")}
_TRANSFORMERS_ROUTES = {
    "/v1/models": make_model_list("someone"),
    "/openapi.json": {"paths": {"/load_model": {}, "/reset": {}}},
}
_PYTHON_SERVER_HEADER = "BaseHTTP/0.6 Python/3.11"


@pytest.mark.parametrize(
    ("mock", "options", "expected_message"),
    [
        (make_mock(MockUpstream, _MINIMAL_ROUTES), {}, "pass --upstream-kind"),
        (make_mock(MockUpstream, _MINIMAL_ROUTES), {"kind": "vllm"}, "pass --context-length"),
        (make_mock(MockUpstream, {"/v1/models": {"data": None}}), {"kind": "ollama"}, "lists no model"),
        (MockUpstream(), {}, "check the URL"),
        (mocks.Vllm(), {"kind": "sglang"}, "identifies itself as vllm"),
        (mocks.Vllm(), {"kind": "tgi"}, "--upstream-kind must be one of"),
        (mocks.Vllm(), {"context_length": CONTEXT + 1}, f"context length of {CONTEXT} tokens"),
        (mocks.Vllm("secret"), {}, "needs --upstream-key"),
        (mocks.Vllm("secret"), {"key": "a-secret"}, "refused --upstream-key"),
        (mocks.Vllm(), {"key": "secret\r\nX-Other: 1"}, "only visible ASCII"),
        (mocks.Vllm(), {"suffix": "?key=secret"}, "--upstream-key"),
        (make_mock(mocks.Vllm, {"/tokenize": {"tokens": [1, 2, 3]}}), {}, "tokenizer is not that of"),
        (mocks.SGLang(), {"name": None}, "there is no directory .* pass MODEL"),
        (mocks.TensorFold(), {"name": None}, "pass MODEL"),
        (mocks.Ollama(), {"name": None}, "pass MODEL"),
        (mocks.Ollama(), {"name": "toy:latest"}, "URL#NAME"),
        (make_mock(mocks.Ollama, _TWO_MODEL_ROUTES), {}, "several models.*URL#NAME.*toy:latest, other:8b"),
        (make_mock(mocks.Ollama, _TWO_MODEL_ROUTES), {"suffix": "#absent"}, "has no model absent"),
        (mocks.Ollama(), {"defaults": Defaults({"logit_bias": {1: 2}})}, "--sampling: ollama .* logit_bias"),
        (make_mock(mocks.Ollama, {}, controls=["<tool_call>"]), {}, "ollama removes <tool_call> .* llama-server"),
        (mocks.TensorFold(), {"dialect": "harmony"}, r"tensorfold removes <\|channel\|>"),
        (make_mock(MockUpstream, _MINIMAL_ROUTES, server=_PYTHON_SERVER_HEADER), {}, "mlx_lm.server.*--engine mlx"),
        (make_mock(MockUpstream, _MINIMAL_ROUTES, server=_PYTHON_SERVER_HEADER), {"kind": "vllm-mlx"}, "mlx_lm.server"),
        (make_mock(MockUpstream, _TRANSFORMERS_ROUTES), {"kind": "vllm"}, "transformers serve.*--engine transformers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_setup_error_explains_remedy(load_model, mock, options, expected_message):
    with pytest.raises(SetupError, match=expected_message) as error_info:
        load_model(mock, **options)
    assert "secret" not in str(error_info.value)


@pytest.mark.parametrize(
    "url", ["127.0.0.1:1", "ftp://127.0.0.1", "http://127.0.0.1:port", "http://me:secret@127.0.0.1"]
)
def test_invalid_url_is_rejected_and_not_quoted(url):
    with pytest.raises(SetupError, match="--upstream") as error_info:
        ModelSource(None, UpstreamRuntime(url)).load()
    assert "secret" not in str(error_info.value)


def test_unreachable_upstream_error_includes_url():
    url = f"http://127.0.0.1:{find_free_port()}"
    with pytest.raises(SetupError, match=f"{url}.*Connection refused"):
        ModelSource(None, UpstreamRuntime(url)).load()


@pytest.mark.parametrize(("suffix", "model"), [("#toy", "toy:latest"), ("/v1#other:8b", "other:8b")])
def test_url_fragment_selects_model(serve_mock, suffix, model):
    client = serve_mock(make_mock(mocks.Ollama, _TWO_MODEL_ROUTES), suffix=suffix)
    client.run_script("Hi.", stream=False)
    assert client.engine.received[0].body["model"] == model


def test_flags_replace_missing_router_metadata(serve_mock):
    mock = mocks.Vllm()
    mock.routes.clear()
    client = serve_mock(mock, suffix="#toy", kind="vllm", context_length=CONTEXT)
    assert summarize_completion(client.run_script("Hi.", stream=False)).content == "Hi."


def test_unsupported_generation_config_value_logs_warning(load_model, tmp_path, caplog):
    (tmp_path / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.1}))
    load_model(mocks.TensorFold(), name=write_model_files(tmp_path))
    assert "does not support repetition_penalty" in caplog.text


def test_cli_accepts_upstream_flags(exit_stack):
    mock = exit_stack.enter_context(mocks.LlamaCpp("secret"))
    mock.add("Hi.")
    with run_server_process("--upstream", mock.url, "--upstream-key", "secret") as (client, banner):
        assert summarize_completion(client.create_completion(stream=True)).content == "Hi."
    assert "secret" not in banner


def test_upstream_does_not_import_torch(exit_stack, model_directory):
    program = f"""
import sys
from tailrace.models.config import ModelSource, UpstreamRuntime
ModelSource({model_directory!r}, UpstreamRuntime({exit_stack.enter_context(mocks.Vllm()).url!r})).load()
print(sorted({{"torch", "transformers", "numpy"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
