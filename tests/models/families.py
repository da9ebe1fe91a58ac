"""Mock models of popular families: a directory with the real template, architecture and file formats.

The weights are small and random. The vocabulary is small, with the model's markers as special tokens.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from tailrace.models.resolvers.huggingface import resolve_hf_files
from tests.corpus_templates import load_corpus_template
from tests.tiny_models import ARCHITECTURES, BASE_CONFIG, rewrite_as_mxfp4
from tests.tiny_tokenizers import get_tekken_markers, write_huggingface_tokenizer, write_tekken, write_tiktoken

CONTEXT_LENGTH = 8192
_SIZES = {**BASE_CONFIG, "max_position_embeddings": CONTEXT_LENGTH, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_SHARED_EXPERTS = {**_EXPERTS, "n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_DENSE_FIRST = {**_SHARED_EXPERTS, "first_k_dense_replace": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_THINK = "<think> </think>"
_QWEN = f"<|im_start|> <tool_call> </tool_call> <tool_response> </tool_response> {_THINK}"


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    template: str | None  # in the corpus; None if the model ships none
    text_config: dict  # of its language model
    end_tokens: str  # space-separated end-of-turn tokens
    markers: str  # its other special tokens
    biased_tokens: str  # tokens from reasoning to a call, which random weights rarely sample
    write_tokenizer: Callable = write_huggingface_tokenizer
    outer_config: dict = field(default_factory=dict)  # the top-level config, if the model has a vision tower

    def __str__(self):
        return self.name.replace(" ", "-")


FAMILIES = [
    Family(
        "Qwen3.6",
        "qwen3_5",
        "Qwen-Qwen3.6-27B",
        {
            **ARCHITECTURES["recurrent"][1],
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "full_attention_interval": 2,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.5,
                "mrope_section": [2, 1, 1],
            },
        },
        "<|im_end|>",
        _QWEN,
        "</think> <tool_call>",
        outer_config={"vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}},
    ),
    Family(
        "Qwen3-Coder",
        "qwen3_moe",
        "Qwen-Qwen3-Coder-30B-A3B-Instruct",
        {**_EXPERTS, "num_experts": 4},
        "<|im_end|>",
        _QWEN,
        "</think> <tool_call>",
    ),
    Family(
        "gpt-oss",
        "gpt_oss",
        "openai-gpt-oss-120b",
        {**_WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
        "<|return|> <|call|>",
        "<|startoftext|> <|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        "<|end|> <|channel|> <|message|>",
    ),
    Family(
        "Gemma 4",
        "gemma4",
        "google-gemma-4-31B-it",
        {
            **_WINDOW,
            "global_head_dim": 16,
            "pad_token_id": 0,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
            "tie_word_embeddings": True,
            "final_logit_softcapping": 30.0,
        },
        "<eos> <turn|> <|tool_response>",
        "<bos> <|turn> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|> "
        '<|"|> <|think|>',
        "<channel|> <|tool_call>",
        outer_config={"tie_word_embeddings": True, "vision_config": None, "audio_config": None},
    ),
    Family("Devstral", "mistral", None, {"sliding_window": None}, "</s>", "", "[TOOL_CALLS]", write_tekken),
    Family(
        "GLM-4.7",
        "glm4_moe",
        "zai-org-GLM-4.7",
        {**_DENSE_FIRST, "partial_rotary_factor": 0.5, "use_qk_norm": True, "rope_scaling": None},
        "<|endoftext|> <|user|> <|observation|>",
        "[gMASK] <sop> <|system|> <|assistant|> <tool_call> </tool_call> <tool_response> </tool_response> "
        f"<arg_key> </arg_key> <arg_value> </arg_value> {_THINK}",
        "</think> <tool_call>",
    ),
    Family(
        "DeepSeek V4",
        "deepseek_v4",
        None,
        {
            **_SHARED_EXPERTS,
            **dict.fromkeys(["q_lora_rank", "o_lora_rank", "index_head_dim", "sliding_window"], 16),
            **dict.fromkeys(["o_groups", "index_n_heads", "hc_mult", "hc_sinkhorn_iters"], 2),
            "num_key_value_heads": 1,
            "partial_rotary_factor": 0.5,
            "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        },
        "<｜end▁of▁sentence｜>",
        f"<｜begin▁of▁sentence｜> <｜User｜> <｜Assistant｜> ｜DSML｜ {_THINK}",
        "</think> ｜DSML｜",
    ),
    Family(
        "Kimi K2.5",
        "kimi_k25",
        "moonshotai-Kimi-K2.5",
        {
            **_DENSE_FIRST,
            **dict.fromkeys(["kv_lora_rank", "q_lora_rank"], 32),
            **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
            "model_type": "kimi_k2",
        },
        "<|im_end|>",
        "[BOS] <|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|tool_calls_section_begin|> "
        f"<|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> {_THINK}",
        "</think> <|tool_calls_section_begin|> <|tool_call_argument_begin|>",
        write_tiktoken,
        outer_config={
            "vision_config": {
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "hidden_size": 32,
                "intermediate_size": 32,
            },
            "projection_hidden_size": 32,
            "tie_word_embeddings": False,
        },
    ),
    Family(
        "MiniMax M2",
        "minimax_m2",
        "MiniMaxAI-MiniMax-M2",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 0,
            "rotary_dim": 16,
            "scoring_func": "sigmoid",
        },
        "[e~[",
        f"]~!b[ ]~b] <minimax:tool_call> </minimax:tool_call> {_THINK}",
        "</think> <minimax:tool_call>",
    ),
]


def write_files(family, model_directory):
    """Write all files except the weights, and return the resolved `ModelFiles`."""
    markers = (
        get_tekken_markers()
        if family.write_tokenizer is write_tekken
        else f"{family.end_tokens} {family.markers}".split()
    )
    settings = {"eos_token": family.end_tokens.split()[0]}
    if family.template:
        template = load_corpus_template(family.template)
        (model_directory / "chat_template.jinja").write_text(template.source, encoding="utf-8")
        settings["bos_token"] = template.bos_token or None
    family.write_tokenizer(model_directory, markers, settings)
    (model_directory / "config.json").write_text(json.dumps({"model_type": family.model_type}))
    return resolve_hf_files(str(model_directory))


def write_model(family, model_directory):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    tokenizer = write_files(family, model_directory).tokenizer
    end_ids = [tokenizer.token_to_id(token) for token in family.end_tokens.split()]
    text_config = {**_SIZES, **family.text_config, "vocab_size": tokenizer.get_vocab_size(), "eos_token_id": end_ids}
    fields = {"text_config": dict(text_config), **family.outer_config} if family.outer_config else text_config
    torch.manual_seed(0)
    loader = AutoModelForImageTextToText if family.outer_config else AutoModelForCausalLM
    loader.from_config(AutoConfig.for_model(family.model_type, **json.loads(json.dumps(fields)))).save_pretrained(
        model_directory
    )

    # Restore the published keys, which transformers renames on save and the other engines read.
    config = json.loads((model_directory / "config.json").read_text())
    config.get("text_config", config).update(text_config)
    (model_directory / "config.json").write_text(json.dumps({**config, "vocab_size": text_config["vocab_size"]}))
    if family.model_type == "gpt_oss":
        rewrite_as_mxfp4(model_directory)
    if family.model_type == "kimi_k25":
        _restore_kimi_weight_names(model_directory / "model.safetensors")
    return model_directory


def _restore_kimi_weight_names(path):
    """Restore the published names of two weight groups that transformers renames on save."""
    from safetensors.torch import load_file, save_file

    def get_published_name(name):
        return name.replace("language_model.model.blocks", "language_model.model.layers").removeprefix("model.")

    save_file({get_published_name(name): weight.clone() for name, weight in load_file(path).items()}, path)
