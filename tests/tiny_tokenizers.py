"""One small vocabulary, in each file format that vendors ship, with a model's markers as special tokens."""

import json
from base64 import b64encode
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

KIMI_CLASS = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_kimi.X", None]}}
_TRAINING_TEXT = """Mind the weir, and tell the user when it is high tide at each port. You have tools: \
call a function with the
parameters in its description. {"name": "tide_table", "type": "object", "properties": {"port": "string"}, "required"}
system user assistant analysis commentary final"""


@cache
def _train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([_TRAINING_TEXT], trainers.BpeTrainer(vocab_size=384, initial_alphabet=alphabet))
    return tokenizer.to_str()


def get_ranked_tokens():
    """Return each token's bytes, in merge order."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_by_character = {character: byte for byte, character in bytes_to_unicode().items()}
    merged = [
        bytes(map(byte_by_character.get, "".join(pair))) for pair in json.loads(_train_tokenizer())["model"]["merges"]
    ]
    return [bytes([byte]) for byte in range(256)] + merged


def write_huggingface_tokenizer(model_directory, markers, settings):
    tokenizer = Tokenizer.from_str(_train_tokenizer())
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(model_directory / "tokenizer.json"))
    (model_directory / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tekken(model_directory, markers, _settings=None, *, version="v13"):
    """Write `tekken.json` as Devstral ships it, with no `tokenizer_config.json`."""
    ranks, special_token_count = get_ranked_tokens(), len(markers) + 4
    config = {
        "pattern": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        "num_vocab_tokens": len(ranks),
        "default_vocab_size": len(ranks) + special_token_count,
        "default_num_special_tokens": special_token_count,
        "version": version,
    }
    vocabulary = [
        {"rank": index, "token_bytes": _encode_base64(token), "token_str": None} for index, token in enumerate(ranks)
    ]
    controls = [{"rank": index, "token_str": marker, "is_control": True} for index, marker in enumerate(markers)]
    (model_directory / "tekken.json").write_text(
        json.dumps({"config": config, "vocab": vocabulary, "special_tokens": controls})
    )


def write_tiktoken(model_directory, markers, settings, ranks=None):
    """Write a tiktoken model as Kimi ships it, with gaps between marker ids and with code that must not be run."""
    ranks = ranks or get_ranked_tokens()
    (model_directory / "tiktoken.model").write_text(
        "".join(f"{_encode_base64(token)} {index}\n" for index, token in enumerate(ranks))
    )
    (model_directory / "tokenization_kimi.py").write_text("raise SystemExit('the code of a model was run')")
    added = {len(ranks) + 2 * index: {"content": marker, "special": True} for index, marker in enumerate(markers)}
    (model_directory / "tokenizer_config.json").write_text(
        json.dumps({**settings, **KIMI_CLASS, "added_tokens_decoder": added})
    )


def get_tekken_markers():
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    return [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS] + ["[ARGS]", "[CALL_ID]"]


def _encode_base64(token):
    return b64encode(token).decode()
