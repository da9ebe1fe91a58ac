"""Loads a GGUF model's template, vocabulary and config from a file or the Hugging Face Hub."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tailrace.errors import SetupError
from tailrace.input_files import combine_named_templates, read_template
from tailrace.models.files import ModelFiles, translate_hub_errors
from tailrace.models.resolvers.gguf_header import read_header
from tailrace.templates.template import ChatTemplate

_DEFAULT_QUANTIZATION = "Q4_K_M"
_SHARD_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # GGUF token types
_ADDED_TOKEN_TYPES = (_UNKNOWN, _CONTROL, _USER_DEFINED)  # llama.cpp matches these before it tokenizes the rest
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def resolve_gguf_files(model: str, *, chat_template: Path | None = None) -> ModelFiles[None]:
    """Load the files of `model`, a file path or a Hub repository with an optional `:QUANTISATION` suffix."""
    path = resolve_gguf_path(model)
    header = read_header(path)
    vocabulary = header.get("tokenizer.ggml.tokens")
    if not vocabulary:
        raise SetupError(f"{model} has no vocabulary: give the model itself, or the first of its shards")
    tokens = _get_special_tokens(header, vocabulary)
    typed_tokens = list(zip(vocabulary, header.get("tokenizer.ggml.token_type", ()), strict=False))
    added_tokens = {
        text: token_type != _USER_DEFINED
        for text, token_type in typed_tokens
        if text and token_type in _ADDED_TOKEN_TYPES
    }
    added_tokens |= {tokens[name]: True for name in ("bos_token", "eos_token", "eot_token") if tokens.get(name)}
    control_tokens = [
        (text, id) for id, (text, token_type) in enumerate(typed_tokens) if text and token_type == _CONTROL
    ]
    return ModelFiles(
        template=read_template(chat_template, tokens) if chat_template else _require_template(header, tokens, model),
        tokenizer=None,
        added_tokens=added_tokens,
        context_length=header.get(f"{header.get('general.architecture')}.context_length"),
        generation_config={
            field_name: header.get(f"general.sampling.{gguf_name}") for gguf_name, field_name in _SAMPLING_KEYS.items()
        },
        path=path,
        layer_count=header.get(f"{header.get('general.architecture')}.block_count", 0),
        vocabulary_size=len(vocabulary),
        unused_control_tokens={text: id for text, id in control_tokens if text not in tokens.values()},
    )


def is_gguf_model(model: str) -> bool:
    """Return whether `model` is a file, `REPOSITORY:QUANTISATION`, or a repository whose name ends with `gguf`."""
    path = Path(model).expanduser()
    if path.exists():
        return path.is_file()
    return model.lower().endswith("gguf") or (":" in model and not _is_path(model))


def select_shards(repository: str, names: Iterable[str], quantization: str) -> list[str]:
    """Return the shards of the single model whose file name ends with `quantization`."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if _SHARD_SUFFIX.search(name) and "mmproj" not in name.lower():  # mmproj is a vision encoder
            models.setdefault(_SHARD_SUFFIX.sub("", name), []).append(name)
    if not models:
        raise SetupError(f"{repository} has no GGUF file")
    if not quantization and len(models) == 1:
        return models.popitem()[1]
    expected = quantization or _DEFAULT_QUANTIZATION
    suffix_pattern = re.compile(rf"(^|[-_./]){re.escape(expected)}$", re.IGNORECASE)
    matches = [model for model in models if suffix_pattern.search(model)]
    if len(matches) != 1:
        problem = "several files" if matches else "no file"
        choices = ", ".join(matches or models)
        raise SetupError(f"{repository} has {problem} for {expected}: after a colon, give the end of one of {choices}")
    return models[matches[0]]


def _is_path(model: str) -> bool:
    return Path(model).expanduser().is_absolute() or model.startswith(".") or model.lower().endswith(".gguf")


def resolve_gguf_path(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise SetupError(f"{model} is a directory: give the GGUF engine a file")
    if _is_path(model):
        raise SetupError(f"there is no file {model}")
    repository, _, quantization = model.partition(":")
    first_shard, *_ = [
        download_repository_file(repository, shard)
        for shard in select_shards(repository, list_repository_files(repository), quantization)
    ]
    return first_shard


def is_repository(model: str) -> bool:
    return not (Path(model).expanduser().exists() or _is_path(model))


def list_repository_files(repository: str) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        with translate_hub_errors(repository):
            return list_repo_files(repository)
    except SetupError:
        if names := _list_cached_files(repository):
            return names
        raise


def download_repository_file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with translate_hub_errors(repository):
        return Path(hf_hub_download(repository, name))


def _list_cached_files(repository: str) -> list[str]:
    """List the repository's files in the local Hub cache, so that a downloaded model can start offline."""
    from huggingface_hub import errors, scan_cache_dir

    try:
        cached = [entry for entry in scan_cache_dir().repos if entry.repo_id == repository and "main" in entry.refs]
    except errors.CacheNotFound:
        return []
    revisions = [entry.refs["main"] for entry in cached]
    return [file.file_path.relative_to(entry.snapshot_path).as_posix() for entry in revisions for file in entry.files]


def _get_special_tokens(header: dict[str, Any], vocabulary: list[str]) -> dict[str, str]:
    names = {"bos": "bos", "eos": "eos", "eot": "eot", "unknown": "unk", "padding": "pad"}
    ids = {
        f"{field_name}_token": header.get(f"tokenizer.ggml.{gguf_name}_token_id", -1)
        for gguf_name, field_name in names.items()
    }
    return {name: vocabulary[id] for name, id in ids.items() if 0 <= id < len(vocabulary)}


def _require_template(header: dict[str, Any], tokens: dict[str, str], model: str) -> ChatTemplate:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    if source := combine_named_templates({name: header[key] for name, key in keys.items() if key in header}):
        return ChatTemplate(source, **tokens)
    raise SetupError(f"{model} has no chat template: give one with --chat-template")
