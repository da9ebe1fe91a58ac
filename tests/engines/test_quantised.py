"""Quantised weight formats that vendors publish, on transformers. On a CPU they are dequantised on load."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from tailrace.engines.transformers.model_runner import TransformersModelRunner, _build_device_map, load_weights
from tests.tiny_models import BASE_CONFIG, make_tiny_model, rewrite_as_mxfp4, rewrite_weights


def compute_logits(model):
    runner = TransformersModelRunner(model)
    return torch.tensor(runner.compute_logits(runner.prefill_tokens(None, [1, 2, 3]), 4)[1])


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_mxfp4_logits_match_unquantised_weights(tmp_path, dtype):
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt_oss", **BASE_CONFIG, num_local_experts=2, num_experts_per_tok=2)
    reference = AutoModelForCausalLM.from_config(config).eval()
    reference.save_pretrained(tmp_path)
    for name, weight in rewrite_as_mxfp4(tmp_path).items():
        reference.get_parameter(name).data = weight
    assert torch.allclose(
        compute_logits(load_weights(str(tmp_path), "cpu", dtype)),
        compute_logits(reference),
        atol=0.01 if dtype == "auto" else 0.5,
    )


def test_fp8_logits_match_unquantised_weights(tmp_path):
    reference = make_tiny_model()
    reference.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full((2, 2), 1 / 4)
        reference.get_parameter(name).data = weights[name].float() / 4
    rewrite_weights(
        tmp_path, weights, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    )
    assert torch.allclose(
        compute_logits(load_weights(str(tmp_path), "auto", "auto")), compute_logits(reference), atol=0.01
    )


def test_only_auto_device_on_gpu_shards_model():
    gpu, mps = torch.device("cuda"), torch.device("mps")
    assert _build_device_map("auto", gpu) == "auto"
    assert (_build_device_map("cuda", gpu), _build_device_map("auto", mps)) == ({"": gpu}, {"": mps})


def test_sharded_model_runs_and_reports_both_devices(tmp_path):
    """Disk offload substitutes for a second GPU."""
    reference = make_tiny_model()
    reference.save_pretrained(tmp_path)
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    sharded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={**device_map, "model.layers.1": "disk"})
    assert TransformersModelRunner(sharded).capabilities.device == "cpu, disk"
    assert torch.allclose(compute_logits(sharded), compute_logits(reference), atol=0.01)
