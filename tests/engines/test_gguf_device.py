"""GPU offload of a GGUF model's layers. The mock GPU fails to load more layers than its capacity."""

import pytest
import xllamacpp

from tailrace.engines.gguf.server import LlamaServer
from tailrace.errors import SetupError
from tests.tiny_gguf import write_tiny_gguf

MOCK_GPU = {"name": "CUDA0", "description": "A card", "type": xllamacpp.ggml_backend_dev_type(1)}


def load_and_get_device(tmp_path, *, on_cpu=False):
    path = write_tiny_gguf(tmp_path / "tiny.gguf")
    server = LlamaServer(path, context_length=256, parallel=1, on_cpu=on_cpu, cache_bytes=0, layer_count=40)
    server.close()
    return server.device


def install_mock_gpu(monkeypatch, layer_capacity):
    real_server = xllamacpp.Server

    def start(params):
        if (41 if params.n_gpu_layers < 0 else params.n_gpu_layers) > layer_capacity:
            raise RuntimeError("Failed to init server")
        return real_server(params)

    monkeypatch.setattr(xllamacpp, "Server", start)
    monkeypatch.setattr(xllamacpp, "get_device_info", lambda: [MOCK_GPU])


@pytest.mark.parametrize(
    ("layer_capacity", "device"),
    [(41, "CUDA0 (A card)"), (27, "CUDA0 (A card) for 25 of 40 layers, and cpu for the rest")],
)
def test_layers_move_to_cpu_until_model_fits(tmp_path, monkeypatch, layer_capacity, device):
    install_mock_gpu(monkeypatch, layer_capacity)
    assert load_and_get_device(tmp_path) == device


def test_model_that_never_loads_raises_setup_error(tmp_path, monkeypatch):
    install_mock_gpu(monkeypatch, -1)
    with pytest.raises(SetupError, match="cannot load"):
        load_and_get_device(tmp_path)


def test_on_cpu_ignores_gpu(tmp_path, monkeypatch):
    install_mock_gpu(monkeypatch, 0)
    assert load_and_get_device(tmp_path, on_cpu=True) == "cpu"


def test_device_reports_build_without_gpu(tmp_path):
    if len(xllamacpp.get_device_info()) > 1:
        pytest.skip("this build has more than a CPU")
    assert load_and_get_device(tmp_path) == "cpu (this build of xllamacpp finds no GPU)"
