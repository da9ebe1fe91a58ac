"""Real architectures with a few random weights, and a tokenizer with one token for each byte."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END, MARKER = "<|end|>", "[TOOL_CALLS]"
END_ID, MARKER_ID = 256, 257

BASE_CONFIG = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "initializer_range": 0.3,  # large enough that every context token affects the output
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": END_ID,
    "pad_token_id": None,
}
ARCHITECTURES = {
    "attention": ("llama", {}),
    "sliding-window": ("gemma3_text", {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}),
    "recurrent": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
    ),
    "forgetful": ("mamba", {}),  # loses its state when it is given several tokens at once
}


def make_byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: token_id for token_id, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, MARKER])
    return tokenizer


def make_tiny_model(architecture="attention"):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **BASE_CONFIG, **settings)).eval()


def rewrite_weights(model_directory, weights, quantization_config):
    from safetensors.torch import save_file

    save_file(weights, model_directory / "model.safetensors")
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps({**config, "quantization_config": quantization_config}))


def rewrite_as_mxfp4(model_directory):
    """Replace a saved gpt-oss's experts with random MXFP4 weights. Return them dequantized."""
    import torch
    from safetensors.torch import load_file

    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    weights, dequantized = load_file(model_directory / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        codes = torch.randint(16, weights.pop(name).mT.shape)
        dequantized[name] = values[codes].mT / 8
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).unsqueeze(2)
        weights[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 3, dtype=torch.uint8)
    unquantized_modules = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite_weights(model_directory, weights, {"quant_method": "mxfp4", "modules_to_not_convert": unquantized_modules})
    return dequantized


_MLX_ARCHITECTURES = {
    "attention": {"model_type": "llama"},
    "sliding-window": {
        "model_type": "gemma4_text",
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 16,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    },
    "recurrent": {**ARCHITECTURES["recurrent"][1], "model_type": "qwen3_5", "full_attention_interval": 2},
}


def save_tiny_mlx_model(model_directory, architecture="attention", *, quantized=False):
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map
    from mlx_lm.utils import load_model, quantize_model

    mx.disable_compile()  # on a CPU it runs a C++ compiler, for seconds
    config = {**BASE_CONFIG, **_MLX_ARCHITECTURES[architecture], "rms_norm_eps": 1e-6}
    (model_directory / "config.json").write_text(json.dumps(config))
    model, _ = load_model(model_directory, strict=False)
    mx.random.seed(0)
    model.update(tree_map(lambda w: w if w.ndim == 1 else 0.3 * mx.random.normal(w.shape), model.parameters()))
    if quantized:
        model, config = quantize_model(model, config, group_size=32, bits=8)
        (model_directory / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(model_directory / "model.safetensors"), dict(tree_flatten(model.parameters())))


def save_tokenizer(model_directory, template):
    make_byte_tokenizer().save(str(model_directory / "tokenizer.json"))
    (model_directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": template}))
