"""Converts mock models with llama.cpp's converter, which bundles its own `gguf` module and so runs in a subprocess.

The converter supports only published vocabularies, so the vocabulary is written here.
"""

import json
import sys
import traceback
from pathlib import Path

import gguf
import torch
from conversion import ModelType, get_model_architecture, get_model_class

from tailrace.models.resolvers.huggingface import resolve_hf_files

_ARCHITECTURES = {"Kimi_K25ForConditionalGeneration": "KimiK25ForConditionalGeneration"}  # the published name


def write_vocabulary(writer, files):
    tokenizer = files.tokenizer
    tokens = [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    token_types = gguf.TokenType
    writer.add_token_types(
        [token_types.CONTROL if token in files.added_tokens else token_types.NORMAL for token in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(tokens.index(files.template.bos_token or files.template.eos_token))
    writer.add_eos_token_id(tokens.index(files.template.eos_token))
    writer.add_add_bos_token(False)
    writer.add_chat_template(files.template.source)


@torch.inference_mode()
def convert_model(model_directory):
    config = json.loads((model_directory / "config.json").read_text())
    name = get_model_architecture(config, ModelType.TEXT)
    model_class = get_model_class(_ARCHITECTURES.get(name, name))
    model_class.no_mtp = True  # the mock models have no multi-token prediction layer
    model = model_class(
        model_directory, gguf.LlamaFileType.ALL_F32, model_directory / "model.gguf", eager=True, hparams=config
    )
    model.set_vocab = lambda: write_vocabulary(model.gguf_writer, resolve_hf_files(str(model_directory)))
    model.write()


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        try:
            convert_model(folder)
        except Exception:
            (folder / "model.gguf").unlink(missing_ok=True)
            print(f"{folder.name} was not converted: {traceback.format_exc(limit=-1)}", file=sys.stderr)
