import sys

import pytest

from tailrace.errors import SetupError
from tailrace.models.in_process import select_engine
from tests.cli.serve_process import run_server_process
from tests.http_client import summarize_completion
from tests.tiny_models import MARKER, MARKER_ID, save_tiny_mlx_model, save_tokenizer


def select_with_defaults(model, requested="auto", **flags):
    return select_engine(str(model), requested, **{"device": "auto", "dtype": "auto"} | flags)


@pytest.fixture
def set_platform(monkeypatch):
    def patch_platform(system, machine):
        monkeypatch.setattr("platform.system", lambda: system)
        monkeypatch.setattr("platform.machine", lambda: machine)

    return patch_platform


@pytest.mark.parametrize("model", ["model.gguf", "owner/model:Q8_0", "owner/model-GGUF", __file__])
def test_gguf_name_selects_gguf_on_any_platform(set_platform, model):
    set_platform("Darwin", "arm64")
    assert select_with_defaults(model) == "gguf"


@pytest.mark.parametrize(
    ("system", "machine", "engine"),
    [("Darwin", "arm64", "mlx"), ("Darwin", "x86_64", "transformers"), ("Linux", "arm64", "transformers")],
)
def test_directory_selects_mlx_only_on_apple_silicon(set_platform, tmp_path, system, machine, engine):
    set_platform(system, machine)
    assert select_with_defaults(tmp_path) == engine


def test_mac_selects_transformers_if_requested_or_mlx_is_missing(set_platform, monkeypatch, tmp_path):
    set_platform("Darwin", "arm64")
    assert (
        select_with_defaults(tmp_path, "transformers") == select_with_defaults(tmp_path, device="mps") == "transformers"
    )
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    assert select_with_defaults(tmp_path) == "transformers"
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SetupError, match=r"pip install '\.\[mlx\]'"):
        select_with_defaults(tmp_path)


def test_missing_extra_is_named_in_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(SetupError, match=r"pip install '\.\[gguf\]'"):
        select_with_defaults("model.gguf")


@pytest.mark.parametrize(
    ("engine", "flag", "value"),
    [("gguf", "dtype", "float16"), ("gguf", "device", "cuda:1"), ("mlx", "device", "mps")],
)
def test_unsupported_engine_flag_is_rejected(engine, flag, value):
    with pytest.raises(SetupError, match=f"--{flag} {value}"):
        select_with_defaults("model", engine, **{flag: value})


def test_mlx_quantized_model_selects_mlx_on_any_platform(tmp_path):
    save_tiny_mlx_model(tmp_path, quantized=True)
    save_tokenizer(tmp_path, "{{ messages[0].content }}")
    with run_server_process(tmp_path, "--device", "cpu", "--dtype", "bfloat16") as (client, banner):
        reply = client.create_completion(stream=True, max_tokens=2, logit_bias={MARKER_ID: 100})
    assert summarize_completion(reply) == (MARKER * 2, None, [], "length")
    assert "\nDevice    cpu\n" in banner
