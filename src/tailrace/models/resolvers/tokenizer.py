"""Loads a model directory's tokenizer from `tokenizer.json`, `tekken.json` or `tiktoken.model`.

Mistral's `tekken.json` and Kimi's `tiktoken.model` both list byte strings by rank. transformers' converters turn that
list into a `Tokenizer`, so the rest of tailrace handles only one type. No code that ships with a model is executed.
"""

from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailrace.errors import SetupError, get_first_line
from tailrace.extras import require_extra
from tailrace.input_files import read_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

HF_TOKENIZER_FILE, TEKKEN_FILE, TIKTOKEN_FILE = "tokenizer.json", "tekken.json", "tiktoken.model"
TEKKEN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

# `tiktoken.model` has no pre-tokenization pattern. This one is from Kimi's Python tokenizer.
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_BEFORE_WORD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_SPLIT_PATTERNS = (
    r"\p{Han}+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_KIMI_RESERVED_ID_COUNT = 256  # ids after the last rank, of which `tokenizer_config.json` names some


def load_tokenizer(model_directory: Path, model: str, tokenizer_config: dict[str, Any]) -> "Tokenizer":
    """Load the tokenizer in `model_directory`. `tokenizer_config` is the content of its `tokenizer_config.json`."""
    if (model_directory / HF_TOKENIZER_FILE).is_file():
        tokenizer = _load_hf_tokenizer(model_directory / HF_TOKENIZER_FILE)
    elif (model_directory / TEKKEN_FILE).is_file():
        tokenizer = _load_tekken(model_directory / TEKKEN_FILE)
    elif (model_directory / TIKTOKEN_FILE).is_file():
        tokenizer = _load_tiktoken(model_directory / TIKTOKEN_FILE, tokenizer_config)
    else:
        raise SetupError(
            f"{model} has no {HF_TOKENIZER_FILE}, {TEKKEN_FILE} or {TIKTOKEN_FILE}: use a copy of "
            "the model that has one"
        )
    # Fine-tunes often declare new tokens only in `tokenizer_config.json`, which transformers also reads.
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(
        [token for token in _parse_added_tokens(tokenizer_config).values() if token.content not in known]
    )
    return tokenizer


def load_tekken_template(path: Path) -> str:
    """Return the Jinja equivalent of Mistral's encoder, for the format version in the file at `path`."""
    require_extra("converters", needed_by=str(path))
    from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template

    with _translate_tokenizer_errors(path):
        source: str = convert_tokenizer_to_chat_template(path)
    return source


def _load_hf_tokenizer(path: Path) -> "Tokenizer":
    from tokenizers import Tokenizer

    text = read_text(path)
    with _translate_tokenizer_errors(path):
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    tokenizer.no_truncation()  # some files retain their training settings
    tokenizer.no_padding()
    return tokenizer


def _load_tekken(path: Path) -> "Tokenizer":
    require_extra("converters", needed_by=str(path))
    from tokenizers.processors import TemplateProcessing
    from transformers.integrations.mistral.tokenizer import MistralConverter

    bos = TEKKEN_TOKENS["bos_token"]
    with _translate_tokenizer_errors(path):
        tokenizer: Tokenizer = MistralConverter(str(path)).converted()
        # Add BOS as Mistral's tokenizer does, so that a text-only upstream is known to add it.
        tokenizer.post_processor = TemplateProcessing(f"{bos} $A", None, [(bos, tokenizer.token_to_id(bos))])
    return tokenizer


def _load_tiktoken(path: Path, tokenizer_config: dict[str, Any]) -> "Tokenizer":
    if "tokenization_kimi" not in str(tokenizer_config.get("auto_map")):
        raise SetupError(
            f"{path} has no pre-tokenization pattern, and tailrace knows only Kimi's: "
            f"use a copy of the model that has a {HF_TOKENIZER_FILE}"
        )
    require_extra("converters", needed_by=str(path))
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines, declared = read_text(path).splitlines(), _parse_added_tokens(tokenizer_config)
    with _translate_tokenizer_errors(path):
        ranks = {b64decode(token): int(rank) for token, rank in map(str.split, filter(None, lines))}
        converter: Any = TikTokenConverter(pattern="|".join(_KIMI_SPLIT_PATTERNS))  # type: ignore[no-untyped-call]
        converter.load_tiktoken_bpe = lambda _: ranks  # the default caches by path, and goes stale
        tokenizer: Tokenizer = converter.converted()
    reserved = range(len(ranks), len(ranks) + _KIMI_RESERVED_ID_COUNT)
    tokenizer.add_tokens([declared.get(id) or AddedToken(f"<|reserved_token_{id}|>", special=True) for id in reserved])
    return tokenizer


def _parse_added_tokens(tokenizer_config: dict[str, Any]) -> dict[int, Any]:
    """Return the `added_tokens_decoder` entries as `AddedToken`s, ordered by id."""
    from tokenizers import AddedToken

    try:
        declared = {
            int(id): dict(fields) for id, fields in (tokenizer_config.get("added_tokens_decoder") or {}).items()
        }
        return {id: AddedToken(fields.pop("content"), **fields) for id, fields in sorted(declared.items())}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"tokenizer_config.json has a malformed added_tokens_decoder: {error}") from error


@contextmanager
def _translate_tokenizer_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries have no narrower class
        raise SetupError(f"{path} is not a tokenizer: {type(error).__name__}: {get_first_line(error)}") from error
