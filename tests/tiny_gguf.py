"""A GGUF file with a few random weights, and a SentencePiece vocabulary that has a token for each byte."""

import gguf
import numpy as np

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
_TOKEN_TYPES = gguf.TokenType
_TOKENS = {
    "<unk>": _TOKEN_TYPES.UNKNOWN,
    **dict.fromkeys(["<s>", "</s>", "[TOOL_CALLS]", "<|im_end|>"], _TOKEN_TYPES.CONTROL),
    **dict.fromkeys(["<tool_call>", "</tool_call>"], _TOKEN_TYPES.USER_DEFINED),
    **{f"<0x{byte:02X}>": _TOKEN_TYPES.BYTE for byte in range(256)},
    **dict.fromkeys("▁abc", _TOKEN_TYPES.NORMAL),
}
VOCABULARY = list(_TOKENS)
_HIDDEN_SIZE = 32


def write_tiny_gguf(path, template=TEMPLATE, *, adds_space=True, sliding_window=0, uint32_metadata=None):
    """Write the file and return `path`. With `sliding_window` it is a Gemma 3: every sixth layer is global."""
    writer = gguf.GGUFWriter(path, "gemma3" if sliding_window else "llama")
    layer_count, norms = 1, ["attn_norm", "ffn_norm"]
    if sliding_window:
        writer.add_sliding_window(sliding_window)
        layer_count, norms = 6, [*norms, "attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm"]
    writer.add_context_length(2**17)
    writer.add_embedding_length(_HIDDEN_SIZE)
    writer.add_feed_forward_length(_HIDDEN_SIZE)
    writer.add_block_count(layer_count)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(adds_space)
    writer.add_token_list(VOCABULARY)
    writer.add_token_types(list(_TOKENS.values()))
    writer.add_bos_token_id(VOCABULARY.index("<s>"))
    writer.add_eos_token_id(VOCABULARY.index("</s>"))
    writer.add_sampling_top_k(7)
    for key, number in (uint32_metadata or {}).items():
        writer.add_uint32(key, number)
    if template:
        writer.add_chat_template(template)
    random = np.random.default_rng(0)
    writer.add_tensor("token_embd.weight", random.normal(0, 0.3, (len(VOCABULARY), _HIDDEN_SIZE)).astype(np.float32))
    for name in ("output_norm", *(f"blk.{layer}.{norm}" for layer in range(layer_count) for norm in norms)):
        writer.add_tensor(f"{name}.weight", np.ones(_HIDDEN_SIZE, np.float32))
    for layer in range(layer_count):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            writer.add_tensor(
                f"blk.{layer}.{name}.weight", random.normal(0, 0.3, (_HIDDEN_SIZE, _HIDDEN_SIZE)).astype(np.float32)
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
