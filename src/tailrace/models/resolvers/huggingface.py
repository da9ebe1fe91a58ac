"""Loads a model's template, tokenizer and config from a directory or the Hugging Face Hub, without torch or weights."""

from collections.abc import Iterable
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailrace.errors import SetupError
from tailrace.input_files import combine_named_templates, get_special_tokens, read_json_object, read_template, read_text
from tailrace.models.files import ModelFiles, translate_hub_errors
from tailrace.models.resolvers.gguf import resolve_gguf_files
from tailrace.models.resolvers.tokenizer import (
    HF_TOKENIZER_FILE,
    TEKKEN_FILE,
    TEKKEN_TOKENS,
    TIKTOKEN_FILE,
    load_tekken_template,
    load_tokenizer,
)
from tailrace.templates.template import ChatTemplate

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TOOL_USE_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_METADATA_FILES = [
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    HF_TOKENIZER_FILE,
    TEKKEN_FILE,
    TIKTOKEN_FILE,
    _TOOL_USE_TEMPLATE,
]
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_UNLIMITED_LENGTH_THRESHOLD = 10**9  # an unlimited tokenizer reports a huge `model_max_length`

# The `model_type` values in `config.json` whose vendors ship no chat template.
_BUNDLED_TEMPLATES = ("deepseek_v32", "deepseek_v4", "deepseek_v41")


def resolve_hf_files(model: str, *, chat_template: Path | None = None) -> "ModelFiles[Tokenizer]":
    """Load the files of `model`, a directory or a Hub name. A `chat_template` file overrides the model's template."""
    model_directory = resolve_model_directory(model)
    config = _read_model_config(model_directory)
    generation_config = _read_optional_json(model_directory / "generation_config.json")
    tokenizer = load_tokenizer(model_directory, model, _read_optional_json(model_directory / "tokenizer_config.json"))
    template = (
        read_template(chat_template, _read_special_tokens(model_directory))
        if chat_template
        else _require_template(model_directory, model)
    )
    template = template.with_response_template(_read_response_template(model_directory))
    eos_values = [generation_config.get("eos_token_id"), config.get("eos_token_id")]
    eos_values.append(tokenizer.token_to_id(template.eos_token))
    eos_ids = {
        id
        for eos_value in eos_values
        for id in (eos_value if isinstance(eos_value, list) else [eos_value])
        if isinstance(id, int)
    }
    added_tokens = tokenizer.get_added_tokens_decoder()
    return ModelFiles(
        template=template,
        tokenizer=tokenizer,
        added_tokens={token.content: token.special for token in added_tokens.values()},
        context_length=_read_context_length(model_directory),
        generation_config=generation_config,
        eos_ids=frozenset(eos_ids),
        eos_tokens=tuple(added_tokens[id].content for id in sorted(eos_ids) if id in added_tokens),
    )


def load_template(model_or_file: str) -> ChatTemplate:
    """Load the template of a file or a model. Its source is empty if there is only a response template."""
    path = Path(model_or_file).expanduser()
    if path.suffix == ".gguf":
        return resolve_gguf_files(model_or_file).template
    if path.is_file() and path.name == "tokenizer_config.json" and _read_response_template(path.parent) is not None:
        model_directory = path.parent  # the chat template may be in a sibling file
    elif path.is_file() or path.suffix in (".jinja", ".json"):
        return read_template(path)
    else:
        model_directory = resolve_model_directory(model_or_file)
    response_template = _read_response_template(model_directory)
    if response_template is not None and _find_template(model_directory) is None:
        return ChatTemplate("", response_template=response_template)
    return _require_template(model_directory, model_or_file).with_response_template(response_template)


def is_quantized_for_mlx(model: str) -> bool:
    """Return whether the config has mlx-lm's `quantization` key, which marks weights that only MLX can load."""
    return isinstance(_read_model_config(resolve_model_directory(model)).get("quantization"), dict)


def has_vision_tower(model: str) -> bool:
    return bool(_read_model_config(resolve_model_directory(model)).get("vision_config"))


def load_bundled_template(architecture: str, **tokens: str) -> ChatTemplate:
    source = resources.files(__package__).joinpath(f"{architecture}.jinja").read_text(encoding="utf-8")
    return ChatTemplate(source, **tokens)


def resolve_model_directory(
    model: str, files: Iterable[str] = _METADATA_FILES, *, revision: str | None = None, token: str | bool | None = None
) -> Path:
    """Return the local directory of `model`, downloading `files` from the Hub if it is not a local path."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise SetupError(f"{model} is a file: give the model's directory, or its name on the Hugging Face Hub")
    if path.is_absolute() or model.startswith("."):
        raise SetupError(f"there is no directory {model}")
    return _download_snapshot(model, tuple(files), revision, token)


@cache  # engine selection and loading request the same files
def _download_snapshot(model: str, files: tuple[str, ...], revision: str | None, token: str | bool | None) -> Path:
    from huggingface_hub import snapshot_download

    with translate_hub_errors(model):
        return Path(snapshot_download(model, allow_patterns=list(files), revision=revision, token=token))


def _require_template(model_directory: Path, model: str) -> ChatTemplate:
    if template := _find_template(model_directory):
        return template
    raise SetupError(f"{model} has no chat template: give one with --chat-template, or give `learn` its file")


def _find_template(model_directory: Path) -> ChatTemplate | None:
    tokens = _read_special_tokens(model_directory)
    paths = {"default": model_directory / "chat_template.jinja", "tool_use": model_directory / _TOOL_USE_TEMPLATE}
    if source := combine_named_templates({name: read_text(path) for name, path in paths.items() if path.is_file()}):
        return ChatTemplate(source, **tokens)
    for path in (model_directory / "tokenizer_config.json", model_directory / "chat_template.json"):
        if _read_optional_json(path).get("chat_template"):
            return read_template(path, tokens)
    if (model_directory / TEKKEN_FILE).is_file():
        return ChatTemplate(load_tekken_template(model_directory / TEKKEN_FILE), **tokens)
    architecture = str(_read_optional_json(model_directory / "config.json").get("model_type"))
    return load_bundled_template(architecture, **tokens) if architecture in _BUNDLED_TEMPLATES else None


def _read_response_template(model_directory: Path) -> object:
    return _read_optional_json(model_directory / "tokenizer_config.json").get("response_template")


def _read_special_tokens(model_directory: Path) -> dict[str, str]:
    tokens_map, tokenizer_config = (
        _read_optional_json(model_directory / name) for name in ("special_tokens_map.json", "tokenizer_config.json")
    )
    implied = TEKKEN_TOKENS if (model_directory / TEKKEN_FILE).is_file() else {}
    return implied | get_special_tokens(tokens_map) | get_special_tokens(tokenizer_config)


def _read_model_config(model_directory: Path) -> dict[str, Any]:
    """Return `config.json` merged with `text_config`, where a multimodal model nests its language model's settings."""
    config = _read_optional_json(model_directory / "config.json")
    text_config = config.get("text_config")
    return (text_config if isinstance(text_config, dict) else {}) | {
        key: value for key, value in config.items() if value is not None
    }


def _read_context_length(model_directory: Path) -> int | None:
    lengths = [
        *map(_read_model_config(model_directory).get, _CONTEXT_KEYS),
        _read_optional_json(model_directory / "tokenizer_config.json").get("model_max_length"),
    ]
    return next(
        (length for length in lengths if isinstance(length, int) and 0 < length < _UNLIMITED_LENGTH_THRESHOLD), None
    )


def _read_optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}
