"""Loads an Ollama model's template and tokenizer from Ollama's local GGUF file.

Ollama's API exposes neither, but it reports the file's path. Prompts are sent as text, so this tokenizer is used only
for counting. It combines the file's vocabulary with a generic pre-tokenizer, so its counts are approximate.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from tailrace.engines.upstream.adapters.ollama import OllamaAdapter
from tailrace.errors import SetupError
from tailrace.models.files import ModelFiles
from tailrace.models.resolvers.gguf import resolve_gguf_files
from tailrace.models.resolvers.gguf_header import read_header
from tailrace.prompts.token_escape import EngineTokenizer

_BLOB_PATH_PATTERN = re.compile(r"^FROM (.+[/\\]blobs[/\\]sha256-[0-9a-f]{64})$", re.MULTILINE)
_PRETOKENIZER_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _OllamaModelfile(Struct):
    modelfile: str


def resolve_ollama_files(adapter: OllamaAdapter, chat_template: Path | None) -> ModelFiles[EngineTokenizer]:
    """Load the model's files. Raises `SetupError`, whose message omits the file path since clients may see it."""
    response = adapter.client.fetch_optional("/api/show", _OllamaModelfile, {"model": adapter.model.id})
    blob = response and _BLOB_PATH_PATTERN.search(response.modelfile)
    if not (blob and os.path.isfile(blob[1]) and os.access(blob[1], os.R_OK)):
        raise SetupError("ollama does not give its template and tokenizer, and its model's file cannot be read here")
    try:
        files = resolve_gguf_files(blob[1], chat_template=chat_template)
        tokenizer = _build_counting_tokenizer(read_header(Path(blob[1])))
    except SetupError as error:
        raise SetupError(str(error).replace(blob[1], f"ollama's file for {adapter.model.id}")) from error
    tokenizer.add_tokens(list(files.added_tokens))

    def encode_segments(segments: Sequence[str]) -> list[int]:
        return [id for segment in segments for id in tokenizer.encode(segment, add_special_tokens=False).ids]

    return ModelFiles(
        template=files.template,
        tokenizer=EngineTokenizer(files.added_tokens, encode_segments),
        added_tokens=files.added_tokens,
        eos_tokens=(files.template.eos_token,),
    )


def _build_counting_tokenizer(header: Mapping[str, Any]) -> Tokenizer:
    tokens = header["tokenizer.ggml.tokens"]
    if header.get("tokenizer.ggml.model") == "gpt2":
        merges = [tuple(merge.split(" ", 1)) for merge in header.get("tokenizer.ggml.merges", ())]
        try:
            tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
        except Exception as error:  # the library raises no narrower type
            raise SetupError("the vocabulary in ollama's file cannot be read") from error
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(_PRETOKENIZER_PATTERN), "isolated"), byte_level]
        )
    else:  # SentencePiece: equal scores give the segmentation with the fewest tokens
        tokenizer = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 0, byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    return tokenizer
