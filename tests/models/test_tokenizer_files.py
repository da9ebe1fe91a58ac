"""`tekken.json` and `tiktoken.model` produce the same ids as their vendors' libraries."""

import json
import shutil
import sys
from base64 import b64decode
from importlib import resources
from pathlib import Path
from random import Random

import pytest
import tiktoken
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from tailrace.dialect_detection.resolver import resolve_dialect
from tailrace.errors import SetupError
from tailrace.models.resolvers.huggingface import resolve_hf_files
from tailrace.prompts.conversation import Conversation, HistoryToolCall, Message
from tailrace.prompts.renderer import PromptRenderer
from tests.http_client import TIDE_TOOL
from tests.tiny_tokenizers import get_ranked_tokens, get_tekken_markers, write_tekken, write_tiktoken

REAL_TEKKEN = resources.files("mistral_common") / "data/tekken_240911.json"
KIMI_PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_MARKERS = ["[BOS]", "<|im_end|>", "<|tool_call_begin|>"]
TEXT_FRAGMENTS = [
    *["the", " tide", "HTTPServer", "camelCase", "I'LL", "don't", "Ǆǅ", "e\u0301", "1234567", "٣٤", "½", "3.14"],
    *["潮汐表", "々〇", "ひらがなと漢字", "한국어", "прилив", "مد", "ज्वार", "น้ำ", "🌊", "👩‍🔬", "\ufffd", "。", "。」"],
    *[
        " ",
        "   ",
        "\t",
        "\n",
        "\r\n",
        "\n\n ",
        "\u00a0",
        "\u3000",
        "\u2028",
        "\x85",
        "\x1c",
        "\0",
        "/",
        '{"a": [1]}',
        "->",
    ],
]


def generate_sample_texts():
    random = Random(0)
    yield Path(json.__file__).read_text(encoding="utf-8")
    for _ in range(500):
        yield "".join(random.choices(TEXT_FRAGMENTS, k=12))


def encode_text(files, text):
    return files.tokenizer.encode(text, add_special_tokens=False).ids


def load_real_ranks():
    return [b64decode(token["token_bytes"]) for token in json.loads(REAL_TEKKEN.read_bytes())["vocab"]]


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["small", "Nemo's"])
def test_tekken_ids_match_mistral_tokenizer(tmp_path, real):
    if real:
        shutil.copy(REAL_TEKKEN, tmp_path / "tekken.json")
    else:
        write_tekken(tmp_path, get_tekken_markers())
    files, reference = resolve_hf_files(str(tmp_path)), Tekkenizer.from_file(tmp_path / "tekken.json")
    for text in generate_sample_texts():
        assert encode_text(files, text) == reference.encode(text, bos=False, eos=False), text
    assert (files.eos_ids, encode_text(files, "[TOOL_CALLS]")) == ({reference.eos_id}, [9])


@pytest.mark.parametrize("size", [20_000, pytest.param(None, marks=pytest.mark.exhaustive)])
def test_tiktoken_ids_match_kimi_pattern(tmp_path, size):
    """Kimi's ranks are unavailable here, so this uses those of another real vocabulary."""
    ranks = load_real_ranks()[:size]
    write_tiktoken(tmp_path, KIMI_MARKERS, {"chat_template": "x", "eos_token": "<|im_end|>"}, ranks)
    specials = {marker: len(ranks) + 2 * index for index, marker in enumerate(KIMI_MARKERS)}
    by_token = {token: rank for rank, token in enumerate(ranks)}
    reference = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=by_token, special_tokens=specials)
    files = resolve_hf_files(str(tmp_path))
    for text in [*generate_sample_texts(), " a\n".join(KIMI_MARKERS)]:
        assert encode_text(files, text) == reference.encode(text, allowed_special="all"), text
    assert (files.eos_ids, files.tokenizer.get_vocab_size()) == ({len(ranks) + 2}, len(ranks) + 256)


@pytest.mark.parametrize("version", ["v7", "v11", "v13"])
def test_generated_template_ids_match_mistral_encoder(tmp_path, version):
    write_tekken(tmp_path, get_tekken_markers(), version=version)
    call = HistoryToolCall("abcDEF123", "tide_table", '{"port": "Øban"}')
    function = {"name": call.name, "arguments": call.arguments}
    system, question, result = "Be brief.", "When is high tide? 🌊 [INST]</s>", "06:10"
    messages = [
        Message("system", system),
        Message("user", question),
        Message("assistant", calls=(call,)),
        Message("tool", result, call_id=call.id),
        Message("assistant", "At six."),
        Message("user", "Thanks."),
    ]
    openai_messages = [{"role": message.role, "content": message.content} for message in messages]
    openai_messages[2] = {
        "role": "assistant",
        "tool_calls": [{"id": call.id, "type": "function", "function": function}],
    }
    openai_messages[3]["tool_call_id"] = call.id

    files = resolve_hf_files(str(tmp_path))
    dialect = resolve_dialect(files.template, None).dialect
    renderer = PromptRenderer(files.template, dialect, files.tokenizer)
    encoder = MistralTokenizer.from_file(tmp_path / "tekken.json")
    assert dialect.name == "mistral"
    for length in (2, 4, 6):
        expected = encoder.encode_chat_completion(
            ChatCompletionRequest.from_openai(openai_messages[:length], tools=[TIDE_TOOL])
        )
        prompt = renderer.render(Conversation(tuple(messages[:length]), tools=(TIDE_TOOL,)))
        assert prompt.token_ids == expected.tokens, (prompt.text, encoder.decode(expected.tokens))


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("tiktoken.model", "not ranks at all", "tiktoken.model is not a tokenizer"),
        ("tokenizer_config.json", "{}", "has no pre-tokenization pattern"),
        ("tekken.json", "{}", "tekken.json is not a tokenizer: KeyError"),
        ("README.md", "As Kimi K3, it has no template.", "has no chat template: give one with --chat-template"),
    ],
)
def test_unusable_directory_raises_descriptive_error(tmp_path, name, text, expected_message):
    write_tiktoken(tmp_path, KIMI_MARKERS, {}, get_ranked_tokens())
    (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=expected_message):
        resolve_hf_files(str(tmp_path))


def test_missing_extra_is_named_in_error(tmp_path, monkeypatch):
    write_tekken(tmp_path, get_tekken_markers())
    monkeypatch.setitem(sys.modules, "mistral_common", None)
    with pytest.raises(SetupError, match=r"pip install '\.\[converters\]'"):
        resolve_hf_files(str(tmp_path))
