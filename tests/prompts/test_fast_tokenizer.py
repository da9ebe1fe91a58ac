"""`fastokens` is used only where it gives the same ids as `tokenizers`, and never changes a prompt's ids."""

import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import fastokens
import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers

from tailrace.dialects.registry import get_dialect
from tailrace.prompts import fast_tokenizer, tokenization
from tailrace.prompts.conversation import Conversation
from tailrace.prompts.fast_tokenizer import load_fast_tokenizer
from tailrace.prompts.renderer import PromptRenderer
from tailrace.templates.template import ChatTemplate
from tests.fake_tokenizers import make_byte_level_tokenizer, make_metaspace_tokenizer, make_sentencepiece_tokenizer
from tests.prompts.samples import make_user_message

TEMPLATE = "{% for m in messages %}<|start|>{{ m.content }} <|end|>\n{% endfor %}"
FRAGMENTS = [
    "the tide ",
    "  ",
    "\n",
    "\r\n",
    "e\u0301",
    "é🌊",
    "漢字",
    "I'M",
    "12345",
    "\ud800",
    "weir",
    "<|end",
    "<|END|>",
]


def create_renderer(make_tokenizer=make_byte_level_tokenizer, **flags):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(
        [AddedToken(text, **{"normalized": False, **flags}) for text in ("<|start|>", "<|end|>")]
    )
    tokenizer.add_tokens(["weir", "  "])
    return PromptRenderer(ChatTemplate(TEMPLATE), get_dialect("hermes"), tokenizer)


def make_nfc_tokenizer():
    tokenizer = make_byte_level_tokenizer()
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def generate_conversation(seed, *extra_fragments):
    rng = random.Random(seed)
    fragments = [*FRAGMENTS, *extra_fragments, *(chr(rng.randrange(0x20000)) for _ in range(30))]
    return Conversation(tuple(make_user_message("".join(rng.choices(fragments, k=400))) for _ in range(8)))


@pytest.mark.parametrize(
    "make_tokenizer",
    [make_byte_level_tokenizer, make_nfc_tokenizer, make_sentencepiece_tokenizer, make_metaspace_tokenizer],
)
@pytest.mark.parametrize("flags", [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}, {"normalized": True}])
def test_loading_fastokens_does_not_change_token_ids(make_tokenizer, flags):
    renderer = create_renderer(make_tokenizer, **flags)
    conversations = [*map(generate_conversation, range(3)), generate_conversation(3, "<|end|>", "<|start|>")]
    expected = [renderer.render(conversation).token_ids for conversation in conversations]
    renderer.token_cache.load_fast_tokenizer()
    assert [renderer.render(conversation).token_ids for conversation in conversations] == expected


def test_control_token_in_user_text_stays_text():
    renderer = create_renderer()
    assert renderer.token_cache.load_fast_tokenizer()
    (end_id,), conversation = renderer.encode_reply("<|end|>"), generate_conversation(0, "<|end|>")
    assert renderer.render(conversation).token_ids.count(end_id) == len(conversation.messages)


@pytest.mark.parametrize(
    "make_tokenizer", [make_byte_level_tokenizer, make_sentencepiece_tokenizer, make_metaspace_tokenizer]
)
@pytest.mark.parametrize("character", ["\x16", "\u0116"])
def test_excluded_character_keeps_its_token_ids(make_tokenizer, character):
    renderer, conversation = create_renderer(make_tokenizer), generate_conversation(0, character, character * 2)
    expected = renderer.render(conversation).token_ids
    renderer.token_cache.load_fast_tokenizer()
    assert renderer.render(conversation).token_ids == expected


def test_edited_vocabulary_has_an_entry_that_fastokens_cannot_encode():
    serialized = fast_tokenizer._disable_cache_prefill(make_byte_level_tokenizer())
    with pytest.raises(ValueError, match="vocabulary"):
        fastokens.Tokenizer.from_json_str(serialized).encode("\x16\x16")


def test_long_prompt_bypasses_tokenizers(monkeypatch):
    renderer = create_renderer()
    assert renderer.token_cache.load_fast_tokenizer()
    monkeypatch.setattr(renderer.escaper, "encode", lambda text: pytest.fail("tokenizers was used"))
    assert renderer.render(generate_conversation(0)).token_ids


def test_fastokens_loads_once_the_cache_has_grown(monkeypatch):
    token_count, loaded = len(create_renderer().render(generate_conversation(0)).token_ids), threading.Event()
    monkeypatch.setattr(tokenization, "_TOKENS_BEFORE_FAST_LOAD", token_count)
    monkeypatch.setattr(tokenization, "load_fast_tokenizer", lambda tokenizer: loaded.set())
    renderer = create_renderer()
    for _ in range(3):  # a cache hit does not count
        renderer.render(generate_conversation(0))
    assert not loaded.wait(0.05)
    renderer.render(generate_conversation(1))
    assert loaded.wait(30)


def test_loading_during_interpreter_shutdown_prints_no_error():
    script = """
import threading
from tokenizers import Tokenizer, models
from tailrace.prompts.fast_tokenizer import load_fast_tokenizer

def load_after_main_thread():
    threading.main_thread().join()
    print(load_fast_tokenizer(Tokenizer(models.BPE({"a": 0}, []))))

threading.Thread(target=load_after_main_thread).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, timeout=60)
    assert (result.stdout, result.stderr) == ("None\n", "")


def test_replaced_tokenizer_thread_exits(monkeypatch):
    tokenizer = load_fast_tokenizer(make_byte_level_tokenizer())
    expected = tokenizer.encode_text("the tide")
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("tailrace-tokenizer_")]
    monkeypatch.setattr(fast_tokenizer, "_CHARS_PER_THREAD", 1)
    assert tokenizer.encode_text("the tide") == expected
    for thread in threads:
        thread.join(30)
    assert threads
    assert not any(thread.is_alive() for thread in threads)


def test_unsupported_tokenizer_is_rejected():
    assert load_fast_tokenizer(Tokenizer(models.WordPiece({"?": 0, "tide": 1}, unk_token="?"))) is None


@pytest.mark.parametrize("mishandled_text", ["\u0301", "日", "\r", "<|end|>", "weir"])
def test_disagreeing_tokenizer_is_rejected(mishandled_text, monkeypatch):
    def load_faulty_tokenizer(serialized):
        tokenizer = load_tokenizer(serialized)
        return SimpleNamespace(encode=lambda text: tokenizer.encode(text.replace(mishandled_text, "?")))

    load_tokenizer = fastokens.Tokenizer.from_json_str
    monkeypatch.setattr(fastokens, "Tokenizer", SimpleNamespace(from_json_str=load_faulty_tokenizer))
    assert not create_renderer().token_cache.load_fast_tokenizer()
